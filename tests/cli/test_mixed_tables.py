"""Text, booleans, missing values and weights, from the fit to `predict`."""

import json
import re
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import gpuclust
from gpuclust.cli import _preprocessing
from tests.cli.helpers import invoke, invoke_expecting_error, parse_summary, run_json, write_file
from tests.cli.tables import make_customers

pytestmark = pytest.mark.usefixtures("temp_working_directory")

CUSTOMERS, SEGMENTS = make_customers()
NUMBERS, CATEGORIES = ["age", "spend", "visits", "has_app"], ["plan", "region"]
MIXED_OPTIONS = "-k 3 --categorical plan,region --impute --standardize"


@pytest.fixture(autouse=True)
def _write_customers(temp_working_directory, monkeypatch):
    monkeypatch.setenv("GPUCLUST_BACKEND", "reference")
    CUSTOMERS.to_csv("in.csv", index=False)


def run(command_line):
    return run_json(*shlex.split(command_line))


def get_error(command_line):
    return invoke_expecting_error(*shlex.split(command_line))


def make_expected_preprocessing():
    return make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), NUMBERS),
        (
            make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")),
            CATEGORIES,
        ),
    )


def test_documented_workbook_example():
    page = (Path(__file__).parents[2] / "docs/tables.md").read_text()
    fit_command, predict_command = (
        re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("\\\n", "").splitlines()
    )
    (customers, segments), (new_customers, new_segments) = make_customers(600), make_customers(90, seed=1)
    customers.to_excel("customers.xlsx", index=False)
    new_customers.to_excel("next-month.xlsx", index=False)
    fit_result, predict_result = (invoke(*shlex.split(line)[1:]) for line in (fit_command, predict_command))
    assert (fit_result.stderr, predict_result.stderr) == ("", "")
    for line in re.search(r"```text\n(.*?)```", page, re.DOTALL)[1].splitlines():
        assert line in fit_result.stdout.splitlines()
    labeled, scored = (
        pandas.read_excel(name, engine="openpyxl") for name in ("segments.xlsx", "scored.xlsx")
    )
    pandas.testing.assert_frame_equal(labeled[customers.columns], customers, check_dtype=False)
    results = pandas.concat([labeled, scored])
    assert results[["cluster", "cluster_distance"]].notna().all(axis=None)
    assert adjusted_rand_score(np.r_[segments, new_segments], results["cluster"]) > 0.95
    assert Path("profile.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("path", ["in.csv", "in.parquet"])
def test_labels_and_distances_match_a_scikit_learn_pipeline(path, monkeypatch):
    monkeypatch.setattr(_preprocessing, "DECODED_ROW_BATCH_SIZE", 50)
    CUSTOMERS.to_parquet("in.parquet")
    result = run(f"kmeans {path} {MIXED_OPTIONS} -o out.csv --distance-column --save-model model")
    expected = make_pipeline(make_expected_preprocessing(), gpuclust.KMeans(3, random_state=0)).fit(CUSTOMERS)
    output = pandas.read_csv("out.csv")
    assert_array_equal(output["cluster"], expected[-1].labels_)
    assert_allclose(output["cluster_distance"], expected.transform(CUSTOMERS).min(axis=1))
    assert_allclose(gpuclust.load("model").transform(CUSTOMERS), expected.transform(CUSTOMERS))
    assert result["missing"] == CUSTOMERS[["age", "spend", "visits", "plan"]].isna().sum().to_dict()
    assert result["encoded_columns"][4:6] == ["plan=basic", "plan=plus"]
    for profile in result["profiles"]:
        rows = CUSTOMERS[output["cluster"] == profile["cluster"]]
        assert (profile["size"], profile["center"]["plan"]) == (len(rows), rows["plan"].mode()[0])
        assert profile["center"]["spend"] == pytest.approx(rows["spend"].mean())
    assert run("kmeans out.csv -k 3 --impute")["columns"] == NUMBERS


@pytest.mark.parametrize(("options", "columns"), [("", NUMBERS), ("--categorical plan", [*NUMBERS, "plan"])])
def test_missing_values_are_counted_and_each_advice_works(options, columns):
    message = get_error(f"kmeans in.csv -k 3 {options}")
    incomplete_mask = CUSTOMERS[columns].isna().any(axis=1)
    assert f"Rows affected: {incomplete_mask.sum()} of 120" in message
    assert "--impute" in message
    assert run(f"kmeans in.csv -k 3 {options} --impute")["rows"] == 120
    assert "--skip-bad-rows" in message
    run(f"kmeans in.csv -k 3 {options} --skip-bad-rows -o out.npy --save-model model")
    assert_array_equal(np.load("out.npy") == -2, incomplete_mask)
    assert "--impute" not in get_error("predict model in.csv")
    run("predict model in.csv --skip-bad-rows -o again.npy")
    assert_array_equal(np.load("again.npy"), np.load("out.npy"))


def test_advice_for_a_text_column_can_be_pasted_into_a_shell():
    path = write_file('x,"$(a), [b]"\n1,=u\n2,=u\n9,v\n')
    arguments = "kmeans", path, "-k", "2", "-c", "x", "-c", "$(a), [b]"
    advice = re.search(r"pass (--categorical .*)\.$", invoke_expecting_error(*arguments))[1]
    summary = parse_summary(invoke(*arguments, *shlex.split(advice), "-o", "out.csv"))
    assert "x 1.50; $(a), [b] =u" in (summary["Center 0"], summary["Center 1"])
    assert "1,'=u," in Path("out.csv").read_text()


def test_a_table_of_only_text():
    write_file("color,size\nred,S\nred,S\nblue,L\n,L\nblue,L\n")
    assert "--categorical" in get_error("kmeans in.csv -k 2")
    assert sorted(run("kmeans in.csv -k 2 --categorical color,size --impute --standardize")["sizes"]) == [
        2,
        3,
    ]


def test_integer_and_boolean_categories_match_a_data_frame():
    frame = pandas.DataFrame({"x": [0.0, 0.1, 0.2, 0.3], "store": [10, 2, 10, 2], "ok": [True, False] * 2})
    frame.to_csv("in.csv", index=False)
    result = run("kmeans in.csv -k 2 --categorical store,ok --save-model model -o out.npy")
    assert result["categories"] == {"store": [2, 10], "ok": [False, True]}
    assert gpuclust.load("model").score(frame) == pytest.approx(-result["inertia"])
    write_file("x,store,ok\n0,2.0,FALSE\n0,A7,TRUE\n")
    assert run("predict model in.csv -o new.npy")["unseen_categories"] == {"store": {"A7": 1}}
    assert_array_equal(np.load("new.npy"), np.load("out.npy")[[1, 0]])


@pytest.mark.parametrize("options", [f"kmeans in.csv {MIXED_OPTIONS}", "pam in.csv -k 3 --metric gower"])
def test_predict_repeats_the_fit_and_reports_unseen_categories(options):
    run(f"{options} --save-model model -o fit.csv --distance-column")
    new_rows = CUSTOMERS[::-2].iloc[:, ::-1].copy()
    new_rows.to_csv("new.csv", index=False)
    assert invoke("predict", "model", "new.csv", "-o", "out.csv", "--distance-column").stderr == ""
    columns = ["cluster", "cluster_distance"]
    assert_allclose(pandas.read_csv("out.csv")[columns], pandas.read_csv("fit.csv")[columns][::-2])
    new_rows.iloc[:2, new_rows.columns.get_loc("region")] = "[east]"
    new_rows.to_csv("new.csv", index=False)
    result = invoke("predict", "model", "new.csv")
    assert parse_summary(result)["New categories"] == "region (2 rows)"
    assert re.fullmatch(r"Warning: column 'region' .* in 2 of 60 rows: '\[east\]'\..*\n", result.stderr)


@pytest.mark.parametrize(("factor", "outlier"), [(100, 500), (100, 1e7), (0.01, 500), (1, 1e7)])
def test_predict_warns_of_another_unit(factor, outlier):
    CUSTOMERS.assign(spend=CUSTOMERS["spend"].mask(CUSTOMERS.index == 0, outlier)).to_csv(
        "in.csv", index=False
    )
    run("kmeans in.csv -k 3 --impute --save-model model")
    new_rows = make_customers(60, seed=2)[0]
    new_rows.assign(spend=new_rows["spend"] * factor).to_csv("new.csv", index=False)
    assert list(run("predict model new.csv")["out_of_range"]) == ["spend"] * (factor != 1)
    assert ("'spend' lies far outside" in invoke("predict", "model", "new.csv").stderr) == (factor != 1)


def test_predict_warns_of_one_distant_row_but_not_of_one_cluster():
    run("kmeans in.csv -k 3 -c age,spend --impute --save-model model")
    CUSTOMERS[SEGMENTS == 1].to_csv("new.csv", index=False)
    assert run("predict model new.csv")["out_of_range"] == {}
    assert run(f"predict model {write_file('age,spend\n30,40\n999,40\n')}")["out_of_range"] == {"age": 1}


@pytest.mark.parametrize(
    "steps",
    [
        (make_expected_preprocessing(), MinMaxScaler()),
        (make_column_transformer((OneHotEncoder(), CATEGORIES)),),
    ],
    ids=["imputed", "missing-as-category"],
)
def test_a_pipeline_from_python_works_in_the_command(steps):
    model = make_pipeline(*steps, gpuclust.KMeans(3, random_state=0))
    gpuclust.save(model.fit(CUSTOMERS), "model")
    CUSTOMERS.drop(columns=["name", "customer_id"]).iloc[:, ::-1].to_csv("new.csv", index=False)
    assert invoke("predict", "model", "new.csv", "-o", "out.npy").stderr == ""
    assert_array_equal(np.load("out.npy"), model[-1].labels_)


@pytest.mark.parametrize(
    ("arguments", "model"),
    [
        ("pam -k 3", gpuclust.PAM(3, metric="gower", random_state=0)),
        ("agnes -k 3", gpuclust.AGNES(3, metric="gower", linkage="average")),
        ("dbscan --eps 0.1", gpuclust.DBSCAN(0.1, metric="gower")),
    ],
)
def test_gower_uses_text_and_missing_values(arguments, model):
    result = run(f"{arguments} in.csv --metric gower -o out.npy")
    assert result["left_out"] == {"customer_id": "identifier", "name": "text with 120 values"}
    assert_array_equal(np.load("out.npy"), model.fit(CUSTOMERS[result["columns"]]).labels_)
    assert result.get("cost") == pytest.approx(getattr(model, "inertia_", None))


@pytest.mark.parametrize("options", ["--categorical plan --impute --standardize", "--metric gower"])
def test_suggested_command_repeats_the_preprocessing(options):
    choice = run(f"choose-k in.csv --max-k 4 {options}")
    fit = run(choice["command"].removeprefix("gpuclust "))
    assert fit["criteria"]["silhouette"] == pytest.approx(max(choice["scores"]["silhouette"]))


def test_clique_rules_name_one_hot_columns():
    write_file("plan\n" + "a\n" * 9 + "b\n" * 6)
    assert (
        "plan=a" in run("clique in.csv --categorical plan --intervals 2 --density-threshold 0.2")["rules"][0]
    )


def test_weights_equal_repeated_rows():
    frame = CUSTOMERS[["age", "spend"]].dropna()[:40].assign(count=np.arange(40) % 3 + 1)
    frame.to_csv("in.csv", index=False)
    frame.loc[frame.index.repeat(frame["count"]), ["age", "spend"]].to_csv("repeated.csv", index=False)
    weighted = run("agnes in.csv -k 4 --standardize --weight count -o out.npy")
    repeated = run("agnes repeated.csv -k 4 --standardize -o repeated.npy")
    assert (weighted["columns"], weighted["left_out"]) == (["age", "spend"], {"count": "weights"})
    assert_array_equal(np.load("out.npy").repeat(frame["count"]), np.load("repeated.npy"))
    for actual, expected in zip(weighted["profiles"], repeated["profiles"], strict=True):
        assert actual["center"] == pytest.approx(expected["center"])


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("kmeans in.csv --categorical tier", "there is no column 'tier'"),
        ("kmeans in.csv --weight size", "there is no column 'size'"),
        ("kmeans in.csv --weight plan --impute", "--weight needs a column of numbers, and 'plan'"),
        ("kmeans in.csv --weight age --impute", "the value is missing"),
        ("kmeans in.csv --weight plan --categorical plan", "both weights and categories"),
        ("birch in.csv --weight age", "birch does not take --weight"),
        ("pam in.csv --metric gower --impute", "gower scales each column"),
        ("pam in.csv --lat age --lon spend --impute", "would distort"),
        ("agnes in.csv --metric gower -o out.csv --distance-column", "use pam or clarans"),
        ("kmeans in.csv --distance-column -o out.npy", "needs a table"),
        ("kmeans in.csv --plot a.png --profile-plot a.png", "both name"),
        ("kmeans bad.csv -k 2 -c x --weight w", "--weight must be finite and not negative; data row 2"),
        ("kmeans bad.csv -k 2 -c x,empty --impute", "column 'empty' has no values"),
        ("kmeans bad.csv -k 2 -c x,word --impute", "'many' is not a finite number"),
        ("kmeans bad.csv -k 2 -c x --categorical key", "column 'key' has 1,002 different values"),
    ],
)
def test_error_messages(command_line, expected):
    rows = "".join(f"{index}.5,1,,1,k{index}\n" for index in range(1000))
    write_file(f"x,w,empty,word,key\n1,1,,1,a\n2,-1,,many,b\n{rows}", "bad.csv")
    assert expected in get_error(command_line)


