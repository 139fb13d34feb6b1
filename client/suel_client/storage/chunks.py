"""Ledger values that may exceed SQLite's blob limit.

The first chunk is stored inline in its row. The rest is the overflow, which is stored in the table
`chunks` under its SHA-256 digest.
"""

import sqlite3
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 1 << 23


def write_chunks(
    db: sqlite3.Connection, values: NDArray[Any] | None, dtype: str
) -> tuple[bytes | None, bytes | None]:
    """Store the overflow of `values` as `dtype`. Return the first chunk and the overflow's key."""
    if values is None:
        return None, None
    data = np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data
    first_chunk, overflow = bytes(data[:CHUNK_BYTES]), data[CHUNK_BYTES:]
    if not overflow:
        return first_chunk, None
    key = sha256(overflow).digest()
    for start in range(0, len(overflow), CHUNK_BYTES):
        row = (key, start, overflow[start : start + CHUNK_BYTES])
        db.execute("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)", row)
    return first_chunk, key


def read_chunks(
    db: sqlite3.Connection, first_chunk: bytes | None, key: bytes | None, dtype: str
) -> NDArray[Any] | None:
    """Return the flat array for which `write_chunks` returned `first_chunk` and `key`."""
    if first_chunk is None:
        return None
    data = bytearray(first_chunk)
    for (chunk,) in db.execute("SELECT data FROM chunks WHERE key = ? ORDER BY start", [key]):
        data += chunk
    return np.frombuffer(data, dtype)
