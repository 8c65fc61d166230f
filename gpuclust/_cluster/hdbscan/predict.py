"""Labels new rows by attaching each to a fitted hierarchy, which does not change."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._backends.first_use import estimate_reference_cost
from gpuclust._cluster.hdbscan.neighborhoods import Density, NeighborhoodSearch, select_rows
from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._execution.plan import map_rows
from gpuclust._neighbors.api import (
    MAX_ROW_COPIES,
    ROW_STATE_BYTES,
    SINGLE_SEARCH,
    check_input,
    estimate_search_cost,
)
from gpuclust._utils.arrays import as_float_array, to_backend, to_output_array
from gpuclust._utils.sparse import convert_sparse, is_sparse
from gpuclust._utils.validation import check_columns, check_rows


class FittedRows(NamedTuple):
    density: Density
    values: Array  # a copy of X; without columns if it was precomputed
    core_distances: Array  # times alpha
    weights: Array | None


def _label_rows(
    fitted: FittedRows, labels: Array, max_distances: np.ndarray, X: Any, backend_name: str | None
) -> Array:
    metric, _, alpha = fitted.density
    backend, queries, _, on_device = check_input(X, metric, backend_name, len(labels))
    xp, rows = backend.xp, None
    labels, core_distances = to_backend(backend, labels), to_backend(backend, fitted.core_distances)
    weights = xp.ones(len(labels)) if fitted.weights is None else to_backend(backend, fitted.weights)
    if metric.name != "precomputed":
        members = xp.flatnonzero(weights > 0)
        rows = select_rows(backend, check_rows(backend, fitted.values, metric, "X"), members, metric)
        labels, core_distances, weights = labels[members], core_distances[members], weights[members]
    search = NeighborhoodSearch(backend, rows, weights, fitted.density)
    targets, lengths = search.find_attachments(queries, core_distances)
    labels, limits = labels[targets], backend.to_device(np.append(max_distances, 0))  # the last is for noise
    return to_output_array(xp.where(lengths / alpha <= limits[labels], labels, -1), on_device)


def predict_labels(model: Any, X: Any, fitted: FittedRows, labels: Array, max_distances: np.ndarray) -> Array:
    """A row takes the label of the row to which it attaches, if the edge is within that label's limit."""
    label_rows = partial(_label_rows, fitted, labels, max_distances)
    if fitted.density.metric.name == "precomputed":
        distances = X if is_sparse(X) else as_float_array(X, "X")
        check_columns(model, X, reset=False)
        return label_rows(distances, model.backend)
    products, row_seconds = estimate_search_cost(fitted.values.shape[1], len(labels))
    shared_bytes = (MAX_ROW_COPIES + 1) * fitted.values.nbytes + ROW_STATE_BYTES * len(labels)
    n_passes = SINGLE_SEARCH.reference_passes
    reference = estimate_reference_cost(
        SINGLE_SEARCH.name, fitted.values, fitted.density.metric, n_passes * len(labels), n_passes
    )
    resources = ResourceEstimate(
        "A neighbor search", products, MAX_ROW_COPIES, ROW_STATE_BYTES, shared_bytes, row_seconds, reference
    )
    return map_rows(model, convert_sparse(X, "X", fitted.density.metric), resources, label_rows, np.int64)
