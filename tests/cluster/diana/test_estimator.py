import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.cluster.hierarchy import cophenet, is_monotonic, is_valid_linkage
from scipy.spatial.distance import squareform
from sklearn.utils.estimator_checks import check_estimator

from gpuclust import DIANA
from gpuclust._backends.data import Metric, PrecomputedDistances
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.diana.dispatch import make_divisive_solver
from gpuclust._utils.validation import check_metric, check_rows
from gpuclust_kernels.diana.distances import compute_leaf_distances
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, store_lanes
from gpuclust_kernels.runtime.registry import portable
from tests.support.datasets import (
    DATASET_KINDS,
    EACH_BACKEND,
    METRICS,
    compute_exact_matrix,
    make_dataset,
    measure_peak_bytes,
)

EIGHT_POINTS = np.array([[1, 1], [1, 2], [2, 1], [2, 2], [3, 4], [3, 5], [4, 4], [4, 5]], float)
R_RESULTS = json.loads((Path(__file__).parent / "data" / "diana.json").read_text())
SPLIT_RULES = pytest.mark.parametrize("split", ["average", "nearest"])
HOST = pytest.mark.parametrize("backend", ["reference", "cpu"])


@pytest.fixture(params=[None, 300], ids=["by cluster", "by leaf"])
def path(request, monkeypatch):
    """A small ITEM_NS makes small inputs take the code path of large clusters."""
    if request.param:
        monkeypatch.setattr("gpuclust_kernels.diana.cpu_split.ITEM_NS", request.param)


def fit_linkage(X, backend="cpu", **options):
    return DIANA(1, compute_full_tree=True, backend=backend, **options).fit(X).linkage_matrix_


def assert_same_tree(actual, expected, rtol=0.0):
    np.testing.assert_array_equal(actual[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], rtol=rtol)


def find_naive_splinter(D, rows, split):
    """A literal implementation of the rules. Python's `max` takes the first of equals."""

    def others(row, group):
        return [D[row, other] for other in group if other != row]

    def excess(row):
        return round(np.mean(others(row, remaining)) - np.mean(others(row, splinter)), 10)

    splinter = [max(rows, key=lambda row: round(np.mean(others(row, rows)), 10))]
    remaining, size = [row for row in rows if row not in splinter], 0
    while size < (size := len(splinter)) and len(remaining) > 1:
        for row in [max(remaining, key=excess)] if split == "average" else remaining.copy():
            if len(remaining) > 1 and (
                excess(row) > 0
                if split == "average"
                else min(others(row, splinter)) <= min(others(row, remaining))
            ):
                splinter.append(row)
                remaining.remove(row)
    return sorted(splinter), remaining


def iter_naive_levels(D, split):
    """The diameter that each split ends, and the labels after it."""
    clusters = [list(range(len(D)))]
    while len(clusters) < len(D):
        cluster = max(
            (rows for rows in clusters if len(rows) > 1), key=lambda rows: D[np.ix_(rows, rows)].max()
        )
        clusters = sorted(
            [*(rows for rows in clusters if rows is not cluster), *find_naive_splinter(D, cluster, split)]
        )
        labels = np.empty(len(D), int)
        for label, rows in enumerate(clusters):
            labels[rows] = label
        yield D[np.ix_(cluster, cluster)].max(), labels


@EACH_BACKEND
@SPLIT_RULES
def test_eight_points_labels(backend, split):
    model = DIANA(2, split=split, backend=backend).fit(EIGHT_POINTS)
    assert (model.labels_.tolist(), model.n_clusters_, model.backend_) == ([0] * 4 + [1] * 4, 2, backend)
    chosen, metric = choose_backend(backend, DispatchCost(False, 0, 0)), Metric("euclidean")
    solver = make_divisive_solver(chosen, check_rows(chosen, EIGHT_POINTS, metric, "X"), metric)
    splits = solver.split(split == "nearest", 0, 1, lambda: None)
    assert sorted(splits.rows[: splits.cuts[0]]) == [0, 1, 2, 3], "row 0 wins its tie with row 7"


@EACH_BACKEND
def test_eight_points_heights_and_coefficient(backend):
    model = DIANA(compute_full_tree=True, backend=backend).fit(EIGHT_POINTS)
    assert model.distances_.tolist() == [1, 1, 1, 1, math.sqrt(2), math.sqrt(2), 5]
    assert model.divisive_coefficient_ == pytest.approx(0.8)


