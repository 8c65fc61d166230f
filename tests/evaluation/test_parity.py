"""The silhouette's kernels on inputs that span several CUDA blocks and end in a partial one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpuclust.metrics import silhouette_samples
from tests.support.datasets import EACH_TARGET, make_dataset

THOROUGH = pytest.mark.thorough
# Segments of 128 positions: a cluster that spans three, one that ends with a segment, and single rows.
CLUSTER_SIZES = [1, 3, 270, 1, 1, 108, 2, 17, 6]


@EACH_TARGET
@pytest.mark.parametrize(
    ("metric", "p", "dtype", "scale"),
    [
        ("euclidean", None, np.float32, 1),
        pytest.param("euclidean", None, np.float64, 1, marks=THOROUGH),
        pytest.param("chebyshev", None, np.float32, 1, marks=THOROUGH),
        pytest.param("minkowski", 40, np.float64, 1e7, marks=THOROUGH),  # some of the powers overflow
    ],
)
def test_silhouettes_of_clusters_that_cross_segments(backend, metric, p, dtype, scale):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(CLUSTER_SIZES)), CLUSTER_SIZES))
    X = make_dataset("noise", len(labels), 6, dtype) * scale
    actual, expected = (
        silhouette_samples(X, labels, metric=metric, p=p, backend=name) for name in (backend, "reference")
    )
    assert_allclose(actual, expected, atol=1e-5 if dtype is np.float32 else 1e-12)
