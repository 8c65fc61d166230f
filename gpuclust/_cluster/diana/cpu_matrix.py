"""Stores DIANA's distances on the CPU for wide rows, where each pair would be computed several times."""

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric
from gpuclust_kernels.diana.distances import ACCUMULATORS, METRIC_IDS
from gpuclust_kernels.distances.metric_ops import METRIC_OPS

MIN_FEATURES_FOR_MATRIX = 128  # with fewer, computing a distance costs less than reading it from memory
MAX_MATRIX_BYTES, MATRIX_MEMORY_FRACTION = 2**31, 1 / 4  # the fraction is of the free memory


def should_store_matrix(backend: CompiledBackend, points: Array, metric: Metric) -> bool:
    return (
        backend.name == "cpu"
        and METRIC_IDS[metric.name] in ACCUMULATORS
        and not METRIC_OPS[metric.name].is_ratio
        and points.shape[1] >= MIN_FEATURES_FOR_MATRIX
        and 8 * len(points) ** 2 <= min(MAX_MATRIX_BYTES, MATRIX_MEMORY_FRACTION * backend.get_free_bytes())
    )
