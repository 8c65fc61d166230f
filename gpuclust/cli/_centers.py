"""--distance-column: each row's distance to the center of its cluster."""

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.first_use import estimate_pass_cost
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._distances.dispatch import compute_center_distances
from gpuclust._evaluation.features import compute_column_moments, compute_spherical_means
from gpuclust._io.summary import get_display_unit
from gpuclust._utils.arrays import as_float_array, to_host
from gpuclust._utils.sparse import convert_sparse
from gpuclust._utils.validation import check_metric, check_rows
from gpuclust.cli._dataset import Dataset

METRICS_WITHOUT_MEANS = "precomputed", "gower", "hamming"


def compute_cluster_means(dataset: Dataset, labels: np.ndarray, cluster_count: int) -> np.ndarray:
    """The centers of an algorithm that has none of its own, in the columns of X."""
    arguments = dataset.X, labels, max(cluster_count, 1), dataset.weights
    if dataset.metric == "haversine":
        return compute_spherical_means(*arguments)
    return compute_column_moments(*arguments).means


def compute_distances_to_centers(
    dataset: Dataset, labels: np.ndarray, model: BaseEstimator, backend_name: str | None
) -> np.ndarray:
    """Return distances in the model's metric, or in km for coordinates. Noise has NaN."""
    if hasattr(model, "medoid_indices_") and dataset.metric in METRICS_WITHOUT_MEANS:
        return np.asarray(model.transform(dataset.X))[np.arange(len(labels)), labels]
    metric = check_metric(dataset.metric, getattr(model, "p", None), strict=False)
    X = as_float_array(convert_sparse(dataset.X, "X", metric), "X")
    if (centers := getattr(model, "cluster_centers_", None)) is None:
        centers = getattr(model, "input_summary_", {}).get("centers")
    if centers is None or centers.shape[1] != X.shape[1] or labels.max() >= len(centers):
        raise ValueError("--distance-column needs centers, which this model lacks. Fit it with the command.")
    reference = estimate_pass_cost("center distances", X, metric, 1)
    backend = choose_backend(backend_name, DispatchCost(False, X.size, X.nbytes, reference=reference))
    distances = compute_center_distances(
        backend,
        check_rows(backend, X, metric, "X"),
        backend.to_device(np.ascontiguousarray(centers, np.float64)),
        backend.to_device(np.maximum(labels, 0).astype(np.int32)),
        metric,
        exact=not isinstance(X, CsrMatrix),
    )
    return np.where(labels >= 0, to_host(distances) * get_display_unit(dataset.metric)[0], np.nan)
