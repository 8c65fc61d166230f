"""Chooses the panel format of a `DistanceFilter`'s rows on the CPU."""

import numpy as np

from gpuclust._backends.data import Rows
from gpuclust._distances.filter import DistanceFilter
from gpuclust_kernels.distances.cpu_panels import (
    MAX_QUANTIZED_FEATURES,
    PanelFormat,
    Panels,
    RowSource,
    allocate_panels,
)
from gpuclust_kernels.distances.cpu_quantized import HAS_INT16_DOT

_IDENTITY_ORDER = np.empty(0, np.int64)


def can_quantize(distance_filter: DistanceFilter) -> bool:
    """Whether the processor, the metric and the rows allow integer panels."""
    return (
        HAS_INT16_DOT
        and distance_filter.metric_ops.is_euclidean
        and distance_filter.dtype == np.float32
        and distance_filter.X.values.shape[1] <= MAX_QUANTIZED_FEATURES
    )


class RowPacker:
    """The panel format and row source of a filter's rows, quantized to `bits`, or as floats if it is 0."""

    def __init__(self, distance_filter: DistanceFilter, bits: int) -> None:
        self.distance_filter = distance_filter
        self.error_bound = distance_filter.get_error_bound()
        self._bits = bits
        self._is_centered = bits > 0 or distance_filter.is_rounded
        self.layout = self.get_layout(distance_filter.X.values.dtype)
        self.source = self.make_source(distance_filter.X, _IDENTITY_ORDER)

    def get_layout(self, dtype: np.dtype) -> PanelFormat:
        distance_filter, is_scaled = self.distance_filter, self.distance_filter.metric.is_angular
        is_untransformed = distance_filter.metric.name == "haversine" or (
            dtype == distance_filter.dtype and not (self._is_centered or is_scaled)
        )
        transform_dtype = (
            None
            if is_untransformed
            else np.result_type(distance_filter.input_dtype, distance_filter.dtype).type
        )
        return PanelFormat(distance_filter.dtype.type, self._bits, transform_dtype, is_scaled)

    def make_source(self, rows: Rows, order: np.ndarray) -> RowSource:
        return RowSource(
            self.distance_filter.get_coordinates(rows),
            self.distance_filter.get_transform(rows, self._is_centered),
            order,
        )

    def allocate_panels(self, n_rows: int) -> Panels:
        return allocate_panels(self.layout, n_rows, self.source.values.shape[1])
