"""Shrinks fitted weights toward the plain average, according to the error in R."""

from dataclasses import replace
from math import sqrt

import numpy as np

from suel.methods.interface import MethodInput, MethodResult
from suel.methods.latent.factors import compute_leading_eigenpairs, zero_diagonal
from suel.statistics.moments import MIN_OVERLAP

# Multiplies the privacy noise's standard deviation, because noisy column scales add further error.
NOISE_INFLATION = 1.5
# The average reverses an undeclared predictor only if its v is this many standard errors below 0.
REVERSAL_Z_SCORE = 3.0


def compute_fitted_fraction(
    noise_std: float, column_count: int, signal_eigenvalue: float, sampling_std: float = 0.0
) -> float:
    """Return the fitted weights' fraction, in [0, 1], of their blend with the plain average.

    Independent errors of standard deviation σ alone raise the top eigenvalue of R by 2σ√M, so the
    fraction is max(0, 1 − (2σ√M / λ)²).

    Args:
        noise_std: Standard deviation of the privacy noise in one correlation.
        column_count: M, the number of predictors.
        signal_eigenvalue: λ, the top eigenvalue of R minus 1.
        sampling_std: Standard deviation of the sampling error in one correlation.
    """
    error_variance = (NOISE_INFLATION * noise_std) ** 2 + sampling_std**2
    noise_eigenvalue = 2 * sqrt(error_variance * column_count)
    return max(0.0, 1 - (noise_eigenvalue / max(signal_eigenvalue, 1e-9)) ** 2)


def shrink_toward_average(
    estimate: MethodResult, method_input: MethodInput
) -> tuple[MethodResult, float]:
    """Blend `estimate.weights` with equal weights, more so the larger the error in R.

    Returns:
        A copy of `estimate` with the blended weights, and the equal weights' fraction of the blend.
    """
    weights = estimate.weights
    counts = method_input.counts
    noise_std = method_input.noise

    # `counts` are already discounted for privacy noise, so 1 / count covers both kinds of error.
    error_variance = zero_diagonal((counts >= MIN_OVERLAP) / np.maximum(counts, 1)).mean()
    sampling_std = sqrt(max(error_variance - noise_std**2, 0))
    eigenvalues, _ = compute_leading_eigenpairs(method_input.correlation, 1)
    signal_eigenvalue = float(eigenvalues[0]) - 1
    fitted_fraction = compute_fitted_fraction(
        noise_std, len(weights), signal_eigenvalue, sampling_std
    )

    scaled_reliability = estimate.reliability * sqrt(max(signal_eigenvalue, 0))
    reversal_threshold = -REVERSAL_Z_SCORE * sqrt(error_variance)
    is_reversed = (scaled_reliability < reversal_threshold) & (fitted_fraction > 0)
    directions = method_input.directions
    signs = np.where(directions == 0, 1 - 2 * is_reversed, directions)

    shrinkage = 1 - fitted_fraction
    blended_weights = fitted_fraction * weights / np.abs(weights).mean() + shrinkage * signs
    return replace(estimate, weights=blended_weights), shrinkage
