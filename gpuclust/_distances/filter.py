"""Chooses the dtype, the row transform and the error bound of the low-precision distance pass."""

import math
import sys
from functools import cached_property
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust_kernels.distances.bounds import DistanceOperands, ErrorBound
from gpuclust_kernels.distances.exact import MAX_POWER_SUM, MIN_POWER_SUM
from gpuclust_kernels.distances.metric_ops import MAX_FLOAT32_FEATURES, METRIC_OPS
from gpuclust_kernels.distances.rows import RowTransform, preprocess_row

# While the largest magnitude is in this range, float32 squares neither overflow nor mostly underflow.
FLOAT32_RANGE = (2.0**-30, 2.0**45)
# The origin is estimated from about ORIGIN_VALUES values. ORIGIN_ROWS bounds the number of sampled rows, and
# ORIGIN_STRIDE is their minimum spacing.
ORIGIN_VALUES, ORIGIN_ROWS, ORIGIN_STRIDE = 4096, (40, 512), 16

# Points on the unit sphere have an error of about 4e-16, so a short chord loses relative accuracy, as does
# the angle near the antipode. Squared chords within these limits keep the documented 1e-5 and 1e-12.
MIN_SQUARED_CHORD = {np.dtype(np.float32): 1e-18, np.dtype(np.float64): 1e-6}
MAX_SQUARED_CHORD = 3.999
GOWER_BOUND_FACTOR = 1 - 2.0**-20  # keeps a rounded lower bound below the rounded distance


