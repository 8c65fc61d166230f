"""The CPU kernels at other vector widths than the host's, with every access bounds-checked."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpuclust_kernels.runtime.cpu.host import CPU_FEATURES

TARGETS = {
    "host": {},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma,+bmi,+bmi2"},
    "sse2": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"},
}
MIN_SIMD_TESTS = 12  # detects a `simd_variant` marker that no longer matches any parameters


def run_simd_tests(variables, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "simd", "--ignore", "tests/support", *options]
    environment = os.environ | variables | {"NUMBA_BOUNDSCHECK": "1"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= MIN_SIMD_TESTS


@pytest.mark.thorough
@pytest.mark.parametrize("target", [name for name in TARGETS if name == "host" or name in CPU_FEATURES])
def test_parity(target):
    run_simd_tests(TARGETS[target])


@pytest.mark.thorough
@pytest.mark.skipif("avx512vnni" in CPU_FEATURES, reason="test_parity runs these kernels natively")
def test_parity_with_emulated_avx512(tmp_path):
    run_simd_tests({"NUMBA_CACHE_DIR": str(tmp_path)}, "-p", "tests.support.avx512")


@pytest.mark.thorough
def test_the_kernels_compile_for_neon(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.neon"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
