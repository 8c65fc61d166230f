"""Runs kernels over ranges of items on a pool of threads.

Numba's own threading layers abort under concurrent callers or after a fork. Returning to Python
between ranges also lets Ctrl-C through.
"""

import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.thread_count import get_thread_count as get_thread_count

MIN_RANGE_NS = 60e3  # about what it costs to wake a thread and pass it the GIL
TARGET_RANGE_NS = 400e3  # ranges above this are split further, so that threads finish together
MAX_RANGE_NS = 30e6  # keeps Ctrl-C prompt even where a cost is underestimated tenfold
RANGES_PER_THREAD = 8
MAX_RANGE_GROWTH = 4  # the most by which one paced range may exceed the last


class _ThreadPool:
    """Workers that call queued functions. `ThreadPoolExecutor` takes as long for a call as a short range."""

    def __init__(self, n_workers: int) -> None:
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.submit, self.n_workers = self._queue.put, 0
        with suppress(RuntimeError):  # no more threads can start, or the interpreter is exiting
            while self.n_workers < n_workers:
                threading.Thread(target=self._run_worker, name="gpuclust", daemon=True).start()
                self.n_workers += 1

    def _run_worker(self) -> None:
        while True:
            self._queue.get()()


@cache
def _get_thread_pool(process_id: int, n_workers: int) -> _ThreadPool:
    """Keyed on the process, because a forked child inherits the pool but not its threads."""
    return _ThreadPool(n_workers)


class _WorkerTask:
    """One call on a worker, which holds the lock while it runs."""

    def __init__(self, function: Callable[[], None], errors: list[BaseException]) -> None:
        self._function, self._errors, self._lock = function, errors, threading.Lock()

    def __call__(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._function()
            except BaseException as error:
                self._errors.append(error)
            self._lock.release()

    def wait_or_cancel(self) -> None:
        self._lock.acquire()
        del self._function, self._errors  # a cancelled task stays queued, and must not keep arrays alive


def _run_on_threads(
    run_ranges: Callable[[], None], n_threads: int, thread_limit: int, drain_ranges: Callable[[], object]
) -> None:
    """Call `run_ranges` on `n_threads` threads, this one included. `drain_ranges` makes them return."""
    pool = _get_thread_pool(os.getpid(), thread_limit - 1)
    errors: list[BaseException] = []
    tasks = [_WorkerTask(run_ranges, errors) for _ in range(min(n_threads - 1, pool.n_workers))]
    try:
        for task in tasks:
            pool.submit(task)
        run_ranges()
    finally:
        drain_ranges()
        for task in tasks:
            task.wait_or_cancel()
    if errors:
        raise errors[0]


class WorkspacePool:
    """Scratch memory that is reused by consecutive calls to `run_parallel`."""

    def __init__(self, make_workspace: Callable[[], Any]) -> None:
        self._make_workspace = make_workspace
        self._workspaces: list[Any] = []

    def acquire(self) -> Callable[[], tuple[Any]]:
        """Return the `scratch` argument for one call."""
        unused = self._workspaces.copy()

        def take_workspace() -> tuple[Any]:
            try:
                return (unused.pop(),)
            except IndexError:
                self._workspaces.append(workspace := self._make_workspace())
                return (workspace,)

        return take_workspace


def run_parallel(
    task: Callable[..., Any],
    count: int,
    item_ns: float,
    *args: Any,
    scratch: Callable[[], tuple[Any, ...]] = tuple,
    multiple: int = 1,
    max_threads: int = sys.maxsize,
) -> list[Any]:
    """Call ``task(start, stop, *args, *scratch())`` over ``range(count)``; results come in any order.

    `item_ns` is the estimated time of one item. Each of at most `max_threads` threads calls `scratch` once.
    Ranges start at multiples of `multiple`.
    """
    total_ns = count * item_ns
    if total_ns < 2 * MIN_RANGE_NS:
        return [task(0, count, *args, *scratch())]
    thread_limit = get_thread_count()
    n_threads = min(thread_limit, max_threads, int(total_ns / MIN_RANGE_NS))
    thread_ns = total_ns / n_threads
    ranges_per_thread = max(min(thread_ns / TARGET_RANGE_NS, RANGES_PER_THREAD), thread_ns / MAX_RANGE_NS)
    size = math.ceil(count / (n_threads * math.ceil(ranges_per_thread)) / multiple) * multiple
    starts = iter(range(0, count, size))
    results: list[Any] = []

    def run_ranges() -> None:
        workspace = None
        for start in starts:
            workspace = scratch() if workspace is None else workspace
            results.append(task(start, min(start + size, count), *args, *workspace))

    _run_on_threads(run_ranges, n_threads, thread_limit, lambda: deque(starts, 0))
    return results


def run_paced(task: Callable[..., None], count: int, min_item_ns: float, *args: Any) -> None:
    """Like `run_parallel`, for items that take at least `min_item_ns`. Measured times size the ranges."""
    useful_threads, lock, cursor = math.ceil(count * min_item_ns / MIN_RANGE_NS), threading.Lock(), 0

    def claim_range(size: int) -> int:
        nonlocal cursor
        with lock:
            cursor += size
            return cursor - size

    def run_ranges() -> None:
        size = math.ceil(MIN_RANGE_NS / min_item_ns / MAX_RANGE_GROWTH)
        while (start := claim_range(size)) < count:
            start_time_ns = time.perf_counter_ns()
            task(start, min(start + size, count), *args)
            size = math.ceil(
                size * min(MAX_RANGE_GROWTH, TARGET_RANGE_NS / (time.perf_counter_ns() - start_time_ns + 1))
            )

    if useful_threads > 1:
        _run_on_threads(
            run_ranges,
            min(thread_limit := get_thread_count(), useful_threads),
            thread_limit,
            lambda: claim_range(count),
        )
    else:
        run_ranges()


@cache
def make_range_kernel(item: Callable[..., None], reorder: bool = False) -> Callable[..., None]:
    def run_range(start: int, stop: int, args: tuple[Any, ...]) -> None:
        for i in range(start, stop):
            item(i, *args)

    return kernel(run_range, reorder)


def for_each(
    item: Callable[..., None], count: int, item_ns: float, *args: Any, reorder: bool = False
) -> None:
    """Call the portable ``item(i, *args)`` for each ``i`` in ``range(count)``."""
    run_parallel(make_range_kernel(item, reorder), count, item_ns, args)
