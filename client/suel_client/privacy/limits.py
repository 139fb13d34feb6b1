"""Check a study's size, and find the predictors that joint scores must protect as votes."""

from collections.abc import Iterable, Sequence

import numpy as np

from suel.arrays import Floats, Ints
from suel.errors import RefusedError
from suel.tables.table import Table
from suel.transforms.transform import Transform
from suel_client.context import StudyInputError

MIN_PREDICTOR_COUNT = 3
# A column with at most this many distinct values can be decoded from a weighted sum, like a vote.
MAX_DISCRETE_VALUES = 32
# So can one whose most frequent bins, of this number and width in z, hold this fraction of rows.
TOP_BIN_COUNT = 4
BIN_WIDTH = 0.05
MIN_TOP_BIN_FRACTION = 0.9
# The number of rows on which columns are tested for that.
SAMPLE_ROW_COUNT = 4_000


def check_row_count(row_count: int, min_row_count: int) -> None:
    """Raise RefusedError if the study's `row_count` is below `min_row_count`."""
    if row_count < min_row_count:
        raise RefusedError(
            f"The study has {row_count:,} rows and needs {min_row_count:,}, or its outputs would "
            "say too much of single samples. Add rows, bring fewer columns, or agree on other "
            "`limits`."
        )


def check_predictor_count(predictor_count: int, suppressed_names: Iterable[str]) -> None:
    """Raise if `predictor_count`, which excludes `suppressed_names`, is below three.

    The error is a RefusedError if any predictors were suppressed, else a StudyInputError.
    """
    if predictor_count >= MIN_PREDICTOR_COUNT:
        return
    if names := sorted(suppressed_names):
        raise RefusedError(
            f"Disclosure limits hold back {', '.join(names[:20])}, which leaves fewer than three "
            "predictors. `suel join --dry-run` says why. Add rows, or agree on other `limits`."
        )
    raise StudyInputError(
        f"The sites have {predictor_count} predictors in all, and ranking needs at least three. "
        "Add more."
    )


def find_discrete_columns(table: Table, transform: Transform, row_keys: Ints) -> list[str]:
    """Return the names in `transform` of the columns of `table` that are votes, or nearly so.

    Probabilities that cluster at 0 and 1 count, since they can be decoded just as well. The rows
    are sampled by their `row_keys`, so the table's order does not matter.
    """
    z = transform.standardise_block(_sample_rows(table, row_keys))
    return [
        name
        for name, column in zip(transform.names, z.T, strict=True)
        if _is_discrete(column[~np.isnan(column)])
    ]


def find_discrete_class_predictors(table: Table, names: Sequence[str], row_keys: Ints) -> list[str]:
    """Return those of the multiclass predictors `names` whose top probability is nearly discrete.

    `table` has one column for each predictor and class, and its rows are sampled by `row_keys`.
    """
    sample = np.nan_to_num(_sample_rows(table, row_keys))
    top_probabilities = sample.reshape(len(sample), len(names), -1).max(2).T
    # The factor 10 gives probabilities about the range of a z, which BIN_WIDTH assumes.
    return [
        name
        for name, column in zip(names, top_probabilities, strict=True)
        if _is_discrete(10 * column[column > 0])
    ]


def _sample_rows(table: Table, row_keys: Ints) -> Floats:
    """Return as an array the SAMPLE_ROW_COUNT rows of `table` with the smallest `row_keys`."""
    last_index = min(SAMPLE_ROW_COUNT, len(row_keys)) - 1
    max_key = np.partition(row_keys, last_index)[last_index]
    return np.concatenate(list(table.filter_rows(row_keys <= max_key).batches()))


def _is_discrete(z: Floats) -> bool:
    """Return whether the 1-D scores `z` have few distinct values, or mostly fall in a few bins."""
    if len(np.unique(z)) <= MAX_DISCRETE_VALUES:
        return True
    _, bin_counts = np.unique(np.rint(z / BIN_WIDTH), return_counts=True)
    return bool(np.sort(bin_counts)[-TOP_BIN_COUNT:].sum() > MIN_TOP_BIN_FRACTION * len(z))
