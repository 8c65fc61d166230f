"""Prunes the late Boruvka rounds on Euclidean rows, when well-separated clusters remain to be joined."""

import math
from functools import cached_property

import numpy as np
from scipy.spatial.distance import pdist, squareform

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust_kernels.agnes.search import SearchPolicy
from gpuclust_kernels.agnes.separation import Centers, make_separation_kernels
from gpuclust_kernels.agnes.single_linkage import BoruvkaState
from gpuclust_kernels.agnes.wide_bvh import WideBVH
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

MAX_PARTS = 512  # the tables are quadratic in their number
MAX_COST_FRACTION = 1 / 4  # of a query's search, for one pass over the centers
SAMPLE_ROWS_PER_PART = 32
MIN_ITEM_ROWS, MAX_TABLE_VALUES = 256, 2**24  # each work item has a table of its own
LEAVES_PER_SQUARED_DIM = 1 / 8  # a late query on clustered rows visits about this many times n_dims**2
MAX_LEAF_FRACTION = 1 / 4  # a scan visits every leaf, at this fraction of a traversal's cost


def _estimate_visited_leaves(bvh: WideBVH) -> float:
    """For one query. A group of LANES centers costs as much as a leaf."""
    return min(LEAVES_PER_SQUARED_DIM * bvh.n_dims**2, MAX_LEAF_FRACTION * bvh.level_starts[0])


def count_max_parts(bvh: WideBVH) -> int:
    return min(MAX_PARTS, LANES * int(MAX_COST_FRACTION * _estimate_visited_leaves(bvh)))


def _compute_scales(centers: np.ndarray, side: int, rel_factor: float) -> np.ndarray:
    """At most 1 / (2 D) for each pair of centers. It is 1 where the gap is infinite anyway."""
    distances, scales = (
        pdist(centers.astype(np.float64)) * rel_factor**2,
        np.ones((side, side), centers.dtype),
    )
    distances = np.maximum(distances, np.finfo(centers.dtype).tiny ** 0.25)
    scales[: len(centers), : len(centers)] = squareform(0.5 / distances) + np.eye(len(centers))
    return scales


class Separation:
    """Its parts are the components at its creation, which are more compact than those of later rounds."""

    def __init__(
        self, backend: CompiledBackend, policy: SearchPolicy, state: BoruvkaState, live_roots: Array
    ) -> None:
        xp, n_rows = backend.xp, len(state.X)
        self._backend, self._bvh, self._roots = backend, state.bvh, live_roots
        self._reduce_margins, self._raise_lower_bound = make_separation_kernels(policy)
        self._n_groups, indices = math.ceil(len(live_roots) / LANES), xp.empty(n_rows, np.int32)
        indices[live_roots] = xp.arange(len(live_roots), dtype=np.int32)
        self._parts = backend.take(indices, state.components.roots[:n_rows])

    def is_worthwhile(self, n_queries: int) -> bool:
        """Whether the bounds cost less than the searches that they may save."""
        n_scored_rows = n_queries + (0 if "_tables" in vars(self) else len(self._parts))
        return (self._n_groups + 1) * n_scored_rows < n_queries * _estimate_visited_leaves(self._bvh)

    def _compute_centers(self) -> np.ndarray:
        """On the host: the mean of each part's root and its rows in a sample."""
        backend, xp, n_rows = self._backend, self._backend.xp, len(self._parts)
        stride = math.ceil(n_rows / (SAMPLE_ROWS_PER_PART * len(self._roots)))
        sample = xp.concatenate([self._roots, xp.arange(0, n_rows, stride, dtype=np.int32)])
        parts = backend.to_host(self._parts[sample])
        points = backend.to_host(self._bvh.rows.reshape(-1, self._bvh.n_dims)[sample])[parts.argsort()]
        counts = np.bincount(parts)
        return (np.add.reduceat(points, counts.cumsum() - counts) / counts[:, None]).astype(points.dtype)

    @cached_property
    def _tables(self) -> tuple[Centers, Array, Array]:
        """The centers, and the `opposites` and `scales` of `raise_lower_bound` for separate parts."""
        backend, bvh, n_groups, n_rows = self._backend, self._bvh, self._n_groups, len(self._parts)
        points, side, dtype = self._compute_centers(), n_groups * LANES, bvh.rows.dtype
        panels = backend.to_device(
            np.resize(points, (n_groups, LANES, bvh.n_dims)).transpose(0, 2, 1).flatten()
        )
        underflow_error = dtype.type(8 * bvh.n_dims * np.finfo(dtype).tiny)
        centers = Centers(bvh._replace(panels=panels), self._parts, n_groups, underflow_error)
        item_rows = math.ceil(max(MIN_ITEM_ROWS, side**2 / bvh.n_dims, n_rows * side**2 / MAX_TABLE_VALUES))
        n_items, item_ns = math.ceil(n_rows / item_rows), item_rows * n_groups * bvh.n_dims
        minima = backend.xp.full(n_items * side**2, np.inf, dtype)
        backend.for_each_leaf(self._reduce_margins, n_items, item_ns, centers, item_rows, minima)
        scales = backend.to_device(_compute_scales(points, side, float(bvh.rel_factor)))
        return centers, minima.reshape(n_items, side, side).min(axis=0).T.copy(), scales

    @mark_phase("Boruvka separation bounds")
    def raise_lower_bounds(self, state: BoruvkaState, queries: Array) -> None:
        """Raise the lower bound of each query on its distance to other components."""
        (centers, opposites, scales), roots = self._tables, state.components.roots[self._roots]
        opposites[: len(roots), : len(roots)][roots[:, None] == roots] = np.inf
        args = centers, state, queries, opposites.reshape(-1), scales.reshape(-1)
        self._backend.for_each_leaf(
            self._raise_lower_bound, len(queries), self._n_groups * self._bvh.n_dims, *args
        )
