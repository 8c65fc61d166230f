"""Threads, forks, signals and the kernel cache. Most of these need a process of their own."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuclust
import gpuclust_kernels
from gpuclust import KMeans
from gpuclust_kernels.distances.cpu_tile import make_dense_tile
from gpuclust_kernels.distances.metric_ops import add_abs_diff, add_square
from gpuclust_kernels.runtime.cache import get_kernel_key
from gpuclust_kernels.runtime.cpu import threads
from tests.support.datasets import make_dataset

POSIX = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
PRINT_DISTANCE = (
    "import gpuclust; print(gpuclust.pairwise_distances([[0, 0]], [[3, 4]], backend='cpu').item())"
)
DISABLE_COMPILER = "import numba.core.compiler as c; c.compile_extra = None; "


def start_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def wait_for_output(process):
    text = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    return text.strip()


def fit_kmeans(seed):
    return (
        KMeans(20, max_iter=5, random_state=seed, backend="cpu")
        .fit(make_dataset("blobs", 50_000, 3, np.float32))
        .labels_
    )


def fit_and_count_threads():
    fit_kmeans(0)
    return 1 + sum(thread.name.startswith("gpuclust") for thread in threading.enumerate())


def test_import_is_lazy():
    code = (
        "import sys, gpuclust; print([name for name in ('numpy', 'numba', 'sklearn') if name in sys.modules])"
    )
    assert wait_for_output(start_python(code)) == "[]"


def test_concurrent_fits_in_threads():
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(fit_kmeans, range(4))), [fit_kmeans(seed) for seed in range(4)])


@POSIX
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_fits_after_its_parent(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "2")
    expected = fit_kmeans(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit_kmeans, [0]).get(120), expected)


@POSIX
@pytest.mark.skipif(signal.getsignal(signal.SIGINT) == signal.SIG_IGN, reason="a background job ignores it")
def test_ctrl_c_stops_a_long_fit_and_the_next_one_works():
    expected, X = fit_kmeans(0), make_dataset("noise", 200_000, 3, np.float32)
    model = KMeans(20, n_init=10**6, backend="cpu")
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X)
    assert_array_equal(fit_kmeans(0), expected)


def test_interrupt_waits_only_for_running_ranges(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "3")
    sizes = []

    def task(start, stop):
        sizes.append(stop - start)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        threads.run_parallel(task, 10**6, 1e6)
    assert max(sizes) * 1e6 <= threads.MAX_RANGE_NS
    assert sum(sizes) < 10**5


@pytest.mark.parametrize(
    ("setup", "environment", "expected"),
    [
        ("", {"OMP_NUM_THREADS": "1"}, 1),
        ("", {"NUMBA_NUM_THREADS": "1"}, 1),
        pytest.param(
            "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); ",
            {},
            1,
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks"),
        ),
        ("", {"OMP_NUM_THREADS": "1", "GPUCLUST_NUM_THREADS": "2"}, 2),
    ],
)
def test_no_more_threads_than_allowed(setup, environment, expected):
    code = f"{setup}from tests.integration.test_processes import *; print(fit_and_count_threads())"
    assert wait_for_output(
        start_python(code, **environment, PYTHONPATH=str(Path(__file__).parents[2]))
    ) == str(expected)


def test_joblib_worker_respects_thread_limit():
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert joblib.Parallel(2)([joblib.delayed(fit_and_count_threads)()]) == [1]


@pytest.mark.thorough
def test_cache_survives_concurrent_writers_and_truncation(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert [
        wait_for_output(process) for process in [start_python(PRINT_DISTANCE, **cache) for _ in range(8)]
    ] == ["5.0"] * 8
    assert wait_for_output(start_python(DISABLE_COMPILER + PRINT_DISTANCE, **cache)) == "5.0"
    for file in tmp_path.rglob("*.nbc"):
        os.truncate(file, file.stat().st_size // 2)
    assert wait_for_output(start_python(PRINT_DISTANCE, **cache)) == "5.0"
    assert wait_for_output(start_python(DISABLE_COMPILER + PRINT_DISTANCE, **cache)) == "5.0"


@pytest.fixture
def installed_environment(tmp_path):
    """Copy both packages to a temporary directory, and return the environment variables that import them."""
    for package in (gpuclust, gpuclust_kernels):
        directory = Path(package.__file__).parent
        shutil.copytree(
            directory, tmp_path / "site" / directory.name, ignore=shutil.ignore_patterns("__pycache__")
        )
    return {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": "1", "PYTHONSAFEPATH": "1"}


def test_runs_without_writable_install_or_home(installed_environment, tmp_path):
    (tmp_path / "home").touch()  # no directory can be made in a file, even by root
    before = sorted(tmp_path.rglob("*"))
    unwritable_home = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": "", "NUMBA_CACHE_DIR": ""}
    assert wait_for_output(start_python(PRINT_DISTANCE, **installed_environment, **unwritable_home)) == "5.0"
    assert sorted(tmp_path.rglob("*")) == before


def test_editing_a_helper_invalidates_cached_kernels(installed_environment, tmp_path):
    environment = installed_environment | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert wait_for_output(start_python(PRINT_DISTANCE, **environment)) == "5.0"
    source = tmp_path / "site/gpuclust_kernels/distances/metric_ops.py"
    source.write_text(source.read_text().replace("return math.sqrt(score)", "return score"))
    assert wait_for_output(start_python(PRINT_DISTANCE, **environment)) == "25.0"


def test_unstarted_worker_task_holds_no_array_reference(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "2")
    released, array = threading.Event(), np.zeros(1)
    threads._get_thread_pool(os.getpid(), 1).submit(released.wait)
    try:
        threads.run_parallel(lambda start, stop, array: None, 100, 1e6, array)
        reference, array = weakref.ref(array), None
        assert reference() is None
    finally:
        released.set()


def test_different_tiles_have_different_cache_keys():
    tiles = [
        make_dense_tile(add_square, 4, 32),
        make_dense_tile(add_abs_diff, 4, 32),
        make_dense_tile(add_abs_diff, 4, 32, stride=32),
    ]
    assert len({get_kernel_key(tile) for tile in tiles}) == 3
