"""Distance matrices, merge tables, known classes, coordinates and the advice of choose-k."""

import re
import shlex
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

import gpuclust
from gpuclust._io.options import InputOptions
from gpuclust.cli import _dataset, _measurement, _plots
from gpuclust.cli._options import Settings
from tests.cli.helpers import (
    COORDINATES_CSV,
    invoke,
    invoke_expecting_error,
    parse_summary,
    run_json,
    write_file,
)

pytestmark = pytest.mark.usefixtures("temp_working_directory")

POINTS = np.array([(1, 1), (1, 2), (2, 1), (2, 2), (3, 4), (3, 5), (4, 4), (4, 5)])
NAMES = ["id", "B", "$C$", "[D]", "E", "F", "G", "H"]
DISTANCES = pandas.DataFrame(cdist(POINTS, POINTS), NAMES, NAMES)


@pytest.fixture(autouse=True)
def _write_points(temp_working_directory, monkeypatch):
    monkeypatch.setenv("GPUCLUST_BACKEND", "reference")
    pandas.DataFrame(POINTS, columns=["x", "y"]).assign(point=NAMES).to_csv("in.csv", index=False)


def run(command_line):
    return run_json(*shlex.split(command_line))


def read_steps(command_line):
    table = invoke(*command_line.split(), "--steps").stdout.partition("\n\n")[2]
    return [re.split(r"  +", line.strip())[1:] for line in table.splitlines()[1:]]


def test_merge_table_of_the_textbook_points():
    assert read_steps("agnes in.csv --linkage centroid") == [
        ["1", "{1}", "{2}", "7"],
        ["1", "{3}", "{4}", "6"],
        ["1", "{1, 2}", "{3, 4}", "5"],
        ["1", "{5}", "{6}", "4"],
        ["1", "{7}", "{8}", "3"],
        ["1", "{5, 6}", "{7, 8}", "2"],
        [f"{13**0.5:.6g}", "{1, 2, 3, 4}", "{5, 6, 7, 8}", "1"],
    ]


def test_split_table_of_the_textbook_points():
    steps = read_steps("diana in.csv --name-column point")
    assert steps[0] == ["5", "{id, B, $C$, [D]}", "{E, F, G, H}", "2"]
    assert [float(step[0]) for step in steps] == pytest.approx([5, 2**0.5, 2**0.5, 1, 1, 1, 1], rel=1e-5)


def test_steps_list_the_first_rows_of_a_large_group():
    write_file("x\n?\n" + "".join(f"{value}\n" for value in [99, *range(12)]))
    expected = ["88", "{2}", "{3, 4, 5, 6, 7, 8, 9, 10 and 4 more}", "1"]
    assert read_steps("agnes in.csv --linkage single --skip-bad-rows")[-1] == expected


@pytest.mark.parametrize(
    "arguments", ["diana in.csv --name-column point", "agnes d.csv --metric precomputed"]
)
def test_dendrogram_leaves_have_names(arguments, figures):
    DISTANCES.to_csv("d.csv")
    run(f"{arguments} --plot out.png")
    labels = figures[0].axes[1].get_xticklabels()
    assert sorted(label.get_text() for label in labels) == sorted(NAMES)
    assert not any(label.get_parse_math() for label in labels)


def test_every_leaf_of_fifty_rows_is_named(figures):
    pandas.DataFrame({"state": [f"s{index}" for index in range(50)], "x": np.arange(50) ** 2}).to_csv(
        "in.csv"
    )
    run("agnes in.csv --name-column state --plot out.png")
    assert len({label.get_text() for label in figures[0].axes[1].get_xticklabels()}) == 50


