"""Assigning each column of a wide table its role: ID, predictor, or set aside with a reason."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from suel.arrays import Floats
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.arrays import check_predictor_count
from suel.io.columns import id_inference, roles, votes
from suel.io.columns.leakage import LEAK_P_VALUE, find_label_leaks
from suel.io.columns.numbers import DIGIT_BY_BOOLEAN, has_conflicting_decimal_points
from suel.io.columns.patterns import format_shell_option
from suel.io.columns.roles import ColumnExclusions
from suel.io.columns.values import count_levels, get_maximum, has_fractions
from suel.io.head_sample import parse_head_column
from suel.io.options import ResolvedOptions, get_missing_spellings
from suel.io.source import DecimalMark, Source
from suel.tables.class_columns import (
    Classes,
    detect_nominal_codes,
    is_probability_column,
    parse_classes,
)

# In a head sample with fewer rows than this, no column is treated as constant.
MIN_CONSTANT_ROWS = 10
NOT_A_CLASS = "not one of the classes"


@dataclass(frozen=True, kw_only=True)
class ColumnRoles:
    """The roles of a wide table's columns, and the head values that they were inferred from.

    Attributes:
        id_columns: The columns that identify a row.
        predictors: The columns that hold predictors' scores or votes.
        set_aside: For each column that is neither an ID nor a predictor, the reason.
        numeric_values: The head values (rows,) of each candidate column that parses as numbers.
        label_values: The head values (rows,) of each numeric column that looks like a label.
        has_decimal_points: For each candidate column with a cell in the head, whether it uses
            decimal points although the source uses decimal commas.
        constant_values: The value of each undeclared column that is constant in the head.
        vote_words: The words that votes are written in, or () if there are none.
        classes: The classes, or () for a table of scores or of binary votes.
        vote_word_columns: The columns that hold `vote_words`, even those that look like labels.
        unstable_columns: The columns whose role one row could change.
    """

    id_columns: tuple[str, ...]
    predictors: tuple[str, ...]
    set_aside: Mapping[str, str]
    numeric_values: Mapping[str, Floats]
    label_values: Mapping[str, Floats]
    has_decimal_points: Mapping[str, bool]
    constant_values: Mapping[str, float]
    vote_words: Classes
    classes: Classes
    vote_word_columns: tuple[str, ...]
    unstable_columns: tuple[str, ...]


def assign_column_roles(
    options: ResolvedOptions, source: Source, head: pl.DataFrame
) -> ColumnRoles:
    """Decide the role of each column of `source` from `options` and from the `head` sample.

    Raises:
        InputError: If a role is ambiguous, a declared predictor has an unusable type, or the
            number of predictors is 0 or above the limit.
    """
    # `reasons` says why each column is set aside, and holds None for one that may be a predictor.
    id_columns = _select_id_columns(options, source, head)
    reasons = {
        name: _get_declared_reason(name, options, id_columns, source) for name in source.header
    }
    candidates = [name for name, reason in reasons.items() if reason is None]

    # Set aside what is not numeric, and numbers that are not scores, such as counters and labels.
    has_decimal_points = {
        name: has_conflicting_decimal_points(head[name], source.decimal_mark)
        for name in candidates
        if head[name].count()
    }
    numeric, type_reasons = _parse_candidates(candidates, has_decimal_points, options, source, head)
    exclusions = _find_exclusions(numeric, options, source)
    reasons.update(type_reasons)
    reasons.update(exclusions.reasons)
    id_columns = id_columns or _find_numeric_id(head, exclusions.reasons)

    # Recognize votes and classes.
    scores = {name: values for name, values in numeric.items() if not reasons[name]}
    constants = _find_constants(scores, head, options, source)
    varying_scores = {name: values for name, values in scores.items() if name not in constants}
    text_columns = {name: head[name] for name in candidates if reasons[name] == roles.TEXT}
    vote_words, classes = _infer_vote_words_and_classes(options, varying_scores, text_columns)
    vote_reasons: dict[str, str | None] = {}
    if classes or (vote_words and text_columns):
        vote_candidates = [*varying_scores, *constants, *text_columns]
        vote_reasons = _find_vote_columns(options, head, vote_candidates, vote_words)
    if classes:
        reasons |= {
            name: NOT_A_CLASS for name in scores if not is_probability_column(name, classes)
        }
    reasons |= vote_reasons

    # The user's declarations override every inference.
    for name in options.declared_columns.intersection(candidates):
        if reasons[name] == roles.NOT_NUMBERS:
            raise InputError(
                f"Column '{name}' of {source.display_name} holds {head[name].dtype}, not scores. "
                "Convert it to numbers or leave it out."
            )
        reasons[name] = None
    predictors = tuple(options.model_columns or (name for name in candidates if not reasons[name]))

    # Set aside the predictors that determine a column that looks like a label.
    labels = {name: numeric[name] for name in numeric if reasons[name] == roles.LABEL_LIKE}
    leaks: list[str] = []
    if not classes:
        _reject_ambiguous_columns(exclusions.ambiguous, source)
        predictor_values = {name: numeric[name] for name in predictors if name in numeric}
        leaks = _find_certain_leaks(predictor_values, labels, options.declared_columns)
        reasons.update(dict.fromkeys(leaks, roles.DETERMINES_LABEL))
        predictors = tuple(name for name in predictors if name not in leaks)
        check_predictor_count(len(predictors), source.display_name)
    if not predictors:
        raise InputError(
            f"No column of {source.display_name} holds scores: it has "
            f"{format_names(source.header)}. Check that it is the right file, name the predictors "
            "with --columns or their answers with --classes, or give each predictor's file."
        )
    return ColumnRoles(
        id_columns=id_columns,
        predictors=predictors,
        set_aside={
            name: reason for name, reason in reasons.items() if reason and name not in id_columns
        },
        numeric_values=numeric,
        label_values=labels,
        has_decimal_points=has_decimal_points,
        constant_values=constants,
        vote_words=vote_words,
        classes=classes,
        vote_word_columns=tuple(vote_reasons),
        unstable_columns=(*exclusions.unstable, *leaks),
    )


def _select_id_columns(
    options: ResolvedOptions, source: Source, head: pl.DataFrame
) -> tuple[str, ...]:
    """Return the ID columns that `options` names, or else those inferred from `head`."""
    if options.id_columns:
        return tuple(options.id_columns)
    assigned_columns = {
        *options.declared_columns,
        *options.excluded_columns,
        *source.set_aside,
        options.label_column or "",
    }
    return tuple(id_inference.find_id_columns(head, source.decimal_mark, assigned_columns))


def _get_declared_reason(
    name: str, options: ResolvedOptions, id_columns: Sequence[str], source: Source
) -> str | None:
    """Return why `options` or the file format rule out column `name` as a predictor, or None."""
    if name in id_columns:
        return "the ID"
    if name == options.label_column:
        return roles.LABEL
    if name in options.excluded_columns:
        return roles.EXCLUDED
    if options.selected_columns is not None:
        return None if name in options.selected_columns else roles.NOT_SELECTED
    return None if name in options.declared_columns else source.set_aside.get(name)


def _parse_candidates(
    candidates: Sequence[str],
    has_decimal_points: Mapping[str, bool],
    options: ResolvedOptions,
    source: Source,
    head: pl.DataFrame,
) -> tuple[dict[str, Floats], dict[str, str]]:
    """Parse the `candidates` columns of `head` as numbers.

    Returns:
        The values (rows,) of each numeric column, and the reason for setting each other one aside.
    """
    numeric: dict[str, Floats] = {}
    reasons: dict[str, str] = {}
    for name in candidates:
        decimal_mark: DecimalMark = "." if has_decimal_points.get(name) else source.decimal_mark
        parsed = parse_head_column(head[name], decimal_mark, options.markers)
        if isinstance(parsed, str):
            reasons[name] = parsed
        else:
            numeric[name] = parsed
    return numeric, reasons


def _find_exclusions(
    numeric: Mapping[str, Floats], options: ResolvedOptions, source: Source
) -> ColumnExclusions:
    """Return which `numeric` columns are not scores, ignoring those that the user named in full."""
    declared = options.declared_columns
    if source.is_array or declared.issuperset(numeric):
        return ColumnExclusions({}, [], [])
    unnamed = [name for name in id_inference.get_unnamed_columns(source.header) if name in numeric]
    exclusions = roles.find_exclusions(numeric, unnamed)
    return ColumnExclusions(
        {name: reason for name, reason in exclusions.reasons.items() if name not in declared},
        [name for name in exclusions.ambiguous if name not in declared],
        [name for name in exclusions.unstable if name not in declared],
    )


def _reject_ambiguous_columns(ambiguous: Sequence[str], source: Source) -> None:
    """Raise InputError if there are `ambiguous` columns, which may be folds or predictors."""
    if ambiguous:
        raise InputError(
            f"Column {format_names(ambiguous)} of {source.display_name} splits the rows into "
            "numbered parts of similar size, and follows the scores only weakly. Add "
            f"{format_shell_option('--exclude', ambiguous)} if it is a fold or a batch. If it is "
            "a predictor, name it in --higher, --lower or --columns."
        )


def _find_numeric_id(head: pl.DataFrame, reasons: Mapping[str, str]) -> tuple[str, ...]:
    """Return the name of the first column if it is unique and `reasons` marks it as an index."""
    name = head.columns[0]
    is_index = reasons.get(name) in (roles.INDEX, roles.COUNTER, roles.UNCORRELATED)
    return tuple(id_inference.find_unique_prefix(head, [name])) if is_index else ()


def _find_constants(
    scores: Mapping[str, Floats], head: pl.DataFrame, options: ResolvedOptions, source: Source
) -> dict[str, float]:
    """Return the value of each undeclared column of `scores` that is constant in the head.

    A column that is TRUE throughout is a vote that has yet to vary, and is left for the fit to give
    weight 0. The result is empty if every column is constant.
    """
    if source.is_array or head.height < MIN_CONSTANT_ROWS:
        return {}
    constants = {
        name: float(values[0])
        for name, values in scores.items()
        if values[0] == values[-1]
        and (values == values[0]).all()
        and name not in options.declared_columns
        and str(head[name][0]).lower() not in DIGIT_BY_BOOLEAN
    }
    return constants if len(constants) < len(scores) else {}


def _infer_vote_words_and_classes(
    options: ResolvedOptions, scores: Mapping[str, Floats], text_columns: Mapping[str, pl.Series]
) -> tuple[Classes, Classes]:
    """Return the words that votes are written in, and the classes. Either may be ().

    They come from `options`, else from column names of the form predictor:class, else from integer
    codes in `scores`, else from the cells of `text_columns`. Two words found in the cells are a
    binary vote, and give no classes.
    """
    if options.vote_words or options.model_columns is not None:
        return options.vote_words, options.classes
    suffixes = votes.infer_class_suffixes(scores)
    if len(suffixes) > 1:
        classes = parse_classes(suffixes)
        return classes, classes
    if options.label_column and not options.directions and scores:
        codes = detect_nominal_codes(np.transpose(list(scores.values())))
        if codes:
            classes = parse_classes(codes)
            return classes, classes
    score_column_count = sum(np.isfinite(values).any() for values in scores.values())
    if score_column_count >= 3 or any(map(has_fractions, scores.values())):
        # The table has real scores, so its undeclared text columns are annotations, not votes.
        text_columns = {
            name: cells for name, cells in text_columns.items() if name in options.declared_columns
        }
    missing_tokens = [marker.token for marker in options.markers]
    vote_words = votes.infer_vote_vocabulary(text_columns, missing_tokens, 3)
    return vote_words, vote_words if len(vote_words) > 2 else ()


def _find_vote_columns(
    options: ResolvedOptions, head: pl.DataFrame, candidates: Sequence[str], vote_words: Classes
) -> dict[str, str | None]:
    """Find the `candidates` whose cells are `vote_words`.

    Returns:
        For each such column, `roles.LABEL_LIKE` if it is named like a label, and else None.
    """
    vote_columns = []
    for name in candidates:
        if is_probability_column(name, vote_words):
            continue
        missing_tokens = get_missing_spellings(options.markers, name)
        if votes.is_vote_column(head[name], vote_words, missing_tokens):
            vote_columns.append(name)
    label_columns = roles.find_label_columns(dict.fromkeys(vote_columns, np.zeros(1)))
    return {name: roles.LABEL_LIKE if name in label_columns else None for name in vote_columns}


def _find_certain_leaks(
    scores: Mapping[str, Floats], labels: Mapping[str, Floats], declared: Collection[str]
) -> list[str]:
    """Return the names of the `scores` that determine a binary column of `labels`.

    Names in `declared` are never returned.
    """
    leaks = []
    for label in labels.values():
        if count_levels(label) != 2:
            continue
        binary_label = np.where(np.isnan(label), np.nan, label == get_maximum(label))
        p_values = find_label_leaks(scores, binary_label)
        leaks += [
            name for name in p_values if p_values[name] < LEAK_P_VALUE and name not in declared
        ]
    return list(dict.fromkeys(leaks))
