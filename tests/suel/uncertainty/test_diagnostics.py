"""Tests the intervals, the model test and the warnings of fits without labels."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.stats import chi2, rankdata
from sklearn.metrics import roc_auc_score

import suel
from suel.datasets import make_scores
from suel.methods.latent.goodness_of_fit import GoodnessOfFit
from suel.uncertainty.intervals import compute_rank_intervals

GROUPS = np.repeat(np.arange(5), [4, 3, 3, 1, 1])


def simulate_scores(
    seed, row_count=2000, groups=GROUPS, prevalence=0.3, strength_range=(0.25, 0.75)
):
    """Return scores that follow the SUEL model, their labels and the true reliability v."""
    rng = np.random.default_rng(seed)
    y = rng.random(row_count) < prevalence
    strengths = rng.uniform(*strength_range, groups.max() + 1)
    loadings = np.where(np.bincount(groups)[groups] > 1, rng.uniform(0.7, 0.9, len(groups)), 1)
    label = (y[:, None] - prevalence) / np.sqrt(prevalence * (1 - prevalence))
    group_noise = rng.standard_normal((row_count, len(strengths))) * np.sqrt(1 - strengths**2)
    latent = label * strengths + group_noise
    x = latent[:, groups] * loadings + rng.standard_normal((row_count, len(loadings))) * np.sqrt(
        1 - loadings**2
    )
    return x, y, loadings * strengths[groups]


def simulate_misspecified_scores():
    """Return scores with four shared error factors that the SUEL model does not explain."""
    rng = np.random.default_rng(0)
    x = simulate_scores(0)[0]
    return x + 0.4 * rng.standard_normal((len(x), 4)) @ rng.standard_normal((4, x.shape[1]))


def is_covered(intervals, expected):
    """Return whether each of the `intervals`, keyed by name, contains its entry of `expected`."""
    low, high = np.array(list(intervals.values())).T
    return (low <= expected) & (expected <= high)


@pytest.mark.parametrize(("row_count", "missing_fraction"), [(500, 0), (4000, 0), (4000, 0.25)])
def test_intervals_cover_the_truth_at_90_percent_and_the_model_passes(row_count, missing_fraction):
    reliability_covered, rank_covered, model_fits = [], [], []
    for seed in range(40):
        x, _, v = simulate_scores(seed, row_count)
        x[np.random.default_rng([seed, 1]).random(x.shape) < missing_fraction] = np.nan
        diagnostics = suel.fit(x).diagnostics
        reliability_covered.append(is_covered(diagnostics.reliability_interval, v))
        rank_covered.append(is_covered(diagnostics.rank_interval, rankdata(-v)))
        model_fits.append(diagnostics.model_fits)
    assert 0.85 <= np.mean(reliability_covered) <= 0.95
    assert np.mean(rank_covered) >= 0.88
    assert np.mean(model_fits) >= 0.9


def test_intervals_halve_with_four_times_the_rows():
    def compute_mean_width(seed, row_count):
        x = make_scores(1, row_count, seed=seed).scores
        return np.diff(list(suel.fit(x).diagnostics.reliability_interval.values())).mean()

    small_table_width, large_table_width = (
        np.mean([compute_mean_width(seed, row_count) for seed in range(5)])
        for row_count in (4000, 16_000)
    )
    assert large_table_width / small_table_width == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("statistic", "degrees_of_freedom"), [(3, 5), (15, 5), (60, 40), (1100, 1000)]
)
def test_p_value_matches_scipy(statistic, degrees_of_freedom):
    p_value = GoodnessOfFit(statistic, degrees_of_freedom, is_testable=True).p_value
    assert p_value == pytest.approx(chi2.sf(statistic, degrees_of_freedom), abs=5e-3)


def test_a_misspecified_model_widens_the_intervals_and_withholds_probabilities():
    model = suel.fit(simulate_misspecified_scores(), prevalence=0.3)
    diagnostics = model.diagnostics
    assert diagnostics.model_fits is False
    assert diagnostics.auc is None
    assert np.diff(list(diagnostics.reliability_interval.values())).min() > 0.25
    with pytest.raises(suel.InputError, match=r"share errors.*labels"):
        model.probability(simulate_misspecified_scores())


def test_strong_bimodal_predictors_get_narrower_intervals_than_weak_ones():
    def compute_relative_lower_bounds(x):
        model = suel.fit(x)
        assert model.diagnostics.model_fits is False
        low = np.array(list(model.diagnostics.reliability_interval.values()))[:, 0]
        return low / list(model.reliability.values())

    rng = np.random.default_rng(0)
    x, y, _ = simulate_scores(0, prevalence=0.5)
    x = x + 0.3 * rng.standard_normal((len(x), 4)) @ rng.random((4, x.shape[1]))
    assert (
        compute_relative_lower_bounds(np.tanh(x + 3 * y[:, None] - 1.5)).min()
        > 0.45
        > compute_relative_lower_bounds(x).max()
    )


@pytest.mark.parametrize(("swapped_count", "expected"), [(28, [1, 1]), (60, [1, 2])])
def test_a_rank_is_in_the_interval_if_the_tail_reaches_its_middle(swapped_count, expected):
    draws = np.array([np.where(np.arange(400) < swapped_count, 0.4, 0.6), np.full(400, 0.5)])
    assert compute_rank_intervals(draws, np.array([0.6, 0.5]))[0].tolist() == expected


@pytest.mark.parametrize("shape", [(100, 4), (300, 12), (5000, 30)])
def test_pure_noise_is_flagged_in_the_warnings_and_the_verdict(shape):
    for seed in range(10):
        model = suel.fit(np.random.default_rng(seed).standard_normal(shape))
        assert any("may be noise" in warning for warning in model.warnings)
        verdict = model.build_summary().verdict
        assert (verdict.grade, verdict.findings[0].topic) == ("poor", "Agreement")
    assert suel.fit(simulate_scores(0, shape[0])[0]).diagnostics.agreement


def test_columns_paired_with_their_negations_give_a_sign_confidence_of_one_half():
    x = simulate_scores(0, groups=np.arange(8))[0]
    assert suel.fit(np.c_[x, -x]).diagnostics.sign_confidence == 0.5


def test_probabilities_need_a_prevalence():
    x = simulate_scores(0)[0]
    with pytest.raises(suel.InputError, match="--prevalence"):
        suel.fit(x).probability(x)


@pytest.mark.parametrize("prevalence", [0.15, 0.6])
@pytest.mark.parametrize("is_binary", [False, True])
def test_implied_auc_and_probabilities_match_the_labels(prevalence, is_binary):
    x, y, _ = simulate_scores(2, 20_000, np.arange(8), prevalence, strength_range=(0.2, 0.55))
    x = (x > 0.3) * 1.0 if is_binary else x
    model = suel.fit(x, prevalence=prevalence)
    expected = [roc_auc_score(y, column) for column in x.T]
    assert list(model.diagnostics.auc.values()) == pytest.approx(expected, abs=0.015)
    probabilities = model.probability(x)
    for quintile in np.array_split(np.argsort(probabilities, kind="stable"), 5):
        assert probabilities[quintile].mean() == pytest.approx(y[quintile].mean(), abs=0.05)


def test_an_even_split_of_directions_is_flagged_until_one_is_declared():
    x = simulate_scores(0, groups=np.arange(8))[0]
    assert not suel.fit(x).diagnostics.doubtful_sign
    frame = pl.DataFrame(x * ([1, -1] * 4), schema=list("abcdefgh"))
    model = suel.fit(frame)
    assert model.diagnostics.doubtful_sign
    assert any("--higher" in warning for warning in model.warnings)
    assert not suel.fit(frame, directions={"a": 1}).diagnostics.doubtful_sign


@pytest.mark.parametrize("groups", [[0, 0, 0, 1], [0] * 10 + [1] * 2])
def test_two_groups_are_not_identifiable_and_their_intervals_cover_the_truth(groups):
    x, _, v = simulate_scores(3, groups=np.array(groups), strength_range=(0.35, 0.55))
    model = suel.fit(x, prevalence=0.3)
    assert not model.diagnostics.identifiable
    assert model.diagnostics.calibration is None
    assert any("not identifiable" in warning for warning in model.warnings)
    assert is_covered(model.diagnostics.reliability_interval, v).all()


def test_thin_overlap_names_the_predictor():
    x = simulate_scores(0, groups=np.arange(6))[0]
    assert suel.fit(x).warnings == ()
    x[20:, 0] = np.nan
    model = suel.fit(pl.DataFrame(x, schema=list("abcdef")))
    assert model.diagnostics.thin_overlap == ("a",)
    assert sum("Thin overlap" in warning for warning in model.warnings) == 1


def test_copies_share_their_ranks_and_a_constant_ranks_last():
    x = simulate_scores(0, 20_000, np.arange(5))[0]
    best_index = np.argmax(list(suel.fit(x).reliability.values()))
    frame = pl.DataFrame(np.c_[x, -x[:, best_index], np.ones(len(x))], schema=list("abcdexk"))
    diagnostics = suel.fit(suel.read(frame, columns=frame.columns)).diagnostics
    assert (
        diagnostics.rank_interval["x"] == diagnostics.rank_interval["abcde"[best_index]] == (1, 2)
    )
    assert diagnostics.rank_interval["k"] == (7, 7)
    assert diagnostics.reliability_interval["k"] == (0, 0)


@pytest.mark.parametrize("method", ["auto", "mf", "cqo", "eigen", "average"])
def test_every_method_has_diagnostics_that_contain_its_estimate_and_round_trip_through_json(method):
    model = suel.fit(simulate_scores(0)[0], method, prevalence=0.3)
    assert is_covered(
        model.diagnostics.reliability_interval, list(model.reliability.values())
    ).all()
    assert suel.Model.from_json(model.to_json()).diagnostics == model.diagnostics


@pytest.mark.parametrize(
    "invalid_fields", [{"rank_interval": {}}, {"calibration": [1]}, {"sign_confidence": "high"}]
)
def test_invalid_diagnostics_are_rejected(invalid_fields):
    fields = json.loads(suel.fit(simulate_scores(0)[0]).to_json())
    fields["diagnostics"] |= invalid_fields
    with pytest.raises(suel.InputError, match="damaged"):
        suel.Model.from_json(json.dumps(fields))
