"""Decodes a program into basic blocks, orders them, and finds the registers live at each."""

from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from scipy.sparse import dok_array
from scipy.sparse.csgraph import connected_components

from tests.support.cuda_emulator.ptx import (  # noqa: F401
    collectives,
    copies,
    floats,
    integers,
    matrices,
    transfers,
    warpgroups,
)
from tests.support.cuda_emulator.ptx.decoding import PRED, DecodeContext


@dataclass(eq=False)
class BasicBlock:
    """Steps without a branch. Lanes continue at `taken` if `condition` holds, else to `next`."""

    steps: list = field(default_factory=list)  # (step, its PTX)
    find_ready_lanes: object = None
    condition: object = None
    taken: "BasicBlock | None" = None
    next: "BasicBlock | None" = None
    rank: int = 0
    live: int = 0
    writes: int = 0

    @property
    def successors(self):
        return [block for block in (self.taken, self.next) if block is not None]

    def add_register_uses(self, decoding):
        self.live |= decoding.reads & ~self.writes
        self.writes |= decoding.writes


def decode_program(program, addresses):
    """The program's first block."""
    labels = {step.operands[0]: BasicBlock() for step in program.code if step.op == "label"}
    labels[None] = BasicBlock()  # where `exit` leads
    blocks, bits = [BasicBlock()], {}

    def begin_block(block, falls_through=True):
        if falls_through:
            blocks[-1].next = block
        blocks.append(block)

    for instruction in program.code:
        decoding, block = DecodeContext(instruction, program, addresses, bits), blocks[-1]
        if instruction.op == "label":
            begin_block(labels[instruction.operands[0]])
        elif instruction.op in ("bra", "exit"):
            target = labels[instruction.operands[0] if instruction.op == "bra" else None]
            if instruction.guard:
                block.condition, block.taken = decoding.make_reader(instruction.guard, PRED), target
                block.add_register_uses(decoding)
            else:
                block.next = target
            begin_block(BasicBlock(), falls_through=bool(instruction.guard))
        else:
            step = decoding.decode_step()
            if decoding.find_ready_lanes:
                begin_block(BasicBlock(find_ready_lanes=decoding.find_ready_lanes))
            blocks[-1].steps.append((step, instruction.text))
            blocks[-1].add_register_uses(decoding)
    ordered = list(_sort_blocks([*blocks, labels[None]]))
    for rank, block in enumerate(ordered):
        block.rank = rank
    _propagate_liveness(ordered)
    return blocks[0]


def _sort_blocks(blocks, head=None):
    """`blocks` in topological order, with each loop, however nested, before what follows it.

    Running the earliest block first then reconverges diverged lanes as early as possible.
    """
    block_index = {block: i for i, block in enumerate(blocks)}
    edges = [
        (block_index[a], block_index[b])
        for a in blocks
        for b in a.successors
        if b in block_index and b is not head
    ]
    graph = dok_array((len(blocks), len(blocks)), dtype=bool)
    for edge in edges:
        graph[edge] = True
    count, component = connected_components(graph.tocsr(), connection="strong")
    predecessors, members = {i: set() for i in range(count)}, {i: [] for i in range(count)}
    for block, i in zip(blocks, component, strict=True):
        members[i].append(block)
    crossing_edges = [(a, b) for a, b in edges if component[a] != component[b]]
    for a, b in crossing_edges:
        predecessors[component[b]].add(component[a])
    entry_blocks = {blocks[b] for _, b in crossing_edges}
    for i in TopologicalSorter(predecessors).static_order():
        loop = members[i]
        if len(loop) == 1:
            yield loop[0]
        else:
            yield from _sort_blocks(loop, next((block for block in loop if block in entry_blocks), loop[0]))


def _propagate_liveness(blocks):
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            live = block.live
            for successor in block.successors:
                live |= successor.live & ~block.writes
            changed |= live != block.live
            block.live = live
