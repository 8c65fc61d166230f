from functools import partial

from bench.datasets import load_patches, load_pixels, make_embeddings, make_noise
from bench.helpers import make_benchmark_test
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.evaluation import BENCHMARK
from gpuclust._benchmark.harness import Case

make_case = partial(Case, criterion="silhouette")
CASES = [
    make_case(make_blobs, 2_000, 8, k=5, dtype="float64"),
    make_case(load_pixels, 15_000, 3, k=16),
    make_case(make_blobs, 10_000, 16, k=1000, dtype="float64"),
    make_case(load_patches, 10_000, 48, k=10),
    make_case(load_patches, 10_000, 48, k=10, dtype="float64"),
    make_case(make_blobs, 8_000, 33, k=10, metric="manhattan"),
    make_case(make_embeddings, 8_000, 384, k=20, metric="cosine"),
    make_case(make_noise, 6_000, 768, k=10),
    make_case(make_noise, 6_000, 768, k=10, dtype="float64"),
    make_case(make_blobs, 1_000_000, 16, k=64, device="cuda"),
    make_case(make_embeddings, 200_000, 384, k=20, metric="cosine", device="cuda"),
    *(
        case
        for name in ("calinski_harabasz", "davies_bouldin")
        for case in (
            Case(load_pixels, 546_560, 3, k=64, criterion=name),
            Case(make_blobs, 1_000_000, 16, k=8, dtype="float64", criterion=name),
            Case(make_embeddings, 100_000, 384, k=256, criterion=name),
            Case(make_blobs, 50_000_000, 16, k=64, criterion=name, device="cuda"),
        )
    ),
]

test_criteria = make_benchmark_test(BENCHMARK, cases=CASES)
