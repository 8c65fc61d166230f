"""The interface of k-means on a batch of problems."""

from typing import Protocol

import numpy as np

from gpuclust._backends.data import Array


class BatchSolver(Protocol):
    def choose_seeds(self, first_seed: int, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run `run_kmeans_plus_plus` on every problem, with the same random numbers.

        Returns host arrays: the seeds as indices into the concatenated rows, of shape (n_problems,
        len(uniforms) + 1), and how many of them each problem found before its potential reached 0.
        """

    def run_lloyd(self, centers: Array, max_iter: int, tolerances: np.ndarray) -> tuple[Array, Array]:
        """Run `run_lloyd` on every problem. Return the centers, and the (n_problems, n_rows) labels."""
