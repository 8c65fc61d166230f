"""The emulator's `wgmma`, `mbarrier`, bulk copies and named barriers, on PTX written by hand."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import cuda_emulator
from tests.support.cuda_emulator.assembler import assemble
from tests.support.cuda_emulator.ptx import Kernel
from tests.support.cuda_emulator.snippets import make_module
from tests.support.cuda_emulator.test_matrices import to_fragments

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("skip_on_gpu")]

PRELUDE = """.shared .align 1024 .b8 tile[16384]; .shared .align 8 .b64 full; .shared .align 8 .b64 empty;
    .reg .b32 %r<4>, %a<4>, %base, %block; .reg .f32 %acc<8>; .reg .b64 %d<2>; .reg .pred %first, %q;
    mov.u32 %base, tile; mov.u32 %block, %ctaid.x; setp.eq.u32 %first, %t, 0;"""
ACCUMULATORS = "{" + ", ".join(f"%acc{i}" for i in range(8)) + "}"
BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
EXPECT_BYTES = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [full],"
FENCE, COMMIT, WAIT = (
    f"wgmma.{op};" for op in ("fence.sync.aligned", "commit_group.sync.aligned", "wait_group.sync.aligned 0")
)
B_OFFSET = 8192


def build_kernel(body, parameter_count):
    return Kernel(make_module(PRELUDE + body, parameter_count))


def format_wait(mbarrier, parity):
    return f"""{{ .reg .pred ready;
        RETRY: mbarrier.try_wait.parity.shared::cta.b64 ready, [{mbarrier}], {parity};
        @!ready bra RETRY; }}"""


LOAD_TILE = f"""@%first mbarrier.init.shared::cta.b64 [full], 1; bar.sync 0;
    @%first {EXPECT_BYTES} 16384; @%first {BULK_LOAD} [tile], [%p0], 16384, [full];
    {format_wait("full", 0)}"""


def pack_operand(matrix, swizzle_bytes):
    """The ISA's K-major layouts. The 16 columns are the last of a swizzled row."""
    image = np.zeros((len(matrix), max(swizzle_bytes, 32) // 16, 8), np.float16)
    image[:, -2:] = matrix.reshape(-1, 2, 8)
    if not swizzle_bytes:
        return image.reshape(-1, 8, 2, 8).transpose(0, 2, 1, 3).ravel()
    rows, pieces = np.arange(len(matrix))[:, None], np.arange(swizzle_bytes // 16)
    return image[rows, pieces ^ rows % 8 // (128 // swizzle_bytes)].ravel()


def format_multiply(
    swizzle_bytes=0, a_operand="%d0", scale="1", before=FENCE, after=COMMIT + WAIT, load=LOAD_TILE
):
    """Sets the accumulators to 1, multiplies the operands in %p0 or %p1, and stores the result to %p2."""
    pitch, mode = max(swizzle_bytes, 32), {0: 0, 128: 1, 64: 2, 32: 3}[swizzle_bytes]
    descriptor = mode << 62 | pitch // 2 << 32 | 8 << 16 | (pitch - 32) // 16
    return f"""{load} and.b32 %r0, %base, 0x3FFFF; shr.u32 %r0, %r0, 4; cvt.u64.u32 %d0, %r0;
        add.u64 %d0, %d0, {descriptor}; add.u64 %d1, %d0, {B_OFFSET // 16};
        mad.wide.u32 %p1, %t, 16, %p1; ld.global.nc.L1::no_allocate.v4.b32 {{%a0, %a1, %a2, %a3}}, [%p1];
        {" ".join(f"mov.f32 %acc{i}, 0f3F800000;" for i in range(8))} setp.eq.u32 %q, %block, 1; {before}
        wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {ACCUMULATORS}, {a_operand}, %d1, {scale}, 1, 1,
            {"0, 0" if a_operand == "%d0" else "0"}; {after}
        mad.wide.u32 %p2, %t, 32, %p2; mad.wide.u32 %p2, %block, 4096, %p2;
        st.global.v4.f32 [%p2], {{%acc0, %acc1, %acc2, %acc3}};
        st.global.v4.f32 [%p2+16], {{%acc4, %acc5, %acc6, %acc7}};"""


def split_into_fragments(matrix):
    return np.vstack([to_fragments(rows) for rows in matrix.reshape(4, 16, -1)])


def run_multiply(swizzle_bytes=0, threads=128, **options):
    """Each of two blocks' accumulators minus the product."""
    rng, image = np.random.default_rng(0), np.zeros((2, B_OFFSET // 2), np.float16)
    A, B = (rng.integers(-50, 50, (row_count, 16)) for row_count in (64, 16))
    for part, matrix in zip(image, (A, B), strict=True):
        packed = pack_operand(matrix, swizzle_bytes)
        part[: len(packed)] = packed
    result = np.empty((2, 128, 8), np.float32)
    kernel = build_kernel(format_multiply(swizzle_bytes, **options), 3)
    kernel.run(2, threads, image, split_into_fragments(np.float16(A)), result)
    return result - split_into_fragments(A @ B.T)


@pytest.mark.parametrize("a_operand", ["%d0", "{%a0, %a1, %a2, %a3}"])
@pytest.mark.parametrize("swizzle_bytes", [0, 32, 64, 128])
def test_wgmma_follows_the_layouts(swizzle_bytes, a_operand):
    assert_array_equal(run_multiply(swizzle_bytes, a_operand=a_operand), 1)


def test_wgmma_scale_d_is_an_immediate_or_a_predicate():
    assert_array_equal(run_multiply(scale="0"), 0)
    assert [np.unique(block).tolist() for block in run_multiply(scale="%q")] == [[0], [1]]


STORE_TO_TILE = "@%first st.shared.u32 [tile], 0;"
PROXY_FENCE = "fence.proxy.async.shared::cta;"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": COMMIT}, "before wgmma.wait_group"),
        ({"after": WAIT}, "before wgmma.wait_group"),
        ({"after": COMMIT + "wgmma.wait_group.sync.aligned 1;"}, "before wgmma.wait_group"),
        ({"a_operand": "{%a0, %a1, %a2, %a3}", "after": f"mov.b32 %a0, 0; {COMMIT} {WAIT}"}, "%a0.* before"),
        ({"before": ""}, "no wgmma.fence"),
        ({"before": FENCE + "mov.f32 %acc3, 0f00000000;"}, "no wgmma.fence after a write to %acc3"),
        ({"after": f"{COMMIT} bar.sync 0; @%first st.shared.u32 [tile+8192], 0; {WAIT}"}, "no barrier"),
        ({"load": f"{LOAD_TILE} {STORE_TO_TILE} bar.sync 0;"}, "no fence.proxy.async"),
        ({"load": f"{LOAD_TILE} {PROXY_FENCE} {STORE_TO_TILE} bar.sync 0;"}, "no fence.proxy.async"),
        ({"threads": 96}, "deadlock"),
    ],
)
def test_wgmma_misuse_faults(options, message):
    with pytest.raises(cuda_emulator.KernelError, match=message):
        run_multiply(**options)


def test_wgmma_reads_an_ordinary_store_after_a_proxy_fence():
    difference = run_multiply(load=f"{LOAD_TILE} {STORE_TO_TILE} {PROXY_FENCE} bar.sync 0;")
    assert np.unique(np.nonzero(difference != 1)[1]).tolist() == [0, 1, 2, 3]  # the threads that hold row 0


def test_the_assembler_reports_serialized_wgmma(tmp_path):
    def get_warnings(**options):
        return assemble(
            make_module(PRELUDE + format_multiply(**options), 3), "sm_90a", tmp_path
        ).performance_warnings

    second = f"wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {ACCUMULATORS}, %d0, %d1, 1, 1, 1, 0, 0;"
    assert get_warnings(after=second + COMMIT + WAIT) == ()
    (warning,) = get_warnings(after=f"st.global.f32 [%p0], %acc0; {second} {COMMIT} {WAIT}")
    assert "serialized" in warning
    (warning,) = get_warnings(after=f"{COMMIT} st.global.f32 [%p0], %acc0; {WAIT}")
    assert "wait_group is injected" in warning


RELEASE = "mbarrier.arrive.shared::cta.b64 _, [empty];"


def run_pipeline(producer_wait=None, consumer_wait=None, expected_bytes=256, releases=("", RELEASE)):
    """One producer thread streams five buffers of 64 words to two consumer warps, which each sum them."""
    producer_wait = format_wait("empty", "%r1") if producer_wait is None else producer_wait
    consumer_wait = format_wait("full", "%r1") if consumer_wait is None else consumer_wait
    repeat = "xor.b32 %r1, %r1, 1; add.u32 %r0, %r0, 1; setp.lt.u32 %q, %r0, 5; @%q bra"
    body = f"""@%first mbarrier.init.shared.b64 [full], 1; @%first mbarrier.init.shared.b64 [empty], 64;
        bar.sync 0; mov.u32 %r0, 0; @%first bra PRODUCER; setp.lt.u32 %q, %t, 32; @%q exit;
        mov.u32 %r1, 0; mov.u32 %r2, 0; and.b32 %r3, %t, 31; mad.lo.u32 %base, %r3, 8, %base;
    CONSUME: {consumer_wait} {releases[0]} ld.shared.u32 %r3, [%base]; add.u32 %r2, %r2, %r3; {releases[1]}
        {repeat} CONSUME;
        mad.lo.u32 %r3, %block, 96, %t; mad.wide.u32 %p1, %r3, 4, %p1; st.global.u32 [%p1], %r2; exit;
    PRODUCER: mov.u32 %r1, 1; mad.wide.u32 %p0, %block, 1280, %p0;
        cp.async.bulk.prefetch.L2.global [%p0], 1280;
    PRODUCE: {producer_wait} {EXPECT_BYTES} {expected_bytes}; {BULK_LOAD} [tile], [%p0], 256, [full];
        add.u64 %p0, %p0, 256; {repeat} PRODUCE;"""
    values, sums = np.arange(3 * 5 * 64, dtype=np.uint32).reshape(3, 5, 64), np.zeros((3, 96), np.uint32)
    build_kernel(body, 2).run(3, 96, values, sums)
    assert_array_equal(sums[:, 32:], np.tile(values[:, :, ::2].sum(axis=1), 2))


def test_a_warp_specialized_pipeline_runs():
    run_pipeline()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"expected_bytes": 512}, cuda_emulator.BarrierError, "deadlock.*try_wait"),
        ({"releases": ("", "")}, cuda_emulator.BarrierError, "deadlock"),
        ({"releases": (RELEASE, "")}, cuda_emulator.RaceError, "wrote .* read"),
        ({"consumer_wait": ""}, cuda_emulator.KernelError, None),
        ({"producer_wait": ""}, cuda_emulator.KernelError, None),
    ],
)
def test_a_broken_pipeline_faults(options, error, message):
    with pytest.raises(error, match=message):
        run_pipeline(**options)


