"""The steps of a Lloyd iteration that work on centers, and the status that lets it run without the host.

`status` is int32: the state, and the number of iterations completed. Once the state is STOPPED or above,
every kernel of an iteration returns at once, so the host can queue iterations before it knows that they are
needed. An empty `status` never stops.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.centroids.sums import add_limbs, bound_drift
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum, reduce_two_smallest
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select

STATE, ITERATION_COUNT = 0, 1
RUNNING, LAST_ITERATION, STOPPED, EMPTY_CLUSTER = range(4)
_COLUMN_THREADS, _CENTER_THREADS = 128, 512
_CENTER_WARPS = _CENTER_THREADS // LANES
# The host adds the shifts in another order and has the last word, so the device stops a little early.
_TOLERANCE_FACTOR = 1 + 1e-9


@device_function
def is_stopped(status: Array) -> bool:
    return status.shape[0] > 0 and status[STATE] >= STOPPED


@device_function
def _add_in_order(total: float, term: float, count: int, terms: Array) -> float:
    """Add the first `count` threads' `term` to `total`, left to right. The whole block calls."""
    cuda.syncthreads()
    terms[cuda.threadIdx.x] = term
    cuda.syncthreads()
    for index in range(min(count, _COLUMN_THREADS)):
        total += terms[np.uint64(index)]
    return total


def _update_centers(
    sums: Array,
    unit: float,
    is_spherical: bool,
    centers: Array,
    previous: Array,
    report: Array,
    status: Array,
) -> None:
    """`sums.update_center` with a block for each center, in place. `previous` gets the old
    values."""
    terms, j, width = cuda.shared.array(_COLUMN_THREADS, np.float64), cuda.blockIdx.x, centers.shape[1]
    if status[STATE] != RUNNING:
        return
    weight = divisor = add_limbs(sums, j, width) / unit
    if is_spherical:
        square = 0.0
        for first in range(0, width, _COLUMN_THREADS):
            value = add_limbs(sums, j, min(first + cuda.threadIdx.x, width - 1))
            square = _add_in_order(square, multiply_unfused(value, value), width - first, terms)
        divisor = math.sqrt(square)
    shift = 0.0
    for first in range(0, width, _COLUMN_THREADS):
        column, difference = first + cuda.threadIdx.x, 0.0
        if column < width:
            previous[j, column] = centers[j, column]
            if divisor > 0.0:
                centers[j, column] = add_limbs(sums, j, column) / divisor
            difference = np.float64(centers[j, column]) - np.float64(previous[j, column])
        shift = _add_in_order(shift, multiply_unfused(difference, difference), width - first, terms)
    if cuda.threadIdx.x == 0:
        report[0, j], report[1, j] = shift, weight


def _check_iteration(report: Array, tolerance: float, status: Array) -> None:
    """One block decides from the shifts and weights in `report` whether the iteration goes on."""
    totals, total, has_empty = cuda.shared.array(_CENTER_WARPS, np.float64), 0.0, False
    for j in range(cuda.threadIdx.x, report.shape[1], _CENTER_THREADS):
        total, has_empty = total + report[0, j], has_empty | (report[1, j] == 0.0)
    total = reduce_sum(total, LANES)
    if get_lane_id() == 0:
        totals[cuda.threadIdx.x // LANES] = total
    has_empty = cuda.syncthreads_or(np.int32(has_empty)) != 0
    if cuda.threadIdx.x == 0:
        for warp in range(1, _CENTER_WARPS):
            total += totals[warp]
        if status[STATE] != RUNNING:
            status[STATE] = max(status[STATE], STOPPED)
        elif has_empty:
            status[STATE] = EMPTY_CLUSTER
        else:
            status[STATE] = LAST_ITERATION if total <= tolerance else RUNNING
            status[ITERATION_COUNT] += 1


def update_centers(
    sums: Array,
    unit: float,
    is_spherical: bool,
    centers: Array,
    previous: Array,
    report: Array,
    tolerance: float,
    status: Array,
) -> None:
    """Move `centers` to their means, and set the state. After EMPTY_CLUSTER, `previous` holds the valid
    ones."""
    launch_kernel(
        _update_centers,
        len(centers),
        _COLUMN_THREADS,
        sums,
        unit,
        is_spherical,
        centers,
        previous,
        report,
        status,
    )
    launch_kernel(_check_iteration, 1, _CENTER_THREADS, report, tolerance * _TOLERANCE_FACTOR, status)


class Drifts(NamedTuple):
    """Upper bounds on how far the centers moved, in the type of the rows' bounds."""

    own: Array  # (centers,)
    with_largest_other: Array  # (centers,): what a row of that center loses of its slack (Hamerly, 2010)
    group_maxima: Array  # (groups,), or empty


def _compute_drifts(
    shifts: Array, center_order: Array, group_size: int, drifts: Drifts, counters: Array, extremes: Array
) -> None:
    """One block fills `drifts` from the squared `shifts`, and zeroes `counters` and `extremes` for a
    search."""
    top_two, thread = cuda.shared.array((2, _CENTER_WARPS), np.float64), cuda.threadIdx.x
    center_count, largest, second = shifts.shape[0], 0.0, 0.0
    for j in range(thread, center_count, _CENTER_THREADS):
        drifts.own[j] = drift = bound_drift(math.sqrt(shifts[j]))
        largest, second = max(largest, drift), max(second, min(largest, drift))
    least, _, next_least = reduce_two_smallest(-largest, 0, -second, LANES)
    if get_lane_id() == 0:
        top_two[0, thread // LANES], top_two[1, thread // LANES] = least, next_least
    cuda.syncthreads()
    warp = get_lane_id() & (_CENTER_WARPS - 1)
    least, _, next_least = reduce_two_smallest(top_two[0, warp], 0, top_two[1, warp], _CENTER_WARPS)
    for j in range(thread, center_count, _CENTER_THREADS):
        drift = bound_drift(math.sqrt(shifts[j]))
        drifts.with_largest_other[j] = drift - select(drift == -least, next_least, least)
    for group in range(thread // LANES, drifts.group_maxima.shape[0], _CENTER_WARPS):
        largest = 0.0
        for position in range(
            group * group_size + get_lane_id(), min((group + 1) * group_size, center_count), LANES
        ):
            largest = max(largest, shifts[np.uint64(center_order[np.uint64(position)])])
        largest = -reduce_two_smallest(-largest, 0, 0.0, LANES)[0]
        if get_lane_id() == 0:
            drifts.group_maxima[group] = bound_drift(math.sqrt(largest))
    if thread < counters.shape[0]:
        counters[thread, counters.shape[1] - 1] = 0
    if thread < extremes.shape[0]:
        extremes[thread] = 0


def prepare_search(
    shifts: Array, center_order: Array, group_size: int, drifts: Drifts, lists: Array, extremes: Array
) -> None:
    """Fill `drifts`, empty each of the `lists`, and reset the `extremes` of the packed centers."""
    launch_kernel(
        _compute_drifts, 1, _CENTER_THREADS, shifts, center_order, group_size, drifts, lists, extremes
    )
