"""Reading a NumPy array or nested lists as a Table, without polars and without a copy."""

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np

from suel.arrays import Floats
from suel.constants import MAX_PREDICTORS
from suel.errors import InputError
from suel.tables.table import Table, sample_rows_evenly

# An array of another dtype is converted to float64 this many cells at a time.
BATCH_CELLS = 1 << 22


def is_path_list(data: Any) -> bool:
    """Return whether `data` is a non-empty list or tuple of file paths, rather than of rows."""
    return (
        isinstance(data, list | tuple)
        and bool(data)
        and all(isinstance(item, str | PathLike) for item in data)
    )


def read_array(source: Any, names: Sequence[str] | None, display_name: str = "The array") -> Table:
    """Return a Table in which every column of the 2-D array-like `source` is a predictor.

    Args:
        source: Numbers of shape (rows, M).
        names: The M column names, or None for x0, x1 and so on.
        display_name: What error messages call `source`.
    """
    array = _to_numeric_matrix(source, display_name)
    column_count = array.shape[1]
    check_predictor_count(column_count, display_name)
    if names is not None and len(names) != column_count:
        raise InputError(
            f"{display_name} has {column_count} columns, but the model has {len(names)} "
            "predictors. Give one column for each, in the model's order, or a frame with their "
            "names."
        )
    names = tuple(names or generate_column_names(column_count))
    if array.dtype == np.float64:
        return Table.from_array(names, array)
    batch_row_count = max(1, BATCH_CELLS // column_count)

    def iter_batches() -> Iterator[Floats]:
        """Yield consecutive rows of the array, converted to float64."""
        for start in range(0, len(array), batch_row_count):
            yield array[start : start + batch_row_count].astype(np.float64)

    return Table(
        names, iter_batches, load_sample=lambda: sample_rows_evenly(array).astype(np.float64)
    )


def generate_column_names(column_count: int) -> list[str]:
    """Return the default names x0, x1 and so on for an array of `column_count` columns."""
    return [f"x{index}" for index in range(column_count)]


def check_predictor_count(predictor_count: int, display_name: str) -> None:
    """Raise InputError about the table `display_name` if `predictor_count` > MAX_PREDICTORS."""
    if predictor_count > MAX_PREDICTORS:
        raise InputError(
            f"{display_name} has {predictor_count:,} predictors, and the limit is "
            f"{MAX_PREDICTORS:,}. Check that samples are rows and predictors are columns, or "
            "choose some with --columns."
        )


def _to_numeric_matrix(source: Any, display_name: str) -> np.ndarray[Any, Any]:
    """Return `source` as a non-empty 2-D array of real numbers, with NaN for masked cells.

    Raises:
        InputError: If it cannot be converted. The message calls it `display_name`.
    """
    try:
        if isinstance(source, np.ma.MaskedArray):
            source = np.ma.filled(source.astype(np.float64), np.nan)
        array = np.asarray(source)
        if array.dtype.kind in "OUS":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{display_name} is not a grid of numbers ({error}). Use NaN for a missing score, or "
            "pass a frame if some columns are text."
        ) from error
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        raise InputError(
            f"{display_name} has shape {array.shape} and type {array.dtype}. Give real numbers, "
            "with one row per sample and one column per predictor."
        )
    return array
