"""Reading a table in long form, which has one row for each (ID, predictor, value) answer.

It is pivoted into a sparse matrix, so memory grows with the number of answers.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
lazy from scipy.sparse import csr_array

from suel.arrays import Floats, Ints
from suel.errors import InputError
from suel.formatting import format_count, format_names
from suel.io.arrays import check_predictor_count
from suel.io.columns import data_dependence, votes
from suel.io.columns.ids import format_row_ids
from suel.io.columns.markers import (
    MissingMarker,
    reject_undeclared_sentinels,
    replace_markers_with_nan,
    serialize_markers,
)
from suel.io.columns.numbers import is_text_column, parse_numbers
from suel.io.labels.checks import exclude_label_leaks
from suel.io.labels.parsing import parse_label_codes, resolve_label_codes
from suel.io.options import ResolvedOptions, get_missing_spellings, resolve_read_options
from suel.io.plan import ReadPlan, describe_vote_polarity
from suel.io.score_parsing import parse_chunk_scores
from suel.io.source import Chunk, Source
from suel.statistics.moments import MIN_OVERLAP
from suel.tables.class_columns import Classes, build_class_column_names, detect_nominal_codes
from suel.tables.provenance import Provenance
from suel.tables.ranges import ColumnRanges
from suel.tables.table import BLOCK_CELLS, MIN_BLOCK_ROWS, Table

# Integer values are tested for being class codes on this many IDs, and answers for each ID.
CLASS_SAMPLE_ROWS = 5000
CLASS_SAMPLE_ANSWERS = 100


@dataclass(frozen=True)
class _AnswerTriplets:
    """The non-missing answers of a long table, in coordinate format. Each array is (answers,).

    Attributes:
        row_indices: The row of the wide table, which is one for each ID.
        predictor_indices: The index of the predictor.
        values: The score, or the index of the vote or class.
    """

    row_indices: Ints
    predictor_indices: Ints
    values: Floats


def read_long_table(
    source: Source, chunk: Chunk, long_columns: Sequence[str], options: Mapping[str, Any]
) -> Table:
    """Pivot a long table into a checked Table with a row for each ID and a column per predictor.

    Args:
        source: The opened file or frame.
        chunk: All the rows of `source`.
        long_columns: One or more ID columns, then the predictor column and the value column.
        options: The keyword arguments of `suel.read`, except `long` and `sheet`.
    """
    *id_columns, predictor_column, value_column = long_columns
    chunk = _drop_blank_rows(chunk, long_columns)
    frame = chunk.frame
    model_predictors = options["names"]
    label_column = resolve_read_options(
        source, label=options["label"], partial=options["partial"]
    ).label_column

    row_indices, first_id_rows = _factorize_keys(frame, id_columns)
    name_indices, first_name_rows = _factorize_keys(frame, [predictor_column])
    ids = frame.select(pl.selectors.by_name(id_columns))[first_id_rows]
    names = format_row_ids(frame[first_name_rows], [predictor_column])
    if (names == "").any() or any(column.has_nulls() for column in ids):
        raise InputError(
            f"Some rows of {source.display_name} have no {format_names(long_columns[:-1])}. Fill "
            "them in."
        )

    # The remaining options name predictors, which are the columns of the pivoted table.
    resolved = resolve_read_options(
        replace(source, header=tuple(names), id_columns=()),
        **{key: value for key, value in options.items() if key not in ("names", "id", "label")},
    )
    predictors = _select_predictors(names, resolved, model_predictors)
    vote_words, classes = _infer_vote_words_and_classes(frame[value_column], source, resolved)
    global_markers = [marker for marker in resolved.markers if not marker.columns]
    values = _parse_values(chunk, source, value_column, vote_words, global_markers)
    for marker in resolved.markers:
        if marker.columns:
            is_in_scope = names.is_in(list(marker.columns)).to_numpy()[name_indices]
            values = np.where((values == marker.numeric_value) & is_in_scope, np.nan, values)
    index_by_name = names.replace_strict(predictors, range(len(predictors)), default=-1).to_numpy()
    answers = _collect_answers(row_indices, index_by_name[name_indices], values)
    del values  # `answers` may hold a filtered copy.
    if not len(answers.values):
        raise InputError(
            f"{source.display_name} holds no answers of these predictors. Check --long."
        )

    if not vote_words and model_predictors is None:
        suspects = ColumnRanges.from_block(answers.values[:, np.newaxis]).find_outlying_codes()
        reject_undeclared_sentinels(suspects, [value_column], global_markers, source.display_name)
    if not classes and model_predictors is None and not resolved.directions:
        classes, answers = _infer_classes_from_values(answers, len(predictors), vote_words)
    table = _pivot_answers(answers, len(ids), predictors, classes)
    labels = None
    if label_column is not None:
        labels = _read_labels(chunk, source, label_column, classes, row_indices, len(ids))

    # A predictor that the user named must be in the table, unless the sites share their options.
    # Any other that is rare could be added or removed by a single row.
    required: Collection[str] = () if options["partial"] else resolved.declared_columns
    if model_predictors is not None:
        required = predictors
    rare = [name for name in _find_rare_predictors(answers, predictors) if name not in required]
    read_options = {
        "long": list(long_columns),
        "missing": serialize_markers(resolved.markers, [*predictors, value_column]),
    }
    if vote_words and not classes:
        read_options["words"] = list(map(str, vote_words))
    inferred_words = () if resolved.vote_words or classes else vote_words
    provenance = Provenance(
        set_aside={
            name: "not in --long"
            for name in source.header
            if name not in (*long_columns, label_column)
        },
        id_columns=tuple(id_columns),
        sheet=source.sheet,
        read_options=read_options,
        has_inferred_classes=bool(classes) and not resolved.classes,
        declared_columns=resolved.declared_columns,
        id_parts=tuple(id_columns),
        data_dependencies=(
            *source.data_dependencies,
            *data_dependence.describe_vote_words(inferred_words),
            *data_dependence.describe_rare_columns(rare),
        ),
    )
    table = replace(
        table,
        ids=lambda: format_row_ids(ids, id_columns),
        id_batches=lambda: iter([format_row_ids(ids, id_columns)]),
        labels=labels,
        directions={name: sign for name, sign in resolved.directions.items() if name in predictors},
        absent=tuple(name for name in predictors if name in resolved.absent_columns),
        warnings=(
            *source.warnings,
            *chunk.warnings,
            *table.warnings,
            *describe_vote_polarity(vote_words, classes, resolved),
        ),
        provenance=provenance,
    )
    return exclude_label_leaks(table)


def _drop_blank_rows(chunk: Chunk, long_columns: Sequence[str]) -> Chunk:
    """Return `chunk` without the separator rows in which all the `long_columns` are empty."""
    if not all(chunk.frame[name].has_nulls() for name in long_columns):
        return chunk
    has_value = pl.any_horizontal(pl.selectors.by_name(long_columns).is_not_null())
    is_filled = chunk.frame.select(has_value).to_series()
    line_numbers = np.asarray(chunk.line_numbers)[is_filled].tolist()
    return replace(chunk, frame=chunk.frame.filter(is_filled), line_numbers=line_numbers)


def _factorize_keys(frame: pl.DataFrame, key_columns: Sequence[str]) -> tuple[Ints, Ints]:
    """Number the distinct values of the `key_columns` of `frame`, in order of first appearance.

    Returns:
        The number of each row's key (rows,), and the first row that has each key (keys,).
    """
    key = frame[key_columns[0]]
    # Small non-negative integers can index a lookup table directly, without hashing.
    is_small_integer = (
        len(key_columns) == 1
        and key.dtype.is_integer()
        and key.is_between(0, 8 * len(key)).sum() == len(key)
    )
    if not is_small_integer:
        key_text = format_row_ids(frame, key_columns)
        key = key_text.cast(pl.Categorical(pl.Categories.random())).to_physical()
    codes = key.to_numpy()
    # The last write to an index wins, so writing in reverse records each code's first row.
    lookup = np.empty(codes.max() + 1, np.int32)
    lookup[codes[::-1]] = np.arange(len(codes), dtype=np.int32)[::-1]
    first_rows = np.sort(lookup[np.bincount(codes) > 0])
    # Reuse the table to map each code to its rank by first appearance.
    lookup[codes[first_rows]] = np.arange(len(first_rows))
    return lookup[codes], first_rows


def _select_predictors(
    names: pl.Series, options: ResolvedOptions, model_predictors: Sequence[str] | None
) -> list[str]:
    """Return the predictors to read, in column order.

    For a binary model these are its `model_predictors`. Otherwise they are the `names` that
    `options` selects, sorted with words first and then integers by value.
    """
    if model_predictors is not None and not options.classes:
        return list(model_predictors)
    ordered = sorted(names, key=lambda name: (len(name) if name.isdecimal() else 0, name))
    selected = options.selected_columns
    return [
        name
        for name in ordered
        if name not in options.excluded_columns and (not selected or name in selected)
    ]


def _infer_vote_words_and_classes(
    cells: pl.Series, source: Source, options: ResolvedOptions
) -> tuple[Classes, Classes]:
    """Return the vote words and the classes, from `options` or else from the value `cells`.

    Numeric cells give neither. Two words found in the cells are a binary vote, and give no classes.
    """
    if options.vote_words:
        return options.vote_words, options.classes
    if cells.dtype.is_numeric():
        return (), ()
    head = cells.head(1000).cast(pl.String)
    if not is_text_column(head, parse_numbers(head, source.decimal_mark)):
        return (), ()
    missing_tokens = get_missing_spellings(options.markers, cells.name)
    vote_words = votes.infer_vote_vocabulary({"": cells}, missing_tokens, 1)
    return vote_words, vote_words if len(vote_words) > 2 else ()


def _parse_values(
    chunk: Chunk,
    source: Source,
    value_column: str,
    vote_words: Classes,
    markers: Sequence[MissingMarker],
) -> Floats:
    """Return `value_column` as scores or indices into `vote_words` (rows,), with NaN if missing."""
    plan = ReadPlan(
        (value_column,),
        markers=markers,
        vote_words=vote_words,
        vote_columns=frozenset([value_column] if vote_words else []),
    )
    values, _ = parse_chunk_scores(chunk, source, plan)
    return replace_markers_with_nan(values, [value_column], markers)[:, 0]


def _collect_answers(row_indices: Ints, predictor_indices: Ints, values: Floats) -> _AnswerTriplets:
    """Return the answers whose value is not NaN and whose predictor index is not -1."""
    is_present = (predictor_indices >= 0) & ~np.isnan(values)
    if is_present.all():
        return _AnswerTriplets(row_indices, predictor_indices, values)
    return _AnswerTriplets(
        row_indices[is_present], predictor_indices[is_present], values[is_present]
    )


def _infer_classes_from_values(
    answers: _AnswerTriplets, predictor_count: int, vote_words: Classes
) -> tuple[Classes, _AnswerTriplets]:
    """Decide whether the integer values of `answers` are classes rather than scores.

    Three or more distinct values are classes if they are nominal codes. Two are classes, named by
    `vote_words` if there are any, if pairs of predictors share too few rows for a correlation.

    Returns:
        The classes and `answers` with class indices as values, or () and `answers` unchanged.
    """
    values = answers.values
    if (values[:200] % 1).any():
        return (), answers
    codes = np.unique(values)
    answers_per_row = np.bincount(answers.row_indices)
    if len(codes) == 2:
        ordered_pair_count = answers_per_row @ (answers_per_row - 1)
        if ordered_pair_count < MIN_OVERLAP * predictor_count * (predictor_count - 1) / 2:
            classes = vote_words or tuple(codes.astype(int).tolist())
            return classes, replace(answers, values=(values == codes[1]).astype(np.float64))
    if len(codes) < 3 or not detect_nominal_codes(_sample_answers(answers, answers_per_row)):
        return (), answers
    class_indices = codes.searchsorted(values).astype(np.float64)
    return tuple(codes.astype(int).tolist()), replace(answers, values=class_indices)


def _sample_answers(answers: _AnswerTriplets, answers_per_row: Ints) -> Floats:
    """Return the values of the first rows as a dense array, left-aligned and padded with NaN.

    Column j holds each row's j-th answer, whichever predictor gave it.
    """
    is_sampled = answers.row_indices < CLASS_SAMPLE_ROWS
    order = np.argsort(answers.row_indices[is_sampled], kind="stable")
    sorted_rows = answers.row_indices[is_sampled][order]
    row_starts = np.r_[0, answers_per_row.cumsum()]
    index_in_row = np.arange(len(sorted_rows)) - row_starts[sorted_rows]
    # Shift the values by 1, so that the sparse matrix's implicit 0 means no answer.
    shifted_values = answers.values[is_sampled][order] + 1
    matrix = csr_array((shifted_values, (sorted_rows, index_in_row)))
    shifted_sample = matrix[:, :CLASS_SAMPLE_ANSWERS].toarray()
    sample: Floats = np.where(shifted_sample, shifted_sample - 1, np.nan)
    return sample


def _pivot_answers(
    answers: _AnswerTriplets, row_count: int, predictors: Sequence[str], classes: Classes
) -> Table:
    """Return `answers` as a wide table of `row_count` rows that is backed by a sparse matrix.

    It has a column for each of `predictors`, or with `classes` one for each predictor and class.
    Repeated answers by one predictor about one row are averaged, with a warning.
    """
    row_indices, predictor_indices = answers.row_indices, answers.predictor_indices
    answer_count = len(row_indices)

    def build_sparse_matrix(entries: Floats, column_indices: Ints, column_count: int) -> csr_array:
        """Return the sum of the answers' `entries` at their rows and `column_indices`."""
        coordinates = (row_indices.astype(np.int32), column_indices.astype(np.int32))
        return csr_array((entries, coordinates), (row_count, column_count))

    counts = build_sparse_matrix(
        np.ones(answer_count, np.int32), predictor_indices, len(predictors)
    )
    repeat_count = answer_count - counts.nnz
    weights = 1 / counts[row_indices, predictor_indices] if repeat_count else np.ones(answer_count)
    if classes:
        class_columns = predictor_indices * len(classes) + answers.values.astype(np.int64)
        matrix = build_sparse_matrix(weights, class_columns, len(predictors) * len(classes))
    else:
        check_predictor_count(len(predictors), "The table")
        matrix = build_sparse_matrix(weights * answers.values, predictor_indices, len(predictors))

    def iter_batches() -> Iterator[Floats]:
        """Yield dense blocks of rows. A missing score is NaN, and a missing class vote all 0."""
        block_row_count = max(MIN_BLOCK_ROWS, BLOCK_CELLS // matrix.shape[1])
        for start in range(0, row_count, block_row_count):
            rows = slice(start, start + block_row_count)
            block = matrix[rows].toarray()
            yield block if classes else np.where(counts[rows].toarray(), block, np.nan)

    warning = (
        f"On {format_count(repeat_count, 'row')} a predictor answers an ID again. Its answers were "
        "averaged."
    )
    table = Table(tuple(predictors), iter_batches, warnings=(warning,) if repeat_count else ())
    if classes:
        names = build_class_column_names(predictors, classes)
        return replace(table, names=names, classes=classes, sparse_matrix=matrix)
    return replace(table, ranges=table.sum_blocks(ColumnRanges.from_block))


def _read_labels(
    chunk: Chunk,
    source: Source,
    label_column: str,
    classes: Classes,
    row_indices: Ints,
    row_count: int,
) -> Floats:
    """Return a label for each ID (`row_count`,): the last one among its long rows, or NaN.

    `row_indices` gives the row of the wide table for each row of `chunk`.
    """
    codes = parse_label_codes(chunk, source, label_column, classes)
    is_known = ~np.isnan(codes)
    row_codes = np.full(row_count, np.nan)
    row_codes[row_indices[is_known]] = codes[is_known]
    return resolve_label_codes(row_codes, source.display_name, classes)


def _find_rare_predictors(answers: _AnswerTriplets, predictors: Sequence[str]) -> list[str]:
    """Return the names of the `predictors` whose `answers` cover at most one ID."""
    rows, predictor_indices = answers.row_indices, answers.predictor_indices
    last_rows = np.zeros(len(predictors), rows.dtype)
    last_rows[predictor_indices] = rows
    is_other_row = rows != last_rows[predictor_indices]
    other_row_counts = np.bincount(predictor_indices[is_other_row], minlength=len(predictors))
    return [name for name, count in zip(predictors, other_row_counts, strict=True) if not count]
