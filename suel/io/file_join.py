"""Joining several files by ID into one Source."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from pathlib import Path
from typing import Any

import polars as pl

from suel.errors import InputError
from suel.formatting import format_count, format_names
from suel.io.auxiliary_files import read_all_rows
from suel.io.columns.id_inference import (
    find_id_columns,
    find_unique_prefix,
    get_unnamed_columns,
    is_row_numbering,
)
from suel.io.columns.ids import format_row_ids
from suel.io.columns.numbers import has_conflicting_decimal_points, parse_numbers
from suel.io.columns.patterns import format_shell_option, match_columns
from suel.io.columns.values import has_fractions
from suel.io.formats.detection import open_source
from suel.io.source import Chunk, DecimalMark, Source

# If at least this many files all agree on a column, it is metadata rather than a prediction.
MIN_FILES_FOR_SHARED_COLUMNS = 3


@dataclass(frozen=True)
class _KeyedFile:
    """One file's rows, with their IDs in a first column `id` that replaces the `key_columns`."""

    frame: pl.DataFrame
    key_columns: tuple[str, ...]
    has_implicit_ids: bool
    source: Source
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _MergedColumn:
    """A column that several files have.

    Attributes:
        values: For each ID, the first non-null value among the files, as text.
        conflict_count: The number of IDs for which two files have different values.
    """

    values: pl.Series
    conflict_count: int


def join_files(paths: Sequence[Any], id_patterns: Sequence[str], sheet: str | None) -> Source:
    """Return the full outer join by ID of the files at `paths`.

    A column that several files have is kept once if they agree on it. Otherwise each copy is
    renamed after its file.

    Args:
        paths: The files.
        id_patterns: The --id option. If it is empty, each file's ID columns are inferred.
        sheet: The worksheet to read from each workbook.
    """
    files = [_read_keyed_file(path, id_patterns, sheet) for path in paths]
    if all(file.has_implicit_ids and is_row_numbering(file.frame["id"]) for file in files):
        raise InputError(
            f"Files are joined by ID, and {paths[0]} only numbers its rows. Name the ID column "
            f"with --id, or add {format_shell_option('--id', files[0].key_columns)} if all the "
            "files have the same rows in the same order."
        )
    all_ids = pl.concat(file.frame.select("id") for file in files).unique(maintain_order=True)
    frames = [
        all_ids.join(file.frame, "id", "left", maintain_order="left").drop("id") for file in files
    ]
    merged = _merge_repeated_columns(frames)
    columns = _name_joined_columns(frames, _get_distinct_stems(paths), merged)
    metadata_columns = [
        name for name in merged if name in columns and _is_in_every_file(name, frames)
    ]
    warnings = [warning for file in files for warning in file.warnings]
    for path, file in zip(paths, files, strict=True):
        if missing_count := len(all_ids) - len(file.frame):
            warnings.append(
                f"{path} lacks {format_count(missing_count, 'ID')} of the other files, so its "
                "scores are missing there."
            )
    dependencies = [message for file in files for message in file.source.data_dependencies]
    if unstable := [name for name, column in merged.items() if column.conflict_count == 1]:
        dependencies.append(
            f"The files disagree on {format_names(unstable)} for a single ID, which decides the "
            "names of the columns. Correct that row, or join the files into one."
        )
    joined = all_ids.with_columns(column.alias(name) for name, column in columns.items())
    return Source(
        display_name="the files",
        header=tuple(joined.columns),
        iter_chunks=lambda _: iter([Chunk(joined, range(1, len(joined) + 1))]),
        decimal_mark=".",
        is_typed=True,
        set_aside=dict.fromkeys(metadata_columns, "the same in every file"),
        warnings=tuple(warnings),
        header_from_rows=any(file.source.header_from_rows for file in files),
        id_parts=files[0].key_columns,
        data_dependencies=tuple(dependencies),
    )


def _get_distinct_stems(paths: Sequence[Any]) -> list[str]:
    """Return each file's name without extensions, or each path without its last if names repeat."""
    stems = [Path(path).name.partition(".")[0] for path in paths]
    if len(set(stems)) < len(stems):
        return [str(Path(path).with_suffix("")) for path in paths]
    return stems


