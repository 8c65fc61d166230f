import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

from gpuclust import BIRCH, Birch, KMeans
from gpuclust._cluster.birch import labeling
from gpuclust._cluster.birch.protocol import CFTreeArrays
from tests.support.datasets import DATASET_KINDS, DTYPES, EACH_BACKEND, compute_exact_matrix, make_dataset

HOST_BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])


def fit_tree(X, **options):
    """Fit the CF tree, without the global step or labels."""
    return BIRCH(**{"n_clusters": None, "compute_labels": False, "backend": "cpu"} | options).fit(X)


def assert_same_tree(actual, expected):
    assert actual.threshold_ == expected.threshold_
    for actual_array, expected_array in zip(actual._tree, expected._tree, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


def get_leaf_depths(tree, node):
    """Check that each inner entry below `node` summarizes its child, and return the subclusters' depths."""
    depths = set()
    for entry in tree.node_entries[node][tree.node_entries[node] >= 0]:
        if (child := tree.children[entry]) < 0:
            depths.add(0)
            continue
        counts, means, _ = tree.get_features(tree.node_entries[child][tree.node_entries[child] >= 0])
        assert tree.counts[entry] == counts.sum()
        np.testing.assert_allclose(tree.means[entry], counts @ means / counts.sum(), atol=1e-9)
        depths |= {depth + 1 for depth in get_leaf_depths(tree, child)}
    return depths


@EACH_BACKEND
@pytest.mark.parametrize("offset", [0, 1e9])
def test_subclusters_are_translation_invariant(backend, offset):
    model = BIRCH(threshold=0.5, n_clusters=2, backend=backend).fit(np.c_[[0, 0.25, 8, 8.25]] + offset)
    assert model.subcluster_centers_.ravel().tolist() == [0.125 + offset, 8.125 + offset]
    assert model.subcluster_radii_.tolist() == [0.125, 0.125]
    assert (model.labels_.tolist(), model.threshold_, model.backend_) == ([0, 0, 1, 1], 0.5, backend)


@HOST_BACKENDS
def test_radius_equal_to_threshold_merges(backend):
    model = fit_tree([[1, 2], [7, 10], [100, 0]], threshold=5, backend=backend)
    assert model.subcluster_counts_.tolist() == [2, 1]
    assert model.subcluster_linear_sums_.tolist() == [[8, 12], [100, 0]]
    assert model.subcluster_squared_sums_.tolist() == [154, 10_000]
    assert len(fit_tree([[1, 2], [7, 10]], threshold=4.999, backend=backend).subcluster_counts_) == 2


@HOST_BACKENDS
@pytest.mark.parametrize(
    ("n_features", "threshold", "branching_factor"), [(2, 0.2, 50), (5, 0.8, 4), (19, 3.2, 20)]
)
def test_subclusters_match_scikit_learn(backend, n_features, threshold, branching_factor):
    X = make_dataset("blobs", 1500, n_features, float)
    options = {"threshold": threshold, "branching_factor": branching_factor}
    actual = fit_tree(X, backend=backend, **options).subcluster_centers_
    expected = sklearn.cluster.Birch(n_clusters=None, **options).fit(X).subcluster_centers_
    assert len(actual) > 2 * branching_factor
    np.testing.assert_allclose(actual[actual[:, 0].argsort()], expected[expected[:, 0].argsort()], atol=1e-12)


@DTYPES
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_tree_is_bitwise_equal_to_reference(kind, dtype):
    for n_features, branching_factor, max_subclusters in [
        (1, 3, 40),
        (3, 40, 130),
        (10, 7, 1000),
        (37, 16, 60),
    ]:
        X = make_dataset(kind, 300, n_features, dtype, seed=n_features)
        options = {"threshold": 0, "branching_factor": branching_factor, "max_subclusters": max_subclusters}
        assert_same_tree(fit_tree(X, **options), fit_tree(X, backend="reference", **options))


@pytest.mark.parametrize("scale", [1e-170, 1e-160, 1e130])
def test_extreme_scales_match_reference(scale):
    X = make_dataset("heavy tails", 200, 3, float).clip(max=1e9) * scale
    options = {"threshold": 0, "branching_factor": 5, "max_subclusters": 20}
    assert_same_tree(fit_tree(X, **options), fit_tree(X, backend="reference", **options))


@pytest.mark.parametrize("max_subclusters", [1, 50, 10_000])
def test_tree_invariants(max_subclusters):
    X = make_dataset("blobs", 5000, 3, float)
    model = fit_tree(X, threshold=0.2, branching_factor=6, max_subclusters=max_subclusters)
    tree = CFTreeArrays(*model._tree)
    assert len(get_leaf_depths(tree, tree.root)) == 1
    assert (tree.node_entries[:, 6] == -1).all()
    assert min(max_subclusters / 3, 1000) < len(model.subcluster_counts_) <= max_subclusters
    assert (model.threshold_ > 0.2) == (max_subclusters < 10_000)
    assert model.subcluster_radii_.max() <= model.threshold_
    assert model.subcluster_counts_.sum() == len(X)
    np.testing.assert_allclose(model.subcluster_linear_sums_.sum(axis=0), X.sum(axis=0))
    np.testing.assert_allclose(model.subcluster_squared_sums_.sum(), (X * X).sum())


@HOST_BACKENDS
def test_tree_is_independent_of_batch_boundaries(backend):
    X = make_dataset("blobs", 900, 4, np.float32)
    options = {"threshold": 0.1, "branching_factor": 5, "max_subclusters": 70, "backend": backend}
    model = fit_tree(X[:1], **options)
    for array in np.split(X[1:], [1, 69, 70, 71, 400]):
        model = pickle.loads(pickle.dumps(model)).partial_fit(array)
    assert_same_tree(model, fit_tree(X, **options))


@pytest.mark.parametrize("branching_factor", [2, 10])
def test_equidistant_rows_do_not_grow_a_node_at_every_level(branching_factor):
    X = np.eye(300)[:-1]
    model = fit_tree(X, branching_factor=branching_factor)
    assert len(CFTreeArrays(*model._tree).node_entries) < 32 + 10 * len(X) / max(branching_factor, 3)
    assert_same_tree(model, fit_tree(X, branching_factor=branching_factor, backend="reference"))


def test_partial_fit_uses_bounded_memory():
    X = make_dataset("noise", 40_000, 2, float)
    model, peaks = fit_tree(X, threshold=0, max_subclusters=500), []
    for step in range(12):
        tracemalloc.start()
        model.partial_fit(X + step)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(peaks) < 40e6
    assert len(pickle.dumps(model)) < 100_000
    assert model.subcluster_counts_.sum() == 13 * len(X)


def test_a_deep_tree_pickles():
    X = make_dataset("noise", 20_000, 2, float)
    model = fit_tree(X, threshold=0, branching_factor=5)
    assert len(model.subcluster_centers_) == 20_000
    assert all(type(array) in (np.ndarray, int) for array in model._tree)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X[:500]), np.arange(500))


