"""Read CSV, TSV and other delimited text, one block at a time.

polars parses regular blocks, in which each line is one complete row. The csv module parses the
rest: it is much slower, but it tolerates stray quotes and reports the line on which a row starts.
"""

import codecs
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import IO

import numpy as np
import polars as pl

from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns.data_dependence import describe_decimal_mark
from suel.io.formats.dialect import (
    DelimitedSchema,
    infer_cells_per_row,
    infer_file_decimal_mark,
    infer_null_tokens,
    infer_separator,
    iter_rows,
    sample_lines,
)
from suel.io.formats.header import find_header, find_modal_row_length, is_name_row, is_summary_row
from suel.io.formats.text_blocks import iter_text_blocks
from suel.io.formats.vcf import VCF_SIGNATURE, expand_annotation_fields
from suel.io.source import MAX_COLUMNS, Chunk, Source, check_column_count, deduplicate_header
from suel.tables.threads import map_in_threads


def open_delimited(
    stream: IO[bytes],
    display_name: str,
    *,
    allow_space_separator: bool = True,
    keep_blank_lines: bool = False,
) -> Source:
    """Infer the dialect and header of the delimited text in `stream`, and return it as a Source.

    Args:
        stream: The decompressed bytes. The Source's chunks consume it, so they can be read once.
        display_name: The name of the input in error messages.
        allow_space_separator: Whether a space or | may be the separator.
        keep_blank_lines: Whether blank lines in a one-column table are rows, even at its end.
    """
    blocks = iter_text_blocks(stream, display_name)
    first_block = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
    lines, skipped_line_count = sample_lines(first_block)
    _check_text_encoding(first_block, display_name)
    _check_separator_counts(lines, display_name)
    if first_block.startswith(VCF_SIGNATURE):
        separator = "\t"
    else:
        separator = infer_separator(lines, display_name, allow_space_separator)

    indexed_rows = list(iter_rows(lines, separator, display_name))
    rows = [row for _, row in indexed_rows]
    if not any(any(row) and not row[0].startswith("#") for row in rows):
        raise InputError(
            f"{display_name} is empty. Give a table with a header and one row per sample."
        )
    check_column_count(max(map(len, rows)), display_name)
    if keep_blank_lines and find_modal_row_length(rows) == 1:
        rows = [row or [""] for row in rows]

    header = find_header(rows)
    has_data_rows = header.first_data_index < len(rows)
    skipped_line_count += indexed_rows[header.first_data_index][0] if has_data_rows else len(lines)
    # An undecodable byte becomes U+FFFD. A name need only be the same on every read, not exact.
    column_names, _ = deduplicate_header(
        re.sub(r"\\x[89a-f][0-9a-f]", "\ufffd", name) for name in header.names
    )
    column_names, set_aside = _adapt_multiclass_output_header(column_names)

    data_rows = [row for row in rows[header.first_data_index :] if any(row)]
    infer_mark = partial(infer_file_decimal_mark, separator=separator)
    decimal_mark = infer_mark(data_rows)
    schema = DelimitedSchema(
        display_name=display_name,
        separator=separator,
        column_names=column_names,
        null_token_by_numeric_column=infer_null_tokens(column_names, data_rows),
        has_decimal_comma=decimal_mark == ",",
        cells_per_row=infer_cells_per_row(data_rows, len(column_names)),
        keep_blank_lines=keep_blank_lines and len(column_names) == 1,
    )
    data_blocks = chain(first_block.split(b"\n", skipped_line_count)[skipped_line_count:], blocks)
    source = Source(
        display_name=display_name,
        header=column_names,
        header_cells=header.cells,
        iter_chunks=partial(_iter_chunks, data_blocks, skipped_line_count + 1, schema),
        line_unit="line",
        decimal_mark=decimal_mark,
        warnings=header.warnings,
        data_dependencies=tuple(describe_decimal_mark(data_rows, infer_mark)),
        set_aside=set_aside,
    )
    return expand_annotation_fields(source, first_block)


def _check_text_encoding(first_block: bytes, display_name: str) -> None:
    """Raise InputError if `first_block` starts with an undecodable byte, or has many NUL bytes."""
    prefix = first_block[:400]
    if prefix.startswith(b"\\x") or prefix.count(0) > len(prefix) // 10:
        raise InputError(
            f"{display_name} is not UTF-8 text, nor Parquet, Excel or .npy. If it is a table in "
            "UTF-16 or another format, save it as CSV UTF-8."
        )


