"""Distance matrices from the split float16 product and from the kernel for few columns, and their
download."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import pairwise_distances
from tests.support.datasets import DATASET_KINDS, assert_distances, make_dataset

pytestmark = pytest.mark.cuda


@pytest.fixture
def filled_by_product(device, monkeypatch):
    """For each matrix, whether the tensor cores filled it. They take small ones too."""
    import cupy

    from gpuclust._distances import cuda

    if int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("this GPU has no tensor tile")
    results, fill = [], cuda.try_fill_from_product
    monkeypatch.setattr("gpuclust._distances.cuda.MIN_PRODUCTS", 0)
    monkeypatch.setattr("gpuclust._distances.cuda.MIN_SIDE", 0)
    monkeypatch.setattr(
        cuda, "try_fill_from_product", lambda *args: results.append(fill(*args)) or results[-1]
    )
    return results


def check_matrix(X, Y=None, metric="euclidean"):
    import cupy

    actual = pairwise_distances(cupy.asarray(X), None if Y is None else cupy.asarray(Y), metric).get()
    assert_distances(actual, pairwise_distances(X, Y, metric, backend="reference"), metric)
    assert not actual[(X[:, None] == (X if Y is None else Y)).all(axis=2)].any()
    if Y is None:
        assert_array_equal(actual, actual.T)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_close_and_equal_rows_are_recomputed(filled_by_product, metric):
    X = make_dataset("noise", 301, 40, np.float32) + 3
    X[200:250] = X[:50] + np.float32(np.logspace(-7, 0, 50))[:, None] * X[50:100]
    X[-20:] = X[100:120]
    check_matrix(X, metric=metric)
    check_matrix(X[:131], X[131:], metric)
    assert filled_by_product == [True, True]


def test_the_plain_tile_takes_over_when_most_pairs_cancel(filled_by_product):
    X = make_dataset("noise", 200, 40, np.float32)
    X[:, 0] += np.resize([1e4, 1e4, -1e4], 200)
    check_matrix(X[:70], X[70:])
    assert filled_by_product == [False]


def test_a_matrix_in_row_blocks_stays_symmetric(filled_by_product, monkeypatch):
    import cupy

    monkeypatch.setattr("gpuclust._distances.api.MAX_BLOCK_BYTES", 40_000)
    out = pairwise_distances(
        cupy.asarray(make_dataset("noise", 150, 40, np.float32)), out=np.empty((150, 150), "f")
    )
    assert_array_equal(out, out.T)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ("heavy tails", "tenths") else pytest.mark.thorough)
        for kind in DATASET_KINDS
    ],
)
def test_ill_conditioned_rows(filled_by_product, monkeypatch, kind):
    monkeypatch.setattr("gpuclust._distances.cuda.MAX_FLAGGED_FRACTION", 1)
    check_matrix(*np.split(make_dataset(kind, 200, 61, np.float32), [70]))


@pytest.mark.thorough
@pytest.mark.parametrize(("width", "metric"), [(9, "euclidean"), (1024, "correlation"), (2048, "euclidean")])
def test_other_widths_over_more_tiles_than_one_block_takes(filled_by_product, width, metric):
    check_matrix(*np.split(make_dataset("noise", 2200, width, np.float32), [20]), metric)
    assert filled_by_product == [True]


@pytest.mark.parametrize(("width", "metric"), [(3, "euclidean"), (7, "manhattan")])
def test_few_columns(device, width, metric):
    X = make_dataset("subnormal", 1200, width, np.float32)
    check_matrix(X[:70], X[50:], metric)


def test_a_large_result_comes_back_in_pieces(device, monkeypatch):
    import cupy

    from gpuclust._backends.transfers import download_array

    monkeypatch.setattr("gpuclust._backends.transfers.CHUNK_BYTES", 1000)
    expected, out = make_dataset("noise", 333, 7, np.float32), np.zeros((333, 9), np.float32)
    assert_array_equal(download_array(cupy, cupy.asarray(expected)), expected)
    download_array(cupy, cupy.asarray(expected), out[:, 1:8])
    assert_array_equal(out, np.pad(expected, [(0, 0), (1, 1)]))
