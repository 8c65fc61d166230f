import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuclust import CLARANS, PAM
from gpuclust._cluster.kmedoids.algorithm import SAMPLE_BATCH_SIZE, get_default_maxneighbor, sample_medoids
from tests.cluster.kmedoids import naive
from tests.support.datasets import (
    CPU_AND_THOROUGH_CUDA,
    DATASET_KINDS,
    EACH_BACKEND,
    EACH_TARGET,
    METRICS,
    compute_exact_matrix,
    make_dataset,
    measure_peak_bytes,
)

FEW_DISTINCT_ROWS = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
METHODS = pytest.mark.parametrize("method", ["fasterpam", "pam"])
EIGHT_POINTS = np.float32([[1, 1], [1, 2], [2, 1], [2, 2], [3, 4], [3, 5], [4, 4], [4, 5]])
SEARCHES = [PAM(), PAM(method="pam"), CLARANS(numlocal=1, maxneighbor=60)]


def assert_matches_reference(X, backend, k, searches=SEARCHES, weights=None, **parameters):
    for search in searches:
        settings = search.get_params() | parameters | {"n_clusters": k, "random_state": k}
        model, expected = (
            type(search)(**settings | {"backend": name}).fit(X, sample_weight=weights)
            for name in (backend, "reference")
        )
        assert model.backend_ == backend
        assert_array_equal(model.medoid_indices_, expected.medoid_indices_)
        assert model.n_swaps_ == expected.n_swaps_
        assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-12)
        if parameters.get("metric") not in ("minkowski", "haversine"):
            assert_array_equal(model.labels_, expected.labels_)


@pytest.fixture
def with_matrix(monkeypatch):
    monkeypatch.setattr("gpuclust._cluster.kmedoids.data.READ_BYTES", -(10**9))


@EACH_BACKEND
@METHODS
def test_eight_points(backend, method):
    model = PAM(2, method=method, random_state=0, backend=backend).fit(EIGHT_POINTS)
    assert model.inertia_ == pytest.approx(4 + 2 * math.sqrt(2), rel=1e-15)
    assert model.labels_.tolist() == [0] * 4 + [1] * 4


@EACH_BACKEND
@METHODS
def test_escapes_local_optimum_of_alternating_updates(backend, method):
    X = np.float32([[0, 0], [0, 1], [10, 0], [10, 1]])
    assert naive.compute_cost(compute_exact_matrix(X), [0, 1]) == 20
    model = PAM(2, method=method, init=[0, 1], backend=backend).fit(X)
    assert (model.inertia_, model.n_swaps_) == (2, 1)


@pytest.mark.parametrize("seed", range(6))
def test_pam_matches_kmedoids_package(seed):
    kmedoids = pytest.importorskip("kmedoids")
    X, k = make_dataset(["blobs", "noise"][seed % 2], 400, 2 + 5 * seed, np.float32, seed=seed), 1 + 2 * seed
    model, expected = PAM(k, method="pam").fit(X), kmedoids.pam(compute_exact_matrix(X), k)
    assert_array_equal(model.medoid_indices_, np.sort(expected.medoids))
    assert model.inertia_ == pytest.approx(expected.loss, rel=1e-12)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_pam_matches_naive_on_weighted_asymmetric_costs(backend):
    rng = np.random.default_rng(0)
    D, weights = np.float32(rng.random((70, 70))), rng.random(70)
    model = PAM(5, method="pam", metric="precomputed", backend=backend).fit(D, sample_weight=weights)
    assert model.medoid_indices_.tolist() == naive.run_pam(np.float64(D), 5, weights)


@FEW_DISTINCT_ROWS
@METHODS
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_no_swap_improves_the_result(kind, method):
    rng = np.random.default_rng(len(kind))
    X = make_dataset(kind, 90, rng.integers(1, 9), np.float32)
    k = rng.integers(1, 12)
    weights = rng.integers(0, 4, 90)
    model, D = PAM(k, method=method, random_state=0).fit(X, sample_weight=weights), compute_exact_matrix(X)
    assert model.inertia_ == pytest.approx(naive.compute_cost(D, model.medoid_indices_, weights), rel=1e-12)
    assert naive.find_best_swap(D, model.medoid_indices_.tolist(), weights)[0] >= model.inertia_ * (1 - 1e-12)
    assert_array_equal(model.labels_, D[:, model.medoid_indices_].argmin(axis=1))


