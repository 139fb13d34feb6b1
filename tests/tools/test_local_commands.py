"""The commands that work on one local table: fit, suggest, score and evaluate."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from typer import Typer
from typer.testing import CliRunner

import suel
from suel.io.auxiliary_files import read_predictor_mapping
from suel_tools import cli
from suel_tools.commands import local
from suel_tools.output import results
from support.consortium import split_by_columns
from support.multiclass_data import LEVELS, make_triage_table

rng = np.random.default_rng(0)
LABELS = rng.integers(2, size=300)
IDS = [f"{row:04}" for row in range(300)]
FRAME = pl.DataFrame(
    {"id": IDS}
    | {name: LABELS * (1 + j / 4) + rng.normal(size=300) for j, name in enumerate("abcde")}
    | {"label": LABELS}
)

app = Typer()
for command in (local.fit, local.suggest, local.score, local.evaluate):
    app.command()(command)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in a temporary directory that has table.csv and labels.csv."""
    monkeypatch.chdir(tmp_path)
    FRAME.write_csv("table.csv")
    FRAME["id", "label"].reverse().write_csv("labels.csv")


def run_command(command_line):
    """Run `suel` in this process with the arguments in `command_line`, and return the result."""
    return CliRunner().invoke(app, command_line.split(), catch_exceptions=False)


def read_csv_rows(path):
    """Return the rows of the CSV file at `path`, as dicts of strings."""
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def test_fit_output_matches_the_library():
    result = run_command("fit table.csv")
    model = suel.fit(FRAME.drop("label"))
    assert suel.load("suel-out/model.json").weights == pytest.approx(model.weights)
    assert [row["id"] for row in read_csv_rows("suel-out/scores.csv")] == IDS
    scores = [float(row["score"]) for row in read_csv_rows("suel-out/scores.csv")]
    np.testing.assert_allclose(scores, model.score(FRAME))
    ranking = read_csv_rows("suel-out/predictors.csv")
    assert ",".join(ranking[0]) == "predictor,source,group,direction,reliability,rank,weight"
    assert ranking[0]["predictor"] == model.ranking()[0].predictor
    assert "looks like a label" in Path("suel-out/report.html").read_text("utf-8")
    assert "reliability" in result.stdout
    assert "--exclude label" in result.stderr


def test_dry_run_shows_the_columns_and_writes_nothing():
    assert "5 predictors: a, b, c, d, e" in run_command("fit table.csv --dry-run").stdout
    output = json.loads(
        run_command("fit table.csv --dry-run --json --exclude a --exclude b,c").stdout
    )
    assert output["predictors"] == ["d", "e"]
    assert not Path("suel-out").exists()


def test_model_options_reach_the_fit():
    Path("groups.csv").write_text("a,x\nb,x\nc,y\nd,y\ne,z\n")
    options = "--method mf --groups groups.csv --sources groups.csv --lower a,b,c,d,e"
    output = json.loads(run_command(f"fit table.csv --no-report --json {options}").stdout)
    predictors = {row["predictor"]: row for row in output["predictors"]}
    assert output["method"] == "mf"
    assert [predictors[name]["group"] for name in "abcde"] == [1, 1, 2, 2, 3]
    assert (predictors["e"]["source"], predictors["e"]["direction"]) == ("z", -1)


def test_labels_from_a_file_and_from_a_column_agree():
    by_file, by_column = (
        json.loads(run_command(f"fit table.csv --no-report --json {option}").stdout)
        for option in ("--labels labels.csv", "--label label")
    )
    assert by_file == by_column
    assert by_file["diagnostics"]["labels"] == 300


def test_duplicate_and_mangled_ids_are_flagged_once():
    FRAME.with_columns(id=pl.Series(["6-Mar", "0002", *IDS[2:]])).write_csv("table.csv")
    warnings = run_command("fit table.csv --no-report").stderr
    assert warnings.count("Duplicate IDs, such as '0002'") == warnings.count("'6-Mar'") == 1
    assert not any(
        "6-Mar" in warning or "0002" in warning
        for warning in suel.load("suel-out/model.json").warnings
    )


def test_score_repeats_the_fit_whatever_the_order_of_columns():
    run_command("fit table.csv --no-report")
    FRAME.select(FRAME.columns[::-1]).head(2).write_parquet("new.parquet")
    lines = Path("suel-out/scores.csv").read_text().splitlines()[:3]
    expected = [text.rsplit(",", 2)[0] for text in lines]
    assert run_command("score suel-out/model.json new.parquet").stdout.splitlines() == expected
    run_command("score suel-out/model.json new.parquet -o new.csv")
    assert Path("new.csv").read_text().splitlines() == expected
    first, _ = json.loads(run_command("score suel-out/model.json new.parquet --json").stdout)
    assert f"{first['id']},{first['score']}" == expected[1]
    FRAME.drop("c").write_csv("short.csv")
    with pytest.raises(suel.InputError, match="lacks the model's columns 'c'"):
        run_command("score suel-out/model.json short.csv")


