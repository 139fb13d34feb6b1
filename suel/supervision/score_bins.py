"""Estimates performance and calibration from a study's pooled label counts in bins of the score.

Counts have shape (…, 2, B): the negatives, then the positives, in each of B score bins.
"""

from dataclasses import replace

import numpy as np

from suel.arrays import Floats
from suel.supervision.logistic import (
    INTERCEPT_PRIOR_MEAN,
    INTERCEPT_PRIOR_STD,
    expit,
    fit_laplace_posterior,
    logit,
)
from suel.uncertainty.intervals import create_seeded_rng
from suel.uncertainty.outcomes import OUTCOME_DRAW_COUNT, OutcomeDraws
from suel.uncertainty.performance import (
    PerformanceEstimate,
    compute_calibration_bins,
    summarize_performance,
)

# The B − 1 edges between the bins, and the score that represents each bin.
SCORE_BIN_EDGES = np.array(
    [-1.5, -1.1, -0.8, -0.55, -0.3, -0.1, 0.1, 0.35, 0.65, 1.0, 1.4, 2.0, 3.0]
)
SCORE_BIN_CENTERS = np.r_[-1.8, (SCORE_BIN_EDGES[1:] + SCORE_BIN_EDGES[:-1]) / 2, 3.8]
# Each bin is split into this many subbins, so that its rows do not all tie.
SUBBIN_COUNT = 4
# The prior standard deviation of the log-odds per unit of score.
CALIBRATION_SLOPE_STD = 5.0
# Widens the intervals, because the optimism correction is itself an estimate.
INTERVAL_SCALE = 1.2
PERFORMANCE_BASIS = (
    "pooled counts by band of the score and by label, less what fitting to them added"
)


def estimate_binned_performance(
    previous: PerformanceEstimate, counts: Floats, noise_std: float, prevalence: float
) -> tuple[PerformanceEstimate, tuple[float, float]]:
    """Estimate the score's performance and calibration from noisy label counts by score bin.

    Args:
        previous: The estimate from the class means. Its label counts, `versus` and `optimism` stay.
        counts: (2, B) pooled negatives and positives. Noise may have made some negative.
        noise_std: Standard deviation of the privacy noise in each count, or 0.
        prevalence: The fraction of positives in the population.

    Returns:
        The new estimate, and (intercept, slope) of the log-odds as a line in the score.
    """
    nonnegative_counts = _project_to_nonnegative(counts)
    negatives, positives = _remove_optimism(nonnegative_counts, previous.optimism)
    intercept, slope = _fit_calibration_line(negatives, positives)
    probabilities = expit(intercept + slope * SCORE_BIN_CENTERS)
    calibration_bins = compute_calibration_bins(probabilities, positives, negatives)
    intercept += logit(prevalence) - logit(positives.sum() / (positives + negatives).sum())

    subbin_scores = _compute_subbin_scores()
    scores = subbin_scores.ravel()
    # Within a bin, positives are denser in the higher subbins, as the fitted slope implies.
    positive_weights = expit(slope * (subbin_scores - subbin_scores.mean(1, keepdims=True)))

    def build_outcomes(count_draws: Floats) -> OutcomeDraws:
        """Return the outcomes by subbin, corrected for optimism, of `count_draws` (draws, 2, B)."""
        negative_draws, positive_draws = _remove_optimism(count_draws, previous.optimism)
        return OutcomeDraws(
            _split_into_subbins(positive_draws, positive_weights, prevalence),
            _split_into_subbins(negative_draws, 1 - positive_weights, 1 - prevalence),
            INTERVAL_SCALE,
        )

    count_draws = _draw_counts(counts, nonnegative_counts, noise_std)
    # The ROC-AUC uses counts below 0 as they are. Projecting them would bias it downward.
    roc_auc, _ = build_outcomes(count_draws).compute_aucs(scores)
    outcomes = build_outcomes(_project_to_nonnegative(count_draws))
    _, prc_auc = outcomes.compute_aucs(scores)
    template = replace(previous, basis=PERFORMANCE_BASIS, calibration=calibration_bins)
    aucs = (roc_auc.clip(0, 1), prc_auc)
    performance = summarize_performance(outcomes, scores, aucs, {}, template)
    return performance, (float(intercept), float(slope))


