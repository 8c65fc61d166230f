"""What is compiled for a kernel, and the notice about it."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gpuclust_kernels.runtime import compile_time
from gpuclust_kernels.runtime.cpu import compiler
from gpuclust_kernels.runtime.registry import portable


@pytest.fixture
def timer(monkeypatch):
    """Each reading of its clock is half a second after the last."""
    monkeypatch.setattr(compile_time, "time", SimpleNamespace(perf_counter=itertools.count(0, 0.5).__next__))
    return compile_time.CompileTimer()


@pytest.mark.parametrize("frontend", ["terminal", "notebook", "pipe"])
def test_an_interactive_user_is_notified_once_after_two_seconds(frontend, timer, monkeypatch, capsys):
    monkeypatch.setattr(sys, "__stderr__", SimpleNamespace(isatty=lambda: frontend == "terminal"))
    if frontend == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    notice_counts = []
    for _ in range(4):
        with timer.measure():
            notice_counts.append(capsys.readouterr().err.count(compile_time.NOTICE))
    assert notice_counts == [0, 0, frontend != "pipe", 0]


def test_nested_and_failed_compilations_count_once(timer):
    with pytest.raises(TypeError), timer.measure(), timer.measure():
        raise TypeError
    assert timer.seconds == 1.5


def test_a_cpu_helper_gets_no_machine_code_of_its_own(monkeypatch, tmp_path):
    from numba.core.codegen import JITCodeLibrary

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    emitted_names, emit_code = [], JITCodeLibrary._finalize_specific
    monkeypatch.setattr(
        JITCodeLibrary, "_finalize_specific", lambda self: (emitted_names.append(self.name), emit_code(self))
    )

    @compiler.inline
    def double_value(value):
        return 2 * value

    @compiler.kernel
    def add_doubled(a, b):
        return a + double_value(b)

    assert add_doubled(1, 3) == 7
    assert any("add_doubled" in name for name in emitted_names)
    assert not any("double_value" in name for name in emitted_names)


@pytest.mark.cuda
def test_a_cuda_helper_is_compiled_once_and_left_out_of_the_ptx(device, monkeypatch):
    from numba_cuda_mlir import mlir_compiler

    from gpuclust_kernels.runtime.cuda.compiler import ArrayType, compile_kernel

    compiled_names, compile_mlir = [], mlir_compiler.compile_mlir

    def record_compilation(function, *args, **kwargs):
        compiled_names.append(function.__name__)
        return compile_mlir(function, *args, **kwargs)

    monkeypatch.setattr(mlir_compiler, "compile_mlir", record_compilation)

    @portable
    def double_value(value):
        return value + value

    def double_entries(values):
        values[0] = double_value(values[0])
        values[1] = double_value(values[1])

    binary = compile_kernel(double_entries, (ArrayType(np.dtype("f8"), 1),), (9, 0))
    assert compiled_names == ["double_value"]
    assert "double_value" not in binary.ptx
