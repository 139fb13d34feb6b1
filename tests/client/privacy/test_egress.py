"""Nothing leaves a site without a disclosure spec, and the dry run lists exactly what does."""

import asyncio
import json
import re
from collections import defaultdict
from dataclasses import replace

import dask
import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest

import suel
from suel.statistics import moments
from suel.statistics.queries import Query, run_sync
from suel_client import preview
from suel_client.context_builder import build_study_context
from suel_client.disclosure_specs import JOINT_SCORES, SCORES, SESSION_CONTROL
from suel_client.privacy.egress import EgressGuard
from suel_proto.transport.link import Link, compute_frame_cost
from suel_proto.transport.messages import COORDINATOR
from suel_server.service import CoordinatorServicer
from support.consortium import make_score_table, split_by_columns, split_by_rows
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    join_all_sites,
    run_exact_study,
    run_scenario,
    start_join,
)
from support.multiclass_data import LEVELS, make_triage_table

TABLE = make_score_table(700, 6)[0].with_columns(
    pl.when(pl.int_range(700) % 2 > 0).then(pl.col("p0", "p5"))
)
VOTES = make_triage_table(600)[0]
OLD, NEW = TABLE[:600], TABLE[600:]


@pytest.fixture
def sent_disclosures(monkeypatch):
    """Collect each site's disclosure names, and fail if other bytes reach the coordinator."""
    names, posted_bytes, received_bytes = defaultdict(set), defaultdict(int), defaultdict(int)
    send, handle = Link.send_message, CoordinatorServicer.handle_request

    async def record_send(self, peer, step, payload):
        def record_frame(frame):
            posted_bytes[self._local_party] += (
                compute_frame_cost(frame.data) if hasattr(frame, "data") else 0
            )
            original_post(frame)

        names[self._local_party].add(re.sub(r" \d+(, \w+)?$", "", step))
        if not hasattr(self, "counted"):
            original_post, self._post_message, self.counted = self._post_message, record_frame, True
        await send(self, peer, step, payload)

    async def record_request(self, study, connection, request):
        kind = request.WhichOneof("kind")
        assert kind in ("frame", "credit", "heartbeat", "failure")
        if kind == "frame":
            received_bytes[connection.name] += compute_frame_cost(request.frame.data)
        else:
            names[connection.name].add(SESSION_CONTROL.name)
        await handle(self, study, connection, request)

    monkeypatch.setattr(Link, "send_message", record_send)
    monkeypatch.setattr(CoordinatorServicer, "handle_request", record_request)
    yield names
    posted_bytes.pop(COORDINATOR)
    assert received_bytes == posted_bytes


def with_labels(tables):
    return {
        site: suel.read(site_table.with_columns(y=pl.int_range(len(site_table)) % 2), label="y")
        for site, site_table in tables.items()
    }


STUDIES = {
    "labels": (with_labels(split_by_columns(OLD, THREE_SITES)), {}),
    "labelled rows": (with_labels(split_by_rows(OLD, THREE_SITES)), {"split": "rows"}),
    "columns": (split_by_columns(OLD, THREE_SITES), {}),
    "joint scores": (split_by_columns(OLD, FOUR_SITES), {"recipients": ["north", "west"]}),
    "helper": ({"aide": None, **split_by_columns(OLD, ["north", "south"])}, {}),
    "cohort": (split_by_columns(OLD, THREE_SITES), {"cohort": OLD["id"][:500]}),
    "intersect": (split_by_columns(OLD, THREE_SITES), {"match": "intersect"}),
    "any": (
        with_labels(split_by_columns(OLD, THREE_SITES)),
        {"match": "any", "joint_scores": True},
    ),
    "exact any": (split_by_columns(OLD, THREE_SITES), {"match": "any", "exact": True}),
    "classes": (split_by_columns(VOTES, THREE_SITES), {"classes": LEVELS, "joint_scores": True}),
    "exact classes": (split_by_columns(VOTES, THREE_SITES), {"exact": True, "classes": LEVELS}),
    "rows of classes": (split_by_rows(VOTES, THREE_SITES), {"split": "rows", "classes": LEVELS}),
    "open columns": (
        split_by_columns(OLD, THREE_SITES),
        {"privacy": "scores", "method": "spectral", "exact": True},
    ),
    "multiplied": (split_by_columns(OLD, THREE_SITES), {"privacy": "scores"}),
    "open votes": (
        split_by_rows(OLD, THREE_SITES),
        {"split": "rows", "privacy": "scores", "method": "spectral", "exact": True},
    ),
    "exact columns": (split_by_columns(OLD, THREE_SITES), {"exact": True}),
    "exact rows": (split_by_rows(OLD, THREE_SITES), {"split": "rows", "exact": True}),
    "rows": (split_by_rows(OLD, FOUR_SITES), {"split": "rows", "transform": "yeo-johnson"}),
    "plain rows": (split_by_rows(OLD, THREE_SITES), {"split": "rows", "site_centring": False}),
    "open rows": (split_by_rows(OLD, THREE_SITES), {"split": "rows", "privacy": "scores"}),
}


