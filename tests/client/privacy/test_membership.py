"""What a recipient, the coordinator and t holders can tell of who is at another site."""

import asyncio
import json
from collections import Counter, defaultdict

import numpy as np
import polars as pl
import pytest
from scipy import stats

from suel import RefusedError
from suel_client.storage.checksums import hash_ids
from suel_proto.mpc.secret_array import SecretArray
from suel_proto.psi import okvs as hash_tables
from suel_proto.psi.opprf import Opprf
from support.consortium import join_site_tables, make_hospital_tables
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    compute_z_scores,
    create_federation,
    join_all_sites,
    run_scenario,
    run_study,
)

FIVE, CURIOUS = ["a", "b", "c", "d", "e"], ["a", "b"]
# Enough to find one true leak among this many looks, and to fail by chance once in 10,000 runs.
UNLIKELY = 1e-7


@pytest.fixture
def learned(monkeypatch):
    """For each party, every array that was opened to it, and its look-ups' IDs and answers."""
    opened, answers, open_, ask = (
        defaultdict(list),
        defaultdict(list),
        SecretArray.reveal_values,
        Opprf.run_receiver,
    )

    async def recording_open(self, to=()):
        found, network = await open_(self, to), self.compute_parties.network
        opened[network.me].append((network.step, to, found))
        return found

    async def recording_ask(self, peer, binned):
        answers[self.network.me].append((peer, binned, found := await ask(self, peer, binned)))
        return found

    monkeypatch.setattr(SecretArray, "reveal_values", recording_open)
    monkeypatch.setattr(Opprf, "run_receiver", recording_ask)
    return opened, answers


def words_of(ids):
    return hash_ids(ids, 2)


