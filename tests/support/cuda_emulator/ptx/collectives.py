"""Instructions that synchronize threads: barriers, shuffles and votes.

All participating threads must reach the same instruction. That is stricter than recent GPUs, which
do not wait for a thread that has exited.
"""

import numpy as np

from tests.support.cuda_emulator.ptx.decoding import PRED, U32, register_decoder
from tests.support.cuda_emulator.ptx.faults import BarrierError, KernelError
from tests.support.cuda_emulator.ptx.named_barriers import decode_arrive, decode_wait
from tests.support.cuda_emulator.ptx.parser import TYPES
from tests.support.cuda_emulator.ptx.wave import WARP

FULL_MASK = 0xFFFFFFFF


def _compute_ballot(flags):
    """For each lane, its warp's flags as bits."""
    return np.packbits(flags, bitorder="little").view(U32).repeat(WARP)


def _find_complete_blocks(wave, mask):
    complete = (mask == wave.launched_mask).reshape(wave.block_count, -1).all(axis=1)
    return mask if complete.all() else mask & complete.repeat(wave.block_width)


def _find_complete_warps(wave, mask):
    complete = np.packbits(mask).view(U32) == FULL_MASK
    return mask if complete.all() else complete.repeat(WARP)


def require_full_warp(context):
    """Block each lane until its whole warp has arrived."""
    context.find_ready_lanes = _find_complete_warps


def _require_members(context):
    """Block each lane until all lanes in its member mask, the last operand, have arrived."""
    members = context.make_reader(context.operands[-1], U32)

    def find_ready_lanes(wave, mask):
        member_masks = members(wave)
        if len(member_masks) == 1 and member_masks[0] == FULL_MASK:
            return _find_complete_warps(wave, mask)
        if (mask & (member_masks >> wave.registers["%laneid"] & 1 == 0)).any():
            raise BarrierError(f"a thread is not in its own member mask at `{context.text}`")
        return mask & (member_masks & ~_compute_ballot(mask) == 0)

    context.find_ready_lanes = find_ready_lanes
    return members


@register_decoder("bar barrier", "cta sync aligned warp red popc and or arrive blocking wait")
def _decode_barrier(context):
    if context.has_modifier("arrive"):
        require_full_warp(context)
        return decode_arrive(context)
    if context.has_modifier("wait"):
        return decode_wait(context)
    if context.has_modifier("warp"):
        _require_members(context)
        return lambda wave: wave.memory.barriers.record_barrier(wave.mask, whole_block=False)
    if len(context.operands) != (3 if context.has_modifier("red") else 1):
        raise context.make_unsupported_error()
    context.find_ready_lanes = _find_complete_blocks
    if not context.has_modifier("red"):
        return lambda wave: wave.memory.barriers.record_barrier(wave.mask, whole_block=True)
    write, flag = context.make_writer(context.operands[0]), context.make_reader(context.operands[2], PRED)

    def execute_reduction(wave):
        wave.memory.barriers.record_barrier(wave.mask, whole_block=True)
        count = (
            (flag(wave) & wave.mask)
            .reshape(wave.block_count, -1)
            .sum(axis=1, dtype=U32)
            .repeat(wave.block_width)
        )
        thread_count = wave.registers["%ntid.x"]
        write(
            wave,
            count
            if context.has_modifier("popc")
            else count > 0
            if context.has_modifier("or")
            else count == thread_count,
        )

    return execute_reduction


# The lane that is read, from the reader's lane, the second operand and the mask of the segment.
_SHUFFLE_SOURCES = {
    "up": lambda lane, b, segment: lane - b,
    "down": lambda lane, b, segment: lane + b,
    "bfly": lambda lane, b, segment: lane ^ b,
    "idx": lambda lane, b, segment: lane & segment | b & ~segment,
}