MATRIX_WRITERS = {
    "named.csv": DISTANCES.to_csv,
    "header.csv": lambda path: DISTANCES.to_csv(path, index=False),
    "plain.csv": lambda path: DISTANCES.to_csv(path, index=False, header=False),
    "numbered.csv": DISTANCES.set_axis(range(1, 9)).rename_axis("object").to_csv,
    "lower.csv": DISTANCES.where(np.tri(8, k=-1, dtype=bool)).to_csv,
    "upper.xlsx": DISTANCES.mask(np.tri(8, k=-1, dtype=bool)).to_excel,
    "array.npy": lambda path: np.save(path, DISTANCES),
}


@pytest.mark.parametrize("path", MATRIX_WRITERS)
def test_distance_matrix_layouts(path):
    MATRIX_WRITERS[path](path)
    result = run(f"pam {path} -k 2 --metric precomputed -o out.csv --distance-column")
    assert result["cost"] == pytest.approx(4 + 2 * 2**0.5)
    assert pandas.read_csv("out.csv")["cluster_distance"].sum() == pytest.approx(result["cost"])


def test_advice_for_a_distance_matrix_works():
    DISTANCES.to_csv("d.csv", index=False)
    advice = re.search(r"Pass (--metric \w+)", invoke("agnes", "d.csv", "-c", ",".join(NAMES)).stderr)[1]
    assert run(f"agnes d.csv {advice} --steps")["steps"][-1]["height"] == pytest.approx(
        DISTANCES.values[:4, 4:].mean()
    )
    assert "Pass --metric" not in invoke("kmeans", "d.csv", "-k", "2").stderr
    assert run(f"choose-k d.csv {advice}")["k"] == 2
    assert run(f"kdist d.csv {advice} --min-samples 2")["eps_by_core_percent"]["50"] == 1


def test_compare_samples_a_distance_matrix(monkeypatch):
    monkeypatch.setattr(_measurement, "MIN_SAMPLE_SIZE", 2)
    X = np.tile(POINTS, (3, 1))
    np.save("d.npy", cdist(X, X))
    results = run("compare d.npy --metric precomputed -k 2 --only kmeans,pam,agnes,clique")["results"]
    assert [result.get("clusters") for result in results] == [None, 2, 2, None]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("x,y\n0,1\n1,0\n2,2\n", "", "has 3 rows of 2 numbers"),
        ("a,b,c\n0,,\n1,0,\n,2,0\n", "", "between 'a' and 'c' is missing"),
        ("a,b\n0,1\n2,0\n", "", "symmetric"),
        ("a,b\n0,1\n1,0\n", "--standardize", "not to a distance matrix"),
        ("a,b\n0,1\n1,0\n", "--profile-plot out.png", "which a distance matrix lacks"),
    ],
)
def test_invalid_distance_matrix(text, options, expected):
    assert expected in invoke_expecting_error(
        "agnes", write_file(text), "--metric", "precomputed", *options.split()
    )


def test_compare_scores_against_known_classes():
    iris = load_iris(as_frame=True).frame[::3]
    known_mask = iris.index % 7 > 0
    iris.assign(target=iris["target"].where(known_mask)).to_csv("in.csv", index=False)
    result = run("compare in.csv --truth target --only agnes")
    assert (result["left_out"], result["classes"], result["rows"]) == ({"target": "known classes"}, 3, 50)
    pair = iris["target"][known_mask], gpuclust.AGNES(3).fit_predict(iris.drop(columns="target"))[known_mask]
    [scores] = result["results"]
    assert scores["adjusted_rand"] == pytest.approx(adjusted_rand_score(*pair))
    assert scores["normalized_mutual_information"] == pytest.approx(normalized_mutual_info_score(*pair))
    text = invoke("compare", "in.csv", "--truth", "target", "--only", "agnes").stdout
    assert f"{scores['adjusted_rand']:.3f}" in text.splitlines()[-1]