def _check_separator_counts(lines: Sequence[str], display_name: str) -> None:
    """Raise InputError if any of `lines` could have more than MAX_COLUMNS cells.

    Counting unquoted separators enforces the limit before any line is split.
    """
    for line in lines:
        if len(line) > MAX_COLUMNS:
            unquoted = re.sub('"[^"]*"', "", line)
            check_column_count(1 + max(map(unquoted.count, "\t,;|")), display_name)


def _adapt_multiclass_output_header(
    column_names: tuple[str, ...],
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Rename the class columns of suel's own multiclass scores.csv to suel:CLASS.

    They then read as one predictor's probabilities. Any other header is returned unchanged.

    Returns:
        The column names, and the columns to exclude, each with the reason.
    """
    if column_names[:3] != ("id", "class", "probability") or len(column_names) <= 4:
        return column_names, {}
    renamed = (name if name == "matched" else f"suel:{name}" for name in column_names[3:])
    set_aside = dict.fromkeys(column_names[1:3], "follows from the other columns")
    return (*column_names[:3], *renamed), set_aside


def _iter_chunks(
    blocks: Iterator[bytes],
    first_line_number: int,
    schema: DelimitedSchema,
    verbatim_columns: Collection[str],
) -> Iterator[Chunk]:
    """Parse each of `blocks` into a Chunk, with lines numbered from `first_line_number`.

    `verbatim_columns` stay text even if they contain only numbers.
    """

    def iter_numbered_blocks() -> Iterator[tuple[bytes, int, bool]]:
        """Yield each block, the number of its first line, and whether it is the last block."""
        line_number = first_line_number
        for block, next_block in pairwise(chain(blocks, [b""])):
            yield block, line_number, not next_block
            if next_block:
                line_number += _count_character(block, "\n")

    def parse_block(numbered_block: tuple[bytes, int, bool]) -> Chunk | None:
        """Parse one item of `iter_numbered_blocks`. Return None if it contains only a footer."""
        block, line_number, is_last = numbered_block
        block, footer_warnings = _strip_footer(block, schema) if is_last else (block, [])
        if not block:
            return None
        chunk = _parse_regular_block(block, line_number, schema, verbatim_columns)
        if chunk is None:
            chunk = _parse_irregular_block(block, line_number, schema)
        return Chunk(chunk.frame, chunk.line_numbers, (*chunk.warnings, *footer_warnings))

    # With two threads, polars parses one block while the next is read.
    return filter(None, map_in_threads(parse_block, iter_numbered_blocks(), max_threads=2))


def _strip_footer(block: bytes, schema: DelimitedSchema) -> tuple[bytes, list[str]]:
    """Remove trailing notes, summary rows and blank lines from the last `block` of a file.

    Trailing rows of empty cells are kept as data, unless the footer has a note or a summary row.

    Returns:
        The remaining bytes, and a warning for each note or summary row that was removed.
    """
    warnings = []
    end = len(block.rstrip(b"\n"))
    empty_rows_end = len(block) if schema.keep_blank_lines else 0
    while end:
        start = block.rfind(b"\n", 0, end - 1) + 1
        line = block[start:end].decode()
        if line.count('"') % 2:  # The line ends a multiline cell.
            break
        row = next((row for _, row in iter_rows([line], schema.separator, schema.display_name)), [])
        if any(row) and not line.startswith("```"):
            is_note_or_summary = len(row) == 1 or is_summary_row(row)
            if len(schema.column_names) == 1 or not is_note_or_summary:
                break
            warnings.append(f"Left out {format_names([line.strip()])}, below the table.")
        elif not any(row) and len(row) >= schema.cells_per_row and line.strip(" \n"):
            empty_rows_end = empty_rows_end or end
        end = start
    if empty_rows_end and not warnings:
        end = empty_rows_end
    return block[:end], warnings


def _parse_regular_block(
    block: bytes, first_line_number: int, schema: DelimitedSchema, verbatim_columns: Collection[str]
) -> Chunk | None:
    """Parse `block` with polars. Return None unless every line is exactly one complete row.

    Columns of plain numbers become Float64, except for `verbatim_columns`. The rest stay text.
    """
    # With decimal commas, polars would still parse 1.234 as a fraction and not as 1234.
    can_parse_floats = not (schema.has_decimal_comma and b"." in block)
    null_token_by_float_column = {
        name: token
        for name, token in schema.null_token_by_numeric_column.items()
        if can_parse_floats and name not in verbatim_columns
    }
    frame = _try_read_csv(block, schema, null_token_by_float_column)
    if frame is None and null_token_by_float_column:
        frame = _try_read_csv(block, schema, {})
    if frame is None:
        return None
    text_columns = [column for column in frame if column.dtype == pl.String]
    if b'"' in block:
        line_count = _count_character(block, "\n") + (not block.endswith(b"\n"))
        if frame.height != line_count or f'{schema.separator} "'.encode() in block:
            return None
    # polars silently pads short rows with nulls, so detect them by counting separators.
    if frame[:, -1].has_nulls():
        quoted_separator_count = sum(
            int(column.str.count_matches(schema.separator, literal=True).sum())
            for column in text_columns
        )
        separator_count = _count_character(block, schema.separator) - quoted_separator_count
        if separator_count != frame.height * (frame.width - 1):
            return None
    frame = frame.with_columns(
        column.str.strip_chars().replace("", None) for column in text_columns
    )
    omitted_names = schema.column_names[schema.cells_per_row :]
    frame = frame.with_columns(pl.lit(None, pl.String).alias(name) for name in omitted_names)
    return Chunk(frame, range(first_line_number, first_line_number + frame.height))


def _count_character(data: bytes, character: str) -> int:
    """Return the number of occurrences of the ASCII `character` in `data`."""
    segments = np.array_split(np.frombuffer(data, np.uint8), 1 + (len(data) >> 19))
    return sum(int(np.count_nonzero(segment == ord(character))) for segment in segments)


def _try_read_csv(
    block: bytes, schema: DelimitedSchema, null_token_by_float_column: Mapping[str, str | None]
) -> pl.DataFrame | None:
    """Return `block` as parsed by `polars.read_csv`, or None if polars raises an error.

    The columns in `null_token_by_float_column` are parsed as Float64, and the others as String.
    """
    names = schema.column_names[: schema.cells_per_row]
    dtypes: dict[str, type[pl.DataType]] = {
        name: pl.Float64 if name in null_token_by_float_column else pl.String for name in names
    }
    null_values = {name: token for name in names if (token := null_token_by_float_column.get(name))}
    try:
        return pl.read_csv(
            block,
            has_header=False,
            separator=schema.separator,
            schema=dtypes,
            null_values=null_values or None,
            decimal_comma=schema.has_decimal_comma,
        )
    except pl.exceptions.PolarsError:
        return None


def _parse_irregular_block(block: bytes, first_line_number: int, schema: DelimitedSchema) -> Chunk:
    """Parse `block` into text columns with the csv module.

    Blank lines and comments are skipped. Short rows are padded with nulls, with a warning.

    Raises:
        InputError: If a second table starts, a row has too many cells, or a quote is unclosed.
    """
    column_count = len(schema.column_names)
    rows = []
    line_numbers = []
    short_line_numbers = []
    # The last blank or comment line, as long as only rows of names have followed it. Otherwise 0.
    blank_line_number = 0
    lines = list(io.StringIO(block.decode()))
    for line_index, row in iter_rows(lines, schema.separator, schema.display_name):
        line_number = first_line_number + line_index
        if schema.keep_blank_lines:
            row = row or [""]
        is_short = len(row) < schema.cells_per_row
        if is_short and (not any(row) or row[0].startswith("#")):
            blank_line_number = line_number
            continue
        if blank_line_number and not is_name_row(row):
            blank_line_number = 0
        if blank_line_number and schema.null_token_by_numeric_column and sum(map(bool, row)) > 2:
            raise InputError(
                f"A second table starts after line {blank_line_number:,} of {schema.display_name}. "
                "Save each in a file of its own."
            )
        _check_row_cells(row, line_number, schema)
        if is_short:
            short_line_numbers.append(line_number)
        cells = [cell or None for cell in row[:column_count]]
        rows.append(cells + [None] * (column_count - len(row)))
        line_numbers.append(line_number)
    frame = pl.DataFrame(rows, dict.fromkeys(schema.column_names, pl.String), orient="row")
    if not short_line_numbers:
        return Chunk(frame, line_numbers)
    warning = (
        f"Line {short_line_numbers[0]:,} has fewer cells than the header "
        f"({len(short_line_numbers):,} lines in all). Their last columns were read as missing; "
        "check that the file is whole."
    )
    return Chunk(frame, line_numbers, (warning,))


def _check_row_cells(row: Sequence[str], line_number: int, schema: DelimitedSchema) -> None:
    """Raise InputError if `row` has values beyond the header, or a cell with an unclosed quote."""
    column_count = len(schema.column_names)
    if any(islice(row, column_count, None)):
        raise InputError(
            f"Line {line_number:,} of {schema.display_name} has {len(row)} cells, but the header "
            f"has {column_count}. Put quotes around any cell that holds {schema.separator!r}."
        )
    if any(cell.count(schema.separator) >= column_count > 1 and "\n" in cell for cell in row):
        raise InputError(
            f"A quote on line {line_number:,} of {schema.display_name} is not closed, and "
            "swallows the rows after it. Close or remove it."
        )
