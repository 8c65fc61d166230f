"""Decides whether tensor cores can give a distance matrix its promised accuracy, and if so fills it."""

import math

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances import compiled, cuda_float16
from gpuclust._distances.cuda_mma_tiles import choose_tile
from gpuclust._distances.filter import DistanceFilter
from gpuclust_kernels.distances import cuda_center_distances, cuda_mma_pairwise
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE
from gpuclust_kernels.distances.cuda_mma_split_packing import bound_product_error, pack_split
from gpuclust_kernels.distances.cuda_pairwise import MAX_LOW_DIM_COLUMNS
from gpuclust_kernels.runtime.profiling import mark_phase

MIN_SIDE, MIN_PRODUCTS = 256, 4e9  # below either, packing and its read-backs cost more than they save
# Up to here the float32 sum of a flagged pair is accurate enough: for a squared distance, and for its root.
MAX_COLUMNS = {False: 1024, True: 2048}
MAX_FLAGGED_FRACTION = 0.25  # a flagged pair costs about four of the plain tile's
PACKED_BYTES_PER_VALUE = 12  # three float16 values, also as the image for `wgmma`
# The promised 1e-5, less the rounding of the root. It is shared between the product and the rows' moves.
PRODUCT_TOLERANCE, MOVE_TOLERANCE = 8e-6, 1.5e-6


def _should_use_tensor_cores(distance_filter: DistanceFilter, Y: Rows, takes_root: bool) -> bool:
    row_count, width = distance_filter.X.values.shape
    if not MAX_LOW_DIM_COLUMNS < width <= MAX_COLUMNS[takes_root] or distance_filter.get_accurate_range() != (
        0,
        math.inf,
    ):
        return False
    if min(row_count, len(Y)) < MIN_SIDE or row_count * Y.values.size < MIN_PRODUCTS:
        return False
    packed_bytes = (PACKED_BYTES_PER_VALUE + 4) * (width + 32) * (1 + len(Y) / row_count)
    return cuda_float16.can_use_tensor_cores(distance_filter, math.ceil(packed_bytes + len(Y) / 8))


@mark_phase("distance product")
def try_fill_from_product(distance_filter: DistanceFilter, Y: Rows, out: Array) -> bool:
    """Return whether `out` was filled with the distances from `distance_filter.X` to `Y`."""
    backend, xp, width = distance_filter.backend, distance_filter.backend.xp, Y.values.shape[1]
    is_angular, takes_root = distance_filter.metric.is_angular, distance_filter.metric.name == "euclidean"
    if not _should_use_tensor_cores(distance_filter, Y, takes_root):
        return False
    pairs = distance_filter.make_operands(distance_filter.preprocess_rows(distance_filter.X)[0], Y)
    packer = cuda_float16.Float16Packer(distance_filter)
    tile, unit = choose_tile(xp, 3 * -(-width // 32) * 32, cuda_mma_pairwise.STAGING_BYTES), 1 / packer.scale
    rows = pack_split(pairs.x_points, packer.origin, packer.scale, False, False)
    others = pack_split(pairs.y_points, packer.origin, packer.scale, True, tile.pipeline is not None)
    low_ratio, rounding_ratio = backend.to_host(xp.maximum(rows.packed.maxima, others.packed.maxima)).tolist()
    relative, absolute = bound_product_error(width, low_ratio, rounding_ratio)

    if is_angular:
        # Unit rows, an absolute tolerance on half the square, and only equal rows need their exact zero.
        move = (
            unit * float(xp.maximum(rows.packed.abs_errors.max(), others.packed.abs_errors.max())) + 2.0**-24
        )
        if relative + 4 * move > PRODUCT_TOLERANCE + MOVE_TOLERANCE:
            return False
        per_square, per_move_square, constant = 2 * relative, 0.0, absolute
    else:
        # A root d is off by error / (2 * d) plus the two moves, and a move m is at most t * d + m**2 / (4 * t
        # * d).
        tolerance, move_tolerance = (
            value / (1 if takes_root else 2) for value in (PRODUCT_TOLERANCE, MOVE_TOLERANCE)
        )
        per_square, constant = relative / 2 / tolerance, absolute / 4 / tolerance
        per_move_square = 1 / (2 * move_tolerance * tolerance)
    sides = [
        cuda_mma_pairwise.Operand(
            packed, squares, squares * per_square + packed.abs_errors**2 * per_move_square + constant
        )
        for packed, squares in (rows, others)
    ]
    factor = unit if takes_root else unit * unit / (2 if is_angular else 1)
    flags, flag_count = xp.empty((len(out), len(others.squares) // 32), np.int32), xp.zeros(1, np.int64)
    output = cuda_mma_pairwise.Output(
        out.reshape(-1), out.shape, flags, flag_count, np.float32(factor), takes_root, Y is distance_filter.X
    )
    cuda_mma_pairwise.store_products(tile, sides[0], sides[1], output)
    diagonal_count = MMA_TILE_SIZE * len(out) if output.is_symmetric else 0
    if int(backend.to_host(flag_count)[0]) - diagonal_count > MAX_FLAGGED_FRACTION * out.size:
        return False
    cuda_mma_pairwise.recompute_flagged(distance_filter.metric_ops.finalize, pairs, output)
    return True


def fill_distances(
    backend: CompiledBackend, X: Rows, Y: Rows, metric: Metric, out: Array, is_whole: bool
) -> None:
    if not (is_whole and try_fill_from_product(DistanceFilter(backend, X, Y, metric, "store"), Y, out)):
        compiled.fill_distances(backend, X, Y, metric, out)


def compute_center_distances(
    backend: CompiledBackend, X: Rows, centers: Array, labels: Array, metric: Metric, exact: bool
) -> Array:
    if (
        exact
        or metric.name not in ("euclidean", "sqeuclidean")
        or centers.shape[1] < cuda_center_distances.TEAM_SIZE
    ):
        return compiled.compute_center_distances(backend, X, centers, labels, metric, exact)
    cuda_center_distances.compute_assigned_sq_distances(
        X.values, centers, labels, out := backend.xp.empty(len(X))
    )
    return backend.xp.sqrt(out, out=out) if metric.name == "euclidean" else out