def test_labels_in_the_comparison_plot_do_not_overlap(figures):
    (iris := load_iris(as_frame=True)).data.to_csv("in.csv", index=False)
    dataset = _dataset.load_dataset(InputOptions([Path("in.csv")]), Settings(), "euclidean")
    _plots.draw_comparison(Path("out.png"), dataset, dict.fromkeys("abcdefgh", iris.target.to_numpy()))
    [figure] = figures
    renderer = FigureCanvasAgg(figure).get_renderer()
    texts = [
        *figure.texts,
        *(text for ax in figure.axes for text in (ax.title, ax.xaxis.label, ax.yaxis.label)),
    ]
    boxes = [text.get_window_extent(renderer) for text in texts if text.get_text()]
    assert len(boxes) == 11
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


@pytest.mark.parametrize(
    "command", ["pam -k 3", "clarans -k 3", "agnes --distance-threshold 99mi", "diana -k 3"]
)
def test_every_command_takes_coordinates(command):
    write_file(COORDINATES_CSV)
    result = run(f"{command} in.csv --lat lat --lon lon -o out.csv --distance-column")
    assert (result["metric"], sorted(result["sizes"])) == ("haversine", [1, 2, 2])
    distances = pandas.read_csv("out.csv")["cluster_distance"]
    assert_allclose([distances[:2].sum(), distances[2:4].sum(), distances[4]], [17.2, 14.7, 0], atol=0.06)
    assert pytest.approx({"lat": -18.1416, "lon": 178.4419}) in [
        item["center"] for item in result["profiles"]
    ]


def test_compare_and_choose_k_take_coordinates():
    write_file(COORDINATES_CSV)
    assert run("compare in.csv --lat lat --lon lon -k 3 --only pam")["results"][0]["silhouette"] > 0.7
    command = run("choose-k in.csv --lat lat --lon lon")["command"]
    assert run(command.removeprefix("gpuclust "))["metric"] == "haversine"


def test_distances_to_cluster_means_are_saved_for_predict():
    write_file("x,y\n0,0\n0,2\n?,0\n50,50\n9,0\n9,4\n")
    options = "--skip-bad-rows --distance-column -o out.csv"
    for arguments in (
        "dbscan in.csv --eps 6 --min-samples 2 --metric manhattan --save-model model",
        "predict model in.csv",
    ):
        run(f"{arguments} {options}")
        assert_array_equal(pandas.read_csv("out.csv")["cluster_distance"], [1, 1, np.nan, np.nan, 2, 2])


@pytest.mark.parametrize(
    ("cluster_count", "options", "expected"),
    [
        (4, "--max-k 6", []),
        (4, "--max-k 3", ["at_max_k"]),
        (4, "--min-k 5 --max-k 7", ["at_min_k"]),
        (1, "", ["weak"]),
    ],
)
def test_choose_k_cautions(cluster_count, options, expected):
    X = np.random.default_rng(0).normal(size=(60, 4)) + 30 * np.eye(4)[np.arange(60) % cluster_count]
    np.save("in.npy", X)
    cautions = run(f"choose-k in.npy --algorithm agnes {options}")["cautions"]
    assert cautions[:1] == expected


def test_no_scaling_hint_for_cosine():
    np.save("in.npy", np.random.default_rng(0).normal(size=(30, 3)) * [1, 1, 0.001])
    assert "--standardize" in parse_summary(invoke("kmeans", "in.npy", "-k", "2"))["Scaling"]
    assert "Scaling" not in parse_summary(invoke("kmeans", "in.npy", "-k", "2", "--metric", "cosine"))


@pytest.mark.parametrize(
    "arguments",
    ["pam in.csv -k 2 --metric gower", "kmeans in.csv -k 2 --categorical point", "dbscan in.csv --eps 0.1"],
)
def test_plots_of_mixed_tables_and_of_noise(arguments, figures):
    result = run(f"{arguments} --plot rows.png --profile-plot profile.png")
    assert len(figures[0].axes[0].collections[0].get_offsets()) == len(POINTS)
    assert len(figures[1].axes[0].images) == (result["clusters"] > 0)
