"""The noise of real studies: what t parties cannot subtract, and what a retry must repeat."""

import asyncio
from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import suel
from suel import RefusedError
from suel.dp import noisy_moments
from suel.dp.accounting import compute_rho_cost, convert_epsilon_to_rho, convert_rho_to_epsilon
from suel_client import budget
from suel_client.data.dataset import SiteDataset
from suel_client.mechanisms.noise import NoiseSampler
from suel_client.mechanisms.triangles import pack_upper_triangle
from suel_client.privacy.channel import NetworkChannel
from suel_client.study.aggregation import noisy_executors, products
from suel_proto.crypto import handshake
from suel_proto.crypto.keys import PairwiseKeys
from suel_proto.mpc import field
from suel_proto.mpc.ring import RingScheme
from suel_proto.tasks import cancel_and_wait
from suel_proto.transport.link import Link
from suel_proto.transport.messages import COORDINATOR
from suel_server import fitting
from support.consortium import (
    make_irregular_table,
    make_score_table,
    split_by_columns,
    split_by_rows,
)
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    assert_all_failed,
    create_federation,
    join_all_sites,
    run_scenario,
    run_study,
    select_correlation,
    start_join,
)

FIVE_SITES = [*FOUR_SITES, "zenith"]
TABLE = make_score_table(1500, 6)[0].with_columns(
    pl.when(pl.int_range(1500) % 2 > 0).then(pl.col("p0", "p5"))
)
SPLITS = {"columns": split_by_columns, "rows": split_by_rows}


@pytest.fixture
def released_totals(monkeypatch):
    """Collect every secure sum that any party obtains, by step label and index in the step."""
    totals, seen = defaultdict(set), defaultdict(int)

    def record_calls(add, decode):
        async def record_total(self, *arguments):
            total = await add(self, *arguments)
            seen[self] += 1
            totals[self.step, seen[self]].add(tuple(decode(total).tolist()))
            return total

        return record_total

    monkeypatch.setattr(
        NetworkChannel,
        "secure_sum_residues",
        record_calls(NetworkChannel.secure_sum_residues, field.decode_integers),
    )
    monkeypatch.setattr(
        NetworkChannel, "secure_sum_ring", record_calls(NetworkChannel.secure_sum_ring, np.asarray)
    )
    return totals


@pytest.mark.parametrize(
    ("split", "sites", "terms"),
    [
        ("rows", FIVE_SITES, {}),
        ("rows", THREE_SITES[:2], {"site_centring": False}),
        ("columns", FIVE_SITES, {}),
        ("columns", THREE_SITES, {"epsilon": 3}),
        ("columns", THREE_SITES[:2], {"privacy": "scores"}),
    ],
)
def test_the_noise_that_t_parties_cannot_subtract_meets_the_guarantee(
    monkeypatch, released_totals, split, sites, terms
):
    parts, added = defaultdict(list), NoiseSampler.add_noise

    def record_calls(self, query, own, *, is_local):
        noisy = added(self, query, own, is_local=is_local)
        parts[self.draw_count].append(
            (query, is_local, noisy, noisy - (pack_upper_triangle(own) if query.pairwise else own))
        )
        return noisy

    monkeypatch.setattr(NoiseSampler, "add_noise", record_calls)
    table = make_score_table(4000, 60)[0].with_columns(
        pl.when(pl.int_range(4000) % 2 > 0).then(pl.col("^p.?[02468]$"))
    )
    outcomes = run_study(SPLITS[split](table, sites), split=split, **terms)
    t, rho, epsilon = max(outcomes["east"].study.terms["collusion"], 1), 0, terms.get("epsilon", 1)
    for step in (steps := parts.values()):
        query, is_local, *_ = step[0]
        noises = [noise.ravel() for *_, noise in step]
        residual_noise = np.concatenate(noises) if is_local else sum(noises[t:])
        if query.pairwise:
            diagonal = pack_upper_triangle(
                np.eye(int((2 * len(residual_noise)) ** 0.5), dtype=bool)
            )
            assert residual_noise[diagonal].std() > 0.8 * residual_noise[~diagonal].std()
            residual_noise = np.where(diagonal, residual_noise / 2**0.5, residual_noise)
        required_std = (
            query.sensitivity / (2 * query.budget_fraction * convert_epsilon_to_rho(epsilon)) ** 0.5
        )
        assert residual_noise.std() > required_std * (1 - 5 / (2 * len(residual_noise)) ** 0.5), (
            query.name
        )
        rho += compute_rho_cost(query.sensitivity, residual_noise.std())
        if split == "rows" and not is_local:
            assert {
                tuple(sum(noisy.ravel() for _, _, noisy, _ in step))
            } in released_totals.values()
    assert convert_rho_to_epsilon(rho) == pytest.approx(epsilon, rel=0.07)
    assert len({step for step, _ in released_totals}) == sum(not step[0][1] for step in steps)


