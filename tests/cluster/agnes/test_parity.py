"""Each solver of the compiled backends, against the reference and the verifier, and on large inputs."""

from functools import partial

import numpy as np
import pytest
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

from gpuclust import AGNES
from gpuclust._backends.data import Metric, PrecomputedDistances
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.agnes.dispatch import make_agglomeration
from gpuclust._cluster.agnes.matrix_linkage import MatrixSolver
from gpuclust._cluster.agnes.solver import LinkageSolver, NoProgressError
from gpuclust_kernels.agnes.clusters import starts_pair
from tests.cluster.agnes.naive import verify_linkage
from tests.cluster.agnes.test_estimator import EACH_LINKAGE, fit_linkage_matrix
from tests.support.datasets import (
    DATASET_KINDS,
    EACH_TARGET,
    compute_exact_matrix,
    make_dataset,
    measure_peak_bytes,
)

# The backends choose by the job's size. These settings send small inputs down each path.
_SMALL_THRESHOLDS = {"target.MAX_ROWS_FOR_DIRECT_MATRIX": 0, "target.MATRIX_ENTRY_STEPS": 0}
_SMALL_THRESHOLDS |= {"target.MAX_MATRIX_BYTES": 8 * 24**2, "member_linkage.FALLBACK_COST_RATIO": np.inf}
_SMALL_THRESHOLDS |= {
    "centroid_linkage.MIN_VALUES_FOR_COMPACTION": 60,
    "matrix_linkage.MIN_SIDE_FOR_COMPACTION": 12,
    "cpu.MAX_ROWS": 0,
}
PATHS = {
    "rounds": _SMALL_THRESHOLDS | {"solver.ROUND_STEPS": 2000, "wide_bvh.MIN_DIMS_FOR_SCAN": np.inf},
    "scans": _SMALL_THRESHOLDS
    | {"solver.ROUND_STEPS": 2000, "wide_bvh.MIN_DIMS_FOR_SCAN": 0, "wide_bvh.MIN_LEAF_FRACTION_FOR_SCAN": 0},
    "sequential": _SMALL_THRESHOLDS | {"solver.ROUND_STEPS": np.inf, "solver.STEPS_PER_CALL": 5000},
}
ALL_PAIRS_PATHS = {
    "computed": {"cpu_sources.MATRIX_FIXED_COLUMNS": np.inf},
    "stored": {"cpu_sources.MATRIX_FIXED_COLUMNS": -np.inf},
}


@pytest.fixture
def patch_constants(monkeypatch, request):
    targets = ("cpu", "cuda") if request.node.get_closest_marker("cuda") else ("cpu",)

    def apply_settings(settings):
        for name, value in ({"target.BLOCK_SIDE": 29} | settings).items():
            module, constant = name.split(".")
            if module == "target":
                for target in targets:
                    monkeypatch.setattr(f"gpuclust_kernels.agnes.{target}_linkage.{constant}", value)
            else:
                monkeypatch.setattr(f"gpuclust._cluster.agnes.{name}", value)

    return apply_settings


