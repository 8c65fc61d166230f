"""`bar.arrive` and `bar.sync` with a thread count, at which warps may meet from different instructions.

`lowering` splits such a `bar.sync` into `bar.arrive` and `bar.wait`.
"""

import numpy as np

from tests.support.cuda_emulator.ptx.decoding import U32
from tests.support.cuda_emulator.ptx.faults import BarrierError
from tests.support.cuda_emulator.ptx.wave import WARP

BARRIERS_PER_BLOCK = 16


def decode_arrive(context):
    read_id, read_count = (context.make_reader(name, U32) for name in context.operands)

    def execute(wave):
        barriers = wave.memory.barriers
        columns = wave.active_lanes, wave.select_active(read_id(wave)), wave.select_active(read_count(wave))
        for lane, barrier_id, thread_count in zip(
            *(column[::WARP].tolist() for column in columns), strict=True
        ):
            if (
                barrier_id >= BARRIERS_PER_BLOCK
                or thread_count % WARP
                or not 0 < thread_count <= wave.block_width
            ):
                raise BarrierError(f"invalid barrier {barrier_id} with a count of {thread_count} threads")
            key, warp = (lane // wave.block_width, barrier_id), lane // WARP
            arrivals = wave.named_barriers.setdefault(key, {})
            if warp in arrivals:
                raise BarrierError(
                    f"{wave.describe_lane(lane)} arrived twice at barrier {barrier_id} in one phase"
                )
            arrivals[warp] = barriers.release([warp])
            if context.has_modifier("blocking"):
                wave.blocked_warps[warp] = barrier_id
            if len(arrivals) * WARP == thread_count:
                del wave.named_barriers[key]
                waiters = [other for other in arrivals if wave.blocked_warps[other] == barrier_id]
                barriers.acquire(waiters, np.max(list(arrivals.values()), axis=0))
                wave.blocked_warps[waiters] = -1

    return execute


def decode_wait(context):
    context.find_ready_lanes = lambda wave, mask: mask & (wave.blocked_warps < 0).repeat(WARP)
    return lambda wave: None
