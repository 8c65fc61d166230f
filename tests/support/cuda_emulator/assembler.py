"""Assembles PTX with NVIDIA's ptxas, and reports the kernel's resource usage."""

import functools
import hashlib
import importlib.metadata
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class AssemblyError(Exception):
    pass


class Assembly(NamedTuple):
    registers: int
    shared_bytes: int
    stack_bytes: int  # local arrays that did not stay in registers, and spills
    spilled_bytes: int
    performance_warnings: tuple[str, ...]  # wgmma that is serialized, an injected wait, an ignored setmaxnreg


@functools.cache
def _find_ptxas():
    """The program's path and version."""
    for name in ("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"):
        for wheel in importlib.metadata.distributions(name=name):
            return next(file for file in wheel.files if file.stem == "ptxas").locate(), wheel.version
    raise AssemblyError("ptxas is missing: install the emulator extra, which brings nvidia-cuda-nvcc")


def assemble(ptx, architecture, cache):
    """Assemble for `architecture`, such as "sm_75", whatever target the PTX names."""
    ptx = re.sub(r"\.target\s+\w+", f".target {architecture}", ptx)
    program, version = _find_ptxas()
    log = cache / f"{hashlib.sha256((version + ptx).encode()).hexdigest()[:32]}.ptxas"
    if not log.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as directory:
            Path(directory, "kernel.ptx").write_text(ptx)
            command = [program, "--verbose", f"--gpu-name={architecture}", "kernel.ptx"]
            process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
            if process.returncode:
                raise AssemblyError(f"ptxas failed for {architecture}:\n{process.stderr}")
            Path(directory, "log").write_text(process.stdout + process.stderr)
            os.replace(Path(directory, "log"), log)
    text = log.read_text()
    warnings = tuple(re.findall(r"\(C75\d\d\) (.*)", text))
    text = text[text.index("Compiling entry function") :]
    units = ("registers", "bytes smem", "bytes stack frame", "bytes spill stores")
    counts = (int(match[1]) if (match := re.search(rf"(\d+) {unit}", text)) else 0 for unit in units)
    return Assembly(*counts, warnings)
