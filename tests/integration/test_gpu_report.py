"""`bench/gpu_report.py`, on a temporary project whose tests fail, crash and hang."""

import json

from bench import gpu_report

TESTS = """
import os, pytest
pytestmark = pytest.mark.cuda
def test_fails(): assert 1 == 2
def test_crashes(): os._exit(1)
def test_passes(): pass
"""
CONFTEST = 'def pytest_addoption(parser): parser.addoption("--scale")'
BENCHMARKS = """
import time, pytest
from gpuclust._benchmark.results import Result
@pytest.mark.parametrize("name", ["hangs", "gpuclust", "baseline"])
def test_cuda(record_property, name):
    time.sleep(1000 * (name == "hangs"))
    seconds = 0.5 if name == "gpuclust" else 2
    record_property("result", Result("A title", "a case", name, "cuda", seconds=seconds))
"""


def test_report_continues_after_failures_crashes_and_timeouts(tmp_path, monkeypatch):
    files = {"tests/test_a.py": TESTS, "bench/conftest.py": CONFTEST, "bench/test_b.py": BENCHMARKS}
    for name, text in (files | {"bench/test_c.py": "import missing_baseline", "pytest.ini": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(gpu_report, "MAX_WORKERS", 1)
    monkeypatch.setattr(gpu_report, "TEST_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(gpu_report, "DIAGNOSTICS_SCRIPT", "")
    assert gpu_report.main(["--out", str(tmp_path / "out")], tmp_path) == 1
    report = json.loads((tmp_path / "out/report.json").read_text())
    markdown = (tmp_path / "out/report.md").read_text()
    assert [entry["outcome"] for entry in report["tests"]] == ["failed", "crashed or timed out", "passed"]
    assert "| a case | 500 ms | **2 s** | 4.00x |" in markdown
    for expected in [
        "[hangs]`: crashed or timed out",
        "missing_baseline",
        "assert 1 == 2",
        "No GPU was found",
    ]:
        assert expected in markdown
