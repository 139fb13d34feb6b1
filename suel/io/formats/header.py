"""Locate a table's header and summary rows among titles, notes and data rows."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from suel.io.columns.markers import PLAIN_NUMBER
from suel.io.columns.numbers import MISSING_TOKENS, is_number_like
from suel.io.source import deduplicate_header

# The stripped cells of one row, with "" for an empty cell.
type Row = Sequence[str]

_SUMMARY_WORD = re.compile(r"(?:grand )?(?:totals?|sum|mean|average):?", re.I)


@dataclass(frozen=True)
class Header:
    """The result of header detection.

    Attributes:
        names: The distinct column names, which are generated if the table has no header.
        first_data_index: The index of the first data row.
        cells: The header cells before deduplication, or () if the table has no header.
        warnings: Messages about generated or renamed columns.
    """

    names: tuple[str, ...]
    first_data_index: int
    cells: tuple[str, ...]
    warnings: tuple[str, ...]


def find_modal_row_length(rows: Sequence[Row]) -> int:
    """Return the most common length of the non-empty `rows`: the larger in a tie, or 0 if none."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda length: (counts[length], length), default=0)


def find_header(rows: Sequence[Row]) -> Header:
    """Detect the header in the first `rows` of a table, at least one of which must be non-empty.

    Titles are skipped and two-row headers are merged. Without a header, the names are x0, x1, ...
    """
    if _is_series_header(rows):
        names, _ = deduplicate_header(rows[0])
        return Header(names, 1, tuple(rows[0]), ())
    index = _find_header_index(rows)
    if any(map(is_number_like, rows[index])):
        index = _find_header_below_settings(rows, index)
    cells = list(rows[index])
    data_rows = [row for row in rows[index + 1 :] if any(row)]
    if _is_data_row(cells, data_rows):
        while index and _is_preceding_data_row(rows[index - 1], cells):
            index -= 1
        names = tuple(f"x{column}" for column in range(len(cells)))
        warning = "The table has no header, so its columns are named x0, x1 and so on."
        return Header(names, index, (), (warning,))

    cells[0] = cells[0].lstrip("# ")
    if index and _is_two_row_header(rows[index - 1], cells):
        cells = _merge_header_rows(rows[index - 1], cells)
    elif _is_header_continued(cells, data_rows):
        cells = _merge_header_rows(cells, data_rows.pop(0))
        index += 1
    # R's write.table writes no header cell for the column of row names.
    has_extra_cell = all(len(row) == len(cells) + 1 for row in data_rows)
    if has_extra_cell and any(row[-1] for row in data_rows):
        cells.insert(0, "")
    names, warnings = deduplicate_header(" ".join(cell.split()) for cell in cells)
    return Header(names, index + 1, tuple(cells), warnings)


def is_summary_row(row: Row) -> bool:
    """Return whether the only text cell in `row` is a word such as Total, Sum or Mean."""
    words = [cell for cell in row if _is_word(cell)]
    return len(words) == 1 and _SUMMARY_WORD.fullmatch(words[0]) is not None


def is_name_row(row: Row) -> bool:
    """Return whether `row` is non-empty and contains no number and no missing-value token."""
    return any(row) and all(map(_is_word, filter(None, row)))


def _is_word(cell: str) -> bool:
    """Return whether `cell` is neither a number, a missing-value token nor empty."""
    return not is_number_like(cell) and cell.lower() not in MISSING_TOKENS


def _is_two_row_header(upper: Row, lower: Row) -> bool:
    """Return whether `lower` has duplicate names that become distinct when merged with `upper`."""
    if not (is_name_row(upper) and is_name_row(lower) and sum(map(bool, upper)) > 1):
        return False
    lower_names = list(filter(None, lower))
    has_duplicates = len(set(lower_names)) < len(lower_names)
    return has_duplicates and len(set(_merge_header_rows(upper, lower))) == len(lower)


def _is_header_continued(cells: Row, rows_below: Sequence[Row]) -> bool:
    """Return whether the header row `cells` and the first of `rows_below` are a two-row header."""
    # Only the first cell may be empty in a complete header, because an index column is unnamed.
    required_name_count = len(cells) if cells[0] else len(cells) - 1
    is_incomplete = len(set(cells) - {""}) < required_name_count
    return (
        len(rows_below) > 1
        and is_incomplete
        and _is_two_row_header(cells, rows_below[0])
        and not is_name_row(rows_below[1])
    )


