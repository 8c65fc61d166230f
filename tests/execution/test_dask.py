"""Dask collections give the in-memory results. Tests without the `client` fixture run in this process."""

import os
import signal

import pytest

pytest.importorskip("distributed")

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, wait
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import AGNES, BIRCH, CLARANS, CLIQUE, DBSCAN, PAM, KMeans, load, pairwise_distances, save
from gpuclust._execution.dask_data import DaskData
from tests.support.datasets import DATASET_KINDS, METRICS, choose_radius, compute_exact_matrix, make_dataset

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ROWS = make_dataset("blobs", 3000, 3, np.float32)
MODELS = {
    "KMeans": lambda: KMeans(6, init=ROWS[:6], max_iter=5),
    "DBSCAN": lambda: DBSCAN(0.45),
    "CLARANS": lambda: CLARANS(3, numlocal=1, maxneighbor=4, random_state=0),
}
WEIGHTED = pytest.mark.parametrize("make_model", [*MODELS.values()], ids=[*MODELS])
MODELS["CLIQUE"] = lambda: CLIQUE(8, 0.02)
EACH_MODEL = pytest.mark.parametrize("make_model", MODELS.values(), ids=MODELS)


@pytest.fixture(autouse=True)
def _use_synchronous_scheduler(request):
    with dask.config.set({} if "client" in request.fixturenames else {"scheduler": "synchronous"}):
        yield


@pytest.fixture
def client(cluster):
    for make_model in MODELS.values():  # so that the workers find their kernels compiled
        make_model().fit(ROWS[:300])
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def make_uneven_array(X):
    """Return a Dask array with an empty chunk, a one-row chunk, and column chunks."""
    third = len(X) // 3
    return da.from_array(X, ((third, 0, 1, third, len(X) - 2 * third - 1), 1 if X.shape[1] < 4 else -1))


def make_unknown_size_array(X):
    padded = make_uneven_array(np.insert(X, np.arange(0, len(X), 7), np.nan, axis=0)).rechunk({1: -1})
    return padded[~da.isnan(padded[:, 0])]


def as_frame(X):
    frame = dd.from_pandas(pd.DataFrame(np.insert(X, [0] * len(X), np.nan, axis=0)).add_prefix("x"), 4)
    return frame.dropna()


def assert_same_fit(model, expected):
    assert isinstance(model.labels_, da.Array)
    assert model.labels_.dtype == expected.labels_.dtype
    for name in ("labels_", "cluster_centers_", "medoid_indices_", "core_sample_indices_", "components_"):
        if hasattr(expected, name):
            assert_array_equal(np.asarray(getattr(model, name)), getattr(expected, name))


@EACH_MODEL
@pytest.mark.parametrize("convert", [make_uneven_array, make_unknown_size_array, as_frame])
def test_distributed_labels_match_in_memory(client, make_model, convert):
    model, expected = make_model().fit(convert(ROWS)), make_model().fit(ROWS)
    assert_same_fit(model, expected)
    assert model.backend_ == "cpu"
    assert_array_equal(model.predict(convert(ROWS[::5] + 0.1)).compute(), expected.predict(ROWS[::5] + 0.1))


@pytest.mark.skipif(os.name != "posix", reason="kills a process with a signal")
@pytest.mark.parametrize("name", ["KMeans", pytest.param("DBSCAN", marks=pytest.mark.thorough)])
def test_result_survives_worker_failure(client, monkeypatch, name):
    rounds, map_delayed, killed = iter(range(10**6)), DaskData.map_delayed, []

    def kill_worker_once(self, *args):
        if next(rounds) == (6 if name == "KMeans" else 2):
            wait(self.partitions)
            busiest_worker = max(
                keys_by_worker := client.has_what(), key=lambda worker: len(keys_by_worker[worker])
            )
            killed.append(client.run(os.getpid)[busiest_worker])
            os.kill(killed[0], signal.SIGKILL)
        return map_delayed(self, *args)

    monkeypatch.setattr(DaskData, "map_delayed", kill_worker_once)
    assert_same_fit(MODELS[name]().fit(make_uneven_array(ROWS)), MODELS[name]().fit(ROWS))
    assert killed


def test_client_does_not_gather_rows(client, monkeypatch):
    received, gather = [], client.gather
    monkeypatch.setattr(
        client, "gather", lambda *a, **k: received.append(result := gather(*a, **k)) or result
    )
    X = da.random.default_rng(0).random((200_000, 3), chunks=(50_000, 3)).astype(np.float32)
    KMeans(4, max_iter=2, random_state=0).fit(X)
    DBSCAN(0.01).fit(X)
    assert 0 < dask.sizeof.sizeof(received) < X.nbytes / 10


@WEIGHTED
@pytest.mark.parametrize(
    "convert", [np.asarray, lambda w: da.from_array(w, 700), lambda w: dd.from_array(w, 700)]
)
def test_sample_weight_matches_in_memory(make_model, convert):
    weights = np.arange(len(ROWS)) // 500 % 3 * 0.7
    model = make_model().fit(make_unknown_size_array(ROWS), sample_weight=convert(weights))
    assert_same_fit(model, make_model().fit(ROWS, sample_weight=weights))


@pytest.mark.parametrize("kind", DATASET_KINDS)
@METRICS
def test_dbscan_finds_neighbors_across_region_boundaries(kind, metric, p):
    X = make_dataset(kind, 60, 2 + (metric in ("correlation", "hamming")), np.float64, metric)
    parameters = {"min_samples": 4, "metric": metric, "p": p, "backend": "reference"}
    eps = choose_radius(compute_exact_matrix(X, metric, p), 4, metric)
    assert_same_fit(
        DBSCAN(eps, **parameters).fit(da.from_array(X, (15, -1))), DBSCAN(eps, **parameters).fit(X)
    )


