"""Chooses the number of clusters."""

import math
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.utils import check_random_state

from gpuclust._backends.data import Array, Metric
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._cluster.kmeans.estimator import KMeans
from gpuclust._cluster.kmedoids.estimator import CLARANS, PAM
from gpuclust._evaluation.labels import MomentInput, SilhouetteInput
from gpuclust._utils.arrays import as_float_array
from gpuclust._utils.progress import show_progress
from gpuclust._utils.sparse import convert_sparse
from gpuclust._utils.validation import check_metric

CRITERIA = ("silhouette", "calinski_harabasz", "davies_bouldin", "sse")
EUCLIDEAN_METRICS = ("euclidean", "sqeuclidean")  # every criterion but the silhouette is defined on means
MAX_ROWS_FOR_PAM = 10_000  # its time is quadratic in the rows
NOISE = -1


class Choice(NamedTuple):
    """The result of `choose_k`."""

    k: int
    labels: Array
    ks: np.ndarray
    scores: dict[str, np.ndarray]
    best: dict[str, int]


def _check_ks(ks: Any, n_rows: int) -> list[int]:
    if ks is None:
        ks = range(2, max(2, min(10, n_rows - 1)) + 1)
    candidates = list(ks) if isinstance(ks, Iterable) else []
    if not candidates or not all(isinstance(k, Integral) and 1 <= int(k) <= n_rows for k in candidates):
        raise ValueError(f"ks must list integers from 1 to the {n_rows} rows, as range(2, 11); got {ks!r}.")
    return sorted({int(k) for k in candidates})


def _check_estimator(estimator: Any) -> dict[str, Any]:
    """Validate `estimator`, and return its parameters."""
    is_clusterer = not isinstance(estimator, type) and all(
        hasattr(estimator, name) for name in ("get_params", "fit_predict")
    )
    if not is_clusterer or "n_clusters" not in (parameters := estimator.get_params(deep=False)):
        raise TypeError(
            f"estimator must be a clusterer that takes n_clusters, as KMeans(); got {estimator!r}."
        )
    return parameters


def _split_pipeline(estimator: Any) -> tuple[Any, Any]:
    """Return the preprocessing steps of `estimator`, if it has any, and its clusterer."""
    if not hasattr(estimator, "steps"):  # importing Pipeline would take 0.5 s
        return None, estimator
    return estimator[:-1] if len(estimator) > 1 else None, estimator[-1]


def _make_default_estimator(metric: Metric, row_count: int, seed: int, backend: str | None) -> Any:
    """Return a clusterer that minimizes distances under the scoring `metric`."""
    if metric.name in (*EUCLIDEAN_METRICS, "cosine"):
        name = "cosine" if metric.is_angular else "euclidean"
        # Unrefined, one poor local optimum at the true k would make an adjacent k score best.
        return KMeans(metric=name, refine=True, random_state=seed, backend=backend)
    estimator_class = PAM if row_count <= MAX_ROWS_FOR_PAM else CLARANS
    return estimator_class(metric=metric.name, p=metric.p, random_state=seed, backend=backend)


def _iter_labelings(estimator: Any, X: Any, ks: list[int], sample_weight: Any) -> Iterator[Array]:
    """Yield the labels for each of `ks`. A hierarchical estimator is fitted once, and its dendrogram cut."""
    model: Any = None
    fit_parameters = {} if sample_weight is None else {"sample_weight": sample_weight}
    for k in ks:
        if hasattr(model, "cut") and hasattr(model, "linkage_matrix_"):
            yield model.cut(k)
        else:
            model = clone(estimator).set_params(n_clusters=k)
            yield model.fit_predict(X, **fit_parameters)


def _compute_scores(
    silhouette_input: SilhouetteInput, moment_input: MomentInput | None, labels: Array, seed: int
) -> dict[str, float]:
    """Return each criterion's score, NaN if undefined, and as "total" the sum of squares about the mean."""
    labeling = silhouette_input.check_labels(labels, NOISE)
    scores = {
        "silhouette": silhouette_input.compute_score(labeling, seed) if labeling.can_be_compared else math.nan
    }
    if moment_input is not None:
        moments = moment_input.compute_moments(labels, NOISE)
        (within, between), is_defined = moments.compute_sums_of_squares(), moments.labeling.can_be_compared
        scores["calinski_harabasz"] = moments.compute_calinski_harabasz() if is_defined else math.nan
        scores["davies_bouldin"] = moments.compute_davies_bouldin() if is_defined else math.nan
        scores["sse"], scores["total"] = within, within + between
    return scores


def _compute_elbow_depths(ks: np.ndarray, sse: np.ndarray, total: float) -> np.ndarray:
    """Return how far ``log(sse)`` lies below the straight line from k = 1 to the largest of `ks`."""
    min_sse = max(total * np.finfo(float).eps, np.finfo(float).tiny)
    curve = np.log(np.maximum(sse, min_sse) / max(total, min_sse))
    return curve[-1] * (ks - 1) / max(1, ks[-1] - 1) - curve


