import gc
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from gpuclust._backends import dispatch
from gpuclust_kernels.runtime.cache import get_kernel_key
from tests.support import cuda_emulator

# The CPU backend selects its search by the job's size. These settings force each path for small inputs.
_PANELS = {
    "_nearest_center.cpu.MIN_NS_FOR_PANELS": 0,
    "_nearest_center.cpu.PANEL_ROW_NS": -np.inf,
    "_nearest_center.cpu.MIN_PRODUCTS_FOR_FLOAT32": 0,
    "_nearest_center.cpu.MIN_PRODUCTS_FOR_BOUNDS": 0,
    "_nearest_center.cpu.MIN_ROWS_FOR_BOUNDS": 0,
    "_nearest_center.cpu_lloyd.MIN_ROWS_PER_CENTER_FOR_SEPARATIONS": 0,
    "_nearest_center.cpu_lloyd.MIN_CENTERS_FOR_PANELS": 0,
    "_nearest_center.cpu_lloyd.MIN_FEATURES_FOR_PANELS": 0,
    "_cluster.kmeans.cpu_duplicates.MIN_PRODUCTS": 0,
    "_cluster.kmeans.cpu.MIN_SEEDS_FOR_FILTER": 1,
    "_cluster.kmeans.cpu.MIN_ROUNDS_FOR_FILTER": 0,
    "_cluster.kmeans.cpu.MIN_VALUES_FOR_FILTER": 0,
    "_cluster.kmeans.cpu_cached.MAX_VALUES": 0,
    "_cluster.kmeans.cpu_minibatch.MIN_PRODUCTS_FOR_PANELS": 0,
}
_INT16 = _PANELS | {
    "_nearest_center.cpu_packing.MIN_FEATURES_FOR_INT16": 1,
    "_nearest_center.cpu_packing.MIN_CENTERS_FOR_INT16": 0,
    "_nearest_center.cpu_packing.MIN_PRODUCTS_FOR_INT16": 0,
    "_nearest_center.cpu.CANDIDATE_CYCLES": (0, 1e-9),
    "_nearest_center.cpu_lloyd.MIN_FEATURES_FOR_INT16": 1,
    "_nearest_center.cpu_lloyd.MIN_PRODUCTS_FOR_INT16": 0,
    "_nearest_center.cpu_lloyd.EXACT_PAIR_CYCLES": (0, 1e-9),
}
CPU_PATHS = {
    "cpu": {},
    "cpu-float": _PANELS
    | {
        "_nearest_center.cpu_packing.MIN_FEATURES_FOR_INT16": 10**9,
        "_nearest_center.cpu_lloyd.MIN_FEATURES_FOR_INT16": 10**9,
    },
    "cpu-int16": _INT16,
    "cpu-int8": _INT16
    | {
        "_nearest_center.cpu_packing.MIN_CENTERS_FOR_INT8": 0,
        "_nearest_center.cpu_packing.MIN_PRODUCTS_FOR_INT8": 0,
        "_nearest_center.cpu.MIN_SCORED_FRACTION_FOR_INT8": 0,
        "_nearest_center.cpu_lloyd.MAX_CENTERS": 0,
    },
}
COMPILED_BACKENDS = [*CPU_PATHS, pytest.param("cuda", marks=pytest.mark.cuda)]
# These test the command line and validation, not kernels, so "auto" runs their small jobs on the reference.
REFERENCE_DIRECTORIES = [Path(__file__).parent / name for name in ("cli", "utils")]
MAX_REFERENCE_SECONDS = 0.3


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep(*on_cuda): its rarer metrics and types are `thorough`")


def _is_rare(item, on_cuda):
    """Each pair of metric and type compiles kernels of its own, which is where the suite's time goes."""
    parameters = item.callspec.params
    if parameters["metric"] == "euclidean" or parameters.get("backend") == "reference":
        return False
    common_metrics = on_cuda if item.get_closest_marker("cuda") else ("cosine", "haversine", *on_cuda)
    return parameters["metric"] not in common_metrics or parameters.get("dtype") is np.float64


def pytest_itemcollected(item):
    for marker in item.iter_markers("simd_variant"):
        if set(marker.args) <= set(item.callspec.params.values()) and not item.get_closest_marker("cuda"):
            item.add_marker("simd")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (sweep := item.get_closest_marker("sweep")) and _is_rare(item, sweep.args):
            item.add_marker("thorough")


def pytest_collection_finish():
    """The compilers allocate many objects, and each full collection would scan all the tests and modules."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _clear_environment_settings(monkeypatch):
    monkeypatch.delenv("GPUCLUST_BACKEND", raising=False)
    monkeypatch.delenv("GPUCLUST_MEMORY", raising=False)


class FixedJobHistory(NamedTuple):
    """Makes the choice of "auto" independent of earlier tests and of the kernel cache."""

    max_reference_seconds: float

    def choose_reference(self, cost):
        return cost.seconds < self.max_reference_seconds

    def record_compilation(self, job_kind):
        pass


@pytest.fixture(scope="module", autouse=True)
def _fix_job_history(request):
    may_use_reference = request.path.parent in REFERENCE_DIRECTORIES
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_history", FixedJobHistory(MAX_REFERENCE_SECONDS * may_use_reference))
        yield


@pytest.fixture(autouse=True)
def _assert_stable_kernel_keys(monkeypatch):
    """A kernel whose cache key contained an address would be recompiled by every process."""

    def get_checked_key(function):
        name = get_kernel_key(function)
        assert " at 0x" not in name
        return name

    monkeypatch.setattr("gpuclust_kernels.runtime.cpu.compiler.get_kernel_key", get_checked_key)


@pytest.fixture(scope="session")
def cluster():
    """Two Dask workers, each a process."""
    from distributed import LocalCluster

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options, silence_logs=50) as cluster:
        yield cluster


@pytest.fixture
def device():
    """A real GPU if there is one, else the emulator."""
    with cuda_emulator.open_device() as device:
        yield device


@pytest.fixture
def skip_on_gpu():
    """For tests that need the emulator, whose fake CuPy cannot share a process with the real one."""
    if cuda_emulator.has_real_gpu():
        pytest.skip("needs the emulator; set CUDA_VISIBLE_DEVICES= to hide the GPU")


@pytest.fixture
def emulated_device(skip_on_gpu):
    with cuda_emulator.emulate_device() as device:
        yield device


def _configure_backend(request):
    if request.param == "cuda":
        request.getfixturevalue("device")
    for name, value in CPU_PATHS.get(request.param, {}).items():
        request.getfixturevalue("monkeypatch").setattr(f"gpuclust.{name}", value)
    return request.param.partition("-")[0]


@pytest.fixture(params=COMPILED_BACKENDS)
def compiled(request):
    """The name of each backend that runs kernels, once for each of its paths."""
    return _configure_backend(request)


@pytest.fixture(params=["reference", *COMPILED_BACKENDS])
def backend(request):
    return _configure_backend(request)
