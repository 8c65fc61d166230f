"""Decides whether "auto" runs a job on the NumPy reference, which needs no compiler.

This is the ski rental problem. The reference runs each kind of job until its total time would exceed that of
getting the kernels, so no sequence of jobs takes much over twice as long as with the better choice.
"""

import math
import sys
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

from gpuclust._backends.data import Metric
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._version import __version__
from gpuclust_kernels.runtime.cache import get_cache_directory, make_entry_name, read_entry, write_entry

# Measured on one AMD EPYC core. Only their ratios matter.
IMPORT_SECONDS = 0.4  # of Numba
LOAD_SECONDS = 0.1  # of one job's kernels from the disk cache
FIT_COMPILE_SECONDS = 4.0  # of an algorithm's kernels
PASS_COMPILE_SECONDS = 1.0  # of a job that is one pass over the distances
VALUE_SECONDS = 4e-9  # for each column of a distance
STEP_SECONDS = 5e-5  # for each iteration of a Python loop around a few NumPy calls
OVERHEAD_COLUMNS = 2  # what a job does with a distance takes as long as this many more columns
# Relative to the Euclidean distance.
METRIC_FACTORS = {"chebyshev": 2, "cosine": 2, "correlation": 4, "haversine": 4, "minkowski": 12, "gower": 3}


class ReferenceCost(NamedTuple):
    job_kind: str  # jobs of one kind run the same kernels
    seconds: float
    compile_seconds: float  # of those kernels

    def scale_by(self, factor: float) -> "ReferenceCost":
        return self._replace(seconds=self.seconds * factor)


def estimate_reference_cost(
    job_name: str,
    X: Any,
    metric: Metric,
    n_distances: float,
    n_steps: float = 0,
    compile_seconds: float = FIT_COMPILE_SECONDS,
) -> ReferenceCost:
    """The reference computes `n_distances` between rows like those of `X`, in `n_steps` Python iterations."""
    n_columns = 1 if metric.name == "precomputed" else X.shape[-1]
    distance_seconds = (n_columns + OVERHEAD_COLUMNS) * VALUE_SECONDS
    seconds = METRIC_FACTORS.get(metric.name, 1) * (n_distances * distance_seconds + n_steps * STEP_SECONDS)
    precision = "float32" if getattr(X, "dtype", None) == "float32" else "float64"
    layout = " sparse" if isinstance(X, CsrMatrix) else ""
    return ReferenceCost(f"{job_name} {metric.name} {precision}{layout}", seconds, compile_seconds)


def estimate_pass_cost(job_name: str, X: Any, metric: Metric, n_others: int) -> ReferenceCost:
    """One vectorized pass over the distances from the rows of `X` to `n_others` rows."""
    return estimate_reference_cost(job_name, X, metric, X.shape[0] * float(n_others), 0, PASS_COMPILE_SECONDS)


def _make_history_name(job_kind: str) -> str:
    return make_entry_name(repr(("reference seconds", job_kind, __version__, sys.version)), "nbc")


def _read_history(job_kind: str) -> float:
    return float(read_entry(get_cache_directory(), _make_history_name(job_kind)) or 0)


def _write_history(job_kind: str, seconds: float) -> None:
    write_entry(get_cache_directory(), _make_history_name(job_kind), repr(seconds).encode())


class JobHistory:
    """The estimated seconds that each kind of job has taken on the reference, or infinity once it compiled.

    Those of earlier processes are in the kernel cache. They are a hint: a lost update, or an entry that
    outlives its kernels, changes only when compilation happens.
    """

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._read_earlier_seconds = cache(_read_history)

    def choose_reference(self, cost: ReferenceCost) -> bool:
        """Add a job to the history, and return whether the reference should run it."""
        self._seconds[cost.job_kind] += cost.seconds + STEP_SECONDS
        seconds = self._seconds[cost.job_kind]
        import_seconds = 0 if "numba" in sys.modules else IMPORT_SECONDS
        if seconds < import_seconds + LOAD_SECONDS:
            return True
        seconds += self._read_earlier_seconds(cost.job_kind)
        if not seconds < import_seconds + cost.compile_seconds:  # NaN if a Dask array's length is unknown
            return False
        if cost.seconds >= IMPORT_SECONDS + LOAD_SECONDS:  # each rerun of the script would gain from a cache
            _write_history(cost.job_kind, seconds)
        return True

    def record_compilation(self, job_kind: str) -> None:
        """The CPU backend is about to compile or load the kernels of `job_kind`."""
        if self._seconds[job_kind] < math.inf:
            self._seconds[job_kind] = math.inf
            _write_history(job_kind, math.inf)
