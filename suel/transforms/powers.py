"""Fits Box-Cox and Yeo-Johnson transforms by maximum likelihood, using only sums over rows."""

from collections.abc import Sequence
from itertools import chain
from typing import Literal

import numpy as np

from suel.arrays import Floats
from suel.errors import InputError
from suel.formatting import format_names
from suel.statistics.queries import QueryExecutor
from suel.transforms.column_statistics import (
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
    apply_power_curve,
    centre_and_scale,
    compute_box_cox_from_log,
    compute_power_terms,
    find_varying_columns,
)

# The likelihood is evaluated at all of these powers in one round of queries, then interpolated.
POWER_GRID = np.linspace(-3, 3, 25)


async def fit_power_transforms(
    executor: QueryExecutor,
    standard_columns: Sequence[ColumnTransform],
    kind: Literal["box-cox", "yeo-johnson"],
) -> list[ColumnTransform]:
    """Return `standard_columns` with each varying column's replaced by a power transform of `kind`.

    Each gets the power under which it is most nearly normal.

    Raises:
        InputError: `kind` is "box-cox" and a varying column has a score that is not positive.
    """
    columns = list(standard_columns)
    indices = find_varying_columns(columns)
    if not indices:
        return columns
    if kind == "box-cox":
        centres = np.zeros(len(indices))
        scales = await _query_geometric_means(executor, indices)
    else:
        centres, scales = np.array([_get_centre_and_spread(columns[i]) for i in indices]).T

    def sum_likelihood_terms(block: Floats) -> Floats:
        """Return (1 + grid size, 3, M) sums Σ y⁰ … Σ y², for the log and each power of `block`."""
        # The sum of the logarithms is the slope of the log-Jacobian in λ.
        logarithm, power_shift = compute_power_terms(kind, centre_and_scale(block, centres, scales))
        curves = (compute_box_cox_from_log(logarithm, power + power_shift) for power in POWER_GRID)
        return np.array([compute_power_sums(y)[:3] for y in chain([logarithm], curves)])

    powers = _estimate_powers(await query_column_sums(executor, indices, sum_likelihood_terms))

    def sum_transformed(block: Floats) -> Floats:
        """Return the (5, M) power sums of `block` after the fitted power curves."""
        u = centre_and_scale(block, centres, scales)
        return compute_power_sums(apply_power_curve(kind, u, powers))

    sums = await query_column_sums(executor, indices, sum_transformed)
    for index, centre, scale, power, power_sums in zip(
        indices, centres.tolist(), scales.tolist(), powers.tolist(), sums.T, strict=True
    ):
        stats = ColumnStatistics.from_power_sums(power_sums)
        if stats.standard_deviation:
            columns[index] = ColumnTransform(
                kind, centre, scale, stats.mean, stats.standard_deviation, power
            )
    return columns


def _get_centre_and_spread(column: ColumnTransform) -> tuple[float, float]:
    """Return the centre and spread of the raw scores, as the default transform `column` holds them.

    Yeo-Johnson is applied after scaling by these, so that it does not depend on the units.
    """
    if column.curve == "squash":
        return column.centre, column.scale
    spread = min(max(column.scale * column.deviation, MIN_MAGNITUDE), MAX_MAGNITUDE)
    return column.centre + column.scale * column.mean, spread


async def _query_geometric_means(executor: QueryExecutor, column_indices: list[int]) -> Floats:
    """Return the geometric mean of each given column; raise InputError if a score is ≤ 0."""

    def sum_block(block: Floats) -> Floats:
        """Return (3, M): the log sums of `block` (N, M), then its count of scores ≤ 0."""
        log_sums = compute_log_sums(centre_and_scale(block, 0.0, 1.0))
        return np.vstack([log_sums, (block <= 0).sum(0)])

    sums = await query_column_sums(executor, column_indices, sum_block)
    invalid_names = [
        executor.names[index] for index, count in zip(column_indices, sums[2], strict=True) if count
    ]
    if invalid_names:
        raise InputError(
            f"Box-Cox needs positive scores, and some in {format_names(invalid_names)} are not. "
            "Use the yeo-johnson transform."
        )
    return np.array([compute_geometric_mean(log_sums) for log_sums in sums[:2].T])


def _estimate_powers(sums: Floats) -> Floats:
    """Return the (M,) powers that maximise each column's profile log-likelihood.

    `sums` is (1 + len(POWER_GRID), 3, M): the count, sum and sum of squares of the logarithm, and
    then of the curve at each power of the grid.
    """
    counts = sums[0, 0]
    variances = sums[1:, 2] / counts - (sums[1:, 1] / counts) ** 2
    log_jacobian = np.outer(POWER_GRID, sums[0, 1] / counts)
    log_likelihood = log_jacobian - np.log(np.maximum(variances, 1e-300)) / 2
    best = np.clip(log_likelihood.argmax(0), 1, len(POWER_GRID) - 2)
    left, middle, right = (log_likelihood[best + k, np.arange(len(best))] for k in (-1, 0, 1))
    # The vertex of the parabola through the best grid point and its neighbours, in grid steps.
    vertex = (right - left) / np.maximum(2 * (2 * middle - left - right), 1e-12)
    powers: Floats = POWER_GRID[best] + np.clip(vertex, -1, 1) * (POWER_GRID[1] - POWER_GRID[0])
    return powers
