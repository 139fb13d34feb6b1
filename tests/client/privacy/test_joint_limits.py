"""Each guard on joint scores: with it off the leak is real, and with it on it is stopped."""

import asyncio
import itertools

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import suel
from suel import RefusedError
from suel_client.storage.ledger import Ledger
from support.consortium import make_score_table, split_by_columns
from support.federation import (
    THREE_SITES,
    compute_z_scores,
    join_all_sites,
    run_exact_study,
    run_scenario,
    run_study,
    split_columns_by_count,
    start_join,
)


def own_part(outcome, table):
    return outcome.model.compute_partial_scores(
        outcome.model.transform.names, compute_z_scores(outcome, table)
    )


def unexplained(values, x, rows=slice(None)):
    """What a linear function of x, fitted on some rows, leaves of the values."""
    x = np.column_stack([x, np.ones(len(values))])
    return values - x @ np.linalg.lstsq(x[rows], values[rows])[0]


def best_cut(rest, votes):
    """The share of votes that the best threshold decodes. No recipient could choose it."""
    ordered = votes[np.argsort(rest)]
    return (np.cumsum(~ordered) + ordered.sum() - np.cumsum(ordered)).max() / len(votes)


def one_column_each(north_votes, south_signal, rows=4000):
    rng = np.random.default_rng(3)
    y, (*east, north, south) = rng.standard_normal(rows), rng.standard_normal((5, rows))
    north = (y + 0.7 * north > 0.8) * 1.0 if north_votes else y + north
    table = {f"p{j}": y + noise for j, noise in enumerate(east)}
    table |= {"p3": north, "p4": south_signal * y + south}
    return pl.DataFrame({"id": pl.int_range(rows, eager=True).cast(str), **table})


@pytest.mark.parametrize("south_signal", [1, 0.5, 0.3])
@pytest.mark.parametrize("terms", [{}, {"exact": True}, {"match": "any"}], ids=str)
def test_a_lone_vote_is_not_decoded(south_signal, terms):
    table = one_column_each(True, south_signal)
    tables, votes = (
        split_columns_by_count(table, east=3, north=1, south=1),
        table["p3"].to_numpy() > 0,
    )
    east = run_study(tables, joint_scores=True, **terms)["east"]
    assert best_cut(east.scores - own_part(east, table), votes) < 0.9
    assert roc_auc_score(votes, east.scores) > 0.85


def test_no_mixture_of_refits_respelled_or_reversed_takes_a_votes_noise_away():
    table, rests = one_column_each(True, 0.3), []
    tables = split_columns_by_count(table, east=3, north=1, south=1)

    async def scenario(cluster):
        for n in range(6):
            spelled = {s: own.with_columns(pl.col("id") + "-" * n) for s, own in tables.items()}
            spelled["east"] = suel.read(spelled["east"], **{["higher", "lower"][n % 2]: "p*"})
            terms = {"joint_scores": True, "fold_ids": True, "allow_similar": n > 2}
            ends = await join_all_sites(cluster, spelled, f"s{n}", **terms)
            rests.append(ends["east"].scores - own_part(ends["east"], table))

    run_scenario(THREE_SITES, scenario)
    votes = table["p3"].to_numpy()
    assert best_cut(votes - unexplained(votes, np.transpose(rests)), votes > 0) < 0.9


def test_without_its_noise_a_lone_vote_is_decoded():
    table = one_column_each(True, 0.3)
    limits = {"decodable_scores": True, "material_share": 0}
    east = run_exact_study(
        split_columns_by_count(table, east=3, north=1, south=1), joint_scores=True, limits=limits
    )["east"]
    assert best_cut(east.scores - own_part(east, table), table["p3"].to_numpy() > 0) > 0.97


@pytest.mark.parametrize(("share", "leaks"), [(0, True), (0.4, False)])
def test_a_site_with_little_weight_still_covers_another(share, leaks):
    table = one_column_each(False, 0.05)
    tables, limits = (
        split_columns_by_count(table, east=3, north=1, south=1),
        {"material_share": share},
    )
    east = run_exact_study(tables, joint_scores=True, method="eigen", limits=limits)["east"]
    found = np.corrcoef(east.scores - own_part(east, table), table["p3"])[0, 1]
    assert found > 0.98 if leaks else found < 0.93


def test_a_joint_score_from_two_sites_shows_each_the_others_part():
    table = make_score_table(500, 6, groups=3)[0]
    table = table.with_columns(pl.when(pl.int_range(500) >= 50).then(pl.col("p4", "p5")))
    tables = split_columns_by_count(table, east=2, north=2, south=2)
    ends = run_exact_study(tables, joint_scores=True, limits={"min_sites": 1, "material_share": 0})
    parts = np.column_stack([own_part(ends[site], table) for site in ("east", "north")])
    assert unexplained(ends["east"].scores[:50], parts[:50]).std() < 0.02
    ends = run_exact_study(tables, joint_scores=True)
    rest = unexplained(ends["east"].scores, compute_z_scores(ends["east"], table), slice(50))
    assert np.abs(rest[:50]).max() < 1e-9 and np.abs(rest[50:]).mean() > 0.1
    assert np.isnan(ends["south"].scores).tolist() == [True] * 50 + [False] * 450


