"""Reading small files whole: predictors' groups and sources, and the IDs of a cohort."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import polars as pl

from suel.errors import InputError, NoRowsError
from suel.io.columns.ids import format_row_ids, strip_formula_escape
from suel.io.columns.patterns import match_columns
from suel.io.formats.detection import open_source
from suel.io.source import Chunk, Source
from suel.tables.naming import is_id_name

# A first row with one of these words, in the key or the value column, is a header.
_KEY_HEADERS = {"predictor", "predictors", "name", "column", "model", "score", "tool", "method"}
_VALUE_HEADERS = ("group", "source", "site", "team", "cluster")


def read_all_rows(source: Source, *, with_header: bool = False) -> Chunk:
    """Return all the rows of `source` as one chunk, with every cell's text preserved.

    Args:
        source: The opened file or frame.
        with_header: Treat the row that was read as the header as the first row of data.

    Raises:
        NoRowsError: If there are no rows.
    """
    chunks = list(source.iter_chunks(source.header))
    frames = [chunk.frame for chunk in chunks]
    if len(chunks) == 1:
        line_numbers = chunks[0].line_numbers
    else:
        line_numbers = list(chain.from_iterable(chunk.line_numbers for chunk in chunks))
    if with_header and source.header_cells:
        schema = dict.fromkeys(source.header, pl.String)
        frames.insert(0, pl.DataFrame([source.header_cells], schema, orient="row"))
        line_numbers = [1, *line_numbers]
    if not line_numbers:
        raise NoRowsError(f"{source.display_name} has no rows. Check that it is whole.")
    warnings = tuple(warning for chunk in chunks for warning in chunk.warnings)
    return Chunk(pl.concat(frames, how="vertical_relaxed"), line_numbers, warnings)


def read_predictor_mapping(path: str | Path, value_column: str | None = None) -> dict[str, str]:
    """Read a mapping from predictor name to group or source from the file at `path`.

    The file has two columns, with or without a header. A wider one, such as predictors.csv, must
    have the names in its first column and the values in the column `value_column`.

    Raises:
        InputError: If there is no value column, or a name has two different values.
    """
    with open_source(path) as source:
        header = [name.lower() for name in source.header]
        if value_column in header[1:]:
            value_index = header.index(value_column)
        elif len(header) == 2:
            value_index = 1
        else:
            raise InputError(
                f"{source.display_name} has {len(header)} columns. Give two: a predictor's name, "
                f"and its {value_column or 'group or source'}."
            )
        has_header = header[0] in _KEY_HEADERS or header[value_index] in _VALUE_HEADERS
        frame = read_all_rows(source, with_header=not has_header).frame
    keys = format_row_ids(frame, [source.header[0]])
    values = format_row_ids(frame, [source.header[value_index]])
    mapping: dict[str, str] = {}
    for key, value in zip(strip_formula_escape(keys), values, strict=True):
        if key and value and mapping.setdefault(key, value) != value:
            raise InputError(f"{path} lists '{key}' twice, with different values. Keep one.")
    return mapping


def read_ids(path: str | Path, id_patterns: Sequence[str] = ()) -> pl.Series:
    """Return the non-empty IDs in the file at `path`, as text.

    In a file of one column, the first line is a header only if it is named like an ID or matches
    `id_patterns`. In a wider file the IDs are in the columns that `id_patterns` matches, else in
    the column "id", else in the first column.
    """
    with open_source(path, allow_space_separator=False) as source:
        header = source.header
        if len(header) == 1:
            has_header = is_id_name(header[0]) or bool(match_columns(id_patterns, header, None))
            columns = list(header)
            chunk = read_all_rows(source, with_header=not has_header)
        else:
            matches = match_columns(id_patterns, header, None) or match_columns(
                ["id"], header, None
            )
            columns = list(matches) or [header[0]]
            chunk = read_all_rows(source)
    ids = format_row_ids(chunk.frame, columns)
    return ids.filter(ids != "")
