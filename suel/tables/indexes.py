"""Inspect pandas objects and indexes without importing pandas."""

from typing import Any

import numpy as np


def is_pandas(value: object) -> bool:
    """Return whether `value` is a pandas Series or DataFrame."""
    return hasattr(value, "iloc") and not hasattr(value, "dask")


def is_unnamed_integer_index(index: Any) -> bool:
    """Return whether the pandas `index` has one level, an integer dtype and no name."""
    return index.nlevels == 1 and index.name is None and index.dtype.kind in "iu"


def is_default_index(index: Any) -> bool:
    """Return whether the pandas `index` is unnamed and equals 0, 1, 2, ..., so has no IDs."""
    return is_unnamed_integer_index(index) and np.array_equal(index, np.arange(len(index)))
