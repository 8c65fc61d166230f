"""The harness behind `gpuclust bench`, `make bench`, the sweep and the GPU report: warm up, time, check."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median
from typing import Protocol, Self

from threadpoolctl import threadpool_limits

from gpuclust._backends.data import Array
from gpuclust._benchmark.datasets import Dataset, load_dataset
from gpuclust._benchmark.hardware import N_THREADS, get_gpu_name, synchronize_device, to_device
from gpuclust._benchmark.results import Result

ALL_DEVICES, CUDA_ONLY = ("cpu", "cuda"), ("cuda",)
MIN_ROWS = 200
MAX_ROUNDS = 25
# CPU baselines compile nothing, so this fraction of the rows warms them up and predicts their time.
WARM_UP_FRACTION = 1 / 16
MAX_SECONDS_FOR_REPEATS = 1.5  # a CPU baseline that is predicted to take longer runs at full size only once


@dataclass(frozen=True)
class Case:
    """An input and the algorithm's parameters. Zero or an empty string leaves a parameter unset."""

    dataset: Dataset
    n_rows: int
    n_features: int
    k: int = 0
    eps: float = 0
    metric: str = "euclidean"
    dtype: str = "float32"
    device: str = "cpu"
    linkage: str = ""
    criterion: str = ""
    n_intervals: int = 0
    density_threshold: float = 0
    n_problems: int = 0  # into which the input is split, for `batched_kmeans`
    is_symmetric: bool = False  # a distance matrix of X with itself
    is_dataframe: bool = False
    excluded: tuple[str, ...] = ()  # names of baselines that are too slow or too large for this case

    def __str__(self) -> str:
        parts = [
            self.criterion,
            f"{self.dataset.__name__.partition('_')[2]} {self.n_rows:,} x {self.n_features}",
            self.n_problems and f"in {self.n_problems} problems",
            self.k and f"k={self.k}",
            self.eps and f"eps={self.eps:g}",
            self.metric != "euclidean" and self.metric,
            self.dtype != "float32" and self.dtype,
            self.is_symmetric and "symmetric",
            self.is_dataframe and "DataFrame",
            self.linkage,
            self.n_intervals and f"intervals={self.n_intervals}",
            self.density_threshold and f"threshold={self.density_threshold:g}",
        ]
        return ", ".join(str(part) for part in parts if part)

    def scale_rows(self, scale: float) -> Self:
        min_rows = min(self.n_rows, max(MIN_ROWS, 2 * self.k))
        return replace(self, n_rows=max(min_rows, round(self.n_rows * scale)))

    def load_input(self) -> Array:
        return load_dataset(self.dataset, self.n_rows, self.n_features, self.dtype)


def is_float32(case: Case) -> bool:
    return case.dtype == "float32"


def is_euclidean(case: Case) -> bool:
    return case.metric == "euclidean"


def is_euclidean_float32(case: Case) -> bool:
    return is_euclidean(case) and is_float32(case)


@dataclass(frozen=True)
class Implementation[Output]:
    """One library's implementation of a benchmark, called as ``function(X, case, *arguments)``."""

    name: str
    module: str  # the top-level module that must be installed
    function: Callable[..., Output]
    devices: tuple[str, ...] = ("cpu",)
    supports: Callable[[Case], bool] = lambda case: True
    note: str = ""  # printed under the table, after the name

    @property
    def is_installed(self) -> bool:
        return find_spec(self.module) is not None

    def can_run(self, case: Case) -> bool:
        has_device = case.device in self.devices and (case.device == "cpu" or get_gpu_name() is not None)
        return has_device and self.supports(case) and self.name not in case.excluded


@dataclass(frozen=True)
class Benchmark[Output]:
    title: str
    measure: Callable[["BenchmarkRun[Output]"], None]  # times the run, then asserts that its output is valid
    implementations: Sequence[Implementation[Output]]
    cases: Sequence[Case] = ()


class BaselineCheckError(Exception):
    """A baseline's output failed its check. This is not a failure of gpuclust."""


