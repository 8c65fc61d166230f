"""`predict`, `transform` and `score` for estimators with centers, on in-memory or partitioned input."""

from functools import partial
from typing import Any

import numpy as np

from gpuclust._backends.data import Array, Metric
from gpuclust._backends.first_use import estimate_pass_cost
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._distances.api import compute_distance_matrix
from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._execution.plan import map_rows, sum_over_rows
from gpuclust._nearest_center.api import assign_to_centers
from gpuclust._neighbors.api import nearest_neighbors
from gpuclust._utils.arrays import is_on_device, to_output_array
from gpuclust._utils.validation import offset_row_errors

RESULT_BYTES = 20  # per row; the search itself processes the rows in chunks
# From so many centers in so few columns, a k-NN search in a BVH is faster than comparing every center.
MIN_CENTERS_FOR_TREE, MAX_FEATURES_FOR_TREE = 8192, 16
TREE_CHUNK_VALUES = 2**21  # of the rows; the search takes a few copies of each chunk


def _search_center_tree(centers: Array, metric: Metric, X: Array, backend: str) -> Array:
    indices = to_output_array(np.empty(len(X), np.int32), is_on_device(X))
    chunk_size = TREE_CHUNK_VALUES // X.shape[1]
    for start in range(0, len(X), chunk_size):
        with offset_row_errors(start):
            chunk = X[start : start + chunk_size]
            nearest = nearest_neighbors(chunk, 1, centers, metric.name, backend=backend)[0]
        indices[start : start + chunk_size] = to_output_array(nearest[:, 0], is_on_device(X))
    return indices


def find_nearest_labels(
    centers: Array, metric: Metric, center_labels: Array | None, X: Array, backend: str
) -> Array:
    has_many_centers = min(len(X), len(centers)) >= MIN_CENTERS_FOR_TREE
    if (
        has_many_centers
        and X.shape[1] <= MAX_FEATURES_FOR_TREE
        and metric.name == "euclidean"
        and not isinstance(X, CsrMatrix)
    ):
        indices = _search_center_tree(centers, metric, X, backend)
    else:
        indices = assign_to_centers(X, centers, metric, backend, is_on_device(X), None)[0]
    return indices if center_labels is None else to_output_array(center_labels, is_on_device(X))[indices]


def _compute_costs(centers: Array, metric: Metric, cost: Metric, X: Array, backend: str) -> Array:
    return assign_to_centers(X, centers, metric, backend, is_on_device(X), cost)[1]


def _compute_distances(centers: Array, metric: Metric, X: Array, backend: str) -> Array:
    return compute_distance_matrix(X, centers, metric, backend, is_on_device(X))


def _estimate_resources(
    centers: Array, metric: Metric, job_name: str = "nearest center", row_bytes: int = RESULT_BYTES
) -> ResourceEstimate:
    reference = estimate_pass_cost(job_name, centers, metric, 1)
    return ResourceEstimate(
        "Comparing rows with the centers", len(centers), 0, row_bytes, 2 * centers.nbytes, reference=reference
    )


def predict_labels(
    model: Any, X: Any, centers: Array, metric: Metric, center_labels: Array | None = None
) -> Array:
    """Return the index of each row's nearest center, or that center's entry in `center_labels`."""
    dtype = np.int32 if center_labels is None else center_labels.dtype
    return map_rows(
        model,
        X,
        _estimate_resources(centers, metric),
        partial(find_nearest_labels, centers, metric, center_labels),
        dtype,
    )


def transform_to_distances(model: Any, X: Any, centers: Array, metric: Metric) -> Array:
    estimate = _estimate_resources(centers, metric, "distance matrix", len(centers) * centers.itemsize)
    return map_rows(
        model, X, estimate, partial(_compute_distances, centers, metric), centers.dtype, len(centers)
    )


def compute_score(
    model: Any, X: Any, sample_weight: Any, centers: Array, metric: Metric, cost: Metric
) -> float:
    return -sum_over_rows(
        model,
        X,
        sample_weight,
        _estimate_resources(centers, metric),
        partial(_compute_costs, centers, metric, cost),
    )
