"""Nearest-cluster search on tensor cores, for a `SearchPolicy` whose clusters are single points.

The tile guesses each query's nearest cluster, and the policy refines that guess exactly. The refined distance
limits where the true nearest can be, so the result does not depend on the guess. A second pass of the tile
shortlists the positions within that limit, and the policy refines those.

Under mutual reachability each target has a *floor*, below which its key cannot be. The guesses then bound
each component's edge, and only the queries whose guessed keys are within that bound take the second pass.

Late rounds have few queries, so each block tests one tile of queries against a subset of the targets.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.agnes.search import SearchPolicy, SearchState
from gpuclust_kernels.agnes.single_linkage import tighten_bound_above
from gpuclust_kernels.distances.cuda_mma_bounds import (
    MAX_PACKED_DISTANCE,
    MmaErrorModel,
    compute_distance_bounds,
    compute_similarity_thresholds,
)
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, PADDING_BIAS, Float16Rows
from gpuclust_kernels.distances.cuda_mma_scan import (
    COLUMNS_PER_THREAD,
    ROWS_PER_THREAD,
    SCAN_THREADS,
    count_tiles,
    get_fragment_address,
    get_row_in_block,
    make_tile_mask,
)
from gpuclust_kernels.distances.cuda_mma_shortlist import SHORTLIST_SIZE, append_candidates
from gpuclust_kernels.distances.cuda_mma_tiles import Tile
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, libdevice
from gpuclust_kernels.runtime.cuda.lanes import for_each_leaf
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import get_global_address, load_floats
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

MAX_POSITIONS = 2**24  # so that float32 holds a tag
NO_GUESS = 2**63 - 1


class KeyTerms(NamedTuple):
    """The key of target j for query q is ``(score - error_factor * abs_errors[q]**2)`` divided by
    ``(inverse_weights[q] + inverse_weights[j])``. With `floors` it is ``max(score, floors[j])``, and the
    inverse weights must be 0.5.
    """

    tags: Array  # positions with the query's tag are excluded
    inverse_weights: Array
    error_factor: Number
    floors: Array  # float32; may be empty


class _Targets(NamedTuple):
    """The per-position terms that the tile reads, padded to whole tiles."""

    tags: Array  # float32
    inverse_weight_offsets: Array  # the inverse weight minus `max_inverse_weight`
    max_inverse_weight: Array  # shape (1,)
    floors: Array  # on the scale of the tile's keys; 0 if the keys have none


class _QueryBatch(NamedTuple):
    queries: Array
    guesses: Array  # int64: the bits of the guessed key, above its position
    distances: Array  # to the best candidate, or NONE if the policy skips the query
    nearest: Array
    # (queries, 2): ``score + thresholds[i, 1] * offset`` must reach ``thresholds[i, 0]``
    thresholds: Array
    shortlists: Array


@device_function
def _scale_key(key: Number, error_model: MmaErrorModel) -> Number:
    """A squared distance in the tile's units: half the squared distance of the packed points."""
    return np.float32(0.5) * key / error_model.unit / error_model.unit


@device_function
def _fill_target(
    j: int, keys: KeyTerms, present: Array, error_model: MmaErrorModel, rows: Float16Rows, out: _Targets
) -> None:
    out.tags[j], out.inverse_weight_offsets[j], out.floors[j] = NONE, 0, 0
    if j < keys.floors.shape[0]:
        out.floors[j] = _scale_key(keys.floors[j], error_model)
    if j < keys.inverse_weights.shape[0] and present[j] != 0:
        offset = keys.inverse_weights[j] - out.max_inverse_weight[0]
        out.tags[j], out.inverse_weight_offsets[j] = keys.tags[j], max(offset, np.float32(PADDING_BIAS))
    else:
        rows.biases[j] = PADDING_BIAS


@device_function
def _get_max_weight_sum(targets: _Targets, query: Number) -> Number:
    """The inverse weight of `query` plus the largest inverse weight."""
    maximum = targets.max_inverse_weight[0]
    return targets.inverse_weight_offsets[query] + maximum + maximum


@device_function
def _get_offsets(targets: _Targets) -> Array:
    return targets.inverse_weight_offsets


@device_function
def _get_floors(targets: _Targets) -> Array:
    return targets.floors


