"""The subcommands, from their arguments to their output."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas
import pytest
from sklearn.datasets import load_iris
from sklearn.metrics import calinski_harabasz_score, davies_bouldin_score, silhouette_score
from sklearn.preprocessing import StandardScaler

import gpuclust
from gpuclust.cli import _console, _criteria, _demo, _measurement
from tests.cli.helpers import (
    COORDINATES_CSV,
    SAMPLE_CSV,
    invoke,
    invoke_expecting_error,
    parse_summary,
    run_json,
    run_kmeans,
    run_kmeans_expecting_error,
    write_file,
)

pytestmark = pytest.mark.usefixtures("temp_working_directory")

ROOT = Path(__file__).parents[2]


def test_summary_fields():
    summary = run_kmeans(write_file(SAMPLE_CSV))
    assert summary["Columns used"] == "x, y"
    assert summary["Left out"] == "id (identifier with leading zeros), name (text)"
    assert summary["Cluster sizes"] == "0: 3, 1: 3"
    assert summary["Inertia"].startswith("1.583333 ")
    assert summary["Backend"] == "reference"
    assert " s to fit" in summary["Time"]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_labels_match_the_estimator(metric):
    X = np.random.default_rng(0).normal(size=(200, 3))
    np.save("in.npy", X)
    run_kmeans("in.npy", "-k", "5", "--metric", metric, "--seed", "3", "--output", "labels.npy")
    expected = (
        gpuclust.KMeans(5, metric=metric, refine=True, random_state=3, backend="reference").fit(X).labels_
    )
    np.testing.assert_array_equal(np.load("labels.npy"), expected)


ALGORITHMS = {
    "kmeans -k 3": lambda: gpuclust.KMeans(3, refine=True, random_state=4),
    "pam -k 3 --metric minkowski --p 3": lambda: gpuclust.PAM(3, metric="minkowski", p=3, random_state=4),
    "clarans -k 3 --numlocal 1": lambda: gpuclust.CLARANS(3, numlocal=1, random_state=4),
    "agnes --metric manhattan -k 4": lambda: gpuclust.AGNES(4, metric="manhattan", linkage="average"),
    "diana --distance-threshold 2 --full-tree": lambda: gpuclust.DIANA(None, distance_threshold=2),
    "birch --max-subclusters 20": lambda: gpuclust.BIRCH(threshold=0, max_subclusters=20),
    "dbscan --eps 0.3 --min-samples 4": lambda: gpuclust.DBSCAN(0.3, min_samples=4),
    "hdbscan --min-samples 3 --selection leaf": lambda: gpuclust.HDBSCAN(
        5, 3, cluster_selection_method="leaf"
    ),
    "clique --intervals 5 --density-threshold 0.1": lambda: gpuclust.CLIQUE(5, 0.1),
}


@pytest.fixture
def customer_rows():
    """Three groups in age and income, written to in.csv."""
    rng = np.random.default_rng(0)
    X = np.tile([[25, 20e3], [45, 90e3], [70, 40e3]], (25, 1)) + rng.normal(size=(75, 2)) * [3, 5e3]
    np.savetxt("in.csv", X, "%.17g", ",", header="age,income", comments="")
    return X


@pytest.mark.parametrize("command_line", ALGORITHMS)
def test_each_algorithm_labels_saves_and_draws(command_line, customer_rows, figures):
    name, *options = command_line.split()
    outputs = "--output", "out.npy", "--save-model", "model", "--plot", "out.png"
    result = run_json(name, "in.csv", *options, "--standardize", "--seed", "4", *outputs)
    X = customer_rows if name == "clique" else StandardScaler().fit_transform(customer_rows)
    expected = ALGORITHMS[command_line]().set_params(backend="reference").fit(X)
    np.testing.assert_array_equal(np.load("out.npy"), expected.labels_)
    assert result["sizes"] == np.bincount(expected.labels_[expected.labels_ >= 0]).tolist()
    assert result["noise"] == (expected.labels_ < 0).sum()
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    assert len(figures[0].axes) == 1 + (name in ("agnes", "diana", "hdbscan"))
    if not hasattr(expected, "predict"):
        assert "cannot label new rows" in invoke_expecting_error("predict", "model", "in.csv")
        return
    # A subset has another mean and variance, which would change the labels. Its columns are reordered.
    write_file("income,note,age\n" + "".join(f"{y},7,{x}\n" for x, y in customer_rows[1::3]), "new.csv")
    assert run_json("predict", "model", "new.csv", "--output", "new.npy")["columns"] == ["age", "income"]
    np.testing.assert_array_equal(np.load("new.npy"), expected.predict(X[1::3]))


def test_criteria_and_centers(customer_rows, monkeypatch):
    result = run_json("kmeans", "in.csv", "-k", "3", "--standardize", "--output", "out.npy")
    X, labels = StandardScaler().fit_transform(customer_rows), np.load("out.npy")
    scores = [score(X, labels) for score in (silhouette_score, calinski_harabasz_score, davies_bouldin_score)]
    assert list(result["criteria"].values()) == pytest.approx(scores)
    np.testing.assert_allclose(result["centers"], [customer_rows[labels == k].mean(axis=0) for k in range(3)])
    monkeypatch.setattr(_criteria, "SILHOUETTE_SAMPLE_SIZE", 40)
    summary = run_kmeans("in.csv")
    assert re.match(r"silhouette [\d.]+ \(on a sample of 40 rows\), Calinski", summary["Criteria"])
    sampled = run_json("kmeans", "in.csv", "-k", "3", "--standardize")
    assert list(sampled["criteria"].values())[1:] == pytest.approx(scores[1:])
    assert "income outweighs age" in summary["Scaling"]
    assert run_kmeans("in.csv", "-k", "1")["Criteria"].startswith("none")


def test_clique_rules_use_the_input_names_and_units(customer_rows):
    options = "--intervals", "5", "--density-threshold", "0.1", "--backend", "reference", "--standardize"
    rule = parse_summary(invoke("clique", "in.csv", *options, "--output", "out.npy"))["Rule 0"]
    selected = [eval(rule, {"age": age, "income": income}) for age, income in customer_rows]
    np.testing.assert_array_equal(selected, np.load("out.npy") == 0)


@pytest.mark.parametrize("options", [(), ("--intervals", "6", "--density-threshold", "0.08")])
def test_each_printed_rule_selects_the_rows_with_its_label(options):
    frame = load_iris(as_frame=True).data
    frame.to_csv("in.csv", index=False)
    rules = run_json("clique", "in.csv", *options, "--output", "out.npy")["rules"]
    summary = parse_summary(invoke("clique", "in.csv", *options, "--backend", "reference"))
    labels = np.load("out.npy")
    assert len(rules) == labels.max() + 1 > 1
    for label, rule in enumerate(rules):
        assert summary[f"Rule {label}"] == rule
        np.testing.assert_array_equal(frame.eval(rule), labels == label)


def test_dendrogram_leaves_have_the_files_row_numbers(figures):
    run_json("agnes", write_file("x,y\n0,0\n?,1\n0,1\n9,9\n9,7\n"), "--skip-bad-rows", "--plot", "out.png")
    assert [label.get_text() for label in figures[0].axes[1].get_xticklabels()] == ["1", "3", "4", "5"]
    assert figures[0].axes[1].get_xlabel() == "data row from 1"


def test_library_errors_have_the_files_row_numbers():
    message = run_kmeans_expecting_error(write_file("x,y\n1,2\n?,1\n1e200,0\n9,7\n"), "--skip-bad-rows")
    assert "data row 3 (counting from 1)" in message


@pytest.mark.parametrize(
    "options",
    [
        "--standardize --seed 7",
        "--algorithm clarans --metric minkowski --p 3 --seed 3",
        "--algorithm diana --metric manhattan",
        "--algorithm birch --standardize",
    ],
)
def test_suggested_command_repeats_the_scored_fit(options):
    X = np.random.default_rng(0).uniform(size=(40, 3)) * [1, 5, 90]
    rows = "".join(f"{a:.4f}:{b:.4f}:{c:.4f}\n" for a, b, c in X).replace(".", ",")
    path = write_file(f"Title\na:b, cm:c\n?:1:1\n{rows}", "my data.csv")
    read_arguments = "--skip-lines 1 --separator : --decimal-comma --skip-bad-rows -c a -c 'b, cm'"
    choice = run_json("choose-k", path, "--max-k", "4", *shlex.split(f"{read_arguments} {options}"))
    fit = run_json(*shlex.split(choice["command"])[1:])
    expected = {name: choice["scores"][name][choice["ks"].index(choice["k"])] for name in fit["criteria"]}
    assert fit["criteria"] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("eps", "labels"),
    [
        ("18km", [0, 0, 1, 1, -1]),
        ("10.8mi", [0, 0, 1, 1, -1]),
        ("10.6 miles", [-1, -1, 0, 0, -1]),
        ("17000 m", [-1, -1, 0, 0, -1]),
    ],
)
def test_dbscan_on_coordinates(eps, labels):
    """Versailles is 17.2 km from Paris, and Croydon 14.7 km from London."""
    arguments = write_file(COORDINATES_CSV), "--lat", "lat", "--lon", "lon", "--min-samples", "2"
    run_json("dbscan", *arguments, "--eps", eps, "--output", "out.npy", "--save-model", "model")
    run_json("predict", "model", "in.csv", "--output", "again.npy")
    assert np.load("out.npy").tolist() == np.load("again.npy").tolist() == labels
    assert run_json("kdist", *arguments)["eps_km"] == pytest.approx(17.2, abs=0.1)


def test_kdist_matches_automatic_eps(customer_rows, figures):
    eps = gpuclust.suggest_eps(customer_rows, 4, backend="reference")
    summary = parse_summary(
        invoke("kdist", "in.csv", "--min-samples", "4", "--backend", "reference", "--plot", "k.svg")
    )
    assert float(summary["Suggested"].partition(",")[0]) == eps
    assert run_json("dbscan", "in.csv", "--min-samples", "4")["eps"] == eps
    assert figures[0].axes[0].texts[0].get_text() == f"eps = {eps:.4g}"


@pytest.mark.parametrize("algorithm", ["kmeans", "agnes"])
def test_choose_k(algorithm, customer_rows, figures):
    options = "in.csv", "--standardize", "--algorithm", algorithm, "--max-k", "5"
    result = run_json("choose-k", *options, "--plot", "k.png")
    assert (result["k"], result["ks"]) == (3, [2, 3, 4, 5])
    assert [ax.texts[0].get_text() for ax in figures[0].axes] == ["k = 3"] * 2
    text = invoke("choose-k", *options, "--backend", "reference").stdout
    assert re.search(r"^3 .* silhouette, .*elbow$", text, re.MULTILINE)
    single_fit = run_json(*shlex.split(re.search("Suggested +gpuclust (.*)", text)[1]))
    assert single_fit["criteria"]["silhouette"] == pytest.approx(result["scores"]["silhouette"][1])


def test_choose_k_on_coordinates_does_not_depend_on_the_longitude(figures):
    centers = np.repeat([[0, -4], [0, 0], [3, 4]], 15, axis=0)
    latitudes, longitudes = (centers + np.random.default_rng(0).normal(0, 0.3, centers.shape)).T
    choices = []
    for shifted in (longitudes, longitudes % 360 - 180):
        np.save("in.npy", np.c_[latitudes, shifted])
        options = "--metric", "haversine", "--algorithm", "agnes", "--max-k", "4", "--plot", "k.png"
        choices.append(run_json("choose-k", "in.npy", *options))
        assert (choices[-1]["k"], list(choices[-1]["scores"])) == (3, ["silhouette"])
    assert choices[0]["scores"]["silhouette"] == pytest.approx(choices[1]["scores"]["silhouette"])
    assert [ax.get_ylabel() for ax in figures[0].axes] == ["mean silhouette"]


def test_compare(customer_rows):
    results = {
        row["algorithm"]: row for row in run_json("compare", "in.csv", "-k", "3", "--standardize")["results"]
    }
    assert list(results) == [command_line.split()[0] for command_line in ALGORITHMS]
    assert all(row["seconds"] > 0 and row["peak_bytes"] > 0 for row in results.values())
    single_fit = run_json("dbscan", "in.csv", "--standardize", *results["dbscan"]["options"].split())
    assert (results["dbscan"]["clusters"], results["dbscan"]["noise"]) == (
        single_fit["clusters"],
        single_fit["noise"] / 75,
    )
    assert results["dbscan"]["silhouette"] == single_fit["criteria"]["silhouette"]


def test_compare_skips_with_a_reason(customer_rows, monkeypatch, figures):
    def raise_memory_error(*_):
        raise MemoryError("A tree needs 9 bytes")

    monkeypatch.setattr(gpuclust.AGNES, "fit", raise_memory_error)
    options = (
        "--only",
        "kmeans,agnes,pam",
        "--metric",
        "manhattan",
        "--backend",
        "reference",
        "--plot",
        "c.pdf",
    )
    *_, kmeans_line, agnes_line, pam_line = invoke("compare", "in.csv", *options).stdout.splitlines()
    assert re.fullmatch("kmeans +skipped: cannot use the manhattan metric", kmeans_line)
    assert re.fullmatch("agnes +skipped: A tree needs 9 bytes", agnes_line)
    assert re.fullmatch(r"pam +[\d.]+ s +[\d.]+ MB +8 +0.0% +[\d.]+ +- +reference", pam_line)
    assert [ax.get_title() for ax in figures[0].axes] == ["pam"]


@pytest.mark.parametrize(("power", "max_sample_size"), [(1, 256_000), (2, 4000)])
def test_slow_fit_is_skipped_after_pilot_runs(monkeypatch, power, max_sample_size):
    sizes = []

    def fake_time_fit(model, X, weights, trace_memory=False):
        sizes.append(len(X))
        return _measurement.Measurement(model, 0.05 * (len(X) / 1000) ** power, 1)

    monkeypatch.setattr(_measurement, "_time_fit", fake_time_fit)
    with pytest.raises(_measurement.TimeLimitError, match="about 55 min") if power == 2 else nullcontext():
        _measurement.measure_fit(gpuclust.PAM(), np.zeros((256_000, 1)), 30)
    assert max(sizes) == max_sample_size


def test_peak_memory_measures_only_the_fit():
    class AllocatingKMeans(gpuclust.KMeans):
        def fit(self, X):
            np.ones(10**6)

    assert _measurement.measure_fit(AllocatingKMeans(), np.zeros((10, 1)), 30).peak_bytes == pytest.approx(
        8e6, rel=0.01
    )


def test_a_model_from_the_command_works_in_python(customer_rows):
    run_json("kmeans", "in.csv", "-k", "3", "--standardize", "--save-model", "model", "--output", "out.npy")
    frame = pandas.DataFrame(customer_rows, columns=["age", "income"])
    np.testing.assert_array_equal(
        gpuclust.load("model", backend="reference").predict(frame), np.load("out.npy")
    )


def test_a_model_from_python_works_in_the_command(customer_rows):
    gpuclust.save(model := gpuclust.KMeans(3, backend="reference").fit(customer_rows), "model")
    assert run_json("predict", "model", "in.csv")["sizes"] == np.bincount(model.labels_).tolist()
    assert "takes 2 columns" in invoke_expecting_error("predict", "model", "in.csv", "--columns", "age")


def test_plot_labels_are_not_parsed_as_formulas(figures):
    run_kmeans(write_file(SAMPLE_CSV.replace("x,y", r"$\frac$,y"), "$_^$.csv"), "--plot", "out.svg")
    assert figures[0].axes[0].get_xlabel() == r"$\frac$"


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    assert invoke("kmeans", write_file(SAMPLE_CSV), "-k", "2", "--backend", "reference").stderr == ""
    monkeypatch.setattr(_console, "is_stderr_terminal", lambda: True)
    result = invoke("kmeans", "in.csv", "-k", "2", "--backend", "reference", "--json")
    assert "Iterations" in result.stderr
    assert json.loads(result.stdout)["rows"] == 6


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("dbscan in.csv --lat lat", "must be given together"),
        (
            "dbscan in.csv --lat lon --lon lat",
            "'lon', data row 5 (counting from 1): 178.442 is not a latitude",
        ),
        ("dbscan in.csv --lat lat --lon lon --eps 2", "2km, 2m or 2mi"),
        ("dbscan in.csv --lat lat --lon lon --standardize", "would distort"),
        ("dbscan in.csv --lat lat --lon lon --columns lat", "Omit --columns"),
        ("dbscan in.csv --eps 2km", "needs coordinates"),
        ("dbscan in.csv --eps nan", "must be a distance"),
        ("pam in.csv --metric haversine --columns lat", "LATITUDE,LONGITUDE"),
        ("pam in.csv --p 3", "--metric minkowski"),
        ("agnes in.csv -k 2 --distance-threshold 1", "only one"),
        ("agnes in.csv --linkage ward --metric cosine", "needs Euclidean"),
        ("clique in.csv --intervals 1000000000", "Lower --intervals"),
        ("kdist in.csv --min-samples 6", "more than the file has rows"),
        ("compare in.csv --only optics", "--only takes"),
        ("compare in.csv --only pam", "no algorithm ran"),
        ("choose-k in.csv --min-k 5 --max-k 3", "is above"),
        ("choose-k in.csv --min-k 5", "less than the number of rows"),
        ("choose-k in.csv --metric manhattan --algorithm kmeans", "another --algorithm"),
        ("predict in.csv in.csv", "is not a gpuclust model"),
        ("predict absent in.csv", "absent: No such file"),
        ("kmeans absent.csv --plot out.gif", "--plot out.gif must"),
        ("kmeans absent.csv --save-model absent/model", "cannot be written"),
        ("kmeans in.csv --save-model .", "must be a file"),
        ("kmeans absent.csv --save-model a.png --plot a.png", "both name"),
        ("kmeans in.csv --save-model in.csv", "is the input file"),
    ],
)
def test_error_messages(command_line, expected):
    write_file(COORDINATES_CSV)
    assert expected in invoke_expecting_error(*command_line.split(), "--backend", "reference")


def test_plot_without_matplotlib_stops_before_reading(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "gpuclust.plot")
    assert "pip install matplotlib" in run_kmeans_expecting_error("absent.csv", "--plot", "out.png")


@pytest.mark.parametrize("error", [ValueError, TypeError, MemoryError, RuntimeError])
def test_estimator_errors_print_one_line(monkeypatch, error):
    def raise_error(*_):
        raise error("the cause [and] a hint")

    monkeypatch.setattr(gpuclust.KMeans, "fit", raise_error)
    assert run_kmeans_expecting_error(write_file(SAMPLE_CSV)) == "Error: the cause [and] a hint\n"


@pytest.mark.parametrize("option", [("-k", "0"), ("--metric", "l7"), ("--backend", "tpu"), ("--seed", "-1")])
def test_invalid_option_values(option):
    assert option[0] in run_kmeans_expecting_error(write_file(SAMPLE_CSV), *option)


def test_missing_file():
    assert run_kmeans_expecting_error("absent.csv") == "Error: absent.csv does not exist.\n"


def test_help_imports_no_large_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "gpuclust.cli", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "kmeans" in result.stdout
    assert not re.search(r"\| +(numpy|numba|sklearn|duckdb)$", result.stderr, re.MULTILINE)


def test_documented_commands_run(customer_rows, figures):
    pages = (ROOT / "docs/command-line.md").read_text() + (ROOT / "README.md").read_text()
    for name in ("customers.csv", "new.csv", "table.csv"):
        shutil.copy("in.csv", name)
    write_file(COORDINATES_CSV, "visits.csv")
    lines = re.findall(r"^gpuclust (.*\.csv.*)", pages, re.MULTILINE)
    assert len(lines) > 4
    for command_line in lines:
        assert run_json(*shlex.split(command_line, comments=True))["rows"] in (5, 75)


def test_doctor_and_version(monkeypatch):
    monkeypatch.setattr("gpuclust._diagnostics.run_diagnostics", lambda: [("Driver", "too old", False)])
    result = invoke("doctor")
    assert (result.exit_code, result.stdout.split(), result.stderr) == (
        1,
        ["Driver", "PROBLEM:", "too", "old"],
        "",
    )
    assert invoke("--version").stdout == f"gpuclust {gpuclust.__version__}\n"


def test_demo(monkeypatch):
    pixels = _demo.load_photo_pixels()
    assert pixels.shape == (546_560, 3)
    monkeypatch.setattr(_demo, "load_photo_pixels", lambda: pixels[::200].copy())
    summary = parse_summary(invoke("demo", "-k", "2", "--backend", "reference"))
    assert summary["Backend"] == "reference"
    inertia, baseline_inertia = (
        float(re.match(r"[\d.]+ s, inertia ([\d,]+)", summary[name])[1].replace(",", ""))
        for name in ("gpuclust", "scikit-learn")
    )
    assert inertia == pytest.approx(baseline_inertia, rel=0.01)
