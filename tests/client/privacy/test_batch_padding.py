"""The padding of a batch's numbers of IDs repeats on a retry, and only then."""

import asyncio
from collections import defaultdict

import pytest

from suel import RefusedError
from suel_client.mechanisms.noise import NoiseSampler
from suel_client.storage import ledger
from suel_client.study.splits.columns import ColumnSplit
from support.consortium import make_hospital_tables
from support.federation import (
    THREE_SITES,
    assert_all_failed,
    join_all_sites,
    run_scenario,
    start_join,
)

TABLES = make_hospital_tables(THREE_SITES, 600, 0.9, each=2)[0]
CHANGED = TABLES | {"south": TABLES["south"][1:]}


def run_batches(monkeypatch, batches):
    """Join each of `batches`, a pair of tables and whether to fail once the IDs are matched.

    Returns each batch's outcomes, and each site's (own, union) padding in it. Every join is a
    restart with another timeout. The seed is fixed, since two fresh draws can be equal.
    """
    paddings, draws = [], defaultdict(list)
    add_noise, compute_scores = NoiseSampler.add_noise, ColumnSplit.score_rows

    def record_noise(self, query, values, *, is_local):
        noisy = add_noise(self, query, values, is_local=is_local)
        draws[self].append(int(noisy.flat[0]))
        return noisy

    async def run_sites(cluster):
        fit_outcomes, outcomes = await join_all_sites(cluster, TABLES, match="any", exact=True), []
        monkeypatch.setattr(NoiseSampler, "add_noise", record_noise)
        for index, (tables, fails) in enumerate(batches):
            paddings.append({})

            async def score_or_fail(split, model, fails=fails, barrier=asyncio.Barrier(3)):  # noqa: B008
                paddings[-1][split.guard.me] = tuple(draws[split.guard.mechanism.sampler])
                await barrier.wait()
                if fails:
                    raise RefusedError("The attempt is aborted.")
                return await compute_scores(split, model)

            monkeypatch.setattr(ColumnSplit, "score_rows", score_or_fail)
            jobs = [
                start_join(
                    cluster, site, tables[site], model=fit_outcomes[site].model, timeout=30 + index
                )
                for site in THREE_SITES
            ]
            results = await asyncio.gather(*jobs, return_exceptions=True)
            outcomes.append(dict(zip(THREE_SITES, results, strict=True)))
        return outcomes

    return run_scenario(THREE_SITES, run_sites, seed=0), paddings


def test_retries_repeat_the_padding_and_the_next_batch_draws_anew(monkeypatch):
    batches = [(TABLES, True), (TABLES, True), (TABLES, False), (TABLES, False)]
    outcomes, (first, second, finished, following) = run_batches(monkeypatch, batches)
    assert len(outcomes[2]["east"].scores) == len(TABLES["east"])
    assert first == second == finished and [*map(len, first.values())] == [2] * 3
    for site in THREE_SITES:
        assert following[site][0] != first[site][0] and following[site][1] != first[site][1]


def test_a_changed_table_renews_every_padding_whose_count_may_change(monkeypatch):
    batches = [(TABLES, True), (CHANGED, True), (TABLES, True)]
    _, (first, changed, restored) = run_batches(monkeypatch, batches)
    assert restored == first
    for site in THREE_SITES:
        assert (changed[site][0] == first[site][0]) == (site != "south")
        assert changed[site][1] != first[site][1]


@pytest.mark.parametrize("second_fails", [True, False])
def test_a_site_caps_the_attempts_at_an_unfinished_batch(monkeypatch, second_fails):
    monkeypatch.setattr(ledger, "MAX_BATCH_ATTEMPTS", 2)
    batches = [(TABLES, True), (TABLES, second_fails), (CHANGED, False)]
    outcomes, paddings = run_batches(monkeypatch, batches)
    if second_fails:
        assert_all_failed(outcomes[-1], RefusedError, "limit of 2 attempts")
        assert not paddings[-1]
    else:
        assert len(outcomes[-1]["east"].scores) == len(TABLES["east"])
