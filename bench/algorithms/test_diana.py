import pytest

from bench.datasets import load_cities, load_patches, make_embeddings, make_multiscale, make_noise
from bench.helpers import format_megabytes, make_benchmark_test, measure_peak_bytes, print_row
from gpuclust import DIANA
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.diana import BENCHMARK
from gpuclust._benchmark.harness import Case, time_rounds

CASES = [
    Case(make_blobs, 2000, 8, dtype="float64"),
    Case(make_noise, 2000, 8, dtype="float64"),
    Case(make_multiscale, 1500, 3, metric="manhattan", dtype="float64"),
    Case(make_embeddings, 1500, 128),
    Case(make_blobs, 20_000, 8),
    Case(load_patches, 20_000, 48),
    Case(load_cities, 10_000, 2, metric="haversine", dtype="float64"),
    Case(make_embeddings, 10_000, 384, k=10, metric="cosine"),
    Case(make_blobs, 100_000, 8, device="cuda"),
    Case(make_blobs, 1_000_000, 8, k=10, device="cuda"),
    Case(make_embeddings, 100_000, 128, k=10, metric="cosine", device="cuda"),
]

test_diana = make_benchmark_test(BENCHMARK, title="DIANA: the full tree, or k clusters", cases=CASES)


@pytest.mark.parametrize(("split", "k", "n_rows"), [("average", 10, 100_000), ("nearest", None, 50_000)])
def test_diana_scaling(scale, split, k, n_rows):
    X = make_blobs(max(200, int(n_rows * scale)), 8)
    model = DIANA(k or 2, split=split, compute_full_tree=not k, backend="cpu").fit(X[:5000])
    (_, seconds), peak_bytes = measure_peak_bytes(lambda: time_rounds(lambda: model.fit(X)))
    print_row(f"{len(X):,}", split, k or "full tree", f"{seconds:.3g} s", format_megabytes(peak_bytes))
    assert model.n_clusters_ == (k or 2)
    assert peak_bytes < 1e6 + 1000 * len(X)
