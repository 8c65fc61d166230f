"""The arrays of the CPU's nearest-center search."""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.cpu_panels import (
    PackBuffers,
    PanelFormat,
    Panels,
    RowSource,
    allocate_pack_buffers,
)
from gpuclust_kernels.nearest_center.cpu_centers import CenterTileArrays
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import empty_aligned, get_item, set_item
from gpuclust_kernels.runtime.primitives import Array

GROUP_BATCH_SIZE = 16  # per-group arrays are padded to a multiple of this


class CenterGroups(NamedTuple):
    """The centers, in groups of `size` consecutive positions."""

    size: int
    values: Array  # unmodified, for exact distances
    tiles: CenterTileArrays
    center_indices: Array  # per position; -1 for padding
    drift: Array  # this and the next two: the maximum of each group
    error: Array
    max_norm: Array


class SearchState(NamedTuple):
    X: Array  # unmodified, for exact distances
    p: float
    source: RowSource
    panels: Panels  # of all rows, or empty if each panel is packed on demand
    is_packed: bool  # whether `panels` has been filled
    labels: Array
    sorted_labels: Array  # `labels` in `source.order`; empty if the rows are not sorted
    slack: Array  # (n_panels, n_padded_groups), or empty if no bounds are kept
    has_own_center: Array  # same shape: whether the group may hold the center of a row of the panel


class SearchBuffers(NamedTuple):
    pack_buffers: PackBuffers
    scan_groups: Array  # indices of the groups to score; `n` indexes this list
    ambiguous_groups: Array  # the n of each group that holds a candidate for some row
    scores: Array  # (positions of the scanned groups, lanes)
    min_scores: Array  # (n, lanes)
    limits: Array  # (n, lanes): the maximum score of a candidate
    candidates: Array  # pairs of a center index and the mask of lanes for which it is a candidate
    best_centers: Array  # this and the following fields: (lanes,)
    rows: Array
    best: Array
    second: Array


@inline
def get_group_size(groups: CenterGroups, g: int) -> int:
    return min(groups.size, len(groups.center_indices) - g * groups.size)


def allocate_search_buffers(
    layout: PanelFormat, n_features: int, group_count: int, group_size: int
) -> SearchBuffers:
    lanes = layout.lanes
    n_positions = group_count * group_size
    scan_groups = empty_aligned(group_count, np.int64)
    scan_groups[:] = np.arange(group_count)
    return SearchBuffers(
        pack_buffers=allocate_pack_buffers(layout, n_features),
        scan_groups=scan_groups,
        ambiguous_groups=empty_aligned(group_count + 1, np.int64),
        scores=empty_aligned(n_positions * lanes, layout.dtype),
        min_scores=empty_aligned(group_count * lanes, layout.dtype),
        limits=empty_aligned(group_count * lanes, layout.dtype),
        best_centers=empty_aligned(lanes, np.int32),
        candidates=empty_aligned(2 * n_positions + 2, np.int64),
        rows=empty_aligned(lanes, np.int64),
        best=empty_aligned(lanes, np.float64),
        second=empty_aligned(lanes, np.float64),
    )


@kernel
def update_group_maxima(groups: CenterGroups, drifts: Array, rel_factor: float) -> None:
    """Set each group's maximum drift, error and norm. `drifts` has shape (n_centers,)."""
    tiles = groups.tiles
    for first in range(0, len(drifts), groups.size):
        drift = error = norm = 0.0
        for position in range(first, min(first + groups.size, len(drifts))):
            drift = max(drift, get_item(drifts, get_item(groups.center_indices, position)))
            if get_item(tiles.squares, position) < math.inf:
                error = max(error, get_item(tiles.errors, position))
                norm = max(
                    norm, math.sqrt(get_item(tiles.squares, position)) + get_item(tiles.errors, position)
                )
        g = first // groups.size
        set_item(groups.drift, g, drift)
        set_item(groups.error, g, error)
        set_item(groups.max_norm, g, norm * rel_factor)
