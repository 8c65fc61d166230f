"""Numba compiler pipelines that optimize a kernel once, with its helpers linked in.

By default Numba optimizes every function as a module and emits machine code for it. A helper at depth n
then goes through LLVM n + 1 times, though only the copy inside the kernel ever runs.
"""

from typing import Any

import llvmlite.binding as llvm
from numba import _dynfunc
from numba.core import codegen, compiler

from gpuclust_kernels.runtime.compile_time import compile_timer


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Only shrink the IR before it is inlined. The module's pipeline repeats Numba's function passes."""
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, self._codegen._pass_builder())


class _HelperLibrary(_KernelLibrary):
    """Holds simplified LLVM IR for its callers to link, and no machine code."""

    def _optimize_final_module(self) -> None:
        """The kernel's optimization includes the helper."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(compiler.Compiler):
    library_class = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        with compile_timer.measure():
            return super().compile_extra(function)


class HelperCompiler(KernelCompiler):
    """For functions that only kernels call."""

    library_class = _HelperLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.targetctx.get_executable = _make_null_entry_point  # the context is this compilation's copy
        return super().compile_extra(function)


def _make_null_entry_point(library: Any, descriptor: Any, environment: Any) -> Any:
    """Numba identifies a compiled function by its Python entry point, even if it is never called."""
    library._ensure_finalized()
    return _dynfunc.make_function(descriptor.lookup_module(), library.name, "", 0, environment, (library,))
