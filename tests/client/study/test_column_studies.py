"""Compare exact column studies with a local fit on the same rows."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

import suel
from suel_client import Predictors
from suel_client.study import alignment
from suel_proto.mpc import shamir
from support.consortium import make_irregular_table, make_score_table, split_by_columns
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    assert_all_failed,
    assert_same_model,
    create_federation,
    get_sources,
    run_study,
)


def fit_exact_study(tables, **terms):
    """Run an exact study of `tables`, and return the shared model and each site's outcome."""
    with create_federation(tables, exact=True, **terms) as federation:
        return federation.fit(), federation.outcomes


@pytest.mark.parametrize(
    ("site_count", "terms"),
    [
        (3, {}),
        (3, {"method": "cqo", "transform": "rank"}),
        (4, {"method": "mf"}),
        (4, {"holders": ["s1", "s2", "s3"], "groups": 4, "transform": "yeo-johnson"}),
        (5, {"method": "eigen"}),
        (9, {}),
        (9, {"collusion": 4, "method": "mf"}),
        (2, {"privacy": "scores"}),
        (4, {"privacy": "scores", "method": "cqo"}),
    ],
)
def test_a_study_matches_a_local_fit(site_count, terms):
    table = make_irregular_table(4500, 18, seed=site_count)
    tables = split_by_columns(table, [f"s{n}" for n in range(site_count)])
    model, outcomes = fit_exact_study(tables, **terms)
    options = {k: v for k, v in terms.items() if k in ("method", "transform", "groups")}
    assert_same_model(model, suel.fit(table, sources=get_sources(tables), **options))
    assert model.transform is None
    for site, outcome in outcomes.items():
        assert outcome.model.weights == model.weights
        assert list(outcome.model.transform.names) == tables[site].columns[1:]
        assert outcome.scores is None


def test_votes_match_a_local_spectral_fit_when_the_coordinator_may_see_them():
    table = make_score_table(1500, 9, groups=9)[0].with_columns((pl.exclude("id") > 0.5).cast(int))
    tables = split_by_columns(table, THREE_SITES)
    model, _ = fit_exact_study(tables, privacy="scores", method="spectral")
    assert_same_model(model, suel.fit(table, method="spectral"))


def test_two_sites_and_a_helper_match_a_local_fit():
    table, _ = make_score_table(500, 8)
    tables = split_by_columns(table, ["north", "south"])
    model, _ = fit_exact_study({"aide": None, **tables})
    assert_same_model(model, suel.fit(table, sources=get_sources(tables)))


@pytest.mark.parametrize("match", ["cohort", "intersect"])
def test_each_matching_mode_equals_a_local_fit_on_the_same_rows(match):
    table, _ = make_score_table(700, 9, groups=3)
    tables = {
        site: site_table.head(620)
        for site, site_table in split_by_columns(table, THREE_SITES).items()
    }
    cohort = table["id"].head(680)
    pooled_table = cohort.to_frame() if match == "cohort" else table.select("id")
    for site_table in tables.values():
        pooled_table = pooled_table.join(
            site_table, on="id", how="left" if match == "cohort" else "inner"
        )
    terms = {"cohort": cohort} if match == "cohort" else {"match": match}
    model, outcomes = fit_exact_study(tables, joint_scores=True, **terms)
    local_model = suel.fit(pooled_table, sources=get_sources(tables))
    assert_same_model(model, local_model)
    complete_rows = pooled_table.with_columns(score=local_model.score(pooled_table)).drop_nulls()
    expected = tables["north"].join(complete_rows, on="id", how="left", maintain_order="left")[
        "score"
    ]
    has_joint_score = expected.is_not_null().to_numpy()
    np.testing.assert_allclose(
        outcomes["north"].scores[has_joint_score], expected.drop_nulls(), atol=2e-3
    )
    assert np.isfinite(outcomes["north"].scores).all()
    assert (
        outcomes["north"].matched.tolist()
        == tables["north"]["id"].is_in(pooled_table["id"].implode()).to_list()
    )


def test_a_row_that_a_site_lacks_is_not_a_rule_that_did_not_fire():
    table = make_score_table(1000, 6)[0].with_columns(
        pl.when(pl.col("p4", "p5") > 1).then(pl.col("p4", "p5").sign())
    )
    tables = split_by_columns(table, THREE_SITES) | {"south": table.select("id", "p4", "p5")[:500]}
    model, _ = fit_exact_study(tables, cohort=table["id"])
    filled_table = table.with_columns(
        pl.when(pl.int_range(1000) < 500).then(pl.col("p4", "p5").fill_null(0))
    )
    np.testing.assert_allclose(model.correlation, suel.fit(filled_table).correlation, atol=1e-5)


