"""Draws plausible values of the reliability v, from which its intervals are computed.

Shapes use M predictors, K latent groups and D = RELIABILITY_DRAW_COUNT draws. In the SUEL model,
v_i = b_i λ_k, where b_i is predictor i's loading on its group k, and the strength λ_k is that
group's loading on the label. c_k is the correlation of group k's composite score with the label.
"""

from dataclasses import replace

import numpy as np

from suel.arrays import Floats
from suel.methods.auto.shape import compute_two_valuedness
from suel.methods.interface import MAX_STRENGTH, MethodInput
from suel.methods.latent.strengths import STRENGTH_PRIOR_STD, GroupComposites, shrink_strengths
from suel.methods.latent.structure import LatentStructure, ZeroFilledSample
from suel.uncertainty.intervals import create_seeded_rng

RELIABILITY_DRAW_COUNT = 400
# Where the model is misspecified, shared errors look like signal. On labelled tables, the true v is
# then the estimate times a factor, plus an error with this standard deviation.
MISSPECIFICATION_STD = 0.1
# The factor's minimum and maximum rise linearly over their ranges as the signal quality does.
SIGNAL_QUALITY_RANGE = (0.15, 0.6)
MIN_FACTOR_RANGE = (0.1, 0.6)
MAX_FACTOR_RANGE = (1.0, 1.3)
# Noise in R also assigns predictors to wrong groups, so the error in v is this multiple of it.
NOISE_GAIN = 2.5
# The total number of single-group updates in each Gibbs chain.
GIBBS_STEPS = 200
# The posterior treats the groups as known, which is overconfident on small tables. In simulations,
# counting n rows as n² / (n + HALF_DISCOUNT_ROW_COUNT) corrects that.
HALF_DISCOUNT_ROW_COUNT = 150


def draw_posterior_reliability(
    sample: ZeroFilledSample, structure: LatentStructure, direction_log_odds: Floats
) -> Floats:
    """Return draws (M, D) from the posterior of v, assuming the SUEL model with known groups.

    Args:
        sample: The observed correlations and their row count.
        structure: The fitted groups, loadings and strengths.
        direction_log_odds: (M,) prior log-odds that each v is positive.
    """
    rng = create_seeded_rng()
    groups = structure.groups
    row_count = sample.row_count**2 / (sample.row_count + HALF_DISCOUNT_ROW_COUNT)
    sample = replace(sample, row_count=row_count)
    if len(structure.group_sizes) >= 3:
        structure = shrink_strengths(sample, structure, direction_log_odds)

    composites = GroupComposites.from_structure(sample, structure, direction_log_odds)
    c = _run_gibbs_sampler(composites, _initialize_chains(structure, rng), row_count, rng)
    # The composites' correlations determine c for these rows, which itself has sampling error.
    c += (1 - c**2) * rng.standard_normal(c.shape) / np.sqrt(row_count)
    strength_draws = (c / composites.factor_correlation[:, np.newaxis])[groups]

    standard_errors = _compute_loading_standard_errors(structure, row_count)[:, np.newaxis]
    loading_errors = standard_errors * rng.standard_normal(strength_draws.shape)
    loading_draws = structure.loadings[:, np.newaxis] + loading_errors
    return np.clip(loading_draws * strength_draws / np.sqrt(sample.coverage)[:, np.newaxis], -1, 1)


def draw_misspecified_reliability(method_input: MethodInput, reliability: Floats) -> Floats:
    """Return draws (M, D) of v around the estimate `reliability` (M,), for a misspecified model.

    Each draw is the estimate times a common factor, plus a model error and a sampling error. The
    factor's range and the model error were calibrated on labelled tables.
    """
    rng = create_seeded_rng()
    column_count = len(reliability)
    shape = (column_count, RELIABILITY_DRAW_COUNT)

    # Correlated predictors have correlated model errors.
    cholesky = np.linalg.cholesky(0.8 * method_input.correlation + 0.2 * np.eye(column_count))
    model_errors = MISSPECIFICATION_STD * cholesky @ rng.standard_normal(shape)

    largest_overlaps = np.sort(method_input.counts, axis=1)[:, [-min(column_count, 2)]]
    sampling_std = np.hypot(1 / np.sqrt(largest_overlaps + 1), NOISE_GAIN * method_input.noise)
    sampling_errors = rng.standard_normal(shape) * sampling_std

    signal_quality = compute_signal_quality(method_input, reliability)
    min_factor = np.interp(signal_quality, SIGNAL_QUALITY_RANGE, MIN_FACTOR_RANGE)
    max_factor = np.interp(signal_quality, SIGNAL_QUALITY_RANGE, MAX_FACTOR_RANGE)
    factors = np.linspace(min_factor, max_factor, RELIABILITY_DRAW_COUNT)
    draws: Floats = np.clip(np.outer(reliability, factors) + model_errors + sampling_errors, -1, 1)
    return draws


