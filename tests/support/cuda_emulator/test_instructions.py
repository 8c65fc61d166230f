"""Single PTX instructions against exact arithmetic in Python."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import cuda_emulator
from tests.support.cuda_emulator.assembler import assemble
from tests.support.cuda_emulator.ptx import Kernel
from tests.support.cuda_emulator.ptx.parser import TYPES
from tests.support.cuda_emulator.snippets import make_module

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("skip_on_gpu")]


def execute_ptx(code, result, *operands):
    """Run `code` on the registers %x1, %x2... holding `operands`, and return %x0 of type `result`."""
    arrays = [np.empty(len(operands[0]), TYPES[result]), *map(np.ascontiguousarray, operands)]
    body = ".reg .pred %q; .reg .b32 %w; .reg .f64 %d;"
    for i, array in enumerate(arrays):
        bits = f"b{8 * array.itemsize}"
        body += f".reg .{bits} %x{i}; mad.wide.u32 %p{i}, %t, {array.itemsize}, %p{i};"
        body += f"ld.global.{bits} %x{i}, [%p{i}];"
    body += f"{code}; st.global.{result} [%p0], %x0;"
    Kernel(make_module(body, len(arrays))).run(1, len(arrays[0]), *arrays)
    return arrays[0]


def execute_instruction(opcode, result, *operands):
    return execute_ptx(
        f"{opcode} " + ", ".join(f"%x{i}" for i in range(len(operands) + 1)), result, *operands
    )


def round_fraction(exact, dtype, mode):
    """The float that a fraction rounds to, by search among the neighbors of an estimate."""
    estimate = dtype.type(float(exact))
    candidates = [
        np.nextafter(estimate, dtype.type(-np.inf)),
        estimate,
        np.nextafter(estimate, dtype.type(np.inf)),
    ]
    below = max(value for value in candidates if Fraction(float(value)) <= exact)
    above = min(value for value in candidates if Fraction(float(value)) >= exact)
    if mode == "rn":
        return min(
            below, above, key=lambda v: (abs(Fraction(float(v)) - exact), v.view(f"u{v.itemsize}") % 2)
        )
    return below if mode == "rm" or (mode == "rz" and exact > 0) else above


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_arithmetic_is_correctly_rounded(rng, kind, mode):
    dtype = TYPES[kind]
    a, b, c = rng.normal(size=(3, 60)).astype(dtype)
    c[:20] = -(a * b)[:20]
    # Just short of a tie, which rounding first to a wider type would turn into one.
    eps = np.finfo(dtype).eps
    a[20], b[20], c[20] = 1 + eps, (1 - eps) * eps / 2, 1 + eps
    for op, exact, operands in [
        ("fma", lambda a, b, c: a * b + c, (a, b, c)),
        ("add", lambda a, b: a + b, (a, b)),
        ("mul", lambda a, b: a * b, (a, b)),
        ("div", lambda a, b: a / b, (a, b)),
    ]:
        rows = np.transpose(operands).tolist()
        expected = [round_fraction(exact(*map(Fraction, row)), dtype, mode) for row in rows]
        assert_array_equal(execute_instruction(f"{op}.{mode}.{kind}", kind, *operands), expected)


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
def test_conversions_to_float_are_correctly_rounded(rng, mode):
    integers = rng.integers(-(2**63), 2**63, 50)
    for to, source, values in [
        ("f32", "f64", rng.normal(size=50)),
        ("f32", "s64", integers),
        ("f64", "s64", integers),
    ]:
        expected = [round_fraction(Fraction(value), TYPES[to], mode) for value in values.tolist()]
        assert_array_equal(execute_instruction(f"cvt.{mode}.{to}.{source}", to, values), expected)


def test_directed_square_roots_bracket_the_root():
    values = np.array([2.0, 3.0, 4.0])
    low, high = (execute_instruction(f"sqrt.{mode}.f64", "f64", values) for mode in ("rm", "rp"))
    assert all(Fraction(a) ** 2 <= v <= Fraction(b) ** 2 for a, v, b in zip(low, values, high, strict=True))
    assert_array_equal(high - low, np.spacing(low) * [1, 1, 0])


@pytest.mark.parametrize(
    ("mode", "expected"), [("rni", [2, -2, 4]), ("rzi", [2, -1, 3]), ("rmi", [2, -2, 3]), ("rpi", [3, -1, 4])]
)
def test_conversions_to_integer_round_and_saturate(mode, expected):
    values = np.array([2.5, -1.5, 3.5, 1e30, -np.inf, np.nan], np.float32)
    assert execute_instruction(f"cvt.{mode}.s32.f32", "s32", values).tolist() == [
        *expected,
        2**31 - 1,
        -(2**31),
        0,
    ]
    assert execute_instruction(f"cvt.{mode}.u64.f32", "u64", values)[3:5].tolist() == [2**64 - 1, 0]


@pytest.mark.parametrize("kind", ["s32", "u32", "s64", "u64"])
def test_integer_instructions_match_python(rng, kind):
    dtype, bits = TYPES[kind], int(kind[1:])
    a, b = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 100), dtype)
    b[:50] = b[:50] >> bits // 2 | 1
    count = rng.integers(0, bits + 8, 100, np.uint32)
    for opcode, exact, operands in [
        (f"mul.lo.{kind}", lambda a, b: a * b, (a, b)),
        (f"mul.hi.{kind}", lambda a, b: a * b >> bits, (a, b)),
        (f"div.{kind}", lambda a, b: int(Fraction(a, b)), (a, b)),
        (f"rem.{kind}", lambda a, b: a - b * int(Fraction(a, b)), (a, b)),
        (f"shr.{kind}", lambda a, n: a >> n, (a, count)),
        (f"shl.b{bits}", lambda a, n: a << n, (a, count)),
        (f"brev.b{bits}", lambda a: int(f"{a % 2**bits:0{bits}b}"[::-1], 2), (a,)),
    ]:
        expected = [value % 2**bits for value in map(exact, *(x.tolist() for x in operands))]
        assert execute_instruction(opcode, f"u{bits}", *operands).tolist() == expected, opcode


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("clz.b32", [0x00F00000], 8),
        ("popc.b32", [0xF0F1], 9),
        ("bfind.u32", [0x90], 7),
        ("bfind.shiftamt.u32", [0], 0xFFFFFFFF),
        ("bfe.u32", [0xABCD, 4, 8], 0xBC),
        ("bfe.s32", [0xABCD, 4, 8], 0xFFFFFFBC),
        ("bfi.b32", [0xF12, 0xABCD, 4, 8], 0xA12D),
        ("prmt.b32", [0x33221180, 0x77665544, 0x8742], 0xFF774422),
        ("lop3.b32", [0b1100, 0b1010, 0b0110, 0xF0 & 0xCC ^ 0xAA], 0b1110),
        ("shf.l.wrap.b32", [0x80000000, 1, 33], 3),
        ("shf.r.clamp.b32", [1, 2, 40], 2),
        ("cvt.s32.s8", [0x180], 0xFFFFFF80),
        ("cvt.sat.u8.s32", [300], 255),
    ],
)
def test_bit_instructions(opcode, operands, expected):
    assert execute_instruction(opcode, "u32", *np.array(operands, np.uint32)[:, None]).item() == expected


def test_nan_in_comparisons_and_extremes():
    a, b = np.array([1, np.nan, 2, 0.0]), np.array([2, 1, 2, -0.0])
    for test, expected in [
        ("lt", [1, 0, 0, 0]),
        ("ltu", [1, 1, 0, 0]),
        ("ne", [1, 0, 0, 0]),
        ("equ", [0, 1, 1, 1]),
    ]:
        assert (
            execute_ptx(f"setp.{test}.f64 %q, %x1, %x2; selp.u32 %x0, 1, 0, %q", "u32", a, b).tolist()
            == expected
        )
    assert execute_instruction("min.f64", "f64", a, b).tobytes() == np.array([1, 1, 2, -0.0]).tobytes()


@pytest.mark.parametrize(("tail", "sign"), [("%d, %x3", 1), ("%x3, %d", -1)])
def test_only_a_product_with_no_rounding_mode_is_fused(rng, tail, sign):
    a, b = rng.normal(size=(2, 50))
    unfused, fused = (
        execute_ptx(f"{mul} %d, %x1, %x2; sub.f64 %x0, {tail}", "f64", a, b, a * b)
        for mul in ("mul.rn.f64", "mul.f64")
    )
    assert not unfused.any()
    errors = [float(Fraction(x) * Fraction(y) - Fraction(x * y)) for x, y in zip(a, b, strict=True)]
    assert_array_equal(sign * fused, errors)


def test_guarded_instructions_and_barrier_reductions():
    values = np.arange(40, dtype=np.uint32)
    code = "setp.lt.u32 %q, %x1, 7; bar.red.popc.u32 %x0, 0, %q; @!%q add.u32 %x0, %x0, %x1"
    assert_array_equal(execute_ptx(code, "u32", values), np.where(values < 7, 7, values + 7))


@pytest.mark.parametrize("group_size", [32, 8])
def test_warp_reductions_and_matches_respect_the_member_mask(rng, group_size):
    values, lanes = rng.integers(-3, 4, 64, np.int32), np.arange(64) % 32
    members = ((2**group_size - 1) << lanes // group_size * group_size).astype(np.uint32)
    groups = values.reshape(-1, group_size)
    for opcode, expected in [
        ("add.s32", groups.sum(axis=1)),
        ("min.s32", groups.min(axis=1)),
        ("max.u32", groups.view(np.uint32).max(axis=1).view(np.int32)),
        ("and.b32", np.bitwise_and.reduce(groups, axis=1)),
    ]:
        assert_array_equal(
            execute_instruction(f"redux.sync.{opcode}", "s32", values, members), expected.repeat(group_size)
        )
    equal = (groups[:, :, None] == groups[:, None, :]) << lanes.reshape(-1, 1, group_size)
    assert_array_equal(
        execute_instruction("match.any.sync.b32", "u32", values, members), equal.sum(axis=2).ravel()
    )
    elected = execute_ptx("elect.sync _|%q, %x1; selp.u32 %x0, 1, 0, %q", "u32", members)
    assert_array_equal(elected, lanes % group_size == 0)


def test_packed_float16_instructions(rng):
    a, b, c = rng.normal(size=(3, 50, 2)).astype(np.float16)
    words = [pairs.view(np.uint32).ravel() for pairs in (a, b, c)]
    floats = rng.normal(size=(2, 50)).astype("f4")
    for opcode, operands, expected in [
        ("sub.rn.f16x2", words[:2], a - b),
        ("max.f16x2", words[:2], np.maximum(a, b)),
        ("fma.rn.f16x2", words, np.float16(np.float64(a) * b + c)),
        ("cvt.rn.f16x2.f32", floats, np.float16(floats[::-1].T)),
    ]:
        assert_array_equal(execute_instruction(opcode, "u32", *operands).view(np.float16), expected.ravel())


@pytest.mark.parametrize("kind", ["f64", "u64"])
def test_wide_atomics_in_shared_and_global_memory(kind):
    code = f""".shared .align 8 .b64 total; st.shared.b64 [total], 0; bar.sync 0;
        red.shared.add.{kind} [total], %x1; bar.sync 0; ld.shared.b64 %x0, [total];
        st.global.b64 [%p0], %x1; atom.relaxed.gpu.global.add.{kind} %x1, [%p0], %x0; ld.b64 %x0, [%p0]"""
    values = np.arange(40, dtype=TYPES[kind]) + 2**40
    assert_array_equal(execute_ptx(code, kind, values), values + values.sum())


def test_vector_accesses_must_be_aligned():
    swap = ".reg .f32 %a, %b; ld.global.v2.f32 {%a, %b}, [%p0]; st.global.v2.f32 [%p0], {%b, %a};"
    kernel, values = Kernel(make_module(swap, 1)), np.arange(4, dtype=np.float32)
    kernel.run(1, 1, values[2:])
    assert values.tolist() == [0, 1, 3, 2]
    with pytest.raises(cuda_emulator.MemoryAccessError, match="misaligned"):
        kernel.run(1, 1, values[1:])


def test_one_instruction_can_reach_several_arrays():
    body = """.reg .pred %q; .reg .u32 %v; setp.lt.u32 %q, %t, 3; selp.u64 %p2, %p0, %p1, %q;
        ld.u32 %v, [%p2]; red.add.u32 [%p2+4], %v;"""
    first, second = np.array([[10, 0], [1, 0]], np.uint32)
    Kernel(make_module(body, 2)).run(1, 8, first, second)
    assert (first[1], second[1]) == (30, 5)


@pytest.mark.parametrize(
    "code", ["sad.u32 %t, %t, %t, %t;", "add.sat.s32 %t, %t, %t;", "mov.u32 %t, %clock;"]
)
def test_unknown_instructions_raise(code):
    with pytest.raises(NotImplementedError, match=code):
        Kernel(make_module(code))


def test_ptxas_rejects_instructions_missing_from_sm_75(tmp_path):
    ptx = make_module("redux.sync.add.u32 %t, %t, -1;")
    assert assemble(ptx, "sm_90", tmp_path).registers > 0
    with pytest.raises(cuda_emulator.AssemblyError, match="sm_80"):
        assemble(ptx, "sm_75", tmp_path)
