import numpy as np

from bench.datasets import load_cities, load_patches, make_embeddings, make_multiscale, make_noise
from bench.helpers import make_benchmark_test
from gpuclust._benchmark import hdbscan
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.harness import Case, Implementation

TITLE = f"HDBSCAN, `min_cluster_size={hdbscan.MIN_CLUSTER_SIZE}`, `min_samples={hdbscan.MIN_SAMPLES}`"
QUADRATIC = ("scikit-learn",)
LOW_DIM_CASES = [
    Case(make_blobs, 10_000, 30, excluded=QUADRATIC),
    Case(make_blobs, 20_000, 16, excluded=QUADRATIC),
    Case(load_patches, 20_000, 12, excluded=QUADRATIC),
    Case(make_noise, 20_000, 8, excluded=QUADRATIC),
    Case(make_blobs, 50_000, 5, excluded=QUADRATIC),
    Case(make_multiscale, 100_000, 3, excluded=QUADRATIC),
    Case(load_cities, 234_908, 2, dtype="float64", excluded=QUADRATIC),
    Case(make_blobs, 1_000_000, 2, excluded=QUADRATIC),
]
HIGH_DIM_CASES = [Case(make_blobs, 5000, 100), Case(make_embeddings, 2500, 384), Case(make_blobs, 2000, 768)]
CUDA_CASES = [
    Case(make_blobs, 100_000, 16, device="cuda"),
    Case(make_blobs, 10_000_000, 3, device="cuda", excluded=("cuML", "flashlib")),
    Case(make_embeddings, 1_000_000, 384, device="cuda", excluded=("cuML", "flashlib")),
]


def run_quitefastmst(X, case):
    from quitefastmst import mst_euclid

    return mst_euclid(X, hdbscan.MIN_SAMPLES - 1)[0]


QUITEFASTMST = Implementation(
    "quitefastmst", "quitefastmst", run_quitefastmst, note="returns only the spanning tree, with no clusters"
)


def measure_fit_or_tree(run):
    if run.implementation is not QUITEFASTMST:
        hdbscan.measure_hdbscan(run)
        return
    X = run.case.load_input()
    length = run.time_implementation(X).sum(dtype=np.float64)
    expected = hdbscan.fit_gpuclust(X, run.case).linkage_matrix_[:, 2].sum()
    assert np.isclose(length, expected, rtol=1e-4), f"its tree has length {length:g}, not {expected:g}"


test_high_dim = make_benchmark_test(
    hdbscan.BENCHMARK, title=f"{TITLE}, 100 to 768 columns", cases=HIGH_DIM_CASES
)
test_low_dim_against_a_spanning_tree = make_benchmark_test(
    hdbscan.BENCHMARK,
    title=f"{TITLE}, 2 to 30 columns",
    measure=measure_fit_or_tree,
    implementations=[
        hdbscan.BENCHMARK.implementations[0],
        QUITEFASTMST,
        *hdbscan.BENCHMARK.implementations[1:],
    ],
    cases=LOW_DIM_CASES,
)
test_on_cuda = make_benchmark_test(hdbscan.BENCHMARK, title=TITLE, cases=CUDA_CASES)
