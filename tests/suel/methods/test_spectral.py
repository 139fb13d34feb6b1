"""Tests of Jaffe and Nadler's spectral method."""

from itertools import combinations, product

import numpy as np
import pytest

import suel
from suel.binary.fitting import fit_moments
from suel.datasets import make_votes
from suel.methods.options import FitOptions
from suel.methods.spectral import votes
from suel.statistics.moments import Moments
from suel.tables.table import Table


def make_table(values):
    """Return `values` (N, M) as a table with columns x0, x1, …."""
    return Table.from_array([f"x{j}" for j in range(values.shape[1])], values)


def estimate_parameters(values):
    """Return the tensor and likelihood imbalances, sensitivities and specificities of `values`."""
    table = make_table(values)
    mean, v = votes.estimate_vote_moments(table)
    b = votes.estimate_likelihood_imbalance(table, mean, v)
    return votes.estimate_tensor_imbalance(table, mean, v), b, *votes.compute_vote_rates(mean, v, b)


@pytest.mark.parametrize("imbalance", [-0.5, 0, 0.25])
def test_a_population_in_exact_proportions_gives_the_true_rates(imbalance):
    sensitivity, specificity = np.array([6, 7, 5, 6]) / 8, np.array([7, 5, 6, 4]) / 8
    patterns = np.array(list(product([1.0, -1.0], repeat=4)))
    probability = (1 + imbalance) / 2 * np.where(patterns > 0, sensitivity, 1 - sensitivity).prod(1)
    probability += (
        (1 - imbalance) / 2 * np.where(patterns > 0, 1 - specificity, specificity).prod(1)
    )
    estimates = estimate_parameters(
        np.repeat(patterns, (probability * 8**5).round().astype(int), 0)
    )
    for value, expected in zip(
        estimates, (imbalance, imbalance, sensitivity, specificity), strict=True
    ):
        np.testing.assert_allclose(value, expected, atol=2e-4)


def test_tensor_method_matches_the_explicit_tensor():
    vote_matrix = make_votes(6, 2000, abstention=0.3).votes
    mean, v = votes.estimate_vote_moments(make_table(vote_matrix))
    numerator = denominator = 0
    for triple in map(list, combinations(range(6), 3)):
        third = (vote_matrix - mean)[:, triple].prod(1)
        numerator += np.nansum(third) * v[triple].prod()
        denominator += (~np.isnan(third)).sum() * v[triple].prod() ** 2
    b = votes.estimate_tensor_imbalance(make_table(vote_matrix), mean, v)
    assert -2 * b / np.sqrt(1 - b**2) == pytest.approx(numerator / denominator)


def test_mean_square_errors_fall_as_one_over_n():
    rates = {"sensitivity": np.linspace(0.6, 0.85, 8), "specificity": np.linspace(0.8, 0.6, 8)}
    expected = (0.3, 0.3, *rates.values())
    row_counts = [500, 8000]
    errors = []
    for row_count in row_counts:
        draws = [
            estimate_parameters(make_votes(8, row_count, seed=seed, **rates).votes)
            for seed in range(40)
        ]
        errors.append([np.mean([(d[k] - expected[k]) ** 2 for d in draws]) for k in range(4)])
    np.testing.assert_allclose(np.polyfit(np.log(row_counts), np.log(errors), 1)[0], -1, atol=0.25)


@pytest.mark.parametrize("abstention", [0, 0.4])
def test_score_is_the_log_likelihood_ratio_of_the_votes_cast(abstention):
    vote_matrix = make_votes(7, 3000, abstention=abstention).votes
    model = suel.fit((vote_matrix + 1) / 2, "spectral")
    sensitivity, specificity = (
        np.array([*r.values()]) for r in (model.votes.sensitivity, model.votes.specificity)
    )
    log_ratio = (vote_matrix > 0) @ np.log(sensitivity / (1 - specificity)) + (
        vote_matrix < 0
    ) @ np.log((1 - sensitivity) / specificity)
    scores = np.nan_to_num(model.score((vote_matrix + 1) / 2))
    np.testing.assert_allclose(scores / scores.std(), log_ratio / log_ratio.std(), atol=1e-9)


def test_reversed_voters_and_copies_get_their_own_rates():
    sample = make_votes(8, 40_000, abstention=0.2, seed=3)
    model = suel.fit(np.c_[sample.votes, -sample.votes[:, 2]], "spectral")
    expected = [*sample.sensitivity, 1 - sample.sensitivity[2]]
    np.testing.assert_allclose([*model.votes.sensitivity.values()], expected, atol=0.03)
    assert suel.Model.from_json(model.to_json()).votes == model.votes


def test_prevalence_fixes_the_imbalance_and_delta_bounds_it():
    vote_matrix = make_votes(9, 5000, imbalance=0.8, sensitivity=0.8, specificity=0.8).votes
    assert suel.fit(vote_matrix, "spectral", prevalence=0.85).votes.imbalance == pytest.approx(0.7)
    bounded = suel.fit(vote_matrix, "spectral", delta=0.4).votes
    assert (bounded.tensor_imbalance, bounded.imbalance) == pytest.approx((0.6, 0.6), abs=1e-3)


def test_graded_scores_are_named_in_a_warning():
    vote_matrix = make_votes(5, 500).votes
    vote_matrix[:, 3] += np.random.default_rng(0).normal(0, 0.3, 500)
    assert any("split 'x3' at" in warning for warning in suel.fit(vote_matrix, "spectral").warnings)


def test_moments_without_rows_are_rejected():
    moments = Moments.from_array(("a", "b", "c"), make_votes(3).votes)
    with pytest.raises(suel.InputError, match="votes themselves"):
        fit_moments(moments, FitOptions(method="spectral"))
