"""Corrections that turn a measured correlation matrix into one that the methods can rely on."""

import numpy as np

from suel.arrays import Floats, Ints
from suel.statistics.moments import MIN_OVERLAP, Moments

# A secure study's R is within about 1e-7 of a local one. Rounding far more coarsely keeps that
# error from breaking ties, and is still far below any sampling error.
CORRELATION_DECIMALS = 5
# Any this many rows of a column may be outliers.
OUTLIER_ROW_COUNT = 3
# So may a spike (a cluster of extreme values on one side) beyond this z, up to these sizes.
MIN_SPIKE_Z = 4
MAX_SPIKE_FRACTION = 0.003
MAX_SPIKE_ROWS = 30
# A variance of z below this is the rounding error of a constant column.
MIN_VARIANCE = 1e-9


def compute_skewness_and_kurtosis(moments: Moments) -> tuple[Floats, Floats]:
    """Return each column's rounded skewness (M,) and kurtosis (M,); 0 if constant or empty."""
    present_counts = np.maximum(np.diag(moments.counts), 1)
    variance = np.diag(moments.products) / present_counts
    variance = np.where(variance > MIN_VARIANCE, variance, np.inf)
    third_moment, fourth_moment = moments.higher_power_sums[:2] / present_counts
    skewness = (third_moment / variance**1.5).round(CORRELATION_DECIMALS)
    kurtosis = (fourth_moment / variance**2).round(CORRELATION_DECIMALS)
    return skewness, kurtosis


def attenuate_outlier_correlations(
    correlation: Floats, counts: Ints, skewness: Floats, kurtosis: Floats
) -> Floats:
    """Return `correlation` with the entries that a few outlier rows could explain shrunk toward 0.

    m of n rows at z = a add m a³/n to the skewness and m a⁴/n to the kurtosis. That bounds a, and
    for a spike on one side it gives m and the spike's fraction m a²/n of the variance.

    Args:
        correlation: (M, M) measured correlations.
        counts: (M, M) number of rows behind each correlation.
        skewness: (M,) third moment of z.
        kurtosis: (M,) fourth moment of z.
    """
    row_counts = np.diag(counts)
    excess_kurtosis = np.maximum(kurtosis - 3, 1e-9)
    spike_rows = row_counts * skewness**4 / excess_kurtosis**3
    max_spike_rows = np.minimum(MAX_SPIKE_FRACTION * row_counts, MAX_SPIKE_ROWS)
    # 1 up to max_spike_rows, falling to 0 at twice that size, and 0 unless the spike is far out.
    spike_weight = np.clip(2 - spike_rows / max_spike_rows, 0, 1)
    spike_weight *= excess_kurtosis > np.maximum(MIN_SPIKE_Z * np.abs(skewness), 1)
    spike_term = spike_weight * skewness**2 / excess_kurtosis
    outlier_term = OUTLIER_ROW_COUNT * excess_kurtosis / row_counts
    outlier_scale = np.sqrt(np.maximum(spike_term, outlier_term))
    outlier_correlation = (
        np.outer(outlier_scale, outlier_scale)
        * np.sqrt(np.outer(row_counts, row_counts))
        / np.maximum(counts, 1)
    )
    attenuation = np.maximum(1 - (outlier_correlation / (correlation**2 + 1e-12)) ** 2, 0)
    attenuated: Floats = correlation * attenuation
    return attenuated


def shrink_by_overlap(correlation: Floats, counts: Ints) -> Floats:
    """Return `correlation` (M, M) with entries that rest on few rows shrunk toward 0.

    An entry with n = `counts` rows is multiplied by n / (n + MIN_OVERLAP), relative to the largest
    such factor, so a table without missing values is unchanged.
    """
    factors = counts / (counts + MIN_OVERLAP)
    shrunk: Floats = np.clip(correlation, -1, 1) * factors / factors.max()
    np.fill_diagonal(shrunk, 1.0)
    return shrunk


def clip_negative_eigenvalues(correlation: Floats) -> Floats:
    """Return `correlation` (M, M) with negative eigenvalues set to 0 and a unit diagonal restored.

    Pairwise correlations computed on different rows need not be positive semidefinite.
    """
    try:
        np.linalg.cholesky(correlation)
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        factors = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
        factors /= np.linalg.norm(factors, axis=1, keepdims=True)
        correlation = factors @ factors.T
        np.fill_diagonal(correlation, 1.0)
    return correlation
