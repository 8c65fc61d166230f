"""The warp-wide matrix instructions, laid out as in the PTX ISA's section on `mma` and `ldmatrix`.

The ISA promises single precision, and leaves the order, the rounding and subnormal inputs unspecified. GPUs
are known to align the terms of a sum to the largest and truncate the lower bits. The model here is a coarse
reading of both: four products at a time, no guard bit, every truncation downward, and subnormal inputs
taken as zero. It therefore exposes a bound that relies on rounding to nearest, or on errors that cancel.
"""

import numba
import numpy as np
from numba.extending import intrinsic

from tests.support.cuda_emulator.ptx.collectives import require_full_warp
from tests.support.cuda_emulator.ptx.decoding import U32, register_decoder
from tests.support.cuda_emulator.ptx.races import READ
from tests.support.cuda_emulator.ptx.rounding import flush_subnormals
from tests.support.cuda_emulator.ptx.transfers import make_access_locator
from tests.support.cuda_emulator.ptx.wave import WARP

PRODUCTS_PER_SUM, KEPT_BITS = 4, 24

_GROUP, _IN_GROUP = np.divmod(np.arange(WARP), 4)  # the ISA's groupID and threadID_in_group


def _make_layout(count, get_position):
    """The row and the column of each lane's `count` elements."""
    rows, columns = zip(*(get_position(i) for i in range(count)), strict=True)
    return np.stack(rows, 1), np.stack(columns, 1)


A_LAYOUT = _make_layout(
    8, lambda i: (_GROUP + 8 * (i not in (0, 1, 4, 5)), _IN_GROUP * 2 + (i & 1) + 8 * (i >= 4))
)
_B = _make_layout(4, lambda i: (_IN_GROUP * 2 + (i & 1) + 8 * (i >= 2), _GROUP))


def make_accumulator_layout(column_count):
    return _make_layout(
        column_count // 2, lambda i: (_GROUP + 8 * (i % 4 >= 2), i // 4 * 8 + _IN_GROUP * 2 + (i & 1))
    )


_C = make_accumulator_layout(8)


@intrinsic
def _floor_power_of_two(typing_context, value):
    """Clear a float64's sign and mantissa. Unlike `frexp`, this vectorizes."""

    def generate(context, builder, signature, args):
        exponent = context.get_constant(numba.uint64, 0x7FF << 52)
        return builder.bitcast(builder.and_(builder.bitcast(args[0], exponent.type), exponent), args[0].type)

    return value(value), generate


@numba.njit(cache=True, inline="always")
def _compute_grid(magnitude, min_grid):
    """The weight of the last of `KEPT_BITS` bits. It is finite even if `magnitude` is not."""
    grid = _floor_power_of_two(magnitude) * 2.0 ** (1 - KEPT_BITS)
    return min_grid if grid < min_grid else 2.0**200 if grid > 2.0**200 else grid


@numba.njit(cache=True, error_model="numpy")
def accumulate_products(a, b, c):
    """``c += a @ b`` for a stack of matrices. Truncated to one grid, the terms sum exactly in float64."""
    for warp, row in np.ndindex(c.shape[:2]):
        totals = c[warp, row]
        for k in range(0, a.shape[2], PRODUCTS_PER_SUM):
            a0, a1, a2, a3 = a[warp, row, k], a[warp, row, k + 1], a[warp, row, k + 2], a[warp, row, k + 3]
            b0, b1, b2, b3 = b[warp, k], b[warp, k + 1], b[warp, k + 2], b[warp, k + 3]
            for j in range(len(totals)):
                total, p0, p1, p2, p3 = totals[j], a0 * b0[j], a1 * b1[j], a2 * b2[j], a3 * b3[j]
                grid = _compute_grid(max(abs(total), abs(p0), abs(p1), abs(p2), abs(p3)), 2.0**-200)
                scale = 1 / grid
                units = np.floor(total * scale) + np.floor(p0 * scale) + np.floor(p1 * scale)
                units += np.floor(p2 * scale) + np.floor(p3 * scale)
                result_grid = _compute_grid(units, 1.0)
                totals[j] = np.floor(units / result_grid) * result_grid * grid


def gather_matrices(wave, sources, dtype, layout):
    """Each active warp's matrix, from its fragments."""
    elements = np.stack([wave.select_active(source(wave)) for source in sources], 1).view(dtype)
    rows, columns = layout
    matrices = np.empty((len(elements) // WARP, rows.max() + 1, columns.max() + 1))
    matrices[:, rows, columns] = flush_subnormals(elements).reshape(len(matrices), WARP, -1)
    return matrices


def scatter_matrices(wave, writes, matrices, layout):
    """The inverse of `gather_matrices`, for float32."""
    fragments = matrices[:, *layout].astype(np.float32).reshape(-1, len(writes))
    for write, values in zip(writes, fragments.T.copy(), strict=True):
        write(wave, wave.scatter_active(values))


@register_decoder("mma", "sync aligned m16n8k16 row col", "f")
def _decode_mma(context):
    if ".".join(context.modifiers) != "sync.aligned.m16n8k16.row.col.f32.f16.f16.f32":
        raise context.make_unsupported_error()
    require_full_warp(context)
    a, b, c = ([context.make_reader(name, U32) for name in names] for names in context.operands[1:])
    writes = [context.make_writer(name) for name in context.operands[0]]

    def execute(wave):
        totals = gather_matrices(wave, c, np.float32, _C)
        left, right = gather_matrices(wave, a, np.float16, A_LAYOUT), gather_matrices(wave, b, np.float16, _B)
        accumulate_products(left, right, totals)
        scatter_matrices(wave, writes, totals, _C)

    return execute


@register_decoder("ldmatrix", "sync aligned m8n8 x4 shared", "u")
def _decode_ldmatrix(context):
    """Lanes 8m to 8m + 7 name the rows of matrix m. Four lanes in a row receive each row's 16 bytes."""
    require_full_warp(context)
    targets, address = context.operands
    writes, accesses = (
        [context.make_writer(name) for name in targets],
        make_access_locator(context, address, 16, READ, "shared", 4),
    )

    def execute(wave):
        ((region, _, lanes, first),) = accesses(wave)
        # By warp, matrix and receiving lane.
        index = first.reshape(-1, 4, 8)[:, :, _GROUP] + _IN_GROUP
        for matrix, write in enumerate(writes):
            words = index[:, matrix].ravel()
            region.history.record_access(wave, READ, lanes, words, 4)
            write(wave, wave.scatter_active(region.view_as(U32).take(words)))

    return execute
