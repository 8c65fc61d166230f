"""The fake CuPy's arrays and memory pool."""

import pickle

import numpy as np
import pytest

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("skip_on_gpu")]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda cp, dev, host: dev + host,
        lambda cp, dev, host: host * dev,
        lambda cp, dev, host: host < dev,
        lambda cp, dev, host: dev + host.tolist(),
        lambda cp, dev, host: dev[host],
        lambda cp, dev, host: host[dev],
        lambda cp, dev, host: dev.__setitem__(slice(None), host),
        lambda cp, dev, host: host.__setitem__(slice(None), dev),
        lambda cp, dev, host: np.asarray(dev),
        lambda cp, dev, host: np.sqrt(dev),
        lambda cp, dev, host: cp.sum(host),
        lambda cp, dev, host: cp.add(dev, dev, out=host),
        lambda cp, dev, host: cp.concatenate([dev, host]),
        lambda cp, dev, host: cp.where(dev > 0, host, 0),
        lambda cp, dev, host: cp.from_dlpack(host),
        lambda cp, dev, host: dev.max(initial=0),
        lambda cp, dev, host: range(dev.sum()),
    ],
)
def test_host_and_device_arrays_cannot_be_mixed(cp, misuse):
    with pytest.raises(TypeError):
        misuse(cp, cp.arange(3), np.arange(3))


def test_numpy_only_names_are_missing(cp):
    assert not any(hasattr(cp, name) for name in ("errstate", "insert", "spacing", "longdouble"))
    assert not hasattr(cp.zeros(1), "ctypes")
    assert not hasattr(cp.zeros(1).flags, "writeable")


def test_scalars_stay_on_the_device_until_read(cp, emulated_device):
    values = cp.asarray([3.0, 1.0, 2.0])
    results = [
        values.sum(),
        cp.argmin(values),
        values[2],
        np.float64(2) * values[0],
        cp.count_nonzero(values),
    ]
    assert all(isinstance(result, cp.ndarray) and result.shape == () for result in results)
    assert emulated_device.read_backs == 0
    assert [float(result) for result in results] == [6, 1, 2, 6, 3]
    assert emulated_device.read_backs == 5


def test_transfers_copy_and_views_share(cp):
    host = np.arange(4.0)
    values = cp.asarray(host)
    host[0] = values.get()[1] = -1
    values[2:] *= 2
    foreign = type("Foreign", (), {"__cuda_array_interface__": values.__cuda_array_interface__})()
    cp.asarray(foreign)[0] = 7
    cp.from_dlpack(values)[3] += 1
    assert cp.asarray(values) is values
    assert cp.asnumpy(pickle.loads(pickle.dumps(values))).tolist() == [7, 1, 4, 7]
    assert values.__dlpack_device__() == (2, values.device.id)


def test_empty_arrays_are_poisoned(cp):
    assert np.isnan(cp.empty((3, 2), np.float32).get()).all()
    assert np.isnan(cp.empty_like(cp.zeros(3)).get()).all()
    assert (cp.empty(3, np.int32).get() > 2**30).all()
    assert set(cp.empty(8, bool).tolist()) == {False, True}


def test_memory_runs_out_and_returns_to_the_pool(cp, emulated_device):
    emulated_device.memory_size = emulated_device.used_bytes + 8192
    big = cp.zeros(768)
    view = big[1:]
    assert cp.cuda.runtime.memGetInfo() == (2048, emulated_device.memory_size)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        view + 1
    del big, view
    assert cp.cuda.runtime.memGetInfo()[0] == 2048
    assert cp.get_default_memory_pool().free_bytes() == 6144
    assert cp.empty(1024).nbytes == 8192
