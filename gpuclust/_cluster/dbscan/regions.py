"""Splits space into regions of about equal row count, in coordinates that bound every metric from below."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuclust._backends.data import Metric

ANGULAR_ROUNDING = 1e-7  # chord error for each sqrt(n_features), from cancellation in the exact cosine
RELATIVE_MARGIN = 1 + 1e-9  # covers the rounding of the coordinates and of the exact distance
UNDERFLOW = 1e-150  # the square of a smaller difference underflows


class Split(NamedTuple):
    """A node of a k-d tree. Each child is another split or a region index."""

    column: int
    value: float
    below: "Split | int"
    above: "Split | int"


def compute_coordinates(X: np.ndarray, metric: Metric) -> np.ndarray:
    """Return coordinates in which rows within `eps` differ by at most `compute_halo_width`."""
    if metric.name == "haversine":
        latitude, longitude = X.astype(np.float64).T
        return np.column_stack(
            [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
        )
    if metric.name == "hamming":
        return (X == 0).mean(axis=1, keepdims=True)
    if not metric.is_angular:
        return X
    X = X.astype(np.float64)
    if metric.name == "correlation":
        X -= (
            X.cumsum(axis=1)[:, -1:] / X.shape[1]
        )  # summed as in the exact distance, because the mean may nearly cancel a row
    norms = np.linalg.norm(X, axis=1, keepdims=True)
    return X / np.where(norms > 0, norms, 1)  # a zero row is then no farther from any row than its distance


def compute_halo_width(eps: float, metric: Metric, n_features: int) -> float:
    if metric.is_angular:
        return math.sqrt(2 * eps) * RELATIVE_MARGIN + ANGULAR_ROUNDING * math.sqrt(n_features + 4)
    rounding = 1e-14 if metric.name in ("haversine", "hamming") else UNDERFLOW
    return (math.sqrt(eps) if metric.name == "sqeuclidean" else eps) * RELATIVE_MARGIN + rounding


def plan_splits(sample: np.ndarray, radius: float, regions: range) -> Split | int:
    """Split along the dimension that leaves the fewest sampled rows within `radius` of the plane.

    If that is every sampled row, both sides would need all the rows, so there is no split.
    """
    if len(regions) == 1 or not len(sample):
        return regions[0]
    half = len(regions) // 2
    values = np.quantile(sample, half / len(regions), axis=0, method="lower").astype(np.float64)
    halo_counts = (abs(sample - values) <= radius).sum(axis=0)
    column = int(np.lexsort([-np.ptp(sample, axis=0), halo_counts])[0])
    if halo_counts[column] == len(sample):
        return regions[0]
    below = sample[:, column] < values[column]
    children = (
        plan_splits(sample[below], radius, regions[:half]),
        plan_splits(sample[~below], radius, regions[half:]),
    )
    return Split(column, float(values[column]), *children)


def list_regions(split: Split | int) -> list[int]:
    return [*list_regions(split.below), *list_regions(split.above)] if isinstance(split, Split) else [split]


def assign_to_regions(
    split: Split | int, points: np.ndarray, radius: float, rows: np.ndarray, owned: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each region's index, those of `rows` within `radius` of it, and the mask of those inside it."""
    if not isinstance(split, Split):
        yield split, rows, owned
        return
    diffs = points[rows, split.column].astype(np.float64) - split.value
    for child, is_near, is_inside in (
        (split.below, diffs <= radius, diffs < 0),
        (split.above, diffs >= -radius, diffs >= 0),
    ):
        yield from assign_to_regions(child, points, radius, rows[is_near], (owned & is_inside)[is_near])
