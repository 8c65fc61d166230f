"""Each row's squared distance to its assigned center, summed in any order."""

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import cuda
from gpuclust_kernels.runtime.cuda.launcher import THREADS_PER_BLOCK, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum
from gpuclust_kernels.runtime.primitives import Array, fma

TEAM_SIZE = 8  # threads for one row, so that their loads are whole sectors


def _compute_sq_distances(X: Array, centers: Array, labels: Array, out: Array) -> None:
    """A team computes one row's entry of the float64 `out`."""
    row, team_lane, total = cuda.grid(1) // TEAM_SIZE, get_lane_id() & (TEAM_SIZE - 1), 0.0
    i = np.uint64(min(row, X.shape[0] - 1))
    for column in range(team_lane, X.shape[1], TEAM_SIZE):
        diff = np.float64(X[i, np.uint64(column)]) - np.float64(
            centers[np.uint64(labels[i]), np.uint64(column)]
        )
        total = fma(diff, diff, total)
    total = reduce_sum(total, TEAM_SIZE)
    if team_lane == 0 and row < X.shape[0]:
        out[i] = total


def compute_assigned_sq_distances(X: Array, centers: Array, labels: Array, out: Array) -> None:
    launch_kernel(
        _compute_sq_distances,
        -(-len(X) * TEAM_SIZE // THREADS_PER_BLOCK),
        THREADS_PER_BLOCK,
        X,
        centers,
        labels,
        out,
    )
