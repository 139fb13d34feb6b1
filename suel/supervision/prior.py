"""Defines the prior of the label model: log-odds = intercept + slope · score + residual terms.

The score is the unsupervised one. The residual terms, "departures" in docs/methods.md, are linear
in z and uncorrelated with the score. So a few labels can add to the score, but can cancel it only
by showing that its sign is wrong.
"""

from collections.abc import Callable
from math import log

import numpy as np

from suel.arrays import Floats
from suel.methods.auto.redundancy import compute_uniqueness

# The normal prior of the log-odds per standard deviation of the unsupervised score.
SLOPE_PRIOR_MEAN = 1.5
SLOPE_PRIOR_STD = 0.45
# Pairs of a standard deviation of the residual terms' sum, in log-odds, and its prior probability.
RESIDUAL_STD_PRIOR = ((0.3, 0.6), (0.75, 0.3), (2.0, 0.1))
# Caps the prior probability of the unsupervised sign, so that enough labels can always reverse it.
MAX_SIGN_CONFIDENCE = 1 - 1e-5


def build_coefficient_basis(weights: Floats, correlation: Floats, covariance: Floats) -> Floats:
    """Return the matrix (M, 1 + M) that maps z to the score and to one residual term per predictor.

    Column 0 is `weights`. Column 1 + i gives z_i minus its regression on the score, scaled up if
    its weight is large and down if it has near copies. The residual terms' variances sum to 1.

    Args:
        weights: (M,) unsupervised weights.
        correlation: (M, M) correlation matrix of the predictors.
        covariance: (M, M) covariance of z, with 0 for a missing score.
    """
    relative_weights = np.abs(weights) / np.abs(weights).mean()
    residual_scales = np.sqrt(compute_uniqueness(correlation) * (1 + relative_weights))
    score_covariance = covariance @ weights
    slopes_on_score = score_covariance / max(float(weights @ score_covariance), 1e-12)
    residual_variances = np.maximum(np.diag(covariance) - slopes_on_score * score_covariance, 0)
    total_variance = residual_scales**2 @ residual_variances
    residual_basis = (np.eye(len(weights)) - np.outer(weights, slopes_on_score)) * residual_scales
    return np.column_stack([weights, residual_basis / np.sqrt(max(total_variance, 0.01))])


def select_prior(
    compute_log_evidence: Callable[[float, float], float], sign_confidence: float
) -> tuple[float, float, float]:
    """Select the sign of the slope and the scale of the residual terms by Bayesian evidence.

    Args:
        compute_log_evidence: Maps (sign, residual std) to the labels' log marginal likelihood.
        sign_confidence: Prior probability that the unsupervised score has the right sign.

    Returns:
        The more probable sign (+1 or −1), its posterior probability, and the posterior mean of the
        residual standard deviation given that sign.
    """
    positive_prior = min(max(sign_confidence, 0.5), MAX_SIGN_CONFIDENCE)
    log_posterior = np.array(
        [
            [
                compute_log_evidence(sign, residual_std) + log(std_prior * sign_prior)
                for residual_std, std_prior in RESIDUAL_STD_PRIOR
            ]
            for sign, sign_prior in ((1, positive_prior), (-1, 1 - positive_prior))
        ]
    )
    posterior = np.exp(log_posterior - log_posterior.max())
    sign_index = int(posterior.sum(1).argmax())
    sign_probability = float(posterior[sign_index].sum() / posterior.sum())
    residual_stds = [residual_std for residual_std, _ in RESIDUAL_STD_PRIOR]
    mean_residual_std = float(np.average(residual_stds, weights=posterior[sign_index]))
    return (1.0, -1.0)[sign_index], sign_probability, mean_residual_std