class DistanceFilter:
    """The low-precision pass over the pairs of `X` and `Y`.

    `purpose` is "store" if the distances are returned and "rank" if they are only compared. "rank_float32"
    also allows rounding float64 rows to float32, which only large jobs amortize.
    """

    def __init__(self, backend: CompiledBackend, X: Rows, Y: Rows, metric: Metric, purpose: str) -> None:
        self.backend, self.X, self.metric, self.metric_ops = backend, X, metric, METRIC_OPS[metric.name]
        self.input_dtype: np.dtype[Any] = np.result_type(X.values.dtype, Y.values.dtype)
        self._min_abs, self._n_features = min(X.min_abs, Y.min_abs), X.values.shape[1]
        self.max_abs = 1.0 if metric.is_angular else max(X.max_abs, Y.max_abs)  # before centering
        in_range = FLOAT32_RANGE[0] <= self.max_abs <= FLOAT32_RANGE[1]
        use_float32 = (
            (self.input_dtype == np.float32 or (purpose == "rank_float32" and self.metric_ops.is_euclidean))
            and in_range
            and metric.name not in ("minkowski", "haversine")
            and (purpose != "store" or self._n_features <= MAX_FLOAT32_FEATURES)
        )
        self.dtype: np.dtype[Any] = np.dtype(np.float32 if use_float32 else np.float64)
        self.is_rounded = use_float32 and (metric.is_angular or self.input_dtype == np.float64)
        self._is_stored = purpose == "store"
        parameters = {"hamming": self._n_features, "gower": GOWER_BOUND_FACTOR / self._n_features}
        self.p = self.dtype.type(parameters.get(metric.name, metric.p))

    @cached_property
    def origin(self) -> Array:
        """The mean of a sample of `X`, excluding the 10% of it that is farthest from the sample's mean."""
        X, n_samples = self.X, min(max(ORIGIN_VALUES // self._n_features, ORIGIN_ROWS[0]), ORIGIN_ROWS[1])
        sample = self.backend.to_host(X.values[:: max(ORIGIN_STRIDE, len(X) // n_samples)]).astype(np.float64)
        if X.means is not None:
            sample -= sample.sum(axis=1, keepdims=True) / self._n_features
        if X.squares is not None:
            sample /= np.maximum(np.sqrt(np.vecdot(sample, sample)), sys.float_info.min)[:, None]
        diffs = sample - sample.sum(axis=0) / len(sample)
        inliers = np.vecdot(diffs, diffs).argsort()[: len(sample) - len(sample) // 10]
        # Representable in the input dtype, so that a subtraction in that dtype rounds only once.
        origin = (sample[inliers].sum(axis=0) / len(inliers)).astype(self.input_dtype)
        return self.backend.to_device(origin.astype(np.float64, copy=False))

    @cached_property
    def _identity(self) -> RowTransform:
        xp = self.backend.xp
        return RowTransform(
            xp.zeros(1), xp.ones(1), xp.zeros(3 if self.metric.name == "haversine" else self._n_features)
        )

    def get_transform(self, rows: Rows, centered: bool) -> RowTransform:
        """Return the transform of `rows`. If `centered`, it subtracts `origin` to reduce rounding error."""
        identity = self._identity
        return RowTransform(
            identity.means if rows.means is None else rows.means,
            identity.squares if rows.squares is None else rows.squares,
            self.origin if centered else identity.origin,
        )

    def get_coordinates(self, rows: Rows) -> Array:
        """Return the input of the transform: `rows.values`, or for haversine, points on the unit sphere."""
        if self.metric.name != "haversine":
            return rows.values
        xp, (latitude, longitude) = self.backend.xp, self.backend.cast(rows.values, np.float64).T
        return xp.stack(
            [xp.cos(latitude) * xp.cos(longitude), xp.cos(latitude) * xp.sin(longitude), xp.sin(latitude)], 1
        )

    def preprocess_rows(self, rows: Rows) -> tuple[Array, Array]:
        """Return the transformed rows in `dtype`, and their absolute errors, empty unless `is_rounded`."""
        xp, values = self.backend.xp, self.get_coordinates(rows)
        no_error = xp.empty(0, np.float32)
        if not (self.is_rounded or self.metric.is_angular):
            return self.backend.cast(values, self.dtype), no_error
        points, abs_error = xp.empty(values.shape, self.dtype), xp.empty(len(rows), np.float32)
        transform = self.get_transform(rows, self.is_rounded and not self._is_stored)
        self.backend.for_each(
            preprocess_row, len(rows), self._n_features, values, transform, points, abs_error, reorder=True
        )
        return points, abs_error if self.is_rounded else no_error

    def make_operands(self, x_points: Array, Y: Rows) -> DistanceOperands:
        return DistanceOperands(
            self.X.values, Y.values, x_points, x_points if Y is self.X else self.preprocess_rows(Y)[0], self.p
        )

    def get_error_bound(self) -> ErrorBound:
        """A sum of d terms has a relative error of at most (d + 2) u, in the tile and in float64."""
        info, n_features = np.finfo(self.dtype), self._n_features
        roundoff = float(info.eps) / 2
        rel_error, abs_error = (n_features + 2) * (roundoff + 2.0**-53), 4 * n_features * float(info.tiny)
        if self.metric_ops.is_euclidean:
            rel_error, abs_error = rel_error / 2, math.sqrt(abs_error)
        rel_error += 16 * roundoff + 1e-13  # for the arithmetic on the bounds, and for the math libraries
        if self.metric.is_angular:  # cancellation: the exact squared chord is off by up to 4 (d + 2) u
            abs_error += 3e-8 * math.sqrt(n_features + 4)
        elif self.metric.name == "haversine":
            abs_error += 1e-14
        elif self.metric.name == "minkowski":  # a power multiplies its base's error by p
            rel_error += 1e-12 * self.metric.p
        return ErrorBound(self.dtype.type(math.exp(min(rel_error, 80))), self.dtype.type(abs_error))

    @property
    def zero_is_exact(self) -> bool:
        """Whether only equal rows can score 0."""
        return not (self.is_rounded or self.metric.is_angular) and self.get_accurate_range()[0] == 0

    def get_accurate_range(self) -> tuple[float, float]:
        """Return the range of scores that give a distance of the documented accuracy."""
        if self.metric.name == "minkowski":
            return MIN_POWER_SUM, MAX_POWER_SUM
        if self.metric.name == "haversine":
            return MIN_SQUARED_CHORD[self.input_dtype], MAX_SQUARED_CHORD
        info = np.finfo(self.dtype)
        is_squared = self.metric_ops.is_euclidean and not self.metric.is_angular
        underflows = is_squared and self._min_abs * float(np.finfo(self.input_dtype).eps) < 2 * math.sqrt(
            info.tiny
        )
        return (self._n_features * float(info.tiny / info.eps) if underflows else 0.0), math.inf
