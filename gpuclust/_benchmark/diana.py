"""DIANA. Each implementation returns the labels if the case sets `k`, and else the full tree's heights."""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import compute_expected_distances, sample_indices
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import to_host
from gpuclust._benchmark.harness import ALL_DEVICES, Benchmark, BenchmarkRun, Case, Implementation
from gpuclust._benchmark.results import GPUCLUST

MAX_ROWS_FOR_R = 2000  # R's implementation takes cubic time
MAX_ROWS_FOR_REFERENCE = 2000
N_CHECKED_ROWS = 40
R_SCRIPT = """
x <- matrix(readBin("X", "double", {n_values}), ncol = {n_features}, byrow = TRUE)
writeBin(sort(cluster::diana(x, metric = "{metric}", keep.diss = FALSE)$height), "heights")
"""


def run_gpuclust(X: Array, case: Case) -> Array:
    model = gpuclust.DIANA(case.k or 2, metric=case.metric, compute_full_tree=not case.k, backend=case.device)
    return model.fit(X).labels_ if case.k else model.fit(X).distances_


def run_r_cluster(X: Array, case: Case) -> Array:
    with tempfile.TemporaryDirectory() as directory:
        X.astype(np.float64).tofile(Path(directory, "X"))
        script = R_SCRIPT.format(n_values=X.size, n_features=X.shape[1], metric=case.metric)
        subprocess.run(["Rscript", "-"], input=script, text=True, cwd=directory, check=True)
        return np.fromfile(Path(directory, "heights"))


@cache
def is_r_installed() -> bool:
    command = ["Rscript", "-e", "library(cluster)"]
    return bool(shutil.which("Rscript")) and not subprocess.run(command, capture_output=True).returncode


def is_valid_remainder(X: Array, member_mask: Array, metric: str) -> bool:
    """Return whether no sampled member is closer, on average, to the splinter group than to the members."""
    members = np.flatnonzero(member_mask)
    distances = compute_expected_distances(
        X[members[sample_indices(len(members), N_CHECKED_ROWS)]], X, metric
    )
    mean_within = distances[:, members].sum(axis=1) / max(len(members) - 1, 1)
    return (mean_within <= distances[:, ~member_mask].mean(axis=1) * (1 + 1e-9)).all()


def measure_diana(run: BenchmarkRun[Array]) -> None:
    """Check a small tree against the reference backend, and others against a second fit's first split."""
    case, X = run.case, run.case.load_input()
    output = to_host(run.time_implementation(X))
    is_small_tree = not case.k and len(X) <= MAX_ROWS_FOR_REFERENCE
    backend = "reference" if is_small_tree else case.device
    model = gpuclust.DIANA(metric=case.metric, compute_full_tree=True, backend=backend).fit(X)
    if is_small_tree:
        assert np.allclose(output, model.distances_, rtol=1e-12, atol=0), "the heights are incorrect"
    else:
        has_converged = any(is_valid_remainder(X, model.labels_ == label, case.metric) for label in (0, 1))
        assert has_converged, "the first split is incomplete"
        assert np.array_equal(output, model.cut(case.k) if case.k else model.distances_), "two fits differ"


BENCHMARK = Benchmark(
    "DIANA, full tree",
    measure_diana,
    [
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation(
            "R cluster",
            "subprocess",
            run_r_cluster,
            supports=lambda case: not case.k and case.n_rows <= MAX_ROWS_FOR_R and is_r_installed(),
            note="includes R's startup time of about 0.15 s",
        ),
    ],
    [Case(make_blobs, 1000, 8, dtype="float64")],
)
