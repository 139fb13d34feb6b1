"""Tests each query's sensitivity and the composed privacy cost, and audits ε empirically."""

from collections import defaultdict
from itertools import combinations, product
from math import sqrt

import numpy as np
import pytest
from opendp import combinators
from scipy import optimize, stats
from scipy.spatial.distance import pdist

from suel.dp import label_queries, quantization, queries
from suel.dp.accounting import (
    calibrate_noise_std,
    compute_rho_cost,
    convert_epsilon_to_rho,
    convert_rho_to_epsilon,
    make_gaussian_measurement,
)
from suel.dp.overlap_queries import build_site_overlap_query
from suel.statistics.queries import ScoreBlock
from suel_client.mechanisms import noise
from suel_proto.mpc.noise import sample_discrete_gaussian
from support.consortium import make_irregular_table
from support.noisy import (
    compute_exact_result,
    compute_noisy_moments,
    compute_sensitivity_norm,
    make_extreme_rows,
)


@pytest.mark.parametrize("site_count", [1, 3])
@pytest.mark.parametrize("seed", range(6))
def test_no_row_changes_a_query_by_more_than_its_sensitivity(seed, site_count):
    rng = np.random.default_rng(seed)
    x = make_irregular_table([30, 900, 5000][seed % 3], 9 + seed, seed).drop("id").to_numpy()
    kind = ["standard", "rank", "yeo-johnson"][seed // 2]
    *_, executor = compute_noisy_moments(x, [1, 30][seed % 2], seed, site_count, kind)
    extra_rows = np.vstack([make_extreme_rows(rng, x.shape[1], 15), x[:10]])
    neighbours = [*(np.vstack([x[:20], row]) for row in extra_rows), x[:20]]
    for query, transform, _ in executor.query_log:
        results = [
            compute_exact_result(query, transform(table), site_count) for table in neighbours
        ]
        max_distance = max(
            compute_sensitivity_norm(query, a - b) for a, b in combinations(results, 2)
        )
        assert 0.6 * query.sensitivity < max_distance <= query.sensitivity * (1 + 1e-12), query.name


@pytest.mark.parametrize(
    ("site_count", "columns_per_site", "clip_bound"), [(3, 1, 1), (4, 5, 2), (9, 2, 8)]
)
def test_sensitivities_hold_when_sites_hold_different_rows(
    site_count, columns_per_site, clip_bound
):
    rng = np.random.default_rng(site_count)
    column_count = site_count * columns_per_site
    rows = make_extreme_rows(rng, column_count, 15).clip(-50, 50)
    rows = rows.reshape(-1, site_count, columns_per_site)
    rows = np.vstack([rows, np.where(rng.random((*rows.shape[:2], 1)) < 0.5, rows, np.nan)])
    product_query = queries.build_product_query(column_count, clip_bound, 1, site_count)
    site_blocks = map(ScoreBlock, rows.swapaxes(0, 1))
    quantized_rows = np.hstack([product_query.compute_contribution(block) for block in site_blocks])
    site_indicators = (rows == rows).any(2).astype(int)
    for query, contributions in [
        (product_query, quantized_rows),
        (build_site_overlap_query(site_count), site_indicators),
    ]:
        max_distance = max(
            compute_sensitivity_norm(query, np.outer(a, a) - np.outer(b, b))
            for a, b in combinations(contributions, 2)
        )
        assert 0.9 * query.sensitivity < max_distance <= query.sensitivity * (1 + 1e-12)


@pytest.mark.parametrize("label_counts", [(500, 500), (990, 10), (7, 3000)])
@pytest.mark.parametrize("site_count", [1, 3])
def test_no_row_and_its_labels_change_a_query_by_more_than_its_sensitivity(
    label_counts, site_count
):
    weights = label_queries.LabelWeights(*label_counts, 6, site_count, clip_bound=site_count)
    difference_query = weights.mean_difference_query
    count_query = label_queries.build_label_count_query(site_count)
    bin_query = label_queries.build_score_bin_query()
    rows = make_extreme_rows(np.random.default_rng(0), 6, 10).clip(-50, 50)
    results_by_sensitivity = defaultdict(list)
    for row, label in product(rows, [0, 1, np.nan]):
        block = ScoreBlock(np.r_[row, label][np.newaxis])
        site_rows = np.split(row[np.newaxis], site_count, axis=1)
        quantized = np.hstack([weights.quantize_scores(site_row) for site_row in site_rows])
        results_by_sensitivity[difference_query.sensitivity] += [
            site_count * weights.compute_row_weights(np.array([label])) @ quantized,
            difference_query.evaluate_block(block),
        ]
        # Padded to the length of the bin counts, whose sensitivity is the same at one site.
        padded_counts = np.r_[count_query.evaluate_block(block), [0] * 26]
        results_by_sensitivity[count_query.sensitivity].append(site_count * padded_counts)
        bin_counts = bin_query.evaluate_block(ScoreBlock(np.array([[row[0], label]])))
        results_by_sensitivity[bin_query.sensitivity].append(bin_counts.ravel())
    for sensitivity, results in results_by_sensitivity.items():
        max_distance = pdist(np.array(results, float)).max()
        assert 0.9 * sensitivity < max_distance <= sensitivity * (1 + 1e-12)


@pytest.mark.parametrize("column_count", [1, 2, 3, 50, 2000])
@pytest.mark.parametrize("clip_bound", [1, 2, 3, 64])
def test_clipped_rows_stay_within_their_bound_after_rounding(column_count, clip_bound):
    rng = np.random.default_rng(column_count)
    z = rng.standard_normal((300, column_count)) ** rng.choice([0, 1, 5], (300, 1)) * 50
    min_scale = (quantization.MIN_QUANTIZED_MEAN_SQUARE / clip_bound) ** 0.5
    for scale in (min_scale, 7.125, quantization.FIXED_POINT_SCALE):
        quantized = quantization.quantize_and_clip(z, clip_bound, scale)
        query = queries.build_product_query(column_count, clip_bound, 1, 0, scale)
        assert (quantized == np.rint(quantized)).all()
        assert 0.4 * query.sensitivity < (quantized**2).sum(1).max() <= query.sensitivity


@pytest.mark.parametrize("epsilon", [0.1, 1, 8])
@pytest.mark.parametrize("has_missing", [False, True])
def test_opendp_composes_the_costs_to_the_studys_epsilon(epsilon, has_missing):
    table = make_irregular_table(20_000, 12, 0).drop("id").to_numpy()
    *_, executor = compute_noisy_moments(table if has_missing else np.nan_to_num(table), epsilon)
    executed_queries = [query for query, *_ in executor.query_log]
    assert sum(query.budget_fraction for query in executed_queries) == pytest.approx(1)
    # Divided by its sensitivity, each query is a Gaussian mechanism of sensitivity 1.
    measurements = [
        make_gaussian_measurement(executor.get_noise_std(query) / query.sensitivity)
        for query in executed_queries
    ]
    composition = combinators.make_zCDP_to_approxDP(combinators.make_composition(measurements))
    assert 0.94 * epsilon < composition.map(1.0).epsilon(1e-6) <= epsilon


def test_the_accounting_matches_known_values():
    assert convert_epsilon_to_rho(1) == pytest.approx(0.0244, abs=5e-5)
    assert convert_rho_to_epsilon(40 * convert_epsilon_to_rho(1)) == pytest.approx(7.65, abs=0.01)
    for epsilon in (0.001, 1, 600, 700, 1e6):
        assert 0.9 * epsilon < convert_rho_to_epsilon(convert_epsilon_to_rho(epsilon)) <= epsilon
    assert compute_rho_cost(7, sqrt(3) * calibrate_noise_std(7, 0.01, 3)) <= 0.01


def test_noise_is_refused_above_the_studys_epsilon():
    sampler = noise.NoiseSampler(b"", 0.1, 3, 2)
    query = queries.build_product_query(3, 1, 0.6)
    sampler.add_noise(query, np.zeros((3, 3), int), is_local=False)
    with pytest.raises(RuntimeError, match="above total_rho"):
        sampler.add_noise(query, np.zeros((3, 3), int), is_local=False)


def estimate_epsilon_lower_bound(epsilon, run_count):
    """Return a 99.9% lower bound on the real ε, from `run_count` private fits that claim `epsilon`.

    A likelihood-ratio test tries to distinguish two neighbouring tables. The noise is Gaussian, so
    the test's error rate gives the shift between their outputs (Nasr and others, 2023).
    """
    common_rows = np.random.default_rng(0).standard_normal((400, 4))
    tables = [np.vstack([common_rows, row]) for row in ([9, 9, -9, -9], [-9, -9, -9, -9])]
    error_count = 0
    for seed in range(run_count):
        true_index = seed % 2
        *_, executor = compute_noisy_moments(tables[true_index], epsilon, seed=seed)
        test_statistic = 0
        for query, transform, noisy_result in executor.query_log:
            residuals = [noisy_result - compute_exact_result(query, transform(x)) for x in tables]
            distances = [compute_sensitivity_norm(query, residual) for residual in residuals]
            noise_variance = executor.get_noise_std(query) ** 2
            test_statistic += (distances[0] ** 2 - distances[1] ** 2) / noise_variance
        error_count += (test_statistic > 0) != true_index
    max_error_rate = stats.beta.ppf(0.999, error_count + 1, run_count - error_count)
    shift = max(-2 * stats.norm.ppf(max_error_rate), 1e-3)

    def compute_excess_delta(candidate_epsilon):
        """Return the δ of a Gaussian mechanism with `shift` at `candidate_epsilon`, minus 1e-6."""
        first_term = stats.norm.cdf(shift / 2 - candidate_epsilon / shift)
        second_term = stats.norm.cdf(-shift / 2 - candidate_epsilon / shift)
        return first_term - np.exp(candidate_epsilon) * second_term - 1e-6

    return optimize.brentq(compute_excess_delta, 0, 100)


@pytest.fixture
def sampler_settings(monkeypatch):
    """Buffer the real noise sampler for speed, and return settings that scale its noise."""
    buffers = defaultdict(lambda: np.empty(0, int))
    settings = {"std_factor": 1}

    def sample_from_buffer(prg, noise_std, count):
        if len(buffers[noise_std]) < count:
            scaled_std = round(noise_std * settings["std_factor"])
            buffers[noise_std] = sample_discrete_gaussian(prg, scaled_std, 30_000)
        samples, buffers[noise_std] = np.split(buffers[noise_std], [count])
        return samples

    monkeypatch.setattr(noise, "sample_discrete_gaussian", sample_from_buffer)
    return settings


@pytest.mark.parametrize(("epsilon", "run_count"), [(1, 2000), (8, 1000)])
def test_an_audit_finds_no_epsilon_above_the_claim(sampler_settings, epsilon, run_count):
    assert estimate_epsilon_lower_bound(epsilon, run_count) <= epsilon


def test_an_audit_detects_halved_noise(sampler_settings):
    sampler_settings["std_factor"] = 0.5
    assert estimate_epsilon_lower_bound(8, 500) > 8