def _draw_counts(counts: Floats, nonnegative_counts: Floats, noise_std: float) -> Floats:
    """Return `counts` (2, B), then OUTCOME_DRAW_COUNT perturbed copies, stacked on a new axis 0.

    Each copy adds a Bayesian bootstrap's sampling error, for `nonnegative_counts` (2, B) rows, and
    Gaussian noise with `noise_std`.
    """
    rng = create_seeded_rng()
    shape = (OUTCOME_DRAW_COUNT, *counts.shape)
    sampling_errors = rng.standard_gamma(nonnegative_counts + 0.01, shape) - nonnegative_counts
    errors = sampling_errors + noise_std * rng.standard_normal(shape)
    return np.vstack([[counts], counts + errors])


def _fit_calibration_line(negatives: Floats, positives: Floats) -> Floats:
    """Return [intercept, slope] of a logistic regression of the counts (B,) on the bin centers."""
    prior_mean = np.array([INTERCEPT_PRIOR_MEAN, 0])
    prior_std = np.array([INTERCEPT_PRIOR_STD, CALIBRATION_SLOPE_STD])
    design = np.column_stack([np.ones(len(SCORE_BIN_CENTERS)), SCORE_BIN_CENTERS])
    posterior = fit_laplace_posterior(
        design, positives, prior_mean, prior_std, prior_mean, trial_counts=positives + negatives
    )
    return posterior.mode


def _compute_subbin_scores() -> Floats:
    """Return the lower edges (B, SUBBIN_COUNT) of equal-width subbins of every score bin.

    The two unbounded bins are taken to be symmetric about their centers.
    """
    lowest_edge = 2 * SCORE_BIN_CENTERS[0] - SCORE_BIN_EDGES[0]
    highest_edge = 2 * SCORE_BIN_CENTERS[-1] - SCORE_BIN_EDGES[-1]
    edges = np.r_[lowest_edge, SCORE_BIN_EDGES, highest_edge]
    offsets = np.diff(edges)[:, np.newaxis] * np.arange(SUBBIN_COUNT) / SUBBIN_COUNT
    scores: Floats = edges[:-1, np.newaxis] + offsets
    return scores


def _remove_optimism(counts: Floats, optimism: float) -> tuple[Floats, Floats]:
    """Return the negatives and the positives (…, B) of `counts`, corrected for overfitting.

    The fraction `optimism` of the positives is redistributed over the bins as the negatives are,
    which lowers the ROC-AUC's excess over 0.5 by that fraction.
    """
    negatives = counts[..., 0, :]
    positives = counts[..., 1, :]
    odds = positives.sum(-1, keepdims=True) / negatives.sum(-1, keepdims=True)
    return negatives, positives + optimism * (negatives * odds - positives)


def _project_to_nonnegative(counts: Floats) -> Floats:
    """Return the nearest non-negative `counts` with the same sums, at least 1, on the last axis.

    This is the Euclidean projection onto a simplex.
    """
    descending = -np.sort(-counts)
    totals = np.maximum(counts.sum(-1, keepdims=True), 1)
    shifts = (descending.cumsum(-1) - totals) / np.arange(1, counts.shape[-1] + 1)
    projected: Floats = np.maximum(counts - shifts.max(-1, keepdims=True), 0)
    return projected


def _split_into_subbins(counts: Floats, subbin_weights: Floats, total: float) -> Floats:
    """Divide `counts` (draws, B) among S subbins per bin, in proportion to `subbin_weights` (B, S).

    Returns:
        (draws, B · S) the subbins' counts, rescaled so that each draw sums to `total`.
    """
    subbin_counts = counts[..., np.newaxis] * subbin_weights / subbin_weights.sum(1, keepdims=True)
    flat_counts = subbin_counts.reshape(len(counts), -1)
    rescaled_counts: Floats = total * flat_counts / flat_counts.sum(1, keepdims=True)
    return rescaled_counts
