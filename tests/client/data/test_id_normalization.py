"""Matching IDs that differ in case or punctuation, and the warning about them."""

import re

import numpy as np
import polars as pl
import pytest

from suel import InputError
from suel_client.data.id_normalization import detect_mixed_id_formats
from support.consortium import make_score_table, split_by_columns
from support.federation import (
    THREE_SITES,
    assert_same_model,
    join_all_sites,
    run_exact_study,
    run_scenario,
)

TABLE = make_score_table(400, 6)[0]
UNIFORM_FORMAT = split_by_columns(TABLE, THREE_SITES)
IS_UPPER_CASE = pl.int_range(400) % 3 == 0
MIXED_FORMAT = UNIFORM_FORMAT | {
    "east": UNIFORM_FORMAT["east"].with_columns(
        id=pl.when(IS_UPPER_CASE).then(pl.col("id").str.to_uppercase()).otherwise("id")
    ),
    "south": UNIFORM_FORMAT["south"].with_columns(pl.col("id").str.replace("-", " / ")),
}


@pytest.mark.parametrize(
    "terms", [{}, {"match": "intersect"}, {"cohort": MIXED_FORMAT["east"]["id"]}]
)
def test_normalized_ids_match_and_outputs_keep_the_original_ids(terms):
    expected = run_exact_study(UNIFORM_FORMAT, joint_scores=True)
    for site, result in run_exact_study(
        MIXED_FORMAT, joint_scores=True, fold_ids=True, **terms
    ).items():
        assert_same_model(result.model, expected[site].model)
        assert result.ids.equals(MIXED_FORMAT[site]["id"])
        np.testing.assert_allclose(result.scores, expected[site].scores, atol=0.005)


def test_a_rescored_row_is_recognized_by_its_normalized_id():
    async def run_steps(cluster):
        terms = {"joint_scores": True, "cohort": TABLE["id"], "exact": True}
        await join_all_sites(cluster, UNIFORM_FORMAT, "first", **terms)
        return await join_all_sites(
            cluster, UNIFORM_FORMAT, "second", method="average", fold_ids=True, **terms
        )

    assert all(
        result.study.noise >= 0.1 for result in run_scenario(UNIFORM_FORMAT, run_steps).values()
    )


def test_only_the_site_with_mixed_id_formats_is_warned():
    results = run_exact_study(MIXED_FORMAT | {"south": UNIFORM_FORMAT["south"]}, match="intersect")
    warned_sites = [
        site for site in THREE_SITES if "mixed ways" in " ".join(results[site].model.warnings)
    ]
    assert warned_sites == ["east"] and results["east"].model.rows < 300
    assert not re.search(r"(?i)sample-\d", results["east"].model.to_json())


def test_ids_that_collide_after_normalization_are_refused():
    ids = pl.Series(["a-1", "A1", *UNIFORM_FORMAT["east"]["id"][2:]])
    results = run_exact_study(
        {**UNIFORM_FORMAT, "east": UNIFORM_FORMAT["east"].with_columns(id=ids)},
        fold_ids=True,
        timeout=1,
    )
    assert isinstance(results["east"], InputError) and "folded, has duplicate" in str(
        results["east"]
    )


def test_common_id_formats_raise_no_warning():
    rng = np.random.default_rng(0)
    common_formats = (
        [rng.bytes(4).hex() for _ in range(500)],
        [f"{rng.integers(1, 23)}:{rng.integers(1e8)}:A:G" for _ in range(500)],
        [f"ZNF{n}" for n in range(500)] + ["HLA-A", "C9orf72", "MT-CO1"],
    )
    assert not any(detect_mixed_id_formats(pl.Series(ids)) for ids in common_formats)
    assert detect_mixed_id_formats(pl.Series([f"P{'-' * (n % 2)}{n:04}" for n in range(500)]))