def assert_same_tree(result, expected):
    np.testing.assert_array_equal(result[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    np.testing.assert_allclose(result[:, 2], expected[:, 2], rtol=1e-12)


@EACH_LINKAGE
@pytest.mark.parametrize("path", PATHS | ALL_PAIRS_PATHS)
def test_cpu_on_adversarial_input(linkage, path, patch_constants):
    patch_constants((PATHS | ALL_PAIRS_PATHS)[path])
    for seed, kind in enumerate(DATASET_KINDS):
        X = make_dataset(kind, 70, (2, 6)[seed % 2], np.float64, seed=seed)
        weights = None if seed % 3 else np.random.default_rng(seed).lognormal(0, 3, len(X))
        result = fit_linkage_matrix(X, linkage, "cpu", weights)
        verify_linkage(result, linkage, compute_exact_matrix(X), X, weights)
        if kind != "tenths" or linkage not in (
            "complete",
            "average",
            "weighted",
        ):  # sums tie but for rounding
            assert_same_tree(result, fit_linkage_matrix(X, linkage, "reference", weights))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("linkage", "path"),
    [
        *((linkage, path) for linkage in ("single", "ward", "average") for path in ("rounds", "scans")),
        ("complete", "sequential"),
        ("median", "sequential"),
    ],
)
def test_cuda_equals_the_reference(device, linkage, path, patch_constants):
    patch_constants(PATHS[path])
    rng = np.random.default_rng(0)
    X, weights = rng.integers(20, size=(40, 2)), rng.integers(1, 4, 40)
    X[5] = X[30]
    assert_same_tree(
        fit_linkage_matrix(X, linkage, "cuda", weights), fit_linkage_matrix(X, linkage, "reference", weights)
    )


@EACH_TARGET
@pytest.mark.parametrize("linkage", ["single", "ward", "centroid"])
def test_precomputed_distances_with_ties(backend, linkage, patch_constants):
    patch_constants(PATHS["rounds"])
    condensed = pdist(
        np.random.default_rng(0).integers(30, size=(35 if linkage == "single" else 14, 2)), "cityblock"
    )
    assert_same_tree(
        fit_linkage_matrix(condensed, linkage, backend, metric="precomputed"),
        fit_linkage_matrix(condensed, linkage, metric="precomputed"),
    )


@EACH_TARGET
@pytest.mark.parametrize("linkage", ["single", "average"])
def test_distances_that_are_not_finite_raise_instead_of_looping(backend, linkage):
    """Validation rejects such input, so the test calls the backend directly."""
    target_backend = choose_backend(backend, DispatchCost(False, 0, 0))
    matrix = squareform(pdist(np.arange(6)[:, None] ** 2))
    matrix[3:], matrix[:, 3:] = np.nan, np.nan
    agglomeration = make_agglomeration(
        target_backend,
        PrecomputedDistances.from_dense(target_backend.xp, target_backend.to_device(matrix)),
        Metric("precomputed"),
    )
    merge = (
        agglomeration.build_spanning_tree
        if linkage == "single"
        else partial(agglomeration.merge_clusters, linkage, target_backend.xp.ones(6))
    )
    with pytest.raises(NoProgressError, match=r"among \d clusters"):
        merge(lambda n_clusters: None)


@EACH_TARGET
@pytest.mark.parametrize("linkage", ["average", "ward"])
def test_the_matrix_is_compacted_as_clusters_merge(backend, linkage, patch_constants, monkeypatch):
    patch_constants(
        {
            "matrix_linkage.MIN_SIDE_FOR_COMPACTION": 8,
            "matrix_linkage.COMPACTION_FRACTION": 0.5,
            "solver.ROUND_STEPS": 2000,
        }
    )
    sides, compact_slots = [], MatrixSolver.compact_slots
    monkeypatch.setattr(
        MatrixSolver, "compact_slots", lambda self: compact_slots(self) or sides.append(self.state.side)
    )
    X = make_dataset("noise", 37, 3, np.float64)
    assert_same_tree(
        fit_linkage_matrix(pdist(X), linkage, backend, metric="precomputed"), hierarchy.linkage(X, linkage)
    )
    assert len(sides) >= 2
    assert sides[-1] < 8


@pytest.mark.cuda
def test_device_input_gives_device_output(device):
    import cupy

    X = make_dataset("blobs", 12, 2, np.float64)
    model, expected = AGNES(3).fit(cupy.asarray(X)), AGNES(3, backend="reference").fit(X)
    assert model.backend_ == "cuda"
    assert_same_tree(model.linkage_matrix_.get(), expected.linkage_matrix_)
    np.testing.assert_array_equal(model.labels_.get(), expected.labels_)
    np.testing.assert_array_equal(model.cut(5).get(), expected.cut(5))


@pytest.mark.cuda
def test_sequential_merging_needs_no_read_back_per_merge(emulated_device):
    read_back_counts = []
    for n_rows in (4, 16):
        emulated_device.read_backs = 0
        fit_linkage_matrix(make_dataset("noise", n_rows, 2, np.float64), "centroid", "cuda")
        read_back_counts.append(emulated_device.read_backs)
    assert read_back_counts[0] == read_back_counts[1]


@pytest.mark.parametrize(
    ("linkage", "metric"),
    [pytest.param("single", "manhattan", marks=pytest.mark.thorough), ("average", "cosine")],
)
def test_other_metrics_in_float32(linkage, metric, patch_constants):
    patch_constants(PATHS["rounds"])
    X = make_dataset("blobs", 300, 6, np.float32, metric)
    result, expected = (
        fit_linkage_matrix(X, linkage, backend, metric=metric) for backend in ("cpu", "reference")
    )
    np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-14)


@EACH_LINKAGE
@pytest.mark.parametrize(("n_rows", "n_features"), [(2500, 2), (1500, 24)])
def test_matches_scipy_at_any_thread_count(linkage, n_rows, n_features, monkeypatch):
    X, trees = make_dataset("noise", n_rows, n_features, np.float64), []
    for threads in "13":
        monkeypatch.setenv("GPUCLUST_NUM_THREADS", threads)
        trees.append(fit_linkage_matrix(X, linkage, "cpu"))
    np.testing.assert_array_equal(trees[0], trees[1])
    assert_same_tree(trees[0], hierarchy.linkage(X, linkage))


