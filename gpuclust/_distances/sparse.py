"""Distances of sparse rows on the compiled backends."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric
from gpuclust._backends.sparse import CsrMatrix
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.sparse import centers as center_kernels
from gpuclust_kernels.sparse import products, rows
from gpuclust_kernels.sparse.rows import METRIC_IDS, MIN_REMAINING_FRACTION, SparseRows

MERGE_STEP_NS = 3
BLOCKS_PER_CHUNK = 4  # a block of distances is still in a CPU's cache when it is reduced
MAX_BLOCK_BYTES = 2**28


def get_mean_length(X: SparseRows) -> float:
    """Return the mean number of steps in a pass over one row, for estimates of time."""
    return 1 + len(X.values) / len(X.squares)


def _as_csr_matrix(values: Any) -> CsrMatrix:
    return values if isinstance(values, CsrMatrix) else CsrMatrix.from_dense(values)


def compress_rows(backend: CompiledBackend, values: Any) -> SparseRows:
    """Return the kernels' form of a `CsrMatrix` or a dense array."""
    return backend.make_sparse_rows(_as_csr_matrix(values))


def compute_merged_distances(
    backend: CompiledBackend, X: SparseRows, x_rows: Array, Y: SparseRows, y_rows: Array, metric: Metric
) -> Array:
    """Return the exact Euclidean or squared Euclidean distances of pairs of rows, given by int64 indices."""
    out, pair_ns = backend.xp.empty(len(x_rows)), MERGE_STEP_NS * (get_mean_length(X) + get_mean_length(Y))
    backend.for_each(rows.merge_pair, len(out), pair_ns, X, x_rows, Y, y_rows, METRIC_IDS[metric.name], out)
    return out


class SparseDistances:
    """The distances from rows of `X` to all rows of `Y`. Each is a `CsrMatrix` or a dense array.

    They differ from the exact distances by at most `tolerance` relative, which is 0 for cosine.
    """

    def __init__(self, backend: CompiledBackend, X: Any, Y: Any, metric: Metric) -> None:
        self.backend, self._metric, matrix = backend, metric, _as_csr_matrix(Y)
        self.X, self.Y = compress_rows(backend, X), compress_rows(backend, matrix)
        index = matrix.inverted_index
        self._index = SparseRows(index.data, index.columns, index.starts, backend.xp.empty(0))
        self._segment_rows = backend.import_kernels("sparse.teams").SEGMENT_ROWS
        # With n terms, the dot product's form and the definition are each off by at most 2 n u (xx + yy).
        term_count = 4 + sum(int(backend.xp.diff(side.starts).max()) for side in (self.X, self.Y))
        self.tolerance = 0.0 if metric.is_angular else 4 * term_count * 2.0**-53 / MIN_REMAINING_FRACTION

    def compute_block(self, queries: Array, out: Array) -> products.DistanceBlock:
        """Write the distances of the rows of `X` at the int64 `queries` to the flat float64 array `out`."""
        block = products.DistanceBlock(self.X, queries, self.Y, METRIC_IDS[self._metric.name], out)
        n_rows, size = len(self.Y.squares), self._segment_rows
        min_item_ns = min(n_rows, size) + 10 * get_mean_length(self.X)
        self.backend.for_each_leaf(
            products.fill_segment, len(queries) * -(-n_rows // size), min_item_ns, block, self._index, size
        )
        return block

    def get_matrix(self, block: products.DistanceBlock) -> Array:
        """Return a view of the distances of `block`, of shape (n_queries, len(Y))."""
        return block.distances[: len(block.queries) * len(self.Y.squares)].reshape(len(block.queries), -1)

    def iter_blocks(self, queries: Array | None = None) -> Iterator[tuple[slice, products.DistanceBlock]]:
        """Yield slices of `queries`, by default all rows, with their distances in one reused buffer."""
        xp, n_rows = self.backend.xp, len(self.Y.squares)
        queries = xp.arange(len(self.X.squares)) if queries is None else queries
        size = max(
            1, min(self.backend.get_chunk_bytes(0) // BLOCKS_PER_CHUNK, MAX_BLOCK_BYTES) // (8 * n_rows)
        )
        buffer = xp.zeros(min(size, len(queries)) * n_rows + LANES)
        for start in range(0, len(queries), size):
            yield slice(start, start + size), self.compute_block(queries[start : start + size], buffer)

    def refine_pairs(self, block: products.DistanceBlock, positions: Array) -> None:
        """Replace the distances at the flat `positions` of `block` by the exact ones."""
        if self.tolerance and len(positions):
            n_rows = len(self.Y.squares)
            x_rows, y_rows = block.queries[positions // n_rows], positions % n_rows
            block.distances[positions] = compute_merged_distances(
                self.backend, self.X, x_rows, self.Y, y_rows, self._metric
            )


def fill_distances(backend: CompiledBackend, X: Any, Y: Any, metric: Metric, out: Array) -> None:
    distances = SparseDistances(backend, X, Y, metric)
    if out.dtype == np.float64:
        distances.compute_block(backend.xp.arange(len(X)), out.reshape(-1))
        return
    with np.errstate(over="ignore"):  # a distance beyond float32 is infinite there
        for row_slice, block in distances.iter_blocks():
            out[row_slice] = backend.cast(distances.get_matrix(block), out.dtype)


def compute_center_squares(backend: CompiledBackend, centers: Array, metric: Metric) -> Array:
    """Only cosine needs them summed left to right."""
    if not metric.is_angular:
        parts = backend.xp.empty((len(centers), -(-centers.shape[1] // center_kernels.CHUNK_COLUMNS)))
        item_ns = min(centers.shape[1], center_kernels.CHUNK_COLUMNS) / 4
        backend.for_each(center_kernels.sum_chunk_squares, parts.size, item_ns, centers, parts, reorder=True)
        return parts.sum(axis=1)
    backend.import_kernels("sparse.teams")
    squares = backend.xp.empty(len(centers))
    backend.for_each_leaf(
        center_kernels.compute_center_square, len(centers), centers.shape[1], centers, squares
    )
    return squares


def compute_center_distances(
    backend: CompiledBackend,
    matrix: CsrMatrix,
    centers: Array,
    labels: Array,
    metric: Metric,
    exact: bool,
    squares: Array | None = None,
) -> Array:
    """`squares` is the result of `compute_center_squares`, if the caller has it."""
    X, xp = backend.make_sparse_rows(matrix), backend.xp
    out = xp.full(len(matrix), rows.NEEDS_MERGE)
    if metric.is_angular or not exact:
        squares = compute_center_squares(backend, centers, metric) if squares is None else squares
        args = X, centers, squares, labels, METRIC_IDS[metric.name], out
        backend.for_each(rows.compute_center_distance, len(matrix), 2 * get_mean_length(X), *args)
    if len(x_rows := xp.flatnonzero(out < 0)):
        used_labels, y_rows = xp.unique(labels[x_rows], return_inverse=True)
        Y = compress_rows(backend, centers[used_labels])
        out[x_rows] = compute_merged_distances(backend, X, x_rows, Y, y_rows, metric)
    return out
