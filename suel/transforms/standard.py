"""Fits the default transform of each column, using only sums over rows.

A well-conditioned column gets its plain z-score, from one round of queries. Only the others need
more: two rounds if constant or far from zero, and four to eight if outliers account for most of
the variance. Those are squashed about the centre of their bulk, the values that are not outliers.
"""

from math import log2, remainder, sqrt
from typing import NamedTuple

import numpy as np

from suel.arrays import Floats
from suel.statistics.queries import QueryExecutor
from suel.transforms.column_statistics import (
    MAX_OFFSET_STDS,
    POWER_SUM_BOUND,
    ColumnStatistics,
    compute_geometric_mean,
    compute_log_sums,
    compute_power_sums,
    query_column_sums,
)
from suel.transforms.curves import (
    MAX_MAGNITUDE,
    MIN_MAGNITUDE,
    ColumnTransform,
    centre_and_scale,
    squash_tails,
)

# A standard deviation below this fraction of a column's mean is rounding error.
RELATIVE_ROUNDING_ERROR = 1e-15
# The squash curve is linear within this many standard deviations of the bulk: fewer for few rows.
MIN_LINEAR_WIDTH = 2.0
MAX_LINEAR_WIDTH = 8.0
# A value counts toward the bulk within about this many typical distances of the search's centre.
BULK_RADIUS = 4.0
MAX_SEARCHES = 3


class _SearchStart(NamedTuple):
    """Holds a first estimate of a column's `centre`, and the typical `distance` of its values."""

    centre: float
    distance: float


async def fit_standard_transforms(executor: QueryExecutor) -> list[ColumnTransform]:
    """Return the default transform of each of the executor's columns, in order."""
    column_count = len(executor.names)

    def sum_block(block: Floats) -> Floats:
        """Return (6, M): the power sums of `block` (N, M), then its row count."""
        return np.vstack([compute_power_sums(block), np.full(column_count, len(block))])

    sums = await query_column_sums(executor, None, sum_block)
    columns: dict[int, ColumnTransform] = {}
    ill_conditioned_means: dict[int, float] = {}
    for index in range(column_count):
        stats = ColumnStatistics.from_power_sums(sums[:5, index])
        if not stats.count:
            columns[index] = ColumnTransform("constant")
        elif stats.is_well_conditioned:
            columns[index] = ColumnTransform(centre=stats.mean, scale=stats.standard_deviation)
        else:
            ill_conditioned_means[index] = stats.mean
    if ill_conditioned_means:
        row_counts = sums[5].tolist()
        columns |= await _fit_ill_conditioned_columns(executor, ill_conditioned_means, row_counts)
    return [columns[index] for index in range(column_count)]


async def _fit_ill_conditioned_columns(
    executor: QueryExecutor, means: dict[int, float], row_counts: list[float]
) -> dict[int, ColumnTransform]:
    """Return transforms, by column index, for columns whose raw power sums are unreliable.

    Args:
        executor: The source of the rows.
        means: The approximate mean of each column to fit, by column index.
        row_counts: The number of rows of every column, missing values included.
    """
    centres = np.array(list(means.values()))

    def sum_block(block: Floats) -> Floats:
        """Return (7, M): the power sums of `block` about `centres`, then its log sums."""
        power_sums = compute_power_sums(block - centres)
        return np.vstack([power_sums, compute_log_sums(centre_and_scale(block, 0.0, 1.0))])

    sums = await query_column_sums(executor, list(means), sum_block)
    columns: dict[int, ColumnTransform] = {}
    starts: dict[int, _SearchStart] = {}
    for k, (index, centre) in enumerate(means.items()):
        stats = ColumnStatistics.from_power_sums(sums[:5, k])
        magnitude = compute_geometric_mean(sums[5:, k])
        is_in_range = 1 / POWER_SUM_BOUND < magnitude < POWER_SUM_BOUND / 2
        if not magnitude:
            columns[index] = _fit_single_value_transform(0.0, stats.count, row_counts[index])
        elif is_in_range and (linear := _fit_linear_transform(stats, centre, 1, row_counts[index])):
            columns[index] = linear
        else:
            starts[index] = _SearchStart(0.0, magnitude)
    for _ in range(MAX_SEARCHES):
        if not starts:
            break
        bulk_centres, scales = await _locate_bulk(executor, starts)
        fitted, starts = await _fit_around_bulk(
            executor, list(starts), bulk_centres, scales, row_counts
        )
        columns |= fitted
    return columns


