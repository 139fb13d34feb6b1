"""Convert row identifiers to canonical text, and detect duplicate or corrupted ones."""

import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from uuid import UUID

import numpy as np
import polars as pl

from suel.errors import InputError
from suel.formatting import format_count, format_names

# The maximum number of possibly corrupted IDs that are kept from each batch.
MAX_SUSPECT_IDS = 1000

_MONTH_PATTERN = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
# The dates to which spreadsheets convert gene names such as MARCH1 and SEPT2.
_DATE_PATTERN = rf"^(?:\d\d?-{_MONTH_PATTERN}(?:-\d+)?|{_MONTH_PATTERN}-\d\d?|\d{{4}}-\d\d-\d\d)$"
_ROUNDED_NUMBER_PATTERN = r"^\d[.,]\d+E\+\d\d$"
_UNDECODED_BYTE_PATTERN = r"\\x[89a-f][0-9a-f]|\ufffd"
# Captures the date, the time, the fraction of a second without trailing zeros, and the UTC offset.
_TIMESTAMP_PATTERN = (
    r"^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.0*|(\.\d*[1-9])0*)?(Z|[-+]\d\d:?\d\d)?$"
)


def format_id_values(values: Iterable[object]) -> pl.Series:
    """Return Python `values` as a Series of canonical text IDs that match those read from files."""
    return _format_id_column(pl.Series("id", list(map(format_cell, values)), pl.String))


def format_cell(cell: object) -> str:
    """Return the Python value `cell` as text, such that equal numbers of any type match.

    7.0 becomes "7", because one missing value makes pandas convert integers to floats. Bytes are
    decoded if printable, and are otherwise formatted as a UUID or as hexadecimal.
    """
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        text = cell.decode(errors="backslashreplace")
        if text.isprintable() and not re.search(_UNDECODED_BYTE_PATTERN, text):
            return text
        return str(UUID(bytes=cell)) if len(cell) == 16 else cell.hex()
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    if isinstance(cell, Decimal) and "." in (text := f"{cell:f}"):
        return text.rstrip("0").rstrip(".")
    return str(cell)


def strip_formula_escape(cells: pl.Series) -> pl.Series:
    """Return `cells` without an apostrophe before a leading -, =, + or @.

    suel's CSV output adds it, so that a spreadsheet does not evaluate the cell as a formula.
    """
    return cells.str.replace(r"^'([-=+@])", "$1")


def format_row_ids(frame: pl.DataFrame, columns: Sequence[str]) -> pl.Series:
    """Return one canonical text ID per row of `frame`: its values in `columns`, joined by ":"."""
    parts = [_format_id_column(frame[column]) for column in columns]
    if len(parts) == 1:
        return parts[0].alias("id")
    return pl.select(pl.concat_str(parts, separator=":").alias("id")).to_series()


def _format_id_column(column: pl.Series) -> pl.Series:
    """Return `column` as canonical text IDs, with "" for a missing value.

    The text is stripped and NFC-normalized, 7.0 becomes "7", and timestamps get a single format.

    Raises:
        InputError: If `column` has a nested or object dtype.
    """
    if column.dtype.is_nested() or column.dtype == pl.Object:
        raise InputError(f"Column '{column.name}' cannot be an ID. Choose another with --id.")
    if column.dtype.is_float():
        column = column.fill_nan(None)
        integer_text = column.cast(pl.Int128, strict=False).cast(pl.String)
        is_integer = (column == column.floor()) & integer_text.is_not_null()
        column = integer_text.zip_with(is_integer, column.cast(pl.String))
    elif column.dtype == pl.Binary or column.dtype.is_decimal():
        cells = [None if cell is None else format_cell(cell) for cell in column]
        column = pl.Series(cells, dtype=pl.String)
    text = column.cast(pl.String).fill_null("")
    # Fast path: only whitespace, non-ASCII text, colons and a trailing .0 need normalization.
    if column.dtype.is_integer() or not text.str.contains(r"[^!-9;-~]|\.0$").any():
        return text
    text = text.str.strip_chars().str.normalize("NFC").str.replace(r"^(-?\d+)\.0$", "$1")
    timestamps = (
        text.str.replace(_TIMESTAMP_PATTERN, "$1 $2$3$4")
        .str.replace(r"(?:Z|\+00:?00)$", "+00:00")
        .str.strip_suffix(" 00:00:00")
    )
    return timestamps.zip_with(text.str.contains(_TIMESTAMP_PATTERN), text)


def collect_id_warnings(iter_id_batches: Callable[[], Iterable[pl.Series]]) -> list[str]:
    """Return warnings about blank, duplicate and corrupted IDs, using 8 bytes of memory per row.

    `iter_id_batches` returns all IDs in batches. It is called again to find a duplicate to quote.
    """
    hash_buffer = bytearray()
    blank_count = 0
    suspect_ids: list[str] = []
    for ids in iter_id_batches():
        non_blank_ids = ids.filter(ids != "")
        hash_buffer += non_blank_ids.hash().to_numpy().data
        blank_count += len(ids) - len(non_blank_ids)
        is_reformatted = ids.str.contains(f"{_DATE_PATTERN}|{_ROUNDED_NUMBER_PATTERN}")
        is_undecoded = ids.str.contains_any(["\\x", "\ufffd"])
        suspect_ids += ids.filter(is_reformatted | is_undecoded).head(MAX_SUSPECT_IDS).to_list()
    hashes = np.frombuffer(hash_buffer, np.uint64)
    hashes.sort()
    is_duplicate = hashes[1:] == hashes[:-1]
    duplicate_count = int(np.count_nonzero(is_duplicate))

    warnings = []
    if blank_count:
        warnings.append(f"There is no ID on {format_count(blank_count, 'row')}.")
    if duplicate_count:
        duplicate_hash = int(hashes[is_duplicate.argmax()])
        matches = (ids.filter(ids.hash() == duplicate_hash) for ids in iter_id_batches())
        example = next(ids[0] for ids in matches if len(ids))
        warnings.append(
            f"Duplicate IDs, such as {format_names([example])}, on "
            f"{format_count(duplicate_count, 'row')}. Each row was scored on its own; if it takes "
            "several columns to identify one, name them all in --id."
        )
    sample_size = min(len(hashes), MAX_SUSPECT_IDS)
    return warnings + _describe_corrupted_ids(pl.Series(suspect_ids, dtype=pl.String), sample_size)


def _describe_corrupted_ids(suspect_ids: pl.Series, sample_size: int) -> list[str]:
    """Return warnings about `suspect_ids` that are dates, rounded numbers or invalid UTF-8.

    Dates are assumed to be intentional if they number at least half of `sample_size`.
    """
    dates, rounded_numbers, undecoded_ids = (
        suspect_ids.filter(suspect_ids.str.contains(pattern)).to_list()
        for pattern in (_DATE_PATTERN, _ROUNDED_NUMBER_PATTERN, _UNDECODED_BYTE_PATTERN)
    )
    warnings = []
    if (dates and 2 * len(dates) < sample_size) or rounded_numbers:
        warnings.append(
            "A spreadsheet seems to have turned some IDs into dates or rounded numbers: "
            f"{format_names(rounded_numbers or dates)}. Restore them from the original before "
            "matching on them."
        )
    if undecoded_ids:
        warnings.append(
            "Some IDs are not UTF-8, so they will match no other file's: "
            f"{format_names(undecoded_ids, 3)}. Save the file as CSV UTF-8."
        )
    return warnings