def _merge_repeated_columns(frames: Sequence[pl.DataFrame]) -> dict[str, _MergedColumn]:
    """Merge the copies of each column that is in more than one of the row-aligned `frames`."""
    file_counts = Counter(name for frame in frames for name in frame.columns)
    merged = {}
    for name, file_count in file_counts.items():
        if file_count > 1:
            copies = [frame[name].cast(pl.String) for frame in frames if name in frame.columns]
            values = reduce(pl.Series.fill_null, copies)
            conflicts = [(copy != values).fill_null(False) for copy in copies]
            merged[name] = _MergedColumn(values, int(reduce(or_, conflicts).sum()))
    return merged


def _name_joined_columns(
    frames: Sequence[pl.DataFrame], stems: Sequence[str], merged: Mapping[str, _MergedColumn]
) -> dict[str, pl.Series]:
    """Return the columns of all the `frames` under distinct names.

    A repeated column is named after its file's entry in `stems` if it is the file's only column.
    Otherwise it is taken once from `merged`, or named stem:column if its copies conflict.
    """
    columns = {}
    for stem, frame in zip(stems, frames, strict=True):
        for name in frame.columns:
            if name not in merged:
                columns[name] = frame[name]
            elif frame.width == 1:
                columns[stem] = frame[name]
            elif merged[name].conflict_count:
                columns[f"{stem}:{name}"] = frame[name]
            else:
                columns[name] = merged[name].values
    return columns


def _is_in_every_file(name: str, frames: Sequence[pl.DataFrame]) -> bool:
    """Return whether some row has a value in column `name` of all the row-aligned `frames`.

    The result is False for fewer than MIN_FILES_FOR_SHARED_COLUMNS frames.
    """
    if len(frames) < MIN_FILES_FOR_SHARED_COLUMNS:
        return False
    if any(name not in frame.columns for frame in frames):
        return False
    return reduce(and_, (frame[name].is_not_null() for frame in frames)).any()


def _read_keyed_file(path: Any, id_patterns: Sequence[str], sheet: str | None) -> _KeyedFile:
    """Read the file at `path`, keyed by the columns of `id_patterns` or else by inferred ones.

    Raises:
        InputError: If the file has no ID columns, or an ID repeats.
    """
    with open_source(path, sheet, is_sheet_optional=True) as source:
        chunk = read_all_rows(source)
    decimal_mark = source.decimal_mark
    frame = chunk.frame.filter(~pl.all_horizontal(pl.all().is_null()))
    declared = list(source.id_columns or match_columns(id_patterns or ["id"], source.header, None))
    key_columns = (
        declared
        or find_id_columns(frame, decimal_mark, ())
        or _find_edge_columns(frame, decimal_mark)
    )
    if not key_columns:
        raise InputError(
            f"Files are joined by ID, and {path} has none: its columns are "
            f"{format_names(source.header)}. Name those that identify a row with --id."
        )
    ids = format_row_ids(frame, key_columns)
    if ids.is_duplicated().any():
        raise InputError(
            f"Files are joined by ID, and some repeat in {path}. Name all the columns that "
            "identify a row with --id."
        )
    unnamed = get_unnamed_columns(source.header)
    value_columns = [
        _convert_decimal_commas(frame[name], decimal_mark).alias(name)
        for name in source.header
        if name not in (*key_columns, "id", *unnamed, *source.set_aside)
        and not frame[name].dtype.is_nested()
    ]
    return _KeyedFile(
        frame=pl.DataFrame([ids, *value_columns]),
        key_columns=tuple(key_columns),
        has_implicit_ids=not declared and key_columns[0] in unnamed,
        source=source,
        warnings=(*source.warnings, *chunk.warnings),
    )


def _convert_decimal_commas(cells: pl.Series, decimal_mark: DecimalMark) -> pl.Series:
    """Rewrite the numbers among the text `cells` with decimal points, if `decimal_mark` is ","."""
    if decimal_mark != "," or cells.dtype != pl.String:
        return cells
    if has_conflicting_decimal_points(cells, decimal_mark):
        return cells
    values = parse_numbers(cells, decimal_mark)
    is_not_number = values.is_nan().fill_null(True)
    return cells.zip_with(is_not_number, values.cast(pl.String))


def _find_edge_columns(frame: pl.DataFrame, decimal_mark: DecimalMark) -> list[str]:
    """Return the first two of three columns if they are the node pairs of an edge list, else []."""
    pair = frame.columns[:2]
    if frame.width != 3 or any(frame[name].dtype.is_nested() for name in pair):
        return []
    if any(has_fractions(parse_numbers(frame[name], decimal_mark).to_numpy()) for name in pair):
        return []
    return pair if find_unique_prefix(frame, pair) == pair else []