def is_uniform(data):
    return (
        stats.chisquare(np.bincount(np.frombuffer(data, np.uint8) // 16, None, 16)).pvalue
        > UNLIKELY
    )


@pytest.mark.parametrize("match", ["any", "intersect"])
def test_nothing_that_they_receive_tests_a_guessed_id(views, learned, monkeypatch, match):
    tables, table, _ = make_hospital_tables(FIVE, 2500, [0.8, 0.9, 0.95, 0.95, 0.95], each=1)
    stores, encode = [], hash_tables.encode_okvs
    monkeypatch.setattr(
        hash_tables, "encode_okvs", lambda *a: stores.append((a, s := encode(*a))) or s
    )
    run_study(tables, match=match, joint_scores=True)
    (requests, received), (_, answers) = views, learned
    seen = [message for me, peer, _, message in received if me in CURIOUS and peer not in CURIOUS]
    everything = b"".join([*(request.SerializeToString() for request in requests), *seen])
    assert b"sample-" not in everything
    offsets = (np.frombuffer(everything, "<u8", len(everything) // 8 - 1, at) for at in range(8))
    id_words = pl.Series(words_of(table["id"]).ravel()).implode()
    assert not any(pl.Series(words.copy()).is_in(id_words).any() for words in offsets)

    # A store is keyed by a function that its receiver knows at one ID in each bin, and no more.
    for (keys, values, _), store in stores:
        assert is_uniform(store) and is_uniform(values.tobytes()) and is_uniform(keys.tobytes())
    asked = [each for me in CURIOUS for each in answers[me] if each[0] not in CURIOUS]
    assert len(asked) >= 3
    for peer, binned, found in asked:
        there = np.isin(binned[:, 0], words_of(tables[peer]["id"])[:, 0])
        assert 0 < there.sum() < len(there) and len(np.unique(found)) == found.size
        assert is_uniform(found[there].tobytes()) and is_uniform(found[~there].tobytes())


def test_nothing_that_is_opened_to_them_counts_a_rows_holders(learned):
    tables, *_ = make_hospital_tables(FIVE, 3000, 0.7, each=1)
    ends, (opened, answers) = run_study(tables, match="any", joint_scores=True), learned
    at = join_site_tables(tables, "full").select(
        "id", at=pl.sum_horizontal(pl.exclude("id").is_not_null())
    )
    holders = dict(zip(words_of(at["id"])[:, 0], at["at"], strict=True))
    for me in CURIOUS:
        own = [found for step, to, found in opened[me] if "any" in step and to == [me]]
        for (_, binned, _), secrets in zip(answers[me][:1], own, strict=True):
            counts = np.array([holders.get(word, 0) for word in binned[:, 0]])
            groups = [secrets[0, counts == count] for count in np.unique(counts)]
            assert stats.kruskal(*groups).pvalue > UNLIKELY
        # What all see of the slots is 0 or uniform, however many sites are in one.
        public = [found.ravel() for step, to, found in opened[me] if "any" in step and not to]
        taken = np.concatenate([found[found != 0] for found in public])
        assert stats.kstest(taken / 2**21 + 0.5, "uniform").pvalue > UNLIKELY

        (scores,) = (found for step, to, found in opened[me] if "joint" in step and to == [me])
        mine = tables[me].join(at, on="id", maintain_order="left")["at"].to_numpy()
        assert np.count_nonzero(scores) == (mine >= 4).sum()
        # No score is a multiple of the factor that goes with its count.
        for factor in (2, 3, 5, 7, 256):
            assert (scores[scores != 0] % factor == 0).mean() < 1 / factor + 0.08
        sizes = [np.abs(ends[me].scores[mine == count]) for count in (4, 5)]
        assert stats.mannwhitneyu(*sizes).statistic / np.prod([*map(len, sizes)]) == pytest.approx(
            0.5, abs=0.08
        )


@pytest.mark.parametrize(("sites", "changed"), [(FOUR_SITES, ["east"]), (FIVE, CURIOUS)])
def test_a_known_change_between_two_batches_does_not_show_the_count(sites, changed):
    tables, *_ = make_hospital_tables(sites, 1500, 0.8, each=1)
    moved = {site: tables[site].with_columns(pl.exclude("id") + 0.3) for site in changed}
    with create_federation(tables, match="any", exact=True) as federation:
        federation.fit()
        both = [
            federation.score(t, allow_similar=True)[changed[0]] for t in (tables, tables | moved)
        ]
    rows = tables[changed[0]].select("id", change=both[1].scores - both[0].scores)
    at = join_site_tables(tables, "full").select(
        "id", at=pl.sum_horizontal(pl.exclude("id").is_not_null())
    )
    rows = rows.join(at, on="id").join(tables[changed[-1]], on="id")
    changes = (
        rows.filter(pl.col("at") >= len(sites) - 1)
        .group_by("at")
        .agg(pl.median("change"))["change"]
    )
    assert changes[0] == pytest.approx(changes[1], abs=1e-3)


def test_a_recipient_cannot_move_the_count_by_leaving_its_own_scores_out():
    tables, *_ = make_hospital_tables(FIVE, 1000, 0.7, each=1)
    blanked = {"a": tables["a"].with_columns(pl.when(pl.int_range(pl.len()) % 2 > 0).then("p0"))}
    with create_federation(tables, match="any", exact=True, collusion=1) as federation:
        federation.fit()
        options = {"allow_similar": True, "allow_drift": True}
        full, bare = (federation.score(each, **options)["a"] for each in (tables, tables | blanked))
    own = full.model.compute_partial_scores(["p0"], compute_z_scores(full, tables["a"]))
    rest, bare = (full.scores - own)[::2], bare.scores[::2]
    joint = np.isfinite(bare)
    assert 0.5 < joint.mean() < 1
    np.testing.assert_allclose(bare[joint], rest[joint], atol=2e-3)


def test_the_sizes_of_messages_do_not_follow_who_is_in_common(views):
    tables, *_ = make_hospital_tables(THREE_SITES, 3000, 1, each=1)
    tables, traffic = {site: own.sort("id") for site, own in tables.items()}, []
    for north in (tables["north"][:2000], tables["north"][1000:]):
        views[1].clear()
        run_study(
            {"east": tables["east"][:2000], "north": north, "south": tables["south"][1000:2000]},
            match="intersect",
        )
        traffic.append(Counter((me, peer, len(m)) for me, peer, s, m in views[1] if "common" in s))
    assert traffic[0] == traffic[1]


def test_a_small_intersection_says_nothing_of_a_chosen_patient(learned):
    tables, table, _ = make_hospital_tables(THREE_SITES, 400, 1)

    async def scenario(cluster):
        ends = []
        for number, who in enumerate([table["id"][7], "stranger"]):
            probe = tables["east"][:120].with_columns(id=pl.Series([who, *map(str, range(119))]))
            ends.append(
                await join_all_sites(
                    cluster, tables | {"east": probe}, f"s{number}", match="intersect"
                )
            )
        return ends, await asyncio.to_thread((cluster.homes["north"] / "audit.jsonl").read_text)

    (present, absent), log = run_scenario(THREE_SITES, scenario)
    assert all(isinstance(end, RefusedError) for end in [*present.values(), *absent.values()])
    assert (
        str(present["east"]).partition("The sites")[2]
        == str(absent["east"]).partition("The sites")[2]
        != ""
    )
    first = json.loads(next(line for line in log.splitlines() if '"study"' in line))
    assert first["event"] == "joining" and "common IDs" in first["releases"]
    assert {int(found[0]) for _, _, found in learned[0]["east"]} == {99}
