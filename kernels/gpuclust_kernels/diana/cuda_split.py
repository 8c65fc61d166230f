"""DIANA on CUDA: a team is a block, and a batch of moves is one graph of five kernels."""

import math
from typing import Any

import numpy as np

from gpuclust_kernels.common.packed_rows import get_range_mask
from gpuclust_kernels.diana import state
from gpuclust_kernels.diana.batches import (
    LENGTH,
    POOL_COUNT,
    MoveBatch,
    begin_batches,
    make_speculate_kernel,
    make_verify_kernel,
    plan_batch,
)
from gpuclust_kernels.diana.clusters import SplitTasks, repack_rows, split_cluster
from gpuclust_kernels.diana.cuda_teams import MAX_TEAM_THREADS, SCRATCH_SIZE, count_team_threads
from gpuclust_kernels.diana.cuda_tiles import compute_stats_by_tile, store_distances
from gpuclust_kernels.diana.moves import compute_leaf_stats, make_move_function
from gpuclust_kernels.diana.state import (
    N_CLUSTER_FIELDS,
    NEXT_POSITION,
    ROW,
    DianaState,
    count_leaves,
    get_cluster_field,
    store_field,
)
from gpuclust_kernels.diana.teams import get_own_run, synchronize_team
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, implements, kernel_options
from gpuclust_kernels.runtime.cuda.lanes import for_each_leaf
from gpuclust_kernels.runtime.cuda.launcher import LaunchGraph, empty_aligned, launch_kernel, record_launches
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, Lanes, is_in_mask, load_lanes, store_lanes
from gpuclust_kernels.runtime.primitives import Array

# Times are in nanoseconds of one CPU thread. One block computes distances at about half its rate.
ITEM_NS = 3e5  # a longer step is faster in separate launches
BATCHED_MOVE_NS = 600  # the cost of one batched move, besides its distances
MAX_SMALL_CLUSTER_NS = 2e8  # keeps a kernel far from a display driver's timeout
POOL_SIZE = MAX_TEAM_THREADS  # one row for each thread of the team that speculates
MAX_BATCH_LENGTH = 256
MIN_POOL_COUNT, LENGTH_INCREMENT = POOL_SIZE, 8.0  # a full pool and a batch that fails both cost little
MAX_CONCURRENT_CLUSTERS = 8  # each on its own stream, since planning a batch occupies one multiprocessor
STORES_DISTANCES = True
MAX_LARGE_CLUSTERS_PER_ROUND = 16  # for a partial tree; a round costs more than an unneeded step
FIRST_BATCH_COUNT, MAX_BATCH_COUNT = 4, 16  # queued for one read-back; those after the end do nothing
PREFETCHED_MOVES = 8


def get_max_small_rows(row_count: int, pair_ns: float) -> int:
    """Return the size up to which one block per cluster is faster than batches of moves."""
    return math.isqrt(int(min(row_count * BATCHED_MOVE_NS, MAX_SMALL_CLUSTER_NS) / pair_ns))


def encode_metric(number: int) -> tuple[int, ...]:
    """The compiler knows a tuple's length. A kernel with every metric would be four times as long."""
    return (0,) * (number + 1)


implements(state.get_metric_id)(lambda metric: len(metric) - 1)


@implements(state.store_masked)
def _store_some(array: Array, offset: int, mask: int, values: Lanes) -> None:
    if is_in_mask(mask):
        store_lanes(array, offset, values)


@kernel_options(max_threads=MAX_TEAM_THREADS)
def _run_split_task(state: DianaState, tasks: SplitTasks) -> None:
    split_cluster(int(cuda.blockIdx.x), state, cuda.shared.array(SCRATCH_SIZE, np.float64), tasks)


def split_clusters(state: DianaState, tasks: SplitTasks, sizes: np.ndarray, pair_ns: float) -> None:
    """Run `split_cluster` for each of the `tasks`, whose clusters have these `sizes`."""
    launch_kernel(_run_split_task, len(sizes), count_team_threads(int(sizes.max())), state, tasks)


@device_function
def _compute_sample_stats(item: int, state: DianaState, start: int, stop: int, stride: int) -> None:
    compute_leaf_stats(state, (start >> 5) + item, start, stop, stride, True)


def compute_cluster_stats(
    state: DianaState, batch: MoveBatch, start: int, stop: int, stride: int, with_sums: bool, pair_ns: float
) -> None:
    """Run `compute_leaf_stats` on each leaf that `needs_stats`. A `stride` above 1 needs `with_sums`."""
    if stride > 1:
        for_each_leaf(_compute_sample_stats, count_leaves(stop) - (start >> 5), 0, state, start, stop, stride)
    else:
        compute_stats_by_tile(state, start, stop, with_sums)


@device_function
def _load_pool_distances(state: DianaState, batch: MoveBatch, position: int, leaf: int, mask: int) -> Lanes:
    pool = batch.pool_start
    return load_lanes(
        batch.distances, ((leaf - (pool >> 5)) * batch.source_positions.shape[0] + position - pool) * LANES
    )