@pytest.mark.parametrize(
    ("offset", "size", "message"), [(8, 16, "misaligned"), (0, 24, "24 bytes"), (16, 256, "bounds")]
)
def test_a_bulk_copy_checks_its_range(offset, size, message):
    body = f"mbarrier.init.shared.b64 [full], 1; {BULK_LOAD} [tile], [%p0+{offset}], {size}, [full];"
    with pytest.raises(cuda_emulator.MemoryAccessError, match=message):
        build_kernel(body, 1).run(1, 1, np.zeros(256, np.uint8))


def test_a_bulk_store_needs_a_fence_before_it_and_a_wait_after_it():
    def run_store(fence, wait):
        result = np.zeros(32, np.uint32)
        body = f"""mad.lo.u32 %r0, %t, 4, %base; st.shared.u32 [%r0], %t; {fence} bar.sync 0;
            @%first cp.async.bulk.global.shared::cta.bulk_group [%p0], [tile], 128;
            cp.async.bulk.commit_group; {wait}"""
        build_kernel(body, 1).run(1, 32, result)
        return result

    wait = "cp.async.bulk.wait_group.read 0;"
    assert_array_equal(run_store(PROXY_FENCE, wait), np.arange(32))
    with pytest.raises(cuda_emulator.RaceError, match="proxy"):
        run_store("", wait)
    with pytest.raises(cuda_emulator.KernelError, match="exited while a bulk copy"):
        run_store(PROXY_FENCE, "")


