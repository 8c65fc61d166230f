"""Saved models: round trips, compatibility with earlier versions, and rejection of corrupt files."""

import io
import json
import pickle
import zipfile

import numpy as np
import pandas
import pytest
import scipy.sparse
import sklearn.cluster
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder, StandardScaler

import gpuclust
from gpuclust._registry import ALGORITHMS_BY_CLASS_NAME
from gpuclust._serialization.archive import VERSION
from tests.serialization.fixtures import FIXTURE_DIRECTORY, FRAME, MODELS, ROWS, collect_results, fit_model


@pytest.fixture(autouse=True)
def _use_reference_backend(monkeypatch):
    monkeypatch.setenv("GPUCLUST_BACKEND", "reference")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gpuclust"


def assert_deep_equal(actual, expected, location="model", tolerance=0):
    if isinstance(expected, np.random.RandomState):
        assert_deep_equal(actual.get_state(), expected.get_state(), location)
    elif isinstance(expected, BaseEstimator | make_column_selector):
        assert type(actual) is type(expected)
        assert_deep_equal(vars(actual), vars(expected), location)
    elif scipy.sparse.issparse(expected):
        assert_deep_equal(actual.toarray(), expected.toarray(), location)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), (
            f"{location}: gpuclust/_serialization must keep every attribute"
        )
        for name in expected:
            assert_deep_equal(actual[name], expected[name], f"{location}.{name}", tolerance)
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), location
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_deep_equal(actual_item, expected_item, location, tolerance)
    elif isinstance(expected, np.ndarray) and expected.dtype == object:
        assert actual.dtype == object, location
        assert_deep_equal(actual.tolist(), expected.tolist(), location)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, location, strict=True)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance, nan_ok=True), location
    else:
        assert actual == expected, location


@pytest.mark.parametrize("name", MODELS)
def test_round_trip_restores_all_attributes(name, path):
    gpuclust.save(model := fit_model(name), path)
    assert_deep_equal(gpuclust.load(path), model)


