"""Fuses products into sums wherever ptxas is allowed to.

A `mul` and an `add` or `sub` that name no rounding mode may become one `fma`. Always fusing exposes
a kernel whose result depends on their being rounded apart.
"""

from collections import Counter

from tests.support.cuda_emulator.ptx.parser import TYPES, Instruction

_UNROUNDED = {("f32",), ("f64",)}


def fuse_multiply_adds(program):
    """Rewrite the code of `program` in place."""
    code = program.code
    writes = Counter(
        instruction.operands[0]
        for instruction in code
        if instruction.operands and isinstance(instruction.operands[0], str)
    )
    products = {
        instruction.operands[0]
        for instruction in code
        if instruction.op == "mul" and instruction.modifiers in _UNROUNDED and not instruction.guard
        if writes[instruction.operands[0]] == 1
    }
    fused = products & {
        name for instruction in code if _is_sum(instruction) for name in instruction.operands[1:]
    }
    program.code = []
    for instruction in code:
        if instruction.op == "mul" and instruction.operands[0] in fused:
            program.code += _save_factors(instruction, program.registers)
        elif _is_sum(instruction) and fused.intersection(instruction.operands[1:]):
            program.code += _rewrite_as_fma(instruction, fused, program.registers)
        else:
            program.code.append(instruction)


def _is_sum(instruction):
    return instruction.op in ("add", "sub") and instruction.modifiers in _UNROUNDED


def _save_factors(instruction, registers):
    """The factors' registers may be overwritten before the sum, so copy them."""
    product, *factors = instruction.operands
    for side, factor in zip("ab", factors, strict=True):
        registers[f"{product}.{side}"] = TYPES[instruction.modifiers[0]]
        yield Instruction("mov", instruction.modifiers, (f"{product}.{side}", factor), text=instruction.text)
    yield instruction


def _rewrite_as_fma(instruction, fused, registers):
    target, left, right = instruction.operands
    product, addend = (left, right) if left in fused else (right, left)
    terms = [f"{product}.a", f"{product}.b", addend]
    if instruction.op == "sub":
        negated_index, negated = 2 if left in fused else 0, f"{target}.negated"
        registers[negated] = TYPES[instruction.modifiers[0]]
        yield Instruction(
            "neg", instruction.modifiers, (negated, terms[negated_index]), text=instruction.text
        )
        terms[negated_index] = negated
    yield instruction._replace(op="fma", modifiers=("rn", *instruction.modifiers), operands=(target, *terms))