@HOST
@pytest.mark.parametrize("name", R_RESULTS)
def test_tree_matches_r(backend, name):
    """R's banner orders the rows so that each cluster is a run, and gives the height of each cut."""
    case = R_RESULTS[name]
    order = case["order"]
    model = DIANA(metric=case["metric"], compute_full_tree=True, backend=backend)
    model.fit(np.reshape(case["X"], (len(order), -1)))
    for k in range(1, len(order)):
        assert np.count_nonzero(np.diff(model.cut(k)[order])) == k - 1
    heights = squareform(cophenet(model.linkage_matrix_))[order[:-1], order[1:]]
    np.testing.assert_allclose(heights, case["heights"], rtol=1e-13)
    assert model.divisive_coefficient_ == pytest.approx(case["coefficient"], rel=1e-13)


@HOST
@SPLIT_RULES
@pytest.mark.parametrize("kind", ["noise", "lattice", "duplicates"])
def test_every_level_matches_naive_implementation(backend, split, kind):
    X = make_dataset(kind, 26, 3, float)
    model = DIANA(split=split, compute_full_tree=True, backend=backend).fit(X)
    assert is_valid_linkage(model.linkage_matrix_)
    assert is_monotonic(model.linkage_matrix_)
    for k, (diameter, labels) in enumerate(iter_naive_levels(compute_exact_matrix(X), split), 2):
        assert model.distances_[1 - k] == diameter
        np.testing.assert_array_equal(model.cut(k), labels)
        np.testing.assert_array_equal(DIANA(k, split=split, backend=backend).fit_predict(X), labels)


@SPLIT_RULES
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_tree_matches_reference(path, split, kind):
    X = make_dataset(kind, 110, 3, np.float32)
    assert_same_tree(fit_linkage(X, split=split), fit_linkage(X, "reference", split=split))


@METRICS
def test_every_metric_and_both_forms_of_its_matrix(path, metric, p):
    X, options = make_dataset("blobs" if metric != "hamming" else "lattice", 70, 5, float, metric), {"p": p}
    D, expected = compute_exact_matrix(X, metric, p), fit_linkage(X, "reference", metric=metric, **options)
    assert_same_tree(
        fit_linkage(X, metric=metric, **options), expected, 1e-12 * (metric in ("minkowski", "haversine"))
    )
    for matrix in (D, squareform(D, checks=False)):
        assert_same_tree(fit_linkage(matrix, metric="precomputed"), expected)


def test_powers_that_overflow():
    X, options = make_dataset("noise", 50, 2, float) * 1e20, {"metric": "minkowski", "p": 40}
    assert_same_tree(fit_linkage(X, **options), fit_linkage(X, "reference", **options), 1e-12)


@pytest.mark.parametrize("region", ["nanoradians", "grid", "antimeridian", "antipodes"])
def test_haversine_on_ill_conditioned_input(region):
    X = make_dataset("noise", 50, 2, float)
    X = {
        "nanoradians": X * 1e-9 + 1,
        "grid": np.round(X * 3) / 64 + 0.5,
        "antimeridian": X * 1e-7 + np.sign(X) * [0, np.pi],
        "antipodes": X * 1e-6 + (X[:, :1] > 0) * [0, np.pi],
    }[region]
    actual, expected = fit_linkage(X, metric="haversine"), fit_linkage(X, "reference", metric="haversine")
    assert_same_tree(actual, expected, 1e-12)


@SPLIT_RULES
@pytest.mark.parametrize(("kind", "width"), [("noise", 2), ("noise", 30), ("tenths", 4), ("duplicates", 2)])
def test_batched_moves_match_sequential_moves(monkeypatch, split, kind, width):
    X, actual = make_dataset(kind, 1500, width, float), []
    for item_ns in (1e12, 3000):
        monkeypatch.setattr("gpuclust_kernels.diana.cpu_split.ITEM_NS", item_ns)
        actual.append(DIANA(12, split=split, backend="cpu").fit_predict(X))
    np.testing.assert_array_equal(*actual)


@HOST
@SPLIT_RULES
def test_partial_tree_matches_cuts_of_full_tree(path, backend, split):
    X = make_dataset("lattice", 90, 4, float)
    full = DIANA(split=split, compute_full_tree=True).fit(X)
    for stop in [(1, None), (7, None), (80, None), (90, None), (None, 0), (None, 2), (None, 2.5), (None, 9)]:
        model = DIANA(stop[0], distance_threshold=stop[1], split=split, backend=backend).fit(X)
        np.testing.assert_array_equal(model.labels_, full.cut(stop[0], distance_threshold=stop[1]))
    D, labels = compute_exact_matrix(X), full.cut(distance_threshold=2)
    assert D[labels[:, None] == labels].max() < 2


