"""A study is reserved, confirmed by every party, and only then charged."""

import asyncio
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from suel import RefusedError
from suel.dp.accounting import convert_epsilon_to_rho
from suel_client import budget
from suel_client.privacy.channel import NetworkChannel
from suel_client.storage.budget import BudgetError
from suel_client.storage.ledger import Ledger, LedgerEntry, LedgerError
from suel_proto.config.study_config import StudyConfig
from suel_proto.tasks import cancel_and_wait
from suel_server import fitting
from support.consortium import make_score_table, split_by_columns
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    assert_all_failed,
    join_all_sites,
    run_scenario,
    start_join,
    wait_until,
)

TABLES = split_by_columns(make_score_table(400, 6)[0], THREE_SITES)
RHO = convert_epsilon_to_rho(1)
HOLD_RESERVATION_SCRIPT = """
import sys
from pathlib import Path
from suel_client.storage.ledger import Ledger, LedgerEntry
from suel_proto.config.study_config import StudyConfig

entry = LedgerEntry("a", StudyConfig(), (), b"")
with Ledger(Path(sys.argv[1])).reserve_budget(entry, entry.terms.fit_rho):
    print("reserved", flush=True)
    sys.stdin.read()
"""


def create_entry(study, digest=b"data"):
    return LedgerEntry(study, StudyConfig(), tuple(THREE_SITES), digest)


def list_charges(cluster):
    homes = cluster.homes.items()
    return {site: [charge.study for charge in budget(home=home).charges] for site, home in homes}


def list_events(home):
    return [json.loads(line)["event"] for line in (home / "audit.jsonl").read_text().splitlines()]


@pytest.fixture
def ledger(tmp_path):
    """Return a ledger whose budget covers one default study."""
    ledger = Ledger(tmp_path)
    ledger.set_budget(1.2)
    return ledger


@pytest.mark.parametrize("limited_sites", [["east"], THREE_SITES], ids=str)
def test_of_two_concurrent_studies_only_the_finished_one_is_charged(limited_sites):
    async def run_steps(cluster):
        for site in limited_sites:
            budget(home=cluster.homes[site], set=1.2)
        results = await asyncio.gather(*(join_all_sites(cluster, TABLES, name) for name in "ab"))
        for home in cluster.homes.values():
            assert list_events(home).count("sharing") == 1 and not [*home.glob("lease-*")]
        return dict(zip("ab", results, strict=True)), list_charges(cluster)

    results, charges = run_scenario(THREE_SITES, run_steps)
    (finished,) = (name for name in results if not isinstance(results[name]["east"], RefusedError))
    assert charges == {site: [f"{finished} at coordinator"] for site in THREE_SITES}


def test_a_study_waits_for_a_reservation_that_is_then_released():
    async def run_steps(cluster):
        stages, ledger = [], Ledger(cluster.homes["east"])
        ledger.set_budget(1.2)
        with ledger.reserve_budget(create_entry("z"), RHO):
            task = asyncio.ensure_future(
                join_all_sites(
                    cluster, TABLES, progress=lambda stage, fraction: stages.append(stage)
                )
            )
            await wait_until(lambda: any("reservation" in stage for stage in stages))
            assert not any(list_charges(cluster).values())
        await task
        return list_charges(cluster)

    assert run_scenario(THREE_SITES, run_steps) == {
        site: ["study at coordinator"] for site in THREE_SITES
    }


