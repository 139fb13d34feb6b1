"""Converting whatever a user passes as a table to a checked Table.

`prepare_table` is the entry point for fitting. A fitted model knows its predictors and classes, and
reads new rows with `to_score_table` or `to_class_table`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from suel.errors import InputError
from suel.formatting import format_names
from suel.io import read
from suel.io.arrays import generate_column_names, is_path_list, read_array
from suel.io.columns.markers import (
    parse_markers,
    reject_undeclared_sentinels,
    replace_markers_with_nan,
)
from suel.io.columns.roles import find_exclusions
from suel.io.columns.warnings import iter_abstention_warnings
from suel.tables.class_columns import (
    Classes,
    build_class_column_names,
    detect_nominal_codes,
    expand_class_columns,
    map_codes_to_class_indices,
    normalize_class_name,
    parse_classes,
)
from suel.tables.ranges import INTEGER_PRECISION, ColumnRanges
from suel.tables.table import Table
lazy from suel.cluster import read as read_on_cluster

# The number of leading rows that decide whether integers are ordinal ratings or class codes.
CLASS_DETECTION_ROWS = 20_000
# The number of leading rows of an array that decide whether a column is a counter or an index.
ROLE_DETECTION_ROWS = 2_000


def prepare_table(source: Any) -> Table:
    """Convert `source` to a checked Table for fitting, of classes if its values are class codes.

    This is the one entry point for the input of a fit. It returns a table that it has already
    prepared as it is, without another pass.

    Args:
        source: A path or a list of paths, an array, a pandas, polars or Dask frame, or a Table.
    """
    if isinstance(source, Table) and source.provenance.prepared_columns == source.names:
        return source
    table = to_score_table(source)
    if classes := detect_table_classes(table):
        warning = (
            f"The numbers {format_names(map(str, classes))} were taken for classes, since they "
            "agree as names and not as an order. If they are ratings, give --higher '*'."
        )
        table = replace(to_class_table(table, classes), warnings=(*table.warnings, warning))
    return replace(table, provenance=replace(table.provenance, prepared_columns=table.names))


def to_score_table(
    source: Any,
    names: Sequence[str] | None = None,
    model_options: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    """Convert `source` to a Table whose column ranges are known. A checked Table is returned as is.

    Args:
        source: As for `prepare_table`. The rows of a Dask frame stay on the cluster.
        names: A model's predictors, which are selected whatever they look like, or which name an
            array's columns. With them, the caller must check for missing codes.
        model_options: That model's `reading`.
    """
    if is_path_list(source) or not isinstance(source, Table | np.ndarray | list | tuple):
        return _select_reader(source)(source, names=names, model_options=model_options)
    table = source if isinstance(source, Table) else read_array(source, names)
    if table.ranges or table.classes:
        return table
    model_options = model_options or {}
    if markers := parse_markers(model_options.get("missing", ()), table.names, None):
        table = table.map_blocks(
            partial(replace_markers_with_nan, names=table.names, markers=markers)
        )
    read_options = {**model_options, **table.provenance.read_options}
    table = replace(
        table,
        ranges=table.to_sample_table().sum_blocks(ColumnRanges.from_block),
        provenance=replace(table.provenance, read_options=read_options),
    )
    if names is None:
        check_missing_codes(table, "the table")
        if table.load_sample:
            table = replace(table, warnings=(*table.warnings, *_iter_role_warnings(table)))
    return table


def to_class_table(
    source: Any,
    classes: Classes,
    names: Sequence[str] | None = None,
    model_options: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    """Convert `source` to a multiclass Table, with a column for each predictor and class.

    Args:
        source: As for `prepare_table`. An array holds votes (rows, predictors) as codes or words,
            or probabilities (rows, predictors, classes).
        classes: The classes.
        names: A model's predictors, which are selected, or which name an array's columns.
        model_options: That model's `reading`.

    Raises:
        InputError: If `source` is a Table with other classes.
    """
    if isinstance(source, np.ndarray):
        if source.ndim == 3 and source.shape[2] == len(classes):
            predictors = names or generate_column_names(source.shape[1])
            columns = build_class_column_names(predictors, classes)
            probabilities = read_array(source.reshape(len(source), -1), columns)
            return expand_class_columns(probabilities, classes)
        if source.dtype.kind in "biuf":
            source = read_array(source, names)
        elif source.ndim == 2:
            predictors = names or generate_column_names(source.shape[1])
            source = dict(zip(predictors, source.T.astype(str), strict=False))
    if not isinstance(source, Table):
        return _select_reader(source)(
            source, classes=classes, names=names, model_options=model_options
        )
    if not source.classes:
        class_indices = source.map_blocks(partial(map_codes_to_class_indices, classes=classes))
        return expand_class_columns(class_indices, classes)
    if list(map(normalize_class_name, source.classes)) == list(map(normalize_class_name, classes)):
        return source
    raise InputError(
        "The table was read with other classes than the model's. Give suel.read the model's "
        "`classes`, or pass the file or the frame itself."
    )


def detect_table_classes(table: Table) -> Classes:
    """Return the distinct integers in `table` if they are nominal class codes, and else ().

    Such codes must not be averaged as scores. A table that already has classes, or that has
    declared directions, gives ().
    """
    ranges = table.ranges
    if table.classes or table.directions or not ranges:
        return ()
    if (ranges.precision != INTEGER_PRECISION).any():
        return ()
    value_span = np.fmax.reduce(ranges.maximum) - np.fmin.reduce(ranges.minimum)
    if not 2 <= value_span < 1000:
        return ()
    if table.load_sample:
        sample = table.load_sample()
    else:
        sample = next(table.batches())[:CLASS_DETECTION_ROWS]
    if not detect_nominal_codes(sample):
        return ()
    # Adding lists concatenates them, so this collects the distinct values of every block.
    codes = table.sum_blocks(lambda block: np.unique(block[block == block]).tolist())
    return parse_classes(sorted(set(map(int, codes)) - {-1}))  # -1 is an abstention.


def check_missing_codes(
    table: Table,
    display_name: str,
    fitted_ranges: ColumnRanges | None = None,
    *,
    is_partial: bool = False,
) -> None:
    """Raise InputError if `table.ranges` shows an undeclared code for a missing score, like -999.

    Args:
        table: The table to check. Nothing is checked if it has no ranges.
        display_name: What the error message calls `table`.
        fitted_ranges: The ranges of a model's training rows, to be judged together with `table`.
        is_partial: Whether `table` holds only one site's rows. A column that holds nothing but a
            code is then an error too.
    """
    if not table.ranges:
        return
    ranges = table.ranges + fitted_ranges if fitted_ranges else table.ranges
    suspects = ranges.find_outlying_codes()
    if is_partial:
        suspects = suspects | ranges.find_code_only_columns()
    markers = parse_markers(table.provenance.read_options.get("missing", ()), table.names, None)
    reject_undeclared_sentinels(
        suspects, table.names, markers, display_name, is_array=bool(table.load_sample)
    )


def _select_reader(source: Any) -> Callable[..., Table]:
    """Return `suel.cluster.read` if `source` is a Dask frame, and else `suel.read`."""
    if hasattr(source, "map_partitions"):
        return read_on_cluster
    return read


def _iter_role_warnings(table: Table) -> Iterator[str]:
    """Yield warnings about an array's columns that a file's reader would set aside or question."""
    head = next(table.batches())[:ROLE_DETECTION_ROWS]
    columns = dict(zip(table.names, head.T, strict=True))
    reasons = find_exclusions(columns).reasons
    for reason in dict.fromkeys(reasons.values()):
        suspects = [name for name in reasons if reasons[name] == reason]
        yield (
            f"Every column is used as a predictor, but in a file {format_names(suspects)} would be "
            f"set aside ({reason}). Remove any column that is not a predictor."
        )
    yield from iter_abstention_warnings(columns)
