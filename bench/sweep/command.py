"""The command line against a pandas and scikit-learn script with the same output, each in a new process."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas

from gpuclust._benchmark.harness import Benchmark, Implementation
from gpuclust._benchmark.results import GPUCLUST

SCRIPT = """
import pandas
from sklearn import cluster, metrics
table = pandas.read_csv("{path}", engine="pyarrow")
labels = cluster.{estimator}.fit_predict(table)
table.assign(cluster=labels).to_csv("out.csv", index=False)
X, labels = table[labels >= 0], labels[labels >= 0]
if 1 < len(set(labels)) < len(labels):
    print(metrics.silhouette_score(X, labels, sample_size=10_000, random_state=0))
    print(metrics.calinski_harabasz_score(X, labels), metrics.davies_bouldin_score(X, labels))
"""


def make_benchmark(options, estimator):
    """`options` for the command, and scikit-learn's `estimator`, are templates of the case's fields."""

    def get_command(path, case):
        return "-m", "gpuclust.cli", *options.format(case=case).split(), path, "--output", "out.csv"

    def get_script(path, case):
        return "-c", SCRIPT.format(path=path, estimator=estimator.format(case=case))

    implementations = [
        Implementation(GPUCLUST, "gpuclust", get_command),
        Implementation("scikit-learn", "sklearn", get_script),
    ]
    return Benchmark(f"gpuclust {options.split()[0]}", measure_process, implementations)


def measure_process(run):
    """The harness warms a baseline up on the first rows, so each row count gets its own input file."""
    with TemporaryDirectory() as directory:

        def run_process(X):
            if not (path := Path(directory, f"{len(X)}.csv")).exists():
                pandas.DataFrame(X).add_prefix("x").to_csv(path, index=False)
            command = sys.executable, *run.implementation.function(path.name, run.case)
            subprocess.run(command, cwd=directory, check=True, capture_output=True)

        X = run.case.load_input()
        run_process(X)
        run.time_call(run_process, X)
        output = pandas.read_csv(Path(directory, "out.csv"), engine="pyarrow")
    assert np.allclose(output.drop(columns="cluster"), X), "the output rows differ from the input"


KMEANS = make_benchmark("kmeans -k {case.k}", "KMeans({case.k}, random_state=0)")
DBSCAN = make_benchmark("dbscan --eps {case.eps}", "DBSCAN({case.eps}, n_jobs=-1)")
HDBSCAN = make_benchmark("hdbscan", "HDBSCAN(n_jobs=-1)")
AGNES = make_benchmark("agnes -k {case.k}", "AgglomerativeClustering({case.k})")
