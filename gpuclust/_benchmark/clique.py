"""CLIQUE. Each implementation returns the sizes of the full-dimensional clusters."""

import numpy as np
from scipy import ndimage

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.harness import ALL_DEVICES, Benchmark, BenchmarkRun, Case, Implementation
from gpuclust._benchmark.results import GPUCLUST

MAX_PAIRS_FOR_PYCLUSTERING = 2 * 10**8  # it tests every row against every cell
BASELINE_ERROR_FRACTION = 0.02  # of the rows: pyclustering assigns a row on a bin edge to the lower cell


def run_gpuclust(X: Array, case: Case) -> list[int]:
    model = gpuclust.CLIQUE(case.n_intervals, case.density_threshold, backend=case.device).fit(X)
    return [cluster.size for cluster in model.clusters_ if len(cluster.dimensions) == case.n_features]


def run_pyclustering(X: Array, case: Case) -> list[int]:
    from pyclustering.cluster.clique import clique

    model = clique(X.tolist(), case.n_intervals, int(case.density_threshold * len(X))).process()
    return list(map(len, model.get_clusters()))


def measure_clique(run: BenchmarkRun[list[int]]) -> None:
    X = run.case.load_input()
    sizes = run.time_implementation(X)
    histogram = np.histogramdd(X.astype(float), run.case.n_intervals)[0]
    components, n_components = ndimage.label(histogram / len(X) > run.case.density_threshold)
    expected = sorted(ndimage.sum_labels(histogram, components, range(1, n_components + 1)), reverse=True)
    if run.is_baseline:
        difference = abs(sum(expected) - sum(sizes))
        assert difference <= BASELINE_ERROR_FRACTION * len(X), f"the clusters differ by {difference:g} rows"
    else:
        assert sizes == expected, "the sizes of the full-dimensional clusters are incorrect"


BENCHMARK = Benchmark(
    "CLIQUE",
    measure_clique,
    [
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation(
            "pyclustering",
            "pyclustering",
            run_pyclustering,
            supports=lambda case: (
                case.n_rows * case.n_intervals**case.n_features <= MAX_PAIRS_FOR_PYCLUSTERING
            ),
            note="searches only the full space, while gpuclust searches every subspace",
        ),
    ],
    [Case(make_blobs, 20_000, 2, n_intervals=20, density_threshold=0.004)],
)
