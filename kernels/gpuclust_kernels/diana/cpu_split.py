"""DIANA on the CPU: a team is one thread, and a state machine runs the steps of a large cluster."""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import overload

from gpuclust_kernels.diana import state, teams
from gpuclust_kernels.diana.batches import (
    LENGTH,
    POOL_COUNT,
    MoveBatch,
    begin_batches,
    make_speculate_kernel,
    make_verify_kernel,
    plan_batch,
)
from gpuclust_kernels.diana.clusters import SplitTasks, split_cluster
from gpuclust_kernels.diana.distances import compute_leaf_distances
from gpuclust_kernels.diana.moves import compute_leaf_stats, move_row, needs_stats
from gpuclust_kernels.diana.state import NEXT_POSITION, DianaState, count_leaves, get_cluster_field
from gpuclust_kernels.runtime.cpu.compiler import OPTIONS, inline
from gpuclust_kernels.runtime.cpu.lanes import for_each_leaf
from gpuclust_kernels.runtime.cpu.memory import emit_address
from gpuclust_kernels.runtime.cpu.state_machine import run_state_machine
from gpuclust_kernels.runtime.cpu.vectors import I32, IntrinsicDefinition, call_llvm, implements
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, Lanes
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.state_machine import FIRST_USER_SLOT, STEP, set_next_step

ITEM_NS = 3e6  # a longer step is faster on several threads
POOL_SIZE = 4 * LANES  # rows outside a pool of this size seldom invalidate a batch
MAX_BATCH_LENGTH = 64
MIN_POOL_COUNT, LENGTH_INCREMENT = LANES, 1.0  # small, because a rejected batch recomputes its distances
MAX_CONCURRENT_CLUSTERS = 1
STORES_DISTANCES = False
MAX_LARGE_CLUSTERS_PER_ROUND = 1  # for a partial tree, where one step can make the others unnecessary

BEGIN, STATS, VERIFY, PLAN = range(4)  # the state machine's steps
# The entries of `control`. A STRIDE of 0 asks for moves, and LEAF_NS is the cost of a leaf against one row.
START, END, STRIDE, ROUNDING_CONSTANT, LEAF_NS, CONTROL_SIZE = range(FIRST_USER_SLOT, FIRST_USER_SLOT + 6)
NO_TEAM = 0


def get_max_small_rows(row_count: int, pair_ns: float) -> int:
    """Return 0: ITEM_NS alone selects the clusters that run on several threads."""
    return 0


def encode_metric(number: int) -> int:
    """One compilation serves every metric: the branch costs little beside a leaf's arithmetic."""
    return number


@implements(state.get_metric_id)
def _metric_number(metric: Any) -> IntrinsicDefinition:
    return metric(metric), lambda c, b, s, args: args[0]


@implements(state.store_masked)
def _store_some(array: Any, offset: Any, mask: Any, values: Any) -> IntrinsicDefinition:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_address(context, builder, array, args[0], args[1], LANES)
        pointer, lanes = builder.bitcast(pointer, args[3].type.as_pointer()), builder.trunc(args[2], I32)
        with builder.if_else(builder.icmp_unsigned("==", lanes, I32(ALL_LANES)), likely=True) as (
            every,
            some,
        ):
            with every:
                builder.store(args[3], pointer, align=1)
            with some:
                mask = builder.bitcast(lanes, ir.VectorType(ir.IntType(1), LANES))
                call_llvm(builder, "masked.store.{0}.p0", ir.VoidType(), args[3], pointer, I32(1), mask)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.int64, values), emit


_overload = partial(overload, jit_options=OPTIONS | {"forceinline": True}, strict=False)
_overload(teams.get_own_run)(lambda team, start, stop: lambda team, start, stop: (start, stop))
_overload(teams.reduce_team_max)(lambda team, value: lambda team, value: value)
_overload(teams.reduce_team_argmin)(lambda team, key, index: lambda team, key, index: index)
_overload(teams.scan_team)(lambda team, count: lambda team, count: (0, count))
_overload(teams.synchronize_team)(lambda: lambda: None)


@inline
def _run_split_task(item: int, state: DianaState, tasks: SplitTasks) -> None:
    split_cluster(item, state, NO_TEAM, tasks)


def split_clusters(state: DianaState, tasks: SplitTasks, sizes: np.ndarray, pair_ns: float) -> None:
    """Run `split_cluster` for each of the `tasks`, whose clusters have these `sizes`."""
    item_ns = pair_ns * min(tasks.max_pairs, float(np.square(sizes).mean())) + 200
    for_each_leaf(_run_split_task, len(sizes), item_ns, state, tasks)


@inline
def _compute_distances(
    state: DianaState, batch: MoveBatch, step: int, item: int, leaf: int, mask: int
) -> tuple[Lanes]:
    return (compute_leaf_distances(state, int(batch.positions[np.uint64(step)]), leaf, mask),)


_verify_batch, _speculate_moves = make_verify_kernel(_compute_distances, 1), make_speculate_kernel(move_row)


@inline
def _run_item(item: int, control: Array, state: DianaState, batch: MoveBatch) -> None:
    start, stop = control[START], control[END]
    if control[STEP] == VERIFY:
        _verify_batch(item, state, batch, start, stop)
    elif control[STEP] == PLAN:
        plan_batch(state, batch, NO_TEAM, start, stop)
        if batch.progress[POOL_COUNT] > 0:
            _speculate_moves(state, batch, NO_TEAM, start, stop)
    elif needs_stats(state, (start >> 5) + item, start, stop, control[ROUNDING_CONSTANT] != 0):
        compute_leaf_stats(
            state, (start >> 5) + item, start, stop, control[STRIDE], control[ROUNDING_CONSTANT] != 0
        )


@inline
def _plan_step(control: Array, state: DianaState, batch: MoveBatch) -> None:
    start, stop, step, leaf_ns = control[START], control[END], control[STEP], control[LEAF_NS]
    leaf_count = count_leaves(stop) - (start >> 5)
    if control[STRIDE] > 0:
        item_ns = leaf_ns * (1 + (stop - start) // control[STRIDE])
        set_next_step(control, STATS, leaf_count if step == BEGIN else 0, item_ns)
    elif step == VERIFY:
        set_next_step(control, PLAN, 1, leaf_ns * POOL_SIZE)
    else:
        if step == BEGIN:
            begin_batches(state, batch, start)
        item_count = leaf_count if get_cluster_field(state, start, NEXT_POSITION) >= 0 else 0
        set_next_step(control, VERIFY, item_count, leaf_ns * int(batch.progress[LENGTH]))


def _run_steps(state: DianaState, batch: MoveBatch, settings: tuple[int, ...], pair_ns: float) -> None:
    control = np.zeros(CONTROL_SIZE, np.int64)
    control[START:] = *settings, math.ceil(LANES * pair_ns)
    run_state_machine(_run_item, _plan_step, control, state, batch)


def compute_cluster_stats(
    state: DianaState, batch: MoveBatch, start: int, stop: int, stride: int, with_sums: bool, pair_ns: float
) -> None:
    """Run `compute_leaf_stats` on each leaf that `needs_stats`."""
    _run_steps(state, batch, (start, stop, stride, with_sums), pair_ns)


def make_moves(state: DianaState, tasks: list[tuple[MoveBatch, int, int]], pair_ns: float) -> None:
    """Complete the splinter group of each task's cluster, which is given by its start and stop."""
    for batch, start, stop in tasks:
        _run_steps(state, batch, (start, stop, 0, False), pair_ns)
