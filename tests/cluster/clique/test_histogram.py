import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import grid_histogram
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.clique.dispatch import make_grid
from gpuclust._cluster.clique.edges import compute_equal_edges
from tests.cluster.clique.naive import compute_bin_indices
from tests.support.datasets import DATASET_KINDS, DTYPES, EACH_BACKEND, EACH_TARGET, make_dataset


def assert_matches_numpy(X, n_intervals, backend, bounds=None):
    cells, counts, edges = grid_histogram(X, n_intervals, bounds=bounds, backend=backend)
    table, expected = np.histogramdd(X.astype(float), n_intervals, bounds)
    assert_array_equal(edges, np.array(expected), strict=True)
    assert_array_equal(cells, np.argwhere(table).astype(np.int32), strict=True)
    assert_array_equal(counts, table[table > 0].astype(np.int64), strict=True)


@EACH_BACKEND
@DTYPES
def test_equals_numpy(backend, dtype):
    for seed, kind in enumerate(DATASET_KINDS):
        assert_matches_numpy(
            make_dataset(kind, 130 + seed, 1 + seed % 3, dtype, seed=seed), 1 + seed, backend
        )


@EACH_BACKEND
@DTYPES
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-0.7, 4.3), (1e9, 1e9 + 1), (1, 1 + 1e-15), (0, 1e-320)])
def test_values_on_and_beside_every_edge(backend, dtype, low, high):
    edges = np.linspace(low, high, 11).astype(dtype)
    X = np.concatenate([edges, np.nextafter(edges[1:], edges[0]), np.nextafter(edges[:-1], edges[-1])])
    assert_matches_numpy(X[:, None], 10, backend)


@EACH_BACKEND
@pytest.mark.parametrize(("n_features", "n_intervals"), [(2, 7), (6, 9), (2, 255), (1, 256)])
def test_rows_outside_the_bounds_are_not_counted(backend, n_features, n_intervals):
    X = make_dataset("outliers", 300, n_features, np.float32).round(1)
    assert_matches_numpy(X, n_intervals, backend, [(-1.5, 1)] * (n_features - 1) + [(0, 0)])
    assert_matches_numpy(X, n_intervals, backend, [(50, 51)] * n_features)


def test_bin_indices_above_16_bits():
    assert_matches_numpy(make_dataset("noise", 500, 1, np.float32), 70_000, "cpu")


@EACH_TARGET
def test_table_counted_in_parts(backend):
    assert_matches_numpy(make_dataset("blobs", 9001, 2, np.float32), 5, backend)


@EACH_BACKEND
def test_cell_indices_above_64_bits(backend):
    X = make_dataset("duplicates", 90, 70, np.float32)
    X[:20, -1] = X[:, -1].max()
    expected = np.unique(compute_bin_indices(X, 10), axis=0, return_counts=True)
    for result, expected_array in zip(grid_histogram(X, 10, backend=backend)[:2], expected, strict=True):
        assert_array_equal(result, expected_array)
    assert grid_histogram(X, 10, bounds=(50, 51), backend=backend)[0].shape == (0, 70)
    assert grid_histogram(X, 10, bounds=(-3, 3), backend=backend)[1].sum() == (abs(X) <= 3).all(axis=1).sum()


def test_chunks_share_a_grid():
    X, table = make_dataset("noise", 500, 4, np.float64), np.zeros((6, 6))
    for chunk in np.array_split(X, 3):
        cells, counts, _ = grid_histogram(chunk, 6, [-1, 1], (-5, 5))
        table[tuple(cells.T)] += counts
    assert_array_equal(table, np.histogramdd(X[:, [3, 1]], 6, [(-5, 5)] * 2)[0])


@pytest.mark.cuda
def test_a_device_array_gives_device_arrays(device):
    import cupy

    X = make_dataset("blobs", 100, 3, np.float32)
    for result, expected_array in zip(
        grid_histogram(cupy.asarray(X), 4, [2, 0]), grid_histogram(X, 4, [2, 0]), strict=True
    ):
        assert_array_equal(result.get(), expected_array)