class Timer(Protocol):
    def __call__[T](self, call: Callable[[], T], n_rounds: int, /) -> tuple[T, float]: ...


def time_rounds[T](call: Callable[[], T], n_rounds: int = 1) -> tuple[T, float]:
    """Return the last output of `n_rounds` calls, and their median time in seconds."""
    durations = []
    for _ in range(n_rounds):
        start_time = time.perf_counter()
        output = call()
        durations.append(time.perf_counter() - start_time)
    return output, median(durations)


class BenchmarkRun[Output]:
    """The measurement of one implementation on one case."""

    idle_seconds = 0.25  # OpenMP, OpenBLAS and TBB workers spin for up to about 0.2 s after a call
    target_seconds = 0.6  # total duration that sets the number of rounds

    def __init__(
        self,
        benchmark: Benchmark[Output],
        case: Case,
        implementation: Implementation[Output],
        timer: Timer = time_rounds,
    ) -> None:
        self.benchmark, self.case, self.implementation, self.timer = benchmark, case, implementation, timer
        self.result = Result(
            benchmark.title,
            str(case),
            implementation.name,
            case.device,
            implementation.module,
            implementation.note,
            implementation.is_installed,
        )
        self.is_baseline = self.result.is_baseline
        self.median_seconds = 0.0  # copied to the result once the check has passed

    def measure_and_check(self) -> None:
        """Fill in `result`. A failed check raises BaselineCheckError, or AssertionError for gpuclust."""
        try:
            self.benchmark.measure(self)
        except AssertionError as error:
            self.result.remark = "not counted: " + str(error).strip().partition("\n")[0]
            if self.is_baseline:
                raise BaselineCheckError(self.result.remark) from None
            raise
        self.result.seconds = self.median_seconds

    def time_implementation(self, X: Array, *arguments: object) -> Output:
        return self.time_call(lambda X: self.implementation.function(X, self.case, *arguments), X)

    def time_call[T](self, call: Callable[[Array], T], X: Array) -> T:
        """Warm up and time ``call(X)``, and return its output. The transfer of X is not timed."""
        X = to_device(X, self.case.device)

        def call_and_synchronize(rows: Array = X) -> T:
            output = call(rows)
            synchronize_device(self.case.device)
            return output

        def measure_seconds(rows: Array) -> float:
            return time_rounds(lambda: call_and_synchronize(rows))[1]

        is_cpu_baseline = self.is_baseline and self.case.device == "cpu"
        subset = X[: max(int(len(X) * WARM_UP_FRACTION), 2 * self.case.k, MIN_ROWS)] if is_cpu_baseline else X
        time.sleep(self.idle_seconds)
        call_and_synchronize(subset)  # also loads the libraries, which threadpool_limits requires
        with threadpool_limits(N_THREADS):
            if is_cpu_baseline and measure_seconds(subset) * len(X) / len(subset) > MAX_SECONDS_FOR_REPEATS:
                n_rounds = 1
            else:
                min_rounds = 1 if is_cpu_baseline else 3
                n_rounds = min(MAX_ROUNDS, max(min_rounds, round(self.target_seconds / measure_seconds(X))))
            output, self.median_seconds = self.timer(call_and_synchronize, n_rounds)
        return output


def run_case[Output](
    benchmark: Benchmark[Output], case: Case, run_class: type[BenchmarkRun[Output]] = BenchmarkRun
) -> list[Result]:
    """Run every implementation that supports `case`. The result of a failed run has a remark and no time."""
    runs = [run_class(benchmark, case, each) for each in benchmark.implementations if each.can_run(case)]
    for run in runs:
        if run.result.is_installed:
            try:
                with warnings.catch_warnings(action="ignore"):
                    run.measure_and_check()
            except Exception as error:  # an error in one library must not stop the others
                run.result.remark = run.result.remark or f"{type(error).__name__}: {error}".partition("\n")[0]
    return [run.result for run in runs]
