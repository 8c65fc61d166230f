"""Gower's distance on a table of mixed types, against R's `cluster` package."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from bench.helpers import format_megabytes, measure_peak_bytes, print_row
from gpuclust import AGNES, CLARANS, DBSCAN, DIANA, PAM
from gpuclust._benchmark.hardware import get_gpu_name
from gpuclust._benchmark.harness import time_rounds

N_CLUSTERS, MISSING_FRACTION = 8, 0.05
R_PROGRAM = """
library(cluster)
table <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE, na.strings = "")
for (name in grep("^rank", names(table))) table[[name]] <- ordered(table[[name]], 0:4)
cat(system.time(distances <- daisy(table, "gower", warnType = FALSE))[[3]])
for (variant in c("original", "faster")) {
  seconds <- system.time(fit <- pam(distances, %d, variant = variant, keep.diss = FALSE))[[3]]
  cat("", seconds, format(fit$objective[[2]] * nrow(table), digits = 15))
}
"""


def make_customers(n_rows, seed=1):
    """Return 10 numeric, 5 nominal, 2 ordinal and 3 boolean columns, in groups that overlap."""
    rng = np.random.default_rng(seed)
    groups = rng.integers(N_CLUSTERS, size=n_rows)

    def draw_levels(n_levels):
        typical = rng.integers(n_levels, size=N_CLUSTERS)[groups]
        return np.where(rng.random(n_rows) < 0.6, typical, rng.integers(n_levels, size=n_rows))

    table = pd.DataFrame(
        {f"number{i}": rng.normal(rng.normal(size=N_CLUSTERS)[groups]) for i in range(10)}
        | {f"text{i}": np.array(list("abcdefgh"))[draw_levels(4 + i)] for i in range(5)}
        | {f"rank{i}": pd.Categorical.from_codes(draw_levels(5), range(5), ordered=True) for i in range(2)}
        | {f"flag{i}": pd.array(draw_levels(2) == 1, "boolean") for i in range(3)}
    )
    return table.mask(rng.random(table.shape) < MISSING_FRACTION)


@pytest.mark.skipif(shutil.which("Rscript") is None, reason="needs R and its cluster package")
@pytest.mark.parametrize("n_rows", [2_000, 5_000])
def test_pam_against_r(n_rows, scale, tmp_path):
    table = make_customers(int(n_rows * scale))
    flags = [name for name in table if name.startswith("flag")]
    text = table.assign(**{name: table[name].map({True: "TRUE", False: "FALSE"}) for name in flags})
    text.to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "pam.R").write_text(R_PROGRAM % N_CLUSTERS)
    output = subprocess.check_output(["Rscript", "pam.R", "table.csv"], cwd=tmp_path, text=True)
    daisy_seconds, pam_seconds, cost, faster_seconds, _ = map(float, output.split())
    model = PAM(N_CLUSTERS, metric="gower", random_state=0, backend="cpu")
    model.fit(table)
    seconds = time_rounds(lambda: model.fit(table), 3)[1]
    totals = daisy_seconds + pam_seconds, daisy_seconds + faster_seconds
    cells = (f"{total:.3g} s | {total / seconds:.0f}x" for total in totals)
    print_row(f"{len(table):,}", f"{seconds:.3g} s", *cells, f"{model.inertia_ / cost:.4f}")
    assert model.inertia_ < 1.01 * cost


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("model", "n_rows"),
    [
        pytest.param(PAM(N_CLUSTERS, random_state=0), 50_000, id="PAM"),
        pytest.param(CLARANS(N_CLUSTERS, random_state=0), 50_000, id="CLARANS"),
        pytest.param(DBSCAN(0.1), 20_000, id="DBSCAN"),
        pytest.param(AGNES(N_CLUSTERS, linkage="single"), 20_000, id="single"),
        pytest.param(AGNES(N_CLUSTERS, linkage="average"), 10_000, id="average"),
        pytest.param(DIANA(N_CLUSTERS), 10_000, id="DIANA"),
    ],
)
def test_large_fits(model, n_rows, backend, scale):
    if backend == "cuda" and get_gpu_name() is None:
        pytest.skip("needs a GPU")
    table = make_customers(int(n_rows * scale))
    model.set_params(metric="gower", backend=backend).fit(table[:2000])  # warm-up
    (_, seconds), peak_bytes = measure_peak_bytes(lambda: time_rounds(lambda: model.fit(table)))
    print_row(model, f"{len(table):,}", f"{seconds:.3g} s", format_megabytes(peak_bytes))
    assert peak_bytes < 10**9
