"""Check that new rows are read and validated like the rows that a model was fitted to."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

import suel
from suel_client import Predictors
from suel_tools.cli import app
from support.consortium import make_score_table, split_by_columns
from support.federation import THREE_SITES, run_study

TABLE, LABELS = make_score_table(400, 6)


def run_command(*arguments):
    """Run the suel command with `arguments`, assert that it succeeds, and return its result."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_the_model_stores_the_id_column_and_the_missing_value_marker(tmp_path):
    table = TABLE.select(pl.exclude("id"), key=pl.int_range(400) * 7)
    incomplete_table = table.with_columns(pl.when(pl.col("key") % 3 > 0).then("p0"))
    incomplete_table.write_csv(tmp_path / "all.csv", null_value="-999")
    incomplete_table[3].write_csv(tmp_path / "new.csv", null_value="-999")
    run_command(
        "fit", tmp_path / "all.csv", "--id", "key", "--missing=-999", "-o", tmp_path, "--no-report"
    )
    model = suel.load(tmp_path / "model.json")
    expected = model.score(incomplete_table[3])[0]
    key, score = (
        run_command("score", tmp_path / "model.json", tmp_path / "new.csv")
        .stdout.split()[1]
        .split(",")
    )
    assert (key, float(score)) == ("21", pytest.approx(expected))
    assert model.score(incomplete_table[3].drop("key").fill_null(-999).to_numpy())[0] == expected


def test_a_column_studys_model_refuses_local_scoring_and_suggests_join():
    tables = split_by_columns(TABLE, THREE_SITES)
    with pytest.raises(suel.InputError, match="join --model"):
        run_study(tables)["east"].model.score(tables["east"])


def test_a_series_of_labels_is_aligned_by_its_index():
    frame = pd.DataFrame(TABLE.to_dict(as_series=False)).set_index("id")
    labels = pd.Series(LABELS.astype(int), frame.index)
    shuffled_model = suel.fit(frame, labels=labels.sample(frac=1, random_state=0))
    assert shuffled_model.weights == suel.fit(frame, labels=LABELS).weights


def test_classifiers_with_string_labels_score_the_positive_class():
    x = TABLE.drop("id").to_numpy()

    def score_with_classifier(positive_label, negative_label, **options):
        model = LogisticRegression().fit(x, np.where(LABELS, positive_label, negative_label))
        return next(Predictors({"m": model}, x, **options).table().batches())

    np.testing.assert_allclose(
        score_with_classifier("case", "control"), score_with_classifier(1, 0), atol=1e-6
    )
    np.testing.assert_allclose(
        score_with_classifier("ill", "well", positive="ill"), score_with_classifier(1, 0), atol=1e-6
    )
    with pytest.raises(suel.InputError, match="positive"):
        score_with_classifier("ill", "well")
