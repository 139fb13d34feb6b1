"""A site's table, validated and indexed by ID once, before any connection is made."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256

import numpy as np
import polars as pl

from suel.arrays import Ints
from suel.errors import InputError, RefusedError
from suel.tables.table import Table
from suel_client.data.id_normalization import normalize_ids
from suel_client.data.id_sorting import sort_ids
from suel_client.storage.checksums import compute_id_checksums, compute_sketch, hash_ids
from suel_proto.config.study_config import StudyConfig
from suel_proto.mpc.field import Words
from suel_proto.transport.messages import MAX_ROWS, validate_predictor_names

# The largest number of common IDs whose hashes fit in one message.
MAX_MATCHED_IDS = 30_000_000


@dataclass(frozen=True)
class SiteDataset:
    """Holds a site's table with the ID order and checksums that a study needs.

    Attributes:
        ids: The IDs in the table's order, or None if it has no ID column.
        matching_ids: The IDs by which rows are matched: `ids`, normalized if `fold_ids` is set.
        sort_order: The row indices that sort `matching_ids` bytewise. Empty without IDs.
        sketch: The checksums from `compute_sketch`, one row per column and a last for any labels.
        ids_digest: The SHA-256 digest of the set of `matching_ids`. Empty without IDs.
    """

    table: Table
    row_count: int
    ids: pl.Series | None = field(repr=False)
    matching_ids: pl.Series | None = field(repr=False)
    sort_order: Ints = field(repr=False)
    sketch: Words = field(repr=False)
    ids_digest: bytes = field(repr=False)

    @classmethod
    def from_table(cls, table: Table, terms: StudyConfig) -> SiteDataset:
        """Validate `table` against `terms`, sort its IDs, and checksum it in one pass.

        Labels are dropped from a batch of new rows.

        Raises:
            InputError: If the table is empty, its IDs are missing or repeat, or it has labels
                that the terms do not accept.
            RefusedError: If it has more rows than such a study allows.
        """
        if terms.split == "columns" and not table.ids:
            raise InputError(
                "Sites match rows by ID, never by position, and this table has no ID column. "
                "Call it `id`, or name it with --id."
            )
        validate_predictor_names(list(table.names))
        if terms.scores_new_rows:
            table = replace(table, labels=None)
        if table.labels is not None and not terms.accepts_labels:
            raise InputError(
                "These terms take no labels, which need a `label_epsilon` above 0, and in a column "
                "split --privacy secure. Change the terms, or leave the labels out."
            )

        ids = table.ids() if table.ids else None
        if ids is None:
            matching_ids = id_checksums = None
            sort_order = np.empty(0, np.int64)
            ids_digest = b""
        else:
            matching_ids = normalize_ids(ids) if terms.fold_ids else ids
            source_name = "The table, with its IDs folded," if terms.fold_ids else "The table"
            sort_order, ids_digest = sort_ids(matching_ids, source_name)
            id_checksums = compute_id_checksums(ids)
        table_with_labels = table if table.labels is None else table.append_column(table.labels)
        sketch, row_count = compute_sketch(table_with_labels, id_checksums)

        may_be_empty = terms.scores_new_rows and terms.allows_missing_rows
        if not table.names or not (row_count or may_be_empty):
            raise InputError("The table holds no scores. Check the file and --columns.")
        max_rows = MAX_MATCHED_IDS if terms.match in ("any", "intersect") else MAX_ROWS
        if row_count > max_rows:
            raise RefusedError(f"Such a study takes at most {max_rows:,} rows. Take a sample.")
        return cls(table, row_count, ids, matching_ids, sort_order, sketch, ids_digest)

    @cached_property
    def id_hashes(self) -> Words:
        """Return the 128-bit hash of each of `matching_ids`, as uint64 of shape (row_count, 2)."""
        assert self.matching_ids is not None
        return hash_ids(self.matching_ids, 2)

    @cached_property
    def content_digest(self) -> bytes:
        """Return a SHA-256 digest of the IDs, scores, labels and column options.

        It does not depend on the order of the rows or the columns. Ledgers store it.
        """
        digest = sha256(self.ids_digest)
        # The labels, if there are any, are the sketch's last row and have the empty name.
        named_checksums = zip((*self.table.names, ""), self.sketch, strict=False)
        for name, checksums in sorted(named_checksums, key=lambda pair: pair[0]):
            description: list[str | int] = [name, self.table.directions.get(name, 0)]
            if name in self.table.absent:
                description.append("absent")
            digest.update(json.dumps(description).encode())
            digest.update(checksums.astype("<u8").tobytes())
        return digest.digest()
