"""The estimators among scikit-learn's tools, and under its own tests."""

import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.cluster
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuclust
from gpuclust import AGNES, BIRCH, CLARANS, CLIQUE, DBSCAN, DIANA, PAM, KMeans

GROUPS = np.arange(120) % 3
FRAME = pd.DataFrame(
    np.random.default_rng(0).normal(size=(120, 2)) + 20 * GROUPS[:, None],
    np.arange(120) + 7,
    ["a", "b"],
    np.float32,
)
# Each estimator with a parameter, a wrong value of it and the right one.
SEARCHES = [
    *((cls(random_state=0), "n_clusters", 2, 3) for cls in (KMeans, PAM, CLARANS)),
    *((cls(), "n_clusters", 2, 3) for cls in (AGNES, DIANA, BIRCH)),
    (DBSCAN(), "eps", 5, 0.3),
    (CLIQUE(3), "density_threshold", 0.9, 0.1),
]
EACH_SEARCH = pytest.mark.parametrize("search", SEARCHES, ids=lambda search: type(search[0]).__name__)


def score_against_labels(pipeline, X, y):
    return adjusted_rand_score(y, pipeline.fit_predict(X))


@EACH_SEARCH
def test_a_pipeline_of_frames_in_a_parallel_grid_search(search):
    model, name, *values = search
    pipeline = Pipeline([("scale", StandardScaler()), ("model", model)]).set_output(transform="pandas")
    grid = GridSearchCV(
        pipeline,
        {f"model__{name}": values},
        scoring=score_against_labels,
        cv=2,
        n_jobs=2,
        error_score="raise",
    )
    best = grid.fit(FRAME, GROUPS).best_estimator_
    assert (grid.best_index_, grid.best_score_) == (1, 1)
    assert best[-1].feature_names_in_.tolist() == ["a", "b"]
    if hasattr(model, "transform"):
        distances = best.transform(FRAME)
        assert distances.index.equals(FRAME.index)
        assert distances.columns[0] == f"{type(model).__name__.lower()}0"


@EACH_SEARCH
def test_sparse_input_gives_the_labels_of_dense_input(search):
    model = clone(search[0]).set_params(backend="reference")
    np.testing.assert_array_equal(model.fit_predict(scipy.sparse.csr_array(FRAME)), model.fit_predict(FRAME))


def test_agnes_accepts_scikit_learn_parameters():
    expected = sklearn.cluster.AgglomerativeClustering(3, compute_distances=True).fit(FRAME)
    np.testing.assert_allclose(AGNES(**expected.get_params()).fit(FRAME).distances_, expected.distances_)


@pytest.mark.parametrize("name", ["KMeans", "MiniBatchKMeans", "DBSCAN", "Birch", "AgglomerativeClustering"])
def test_a_pipeline_takes_the_same_parameters_after_changing_the_import(name, tmp_path):
    original = make_pipeline(getattr(sklearn.cluster, name)())
    parameters = {key: value for key, value in original.get_params().items() if "__" in key}
    pipeline = make_pipeline(getattr(gpuclust, name)())
    assert parameters.items() <= pipeline.get_params().items()
    gpuclust.save(pipeline.set_params(**parameters).fit(FRAME), tmp_path / "model")
    assert repr(gpuclust.load(tmp_path / "model")) == repr(pipeline)


EXPECTED_FAILURES = tomllib.loads((Path(__file__).parent / "data/scikit_learn_failures.toml").read_text())
SUBSTITUTE = """
import sys, gpuclust, pytest, sklearn.cluster
for name in "KMeans", "MiniBatchKMeans", "DBSCAN", "Birch", "AgglomerativeClustering":
    setattr(sklearn.cluster, name, getattr(gpuclust, name))
pytest.main(["-q", "-c", "pytest.ini", "-p", "no:cacheprovider", "--junitxml=results.xml", *sys.argv[1:]])
"""


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["k_means", "dbscan", "birch", "hierarchical"])
def test_scikit_learn_suite_has_only_expected_failures(tmp_path, name):
    tests = Path(sklearn.cluster.__file__).with_name("tests") / f"test_{name}.py"
    (tmp_path / "pytest.ini").touch()  # or an environment inside this project would get its settings
    subprocess.run([sys.executable, "-c", SUBSTITUTE, tests], cwd=tmp_path, capture_output=True, check=True)
    cases = ElementTree.parse(tmp_path / "results.xml").findall(".//testcase")
    failures = {case.get("name") for case in cases for child in case if child.tag in ("failure", "error")}
    assert len(cases) > len(failures)
    assert failures == {test_id for test_ids in EXPECTED_FAILURES[name].values() for test_id in test_ids}
