"""Pre-rounding, which makes a floating-point sum independent of its order."""

from gpuclust_kernels.runtime.primitives import Number
from gpuclust_kernels.runtime.registry import portable


@portable
def round_to_multiple(value: Number, rounding_constant: float) -> Number:
    """Round `value` to a multiple of ``q``.

    Requires ``rounding_constant = 1.5 * 2**52 * q`` and ``|value| <= 2**51 * q``.
    """
    return (value + rounding_constant) - rounding_constant
