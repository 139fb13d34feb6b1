"""Deciding whether a source that was read without --long has one row for each answer."""

from collections.abc import Iterator, Sequence

import polars as pl

from suel.errors import InputError
from suel.io.columns.id_inference import get_unnamed_columns
from suel.io.columns.patterns import format_shell_option
from suel.io.columns.values import is_integer_valued
from suel.io.head_sample import get_head_row_count, parse_head_column, read_head_sample
from suel.io.long_form.key_columns import find_long_columns, has_agreeing_columns
from suel.io.options import ResolvedOptions
from suel.io.source import Chunk, Source

# A table with more columns than this is assumed to be in wide form.
MAX_LONG_FORM_COLUMNS = 60
# The number of cells that are searched if the head sample looks neither long nor wide.
LONG_SEARCH_CELLS = 1 << 25


def detect_long_form(
    options: ResolvedOptions, source: Source, head: pl.DataFrame, chunks: Iterator[Chunk]
) -> tuple[Sequence[str], Iterator[Chunk]]:
    """Detect whether `source` is in long form, with one row for each (ID, predictor) answer.

    Args:
        options: The reader's options.
        source: The opened file or frame.
        head: The head sample of `source`.
        chunks: All the chunks of `source`. More than the head may be consumed.

    Returns:
        The names of the ID, predictor and value columns, or () for a wide table, and an iterator
        that replaces `chunks` and yields all of them from the start.

    Raises:
        InputError: If the table seems to be long but has further columns, so the user must decide.
    """
    if source.is_array or options.selected_columns is not None or len(options.id_columns) > 1:
        return (), chunks
    # The row index that R and pandas write is no part of an answer.
    index_columns = pl.selectors.by_name(get_unnamed_columns(head.columns))
    head = head.drop(index_columns)
    if not 3 <= head.width <= MAX_LONG_FORM_COLUMNS:
        return (), chunks
    parsed = {cells.name: parse_head_column(cells, source.decimal_mark, ()) for cells in head}
    numeric = {name: values for name, values in parsed.items() if not isinstance(values, str)}
    fractional = [name for name, values in numeric.items() if not is_integer_valued(values)]
    key_candidates = [
        cells.name for cells in head if cells.name not in fractional and not cells.dtype.is_nested()
    ]
    if len(key_candidates) < 2:
        return (), chunks
    long_columns = find_long_columns(head, key_candidates, 0.5) if len(fractional) < 3 else ()
    if not long_columns and not has_agreeing_columns(head, numeric):
        # In a shuffled table, or one sorted by predictor, the head may hold each ID only once.
        sample = head
        if head.height == get_head_row_count(source):
            sample, chunks = read_head_sample(chunks, source, LONG_SEARCH_CELLS // head.width)
            sample = sample.drop(index_columns)
        long_columns = find_long_columns(sample, key_candidates, 1.0)
    non_empty_columns = {cells.name for cells in head if cells.count()}
    ignored_columns = {*options.excluded_columns, options.label_column or ""}
    if long_columns and len(non_empty_columns - ignored_columns) > 3:
        raise InputError(
            f"{source.display_name} seems to be in long form, with a row for each answer. Give "
            f"{format_shell_option('--long', long_columns)} if those are the ID, the predictor and "
            "its answer. If each row is a sample, name the predictors with --columns."
        )
    return long_columns, chunks
