"""A cache of parsed chunks that spills to disk, so that later passes need not parse again."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from threading import Lock
from typing import IO

import polars as pl

from suel.errors import InputError


class ChunkCache[T]:
    """An append-only list that keeps its first chunks in memory and spills the rest to disk."""

    def __init__(self, memory_budget_bytes: float) -> None:
        """Create an empty cache that keeps at most `memory_budget_bytes` in memory."""
        self._remaining_bytes = memory_budget_bytes
        self._memory_chunks: list[T] = []
        self._file_offsets: list[int] = []
        self._spill_file: IO[bytes] | None = None
        self._file_lock = Lock()

    def append(self, chunk: T, size_bytes: float) -> None:
        """Add `chunk` in memory if its `size_bytes` fit the budget, and else pickle it to disk.

        Raises:
            InputError: If the temporary file cannot be written.
        """
        self._remaining_bytes -= size_bytes
        if self._remaining_bytes >= 0:
            self._memory_chunks.append(chunk)
            return
        try:
            if self._spill_file is None:
                self._spill_file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._spill_file.close)
            self._file_offsets.append(self._spill_file.tell())
            pickle.dump(chunk, self._spill_file, protocol=5)
            self._spill_file.flush()
        except OSError as error:
            raise InputError(
                f"The table is too large for memory, and {tempfile.gettempdir()} cannot hold the "
                f"rest ({error.strerror}). Point TMPDIR at more space, or convert it to Parquet."
            ) from error

    def iter_chunks(self) -> Iterator[T]:
        """Yield every chunk in the order of insertion. Several threads may iterate at once."""
        yield from self._memory_chunks
        for offset in self._file_offsets:
            assert self._spill_file is not None
            with self._file_lock:
                self._spill_file.seek(offset)
                chunk = pickle.load(self._spill_file)
            yield chunk


def estimate_id_bytes(ids: pl.Series) -> float:
    """Return the memory that the text `ids` occupy: their characters, and a 16-byte view each."""
    return 16 * len(ids) + ids.estimated_size()
