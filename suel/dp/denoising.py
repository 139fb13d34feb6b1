"""Pure functions that estimate true values from measurements with Gaussian noise."""

import numpy as np

from suel.arrays import Floats

# The minimum prior standard deviation of a standardised column's variance.
VARIANCE_PRIOR_STD = 0.2


def shrink_to_prior(
    measured: Floats,
    prior_mean: Floats | float,
    noise_std: Floats | float,
    min_prior_std: float = 0,
) -> Floats:
    """Return empirical Bayes estimates of the true values behind the noisy array `measured`.

    Each is μ + (x − μ) τ² / (τ² + σ²), where x is `measured`, μ is `prior_mean` and σ is
    `noise_std`. The prior's τ is estimated from all the values, and is at least `min_prior_std`.
    """
    noise_variance = np.broadcast_to(np.square(noise_std), measured.shape)
    residuals = measured - prior_mean
    excess_variance = np.average(residuals**2 - noise_variance, weights=1 / noise_variance)
    prior_variance = max(excess_variance, min_prior_std**2)
    estimate: Floats = prior_mean + residuals * prior_variance / (prior_variance + noise_variance)
    return estimate


def denoise_variances(measured: Floats, noise_std: Floats) -> Floats:
    """Return positive estimates (M,) of the columns' variances, `measured` with `noise_std` (M,).

    Clipping lowers all variances alike, so they are shrunk toward their common mean, not toward 1.
    A floor keeps any from being so small that noise would dominate its row of R.
    """
    precisions = 1 / (noise_std**2 + 0.1)
    common_variance = np.average(np.r_[measured, 1], weights=np.r_[precisions, 10])
    variances = shrink_to_prior(measured, common_variance, noise_std, VARIANCE_PRIOR_STD)
    floored: Floats = np.maximum(variances, np.minimum(3 * noise_std, common_variance) + 0.02)
    return floored


def project_to_correlation_matrix(measured: Floats) -> Floats:
    """Return a positive semidefinite matrix near the noisy correlations `measured` (M, M).

    The diagonal of `measured` is set to 1 in place. The result is the nearest positive semidefinite
    matrix of the same trace, rescaled so that no diagonal entry exceeds 1.
    """
    np.fill_diagonal(measured, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(measured)
    # Project the eigenvalues onto the simplex on which they sum to M.
    column_count = len(eigenvalues)
    shifts = (np.cumsum(eigenvalues[::-1]) - column_count) / np.arange(1, column_count + 1)
    factors = eigenvectors * np.sqrt(np.maximum(eigenvalues - shifts.max(), 0))
    factors /= np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1)
    correlation: Floats = factors @ factors.T
    return (correlation + correlation.T) / 2