@pytest.mark.parametrize("mismatch", ["sites", "seed"])
def test_a_mismatching_retry_charges_no_new_site(monkeypatch, mismatch):
    tables = split_by_columns(make_score_table(400, 8)[0], FOUR_SITES)

    def refuse_fit(*arguments):
        raise RefusedError("The fit is refused.")

    async def run_steps(cluster):
        with monkeypatch.context() as patch:
            patch.setattr(fitting, "fit_to_json", refuse_fit)
            first = FOUR_SITES if mismatch == "seed" else THREE_SITES
            await join_all_sites(
                cluster, {site: tables[site] for site in first}, participants=first
            )
        for name in ("ledger.db", "audit.jsonl"):
            (cluster.homes["west"] / name).unlink()
        results = await join_all_sites(cluster, tables, participants=FOUR_SITES)
        return results, list_charges(cluster), list_events(cluster.homes["west"])

    results, charges, events = run_scenario(FOUR_SITES, run_steps)
    assert_all_failed(results, RefusedError, "new study name")
    assert charges == {site: ["study at coordinator"] for site in THREE_SITES} | {"west": []}
    assert events == ["joining", "failed"]


def test_a_site_that_stops_between_confirming_and_charging_can_rejoin(monkeypatch):
    all_gather, stalled = NetworkChannel.all_gather, []

    async def stall_once(self, payload):
        payloads = await all_gather(self, payload)
        if self.me == "south" and self.step.startswith("confirmation") and not stalled:
            stalled.append(True)
            await asyncio.Future()
        return payloads

    async def run_steps(cluster):
        tasks = {site: start_join(cluster, site, TABLES[site]) for site in THREE_SITES}
        await wait_until(lambda: stalled and list_charges(cluster)["east"])
        await cancel_and_wait(tasks["south"])
        assert not list_charges(cluster)["south"]
        tasks["south"] = start_join(cluster, "south", TABLES["south"])
        await asyncio.gather(*tasks.values())
        return list_charges(cluster)

    monkeypatch.setattr(NetworkChannel, "all_gather", stall_once)
    assert run_scenario(THREE_SITES, run_steps) == {
        site: ["study at coordinator"] for site in THREE_SITES
    }


def test_a_reservation_blocks_other_studies_until_it_is_released(ledger):
    with ledger.reserve_budget(create_entry("b"), RHO):
        with ledger.reserve_budget(create_entry("a"), RHO) as waiting:
            assert waiting is None
        with (
            pytest.raises(BudgetError, match="together with b"),
            ledger.reserve_budget(create_entry("c"), RHO),
        ):
            pass
    assert not ledger.read_budget().charges
    with ledger.reserve_budget(create_entry("c"), RHO) as reservation:
        assert reservation.rho == RHO


def test_concurrent_attempts_share_one_seed_and_one_charge(ledger):
    entry = create_entry("a")
    with (
        ledger.reserve_budget(entry, RHO) as released,
        ledger.reserve_budget(entry, RHO) as charged,
    ):
        other_data = ledger.reserve_budget(replace(entry, digest=b"other"), RHO)
        with pytest.raises(LedgerError, match=r"Another process .* other data"), other_data:
            pass
        ledger.charge_reservation(charged, {"seeds": b"first"})
        with pytest.raises(LedgerError, match="would not repeat"):
            ledger.charge_reservation(released, {"seeds": b"second"})
    with ledger.reserve_budget(entry, RHO) as retry:
        assert retry.seed == released.seed == charged.seed
    assert [charge.rho for charge in ledger.read_budget().charges] == [RHO]


def test_a_budget_lowered_after_the_reservation_is_not_overspent(ledger):
    with ledger.reserve_budget(create_entry("a"), RHO) as reservation:
        ledger.set_budget(0.5)
        with pytest.raises(BudgetError):
            ledger.charge_reservation(reservation, {})
    assert ledger.read_budget().spent == 0


def test_a_killed_process_leaks_no_budget(ledger, tmp_path):
    command = [sys.executable, "-c", HOLD_RESERVATION_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"reserved"
        with pytest.raises(BudgetError), ledger.reserve_budget(create_entry("b"), RHO):
            pass
        process.kill()
    with ledger.reserve_budget(create_entry("b"), RHO) as reservation:
        ledger.charge_reservation(reservation, {})
    assert [charge.study for charge in ledger.read_budget().charges] == ["b"]
    assert not [*tmp_path.glob("lease-*")]
