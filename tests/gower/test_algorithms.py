"""Each algorithm on a table equals the same algorithm on the naive matrix of its distances."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuclust
from gpuclust import AGNES, CLARANS, DBSCAN, DIANA, HDBSCAN, PAM
from gpuclust._backends.data import Metric
from gpuclust._utils.gower import encode_input
from gpuclust.metrics import silhouette_samples
from tests.gower.tables import compute_naive_gower, make_table

CUDA, THOROUGH = pytest.mark.cuda, pytest.mark.thorough
ALL_BACKENDS = pytest.mark.parametrize(
    "backend", ["reference", "cpu", pytest.param("cuda", marks=CUDA)], indirect=True
)
# Compiling every Gower kernel takes minutes, so the default tests cover each tile once.
CPU_BY_DEFAULT = pytest.mark.parametrize(
    "backend", ["reference", "cpu", pytest.param("cuda", marks=[CUDA, THOROUGH])], indirect=True
)
REFERENCE_BY_DEFAULT = pytest.mark.parametrize(
    "backend",
    ["reference", pytest.param("cpu", marks=THOROUGH), pytest.param("cuda", marks=[CUDA, THOROUGH])],
    indirect=True,
)


def make_sparse_gaps():
    """Most leaves have no missing value, so that their boxes prune."""
    return make_table(300, 1, 0.004)


def make_repeated_rows():
    """Many rows are equal, at distance 0 without being equal, empty, or without a shared column."""
    return make_table(150, 2, 0.4)[["region0", "size0", "smoker0"]]


def make_outlier_table():
    """One row stretches both ranges, so that the distances of the others are below float32's resolution."""
    table = make_table(90, 4)[["income0", "age0"]]
    table.iloc[5] = 1e12, 1e9
    return table


TABLES = {
    "mixed": lambda: make_table(150),
    "sparse-gaps": make_sparse_gaps,
    "repeated": make_repeated_rows,
    "wide": lambda: make_table(70, 3, 0.3, copies=28),
    "outlier": make_outlier_table,
}


@pytest.fixture(
    params=[pytest.param(name, marks=[THOROUGH] * (name not in ("mixed", "repeated"))) for name in TABLES],
    scope="module",
)
def case(request):
    table = TABLES[request.param]()
    return table, compute_naive_gower(table)


def get_radius(matrix):
    """Return a distance that occurs, so that some pairs lie exactly on the boundary."""
    return float(np.quantile(matrix, 0.03, method="higher"))


def test_the_tables_break_the_metric_axioms():
    table = make_repeated_rows()
    matrix = compute_naive_gower(table)
    assert (matrix[:, :, None] + matrix[None] < matrix[:, None] - 0.5).any()
    assert any((matrix[i] != matrix[j]).any() for i, j in np.argwhere(matrix == 0))


@ALL_BACKENDS
def test_pairwise_distances(backend, case):
    table, matrix = case
    assert_array_equal(gpuclust.pairwise_distances(table, metric="gower", backend=backend), matrix)


@REFERENCE_BY_DEFAULT
def test_few_columns_against_many_rows(backend):
    table = make_table(1100)[["income0", "smoker0"]]
    actual = gpuclust.pairwise_distances(table[:5], table, "gower", backend=backend)
    assert_array_equal(actual, compute_naive_gower(table[:5], table))
    indices, _ = gpuclust.nearest_neighbors(table[:5], 3, table, "gower", backend=backend)
    assert_array_equal(indices, actual.argsort(axis=1, kind="stable")[:, :3])


@ALL_BACKENDS
def test_count_neighbors(backend, case):
    table, matrix = case
    for eps in 0, get_radius(matrix), 1:
        counts = gpuclust.count_neighbors(table, eps, "gower", backend=backend)
        assert_array_equal(counts, (matrix <= eps).sum(axis=1))


@REFERENCE_BY_DEFAULT
def test_nearest_neighbors_and_centers(backend, case):
    table, matrix = case
    indices, distances = gpuclust.nearest_neighbors(table, 6, metric="gower", backend=backend)
    assert_array_equal(indices, matrix.argsort(axis=1, kind="stable")[:, :6])
    assert_array_equal(distances, np.sort(matrix)[:, :6])
    assert_array_equal(gpuclust.k_distances(table, 6, "gower", backend=backend), distances[:, -1])
    labels, distances = gpuclust.nearest_centers(table, table[:37], "gower", backend=backend)
    assert_array_equal(labels, matrix[:, :37].argmin(axis=1))
    assert_allclose(distances, matrix[:, :37].min(axis=1), 1e-12)


@ALL_BACKENDS
def test_silhouette(backend, case):
    table, matrix = case
    labels = np.arange(len(table)) % 3
    expected = silhouette_samples(matrix, labels, metric="precomputed", backend="reference")
    assert_allclose(silhouette_samples(table, labels, metric="gower", backend=backend), expected, atol=1e-12)