def test_scheduler_gives_the_local_scores():
    distributed = pytest.importorskip("distributed")
    Path("parts").mkdir()
    for index, part in enumerate(FRAME.iter_slices(100)):
        part.write_parquet(f"parts/{index}.parquet")
    options = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1"}
    with distributed.LocalCluster(n_workers=1, dashboard_address=None, **options) as cluster:
        run_command(f"fit parts --no-report --scheduler {cluster.scheduler_address}")
        run_command(
            f"score suel-out/model.json parts -o new.csv --scheduler {cluster.scheduler_address}"
        )
        assert cluster.scheduler.n_tasks > 0
    for path in ("suel-out/scores.csv", "new.csv"):
        assert [row["id"] for row in read_csv_rows(path)] == IDS
        scores = [float(row["score"]) for row in read_csv_rows(path)]
        np.testing.assert_allclose(scores, suel.fit(FRAME).score(FRAME), atol=1e-6)


def test_evaluate_matches_scikit_learn():
    output = json.loads(run_command("evaluate table.csv labels.csv --json").stdout)
    expected = roc_auc_score(LABELS, suel.fit(FRAME).score(FRAME))
    assert output["methods"]["auto"]["roc_auc"] == pytest.approx(expected)
    assert {row["name"] for row in read_csv_rows("suel-out/evaluation.csv")} >= {
        "auto",
        "average",
        "a",
    }
    assert "Every method" in Path("suel-out/evaluation.html").read_text("utf-8")
    assert "best predictor" in run_command("evaluate table.csv --label label --no-report").stdout


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit table.csv -o labels.csv", "Cannot write"),
        ("fit table.csv --labels labels.csv --label label", "only one"),
        ("fit table.csv --groups absent.csv", "no file absent.csv"),
        ("evaluate table.csv", "no labels"),
    ],
)
def test_bad_usage_is_refused(command_line, message):
    with pytest.raises(suel.InputError, match=message):
        run_command(command_line)


def test_ids_and_names_are_not_formulas(monkeypatch):
    monkeypatch.setattr("suel_tools.output.rows.CHUNK_ROWS", 2)
    model = suel.fit(FRAME.rename({"a": "=1+1"}))
    ids = [pl.Series(["=A1"]), pl.Series(["-5", "@x", 'a,"b"', "+cmd"])]
    scores = np.array([1, 2, np.nan, 4, 5])
    writers = results.make_result_writers(model, ids=ids, scores=scores, report=False)
    for name, write in writers.items():
        with Path(name).open("wb") as file:
            write(file)
    assert [row["id"] for row in read_csv_rows("scores.csv")] == [
        "'=A1",
        "-5",
        "'@x",
        'a,"b"',
        "'+cmd",
    ]
    assert read_csv_rows("scores.csv")[2]["score"] == ""
    assert "'=1+1" in [row["predictor"] for row in read_csv_rows("predictors.csv")]
    assert "=1+1" in read_predictor_mapping("predictors.csv", "group")


def test_rows_without_ids_count_from_zero():
    FRAME.drop("id").write_csv("table.csv")
    run_command("fit table.csv --no-report")
    assert [row["id"] for row in read_csv_rows("suel-out/scores.csv")] == [
        str(n) for n in range(300)
    ]


def test_commands_import_nothing_heavy():
    code = "import sys, suel_tools.commands.local, suel_tools.terminal.console; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "polars", "scipy", "matplotlib"} & set(loaded)


def test_scores_have_their_rank_their_predictors_and_with_labels_a_probability():
    FRAME.with_columns(pl.when(pl.col("id") != "0001").then(pl.col("a", "b"))).write_csv(
        "missing.csv"
    )
    run_command("fit missing.csv --no-report")
    scores = pl.read_csv("suel-out/scores.csv")
    assert scores.columns == ["id", "score", "rank", "predictors"]
    assert scores.sort("score", descending=True)["rank"].to_list() == list(range(1, 301))
    assert scores["predictors"].to_list() == [5, 3, *[5] * 298]
    run_command("fit missing.csv --labels labels.csv --no-report")
    probabilities = pl.read_csv("suel-out/scores.csv")["probability"]
    np.testing.assert_allclose(
        probabilities, suel.load("suel-out/model.json").probability("missing.csv")
    )
    for _ in range(2):
        run_command("score suel-out/model.json missing.csv -o new.csv")
    assert pl.read_csv("new.csv")["probability"].equals(probabilities)


