"""The package as users get it: installed outside the checkout, without the extras."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import SAMPLE_CSV

ROOT = Path(__file__).parents[2]


@pytest.mark.thorough
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_runs(origin, tmp_path):
    """The git URL gives the last commit, and the wheel the working tree."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_command(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        return result.stdout if result.returncode == 0 else f"failed: {result.stderr}"

    run_command(sys.executable, "-m", "venv", "venv")
    pip, gpuclust = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/gpuclust"
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run_command(pip, "wheel", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    assert "Successfully installed" in run_command(pip, "install", requirement)
    (tmp_path / "in.csv").write_text(SAMPLE_CSV, encoding="utf-8")
    assert "0: 3, 1: 3" in run_command(gpuclust, "kmeans", "in.csv", "-k", "2", "--output", "out.csv")
    assert (tmp_path / "out.csv").read_text(encoding="utf-8").startswith("id,name,x,y,cluster\n005,")
    assert "times scikit-learn's" in run_command(gpuclust, "demo")
    assert "pip install matplotlib" in run_command(gpuclust, "kmeans", "in.csv", "--plot", "out.png")
    assert "x  scikit-learn " in run_command(gpuclust, "bench", "--only", "dbscan", "--scale", "0.1")
