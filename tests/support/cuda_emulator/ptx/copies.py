"""`cp.async`: copies from global to shared memory that complete as late as the PTX ISA allows.

The destination holds poison values from the copy's start until its own thread has waited for its group. Both
moments count as writes, so other threads need a barrier before the first and after the second.
"""

from typing import NamedTuple

import numpy as np

from tests.support.cuda_emulator.ptx.bulk_copies import decode_bulk_copy
from tests.support.cuda_emulator.ptx.decoding import U32, register_decoder
from tests.support.cuda_emulator.ptx.faults import make_poison_bytes
from tests.support.cuda_emulator.ptx.races import READ, WRITE
from tests.support.cuda_emulator.ptx.transfers import make_access_locator


class PendingCopy(NamedTuple):
    """Words in flight. Each array has one entry for each word."""

    region: object
    lanes: np.ndarray
    index: np.ndarray
    words: np.ndarray
    groups: np.ndarray  # how many its lane had committed before

    def select_words(self, mask):
        return PendingCopy(self.region, *(part[mask] for part in self[1:]))

    def write_words(self, wave, words):
        self.region.history.record_access(wave, WRITE, self.lanes, self.index, 4, words)
        self.region.view_as(U32)[self.index] = words


def _decode_copy(context):
    target, source, size = context.operands
    if size not in (("16",) if context.has_modifier("cg") else ("4", "8", "16")):
        raise context.make_unsupported_error()
    reads = make_access_locator(context, source, int(size), READ, "global", 4, may_broadcast=False)
    writes, word_offsets = (
        make_access_locator(context, target, int(size), WRITE, "shared", 4),
        np.arange(int(size) // 4),
    )

    def execute(wave):
        words = np.empty((len(wave.active_lanes), len(word_offsets)), U32)
        for region, selection, _, first in reads(wave):
            words[selection] = region.view_as(U32)[first[:, None] + word_offsets]
        for region, selection, lanes, first in writes(wave):
            lanes, index = lanes.repeat(len(word_offsets)), (first[:, None] + word_offsets).ravel()
            copy = PendingCopy(
                region, lanes, index, words[selection].ravel(), wave.committed_group_counts[lanes]
            )
            copy.write_words(wave, make_poison_bytes(4 * len(index)).view(U32))
            wave.pending_copies.append(copy)

    return execute


def _commit_group(wave):
    wave.committed_group_counts += wave.mask


def _wait_for_groups(wave, max_pending):
    """Complete all but each active lane's latest `pending` groups."""
    in_flight, wave.pending_copies = wave.pending_copies, []
    for copy in in_flight:
        is_complete = wave.mask[copy.lanes] & (
            copy.groups < wave.committed_group_counts[copy.lanes] - max_pending
        )
        if is_complete.any():
            completed, copy = copy.select_words(is_complete), copy.select_words(~is_complete)
            completed.write_words(wave, completed.words)
        if len(copy.lanes):
            wave.pending_copies.append(copy)


_BULK = "bulk bulk_group mbarrier::complete_tx::bytes prefetch L2 read"


@register_decoder("cp", f"async ca cg shared global commit_group wait_group wait_all {_BULK}")
def _decode_cp(context):
    if context.has_modifier("bulk"):
        return decode_bulk_copy(context)
    if context.has_modifier("wait_all"):
        return lambda wave: _wait_for_groups(wave, -1)
    if context.has_modifier("commit_group"):
        return _commit_group
    if context.has_modifier("wait_group"):
        return lambda wave: _wait_for_groups(wave, int(context.operands[0]))
    if len(context.operands) != 3:
        raise context.make_unsupported_error()
    return _decode_copy(context)