def _make_pair_loop(step: Callable[..., None], get_terms: Callable[..., Array]) -> Callable[..., None]:
    @device_function
    def for_each_pair(scores: Array, first: int, targets: _Targets, state: Any) -> None:
        """Tuples are indexed by literals; otherwise the loops are not unrolled and `scores` spills."""
        tags_address = get_global_address(targets.tags) + 4 * first
        terms_address = get_global_address(get_terms(targets)) + 4 * first
        for c in range(0, COLUMNS_PER_THREAD, 4):
            tags = load_floats(tags_address + 4 * c)
            terms = load_floats(terms_address + 4 * c)
            for r in range(ROWS_PER_THREAD):
                step(scores, r, c, first, tags[0], terms[0], *state)
                step(scores, r, c + 1, first, tags[1], terms[1], *state)
                step(scores, r, c + 2, first, tags[2], terms[2], *state)
                step(scores, r, c + 3, first, tags[3], terms[3], *state)

    return for_each_pair


@device_function
def _keep_min_key(
    scores: Array,
    r: int,
    c: int,
    first: int,
    tag: float,
    offset: float,
    row_terms: Array,
    best_positions: Array,
) -> None:
    """`row_terms` holds each row's tag, bias, inverse weight sum before the offset, and smallest key."""
    key = libdevice.fast_fdividef(-scores[r, c] - row_terms[r, 1], row_terms[r, 2] + offset)
    is_better = (key < row_terms[r, 3]) & (tag != row_terms[r, 0])
    row_terms[r, 3] = select(is_better, key, row_terms[r, 3])
    best_positions[r] = select(is_better, np.int32(first + c), best_positions[r])


@device_function
def _keep_min_floored_key(
    scores: Array,
    r: int,
    c: int,
    first: int,
    tag: float,
    floor: float,
    row_terms: Array,
    best_positions: Array,
) -> None:
    key = max(-scores[r, c] - row_terms[r, 1], floor)
    is_better = (key < row_terms[r, 3]) & (tag != row_terms[r, 0])
    row_terms[r, 3] = select(is_better, key, row_terms[r, 3])
    best_positions[r] = select(is_better, np.int32(first + c), best_positions[r])


@device_function
def _get_block_work(rows: Float16Rows) -> tuple[int, int, int]:
    """This block's first query, its first target tile, and the mask of its target tiles."""
    words = (count_tiles(rows) + LANES - 1) // LANES
    first = cuda.blockIdx.x % words * LANES
    return cuda.blockIdx.x // words * MMA_TILE_SIZE, first, make_tile_mask(first, count_tiles(rows))


@cache
def _make_guess_kernel(tile: Tile, has_floors: bool) -> Callable[..., None]:
    step = (_keep_min_floored_key, _get_floors) if has_floors else (_keep_min_key, _get_offsets)
    scan_tiles = tile.make_scan(_make_pair_loop(*step))

    @tile.configure_kernel
    def guess_nearest(rows: Float16Rows, targets: _Targets, queries: Array, guesses: Array) -> None:
        """One block lowers `guesses`, an int64 per query, to the best key and position in its tiles."""
        shared = cuda.shared.array(0, np.int32, alignment=128)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        row_terms = cuda.local.array((ROWS_PER_THREAD, 4), np.float32)
        sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
        best_positions = cuda.local.array(ROWS_PER_THREAD, np.int32)
        (first_query, first, tiles), last = _get_block_work(rows), queries.shape[0] - 1
        for r in range(ROWS_PER_THREAD):
            query = np.uint64(queries[np.uint64(min(first_query + get_row_in_block(r), last))])
            sources[r], best_positions[r] = get_fragment_address(rows, np.int64(query)), NONE
            row_terms[r, 0], row_terms[r, 1] = targets.tags[query], rows.biases[query]
            row_terms[r, 2], row_terms[r, 3] = _get_max_weight_sum(targets, query), math.inf
        scan_tiles(shared, sources, rows, first, tiles, scores, (targets, (row_terms, best_positions)))
        for r in range(ROWS_PER_THREAD):
            if best_positions[r] != NONE and first_query + get_row_in_block(r) <= last:
                key = np.int64(libdevice.float_as_int(max(row_terms[r, 3], np.float32(0))))
                cuda.atomic.min(
                    guesses, first_query + get_row_in_block(r), key << 32 | np.int64(best_positions[r])
                )

    return guess_nearest


@device_function
def _adjust_score(
    scores: Array, r: int, c: int, first: int, tag: float, offset: float, row_terms: Array
) -> None:
    """`row_terms` holds each row's tag and the slope of its threshold."""
    scores[r, c] = select(
        tag == row_terms[r, 0],
        np.float32(PADDING_BIAS),
        fma(row_terms[r, 1], offset, scores[r, c]),
    )


