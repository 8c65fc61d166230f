"""Turns an instruction into a step, which is a function of the `Wave`."""

import numpy as np

from tests.support.cuda_emulator.ptx.faults import KernelError, make_poison_bytes
from tests.support.cuda_emulator.ptx.parser import TYPES, parse_literal
from tests.support.cuda_emulator.ptx.wave import SPECIAL_REGISTERS

PRED, U32, U64 = TYPES["pred"], TYPES["u32"], TYPES["u64"]
DECODERS = {}


def register_decoder(ops, modifiers="", kinds="biuf"):
    """Register a decoder for `ops` on types of these NumPy kinds. Any other modifier is rejected."""

    def register_for_ops(decoder):
        for op in ops.split():
            for kind in kinds:
                DECODERS[op, kind] = decoder, frozenset(modifiers.split())
        return decoder

    return register_for_ops


def get_unsigned_dtype(dtype):
    return TYPES[f"u{8 * dtype.itemsize}"]


def resize_bits(values, dtype):
    """The low bits of `values`, or their extension, seen as `dtype`."""
    if values.itemsize != dtype.itemsize:
        if values.dtype.kind == "f":
            values = values.view(get_unsigned_dtype(values.dtype))
        values = values.astype(get_unsigned_dtype(dtype))
    return values.view(dtype)


class DecodeContext:
    """One instruction being decoded, with bit masks of the registers that it reads and writes."""

    def __init__(self, instruction, program, addresses, bits):
        self.op, self.modifiers, self.operands, self.guard, self.text = instruction
        self.types = [TYPES[word] for word in self.modifiers if word in TYPES]
        self.dtype = self.types[-1] if self.types else U32
        self.program, self._addresses, self._bits = program, addresses, bits
        self.reads = self.writes = 0
        # For an instruction that waits for other threads: (wave, lanes here) -> lanes that may proceed.
        self.find_ready_lanes = None

    def decode_step(self):
        decoder, allowed = DECODERS.get((self.op, self.dtype.kind), (None, ()))
        if decoder is None or any(word not in allowed and word not in TYPES for word in self.modifiers):
            raise self.make_unsupported_error()
        step = decoder(self)
        if self.guard is None:
            return step
        if self.find_ready_lanes:
            raise self.make_unsupported_error()
        self.reads |= self.writes  # lanes that skip it keep what they had
        return _add_guard(step, self.make_reader(self.guard, PRED))

    def make_unsupported_error(self):
        return NotImplementedError(f"PTX instruction: {self.text}")

    def has_modifier(self, modifier):
        return modifier in self.modifiers

    def find_modifier(self, options, default=None):
        """The modifier that is one of `options`."""
        return next((word for word in self.modifiers if word in options), default)

    def _get_register_bit(self, name):
        return self._bits.setdefault(name, 1 << len(self._bits))

    def make_reader(self, name, dtype):
        """A function of the wave that gives the operand's value in every lane."""
        if name[0] == "!":
            read_predicate = self.make_reader(name[1:], dtype)
            return lambda wave: ~read_predicate(wave)
        if name in self.program.registers or name in SPECIAL_REGISTERS:
            self.reads |= self._get_register_bit(name)
            undefined = np.array([True]) if dtype == PRED else make_poison_bytes(dtype.itemsize).view(dtype)

            def read_register(wave):
                values = wave.registers.get(name, undefined)
                return values if values.dtype is dtype else resize_bits(values, dtype)

            return self._check_wgmma_hazards(name, read_register, is_write=False)
        if name in self._addresses:
            name = str(self._addresses[name])
        if name[0] not in "-0123456789":
            raise self.make_unsupported_error()
        constant = parse_literal(name, dtype)
        return lambda wave: constant

    def make_writer(self, name):
        """A function of the wave and values that sets the register in the active lanes."""
        if name == "_":
            return lambda wave, values: None
        dtype, bit = self.program.registers[name], self._get_register_bit(name)
        self.writes |= bit

        def write_register(wave, values):
            if values.itemsize != dtype.itemsize:
                values = resize_bits(values, dtype)
            if wave.preserved_bits & bit and name in wave.registers:
                values = np.where(wave.mask, values, wave.registers[name].view(values.dtype))
            wave.registers[name] = values

        return self._check_wgmma_hazards(name, write_register, is_write=True)

    def _check_wgmma_hazards(self, name, access, is_write):
        """Wrap `access` so that it faults while a wgmma is using the register."""
        if self.op == "wgmma" or name not in self.program.wgmma_registers:
            return access

        def access_checked(wave, *values):
            for operation in wave.wgmma_groups.pending:
                if name in operation.registers and (operation.mask & wave.mask).any():
                    raise KernelError(f"{name} is accessed before wgmma.wait_group")
            if is_write:
                wave.unfenced[name] = wave.unfenced.get(name, False) | wave.mask
            return access(wave, *values)

        return access_checked

    def make_elementwise_step(self, function, *dtypes):
        """The step ``first operand = function(*other operands)``, read as `dtypes` or the op's type."""
        target, *names = self.operands
        dtypes = dtypes or [self.dtype] * len(names)
        if len(dtypes) != len(names) or not all(isinstance(name, str) for name in self.operands):
            raise self.make_unsupported_error()
        sources = [self.make_reader(name, dtype) for name, dtype in zip(names, dtypes, strict=True)]
        write_register = self.make_writer(target)
        return lambda wave: write_register(wave, function(*[source(wave) for source in sources]))


def _add_guard(step, guard):
    def execute_guarded(wave):
        mask, preserved_bits = wave.mask, wave.preserved_bits
        wave.activate_lanes(mask & guard(wave), -1)
        if wave.mask.any():
            step(wave)
        wave.activate_lanes(mask, preserved_bits)

    return execute_guarded