@EACH_BACKEND
@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e300, "1e.300")])
def test_invalid_value_raises_with_its_position(backend, value, shown):
    X = make_dataset("noise", 300, 4, np.float64)
    X[123, 3] = value
    for dimensions in (None, [3, 1]):
        with pytest.raises(ValueError, match=f"{shown} in row 123, column 3"):
            grid_histogram(X, 3, dimensions, (0, 1), backend=backend)
    assert grid_histogram(X, 3, [0, 1], backend=backend)[1].sum() == 300


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n_intervals", [0, 2.5, None, 10**12]),
        ("dimensions", [[], [2], [-3], [0.5], "a", [[0]]]),
        ("bounds", [(1, 0), (0, np.inf), (0, np.nan), [(0, 1)] * 3, "a", [(0, 1), None]]),
    ],
)
def test_invalid_argument_raises(name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name):
            grid_histogram(np.eye(2), **{"n_intervals": 2, name: value})


@EACH_TARGET
@DTYPES
@pytest.mark.parametrize(("n_rows", "n_columns"), [(1, 1), (3001, 3), (13, 700)])
def test_column_ranges_are_exact(backend, dtype, n_rows, n_columns):
    X = make_dataset("noise", n_rows, n_columns, dtype)
    X[:, 0] *= np.finfo(dtype).smallest_normal / 64
    X[:, -1] = -abs(X[:, -1])
    target_backend = choose_backend(backend, DispatchCost(False, 0, 0))
    expected = np.column_stack([X.min(axis=0), X.max(axis=0)]).astype(np.float64)
    assert_array_equal(
        make_grid(target_backend, target_backend.to_device(X)).find_ranges(), expected, strict=True
    )
    for nan in (np.nan, -np.nan):
        X[-1, -1] = nan
        assert np.isnan(make_grid(target_backend, target_backend.to_device(X)).find_ranges()[-1]).any()


@pytest.mark.cuda
@pytest.mark.parametrize("n_intervals", [6, 120], ids=["shared table", "global table"])
def test_a_histogram_with_bounds_reads_its_input_once(emulated_device, monkeypatch, n_intervals):
    monkeypatch.setattr("gpuclust_kernels.clique.cuda_histogram.MIN_ROWS_PER_BLOCK", 3000)
    assert_matches_numpy(make_dataset("noise", 7001, 2, np.float32), n_intervals, "cuda", [(-2, 2), (-1, 3)])
    assert emulated_device.launches == 2  # counting the rows, and decoding the occupied cells


@EACH_BACKEND
@DTYPES
def test_bounds_may_exceed_the_range_of_the_input_type(backend, dtype):
    X = make_dataset("huge", 200, 2, dtype) * dtype(1e19)
    assert_matches_numpy(X, 7, backend, [(-1e60, 1e60), (0, 1e36)])


@EACH_TARGET
@pytest.mark.parametrize(("n_intervals", "n_dimensions"), [(10, 2), (255, 1), (6, 4), (11, 4), (300, 1)])
def test_subspace_tables_equal_the_reference(backend, monkeypatch, n_intervals, n_dimensions):
    if backend == "cuda":
        monkeypatch.setattr("gpuclust_kernels.clique.cuda_cells.MAX_PART_ROWS", 2000)
    X = make_dataset("noise", 4201, 4, np.float32)
    edges = compute_equal_edges(np.tile([-2.0, 2.0], (4, 1)), n_intervals)
    columns, tables = np.array([[0, 1, 2, 3], [3, 2, 0, 1]])[:, :n_dimensions].copy(), []
    for name in (backend, "reference"):
        target_backend = choose_backend(name, DispatchCost(False, 0, 0))
        tables.append(
            make_grid(target_backend, target_backend.to_device(X)).bin_values(edges).count_tables(columns)
        )
    assert_array_equal(*tables, strict=True)


@pytest.mark.cuda
def test_the_counting_kernels_keep_their_state_in_registers(emulated_device):
    X = make_dataset("noise", 300, 2, np.float32)
    grid_histogram(X, 5, backend="cuda")
    backend = choose_backend("cuda", DispatchCost(False, 0, 0))
    make_grid(backend, backend.to_device(X)).bin_values(
        compute_equal_edges(np.tile([-2.0, 2.0], (2, 1)), 5)
    ).count_tables(np.array([[0, 1]]))
    for kernel, _ in emulated_device.history:
        assert not any(assembly.stack_bytes for assembly in emulated_device.assemblies[kernel].values()), (
            kernel
        )
