"""Validates the distances and sample weights of HDBSCAN."""

import math
from typing import Any

import numpy as np

from gpuclust._backends.data import Metric, PrecomputedDistances
from gpuclust._cluster.hdbscan.algorithm import count_max_listed
from gpuclust._cluster.hierarchy.estimator import MAX_ROWS
from gpuclust._neighbors.api import NEIGHBOR_BYTES, NeighborInput, SearchJob, check_input
from gpuclust._utils.precomputed import check_symmetric
from gpuclust._utils.sparse import is_sparse
from gpuclust._utils.validation import check_memory, check_weights

WEIGHT_BITS = 52  # of the total weight; rounding each weight up can add one more
ROW_BYTES = 200  # the spanning tree, the hierarchy, the results and their temporaries
ROW_COPIES = 8  # two trees of three copies each, the cached bounds, and the copy for `predict`
REFERENCE_PASSES = 6  # over all pairs of rows; an estimate for backend="auto"


def _symmetrize_entries(checked: NeighborInput) -> NeighborInput:
    """Store each pair of a sparse matrix in both directions, with the larger of its stored entries."""
    backend, X, (n_rows, _), _ = checked
    assert isinstance(X, PrecomputedDistances)
    values, starts, columns = map(backend.to_host, (X.values, X.starts, X.columns))
    rows = np.repeat(np.arange(n_rows), np.diff(starts))
    pairs = np.append(rows * n_rows + columns, columns.astype(np.int64) * n_rows + rows)
    pairs, slots = np.unique(pairs, return_inverse=True)
    maxima = np.zeros(len(pairs), values.dtype)
    np.maximum.at(maxima, slots, np.tile(values, 2))
    arrays = maxima, pairs.searchsorted(np.arange(n_rows + 1) * n_rows), (pairs % n_rows).astype(np.int32)
    return checked._replace(data=PrecomputedDistances(*map(backend.to_device, arrays)))


def check_fit_input(X: Any, metric: Metric, backend_name: str | None, min_samples: int) -> NeighborInput:
    backend, data, (n_rows, n_features), _ = checked = check_input(
        X, metric, backend_name, job=SearchJob("HDBSCAN", REFERENCE_PASSES)
    )
    if not 2 <= n_rows <= MAX_ROWS:
        raise ValueError(f"HDBSCAN takes from 2 to {MAX_ROWS:,} rows; got n_samples={n_rows}.")
    required_bytes = n_rows * (ROW_BYTES + NEIGHBOR_BYTES * min(min_samples, count_max_listed(n_features)))
    if not isinstance(data, PrecomputedDistances):
        required_bytes += ROW_COPIES * data.values.nbytes
    elif is_sparse(X):
        checked = _symmetrize_entries(checked)
    else:
        with np.errstate(invalid="ignore"):  # two infinite entries are equal
            check_symmetric(data.values.reshape(n_rows, n_rows), backend.get_chunk_bytes(0))
    hint = "Use fewer rows, or a backend with more memory."
    check_memory(required_bytes, backend.get_free_bytes(), f"HDBSCAN on the {backend.name} backend", hint)
    return checked


def check_fit_weights(sample_weight: Any, n_rows: int, min_samples: int) -> np.ndarray | None:
    """Round the weights so that their sums are exact in any order; upward, so that ten of 0.1 reach 1."""
    if sample_weight is None:
        if min_samples > n_rows:
            raise ValueError(
                f"min_samples ({min_samples}) must be at most the number of rows, n_samples={n_rows}."
            )
        return None
    weights = np.broadcast_to(check_weights(sample_weight, n_rows), n_rows)
    with np.errstate(over="ignore"):
        total = float(np.sort(weights).sum())
    if total >= 2**WEIGHT_BITS:
        raise ValueError(f"sample_weight must sum to less than 2**{WEIGHT_BITS}; got {total:g}. Rescale it.")
    quantum = math.ldexp(1, math.frexp(max(total, 1))[1] - WEIGHT_BITS)
    weights = np.ceil(weights / quantum) * quantum
    if weights.sum() < min_samples:
        raise ValueError(f"min_samples ({min_samples}) must be at most the sum of sample_weight, {total:g}.")
    return weights