@HOST_BACKENDS
def test_global_step_is_weighted_ward_linkage(backend):
    X = make_dataset("blobs", 300, 2, float)
    model = BIRCH(threshold=0.8, n_clusters=9, backend=backend).fit(X)
    centers, counts = model.subcluster_centers_, model.subcluster_counts_
    expected = fcluster(linkage(centers.repeat(counts, axis=0), "ward"), 9, "maxclust")
    assert adjusted_rand_score(model.subcluster_labels_.repeat(counts), expected) == 1
    distances = compute_exact_matrix(np.r_[X, centers])[: len(X), len(X) :]
    np.testing.assert_array_equal(model.labels_, model.subcluster_labels_[distances.argmin(axis=1)])
    np.testing.assert_allclose(model.transform(X[:40]), distances[:40], rtol=1e-12)


def test_custom_clusterer_is_cloned_and_receives_weights():
    def get_subcluster_labels(step):
        model = BIRCH(threshold=0, n_clusters=step).fit(np.c_[[0] * 50 + [3] * 50 + [7]])
        return model.subcluster_labels_.tolist()

    argument = KMeans(2, init=[[0], [7]])
    assert get_subcluster_labels(argument) == [0, 0, 1]
    assert not hasattr(argument, "labels_")
    assert get_subcluster_labels(sklearn.cluster.DBSCAN(1, min_samples=50)) == [0, 1, -1]
    assert get_subcluster_labels(2) == [0, 1, 1]
    assert get_subcluster_labels(sklearn.cluster.AgglomerativeClustering(2)) == [0, 0, 1]


def test_global_step_can_be_deferred():
    X = make_dataset("blobs", 400, 2, float)
    model = BIRCH(n_clusters=None).partial_fit(X[:150]).partial_fit(X[150:])
    assert len(model.labels_) == 250
    model.set_params(n_clusters=4).partial_fit()
    assert not hasattr(model, "labels_")
    np.testing.assert_array_equal(model.predict(X), BIRCH(n_clusters=4, compute_labels=False).fit_predict(X))
    with pytest.raises(NotFittedError):
        BIRCH().partial_fit()


