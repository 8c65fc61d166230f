"""A batch of k-means problems on the CPU: each thread runs whole problems without returning to Python."""

import numpy as np

from gpuclust._backends.data import Metric
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE
from gpuclust_kernels.kmeans import cpu_batch
from gpuclust_kernels.kmeans.batch import Problems
from gpuclust_kernels.runtime.cpu import threads

PRODUCT_NS = 0.03
PAIR_PRODUCTS = 4  # keeping the two best scores costs a pair as much as this many features
ITERATIONS_PER_ESTIMATE = 25  # for load balancing. k-means++ takes about as long


def measure_ranges(values: np.ndarray) -> np.ndarray:
    """Return the smallest nonzero and the largest magnitude of each row of `values`, as two columns."""
    ranges = np.empty((len(values), 2))
    threads.run_parallel(cpu_batch.measure_ranges, len(values), values[0].nbytes / 30, values, ranges)
    return ranges


class CpuBatchSolver:
    def __init__(self, problems: Problems, metric: Metric) -> None:
        self._problems, self._is_cosine = problems, metric.is_angular

    def _estimate_iteration_ns(self, n_clusters: int) -> float:
        problems = self._problems
        return problems.n_rows * (n_clusters + 8) * (problems.X.shape[1] + PAIR_PRODUCTS) * PRODUCT_NS

    def choose_seeds(self, first_seed: int, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        problems, n_clusters = self._problems, len(uniforms) + 1
        seeds, counts = (
            np.empty((len(problems.units), n_clusters), np.int64),
            np.empty(len(problems.units), np.int64),
        )
        threads.run_parallel(
            cpu_batch.make_seeding_kernel(self._is_cosine),
            len(seeds),
            ITERATIONS_PER_ESTIMATE * self._estimate_iteration_ns(n_clusters),
            *(problems, first_seed, uniforms, POTENTIAL_CHUNK_SIZE, seeds, counts),
            scratch=lambda: (
                cpu_batch.allocate_seeding_workspace(problems, uniforms.shape[1], POTENTIAL_CHUNK_SIZE),
            ),
        )
        return seeds, counts

    def run_lloyd(
        self, centers: np.ndarray, max_iter: int, tolerances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        problems, n_clusters, centers = self._problems, centers.shape[1], centers.copy()
        labels = np.empty((len(centers), problems.n_rows), np.int32)
        threads.run_parallel(
            cpu_batch.make_lloyd_kernel(self._is_cosine),
            len(centers),
            min(max_iter + 4, ITERATIONS_PER_ESTIMATE) * self._estimate_iteration_ns(n_clusters),
            *(problems, max_iter, tolerances, centers, labels),
            scratch=lambda: (cpu_batch.allocate_lloyd_workspace(problems, n_clusters),),
        )
        return centers, labels
