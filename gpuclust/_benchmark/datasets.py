"""Benchmark inputs. A dataset is a deterministic function of (n_rows, n_features) named verb_name."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

type Dataset = Callable[[int, int], np.ndarray]


def make_blobs(n_rows: int, n_features: int) -> np.ndarray:
    """Return 64 Gaussian clusters of unit variance."""
    rng = np.random.default_rng(0)
    centers = rng.uniform(-10, 10, (64, n_features)).astype(np.float32)
    labels = rng.integers(len(centers), size=n_rows)
    return centers[labels] + rng.standard_normal((n_rows, n_features), np.float32)


@lru_cache(maxsize=2)
def load_dataset(dataset: Dataset, n_rows: int, n_features: int, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(dataset(n_rows, n_features), dtype)


def sample_distinct_rows(X: np.ndarray, n_samples: int) -> np.ndarray:
    """Sample initial centers. Duplicates would leave empty clusters, which libraries handle differently."""
    candidates = X[np.random.default_rng(1).permutation(len(X))[: 8 * n_samples]]
    _, first_indices = np.unique(candidates, axis=0, return_index=True)
    return candidates[np.sort(first_indices)[:n_samples]]
