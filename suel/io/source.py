"""Source and Chunk: the common form of every input format, a header and chunks of rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import polars as pl

from suel.errors import InputError
from suel.formatting import format_names
from suel.tables.naming import UNNAMED

DecimalMark = Literal[".", ","] | None

MAX_COLUMNS = 10_000


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a source, before their cells are parsed as scores.

    Attributes:
        frame: The rows.
        line_numbers: For each row, the line of the source on which it starts.
        warnings: Messages for the user about these rows.
    """

    frame: pl.DataFrame
    line_numbers: Sequence[int]
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Source:
    """An opened file or frame.

    Attributes:
        display_name: What messages call the source, such as its path.
        header: The distinct column names.
        iter_chunks: Yields the rows. Its argument names the columns whose text must be preserved
            verbatim, such as IDs with leading zeros.
        header_cells: The row that was taken for the header, in a format where it may be data.
        line_unit: The word for a line number in messages, such as "line" or "row".
        decimal_mark: The decimal mark of numbers that are stored as text, or None if unknown.
        is_typed: Whether a program wrote it, so that it has no title, blank or summary rows.
        is_array: Whether every column is a predictor.
        sheet: The name of the worksheet, if the source is a workbook.
        scan: A lazy query over `files`, if single columns can be read again cheaply.
        files: The files behind `scan`.
        id_columns: The columns that the format declares to be IDs.
        set_aside: For each column that the format declares not to be a predictor, the reason.
        warnings: Messages for the user about the source.
        header_from_rows: Whether the rows determine the columns and their order, as in JSON.
        id_parts, pandas_index, data_dependencies: Passed on to the table's `Provenance`.
    """

    display_name: str
    header: tuple[str, ...]
    iter_chunks: Callable[[Collection[str]], Iterator[Chunk]]
    header_cells: tuple[str, ...] = ()
    line_unit: str = "row"
    decimal_mark: DecimalMark = None
    is_typed: bool = False
    is_array: bool = False
    sheet: str | None = None
    scan: pl.LazyFrame | None = None
    files: tuple[Path, ...] = ()
    id_columns: tuple[str, ...] = ()
    set_aside: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    header_from_rows: bool = False
    id_parts: tuple[str, ...] = ()
    pandas_index: Any = field(default=None, repr=False)
    data_dependencies: tuple[str, ...] = ()


def deduplicate_header(cells: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return distinct column names for the header `cells`, and a warning if any were repeated.

    An empty cell is named after its index, and a repeated name gets the suffix .2, .3 and so on.
    """
    base_names = [cell or f"{UNNAMED}{index}" for index, cell in enumerate(cells)]
    used_names = set(base_names)
    occurrences = Counter[str]()
    names, renamed = [], []
    for base_name in base_names:
        occurrences[base_name] += 1
        name = base_name
        if occurrences[base_name] > 1:
            while (name := f"{base_name}.{occurrences[base_name]}") in used_names:
                occurrences[base_name] += 1
            used_names.add(name)
            renamed.append(name)
        names.append(name)
    if not renamed:
        return tuple(names), ()
    warning = f"Some column names repeat. The later ones are now {format_names(renamed)}."
    return tuple(names), (warning,)


def check_column_count(column_count: int, display_name: str) -> None:
    """Raise InputError about the source `display_name` if `column_count` exceeds MAX_COLUMNS."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{display_name} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Check "
            "that samples are rows and predictors are columns, or save it with only the columns "
            "that you need."
        )
