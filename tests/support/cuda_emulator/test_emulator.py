"""Tests of the launcher and of the emulator that runs it without a GPU. They always use the emulator."""

import functools
import math
import sys
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust_kernels.runtime.cuda import binaries, launcher
from gpuclust_kernels.runtime.cuda.compiler import ArrayType, cuda, device_function, libdevice
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.primitives import fma, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable
from tests.support import cuda_emulator

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("skip_on_gpu")]

FULL_WARP = 0xFFFFFFFF


# Injected faults, each with a correct variant


def fill_indices(out, count, shift):
    i = cuda.grid(1)
    if i < count:
        out[np.uint64(i + shift)] = i


@pytest.mark.parametrize(("count", "shift"), [(101, 0), (100, -1)])
def test_a_write_past_either_end_of_a_view_is_detected(cp, count, shift):
    out = cp.zeros(300, np.int32)[100:200]
    launch_kernel(fill_indices, 2, 64, out, 100, 0)
    assert_array_equal(out.get(), np.arange(100))
    with pytest.raises(cuda_emulator.MemoryAccessError, match=r"out of bounds.*array 0"):
        launch_kernel(fill_indices, 2, 64, out, count, shift)


def count_keys(keys, counts, atomic):
    key = keys[cuda.grid(1)]
    if atomic:
        cuda.atomic.add(counts, key, 1)
    else:
        counts[key] += 1


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_a_missing_atomic_loses_updates(cp, rng, dtype):
    keys = rng.integers(5, size=256)
    atomic_counts, racy_counts = cp.zeros(5, dtype), cp.zeros(5, dtype)
    launch_kernel(count_keys, 4, 64, cp.asarray(keys), atomic_counts, True)
    launch_kernel(count_keys, 4, 64, cp.asarray(keys), racy_counts, False)
    assert_array_equal(atomic_counts.get(), np.bincount(keys))
    assert (racy_counts.get() < np.bincount(keys)).all()


def swap_twice(values, partner, after_write, after_read):
    buffer = cuda.shared.array(64, np.float32)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    value = values[i]
    for _ in range(2):
        buffer[t] = value
        if after_write == 1:
            cuda.syncthreads()
        elif after_write == 2:
            cuda.syncwarp(FULL_WARP)
        value = buffer[t ^ partner] + np.float32(1)
        if after_read:
            cuda.syncthreads()
    values[i] = value


@pytest.mark.parametrize(("partner", "after_write"), [(63, 1), (31, 2), (0, 0)])
def test_correct_barriers_report_no_race(cp, partner, after_write):
    values = cp.arange(128, dtype=np.float32)
    launch_kernel(swap_twice, 2, 64, values, partner, after_write, True)
    assert_array_equal(values.get(), np.arange(128) + 2)


@pytest.mark.parametrize(
    ("partner", "after_write", "after_read", "message"),
    [
        (63, 0, True, "read .* wrote"),
        (1, 0, True, "read .* wrote"),
        (63, 2, True, "read .* wrote"),
        (63, 1, False, "wrote .* read"),
    ],
)
def test_a_missing_barrier_is_detected(cp, partner, after_write, after_read, message):
    with pytest.raises(cuda_emulator.RaceError, match=message):
        launch_kernel(swap_twice, 2, 64, cp.zeros(128, np.float32), partner, after_write, after_read)


def set_flag(values, out):
    flag = cuda.shared.array(1, np.int64)
    flag[0] = values[cuda.threadIdx.x]
    cuda.syncthreads()
    out[cuda.threadIdx.x] = flag[0]


def test_concurrent_stores_must_write_the_same_value(cp):
    out = cp.empty(64, np.int64)
    launch_kernel(set_flag, 1, 64, cp.full(64, 7), out)
    assert (out.get() == 7).all()
    with pytest.raises(cuda_emulator.RaceError, match=r"wrote .* wrote"):
        launch_kernel(set_flag, 1, 64, cp.arange(64), out)


