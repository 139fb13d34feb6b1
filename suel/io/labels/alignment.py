"""Align labels with a table's rows: by ID or pandas index if they have one, else by position."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from suel.arrays import Floats, Ints
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.auxiliary_files import read_all_rows
from suel.io.columns.id_inference import get_unnamed_columns, is_row_numbering
from suel.io.columns.ids import format_id_values, format_row_ids
from suel.io.columns.patterns import match_columns
from suel.io.formats.detection import open_source
from suel.io.labels.checks import check_alignment, exclude_label_leaks
from suel.io.labels.matching import match_labels
from suel.io.labels.parsing import parse_label_codes, parse_label_list, resolve_label_codes
from suel.tables.indexes import is_default_index, is_pandas, is_unnamed_integer_index
from suel.tables.naming import is_generated_name
from suel.tables.table import Table

# Names of a label column, in order of preference.
_LABEL_HEADERS = ("label", "labels", "target", "outcome", "y", "class", "truth")
_DISPLAY_NAME = "the labels"
_POSITION_REMEDY = "Pass labels.to_numpy() if they are in that order."
_ID_REMEDY = "Pass labels.to_dict() if the index holds IDs."


def align_labels(labels: Any, table: Table) -> Floats:
    """Return `labels` as one code per row of `table`: 1, 0 or a class index, or NaN if unknown.

    `labels` may be of any type that `attach_labels` accepts.
    """
    aligned = _align_by_type(labels, table).labels
    assert aligned is not None
    return aligned


def attach_labels(table: Table, labels: Any) -> Table:
    """Return `table` with `labels` aligned to its rows, and without predictors that leak them.

    `labels` is a path, a frame, a mapping by ID, a pandas Series or a sequence in row order.
    """
    return exclude_label_leaks(_align_by_type(labels, table))


def _align_by_type(labels: Any, table: Table) -> Table:
    """Return `table` with `labels` attached, using the alignment rule for their Python type."""
    if is_pandas(labels) and labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels.iloc[:, 0]
    if isinstance(labels, str | os.PathLike) or hasattr(labels, "columns"):
        return _align_table(labels, table)
    if isinstance(labels, Mapping):
        values = parse_label_list(list(labels.values()), table.classes)
        return _align_by_id(_format_keys(labels), values, table, _DISPLAY_NAME)
    if is_pandas(labels):
        return _align_series(labels.index, parse_label_list(labels, table.classes), table)
    return _align_in_order(parse_label_list(labels, table.classes), table)


def _align_series(index: Any, values: Floats, table: Table) -> Table:
    """Return `table` with the label `values` of a pandas Series attached, aligned by its `index`.

    `index` is matched to the table's pandas index if possible, and else to its IDs or row order.

    Raises:
        InputError: If another of those alignments fits the scores far better.
    """
    frame_index = table.provenance.pandas_index
    row_count = table.sum_blocks(len)
    if frame_index is not None and index.equals(frame_index):
        return _align_in_order(values, table)
    # Alignment by position is possible only with one label per row.
    positions = np.arange(len(values)) if len(values) == row_count else None
    if frame_index is not None and index.name in (None, frame_index.name):
        is_comparable = index.is_unique and frame_index.is_unique
        row_indices = frame_index.get_indexer(index) if is_comparable else np.empty(0, np.int64)
        if (row_indices >= 0).sum() == min(len(index), row_count):
            aligned = _assign_to_rows(row_indices, values, table, row_count)
            if positions is not None:
                check_alignment(
                    aligned, positions, values, "the order of the rows", _POSITION_REMEDY
                )
            elif table.ids and not table.provenance.has_implicit_ids:
                id_rows = _find_id_rows(_format_keys(index), table)
                check_alignment(aligned, id_rows, values, "the table's IDs", _ID_REMEDY)
            return aligned
    if positions is not None and is_default_index(index):
        return _align_in_order(values, table)
    keys = _format_keys(index)
    if positions is None:
        return _align_by_id(keys, values, table, _DISPLAY_NAME)
    if table.ids and keys.equals(table.ids()):
        return _align_in_order(values, table)
    # An array has no index to compare. It usually comes from the same frame as the Series.
    is_array = table.load_sample is not None and not table.ids and frame_index is None
    id_rows = _find_id_rows(keys, table)
    if is_array or (is_unnamed_integer_index(index) and (id_rows < 0).any()):
        aligned = _align_in_order(values, table)
        row_numbers = _parse_row_numbers(keys)
        check_alignment(
            aligned, row_numbers, values, "row numbers", "Sort the Series by its index."
        )
        return aligned
    aligned = _align_by_id(keys, values, table, _DISPLAY_NAME)
    check_alignment(aligned, positions, values, "the order of the rows", _POSITION_REMEDY)
    return aligned


def _align_table(data: Any, table: Table) -> Table:
    """Return `table` with the labels in the file or frame `data` attached.

    They are aligned by the ID columns of `data` if it has any, and else by position.
    """
    with open_source(data, keep_blank_lines=True) as source:
        chunk = read_all_rows(source)
    if not isinstance(data, str | os.PathLike):
        source = replace(source, display_name="the frame of labels")
    header = list(source.header)
    index_columns = get_unnamed_columns(header) if len(header) > 1 else []
    named_columns = header[len(index_columns) :]
    key_columns = _find_key_columns(
        named_columns, table.provenance.id_parts or table.provenance.id_columns
    )
    label_column = _find_label_column(
        [name for name in named_columns if name not in key_columns], source.display_name
    )
    codes = parse_label_codes(chunk, source, label_column, table.classes)
    values = resolve_label_codes(codes, source.display_name, table.classes)
    if len(values) and np.isnan(values).all():
        raise InputError(
            f"{source.display_name} has no label in it yet. Fill in its column of labels."
        )
    if index_columns:
        index_ids = format_row_ids(chunk.frame, index_columns)
        # R and pandas number the rows of every file, so such numbers need not refer to `table`.
        is_numbering = is_row_numbering(index_ids)
        has_matching_keys = (
            key_columns
            and (_find_id_rows(format_row_ids(chunk.frame, key_columns), table) >= 0).any()
        )
        if not key_columns and is_numbering and not _has_unnamed_ids(table):
            return _align_in_order(values, table)
        if not key_columns or not (is_numbering or has_matching_keys):
            key_columns = index_columns
    if not key_columns:
        # Trailing blank lines are unknown labels up to the table's last row, and ignored after it.
        row_count = table.sum_blocks(len)
        has_extra_labels = not np.isnan(values[row_count:]).all()
        return _align_in_order(values if has_extra_labels else values[:row_count], table)
    if table.ids is None and key_columns[0].lower() != "id" and key_columns != index_columns:
        raise InputError(
            f"{source.display_name} gives labels by '{key_columns[0]}', but the table has no ID "
            "column. Name one with --id, or give only the column of labels, in the table's "
            "order."
        )
    ids = format_row_ids(chunk.frame, key_columns)
    is_non_empty = (ids.str.strip_chars(":") != "").to_numpy() | ~np.isnan(values)
    ids, values = ids.filter(is_non_empty), values[is_non_empty]
    if (
        key_columns == index_columns
        and is_row_numbering(ids)
        and (_find_id_rows(ids, table) < 0).any()
    ):
        return _align_in_order(values, table)
    return _align_by_id(ids, values, table, source.display_name)


def _has_unnamed_ids(table: Table) -> bool:
    """Return whether the IDs of `table` come from an unnamed index column."""
    return bool(table.ids and get_unnamed_columns(table.provenance.id_columns))


def _find_key_columns(header: Sequence[str], id_parts: Sequence[str]) -> list[str]:
    """Return the ID columns in the `header` of a label file, or [] if it has none.

    They are the score table's ID columns `id_parts` if all are present, else a column named id,
    else the first columns.
    """
    if id_parts and all(name in header and not is_generated_name(name) for name in id_parts):
        return list(id_parts)
    if named_id := list(match_columns(["id"], header, None))[:1]:
        return named_id
    candidates = list(header[:-1])
    if len(header) > 1 and header[0].lower() in ("label", "labels"):
        candidates = list(header[1:]) if len(header) == 2 else []
    key_count = len(id_parts) if len(candidates) >= len(id_parts) > 1 else 1
    return candidates[:key_count]


def _find_label_column(columns: Sequence[str], display_name: str) -> str:
    """Return the one of `columns` that contains the labels: by its name, or as the only column.

    Raises:
        InputError: If that is undecidable. `display_name` names the file in the message.
    """
    if not columns:
        raise InputError(f"{display_name} has only IDs. Add a column 'label' beside them.")
    label_columns = [name for word in _LABEL_HEADERS for name in columns if name.lower() == word]
    if not label_columns and len(columns) != 1:
        raise InputError(
            f"Cannot tell which column of {display_name} holds the labels: it has "
            f"{format_names(columns)} beside its IDs. Name that column 'label'."
        )
    return (label_columns or columns)[0]


def _align_in_order(values: Floats, table: Table) -> Table:
    """Return `table` with `values` as its labels. Raise InputError unless there is one per row."""
    row_count = table.sum_blocks(len)
    if len(values) != row_count:
        raise InputError(
            f"There are {len(values):,} labels for {row_count:,} rows, and no IDs. Give one for "
            "each row, empty or NaN where it is unknown, or give them by ID."
        )
    return replace(table, labels=values)


def _align_by_id(keys: pl.Series, values: Floats, table: Table, display_name: str) -> Table:
    """Return `table` with the label `values` on the rows whose IDs equal `keys`.

    Raises:
        InputError: If the keys do not match, or are row numbers that seem to be off by one.
    """
    aligned = match_labels(keys, values, table, display_name)
    if table.ids is None or table.provenance.has_implicit_ids:
        row_numbers = _parse_row_numbers(keys)
        remedy = "Key them as scores.csv does, or name the matching column with --id."
        check_alignment(aligned, row_numbers - 1, values, "row numbers from 1", remedy)
        if table.ids:
            check_alignment(aligned, row_numbers, values, "row numbers from 0", remedy)
    return aligned


def _assign_to_rows(row_indices: Ints, values: Floats, table: Table, row_count: int) -> Table:
    """Return `table` with the label `values` at `row_indices`, and NaN in its other rows.

    A value whose index is -1 is dropped. `row_count` is the number of rows in `table`.
    """
    labels = np.full(row_count, np.nan)
    is_matched = row_indices >= 0
    labels[row_indices[is_matched]] = values[is_matched]
    return replace(table, labels=labels)


def _format_keys(keys: Any) -> pl.Series:
    """Return Python `keys` as canonical text IDs, with the parts of a tuple joined by ":"."""
    return format_id_values(
        ":".join(format_id_values(key)) if isinstance(key, tuple) else key for key in keys
    )


def _parse_row_numbers(keys: pl.Series) -> Ints:
    """Return the text `keys` as integers, with -1 for a key that is not an integer."""
    return keys.cast(pl.Int64, strict=False).fill_null(-1).to_numpy()


def _find_id_rows(keys: pl.Series, table: Table) -> Ints:
    """Return, for each of `keys`, the index of the first row of `table` with that ID, or -1.

    A table without IDs uses its row numbers, from 0.
    """
    if table.ids:
        ids = table.ids()
    else:
        ids = pl.int_range(table.sum_blocks(len), eager=True).cast(pl.String)
    first_rows = ids.arg_unique()
    return keys.replace_strict(
        ids.gather(first_rows), first_rows, default=-1, return_dtype=pl.Int64
    ).to_numpy()