# Weighted, the far row joins its neighbors and the two heavy groups separate.
WEIGHTED_CSV = "x,count\n0,1000\n0.1,1000\n4,1000\n4.1,1000\n20,1\n"


def test_choose_k_weights_its_fits():
    name = write_file(WEIGHTED_CSV)
    result = run_json("choose-k", name, "--weight", "count", "--max-k", "2")
    assert (result["columns"], result["left_out"]) == (["x"], {"count": "weights"})
    fit = run_json(*shlex.split(result["command"])[1:])
    assert sorted(fit["sizes"]) == [2, 3]
    assert result["scores"]["silhouette"] == pytest.approx([fit["criteria"]["silhouette"]])
    error = invoke_expecting_error("choose-k", name, "--weight", "count", "--algorithm", "diana")
    assert "diana does not take --weight" in error


def test_compare_weights_its_fits_and_skips_the_other_algorithms():
    arguments = write_file(WEIGHTED_CSV), "-k", "2", "--weight", "count"
    kmeans, birch = run_json("compare", *arguments, "--only", "kmeans,birch")["results"]
    assert kmeans["silhouette"] == pytest.approx(run_json("kmeans", *arguments)["criteria"]["silhouette"])
    assert "does not take --weight" in birch["skipped"]


def test_kdist_excludes_the_weight_column():
    result = run_json("kdist", write_file(WEIGHTED_CSV), "--weight", "count", "--min-samples", "2")
    assert result["columns"] == ["x"]