def compute_signal_quality(method_input: MethodInput, reliability: Floats) -> float:
    """Return the mean |v| times the mean two-valuedness, in [0, 1], with both weighted by v².

    v is `reliability` (M,). The common factor is more likely to be the label if it is strong and
    splits the rows into two modes.
    """
    weights = reliability**2 / (reliability**2).sum()
    two_valuedness = compute_two_valuedness(method_input.skewness, method_input.kurtosis)
    return float(weights @ np.abs(reliability) * (weights @ two_valuedness))


def _compute_loading_standard_errors(structure: LatentStructure, row_count: float) -> Floats:
    """Return the standard error (M,) of each loading b, or 0 for a group's only member.

    Its square is θ (θ + 1 / I) / `row_count`, where θ = 1 − b² and I is the signal-to-noise ratio
    of the group's other members.
    """
    groups = structure.groups
    noise_variance = structure.noise_variance
    others_signal_to_noise = np.maximum(
        structure.signal_to_noise[groups] - structure.loadings**2 / noise_variance, 0.05
    )
    variance = noise_variance * (noise_variance + 1 / others_signal_to_noise) / row_count
    standard_errors: Floats = np.where(structure.group_sizes[groups] > 1, np.sqrt(variance), 0.0)
    return standard_errors


def _initialize_chains(structure: LatentStructure, rng: np.random.RandomState) -> Floats:
    """Return initial strengths λ (K, D) for the Gibbs chains: the fitted `structure.strengths`.

    With fewer than three groups λ is not identifiable, so each chain starts from a random one of
    the solutions that fit equally well.
    """
    strengths = structure.strengths[:, np.newaxis]
    fractions = rng.uniform(size=RELIABILITY_DRAW_COUNT)
    if len(strengths) == 1:
        return np.sign(strengths) * fractions
    if len(strengths) == 2:
        exponents = 2 * np.stack([fractions, 1 - fractions])
        initial_strengths: Floats = np.sign(strengths) * np.abs(strengths) ** exponents
        return initial_strengths
    return np.repeat(strengths, RELIABILITY_DRAW_COUNT, axis=1)


def _run_gibbs_sampler(
    composites: GroupComposites,
    initial_strengths: Floats,
    row_count: float,
    rng: np.random.RandomState,
) -> Floats:
    """Return posterior draws (K, D) of c, each group composite's correlation with the label.

    Each column is the last state of one Gibbs chain, started from `initial_strengths` (K, D). The
    model is that composites k and l correlate by c_k c_l, measured on `row_count` rows, so c_k is
    normal given the other groups' c.
    """
    factor_correlation = composites.factor_correlation
    c = initial_strengths * factor_correlation[:, np.newaxis]
    if len(c) == 1:
        return c

    weights = 1 / (1 - (c**2).mean(1))
    weighted_correlation = row_count * np.outer(weights, weights) * composites.correlation
    weighted_square_sum = weights @ c**2
    prior_precision = (factor_correlation * STRENGTH_PRIOR_STD) ** -2
    bounds = factor_correlation * MAX_STRENGTH
    # Many groups constrain each other tightly, so their chains mix in a few sweeps.
    for _ in range(max(3, GIBBS_STEPS // len(c))):
        for k, normal_draws in enumerate(rng.standard_normal(c.shape)):
            others_square_sum = weighted_square_sum - weights[k] * c[k] ** 2
            precision = prior_precision[k] + row_count * weights[k] * others_square_sum
            prior_term = prior_precision[k] * composites.prior_mean[k]
            mean = (prior_term + weighted_correlation[k] @ c) / precision
            draws = mean + normal_draws / np.sqrt(precision)
            draws = np.maximum(draws, -bounds[k])
            c[k] = np.minimum(draws, bounds[k])
            weighted_square_sum = others_square_sum + weights[k] * c[k] ** 2
    return c