@pytest.mark.parametrize(
    "file", sorted(FIXTURE_DIRECTORY.glob("v*/*.gpuclust")), ids=lambda f: f"{f.parent.name}-{f.stem}"
)
def test_files_of_earlier_versions_load(file):
    model, expected = gpuclust.load(file), json.loads(file.with_suffix(".json").read_text())
    old, new = (item[-1] if hasattr(item, "steps") else item for item in (model, fit_model(file.stem)))
    assert vars(old).keys() == vars(new).keys()
    actual = collect_results(file.stem, model)
    assert_deep_equal({name: actual[name] for name in expected}, expected, tolerance=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_schema_matches_format_version(name, path):
    """An earlier release would call a file with a new parameter or field damaged, rather than newer."""

    def read_schema(file):
        document = json.loads(zipfile.Path(file, "model.json").read_text())
        steps = [
            (step["kind"], set(step.get("parameters", ())), set(step.get("fitted", ())))
            for step in document["steps"]
        ]
        return set(document), set(document["read_options"] or ()), steps

    gpuclust.save(fit_model(name), path)
    assert read_schema(path) == read_schema(FIXTURE_DIRECTORY / f"v{VERSION}" / f"{name}.gpuclust")


def test_every_estimator_is_registered_and_has_a_fixture():
    classes = {
        kind.__name__ for name in gpuclust.__all__ if isinstance(kind := getattr(gpuclust, name), type)
    }
    assert classes == set(ALGORITHMS_BY_CLASS_NAME)
    assert {name.lower() for name in classes - {"AgglomerativeClustering"}} <= set(MODELS)


@pytest.mark.cuda
def test_gpu_model_loads_on_cpu(device, path):
    import cupy

    model = gpuclust.KMeans(3, init=ROWS[1:4], backend="cuda").fit(cupy.asarray(ROWS))
    gpuclust.save(model, path)
    loaded = gpuclust.load(path)
    assert (type(loaded.labels_), loaded.backend, loaded.backend_) == (np.ndarray, None, "cuda")
    np.testing.assert_array_equal(loaded.predict(ROWS), model.labels_.get())
    device_labels = gpuclust.load(path, backend="cuda").predict(cupy.asarray(ROWS))
    np.testing.assert_array_equal(device_labels.get(), loaded.labels_)


@pytest.mark.parametrize(
    ("make_model", "error", "message"),
    [
        (lambda: gpuclust.KMeans(), NotFittedError, "not fitted"),
        (lambda: sklearn.cluster.DBSCAN().fit(ROWS), TypeError, "not <class 'sklearn"),
        (lambda: StandardScaler().fit(ROWS), TypeError, "one gpuclust estimator"),
        (lambda: "model.gpuclust", TypeError, "not <class 'str'>"),
        (
            lambda: make_pipeline(FunctionTransformer(abs), gpuclust.DBSCAN()).fit(ROWS),
            TypeError,
            "FunctionT",
        ),
        (lambda: gpuclust.KMeans(2, init=lambda X, k, **_: X[:k]).fit(ROWS), TypeError, "init=.* is code"),
        (lambda: fit_model("kmeans").set_params(init=np.array([{}])), TypeError, "cannot hold"),
    ],
)
def test_unsupported_model_preserves_existing_file(make_model, error, message, path):
    path.write_text("old")
    with pytest.raises(error, match=message):
        gpuclust.save(make_model(), path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_disk_full_preserves_existing_file(path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    path.write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        gpuclust.save(fit_model("kmeans"), path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_corruption_is_rejected_or_has_no_effect(path):
    original = (FIXTURE_DIRECTORY / "v1" / "kmeans.gpuclust").read_bytes()
    expected, offsets = (
        gpuclust.load(FIXTURE_DIRECTORY / "v1" / "kmeans.gpuclust"),
        range(0, len(original), 7),
    )
    flipped = [
        original[:offset] + bytes([original[offset] ^ 0x41]) + original[offset + 1 :] for offset in offsets
    ]
    for content in [*flipped, *(original[:offset] for offset in offsets[::20]), pickle.dumps(expected)]:
        path.write_bytes(content)
        try:
            assert_deep_equal(gpuclust.load(path), expected)
        except ValueError as error:
            assert str(error).startswith(f"{path} is damaged, or is not a gpuclust model: ")  # noqa: PT017


def rewrite_fixture(name, path, field=None, change=None, header_overrides=(), compression=zipfile.ZIP_STORED):
    """Copy the version 1 fixture `name` to `path`, with `change` applied to `field` and valid checksums."""
    with zipfile.ZipFile(FIXTURE_DIRECTORY / "v1" / f"{name}.gpuclust") as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    document = json.loads(entries["model.json"]) | dict(header_overrides)
    fields = document["steps"][-1]["fitted"]
    if field and isinstance(fields[field], dict):
        entry = fields[field]["$array"]
        np.save(buffer := io.BytesIO(), change(np.load(io.BytesIO(entries[entry]))))
        entries[entry] = buffer.getvalue()
    elif field:
        fields[field] = change(fields[field])
    with zipfile.ZipFile(path, "w", compression) as archive:
        for entry, content in (entries | {"model.json": json.dumps(document)}).items():
            archive.writestr(entry, content)
    return path


def test_newer_version_suggests_upgrade(path):
    assert gpuclust.load(rewrite_fixture("kmeans", path)).n_clusters == 3
    with pytest.raises(ValueError, match=r"format version 99, from gpuclust '7\.0'.* Upgrade"):
        gpuclust.load(rewrite_fixture("kmeans", path, header_overrides={"version": 99, "written_by": "7.0"}))


def test_version_1_is_migrated_and_saved_again_as_the_current_version(path):
    model = gpuclust.load(FIXTURE_DIRECTORY / "v1" / "kmeans.gpuclust")
    assert not hasattr(model, "read_options_")
    gpuclust.save(model, path)
    document = json.loads(zipfile.Path(path, "model.json").read_text())
    assert (document["version"], document["read_options"]) == (VERSION, None)
    assert_deep_equal(gpuclust.load(path), model)
    with pytest.raises(ValueError, match="lacks 'read_options'"):
        gpuclust.load(rewrite_fixture("kmeans", path, header_overrides={"version": 2}))


@pytest.mark.parametrize("options", [[], {"files": "a"}, {"skip_lines": -1}, {"separator": 5}, {"header": 1}])
def test_invalid_read_options_are_rejected(options, path):
    with pytest.raises(ValueError, match="is damaged"):
        gpuclust.load(
            rewrite_fixture("kmeans", path, header_overrides={"version": 2, "read_options": options})
        )


def test_unknown_classes_and_compressed_entries_are_rejected(path):
    step = {"name": "", "kind": "load", "parameters": {}, "fitted": {}}
    with pytest.raises(ValueError, match="list of steps"):
        gpuclust.load(rewrite_fixture("kmeans", path, header_overrides={"steps": [step]}))
    with pytest.raises(ValueError, match="compressed"):
        gpuclust.load(rewrite_fixture("kmeans", path, compression=zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    ("name", "field", "change"),
    [
        ("kmeans", "labels_", lambda labels: labels.astype(object)),
        ("kmeans", "cluster_centers_", lambda centers: centers[:, :1]),
        ("kmeans", "metric", lambda _: "haversine"),
        ("kmeans", "inertia_", lambda _: None),
        ("pam", "p", lambda _: 0),
        ("pam-precomputed", "medoid_indices_", lambda rows: rows + 48),
        ("dbscan", "core_sample_indices_", lambda rows: rows + 48),
        ("dbscan", "components_", lambda rows: rows[1:]),
        ("agnes", "linkage_matrix", lambda matrix: matrix[::-1]),
        ("agnes", "linkage_matrix", lambda matrix: matrix * [0, 1, 1, 1]),
        ("birch", "node_entries", lambda entries: entries + (entries > 3)),
        ("birch", "node_entries", lambda entries: entries[:, ::-1]),
        ("birch", "entry_children", lambda children: children[::-1]),
        ("birch", "entry_means", lambda means: means * np.nan),
        ("birch", "root", lambda _: 0),
        ("clique", "labelling_columns", lambda columns: columns + 2),
        ("clique", "cluster_units", lambda units: units - 1),
        ("clique", "clusters", lambda counts: counts * 2),
        ("clique", "n_intervals_", lambda _: 10**9),
    ],
)
def test_invalid_field_values_are_rejected(name, field, change, path):
    with pytest.raises(ValueError, match="is damaged"):
        gpuclust.load(rewrite_fixture(name, path, field, change))


@pytest.mark.parametrize(
    "transformer",
    [
        make_column_transformer((StandardScaler(), [True, False]), remainder="passthrough"),
        make_column_transformer((StandardScaler(), FRAME.columns[:1]), remainder=MinMaxScaler()),
        make_column_transformer((MinMaxScaler(), np.array([1]))).set_params(
            transformer_weights={"minmaxscaler": 2}
        ),
        make_pipeline(
            StandardScaler().set_output(transform="pandas"), PCA(1, random_state=np.random.RandomState(0))
        ),
        OneHotEncoder(
            categories=[[0, 1], np.array([0.5])],
            dtype=np.float32,
            handle_unknown="ignore",
            sparse_output=False,
        ),
        SimpleImputer(missing_values=pandas.NA, strategy="constant", fill_value=-1),
    ],
    ids=["mask", "index", "weights", "nested", "categories", "pandas-na"],
)
def test_pipeline_variants_transform_alike(transformer, path):
    model = make_pipeline(transformer, gpuclust.KMeans(1)).fit(FRAME)
    gpuclust.save(model, path)
    loaded = gpuclust.load(path)
    assert type(loaded[0].transform(FRAME)) is type(model[0].transform(FRAME))
    np.testing.assert_array_equal(loaded.transform(FRAME), model.transform(FRAME))
    np.testing.assert_array_equal(loaded[0].get_feature_names_out(), model[0].get_feature_names_out())
    np.testing.assert_array_equal(
        loaded.fit(FRAME[:9])[0].transform(FRAME), model.fit(FRAME[:9])[0].transform(FRAME)
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"kind": "PCA"', '"kind": "KernelPCA"'),
        ('"$type": "numpy.float64"', '"$type": "numpy.load"'),
        ('"$type": "numpy.float64"', '"$function": "load"'),
        ('"$type": "numpy.float64"', '"$import": "os"'),
        ('"n_samples_"', '"transform"'),
        ('"sparse_threshold"', '"n_jobs"'),
        ('"_n_features_outs": [2]', '"_n_features_outs": [0]'),
        ('"n_features_in_": 2', '"n_features_in_": 1'),
        ('"input_summary": null', '"input_summary": {"quantiles": [1, 2, 3, 4]}'),
    ],
)
def test_invalid_transformers_are_rejected(old, new, path):
    with zipfile.ZipFile(FIXTURE_DIRECTORY / "v3" / "kmeans-mixed.gpuclust") as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    document = json.dumps(json.loads(entries["model.json"]))
    assert old in document
    with zipfile.ZipFile(path, "w") as archive:
        for entry, content in (entries | {"model.json": document.replace(old, new, 1)}).items():
            archive.writestr(entry, content)
    with pytest.raises(ValueError, match="is damaged"):
        gpuclust.load(path)
