"""The state of the blocks that run together."""

import numpy as np

WARP, WARPGROUP = 32, 128


class Wave:
    """Registers and the set of active lanes.

    A register is an array with one element per lane, or a single element if all lanes agree. Such
    arrays are replaced and never changed, so registers can share them. Each block is padded to whole
    warps with lanes that never run.
    """

    def __init__(self, first_block, block_count, grid_size, thread_count):
        self.block_count = block_count
        self.block_width = -(-thread_count // WARP) * WARP
        self.lane_count = block_count * self.block_width
        self.lane = np.arange(self.lane_count)
        self.block, self.thread = np.divmod(self.lane, self.block_width)
        self.launched_mask = self.thread < thread_count
        self.first_block = first_block
        self.random = np.random.default_rng(first_block)
        self.registers = _make_special_registers(
            self.block + first_block, self.thread, grid_size, thread_count
        )
        self.parameters = self.memory = self.mask = self.traffic = None
        self.pending_copies, self.committed_group_counts = [], np.zeros(self.lane_count, int)  # see `copies`
        self.mbarriers = {}  # (shared variable, offset) -> MBarrier
        self.named_barriers = {}  # (block, barrier ID) -> {warp that has arrived: its vector clock}
        self.blocked_warps = np.full(self.lane_count // WARP, -1)  # the ID of the barrier at which each waits
        self.bulk_stores = self.wgmma_groups = None  # AsyncGroups
        self.unfenced = {
            None: self.launched_mask
        }  # register -> lanes that wrote it since wgmma.fence; None for any
        self.launch_registers, self.register_changes = None, np.zeros(self.lane_count, int)  # see setmaxnreg
        self.activate_lanes(self.launched_mask, 0)

    def activate_lanes(self, mask, preserved_bits):
        """Run the lanes in `mask`. `preserved_bits` marks the registers that are live in other lanes."""
        self.preserved_bits = preserved_bits
        if mask is not self.mask:
            self.mask, self._active = mask, None

    @property
    def active_lanes(self):
        """The indices of the active lanes."""
        if self._active is None:
            self._active = np.flatnonzero(self.mask)
        return self._active

    def select_active(self, values):
        """One value for each active lane."""
        if len(values) == 1:
            return values.repeat(len(self.active_lanes))
        return values if len(self.active_lanes) == self.lane_count else values[self.active_lanes]

    def scatter_active(self, active_values):
        """The inverse of `select_active`."""
        if len(active_values) in (1, self.lane_count):
            return active_values
        values = np.zeros(self.lane_count, active_values.dtype)
        values[self.active_lanes] = active_values
        return values

    def describe_lane(self, lane):
        return f"thread {self.thread[lane]} of block {self.first_block + self.block[lane]}"


def _make_special_registers(block, thread, grid_size, thread_count):
    values = {"%laneid": thread % WARP, "%warpid": thread // WARP, "WARP_SZ": WARP}
    for name, x, unused_axis_value in [
        ("tid", thread, 0),
        ("ctaid", block, 0),
        ("ntid", thread_count, 1),
        ("nctaid", grid_size, 1),
    ]:
        values |= {f"%{name}.x": x, f"%{name}.y": unused_axis_value, f"%{name}.z": unused_axis_value}
    bit = 1 << thread % WARP
    masks = {"eq": bit, "lt": bit - 1, "le": 2 * bit - 1, "gt": -2 * bit, "ge": -bit}
    values |= {f"%lanemask_{name}": mask for name, mask in masks.items()} | {"%dynamic_smem_size": 0}
    return {name: np.atleast_1d(value).astype(np.uint32) for name, value in values.items()}


SPECIAL_REGISTERS = frozenset(Wave(0, 1, 1, 1).registers)
