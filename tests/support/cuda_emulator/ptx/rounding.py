"""Correctly rounded operations that NumPy lacks."""

import math
from fractions import Fraction

import numba
import numpy as np
from numba.extending import intrinsic


@intrinsic
def _llvm_fma(typing_context, a, b, c):
    return a(a, a, a), lambda context, builder, signature, args: builder.fma(*args)


@numba.njit(cache=True)
def _fma_elementwise(a, b, c, out):
    for i in range(len(out)):
        out[i] = _llvm_fma(a[min(i, len(a) - 1)], b[min(i, len(b) - 1)], c[min(i, len(c) - 1)])


def fma(a, b, c):
    """``a * b + c`` rounded once, for arrays of one length or of length 1."""
    out = np.empty(max(len(a), len(b), len(c)), a.dtype)
    _fma_elementwise(a, b, c, out)
    return out


def apply_rounding_mode(nearest, error_sign, mode):
    """Turn a result rounded to nearest into one rounded by `mode`.

    `error_sign` has the sign of the rounded result minus the exact one.
    """
    down = (error_sign > 0) & ((mode == "rm") | (mode == "rz") & (nearest > 0))
    up = (error_sign < 0) & ((mode == "rp") | (mode == "rz") & (nearest < 0))
    toward = np.where(down, -np.inf, np.inf).astype(nearest.dtype)
    return np.where(down | up, np.nextafter(nearest, toward), nearest)


def compute_error_sign(exact, nearest, *operands):
    """The sign of ``nearest - exact(*operands)``, computed with fractions for each lane."""

    def compute_sign(rounded, *values):
        if math.isnan(rounded) or not all(map(math.isfinite, values)):
            return 0
        try:
            value = exact(*map(Fraction, values))
        except ZeroDivisionError:
            return 0
        return (rounded > value) - (rounded < value)

    columns = [array.tolist() for array in np.broadcast_arrays(nearest, *operands)]
    return np.array(list(map(compute_sign, *columns)))


def flush_subnormals(values):
    """Replace subnormals by zeros of the same sign."""
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, np.copysign(0, values), values)