def test_the_noise_reaches_every_cell_of_a_column_splits_products(released_totals):
    empty = suel.Table.from_array([f"p{j}" for j in range(10)], np.full((300, 10), np.nan))
    run_study(dict.fromkeys(THREE_SITES, replace(empty, ids=lambda: TABLE["id"][:300])))
    (within,), (across,) = released_totals["products 1", 1], released_totals["products 1", 2]
    total = within + across
    assert total.count(0) < 3 and len(total) == 30 * 31 // 2


@pytest.mark.parametrize("crashed_party", ["north", "aide", "coordinator"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_kill_in_every_phase_gives_one_total_and_one_charge(
    monkeypatch, released_totals, split, crashed_party
):
    """Run one study, in which `crashed_party` crashes once after each kind of message.

    To the sites, a crash of the coordinator ends all their attempts at once.
    """
    tables, send, seen, crash_event = (
        SPLITS[split](TABLE, THREE_SITES),
        Link.send_message,
        set(),
        asyncio.Event(),
    )
    tables["aide"] = None if split == "columns" else tables["east"].with_columns(pl.col("id") + "+")
    monitored_site, homes, charges = (
        "east" if crashed_party == "coordinator" else crashed_party,
        {},
        [],
    )

    async def send_then_crash(self, peer, step, payload):
        await send(self, peer, step, payload)
        if self._local_party not in (COORDINATOR, "aide") and step.startswith(
            ("hist", "prof", "over", "prod")
        ):
            charges.append(len(budget(home=homes[self._local_party]).charges))
        if self._local_party == monitored_site and step not in seen:
            seen.add(step)
            await asyncio.sleep(0.03)  # Long enough for the others to open what they can.
            crash_event.set()
            await asyncio.Future()

    async def run_sites(cluster):
        homes.update(cluster.homes)
        jobs = {site: start_join(cluster, site, tables[site], split=split) for site in tables}
        while not all(job.done() for job in jobs.values()):
            await asyncio.sleep(0.005)
            if crash_event.is_set():
                crash_event.clear()
                restarted_sites = (
                    list(tables) if crashed_party == "coordinator" else [crashed_party]
                )
                await cancel_and_wait(*(jobs[site] for site in restarted_sites))
                jobs |= {
                    site: start_join(cluster, site, tables[site], split=split)
                    for site in restarted_sites
                }
        return [job.result() for job in jobs.values()], [
            budget(home=homes[site]).spent for site in THREE_SITES
        ]

    monkeypatch.setattr(Link, "send_message", send_then_crash)
    outcomes, spent = run_scenario(tables, run_sites)
    assert len(seen) > 8 and len(released_totals) >= 2
    assert all(len(totals) == 1 for totals in released_totals.values())
    assert {*charges} == {1} and spent == pytest.approx([1] * 3, abs=1e-4)
    assert all(outcome.model.weights == outcomes[0].model.weights for outcome in outcomes)


@pytest.mark.parametrize("change", ["lost ledger", "columns reordered", "rows reordered"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_retry_gives_the_same_totals_or_none(monkeypatch, released_totals, split, change):
    def fail_fit(*arguments):
        raise RefusedError("Not this time.")

    async def run_sites(cluster):
        with monkeypatch.context() as patch:
            patch.setattr(fitting, "fit_to_json", fail_fit)
            await join_all_sites(cluster, tables, split=split)
        own = tables["east"]
        if change == "lost ledger":
            for name in ("ledger.db", "audit.jsonl"):
                (cluster.homes["east"] / name).unlink()
            own = own.with_columns(pl.when(pl.int_range(pl.len()) > 0).then("p1").otherwise(9))
        own = own.select(own.columns[::-1]) if change == "columns reordered" else own.reverse()
        return await join_all_sites(cluster, tables | {"east": own}, split=split)

    tables = SPLITS[split](TABLE, THREE_SITES)
    outcomes = run_scenario(THREE_SITES, run_sites)
    assert all(len(totals) == 1 for totals in released_totals.values()) and released_totals
    if change == "rows reordered":
        assert outcomes["east"].model.privacy.epsilon == 1
    else:
        assert_all_failed(outcomes, RefusedError, "would not repeat the first")


@pytest.mark.parametrize(
    ("split", "terms"),
    [
        # The noise that covers votes does not fade with ε.
        ("columns", {"joint_scores": True, "limits": {"decodable_scores": True}}),
        ("columns", {"privacy": "scores", "transform": "rank"}),
        ("rows", {}),
        ("rows", {"transform": "rank", "site_centring": False}),
    ],
)
def test_a_study_with_little_noise_is_near_a_local_fit(monkeypatch, split, terms):
    monkeypatch.setattr(noisy_executors, "compute_sampling_step", lambda rows, noise: 2)
    table = make_irregular_table(20_000, 12, 1).drop("wild")
    tables = SPLITS[split](table, FOUR_SITES) | ({"aide": None} if "joint_scores" in terms else {})
    with create_federation(tables, split=split, epsilon=100, collusion=1, **terms) as federation:
        model = federation.fit()
    local_model = suel.fit(
        table, sources=model.sources, transform=terms.get("transform", "standard")
    )
    np.testing.assert_allclose(
        select_correlation(model, list(local_model.weights)), local_model.correlation, atol=0.03
    )
    np.testing.assert_allclose(model.counts, local_model.counts, rtol=0.03)
    if (own := federation.outcomes["east"]).scores is not None:
        expected = local_model.score(
            tables["east"].select("id").join(table, on="id", maintain_order="left")
        )
        assert np.corrcoef(own.scores, expected)[0, 1] > 0.99


def test_a_rule_that_a_site_lacks_did_not_fail_to_fire_there():
    table = make_score_table(20_000, 6)[0].with_columns(p5=pl.when(pl.col("p5") > 1).then(1.0))
    rows = split_by_rows(table, FOUR_SITES) | {
        "west": split_by_rows(table, FOUR_SITES)["west"].drop("p5")
    }
    columns = split_by_columns(table, THREE_SITES) | {
        "south": table.select("id", "p4", "p5")[:15_000]
    }
    for outcomes in (
        run_study(rows, split="rows", epsilon=10),
        run_study(columns, cohort=table["id"], epsilon=10),
    ):
        model = outcomes["south"].model
        assert model.counts[5, 5] == pytest.approx(15_000, rel=0.02)
        assert model.transform.columns[-1].mean == pytest.approx(
            table["p5"].count() / 20_000, abs=0.02
        )


def test_rows_that_collide_in_the_ledgers_checksum_still_cannot_reuse_noise(
    monkeypatch, released_totals
):
    """Swapping two rows leaves a site's own block as it was, and changes the cells across sites."""

    def fail_fit(*arguments):
        raise RefusedError("Not this time.")

    async def run_sites(cluster):
        await join_all_sites(cluster, tables)
        own = tables["north"]
        swapped = own.with_columns(own["id"].gather([1, 0, *range(2, len(own))]))
        return await join_all_sites(cluster, tables | {"north": swapped})

    monkeypatch.setattr(fitting, "fit_to_json", fail_fit)
    monkeypatch.setattr(SiteDataset, "content_digest", b"the same for all")
    tables = split_by_columns(TABLE, THREE_SITES)
    assert_all_failed(
        run_scenario(THREE_SITES, run_sites), RefusedError, "would not repeat the first"
    )
    assert len(released_totals["products 1", 1]) == len(released_totals["products 1", 2]) == 1


@pytest.mark.parametrize("split", SPLITS)
def test_a_site_is_told_of_a_scale_that_the_noise_hid(split):
    table = make_score_table(9000, 6)[0].with_columns(p0=1e12 + 1000 * pl.col("p0"), p1=pl.lit(1.0))
    outcomes = run_study(SPLITS[split](table, THREE_SITES), split=split)
    assert "hid the scale of 'p0', 'p1'," in " ".join(outcomes["east"].model.warnings)
    assert split == "rows" or "hid" not in " ".join(outcomes["north"].model.warnings)


@pytest.mark.parametrize("sites", [THREE_SITES, FIVE_SITES])
def test_small_shares_release_the_same_totals_as_large_ones(monkeypatch, sites):
    """Use the same noise, and a fixed-point scale that is coarse enough to need a dither."""
    tables, used = split_by_columns(make_irregular_table(60_000, 10, 2).drop("wild"), sites), []
    create, start = RingScheme.create_accumulator, NoiseSampler.__init__
    monkeypatch.setattr(
        RingScheme, "create_accumulator", lambda *args: used.append(1) or create(*args)
    )
    monkeypatch.setattr(
        NoiseSampler, "__init__", lambda self, _, *rest: start(self, b"seed", *rest)
    )
    small = run_study(tables)["east"]
    monkeypatch.setattr(products, "PAIRWISE_NOISE_TAIL_BOUND", 10**9)
    large = run_study(tables)["east"]
    assert len(used) == 2 * len(sites) and large.study.bytes_sent > small.study.bytes_sent
    np.testing.assert_array_equal(small.model.correlation, large.model.correlation)


def test_a_row_split_of_many_sites_masks_each_with_the_core_alone(monkeypatch):
    monkeypatch.setattr(handshake, "MIN_CORE_PARTIES", 1)
    peers, masks = {}, PairwiseKeys.iter_mask_prgs
    monkeypatch.setattr(
        PairwiseKeys,
        "iter_mask_prgs",
        lambda keys, name: peers.update({keys.me: keys.peers}) or masks(keys, name),
    )
    table = make_score_table(3000, 6)[0]
    model = run_study(
        split_by_rows(table, FIVE_SITES), split="rows", exact=True, site_centring=False
    )["east"].model
    np.testing.assert_allclose(model.correlation, suel.fit(table).correlation, atol=1e-9)
    assert [len(peers[site]) for site in sorted(FIVE_SITES)] == [4, 4, 4, 3, 3]


def test_coarse_rounding_leaves_the_correlations_of_votes_unbiased(monkeypatch):
    monkeypatch.setattr(noisy_moments, "select_fixed_point_scale", lambda *arguments: 1.5)
    table = make_score_table(40_000, 9)[0].with_columns(pl.exclude("id") > 1.5)
    model = run_study(split_by_columns(table, THREE_SITES), epsilon=1000)["east"].model
    np.testing.assert_allclose(model.correlation, suel.fit(table).correlation, atol=0.02)


def test_the_sample_for_scales_serves_alternating_and_sparse_columns():
    number = pl.col("id").str.tail(9).cast(int)
    table = make_score_table(40_000, 6)[0].with_columns(
        pl.when(number % 2 == 0).then("p0"),
        pl.when(number % 2 == 1).then("p2"),
        pl.when(number % 100 < 5).then("p4"),
    )
    counts = np.diag(
        run_study(split_by_columns(table, THREE_SITES), epsilon=4)["east"].model.counts
    )
    np.testing.assert_allclose(counts, table.drop("id").count().row(0), rtol=0.03, atol=250)
