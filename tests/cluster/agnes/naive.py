"""Verifies a linkage matrix against the definitions of the linkages, without update formulas or tie rules."""

import numpy as np


def _compute_linkage_distances(linkage, D, X, fractions, weights, i):
    """From cluster `i` to every cluster. Row c of `fractions` holds each row's weight in cluster c."""
    inside = fractions[i] > 0
    if linkage in ("single", "complete"):
        reduce, outside = (np.min, np.inf) if linkage == "single" else (np.max, 0)
        return reduce(np.where(fractions > 0, reduce(D[inside], axis=0), outside), axis=1)
    if linkage in ("average", "weighted"):
        return fractions @ (fractions[i] @ D)
    centers = fractions @ (X - X[inside][0])
    lengths = np.sqrt(((centers - centers[i]) ** 2).sum(axis=1))
    return lengths * np.sqrt(2 * weights * weights[i] / (weights + weights[i]) if linkage == "ward" else 1)


def verify_linkage(Z, linkage, D, X=None, weights=None, abs_tolerance=0.0):
    """Assert that each merge of `Z` joins a closest pair, at its height. `D` holds the rows' distances.

    Ward, centroid and median need the rows, `X`. The tolerance is 1e-12 relative plus `abs_tolerance`.
    """
    n_rows = len(D)
    X = None if X is None else np.asarray(X, float)
    weights = np.ones(n_rows) if weights is None else np.array(weights, float)
    fractions, sizes, slots = np.eye(n_rows), np.ones(n_rows), {row: row for row in range(n_rows)}
    distances = D * (np.sqrt(2 / np.add.outer(1 / weights, 1 / weights)) if linkage == "ward" else 1.0)
    np.fill_diagonal(distances, np.inf)
    assert Z.shape == (n_rows - 1, 4)
    for step, (first, second, height, size) in enumerate(Z):
        a, b = slots.pop(int(first)), slots.pop(int(second))
        tolerance = 1e-12 * height + abs_tolerance
        assert abs(distances[a, b] - height) <= tolerance, (
            f"merge {step} has height {height}, not {distances[a, b]}"
        )
        assert distances[a, b] <= distances.min() + tolerance, f"merge {step} skips a closer pair"
        merge_weights = (1, 1) if linkage in ("weighted", "median") else weights[[a, b]]
        fractions[a] = (fractions[a] * merge_weights[0] + fractions[b] * merge_weights[1]) / sum(
            merge_weights
        )
        weights[a], sizes[a] = weights[a] + weights[b], sizes[a] + sizes[b]
        assert size == sizes[a], f"merge {step} miscounts its rows"
        others = list(slots.values())
        distances[b] = distances[:, b] = np.inf
        distances[a, others] = distances[others, a] = _compute_linkage_distances(
            linkage, D, X, fractions, weights, a
        )[others]
        slots[n_rows + step] = a
