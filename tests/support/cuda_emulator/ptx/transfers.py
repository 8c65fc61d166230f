"""Loads, stores and atomics."""

import operator

import numba
import numpy as np

from tests.support.cuda_emulator.ptx.decoding import register_decoder
from tests.support.cuda_emulator.ptx.faults import MemoryAccessError
from tests.support.cuda_emulator.ptx.parser import TYPES
from tests.support.cuda_emulator.ptx.races import ATOMIC, READ, WRITE
from tests.support.cuda_emulator.ptx.wave import WARP

_SPACES = {"global": "global", "shared": "shared", "local": "local", "const": "const", "param": "local"}
_ORDERING = "volatile weak relaxed acquire release acq_rel cta gpu sys"
_ACCESS = f"{' '.join(_SPACES)} {_ORDERING} v2 v4 nc ca cg cs lu cv wb wt"


def _as_name_list(operand):
    return operand if isinstance(operand, list) else [operand]


def make_address_reader(context, address):
    """A function of the wave that gives the address in every lane."""
    declared = context.program.registers.get(address.base, TYPES["s64"])
    base, offset = (
        context.make_reader(address.base, TYPES["u32" if declared.itemsize == 4 else "s64"]),
        np.int64(address.offset),
    )
    return lambda wave: base(wave) + offset


def make_access_locator(context, address, nbytes, kind, space, itemsize, may_broadcast=True):
    """A function of the wave that yields (region, which active lanes, those lanes, element index)."""
    read_address, shift = make_address_reader(context, address), itemsize.bit_length() - 1
    may_broadcast = may_broadcast and kind == READ and space in ("global", "const")

    def locate_accesses(wave):
        addresses, lanes = read_address(wave), wave.active_lanes
        if may_broadcast and len(addresses) == 1:
            lanes = lanes[:1]
        else:
            addresses = wave.select_active(addresses)
        for region, selection, offsets in wave.memory.locate_access(wave, lanes, addresses, nbytes, space):
            if kind != READ and region.space == "const":
                raise MemoryAccessError(f"write to the constant {region.name}")
            if wave.traffic is not None:
                wave.traffic.record_access(region, lanes[selection], offsets, nbytes, kind == ATOMIC)
            yield region, selection, lanes[selection], offsets >> shift

    return locate_accesses


def _make_typed_locator(context, address, count, kind):
    size = context.dtype.itemsize
    return make_access_locator(
        context, address, count * size, kind, _SPACES.get(context.find_modifier(_SPACES)), size
    )


def _decode_parameter_load(context, writes, address):
    def execute(wave):
        values = np.frombuffer(wave.parameters[address.base], context.dtype, len(writes), address.offset)
        for i, write in enumerate(writes):
            write(wave, values[i : i + 1].copy())

    return execute


@register_decoder("ld ldu", _ACCESS)
def _decode_load(context):
    targets, address = context.operands
    writes, dtype = [context.make_writer(name) for name in _as_name_list(targets)], context.dtype
    if any(address.base == parameter.name for parameter in context.program.parameters):
        return _decode_parameter_load(context, writes, address)
    locate_accesses = _make_typed_locator(context, address, len(writes), READ)

    def execute(wave):
        parts = list(locate_accesses(wave))
        for i, write in enumerate(writes):
            loaded = np.empty(len(wave.active_lanes), dtype)
            for region, selection, lanes, first in parts:
                index = first + i if i else first
                if region.history:
                    region.history.record_access(wave, READ, lanes, index, dtype.itemsize)
                if len(parts) == 1:
                    loaded = region.view_as(dtype).take(index)
                else:
                    loaded[selection] = region.view_as(dtype).take(index)
            write(wave, wave.scatter_active(loaded))

    return execute


@register_decoder("st", _ACCESS)
def _decode_store(context):
    address, names = context.operands
    sources, dtype = (
        [context.make_reader(name, context.dtype) for name in _as_name_list(names)],
        context.dtype,
    )
    locate_accesses = _make_typed_locator(context, address, len(sources), WRITE)

    def execute(wave):
        for region, selection, lanes, first in locate_accesses(wave):
            for i, source in enumerate(sources):
                index, values = first + i, wave.select_active(source(wave))[selection]
                if region.history:
                    region.history.record_access(wave, WRITE, lanes, index, dtype.itemsize, values)
                region.view_as(dtype)[index] = values

    return execute


_UPDATES = {
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
}
_MIN_NORMAL = np.finfo(np.float32).tiny


def _add_flushing(old, value):
    """The float32 atomic sum in global memory treats subnormals as zero."""

    def flush_value(number):
        return number * 0 if abs(number) < _MIN_NORMAL else number

    return flush_value(flush_value(old) + flush_value(value))


@numba.njit(cache=True)
def _add_in_order(elements, index, values, order, old):
    """The common case of the loop in `_decode_atomic`, compiled."""
    for i in order:
        old[i] = elements[index[i]]
        elements[index[i]] += values[i]


@register_decoder("atom red", f"global shared {_ORDERING} {' '.join(_UPDATES)}")
def _decode_atomic(context):
    """Lanes update in a shuffled order, which exposes a result that depends on the order."""
    target, address, *names = context.operands if context.op == "atom" else ("_", *context.operands)
    sources, write = [context.make_reader(name, context.dtype) for name in names], context.make_writer(target)
    locate_accesses, update = (
        _make_typed_locator(context, address, 1, ATOMIC),
        _UPDATES[context.find_modifier(_UPDATES)],
    )
    flushes = context.has_modifier("add") and context.has_modifier("f32")

    def execute(wave):
        results = np.empty(len(wave.active_lanes), context.dtype)
        for region, selection, lanes, index in locate_accesses(wave):
            if region.history:
                region.history.record_access(wave, ATOMIC, lanes, index, context.dtype.itemsize)
            combine = _add_flushing if flushes and region.space == "global" else update
            elements, old = region.view_as(context.dtype), np.empty(len(lanes), context.dtype)
            order = wave.random.permutation(len(lanes))
            operands = [wave.select_active(source(wave))[selection] for source in sources]
            if combine is operator.add and context.dtype != np.float16:
                _add_in_order(elements, index, operands[0], order, old)
            else:
                columns = order.tolist(), index[order].tolist(), *(values[order] for values in operands)
                for i, element_index, *values in zip(*columns, strict=True):
                    old[i] = before = elements[element_index]
                    elements[element_index] = combine(before, *values)
            results[selection] = old
        write(wave, wave.scatter_active(results))

    return execute


@register_decoder("membar fence", f"{_ORDERING} gl sc cluster mbarrier_init proxy async shared global")
def _decode_fence(context):
    """Every store is visible at once here. A proxy fence is only recorded, for the race detector."""
    if context.has_modifier("proxy") and not context.has_modifier("global"):
        return lambda wave: wave.memory.barriers.fence_proxy(wave.active_lanes // WARP)
    return lambda wave: None


@register_decoder("prefetch nanosleep", "global L1 L2")
def _decode_hint(context):
    return lambda wave: None


@register_decoder("createpolicy", "fractional")
def _decode_createpolicy(context):
    write = context.make_writer(context.operands[0])
    return lambda wave: write(wave, np.zeros(1, np.uint64))
