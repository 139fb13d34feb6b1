"""Overflow-safe sums over raw score columns, and the descriptive statistics derived from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from suel.arrays import Floats
from suel.statistics.queries import Query, QueryExecutor
from suel.tables.block_operations import (
    fill_nan_with_zero,
    sum_columns,
    sum_third_and_fourth_powers,
)
from suel.transforms.curves import MAX_MAGNITUDE, MIN_MAGNITUDE

# The template of every query that fits a transform. Each round replaces `compute_contribution`.
SCALES = Query(
    "scales",
    "each column's raw sums of powers and logarithms, which give its centre and scale, and show "
    "roughly how large its most extreme scores are",
    lambda block: compute_power_sums(block.values),
    audience="All participants",
)

# Sums of fourth powers neither overflow nor underflow for magnitudes within this factor of 1.
POWER_SUM_BOUND = 1e70
# Power sums about a point this many standard deviations from the mean keep ten accurate digits.
MAX_OFFSET_STDS = 30.0
# Long tails carry signal, so only columns with a higher kurtosis are squashed. A normal's is 3.
MAX_KURTOSIS = 1000.0


@dataclass(frozen=True)
class ColumnStatistics:
    """Holds the count and the first four moments of one column's present values.

    `is_in_range` is False if the power sums may have been clipped or have underflowed, which makes
    the moments unreliable.
    """

    count: float
    mean: float
    standard_deviation: float
    skewness: float
    kurtosis: float
    is_in_range: bool

    @classmethod
    def from_power_sums(cls, power_sums: Floats) -> ColumnStatistics:
        """Compute the statistics from one column's `power_sums` (5,): Σ u⁰ … Σ u⁴."""
        count, *totals = power_sums.tolist()
        mean, second, third, fourth = (total / max(count, 1) for total in totals)
        variance = max(second - mean**2, 0.0)
        central_third = third - 3 * mean * second + 2 * mean**3
        central_fourth = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
        skewness = central_third / variance / sqrt(variance) if variance else 0.0
        kurtosis = central_fourth / variance / variance if variance else np.inf
        is_in_range = second > POWER_SUM_BOUND**-2 and second * count < POWER_SUM_BOUND**2 / 2
        return cls(count, mean, sqrt(variance), skewness, kurtosis, is_in_range)

    @property
    def is_outlier_dominated(self) -> bool:
        """Return whether the kurtosis shows that a few rows account for most of the variance.

        One of n rows with a fraction s of the variance adds n s² to the kurtosis.
        """
        return self.kurtosis > 6 + self.count / 20

    @property
    def is_well_conditioned(self) -> bool:
        """Return whether the mean and standard deviation are accurate and not set by outliers."""
        return (
            self.is_in_range
            and abs(self.mean) < MAX_OFFSET_STDS * self.standard_deviation
            and self.kurtosis <= MAX_KURTOSIS
            and not self.is_outlier_dominated
        )


async def query_column_sums(
    executor: QueryExecutor,
    column_indices: Sequence[int] | None,
    sum_block: Callable[[Floats], Floats],
) -> Floats:
    """Return the total of `sum_block` over all blocks of rows, by running one `SCALES` query.

    Args:
        executor: The source of the rows.
        column_indices: The columns to pass to `sum_block`, or None for all.
        sum_block: Maps an (N, M) block to finite sums whose shape does not depend on N.
    """
    columns = None if column_indices is None else tuple(column_indices)
    query = replace(SCALES, compute_contribution=lambda b: sum_block(b.values), columns=columns)
    totals = await executor.execute_queries([query])
    return totals[query]


def compute_power_sums(u: Floats) -> Floats:
    """Return the (5, M) column sums Σ u⁰ … Σ u⁴ over the present values of the block `u` (N, M).

    Values are clipped to ±POWER_SUM_BOUND, so the sums are finite.
    """
    counts = np.full(u.shape[1], float(len(u)))
    with np.errstate(over="ignore"):
        squares = u * u
        square_sums = sum_columns(squares)
        if np.isnan(square_sums).any():
            counts = counts - np.isnan(u).sum(0)
            u = fill_nan_with_zero(u)
            square_sums = sum_columns(np.square(u, out=squares))
    if (square_sums > POWER_SUM_BOUND**2).any():
        u = np.clip(u, -POWER_SUM_BOUND, POWER_SUM_BOUND)
        square_sums = sum_columns(np.square(u, out=squares))
    return np.array([counts, sum_columns(u), square_sums, *sum_third_and_fourth_powers(u, squares)])


def compute_log_sums(u: Floats) -> Floats:
    """Return (2, M): the number of non-zero values in each column of `u` (N, M), and Σ log |u|.

    Zeros and NaN are skipped. `u` must hold no infinities.
    """
    magnitudes = np.abs(u)
    is_nonzero = magnitudes > 0
    logarithms = np.log(np.where(is_nonzero, magnitudes, 1.0))
    return np.array([is_nonzero.sum(0), logarithms.sum(0)])


def compute_geometric_mean(log_sums: Floats) -> float:
    """Return the geometric mean of a column's non-zero magnitudes, or 0 if it has none.

    `log_sums` (2,) is one column of the result of `compute_log_sums`.
    """
    count, total = log_sums
    if not count:
        return 0.0
    return float(np.clip(np.exp(total / count), MIN_MAGNITUDE, MAX_MAGNITUDE))
