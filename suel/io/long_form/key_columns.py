"""Detect a table in long form, which has one row per pair of an ID and a predictor."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations

import numpy as np
import polars as pl

from suel.arrays import Floats
from suel.io.columns.values import correlate_ranks, count_levels
from suel.tables.class_columns import MAX_CLASSES
from suel.tables.naming import has_word, is_id_name

_PREDICTOR_WORDS = frozenset(
    {"worker", "rater", "annotator", "judge", "model", "predictor", "reader", "tool"}
)
_VALUE_WORDS = frozenset(
    {"answer", "label", "rating", "score", "value", "vote", "response", "prediction"}
)
# The absence of repeated pairs is evidence only if at least this many are expected by chance.
MIN_EXPECTED_REPEATS = 5
MAX_KEY_CANDIDATES = 12
AGREEMENT_ROWS = 2000


def find_long_columns(
    frame: pl.DataFrame, candidates: Collection[str], max_level_fraction: float
) -> Sequence[str]:
    """Return the ID, predictor and value columns if `frame` is in long form, and () otherwise.

    In a long table, two key columns each have repeated values, but almost no repeated pairs. Two
    columns of scores would repeat some pairs by chance.

    Args:
        frame: The rows to examine.
        candidates: The columns that may be the ID or the predictor.
        max_level_fraction: The maximum ratio of distinct values to rows in a key column.
    """
    row_count = frame.height
    value_counts = {
        name: frame[name].value_counts(name=f"{name} count")[:, 1].cast(pl.Float64)
        for name in candidates
        if frame[name].count() > 0.9 * row_count
    }
    # The probability that two rows have the same value, for each possible key column.
    collision_rates = {
        name: float((counts * (counts - 1)).sum()) / row_count**2
        for name, counts in value_counts.items()
        if 3 <= len(counts) <= max_level_fraction * row_count
    }
    keys = sorted(collision_rates, key=lambda name: -len(value_counts[name]))
    pairs = []
    for first, second in combinations(keys[:MAX_KEY_CANDIDATES], 2):
        expected_repeats = row_count**2 / 2 * collision_rates[first] * collision_rates[second]
        if expected_repeats < MIN_EXPECTED_REPEATS:
            continue
        repeat_count = row_count - frame.select(pl.selectors.by_name(first, second)).n_unique()
        if repeat_count <= min(expected_repeats, row_count) / 20:
            # The key with more levels is the ID, unless it is named like a predictor.
            is_reversed = has_word(first, _PREDICTOR_WORDS)
            pairs.append((second, first) if is_reversed else (first, second))
    if not pairs:
        return ()
    id_column, predictor_column = max(
        pairs, key=lambda pair: (has_word(pair[1], _PREDICTOR_WORDS), is_id_name(pair[0]))
    )
    value_candidates = [
        name
        for name in reversed(frame.columns)
        if name not in (id_column, predictor_column) and frame[name].count()
    ]
    if not value_candidates:
        return ()
    value_column = max(value_candidates, key=lambda name: has_word(name, _VALUE_WORDS))
    return id_column, predictor_column, value_column


def has_agreeing_columns(head: pl.DataFrame, numeric_columns: Mapping[str, Floats]) -> bool:
    """Return whether three columns of `head` each correlate with two others, as in a wide table.

    `numeric_columns` has the parsed numeric columns. Other columns count if they have few levels.
    """
    columns = [column[:AGREEMENT_ROWS] for column in numeric_columns.values()]
    for cells in head.head(AGREEMENT_ROWS):
        if (
            cells.name not in numeric_columns
            and not cells.dtype.is_nested()
            and cells.dtype != pl.Object
        ):
            codes = cells.cast(pl.String, strict=False).rank("dense").cast(pl.Float64).to_numpy()
            if count_levels(codes) <= min(MAX_CLASSES, len(codes) / 4):
                columns.append(codes)
    if len(columns) < 3:
        return False
    correlations, overlap_counts = correlate_ranks(columns, columns)
    is_correlated = correlations > 0.05 + 2.5 / np.sqrt(overlap_counts)
    np.fill_diagonal(is_correlated, False)
    return bool((is_correlated.sum(1) >= 2).sum() >= 3)
