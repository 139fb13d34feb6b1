"""Parse and apply the --missing option: tokens and numbers that denote a missing score.

A sentinel is one of the conventional numbers in MISSING_CODES, such as −1 or −999.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from suel.arrays import Bools, Floats
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns.patterns import match_columns
from suel.tables.ranges import INTEGER_PRECISION, MISSING_CODES, ColumnRanges

# A float literal with a decimal point and no thousands separators.
PLAIN_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|infinity)", re.I | re.A)


@dataclass(frozen=True)
class MissingMarker:
    """One item of --missing.

    Attributes:
        token: The word or number that denotes a missing value.
        columns: The columns to which it applies, or None if the item names none.
    """

    token: str
    columns: frozenset[str] | None = None

    @property
    def numeric_value(self) -> float | None:
        """Return `token` as a float, or None if it is not a number."""
        return float(self.token) if PLAIN_NUMBER.fullmatch(self.token) else None

    @property
    def is_unscoped_sentinel(self) -> bool:
        """Return whether this is a sentinel with no columns, so its scope depends on all rows."""
        return self.columns is None and self.numeric_value in MISSING_CODES.tolist()

    def applies_to(self, column: str) -> bool:
        """Return whether `token` denotes a missing value in the column named `column`."""
        return self.columns is None or column in self.columns


def parse_markers(
    items: Iterable[str], header: Sequence[str], display_name: str | None
) -> list[MissingMarker]:
    """Parse the values of --missing into markers.

    Args:
        items: Each is TOKEN or COLUMN=TOKEN, or a comma-separated list of those.
        header: The column names against which COLUMN, which may have wildcards, is matched.
        display_name: The table's name in the InputError for a COLUMN that matches nothing. If None,
            that is not an error.
    """
    error_prefix = display_name and f"--missing: {display_name}"
    markers = []
    for item in items:
        for part in map(str.strip, item.split(",")):
            if scoped := re.fullmatch(r"(.+)=(.+)", part):
                columns = match_columns([scoped[1]], header, error_prefix)
                markers.append(MissingMarker(scoped[2], frozenset(columns)))
            else:
                markers.append(MissingMarker(part))
        # The comma may also be part of a single token, as in "failed, twice".
        if "," in item and "=" not in item and not PLAIN_NUMBER.fullmatch(item.partition(",")[0]):
            markers.append(MissingMarker(item))
    return markers


def serialize_markers(markers: Iterable[MissingMarker], names: Sequence[str]) -> list[str]:
    """Return --missing items from which `parse_markers` restores `markers` for the columns `names`.

    Numbers are written as COLUMN=TOKEN, so that their scope does not depend on future rows.
    """
    items = []
    for marker in markers:
        if marker.columns is None and marker.numeric_value is None:
            items.append(marker.token)
        else:
            # A comma would split the item, so the wildcard ? replaces it.
            patterns = (name.replace(",", "?") for name in names if marker.applies_to(name))
            items += [f"{pattern}={marker.token}" for pattern in patterns]
    return list(dict.fromkeys(items))


def resolve_marker_scopes(
    markers: Iterable[MissingMarker], ranges: ColumnRanges, names: Sequence[str]
) -> tuple[list[MissingMarker], list[str]]:
    """Restrict each unscoped sentinel in `markers` to the columns in which it is not a real value.

    For example, −1 is a real value in a column of integers from −4 to 11, even if it means missing
    in other columns. A marker is restricted only if some column evidently uses it as a sentinel.
    `ranges` describes the columns `names`.

    Returns:
        The markers in their original order, and a warning for each that lost columns.
    """
    resolved_markers = []
    warnings = []
    for marker in markers:
        value = marker.numeric_value or 0.0
        if not (marker.is_unscoped_sentinel and _is_used_as_sentinel(value, ranges)):
            resolved_markers.append(marker)
            continue
        is_within_range = (ranges.minimum < value) & (ranges.maximum > value)
        is_real_value = is_within_range & (ranges.precision == INTEGER_PRECISION)
        exempt_names = list(compress(names, is_real_value))
        resolved_markers.append(MissingMarker(marker.token, frozenset(names) - set(exempt_names)))
        if exempt_names:
            warnings.append(
                f"{marker.token} was kept as a real value in {format_names(exempt_names)}, where "
                f"whole numbers lie on both sides of it. --missing COLUMN={marker.token} "
                "overrides that."
            )
    return resolved_markers, warnings


def _is_used_as_sentinel(value: float, ranges: ColumnRanges) -> bool:
    """Return whether the sentinel `value` is an outlier, or the only value, in any column."""
    sentinel_mask = ranges.find_outlying_codes() | ranges.find_code_only_columns()
    return bool(sentinel_mask[value == MISSING_CODES].any())


def replace_markers_with_nan(
    values: Floats, names: Sequence[str], markers: Iterable[MissingMarker]
) -> Floats:
    """Return `values` (rows, len(names)) with NaN wherever one of the numeric `markers` applies.

    `values` is not modified.
    """
    for value, column_mask in _build_column_masks(markers, names).items():
        values = np.where((values == value) & column_mask, np.nan, values)
    return values


def build_declared_sentinel_mask(markers: Iterable[MissingMarker], names: Sequence[str]) -> Bools:
    """Return a (len(MISSING_CODES), len(names)) mask of the sentinels that `markers` declare."""
    mask_by_value = _build_column_masks(markers, names)
    empty_mask = np.zeros(len(names), bool)
    return np.array([mask_by_value.get(code, empty_mask) for code in MISSING_CODES.tolist()])


def reject_undeclared_sentinels(
    suspect_mask: Bools,
    names: Sequence[str],
    markers: Iterable[MissingMarker],
    display_name: str,
    *,
    is_array: bool = False,
) -> None:
    """Raise InputError if a column has a suspected sentinel, unless --missing=none applies to it.

    Args:
        suspect_mask: (len(MISSING_CODES), len(names)), True where a sentinel is an outlier.
        names: The column names.
        markers: The parsed --missing option.
        display_name: The name of the table in the error.
        is_array: Whether to word the remedy for Python callers and not for the command line.
    """
    none_markers = [marker for marker in markers if marker.token.lower() == "none"]
    for code, column_mask in zip(MISSING_CODES, suspect_mask, strict=True):
        columns = [
            name
            for name in compress(names, column_mask)
            if not any(marker.applies_to(name) for marker in none_markers)
        ]
        if not columns:
            continue
        if is_array:
            remedy = (
                f"Give suel.read or SUEL missing={code:g} if it does, or missing='none' if it is a "
                "real score."
            )
        else:
            remedy = f"Add --missing={code:g} if it does, or --missing=none if it is a real score."
        raise InputError(
            f"In {display_name}, {code:g} stands apart from every other value of "
            f"{format_names(columns)}, so it may mean missing. {remedy}"
        )


def _build_column_masks(
    markers: Iterable[MissingMarker], names: Sequence[str]
) -> dict[float, Bools]:
    """Map each numeric value in `markers` to a mask of the columns `names` to which it applies."""
    mask_by_value: dict[float, Bools] = {}
    for marker in markers:
        if (value := marker.numeric_value) is not None:
            column_mask = np.array([marker.applies_to(name) for name in names])
            mask_by_value[value] = mask_by_value.get(value, False) | column_mask
    return mask_by_value
