"""Reads a site's table, validates it against the terms, and attaches it to the context."""

from collections.abc import Mapping
from dataclasses import replace
from inspect import isfunction
from typing import Any

import numpy as np

from suel.errors import InputError, NoRowsError
from suel.inputs import check_missing_codes, detect_table_classes, to_class_table, to_score_table
from suel.io.columns.ids import format_id_values
from suel.io.columns.patterns import format_shell_option
from suel.tables.class_columns import build_class_column_names
from suel.tables.table import Table
from suel_client.context import StudyContext
from suel_client.data.dataset import SiteDataset
from suel_client.data.id_normalization import detect_mixed_id_formats
from suel_client.data.predictors import Predictors
from suel_client.data.table_requirements import check_reader_inferences, restore_public_columns


def attach_dataset(context: StudyContext, source: Any) -> StudyContext:
    """Return a copy of `context` with the dataset read from `source`, and warnings about it.

    `source` is anything that `suel.fit` takes, `Predictors`, None for a helper, or a function that
    returns a table given the keywords `names` and `classes`. If the terms list no classes and the
    table declares some, they are added to the terms.

    Raises:
        InputError: If the table cannot be used under the terms.
    """
    model = context.model
    # For new rows: the local name of each of this site's predictors, by its name in the model.
    model_columns = model.study.columns if model and model.study else {}
    column_names = tuple(model_columns.values()) or None
    agreed_classes = context.terms.classes
    table = _read_table(context, source, column_names)
    if column_names and agreed_classes:
        column_names = build_class_column_names(column_names, agreed_classes)
    if table is None:
        return _attach_no_rows(context, column_names)
    if not agreed_classes:
        context = _adopt_table_classes(context, table)

    terms = context.terms
    table, warnings = _validate_table(context, table, model_columns)
    dataset = SiteDataset.from_table(table.select_columns(column_names or table.names), terms)
    if dataset.ids is not None and terms.split == "columns" and not terms.fold_ids:
        warnings += detect_mixed_id_formats(dataset.ids)
    return replace(context, dataset=dataset, warnings=(*context.warnings, *warnings))


def _read_table(
    context: StudyContext, source: Any, column_names: tuple[str, ...] | None
) -> Table | None:
    """Convert `source` to a table with `column_names`, or with all its columns if that is None.

    Returns None if `source` is None, or if it is a batch of new rows that is empty.
    """
    classes = context.terms.classes
    read_options = context.model.reading if context.model else None
    try:
        if isinstance(source, Predictors):
            source = source.table()
        elif isfunction(source):
            class_option = {"classes": classes} if classes else {}
            source = source(names=column_names, **class_option)
        if source is None:
            return None
        if classes:
            return to_class_table(source, classes, column_names, read_options)
        return to_score_table(source, column_names, read_options)
    except NoRowsError:
        if not context.model:
            raise
        return None


def _attach_no_rows(context: StudyContext, column_names: tuple[str, ...] | None) -> StudyContext:
    """Return the context of a site without a table: a helper, or one with an empty batch.

    `column_names` are the site's columns in the model that scores the batch, or None if it has
    none. Raises InputError if the terms require rows from this site.
    """
    terms = context.terms
    if column_names and terms.allows_missing_rows:
        # The site runs the full protocol, so the others cannot tell that it has no rows.
        empty_table = replace(
            Table.from_array(column_names, np.empty((0, len(column_names)))),
            ids=lambda: format_id_values([]),
            classes=terms.classes,
        )
        return replace(context, dataset=SiteDataset.from_table(empty_table, terms))
    if terms.split == "rows":
        raise InputError("A row split has no use for a helper. Leave it out of `participants`.")
    if column_names:
        raise InputError(
            f"There are no new rows, which --match {terms.match} needs at every site. "
            "Give this site's, or have all sites use --match any."
        )
    return context


def _adopt_table_classes(context: StudyContext, table: Table) -> StudyContext:
    """Return `context` with any classes that `table` declares added to its terms.

    Raises InputError if the classes were inferred from the table's values, which are private.
    """
    if table.provenance.has_inferred_classes:
        option = format_shell_option("--classes", map(str, table.classes))
        raise InputError(
            "A study's classes are public, so they cannot come from one site's cells. Have all "
            f"sites give {option}, if those are they."
        )
    if not table.classes:
        return context
    return replace(context, terms=context.terms.with_classes(table.classes))


def _validate_table(
    context: StudyContext, table: Table, model_columns: Mapping[str, str]
) -> tuple[Table, list[str]]:
    """Check `table` against the terms, and return it with its public columns and any warnings.

    New rows are also checked for drift from `context.model`, for which `model_columns` maps the
    model's predictor names to the table's column names.
    """
    terms, model = context.terms, context.model
    warnings: list[str] = []
    if not context.stored:  # Fetching a stored result sends nothing.
        check_reader_inferences(table, terms)
    if not model:
        if class_codes := detect_table_classes(table):
            raise InputError(
                "This table's whole numbers agree as names, and not as an order. Have all sites "
                f"give --classes {','.join(map(str, class_codes))}. If they are ratings, give "
                "--higher '*'."
            )
        table, warnings = restore_public_columns(table, terms)
    if terms.split == "rows":
        check_missing_codes(table, "this site's table", is_partial=True)
    if model:
        allow_drift = context.allow_drift or context.stored
        warnings += model.check_site_table(table, model_columns, allow_drift=allow_drift)
    return table, warnings
