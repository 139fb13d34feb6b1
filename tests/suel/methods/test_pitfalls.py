"""Tests on tables with misleading agreement or informative missing values."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import suel
from support.consortium import split_by_columns, split_by_rows
from support.federation import THREE_SITES, assert_same_model, create_federation


def make_independent_scores(effect_sizes, row_count=5000, prevalence=0.3, seed=0):
    """Return independent normal scores with these `effect_sizes`, labels, and the generator."""
    rng = np.random.default_rng(seed)
    y = rng.random(row_count) < prevalence
    return np.outer(y, effect_sizes) + rng.standard_normal((row_count, len(effect_sizes))), y, rng


def compute_fitted_auc(x, y, **options):
    """Fit `x` with `options`, and return the ROC-AUC of its scores against labels `y`."""
    return roc_auc_score(y, np.nan_to_num(suel.fit(x, **options).score(x)))


@pytest.mark.parametrize("row_count", [1, 10])
@pytest.mark.parametrize("outlier_value", [10, 30, 100, 1e6])
def test_a_few_outlier_rows_do_not_make_noise_outrank_signal(outlier_value, row_count):
    x, y, _ = make_independent_scores([0.8] * 4 + [0] * 4)
    baseline_auc = compute_fitted_auc(x, y)
    x[:row_count, 4:] = outlier_value
    assert compute_fitted_auc(x, y) > baseline_auc - 0.02


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_outcome_loses_little_to_the_average(seed):
    x, y, _ = make_independent_scores([1.5] * 8, 20_000, 0.001, seed)
    assert compute_fitted_auc(x, y) > roc_auc_score(y, x.sum(1)) - 0.02


def test_a_block_of_similar_columns_does_not_decide_the_sign():
    x, y, rng = make_independent_scores([1.5] * 6)
    block = -(y + rng.standard_normal(len(y)))[:, None] + 0.3 * rng.standard_normal((len(y), 12))
    assert compute_fitted_auc(np.c_[x, block], y) > 0.95


def test_agreement_is_detected_in_sparse_crowd_votes():
    rng = np.random.default_rng(0)
    y = rng.random(800) < 0.5
    votes = (y[:, None] ^ (rng.random((800, 150)) < 0.28)) * 1.0
    is_present = np.repeat(rng.random((40, 150)) < 0.07, 20, axis=0)
    assert suel.fit(np.where(is_present, votes, np.nan)).build_summary().verdict.grade == "care"


def test_blocks_without_shared_rows_are_reported():
    x, _, _ = make_independent_scores([1] * 7)
    x[:2500, :3] = x[2500:, 3:] = np.nan
    model = suel.fit(x)
    assert sorted(model.diagnostics.blocks) == [("x0", "x1", "x2"), ("x3", "x4", "x5", "x6")]
    assert any("share no rows" in warning for warning in model.warnings)


def test_rows_with_few_predictors_reach_the_top_too():
    x, _, rng = make_independent_scores([1.5] * 18)
    x += np.abs(rng.standard_normal((len(x), 3))) @ rng.random((3, 18)) * 2
    complete_scores = suel.fit(x).score(x)
    x[::2, 6:] = np.nan
    scores = suel.fit(x).score(x)
    assert 0.35 < np.mean(np.argsort(-scores)[:500] % 2 == 0) < 0.6
    assert np.polyfit(scores[::2], complete_scores[::2], 1)[0] == pytest.approx(1, abs=0.15)


def make_top_k_lists(row_count=4000):
    """Return a frame that keeps only the top 15% of each column, and its labels."""
    x, y, _ = make_independent_scores([1.5] * 6, row_count, 0.1)
    lists = np.where(x > np.quantile(x, 0.85, axis=0), x, np.nan)
    return pl.DataFrame(lists, nan_to_null=True).with_row_index("id"), y


def test_informative_missingness_is_reported_and_used_with_labels():
    x, y, rng = make_independent_scores([1] * 5)
    x[(rng.random(len(y)) < 0.9) & ~y, 0] = np.nan
    model = suel.fit(x)
    assert model.diagnostics.telling_gaps == ("x0",) and "--absent" in " ".join(model.warnings)
    labels = np.where(np.arange(len(y)) < 300, y, np.nan)
    assert compute_fitted_auc(x, y, labels=labels) > compute_fitted_auc(x, y) + 0.03


@pytest.mark.parametrize("transform", ["standard", "rank", "yeo-johnson"])
def test_an_absent_score_is_the_lowest_in_either_direction(transform):
    frame, y = make_top_k_lists()
    table = suel.read(frame.with_columns(-pl.col("column_0")), absent="*", lower="column_0")
    model = suel.Model.from_json(suel.fit(table, transform=transform).to_json())
    x = np.vstack([*table.batches()])
    z = model.transform.standardise_block(x) * [-1, 1, 1, 1, 1, 1]
    assert np.allclose([z.mean(0), z.std(0)], [[0], [1]], atol=0.01)
    assert (np.where(np.isnan(x), z, z.min(0)) == z.min(0)).all()
    assert roc_auc_score(y, model.score(table)) > 0.97 > compute_fitted_auc(frame, y) + 0.1


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_absent_works_in_studies(split):
    frame, y = make_top_k_lists(9000)
    sites = (split_by_rows if split == "rows" else split_by_columns)(frame, THREE_SITES)
    sources = {n: site for site in sites for n in sites[site].columns[1:] if split == "columns"}
    local = suel.fit(suel.read(frame, absent="*"), sources=sources)
    with create_federation(
        {s: suel.read(site_frame, absent="*") for s, site_frame in sites.items()}
    ) as federation:
        assert_same_model(federation.fit(split=split, exact=True), local)
        private = federation.fit(split=split)
    assert np.abs(private.correlation - local.correlation).mean() < 0.1
    assert private.counts.min() > 0.95 * private.rows
    if split == "rows":
        assert roc_auc_score(y, private.score(frame)) > 0.95