@pytest.mark.parametrize("eps", [1e-9, 1.5, np.inf])
def test_dbscan_follows_a_chain_through_every_region(eps):
    X = np.random.default_rng(0).permutation(400).astype(np.float32)[:, None] * [1, 0, 0]
    model, expected = (DBSCAN(eps, min_samples=3).fit(rows) for rows in (da.from_array(X, (20, 3)), X))
    assert_same_fit(model, expected)
    assert_array_equal(model.predict(X[:9] + 1), expected.predict(X[:9] + 1))


@pytest.mark.parametrize("metric", ["euclidean", pytest.param("cosine", marks=pytest.mark.thorough)])
def test_distributed_init_has_comparable_inertia(metric):
    rng = np.random.default_rng(0)
    X = np.float32(rng.normal(size=(20, 3))[rng.integers(20, size=4000)] * 30 + rng.normal(size=(4000, 3)))
    dask_inertias, local_inertias = (
        [KMeans(20, metric=metric, max_iter=5, random_state=seed).fit(rows).inertia_ for seed in (0, 1, 1)]
        for rows in (make_uneven_array(X), X)
    )
    assert dask_inertias[1] == dask_inertias[2]
    assert np.mean(dask_inertias) < 1.1 * np.mean(local_inertias)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_init_skips_zero_weight_rows_in_tiny_input(init):
    X = da.from_array(np.float32([[0], [1000], [4], [4]]), 2)
    model = KMeans(3, init=init, n_init=1, random_state=0).fit(X, sample_weight=[1, 0, 1, 1])
    assert set(model.cluster_centers_[:, 0]) == {0, 4}


@pytest.mark.parametrize("limits", [{"threshold": 0.5}, {"threshold": 0, "max_subclusters": 60}])
def test_merged_birch_trees_have_comparable_error(limits):
    model, expected = BIRCH(**limits).fit(make_unknown_size_array(ROWS)), BIRCH(**limits).fit(ROWS)
    assert model.subcluster_counts_.sum() == len(ROWS)
    assert_allclose(model.subcluster_linear_sums_.sum(axis=0), ROWS.sum(axis=0, dtype=float))
    assert model.subcluster_radii_.max() <= model.threshold_ * (1 + 1e-12)
    assert len(model.subcluster_counts_) <= model.max_subclusters
    errors = [np.square(fitted.transform(ROWS).min(axis=1)).mean() for fitted in (model, expected)]
    assert errors[0] < 1.5 * errors[1]
    assert_array_equal(model.labels_.compute(), model.predict(ROWS))
    assert model.partial_fit(as_frame(ROWS).to_dask_array()).subcluster_counts_.sum() == 2 * len(ROWS)


def test_local_model_predicts_dask_input_lazily():
    model = KMeans(4).fit(pd.DataFrame(ROWS).add_prefix("x"))
    frame = as_frame(ROWS)
    with dask.config.set(scheduler=lambda *args, **options: pytest.fail("computed")):
        labels, distances = model.predict(frame), model.transform(frame)
    assert_array_equal(frame.assign(cluster=labels).compute()["cluster"], model.labels_)
    assert_array_equal(distances.compute(), pairwise_distances(ROWS, model.cluster_centers_))
    assert_allclose(model.score(frame), -model.inertia_)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["x1", "x0", "x2"]])


def test_clique_rules_use_column_names():
    model = CLIQUE().fit(as_frame(ROWS).add_suffix("cm"))
    expected = CLIQUE().fit(pd.DataFrame(ROWS, columns=["x0cm", "x1cm", "x2cm"]))
    assert [result.rule for result in model.clusters_] == [result.rule for result in expected.clusters_]
    assert_array_equal(model.clusters_[0].indices, expected.clusters_[0].indices)


@EACH_MODEL
def test_saved_model_loads_without_dask_cluster(make_model, tmp_path):
    save(make_model().fit(make_uneven_array(ROWS)), tmp_path / "model")
    model, expected = load(tmp_path / "model"), make_model().fit(ROWS)
    assert_array_equal(model.labels_, expected.labels_, strict=True)
    assert_array_equal(model.predict(ROWS[:50]), expected.predict(ROWS[:50]), strict=True)


@EACH_MODEL
def test_invalid_row_is_named_in_error(make_model):
    X = ROWS.copy()
    X[2500, 1] = np.inf
    with pytest.raises(ValueError, match="infinity in row 2500, column 1"):
        make_model().fit(make_unknown_size_array(X))
    with pytest.raises(ValueError, match="2-D"):
        make_model().fit(da.ones(9))
    with pytest.raises(ValueError, match="no rows"):
        make_model().fit(da.ones((0, 3)))


@WEIGHTED
def test_invalid_weight_is_named_in_error(make_model):
    with pytest.raises(ValueError, match="row 2999 has -1"):
        make_model().fit(make_uneven_array(ROWS), sample_weight=np.append(np.ones(2999), -1))
    with pytest.raises(ValueError, match="zero for every row"):
        make_model().fit(make_uneven_array(ROWS), sample_weight=np.zeros(3000))
    with pytest.raises(ValueError, match="for 3000 rows"):
        make_model().fit(make_uneven_array(ROWS), sample_weight=np.ones(5))


@pytest.mark.parametrize(
    "call", [PAM().fit, AGNES().fit, pairwise_distances, DBSCAN(metric="precomputed").fit]
)
def test_unsupported_calls_raise_and_suggest_alternative(call):
    with pytest.raises(TypeError, match="Use CLARANS for PAM"):
        call(make_uneven_array(ROWS))