def test_two_primes_keep_correlations_within_1e_5_on_votes_with_missing_values(monkeypatch):
    monkeypatch.setattr(shamir, "LARGE_TABLE_CELLS", 0)
    table = make_score_table(200_000, 6)[0].with_columns(pl.exclude("id").round().clip(-1, 1))
    table = table.with_columns(pl.when(pl.int_range(200_000) % 2 == 0).then(pl.col("p0", "p3")))
    tables = split_by_columns(table, THREE_SITES)
    model, outcomes = fit_exact_study(tables)
    assert_same_model(model, suel.fit(table, sources=get_sources(tables)))
    assert outcomes["south"].model.study["bytes_sent"] < 5.5 * 2 * 200_000


def test_joint_scores_match_local_ones_and_reach_only_the_recipients():
    table = make_irregular_table(3000, 16, seed=1)
    tables = split_by_columns(table, FOUR_SITES)
    _, outcomes = fit_exact_study(tables, recipients=["west"])
    local_model = suel.fit(table, sources=get_sources(tables))
    expected = local_model.score(
        tables["west"].select("id").join(table, on="id", maintain_order="left")
    )
    has_score = ~np.isnan(outcomes["west"].scores)
    assert has_score.mean() > 0.95
    assert np.corrcoef(outcomes["west"].scores[has_score], expected[has_score])[0, 1] > 0.9999
    assert outcomes["west"].ids.equals(tables["west"]["id"])
    assert [site for site in FOUR_SITES if outcomes[site].scores is not None] == ["west"]


def test_new_rows_get_the_scores_that_they_had_in_the_study():
    table, _ = make_score_table(600, 9, groups=3)
    with create_federation(split_by_columns(table, THREE_SITES), joint_scores=True) as federation:
        federation.fit()
        fit_outcome = federation.outcomes["east"]
        new_rows = table.head(5).with_columns(id="new-" + pl.col("id"))
        batch_outcome = federation.score(split_by_columns(new_rows, THREE_SITES))["east"]
    fit_scores = dict(zip(fit_outcome.ids, fit_outcome.scores, strict=True))
    assert batch_outcome.scores.tolist() == [
        fit_scores[name.removeprefix("new-")] for name in batch_outcome.ids
    ]


def test_a_table_sorted_on_disk_gives_the_same_model(monkeypatch):
    monkeypatch.setattr(alignment, "MAX_IN_MEMORY_BYTES", 1)
    table = make_irregular_table(7000, 9, seed=2)
    tables = split_by_columns(table, THREE_SITES)
    model, _ = fit_exact_study(tables, cohort=table["id"].head(6500))
    assert_same_model(model, suel.fit(table.head(6500), sources=get_sources(tables)))


def test_shared_column_names_are_prefixed_with_their_site():
    tables = split_by_columns(make_score_table(300, 6)[0], THREE_SITES)
    tables["north"] = tables["north"].rename({"p2": "p0"})
    model, _ = fit_exact_study(tables)
    assert list(model.weights) == ["east/p0", "p1", "north/p0", "p3", "p4", "p5"]


def test_sites_may_be_fitted_models_or_plain_arrays():
    table, labels = make_score_table(400, 6)
    x = table.drop("id").to_numpy()
    sites = {
        site: Predictors(
            {
                f"{site}_logit": LogisticRegression().fit(site_table, labels),
                site: lambda x: x[:, 0],
            },
            site_table,
            table["id"],
        )
        for site, site_table in zip(THREE_SITES, np.hsplit(x, 3), strict=True)
    }
    columns = [np.vstack(list(site.table().batches())) for site in sites.values()]
    expected = np.corrcoef(np.hstack(columns).T)
    np.testing.assert_allclose(fit_exact_study(sites)[0].correlation, expected, atol=1e-5)
    arrays = dict(zip(THREE_SITES, columns, strict=True))
    np.testing.assert_allclose(fit_exact_study(arrays)[0].correlation, expected, atol=1e-5)


def test_other_ids_at_one_site_end_the_study_for_all_and_stay_private():
    tables = split_by_columns(make_score_table(300, 6)[0], THREE_SITES)
    outcomes = run_study(tables | {"north": tables["north"].head(299)})
    assert_all_failed(outcomes, suel.InputError, "--match intersect")
    for site in ("east", "south"):
        assert "north" in str(outcomes[site])
        assert "sample-" not in str(outcomes[site])


def test_two_predictors_are_too_few():
    outcomes = run_study(
        {"aide": None, **split_by_columns(make_score_table(300, 2)[0], ["north", "south"])}
    )
    assert_all_failed(outcomes, suel.InputError, "at least three")


def test_a_secure_study_of_two_sites_requires_a_helper():
    with pytest.raises(suel.RefusedError, match="--helper"):
        fit_exact_study(split_by_columns(make_score_table(300, 6)[0], ["north", "south"]))
