"""Reading files, frames and arrays into a Table.

`formats` opens the input as a `Source`, `plan` decides from its first rows how to parse it, and
`table_reader` parses and checks every chunk. polars is imported only when `read` is first called.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from suel.tables.table import Table
lazy from suel.io.table_reader import read_table

ColumnPatterns = str | Iterable[str] | None


def read(
    source: Any,
    *,
    id: ColumnPatterns = None,
    columns: ColumnPatterns = None,
    exclude: ColumnPatterns = None,
    lower: ColumnPatterns = None,
    higher: ColumnPatterns = None,
    absent: ColumnPatterns = None,
    missing: str | float | Iterable[str | float] | None = None,
    long: ColumnPatterns = None,
    classes: str | Iterable[str | int] | None = None,
    sheet: str | int | None = None,
    label: str | None = None,
    names: Sequence[str] | None = None,
    partial: bool = False,
    model_options: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    """Read a table of scores from a path, "-" for standard input, an array or a frame.

    Columns are named by a list or by a comma-separated string, with * and ? as wildcards.

    Args:
        source: The input. The files in a list of paths are joined by ID.
        id: The columns that identify a row.
        columns: The predictors. By default, each numeric column that has no other role.
        exclude: Columns that are not predictors.
        lower: Predictors whose low scores mean positive.
        higher: Predictors whose high scores mean positive.
        absent: Predictors in which a missing value means the lowest score, as in a top-k list.
        missing: More words or numbers that mean a missing score, each as X or COLUMN=X.
        long: For a table with one row per answer, the ID, predictor and value columns.
        classes: The classes of votes, or of probabilities in columns named predictor:class.
        sheet: A workbook's sheet, by name or by number from 1.
        label: The column to read into `Table.labels`.
        names: A model's predictors, exactly and in order. Replaces `columns` and `exclude`.
        partial: Allow the options to name columns that this table does not have, as when several
            sites share one set of options.
        model_options: A model's `reading`: the options with which its training table was read.

    Raises:
        InputError: If the input cannot be parsed, or the role of a column is ambiguous.
    """
    options = {name: value for name, value in locals().items() if name != "source"}
    return read_table(source, **options)
