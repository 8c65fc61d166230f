"""Criteria for evaluating a clustering from its rows and labels alone.

Every function takes these:

X : array or sparse matrix of shape (n, d)
labels : array of shape (n,)
    Numbers or strings.
noise : label or None, default=-1
    Rows with this label are left out, as if they were not in `X`. scikit-learn takes -1 for one more
    cluster, and so does ``noise=None``.
backend : {"auto", "cuda", "cpu", "reference"}, optional
    Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".
"""

from typing import Any, NamedTuple

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._evaluation.labels import MomentInput, SilhouetteInput
from gpuclust._utils.arrays import to_host, to_output_array
from gpuclust._utils.validation import check_metric

__all__ = [
    "ScatterMatrices",
    "calinski_harabasz_score",
    "davies_bouldin_score",
    "scatter_matrices",
    "silhouette_samples",
    "silhouette_score",
    "sse",
]

N_MATRICES = 4  # the three, and one block's product


class ScatterMatrices(NamedTuple):
    """Three float64 matrices of shape (d, d), and the criteria on them, for which lower is better.

    Examples
    --------
    >>> within = np.array([[2.0, 0.0], [0.0, 4.0]])
    >>> found = ScatterMatrices(within, within, 2 * within)
    >>> found.trace, round(found.determinant, 9)
    (6.0, 8.0)
    """

    within: Array
    between: Array
    total: Array

    @property
    def trace(self) -> float:
        """Of `within`, which is the sum of squared errors."""
        return float(to_host(self.within).trace())

    @property
    def log_determinant(self) -> float:
        """Of `within`. It stays finite where the determinant of many columns would overflow."""
        sign, logarithm = np.linalg.slogdet(to_host(self.within))
        return float(logarithm) if sign > 0 else -np.inf

    @property
    def determinant(self) -> float:
        """Of `within`. It ranks clusterings alike in any units, unless some columns depend on others."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_determinant))


def sse(X: Any, labels: Any, *, noise: Any = -1, backend: str | None = None) -> float:
    """The sum of the squared distances from each row to its cluster's mean. Noise is left out.

    Examples
    --------
    >>> sse([[0], [2], [10], [14], [99]], [0, 0, 1, 1, -1])
    10.0
    """
    return MomentInput(X, backend).compute_moments(labels, noise).compute_sums_of_squares()[0]


def scatter_matrices(X: Any, labels: Any, *, noise: Any = -1, backend: str | None = None) -> ScatterMatrices:
    """The scatter within the clusters, between them and in total. Noise is left out.

    They are the sums over the rows of the outer product with itself of, in turn: the row minus its cluster's
    mean, that mean minus the overall mean, and the row minus the overall mean.

    Examples
    --------
    >>> found = scatter_matrices([[0, 0], [2, 0], [9, 1], [9, 5]], [0, 0, 1, 1])
    >>> found.within
    array([[2., 0.],
           [0., 8.]])
    >>> found.trace, round(found.determinant, 9)
    (10.0, 16.0)
    """
    checked = MomentInput(X, backend, N_MATRICES)
    within, between = checked.compute_moments(labels, noise).compute_scatter_matrices()
    return ScatterMatrices(
        *(to_output_array(matrix, checked.on_device) for matrix in (within, between, within + between))
    )


def calinski_harabasz_score(X: Any, labels: Any, *, noise: Any = -1, backend: str | None = None) -> float:
    """The variance between the clusters over that within them. Higher is better. Noise is left out.

    It is 1 if every row lies on its cluster's mean.

    Examples
    --------
    >>> calinski_harabasz_score([[0], [2], [10], [12]], [0, 0, 1, 1])
    50.0
    """
    return MomentInput(X, backend).compute_moments(labels, noise, compared=True).compute_calinski_harabasz()


def davies_bouldin_score(X: Any, labels: Any, *, noise: Any = -1, backend: str | None = None) -> float:
    """The mean of each cluster's largest ratio of radii to separation. Lower is better. Noise is left out.

    A radius is the mean distance to the cluster's mean. Clusters with equal means are not compared.

    Examples
    --------
    >>> davies_bouldin_score([[0], [2], [10], [12]], [0, 0, 1, 1])
    0.2
    """
    return MomentInput(X, backend).compute_moments(labels, noise, compared=True).compute_davies_bouldin()


def silhouette_samples(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    p: float | None = None,
    noise: Any = -1,
    backend: str | None = None,
) -> Array:
    """Each row's silhouette, from every pair of rows but in linear memory.

    It is ``(b - a) / max(a, b)``, where `a` is the row's mean distance to the rest of its cluster and `b` to
    the nearest other cluster. A row alone in its cluster gets 0, and noise gets NaN.

    Parameters
    ----------
    metric, p
        As for `pairwise_distances`. With "precomputed", `X` is a dense square matrix of distances.

    Returns
    -------
    float64 array of shape (n,)

    Examples
    --------
    >>> silhouette_samples([[0], [1], [5], [99]], [0, 0, 1, -1])
    array([0.8 , 0.75, 0.  ,  nan])
    """
    checked = SilhouetteInput(X, check_metric(metric, p), backend)
    return checked.compute_samples(checked.check_labels(labels, noise))


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    p: float | None = None,
    sample_size: int | None = None,
    random_state: Any = None,
    noise: Any = -1,
    backend: str | None = None,
) -> float:
    """The mean of `silhouette_samples`, from -1 to 1. Higher is better. Noise is left out.

    Parameters
    ----------
    sample_size : int, optional
        Estimate it from this many rows, drawn by `random_state` from those that are not noise. A cluster with
        few rows among them gets up to 10, and the mean is then weighted by the clusters' true sizes.

    Examples
    --------
    >>> round(silhouette_score([[0], [1], [5], [99]], [0, 0, 1, -1]), 4)
    0.5167
    """
    checked = SilhouetteInput(X, check_metric(metric, p), backend, sample_size)
    return checked.compute_score(checked.check_labels(labels, noise), random_state)
