"""Simulated data from the SUEL paper and from Jaffe and Nadler, with the true parameters."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from suel.arrays import Floats, Ints
from suel.errors import InputError

type Seed = int | np.random.Generator | list[int]


@dataclass(frozen=True)
class Scenario:
    """K latent variables, each normal within a class and with an overall mean of 0.

    Attributes:
        negative_means: (K,) mean of each latent variable in class 0.
        standard_deviations: (K,) its standard deviation within either class.
        group_sizes: (K,) number of predictors that load on it.
        loadings: The range from which each predictor's loading is drawn uniformly.
        prevalence: Fraction of the rows in class 1.
    """

    negative_means: tuple[float, ...]
    standard_deviations: tuple[float, ...]
    group_sizes: tuple[int, ...]
    loadings: tuple[float, float]
    prevalence: float = 0.8


# The SUEL paper's Table 1. It omits the loadings, and these ranges approximately reproduce its
# ground-truth ROC-AUC.
SCENARIOS = {
    1: Scenario((-5, -1, -5.2, -1.04) * 2, tuple(range(4, 12)), (1,) * 8, (0.5, 1.5)),
    2: Scenario((-5, -1, -5.2, -1.04), (6, 6, 3, 3), (9, 6, 7, 5), (0.1, 0.5)),
    3: Scenario((-5, -1), (5, 2), (20, 2), (0.1, 0.5)),
}


@dataclass(frozen=True)
class ScoreSample:
    """A sample of N rows and M predictors from the SUEL model, with its population parameters.

    Attributes:
        scores: (N, M) loading × latent variable + standard normal noise.
        labels: (N,) 1 or 0.
        groups: (M,) index of each predictor's latent variable, from 0.
        reliability: (M,) correlation v of each score with the label.
        correlation: (M, M) correlation R of the scores.
        weights: (M,) weights v / (1 − v²) on standardised scores, from the paper's Property 2.
        optimal_weights: (M,) Bayes-optimal weights R⁻¹v on standardised scores.
    """

    scores: Floats
    labels: Ints
    groups: Ints
    reliability: Floats
    correlation: Floats
    weights: Floats
    optimal_weights: Floats


@dataclass(frozen=True)
class VoteSample:
    """A sample of N rows from M conditionally independent voters, with their true rates.

    Attributes:
        votes: (N, M) +1, −1, or NaN for an abstention.
        labels: (N,) 1 or 0.
        sensitivity: (M,) probability of a vote of +1 in class 1.
        specificity: (M,) probability of a vote of −1 in class 0.
        imbalance: P(label = 1) − P(label = 0).
    """

    votes: Floats
    labels: Ints
    sensitivity: Floats
    specificity: Floats
    imbalance: float


def make_scores(scenario: int | Scenario = 2, rows: int = 400, *, seed: Seed = 0) -> ScoreSample:
    """Draw `rows` rows of scores from the SUEL paper's `scenario` 1, 2 or 3, or from a Scenario."""
    if not isinstance(scenario, Scenario):
        if scenario not in SCENARIOS:
            raise InputError(f"There is no scenario {scenario!r}. Choose 1, 2 or 3.")
        scenario = SCENARIOS[scenario]
    rng = np.random.default_rng(seed)
    prevalence = scenario.prevalence
    negative_means = np.array(scenario.negative_means)
    latent_std = np.array(scenario.standard_deviations)
    # The difference between the class means that gives each latent variable an overall mean of 0.
    mean_differences = -negative_means / prevalence
    group_count = len(negative_means)
    groups = np.repeat(np.arange(group_count), scenario.group_sizes)
    predictor_count = len(groups)

    labels = (rng.random(rows) < prevalence).astype(np.int64)
    latent_means = negative_means + np.outer(labels, mean_differences)
    latent = latent_means + latent_std * rng.standard_normal((rows, group_count))
    loadings = rng.uniform(*scenario.loadings, predictor_count)
    scores = latent[:, groups] * loadings + rng.standard_normal((rows, predictor_count))

    signal_std = loadings * mean_differences[groups] * np.sqrt(prevalence * (1 - prevalence))
    group_error_std = loadings * latent_std[groups]
    is_same_group = groups[:, np.newaxis] == groups
    group_covariance = is_same_group * np.outer(group_error_std, group_error_std)
    covariance = np.outer(signal_std, signal_std) + group_covariance + np.eye(predictor_count)
    score_std = np.sqrt(np.diag(covariance))
    reliability = signal_std / score_std
    correlation = covariance / np.outer(score_std, score_std)
    return ScoreSample(
        scores=scores,
        labels=labels,
        groups=groups,
        reliability=reliability,
        correlation=correlation,
        weights=reliability / (1 - reliability**2),
        optimal_weights=np.linalg.solve(correlation, reliability).astype(np.float64),
    )


def make_votes(
    voters: int = 10,
    rows: int = 1000,
    *,
    imbalance: float = 0.3,
    sensitivity: ArrayLike | None = None,
    specificity: ArrayLike | None = None,
    abstention: float = 0.0,
    seed: Seed = 0,
) -> VoteSample:
    """Draw binary votes that are independent given the label, as in Jaffe and Nadler.

    Args:
        voters: Number of predictors.
        rows: Number of rows.
        imbalance: P(label = 1) − P(label = 0).
        sensitivity: One rate for all voters, or one for each. Drawn from 0.5 to 0.8 by default.
        specificity: As for `sensitivity`.
        abstention: Probability that a vote is missing.
        seed: Seed of the random generator.
    """
    rng = np.random.default_rng(seed)
    sensitivities, specificities = (
        rng.uniform(0.5, 0.8, voters) if rate is None else np.array(rate, dtype=np.float64, ndmin=1)
        for rate in (sensitivity, specificity)
    )
    if not {len(sensitivities), len(specificities)} <= {1, voters}:
        raise InputError(
            f"Give one sensitivity and specificity, or one for each of {voters} voters."
        )
    rates = (*sensitivities, *specificities, abstention, abs(imbalance))
    if not all(0 <= rate <= 1 for rate in rates):
        raise InputError("Give rates between 0 and 1, and an imbalance between -1 and 1.")
    sensitivities = np.full(voters, sensitivities)
    specificities = np.full(voters, specificities)
    labels = (rng.random(rows) < (1 + imbalance) / 2).astype(np.int64)
    positive_rates = np.where(labels[:, np.newaxis], sensitivities, 1 - specificities)
    is_positive = rng.random((rows, voters)) < positive_rates
    votes = np.where(rng.random(is_positive.shape) < abstention, np.nan, 2.0 * is_positive - 1)
    return VoteSample(votes, labels, sensitivities, specificities, imbalance)