@pytest.mark.parametrize("options", [[], ["--impute"]])
def test_a_row_of_units_is_named(options):
    name = write_file("rank,height,mass\n,cm,kg\n3,150,50\n1,152,51\n7,190,90\n2,191,95\n")
    error = invoke_expecting_error("kmeans", name, "-k", "2", *options)
    assert "looks like a row of units: 'cm', 'kg'" in error
    assert "--impute" not in error
    assert run_json("kmeans", name, "-k", "2", "--skip-bad-rows", *options)["sizes"] == [2, 2]


@pytest.mark.parametrize(
    "rows",
    [
        "A,0,,,\nB,1,0,,\nC,5,4,0,\nD,6,5,2,0\n",
        "A,,,,\nB,1,,,\nC,5,4,,\nD,6,5,2,\n",
        "A,0,1,5,6\nB,,0,4,5\nC,,,0,2\nD,,,,0\n",
        "A,,1,5,6\nB,,,4,5\nC,,,,2\nD,,,,\n",
    ],
    ids=["lower", "strictly-lower", "upper", "strictly-upper"],
)
def test_a_triangular_matrix_suggests_the_precomputed_metric(rows):
    name = write_file(f",A,B,C,D\n{rows}")
    assert "pass --metric precomputed" in invoke_expecting_error("agnes", name)
    assert run_json("agnes", name, "--metric", "precomputed")["sizes"] == [2, 2]


