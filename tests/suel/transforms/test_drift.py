"""Tests that clearly broken new rows raise an error, and that valid ones never do."""

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import suel
from suel_tools.cli import app
from support.consortium import make_score_table, split_by_columns, split_by_rows
from support.federation import THREE_SITES, create_federation

TABLE, LABELS = make_score_table(6000, 9)
TABLE = TABLE.with_columns((1 / (1 + (-pl.exclude("id")).exp())).name.keep())
FITTED_ROWS, NEW_ROWS = TABLE[:3000], TABLE[3000:]
MODEL = suel.fit(FITTED_ROWS)
P2 = pl.col("p2")


@pytest.mark.parametrize(
    ("corruption", "row_count", "expected_text"),
    [
        (P2 * 100, 3, "other units"),
        (P2 / 100, 25, "other units"),
        (pl.when(pl.int_range(3000) > 2800).then(P2 * 100).otherwise(P2), 3000, "other units"),
        (1 - P2, 300, "the other way"),
        (P2.shuffle(seed=0), 3000, "out of line"),
        (P2.log(), 30, "other units"),
        (P2 * 0, 200, "other units"),
        (P2 * None, 50, "all missing"),
    ],
)
def test_a_broken_column_is_named_and_stops_the_command(
    corruption, row_count, expected_text, tmp_path
):
    batch = NEW_ROWS.with_columns(p2=corruption)[:row_count]
    MODEL.save(tmp_path / "model.json")
    arguments = ["score", str(tmp_path / "model.json"), "-"]
    with pytest.raises(suel.InputError, match=f"of 'p2' [^.]*{expected_text}.*--allow-drift"):
        CliRunner().invoke(app, arguments, batch.write_csv(), catch_exceptions=False)
    allowed = CliRunner().invoke(app, [*arguments, "--allow-drift"], batch.write_csv())
    assert (allowed.exit_code, expected_text in allowed.stderr) == (0, True)
    with pytest.warns(UserWarning, match="'p2'"):
        MODEL.score(batch)


@pytest.mark.parametrize("row_count", [1, 3, 10, 40, 200, 800])
def test_valid_batches_pass_however_they_were_selected(row_count):
    order = np.argsort(MODEL.score(NEW_ROWS))
    for seed in range(10):
        assert not MODEL.check(NEW_ROWS.sample(row_count, seed=seed))
    for subset in (
        NEW_ROWS.filter(LABELS[3000:]),
        NEW_ROWS.filter(~LABELS[3000:]),
        NEW_ROWS[order[::-1].copy()],
    ):
        assert isinstance(MODEL.check(subset[:row_count]), tuple)


def test_a_constant_column_in_a_small_batch_is_only_a_warning():
    assert "hardly vary" in MODEL.check(NEW_ROWS[:30].with_columns(p2=0.1))[0]


def test_a_higher_missing_rate_and_one_outlier_row_are_warnings():
    incomplete = NEW_ROWS.with_columns(pl.when(pl.int_range(3000) % 2 == 0).then(P2))
    assert "missing far more often" in MODEL.check(incomplete)[0]
    assert "far off" in MODEL.check(NEW_ROWS[:1].with_columns(P2 * 100))[0]


def test_each_site_checks_its_own_new_rows_and_its_part_of_the_joint_score():
    batch = split_by_columns(NEW_ROWS[:400], THREE_SITES)
    with create_federation(
        split_by_columns(FITTED_ROWS, THREE_SITES), joint_scores=True
    ) as federation:
        federation.fit()
        with pytest.raises(suel.InputError, match=r"At east.*'p2'.*other units"):
            federation.score(batch | {"east": batch["east"].with_columns(P2 * 100)})
        with pytest.raises(suel.InputError, match="cannot change"):
            federation.score(batch, method="mf")
        model = federation.score(batch, match="intersect")["east"].model
        assert model.study["terms"]["match"] == "intersect"
        assert not any("predictors' names" in message for message in model.study["disclosed"])

        batch = split_by_columns(NEW_ROWS[400:800], THREE_SITES)
        reversed_batch = batch | {"north": batch["north"].with_columns(-pl.exclude("id") + 1)}
        with pytest.raises(suel.InputError, match=r"'p3', 'p4', 'p5'.* at north.* run against"):
            federation.score(reversed_batch)
        next_batch = split_by_columns(NEW_ROWS[800:1200], THREE_SITES)
        with pytest.raises(suel.InputError, match="at south run against"):
            federation.score(
                next_batch | {"south": next_batch["south"].with_columns(pl.col("id").reverse())}
            )
        federation.score(split_by_columns(NEW_ROWS[1200:].filter(~LABELS[4200:]), THREE_SITES))
        assert not np.isnan(federation.score(reversed_batch, allow_drift=True)["east"].scores).any()


def test_a_row_study_warns_of_other_units_and_stops_for_a_reversed_column():
    tables = split_by_rows(TABLE, [*THREE_SITES, "west"])
    with create_federation(
        tables | {"east": tables["east"].with_columns(P2 * 100)}, split="rows"
    ) as federation:
        assert any("'p2'" in message for message in federation.fit(exact=True).warnings)
    reversed_tables = tables | {"east": tables["east"].with_columns(p2=1 - P2)}
    with create_federation(reversed_tables, split="rows") as federation:
        assert "'p2' run against the other" in " ".join(federation.fit(epsilon=0.5).warnings)
        with pytest.raises(suel.InputError, match=r"At east.*'p2' run the other way"):
            federation.fit(exact=True)
