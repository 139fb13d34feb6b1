"""Streaming selection of the k rows with the smallest keys, in memory proportional to k."""

from collections.abc import Iterable

import numpy as np

from suel.arrays import Floats, Ints


def select_smallest_rows(
    batches: Iterable[Floats], count: int, excluded_indices: Ints
) -> tuple[Ints, Floats]:
    """Select the `count` rows of `batches` whose first column is smallest.

    Args:
        batches: At least one array (rows, columns). A row with NaN in its first column is skipped.
        count: The maximum number of rows to return.
        excluded_indices: The indices of rows to skip, counted across all the batches.

    Returns:
        The row indices (n,) and the rows (n, columns), in ascending order of the first column.
    """
    best_indices = np.empty(0, np.int64)
    best_rows: Floats | None = None
    start = 0
    for batch in batches:
        batch_indices = np.arange(start, start + len(batch))
        start += len(batch)
        is_eligible = ~np.isnan(batch[:, 0]) & ~np.isin(batch_indices, excluded_indices)
        indices = np.r_[best_indices, batch_indices[is_eligible]]
        rows = batch[is_eligible]
        if best_rows is not None:
            rows = np.concatenate([best_rows, rows])
        selected = np.argpartition(rows[:, 0], count)[:count] if len(rows) > count else slice(None)
        best_indices = indices[selected]
        best_rows = rows[selected]
    if best_rows is None:
        raise ValueError("batches must yield at least one array, but yielded none.")
    order = np.lexsort((best_indices, best_rows[:, 0]))
    return best_indices[order], best_rows[order]