async def _locate_bulk(
    executor: QueryExecutor, starts: dict[int, _SearchStart]
) -> tuple[Floats, Floats]:
    """Return an outlier-resistant centre and squash scale for each column index in `starts`.

    Both arrays follow the order of `starts`. The scale is 2 to 8 standard deviations of the bulk.
    """
    start_centres, distances = np.array(list(starts.values())).T
    weight_sums, first_sums, second_sums = await query_column_sums(
        executor,
        list(starts),
        lambda block: _compute_bulk_sums(centre_and_scale(block, start_centres, distances)),
    )
    offsets = first_sums / np.maximum(weight_sums, MIN_MAGNITUDE)
    variances = second_sums / np.maximum(weight_sums, MIN_MAGNITUDE) - offsets**2
    # A spread far below the offset cancels in that subtraction. The next search resolves it.
    spreads = np.sqrt(np.maximum(variances, 1e-6 * offsets**2 + 1e-100))
    linear_widths = np.clip(np.sqrt(weight_sums) / 4, MIN_LINEAR_WIDTH, MAX_LINEAR_WIDTH)
    with np.errstate(over="ignore"):
        centres = np.clip(start_centres + distances * offsets, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        scales = np.clip(linear_widths * spreads * distances, MIN_MAGNITUDE, MAX_MAGNITUDE)
    return centres, scales


async def _fit_around_bulk(
    executor: QueryExecutor,
    column_indices: list[int],
    centres: Floats,
    scales: Floats,
    row_counts: list[float],
) -> tuple[dict[int, ColumnTransform], dict[int, _SearchStart]]:
    """Fit a linear or else a squash transform to each column, at the given `centres` and `scales`.

    Returns:
        The transforms by column index, and new search starts for the columns whose bulk is still
        too narrow to resolve at that scale.
    """

    def sum_block(block: Floats) -> Floats:
        """Return (12, M): power sums of the scaled `block`, of its squash, and its log sums."""
        u = centre_and_scale(block, centres, scales)
        return np.vstack(
            [compute_power_sums(u), compute_power_sums(squash_tails(u)), compute_log_sums(u)]
        )

    sums = await query_column_sums(executor, column_indices, sum_block)
    columns: dict[int, ColumnTransform] = {}
    next_starts: dict[int, _SearchStart] = {}
    for k, index in enumerate(column_indices):
        centre, scale = float(centres[k]), float(scales[k])
        stats = ColumnStatistics.from_power_sums(sums[:5, k])
        if linear := _fit_linear_transform(stats, centre, scale, row_counts[index]):
            columns[index] = linear
            continue
        squashed = ColumnStatistics.from_power_sums(sums[5:10, k])
        columns[index] = ColumnTransform(
            "squash", centre, scale, squashed.mean, squashed.standard_deviation or 1.0
        )
        is_off_centre = abs(squashed.mean) > MAX_OFFSET_STDS * squashed.standard_deviation
        if squashed.is_outlier_dominated or is_off_centre:
            scaled_distance = compute_geometric_mean(sums[10:, k])
            next_starts[index] = _compute_next_start(centre, scale, scaled_distance)
    return columns, next_starts


def _compute_next_start(centre: float, scale: float, scaled_distance: float) -> _SearchStart:
    """Return the start of the next bulk search: `centre`, and `scale` · `scaled_distance`, rounded.

    Rounding by powers of two drops the low digits, which depend on the order of summation.
    """
    distance = min(max(scale * scaled_distance, MIN_MAGNITUDE), MAX_MAGNITUDE)
    distance = 2.0 ** round(log2(distance))
    step = min(distance, 2.0 ** round(log2(scale)))
    return _SearchStart(centre - remainder(centre, step), distance)


def _fit_linear_transform(
    stats: ColumnStatistics, centre: float, scale: float, row_count: float
) -> ColumnTransform | None:
    """Return a linear, constant or vote transform, or None if the column needs a squash curve.

    `stats` describes (x − `centre`) / `scale`, and `row_count` includes the missing values.
    """
    raw_mean = centre + scale * stats.mean
    if stats.standard_deviation * scale <= RELATIVE_ROUNDING_ERROR * abs(raw_mean):
        return _fit_single_value_transform(raw_mean, stats.count, row_count)
    if not stats.is_well_conditioned:
        return None
    # The mean is not folded into the centre, whose precision may be coarser than the spread.
    return ColumnTransform("linear", centre, scale, stats.mean, stats.standard_deviation)


def _fit_single_value_transform(
    value: float, present_count: float, row_count: float
) -> ColumnTransform:
    """Return the transform of a column whose present scores all equal `value`.

    With at least two rows present and two missing, it is a vote: the z-score of being present,
    negated unless `value` is positive. Otherwise the column is constant.
    """
    if min(present_count, row_count - present_count) < 2:
        return ColumnTransform("constant")
    rate = present_count / row_count
    sign = 1 if value > 0 else -1
    return ColumnTransform(
        "vote",
        centre=value,
        scale=max(abs(value), MIN_MAGNITUDE),
        mean=rate,
        deviation=sign * sqrt(rate * (1 - rate)),
    )


def _compute_bulk_sums(u: Floats) -> Floats:
    """Return the (3, M) column sums Σ w, Σ w u and Σ w u² of `u` (N, M), discounting outliers.

    The weights w = (1 + (u / BULK_RADIUS)²)⁻² vanish for far and for missing values.
    """
    u = np.nan_to_num(np.clip(u, -POWER_SUM_BOUND, POWER_SUM_BOUND), nan=POWER_SUM_BOUND)
    weights = (1 + (u / BULK_RADIUS) ** 2) ** -2
    return np.array([weights.sum(0), (weights * u).sum(0), (weights * u * u).sum(0)])
