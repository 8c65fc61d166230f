"""DBSCAN (Ester, Kriegel, Sander and Xu, 1996). It has no kernels: it is three calls to `Neighborhoods`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._neighbors.protocol import NO_LABEL, Neighborhoods

N_STEPS = 3  # core rows, components, border rows
WEIGHT_BITS = 50  # the precision of a weight below `min_samples`, which keeps every partial sum exact


class Clustering(NamedTuple):
    labels: Array  # int64, with -1 for noise
    core_rows: Array


def _quantize_weights(backend: Backend, weights: Array, min_samples: int) -> Array:
    """Round `weights` so that sums below `min_samples` are exact; upward, so that ten of 0.1 reach 1."""
    quantum = math.ldexp(1, min_samples.bit_length() - WEIGHT_BITS)
    return backend.xp.ceil(backend.xp.minimum(weights, min_samples) / quantum) * quantum


def compute_neighbor_weights(
    backend: Backend, graph: Neighborhoods, weights: Array | None, min_samples: int
) -> Array:
    """Return each position's neighborhood weight, which may stop at `min_samples`."""
    quantized = None if weights is None else _quantize_weights(backend, weights[graph.order], min_samples)
    return graph.sum_neighbor_weights(quantized, min_samples)


def run_dbscan(
    backend: Backend,
    graph: Neighborhoods,
    weights: Array | None,
    min_samples: int,
    on_progress: Callable[[], None],
) -> Clustering:
    """Number the clusters by their lowest core row. A border row takes the lowest label within `eps`."""
    xp, order = backend.xp, graph.order
    neighbor_weights = compute_neighbor_weights(backend, graph, weights, min_samples)
    is_core = neighbor_weights >= min_samples
    # An isolated row is noise.
    may_be_border = ~is_core if weights is not None else ~is_core & (neighbor_weights > 1)
    del neighbor_weights
    on_progress()

    component_ids = graph.find_components(is_core)
    sorted_ids = xp.sort(order[is_core & (component_ids == order)])
    label_by_id = xp.full(len(order), NO_LABEL, np.int32)
    label_by_id[sorted_ids] = xp.arange(len(sorted_ids), dtype=np.int32)
    labels = backend.take(label_by_id, component_ids)
    on_progress()

    # A core row keeps its label, because its core neighbors have the same one.
    xp.minimum(labels, graph.find_min_neighbor_label(labels, may_be_border), out=labels)
    on_progress()
    labels = backend.scatter_to_rows(order, mark_noise(labels), np.int64)
    return Clustering(
        labels, xp.flatnonzero(backend.scatter_to_rows(order, is_core.view(np.int8), np.int8).view(bool))
    )


def mark_noise(labels: Array) -> Array:
    """Replace NO_LABEL by -1 in place, without the per-row branch of a masked assignment."""
    labels |= -(labels == NO_LABEL).view(np.int8)
    return labels