def test_suggest_appends_each_round_to_one_label_file():
    def fill_in_labels(path):
        """Label all rows but the first, as a spreadsheet would: semicolons, no leading zeros."""
        lines = Path(path).read_text().split()[1:]
        ids = [text.replace(";", ",").split(",")[0] for text in lines]
        labelled_lines = (f"{int(name)};{['no', 'yes'][LABELS[int(name)]]};" for name in ids[1:])
        Path(path).write_bytes(
            "\r\n".join(["id;label;notes", f"{ids[0]};;odd", *labelled_lines]).encode()
        )

    for _ in range(2):
        run_command("suggest table.csv -n 20")
    assert [row["label"] for row in read_csv_rows("to-label.csv")] == [""] * 20
    with pytest.raises(suel.InputError, match="no label in it yet"):
        run_command("fit table.csv --labels to-label.csv")
    fill_in_labels("to-label.csv")
    first = Path("to-label.csv").read_bytes()
    with pytest.raises(suel.InputError, match="give it to --labels"):
        run_command("suggest table.csv")
    run_command("suggest table.csv --labels to-label.csv -n 15")
    assert Path("to-label.csv").read_bytes().startswith(first)
    assert pl.read_csv("to-label.csv", separator=";")["id"].n_unique() == 35
    fill_in_labels("to-label.csv")
    result = json.loads(
        run_command("fit table.csv --labels to-label.csv --json --no-report").stdout
    )
    assert result["performance"]["labels"] == 34


def test_evaluate_gives_intervals_and_accepts_a_single_score():
    result = run_command("evaluate table.csv labels.csv --lower a")
    assert "except 'a', which it turns round" in result.stdout
    auto = next(row for row in read_csv_rows("suel-out/evaluation.csv") if row["name"] == "auto")
    assert float(auto["roc_low"]) < float(auto["roc_auc"]) < float(auto["roc_high"])
    run_command("fit table.csv --no-report -o fitted")
    output = json.loads(run_command("evaluate fitted/scores.csv labels.csv --json").stdout)
    expected = roc_auc_score(LABELS, pl.read_csv("fitted/scores.csv")["score"])
    assert list(output["predictors"]) == ["score"] and output["verdict"] == "good"
    assert output["intervals"]["as given"]["roc_auc"] == pytest.approx(expected)
    reversed_result = run_command("evaluate fitted/scores.csv labels.csv --lower score")
    assert "no better than chance" in reversed_result.stdout


def test_labels_without_a_row_are_counted_and_a_dash_is_never_guessed():
    pl.DataFrame({"id": [*IDS[:40], "x1"], "label": [*LABELS[:40], 1]}).write_csv("some.csv")
    assert "1 of the 41 IDs" in run_command("fit table.csv --labels some.csv --no-report").stderr
    assert "'x1'" not in Path("suel-out/model.json").read_text()
    assert "labelled rows alone" in run_command("evaluate table.csv some.csv --no-report").stdout
    assert suel.fit(FRAME, labels=["-"] * 300).performance.labels == 300
    with pytest.raises(suel.InputError, match="negative or unknown"):
        suel.fit(FRAME, labels=["-", "1"] * 150)


def test_multiclass_workflow_from_suggest_to_simulate(tmp_path, monkeypatch):
    def run_and_get_stdout(*arguments):
        """Run the full `suel` app with `arguments`, assert success, and return its stdout."""
        result = CliRunner().invoke(cli.app, list(arguments), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    table, true_classes = make_triage_table(600)
    table.unpivot(index="id").write_csv("answers.csv")
    table.select("id", label=true_classes).write_csv("truth.csv")
    run_and_get_stdout("suggest", "answers.csv", "-n", "40")
    suggested = pl.read_csv("to-label.csv")
    pl.read_csv("truth.csv").join(suggested, on="id", how="semi").write_csv("done.csv")
    for _ in range(2):
        assert "By 40 labels" in run_and_get_stdout("fit", "answers.csv", "--labels", "done.csv")
    scores = pl.read_csv("suel-out/scores.csv")
    assert scores.columns == ["id", "class", "probability", *sorted(LEVELS)]
    assert (scores["class"].to_numpy() == true_classes).mean() > 0.88
    assert scores["probability"].equals(scores[:, 3:].max_horizontal(), check_names=False)
    for _ in range(2):
        run_and_get_stdout("score", "suel-out/model.json", "answers.csv", "-o", "new.csv")
        assert "log loss" in run_and_get_stdout("evaluate", "answers.csv", "truth.csv")
    assert pl.read_csv("new.csv").equals(scores)
    assert "as given" in run_and_get_stdout("evaluate", "new.csv", "truth.csv")
    for site, site_table in split_by_columns(table, ["a", "b", "c"]).items():
        site_table.write_csv(f"{site}.csv")
    options = ["--classes", ",".join(LEVELS), "--joint-scores", "-o", "study"]
    run_and_get_stdout("simulate", "a.csv", "b.csv", "c.csv", *options)
    assert pl.read_csv("study/sites/a/scores.csv").columns[3:] == LEVELS
