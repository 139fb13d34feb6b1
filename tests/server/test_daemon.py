"""The commands as real processes with separate homes: the README's steps, and fault recovery."""

import json
import os
import resource
import signal
import sqlite3
import subprocess
from contextlib import closing
from urllib.error import HTTPError

import numpy as np
import polars as pl
import pytest

import suel
from suel_proto.crypto.identity import Identity
from support import chaos
from support.consortium import (
    SUEL,
    Consortium,
    assert_processes_succeed,
    find_free_port,
    make_score_table,
    poll_until,
    split_by_columns,
    split_by_rows,
    wait_for_process,
)
from support.federation import THREE_SITES, assert_same_model, get_sources

TABLE, _ = make_score_table(500, 6, groups=3)
TABLES = split_by_columns(TABLE, THREE_SITES)


@pytest.fixture
def consortium(tmp_path):
    with Consortium(tmp_path, THREE_SITES) as consortium:
        consortium.save_tables(TABLES)
        yield consortium


def assert_failure(result, exit_code, expected_message):
    assert (result.returncode, result.stdout) == (exit_code, ""), result
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_consortium_runs_from_key_generation_to_scoring_new_rows(tmp_path):
    with Consortium(tmp_path, []) as consortium:
        address = f"127.0.0.1:{find_free_port()}"
        # East's machine holds both a site and the coordinator.
        assert_processes_succeed(
            *(consortium.start_command(site, "init", site) for site in THREE_SITES)
        )
        assert_processes_succeed(
            consortium.start_command("east", "init", "centre", "--address", address)
        )
        (roster_result,) = assert_processes_succeed(
            consortium.start_command(
                "east", "roster", *(f"{name}.card" for name in ["centre", *THREE_SITES])
            )
        )
        assert roster_result.stdout.split()[-1] in consortium.roster.read_text()
        assert "PRIVATE" not in consortium.roster.read_text()
        assert {key.stat().st_mode & 0o777 for key in tmp_path.glob("homes/*/keys/*")} == {0o600}
        assert_processes_succeed(
            consortium.start_command(
                "east", "terms", "--exact", "--method", "mf", "--joint-scores", "--timeout", 60
            )
        )
        consortium.save_tables(TABLES, "csv")
        server = consortium.start_command("east", "serve")
        assert_processes_succeed(
            *(
                consortium.start_join(site, "first", "--terms", "terms.toml", suffix="csv")
                for site in THREE_SITES
            )
        )

        local_model = suel.fit(TABLE, "mf", sources=get_sources(TABLES))
        assert_same_model(suel.load(tmp_path / "out/first/north/model.json"), local_model)
        assert list(consortium.load_model_json("first", "north")["transform"]) == ["p2", "p3"]
        scores = pl.read_csv(tmp_path / "out/first/north/scores.csv")
        assert scores["id"].equals(TABLES["north"]["id"])

        consortium.save_tables(
            split_by_columns(TABLE[:5].with_columns(id="new-" + pl.col("id")), THREE_SITES)
        )
        assert_processes_succeed(
            *(
                consortium.start_join(site, "first", "--model", f"out/first/{site}/model.json")
                for site in THREE_SITES
            )
        )
        before = dict(scores["id", "score"].iter_rows())
        for name, score, _ in pl.read_csv(tmp_path / "out/first/north/scores.csv").iter_rows():
            assert score == before[name.removeprefix("new-")]

        (status,) = assert_processes_succeed(
            consortium.start_command("south", "status", "first", "--json", "-o", "fetched")
        )
        assert {study["state"] for study in json.loads(status.stdout)} == {"finished"}
        assert suel.load(tmp_path / "fetched/model.json").transform is None
        server.terminate()
        events = [
            json.loads(line)["event"]
            for line in assert_processes_succeed(server)[0].stderr.splitlines()
        ]
        assert (events[0], events.count("finished"), events[-1]) == ("listening", 2, "stopped")


def test_studies_survive_killed_processes_and_dropped_connections(tmp_path):
    assert chaos.run_chaos_studies(tmp_path, study_count=5, seed=1, rows=20_000).total() > 0


def test_the_roster_reloads_without_a_restart_and_the_admin_port_reports_it(consortium):
    consortium.start_coordinator()
    waiting = consortium.start_join("east", "study")
    poll_until(lambda: "suel_connected_sites 1.0" in consortium.fetch_admin_page("/metrics"))
    assert consortium.fetch_admin_page("/healthz") == "ok\n"
    assert "north, south" in consortium.fetch_admin_page("/")
    for party in ("east", "hub"):
        consortium.identities[party] = Identity.generate_self_signed(party)
        consortium.get_home(party).save_identity(consortium.identities[party])
    consortium.write_roster("consortium.toml")
    assert_failure(wait_for_process(waiting), 3, "not on the coordinator's roster")
    assert_processes_succeed(*(consortium.start_join(site, "study") for site in THREE_SITES))
    assert 'suel_studies_ended_total{state="finished"} 1.0' in consortium.fetch_admin_page(
        "/metrics"
    )
    assert_failure(wait_for_process(consortium.start_join("east", "study", "--exact")), 3, "")
    assert_failure(
        wait_for_process(consortium.start_join("east", "other", "--participants", "north,south")),
        3,
        "",
    )
    assert all(
        text in consortium.fetch_admin_page("/")
        for text in ("Updated 20", "Ended 20", "Turned away")
    )

    consortium.roster.write_text("garbage")
    assert "damaged" in poll_until(lambda: consortium.read_log_events("roster"))[0]["detail"]
    assert consortium.fetch_admin_page("/healthz") == "ok\n"