def test_a_second_set_of_weights_gives_a_second_equation_for_each_row():
    table, _ = make_score_table(500, 3, groups=3)
    tables = split_columns_by_count(table, east=1, north=1, south=1)

    async def scenario(cluster):
        runs = [("auto", False), ("auto", False), ("mf", False), ("mf", False), ("mf", True)]
        return [
            await join_all_sites(
                cluster, tables, f"s{n}", joint_scores=True, method=m, allow_similar=a, exact=True
            )
            for n, (m, a) in enumerate(runs)
        ]

    def recovered(*both):
        weights = [[o.model.weights["p1"], o.model.weights["p2"]] for o in both]
        solved = np.linalg.solve(weights, [o.scores - own_part(o, table) for o in both])
        return np.corrcoef(solved[0], table["p1"])[0, 1]

    first, repeat, refit, again, forced = (
        ends["east"] for ends in run_scenario(THREE_SITES, scenario)
    )
    assert recovered(first, forced) > 0.99 and recovered(first, refit) < 0.9
    assert repeat.scores.tolist() == first.scores.tolist()
    assert again.scores.tolist() == refit.scores.tolist()
    assert (first.study.noise, refit.study.noise) == (0, 0.1)
    assert np.std(refit.scores - forced.scores) == pytest.approx(0.1 * (2 / 3) ** 0.5, rel=0.15)


@pytest.mark.parametrize("change", [lambda own: own[:, :2], lambda own: own.with_columns(flat=1.0)])
def test_old_rows_do_not_become_new_among_other_columns(change):
    tables = split_by_columns(make_score_table(500, 6, groups=3)[0], THREE_SITES)

    async def scenario(cluster):
        await join_all_sites(cluster, tables, joint_scores=True)
        changed = {site: change(own) for site, own in tables.items()}
        return await join_all_sites(cluster, changed, "next", joint_scores=True, method="average")

    assert run_scenario(THREE_SITES, scenario)["east"].study.noise >= 0.1


def test_new_scores_for_the_same_ids_are_released_month_after_month_even_if_interrupted(
    monkeypatch,
):
    record, ids = Ledger.record_release, make_score_table(400, 6)[0]["id"]
    failures = iter([False] * 5 + [True])

    def failing_once(self, *given):
        if next(failures, False):
            raise RefusedError("The power failed.")
        record(self, *given)

    async def scenario(cluster):
        fitted, missing = (
            await join_all_sites(
                cluster, split_by_columns(make_score_table(400, 6)[0], THREE_SITES)
            ),
            [],
        )
        for month in (1, 2, 2, 3):
            batch = split_by_columns(
                make_score_table(400, 6, month)[0].with_columns(ids), THREE_SITES
            )
            jobs = (start_join(cluster, s, batch[s], model=fitted[s].model) for s in THREE_SITES)
            end, *_ = await asyncio.gather(*jobs, return_exceptions=True)
            missing.append(None if isinstance(end, RefusedError) else np.isnan(end.scores).sum())
        return missing

    monkeypatch.setattr(Ledger, "record_release", failing_once)
    assert run_scenario(THREE_SITES, scenario) == [0, None, 0, 0]


def test_probabilities_that_sit_at_zero_and_one_count_as_votes():
    table = make_score_table(500, 6)[0].with_columns(((pl.exclude("id") * 30).tanh() + 1) / 2)
    assert min(column.n_unique() for column in table) > 32
    east = run_exact_study(split_by_columns(table, THREE_SITES), joint_scores=True)["east"]
    assert east.study.discrete == ["p0", "p1"] and east.study.noise > 0.1


@pytest.mark.parametrize("decodable", [True, False])
def test_a_sum_of_votes_decodes_only_with_consent(decodable):
    table = make_score_table(500, 6, groups=6)[0].with_columns((pl.exclude("id") > 0.5).cast(float))
    tables = split_columns_by_count(table, east=2, north=2, south=2)
    east = run_exact_study(tables, joint_scores=True, limits={"decodable_scores": decodable})[
        "east"
    ]
    rest = east.scores - own_part(east, table)
    others = table.select("p2", "p3", "p4", "p5").to_numpy()
    patterns = np.array(list(itertools.product([0, 1], repeat=4)))
    weights = [east.model.weights[f"p{j}"] for j in range(2, 6)]
    candidates = (patterns - others.mean(0)) / others.std(0) @ weights
    right = (patterns[np.abs(rest[:, None] - candidates).argmin(1)] == others).mean()
    assert right > 0.97 if decodable else right < 0.85


@pytest.mark.parametrize("leaks", [True, False])
def test_scoring_rows_again_blurs_the_scores_that_changed(leaks):
    table, _ = make_score_table(800, 6, groups=3)
    tables, steps = (
        split_columns_by_count(table, east=2, north=2, south=2),
        np.tile([0.2, 0.0], 400),
    )
    again = tables | {"north": tables["north"].with_columns(pl.col("p2") + steps)}

    async def scenario(cluster):
        first, later = await join_all_sites(cluster, tables, joint_scores=True), []
        for batch in ({site: own[5:9] for site, own in tables.items()}, again, again):
            options = {s: {"model": first[s].model, "allow_similar": leaks} for s in THREE_SITES}
            later += await asyncio.gather(
                *(start_join(cluster, s, batch[s], **options[s]) for s in THREE_SITES)
            )
        return first["east"], later[3], later[6]

    first, second, third = run_scenario(THREE_SITES, scenario)
    change = second.scores - first.scores
    error = change - steps * first.model.weights["p2"] / table["p2"].std(0)
    assert not change[1::2].any() and third.scores.tolist() == second.scores.tolist()
    assert error[::2].std() < 2e-3 if leaks else error[::2].std() > 0.05
