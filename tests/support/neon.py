"""Runs every job with the kernels shaped as for Arm, and compiles each of them for AArch64 as well.

``python -m tests.support.neon``, with an empty kernel cache. The Arm code is not run.
"""

import re

import llvmlite.binding as llvm
from numba.core.codegen import CPUCodeLibrary

from gpuclust_kernels.runtime.cpu import host

TRIPLE = "aarch64-unknown-linux-gnu"


def compile_for_arm(text):
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(features="+neon", opt=2)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


def main():
    host.CPU_FEATURES, host.REGISTER_BYTES, host.N_VECTOR_REGISTERS = frozenset({"neon"}), 16, 32
    optimize, listings = CPUCodeLibrary._optimize_final_module, []

    def compile_and_optimize(library):
        text = str(library._final_module)
        if re.search(r"define .*cpython", text):  # a kernel, with its helpers linked in
            assert "llvm.x86" not in text, library.name
            listings.append(compile_for_arm(text))
        optimize(library)

    CPUCodeLibrary._optimize_final_module = compile_and_optimize
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    from tests.support.differential import JOBS, check_random_case

    for seed in range(20 * len(JOBS)):
        check_random_case(seed, metrics=["euclidean"])
    for seed in range(0, 40 * len(JOBS), len(JOBS)):  # distances, under every metric
        check_random_case(seed)
    fused = sum(bool(re.search(r"fmla\s+v\d+\.(4s|2d)", listing)) for listing in listings)
    print(f"{len(listings)} kernels compiled for AArch64, {fused} with vector multiply-adds")
    assert fused


if __name__ == "__main__":
    main()