def test_one_missing_corner_is_not_a_triangular_matrix():
    assert "precomputed" not in invoke_expecting_error("agnes", write_file("a,b,c\n1,2,\n4,7,1\n9,2,5\n"))


@pytest.mark.parametrize("options", [["--metric", "gower"], ["--categorical", "answer"]])
def test_predict_matches_true_and_false_to_text_categories(options):
    name = write_file("answer\n" + "True\nFalse\nUnknown\n" * 3)
    run_json("pam", name, "-k", "3", *options, "--save-model", "model.gpuclust", "-o", "fit.npy")
    new_name = write_file("answer\nFalse\nTrue\n", "new.csv")
    assert (
        run_json("predict", "model.gpuclust", new_name, "--header", "-o", "new.npy")["unseen_categories"]
        == {}
    )
    assert_array_equal(np.load("new.npy"), np.load("fit.npy")[[1, 0]])


def test_a_date_is_the_same_category_in_every_format():
    frame = pandas.DataFrame(
        {"x": [1.5, 2, 8, 9], "day": pandas.to_datetime(["2024-01-31", "2024-02-29"] * 2)}
    )
    frame.to_csv("in.csv", index=False)
    frame.to_parquet("in.parquet")
    run_json("kmeans", "in.csv", "-k", "2", "--categorical", "day", "--save-model", "model.gpuclust")
    assert run_json("predict", "model.gpuclust", "in.parquet")["unseen_categories"] == {}
    assert run_json("pam", "in.csv", "-k", "2", "--metric", "gower")["left_out"] == {"day": "date"}


