"""A fast path that scores raw rows with one dot product, if all columns are plain z-scores."""

from collections.abc import Callable

import numpy as np

from suel.arrays import Bools, Floats
from suel.tables.block_operations import fill_nan_with_zero, to_row_major
from suel.transforms.transform import Transform


def build_linear_scorer(
    transform: Transform,
    weights: Floats,
    compute_missing_value_scale: Callable[[Bools], Floats],
    check_outliers: Callable[[Floats], None] | None = None,
) -> Callable[[Floats], Floats] | None:
    """Return a function from raw scores (N, M) to Σ w z (N,) that does not compute z.

    Return None if a column of `transform` is not a plain z-score.

    Args:
        transform: The fitted transform, which is folded into the coefficients.
        weights: (M,) coefficients w of z.
        compute_missing_value_scale: Maps the presence mask of the rows with missing values to the
            multipliers of their scores.
        check_outliers: Called with the rows that have a value beyond the transform's limits.
    """
    if not all(column.is_plain_z_score for column in transform.columns):
        return None
    parameters = np.array([(c.centre, c.scale, c.limit) for c in transform.columns])
    centres, scales, limits = parameters.T.copy()
    lower_bounds = centres - limits * scales
    upper_bounds = centres + limits * scales
    # A block whose values are all within this interval needs no clipping in any column.
    safe_min, safe_max = lower_bounds.max(), upper_bounds.min()
    slopes = weights / scales
    intercept = -np.vecdot(centres, slopes)

    def score_block(block: Floats) -> Floats:
        """Return the (N,) scores of `block` (N, M), with NaN for a row that has no values."""
        block = to_row_major(block)
        missing_mask = None
        block_min = block.min(initial=np.inf)
        if np.isnan(block_min):
            missing_mask = np.isnan(block)
            block = fill_nan_with_zero(block) + missing_mask * centres
        if not (safe_min <= block_min and block.max(initial=-np.inf) <= safe_max):
            unclipped = block
            block = np.maximum(unclipped, lower_bounds)
            np.minimum(block, upper_bounds, out=block)
            if check_outliers and (is_clipped := block != unclipped).any():
                check_outliers(unclipped[is_clipped.any(1)])
        # Unlike a matrix product, vecdot sums every row in the same order, so equal rows tie.
        scores: Floats = np.vecdot(block, slopes) + intercept
        if missing_mask is not None:
            is_incomplete = missing_mask.any(1)
            missing = missing_mask[is_incomplete]
            scale = compute_missing_value_scale(~missing)
            scores[is_incomplete] *= np.where(missing.all(1), np.nan, scale)
        return scores

    return score_block
