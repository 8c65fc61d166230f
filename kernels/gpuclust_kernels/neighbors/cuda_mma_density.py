"""DBSCAN's three reductions for `cuda_mma_radius.reduce_neighbors`. All arrays are indexed by position.

Where a thread reads what other threads write, a stale value only causes redundant work.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.common.union_find import find_root, union_sets
from gpuclust_kernels.neighbors.components import NO_CORE
from gpuclust_kernels.neighbors.cuda_mma_radius import NeighborReduction
from gpuclust_kernels.neighbors.radius import NO_LABEL
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.lanes import LANES, count_bits, find_lowest_bit
from gpuclust_kernels.runtime.primitives import Array, Number


class WeightState(NamedTuple):
    weights: Array
    early_exit_weight: Number
    out: Array


@device_function
def _accept_all(state: WeightState, a: int, b: int) -> bool:
    return True


@device_function
def _is_below_limit(state: WeightState, i: int) -> bool:
    return state.out[np.uint64(i)] < state.early_exit_weight


@device_function
def _sum_weights(weights: Array, first: int, neighbor_masks: int) -> float:
    total = 0.0
    while neighbor_masks != 0:
        total = total + weights[np.uint64(first + find_lowest_bit(neighbor_masks))]
        neighbor_masks = neighbor_masks & (neighbor_masks - 1)
    return total


def _make_weight_reduction(compute_weight: Callable[..., Number]) -> NeighborReduction:
    @device_function
    def add_weight(state: WeightState, i: int, first: int, neighbor_masks: int) -> bool:
        weight = compute_weight(state.weights, first, neighbor_masks)
        return cuda.atomic.add(state.out, i, weight) + weight < state.early_exit_weight

    return NeighborReduction(_accept_all, _is_below_limit, _accept_all, add_weight)


SUM_WEIGHTS = _make_weight_reduction(_sum_weights)
COUNT_NEIGHBORS = _make_weight_reduction(
    device_function(lambda weights, first, neighbor_masks: np.int32(count_bits(neighbor_masks)))
)


class LinkState(NamedTuple):
    is_core: Array
    parent: Array
    tile_components: Array  # see the `components` module
    leaf_components: Array
    start: int  # this launch links tiles whose indices differ by `start` up to `stop`
    stop: int


@device_function
def _may_link(state: LinkState, tile: int, other_tile: int) -> bool:
    own_component = state.tile_components[np.uint64(tile)]
    other_component = state.tile_components[np.uint64(other_tile)]
    return (
        state.start <= tile - other_tile
        and tile - other_tile < state.stop
        and other_component != NO_CORE
        and (own_component < 0 or own_component != other_component)
    )


@device_function
def _is_core(state: LinkState, i: int) -> bool:
    return state.is_core[np.uint64(i)] != 0


@device_function
def _are_unlinked(state: LinkState, i: int, j: int) -> bool:
    return find_root(state.parent, i) != find_root(state.parent, j)


@device_function
def _link_neighbors(state: LinkState, i: int, first: int, neighbor_masks: int) -> bool:
    own_component = int(state.parent[np.uint64(i)])
    is_one_component = state.leaf_components[np.uint64(first // LANES)] >= 0
    while neighbor_masks != 0:
        other_component = int(state.parent[np.uint64(first + find_lowest_bit(neighbor_masks))])
        if other_component != own_component:
            own_component = union_sets(state.parent, own_component, other_component)
        neighbor_masks = 0 if is_one_component else neighbor_masks & (neighbor_masks - 1)
    return True


LINK_CORE_ROWS = NeighborReduction(_may_link, _is_core, _are_unlinked, _link_neighbors)


class LabelState(NamedTuple):
    query_mask: Array
    labels: Array
    tile_min_labels: Array  # (n_tiles,)
    out: Array


@device_function
def _has_labels(state: LabelState, tile: int, other_tile: int) -> bool:
    return state.tile_min_labels[np.uint64(other_tile)] != NO_LABEL


@device_function
def _is_query(state: LabelState, i: int) -> bool:
    return state.query_mask[np.uint64(i)] != 0


@device_function
def _has_lower_label(state: LabelState, i: int, j: int) -> bool:
    return state.labels[np.uint64(j)] < state.out[np.uint64(i)]


@device_function
def _update_min_label(state: LabelState, i: int, first: int, neighbor_masks: int) -> bool:
    min_label = np.int32(NO_LABEL)
    while neighbor_masks != 0:
        min_label = min(min_label, state.labels[np.uint64(first + find_lowest_bit(neighbor_masks))])
        neighbor_masks = neighbor_masks & (neighbor_masks - 1)
    cuda.atomic.min(state.out, i, min_label)
    return True


FIND_MIN_LABELS = NeighborReduction(_has_labels, _is_query, _has_lower_label, _update_min_label)
