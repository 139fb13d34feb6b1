"""Transforms for `absent` columns, in which a missing value means the lowest score.

A top-k list is an example: it omits the rows that scored lowest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import sqrt

import numpy as np

from suel.arrays import Floats
from suel.statistics.queries import QueryExecutor
from suel.tables.table import Table
from suel.transforms.column_statistics import query_column_sums
from suel.transforms.curves import ColumnTransform

# A missing value is filled at this many standard deviations below the mean of the present scores.
ABSENT_OFFSET_STDS = 2.5


def get_absent_directions(table: Table, directions: Mapping[str, int]) -> dict[str, int]:
    """Return the direction, from `directions` or else +1, of each column in `table.absent`."""
    return {name: directions.get(name) or 1 for name in table.absent if name in table.names}


async def fit_absent_transforms(
    executor: QueryExecutor, columns: Sequence[ColumnTransform], directions: Mapping[str, int]
) -> list[ColumnTransform]:
    """Return `columns` with a fill value for missing scores in each column named in `directions`.

    Those columns are standardised again with the filled values included. `directions` is from
    `get_absent_directions`.
    """

    def count_block(block: Floats) -> Floats:
        """Return (2, M): the present count and the row count of each column of `block` (N, M)."""
        return np.array([(block == block).sum(0), np.full(block.shape[1], len(block))], float)

    present_counts, row_counts = await query_column_sums(executor, None, count_block)
    present_fractions = (present_counts / np.maximum(row_counts, 1)).tolist()
    return [
        _add_fill_value(column, fraction, directions[name]) if name in directions else column
        for name, column, fraction in zip(executor.names, columns, present_fractions, strict=True)
    ]


def _add_fill_value(
    column: ColumnTransform, present_fraction: float, direction: int
) -> ColumnTransform:
    """Return `column` set to fill missing values with a low score, with its moments adjusted.

    The fill value is below the mean for `direction` +1, and above it for −1. A constant or vote
    column is returned unchanged.
    """
    # A vote column already scores a missing value as the opposite of its vote.
    if column.curve in ("constant", "vote"):
        return column
    offset = -direction * ABSENT_OFFSET_STDS * column.deviation
    missing_fraction = 1 - present_fraction
    variance_ratio = present_fraction + present_fraction * missing_fraction * ABSENT_OFFSET_STDS**2
    return replace(
        column,
        gap=column.mean + offset,
        mean=column.mean + missing_fraction * offset,
        deviation=column.deviation * sqrt(variance_ratio),
    )
