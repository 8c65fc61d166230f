import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from gpuclust import _diagnostics
from gpuclust.cli._commands import doctor as command

BANNER = "| NVIDIA-SMI 580.1    Driver Version: 580.1    CUDA Version: {} |"


@pytest.fixture
def fake_machine(monkeypatch):
    def configure_machine(output, *packages):
        monkeypatch.setattr(_diagnostics, "_run_nvidia_smi", lambda: output)
        monkeypatch.setattr(
            _diagnostics, "_find_installed", lambda *names: [f"{n} 1.0" for n in names if n in packages]
        )

    return configure_machine


def test_a_machine_without_a_gpu_passes(fake_machine, monkeypatch, capsys):
    fake_machine(None, "numpy")
    monkeypatch.setitem(sys.modules, "cupy", None)
    command()
    assert "jobs run on the CPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("output", "packages", "hint"),
    [
        (BANNER.format("12.4"), [], "none. Run: pip install '.[cuda12]'"),
        (BANNER.format("14.0"), ["cupy-cuda13x"], "1.0. Run: pip install '.[cuda13]'"),
        (BANNER.format("12.8"), ["cupy-cuda13x"], "uninstall cupy-cuda13x && pip install '.[cuda12]'"),
        (BANNER.format("13.0"), ["cupy-cuda13x", "cupy-cuda12x"], "uninstall cupy-cuda12x cupy-cuda13x"),
        (BANNER.format("11.4"), [], "Update it"),
        ("Failed to initialize NVML.\nMore.", [], "NVML. Reinstall the NVIDIA driver"),
    ],
)
def test_the_hint_names_what_to_install(fake_machine, monkeypatch, capsys, output, packages, hint):
    fake_machine(output, *packages)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(typer.Exit):
        command()
    assert hint in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (BANNER.format("11.4"), None),
        (BANNER.format("12.4"), 12),
        (BANNER.format("14.0"), 13),
        ("| NVIDIA-SMI 610.2    KMD Version: 610.2    CUDA UMD Version: 13.3 |", 13),
        (BANNER.format("N/A"), None),
        ("Failed to initialize NVML.", None),
    ],
)
def test_the_makefile_and_doctor_select_the_same_extra(tmp_path, monkeypatch, output, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    command = ["make", "--dry-run", "--always-make", "-C", Path(__file__).parents[2], "demo"]
    recipe = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert _diagnostics._check_driver()[1] == expected
    assert (f'-e ".[cuda{expected}]"' if expected else '-e "."') in recipe


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [510, pytest.param(_diagnostics.N_SAMPLE_ROWS, marks=pytest.mark.thorough)])
def test_a_working_gpu_passes_every_check(device, fake_machine, monkeypatch, rows):
    fake_machine(BANNER.format("13.0"), "cupy-cuda12x", "numba-cuda-mlir")
    monkeypatch.setattr(_diagnostics, "N_SAMPLE_ROWS", rows)
    results = list(_diagnostics.run_diagnostics())
    assert [result for result in results if not result.ok] == []
    assert [result.title for result in results[3:]] == ["GPU", "Tensor cores", *_diagnostics.PRIMITIVES]


@pytest.mark.cuda
def test_wrong_answers_and_crashes_are_reported_and_the_rest_still_runs(
    emulated_device, fake_machine, monkeypatch
):
    fake_machine(None)
    monkeypatch.setattr("gpuclust_kernels.distances.cuda_mma_bounds.TRUNCATIONS_PER_PRODUCT", 1 / 16)
    jobs = {
        "crash": lambda X, name: X[10**9],
        "wrong": lambda X, name: X + len(name),
        "right": lambda X, name: X,
    }
    monkeypatch.setattr(_diagnostics, "PRIMITIVES", {name: (job, 0) for name, job in jobs.items()})
    *_, bounds, crash, wrong, right = _diagnostics.run_diagnostics()
    assert [result.ok for result in (bounds, crash, wrong, right)] == [False, False, False, True]
    assert "exceed" in bounds.text
    assert "IndexError" in crash.text