def synchronize_first_threads(out, count):
    if cuda.grid(1) < count:
        cuda.syncthreads()
        out[cuda.grid(1)] = 1


def test_a_divergent_barrier_is_detected(cp):
    out = cp.zeros(96, np.int32)
    launch_kernel(synchronize_first_threads, 2, 48, out, 48)
    assert_array_equal(out.get(), np.arange(96) < 48)
    with pytest.raises(cuda_emulator.BarrierError, match="block 1"):
        launch_kernel(synchronize_first_threads, 2, 48, out, 50)


def sum_warp(values, count):
    i = cuda.grid(1)
    if i >= count:
        return
    total = values[i]
    for step in range(5):
        total += cuda.shfl_xor_sync(FULL_WARP, total, 1 << step)
    values[i] = total


def test_a_shuffle_with_exited_lanes_is_detected(cp):
    values = cp.arange(64.0)
    launch_kernel(sum_warp, 1, 96, values, 64)
    assert_array_equal(values.get(), np.arange(64).reshape(2, 32).sum(axis=1).repeat(32))
    with pytest.raises(cuda_emulator.BarrierError, match="shfl"):
        launch_kernel(sum_warp, 1, 96, values, 63)


def read_scratch(out, written, index):
    shared, private = cuda.shared.array(8, np.float32), cuda.local.array(8, np.float32)
    for j in range(written):
        shared[j] = private[j] = j
    out[0], out[1] = shared[index[0]], private[index[1]]


def test_shared_and_local_memory_are_poisoned_and_bounds_checked(cp):
    out = cp.zeros(2, np.float32)
    launch_kernel(read_scratch, 1, 1, out, 4, (3, 2))
    assert out.tolist() == [3, 2]
    launch_kernel(read_scratch, 1, 1, out, 4, (4, 4))
    assert np.isnan(out.get()).all()
    for index, name in [((8, 0), "shared"), ((0, 8), "local")]:
        with pytest.raises(cuda_emulator.MemoryAccessError, match=name):
            launch_kernel(read_scratch, 1, 1, out, 4, index)


@portable
def divide_checked(i, values, divisor):
    if divisor < 0:
        raise ValueError
    values[i] //= divisor


