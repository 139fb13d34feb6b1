"""Decide which numeric columns are predictors, and which are labels, IDs, folds and the like.

A label that is mistaken for a predictor inflates every estimate of accuracy.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from suel.arrays import Floats
from suel.io.columns.values import (
    correlate_ranks,
    count_decimals,
    count_levels,
    get_maximum,
    is_counter,
    is_integer_valued,
    iter_leave_one_out,
)
from suel.tables import naming
from suel.tables.naming import has_word, split_words

# The (rows,) values of each column, by name.
type Columns = Mapping[str, Floats]

# Exclusion reasons, as `Table.set_aside` shows them.
TEXT = "text"
EMPTY = "empty"
NOT_NUMBERS = "not numbers"
LABEL = "the label"
NOT_SELECTED = "not selected"
EXCLUDED = "excluded"
LABEL_LIKE = "looks like a label"
DETERMINES_LABEL = "determines the label"
CONSTANT = "the same in every row"
POSITION = "a position"
IDENTIFIER = "an identifier"
INDEX = "an index"
ROW_INDEX = "a row index"
COUNTER = "counts the rows"
UNCORRELATED = "whole numbers that no score follows"
FOLD = "splits the rows into equal parts"
AGGREGATE = "sums up the other columns"
MEASURED = "looks like the measurement that the others predict"

# A rank correlation below this is treated as zero, even if it is statistically significant.
MIN_CORRELATION = 0.05
MAX_FOLDS = 20
# The largest fold of a grouped split is at most this many times the size of the smallest.
MAX_FOLD_IMBALANCE = 2.5


@dataclass(frozen=True)
class ColumnExclusions:
    """The numeric columns that are not predictors.

    Attributes:
        reasons: Why each is excluded, by column name.
        ambiguous: Columns that may be folds or weak predictors. The user must decide.
        unstable: Columns, excluded or not, whose role could change with one row's values.
    """

    reasons: dict[str, str]
    ambiguous: list[str]
    unstable: list[str]


def find_exclusions(columns: Columns, unnamed_columns: Sequence[str] = ()) -> ColumnExclusions:
    """Return which numeric `columns` are not predictors, judged by their names and values.

    Args:
        columns: The first rows of each column, by name.
        unnamed_columns: The leading columns with no name, where R and pandas write an index.
    """
    word_counts = Counter(word for name in columns for word in set(split_words(name)))
    reasons = dict.fromkeys(find_label_columns(columns), LABEL_LIKE)
    reasons |= dict.fromkeys(unnamed_columns, ROW_INDEX)
    unstable = []
    for name, column in columns.items():
        for reason, predicate in _iter_name_rules(name, word_counts):
            is_match = predicate(column)
            if any(predicate(subsample) != is_match for subsample in iter_leave_one_out(column)):
                unstable.append(name)
            if is_match and reason != LABEL_LIKE:
                reasons.setdefault(name, reason)

    def select_remaining() -> Columns:
        """Return the columns that have not been excluded so far."""
        return {name: column for name, column in columns.items() if name not in reasons}

    # These rules compare rows or columns, so any single row may change their result.
    for reason, find_columns in _RELATIONAL_RULES:
        excluded = find_columns(select_remaining())
        reasons |= dict.fromkeys(excluded, reason)
        unstable += excluded
    ambiguous = _find_folds(select_remaining(), MAX_FOLD_IMBALANCE)
    return ColumnExclusions(reasons, ambiguous, list(dict.fromkeys(unstable)))


def find_label_columns(columns: Columns) -> list[str]:
    """Return the `columns` whose names and level counts indicate ground-truth labels."""
    labels = [
        name
        for name, column in columns.items()
        if (predicate := _get_label_rule(name)) and predicate(column)
    ]
    # If there are many columns such as label_1 or rater2_label, they are votes.
    votes = [
        name for name in labels if len(split_words(name)) > 1 and "true" not in split_words(name)
    ]
    if len(votes) >= 3 and 2 * len(votes) >= len(columns) - len(labels):
        truth_words = frozenset({"truth", "gold", "outcome"})
        return [name for name in labels if name not in votes or has_word(name, truth_words)]
    return labels


def is_numeric_reason(reason: str) -> bool:
    """Return whether `reason` excludes a numeric column that the user could make a predictor."""
    return reason not in (TEXT, EMPTY, NOT_NUMBERS, NOT_SELECTED, LABEL)


def _get_label_rule(name: str) -> Callable[[Floats], bool] | None:
    """Return the predicate on values under which the column `name` is a label.

    The result is None if `name` does not suggest a label.
    """
    words = split_words(name)
    if not words or has_word(name, naming.PREDICTION_WORDS):
        return None
    if "".join(words) in naming.LABEL_WORDS or sorted(words) == ["true", "y"]:
        return lambda column: True
    if has_word(name, naming.LABEL_WORDS):
        return lambda column: count_levels(column) <= 3
    if naming.BINARY_LABEL_WORDS.issuperset(set(words) - {"is", "has"}):
        return lambda column: count_levels(column) <= 2
    return None


def _iter_name_rules(
    name: str, word_counts: Mapping[str, int]
) -> Iterator[tuple[str, Callable[[Floats], bool]]]:
    """Yield each exclusion reason that `name` suggests, with a predicate on the column's values.

    `word_counts` has, for each word, the number of column names that contain it.
    """

    def is_index(column: Floats) -> bool:
        """Return whether `column` has only integers, and at least one."""
        return is_integer_valued(column) and not np.isnan(column).all()

    def is_large_index(column: Floats) -> bool:
        """Return whether `column` has only integers, with a maximum above 10."""
        return is_integer_valued(column) and get_maximum(column) > 10

    words = split_words(name)
    if label_rule := _get_label_rule(name):
        yield LABEL_LIKE, label_rule
    if naming.is_measurement_name(name):
        yield MEASURED, lambda column: True
    if name.startswith(naming.UNNAMED):
        yield EMPTY, lambda column: bool(np.isnan(column).all())
    if has_word(name, naming.GENE_POSITION_WORDS):
        yield POSITION, lambda column: True
    if has_word(name, naming.CHROMOSOME_WORDS):
        yield POSITION, is_index
    if has_word(name, naming.POSITION_WORDS):
        yield POSITION, is_large_index
    if has_word(name, naming.COUNT_WORDS):
        yield "a count", is_large_index
    if naming.is_id_name(name):
        yield IDENTIFIER, is_large_index
    # A word that several columns share, as in fold_1 to fold_5, names the models of those folds.
    is_partition = not has_word(name, naming.PREDICTION_WORDS) and any(
        word in naming.PARTITION_WORDS and word_counts[word] < naming.MIN_FAMILY_SIZE
        for word in words
        if not words[-1].isdecimal()
    )
    if is_partition or "".join(words) in naming.INDEX_NAMES | naming.PARTITION_WORDS:
        yield INDEX, is_index


def _find_counters(columns: Columns) -> list[str]:
    """Return the `columns` that count the rows.

    A predictor's ranks also do if the table is sorted by them, so rankings are exempt.
    """

    def is_ranking(name: str) -> bool:
        """Return whether `name` is like tool_rank, or else whether most columns are rankings."""
        if "rank" in split_words(name):
            return len(split_words(name)) > 1
        ranking_count = sum(
            is_integer_valued(column) and 2 * count_levels(column) > len(column)
            for column in columns.values()
        )
        return 2 * ranking_count > len(columns)

    return [name for name, column in columns.items() if is_counter(column) and not is_ranking(name)]


def _find_aggregates(columns: Columns) -> list[str]:
    """Return the `columns` that are named like a mean or a sum, and are linear in the row sum."""
    aggregates: list[str] = []
    for name in (name for name in columns if name.lower() in naming.AGGREGATE_NAMES):
        others = [columns[other] for other in columns if other not in (name, *aggregates)]
        if len(others) < 2:
            continue
        pair = np.array([columns[name], np.nansum(others, axis=0)])
        pair = pair[:, np.isfinite(pair).all(0)]
        if pair.shape[1] > 2 and pair.std(1).all() and np.corrcoef(pair)[0, 1] > 0.999:
            aggregates.append(name)
    return aggregates


def _split_off_scale_integers(columns: Columns) -> tuple[list[str], list[Floats]]:
    """Return the names of integer `columns` above the scale of the scores, and the score columns.

    The scores are three or more columns with fractions, or else votes or ratings on one scale. Both
    lists are empty if there are fewer than three.
    """
    maxima = {
        name: get_maximum(column) for name, column in columns.items() if is_integer_valued(column)
    }
    scores = [column for name, column in columns.items() if name not in maxima]
    max_on_scale = 1.0
    if len(scores) < 3 and maxima:
        max_on_scale = 2 * max(float(np.median(list(maxima.values()))), 1)
        scores += [columns[name] for name in maxima if maxima[name] <= max_on_scale <= 20]
    integer_names = [
        name
        for name in maxima
        if maxima[name] > max_on_scale
        and not has_word(name, naming.SCORE_WORDS)
        and count_levels(columns[name]) > 2
    ]
    return (integer_names, scores) if len(scores) >= 3 else ([], [])


def _find_uncorrelated_integers(columns: Columns) -> list[str]:
    """Return the integer `columns` that correlate with no score, such as counts and numeric IDs."""
    integer_names, scores = _split_off_scale_integers(columns)
    if not integer_names:
        return []
    correlations, overlap_counts = correlate_ranks(
        [columns[name] for name in integer_names], scores
    )
    significance_threshold = np.sqrt(2 * np.log(len(scores) / 0.02) / overlap_counts)
    is_correlated = (correlations > significance_threshold) & (correlations > MIN_CORRELATION)
    return [name for name, row in zip(integer_names, is_correlated, strict=True) if not row.any()]


def _find_folds(columns: Columns, max_imbalance: float = 1.0) -> list[str]:
    """Return the integer `columns` that look like cross-validation fold numbers.

    Grouped or sorted folds correlate with the scores, but far less than the scores do with each
    other. The largest fold may have `max_imbalance` times the rows of the smallest.
    """

    def is_partition(column: Floats) -> bool:
        """Return whether `column` numbers a few balanced groups consecutively from 0 or 1."""
        levels, counts = np.unique(column, return_counts=True)
        is_consecutive = levels[0] in (0, 1) and (np.diff(levels) == 1).all()
        is_balanced = counts.min() >= 10 and counts.max() <= max_imbalance * counts.min() + 1
        return bool(is_consecutive and is_balanced and len(levels) <= MAX_FOLDS)

    integer_names, scores = _split_off_scale_integers(columns)
    candidates = [name for name in integer_names if is_partition(columns[name])]
    if not 0 < len(candidates) < naming.MIN_FAMILY_SIZE:  # Three or more would be ratings.
        return []
    scores = scores[:50]
    score_correlations, _ = correlate_ranks(scores, scores)
    median_score_correlation = np.median(score_correlations[np.triu_indices(len(scores), 1)])
    correlations, _ = correlate_ranks([columns[name] for name in candidates], scores)
    is_weak = np.median(correlations, axis=1) < median_score_correlation / 2
    return list(compress(candidates, is_weak))


def _find_measurements(columns: Columns) -> list[str]:
    """Return the `columns` that look like the regression target of a family of predictors.

    Estimates have the target's mean and a smaller variance. That also describes a noisy model, so
    either the family's affix must denote estimates, or the target must have fewer decimals.
    """
    family = naming.find_predictor_family(columns)
    if not family or not 0 < len(columns) - len(family.members) <= 2:
        return []
    estimates = np.array([columns[name] for name in family.members])

    def is_measurement(column: Floats) -> bool:
        """Return whether `column` could be the target that `estimates` predict."""
        is_complete = np.isfinite(column) & np.isfinite(estimates).all(0)
        if is_complete.sum() < 30:
            return False
        measured = column[is_complete]
        estimated = estimates[:, is_complete]
        has_same_mean = np.abs(estimated.mean(1) - measured.mean()).max() < measured.std() / 4
        has_larger_variance = measured.std() > estimated.std(1).max()
        has_fewer_decimals = count_decimals(measured) < min(map(count_decimals, estimated))
        has_target_evidence = has_fewer_decimals or family.affix in naming.ESTIMATE_WORDS
        if not (has_same_mean and has_larger_variance and has_target_evidence):
            return False
        correlations, _ = correlate_ranks([measured], list(estimated))
        return bool(np.median(correlations) > 0.3)

    non_members = (name for name in columns if name not in family.members)
    with np.errstate(over="ignore", invalid="ignore"):
        return [
            name
            for name in non_members
            if not has_word(name, naming.PREDICTION_WORDS - {"score"})
            and is_measurement(columns[name])
        ]


_RELATIONAL_RULES: tuple[tuple[str, Callable[[Columns], list[str]]], ...] = (
    (COUNTER, _find_counters),
    (AGGREGATE, _find_aggregates),
    (UNCORRELATED, _find_uncorrelated_integers),
    (FOLD, _find_folds),
    (MEASURED, _find_measurements),
)
