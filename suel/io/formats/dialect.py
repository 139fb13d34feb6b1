"""Infer how a delimited text file is written, from a sample of its first lines."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from suel.errors import InputError
from suel.io.columns.markers import PLAIN_NUMBER
from suel.io.columns.numbers import MISSING_TOKENS, infer_decimal_mark, is_number_like
from suel.io.formats.header import Row, find_modal_row_length
from suel.io.source import DecimalMark

SAMPLE_ROWS = 100
SAMPLE_BYTES = 1 << 17


@dataclass(frozen=True)
class DelimitedSchema:
    """The dialect and columns of a delimited text file.

    Attributes:
        display_name: The name of the file in error messages.
        separator: The character between cells.
        column_names: The deduplicated header.
        null_token_by_numeric_column: The columns that polars can parse directly as floats, each
            with its token for a missing value, or None.
        has_decimal_comma: Whether the decimal mark is a comma.
        cells_per_row: The number of cells in a complete row. Any further columns have no cells.
        keep_blank_lines: Whether a blank line is a row with a missing value.
    """

    display_name: str
    separator: str
    column_names: tuple[str, ...]
    null_token_by_numeric_column: Mapping[str, str | None]
    has_decimal_comma: bool
    cells_per_row: int
    keep_blank_lines: bool


def sample_lines(block: bytes) -> tuple[list[str], int]:
    """Return up to SAMPLE_ROWS lines that follow the comment preamble of `block`.

    Returns:
        The lines, and the number of preamble lines before them. A VCF may have thousands.
    """
    lines: list[str] = []
    preamble_line_count = 0
    byte_count = 0
    for line, next_line in pairwise(chain(io.BytesIO(block), [b""])):
        # The last line that starts with a single # is sampled, because it may be the header.
        if not lines and (line.startswith(b"##") or line[:1] == next_line[:1] == b"#"):
            preamble_line_count += 1
            continue
        lines.append(line.decode())
        byte_count += len(line)
        if len(lines) == SAMPLE_ROWS or (byte_count > SAMPLE_BYTES and len(lines) > 10):
            break
    return lines, preamble_line_count


def iter_rows(
    lines: Sequence[str], separator: str, display_name: str
) -> Iterator[tuple[int, list[str]]]:
    """Parse `lines` with the csv module, and yield each row's first line index and stripped cells.

    Raises:
        InputError: If the csv module cannot parse a row.
    """
    if separator == " ":
        lines = [line.removeprefix("# ").strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_index = 0
    try:
        for row in reader:
            yield line_index, [cell.strip() for cell in row]
            line_index = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"Cannot read {display_name} from the line that starts {lines[line_index][:30]!r}: "
            f"{error}. Look for a quote that is never closed."
        ) from error


def infer_separator(lines: Sequence[str], display_name: str, allow_space_separator: bool) -> str:
    """Return the separator that splits `lines` into equal-length rows with the most numbers.

    The candidates are tab, comma and semicolon, plus | and space if `allow_space_separator`. The
    default is a comma. csv.Sniffer is unsuitable: it mistakes decimal commas for separators, and
    fails on title lines.
    """
    rank_by_separator = {}
    for separator in "\t,;| " if allow_space_separator else "\t,;":
        if not any(separator in line for line in lines):
            continue
        try:
            rows = [row for _, row in iter_rows(lines, separator, display_name) if any(row)]
        except InputError:
            continue
        row_length = find_modal_row_length(rows)
        if row_length <= 1:
            continue
        regular_rows = [row for row in rows if len(row) == row_length]
        is_mostly_regular = 2 * len(regular_rows) > len(rows)
        number_count = sum(map(is_number_like, chain.from_iterable(regular_rows[-10:])))
        rank_by_separator[separator] = (
            separator != " ",
            is_mostly_regular,
            number_count,
            len(regular_rows),
        )
    return max(rank_by_separator, key=rank_by_separator.__getitem__, default=",")


def infer_file_decimal_mark(data_rows: Sequence[Row], separator: str) -> DecimalMark:
    """Return the decimal mark of `data_rows`, or None if they and `separator` do not decide it."""
    mark = infer_decimal_mark(chain.from_iterable(data_rows))
    # Semicolons are the separator in locales with decimal commas, so there 1,234 is about 1.2.
    if mark is None and separator == ";" and _has_only_comma_numbers(data_rows):
        return ","
    return mark


def _has_only_comma_numbers(data_rows: Sequence[Row]) -> bool:
    """Return whether some number in `data_rows` contains a comma, and none contains a point."""
    numbers = "".join(filter(is_number_like, chain.from_iterable(data_rows)))
    return "," in numbers and "." not in numbers


def infer_cells_per_row(data_rows: Sequence[Row], column_count: int) -> int:
    """Return `column_count`, less any trailing columns that all `data_rows` omit."""
    row_lengths = [len(row) for row in data_rows]
    max_length = max(row_lengths, default=0)
    is_uniform = (
        max_length > 1
        and max_length == find_modal_row_length(data_rows)
        and row_lengths.count(max_length) > 1
    )
    return min(max_length, column_count) if is_uniform else column_count


def infer_null_tokens(
    column_names: Sequence[str], data_rows: Sequence[Row]
) -> dict[str, str | None]:
    """Map each column of plain numbers in `data_rows` to its token for a missing value, like NA.

    A column with other text, or with several tokens, is omitted. A column without a token gets the
    most common one of the other columns, or None.
    """
    token_by_column = {}
    for index, name in enumerate(column_names):
        cells = {row[index] for row in data_rows if index < len(row)} - {""}
        tokens = {cell for cell in cells if not PLAIN_NUMBER.fullmatch(cell.replace(",", ".", 1))}
        if len(tokens) <= 1 and all(token.lower() in MISSING_TOKENS for token in tokens):
            token_by_column[name] = tokens.pop() if tokens else None
    most_common = Counter(filter(None, token_by_column.values())).most_common(1)
    default_token = most_common[0][0] if most_common else None
    return {name: token or default_token for name, token in token_by_column.items()}