def pass_through_barrier(sender, receiver):
    """Warp 1 stores values, and warp 0 loads them. Warp 2 takes no part."""
    result = np.zeros(32, np.uint32)
    body = f"""setp.ge.u32 %q, %t, 64; @%q exit; and.b32 %r0, %t, 31; mad.lo.u32 %r0, %r0, 4, %base;
        setp.lt.u32 %q, %t, 32; @%q bra RECEIVE; {sender.format("st.shared.u32 [%r0], %t;")} exit;
    RECEIVE: {receiver} ld.shared.u32 %r1, [%r0]; mad.wide.u32 %p0, %t, 4, %p0; st.global.u32 [%p0], %r1;"""
    build_kernel(body, 1).run(2, 96, result)
    return result


def test_named_barriers_order_only_what_precedes_the_arrival():
    for operation in ("arrive", "sync"):
        assert_array_equal(
            pass_through_barrier(f"{{}} bar.{operation} 3, 64;", "bar.sync 3, 64;"), np.arange(32, 64)
        )
    with pytest.raises(cuda_emulator.RaceError):
        pass_through_barrier("bar.arrive 3, 64; {}", "bar.sync 3, 64;")
    for receiver in ("bar.sync 2, 64;", "bar.sync 3, 96;"):
        with pytest.raises(cuda_emulator.BarrierError):
            pass_through_barrier("{} bar.arrive 3, 96;", receiver)


def test_setmaxnreg_waits_for_registers_that_other_warps_release():
    def run_exchange(count):
        body = f"""setp.lt.u32 %q, %t, 256; @%q bra TAKE; setmaxnreg.dec.sync.aligned.u32 40; exit;
            TAKE: setmaxnreg.inc.sync.aligned.u32 {count}; red.global.add.u32 [%p0], 1;"""
        build_kernel(body, 1).run(2, 384, result := np.zeros(1, np.uint32), register_count=168)
        return result.item()

    assert run_exchange(232) == 512
    with pytest.raises(cuda_emulator.BarrierError, match="setmaxnreg"):
        run_exchange(240)