@pytest.mark.parametrize("max_blocks", [32, 512])
def test_later_rounds_use_cached_bounds(max_blocks, patch_constants):
    patch_constants({"single_linkage.MAX_LEAF_BLOCKS": max_blocks})
    X = make_dataset("noise", 2200, 30, np.float64)
    assert_same_tree(fit_linkage_matrix(X, "single", "cpu"), hierarchy.linkage(X, "single"))


def _count_rounds(monkeypatch):
    rounds, run_round = [], LinkageSolver._run_round
    monkeypatch.setattr(LinkageSolver, "_run_round", lambda *args: rounds.append(1) or run_round(*args))
    return rounds


@EACH_LINKAGE
@pytest.mark.parametrize("kind", ["lattice", "equal", "chain"])
def test_ties_and_chains_take_few_rounds(linkage, kind, monkeypatch):
    side = 300 if linkage in ("single", "ward", "centroid", "median") else 70
    rounds = _count_rounds(monkeypatch)
    X = {
        "lattice": np.indices((side, side)).reshape(2, -1).T,
        "equal": np.ones((100_000, 2)),
        "chain": np.linspace(1, 2, side**2).cumsum()[:, None] * (1, 0),
    }[kind]
    Z = fit_linkage_matrix(X, linkage, "cpu")
    assert len(rounds) < 200
    np.testing.assert_array_equal(np.sort(Z[:, :2], axis=None), np.arange(2 * len(X) - 2))
    assert (Z[:, 1] < len(X) + np.arange(len(Z))).all()
    assert Z[-1, 3] == len(X)
    assert Z[0, 2] == pytest.approx(0 if kind == "equal" else 1, abs=1e-3)
    assert linkage in ("centroid", "median") or (np.diff(Z[:, 2]) >= 0).all()


@pytest.mark.parametrize("linkage", ["single", "ward", "centroid"])
def test_memory_is_linear(linkage):
    X = make_dataset("noise", 40_000, 2, np.float64)
    assert measure_peak_bytes(lambda: fit_linkage_matrix(X, linkage, "cpu")) < 280 * len(X)


def test_matrix_is_allocated_only_once_it_fits(monkeypatch):
    X, max_bytes = make_dataset("blobs", 6000, 6, np.float64), 30_000_000
    expected = fit_linkage_matrix(X, "average", "cpu")
    monkeypatch.setattr("gpuclust._backends.cpu.get_available_host_bytes", lambda: max_bytes)
    assert (
        measure_peak_bytes(lambda: assert_same_tree(fit_linkage_matrix(X, "average", "cpu"), expected))
        < max_bytes
    )


def test_hub_uses_a_larger_matrix_or_raises(monkeypatch, patch_constants):
    X = np.diag(np.linspace(1, 2, 200))
    patch_constants(
        {
            "cpu.MAX_ROWS": 0,
            "target.MAX_MATRIX_BYTES": 8,
            "member_linkage.MIN_STEPS_BEFORE_ABORT": 0,
            "member_linkage.ABORT_COST_RATIO": 10,
        }
    )
    assert_same_tree(fit_linkage_matrix(X, "average", "cpu"), hierarchy.linkage(X, "average"))
    patch_constants({"member_linkage.MAX_MATRIX_MEMORY_FRACTION": 1e-9})
    with pytest.raises(MemoryError, match="one growing cluster"):
        fit_linkage_matrix(X, "average", "cpu")


@EACH_TARGET
@pytest.mark.parametrize(("n_slots", "max_warps"), [(1, 2048), (64, 2048), (1301, 2048), (1301, 6)])
def test_find_indices_returns_the_mutual_pairs_in_order(backend, n_slots, max_warps, monkeypatch):
    if backend == "cuda":
        monkeypatch.setattr("gpuclust_kernels.common.cuda_compaction.MAX_WARPS", max_warps)
    target_backend, slots = choose_backend(backend, DispatchCost(False, 0, 0)), np.arange(n_slots)
    nearest = (slots + np.random.default_rng(0).choice([-1, 1], n_slots)).clip(-1, n_slots - 1)
    expected = np.flatnonzero((nearest > slots) & (nearest[nearest] == slots))
    result = target_backend.import_kernels("agnes.linkage").find_indices(
        starts_pair, n_slots, target_backend.to_device(nearest.astype(np.int32))
    )
    np.testing.assert_array_equal(target_backend.to_host(result), expected.astype(np.int32), strict=True)
