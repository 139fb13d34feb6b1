"""Assign labels to a table's rows by ID."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from suel.arrays import Floats, Ints
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns.ids import strip_formula_escape
from suel.tables.table import Table

ID_BATCH_ROWS = 1 << 18


def match_labels(keys: pl.Series, values: Floats, table: Table, display_name: str) -> Table:
    """Return `table` with each of the label `values` on the rows whose ID equals its key.

    Args:
        keys: The text ID of each label. For a table without IDs, row numbers from 0.
        values: The label codes (len(keys),), with NaN for an unknown label.
        table: The table to label. Rows without a key get NaN, and unused labels add a warning.
        display_name: The name of the labels in messages.

    Raises:
        InputError: If no key matches, a key has conflicting labels, or the numbering is wrong.
    """
    ids, row_indices, row_count = _find_candidate_ids(keys, table)
    keys = keys.zip_with(keys.is_in(ids.implode()), strip_formula_escape(keys))
    keys = _restore_leading_zeros(keys, ids, display_name)
    unmatched_keys = keys.filter(~keys.is_in(ids.implode()))
    if table.ids is None and len(unmatched_keys):
        raise InputError(
            f"The table has no ID column, so {display_name} must go by its row numbers, 0 to "
            f"{row_count - 1:,}, and {format_names(unmatched_keys.head(2))} cannot. Number them as "
            "scores.csv does, or name the ID column with --id."
        )
    if {*unmatched_keys.unique().head(2)} == {"0"} and len(unmatched_keys) < len(keys):
        raise InputError(
            f"The table's IDs start at 1, and {display_name} seem to count rows from 0. Key them "
            "by the table's IDs."
        )

    known_labels = pl.DataFrame({"id": keys, "label": values}).filter(~np.isnan(values)).unique()
    labelled_ids = known_labels["id"]
    conflicting_ids = labelled_ids.filter(labelled_ids.is_duplicated()).unique().sort()
    if len(conflicting_ids):
        raise InputError(
            f"{display_name} gives both labels to {format_names(conflicting_ids)}. Keep one for "
            "each ID."
        )
    joined = ids.to_frame("id").join(known_labels, on="id", how="left", maintain_order="left")
    if len(known_labels) and joined["label"].null_count() == len(joined):
        raise InputError(
            f"No labelled ID in {display_name} is in the table: it has "
            f"{format_names(keys.head(2))}, and the table has {format_names(ids.head(2))}. Choose "
            "the matching column with --id."
        )

    warnings = list(table.warnings)
    if unused_count := int((~labelled_ids.is_in(ids.implode())).sum()):
        # The warning quotes no ID, because a model stores its warnings and may be shared.
        warnings.append(
            f"{unused_count:,} of the {len(known_labels):,} IDs in {display_name} are not in the "
            "table, so their labels were not used. Check their spelling."
        )
    labels = np.full(row_count, np.nan)
    labels[row_indices] = joined["label"].to_numpy()
    return replace(table, labels=labels, warnings=tuple(warnings))


def _find_candidate_ids(keys: pl.Series, table: Table) -> tuple[pl.Series, Ints, int]:
    """Find the IDs of `table` that equal one of `keys`, up to leading zeros and formula escapes.

    The first two IDs are always included, as examples for error messages.

    Returns:
        Those IDs, their row indices, and the table's total row count.
    """
    unpadded_keys = pl.concat([keys, strip_formula_escape(keys)]).str.strip_chars_start("0")
    is_match = pl.col("id").str.strip_chars_start("0").is_in(unpadded_keys.implode())
    frames = []
    row_count = 0
    for batch in _get_id_batches(table, len(keys)):
        frame = batch.cast(pl.String).to_frame("id").with_row_index("row_index", row_count)
        frames.append(frame.filter(is_match | (pl.col("row_index") < 2)))
        row_count += len(batch)
    candidates = pl.concat(frames)
    return candidates["id"], candidates["row_index"].to_numpy().astype(np.int64), row_count


def _get_id_batches(table: Table, key_count: int) -> Iterable[pl.Series]:
    """Return the IDs of `table`, or else its row numbers, in batches sized for `key_count` keys.

    Every key is looked up in every batch, so many keys are faster with fewer batches.
    """
    if table.ids:
        has_few_keys = key_count <= ID_BATCH_ROWS // 16
        return table.id_batches() if table.id_batches and has_few_keys else [table.ids()]
    row_count = table.sum_blocks(len)
    batch_size = max(ID_BATCH_ROWS, key_count)
    return (
        pl.int_range(start, min(start + batch_size, row_count), eager=True)
        for start in range(0, max(row_count, 1), batch_size)
    )


def _restore_leading_zeros(keys: pl.Series, ids: pl.Series, display_name: str) -> pl.Series:
    """Return `keys` with the leading zeros of the matching `ids`, which spreadsheets remove.

    Raises:
        InputError: If a key matches several `ids` that differ only in their leading zeros.
    """
    padded_ids = ids.filter(ids.str.contains(r"^0\d+$") & ~ids.is_in(keys.implode())).unique()
    unpadded_ids = padded_ids.str.replace(r"^0+(\d)", "$1")
    has_several_paddings = unpadded_ids.is_duplicated() | unpadded_ids.is_in(ids.implode())
    is_ambiguous = unpadded_ids.is_in(keys.implode()) & has_several_paddings
    if is_ambiguous.any():
        example = unpadded_ids.filter(is_ambiguous).sort().head(1)
        raise InputError(
            f"{format_names(example)} in {display_name} may mean several IDs that differ in their "
            "leading zeros. List each in full, with an empty label if it has none."
        )
    is_unique = unpadded_ids.is_unique()
    return keys.replace(unpadded_ids.filter(is_unique), padded_ids.filter(is_unique))
