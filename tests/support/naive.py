"""Oracles in plain Python, short enough to verify by inspection."""

import math
from fractions import Fraction

import numpy as np


def _sum_in_order(terms):
    total = 0.0
    for term in terms:  # not sum(), which compensates from Python 3.12 on
        total += term
    return total


def _compute_cosine(x, y):
    xy, xx, yy = (
        _sum_in_order(a * b for a, b in zip(u, v, strict=True)) for u, v in [(x, y), (x, x), (y, y)]
    )
    return min(max(1 - xy / math.sqrt(xx * yy), 0), 2)


def _subtract_mean(x):
    return [a - _sum_in_order(x) / len(x) for a in x]


def _compute_haversine(x, y):
    lat_sine, lon_sine = (math.sin((a - b) / 2) for a, b in zip(x, y, strict=True))
    return 2 * math.asin(math.sqrt(min(lat_sine**2 + math.cos(x[0]) * math.cos(y[0]) * lon_sine**2, 1)))


def compute_distance(x, y, metric, p=None):
    diffs = [abs(a - b) for a, b in zip(x, y, strict=True)]
    return {
        "euclidean": lambda: math.sqrt(_sum_in_order(diff * diff for diff in diffs)),
        "sqeuclidean": lambda: _sum_in_order(diff * diff for diff in diffs),
        "manhattan": lambda: _sum_in_order(diffs),
        "chebyshev": lambda: max(diffs),
        "minkowski": lambda: _sum_in_order(diff**p for diff in diffs) ** (1 / p),
        "hamming": lambda: sum(diff != 0 for diff in diffs) / len(diffs),
        "cosine": lambda: _compute_cosine(x, y),
        "correlation": lambda: _compute_cosine(_subtract_mean(x), _subtract_mean(y)),
        "haversine": lambda: _compute_haversine(x, y),
    }[metric]()


def compute_distance_matrix(X, Y, metric="euclidean", p=None):
    return np.array([[compute_distance(x, y, metric, p) for y in Y.tolist()] for x in X.tolist()])


def compute_exact_mean(rows, weights):
    fractions = [Fraction(weight) for weight in weights.tolist()]
    return [
        float(
            sum(Fraction(value) * weight for value, weight in zip(column, fractions, strict=True))
            / sum(fractions)
        )
        for column in rows.T.tolist()
    ]


def run_lloyd(X, centers, weights, iterations):
    """For starts from which no cluster empties."""
    for _ in range(iterations):
        labels = compute_distance_matrix(X, centers).argmin(axis=1)
        centers = np.array(
            [compute_exact_mean(X[labels == j], weights[labels == j]) for j in range(len(centers))], X.dtype
        )
    return centers, compute_distance_matrix(X, centers).argmin(axis=1)
