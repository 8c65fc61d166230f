"""Chooses the limbs that make cluster sums exact, the same way for every backend.

A limb holds integer multiples of one power of two, few enough bits of them that its sum over all rows is
exact in float64. There are as many limbs as it takes to keep the smallest term to its full precision.
"""

import math

import numpy as np

from gpuclust._backends.data import Array, LimbPlan, Rows

_EXACT_BITS = 52  # one less than float64 has: a sum may briefly count a row twice
_MIN_EXPONENT = -1074  # the exponent of the smallest float64
_GUARD_BITS = 8  # so that equal float32 rows, whatever their weights, average to themselves
POTENTIAL_CHUNK_SIZE = 256  # k-means++ sums potentials left to right within chunks of this many rows


def _get_exponent(value: float) -> int:
    """The ``e`` with ``2**(e - 1) <= value < 2**e``."""
    return math.frexp(value)[1]


def _make_rounding_constant(exponent: int) -> float:
    return math.ldexp(1.5, max(exponent, _MIN_EXPONENT) + 52)


def compute_rounding_constant(total: float) -> float:
    """Return the constant that pre-rounds terms so that any sum of them up to `total` is exact."""
    return _make_rounding_constant(_get_exponent(total) - 51)


def plan_limbs(X: Rows, weights: Array) -> LimbPlan:
    """For the weighted rows of `X`, each divided by its length if `X` has their squares."""
    if len(weights) == 1:  # a GPU would take three launches and three read-backs for the reductions
        max_weight = min_weight = float(weights[0])
    else:
        max_weight, min_weight = float(weights.max()), float(weights[weights > 0].min())
    unit = math.ldexp(0.5, _get_exponent(X.max_abs))
    top_exponent = _get_exponent(max_weight) + _get_exponent(X.max_abs)
    bottom_exponent = (
        _get_exponent(min_weight) + _get_exponent(X.min_abs) - 2 - np.finfo(X.values.dtype).nmant
    )
    if X.squares is not None:
        unit = math.ldexp(0.5, _get_exponent(min(math.sqrt(float(X.squares.min())), X.max_abs)))
        top_exponent = _get_exponent(max_weight) + 1
        bottom_exponent -= _get_exponent(math.sqrt(float(X.squares.max())))
    if max_weight != 1 or min_weight != 1:
        bottom_exponent -= _GUARD_BITS
    limb_bits = _EXACT_BITS - len(X).bit_length()
    exponents = range(top_exponent - limb_bits, max(bottom_exponent, _MIN_EXPONENT) - limb_bits, -limb_bits)
    return LimbPlan(
        np.array(
            [_make_rounding_constant(exponent) for exponent in exponents]
            or [_make_rounding_constant(_MIN_EXPONENT)]
        ),
        unit,
    )
