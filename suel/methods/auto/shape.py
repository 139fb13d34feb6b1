"""Scores how closely each predictor's distribution resembles that of a binary label."""

import numpy as np

from suel.arrays import Floats
from suel.methods.latent.factors import TINY

# The exponent of a column's two-valuedness in its shape factor.
TWO_VALUEDNESS_EXPONENT = 0.75
# Positives are usually the rarer class, which adds this to the label's expected arcsinh(skewness).
RARE_POSITIVE_SKEW_OFFSET = 1.0
# Two-valuedness is used as it is up to the first breakpoint. From the second on, the column is a
# binary vote, and counts as VOTE_TWO_VALUEDNESS.
TWO_VALUEDNESS_BREAKPOINTS = (0.96, 0.999)
VOTE_TWO_VALUEDNESS = 0.5


def compute_two_valuedness(skewness: Floats, kurtosis: Floats) -> Floats:
    """Return the (M,) bimodality coefficients (1 + skewness²) / kurtosis, capped at 1.

    The coefficient is 1 for a column with two values, and 1/3 for a normal distribution.
    """
    coefficients: Floats = np.minimum((1 + skewness**2) / np.maximum(kurtosis, 1), 1)
    return coefficients


def compute_shape_factor(skewness: Floats, kurtosis: Floats, importance: Floats) -> Floats:
    """Return (M,) weight multipliers in (0, 1] that favour columns distributed like the label.

    A label has two values, and its long tail is on the side of the rare class, as is that of a good
    predictor. A binary vote has two values however inaccurate it is, so it gets no credit for them.

    Args:
        skewness: (M,) skewness of each column, oriented so that high scores mean positive.
        kurtosis: (M,) kurtosis of each column.
        importance: (M,) weights for averaging the skewness over the columns.
    """
    bimodality = np.interp(
        compute_two_valuedness(skewness, kurtosis),
        (0, *TWO_VALUEDNESS_BREAKPOINTS),
        (0, TWO_VALUEDNESS_BREAKPOINTS[0], VOTE_TWO_VALUEDNESS),
    )
    mean_arcsinh = importance @ np.arcsinh(skewness) / (importance.sum() + TINY)
    # Noise reduces skewness, so the label's is assumed to be twice that of a typical predictor.
    label_skewness = 2 * np.sinh(mean_arcsinh + RARE_POSITIVE_SKEW_OFFSET)
    skew_angle = np.arctan(skewness) - np.arctan(label_skewness)
    tail_agreement = (2 + np.cos(skew_angle)) / 3
    factors: Floats = bimodality**TWO_VALUEDNESS_EXPONENT * tail_agreement
    return factors
