"""A fast path that fits a table in one pass, if it is complete and all its columns are plain.

A plain column's z is linear in its raw scores, so the moments of z follow from sums of the raw
scores, and z itself is never computed. Most large tables qualify.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from suel.arrays import Floats
from suel.statistics.moments import Moments
from suel.tables.block_operations import dot_columns, sum_columns, sum_third_and_fourth_powers
from suel.tables.table import MIN_BLOCK_ROWS, Table
from suel.tables.threads import SERIAL_BLAS
from suel.transforms.column_statistics import POWER_SUM_BOUND, ColumnStatistics, compute_power_sums
from suel.transforms.curves import Z_LIMIT, ColumnTransform
from suel.transforms.transform import Transform

# From this many scores on, products and higher powers are summed in float32. That halves the time,
# and changes R by about 1e-7, or 1e-6 for columns of few distinct values, whose errors accumulate.
# Means and standard deviations stay in float64.
MIN_FLOAT32_CELLS = 1 << 22
# float32 can hold the fourth powers of standard deviations within this factor of 1.
FLOAT32_STD_RANGE = 1e6


@dataclass(frozen=True)
class _RawSums:
    """Holds sums over rows of u = x − origin, for raw scores x.

    Attributes:
        row_count: The number of rows summed.
        power_sums: (5, M) Σ u⁰ … Σ u⁴.
        products: (M, M) Σ u_i u_j.
        max_fourth_power: (M,) upper bound on u⁴ in any row.
    """

    row_count: int
    power_sums: Floats
    products: Floats
    max_fourth_power: Floats

    @classmethod
    def from_block(cls, origin: Floats, dtype: type[np.floating], block: Floats) -> _RawSums:
        """Sum `block` (N, M) − `origin` (M,), with products and higher powers computed in `dtype`.

        A missing value or an overflow makes the sums non-finite.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            u = block - origin
            low_order_sums = np.full(len(origin), len(block)), sum_columns(u), dot_columns(u, u)
            u = u.astype(dtype, copy=False)
            power_sums = np.vstack([*low_order_sums, sum_third_and_fourth_powers(u, u * u)])
            return cls(len(block), power_sums, u.T @ u, power_sums[4])

    def __add__(self, other: _RawSums) -> _RawSums:
        """Return the sums over the rows of both operands, accumulated in float64."""
        with np.errstate(over="ignore", invalid="ignore"):
            power_sums = self.power_sums + other.power_sums
            products = np.add(self.products, other.products, dtype=np.float64)
        max_fourth_power = np.maximum(self.max_fourth_power, other.max_fourth_power)
        return _RawSums(self.row_count + other.row_count, power_sums, products, max_fourth_power)


def fit_in_one_pass(table: Table) -> tuple[Transform, Moments] | None:
    """Return the default transform of `table` and the moments of its z, from one pass over it.

    Return None if any column has missing values or needs more than a plain z-score.
    """
    # Checking the first rows rejects most unsuitable tables without a full pass.
    first_rows = next(table.iter_blocks(), np.empty((0, len(table.names))))[:MIN_BLOCK_ROWS]
    with SERIAL_BLAS:  # Otherwise BLAS threads would busy-wait throughout the pass.
        power_sums = compute_power_sums(first_rows)
    first_stats = _compute_plain_statistics(power_sums, len(first_rows), power_sums[4])
    if not first_stats:
        return None
    origin = _choose_origin(first_stats)
    use_float32 = _is_float32_safe(first_rows, first_stats) and table.has_min_cell_count(
        MIN_FLOAT32_CELLS
    )
    dtype = np.float32 if use_float32 else np.float64
    sums = table.sum_blocks(partial(_RawSums.from_block, origin, dtype))
    row_count = sums.row_count
    stats = _compute_plain_statistics(sums.power_sums, row_count, sums.max_fourth_power)
    if not stats:
        return None

    means, stds, skewness, kurtosis = np.array(
        [(s.mean, s.standard_deviation, s.skewness, s.kurtosis) for s in stats]
    ).T
    columns = tuple(
        ColumnTransform(centre=centre, scale=scale)
        for centre, scale in zip((origin + means).tolist(), stds.tolist(), strict=True)
    )
    products = (sums.products - row_count * np.outer(means, means)) / np.outer(stds, stds)
    counts = np.full(products.shape, row_count)
    higher_power_sums = row_count * np.array([skewness, kurtosis])
    moments = Moments(table.names, row_count, counts, products, higher_power_sums)
    return Transform(table.names, columns), moments


def _choose_origin(stats: list[ColumnStatistics]) -> Floats:
    """Return each column's mean (M,), rounded to a power-of-two step near its standard deviation.

    Subtracting a round origin leaves votes and ratings as numbers that float32 multiplies exactly.
    """
    means, stds = np.array([(s.mean, s.standard_deviation) for s in stats]).T
    steps = 2.0 ** np.ceil(np.log2(stds))
    origin: Floats = np.rint(means / steps) * steps
    return origin


def _is_float32_safe(first_rows: Floats, stats: list[ColumnStatistics]) -> bool:
    """Return whether float32 sums suit a table, judging by its `first_rows` and their `stats`.

    The standard deviations must be within range, and two-valued columns must hold integers: two
    fractions would round alike in every row, and might no longer be recognised as a binary vote.
    """
    is_in_range = all(
        1 / FLOAT32_STD_RANGE < s.standard_deviation < FLOAT32_STD_RANGE for s in stats
    )
    is_two_valued = [s.kurtosis < 1.01 * (1 + s.skewness**2) for s in stats]
    votes = first_rows[:, is_two_valued]
    return is_in_range and bool((votes == np.floor(votes)).all())


def _compute_plain_statistics(
    power_sums: Floats, row_count: int, max_fourth_power: Floats
) -> list[ColumnStatistics]:
    """Return each column's statistics, or an empty list unless all columns are plain z-scores.

    Each column of `power_sums` (5, M) must cover all `row_count` rows and be well conditioned, and
    its bound `max_fourth_power` (M,) must show that no |z| reaches Z_LIMIT.
    """
    if not np.isfinite(power_sums).all() or (max_fourth_power > POWER_SUM_BOUND**4).any():
        return []
    stats = [ColumnStatistics.from_power_sums(column) for column in power_sums.T]
    are_all_plain = all(
        s.count == row_count
        and s.is_well_conditioned
        and max_magnitude + abs(s.mean) < Z_LIMIT * s.standard_deviation
        for s, max_magnitude in zip(stats, max_fourth_power**0.25, strict=True)
    )
    return stats if are_all_plain else []
