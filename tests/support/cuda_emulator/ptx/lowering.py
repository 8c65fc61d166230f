"""Rewrites compound instructions as simpler ones, and drops modifiers that cannot change a result."""

import itertools

from tests.support.cuda_emulator.ptx.parser import TYPES, Instruction


def lower_instructions(program):
    """Rewrite the code of `program` in place."""
    code, serials = [], itertools.count()
    for instruction in map(_drop_hints, program.code):
        if "f16x2" in instruction.modifiers:
            code += _split_float16_pair(instruction, program.registers, next(serials))
        elif _is_counted_barrier(instruction):
            code += [instruction._replace(modifiers=phase) for phase in [("arrive", "blocking"), ("wait",)]]
        else:
            code.append(instruction)
    program.code = code


def _drop_hints(instruction):
    """Drop cache hints. A cluster has one block here, so its shared memory is the block's."""
    modifiers = tuple(
        word.partition("::")[0] if word.startswith("shared::") else word
        for word in instruction.modifiers
        if not word.startswith(("L1::", "L2::"))
    )
    has_policy = "L2::cache_hint" in instruction.modifiers
    return instruction._replace(
        modifiers=modifiers, operands=instruction.operands[: -1 if has_policy else None]
    )


def _is_counted_barrier(instruction):
    is_barrier = instruction.op in ("bar", "barrier") and "sync" in instruction.modifiers
    return is_barrier and len(instruction.operands) == 2


def _split_float16_pair(instruction, registers, serial):
    """Apply the scalar instruction to each half. `cvt` puts its first source in the upper half."""
    target, *sources = instruction.operands
    modifiers = tuple("f16" if word == "f16x2" else word for word in instruction.modifiers)

    def declare_halves(name):
        halves = [f"{name}.{half}#{serial}" for half in ("low", "high")]
        registers.update(dict.fromkeys(halves, TYPES["b16"]))
        return halves

    def make_move(*operands):
        return Instruction("mov", ("b32",), operands, instruction.guard, instruction.text)

    if instruction.op == "cvt":
        columns = [sources[::-1]]
    else:
        columns = [declare_halves(f"source{index}") for index in range(len(sources))]
        yield from map(make_move, columns, sources)
    results = declare_halves("result")
    for operands in zip(results, *columns, strict=True):
        yield instruction._replace(modifiers=modifiers, operands=operands)
    yield make_move(target, results)