@device_function
def _exclude_by_floor(
    scores: Array, r: int, c: int, first: int, tag: float, floor: float, row_terms: Array
) -> None:
    """`row_terms` holds each row's tag and its largest relevant key."""
    is_excluded = (tag == row_terms[r, 0]) | (floor > row_terms[r, 1])
    scores[r, c] = select(is_excluded, np.float32(PADDING_BIAS), scores[r, c])


@cache
def _make_shortlist_kernel(tile: Tile, has_floors: bool) -> Callable[..., None]:
    step = (_exclude_by_floor, _get_floors) if has_floors else (_adjust_score, _get_offsets)
    adjust_scores = _make_pair_loop(*step)

    @device_function
    def append_within_limit(
        scores: Array,
        first: int,
        targets: _Targets,
        row_terms: Array,
        first_query: int,
        limits: Array,
        shortlists: Array,
    ) -> None:
        adjust_scores(scores, first, targets, (row_terms,))
        append_candidates(scores, first, first_query, limits, shortlists)

    scan_tiles = tile.make_scan(append_within_limit)

    @tile.configure_kernel
    def shortlist_clusters(
        rows: Float16Rows, targets: _Targets, queries: Array, thresholds: Array, shortlists: Array
    ) -> None:
        """One block appends the targets of its tiles that reach `thresholds` to `shortlists`."""
        shared = cuda.shared.array(0, np.int32, alignment=128)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        row_terms = cuda.local.array((ROWS_PER_THREAD, 2), np.float32)
        sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
        limits = cuda.local.array(ROWS_PER_THREAD, np.float32)
        (first_query, first, tiles), last = _get_block_work(rows), queries.shape[0] - 1
        for r in range(ROWS_PER_THREAD):
            index = np.uint64(min(first_query + get_row_in_block(r), last))
            is_active = first_query + get_row_in_block(r) <= last
            sources[r] = get_fragment_address(rows, np.int64(queries[index]))
            row_terms[r, 0], row_terms[r, 1] = targets.tags[np.uint64(queries[index])], thresholds[index, 1]
            limits[r] = select(is_active, thresholds[index, 0], np.float32(math.inf))
        scan_tiles(
            shared, sources, rows, first, tiles, scores, (targets, row_terms, first_query, limits, shortlists)
        )

    return shortlist_clusters


