"""Stored results, recovery from one site's mistakes, and the durability of its records."""

import asyncio
import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from suel import InputError, RefusedError, fit
from suel_client.connection.connector import find_proxy_variable
from suel_client.storage.ledger import Ledger, StoredResult
from suel_proto.crypto.identity import Identity
from suel_proto.tasks import cancel_and_wait
from suel_server.admin import is_allowed_host
from support.consortium import make_score_table, split_by_columns
from support.federation import THREE_SITES, join_all_sites, run_scenario, start_join, wait_until

TABLE = make_score_table(700, 6)[0]
TABLES = split_by_columns(TABLE[:600], THREE_SITES)
BATCH = split_by_columns(TABLE[600:], THREE_SITES)


def count_connections(cluster):
    return len(cluster.daemon.coordinator.site_connections)


def test_a_finished_fit_is_returned_without_the_coordinator():
    async def run_steps(cluster):
        first = (await join_all_sites(cluster, TABLES, joint_scores=True))["east"]
        cluster.daemon.coordinator.join_study = None
        return first, await start_join(cluster, "east", TABLES["east"], joint_scores=True)

    first, repeated = run_scenario(THREE_SITES, run_steps)
    assert (first.stored, repeated.stored) == (False, True)
    np.testing.assert_array_equal(repeated.scores, first.scores)


def test_a_batch_is_rescored_unless_the_stored_result_is_requested():
    corrected = BATCH | {"north": BATCH["north"].with_columns(pl.exclude("id") + 0.5)}

    async def run_steps(cluster):
        fits = await join_all_sites(cluster, TABLES, joint_scores=True)

        def start_batch(site, table, **options):
            return start_join(cluster, site, table, model=fits[site].model, **options)

        first, *_ = await asyncio.gather(*(start_batch(site, BATCH[site]) for site in THREE_SITES))
        second, *_ = await asyncio.gather(
            *(start_batch(site, corrected[site], allow_similar=True) for site in THREE_SITES)
        )
        with pytest.raises(InputError, match="no stored result"):
            await start_batch("east", BATCH["east"][1:], stored=True)
        return first, second, await start_batch("east", BATCH["east"], stored=True)

    first, second, stored = run_scenario(THREE_SITES, run_steps)
    assert (second.scores > first.scores).all() and not second.stored and stored.stored
    np.testing.assert_array_equal(stored.scores, second.scores)


def test_a_stored_batch_is_selected_by_its_terms():
    cohorts = TABLE["id"][600:650], TABLE["id"][650:]

    async def run_steps(cluster):
        fits = await join_all_sites(cluster, TABLES, joint_scores=True)

        def start_batch(site, **options):
            return start_join(cluster, site, BATCH[site], model=fits[site].model, **options)

        computed = [
            (await asyncio.gather(*(start_batch(site, cohort=cohort) for site in THREE_SITES)))[0]
            for cohort in cohorts
        ]
        return computed, [
            await start_batch("east", cohort=cohort, stored=True) for cohort in cohorts
        ]

    for computed, stored in zip(*run_scenario(THREE_SITES, run_steps), strict=True):
        np.testing.assert_array_equal(stored.scores, computed.scores)


def test_scores_saved_just_before_a_crash_outlive_a_batch_that_is_withheld(tmp_path):
    ledger, model = Ledger(tmp_path), fit(TABLE)
    for scores in (np.ones(3), np.full(3, np.nan), np.full(3, np.nan)):
        ledger.save_result("study", b"digest", StoredResult(model, scores))
    stored_scores = [result.scores for result in ledger.iter_results("study", b"digest")]
    np.testing.assert_array_equal(stored_scores, [np.full(3, np.nan), np.ones(3)])