@device_function
def _load_batch_distances(
    state: DianaState, batch: MoveBatch, step: int, item: int, leaf: int, mask: int
) -> Any:
    """Load the distances of PREFETCHED_MOVES moves, so that the loads overlap."""
    stored, offset = batch.distances, (item * batch.positions.shape[0] + step) * LANES
    return (
        load_lanes(stored, offset),
        load_lanes(stored, offset + LANES),
        load_lanes(stored, offset + 2 * LANES),
        load_lanes(stored, offset + 3 * LANES),
        load_lanes(stored, offset + 4 * LANES),
        load_lanes(stored, offset + 5 * LANES),
        load_lanes(stored, offset + 6 * LANES),
        load_lanes(stored, offset + 7 * LANES),
    )


_verify_batch = make_verify_kernel(_load_batch_distances, PREFETCHED_MOVES)
_speculate_moves = make_speculate_kernel(make_move_function(_load_pool_distances))


@device_function
def _verify_active_batch(item: int, state: DianaState, batch: MoveBatch, start: int, stop: int) -> None:
    if get_cluster_field(state, start, NEXT_POSITION) >= 0:
        _verify_batch(item, state, batch, start, stop)


@kernel_options(max_threads=MAX_TEAM_THREADS)
def _plan_batch(state: DianaState, batch: MoveBatch, start: int, stop: int) -> None:
    team = cuda.shared.array(SCRATCH_SIZE, np.float64)
    if get_cluster_field(state, start, NEXT_POSITION) >= 0:
        plan_batch(state, batch, team, start, stop)


@kernel_options(max_threads=MAX_TEAM_THREADS)
def _speculate_batch(state: DianaState, batch: MoveBatch, start: int, stop: int, is_first: bool) -> None:
    """Make a new batch, and pack its rows after the pool, where the tile reads them as runs."""
    team = cuda.shared.array(SCRATCH_SIZE, np.float64)
    if is_first:
        if cuda.threadIdx.x == 0:
            begin_batches(state, batch, start)
    elif batch.progress[POOL_COUNT] == 0:
        return
    else:
        _speculate_moves(state, batch, team, start, stop)
    synchronize_team()
    first = batch.pool_start + batch.source_positions.shape[0]
    low, high = get_own_run(team, first, first + int(batch.progress[LENGTH]))
    for leaf in range(low >> 5, count_leaves(high)):
        store_field(state, ROW, leaf, ALL_LANES, load_lanes(batch.rows, leaf * LANES - first))
        repack_rows(state, leaf, get_range_mask(leaf, low, high))


def _begin_moves(state: DianaState, batch: MoveBatch, start: int, stop: int) -> LaunchGraph:
    """Queue a cluster's first batch, and return the graph that verifies one batch and builds the next."""
    pool, pool_size, leaves = batch.pool_start, len(batch.source_positions), (start >> 5, count_leaves(stop))
    distance_count = max(pool_size**2, len(batch.positions) * (leaves[1] - leaves[0]) * LANES)
    batch = batch._replace(distances=empty_aligned(distance_count, np.dtype(np.float64)))
    arguments, thread_count = (state, batch, start, stop), count_team_threads(pool_size)
    launch_kernel(_speculate_batch, 1, thread_count, *arguments, True)
    with record_launches() as launches:
        store_distances(state, batch, leaves, pool + pool_size, len(batch.positions), LENGTH)
        for_each_leaf(_verify_active_batch, leaves[1] - leaves[0], 0, *arguments)
        launch_kernel(_plan_batch, 1, thread_count, *arguments)
        store_distances(state, batch, (pool >> 5, (pool + pool_size) >> 5), pool, pool_size, POOL_COUNT)
        launch_kernel(_speculate_batch, 1, thread_count, *arguments, False)
    return LaunchGraph(launches)


def make_moves(state: DianaState, tasks: list[tuple[MoveBatch, int, int]], pair_ns: float) -> None:
    """Complete the splinter group of each task's cluster, which is given by its start and stop."""
    import cupy

    graphs = {start: _begin_moves(state, batch, start, stop) for batch, start, stop in tasks}
    streams = {start: cupy.cuda.Stream(non_blocking=True) for start in graphs}
    cupy.cuda.get_current_stream().synchronize()
    # Each batch moves at least one row, at the latest when it is retried.
    max_batch_count, batch_count = 2 * max(stop - start for _, start, stop in tasks), FIRST_BATCH_COUNT
    try:
        for _ in range(0, max_batch_count, FIRST_BATCH_COUNT):
            for start in [*streams] * batch_count:
                with streams[start]:
                    graphs[start].replay()
            for start in [*streams]:
                with streams[start]:
                    if state.clusters[start * N_CLUSTER_FIELDS + NEXT_POSITION].get() < 0:
                        del streams[start]
            if not streams:
                return
            batch_count = min(2 * batch_count, MAX_BATCH_COUNT)
    finally:
        for stream in streams.values():  # the memory pool does not know that these streams use its arrays
            stream.synchronize()
    raise RuntimeError(f"A split did not end within {max_batch_count:,} batches of moves.")
