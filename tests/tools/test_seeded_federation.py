"""Reproducible noise in a local federation, and only there."""

import json

import numpy as np
import polars as pl
import pytest

import suel
import suel_client
from suel_client.context_builder import build_study_context
from suel_client.storage.randomness import generate_os_secret
from suel_tools import LocalFederation
from suel_tools.local.seeding import SeededGenerator
from support.consortium import (
    make_hospital_tables,
    make_score_table,
    split_by_columns,
    split_by_rows,
)
from support.federation import THREE_SITES, run_scenario
from support.multiclass_data import LEVELS, make_triage_table

TABLE, LABELS = make_score_table(900, 6)
COLUMN_TABLES = split_by_columns(TABLE, THREE_SITES)
ROW_TABLES = split_by_rows(TABLE, THREE_SITES)
PARTIAL_TABLES = make_hospital_tables(THREE_SITES, 900, 0.85, each=2)[0]
VOTES = make_triage_table(600)[0]
SPECTRAL_OPTIONS = {"exact": True, "privacy": "scores", "method": "spectral"}


def add_labels(tables):
    """Return a copy of `tables` in which the site east has the labels."""
    labels = TABLE.select("id", y=pl.Series(LABELS))
    east = tables["east"].join(labels, on="id", maintain_order="left")
    return tables | {"east": suel.read(east, label="y")}


STUDIES = {
    "same": (COLUMN_TABLES, {"joint_scores": True}),
    "cohort": (PARTIAL_TABLES, {"joint_scores": True, "cohort": TABLE["id"]}),
    "intersect": (PARTIAL_TABLES, {"joint_scores": True, "match": "intersect"}),
    "any with labels": (add_labels(PARTIAL_TABLES), {"joint_scores": True, "match": "any"}),
    "exact any": (
        add_labels(PARTIAL_TABLES),
        {"joint_scores": True, "match": "any", "exact": True},
    ),
    "shuffled any": (PARTIAL_TABLES, {"match": "any", "privacy": "scores"}),
    "spectral any": (PARTIAL_TABLES, {"match": "any", **SPECTRAL_OPTIONS}),
    "spectral columns": (COLUMN_TABLES, SPECTRAL_OPTIONS),
    "spectral rows": (ROW_TABLES, {"split": "rows", **SPECTRAL_OPTIONS}),
    "rows with labels": (add_labels(ROW_TABLES), {"split": "rows"}),
    "classes": (
        split_by_columns(VOTES, THREE_SITES),
        {"classes": LEVELS, "match": "any", "joint_scores": True},
    ),
    "rows of classes": (split_by_rows(VOTES, THREE_SITES), {"classes": LEVELS, "split": "rows"}),
}


def serialize_outcomes(outcomes):
    """Return each site's model JSON and score bytes, without the date and the byte counts."""
    serialized = {}
    for site, outcome in outcomes.items():
        model = json.loads(outcome.model.to_json())
        del model["origin"], model["study"]["bytes_sent"]
        serialized[site] = model, None if outcome.scores is None else outcome.scores.tobytes()
    return serialized


@pytest.mark.parametrize("kind", STUDIES)
def test_one_seed_gives_identical_models_and_scores(kind):
    tables, terms = STUDIES[kind]

    def run_studies():
        """Return the serialized outcomes of a seeded fit, and of joint scoring if enabled."""
        with LocalFederation(tables, seed=0, **terms) as federation:
            federation.fit()
            results = [serialize_outcomes(federation.outcomes)]
            if terms.get("joint_scores"):
                batch = federation.score(tables, **terms)
                results.append(serialize_outcomes(batch))
            return results

    assert run_studies() == run_studies()


def test_seeds_successive_studies_and_unseeded_runs_have_different_noise():
    def fit_twice(seed):
        """Return the correlation bytes of two successive studies in one federation."""
        with LocalFederation(ROW_TABLES, seed=seed, split="rows") as federation:
            return [federation.fit().correlation.tobytes() for _ in range(2)]

    first, repeated, *others = map(fit_twice, [0, np.int64(0), 1, None, None])
    assert first == repeated
    assert len({result for results in (first, *others) for result in results}) == 8


def test_each_seed_site_purpose_and_call_has_its_own_secret():
    generators = [SeededGenerator(seed, site) for seed in (0, 1, 2**70) for site in THREE_SITES]
    secrets = [generate(purpose) for generate in generators for purpose in "aab"]
    assert len(set(secrets)) == 27 and {*map(len, secrets)} == {32}
    assert SeededGenerator(0, "east")("b") == secrets[2]


@pytest.mark.parametrize("seed", [-1, 0.5, "0", True, [0], np.random.default_rng(0)])
def test_an_invalid_seed_is_rejected(seed):
    with pytest.raises(suel.InputError, match="`seed` must be a non-negative integer"):
        LocalFederation(COLUMN_TABLES, seed=seed)


@pytest.mark.parametrize("name", ["seed", "generate_secret"])
def test_a_real_site_cannot_be_seeded(name, tmp_path):
    (terms_file := tmp_path / "terms.toml").write_text(f"{name} = 0\n")

    async def get_context(cluster):
        """Assert that `join` and `preview` reject the option, and return a site's context."""
        options = {"study": "study", **cluster.get_join_options("east")}
        for seed_options in ({name: 0}, {"terms": {name: 0}}, {"terms": terms_file}):
            for function in (suel_client.join, suel_client.preview):
                with pytest.raises(suel.InputError, match=name):
                    function(COLUMN_TABLES["east"], **options, **seed_options)
        return build_study_context(**options)

    assert run_scenario(THREE_SITES, get_context).generate_secret is generate_os_secret