@pytest.mark.parametrize(("options", "dtype"), [([], bool), (["--categorical", "flag"], "category")])
def test_gower_compares_booleans_as_the_estimator_does(options, dtype):
    frame = pandas.DataFrame({"x": [0, 1, 2.5, 8, 9, 10], "flag": [False] * 3 + [True] * 3})
    frame.to_csv("in.csv", index=False)
    arguments = "-k", "2", "--metric", "gower", "--distance-column", "-o", "out.csv"
    run_json("pam", "in.csv", *arguments, *options, "--save-model", "model.gpuclust")
    run_json("predict", "model.gpuclust", "in.csv", "--distance-column", "-o", "new.csv")
    frame = frame.astype({"flag": dtype})
    expected = (
        gpuclust.PAM(2, metric="gower", random_state=0, backend="reference").fit_transform(frame).min(axis=1)
    )
    assert expected[0] == pytest.approx(0.1 if dtype is bool else 0.05)
    for name in "out.csv", "new.csv":
        assert_allclose(pandas.read_csv(name)["cluster_distance"], expected)


@pytest.mark.parametrize("metric", ["euclidean", "gower"])
@pytest.mark.parametrize(("fitted", "new"), [("false true", "0 1 other"), ("0 1", "FALSE TRUE")])
def test_predict_matches_true_to_the_category_one(metric, fitted, new):
    def write_flags(flags, name):
        return write_file("x,flag\n" + "".join(f"0.5,{flag}\n" for flag in flags.split() * 2), name)

    options = "-k", "2", "--metric", metric, "--categorical", "flag", "--save-model", "model.gpuclust"
    run_json("pam", write_flags(fitted, "in.csv"), *options, "-o", "fit.npy")
    result = run_json("predict", "model.gpuclust", write_flags(new, "new.csv"), "-o", "new.npy")
    assert result["unseen_categories"] == ({"flag": {"other": 2}} if "other" in new else {})
    assert_array_equal(np.load("new.npy")[:2], np.load("fit.npy")[:2])


