"""Fits Bayesian logistic regression by Laplace's approximation.

Shapes use n rows, M predictors and P coefficients.
"""

from dataclasses import dataclass
from math import log, sqrt

import numpy as np

from suel.arrays import Floats
from suel.supervision.prior import SLOPE_PRIOR_MEAN, SLOPE_PRIOR_STD

INTERCEPT_PRIOR_MEAN = -1.0
INTERCEPT_PRIOR_STD = 3.0
# Each row's z is scaled down to at most this root mean square, so that no outlier dominates.
ROW_RMS_BOUND = 2.0
# Beyond this many labels, the bound grows with the square root of their number.
FIXED_BOUND_LABEL_COUNT = 200
MAX_NEWTON_STEPS = 50
# Newton's method stops when gradient · step, in log-posterior units, falls to this.
TOLERANCE = 1e-9
MODERATION_ROUNDS = 3


@dataclass(frozen=True)
class LaplacePosterior:
    """Holds the normal approximation to the posterior of the coefficients.

    Attributes:
        mode: (P,) the maximum a posteriori coefficients.
        precision: (P, P) the negative Hessian of the log posterior at the mode.
        log_evidence: The approximate log marginal likelihood of the labels.
    """

    mode: Floats
    precision: Floats
    log_evidence: float


def build_design_matrix(z: Floats, basis: Floats, label_count: int) -> Floats:
    """Return the design matrix (n, P): a column of ones, then `z @ basis` with outliers clipped.

    Args:
        z: (n, M) standardised scores, with 0 for a missing score.
        basis: (M, P − 1) from `build_coefficient_basis`.
        label_count: The number of labels. With more, each row's root mean square is clipped less.
    """
    rms_bound = ROW_RMS_BOUND * sqrt(max(label_count / FIXED_BOUND_LABEL_COUNT, 1))
    row_rms = np.sqrt((z * z).mean(1, keepdims=True))
    clip_factors = rms_bound / np.maximum(row_rms, rms_bound)
    return np.column_stack([np.ones(len(z)), (z * clip_factors) @ basis])


def build_coefficient_prior(
    coefficient_count: int, sign: float, residual_std: float
) -> tuple[Floats, Floats]:
    """Return the means and standard deviations, each (P,), of the coefficients' normal priors.

    The P = `coefficient_count` coefficients are the intercept, the score's slope, whose mean has
    the given `sign`, and the residual terms, which have mean 0 and `residual_std`.
    """
    residual_count = coefficient_count - 2
    prior_mean = np.r_[INTERCEPT_PRIOR_MEAN, sign * SLOPE_PRIOR_MEAN, np.zeros(residual_count)]
    prior_std = np.r_[INTERCEPT_PRIOR_STD, SLOPE_PRIOR_STD, np.full(residual_count, residual_std)]
    return prior_mean, prior_std


def fit_laplace_posterior(
    design: Floats,
    positive_counts: Floats,
    prior_mean: Floats,
    prior_std: Floats,
    start: Floats,
    trial_counts: Floats | float = 1,
) -> LaplacePosterior:
    """Fit a binomial logistic regression with independent normal priors, by damped Newton steps.

    Args:
        design: (n, P) design matrix.
        positive_counts: (n,) positives in each design row: its 0 or 1 label, for a single trial.
        prior_mean: (P,) prior means of the coefficients.
        prior_std: (P,) prior standard deviations.
        start: (P,) initial coefficients.
        trial_counts: (n,) or scalar number of observations in each design row.

    Returns:
        The posterior mode, the precision there, and the log evidence.
    """

    def compute_log_posterior(coefficients: Floats) -> float:
        """Return the log likelihood plus the log prior of `coefficients`, up to a constant."""
        log_odds = design @ coefficients
        penalty = (((coefficients - prior_mean) / prior_std) ** 2).sum() / 2
        log_normalizer = (trial_counts * np.logaddexp(0, log_odds)).sum()
        return float(positive_counts @ log_odds - log_normalizer - penalty)

    coefficients = start
    log_posterior = compute_log_posterior(start)
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = expit(design @ coefficients)
        expected_counts = trial_counts * probabilities
        penalty_gradient = (coefficients - prior_mean) / prior_std**2
        gradient = design.T @ (positive_counts - expected_counts) - penalty_gradient
        weighted_design = design * np.sqrt(expected_counts * (1 - probabilities))[:, np.newaxis]
        precision = weighted_design.T @ weighted_design + np.diag(prior_std**-2)
        step = np.linalg.solve(precision, gradient)
        # Halve the step until it does not lower the log posterior, or becomes negligible.
        while (
            gradient @ step > TOLERANCE
            and compute_log_posterior(coefficients + step) < log_posterior
        ):
            step /= 2
        if gradient @ step <= TOLERANCE:
            break
        coefficients = coefficients + step
        log_posterior = compute_log_posterior(coefficients)
    log_evidence = log_posterior - np.linalg.slogdet(precision)[1] / 2 - np.log(prior_std).sum()
    return LaplacePosterior(coefficients, precision, float(log_evidence))


def fit_moderated_posterior(
    design: Floats, labels: Floats, prior_mean: Floats, prior_std: Floats, start: Floats
) -> LaplacePosterior:
    """Fit a logistic regression whose probabilities match `labels` when averaged over its draws.

    Averaging over draws about the plain mode pulls probabilities toward 0.5. To compensate, the fit
    is repeated with each row of `design` (n, P) scaled by its moderation factor. The arguments are
    those of `fit_laplace_posterior`.
    """
    posterior = fit_laplace_posterior(design, labels, prior_mean, prior_std, start)
    for _ in range(MODERATION_ROUNDS):
        log_odds_variance = np.vecdot(np.linalg.solve(posterior.precision, design.T).T, design)
        moderated_design = design * compute_moderation_factor(log_odds_variance)[:, np.newaxis]
        posterior = fit_laplace_posterior(
            moderated_design, labels, prior_mean, prior_std, posterior.mode
        )
    return posterior


def compute_moderation_factor(log_odds_variance: Floats) -> Floats:
    """Return MacKay's κ = 1 / √(1 + π s² / 8) for each variance s² of normal log-odds a.

    It gives the mean probability: E[expit(a)] ≈ expit(κ E[a]).
    """
    return 1 / np.sqrt(1 + np.pi / 8 * log_odds_variance)


# These two are not taken from SciPy, so that fitting and scoring do not have to import it.
def logit(probability: float) -> float:
    """Return the log-odds ln(p / (1 − p)) of a `probability` p in (0, 1)."""
    return log(probability / (1 - probability))


def expit(log_odds: Floats) -> Floats:
    """Return the probabilities 1 / (1 + exp(−`log_odds`)), elementwise and without overflow."""
    numerator = np.exp(np.minimum(log_odds, 0))
    probabilities: Floats = numerator / (1 + np.exp(-np.abs(log_odds)))
    return probabilities