def fit_both(model, case, backend):
    (table, matrix), parameters = case, model.get_params()
    expected = type(model)(**parameters | {"metric": "precomputed", "backend": "reference"}).fit(matrix)
    model.set_params(metric="gower", backend=backend).fit(table)
    assert_array_equal(model.labels_, expected.labels_)
    return model, expected


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@CPU_BY_DEFAULT
@pytest.mark.parametrize("model", [PAM(4), CLARANS(4, numlocal=1, maxneighbor=200)], ids=["PAM", "CLARANS"])
def test_k_medoids(backend, case, model):
    model, expected = fit_both(clone(model).set_params(random_state=0), case, backend)
    assert_array_equal(model.medoid_indices_, expected.medoid_indices_)
    assert model.inertia_ == pytest.approx(expected.inertia_, 1e-12)
    assert_array_equal(model.predict(case[0]), model.labels_)
    assert_array_equal(model.transform(case[0]), case[1][:, model.medoid_indices_])


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_packed_scores_bound_the_distance_from_below(case, dtype, monkeypatch):
    from gpuclust_kernels.kmedoids import gower

    for module in "kmedoids.gower", "distances.metric_ops":
        monkeypatch.setattr(f"gpuclust_kernels.{module}.select", np.where)
    monkeypatch.setattr(gower, "max", np.maximum, raising=False)
    rows = encode_input(case[0], Metric("gower")).rows.astype(dtype)
    scores, p = np.zeros(case[1].shape, dtype), dtype(rows.shape[1])
    with np.errstate(invalid="ignore"):
        for column in rows.T:
            scores = gower.add_packed_term(scores, column[:, None], column, p)
        bounds = gower.make_packed_ops(dtype).finalize(scores, p)
    assert bounds.dtype == dtype
    assert (bounds <= case[1]).all()
    assert_allclose(bounds, case[1], rtol=0, atol=3 * p**3 * np.finfo(dtype).eps)


@REFERENCE_BY_DEFAULT
def test_dbscan(backend, case):
    model, expected = fit_both(DBSCAN(get_radius(case[1]), min_samples=8), case, backend)
    assert_array_equal(model.core_sample_indices_, expected.core_sample_indices_)
    assert_array_equal(model.predict(case[0][::-1]), model.labels_[::-1])


@REFERENCE_BY_DEFAULT
@pytest.mark.parametrize("split", ["average", "nearest"])
def test_diana(backend, case, split):
    model, expected = fit_both(DIANA(4, split=split, compute_full_tree=True), case, backend)
    assert_array_equal(model.linkage_matrix_, expected.linkage_matrix_)


@REFERENCE_BY_DEFAULT
def test_hdbscan(backend, case):
    (table, matrix), (model, expected) = case, fit_both(HDBSCAN(6), case, backend)
    assert_allclose(model.probabilities_, expected.probabilities_, 1e-12)
    assert_array_equal(model.predict(table[::-1]), model.labels_[::-1])
    medoids = model.recut(store_centers="medoid").medoids_
    codes = model._fitted_rows.values
    for label, medoid in enumerate(medoids):
        rows = np.flatnonzero(model.labels_ == label)
        costs = matrix[np.ix_(rows, rows)] @ model.probabilities_[rows]
        assert_array_equal(medoid, codes[rows[(costs <= costs.min() + 1e-10).argmax()]])


def assert_greedy_merges(model, matrix, reduce):
    """Each merge joins a closest pair of clusters. Which of several that tie is unspecified."""
    members = {i: [i] for i in range(len(matrix))}
    for node, (pair, height) in enumerate(zip(model.children_, model.distances_, strict=True), len(matrix)):
        first, second = (members.pop(child) for child in pair)
        assert height == pytest.approx(reduce(matrix[np.ix_(first, second)]), abs=1e-12)
        for others in members.values():
            assert height <= min(reduce(matrix[np.ix_(rows, others)]) for rows in (first, second)) + 1e-12
        members[node] = first + second


@REFERENCE_BY_DEFAULT
@pytest.mark.parametrize("linkage", ["single", "average", "complete"])
def test_agnes(backend, case, linkage, monkeypatch):
    table, matrix = case
    reduce = {"single": np.min, "average": np.mean, "complete": np.max}[linkage]
    assert_greedy_merges(AGNES(linkage=linkage, metric="gower", backend=backend).fit(table), matrix, reduce)
    if backend == "cpu" or (backend == "cuda" and table.shape[1] < 10):  # the emulator is slow on wide rows
        monkeypatch.setattr("gpuclust._cluster.agnes.member_linkage.compute_max_sides", lambda _: (20, 20))
        monkeypatch.setattr("gpuclust._cluster.agnes.cpu.MAX_ROWS", 0)
        model = AGNES(linkage=linkage, metric="gower", backend=backend).fit(table)
        assert_greedy_merges(model, matrix, reduce)


@pytest.mark.thorough
def test_clarans_out_of_core(monkeypatch):
    table = make_table(60_000)
    model = CLARANS(3, metric="gower", numlocal=1, maxneighbor=30, random_state=0, backend="cpu")
    expected = model.fit(table).medoid_indices_, model.labels_
    monkeypatch.setenv("GPUCLUST_MEMORY", "16MB")
    assert_array_equal(model.fit(table).medoid_indices_, expected[0])
    assert_array_equal(model.labels_, expected[1])
    assert_array_equal(model.predict(table), expected[1])


@pytest.mark.cuda
def test_a_device_array_gives_device_results(device):
    import cupy

    X = make_table(40)[["income0", "age0"]].to_numpy()
    matrix = gpuclust.pairwise_distances(cupy.asarray(X), metric="gower", backend="cuda")
    assert_array_equal(cupy.asnumpy(matrix), compute_naive_gower(pd.DataFrame(X)))
    model = PAM(2, metric="gower", random_state=0, backend="reference").fit(cupy.asarray(X))
    assert_array_equal(cupy.asnumpy(model.cluster_centers_), X[cupy.asnumpy(model.medoid_indices_)])
    assert_array_equal(cupy.asnumpy(model.predict(cupy.asarray(X))), cupy.asnumpy(model.labels_))
