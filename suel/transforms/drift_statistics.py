"""The test statistics and thresholds of the drift checks.

A surprisal is −log of an upper bound on the probability of an observation if there is no drift.
"""

from typing import Any

import numpy as np

from suel.arrays import Bools, Floats, Ints

# The surprisals above which a finding is an error, and a warning.
ERROR_SURPRISAL = 14.0
WARNING_SURPRISAL = 7.0
# A mean that has moved by this many fitted standard deviations is suspect.
LARGE_MEAN_SHIFT = 3.0
# Correlations are tested only on at least this many rows.
MIN_CORRELATION_ROWS = 30
# z is clipped to this before correlations are computed, so that no single row decides them.
Z_CLIP_BOUND = 5.0
# A correlation has changed if it is this many standard errors below the fitted one.
SIGNIFICANT_STANDARD_ERRORS = 5.0


def is_correlation_reversed(
    observed: Floats, expected: Floats | float, row_count: Floats | float
) -> Bools:
    """Return where a positive `expected` correlation is `observed` to be clearly negative.

    The drop must be significant at `row_count` rows, and reach below −`expected` / 3.
    """
    is_significant = (expected - observed) * np.sqrt(row_count) > SIGNIFICANT_STANDARD_ERRORS
    return is_significant & (observed < -expected / 3) & (expected > 0.05)


def is_shift_shared(other_shift: Floats | float, shift: Floats | float) -> Bools:
    """Return whether the other columns' mean z has moved part of the way with a column's.

    `other_shift` must have the sign of `shift` and a quarter of its size, limited to 0.2 to 0.5.
    """
    threshold = np.clip(np.abs(shift), 0.8, 2) / 4
    is_shared: Bools = np.asarray(other_shift * np.sign(shift) > threshold)
    return is_shared


def compute_mean_surprisal(mean_z: Floats | float, row_count: Floats | int) -> Any:
    """Return the surprisal of `row_count` rows all lying `mean_z` standard deviations to one side.

    By Cantelli's inequality, at most a fraction 1 / (1 + `mean_z`²) of the fitted rows did.
    """
    return row_count * np.log1p(mean_z**2)


def compute_count_surprisal(
    event_count: Floats | Ints, trial_count: Floats | int, rate: Floats
) -> Floats:
    """Return the surprisal of `event_count` or more events in `trial_count` trials at `rate`.

    It is −log of Chernoff's bound on the upper tail of the binomial distribution.
    """
    observed_rate = np.clip(event_count / np.maximum(trial_count, 1), rate, 1 - 1e-12)
    event_term = observed_rate * np.log(observed_rate / rate)
    non_event_term = (1 - observed_rate) * np.log((1 - observed_rate) / (1 - rate))
    surprisal: Floats = trial_count * (event_term + non_event_term)
    return surprisal
