"""The ledger's checks on a retry, table checksums, and the dry run's report."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suel import RefusedError, Table
from suel_client import preview
from suel_client.storage.checksums import compute_id_checksums, compute_sketch
from suel_server import fitting
from support.consortium import make_score_table, split_by_columns, split_by_rows
from support.federation import THREE_SITES, assert_all_failed, join_all_sites, run_scenario


def test_the_dry_run_reports_the_ledgers_refusal_and_relaxed_limits():
    tables = split_by_columns(make_score_table(400, 6)[0], THREE_SITES)

    async def run_steps(cluster):
        await join_all_sites(cluster, tables)
        terms = {
            "joint_scores": True,
            "limits": {"min_sites": 2},
            **cluster.get_join_options("east"),
        }
        return preview(tables["east"][1:], study="study", **terms)

    report = run_scenario(THREE_SITES, run_steps)
    assert "already sent shares" in report.refusal
    assert "loosen the limits min_sites" in " ".join(report.disclosed)


def test_a_retry_must_have_the_same_data(monkeypatch):
    def refuse_fit(*arguments):
        raise RefusedError("Not this time.")

    table, _ = make_score_table(400, 6)

    async def run_steps(cluster):
        with monkeypatch.context() as patch:
            patch.setattr(fitting, "fit_to_json", refuse_fit)
            await join_all_sites(cluster, split_by_columns(table, THREE_SITES))
        changed = await join_all_sites(cluster, split_by_columns(table[100:], THREE_SITES))
        return changed, await join_all_sites(
            cluster, split_by_columns(table, THREE_SITES), timeout=40
        )

    changed, same = run_scenario(THREE_SITES, run_steps)
    assert_all_failed(changed, RefusedError, "already sent shares")
    assert same["east"].model.rows == 400


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.integers(0, 2**32), st.integers(0, 9))
def test_the_sketch_shows_changed_rows_in_any_order(seed, changed_row_count):
    rng, ids = np.random.default_rng(seed), pl.int_range(500, eager=True).cast(str)
    values = rng.integers(0, 2, (500, 2)).astype(float)
    changed, order = values.copy(), rng.permutation(500)
    changed[:changed_row_count, 0] += 1
    before, _ = compute_sketch(Table.from_array("ab", values), compute_id_checksums(ids))
    after, _ = compute_sketch(
        Table.from_array("ab", changed[order]), compute_id_checksums(ids.gather(order))
    )
    changed_bucket_counts = (before != after).sum(1)
    assert changed_bucket_counts[1] == 0
    assert min(changed_row_count, 1) <= changed_bucket_counts[0] <= changed_row_count


@pytest.mark.parametrize("terms", [{}, {"joint_scores": True}, {"split": "rows"}], ids=str)
@pytest.mark.parametrize("exact", [False, True])
def test_the_dry_run_sends_nothing_and_predicts_the_audit_log(terms, exact):
    table, terms = make_score_table(5000, 12)[0], {**terms, "exact": exact}
    tables = (split_by_rows if "split" in terms else split_by_columns)(table, THREE_SITES)

    async def run_steps(cluster):
        before = {path: path.read_bytes() for path in cluster.homes["east"].glob("*.*")}
        forecast = preview(
            tables["east"], study="study", timeout=30, **cluster.get_join_options("east"), **terms
        )
        assert not cluster.daemon.coordinator.list_statuses(
            cluster.daemon.coordinator.roster.coordinator
        )
        assert before == {path: path.read_bytes() for path in cluster.homes["east"].glob("*.*")}
        results = await join_all_sites(cluster, tables, **terms)
        return forecast, results["east"].model, (cluster.homes["east"] / "audit.jsonl").read_text()

    forecast, model, log = run_scenario(THREE_SITES, run_steps)
    *_, sharing, finished = map(json.loads, log.splitlines())
    assert forecast.to_audit_fields().items() <= sharing.items()
    assert sharing["budget"]["spent"] == pytest.approx(1 - exact, abs=1e-4)
    assert (forecast.noise or 0) == pytest.approx(model.diagnostics.noise, rel=0.4)
    assert 0.6 < forecast.estimated_bytes / finished["bytes_sent"] < 1.6
    assert "sample-" not in log


def test_a_dry_run_predicts_nothing_that_depends_on_the_other_sites():
    table = make_score_table(900, 6)[0]
    tables = {"east": table[:40], "north": table[40:400], "south": table[400:]}
    tables["east"] = tables["east"].with_columns(p0=pl.when(pl.int_range(40) < 3).then("p0"))

    async def run_steps(cluster):
        options = {
            "study": "study",
            "split": "rows",
            "exact": True,
            **cluster.get_join_options("east"),
        }
        forecast = preview(tables["east"], **options), preview(tables["east"][:30], **options)
        return *forecast, (await join_all_sites(cluster, tables, split="rows", exact=True))["east"]

    report, smaller_report, outcome = run_scenario(THREE_SITES, run_steps)
    assert "p0" in report.held_back and report.columns == list(outcome.model.weights)
    assert report.refusal is smaller_report.refusal is None
    assert not outcome.model.ranges


def test_the_audit_log_has_the_matching_of_a_study_that_is_then_refused():
    tables = split_by_columns(make_score_table(600, 6)[0], THREE_SITES)
    tables["south"] = tables["south"][:60]

    async def run_steps(cluster):
        await join_all_sites(cluster, tables, match="intersect")
        return (cluster.homes["north"] / "audit.jsonl").read_text()

    *_, joining, failed = map(json.loads, run_scenario(THREE_SITES, run_steps).splitlines())
    assert "common IDs" in joining["releases"] and failed["event"] == "failed"
