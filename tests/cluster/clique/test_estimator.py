import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_iris, load_wine, make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuclust import CLIQUE
from gpuclust._cluster.clique.reference import ReferenceCells
from gpuclust._cluster.clique.rules import find_box_cover
from gpuclust._cluster.clique.units import (
    DenseUnitSearch,
    SearchLimitError,
    SearchLimits,
    compute_min_dense_count,
    find_min_coverage,
)
from tests.cluster.clique import naive
from tests.support.datasets import (
    DATASET_KINDS,
    DTYPES,
    EACH_BACKEND,
    EACH_TARGET,
    make_dataset,
    measure_peak_bytes,
)

PLANTED = [(1, 4, 6, 9, 11), (0, 2, 5, 7, 10)]


def summarize_clusters(model):
    return [(c.dimensions, list(map(tuple, c.units.tolist())), c.indices.tolist()) for c in model.clusters_]


def assert_same_fit(model, expected):
    assert_array_equal(model.labels_, expected.labels_)
    assert summarize_clusters(model) == summarize_clusters(expected)
    assert [c.rule for c in model.clusters_[:20]] == [c.rule for c in expected.clusters_[:20]]


def make_planted_rows(n_rows, n_features=12, dtype=np.float32):
    """A tenth of the rows lie in one cell of each of two subspaces. Return the rows and their clusters."""
    rng, truth = np.random.default_rng(0), np.full(n_rows, -1)
    X = rng.random((n_rows, n_features)).astype(dtype)
    for label, (columns, middle) in enumerate(zip(PLANTED, (0.25, 0.75), strict=True)):
        truth[label::10] = label
        X[label::10, columns] = rng.uniform(middle - 0.03, middle + 0.03, (n_rows // 10, 5))
    return X, truth


def fill_cells(cells, max_value=9):
    """Ten rows in each of the cells, on a grid whose ten intervals are the numbers 0 to `max_value`."""
    return np.array([*cells * 10, (0, max_value), (max_value, 0)], float)


@EACH_BACKEND
@pytest.mark.parametrize("seed", range(len(DATASET_KINDS)))
def test_equals_the_enumeration_of_every_subspace(backend, seed):
    rng = np.random.default_rng(seed)
    X = make_dataset(list(DATASET_KINDS)[seed], rng.integers(20, 120), 2 + seed % 4, np.float32, seed=seed)
    n_intervals, threshold = rng.integers(2, 7), rng.choice([0, 0.02, 0.05, 0.1])
    model = CLIQUE(n_intervals, threshold, backend=backend).fit(X)
    expected = naive.find_clusters(X, n_intervals, threshold)
    assert summarize_clusters(model) == expected
    row_labels, cluster_labels = naive.assign_labels(expected, len(X), n_intervals)
    assert [(c.label, c.size) for c in model.clusters_] == [
        (label, len(rows)) for label, (_, _, rows) in zip(cluster_labels, expected, strict=True)
    ]
    assert_array_equal(model.labels_, row_labels)
    assert_array_equal(model.predict(X), row_labels)


@EACH_BACKEND
@DTYPES
def test_each_rule_selects_exactly_its_rows(backend, dtype):
    for seed, (low, high) in enumerate([(0, 1), (-0.7, 4.3), (1e6, 1e6 + 3), (1, 1 + 1e-15), (1e-44, 1e-38)]):
        edges = np.linspace(low, high, 8).astype(dtype)
        beside = (
            np.nextafter(edges[1:], edges[0]),
            np.nextafter(edges[:-1], edges[-1]),
            edges[1:] * (1 - 1e-6),
        )
        X = np.random.default_rng(seed).choice(np.concatenate([edges, *beside]), (40, 2))
        model = CLIQUE(7, 0.03, backend=backend).fit(X)
        assert_same_fit(model, CLIQUE(7, 0.03, backend="reference").fit(X))
        assert model.clusters_ or X.min() == X.max()
        for cluster in model.clusters_:
            rows = cluster.indices.tolist()
            assert (
                naive.evaluate_rule(cluster.rule, X)
                == naive.evaluate_rule(cluster.rule, X.astype(float))
                == rows
            )


def test_rules_use_data_frame_names_and_dtypes():
    pl = pytest.importorskip("polars")
    frame = load_iris(as_frame=True).data.astype({"sepal width (cm)": "float32"})
    frame = frame.rename(columns={"petal length (cm)": "petal", "petal width (cm)": "class"})
    model = CLIQUE(12, 0.03).fit(frame)
    for cluster in model.clusters_:
        assert_array_equal(frame.query(cluster.rule).index, cluster.indices)
    assert "(1 <= petal < 1.983)" in [cluster.rule for cluster in model.clusters_]
    assert_same_fit(
        CLIQUE(12, 0.03).fit(pl.DataFrame({name: x.to_numpy() for name, x in frame.items()})), model
    )


@pytest.mark.parametrize("seed", range(12))
def test_boxes_are_maximal_and_none_is_redundant(seed):
    dense = np.random.default_rng(seed).random((5,) * (1 + seed % 4)) < 0.8
    units = set(map(tuple, np.argwhere(dense).tolist()))

    def list_units(box):
        return set(product(*(range(first, last + 1) for first, last in box)))

    boxes = find_box_cover(np.argwhere(dense))
    assert set().union(*map(list_units, boxes)) == units
    for index, box in enumerate(boxes):
        assert not list_units(box) <= set().union(*map(list_units, np.delete(boxes, index, axis=0)))
        for j, (side, step) in product(range(dense.ndim), enumerate([-1, 1])):
            wider = box.copy()
            wider[j, side] += step
            assert not list_units(wider) <= units


@EACH_BACKEND
def test_fraction_equal_to_the_threshold_is_not_dense(backend):
    X = np.repeat(np.arange(10.0), [10, 0, 11, 0, 79, 0, 0, 0, 0, 0])[:, None]
    assert [c.size for c in CLIQUE(5, 0.1, backend=backend).fit(X).clusters_] == [79, 11]


def test_every_whole_percentage_is_strict():
    assert [compute_min_dense_count(percent / 100, 100) for percent in range(100)] == list(range(1, 101))


@EACH_BACKEND
def test_cells_that_touch_at_a_corner_are_two_clusters(backend):
    labels = CLIQUE(10, 0.1, backend=backend).fit_predict(fill_cells([(3, 3), (4, 4)]))
    assert labels.tolist() == [0, 1] * 10 + [-1, -1]


@EACH_BACKEND
def test_an_l_is_one_cluster_of_two_overlapping_boxes(backend):
    model = CLIQUE(10, 0.1, backend=backend).fit(fill_cells([(0, 0), (1, 0), (2, 0), (0, 1), (0, 2)]))
    (cluster,) = (cluster for cluster in model.clusters_ if len(cluster.dimensions) == 2)
    assert cluster.boxes.tolist() == [[[0, 2.7], [0, 0.9]], [[0, 0.9], [0, 2.7]]]
    assert cluster.rule == "(0 <= x0 < 2.7 and 0 <= x1 < 0.9) or (0 <= x0 < 0.9 and 0 <= x1 < 2.7)"


@EACH_BACKEND
def test_one_cluster_in_two_of_a_hundred_columns(backend):
    rng = np.random.default_rng(0)
    X = rng.random((2000, 100), np.float32)
    X[:600, [3, 7]] = rng.uniform(0.53, 0.57, (600, 2))
    model = CLIQUE(10, 0.2, backend=backend).fit(X)
    assert [c.dimensions for c in model.clusters_ if len(c.dimensions) > 1 or c.label >= 0] == [(3, 7)]
    assert_array_equal(
        model.labels_, np.where((naive.compute_bin_indices(X[:, [3, 7]], 10) == 5).all(axis=1), 0, -1)
    )


@EACH_BACKEND
def test_two_planted_clusters_in_noise(backend):
    X, truth = make_planted_rows(1500)
    model = CLIQUE(10, 0.06, backend=backend).fit(X)
    assert {c.dimensions for c in model.clusters_ if c.label >= 0} == set(PLANTED)
    assert adjusted_rand_score(model.labels_, truth) == 1
    assert_array_equal(model.labels_ < 0, truth < 0)


@EACH_TARGET
@pytest.mark.parametrize("units_per_table", [0, 8, 10**9])
def test_tables_and_bitmaps_in_many_slabs_and_batches(backend, units_per_table, monkeypatch):
    X = make_dataset("blobs", 8300, 3, np.float32)
    expected = CLIQUE(5, 0.02, backend="reference").fit(X)
    scratch = 2**14 if units_per_table else 1
    settings = {"MAX_ROWS_FOR_UNSORTED_UNITS": 0, "MIN_SCRATCH_BYTES": scratch, "RUN_UNITS": 7}
    for name, value in (settings | {"SCRATCH_FRACTION": 1e-9}).items():
        monkeypatch.setattr(f"gpuclust._cluster.clique.compiled.{name}", value)
    monkeypatch.setattr(
        f"gpuclust_kernels.clique.{backend}_cells.estimate_table_cost", lambda *_: units_per_table
    )
    monkeypatch.setattr("gpuclust._cluster.clique.units.BATCH_ITEMS", 60)
    assert_same_fit(CLIQUE(5, 0.02, backend=backend).fit(X), expected)


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_scanning_pair_tables_finds_the_units_that_joining_does(seed, prune, monkeypatch):
    monkeypatch.setattr("gpuclust_kernels.clique.cpu_cells.UNITS_PER_TABLE", 0)
    monkeypatch.setattr("gpuclust._cluster.clique.units.BATCH_ITEMS", 10 ** (1 + seed % 3))
    X = make_dataset(("blobs", "heavy tails", "lattice")[seed // 2], 400, 6, np.float32, seed=seed)
    X[:, seed] = 1
    models = (CLIQUE(3 + seed, 0.04, prune=prune, backend=name).fit(X) for name in ("cpu", "reference"))
    assert_same_fit(*models)


def test_extra_memory_is_under_half_the_input():
    X, _ = make_planted_rows(500_000, 40)
    assert measure_peak_bytes(lambda: CLIQUE(10, 0.05, backend="cpu").fit(X)) < X.nbytes / 2


@pytest.mark.parametrize("settings", [{}, {"n_intervals": 10, "density_threshold": 0.02}])
def test_thirty_copies_of_a_column_raise(settings):
    X = np.tile(np.random.default_rng(0).random((1000, 1)), 30)
    with pytest.raises(ValueError, match="max_dimensions=4"):
        CLIQUE(**settings).fit(X)


@pytest.mark.parametrize(
    ("limits", "advice"), [((30, 99, 99), "max_dimensions=2"), ((99, 9, 99), "=1"), ((99, 99, 9), "=2")]
)
def test_limit_error_gives_a_working_hint_and_keeps_the_fitted_state(limits, advice, monkeypatch):
    monkeypatch.setattr("gpuclust._cluster.clique.estimator.LIMITS", SearchLimits(*limits))
    X = np.tile(np.arange(3.0)[:, None], 4)
    model = CLIQUE(3, 0.1).fit(X[:, :1])
    with pytest.raises(ValueError, match=advice):
        model.fit(X)
    assert model.predict(X[:, :1]).tolist() == [-1] * 3
    max_dimensions = int(advice[-1])
    assert (
        len(model.set_params(max_dimensions=max_dimensions).fit(X).clusters_[0].dimensions) == max_dimensions
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_search_of_several_counts_equals_that_of_the_first_within_the_limits(seed, monkeypatch):
    monkeypatch.setattr("gpuclust._cluster.clique.units.BATCH_ITEMS", 256)
    X = np.random.default_rng(seed).beta(1, 3, (300, 6))
    cells = ReferenceCells(X, np.tile(np.linspace(0, 1, 6), (6, 1)))
    search = DenseUnitSearch(cells, np.ones(6, bool), 6, SearchLimits(100 * (seed + 1), 10**6, 10**6))
    levels, min_count = search.find_levels(range(1, 300), lambda: None)
    expected, _ = search.find_levels([min_count], lambda: None)
    actual = [level.units[level.counts >= min_count].tolist() for level in levels]
    assert list(filter(None, actual)) == [level.units.tolist() for level in expected]
    with pytest.raises(SearchLimitError):
        search.find_levels([min_count - 1], lambda: None)


def test_pilot_search_raises_early_and_changes_no_result(monkeypatch):
    X, _ = make_planted_rows(3000)
    expected = CLIQUE(10, 0.05).fit(X)
    monkeypatch.setattr("gpuclust._cluster.clique.estimator.MIN_ROWS_FOR_PILOT_SEARCH", 0)
    monkeypatch.setattr("gpuclust._cluster.clique.estimator.PILOT_ROWS", 1000)
    assert_same_fit(CLIQUE(10, 0.05).fit(X), expected)
    searched, find_levels = [], DenseUnitSearch.find_levels
    monkeypatch.setattr(
        DenseUnitSearch,
        "find_levels",
        lambda self, *args: searched.append(self.cells) or find_levels(self, *args),
    )
    with pytest.raises(ValueError, match="max_dimensions=4"):
        CLIQUE(10, 0.02).fit(np.tile(X[:, 3:4], 30))
    assert [cells.bin_indices.shape for cells in searched] == [(30, 1000)]


def test_constant_columns_are_left_out():
    X, _ = make_planted_rows(500)
    wider = CLIQUE(10, 0.08).fit(np.hstack([X, np.ones((500, 40), np.float32)]))
    assert_same_fit(wider, CLIQUE(10, 0.08).fit(X))
    assert CLIQUE().fit(np.ones((9, 3))).clusters_ == []


def test_pruning_minimizes_description_length():
    assert find_min_coverage(np.array([900, 910, 905, 50, 52, 49, 55])) == 900
    assert find_min_coverage(np.array([500, 500, 500])) == 500
    assert find_min_coverage(np.array([100, 101, 102])) == 100


@EACH_BACKEND
def test_pruning_drops_the_subspaces_that_cover_few_rows(backend):
    X = np.random.default_rng(0).random((1000, 5), np.float32)
    X[:700, :3], X[700:850, 3:] = 0.55, 0.25
    models = [CLIQUE(10, 0.14, prune=prune, backend=backend).fit(X) for prune in (False, True)]
    assert [[c.dimensions for c in model.clusters_ if c.label >= 0] for model in models] == [
        [(0, 1, 2), (3, 4)],
        [(0, 1, 2)],
    ]
    assert all(cluster in summarize_clusters(models[0]) for cluster in summarize_clusters(models[1]))


def _make_mixed_table():
    """Three groups in two columns, beside skewed, binary and integer-coded columns that say nothing."""
    rng, (X, truth) = (
        np.random.default_rng(0),
        make_blobs(3000, centers=[(0, 0), (9, 2), (3, 10)], random_state=0),
    )
    others = rng.lognormal(size=3000), rng.integers(2, size=3000), rng.integers(1, 6, 3000)
    return np.column_stack([X, *others]), truth


@pytest.mark.parametrize(
    ("table", "agreement"),
    [
        (lambda: load_iris(return_X_y=True), 0.8),
        (lambda: load_wine(return_X_y=True), 0.15),
        (lambda: make_blobs(20_000, 6, centers=5, random_state=0), 0.9),
        (lambda: make_planted_rows(10_000), 0.95),
        (_make_mixed_table, 0.5),
    ],
)
def test_the_defaults_find_the_groups_in_ordinary_tables(table, agreement):
    X, truth = table()
    model = CLIQUE().fit(X)
    assert adjusted_rand_score(model.labels_, truth) > agreement
    assert_same_fit(model, CLIQUE(model.n_intervals_, model.density_threshold_).fit(X))


def test_the_defaults_find_nothing_in_uniform_rows():
    assert (CLIQUE().fit_predict(np.random.default_rng(0).random((3000, 6))) == -1).all()


@EACH_TARGET
def test_either_parameter_can_be_chosen_alone(backend):
    X = make_dataset("blobs", 60, 2, np.float32)
    for parameters in ({"n_intervals": 9}, {"density_threshold": 0.11}):
        model = CLIQUE(**parameters, backend=backend).fit(X)
        assert all(getattr(model, f"{name}_") == value for name, value in parameters.items())
        assert_same_fit(model, CLIQUE(**parameters, backend="reference").fit(X))


@EACH_BACKEND
def test_predict_after_pickling(backend):
    model = pickle.loads(pickle.dumps(CLIQUE(10, 0.1, backend=backend).fit(fill_cells([(0, 0), (9, 9)]))))
    assert model.predict([[0.8, 0], [0.9, 0], [-0.1, 0], [9, 8.2], [9.1, 9], [0, 1e100]]).tolist() == [
        0,
        -1,
        -1,
        1,
        -1,
        -1,
    ]
    assert model.clusters_[1].indices.tolist() == list(range(1, 20, 2))


def test_other_buffers_give_the_same_fit():
    X = make_dataset("lattice", 80, 3, np.float64)
    frozen, expected = X.copy(), CLIQUE(5, 0.05).fit(X)
    frozen.flags.writeable = False
    for other in (
        frozen,
        np.asfortranarray(X),
        X.repeat(2, axis=1)[:, ::2],
        X.astype(np.int8),
        pd.DataFrame(X),
    ):
        assert_same_fit(CLIQUE(5, 0.05, verbose=1).fit(other), expected)


@pytest.mark.cuda
def test_a_device_array_gives_device_arrays(device):
    import cupy

    X = make_dataset("blobs", 150, 3, np.float32)
    expected, model = CLIQUE(6, 0.03).fit(X), CLIQUE(6, 0.03).fit(cupy.asarray(X))
    assert model.backend_ == "cuda"
    assert_array_equal(model.labels_.get(), expected.labels_)
    assert_array_equal(model.clusters_[0].indices.get(), expected.clusters_[0].indices)
    assert_array_equal(model.predict(cupy.asarray(X)).get(), expected.labels_)
    assert_array_equal(model.predict(X), expected.labels_)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n_intervals", [0, 2.5, "many", None, 10**12]),
        ("density_threshold", [-0.1, 1, 5, np.nan, "low", None]),
        ("max_dimensions", [0, 1.5]),
        ("prune", ["no"]),
    ],
)
def test_invalid_parameter_raises(name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name):
            CLIQUE(**{name: value}).fit(np.eye(3))


@parametrize_with_checks([CLIQUE()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
