"""Fits the rank transform, which loads entire columns because ranks are not sums over rows."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from suel.arrays import Floats
from suel.tables.table import Table
from suel.transforms.curves import ColumnTransform, centre_and_scale, find_varying_columns

MAX_KNOTS = 1001
# Columns are loaded in batches of at most this many scores, or one column if that is longer.
MAX_CELLS_IN_MEMORY = 1 << 24


def fit_rank_transforms(
    table: Table, standard_columns: Sequence[ColumnTransform]
) -> list[ColumnTransform]:
    """Return `standard_columns` with each varying column's replaced by a mid-rank transform."""
    columns = list(standard_columns)
    indices = find_varying_columns(columns)
    row_count = table.sum_blocks(len)
    batch_size = max(1, MAX_CELLS_IN_MEMORY // max(1, row_count))
    for start in range(0, len(indices), batch_size):
        batch_indices = indices[start : start + batch_size]
        take_columns = itemgetter((slice(None), batch_indices))
        batch = np.concatenate(list(table.iter_mapped_blocks(take_columns)))
        for index, scores in zip(batch_indices, batch.T, strict=True):
            column = _fit_rank_curve(scores[~np.isnan(scores)])
            columns[index] = column if column.deviation else ColumnTransform("constant")
    return columns


def _fit_rank_curve(scores: Floats) -> ColumnTransform:
    """Return a piecewise-linear map from `scores` (N,), without NaN, to standardised mid-ranks."""
    # Between knots as close as the smallest p-values, the slope overflows without rescaling.
    has_tiny_values = ((np.abs(scores) < 1e-290) & (scores != 0)).any()
    scale = 2.0**-60 if has_tiny_values else 1.0
    scaled = centre_and_scale(scores, 0.0, scale)
    knots, counts = np.unique(scaled, return_counts=True)
    cumulative_counts = np.cumsum(counts)
    ranks = (cumulative_counts - counts / 2) / len(scaled)
    if len(knots) > MAX_KNOTS:
        quantile_counts = np.linspace(1, len(scaled), MAX_KNOTS)
        kept = np.unique(np.searchsorted(cumulative_counts, quantile_counts))
        knots, ranks = knots[kept], ranks[kept]
    interpolated = np.interp(scaled, knots, ranks)
    return ColumnTransform(
        "rank",
        scale=scale,
        mean=float(interpolated.mean()),
        deviation=float(interpolated.std()),
        knots=tuple(knots.tolist()),
        ranks=tuple(ranks.tolist()),
    )
