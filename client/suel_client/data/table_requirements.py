"""Checks that the way in which a site's table was read is safe for a study's terms."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from suel.arrays import Floats
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns.patterns import format_shell_option
from suel.tables.ranges import ColumnRanges
from suel.tables.table import Table
from suel_client.mechanisms.factory import create_mechanism
from suel_proto.config.study_config import StudyConfig

# Inferred IDs below this multiple of the row count may be the row numbers of a filtered table.
MAX_ROW_NUMBER_RATIO = 10


def check_reader_inferences(table: Table, terms: StudyConfig) -> None:
    """Raise InputError if an inference of the reader is unsafe in a study with these `terms`."""
    provenance = table.provenance
    if terms.split == "columns" and table.ids and provenance.has_implicit_ids:
        numeric_ids = table.ids().cast(pl.Int64, strict=False)
        if numeric_ids.is_between(0, MAX_ROW_NUMBER_RATIO * len(numeric_ids)).all():
            raise InputError(
                "Sites match rows by ID, never by position, and "
                f"{format_names(provenance.id_columns)} may only number this table's rows. Name "
                "the ID column with --id, or add "
                f"{format_shell_option('--id', provenance.id_columns)} if all sites share these "
                "numbers."
            )
    create_mechanism(terms).check_table(table)


def restore_public_columns(table: Table, terms: StudyConfig) -> tuple[Table, list[str]]:
    """Return `table` with its constant columns restored, in canonical order, and any warning.

    The reader drops constant columns. But in a private study no value may affect the set or order
    of columns, which other sites see, and in a row split such a column may vary at other sites.
    For any other `terms`, `table` is returned unchanged.
    """
    constants = table.provenance.constant_columns
    if terms.split not in create_mechanism(terms).fixed_column_splits:
        return table, []
    warnings = []
    if constants:
        table = _append_constants(table)
        warnings.append(
            f"The study uses {format_names(constants)} though each has one value at this site. Add "
            f"{format_shell_option('--exclude', constants)} if they are settings and not "
            "predictors."
        )
    canonical_order = table.provenance.canonical_order
    if set(canonical_order) == set(table.names):
        table = table.select_columns(canonical_order)
    return table, warnings


def _append_constants(table: Table) -> Table:
    """Return `table` with the constant columns that the reader dropped appended to it."""
    constants = table.provenance.constant_columns
    values = np.array(list(constants.values()))

    def iter_batches() -> Iterator[Floats]:
        """Yield each batch of `table` with the constant values appended to every row."""
        for batch in table.batches():
            yield np.hstack([batch, np.broadcast_to(values, (len(batch), len(values)))])

    extended = replace(table, names=(*table.names, *constants), batches=iter_batches)
    return replace(extended, ranges=extended.sum_blocks(ColumnRanges.from_block))
