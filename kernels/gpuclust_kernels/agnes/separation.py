"""Lower bounds on the Euclidean distance from a row to other components, from separating hyperplanes.

Divide the components into parts, and let ``s_A(x)`` be the squared distance from x to A's center. A *margin*
``s_B(x) - s_A(x)`` is affine in x, with a gradient of twice the distance D between the two centers. So for x
in A and y in B, ``2 D |x - y|`` is at least the margin of x toward B plus that of y toward A. In high
dimensions this separates distant clusters far better than their bounding boxes do. Any centers are valid.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import NONE, load_int
from gpuclust_kernels.agnes.search import SearchPolicy
from gpuclust_kernels.agnes.single_linkage import BoruvkaState
from gpuclust_kernels.agnes.wide_bvh import LANE_BITS, WideBVH, make_score_functions
from gpuclust_kernels.runtime.lanes import LANES, Lanes, broadcast, lane_min, load_lanes, shuffle, store_lanes
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable


class Centers(NamedTuple):
    bvh: WideBVH  # that of the rows, with the centers as its `panels`
    parts: Array  # int32 per position: the index of its part, and of that part's center
    n_groups: int  # of LANES centers
    underflow_error: float  # of a margin


@cache
def make_separation_kernels(policy: SearchPolicy) -> tuple[Callable[..., None], Callable[..., None]]:
    dtype, store_result = policy.dtype, policy.store_result
    score_rows = make_score_functions(policy.accumulate, dtype)[0]

    @portable
    def compute_margins(
        centers: Centers, position: int, center: int, step: int, own_score: float
    ) -> tuple[int, Lanes, float]:
        """Return the offset of a group of centers, lower bounds on the margins toward them, and `own_score`.

        Step 0 takes the group of `center`, and computes the upper bound `own_score` for the later steps.
        """
        group, factor = (center >> LANE_BITS) + step, centers.bvh.rel_factor * centers.bvh.rel_factor
        group = group if group < centers.n_groups else group - centers.n_groups
        scores = score_rows(centers.bvh, position, group)
        if step == 0:
            own_score = shuffle(scores, center & (LANES - 1)) * factor + centers.underflow_error
        return group * LANES, scores * (dtype(1) / factor) - own_score, own_score

    @portable
    def reduce_margins(item: int, centers: Centers, size: int, minima: Array) -> None:
        """One item is `size` positions. `minima` is flat (items, centers, centers), initially infinite."""
        side = centers.n_groups * LANES
        for position in range(item * size, min((item + 1) * size, centers.parts.shape[0])):
            center, own_score = load_int(centers.parts, position), dtype(0)
            for step in range(centers.n_groups):
                offset, margins, own_score = compute_margins(centers, position, center, step, own_score)
                offset += (item * side + center) * side
                store_lanes(minima, offset, min(margins, load_lanes(minima, offset)))

    @portable
    def raise_lower_bound(
        i: int, centers: Centers, state: BoruvkaState, queries: Array, opposites: Array, scales: Array
    ) -> None:
        """One item is an entry of `queries`. The tables are flat (centers, centers).

        ``opposites[A, B]`` is the least margin of B's rows toward A, or infinity within a component.
        ``scales[A, B]`` is positive, and at most 1 / (2 D).
        """
        query, gaps, own_score = load_int(queries, i), broadcast(dtype(math.inf)), dtype(0)
        center = load_int(centers.parts, query)
        for step in range(centers.n_groups):
            offset, margins, own_score = compute_margins(centers, query, center, step, own_score)
            offset += center * centers.n_groups * LANES
            gaps = min(gaps, (margins + load_lanes(opposites, offset)) * load_lanes(scales, offset))
        gap = max(lane_min(gaps), dtype(0))
        lower_bound = shuffle(broadcast(state.components.distances[np.uint64(query)]), 0)
        store_result(state, query, lower_bound, np.int64(NONE), gap * gap)

    return reduce_margins, raise_lower_bound
