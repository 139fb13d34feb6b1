"""Sorts IDs bytewise, which gives all sites the same row order without revealing any ID."""

from hashlib import sha256
from itertools import takewhile

import numpy as np
import polars as pl
from numpy.typing import NDArray

from suel.arrays import Ints
from suel.errors import InputError

# The number of IDs that are processed at a time, which keeps temporary arrays small.
SLICE_LENGTH = 1 << 16
# PREFIX_MASKS[n] keeps the first n bytes of a big-endian uint64.
PREFIX_MASKS = np.array([(1 << 64) - (1 << 64 - 8 * n) for n in range(9)], np.uint64)


def sort_ids(ids: pl.Series, source_name: str = "The table") -> tuple[Ints, bytes]:
    """Return the indices that sort `ids` bytewise, and the SHA-256 digest of the sorted IDs.

    Raises:
        InputError: If an ID is empty or repeats. The message begins with `source_name`.
    """
    empty_rows = (ids.str.len_bytes().fill_null(0) == 0).arg_true()
    if empty_rows.len():
        raise InputError(
            f"{source_name} has no ID in data row {empty_rows[0] + 1}. Fill it in, or drop the row."
        )
    ids = ids.rechunk()
    sort_order, is_known_unique = _compute_sort_order(ids)
    digest = sha256()
    for start in range(0, len(ids), SLICE_LENGTH):
        # Slices overlap by one ID, to find a duplicate that straddles two of them.
        sorted_ids = ids.gather(sort_order[start : start + SLICE_LENGTH + 1])
        if not is_known_unique:
            duplicates = (sorted_ids.head(-1) == sorted_ids.tail(-1)).arg_true()
            if duplicates.len():
                position = start + duplicates[0]
                first_row, second_row = sorted(sort_order[position : position + 2] + 1)
                raise InputError(
                    f"{source_name} has duplicate IDs, as in data rows {first_row} and "
                    f"{second_row}. Keep one row per sample, or name more ID columns with --id."
                )
        lengths, id_bytes = _pack_ids(sorted_ids)
        digest.update(lengths.tobytes() + id_bytes)
    return sort_order, digest.digest()


def _pack_ids(ids: pl.Series) -> tuple[NDArray[np.uint32], bytes]:
    """Return the length in bytes of each of `ids`, and their concatenated UTF-8 bytes."""
    return ids.str.len_bytes().to_numpy().astype("<u4"), ids.str.join("").cast(pl.Binary).item()


def _compute_sort_order(ids: pl.Series) -> tuple[Ints, bool]:
    """Return the indices that sort `ids` bytewise, and whether they are known to be unique.

    Most IDs differ within the eight bytes after their common prefix, and those bytes sort quickly
    as integers. If any two tie, polars sorts the strings instead, and uniqueness is unknown.
    """
    byte_pairs = zip(str(ids.min()).encode(), str(ids.max()).encode(), strict=False)
    prefix_length = len(list(takewhile(lambda pair: pair[0] == pair[1], byte_pairs)))
    sort_keys = np.empty(len(ids), np.uint64)
    for start in range(0, len(ids), SLICE_LENGTH):
        lengths, id_bytes = _pack_ids(ids.slice(start, SLICE_LENGTH))
        # windows[i] is the eight bytes from offset i. The mask clears those of the next ID.
        windows = np.ndarray(len(id_bytes) + 1, ">u8", id_bytes + bytes(8), strides=1)
        suffix_lengths = lengths - np.uint32(prefix_length)
        suffixes = windows[lengths.cumsum(dtype=np.int64) - suffix_lengths]
        masks = PREFIX_MASKS[np.minimum(suffix_lengths, 8)]
        sort_keys[start : start + SLICE_LENGTH] = suffixes & masks
    sort_order = np.argsort(sort_keys)
    sort_keys.sort()
    if (sort_keys[1:] != sort_keys[:-1]).all():
        return sort_order, True
    # With a second key, polars sorts an encoding of the rows, which is twice as fast.
    frame = pl.DataFrame({"id": ids}).with_columns(tie=False)
    sort_order = frame.select(pl.arg_sort_by("id", "tie")).to_series().to_numpy().astype(np.int64)
    return sort_order, False
