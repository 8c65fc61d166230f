"""Operations that each target implements in its own way. They can be called from kernels only."""

from typing import Any

Array = Any
Number = Any  # a scalar, or on the CPU also a vector of them


def multiply_unfused(a: Number, b: Number) -> Number:
    """A float64 product that is rounded on its own, never fused with a following sum."""
    raise NotImplementedError


def fma(a: Number, b: Number, c: Number) -> Number:
    """``a * b + c`` in the operands' type, with one rounding where the hardware can."""
    raise NotImplementedError


def select(condition: Any, then: Number, otherwise: Number) -> Number:
    """``then if condition else otherwise``, lane by lane."""
    raise NotImplementedError


def compare_and_swap(array: Array, i: int, expected: int, new: int) -> int:
    """Atomically store `new` in the int32 ``array[i]`` if it equals `expected`. Return its old value."""
    raise NotImplementedError


def as_double(value: Number) -> Number:
    """A float, or a vector of them, in float64."""
    raise NotImplementedError
