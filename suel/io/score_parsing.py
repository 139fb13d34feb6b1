"""Parsing a chunk's cells as scores, with errors that locate the offending cell."""

import re
import shlex

import polars as pl

from suel.arrays import Floats
from suel.errors import InputError
from suel.formatting import format_count, format_names
from suel.io.columns.markers import replace_markers_with_nan
from suel.io.columns.numbers import AMBIGUOUS_NUMBER, parse_numbers
from suel.io.columns.patterns import format_shell_option
from suel.io.columns.votes import encode_votes
from suel.io.options import get_missing_spellings
from suel.io.plan import ReadPlan
from suel.io.source import Chunk, Source

# A number such as 1.234, whose point may be a decimal mark or a thousands separator.
_AMBIGUOUS_POINT_PATTERN = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"


def parse_chunk_scores(
    chunk: Chunk, source: Source, plan: ReadPlan
) -> tuple[Floats, dict[str, str]]:
    """Parse the columns `plan.predictors` of `chunk` as scores or vote indices.

    A numeric missing code is left in place if its columns can be decided only from all the rows.

    Returns:
        The scores (rows, M) with NaN for missing values, and a deferred error message for each of
        `plan.undecided_columns` that holds text.

    Raises:
        InputError: If a cell of any other predictor is not a number, or not a known vote.
    """
    columns = []
    first_invalid_rows: dict[str, int] = {}
    for name in plan.predictors:
        column = chunk.frame[name]
        # Both parsers give null for a missing cell, and NaN for an invalid one.
        if name in plan.vote_columns:
            missing_tokens = get_missing_spellings(plan.markers, name)
            column = encode_votes(column, plan.vote_words, missing_tokens).alias(name)
            if len(invalid_rows := column.is_nan().arg_true()):
                raise InputError(_describe_unknown_vote(chunk, source, plan, name, invalid_rows[0]))
        elif column.dtype in (pl.String, pl.Categorical, pl.Enum):
            column = _parse_text_column(column.cast(pl.String), source, plan)
            if len(invalid_rows := column.is_nan().arg_true()):
                first_invalid_rows[name] = invalid_rows[0]
        columns.append(column if column.dtype == pl.Float64 else column.cast(pl.Float64))
    fatal_rows = {
        name: row for name, row in first_invalid_rows.items() if name not in plan.undecided_columns
    }
    if fatal_rows:
        raise InputError(_describe_non_numeric_cell(chunk, source, fatal_rows))
    deferred_errors = {
        name: _describe_non_numeric_cell(chunk, source, {name: row})
        for name, row in first_invalid_rows.items()
    }
    scoped_markers = [marker for marker in plan.markers if not marker.is_unscoped_sentinel]
    scores = pl.DataFrame(columns).to_numpy()
    if not plan.vote_columns:
        scores = replace_markers_with_nan(scores, plan.predictors, scoped_markers)
    return scores, deferred_errors


def _parse_text_column(cells: pl.Series, source: Source, plan: ReadPlan) -> pl.Series:
    """Return the strings `cells` as floats, with null if missing and NaN if not a number."""
    name = cells.name
    decimal_mark = "." if plan.has_decimal_points.get(name) else source.decimal_mark
    if decimal_mark == "," and name not in plan.has_decimal_points:
        # The column was empty in the head sample, so its own decimal mark is unknown.
        _check_ambiguous_decimal_points(cells, source)
    return parse_numbers(cells, decimal_mark, get_missing_spellings(plan.markers, name)).alias(name)


def _check_ambiguous_decimal_points(cells: pl.Series, source: Source) -> None:
    """Raise InputError if a point in `cells`, as in 1.234, may mark decimals or thousands."""
    ambiguous_cells = cells.filter(cells.str.contains(_AMBIGUOUS_POINT_PATTERN))
    if len(ambiguous_cells):
        raise InputError(
            f"Column '{cells.name}' of {source.display_name} holds "
            f"{format_names(ambiguous_cells.head(1))}, where the point may mark decimals or "
            "thousands. Save the file with one decimal mark, and no thousands separators."
        )


def _describe_cell_location(chunk: Chunk, source: Source, column: str, row: int, text: str) -> str:
    """Return a message that `column` holds `text` on the source line of the chunk's `row`."""
    return (
        f"Column '{column}' of {source.display_name} holds {format_names([text])} on "
        f"{source.line_unit} {chunk.line_numbers[row]:,}"
    )


def _describe_unknown_vote(
    chunk: Chunk, source: Source, plan: ReadPlan, column: str, row: int
) -> str:
    """Return the error message for the cell at `column` and `row`, which is not a known vote."""
    text = str(chunk.frame[column][row]).removesuffix(".0")
    location = _describe_cell_location(chunk, source, column, row, text)
    refit_advice = "fit again and " if plan.is_for_model else ""
    return (
        f"{location}, which is none of {format_names(map(str, plan.vote_words))}. Add "
        f"--missing={shlex.quote(text[:60])} if it is no answer, or "
        f"{refit_advice}name all the classes with --classes."
    )


def _describe_non_numeric_cell(
    chunk: Chunk, source: Source, first_invalid_rows: dict[str, int]
) -> str:
    """Return an error message, with a remedy, for text in columns of scores.

    `first_invalid_rows` maps each such column to its first non-numeric row in `chunk`. The message
    quotes the cell of the first column.
    """
    column, row = next(iter(first_invalid_rows.items()))
    other_column_count = len(first_invalid_rows) - 1
    text = str(chunk.frame[column][row])
    location = _describe_cell_location(chunk, source, column, row, text)
    exclude_option = format_shell_option("--exclude", first_invalid_rows)
    if re.fullmatch(AMBIGUOUS_NUMBER, text):
        return (
            f"{location}, where the comma may mark decimals or thousands. Save the file with "
            "decimal points and no thousands separators."
        )
    if other_column_count and set(first_invalid_rows.values()) == {0}:
        return (
            f"{location}, beside other text. Delete that {source.line_unit} if it holds units or a "
            f"second header, or add {exclude_option}."
        )
    other_columns_note = votes_advice = ""
    if other_column_count:
        other_columns_note = (
            f" (there is text in {format_count(other_column_count, 'more column')})"
        )
        votes_advice = " If the cells are votes, give --classes."
    return (
        f"{location}, which is not a number{other_columns_note}. Correct the cell, add "
        f"--missing={shlex.quote(text[:60])} if it means missing, or add "
        f"{exclude_option}.{votes_advice}"
    )
