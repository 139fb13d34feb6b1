"""Compare studies whose sites hold different rows with NumPy on the pooled table."""

import asyncio
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import suel
from suel import InputError, RefusedError
from suel_client import preview
from support.consortium import join_site_tables, make_hospital_tables
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    assert_all_failed,
    create_federation,
    join_all_sites,
    run_exact_study,
    run_scenario,
    run_study,
)

UNION_TERMS = {"match": "any", "joint_scores": True}


@pytest.mark.parametrize(
    ("row_count", "site_fractions", "selection_bias"),
    [
        (1500, [0.4] * 3, 0),
        (1500, [0.4] * 3, 1.5),
        (1500, [0.35] * 5, 1.5),
        (800, [0.35] * 9, 1.5),
        (30_000, [0.7, 0.007, 0.1], 0.4),
    ],
    ids=["three unbiased", "three", "five", "nine", "unequal sizes"],
)
def test_exact_correlations_are_pearsons_on_each_overlap(row_count, site_fractions, selection_bias):
    sites = [f"site{n}" for n in range(len(site_fractions))]
    tables, *_ = make_hospital_tables(
        sites, row_count, site_fractions, each=2, sicker=selection_bias
    )
    model = run_exact_study(tables, match="any", collusion=1)["site0"].model
    pooled_table = join_site_tables(tables, "full")
    names = list(model.weights)
    assert model.rows == len(pooled_table)
    for (i, a), (j, b) in combinations(enumerate(names), 2):
        common_rows = pooled_table.select(a, b).drop_nulls().to_numpy()
        assert (
            model.counts[i, j]
            == model.study.overlaps[sites[i // 2]][sites[j // 2]]
            == len(common_rows)
        )
        assert model.correlation[i, j] == pytest.approx(np.corrcoef(common_rows.T)[0, 1], abs=1e-3)


def test_selection_bias_is_not_mistaken_for_agreement_under_noise():
    rng = np.random.default_rng(0)
    row_count = 20_000
    is_at_all_sites = rng.random(row_count) < 0.2
    home_sites = rng.integers(3, size=row_count)
    ids = pl.int_range(row_count, eager=True)
    tables = {
        site: pl.DataFrame(
            {"id": ids, site: rng.standard_normal(row_count) + 2 * is_at_all_sites}
        ).filter(is_at_all_sites | (home_sites == index))
        for index, site in enumerate(THREE_SITES)
    }
    model = run_study(tables, match="any", epsilon=4)["east"].model
    assert np.abs(model.correlation - np.eye(3)).max() < 0.15
    overlap_count = model.study.overlaps["east"]["north"]
    assert overlap_count == pytest.approx(is_at_all_sites.sum(), rel=0.05)


def test_every_row_gets_a_score_and_a_probability_that_compare_across_patients():
    tables, table, labels = make_hospital_tables(FOUR_SITES, 12_000, 0.6)
    label_table = table.select("id", y=pl.Series(labels).cast(int))
    site_table = tables["north"].join(label_table, on="id")
    outcomes = run_study(
        tables | {"north": suel.read(site_table, label="y")}, epsilon=3, **UNION_TERMS
    )
    site_counts = join_site_tables(tables, "full").select(
        "id", site_count=pl.sum_horizontal(pl.all().is_not_null()) // 3
    )
    for outcome in outcomes.values():
        rows = pl.DataFrame({"id": outcome.ids, "p": outcome.model.chances(outcome.scores)})
        rows = rows.join(label_table, on="id").join(site_counts, on="id")
        assert roc_auc_score(rows["y"], rows["p"]) > 0.92
        for _, group in rows.group_by("site_count"):
            assert group["p"].mean() == pytest.approx(group["y"].mean(), abs=0.07)


def test_each_joint_score_sums_the_partial_scores_of_its_row():
    tables, *_ = make_hospital_tables(FOUR_SITES, 3000, [0.9, 0.8, 0.7, 0.9])
    outcomes = run_exact_study(tables, **UNION_TERMS)
    pooled_table = join_site_tables(tables, "full")
    partial_scores = {}
    for site, outcome in outcomes.items():
        transform = outcome.model.transform
        z = transform.standardise_block(pooled_table.select(transform.names).to_numpy())
        partial_scores[site] = pl.Series(outcome.model.compute_partial_scores(transform.names, z))
    site_count = sum((scores != 0).cast(int) for scores in partial_scores.values())
    local_scores = partial_scores.pop("west")
    rows = pooled_table.select(
        "id", local=local_scores, others=sum(partial_scores.values()), site_count=site_count
    )
    rows = rows.join(
        pl.DataFrame({"id": outcomes["west"].ids, "score": outcomes["west"].scores}), on="id"
    )
    for count, group in rows.filter(pl.col("site_count") >= 3).group_by("site_count"):
        peer_scores = group["score"] - group["local"]
        factor = (peer_scores / group["others"]).median()
        assert factor == pytest.approx(1, abs=1e-3) if count == (4,) else 1 < factor < 1.6
        assert (peer_scores - factor * group["others"]).abs().quantile(0.98) < 3e-3


def test_a_site_with_none_of_a_batch_takes_part_and_a_batch_repeats():
    tables, *_ = make_hospital_tables(FOUR_SITES, 3000, 0.7)
    batch, *_ = make_hospital_tables(FOUR_SITES, 40, 0.9, seed=1)
    with create_federation(tables, **UNION_TERMS) as federation:
        federation.fit()
        batches = [batch | {"west": west} for west in (None, batch["west"].clear())]
        first, second = (federation.score(batch, allow_drift=True) for batch in batches)
    assert len(first["west"].scores) == 0 and np.isfinite(first["east"].scores).all()
    assert first["east"].scores.tolist() == second["east"].scores.tolist()
    assert first["east"].study.noise >= 0.1


def test_a_helper_and_a_single_recipient():
    tables, *_ = make_hospital_tables(THREE_SITES, 2000, 0.8)
    outcomes = run_study({"aide": None, **tables}, match="any", recipients=["south"])
    assert [outcome.scores is not None for outcome in outcomes.values()] == [
        False,
        False,
        False,
        True,
    ]
    assert np.isfinite(outcomes["south"].scores).all()


def test_sites_that_share_no_rows_are_warned():
    tables, *_ = make_hospital_tables(THREE_SITES, 3000, 0.8)
    tables["south"] = tables["south"].with_columns(pl.col("id").str.to_uppercase())
    assert "Hardly any rows at 'south'" in " ".join(
        run_exact_study(tables, match="any")["east"].model.warnings
    )


def test_other_ids_point_to_any_and_two_sites_need_a_helper():
    tables, *_ = make_hospital_tables(THREE_SITES, 500, 0.8)
    assert_all_failed(run_study(tables), InputError, "--match any")
    with create_federation(tables) as federation, pytest.raises(RefusedError, match="--helper"):
        federation.fit(participants=THREE_SITES[:2], privacy="scores", match="any")


@pytest.mark.parametrize("uses_votes", [False, True])
def test_the_dry_run_forecasts_the_noise_and_the_bytes(uses_votes):
    tables, *_ = make_hospital_tables(THREE_SITES, 5000, 0.9, each=1)
    if uses_votes:
        tables = {
            site: site_table.with_columns(pl.exclude("id") > 1)
            for site, site_table in tables.items()
        }

    async def run_sites(cluster):
        options = {"study": "study", **cluster.get_join_options("east"), **UNION_TERMS}
        report = await asyncio.to_thread(preview, tables["east"], **options)
        return report, await join_all_sites(cluster, tables, **UNION_TERMS)

    report, outcomes = run_scenario(THREE_SITES, run_sites)
    (line,) = (line for line in report.outlook if "joint scores have" in line)
    noise = 0 if "no noise" in line else float(line.partition("±")[2].partition(". ")[0])
    assert (
        noise == pytest.approx(outcomes["east"].study.noise, abs=0.15) and (noise > 0) == uses_votes
    )
    assert report.estimated_bytes == pytest.approx(outcomes["east"].study.bytes_sent, rel=0.6)
