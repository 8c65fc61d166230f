"""The fake CuPy's graphs, asynchronous copies and dynamic shared memory, on PTX written by hand."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import cuda_emulator
from tests.support.cuda_emulator.assembler import Assembly
from tests.support.cuda_emulator.fake_cupy.cuda import Function
from tests.support.cuda_emulator.ptx import Kernel
from tests.support.cuda_emulator.snippets import make_module

pytestmark = pytest.mark.cuda

INCREMENT = "red.global.add.u32 [%p0], 1;"
READ_DYNAMIC_SHARED = """.reg .u32 %a, %b, %v; ld.global.u32 %v, [%p0];
    mov.u32 %a, first; add.u32 %a, %a, %v; mov.u32 %b, second; add.u32 %b, %b, %v;
    st.shared.u32 [%a], 7; ld.shared.u32 %v, [%b]; st.global.u32 [%p0], %v;"""
DYNAMIC_ARRAYS = ".extern .shared .align 4 .b8 first[]; .extern .shared .align 16 .b8 second[];"


def load_function(body, declarations=""):
    return Function(
        "snippet", Kernel(declarations + make_module(body, 1)), {"sm_90": Assembly(8, 0, 0, 0, ())}
    )


def capture_graph(cp, enqueue):
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            enqueue()
        finally:
            graph = stream.end_capture()
    return graph


def test_captured_kernels_run_at_each_replay_which_counts_as_one_launch(cp, emulated_device):
    increment, counts = load_function(INCREMENT), cp.zeros(3, np.uint32)

    def enqueue():
        counts[2:].data.memset_async(0, 4)
        increment((1,), (1,), (counts[1:],))
        increment((1,), (5,), (counts[2:],))

    graph = capture_graph(cp, enqueue)
    assert counts.tolist() == [0, 0, 0]
    with cp.cuda.Stream() as stream:
        for _ in range(3):
            graph.launch()
    assert counts.tolist() == [0, 3, 5]
    assert (emulated_device.launches, emulated_device.kernel_runs) == (3, 6)
    assert emulated_device.history[-1] == ("snippet", stream)


@pytest.mark.parametrize(
    "operation",
    [
        lambda cp, array: cp.empty(4),
        lambda cp, array: array.fill(1),
        lambda cp, array: array.get(),
        lambda cp, array: array.set(np.zeros(4)),
        lambda cp, array: cp.cuda.Device().synchronize(),
    ],
)
def test_capture_rejects_allocations_copies_and_read_backs(cp, operation):
    array = cp.zeros(4)
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="during stream capture"):
        capture_graph(cp, lambda: operation(cp, array))


def test_a_graph_does_not_keep_its_arrays_alive(cp):
    arrays = [cp.zeros(1, np.uint32)]
    graph = capture_graph(cp, lambda: load_function(INCREMENT)((1,), (1,), arrays))
    arrays.clear()
    with pytest.raises(cp.cuda.driver.CUDADriverError, match="freed array"):
        graph.launch()


def test_an_asynchronous_download_is_visible_only_after_its_event(cp):
    values, pinned = cp.ones(2), np.frombuffer(cp.cuda.alloc_pinned_memory(32)).reshape(2, 2)
    events = []
    for target in pinned:
        values.get(out=target, blocking=False)
        events.append(cp.cuda.get_current_stream().record())
        values += 1
    assert not pinned.any()
    events[0].synchronize()
    assert_array_equal(pinned, [[1, 1], [0, 0]])
    assert [event.done for event in events] == [True, False]
    events[1].synchronize()
    assert_array_equal(pinned, [[1, 1], [2, 2]])


def test_dynamic_shared_arrays_alias_and_need_an_opt_in_above_48_kb(cp):
    function, offset = load_function(READ_DYNAMIC_SHARED, DYNAMIC_ARRAYS), cp.full(1, 60_000, np.uint32)
    with pytest.raises(cp.cuda.driver.CUDADriverError, match="dynamic shared memory"):
        function((1,), (1,), (offset,), shared_mem=60_004)
    with pytest.raises(cp.cuda.driver.CUDADriverError, match="dynamic shared memory"):
        cp.cuda.driver.funcSetAttribute(function.ptr, 8, 228 * 1024)
    cp.cuda.driver.funcSetAttribute(function.ptr, 8, 60_004)
    with pytest.raises(cuda_emulator.MemoryAccessError, match="out of bounds"):
        function((1,), (1,), (offset,), shared_mem=60_000)
    function((1,), (1,), (offset,), shared_mem=60_004)
    assert offset.item() == 7