def test_a_second_daemon_on_the_same_home_or_port_is_refused(consortium):
    consortium.start_coordinator()
    consortium.get_home("copy").save_identity(consortium.identities["hub"])
    assert_failure(
        consortium.run_command("hub", "serve", "--listen", "127.0.0.1:0"), 2, "Another coordinator"
    )
    assert_failure(consortium.run_command("copy", "serve"), 2, "the port is taken")
    assert consortium.fetch_admin_page("/healthz") == "ok\n"


def test_a_corrupt_database_is_not_modified_and_a_backup_restores_it(consortium):
    consortium.start_coordinator()
    assert_processes_succeed(*(consortium.start_join(site, "study") for site in THREE_SITES))
    assert_processes_succeed(consortium.start_command("hub", "backup", "saved.db"))
    assert_failure(
        consortium.run_command("hub", "backup", "consortium.toml"), 2, "Choose another name"
    )
    assert_failure(consortium.run_command("hub", "restore", "saved.db"), 2, "Another coordinator")
    consortium.coordinator.terminate()
    consortium.coordinator.wait()

    database = consortium.get_home("hub").path / "coordinator.db"
    damaged = database.read_bytes()[:5000] + bytes(5000)
    database.write_bytes(damaged)
    assert_failure(consortium.run_command("hub", "serve"), 2, "suel restore")
    assert database.read_bytes() == damaged
    assert_failure(consortium.run_command("hub", "restore", "east.parquet"), 2, "cannot be read")

    assert_processes_succeed(consortium.start_command("hub", "restore", "saved.db"))
    consortium.start_coordinator()
    _, audit = assert_processes_succeed(
        consortium.start_join("east", "study"), consortium.start_command("hub", "audit")
    )
    assert "finished" in [json.loads(line)["event"] for line in audit.stdout.splitlines()]
    with closing(sqlite3.connect(consortium.directory / "saved.db")) as newer:
        newer.execute("PRAGMA user_version = 99")
    consortium.get_home("other").path.mkdir()
    assert_failure(consortium.run_command("other", "restore", "saved.db"), 2, "newer suel")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_is_reported_and_loses_no_data(consortium):
    consortium.start_coordinator()
    assert_processes_succeed(*(consortium.start_join(site, "before") for site in THREE_SITES))
    resource.prlimit(consortium.coordinator.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    assert_failure(wait_for_process(consortium.start_join("east", "after")), 4, "check the disk")
    with pytest.raises(HTTPError, match="503"):
        consortium.fetch_admin_page("/healthz")
    resource.prlimit(
        consortium.coordinator.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2
    )
    assert_processes_succeed(
        *(consortium.start_join(site, "after") for site in THREE_SITES),
        consortium.start_join("east", "before"),
    )
    assert consortium.fetch_admin_page("/healthz") == "ok\n"


def test_a_stopped_process_is_named_at_the_deadline(consortium):
    consortium.start_coordinator()
    frozen = consortium.start_join("south", "study", "--timeout", 6)
    poll_until(lambda: consortium.read_log_events("joined"))
    frozen.send_signal(signal.SIGSTOP)
    for process in [
        consortium.start_join(site, "study", "--timeout", 6) for site in THREE_SITES[:2]
    ]:
        assert_failure(wait_for_process(process), 4, "south")


def run_simulate(directory, tables, *options):
    for site, table in tables.items():
        table.write_csv(directory / f"{site}.csv")
    command = [*SUEL, "simulate", *(f"{site}.csv" for site in tables), *options]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, env=os.environ)


def test_simulate_matches_a_local_fit(tmp_path):
    result = run_simulate(tmp_path, TABLES, "--exact", "--joint-scores", "--lower", "p5", "--json")
    assert result.returncode == 0, result.stderr
    local_model = suel.fit(TABLE, directions={"p5": -1}, sources=get_sources(TABLES))
    assert_same_model(suel.load(tmp_path / "suel-out/model.json"), local_model)
    assert json.loads(result.stdout)
    assert "east" in (tmp_path / "suel-out/report.html").read_text()
    assert (tmp_path / "suel-out/sites/north/scores.csv").exists()


def test_simulate_scores_each_sites_rows_in_a_row_split(tmp_path):
    tables = split_by_rows(TABLE, THREE_SITES)
    assert (
        run_simulate(tmp_path, tables, "--split", "rows", "--exact", "--no-report").returncode == 0
    )
    expected = suel.fit(TABLE).score(pl.concat(tables.values()))
    np.testing.assert_allclose(
        pl.read_csv(tmp_path / "suel-out/scores.csv")["score"], expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("tables", "options", "exit_code", "expected_message"),
    [
        (TABLES | {"north": TABLES["north"][1:]}, [], 2, "--match intersect"),
        (
            TABLES | {"north": pl.concat([TABLES["north"]] * 2)},
            [],
            2,
            "At north: The table has dup",
        ),
        (TABLES, ["--exclude", "p77"], 2, "no column 'p77'"),
        ({site: TABLES[site] for site in THREE_SITES[:2]}, [], 3, "--helper"),
    ],
)
def test_simulate_reports_invalid_input(tmp_path, tables, options, exit_code, expected_message):
    assert_failure(run_simulate(tmp_path, tables, *options), exit_code, expected_message)
    assert not (tmp_path / "suel-out").exists()


def test_the_demo_reports_against_labels(tmp_path):
    result = subprocess.run([*SUEL, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Bytes sent" in result.stdout
    auc_by_method = dict(line.split(None, 1)[::-1] for line in result.stdout.splitlines()[-4:])
    assert float(auc_by_method["suel"]) > float(auc_by_method["average"]) > 0.85
    assert "simulation" in result.stdout and suel.load(tmp_path / "suel-out/model.json").privacy