@cache
def _make_refine_kernels(policy: SearchPolicy, has_floors: bool) -> tuple[Callable[..., None], ...]:
    """Three kernels with one warp per query, as the policy's callbacks require."""
    get_search_radius = policy.get_search_radius
    compute_key_limit = policy.compute_key_limit
    refine_candidate = policy.refine_candidate
    store_result = policy.store_result

    @device_function
    def bound_by_guess(i: int, state: SearchState, batch: _QueryBatch, targets: _Targets) -> None:
        """For `has_floors`: lower the bound of the query's component to just above the guessed edge."""
        query, guess = int(batch.queries[i]), batch.guesses[i]
        distance = get_search_radius(state, query)
        if distance != NONE and guess != NO_GUESS and targets.tags[guess & ALL_LANES] != NONE:
            distance, nearest, _ = refine_candidate(state, query, guess & ALL_LANES, distance, np.int64(NONE))
            if nearest != NONE:
                tighten_bound_above(state.components, query, distance)

    @device_function
    def refine_guess(
        i: int,
        state: SearchState,
        batch: _QueryBatch,
        error_model: MmaErrorModel,
        rows: Float16Rows,
        targets: _Targets,
        error_factor: float,
    ) -> None:
        """Compute the similarity threshold of the lightest target; a heavier one must score higher.

        The two factors of `rel_factor` cover the float32 scores that define the keys, and the arithmetic
        here.
        """
        query, guess = int(batch.queries[i]), batch.guesses[i]
        nearest: Number = np.int64(NONE)
        threshold: Number = np.float32(math.inf)
        distance, j, slope = get_search_radius(state, query), guess & ALL_LANES, np.float32(0)
        if distance != NONE:
            if guess != NO_GUESS and targets.tags[j] != NONE:
                distance, nearest, _ = refine_candidate(state, query, j, distance, nearest)
            limit = compute_key_limit(state, query, distance)
            abs_error = state.bvh.abs_errors[query]
            rel_factor = state.bvh.rel_factor
            sq_radius = limit * _get_max_weight_sum(targets, query) + error_factor * abs_error * abs_error
            radius = (math.sqrt(max(sq_radius, np.float32(0))) + abs_error) * rel_factor * rel_factor
            threshold = compute_similarity_thresholds(error_model, rows, query, rows, radius)[0]
            if has_floors or radius < np.float32(MAX_PACKED_DISTANCE) * error_model.unit:
                slope = _scale_key(limit, error_model)
            if has_floors and guess != NO_GUESS:
                # Rounding is monotonic, so no target that the second pass would list exceeds this maximum.
                min_key, bias = libdevice.int_as_float(np.int32(guess >> 32)), rows.biases[query]
                if limit < 0 or min_key > max(-threshold - bias, slope):
                    lower = compute_distance_bounds(error_model, rows, query, rows, -min_key - bias)[0]
                    lower = max(lower, np.float32(0))  # type: ignore[assignment]
                    store_result(state, query, distance, nearest, lower * lower)
                    distance = np.float64(NONE)
        batch.distances[i], batch.nearest[i], batch.shortlists[i, SHORTLIST_SIZE - 1] = distance, nearest, 0
        batch.thresholds[i, 0], batch.thresholds[i, 1] = threshold, slope

    @device_function
    def refine_shortlist(i: int, state: SearchState, batch: _QueryBatch) -> None:
        query, distance, nearest = int(batch.queries[i]), batch.distances[i], batch.nearest[i]
        size = batch.shortlists[i, SHORTLIST_SIZE - 1]
        if distance != NONE and size < SHORTLIST_SIZE:
            for entry in range(size):
                if batch.shortlists[i, entry] != nearest:
                    distance, nearest, _ = refine_candidate(
                        state, query, int(batch.shortlists[i, entry]), distance, nearest
                    )
            store_result(state, query, distance, nearest, np.float32(0))

    return bound_by_guess, refine_guess, refine_shortlist


def search_nearest(
    tile: Tile,
    policy: SearchPolicy,
    state: SearchState,
    keys: KeyTerms,
    error_model: MmaErrorModel,
    rows: Float16Rows,
    queries: Array,
) -> Array:
    """Resolve `queries`, and return those whose shortlists overflowed.

    `rows` holds the BVH's rows in float16. Its biases are modified.
    """
    import cupy

    n_queries, n_padded, has_floors = len(queries), len(rows.biases), len(keys.floors) > 0
    tags, offsets, floors = cupy.empty((3, n_padded), np.float32)
    targets = _Targets(tags, offsets, keys.inverse_weights.max(keepdims=True), floors)
    guesses, nearest = cupy.full(n_queries, NO_GUESS, np.int64), cupy.empty(n_queries, np.int64)
    thresholds = cupy.empty((n_queries, 2), np.float32)
    shortlists = cupy.empty((n_queries, SHORTLIST_SIZE), np.int32)
    batch = _QueryBatch(queries, guesses, cupy.empty(n_queries), nearest, thresholds, shortlists)
    bound_by_guess, refine_guess, refine_shortlist = _make_refine_kernels(policy, has_floors)

    def launch_scan(kernel: Callable[..., None], scanned: Array, *args: Array) -> None:
        n_blocks = -(-len(scanned) // MMA_TILE_SIZE) * -(-n_padded // (MMA_TILE_SIZE * LANES))
        launch_kernel(kernel, n_blocks, SCAN_THREADS, rows, targets, scanned, *args)

    for_each(_fill_target, n_padded, keys, state.bvh.present, error_model, rows, targets)
    launch_scan(_make_guess_kernel(tile, has_floors), queries, guesses)
    if has_floors:
        for_each_leaf(bound_by_guess, n_queries, 0, state, batch, targets)
    for_each_leaf(refine_guess, n_queries, 0, state, batch, error_model, rows, targets, keys.error_factor)
    if has_floors:
        unresolved = cupy.flatnonzero(batch.distances != NONE)
        batch = _QueryBatch._make(array[unresolved] for array in batch)
        if not len(unresolved):
            return batch.queries
    launch_scan(_make_shortlist_kernel(tile, has_floors), batch.queries, batch.thresholds, batch.shortlists)
    for_each_leaf(refine_shortlist, len(batch.queries), 0, state, batch)
    return batch.queries[batch.shortlists[:, -1] >= SHORTLIST_SIZE]
