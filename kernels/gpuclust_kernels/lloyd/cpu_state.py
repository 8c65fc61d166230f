"""The arrays of one run of Lloyd's algorithm."""

from typing import NamedTuple

import numpy as np

from gpuclust_kernels.centroids.sums import SumTerms
from gpuclust_kernels.distances.bounds import ErrorBound
from gpuclust_kernels.distances.cpu_tile import PANEL_REGISTERS
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import CACHE_LINE_BYTES, empty_aligned
from gpuclust_kernels.runtime.primitives import Array

REGISTER_LANES = get_lane_count(np.float32)
LANES = PANEL_REGISTERS * REGISTER_LANES  # rows in a panel

# Indices into `LloydArrays.status`.
PASS_COUNT = 0  # completed passes over the rows
OUTCOME = 1  # why the last call returned before its last step, or RUNNING
IS_PRUNING = 2  # whether this pass sorts the rows by label, and skips distant centers
MOVES_ROWS = 3  # whether this pass also updates the sums, of which each thread then needs a copy
ACTIVE_ROWS, SCORED_PAIRS, EXACT_PAIRS = 4, 5, 6  # of the last pass; also indices into a thread's counters
STATUS_SIZE = 2 * CACHE_LINE_BYTES // 8
RUNNING, CONVERGED, EMPTY_CLUSTER, IMPRECISE = range(4)

# Indices into `LloydArrays.summary`.
ERROR_PER_NORM = 0  # the maximum ratio of a center's quantization error to its norm
LASTING_SLACK = 1  # a slack that would outlast a few center updates like the last


class PackedRows(NamedTuple):
    """Rows or centers, from which panels are gathered."""

    values: Array  # unmodified
    words: Array  # (n, stride): as the tile reads them. Empty for rows that are not quantized


class LloydSettings(NamedTuple):
    error_bound: ErrorBound
    is_transposed: bool  # whether a panel is transposed for the tile, as float rows always are
    block_rows: int  # rows that are filtered, sorted and moved together
    first_block_rows: int  # the same in the first pass, which keeps a block in the cache for its sums
    pair_cycles: float  # the cost of one score
    max_exact_pairs: float  # per active row; with more, the outcome is IMPRECISE
    tolerance: float  # of the sum of `shifts`


class LloydArrays(NamedTuple):
    """The per-cluster arrays, except `shifts` and `is_stale`, are padded to a multiple of LANES."""

    rows: PackedRows
    centers: PackedRows
    origin: Array  # is subtracted from both, in their dtype
    terms: SumTerms
    multiplicities: Array  # per row, or one for all
    sums: Array
    labels: Array
    counted_labels: Array  # the cluster whose sums hold each row
    expiries: Array  # per row: the value of its cluster's clock at which its label must be checked again
    clocks: Array  # per cluster
    drifts: Array  # per cluster: an upper bound on its center's last displacement
    path_lengths: Array  # per cluster: the sum of its center's drifts
    panel_bounds: Array  # (n_panels, clusters), or empty: see `cpu_bounds`
    panel_radii: Array  # per row, if there are `panel_bounds`
    shifts: Array  # per cluster: its center's last squared displacement
    is_stale: Array  # per cluster: whether its rows have changed since its center was computed
    separations: Array  # lower bounds on the distances between centers; empty if there are too few rows
    reaches: Array  # (n_threads, clusters): see `cpu_iteration`
    counters: Array  # (n_threads, STATUS_SIZE)
    status: Array
    summary: Array


class LloydBuffers(NamedTuple):
    """One thread's scratch space."""

    thread_index: int  # into `reaches`, `counters`, and `sums` if MOVES_ROWS
    panel: Array  # (stride, LANES)
    scores: Array  # (listed centers, LANES)
    listed: Array  # the centers to score
    starts: Array  # the offsets of a panel's rows, then of the next panel's
    active: Array  # the rows of a block whose bound has expired
    ordered: Array  # `active` sorted by label, or the rows of the panels that are searched whole
    moved: Array  # for each row of a block that changed cluster: its index, and its old and new label
    counts: Array  # per cluster
    center: Array  # (1, padded features), in the rows' dtype
    lane_values: Array  # (2, LANES) in float32
    best_centers: Array  # this and the following fields: as in `SearchBuffers`
    candidates: Array
    rows: Array
    best: Array
    second: Array


def allocate_buffers(arrays: LloydArrays, settings: LloydSettings, thread_index: int) -> LloydBuffers:
    (X, words), width = arrays.rows, len(arrays.clocks)
    stride, n_listed = words.shape[1], width + LANES
    floats = empty_aligned((stride + n_listed + 3, LANES), np.float32)
    block_size = settings.block_rows + 3 * LANES
    indices = np.empty(5 * block_size, np.int64)
    integers, distances = np.empty(4 * n_listed + 2 * LANES, np.int64), np.empty(2 * LANES)
    return LloydBuffers(
        thread_index,
        panel=floats[:stride],
        scores=floats[stride:-3],
        listed=integers[:n_listed],
        starts=integers[n_listed : n_listed + 2 * LANES],
        active=indices[:block_size],
        ordered=indices[block_size : 2 * block_size],
        moved=indices[2 * block_size :],
        counts=integers[n_listed + 2 * LANES : 2 * n_listed + LANES],
        center=np.empty((1, X.shape[1] + LANES), X.dtype),
        lane_values=floats[-3:-1],
        best_centers=floats[-1].view(np.int32),
        candidates=integers[2 * n_listed + LANES : -LANES],
        rows=integers[-LANES:],
        best=distances[:LANES],
        second=distances[LANES:],
    )
