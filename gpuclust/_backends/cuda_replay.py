"""Runs a loop on the device by replaying its body from a CUDA graph, with few read-backs."""

import time
from collections.abc import Callable

from gpuclust_kernels.runtime.cuda.launcher import LaunchGraph

MAX_BATCH_SECONDS = 0.1  # between two read-backs, so that Ctrl-C and the progress bar respond


def replay_steps(
    graph: LaunchGraph,
    read_status: Callable[[], tuple[int, bool]],
    max_steps: int,
    batch_sizes: tuple[int, int],
    on_step: Callable[[], None],
) -> int:
    """Replay `graph` until the loop stops or has completed `max_steps`, and return the completed steps.

    `read_status` returns the completed steps and whether the loop has stopped; a replay after that must do
    nothing. `batch_sizes` holds the first and the maximum number of replays between two calls to it.
    """
    step_count, is_stopped, (batch_size, max_batch_size) = 0, False, batch_sizes
    while step_count < max_steps and not is_stopped:
        start_time, batch_size = time.perf_counter(), min(batch_size, max_steps - step_count)
        for _ in range(batch_size):
            graph.replay()
        previous_count, (step_count, is_stopped) = step_count, read_status()
        for _ in range(previous_count, step_count):
            on_step()
        affordable_size = int(batch_size * MAX_BATCH_SECONDS / (time.perf_counter() - start_time))
        batch_size = max(1, min(2 * batch_size, max_batch_size, affordable_size))
    return step_count