def test_a_helper_without_a_ledger_gets_no_deleted_ledger_error(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.append_audit_event("sharing", {"terms": {"limits": {"min_rows": 100}}, "rows": 0})
    assert not ledger.has_result("study", b"")


def test_heartbeats_do_not_name_a_sites_other_studies():
    sites = [*THREE_SITES, "west"]

    async def run_steps(cluster):
        studies = cluster.daemon.coordinator.studies
        other = start_join(
            cluster, "west", TABLES["north"], "secret", participants=sites[:2] + sites[3:]
        )
        await wait_until(lambda: count_connections(cluster) == 1)
        stages, terms = [], {"participants": THREE_SITES, "timeout": 4}
        east = start_join(
            cluster, "east", TABLES["east"], progress=lambda stage, _: stages.append(stage), **terms
        )
        await wait_until(
            lambda: (
                count_connections(cluster) == 2
                and studies["study"].connections["east"].heartbeat.waiting_for
            )
        )
        heartbeat_stage = studies["study"].connections["east"].heartbeat.stage
        await cancel_and_wait(other, east)
        return stages, heartbeat_stage

    stages, heartbeat_stage = run_scenario(sites, run_steps)
    assert "secret" in " ".join(stages) and "secret" not in heartbeat_stage


@pytest.mark.parametrize("next_site", ["east", "north"])
def test_terms_that_nobody_waits_on_do_not_lock_the_name(next_site):
    async def run_steps(cluster):
        mistaken_join = start_join(cluster, "east", TABLES["east"])
        await wait_until(lambda: count_connections(cluster) == 1)
        with pytest.raises(RefusedError, match="suel cancel study"):
            await start_join(cluster, "south", TABLES["south"], joint_scores=True)
        await cancel_and_wait(mistaken_join)
        await wait_until(lambda: not count_connections(cluster))
        tasks = [start_join(cluster, next_site, TABLES[next_site], joint_scores=True)]
        await wait_until(lambda: count_connections(cluster) == 1)
        others = (site for site in THREE_SITES if site != next_site)
        tasks += [start_join(cluster, site, TABLES[site], joint_scores=True) for site in others]
        return await asyncio.gather(*tasks)

    assert all(outcome.scores is not None for outcome in run_scenario(THREE_SITES, run_steps))


@pytest.mark.parametrize(
    ("corrupt_table", "expected_message"),
    [
        (lambda table: table.vstack(table.head(1)), "duplicate IDs"),
        (lambda table: table.with_columns(table["p2"].cast(str).scatter(7, "SECRET")), "SECRET"),
        (lambda table: table.with_columns(pl.col("id") + "?"), "in the cohort"),
    ],
)
def test_the_others_wait_while_a_site_corrects_its_table(corrupt_table, expected_message):
    async def run_steps(cluster):
        terms = {"cohort": TABLE["id"][:600]}
        others = [start_join(cluster, site, TABLES[site], **terms) for site in ("east", "south")]
        await wait_until(lambda: count_connections(cluster) == 2)
        with pytest.raises(InputError, match=expected_message):
            await start_join(cluster, "north", corrupt_table(TABLES["north"]), **terms)
        return await asyncio.gather(start_join(cluster, "north", TABLES["north"], **terms), *others)

    assert {outcome.model.rows for outcome in run_scenario(THREE_SITES, run_steps)} == {600}


@pytest.mark.parametrize(
    ("path_method", "expected_message"), [("write_text", "emptied"), ("unlink", "gone")]
)
def test_a_ledger_that_was_emptied_or_deleted_is_refused(path_method, expected_message):
    async def run_steps(cluster):
        await join_all_sites(cluster, TABLES)
        getattr(cluster.homes["east"] / "ledger.db", path_method)("")
        with pytest.raises(InputError, match=expected_message):
            await start_join(cluster, "east", TABLES["east"], "next")

    run_scenario(THREE_SITES, run_steps)


def test_the_audit_log_and_ledger_are_synced_to_disk(tmp_path, monkeypatch):
    synced, ledger, log = [], Ledger(tmp_path), tmp_path / "audit.jsonl"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    log.write_text('{"time": "cut sho')
    ledger.append_audit_event("sharing", {})
    assert {log.stat().st_ino, tmp_path.stat().st_ino} <= {*synced}
    assert json.loads(log.read_text().splitlines()[-1])["event"] == "sharing"
    with ledger._open_transaction() as db:
        assert db.execute("PRAGMA synchronous").fetchone() == (3,)


def test_a_certificate_from_the_future_reports_the_clock():
    card = Identity.generate_self_signed("north", now=datetime.now(UTC) + timedelta(days=3)).card
    with pytest.raises(RefusedError, match="clock"):
        card.check_validity_period(datetime.now(UTC))


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_proxied"),
    [
        ("a.test, .example.org", "suel.example.org", False),
        ("example.org", "notexample.org", True),
        ("192.0.2.0/24", "192.0.2.7", False),
        ("*", "suel.example.org", False),
        ("", "suel.example.org", True),
    ],
)
def test_no_proxy_decides_whether_a_proxy_is_used(no_proxy, host, is_proxied, monkeypatch):
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert bool(find_proxy_variable(host)) == is_proxied


def test_a_public_admin_port_allows_only_the_servers_host_names():
    names = ["suel.example.org", "192.0.2.7", "coordinator", "localhost", "rebound.example.com"]
    allowed = [is_allowed_host(name, "0.0.0.0", "suel.example.org:7443") for name in names]
    assert allowed == [True, True, True, True, False]


FORK_SCRIPT = """
import os, sys, suel
from suel_tools import LocalFederation

x = suel.datasets.make_scores(rows=600, seed=0).scores[:, :9]

def run_study():
    with LocalFederation({"a": x[:, 0::3], "b": x[:, 1::3], "c": x[:, 2::3]}) as federation:
        federation.fit()

run_study()
for function in (lambda: suel.fit(x), run_study):
    if not (child := os.fork()):
        try:
            function()
        except suel.InputError:
            os._exit(2)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
run_study()
"""


def test_a_child_forked_after_a_study_works_or_raises_input_error():
    assert subprocess.check_output([sys.executable, "-c", FORK_SCRIPT]).split() == [b"0", b"2"]