@pytest.mark.parametrize("kind", STUDIES)
def test_the_dry_run_the_log_and_the_report_list_exactly_what_is_sent(kind, sent_disclosures):
    tables, terms = STUDIES[kind]
    terms = (
        terms if "exact" in terms else {"epsilon": 20, **terms}
    )  # Missing values must be detected.

    async def run_sites(cluster):
        def run_preview(site):
            return preview(tables[site], study="study", **cluster.get_join_options(site), **terms)

        previews = {site: await asyncio.to_thread(run_preview, site) for site in tables}
        outcomes = await join_all_sites(cluster, tables, **terms)
        return (
            previews,
            outcomes,
            {site: (cluster.homes[site] / "audit.jsonl").read_text() for site in tables},
        )

    previews, outcomes, logs = run_scenario(tables, run_sites)
    for site, report in previews.items():
        assert sent_disclosures[site] == {*report.releases} and report.refusal is None
        logged = json.loads(logs[site].splitlines()[2])
        assert (logged["releases"], logged["leaves"]) == (report.releases, report.leaves)
        assert outcomes[site].model.study.disclosed == logged["disclosed"] == report.disclosed


def test_a_batch_of_new_rows_sends_what_its_dry_run_lists(sent_disclosures):
    batch = split_by_columns(NEW, THREE_SITES)

    async def run_sites(cluster):
        fits = await join_all_sites(cluster, split_by_columns(OLD, THREE_SITES))
        sent_disclosures.clear()
        await asyncio.gather(
            *(
                start_join(cluster, site, batch[site], model=fits[site].model)
                for site in THREE_SITES
            )
        )
        options = cluster.get_join_options("east") | {
            "study": "study",
            "model": fits["east"].model,
        }
        return await asyncio.to_thread(preview, batch["east"], **options)

    previews = run_scenario(THREE_SITES, run_sites)
    assert sent_disclosures["east"] == {*previews.releases}


def test_the_guard_refuses_undeclared_disclosures_and_any_before_the_commit():
    async def run_sites(cluster):
        site = build_study_context(
            study="study", exact=True, joint_scores=True, **cluster.get_join_options("east")
        )
        return EgressGuard(site, site.terms.participants, site.progress)

    guard = run_scenario(THREE_SITES, run_sites)
    with pytest.raises(RuntimeError, match="not yet recorded"):
        guard.open_channel(JOINT_SCORES)
    run_sync(guard.commit_study())
    guard.open_channel(JOINT_SCORES)
    for undeclared in (SCORES, replace(moments.SHAPES, name="sixth powers")):
        with pytest.raises(RuntimeError, match="not declared"):
            guard.open_channel(undeclared)


def compute_magnitudes(block):
    return np.abs(block.split_missing()[1])


@pytest.mark.parametrize(
    ("query", "oracle"),
    [
        (
            Query("new", "the new sum", lambda b: compute_magnitudes(b).sum(0)[None]),
            lambda z: abs(z).sum(0)[None],
        ),
        (
            Query("new", "the new sum", compute_magnitudes, pairwise=True),
            lambda z: abs(z).T @ abs(z),
        ),
        (
            Query("new", "the new sum", lambda b: b.values > 0.1, pairwise=True, is_integer=True),
            lambda z: (z > 0.1).T.astype(int) @ (z > 0.1),
        ),
    ],
    ids=["by column", "by pair", "counts by pair"],
)
def test_one_new_query_is_answered_and_declared_by_all_four_executors(query, oracle, monkeypatch):
    results, collect = [], moments.Moments.from_totals
    monkeypatch.setattr(moments, "QUERIES", (*moments.QUERIES, query))
    monkeypatch.setattr(
        moments.Moments,
        "from_totals",
        lambda names, totals: (
            (totals.row_count == 600 and results.append(totals[query])) or collect(names, totals)
        ),
    )
    x = OLD.drop("id").to_numpy()
    suel.fit(OLD)
    with dask.config.set(scheduler="synchronous"):
        suel.fit(dd.from_pandas(OLD.to_pandas(), npartitions=3))
    outcomes = [
        run_exact_study(split_by_rows(OLD, THREE_SITES), split="rows"),
        run_exact_study(split_by_columns(OLD, THREE_SITES)),
    ]
    assert len(results) == 8
    for result in results:
        expected = oracle(np.nan_to_num((x - np.nanmean(x, 0)) / np.nanstd(x, 0)))
        np.testing.assert_allclose(result, expected, rtol=1e-5)
    assert all(
        "the new sum" in " ".join(outcome["east"].model.study.disclosed) for outcome in outcomes
    )
