"""The head sample: the first rows of a source, from which the column roles are inferred."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from operator import or_

import polars as pl

from suel.arrays import Floats
from suel.errors import NoRowsError
from suel.io.columns import roles
from suel.io.columns.markers import MissingMarker, replace_markers_with_nan
from suel.io.columns.numbers import is_text_column, parse_numbers
from suel.io.options import get_missing_spellings
from suel.io.source import Chunk, DecimalMark, Source

# The head has HEAD_ROWS rows. For a wide table it is limited to HEAD_CELLS cells, but never to
# fewer than MIN_HEAD_ROWS rows.
HEAD_ROWS = 20_000
MIN_HEAD_ROWS = 1_000
HEAD_CELLS = 1 << 20


def get_head_row_count(source: Source) -> int:
    """Return the maximum number of rows in the head sample of `source`, given its column count."""
    column_count = max(1, len(source.header))
    return min(HEAD_ROWS, max(MIN_HEAD_ROWS, HEAD_CELLS // column_count))


def read_head_sample(
    chunks: Iterator[Chunk], source: Source, row_count: int | None = None
) -> tuple[pl.DataFrame, Iterator[Chunk]]:
    """Read the first rows of `chunks`. They do not depend on where the chunk boundaries fall.

    Args:
        chunks: The chunks of `source`, which this function partly consumes.
        source: The opened file or frame.
        row_count: The maximum number of rows to read. By default, `get_head_row_count(source)`.

    Returns:
        The first rows, and an iterator over all the non-empty chunks from the start.

    Raises:
        NoRowsError: If `chunks` has no rows.
    """
    row_count = row_count or get_head_row_count(source)
    chunks = filter(lambda chunk: chunk.frame.height, chunks)
    head_chunks: list[Chunk] = []
    rows_read = 0
    while rows_read < row_count and (chunk := next(chunks, None)):
        head_chunks.append(chunk)
        rows_read += chunk.frame.height
    if not head_chunks:
        raise NoRowsError(f"{source.display_name} has no rows of scores. Check that it is whole.")
    frames = [chunk.frame for chunk in head_chunks]
    head = pl.concat(frames, how="vertical_relaxed") if len(frames) > 1 else frames[0]
    head = head.head(row_count)
    if not source.is_typed:
        head = _trim_empty_rows(head)
    return head, chain(iter(head_chunks), chunks)


def parse_head_column(
    cells: pl.Series, decimal_mark: DecimalMark, markers: Sequence[MissingMarker]
) -> Floats | str:
    """Parse one column of the head sample as numbers.

    Returns:
        The values (rows,), with NaN for empty cells and for `markers`. If the column is not
        numeric, the reason for setting it aside instead: `roles.TEXT` or `roles.NOT_NUMBERS`.
    """
    name = cells.name
    if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
        text = cells.cast(pl.String)
        cells = parse_numbers(text, decimal_mark, get_missing_spellings(markers, name)).alias(name)
        if is_text_column(text, cells):
            return roles.TEXT
    elif not (cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null)):
        return roles.NOT_NUMBERS
    values = cells.cast(pl.Float64).to_numpy()[:, None]
    return replace_markers_with_nan(values, [name], markers)[:, 0]


def _trim_empty_rows(head: pl.DataFrame) -> pl.DataFrame:
    """Drop trailing empty rows, which spreadsheets export and which would hide an ID column."""
    if any(cell is not None for cell in head.row(-1)):
        return head
    filled_rows = reduce(or_, (cells.is_not_null() for cells in head)).arg_true()
    return head.head(filled_rows[-1] + 1) if len(filled_rows) else head
