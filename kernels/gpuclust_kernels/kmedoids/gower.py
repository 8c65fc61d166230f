"""A lower bound on Gower's distance from one accumulator, at about half of the exact tile's operations.

Let the rows have `p` columns. A column that counts adds its term, at most 1, and any other adds `p`. At most
``p - 1`` columns count, because the last one counts only alone. So the score is ``m * p + s``, with `m` the
columns that do not count and the sum of the terms ``s <= p - 1``. Rounding is monotonic and multiples of `p`
are exact, so `m` can be recovered exactly.

With unit roundoff u, each of the `p` additions is off by at most ``u * score``, and each term by ``3 * u``.
A margin of ``3 * u * p * (score + 1)`` covers both, the rounding of the bound and that of the exact distance.
"""

from functools import cache

import numpy as np

from gpuclust_kernels.distances.metric_ops import METRIC_OPS, MetricOps, divide_sums
from gpuclust_kernels.runtime.primitives import Number, select
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.runtime.rounding import round_to_multiple

MAX_FLOAT32_COLUMNS = 512  # the rounding of ``score / p`` then stays far below its margin of ``0.5 / p``


@portable
def add_packed_term(total: Number, a: Number, b: Number, p: Number) -> Number:
    diff = abs(a - b)
    term = select(diff > np.float32(1), np.float32(1), diff)  # NaN remains
    return total + select(term < p, term, p)


@cache
def make_packed_ops(dtype: type) -> MetricOps:
    """Its `finalize` gives a lower bound on the distance."""
    info = np.finfo(dtype)
    rounding_constant, margin = 1.5 * 2.0**info.nmant, 1.5 * float(info.eps)

    @portable
    def unpack_bound(score: Number, p: Number) -> Number:
        quotient = score * (dtype(1) / p) - (dtype(0.5) - dtype(0.5) / p)
        n_skipped = round_to_multiple(quotient, dtype(rounding_constant))
        total = score - n_skipped * p - (score + dtype(1)) * (dtype(margin) * p)
        return divide_sums(max(total, dtype(0)), p - n_skipped)

    return METRIC_OPS["gower"]._replace(accumulate=add_packed_term, finalize=unpack_bound)
