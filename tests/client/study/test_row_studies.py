"""Compare row studies with a local fit on the stacked rows."""

import asyncio

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import suel
from support.consortium import make_irregular_table, make_score_table, split_by_rows
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    assert_same_model,
    create_federation,
    join_all_sites,
    run_exact_study,
    run_scenario,
    start_join,
)


@pytest.mark.parametrize(
    ("site_count", "terms"),
    [(3, {}), (7, {"method": "mf"}), (3, {"transform": "yeo-johnson"}), (2, {"privacy": "scores"})],
)
def test_a_study_without_offsets_matches_a_local_fit(site_count, terms):
    table = make_irregular_table(3000, 10, seed=site_count)
    tables = split_by_rows(table, [f"s{n}" for n in range(site_count)])
    with create_federation(tables, split="rows", exact=True, **terms) as federation:
        model = federation.fit()
    local_model = suel.fit(table, **{k: v for k, v in terms.items() if k != "privacy"})
    assert_same_model(model, local_model)
    np.testing.assert_allclose(model.score(table), local_model.score(table), atol=1e-4)
    for site, site_table in tables.items():
        np.testing.assert_allclose(
            federation.outcomes[site].scores, local_model.score(site_table), atol=1e-4
        )


@pytest.mark.parametrize("magnitude", [1e-200, 1e200])
def test_extreme_magnitudes_are_exact(magnitude):
    table, _ = make_score_table(600, 5)
    outcomes = run_exact_study(
        split_by_rows(table.with_columns(pl.col("p0") * magnitude), THREE_SITES), split="rows"
    )
    assert_same_model(outcomes["east"].model, suel.fit(table))


@pytest.mark.parametrize("terms", [{"exact": True}, {"epsilon": 100}], ids=str)
def test_centring_within_sites_outperforms_plain_pooling_when_weak_predictors_share_offsets(terms):
    rng = np.random.default_rng(0)
    labels = rng.random(16_000) < 0.4
    offsets = np.tile([-3.0, -1, 1, 3], 4000)[:, None]
    x = np.hstack(
        [1.5 * labels[:, None] * np.ones(4), 0.1 * labels[:, None] + offsets * np.ones(6)]
    )
    table = pl.DataFrame(x + rng.standard_normal(x.shape))
    with create_federation(split_by_rows(table, FOUR_SITES), split="rows", **terms) as federation:
        centred_auc, pooled_auc = (
            roc_auc_score(
                labels, federation.fit(site_centring=is_centred).score(table, allow_drift=True)
            )
            for is_centred in (True, False)
        )
    assert centred_auc > (0.9 if "exact" in terms else pooled_auc + 0.1) and pooled_auc < 0.8


def test_a_column_that_one_site_lacks_is_missing_there():
    table, _ = make_score_table(1200, 6)
    tables = split_by_rows(table, FOUR_SITES)
    tables["east"] = tables["east"].drop("p3").select(pl.all().reverse())
    outcomes = run_exact_study(tables, split="rows")
    assert_same_model(outcomes["east"].model, suel.fit(pl.concat(tables.values(), how="diagonal")))


@pytest.mark.parametrize("privacy", ["secure", "scores"])
def test_a_rule_that_one_site_lacks_did_not_fail_to_fire_there(privacy):
    table = make_score_table(1200, 5)[0].with_columns(
        p4=pl.when(pl.col("p4") > 0).then(1.0), flat=1.0
    )
    tables = split_by_rows(table, FOUR_SITES)
    tables["west"] = tables["west"].drop("p4")
    outcomes = run_exact_study(tables, split="rows", privacy=privacy)
    filled_tables = [
        site_table.with_columns(pl.col("^p4$").fill_null(0)) for site_table in tables.values()
    ]
    local_model = suel.fit(suel.read(pl.concat(filled_tables, how="diagonal"), columns="p*,flat"))
    assert_same_model(outcomes["east"].model, local_model)
    expected = local_model.score(
        tables["west"].with_columns(p4=pl.lit(None, float)), allow_drift=True
    )
    np.testing.assert_allclose(outcomes["west"].scores, expected, atol=1e-4)


def test_a_quorum_starts_at_the_deadline_and_a_late_site_is_refused():
    tables = split_by_rows(make_score_table(800, 5)[0], FOUR_SITES)
    joined_tables = {site: tables[site] for site in THREE_SITES}
    terms = {"split": "rows", "quorum": 3, "timeout": 2, "exact": True}

    async def run_sites(cluster):
        outcomes = await join_all_sites(cluster, joined_tables, **terms)
        late_join = start_join(cluster, "west", tables["west"], **terms)
        return outcomes, *await asyncio.gather(late_join, return_exceptions=True)

    outcomes, late_error = run_scenario(FOUR_SITES, run_sites)
    assert_same_model(outcomes["east"].model, suel.fit(pl.concat(joined_tables.values())))
    assert isinstance(late_error, suel.RefusedError)
    assert "began without west" in str(late_error)
