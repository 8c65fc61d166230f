"""The first pass over the partitions, which validates their values and finds their ranges."""

import math
from typing import NamedTuple

import numpy as np

from gpuclust._backends.data import LimbPlan, Metric, Rows
from gpuclust._execution.partition import Partition, PartitionedData
from gpuclust._utils.limbs import plan_limbs
from gpuclust._utils.validation import check_weights, compute_weight_scale


class DatasetStats(NamedTuple):
    scale: float  # the divisor of every partition's weights
    weight: float  # the total weight, after that division
    limbs: LimbPlan


def _measure_ranges(partition: Partition, metric: Metric) -> list[list[float]]:
    """Return the (positive minimum, maximum) of the magnitudes, the squared norms and the weights.

    A fourth pair holds the total weight divided by the maximum weight, which cannot overflow, and that
    maximum.
    """
    rows, weights = partition.get_rows(metric), partition.get_weights()
    squares = [1.0, 1.0] if rows.squares is None else [float(rows.squares.min()), float(rows.squares.max())]
    min_weight, max_weight = weights.min(where=weights > 0, initial=math.inf), weights.max()
    relative_weight = float((weights / (max_weight or 1)).mean()) * len(partition)
    return [
        [rows.min_abs or math.inf, rows.max_abs],
        squares,
        [min_weight, max_weight],
        [relative_weight, max_weight],
    ]


def compute_dataset_stats(data: PartitionedData, metric: Metric) -> DatasetStats:
    ranges = np.array(data.map(_measure_ranges, metric))
    minima, maxima = ranges[:, :3, 0].min(axis=0), ranges[:, :3, 1].max(axis=0)
    check_weights(float(maxima[2]), 1)
    scale = compute_weight_scale(maxima[2])
    magnitudes, squares, weights = np.stack([np.minimum(minima, maxima), maxima], 1)
    all_rows = Rows(np.broadcast_to(data.dtype.type(0), data.shape), *magnitudes)
    if metric.is_angular:
        all_rows.squares = squares
    total_weight = float(ranges[:, 3, 0] @ (ranges[:, 3, 1] / scale))
    return DatasetStats(scale, total_weight, plan_limbs(all_rows, weights / scale))
