"""Other libraries' arrays as input: their lifetime, gradients and 16-bit floats."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuclust
from gpuclust import metrics
from gpuclust._utils.arrays import as_float_array
from tests.support.cuda_emulator.fake_cupy.foreign import DataFrame, InterfaceArray, Tensor
from tests.support.datasets import EACH_TARGET, assert_distances, make_dataset

X = make_dataset("blobs", 40, 2, np.float32)
LABELS = np.arange(40) % 3

# Each job passes `wrap(array)` as temporaries, of which the caller keeps no reference.
JOBS = {
    "pairwise_distances": lambda wrap: gpuclust.pairwise_distances(wrap(X), wrap(X[:5])),
    "pairwise_distances_chunked": lambda wrap: list(gpuclust.pairwise_distances_chunked(wrap(X))),
    "nearest_centers": lambda wrap: gpuclust.nearest_centers(wrap(X), wrap(X[:5])),
    "grid_histogram": lambda wrap: gpuclust.grid_histogram(wrap(X), 4, bounds=wrap([[-20.0, 20.0]] * 2)),
    "KMeans": lambda wrap: (
        gpuclust.KMeans(3, init=wrap(X[:3]), max_iter=2)
        .fit(wrap(X), sample_weight=wrap(LABELS))
        .transform(wrap(X))
    ),
    "DBSCAN": lambda wrap: gpuclust.DBSCAN(0.5).fit(wrap(X)),
    "silhouette_samples": lambda wrap: metrics.silhouette_samples(wrap(X), wrap(LABELS)),
}


@pytest.mark.cuda
def test_the_emulator_records_a_release_while_work_is_queued(emulated_device):
    import cupy

    cupy.from_dlpack(Tensor(X)) + 1
    assert emulated_device.foreign_releases == [False]


@pytest.mark.cuda
@pytest.mark.parametrize("name", JOBS)
def test_a_tensor_outlives_the_kernels_that_read_it(emulated_device, name):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        JOBS[name](Tensor)
    assert emulated_device.foreign_releases
    assert all(emulated_device.foreign_releases)


def wrap_in_cupy(values):
    import cupy

    return cupy.from_dlpack(Tensor(values))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "wrap",
    [
        InterfaceArray,
        DataFrame,
        wrap_in_cupy,
        lambda values: Tensor(np.asfortranarray(values)),
        lambda values: Tensor(values, requires_grad=True),
        lambda values: Tensor(values.astype(np.float16)),
        lambda values: Tensor(values, "bfloat16", requires_grad=True),
    ],
)
def test_every_form_of_device_array_is_read_as_float32_and_released_late(emulated_device, wrap):
    import cupy

    values = np.round(4 * X) / 4  # exact in 16 bits
    with cupy.cuda.Stream(non_blocking=True):
        result = gpuclust.pairwise_distances(wrap(values))
    assert emulated_device.foreign_releases
    assert all(emulated_device.foreign_releases)
    assert (type(result), result.dtype) == (cupy.ndarray, np.float32)
    assert_distances(result.get(), gpuclust.pairwise_distances(values, backend="reference"), "euclidean")


@pytest.mark.cuda
def test_cupy_s_own_arrays_cost_no_synchronization(emulated_device):
    import cupy

    values = cupy.asarray(X)
    assert as_float_array(values, "X") is values
    assert emulated_device.read_backs == 0


@EACH_TARGET
def test_float16_is_read_as_float32(backend):
    values = X.astype(np.float16)
    result, expected = (
        gpuclust.nearest_centers(rows, rows[:3], backend=backend)[1] for rows in (values, np.float32(values))
    )
    assert_array_equal(result, expected, strict=True)


def test_pytorch_host_tensors_are_read_as_float32():
    torch = pytest.importorskip("torch")
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        tensor = torch.tensor(X, dtype=dtype, requires_grad=True)
        assert_array_equal(as_float_array(tensor, "X"), tensor.detach().float().numpy(), strict=True)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
def test_pytorch_cannot_reuse_a_temporary_that_a_kernel_is_reading(device, dtype_name):
    if not device.real:
        pytest.skip("needs a GPU")
    torch = pytest.importorskip("torch")
    rows = torch.randn(8192, 256, device="cuda", dtype=getattr(torch, dtype_name), requires_grad=True)
    expected = gpuclust.pairwise_distances(rows).get()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            result = gpuclust.pairwise_distances(rows.clone())
            torch.zeros(rows.shape, device="cuda")
            assert_array_equal(result.get(), expected)
