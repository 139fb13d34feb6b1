"""Rescaling that makes combined scores comparable between rows with different missing values.

With z = 0 for each missing value, a row with few predictors scores near the mean whatever their
values. If the predictors follow one common factor, the expected complete score is the partial sum
times a scale that depends only on which predictors are present.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from suel.arrays import Bools, Floats

# By predictor name: |weight · loading|, and weight² times the residual variance.
FactorContributions = Mapping[str, tuple[float, float]]
# Large, because a study's correlations are noisy, and only the weights are corrected for that.
RIDGE_PENALTY = 5.0


def compute_factor_contributions(weights: Floats, correlation: Floats) -> Floats:
    """Return each predictor's contribution to the combined score's signal and residual variance.

    The combined score serves as the common factor, so loading ρ_i is the correlation of z_i with
    that score.

    Args:
        weights: (M,) coefficients w of z.
        correlation: (M, M) correlation matrix of z.

    Returns:
        (M, 2) array with rows (|w_i ρ_i|, w_i² (1 − ρ_i²)).
    """
    score_covariance = correlation @ weights
    score_std = max(float(weights @ score_covariance), 1e-12) ** 0.5
    loadings = np.clip(score_covariance / score_std, -0.95, 0.95)
    return np.column_stack([np.abs(weights * loadings), weights**2 * (1 - loadings**2)])


def stack_factor_contributions(
    contributions: FactorContributions, names: Sequence[str]
) -> Floats | None:
    """Return the `contributions` of `names` as a (len(names), 2) array, or None if it is empty."""
    if not contributions:
        return None
    return np.array([contributions[name] for name in names]).reshape(-1, 2)


def compute_missing_value_scale(present: Bools | Floats, contributions: Floats | None) -> Floats:
    """Return the (N,) multipliers that turn partial weighted sums into expected complete scores.

    The multiplier is A / (A² + U), relative to its value for a complete row, where A and U are
    the sums of the two columns of `contributions` over the row's present predictors.

    Args:
        present: (N, M) mask of the present scores, or fractional presence from 0 to 1.
        contributions: (M, 2) result of `compute_factor_contributions`, or None for all ones.
    """
    if contributions is None:
        return np.ones(len(present))
    # Unlike a matrix product, vecdot sums every row in the same order, so equal rows tie exactly.
    signal, residual_variance = (np.vecdot(present, column) for column in contributions.T.copy())
    scale: Floats = _compute_slope(signal, residual_variance) / _compute_slope(
        *contributions.sum(0)
    )
    return scale


def compute_subset_weights(weights: Floats, correlation: Floats, subset_mask: Bools) -> Floats:
    """Return weights with which a subset of the predictors best predicts the complete score.

    This is a ridge regression that shrinks toward the subset's original weights. The result is
    then scaled up if the complete score's regression slope on it exceeds 1.

    Args:
        weights: (M,) coefficients of the complete score.
        correlation: (M, M) correlation matrix of z.
        subset_mask: (M,) mask that selects S predictors.

    Returns:
        (S,) coefficients for the selected predictors.
    """
    subset_correlation = correlation[np.ix_(subset_mask, subset_mask)]
    score_covariance = correlation[subset_mask] @ weights
    unexplained_covariance = score_covariance - subset_correlation @ weights[subset_mask]
    penalised = subset_correlation + RIDGE_PENALTY * np.eye(len(subset_correlation))
    adjusted: Floats = weights[subset_mask] + np.linalg.solve(penalised, unexplained_covariance)
    variance = max(float(adjusted @ subset_correlation @ adjusted), 1e-12)
    return adjusted * max(float(adjusted @ score_covariance) / variance, 1.0)


def _compute_slope(signal: Floats, residual_variance: Floats) -> Floats:
    """Return the regression slope of a unit-variance factor f on `signal` · f + residual."""
    return (signal + 1e-12) / (signal**2 + residual_variance + 1e-12)