@register_decoder("shfl", "sync up down bfly idx")
def _decode_shuffle(context):
    targets, *names, _ = context.operands
    write, write_in_range = map(context.make_writer, targets if isinstance(targets, list) else (targets, "_"))
    value, read_offset, read_control = (
        context.make_reader(names[0], U32),
        *(context.make_reader(name, TYPES["s32"]) for name in names[1:]),
    )
    members, mode = _require_members(context), context.find_modifier(_SHUFFLE_SOURCES)

    def execute(wave):
        lane, c, member_masks = wave.registers["%laneid"].view(np.int32), read_control(wave), members(wave)
        segment = c >> 8 & WARP - 1
        limit = lane & segment | c & WARP - 1 & ~segment
        source = _SHUFFLE_SOURCES[mode](lane, read_offset(wave) & WARP - 1, segment)
        in_range = source >= limit if mode == "up" else source <= limit
        other, values = np.where(in_range, source, lane), value(wave)
        if (member_masks != FULL_MASK).any() and (wave.mask & (member_masks >> other & 1 == 0)).any():
            raise BarrierError("a shuffle reads a lane outside its member mask")
        write(wave, values if len(values) == 1 else values.take(wave.lane + (other - lane)))
        write_in_range(wave, in_range)

    return execute


@register_decoder("vote", "sync all any uni ballot")
def _decode_vote(context):
    write, flag, members = (
        context.make_writer(context.operands[0]),
        context.make_reader(context.operands[1], PRED),
        _require_members(context),
    )
    mode = context.find_modifier(("all", "any", "uni", "ballot"))

    def execute(wave):
        true_lanes = _compute_ballot(flag(wave) & wave.mask) & members(wave)
        some, every = true_lanes != 0, true_lanes == members(wave)
        write(wave, {"ballot": true_lanes, "any": some, "all": every, "uni": every | ~some}[mode])

    return execute


def _find_members(wave, members):
    """Whether each lane's member mask names each lane of its warp, as (warp, lane, other lane)."""
    masks = np.ascontiguousarray(np.broadcast_to(members, wave.lane_count))
    return np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool).reshape(-1, WARP, WARP)


_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@register_decoder("redux", f"sync {' '.join(_REDUCTIONS)}", "iu")
def _decode_redux(context):
    write, value, members = (
        context.make_writer(context.operands[0]),
        context.make_reader(context.operands[1], context.dtype),
        _require_members(context),
    )
    operation, limits = context.find_modifier(_REDUCTIONS), np.iinfo(context.dtype)
    identity = context.dtype.type({"min": limits.max, "max": limits.min, "and": limits.max}.get(operation, 0))

    def execute(wave):
        values, member_masks = (
            np.broadcast_to(value(wave), wave.lane_count).reshape(-1, 1, WARP),
            members(wave),
        )
        if (member_masks != FULL_MASK).any():
            values = np.where(_find_members(wave, member_masks), values, identity)
        results = _REDUCTIONS[operation].reduce(values, axis=2, dtype=context.dtype)
        write(wave, np.broadcast_to(results, (len(results), WARP)).ravel())

    return execute


@register_decoder("match", "sync any", "u")
def _decode_match(context):
    write, value, members = (
        context.make_writer(context.operands[0]),
        context.make_reader(context.operands[1], context.dtype),
        _require_members(context),
    )

    def execute(wave):
        values = np.broadcast_to(value(wave), wave.lane_count).reshape(-1, WARP)
        equal = np.packbits(values[:, :, None] == values[:, None, :], bitorder="little").view(U32)
        write(wave, equal & members(wave))

    return execute


@register_decoder("elect", "sync")
def _decode_elect(context):
    (write_lane, write_is_leader), members = (
        map(context.make_writer, context.operands[0]),
        _require_members(context),
    )

    def execute(wave):
        leader = np.bitwise_count((members(wave) - U32.type(1)) & ~members(wave)).astype(U32)
        write_lane(wave, leader)
        write_is_leader(wave, wave.registers["%laneid"] == leader)

    return execute


@register_decoder("activemask")
def _decode_activemask(context):
    write = context.make_writer(context.operands[0])
    return lambda wave: write(wave, _compute_ballot(wave.mask))


@register_decoder("trap")
def _decode_trap(context):
    def execute(wave):
        raise KernelError(f"{wave.describe_lane(wave.active_lanes[0])} trapped")

    return execute
