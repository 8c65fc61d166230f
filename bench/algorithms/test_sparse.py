"""Sparse TF-IDF rows against scikit-learn. With ``-s``, the tests print docs/benchmarks/sparse.md."""

import re
import sysconfig
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
import sklearn.metrics
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.neighbors import NearestNeighbors

import gpuclust
from bench.helpers import format_megabytes, measure_peak_bytes, print_row
from gpuclust._benchmark.hardware import get_gpu_name
from gpuclust._benchmark.harness import time_rounds

MIN_PARAGRAPH_WORDS = 12
WARM_UP_ROWS = 600
TOPIC_COUNT, TOPIC_WORD_FRACTION, MEAN_WORD_COUNT = 200, 0.3, 120
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(get_gpu_name() is None, reason="needs a GPU")),
]


@cache
def load_docstrings():
    """Distinct docstring paragraphs of top-level standard modules, NumPy, SciPy and scikit-learn."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paths += [
        path for each in (np, scipy, sklearn) for path in sorted(Path(each.__file__).parent.rglob("*.py"))
    ]
    sources = (path.read_text(errors="ignore") for path in paths)
    docstrings = (text for source in sources for text in re.findall(r'"""(.*?)"""', source, re.DOTALL))
    paragraphs = (paragraph.split() for text in docstrings for paragraph in re.split(r"\n\s*\n", text))
    documents = dict.fromkeys(" ".join(words) for words in paragraphs if len(words) >= MIN_PARAGRAPH_WORDS)
    return TfidfVectorizer().fit_transform(documents)


@cache
def make_topics(n_rows=100_000, n_features=50_000):
    """Word frequencies follow Zipf's law. Some of a document's words come from its topic's own ranking."""
    rng, cumulative = np.random.default_rng(1), np.cumsum(1 / np.arange(1, n_features + 1))
    lengths = 1 + (MEAN_WORD_COUNT * rng.lognormal(-0.125, 0.5, n_rows)).astype(int)
    rows = np.repeat(np.arange(n_rows, dtype=np.int32), lengths)
    ranks = cumulative.searchsorted(rng.random(len(rows)) * cumulative[-1])
    offsets = rng.integers(n_features, size=TOPIC_COUNT)[rng.integers(TOPIC_COUNT, size=n_rows)]
    ranks += offsets[rows] * (rng.random(len(rows)) < TOPIC_WORD_FRACTION)
    columns = rng.permutation(n_features).astype(np.int32)[ranks % n_features]
    counts = scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), (n_rows, n_features))
    return TfidfTransformer().fit_transform(counts)


def compare_calls(title, X, device, run_gpuclust, run_baseline):
    """Print both times, and return both outputs. gpuclust's time is the median of three calls."""
    run_gpuclust(X[:WARM_UP_ROWS], backend=device)
    actual, seconds = time_rounds(lambda: run_gpuclust(X, backend=device), 3)
    expected, baseline_seconds = time_rounds(lambda: run_baseline(X))
    shape = f"{X.shape[0]:,} x {X.shape[1]:,}, {X.nnz:,} values"
    times = f"{seconds:.2f} s", f"{baseline_seconds:.2f} s", f"{baseline_seconds / seconds:.1f}x"
    print_row(device, shape, title, *times)
    return actual, expected


def compare_estimators(title, X, device, name, **parameters):
    def fit_model(module, rows, **options):
        return getattr(module, name)(**parameters, **options).fit(rows)

    return compare_calls(title, X, device, partial(fit_model, gpuclust), partial(fit_model, sklearn.cluster))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dataset", "k", "max_iter"),
    [
        *((load_docstrings, k, max_iter) for k, max_iter in [(10, 20), (100, 10), (500, 5)]),
        *((make_topics, k, max_iter) for k, max_iter in [(10, 20), (100, 3), (500, 1)]),
    ],
)
def test_lloyd(dataset, k, max_iter, device):
    X = dataset()
    init = X[np.random.default_rng(1).choice(X.shape[0], k, replace=False)].toarray()
    title = f"KMeans, k={k}, {max_iter} iterations"
    actual, expected = compare_estimators(
        title, X, device, "KMeans", n_clusters=k, init=init, max_iter=max_iter
    )
    assert actual.n_iter_ == expected.n_iter_
    assert actual.inertia_ == pytest.approx(expected.inertia_, 0.005)  # the libraries break ties differently


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["KMeans", "MiniBatchKMeans"])
@pytest.mark.parametrize(("dataset", "k"), [(load_docstrings, 10), (load_docstrings, 50), (make_topics, 10)])
def test_default_fit(dataset, k, name, device):
    title = f"{name}, k={k}, defaults"
    actual, expected = compare_estimators(title, dataset(), device, name, n_clusters=k, random_state=0)
    assert actual.inertia_ <= 1.01 * expected.inertia_


@pytest.mark.parametrize("device", DEVICES)
def test_all_pairs(device):
    X, labels = load_docstrings()[::3], np.arange(load_docstrings().shape[0])[::3] % 10
    actual, expected = compare_estimators("DBSCAN, cosine", X, device, "DBSCAN", eps=0.5, metric="cosine")
    assert sklearn.metrics.adjusted_rand_score(actual.labels_, expected.labels_) > 0.99
    actual, expected = compare_calls(
        "10 nearest neighbors, cosine",
        X,
        device,
        partial(gpuclust.nearest_neighbors, k=10, metric="cosine"),
        lambda rows: NearestNeighbors(n_neighbors=10, metric="cosine").fit(rows).kneighbors(rows),
    )
    is_nonzero = np.diff(X.indptr) > 0  # scikit-learn puts two zero rows at distance 1
    np.testing.assert_allclose(actual[1][is_nonzero], expected[0][is_nonzero], atol=1e-12)
    actual, expected = compare_calls(
        "Silhouette",
        X,
        device,
        lambda rows, backend: gpuclust.metrics.silhouette_score(
            rows, labels[: rows.shape[0]], backend=backend
        ),
        lambda rows: sklearn.metrics.silhouette_score(rows, labels),
    )
    assert actual == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("k", [10, 100, 500])
def test_peak_memory(k):
    X, model = make_topics(), gpuclust.KMeans(k, max_iter=3, random_state=0, backend="cpu")
    model.fit(X[:WARM_UP_ROWS])
    peak_bytes = measure_peak_bytes(lambda: model.fit(X))[1]
    sizes = X.data.nbytes + X.indices.nbytes, model.cluster_centers_.nbytes
    print_row(k, *map(format_megabytes, (*sizes, peak_bytes)))
    assert peak_bytes < 2 * sizes[0] + 8 * sizes[1]