def test_errors_that_a_gpu_ignores_are_raised(cp):
    values = cp.arange(-5, 5)
    for_each(divide_checked, 10, values, 3)
    assert_array_equal(values.get(), np.arange(-5, 5) // 3)
    for divisor in (0, -1):
        with pytest.raises(cuda_emulator.KernelError):
            for_each(divide_checked, 10, values, divisor)


@portable
def add_products(i, a, b, c, out):
    out[0, i] = multiply_unfused(a[i], b[i]) + c[i]
    out[1, i] = a[i] * c[i] + b[i]


def test_an_unrounded_product_is_fused(cp, rng):
    a, b, c = rng.normal(size=(3, 200))
    out = cp.empty((2, 200))
    for_each(add_products, 200, *map(cp.asarray, (a, b, c)), out)
    assert_array_equal(out.get()[0], a * b + c)
    assert (out.get()[1] != a * c + b).any()


# Compiled kernels against NumPy

TILE, SIDE, PER_THREAD = 64, 16, 4


@device_function
def load_tile(tile, rows, first_row, first_column):
    for row in range(cuda.threadIdx.x // SIDE, TILE, SIDE):
        column = cuda.threadIdx.x % SIDE
        inside = first_row + row < rows.shape[0] and first_column + column < rows.shape[1]
        tile[column, row] = rows[first_row + row, first_column + column] if inside else 0


def multiply_tiles(x, y, out):
    left, atomic_counts = cuda.shared.array((SIDE, TILE), x.dtype), cuda.shared.array((SIDE, TILE), x.dtype)
    sums = cuda.local.array((PER_THREAD, PER_THREAD), x.dtype)
    across = (y.shape[0] + TILE - 1) // TILE
    top, side = cuda.blockIdx.x // across * TILE, cuda.blockIdx.x % across * TILE
    row, column = cuda.threadIdx.x // SIDE * PER_THREAD, cuda.threadIdx.x % SIDE * PER_THREAD
    for i in range(PER_THREAD):
        for j in range(PER_THREAD):
            sums[i, j] = 0
    for start in range(0, x.shape[1], SIDE):
        load_tile(left, x, top, start)
        load_tile(atomic_counts, y, side, start)
        cuda.syncthreads()
        for k in range(SIDE):
            for i in range(PER_THREAD):
                for j in range(PER_THREAD):
                    sums[i, j] = fma(left[k, row + i], atomic_counts[k, column + j], sums[i, j])
        cuda.syncthreads()
    for i in range(PER_THREAD):
        for j in range(PER_THREAD):
            if top + row + i < out.shape[0] and side + column + j < out.shape[1]:
                out[top + row + i, side + column + j] = sums[i, j]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tiled_kernel_matches_numpy_and_stays_in_registers(cp, emulated_device, rng, dtype):
    x, y = (rng.integers(-9, 9, (rows, 37)).astype(dtype) for rows in (150, 70))
    out = cp.empty((150, 70), dtype)
    launch_kernel(multiply_tiles, 6, 256, cp.asarray(x), cp.asarray(y), out)
    assert_array_equal(out.get(), x @ y.T)
    assemblies = emulated_device.assemblies["multiply_tiles"]
    assert assemblies.keys() == {"sm_90", "sm_75"}
    for assembly in assemblies.values():
        assert assembly.shared_bytes == 2 * SIDE * TILE * x.itemsize
        assert assembly.stack_bytes == 0
        assert assembly.registers > PER_THREAD**2


@portable
def evaluate_math_functions(i, x, out):
    v, unit = x[i], x[i] / (1 + abs(x[i]))
    out[i, 0], out[i, 1], out[i, 2] = math.sin(v), math.cos(v), math.asin(unit)
    out[i, 3], out[i, 4], out[i, 5] = abs(v) ** 2.7, math.exp(unit), math.log(abs(v))
    out[i, 6], out[i, 7], out[i, 8] = math.sqrt(abs(v)), 1 / v, libdevice.rint(v)


def test_libdevice_matches_numpy(cp, rng):
    x = np.r_[rng.normal(size=300) * 10.0 ** rng.integers(-8, 20, 300), 0.5, 1.5, -2.5, 1e100]
    out = cp.empty((len(x), 9))
    for_each(evaluate_math_functions, len(x), cp.asarray(x), out)
    unit = x / (1 + abs(x))
    close = [np.sin(x), np.cos(x), np.arcsin(unit), abs(x) ** 2.7, np.exp(unit), np.log(abs(x))]
    assert_allclose(out.get().T[:6], close, rtol=1e-15)
    assert_array_equal(out.get().T[6:], [np.sqrt(abs(x)), 1 / x, np.rint(x)])


@portable
def count_collatz_steps(i, steps):
    n, count = i + 1, 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        count += 1
    steps[i] = count


def test_lanes_diverge_and_reconverge_in_every_wave(cp, monkeypatch):
    monkeypatch.setattr("tests.support.cuda_emulator.ptx.kernel.LANES_PER_WAVE", 256)
    steps, expected = cp.empty(700, np.int32), np.empty(700, np.int32)
    for_each(count_collatz_steps, 700, steps)
    for i in range(700):
        count_collatz_steps(i, expected)
    assert_array_equal(steps.get(), expected)


def run_warp_collectives(values, out):
    i = cuda.grid(1)
    v = values[i]
    out[0, i] = cuda.shfl_up_sync(FULL_WARP, v, 3)
    out[1, i] = cuda.shfl_down_sync(FULL_WARP, v, 3)
    out[2, i] = cuda.shfl_sync(FULL_WARP, v, 5)
    out[3, i] = cuda.popc(cuda.ballot_sync(FULL_WARP, v > 0))
    out[4, i] = cuda.any_sync(FULL_WARP, v > 0)
    out[5, i] = cuda.all_sync(FULL_WARP, v > 0)


def test_shuffles_and_votes(cp, rng):
    v = rng.integers(-(2**40), 2**40, (3, 32))
    v[1], v[2] = abs(v[1]), -abs(v[2])
    out = cp.empty((6, 96), np.int64)
    launch_kernel(run_warp_collectives, 1, 96, cp.asarray(v.ravel()), out)
    up, down, fifth, count, some, every = out.get().reshape(6, 3, 32)
    assert_array_equal(up, np.c_[v[:, :3], v[:, :-3]])
    assert_array_equal(down, np.c_[v[:, 3:], v[:, -3:]])
    assert (v[:, 5] == fifth.T).all()
    assert ((v > 0).sum(axis=1) == count.T).all()
    assert_array_equal(some, np.c_[[1, 1, 0]].repeat(32, axis=1))
    assert_array_equal(every, np.c_[[0, 1, 0]].repeat(32, axis=1))


@portable
def apply_atomics(i, values, extremes, counter, old_values):
    cuda.atomic.min(extremes, 0, values[i])
    cuda.atomic.max(extremes, 1, values[i])
    old_values[i] = cuda.atomic.add(counter, 0, 1)


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_atomics_are_serialized_in_random_order(cp, rng, dtype):
    values = (rng.normal(size=300) * 1000).astype(dtype)
    extremes, old_values = cp.zeros(2, dtype), cp.empty(300, np.int32)
    for_each(apply_atomics, 300, cp.asarray(values), extremes, cp.zeros(1, np.int32), old_values)
    assert extremes.tolist() == [values.min(), values.max()]
    assert sorted(old_values.tolist()) == list(range(300)) != old_values.tolist()


# The launcher


class Line(NamedTuple):
    slope: np.float32
    points: np.ndarray


class Job(NamedTuple):
    line: Line
    negate: bool
    shift: np.int8


@portable
def evaluate_line(i: int, job: Job, out: np.ndarray, offset: float) -> None:
    value = fma(job.line.slope, job.line.points[i, 1, 2], np.float32(job.shift))
    out[i] = select(job.negate, -value, value) + offset


@pytest.mark.parametrize("negate", [False, True])
def test_nested_tuples_and_every_kind_of_scalar_reach_the_kernel(cp, rng, negate):
    points, slope = rng.random((5, 2, 3), np.float32), np.float32(0.1)
    out = cp.empty(5)
    for_each(evaluate_line, 5, Job(Line(slope, cp.asarray(points)), negate, np.int8(-3)), out, 0.1)
    value = (points[:, 1, 2].astype(float) * slope - 3).astype(np.float32).astype(float)
    assert_array_equal(out.get(), (-value if negate else value) + 0.1)


def make_scaler(factor, kind):
    @portable
    def scale(value):
        return kind(value * factor)

    return scale


def make_composition(first, second):
    def compose(values):
        values[0] = second(first(values[0]))

    return compose


def test_closures_from_one_factory_do_not_collide(cp):
    for first, second, expected in [
        (make_scaler(2, np.float64), make_scaler(3, np.float64), 7.5),
        (make_scaler(2, np.float64), make_scaler(5, np.float64), 12.5),
        (make_scaler(2, np.int64), make_scaler(5, np.float64), 10),
    ]:
        values = cp.full(1, 1.25)
        launch_kernel(make_composition(first, second), 1, 1, values)
        assert values.item() == expected


def test_the_disk_cache_reuses_equal_kernels_and_rebuilds_corrupt_entries(
    emulated_device, monkeypatch, tmp_path
):
    compiled, compile_kernel = [], binaries.compile_kernel
    monkeypatch.setattr(binaries, "get_cache_directory", lambda: tmp_path / "cuda")
    monkeypatch.setattr(binaries, "compile_kernel", lambda *a: compiled.append(a) or compile_kernel(*a))

    def build():
        kernel = make_composition(make_scaler(2, np.float64), make_scaler(3, np.float64))
        return launcher.build(kernel, (ArrayType(np.dtype(float), 1),), (9, 0))

    assert build() == build()
    assert len(compiled) == 1
    (path,) = (tmp_path / "cuda").iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert build() == build()
    assert len(compiled) == 2
    path.write_bytes(path.read_bytes().replace(b".entry", b".ENTRY"))  # still a valid pickle
    assert ".entry" in build().ptx
    assert len(compiled) == 3


def test_a_kernel_is_built_once_for_each_signature_and_not_for_no_blocks(cp, emulated_device, monkeypatch):
    built, build = [], launcher.build
    monkeypatch.setattr(launcher, "build", lambda *args: built.append(args) or build(*args))

    def set_first(out):
        out[0] = 1

    launch_kernel(set_first, 0, 32, cp.zeros(0))
    for_each(count_collatz_steps, 0, cp.zeros(0))
    assert (len(built), emulated_device.launches) == (0, 0)
    for size, dtype in [(1, float), (2, float), (1, np.int32)]:
        launch_kernel(set_first, 1, 1, cp.zeros(size, dtype))
    assert (len(built), emulated_device.launches, emulated_device.read_backs) == (2, 3, 0)


def test_invalid_arguments_are_rejected(cp):
    with pytest.raises(TypeError, match=r"not numpy\.ndarray"):
        launch_kernel(fill_indices, 1, 1, np.zeros(4, np.int32), 1, 0)
    with pytest.raises(ValueError, match="C order"):
        launch_kernel(fill_indices, 1, 1, cp.zeros(4, np.int32)[::2], 1, 0)
    with pytest.raises(ValueError, match="-1 blocks"):
        launch_kernel(fill_indices, -1, 1, cp.zeros(4, np.int32), 1, 0)


@pytest.mark.parametrize(("blocks", "threads", "what"), [(1, 1025, "threads"), (2**31, 1, "blocks")])
def test_grid_limits(cp, blocks, threads, what):
    with pytest.raises(cp.cuda.driver.CUDADriverError, match=what):
        launch_kernel(fill_indices, blocks, threads, cp.zeros(4, np.int32), 1, 0)


def test_parameter_limit(cp):
    def first(arrays):
        arrays[0][0, 0, 0] = 1

    array = cp.zeros((1, 1, 1))
    launch_kernel(first, 1, 1, (array,) * 56)
    assert array.item() == 1
    with pytest.raises((cp.cuda.driver.CUDADriverError, cuda_emulator.AssemblyError), match="parameter"):
        launch_kernel(first, 1, 1, (array,) * 57)


@functools.cache
def make_shared_array_kernel(size):
    def write_shared_array(out, index):
        scratch = cuda.shared.array(size, np.uint8)
        scratch[index] = 1
        cuda.syncthreads()
        out[0] = scratch[index]

    return write_shared_array


def test_shared_memory_limit(cp):
    out = cp.zeros(1)
    launch_kernel(make_shared_array_kernel(48 * 1024), 1, 1, out, 5)
    assert out.item() == 1
    with pytest.raises(Exception, match=r"(?i)shared (data|memory)"):
        launch_kernel(make_shared_array_kernel(48 * 1024 + 1), 1, 1, out, 5)


def test_a_computed_shared_shape_is_rejected(cp):
    def use_computed_shape(out):
        scratch = cuda.shared.array(TILE + 1, np.float32)
        out[0] = scratch[0]

    with pytest.raises(TypeError, match="shape of a shared array"):
        launch_kernel(use_computed_shape, 1, 1, cp.zeros(1))


def test_leaving_the_emulator_restores_modules_and_settings():
    before = sys.modules.get("cupy"), launcher.build
    with cuda_emulator.emulate_device() as device:
        size, device.memory_size = device.memory_size, 1
        with cuda_emulator.open_device() as inner:
            assert not inner.real
        assert sys.modules["cupy"].cuda.runtime.memGetInfo()[1] == 1
    assert (sys.modules.get("cupy"), launcher.build) == before
    assert device.memory_size == size
