"""`gpuclust bench` reports times only for outputs that pass their check."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from gpuclust._benchmark import dbscan
from gpuclust._benchmark.harness import BenchmarkRun, Implementation
from gpuclust._benchmark.results import GPUCLUST
from gpuclust.cli._bench import BENCHMARK_NAMES
from tests.cli.helpers import invoke, invoke_expecting_error


@pytest.fixture(autouse=True)
def _minimize_rounds(monkeypatch):
    monkeypatch.setattr(BenchmarkRun, "idle_seconds", 0)
    monkeypatch.setattr(BenchmarkRun, "target_seconds", 0)
    monkeypatch.setenv("OMP_NUM_THREADS", "")  # so that monkeypatch restores it after the command sets it


def invoke_bench(monkeypatch, implementations, *options):
    case = replace(dbscan.BENCHMARK.cases[0], n_rows=300, eps=3, dtype="float64")
    monkeypatch.setattr(
        dbscan, "BENCHMARK", replace(dbscan.BENCHMARK, cases=[case], implementations=implementations)
    )
    return invoke("bench", "--only", "dbscan", *options)


def label_all_as_noise(X, case):
    return np.full(len(X), -1)


def test_incorrect_raising_and_missing_baselines_are_not_counted(monkeypatch):
    implementations = [
        *(each for each in dbscan.BENCHMARK.implementations if each.name in (GPUCLUST, "scikit-learn")),
        Implementation("incorrect", "numpy", label_all_as_noise),
        Implementation("raising", "numpy", lambda X, case: 1 / 0),
        Implementation("missing", "no_such_module", None),
    ]
    result = invoke_bench(monkeypatch, implementations)
    assert result.exit_code == 0
    assert re.search(
        r"cpu +[\d.]+ m?s +[\d.]+x  scikit-learn [\d.]+ m?s, incorrect failed, raising failed", result.stdout
    )
    assert re.search(
        "incorrect on DBSCAN: not counted.*\n.*raising on DBSCAN: ZeroDivisionError", result.stdout
    )
    assert "Not installed  missing" in result.stdout


def test_incorrect_gpuclust_output_fails_the_command(monkeypatch):
    result = invoke_bench(monkeypatch, [Implementation(GPUCLUST, "gpuclust", label_all_as_noise)], "--json")
    assert (result.exit_code, result.stderr) == (1, "Error: gpuclust failed on: DBSCAN.\n")
    (record,) = json.loads(result.stdout)["results"]
    assert list(record) == ["job", "case", "contender", "device", "seconds", "remark"]
    assert record["seconds"] is None


def test_unknown_benchmark_is_rejected():
    assert "--only takes backends, kmeans" in invoke_expecting_error("bench", "--only", "optics")


@pytest.mark.thorough
@pytest.mark.parametrize("name", BENCHMARK_NAMES)
def test_every_benchmark_passes_its_check(name):
    assert invoke("bench", "--only", name, "--scale", "0.1").exit_code == 0
