"""``**`` and ``math.asin`` for float64 vectors, accurate to about 1e-13 relative."""

import math
import operator
from typing import Any

import numpy as np
from numba.extending import overload

from gpuclust_kernels.runtime.cpu.compiler import OPTIONS, inline
from gpuclust_kernels.runtime.cpu.vectors import Vector, bitcast_vector, cast_vector
from gpuclust_kernels.runtime.primitives import Number, fma, select
from gpuclust_kernels.runtime.rounding import round_to_multiple

# Taylor series, highest order first, each truncated where its next term falls below 1e-14.
_ATANH = tuple(1 / (2 * n + 1) for n in reversed(range(9)))
_EXP2 = tuple(math.sqrt(2) * math.log(2) ** n / math.factorial(n) for n in reversed(range(12)))
_ASIN = tuple(math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in reversed(range(20)))

_MANTISSA_BITS, _BIAS = 52, 1023
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_INTEGER_ROUNDING_CONSTANT = 1.5 * 2.0**_MANTISSA_BITS
_MAX_MULTIPLIED_POWER = 16  # integer powers up to this are cheaper by multiplication


@inline
def _evaluate_polynomial(x: Number, coefficients: tuple[float, ...]) -> Number:
    total = fma(x, coefficients[0], coefficients[1])
    for n in range(2, len(coefficients)):
        total = fma(total, x, coefficients[n])
    return total


@inline
def _compute_log2(x: Number) -> Number:
    """Zero and subnormals give about -1023."""
    bits = bitcast_vector(x, np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = bitcast_vector(bits - (exponent << _MANTISSA_BITS), np.float64)  # within a factor sqrt(2) of 1
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return fma(
        ratio * (2 / math.log(2)),
        _evaluate_polynomial(ratio * ratio, _ATANH),
        cast_vector(exponent, np.float64),
    )


@inline
def _compute_exp2(x: Number) -> Number:
    """The series gives 2**(r + 1/2). At the ends of the range, the exponent field encodes 0 and infinity."""
    x = min(max(x - 0.5, -_BIAS), _BIAS + 1)
    integer_part = round_to_multiple(x, _INTEGER_ROUNDING_CONSTANT)
    scale = bitcast_vector((cast_vector(integer_part, np.int64) + _BIAS) << _MANTISSA_BITS, np.float64)
    return _evaluate_polynomial(x - integer_part, _EXP2) * scale


@overload(operator.pow, jit_options=OPTIONS | {"forceinline": True}, strict=False)
def _overload_pow(x: Any, p: Any) -> Any:
    def compute_power(x: Number, p: float) -> Number:
        if p <= _MAX_MULTIPLIED_POWER and p == int(p):
            result = x
            for _ in range(int(p) - 1):
                result = result * x
            return result
        return select(x > 0.0, _compute_exp2(_compute_log2(x) * p), x)

    return compute_power if isinstance(x, Vector) else None


@overload(math.asin, jit_options=OPTIONS | {"forceinline": True}, strict=False)
def _overload_asin(x: Any) -> Any:
    def compute_asin(x: Number) -> Number:
        """For x in [0, 1]. Above a half, asin(x) = pi/2 - 2 asin(sqrt((1 - x) / 2))."""
        reduced = select(x > 0.5, math.sqrt((1.0 - x) * 0.5), x)
        angle = reduced * _evaluate_polynomial(reduced * reduced, _ASIN)
        return select(x > 0.5, fma(angle, -2.0, math.pi / 2), angle)

    return compute_asin if isinstance(x, Vector) else None
