"""Describe the reader's data-dependent decisions: those that a change to one row can alter.

Each function yields at most one message, with the cause and the remedy, and none for an empty
argument. A private study rejects a table that has any. So of two tables that differ in one row,
either one is rejected, or both have the same columns and parse every other row identically.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from suel.formatting import format_names
from suel.io.columns.numbers import AMBIGUOUS_NUMBER, count_points_minus_commas
from suel.io.columns.patterns import format_shell_option
from suel.io.columns.votes import get_binary_digit
from suel.io.source import DecimalMark
from suel.tables.class_columns import Classes


def describe_roles(columns: Sequence[str]) -> Iterator[str]:
    """Yield a message if there are `columns` whose values decide whether they are predictors."""
    if columns := list(dict.fromkeys(columns)):
        option = format_shell_option("--exclude", columns)
        yield (
            f"The values of {format_names(columns)} decide which are predictors. Add {option}, or "
            "name the predictors in full in --columns."
        )


def describe_id_candidates(columns: Sequence[str]) -> Iterator[str]:
    """Yield a message if there are `columns` that would be inferred as the ID but for one row."""
    if columns:
        yield f"One row decides that {format_names(columns)} is not the ID. Name the ID with --id."


def describe_vote_words(words: Classes) -> Iterator[str]:
    """Yield a message if two inferred vote `words` are not a known positive and negative pair."""
    if words and {*map(get_binary_digit, words)} != {"0", "1"}:
        option = format_shell_option("--classes", map(str, words))
        yield (
            f"The cells decide which of {format_names(map(str, words))} counts as yes. Write the "
            f"votes as 1 and 0, or have all sites give {option}."
        )


def describe_vote_columns(columns: Sequence[str], predictors: Sequence[str]) -> Iterator[str]:
    """Yield a message if there are text `columns` that were inferred to be votes, not notes.

    The remedy lists all `predictors` in --columns.
    """
    if columns:
        yield (
            f"The cells decide that {format_names(columns)} hold votes and not notes. Add "
            f"{format_shell_option('--columns', predictors)}."
        )


def describe_decimal_points(columns: Sequence[str]) -> Iterator[str]:
    """Yield a message if there are `columns` with decimal points in a table of decimal commas."""
    if columns:
        yield (
            f"The table has decimal commas, and {format_names(columns)} decimal points. Use one "
            "mark."
        )


def describe_decimal_mark(
    rows: Sequence[Sequence[str]], infer_mark: Callable[[Sequence[Sequence[str]]], DecimalMark]
) -> Iterator[str]:
    """Yield a message if removing one of `rows` changes whether `infer_mark` returns a comma.

    Only rows that contain an ambiguous number, such as 1,234, can be affected by the mark.
    """
    cells = list(chain.from_iterable(rows))
    if len(rows) < 2 or not any("," in cell for cell in cells):
        return
    if not any(map(re.compile(AMBIGUOUS_NUMBER).fullmatch, cells)):
        return
    # The influential rows have the strongest evidence for either mark, or the first point.
    margins = list(map(count_points_minus_commas, rows))
    first_point_index = next((index for index, row in enumerate(rows) if "." in "".join(row)), 0)
    has_decimal_comma = infer_mark(rows) == ","
    for index in {margins.index(min(margins)), margins.index(max(margins)), first_point_index}:
        other_rows = [*rows[:index], *rows[index + 1 :]]
        if (infer_mark(other_rows) == ",") != has_decimal_comma:
            yield "A single row decides the decimal mark. Save the file with decimal points."
            return


def describe_missing_codes(columns: Sequence[str]) -> Iterator[str]:
    """Yield a message if there are `columns` in which a --missing number was kept as a score."""
    if columns:
        yield (
            f"Whether --missing applies to {format_names(columns)} rests on all the rows. Name the "
            "columns that have the code, as in --missing 'COLUMN=X', with * as a wildcard."
        )


def describe_rare_columns(columns: Sequence[str]) -> Iterator[str]:
    """Yield a message if there are `columns` that exist only because one row mentions them."""
    if columns:
        option = format_shell_option("--exclude", columns)
        yield (
            f"At most one ID has a value for {format_names(columns)}, so that name would reveal "
            f"it. Add {option}, or save the table with a header, as CSV."
        )


def describe_long_form(columns: Sequence[str]) -> Iterator[str]:
    """Yield a message if the ID, predictor and value `columns` of a long table were inferred."""
    if columns:
        option = format_shell_option("--long", columns)
        yield f"The cells decide that the table is long. Add {option}."
