"""Compute properties of a numeric column: a (rows,) array with NaN for a missing value."""

from collections.abc import Iterator, Sequence

import numpy as np

from suel.arrays import Floats

# Most score columns have a fraction within this many rows, which avoids a full scan.
PROBE_ROWS = 50
MAX_DECIMALS = 6


def is_integer_valued(column: Floats) -> bool:
    """Return whether every non-missing value in `column` is an integer."""
    return not (has_fractions(column[:PROBE_ROWS]) or has_fractions(column))


def has_fractions(column: Floats) -> bool:
    """Return whether any value in `column` has a fractional part."""
    return bool((column > np.floor(column)).any())


def count_levels(column: Floats) -> int:
    """Return the number of distinct non-missing values in `column`."""
    return len(np.unique(column[~np.isnan(column)]))


def get_maximum(column: Floats) -> float:
    """Return the largest value in `column`, or -inf if all are missing."""
    return float(np.fmax.reduce(column, initial=-np.inf))


def count_decimals(column: Floats) -> int:
    """Return the number of decimal places to which `column` is rounded, at most MAX_DECIMALS."""
    finite = column[np.abs(column) < 1e15]
    for decimal_count in range(MAX_DECIMALS):
        if (finite.round(decimal_count) == finite).all():
            return decimal_count
    return MAX_DECIMALS


def is_counter(column: Floats) -> bool:
    """Return whether `column` is ten or more integers that change by a constant step."""
    if len(column) < 10 or not is_integer_valued(column) or not np.isfinite(column).all():
        return False
    steps = np.diff(column)
    return bool(steps[0] != 0 and (steps == steps[0]).all())


def standardize_ranks(column: Floats) -> Floats:
    """Return the average ranks of `column` scaled to mean 0 and variance 1, with 0 if missing."""
    standardized = np.zeros(len(column))
    is_present = ~np.isnan(column)
    _, level_indices, counts = np.unique(
        column[is_present], return_inverse=True, return_counts=True
    )
    if len(counts) > 1:
        ranks = (counts.cumsum() - counts / 2)[level_indices]
        standardized[is_present] = (ranks - ranks.mean()) / ranks.std()
    return standardized


def correlate_ranks(first: Sequence[Floats], second: Sequence[Floats]) -> tuple[Floats, Floats]:
    """Compute the absolute Spearman correlation of each column in `first` with each in `second`.

    Returns:
        The correlations, and the number of rows behind each (at least 1). Both have shape
        (len(first), len(second)).
    """
    left, right = (np.array(list(map(standardize_ranks, columns))) for columns in (first, second))
    overlap_counts = (left != 0).astype(np.float64) @ (right != 0).T
    overlap_counts = np.maximum(overlap_counts, 1)
    return np.abs(left @ right.T) / overlap_counts, overlap_counts


def iter_leave_one_out(column: Floats) -> Iterator[Floats]:
    """Yield up to three copies of `column`, each without one influential value.

    The removed values are the maximum, the first fraction, and one of the rarest level. Only these
    can change the maximum, the integrality or the level count on their own.
    """
    present_indices = np.flatnonzero(~np.isnan(column))
    values = column[present_indices]
    if len(values):
        _, first_indices, counts = np.unique(values, return_index=True, return_counts=True)
        is_fraction = values > np.floor(values)
        for index in {values.argmax(), is_fraction.argmax(), first_indices[counts.argmin()]}:
            yield np.delete(column, present_indices[index])