@pytest.mark.cuda
@SPLIT_RULES
def test_cuda_tree_matches_reference(device, monkeypatch, split):
    import cupy

    X = make_dataset("tenths", 36, 2, float)
    assert_same_tree(
        fit_linkage(cupy.asarray(X), None, split=split).get(), fit_linkage(X, "reference", split=split)
    )
    monkeypatch.setattr("gpuclust_kernels.diana.cuda_split.ITEM_NS", 30)
    monkeypatch.setattr("gpuclust_kernels.diana.cuda_split.BATCHED_MOVE_NS", 0)
    X = make_dataset("lattice" if split == "nearest" else "noise", 70, 2, float)
    actual, expected = (DIANA(3, split=split, backend=name).fit_predict(X) for name in ("cuda", "reference"))
    np.testing.assert_array_equal(actual, expected)


@portable
def _store_first_leaf_distances(position, state, key_offset):
    store_lanes(key_offset, position * LANES, compute_leaf_distances(state, position, 0, ALL_LANES))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name",
    [
        "sqeuclidean",
        "manhattan",
        "chebyshev",
        "hamming",
        "correlation",
        "minkowski",
        "haversine",
        "precomputed",
    ],
)
def test_cuda_distances_are_exact(device, name):
    """The metrics differ in this function alone, which compiles in a tenth of the time of a whole fit."""
    backend, metric = choose_backend("cuda", DispatchCost(False, 0, 0)), check_metric(name, 3, strict=False)
    X = make_dataset("tenths", LANES, 3, float, name)
    if name == "precomputed":
        D = compute_exact_matrix(X)
        data = PrecomputedDistances(
            backend.to_device(D.ravel()), backend.to_device(np.arange(LANES + 1) * LANES), None
        )
    else:
        D = compute_exact_matrix(X, name, 3 if name == "minkowski" else None)
        data = check_rows(backend, X, metric, "X")
    key_offset = backend.xp.empty(LANES * LANES)
    backend.for_each_leaf(
        _store_first_leaf_distances, LANES, 1, make_divisive_solver(backend, data, metric)._state, key_offset
    )
    np.testing.assert_allclose(key_offset.get(), D.ravel(), rtol=1e-12 * (name in ("minkowski", "haversine")))


@HOST
def test_cancellation_overflow_and_the_smallest_inputs(backend):
    assert fit_linkage(np.c_[[0, 1e9, 1e9 + 1]], backend)[:, 2].tolist() == [1, 1e9 + 1]
    assert fit_linkage(np.float32([[0], [1e20], [3e20]]), backend)[:, 2] == pytest.approx([1e20, 3e20])
    assert fit_linkage([[5]], backend).shape == (0, 4)
    assert fit_linkage([[5], [5]], backend).tolist() == [[0, 1, 0, 2]]


@SPLIT_RULES
def test_memory_is_linear_for_distinct_rows_and_for_equal_ones(split):
    for X in (make_dataset("noise", 6000, 2, float), np.ones((6000, 2))):
        assert measure_peak_bytes(lambda X=X: fit_linkage(X, split=split)) < 600 * len(X)


def test_tree_attributes_require_full_tree():
    model = DIANA(compute_full_tree=True).fit(EIGHT_POINTS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).cut(4), model.cut(4))
    model.set_params(compute_full_tree=False).fit(EIGHT_POINTS)
    for name in ("linkage_matrix_", "children_", "distances_", "divisive_coefficient_"):
        with pytest.raises(AttributeError, match=f"{name} needs the full tree.*compute_full_tree=True"):
            getattr(model, name)
    with pytest.raises(AttributeError, match="compute_full_tree=True"):
        model.cut(3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split": "single"}, ValueError, "split must be one of average, nearest"),
        ({"compute_full_tree": "auto"}, TypeError, "compute_full_tree"),
        ({"n_clusters": 9}, ValueError, "n_clusters=9"),
        ({"distance_threshold": 1}, ValueError, "Exactly one"),
        ({"metric": "precomputed"}, ValueError, "square"),
        ({"metric": "haversine"}, ValueError, "degrees"),
    ],
)
def test_invalid_input_raises_and_keeps_fitted_state(options, error, message):
    model = DIANA().fit(EIGHT_POINTS[:3, :1])
    with pytest.raises(error, match=message):
        model.set_params(**options).fit(EIGHT_POINTS)
    assert (len(model.labels_), model.n_features_in_) == (3, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [DIANA(), DIANA(compute_full_tree=True, verbose=1)], ids=str)
def test_scikit_learn_checks(model):
    check_estimator(model)