def _merge_header_rows(upper: Row, lower: Row) -> list[str]:
    """Return the name UPPER:LOWER for each column of a two-row header.

    `upper` is forward-filled, because a merged cell has its text only in its first column.
    """
    padded = [*upper, *[""] * len(lower)]
    filled: Iterable[str] = accumulate(padded, lambda left, cell: cell or left)
    return [":".join(filter(None, pair)) for pair in zip(filled, lower, strict=False)]


def _is_preceding_data_row(row: Row, data_row: Row) -> bool:
    """Return whether `row`, which is above the known `data_row`, is also data.

    It must have the same length, not be a title, and have text only where `data_row` does.
    """
    if len(row) != len(data_row):
        return False
    is_title = _is_word(row[0]) and not any(row[1:])
    pairs = zip(row[1:], data_row[1:], strict=True)
    return not is_title and all(_is_word(below) for cell, below in pairs if _is_word(cell))


def _is_series_header(rows: Sequence[Row]) -> bool:
    """Return whether `rows` start like a column saved by R or pandas, with an unnamed index."""
    if len(rows) < 2 or len(rows[0]) != 2 or len(rows[1]) != 2:
        return False
    index_name, column_name = rows[0]
    first_index = rows[1][0]
    return (
        not index_name
        and bool(first_index)
        and (_is_word(column_name) or column_name == "0")
        and not is_name_row(rows[1])
    )


def _find_header_index(rows: Sequence[Row]) -> int:
    """Return the index of the row with the most distinct names, up to the first row of numbers.

    Candidates start at the first row that has over half as many non-empty cells as the fullest.
    """
    if rows[0][:1] in (["#CHROM"], ["#Uploaded_variation"]):
        return 0
    row_length = find_modal_row_length(rows)
    cell_count_by_index = {
        index: sum(map(bool, row))
        for index, row in enumerate(rows)
        if any(row) and (len(row) == row_length or not row[0].startswith("#"))
    }
    max_cell_count = max(cell_count_by_index.values())
    rank_by_index: dict[int, tuple[int, bool]] = {}
    for index, cell_count in cell_count_by_index.items():
        if not rank_by_index and 2 * cell_count <= max_cell_count:
            continue
        row = rows[index]
        has_numbers = sum(map(is_number_like, row)) >= 2
        if rank_by_index and has_numbers:
            break
        name_count = len(set(filter(_is_word, row)))
        rank_by_index[index] = (name_count, not row[0].startswith("#"))
        if has_numbers or row_length <= 2:
            break
    return max(rank_by_index, key=rank_by_index.__getitem__)


def _find_header_below_settings(rows: Sequence[Row], start_index: int) -> int:
    """Return the index of a full row of distinct names within ten `rows` of `start_index`.

    Such a row shows that the numbers above it are settings and not data. The default is
    `start_index`.
    """
    min_length = max(3, find_modal_row_length(rows))
    for index, row in enumerate(rows[start_index : start_index + 10], start_index):
        if len(row) >= min_length and all(map(_is_word, row)):
            return index if len(set(row)) == len(row) else start_index
    return start_index


def _is_data_row(cells: Row, rows_below: Sequence[Row]) -> bool:
    """Return whether the header candidate `cells` contains scores, like the `rows_below` it.

    Integers are names if they are consecutive, or are distinct and above columns of fractions.
    """
    columns = [
        [row[index] for row in rows_below[:20] if index < len(row)] for index in range(len(cells))
    ]
    cells_above_numbers = [
        cell
        for cell, column in zip(cells, columns, strict=True)
        if any(map(is_number_like, column))
    ]
    numbers = [cell for cell in cells_above_numbers if is_number_like(cell)]
    if len(numbers) <= sum(map(_is_word, cells_above_numbers)) or cells[0].lower() == "id":
        return False
    if len(numbers) < 3 or not all(cell.isdecimal() for cell in numbers):
        return True
    if all(int(right) == int(left) + 1 for left, right in pairwise(numbers)):
        return False
    has_fractions_below = any(
        "." in cell and PLAIN_NUMBER.fullmatch(cell) for column in columns for cell in column
    )
    return not (has_fractions_below and len(set(numbers)) == len(numbers))
