"""Detect JSON records whose answers are nested in a list of objects, as in annotation exports."""

import numpy as np
import polars as pl

from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns.numbers import parse_numbers

MIN_PREDICTORS = 3
MAX_VOTE_LEVELS = 10
# The z-score above which two integer columns count as correlated.
MIN_CORRELATION_Z = 3


def reject_nested_answers(head: pl.DataFrame, display_name: str) -> None:
    """Raise InputError if `head` has a list-of-objects column and too few candidate predictors.

    `head` is the first rows of a table. The error explains how to flatten the list.
    """
    list_lengths = [
        column.list.len().fill_null(0)
        for column in head
        if isinstance(column.dtype, pl.List) and column.dtype.inner == pl.Struct
    ]
    if not any(lengths.sum() for lengths in list_lengths):
        return
    fractional_count, vote_count, integer_columns = _classify_columns(head)
    counted_lists = [
        lengths
        for lengths in list_lengths
        if (lengths > 1).any() and any((column == lengths).all() for column in integer_columns)
    ]
    integer_columns = [column for column in integer_columns if column.n_unique() > 1]
    if counted_lists:
        # A record that stores its list's length has other counters too. Unlike ratings, those are
        # uncorrelated.
        integer_count = _count_correlated_columns(integer_columns)
    elif fractional_count:
        return
    else:
        integer_count = len(integer_columns)
    if fractional_count + vote_count + integer_count >= MIN_PREDICTORS:
        return
    name = max(counted_lists or list_lengths, key=pl.Series.sum).name
    raise InputError(
        f"The answers in {display_name} seem to be nested in {format_names([name])}, a list of "
        "objects, and too few other fields hold scores. Flatten it to a table with one row per "
        "answer, by exporting CSV or with pandas.json_normalize(records, "
        f"record_path={name.split(':')}, meta=ID, meta_prefix='record.'), and give --long "
        "ID,PREDICTOR,VALUE. If other fields are the predictors, name them with --columns."
    )


def _classify_columns(head: pl.DataFrame) -> tuple[int, int, list[pl.Series]]:
    """Classify the scalar columns of `head` by their values.

    Returns:
        The number of non-constant columns with fractions, the number of text or boolean vote
        columns, and the integer columns other than sorted unique IDs.
    """
    fractional_count = 0
    vote_count = 0
    integer_columns = []
    for column in head:
        if not (column.dtype.is_numeric() or column.dtype in (pl.String, pl.Boolean)):
            continue
        values = parse_numbers(column, ".").fill_nan(None)
        level_count = column.drop_nulls().n_unique()
        if 2 * values.count() <= column.count() or column.dtype == pl.Boolean:
            vote_count += 1 < level_count <= MAX_VOTE_LEVELS
        elif (values != values.floor()).any():
            fractional_count += level_count > 1
        elif level_count < head.height or not values.is_sorted():
            integer_columns.append(values)
    return fractional_count, vote_count, integer_columns


def _count_correlated_columns(columns: list[pl.Series]) -> int:
    """Return how many of `columns` correlate significantly with at least two of the others."""
    if len(columns) < MIN_PREDICTORS:
        return 0
    ranks = [column.rank() for column in columns]
    standardized = [(rank - rank.mean()) / (rank.std() or 1) for rank in ranks]
    z_scores = np.array([column.fill_null(0).to_numpy() for column in standardized])
    is_correlated = np.abs(z_scores @ z_scores.T) > MIN_CORRELATION_Z * np.sqrt(z_scores.shape[1])
    np.fill_diagonal(is_correlated, False)
    return int((is_correlated.sum(axis=1) >= 2).sum())
