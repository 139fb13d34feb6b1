"""Converts standardised scores to integers of bounded norm, and selects the scale and the bound.

A row z of M scores becomes q = round(u · z), scaled down until ‖q‖² ≤ M c u². Here u is the
fixed-point scale and c is the clip bound, which limits the row's mean square in units of z.
"""

from collections.abc import Sequence
from math import cbrt, floor, sqrt

import numpy as np

from suel.arrays import Floats
from suel.dp.executor import PAIRWISE_NOISE_TAIL_BOUND

# The default and largest u. A smaller one is used if the sums then fit a smaller ring.
FIXED_POINT_SCALE = 64
# A ring must hold the sum of squares of a column with this variance.
MAX_EXPECTED_VARIANCE = 1.3
# The minimum of c u², the mean square of a clipped row's q.
MIN_QUANTIZED_MEAN_SQUARE = 4.5
# The variance of the rounding error in q under a triangular dither, for any input.
ROUNDING_VARIANCE = 0.25
# The standard deviation that rounding adds to a sum of products may be this fraction of that of
# the privacy noise, or this fraction of the sampling error.
MAX_ROUNDING_TO_NOISE = 0.3
MAX_ROUNDING_TO_SAMPLING = 0.125
# c is 1 at this noise in a correlation, and rises up to MAX_CLIP_BOUND as the noise falls.
TIGHTEST_CLIP_NOISE_STD = 0.4
MAX_CLIP_BOUND = 32


def quantize_and_clip(z: Floats, clip_bound: int, scale: float = FIXED_POINT_SCALE) -> Floats:
    """Return `scale` · `z` (rows, M) rounded to integer-valued floats, with large rows clipped.

    Each row is scaled down until its mean square after rounding is at most `clip_bound` · `scale`².
    `z` must be finite.
    """
    max_squared_norm = z.shape[1] * clip_bound * scale**2
    quantized = np.rint(z * scale)
    squared_norms = np.einsum("ij,ij->i", quantized, quantized)

    row_indices = np.flatnonzero(squared_norms > max_squared_norm)
    unrounded = z[row_indices] * scale
    squared_norms = squared_norms[row_indices]
    while len(row_indices):
        # Scale down by an extra 0.5%, so that rounding seldom forces another iteration.
        unrounded *= 0.995 * np.sqrt(max_squared_norm / squared_norms)[:, np.newaxis]
        rounded = np.rint(unrounded)
        quantized[row_indices] = rounded
        squared_norms = np.einsum("ij,ij->i", rounded, rounded)
        exceeds_bound = squared_norms > max_squared_norm
        row_indices = row_indices[exceeds_bound]
        unrounded = unrounded[exceeds_bound]
        squared_norms = squared_norms[exceeds_bound]
    return quantized


def select_clip_bound(noise_std: float) -> int:
    """Return the bound on a row's mean square of z that balances clipping bias against noise.

    `noise_std` is that of one correlation at a bound of 1. The bound grows as its inverse cube
    root, from 1 to MAX_CLIP_BOUND.
    """
    return min(max(round(cbrt(TIGHTEST_CLIP_NOISE_STD / noise_std)), 1), MAX_CLIP_BOUND)


def select_fixed_point_scale(
    ring_capacities: Sequence[float],
    row_count: int,
    clip_bound: int,
    noise_std: float,
    indicator_value: float,
) -> float:
    """Return the largest scale u whose product sums fit the smallest ring that is precise enough.

    A ring is precise enough if rounding at that u adds negligible error. The result is at most
    FIXED_POINT_SCALE, which is also the fallback if no ring qualifies.

    Args:
        ring_capacities: The largest sum that each ring can hold, in ascending order.
        row_count: The number of rows that are summed.
        clip_bound: The bound on a row's mean square of z.
        noise_std: Standard deviation of the noise in a sum of products of z.
        indicator_value: Value of the sites' indicator columns in units of z, or 0 without any.
    """
    max_mean_square = max(MAX_EXPECTED_VARIANCE, 1.1 * indicator_value**2)
    max_square_sum = row_count * max_mean_square + PAIRWISE_NOISE_TAIL_BOUND * 1.2 * noise_std

    # Rounding errors of variance e add the variance (1 + e)² − 1 to a product of two z.
    max_added_variance = max(
        MAX_ROUNDING_TO_NOISE**2 * noise_std**2 / row_count, MAX_ROUNDING_TO_SAMPLING**2
    )
    max_error_variance = sqrt(1 + max_added_variance) - 1
    min_scale = sqrt(
        max(ROUNDING_VARIANCE / max_error_variance, MIN_QUANTIZED_MEAN_SQUARE / clip_bound)
    )

    for capacity in ring_capacities:
        usable_capacity = max(capacity - ROUNDING_VARIANCE * row_count, 0)
        # A multiple of 1/64, so that its square is exact in floating point.
        scale = floor(64 * sqrt(usable_capacity / max_square_sum)) / 64
        if scale >= min_scale:
            return min(scale, FIXED_POINT_SCALE)
    return FIXED_POINT_SCALE