def test_too_few_subclusters_warn():
    with pytest.warns(ConvergenceWarning, match=r"found \(1\)"):
        assert BIRCH().fit(np.ones((100, 2))).labels_.tolist() == [0] * 100


@pytest.mark.cuda
def test_device_input_gives_same_tree_and_device_output(device):
    import cupy

    X, options = make_dataset("blobs", 200, 2, float), {"threshold": 0, "max_subclusters": 30}
    model, expected = BIRCH(**options).fit(cupy.asarray(X)), BIRCH(backend="reference", **options).fit(X)
    assert_same_tree(model, expected)
    assert model.backend_ == "cuda"
    np.testing.assert_array_equal(model.labels_.get(), expected.labels_)
    np.testing.assert_array_equal(model.subcluster_counts_.get(), expected.subcluster_counts_)
    np.testing.assert_array_equal(model.predict(X), expected.labels_)


def test_memory_layouts_give_same_tree_and_input_is_unmodified():
    X = make_dataset("lattice", 200, 4, float)
    read_only = X.copy()
    read_only.flags.writeable = False
    for argument in (
        read_only,
        np.asfortranarray(X),
        X.repeat(2, axis=0)[::2],
        X.astype(int),
        pd.DataFrame(X),
    ):
        assert_same_tree(fit_tree(argument), fit_tree(X))
        np.testing.assert_array_equal(argument, X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threshold": -1}, ValueError, "threshold"),
        ({"threshold": np.nan}, ValueError, "threshold"),
        ({"branching_factor": 1}, ValueError, "branching_factor"),
        ({"branching_factor": 10**13}, MemoryError, "branching_factor"),
        ({"max_subclusters": 0}, ValueError, "max_subclusters"),
        ({"n_clusters": 0}, ValueError, "n_clusters"),
        ({"n_clusters": "3"}, TypeError, "n_clusters"),
        ({"compute_labels": "no"}, TypeError, "compute_labels"),
    ],
)
def test_invalid_parameter_is_named_in_error(options, error, message):
    with pytest.raises(error, match=message):
        BIRCH(**options).fit([[0], [1], [5]])


def test_failed_fit_leaves_model_unchanged(monkeypatch):
    monkeypatch.setattr("gpuclust._backends.cpu.CHUNK_BYTES_PER_THREAD", 160)
    X = make_dataset("blobs", 300, 2, float)
    model, invalid_X = fit_tree(X), X + 1
    invalid_X[280, 1] = np.nan
    for call in (model.fit, model.partial_fit):
        with pytest.raises(ValueError, match="NaN in row 280, column 1"):
            call(invalid_X)
    with pytest.raises(ValueError, match="expecting 2 features"):
        model.partial_fit(np.ones((3, 5)))
    assert_same_tree(model, fit_tree(X))


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_estimator_checks():
    assert issubclass(Birch, BIRCH)
    check_estimator(BIRCH())


@pytest.mark.parametrize("kind", ["noise", "duplicates", "lattice"])
@pytest.mark.parametrize("threshold", [0, 0.6])
def test_rows_that_equal_a_center_get_their_predicted_label(monkeypatch, kind, threshold):
    monkeypatch.setattr(labeling, "MIN_CENTER_VALUES_FOR_HASHING", 0)
    monkeypatch.setattr(labeling, "MIN_MATCHING_FRACTION", 0)
    monkeypatch.setattr(labeling, "CHUNK_VALUES", 500)
    X = make_dataset(kind, 400, 4, np.float32)
    model = BIRCH(threshold=threshold, branching_factor=3, n_clusters=None, backend="cpu").fit(X)
    np.testing.assert_array_equal(model.labels_, model.predict(X))


def test_labeling_searches_only_rows_that_equal_no_center(monkeypatch):
    row_counts, find_labels = [], labeling.find_nearest_labels
    monkeypatch.setattr(
        labeling, "find_nearest_labels", lambda *args: row_counts.append(len(args[3])) or find_labels(*args)
    )
    X = make_dataset("noise", 300, 40, np.float32)
    X[1] = X[0] + 0.01
    assert BIRCH(n_clusters=None, backend="cpu").fit(X).labels_.max() == len(X) - 2
    assert row_counts == [2]
