"""Each limit of an exact study twice: with it off the leak is real, and with it on it is not."""

import itertools

import numpy as np
import polars as pl
import pytest

from suel import RefusedError
from suel_proto.transport import fit
from support.consortium import make_score_table, split_by_columns, split_by_rows
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    assert_all_failed,
    compute_z_scores,
    run_exact_study,
    select_correlation,
    split_columns_by_count,
)


def cross(outcome, ours, theirs):
    return select_correlation(outcome.model, [*ours, theirs])[:-1, -1]


def test_few_rows_let_a_wide_site_solve_for_anothers_column():
    table, _ = make_score_table(110, 114)
    tables = split_columns_by_count(table, east=110, north=2, south=2)
    east = run_exact_study(tables, limits={"rows_per_column": 0}, method="average")["east"]
    equations = cross(east, tables["east"].columns[1:], "p110")
    solved = np.linalg.lstsq(compute_z_scores(east, table).T, equations, rcond=1e-6)[0]
    assert np.corrcoef(solved, table["p110"])[0, 1] > 0.999
    assert_all_failed(run_exact_study(tables), RefusedError, "needs 1,100")


def test_a_tiny_study_is_refused_however_narrow():
    table, _ = make_score_table(12, 3)
    table = table.with_columns(p1=(pl.col("p1") > pl.col("p1").median()).cast(float))
    tables = split_columns_by_count(table, east=1, north=1, south=1)
    off = {"min_rows": 0, "rows_per_column": 0}
    east = run_exact_study(tables, limits=off, method="average")["east"]
    guesses = np.array([v for v in itertools.product([-1, 1], repeat=12) if sum(v) == 0])
    errors = np.abs(guesses @ compute_z_scores(east, table)[:, 0] / 12 - cross(east, ["p0"], "p1"))
    assert (guesses[errors.argmin()] > 0).tolist() == table["p1"].cast(bool).to_list()
    assert_all_failed(run_exact_study(tables), RefusedError, "needs 100")


@pytest.mark.parametrize(("limits", "leaks"), [({"min_overlap": 0}, True), ({}, False)])
def test_a_thin_overlap_gives_away_a_score(monkeypatch, limits, leaks):
    seen, honest = [], fit.fit_moments
    monkeypatch.setattr(fit, "fit_moments", lambda m, *o: seen.append(m) or honest(m, *o))
    row = pl.int_range(400)
    table = make_score_table(400, 6)[0].with_columns(
        pl.when(row <= 200).then("p0").alias("p0"), pl.when(row >= 200).then("p2").alias("p2")
    )
    ends = run_exact_study(
        split_by_columns(table, THREE_SITES), limits=limits | {"rows_per_column": 0}
    )
    guess = seen[0].products[0, 2] / compute_z_scores(ends["east"], table)[200, 0]
    assert seen[0].counts[0, 2] == 1
    assert guess == pytest.approx(
        compute_z_scores(ends["north"], table)[200, 0] if leaks else 0, abs=1e-5
    )


def test_many_columns_on_a_few_shared_rows_solve_for_those_rows():
    table, _ = make_score_table(1000, 24, groups=24)
    row, wide = pl.int_range(1000), [f"p{j}" for j in range(20)]
    table = table.with_columns(
        pl.when(row < 500).then(pl.col(wide)), pl.when(row >= 485).then("p20")
    )
    tables = split_columns_by_count(table, east=20, north=1, south=3)
    east = run_exact_study(tables, limits={"rows_per_column": 0}, method="average")["east"]
    solved = np.linalg.lstsq(compute_z_scores(east, table)[485:500].T, cross(east, wide, "p20"))[0]
    assert np.corrcoef(solved, table["p20"][485:500])[0, 1] > 0.9999
    east = run_exact_study(tables, method="average")["east"]
    assert not cross(east, wide, "p20").any()
    assert cross(east, wide, "p21").all()


def test_a_cell_at_two_sites_shows_one_the_others_moments():
    tables = split_by_rows(make_score_table(800, 5)[0], FOUR_SITES)
    tables |= {site: tables[site].drop("p4") for site in ("south", "west")}
    east = run_exact_study(tables, split="rows", limits={"min_sites": 1})["east"]
    pooled = east.model.transform.select_columns(["p4"]).columns[0].centre
    assert 2 * pooled - tables["east"]["p4"].mean() == pytest.approx(tables["north"]["p4"].mean())
    model = run_exact_study(tables, split="rows")["east"].model
    assert "p4" not in model.weights
    assert "too few sites" in model.study["held_back"]["p4"]


def test_a_pair_of_columns_that_too_few_sites_share_is_not_opened():
    tables = split_by_rows(make_score_table(1200, 5)[0], FOUR_SITES)
    tables |= {"east": tables["east"].drop("p0"), "west": tables["west"].drop("p4")}
    assert (
        cross(run_exact_study(tables, split="rows", limits={"min_sites": 1})["east"], ["p0"], "p4")
        > 0.2
    )
    assert cross(run_exact_study(tables, split="rows")["east"], ["p0"], "p4") == 0