@pytest.mark.parametrize(("maxneighbor", "slots"), [(1, 1), (90, 1), (777, 3), (3000, 7)])
def test_clarans_matches_naive_implementation(maxneighbor, slots):
    X, random_state, k = make_dataset("noise", 300, 3, np.float32), np.random.RandomState(maxneighbor), 7

    def iter_candidates():
        while True:
            rows = random_state.randint(len(X), size=SAMPLE_BATCH_SIZE)
            firsts = random_state.randint(k, size=SAMPLE_BATCH_SIZE)
            yield from zip(rows, (firsts[:, None] + np.arange(slots)) % k, strict=True)

    expected = naive.run_clarans(
        compute_exact_matrix(X),
        list(sample_medoids(np.arange(len(X)), k, random_state)),
        iter_candidates(),
        maxneighbor,
    )
    model = CLARANS(k, numlocal=1, maxneighbor=maxneighbor, random_state=maxneighbor).fit(X)
    assert model.medoid_indices_.tolist() == expected


def test_clarans_keeps_its_best_search():
    X, random_state = make_dataset("noise", 200, 2, np.float32), np.random.RandomState(0)
    costs = [
        CLARANS(5, numlocal=1, maxneighbor=3, random_state=random_state).fit(X).inertia_ for _ in range(6)
    ]
    assert 0 < np.argmin(costs) < 5
    assert CLARANS(5, numlocal=6, maxneighbor=3, random_state=0).fit(X).inertia_ == min(costs)


def test_default_maxneighbor_is_clipped():
    assert [get_default_maxneighbor(rows, 10) for rows in (100, 40_010, 10**9)] == [2500, 5000, 10_000]


@FEW_DISTINCT_ROWS
@pytest.mark.parametrize(("metric", "dtype"), [("euclidean", "f"), ("euclidean", "d"), ("cosine", "f")])
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_ill_conditioned_data_on_cpu(kind, metric, dtype):
    rng = np.random.default_rng(len(kind))
    n_rows, width, k = rng.integers([45, 2, 1], [110, 17, 40])
    weights = rng.integers(0, 5, n_rows) / 3 if n_rows % 2 else None
    assert_matches_reference(
        make_dataset(kind, n_rows, width, dtype, metric), "cpu", k, weights=weights, metric=metric
    )


@pytest.mark.thorough
@FEW_DISTINCT_ROWS
@EACH_TARGET
@METRICS
def test_every_metric(backend, metric, p):
    for kind in ["noise", "tenths"]:
        assert_matches_reference(
            make_dataset(kind, 40, 3, np.float32, metric), backend, 3, SEARCHES[::2], metric=metric, p=p
        )


@pytest.mark.cuda
def test_parity_on_cuda(device, monkeypatch):
    monkeypatch.setattr("gpuclust._cluster.kmedoids.compiled.CHUNK_LEAVES", 1)
    assert_matches_reference(make_dataset("noise", 75, 3, np.float32), "cuda", 3, weights=np.arange(75) % 4)
    assert_matches_reference(
        make_dataset("lattice", 70, 5, np.float32), "cuda", 34, [PAM(init=np.arange(34))]
    )


@EACH_TARGET
def test_score_matrix_does_not_change_result(backend, with_matrix):
    assert_matches_reference(make_dataset("blobs", 75, 6, np.float32), backend, 4, SEARCHES[::2])


@CPU_AND_THOROUGH_CUDA
def test_precomputed_distances(backend):
    D = np.float32(np.random.default_rng(0).integers(0, 50, (70, 70)))
    assert_matches_reference(D, backend, 3, SEARCHES[::2], metric="precomputed")


@pytest.mark.cuda
def test_device_input_gives_device_output_without_read_back_per_swap(emulated_device):
    import cupy

    X = make_dataset("noise", 64, 3, np.float32)
    X_device, model = cupy.asarray(X), PAM(20, init=np.arange(20), random_state=0)
    before = emulated_device.read_backs
    model.fit(X_device)
    assert model.n_swaps_ > 12
    assert emulated_device.read_backs - before < 30
    for array in (model.labels_, model.medoid_indices_, model.cluster_centers_, model.transform(X_device)):
        assert isinstance(array, cupy.ndarray)
    assert_array_equal(model.predict(X), model.labels_.get())
    assert model.score(X_device) == pytest.approx(-model.inertia_)


