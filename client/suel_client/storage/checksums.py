"""Checksums by which a ledger recognizes a table that it has seen. They never leave their site.

Rows are assigned to buckets by ID, and each bucket sums its keyed values, so the order of rows does
not matter. Ledgers store digests of the checksums, so these algorithms are part of their format.
"""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import chain
from zlib import crc32

import numpy as np
import polars as pl

from suel.arrays import Floats
from suel.tables.table import Table
from suel_proto.mpc.field import Words

BUCKET_COUNT = 256
SLICE_ROWS = 1 << 15


def iter_id_bytes(ids: pl.Series) -> Iterator[bytes]:
    """Return an iterator over the UTF-8 bytes of each of `ids`.

    It converts one slice at a time, since Python objects are several times the size of the IDs.
    """
    slices = (
        ids.slice(start, SLICE_ROWS).cast(pl.Binary) for start in range(0, len(ids), SLICE_ROWS)
    )
    return chain.from_iterable(id_slice.to_list() for id_slice in slices)


def compute_id_checksums(ids: pl.Series) -> Words:
    """Return the CRC-32 of each of `ids`, as uint64."""
    return np.fromiter(map(crc32, iter_id_bytes(ids)), np.uint64, len(ids))


def hash_ids(ids: pl.Series, word_count: int) -> Words:
    """Return the BLAKE2b hash of each of `ids`, as uint64 of shape (len(ids), `word_count`)."""
    digest_size = 8 * word_count
    digests = (
        blake2b(id_bytes, digest_size=digest_size).digest() for id_bytes in iter_id_bytes(ids)
    )
    return np.fromiter(digests, f"S{digest_size}", len(ids)).view("<u8").reshape(-1, word_count)


def compute_sketch(table: Table, row_keys: Words | None) -> tuple[Words, int]:
    """Return checksums of `table` that do not depend on the order of its rows, and its row count.

    The checksums have shape (column_count, BUCKET_COUNT). Each row's entry in `row_keys` selects
    its bucket and multiplies its values. If `row_keys` is None, a row's key is its own checksum.
    """
    sketch = np.zeros((len(table.names), BUCKET_COUNT), np.uint64)
    row_count = 0
    for block in _iter_row_slices(table):
        if row_keys is None:
            keys = _compute_row_checksums(block, table.names)
        else:
            keys = row_keys[row_count : row_count + len(block)]
        buckets = (keys % BUCKET_COUNT).astype(np.intp)
        odd_multipliers = 2 * keys + 1
        for column, bucket_sums in zip(block.T, sketch, strict=True):
            # Adding 0.0 copies the column, and makes -0.0 the same as 0.0.
            bits = (column + 0.0).view(np.uint64)
            bits += (bits >> np.uint64(32)) + np.uint64(1)
            bits *= odd_multipliers
            np.add.at(bucket_sums, buckets, bits)
        row_count += len(block)
    return sketch, row_count


def _iter_row_slices(table: Table) -> Iterator[Floats]:
    """Yield the values of `table` in order, in blocks of at most `SLICE_ROWS` rows."""
    for batch in table.batches():
        for start in range(0, len(batch), SLICE_ROWS):
            yield batch[start : start + SLICE_ROWS]


def _compute_row_checksums(block: Floats, names: Sequence[str]) -> Words:
    """Return the CRC-32 of each row of `block`, with its columns sorted by their `names`."""
    rows = np.add(block[:, np.argsort(names)], 0.0, order="C")
    return np.fromiter(map(crc32, rows), np.uint64, len(block))