def _select_best_ks(
    ks: np.ndarray, scores_by_k: list[dict[str, float]]
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Return each criterion's scores as an array over `ks`, and each criterion's best k."""
    scores = {
        name: np.array([k_scores[name] for k_scores in scores_by_k])
        for name in CRITERIA
        if name in scores_by_k[0]
    }
    objectives = {"silhouette": scores["silhouette"]}
    if "sse" in scores:
        is_perfect = (scores["sse"] == 0) & (scores["calinski_harabasz"] == 1)  # it is 1 only by convention
        objectives["calinski_harabasz"] = np.where(is_perfect, np.inf, scores["calinski_harabasz"])
        objectives["davies_bouldin"] = -scores["davies_bouldin"]
        objectives["sse"] = _compute_elbow_depths(ks, scores["sse"], scores_by_k[0]["total"])
    defined = {name: objective for name, objective in objectives.items() if not np.isnan(objective).all()}
    return scores, {name: int(ks[np.nanargmax(objective)]) for name, objective in defined.items()}


def _resolve_metric(
    parameters: dict[str, Any], metric: str | None, p: float | None, criterion: str
) -> Metric:
    if metric is None:
        checked_metric = check_metric(
            parameters.get("metric") or "euclidean", p or parameters.get("p"), strict=False
        )
    else:
        checked_metric = check_metric(metric, p)
    if criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {', '.join(CRITERIA)}; got {criterion!r}.")
    if checked_metric.name not in EUCLIDEAN_METRICS and criterion != "silhouette":
        raise ValueError(
            f"criterion={criterion!r} needs coordinates and a Euclidean metric. "
            f"With metric={checked_metric.name!r}, use criterion='silhouette'."
        )
    return checked_metric


def choose_k(
    X: Any,
    ks: Iterable[int] | None = None,
    estimator: Any = None,
    *,
    criterion: str = "silhouette",
    metric: str | None = None,
    p: float | None = None,
    sample_weight: Any = None,
    sample_size: int | None = 10_000,
    random_state: Any = None,
    verbose: int = 0,
    backend: str | None = None,
) -> Choice:
    """Cluster `X` for each of several numbers of clusters, score each result, and recommend one.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
    ks : iterable of int, optional
        Defaults to 2 to 10.
    estimator : clusterer that takes `n_clusters`, optional
        It is cloned, never fitted itself. Defaults to ``KMeans(refine=True)`` or, for a `metric` that
        `KMeans` lacks, to `PAM` (`CLARANS` above 10,000 rows). In a `Pipeline` that ends in a clusterer, the
        other steps are fitted once, and the scores measure their output.
    criterion : {"silhouette", "calinski_harabasz", "davies_bouldin", "sse"}, default="silhouette"
        The score that selects k. "sse" selects the elbow of its logarithm. Ties go to the smallest k.
    metric, p : optional
        For the scores and the default estimator. They default to the estimator's own, or else to euclidean.
    sample_weight : array of shape (n,), optional
        For the clusterer's fits. The scores, and the other steps of a pipeline, count each row once.
    sample_size : int or None, default=10_000
        The silhouette is estimated from this many rows, as by `silhouette_score`. None uses all.
    random_state : int or RandomState, optional
        Seeds that sample, and the default estimator.
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        For the scores, and the default estimator.

    Returns
    -------
    Choice
        `k` is the recommendation and `labels` its clustering. `ks` ascend, and `scores` has an array for each
        criterion, with NaN where it is not defined. `best` has the k that each criterion would take. With
        a metric other than euclidean or sqeuclidean there is only the silhouette.

    Examples
    --------
    >>> choice = choose_k([[0], [1], [10], [11], [20], [21]], range(2, 5), random_state=0)
    >>> choice.k, choice.scores["sse"].tolist()
    (3, [101.5, 1.5, 1.0])
    """
    seed = int(check_random_state(random_state).randint(2**31 - 1))
    preprocessing, estimator = _split_pipeline(estimator)
    parameters = {} if estimator is None else _check_estimator(estimator)
    if preprocessing is not None:
        X = clone(preprocessing).fit_transform(X)
    checked_metric = _resolve_metric(parameters, metric, p, criterion)
    values = X
    if checked_metric.name != "gower":
        values = as_float_array(convert_sparse(X, "X", checked_metric), "X")
    if estimator is None:
        estimator = _make_default_estimator(checked_metric, len(values), seed, backend)
    candidates = _check_ks(ks, len(values))
    silhouette_input = SilhouetteInput(values, checked_metric, backend, sample_size)
    moment_input = MomentInput(values, backend) if checked_metric.name in EUCLIDEAN_METRICS else None
    if isinstance(values, CsrMatrix):  # the estimator may be another library's
        values = values.to_library_matrix()
    labelings, scores_by_k = {}, []
    with show_progress(verbose) as stage:
        advance = stage("Values of k", len(candidates))
        label_iterator = _iter_labelings(estimator, values, candidates, sample_weight)
        for k, labels in zip(candidates, label_iterator, strict=True):
            labelings[k] = labels
            scores_by_k.append(_compute_scores(silhouette_input, moment_input, labels, seed))
            scores, best = _select_best_ks(np.array(candidates[: len(scores_by_k)]), scores_by_k)
            if criterion != "sse":  # only the elbow can move back to an earlier k
                labelings = {
                    other_k: other_labels
                    for other_k, other_labels in labelings.items()
                    if other_k == best.get(criterion)
                }
            advance()
    if criterion not in best:
        raise ValueError(
            f"The {criterion} is not defined for ks={candidates}. "
            "It needs at least 2 clusters, fewer than rows."
        )
    return Choice(best[criterion], labelings[best[criterion]], np.array(candidates), scores, best)
