"""Files that earlier releases wrote still load. The private key among them is only for tests."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import suel
from suel_client import budget, preview
from suel_client.context_builder import build_study_context
from suel_client.storage.ledger import Ledger, LedgerEntry
from suel_client.storage.migrations import MIGRATIONS
from suel_client.storage.state_directory import StateDirectory, read_roster
from suel_client.table_preparation import attach_dataset
from suel_proto.config.study_config import StudyConfig
from suel_server.store import CoordinatorStore, iter_audit_entries
from support.consortium import split_by_columns
from support.federation import THREE_SITES, run_scenario, start_join


@pytest.fixture(
    params=sorted((Path(__file__).parent / "formats").iterdir()), ids=lambda path: path.name
)
def fixture_directory(request, tmp_path):
    """Return a temporary copy of the files of one format version in tests/formats."""
    directory = shutil.copytree(request.param, tmp_path / "stored")
    for key in directory.glob("east/keys/*"):
        key.chmod(0o600)
    return directory


def test_a_model_gives_the_same_scores(fixture_directory):
    scores = suel.load(fixture_directory / "model.json").score(fixture_directory / "table.csv")
    np.testing.assert_allclose(
        scores, pl.read_csv(fixture_directory / "scores.csv")["score"], atol=1e-12
    )


def test_a_roster_keeps_its_fingerprint_and_a_key_still_loads(fixture_directory):
    roster = read_roster(fixture_directory / "consortium.toml")
    assert roster.compute_fingerprint() in (fixture_directory / "consortium.toml").read_text()
    assert StateDirectory(fixture_directory / "east").load_site_member(roster).name == "east"


def read_stored_terms(fixture_directory):
    """Return the terms of the study `pilot` from the coordinator's stored database."""
    with closing(CoordinatorStore(fixture_directory / "hub")) as store:
        return StudyConfig.from_stored(store.find_study("pilot").terms)


def test_a_ledger_keeps_its_input_digest_result_and_releases(fixture_directory):
    table = pl.read_csv(fixture_directory / "table.csv").select("id", "p0", "p1")
    options = {
        "roster": fixture_directory / "consortium.toml",
        "home": fixture_directory / "east",
        "joint_scores": True,
    }
    options |= read_stored_terms(fixture_directory).model_dump(include={"exact", "limits"})
    ledger_bytes = (fixture_directory / "east/ledger.db").read_bytes()
    assert preview(table, study="pilot", **options).refusal is None
    assert "other data" in preview(table[1:], study="pilot", **options).refusal
    assert (fixture_directory / "east/ledger.db").read_bytes() == ledger_bytes
    context = attach_dataset(build_study_context(study="pilot", **options), table)
    context.ledger.mark_finished(
        context.ledger_key, context.input_digest, b"a write, which migrates"
    )
    (result,) = context.ledger.iter_results(context.ledger_key, context.input_digest)
    assert result.model.transform.names == ("p0", "p1")
    assert len(result.scores) == len(table)
    assert [len(release.parts) for release in context.ledger.iter_releases()] == [len(table)]
    (charge,) = budget(home=fixture_directory / "east").charges
    assert charge.epsilon == (None if options["exact"] else 1)


def test_a_database_keeps_its_study_result_and_audit_log(fixture_directory):
    with closing(CoordinatorStore(fixture_directory / "hub")) as store:
        assert store.find_study("pilot").state == "finished"
        assert len(json.loads(store.read_model("pilot"))["weights"]) == 6
    assert [entry["event"] for entry in iter_audit_entries(fixture_directory / "hub")][
        -1
    ] == "finished"


def test_a_study_of_the_first_release_still_scores_new_rows():
    directory = Path(__file__).parent / "formats/1"
    table = pl.read_csv(directory / "table.csv")
    tables = split_by_columns(table, THREE_SITES)
    expected = pl.read_csv(directory / "sites/scores.csv")

    async def score_at_all_sites(cluster):
        """Score each site's table with its stored model, and return the outcomes."""
        tasks = (
            start_join(cluster, site, tables[site], model=directory / f"sites/{site}.json")
            for site in THREE_SITES
        )
        return await asyncio.gather(*tasks)

    east, *_ = run_scenario(THREE_SITES, score_at_all_sites)
    scores = dict(zip(east.ids, east.scores, strict=True))
    assert scores == pytest.approx(dict(expected.iter_rows()), abs=3e-3)
    assert east.model.version == "0.1.0"
    assert east.model.privacy is None
    assert east.study.terms["exact"] is True


def test_first_release_terms_parse_unless_they_change_a_removed_limit():
    former_defaults = {"max_row_share": 0.5, "min_difference": 10}
    assert StudyConfig.parse_fields({"limits": former_defaults}) == StudyConfig()
    with pytest.raises(suel.InputError, match="max_row_share"):
        StudyConfig.parse_fields({"limits": {"max_row_share": 0.1}})


def test_a_migrated_ledger_keeps_its_charge_and_seed_for_a_retry(fixture_directory):
    with closing(sqlite3.connect(fixture_directory / "east/ledger.db")) as connection:
        has_seeds = connection.execute("PRAGMA user_version").fetchone()[0] >= 3
        seeds = connection.execute("SELECT seed FROM entries").fetchone() if has_seeds else (b"",)
        table_name = "entries" if has_seeds else "studies"  # Format 3 renamed the table.
        ((key, digest),) = connection.execute(f"SELECT study, digest FROM {table_name}").fetchall()
    ledger = Ledger(fixture_directory / "east")
    charges = ledger.read_budget().charges
    terms = ledger.find_terms(key)
    entry = LedgerEntry(key, terms, terms.participants, digest)
    with ledger.reserve_budget(entry, terms.fit_rho) as reservation:
        ledger.charge_reservation(reservation, {})
    assert (reservation.seed,) == seeds
    assert ledger.read_budget().charges == charges
    with closing(sqlite3.connect(fixture_directory / "east/ledger.db")) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (len(MIGRATIONS),)
