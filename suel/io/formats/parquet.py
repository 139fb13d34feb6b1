"""Read Parquet files, and directories of them, in bounded memory."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from suel.errors import InputError
from suel.io.source import Chunk, Source, check_column_count, deduplicate_header

# The streaming engine of polars prefetches entire row groups, about a gigabyte at a time. Reading
# slices of at most this size bounds the memory instead.
SLICE_CELLS = 1 << 24
SLICE_ROWS = 1 << 19
CHUNK_CELLS = 1 << 19
MIN_CHUNK_ROWS = 2048
# A file of up to this many cells is decoded column by column, regardless of its row groups.
MAX_COLUMNWISE_CELLS = 1 << 25

_PANDAS_INDEX_PREFIX = "__index_level_"


def open_parquet(data: Path | bytes, display_name: str) -> Source:
    """Return a Source for `data`: a Parquet file, its bytes, or a directory of Parquet files."""
    files = list_parquet_files(data) if isinstance(data, Path) else []
    scan = pl.scan_parquet(files or data, glob=False)
    # pandas stores an unnamed index last. Move it first, where a CSV file would have it.
    stored_names = sorted(
        scan.collect_schema(), key=lambda name: not name.startswith(_PANDAS_INDEX_PREFIX)
    )
    check_column_count(len(stored_names), display_name)
    header, warnings = deduplicate_header(
        "" if name.startswith(_PANDAS_INDEX_PREFIX) else name for name in stored_names
    )
    scan = scan.select(pl.selectors.by_name(stored_names))
    scan = scan.rename(dict(zip(stored_names, header, strict=True)))
    is_small = count_scan_rows(scan) * len(header) <= MAX_COLUMNWISE_CELLS
    return Source(
        display_name=display_name,
        header=header,
        iter_chunks=lambda _: _iter_columnwise_chunks(scan) if is_small else iter_scan_chunks(scan),
        is_typed=True,
        scan=scan,
        files=tuple(files),
        warnings=warnings,
    )


def _iter_columnwise_chunks(scan: pl.LazyFrame) -> Iterator[Chunk]:
    """Decode all of `scan` a few columns at a time, then yield its rows in chunks.

    Decoding all columns at once would take twice the memory. Each chunk's Float64 columns share one
    contiguous array, so polars converts them to NumPy without a copy.
    """
    schema = scan.collect_schema()
    row_count = count_scan_rows(scan)
    float_names = [name for name in schema if schema[name] == pl.Float64]
    rows_per_chunk = max(MIN_CHUNK_ROWS, 4 * CHUNK_CELLS // len(schema))
    chunk_starts = range(0, row_count, rows_per_chunk)
    buffers = deque(
        np.empty((len(float_names), min(rows_per_chunk, row_count - start)))
        for start in chunk_starts
    )

    has_nulls = False
    columns_per_read = max(1, CHUNK_CELLS // max(row_count, 1), len(float_names) // 32)
    for first_index in range(0, len(float_names), columns_per_read):
        names = float_names[first_index : first_index + columns_per_read]
        decoded = scan.select(pl.selectors.by_name(names)).collect()
        for column_index, column in enumerate(decoded, first_index):
            has_nulls |= column.has_nulls()
            for start, buffer in zip(chunk_starts, buffers, strict=True):
                buffer[column_index] = column.slice(start, rows_per_chunk).to_numpy()

    other_columns = scan.select(~pl.selectors.by_name(float_names)).collect()
    for start in chunk_starts:
        columns = {column.name: column for column in other_columns.slice(start, rows_per_chunk)}
        for name, values in zip(float_names, buffers.popleft(), strict=True):
            columns[name] = pl.Series(name, values, nan_to_null=has_nulls)
        frame = pl.DataFrame([columns[name] for name in schema])
        yield Chunk(frame, range(start + 1, start + 1 + frame.height))


def list_parquet_files(path: Path) -> list[Path]:
    """Return the Parquet files under the directory `path` in name order, or `[path]` for a file.

    Files and directories whose names start with . or _ are skipped.

    Raises:
        InputError: If the directory contains no Parquet file.
    """
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in path.rglob("*")
        if file.suffix.lower() in {".parquet", ".pq"}
        and file.is_file()
        and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise InputError(
            f"{path} is a folder with no Parquet files in it. Name the file, or several to "
            "join them by ID."
        )
    # Shorter names sort first, so that part.2 precedes part.10.
    return sorted(files, key=lambda file: (file.parent, len(file.name), file.name))


def iter_scan_chunks(scan: pl.LazyFrame) -> Iterator[Chunk]:
    """Yield the rows of `scan` in chunks, holding at most SLICE_CELLS cells in memory."""
    column_count = max(8, len(scan.collect_schema()))
    # Round down to a power of two. Most row group sizes are one, and a slice that spans two row
    # groups decodes both.
    exponent = (SLICE_CELLS // column_count).bit_length() - 1
    rows_per_slice = min(SLICE_ROWS, 1 << exponent)
    rows_per_chunk = max(MIN_CHUNK_ROWS, CHUNK_CELLS // column_count)
    row_number = 1
    for start in range(0, count_scan_rows(scan), rows_per_slice):
        for frame in scan.slice(start, rows_per_slice).collect().iter_slices(rows_per_chunk):
            yield Chunk(frame, range(row_number, row_number + frame.height))
            row_number += frame.height


def count_scan_rows(scan: pl.LazyFrame) -> int:
    """Return the number of rows in the lazy frame `scan`."""
    return int(scan.select(pl.len()).collect().item())