def test_predict_reports_a_damaged_preprocessing_step():
    name = write_file("x,plan\n1.5,a\n2,a\n8,b\n9,b\n")
    run_json("kmeans", name, "-k", "2", "--categorical", "plan", "--save-model", "model.gpuclust")
    with zipfile.ZipFile("model.gpuclust") as source, zipfile.ZipFile("edited.gpuclust", "w") as target:
        document = json.loads(source.read("model.json"))
        del document["steps"][0]["fitted"]["sparse_output_"]
        for member in source.namelist():
            target.writestr(member, json.dumps(document) if member == "model.json" else source.read(member))
    assert "steps of edited.gpuclust failed" in invoke_expecting_error("predict", "edited.gpuclust", name)


def test_an_unknown_column_of_a_wide_table_lists_similar_names_first():
    names = [*(f"x{index}" for index in range(300)), "income"]
    name = write_file(",".join(names) + "\n" + ",".join(["1.5"] * len(names)) + "\n")
    error = invoke_expecting_error("kmeans", name, "-c", "Income")
    assert re.search(r"no column 'Income'\. The file has 'income', 'x0', .* and \d+ more\.", error)


def test_outputs_that_escape_formulas_can_be_read_again():
    name = write_file("-log p,sign\n" + "1.5,+ve\n8,-ve\n" * 3)
    options = "-k", "2", "--categorical", "sign"
    fit = run_json("kmeans", name, *options, "--centers", "centers.csv")
    assert run_json("kmeans", name, *options, "--init", "centers.csv")["profiles"] == fit["profiles"]
    run_json("kmeans", name, *options, "-c", "sign", "-o", "out.csv", "--save-model", "model.gpuclust")
    assert run_json("predict", "model.gpuclust", "out.csv")["unseen_categories"] == {}


@pytest.mark.parametrize("options", [["--impute"], ["--metric", "gower"]])
def test_a_row_without_values_is_reported(options):
    name = write_file("name,x,y\na,1,2\nb,2,\n,,\nc,8,9\nd,9,9\nSource: a survey,,\n")
    summary = parse_summary(invoke("pam", name, "-k", "2", "--backend", "reference", *options))
    assert summary["Missing"].endswith("no value supports the label of data rows 6")


@pytest.mark.parametrize(
    "text", ["0\n1,0\n4,2,0\n5,3,1,0\n", ",a,b,c\na,0\nb,1.5,0\nc,4,2,0\n", "0;1;4;5\n0;2;3\n0;1\n0\n"]
)
def test_a_triangle_with_short_lines_is_named_as_the_cause(text):
    assert "is a triangle" in invoke_expecting_error("agnes", write_file(text), "--metric", "precomputed")


def test_a_triangle_with_short_lines_is_read_once_filled():
    options = "--metric", "precomputed"
    error = invoke_expecting_error("agnes", write_file("0\n1 0\n5 4 0\n6 5 2 0\n", "in.txt"), *options)
    assert "fill its short lines with NA" in error
    name = write_file("0 NA NA NA\n1 0 NA NA\n5 4 0 NA\n6 5 2 0\n", "in.txt")
    assert run_json("agnes", name, *options, "--no-header", "-o", "out.csv")["sizes"] == [2, 2]
    assert run_json("agnes", "out.csv", *options)["left_out"] == {"cluster": "earlier labels"}


@pytest.mark.parametrize(("first_row", "expected"), [(",-,-", "row of units"), ("a,-,-", "--impute")])
def test_dashes_are_units_only_in_an_otherwise_empty_row(first_row, expected):
    name = write_file(f"name,x,y\n{first_row}\nb,1,2\nc,8,9\nd,9,9\n")
    assert expected in invoke_expecting_error("kmeans", name, "-k", "2")


@pytest.mark.parametrize("column", ["when", "Timestamp", "shipped_on", "orderedAt"])
def test_serial_numbers_under_a_date_name_are_excluded(column):
    name = write_file(f"{column},x\n45292,1.5\n45301,2\n45322,9\n")
    assert run_json("kmeans", name, "-k", "2")["left_out"] == {column: "date"}
    name = write_file(f"{column},x\n2,1.5\n31,2\n7,9\n")
    assert run_json("kmeans", name, "-k", "2")["left_out"] == {}
