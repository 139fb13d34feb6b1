"""What the reader decided about a table, for the steps that run after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How a `Table` was derived from its source.

    Attributes:
        set_aside: For each column of the source that is not a predictor, the reason.
        id_columns: The columns that the row IDs were built from.
        sheet: The name of the worksheet that the rows came from, if the source is a workbook.
        read_options: The `id`, `missing`, `long` and `words` options with which to read new rows.
            A model stores them as its `reading`.
        has_inferred_classes: Whether the classes were inferred from the cells, not declared.
        declared_columns: Predictors that the user named in full. No check excludes them.
        id_parts: The source's columns behind each ID, before any files were joined.
        has_implicit_ids: Whether the IDs are numbers from a column that is not named as an ID.
        pandas_index: The index of a pandas frame, by which a Series of labels is aligned.
        constant_columns: The value of each column that was excluded for being constant.
        canonical_order: The predictors and constant columns, in an order that no value affects.
        data_dependencies: For each decision that one row could change, its cause and the remedy.
        prepared_columns: The column names when `prepare_table` checked and classified the table,
            or None if it has not. A table whose `names` still equal them is not checked again.
    """

    set_aside: Mapping[str, str] = field(default_factory=dict)
    id_columns: tuple[str, ...] = ()
    sheet: str | None = None
    read_options: Mapping[str, Sequence[str]] = field(default_factory=dict)
    has_inferred_classes: bool = False
    declared_columns: frozenset[str] = frozenset()
    id_parts: tuple[str, ...] = ()
    has_implicit_ids: bool = False
    pandas_index: Any = field(default=None, repr=False)
    constant_columns: Mapping[str, float] = field(default_factory=dict)
    canonical_order: tuple[str, ...] = ()
    data_dependencies: tuple[str, ...] = ()
    prepared_columns: tuple[str, ...] | None = None
