"""Tests of the published methods against their papers and brute-force references."""

from itertools import permutations

import numpy as np
import pytest
from scipy.optimize import lsq_linear
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import suel
from suel.datasets import Scenario, make_scores
from suel.methods.interface import run_method
from suel.methods.latent.factors import fit_rank_one
from suel.methods.latent.groups import compute_quartet_similarity, find_groups
from suel.methods.published import cqo
from support.fitting import make_method_input


def make_random_population(seed):
    """Return a one-row sample, with true parameters, of a random scenario of 3 to 6 groups."""
    rng = np.random.default_rng(seed)
    group_count = rng.integers(3, 7)
    means, stds = -rng.uniform(1, 5, group_count), rng.uniform(2, 6, group_count)
    scenario = Scenario(means, stds, rng.integers(2, 7, group_count), (0.1, 0.6))
    return make_scores(scenario, 1, seed=seed)


POPULATIONS = [make_scores(1, 1), make_scores(2, 1), *map(make_random_population, range(4))]


def make_exact_input(correlation, **options):
    """Return a `MethodInput` with so many rows that `correlation` has no sampling error."""
    return make_method_input(correlation, 10**9, **options)


@pytest.mark.parametrize("predictor_count", [3, 4, 5, 9])
def test_quartets_match_brute_force(predictor_count):
    correlation = np.corrcoef(
        np.random.default_rng(predictor_count).standard_normal((predictor_count, 12))
    )
    expected = np.zeros((predictor_count, predictor_count))
    for i, j, k, m in permutations(range(predictor_count), 4):
        expected[i, j] += np.linalg.det(
            [[correlation[i, j], correlation[i, m]], [correlation[k, j], correlation[k, m]]]
        )
    np.testing.assert_allclose(compute_quartet_similarity(correlation), expected, atol=1e-12)


@pytest.mark.parametrize("method", ["mf", "cqo", "eigen"])
@pytest.mark.parametrize("population", POPULATIONS)
def test_population_correlations_give_the_true_groups_and_v(method, population):
    signs = np.where(np.arange(len(population.groups)) % 5 == 1, -1, 1)
    result = run_method(method, make_exact_input(population.correlation * np.outer(signs, signs)))
    assert adjusted_rand_score(result.groups, population.groups) == 1
    np.testing.assert_allclose(result.reliability, signs * population.reliability, atol=1e-3)
    weights = population.reliability if method == "eigen" else population.weights
    np.testing.assert_allclose(result.weights, signs * weights, atol=3e-3)


@pytest.mark.parametrize("method", ["mf", "cqo"])
def test_two_groups_reproduce_the_between_group_correlations(method):
    population = make_scores(3, 1)
    result = run_method(method, make_exact_input(population.correlation))
    v = result.reliability
    is_between = population.groups[:, None] != population.groups
    assert adjusted_rand_score(result.groups, population.groups) == 1
    np.testing.assert_allclose(
        np.outer(v, v)[is_between], population.correlation[is_between], atol=1e-4
    )


@pytest.mark.parametrize("population", POPULATIONS)
def test_spectral_clustering_finds_the_true_groups(population):
    result = find_groups(make_exact_input(population.correlation, clustering="spectral"))
    assert adjusted_rand_score(result, population.groups) == 1


@pytest.mark.parametrize("clustering", ["hierarchical", "spectral"])
@pytest.mark.parametrize("group_count", [1, 2, 4, 7, 27])
def test_a_fixed_number_of_groups_is_kept(clustering, group_count):
    model = suel.fit(make_scores(2).scores, "mf", groups=group_count, clustering=clustering)
    assert len(set(model.groups.values())) == group_count


@pytest.mark.parametrize("method", ["mf", "cqo", "eigen"])
def test_one_group_and_m_groups_give_the_same_weights(method):
    scores = make_scores(1, 4000).scores
    one_group, singletons = (
        suel.fit(scores, method, groups=group_count).weights for group_count in (1, 8)
    )
    assert one_group == pytest.approx(singletons, abs=1e-3)


def test_cqo_normal_equations_match_the_full_system():
    sample = make_scores(2, 400)
    correlation = np.corrcoef(sample.scores.T)
    groups = sample.groups
    predictor_count = len(groups)
    pairs = np.column_stack(np.triu_indices(predictor_count, 1))
    design = np.zeros((len(pairs), predictor_count + 4))
    for row, (i, j) in zip(design, pairs, strict=True):
        row[[i, j]] = 1
        row[predictor_count + groups[[i, j]]] = groups[i] != groups[j]
    measured = np.abs(correlation[tuple(pairs.T)])
    root_weights = measured / np.maximum(1 - measured**2, cqo.MIN_UNEXPLAINED_VARIANCE)
    g = lsq_linear(
        design * root_weights[:, None], np.log(measured) * root_weights, (-np.inf, 0), "bvls"
    ).x
    result = cqo.estimate_reliability_magnitudes(
        correlation, np.full((predictor_count, predictor_count), 400), groups
    )
    np.testing.assert_allclose(
        result, np.exp(g[:predictor_count] + g[predictor_count + groups]), atol=1e-5
    )


@pytest.mark.parametrize("seed", range(5))
def test_rank_one_completes_a_matrix_from_some_of_its_entries(seed):
    rng = np.random.default_rng(seed)
    u = rng.uniform(0.2, 0.9, 12) * rng.choice([-1, 1], 12)
    is_observed = np.triu(rng.random((12, 12)), 1) > 0.3
    is_observed |= is_observed.T
    result = fit_rank_one(np.where(is_observed, np.outer(u, u), 5.0), is_observed)
    np.testing.assert_allclose(np.outer(result, result), np.outer(u, u), atol=1e-4)


@pytest.mark.parametrize("method", ["mf", "cqo"])
@pytest.mark.parametrize(("scenario", "published"), [(1, 0.92), (2, 0.93), (3, 0.80)])
def test_mean_roc_auc_matches_table_2(method, scenario, published):
    samples = [make_scores(scenario, seed=[scenario, 400, seed]) for seed in range(15)]
    roc_aucs = [
        roc_auc_score(s.labels, suel.fit(s.scores, method).score(s.scores)) for s in samples
    ]
    assert np.mean(roc_aucs) == pytest.approx(published, abs=0.03)


@pytest.mark.parametrize("scenario", [1, 2, 3])
def test_a_large_sample_matches_its_stated_population(scenario):
    sample = make_scores(scenario, 50_000)
    measured = np.corrcoef(np.c_[sample.scores, sample.labels].T)
    np.testing.assert_allclose(measured[:-1, :-1], sample.correlation, atol=0.02)
    np.testing.assert_allclose(measured[-1, :-1], sample.reliability, atol=0.02)
