"""Open in-memory data: polars and pandas frames, mappings of columns, and arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl
lazy import pandas

from suel.errors import InputError
from suel.io.arrays import read_array
from suel.io.columns.ids import format_cell
from suel.io.source import Chunk, Source, deduplicate_header
from suel.tables.indexes import is_default_index, is_pandas, is_unnamed_integer_index
from suel.tables.table import Table


def open_frame(data: Any, *, is_partition: bool = False) -> Source:
    """Return `data` as a Source with a single chunk.

    Args:
        data: A polars or pandas frame, or anything else that `polars.DataFrame` accepts.
        is_partition: Whether `data` is a Dask partition. There, an unnamed integer index does not
            identify rows, so it is dropped.
    """
    warnings: tuple[str, ...] = ()
    pandas_index = None
    if isinstance(data, Mapping) and any(map(is_pandas, data.values())):
        data = _align_series(data)
    try:
        if is_pandas(data) and hasattr(data, "columns"):
            pandas_index = None if is_partition else data.index
            data, warnings = _convert_pandas_frame(data, is_partition)
        frame = data.collect() if isinstance(data, pl.LazyFrame) else pl.DataFrame(data)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"Cannot make a table of this {type(data).__name__}. Pass a path, a NumPy array, or "
            "a pandas or polars frame."
        ) from error
    return Source(
        display_name="the table",
        header=tuple(frame.columns),
        iter_chunks=lambda _: iter([Chunk(frame, range(1, frame.height + 1))]),
        is_typed=True,
        warnings=warnings,
        pandas_index=pandas_index,
    )


def _align_series(columns: Mapping[Any, Any]) -> Any:
    """Return a pandas frame of `columns`, with any Series among them aligned by index."""
    try:
        return pandas.DataFrame(columns)
    except ValueError as error:
        raise InputError(
            f"The columns cannot be aligned by their pandas indexes ({error}). Give each Series "
            "an index of distinct IDs, and each other column a value for each ID."
        ) from error


def _convert_pandas_frame(frame: Any, is_partition: bool) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Convert the pandas `frame` to polars, with an index that may hold IDs as leading columns.

    It converts each column separately, because `polars.from_pandas` needs pyarrow and distinct
    names. If `is_partition`, an unnamed integer index is always dropped.

    Returns:
        The polars frame, and warnings about duplicate column names.
    """
    header = [str(name) for name in frame.columns]
    columns = [column for _, column in frame.items()]
    index = frame.index
    has_row_labels = not is_partition and index.is_unique and not is_default_index(index)
    if has_row_labels or not is_unnamed_integer_index(index):
        levels = [level for level in range(index.nlevels) if index.names[level] not in header]
        header = [str(index.names[level] or "") for level in levels] + header
        columns = [index.get_level_values(level) for level in levels] + columns
    names, warnings = deduplicate_header(header)
    converted = dict(zip(names, map(_convert_pandas_column, columns), strict=True))
    return pl.DataFrame(converted), warnings


def _convert_pandas_column(column: Any) -> pl.Series:
    """Convert a pandas Series or Index to polars.

    NumPy numeric dtypes are kept, nullable floats and booleans become Float64, and everything else
    becomes text.
    """
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy())
    if column.dtype.kind in "bf":
        return pl.Series(column.to_numpy(dtype=float, na_value=np.nan))
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    texts = [None if is_missing else format_cell(cell) for cell, is_missing in cells]
    return pl.Series(texts, dtype=pl.String)


def open_array(array: Any, display_name: str) -> Source:
    """Return a 2-D `array` or a Table as a Source in which every column is a predictor."""
    table = array if isinstance(array, Table) else read_array(array, None, display_name)

    def iter_chunks(_: object) -> Iterator[Chunk]:
        """Yield each batch of `table` as a Chunk, with rows numbered from 1."""
        row_number = 1
        for batch in table.batches():
            frame = pl.DataFrame(batch, list(table.names), orient="row")
            yield Chunk(frame, range(row_number, row_number + len(batch)))
            row_number += len(batch)

    return Source(
        display_name=display_name,
        header=table.names,
        iter_chunks=iter_chunks,
        is_typed=True,
        is_array=True,
    )
