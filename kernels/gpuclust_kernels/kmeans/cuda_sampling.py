"""Draws the candidates of a k-means++ round on the device, with the arithmetic of `run_kmeans_plus_plus`.

The host uploads every random number once. Sums run left to right as they do there, so the draws are the same.
"""

from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.kmeans.seeding import SeedingState
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, libdevice
from gpuclust_kernels.runtime.cuda.launcher import launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id
from gpuclust_kernels.runtime.lanes import LANES, ballot, count_bits, shuffle
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select

SEED_COUNT, IS_EXHAUSTED = 0, 1
_THREADS, _STAGED_TOTALS = 256, 4096
_UNROLL = 8  # loads that go ahead of the dependent additions


class Round(NamedTuple):
    """The state of k-means++ between two kernels."""

    status: Array  # int32: the seeds so far, this round's included; whether every row with weight is a seed
    uniforms: Array  # (rounds, candidates) float64
    chunk_totals: Array  # weight times cost, added up in each chunk of rows
    running_totals: Array
    candidates: Array  # int64 rows
    gains: Array  # float64, for each candidate
    rounding_constant: Array  # (1,): makes the terms of a gain add up exactly, in any order


@device_function
def _compute_running_sums(values: Array, count: int, total: float) -> float:
    """Replace `values` with their running sums from `total`. Entries up to a multiple of _UNROLL must be
    set."""
    loaded = cuda.local.array(_UNROLL, np.float64)
    for first in range(0, count, _UNROLL):
        for offset in range(_UNROLL):
            loaded[offset] = values[np.uint64(first + offset)]
        for offset in range(_UNROLL):
            values[np.uint64(first + offset)] = total = total + loaded[offset]
    return total


@device_function
def _find_chunk(running_totals: Array, target: float) -> int:
    """The number of running totals that are at most `target`, by a LANES-ary search. The whole warp calls."""
    low, high = 0, running_totals.shape[0]
    while low < high:
        step = (high - low + LANES - 1) // LANES
        index = low + (get_lane_id() + 1) * step - 1
        below_count = count_bits(ballot(index < high and running_totals[np.uint64(index)] <= target))
        low, high = low + below_count * step, min(low + (below_count + 1) * step - 1, high)
    return low


@device_function
def _find_row(seeds: SeedingState, first: int, stop: int, before: float, target: float) -> int:
    """The first row at which `before` plus the running sum from `first` passes `target`. The whole warp
    calls."""
    total, row = 0.0, first
    for start in range(first, stop, LANES):
        i = min(start + get_lane_id(), stop - 1)
        term = multiply_unfused(seeds.closest[np.uint64(i)], get_row_value(seeds.weights, i))
        for source in range(LANES):
            total += shuffle(term, source)
            row += select(before + total > target, 0, 1)
    return min(row, stop - 1)


def _draw_candidates(seeds: SeedingState, state: Round, chunk_size: int) -> None:
    """One block. A warp draws one candidate at a time."""
    staged, thread = cuda.shared.array(_STAGED_TOTALS, np.float64, alignment=16), cuda.threadIdx.x
    chunk_count, round_index, total = state.chunk_totals.shape[0], state.status[SEED_COUNT] - 1, 0.0
    for first in range(0, chunk_count, _STAGED_TOTALS):
        count = min(_STAGED_TOTALS, chunk_count - first)
        for index in range(thread, (count + _UNROLL - 1) & -_UNROLL, _THREADS):
            staged[index] = state.chunk_totals[np.uint64(first + index)] if index < count else 0.0
        cuda.syncthreads()
        if thread == 0:
            total = _compute_running_sums(staged, count, total)
        cuda.syncthreads()
        for index in range(thread, count, _THREADS):
            state.running_totals[np.uint64(first + index)] = staged[index]
        cuda.syncthreads()
    total = state.running_totals[chunk_count - 1]
    if thread == 0:
        state.status[IS_EXHAUSTED] = total == 0.0
        if total != 0.0:
            state.status[SEED_COUNT] = round_index + 2
            state.rounding_constant[0] = libdevice.ldexp(
                1.5, np.int32(max(libdevice.ilogb(total) + 2, -1022))
            )
    if total == 0.0:
        return
    for slot in range(thread // LANES, state.candidates.shape[0], _THREADS // LANES):
        target = min(
            multiply_unfused(state.uniforms[round_index, slot], total), libdevice.nextafter(total, 0.0)
        )
        chunk = _find_chunk(state.running_totals, target)
        before = state.running_totals[np.uint64(chunk - 1)] if chunk > 0 else 0.0
        first = chunk * chunk_size
        row = _find_row(seeds, first, min(first + chunk_size, seeds.closest.shape[0]), before, target)
        if get_lane_id() == 0:
            state.candidates[slot], state.gains[slot] = row, 0.0


def draw_candidates(seeds: SeedingState, state: Round, chunk_size: int) -> None:
    """Start a round, unless no row is left to draw."""
    launch_kernel(_draw_candidates, 1, _THREADS, seeds, state, chunk_size)
