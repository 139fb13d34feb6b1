"""Tests fits from noisy sums against exact fits and known parameters."""

from dataclasses import replace

import numpy as np
import pytest

import suel
from suel.datasets import make_scores
from suel.dp.forecast import NoiseForecast
from support.consortium import make_irregular_table, make_score_table
from support.noisy import compute_noisy_moments, fit_noisy_model, make_extreme_rows

METHODS = ["auto", "mf", "cqo", "eigen", "average"]


def get_weights(model):
    """Return the weights of `model` as an array."""
    return np.array(list(model.weights.values()))


def compute_scores(transform, model, x):
    """Return the ensemble scores of the raw rows `x`, under `model` with `transform`."""
    return replace(model, transform=transform).score(x, allow_drift=True)


@pytest.mark.parametrize("kind", ["standard", "rank", "yeo-johnson"])
def test_negligible_noise_gives_the_exact_scores(kind):
    x = np.delete(make_irregular_table(20_000, 10, 0).drop("id").to_numpy(), 6, axis=1)
    transform, moments, _ = compute_noisy_moments(x, 1000, kind=kind)
    exact_model = suel.fit(x, transform=kind)
    np.testing.assert_allclose(
        transform.standardise_block(x), exact_model.transform.standardise_block(x), atol=0.25
    )
    np.testing.assert_allclose(moments.compute_correlation(), exact_model.correlation, atol=0.01)
    np.testing.assert_allclose(moments.counts, exact_model.counts, rtol=0.005)


@pytest.mark.parametrize(
    ("shift", "scale"), [(0, 1e-9), (0, 1e12), (100, 1), (7.4, 0.03), (0, 1e-12), (-1e6, 1e4)]
)
def test_scales_are_estimated_at_any_magnitude(shift, scale):
    x = make_score_table(30_000, 6)[0].drop("id").to_numpy() * scale + shift
    z = compute_noisy_moments(x)[0].standardise_block(x)
    assert np.abs(z.mean(0)).max() < 0.25 and np.abs(np.log(z.std(0))).max() < 0.25


def test_single_valued_rules_keep_their_direction():
    table, labels = make_score_table(8000, 8, groups=8)
    x = table.drop("id").to_numpy()
    rules = np.c_[np.where(x[:, :4] > 1.5, 1, np.nan), np.where(x[:, 4:] < -0.5, 0, np.nan)]
    transform, model = fit_noisy_model(rules)
    assert {column.curve for column in transform.columns} == {"vote"}
    assert np.corrcoef(compute_scores(transform, model, rules), labels)[0, 1] > 0.6


@pytest.mark.parametrize("method", METHODS)
def test_weights_shrink_to_the_plain_average_as_the_noise_grows(method):
    x = make_scores(2, 3000, seed=0).scores[:, ::2]
    models = [fit_noisy_model(x, epsilon, method=method)[1] for epsilon in (10, 0.3, 0.01)]
    low_noise, medium_noise, high_noise = (model.diagnostics for model in models)
    assert (
        low_noise.averaged < medium_noise.averaged < high_noise.averaged == 1
        and low_noise.averaged < 0.01
    )
    assert np.ptp(get_weights(models[-1])) == 0 < get_weights(models[-1])[0]
    assert "noise drowns" in models[-1].warnings[-1]
    assert models[-1].build_summary().verdict.findings[0].topic == "Noise"
    interval_widths = [
        np.ptp([*diagnostics.reliability_interval.values()], axis=1).mean()
        for diagnostics in (low_noise, medium_noise, high_noise)
    ]
    assert interval_widths[0] < min(interval_widths[1:])


def test_a_reversed_predictor_is_detected_under_noise_and_a_declared_direction_is_kept():
    x = make_score_table(6000, 8)[0].drop("id").to_numpy() * ([-1] + [1] * 7)
    expected_signs = [-1] + [1] * 7
    _, undeclared_model = fit_noisy_model(x)
    assert np.sign(get_weights(undeclared_model)).tolist() == expected_signs
    _, declared_model = fit_noisy_model(x, 0.01, directions={"p0": -1})
    assert np.sign(get_weights(declared_model)).tolist() == expected_signs


@pytest.mark.parametrize("seed", range(25))
def test_any_table_gives_a_finite_model_that_can_be_saved(seed):
    rng = np.random.default_rng(seed)
    extreme_rows = make_extreme_rows(rng, 3 + seed % 5, 5)
    distinct_indices = rng.choice(len(extreme_rows), 1 + seed % 4 * 4)
    x = extreme_rows[rng.choice(distinct_indices, [1, 7, 300, 9000, 50][seed % 5])]
    epsilon = rng.choice([0.001, 1, 1e6])
    method = METHODS[seed // 5]
    transform, model = fit_noisy_model(x, epsilon, seed, 1 + seed % 2 * 2, method=method)
    loaded = suel.Model.from_json(replace(model, transform=transform).to_json())
    assert not np.isinf(loaded.score(extreme_rows, allow_drift=True)).any()


@pytest.mark.parametrize("row_count", [1500, 20_000])
@pytest.mark.parametrize("scenario", [1, 2, 3])
def test_intervals_cover_the_truth_under_noise(scenario, row_count):
    is_covered = []
    for seed in range(12):
        sample = make_scores(scenario, row_count, seed=seed)
        _, model = fit_noisy_model(sample.scores, seed=seed, site_count=1 + seed % 2 * 3)
        diagnostics = model.diagnostics
        low, high = np.array([*diagnostics.reliability_interval.values()]).T
        is_covered.append((low <= sample.reliability) & (sample.reliability <= high))
    assert np.mean(is_covered) >= 0.85


@pytest.mark.parametrize(("row_count", "column_count"), [(1000, 6), (5000, 30), (50_000, 10)])
def test_the_forecast_and_the_reported_noise_match_the_errors(row_count, column_count):
    x = make_score_table(row_count, column_count)[0].drop("id").to_numpy()
    replicates = [compute_noisy_moments(x, seed=seed)[1] for seed in range(5)]
    pairs = np.triu_indices(column_count, 1)
    errors = [(moments.compute_correlation() - np.corrcoef(x.T))[pairs] for moments in replicates]
    reported_std = np.mean([moments.noise for moments in replicates])
    forecast = NoiseForecast(row_count, column_count, 1, 1, 1)
    assert forecast.correlation_noise_std == pytest.approx(reported_std, rel=0.3)
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(reported_std, rel=0.5)


def test_the_forecast_says_whether_a_study_is_worth_running():
    assert "is worth running." in NoiseForecast(50_000, 12, 1, 4, 3).describe_study()[1]
    advice = NoiseForecast(200, 12, 1, 4, 3).describe_study()[1]
    required_row_count = int(advice.split("about ")[1].split()[0].replace(",", ""))
    assert "not worth" in advice
    assert "is worth" in NoiseForecast(required_row_count, 12, 1, 4, 3).describe_study()[1]
