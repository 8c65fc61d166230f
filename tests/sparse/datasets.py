"""Sparse rows with the ties that text has: disjoint rows of equal norm, duplicates and empty rows."""

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize

METRICS = ["euclidean", "cosine"]


def make_documents(n_rows=70, n_features=45, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, (n_rows, n_features)) * (rng.random((n_rows, n_features)) < 3 / n_features)
    counts[1::9] = counts[1]
    counts[4::17] = 0
    return scipy.sparse.csr_array(normalize(counts.astype(dtype)))


def make_adversarial_rows(seed):
    """Rows of a random size, density, dtype and scale, of which some are nearly equal."""
    rng = np.random.default_rng(seed)
    shape, dtype = (rng.integers(6, 90), rng.integers(1, 70)), rng.choice([np.float32, np.float64])
    values = [rng.normal(size=shape), rng.integers(-2, 3, shape), 1e5 + rng.random(shape), np.ones(shape)]
    X = values[rng.integers(4)] * (rng.random(shape) < rng.choice([0.03, 0.2, 1]))
    X = normalize(X) if rng.random() < 0.5 else X
    X[::7] = X[0] * (1 + rng.choice([0, 1e-15, 1e-7]) * rng.normal(size=X[::7].shape))
    return scipy.sparse.csr_array((X * rng.choice([1, 1, 1e-25, 1e25])).astype(dtype))
