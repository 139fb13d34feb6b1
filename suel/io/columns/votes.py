"""Detect and encode categorical predictors: columns of class names, and of class probabilities."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import polars as pl

from suel.arrays import Floats
from suel.errors import InputError
from suel.io.columns.numbers import DIGIT_BY_BOOLEAN, MISSING_TOKENS
from suel.io.columns.patterns import format_shell_option
from suel.tables.class_columns import MAX_CLASSES, Classes, normalize_class_name

VOTE_SAMPLE_ROWS = 1000

_POSITIVE_WORDS = (
    "t y yes true pos positive case pathogenic active pass passed accept correct present spam"
)
_NEGATIVE_WORDS = (
    "f n no false neg negative control benign inactive fail failed reject incorrect absent ham"
)
DIGIT_BY_BINARY_WORD = (
    dict.fromkeys(_POSITIVE_WORDS.split(), "1")
    | dict.fromkeys(_NEGATIVE_WORDS.split(), "0")
    | {"+": "1"}
)


def get_binary_digit(label: object) -> str | None:
    """Return "1" for a positive `label` like case, "0" for a negative one like benign, or None."""
    return DIGIT_BY_BINARY_WORD.get(str(label).lower())


def _normalize_missing_tokens(missing_tokens: Collection[str]) -> set[str]:
    """Return the normalized words for no vote: the defaults, "abstain" and `missing_tokens`."""
    return set(map(normalize_class_name, [*MISSING_TOKENS, *missing_tokens, "abstain"]))


def encode_votes(
    cells: pl.Series, classes: Classes, missing_tokens: Collection[str] = ()
) -> pl.Series:
    """Return the index in `classes` of each of the `cells`, as Float64.

    A missing cell, including any of `missing_tokens`, becomes null. An unknown word becomes NaN.
    """
    index_by_word: dict[str, float | None] = dict.fromkeys(
        _normalize_missing_tokens(missing_tokens)
    )
    index_by_word |= {normalize_class_name(name): index for index, name in enumerate(classes)}
    if len(classes) == 2:  # Booleans are aliases for the classes 0 and 1.
        for word, digit in DIGIT_BY_BOOLEAN.items():
            if digit in index_by_word:
                index_by_word.setdefault(word, index_by_word[digit])
    if not cells.dtype.is_numeric():
        cells = cells.cast(pl.String)
    distinct_cells = cells.unique().drop_nulls()
    indices = pl.Series(
        [index_by_word.get(normalize_class_name(cell), np.nan) for cell in distinct_cells],
        dtype=pl.Float64,
    )
    return cells.replace_strict(distinct_cells, indices, default=None, return_dtype=pl.Float64)


def is_vote_column(cells: pl.Series, classes: Classes, missing_tokens: Collection[str]) -> bool:
    """Return whether at least half of the first `cells` are among `classes` or `missing_tokens`.

    If so, the other cells are invalid votes, and the column is not free text.
    """
    sample = cells.head(VOTE_SAMPLE_ROWS)
    unknown_count = encode_votes(sample, classes, missing_tokens).is_nan().sum()
    return 2 * unknown_count <= sample.count()


def infer_vote_vocabulary(
    columns: Mapping[str, pl.Series], missing_tokens: Collection[str], min_column_count: int
) -> tuple[str, ...]:
    """Return the class names that at least `min_column_count` text `columns` share, or ().

    The names are sorted, except that a known negative word precedes its positive one.
    `missing_tokens` are not classes.

    Raises:
        InputError: If the word "none" occurs, and could be either a class or a missing value.
    """
    ignored_words = _normalize_missing_tokens(missing_tokens)
    word_sets = []
    original_by_word: dict[str, str] = {}
    for cells in columns.values():
        distinct_cells = cells.cast(pl.String).drop_nulls().unique(maintain_order=True)
        if len(distinct_cells) <= min(3 * MAX_CLASSES, len(cells) / 2):
            originals = {normalize_class_name(cell): cell.strip() for cell in distinct_cells}
            word_sets.append(originals.keys() - ignored_words)
            original_by_word = originals | original_by_word  # The earliest column's spelling wins.

    # A column contains votes if most of its words also occur in another column.
    column_count_by_word = Counter(word for words in word_sets for word in words)
    min_shared_count = min(min_column_count, 2)
    vote_word_sets = [
        words
        for words in word_sets
        if 2 * sum(column_count_by_word[word] >= min_shared_count for word in words) > len(words)
    ]
    vocabulary = sorted({word for words in vote_word_sets for word in words})
    has_votes = len(vote_word_sets) >= min_column_count and len(vocabulary) >= 2
    is_none_declared = "none" in map(normalize_class_name, missing_tokens)
    if has_votes and "none" in original_by_word and not is_none_declared:
        raise InputError(
            "The answer 'none' may be a class, or mean missing. Name the classes, as in "
            f"{format_shell_option('--classes', ['none', *vocabulary])}, or give --missing=none."
        )
    if len(vocabulary) == 2 and {*map(get_binary_digit, vocabulary)} == {"0", "1"}:
        # A known negative and positive pair is accepted from any number of columns.
        vocabulary.sort(key=DIGIT_BY_BINARY_WORD.__getitem__)
    elif not has_votes or len(vocabulary) > MAX_CLASSES:
        return ()
    return tuple(original_by_word[word] for word in vocabulary)


def infer_class_suffixes(columns: Mapping[str, Floats]) -> Sequence[str]:
    """Return the classes of the `columns` named predictor:class, or () if not probabilities.

    Each predictor needs two or more columns that sum to about 1 or 100 in 80% of its rows.
    """
    columns_by_predictor = defaultdict[str, dict[str, Floats]](dict)
    for name, column in columns.items():
        predictor, colon, suffix = name.rpartition(":")
        if colon and predictor:
            columns_by_predictor[predictor][suffix.strip()] = column
    for class_columns in columns_by_predictor.values():
        row_sums = np.nansum(list(class_columns.values()), axis=0)
        row_sums = row_sums[row_sums > 0]
        is_normalized = np.minimum(np.abs(row_sums - 1), np.abs(row_sums / 100 - 1)) < 0.06
        if len(class_columns) < 2 or is_normalized.sum() < 0.8 * len(row_sums):
            return ()
    suffixes = (suffix for by_class in columns_by_predictor.values() for suffix in by_class)
    return tuple(dict.fromkeys(suffixes))
