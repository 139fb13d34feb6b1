"""Rows of results as CSV or JSON, a chunk at a time."""

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

Ids = pl.Series | Iterable[pl.Series] | None
Columns = Mapping[str, NDArray[Any] | pl.Series]

CHUNK_ROWS = 1 << 18


def write_scores(
    file: BinaryIO, ids: Ids, batches: Iterable[Columns], *, as_json: bool = False
) -> None:
    """Write each row's ID and columns to `file`, as CSV or as a JSON list, a chunk at a time.

    `batches` map column names to equally long arrays. If `ids` is None, rows are numbered from 0.
    """
    frames = _iter_output_frames(ids, batches)
    if not as_json:
        for index, frame in enumerate(frames):
            write_rows(file, frame, header=index == 0)
        return
    file.write(b"[")
    for index, frame in enumerate(frames):
        records = frame.write_json()[1:-1].encode()
        file.write(b"," + records if index else records)
    file.write(b"]\n")


def _iter_output_frames(ids: Ids, batches: Iterable[Columns]) -> Iterator[pl.DataFrame]:
    """Yield frames that pair the `batches` with their `ids`, which may be chunked differently."""
    id_chunks = iter([ids] if isinstance(ids, pl.Series) else ids or ())
    buffered_ids, row_offset = pl.Series(dtype=pl.String), 0
    for batch in batches:
        for chunk in pl.DataFrame(batch, nan_to_null=True).iter_slices(CHUNK_ROWS):
            if ids is None:
                chunk_ids = pl.Series(np.arange(row_offset, row_offset + len(chunk)))
            else:
                while len(buffered_ids) < len(chunk):
                    buffered_ids = pl.concat(
                        [buffered_ids, next(id_chunks).alias("")], rechunk=False
                    )
                chunk_ids, buffered_ids = buffered_ids[: len(chunk)], buffered_ids[len(chunk) :]
            row_offset += len(chunk)
            yield chunk.insert_column(0, chunk_ids.alias("id"))


def write_rows(
    file: BinaryIO, frame: pl.DataFrame, *, header: bool = True, separator: str = ","
) -> None:
    """Write `frame` to `file` as CSV, escaping text that a spreadsheet would run as a formula."""
    # Through a buffer, because polars would write past the file object and wrap its errors.
    buffer = io.BytesIO()
    texts = (_escape_formulas(column) for column in frame if column.dtype == pl.String)
    header_cells = _escape_formulas(pl.Series(frame.columns))
    frame = frame.with_columns(texts).rename(dict(zip(frame.columns, header_cells, strict=True)))
    frame.write_csv(buffer, include_header=header, separator=separator)
    file.write(buffer.getbuffer())


def _escape_formulas(cells: pl.Series) -> pl.Series:
    """Return `cells` with an apostrophe before each that a spreadsheet would run as a formula."""
    is_formula = cells.str.contains(r"^[-=+@\t\r]")
    if is_formula.any():
        is_formula &= cells.cast(pl.Float64, strict=False).is_null()
        cells = ("'" + cells).zip_with(is_formula, cells).alias(cells.name)
    return cells.replace("", None)