@pytest.mark.parametrize("search", [PAM(40), CLARANS(40, numlocal=1, maxneighbor=4000)])
def test_threads_and_the_matrix_do_not_change_a_large_fit(monkeypatch, request, search):
    X, fits = make_dataset("blobs", 5000, 12, np.float32), []
    for threads in "127":
        monkeypatch.setenv("GPUCLUST_NUM_THREADS", threads)
        fits.append(search.set_params(random_state=0).fit(X).medoid_indices_.tolist())
        request.getfixturevalue("with_matrix")
    assert fits[0] == fits[1] == fits[2]


def test_memory_is_linear():
    X = make_dataset("blobs", 20_000, 8, np.float32)
    assert measure_peak_bytes(lambda: PAM(5, random_state=0).fit(X)) < 3 * X.nbytes + 128 * len(X) + 2**23


@pytest.mark.parametrize("search", SEARCHES)
def test_precomputed_matches_rows_in_fit_and_predict(search):
    X = make_dataset("blobs", 140, 3, np.float32)
    D = np.float32(compute_exact_matrix(X))
    settings = search.get_params() | {"n_clusters": 4, "random_state": 0}
    model = type(search)(**settings).fit(X[:100])
    precomputed = type(search)(**settings | {"metric": "precomputed"}).fit(D[:100, :100])
    assert precomputed.cluster_centers_ is None
    assert_array_equal(model.cluster_centers_, X[precomputed.medoid_indices_])
    assert_array_equal(precomputed.predict(D[100:, :100]), model.predict(X[100:]))
    assert_allclose(precomputed.transform(D[100:, :100]), model.transform(X[100:]), rtol=1e-5)
    assert precomputed.score(D[:100, :100]) == pytest.approx(-model.inertia_, rel=1e-6)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_weights_act_as_repeats(scale):
    X, repeats = make_dataset("noise", 60, 2, np.float32), np.arange(60) % 4
    weighted = PAM(4, method="pam").fit(X, sample_weight=repeats * scale)
    repeated = PAM(4, method="pam").fit(X.repeat(repeats, axis=0))
    assert_array_equal(weighted.cluster_centers_, repeated.cluster_centers_)
    assert weighted.inertia_ / scale == pytest.approx(repeated.inertia_)


@pytest.mark.parametrize("search", SEARCHES)
def test_few_distinct_rows_and_a_medoid_for_every_row(search):
    X, settings = np.float32([[0], [0], [0], [7], [7], [7]]), search.get_params()
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        model = type(search)(**settings | {"n_clusters": 4}).fit(X)
    assert model.inertia_ == 0
    assert len(set(model.medoid_indices_)) == 4
    assert type(search)(**settings).fit_predict(EIGHT_POINTS).tolist() == list(range(8))


def test_column_names_pickling_and_progress(capsys):
    frame = pd.DataFrame(EIGHT_POINTS, columns=["a", "b"])
    model = pickle.loads(pickle.dumps(PAM(2, method="pam", verbose=True).fit(frame)))
    assert "Medoids" in capsys.readouterr().err
    assert_array_equal(model.predict(frame), model.labels_)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["b", "a"]])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (PAM(9), "n_samples=8 should be >= n_clusters=9"),
        (PAM(0), "n_clusters == 0"),
        (PAM(2, method="clara"), "method must be"),
        (PAM(2, init="heuristic"), "init must be"),
        (PAM(2, init=[1, 1]), "2 different row numbers"),
        (PAM(2, init=EIGHT_POINTS[:2]), "2 different row numbers"),
        (PAM(2, init=[0, 8]), "from 0 to 7"),
        (PAM(2, metric="precomputed"), "must be square"),
        (CLARANS(2, numlocal=0), "numlocal == 0"),
        (CLARANS(2, maxneighbor=0), "maxneighbor == 0"),
    ],
)
def test_invalid_arguments_raise(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(EIGHT_POINTS)


def test_sparse_distances_raise():
    with pytest.raises(TypeError, match="dense"):
        PAM(2, metric="precomputed").fit(scipy.sparse.eye_array(4).tocsr())


@FEW_DISTINCT_ROWS
@parametrize_with_checks(
    [PAM(3), CLARANS(3)],
    expected_failed_checks=lambda model: {
        f"check_sample_weight_equivalence_on_{kind}_data": "as in scikit-learn, repeats change random draws"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)
