"""The emulator's `mma`, `ldmatrix` and `cp.async`, and its counts of traffic, on PTX written by hand."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import cuda_emulator
from tests.support.cuda_emulator.ptx import Kernel, Traffic
from tests.support.cuda_emulator.snippets import make_module

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("skip_on_gpu")]

PRELUDE = """.shared .align 128 .b8 tile[4096]; .reg .b32 %r<12>; .reg .f32 %f<4>; .reg .pred %q;
    mov.u32 %r8, tile; mad.lo.u32 %r9, %t, 16, %r8;"""
MMA = """mad.wide.u32 %p0, %t, 16, %p0; mad.wide.u32 %p1, %t, 8, %p1; mad.wide.u32 %p2, %t, 16, %p2;
    ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%p0]; ld.global.v2.b32 {%r4, %r5}, [%p1];
    ld.global.v4.f32 {%f0, %f1, %f2, %f3}, [%p2];
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
        {%f0, %f1, %f2, %f3}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%f0, %f1, %f2, %f3};
    st.global.v4.f32 [%p2], {%f0, %f1, %f2, %f3};"""
COPY = "mad.wide.u32 %p0, %t, 16, %p0; cp.async.cg.shared.global [%r9], [%p0], 16;"
COMMIT = "cp.async.commit_group;"


def run_snippet(body, *arrays, threads=32):
    traffic = Traffic()
    Kernel(make_module(PRELUDE + body, len(arrays))).run(1, threads, *arrays, traffic=traffic)
    return traffic


def to_fragments(matrix):
    """As the ISA draws them: 8 x 8 blocks down and then across, each distributed in pairs, row by row."""
    down, across = (range(0, extent, 8) for extent in matrix.shape)
    return np.hstack([matrix[r : r + 8, c : c + 8].reshape(32, 2) for c in across for r in down])


def run_mma(A, B, C, threads=32):
    totals = to_fragments(np.float32(C))
    run_snippet(MMA, to_fragments(np.float16(A)), to_fragments(np.float16(B).T), totals, threads=threads)
    return totals


def test_mma_follows_the_fragment_layouts():
    A, B, C = (np.random.default_rng(0).integers(-50, 50, shape) for shape in [(16, 16), (16, 8), (16, 8)])
    assert_array_equal(run_mma(A, B, C), to_fragments(A @ B + C))


@pytest.mark.parametrize(("term", "lost"), [(0.999, 15.98), (-0.001, 15.98)])
def test_mma_truncates_each_product_at_the_last_bit_of_the_sum(term, lost):
    start = 1.5 * 2**23
    result = run_mma(np.full((16, 16), term), np.ones((16, 8)), np.full((16, 8), start))
    assert start + 16 * term - result.astype(float) == pytest.approx(lost, abs=0.01)


def test_mma_drops_subnormals_and_needs_a_whole_warp():
    A, B, C = np.full((16, 16), 2.0**-15), np.ones((16, 8)), np.zeros((16, 8))
    assert not run_mma(A, B, C).any()
    with pytest.raises(cuda_emulator.BarrierError):
        run_mma(A, B, C, threads=31)


@pytest.mark.parametrize(("pitch", "conflicts"), [(16, 0), (32, 4), (128, 28)])
def test_ldmatrix_distributes_the_addressed_rows(pitch, conflicts):
    rows, out = np.arange(256, dtype=np.uint16).reshape(32, 8), np.empty((32, 8), np.uint16)
    traffic = run_snippet(
        f"""mad.lo.u32 %r9, %t, {pitch}, %r8; {COPY} {COMMIT} cp.async.wait_group 0; bar.sync 0;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r0, %r1, %r2, %r3}}, [%r9];
        mad.wide.u32 %p1, %t, 16, %p1; st.global.v4.b32 [%p1], {{%r0, %r1, %r2, %r3}};""",
        rows,
        out,
    )
    assert_array_equal(out, to_fragments(rows))
    assert traffic.bank_conflicts == 2 * conflicts  # as many in the copy


def copy_and_read(between, partner=0):
    values, out = np.arange(128, dtype=np.uint32), np.empty(32, np.uint32)
    read = f"xor.b32 %r9, %r9, {16 * partner}; ld.shared.u32 %r0, [%r9];"
    run_snippet(
        f"{COPY} {between} {read} mad.wide.u32 %p1, %t, 4, %p1; st.global.u32 [%p1], %r0;", values, out
    )
    return (out == values[::4][np.arange(32) ^ partner]).all()


@pytest.mark.parametrize(
    ("between", "is_visible"),
    [
        (f"{COMMIT} cp.async.wait_group 0;", True),
        (f"{COMMIT} {COMMIT} cp.async.wait_group 1;", True),
        (f"{COMMIT} cp.async.wait_group 1;", False),
        ("cp.async.wait_group 0;", False),
        (f"{COMMIT} bar.sync 0;", False),
    ],
)
def test_a_copy_completes_only_when_its_group_is_awaited(between, is_visible):
    assert copy_and_read(between) == is_visible


def test_another_thread_s_copy_needs_a_barrier_after_the_wait():
    assert copy_and_read(f"{COMMIT} cp.async.wait_group 0; bar.sync 0;", partner=1)
    with pytest.raises(cuda_emulator.RaceError):
        copy_and_read(f"{COMMIT} bar.sync 0; cp.async.wait_group 0;", partner=1)


@pytest.mark.parametrize(
    ("stride", "skew", "sectors", "min_sectors"),
    [(4, 0, 4, 4), (4, 1, 5, 4), (8, 0, 8, 4), (64, 0, 32, 4), (0, 0, 1, 1)],
)
def test_sectors_are_counted_for_each_warp(stride, skew, sectors, min_sectors):
    load = f"mad.wide.u32 %p0, %t, {stride}, %p0; ld.global.u32 %r0, [%p0];"
    traffic = run_snippet(load, np.zeros(1025, np.uint32)[skew:], threads=64)
    assert (traffic.sectors, traffic.min_sectors) == (2 * sectors, 2 * min_sectors)


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (4, 0), (8, 1), (12, 0), (128, 31)])
def test_bank_conflicts_are_counted(stride, conflicts):
    assert (
        run_snippet(f"mad.lo.u32 %r9, %t, {stride}, %r8; ld.shared.u32 %r0, [%r9];").bank_conflicts
        == conflicts
    )
