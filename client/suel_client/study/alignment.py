"""Put a site's rows in the study's order, in memory or through temporary files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Bools, Floats, Ints
from suel.files import translate_write_errors
from suel.tables.table import Table
from suel_proto.mpc.field import Words
from suel_proto.mpc.prf import AesCtrPrg, AesPrf
from suel_proto.mpc.scheme import CHUNK_ROWS

# A larger table is sorted on disk, in runs of a quarter of this size.
MAX_IN_MEMORY_BYTES = 1 << 28
# 2⁶⁴ over the golden ratio. Its multiples are evenly distributed, and have no short cycle.
FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Rows are sampled this many at a time, to bound the temporary arrays.
SAMPLING_CHUNK_ROWS = 1 << 16
# The table of a helper, or of a site whose columns are all suppressed.
EMPTY_TABLE = Table((), lambda: iter(()))

type Array = NDArray[Any]
# Starts a new pass over aligned rows, in chunks of CHUNK_ROWS.
type ChunkSource = Callable[[], Iterator[Array]]


@dataclass(frozen=True)
class RowAlignment:
    """Map the rows of a site's table to the rows of a column study.

    Attributes:
        row_indices: For each row of the table, its index in the study, or -1 if it is unmatched.
        row_count: The number of rows in the study.
        padding_row_count: The expected number of those that are dummy rows.
        id_hashes: A hash of each row's ID, given only if a retry would assign other indices.
    """

    row_indices: Ints
    row_count: int
    padding_row_count: int = 0
    id_hashes: Words | None = None

    @property
    def unpadded_row_count(self) -> int:
        """Return the estimated number of the study's rows that are not dummy rows."""
        return self.row_count - self.padding_row_count

    @property
    def has_stable_indices(self) -> bool:
        """Return whether matching assigns the same `row_indices` in every attempt."""
        return self.id_hashes is None

    @property
    def matched_mask(self) -> Bools:
        """Return whether each row of the site's table takes part in the study."""
        return self.row_indices >= 0

    @property
    def row_keys(self) -> Ints:
        """Return an integer for each row of the site's table that is the same in every attempt."""
        if self.id_hashes is None:
            return self.row_indices
        return (self.id_hashes >> np.uint64(1)).view(np.int64)

    @property
    def matched_row_keys(self) -> Ints:
        """Return the `row_keys` of the rows that take part, in the table's own order."""
        return self.row_keys[self.matched_mask]

    def sample_rows(self, step: int) -> Bools:
        """Return a mask over the site's table that selects about one matched row in `step`.

        It selects one key from each interval of `step` keys. The offset varies between intervals,
        since kinds of rows may alternate.
        """
        sample_mask = self.matched_mask
        interval_size = np.uint64(step)
        all_keys = self.row_keys.view(np.uint64)
        for start in range(0, len(sample_mask), SAMPLING_CHUNK_ROWS):
            rows = slice(start, start + SAMPLING_CHUNK_ROWS)
            keys = all_keys[rows]
            intervals = keys // interval_size
            hashes = intervals * FIBONACCI_MULTIPLIER >> np.uint64(32)
            offsets = hashes * interval_size >> np.uint64(32)
            sample_mask[rows] &= keys == intervals * interval_size + offsets
        return sample_mask

    def compute_presence_column(self) -> Floats:
        """Return a (row_count,) array with 1 for the study's rows that this site has, else 0."""
        return np.nan_to_num(self.align_column(np.ones(len(self.row_indices))))

    def filter_matched_rows(self, table: Table) -> Table:
        """Return the rows of the site's `table` that take part, in the table's own order."""
        return table.filter_rows(self.matched_mask)

    def align_column(self, column: Floats | None) -> Floats:
        """Return a `column` of the site's table in the study's row order, NaN in other rows.

        If `column` is None, the result is all NaN.
        """
        # Unmatched rows have index -1, so they go to the extra last element.
        aligned = np.full(self.row_count + 1, np.nan)
        if column is not None:
            aligned[self.row_indices] = column
        return aligned[:-1]

    def shuffle_rows(self, key: bytes) -> Self:
        """Return a copy in which the study's rows are permuted pseudorandomly by `key`.

        Any `id_hashes` are keyed too. A row's dither is derived from them, and shows in how its
        votes are rounded, so a public hash would let the coordinator test a guessed ID.
        """
        id_hashes = self.id_hashes
        if id_hashes is not None:
            id_hashes = AesPrf(key, "row keys")(np.column_stack([id_hashes] * 2))[:, 0].copy()
        permutation = np.argsort(AesCtrPrg(key).generate_words(self.row_count), kind="stable")
        # The extra last element keeps unmatched rows at -1.
        return replace(
            self, row_indices=np.r_[permutation, -1][self.row_indices], id_hashes=id_hashes
        )

    def align_table(
        self, table: Table, transform: Callable[[Floats], Floats], temporary_directory: Path
    ) -> Table:
        """Return `table` after `transform`, in the study's row order and batches of CHUNK_ROWS.

        Rows that the site lacks are NaN. The transform runs first, since it could take such a row
        for a rule that did not fire. Values are stored as float32, which halves the memory and
        rounds less than the shares' fixed point does. A large table goes through files in
        `temporary_directory`.
        """
        if not table.names:
            return table
        fill_row = np.full(len(table.names), np.nan, np.float32)
        blocks = self.filter_matched_rows(table).iter_mapped_blocks(transform)
        iter_chunks = self.align_blocks(blocks, fill_row, temporary_directory)
        return Table(table.names, lambda: (chunk.astype(np.float64) for chunk in iter_chunks()))

    def align_blocks(
        self, blocks: Iterator[Array], fill_row: Array, temporary_directory: Path
    ) -> ChunkSource:
        """Store `blocks` in the study's row order, and return a function that iterates over them.

        Args:
            blocks: (rows, columns) values of the matched rows, in the table's own order.
            fill_row: The values for a row that the site lacks. All rows are stored in its dtype.
            temporary_directory: Where to sort data larger than MAX_IN_MEMORY_BYTES.
        """
        if not len(fill_row):
            return lambda: iter(())
        indexed_blocks = _iter_indexed_blocks(blocks, self.row_indices[self.matched_mask])
        if self.row_count * fill_row.nbytes <= MAX_IN_MEMORY_BYTES:
            rows = _scatter_rows(self.row_count, fill_row, indexed_blocks)
            return partial(_iter_row_chunks, rows)
        description = f"the sorted table in {temporary_directory}"
        with translate_write_errors(description, "Free some space there."):
            sorter = _ExternalSorter(temporary_directory, fill_row, self.row_count)
            for row_indices, block in indexed_blocks:
                sorter.write_rows(row_indices, block)
        return sorter.iter_chunks


class _ExternalSorter:
    """Sort rows by index on disk, with one file for each run of consecutive output rows.

    The files are deleted when this object is garbage collected.
    """

    def __init__(self, parent_directory: Path, fill_row: Array, row_count: int) -> None:
        """Prepare to sort `row_count` rows like `fill_row`, under `parent_directory`."""
        self._directory = TemporaryDirectory(prefix="sorting-", dir=parent_directory)
        self._fill_row = fill_row
        self._record_dtype = np.dtype(
            [("index", np.int64), ("values", fill_row.dtype, fill_row.shape)]
        )
        chunks_per_run = max(1, MAX_IN_MEMORY_BYTES // 4 // fill_row.nbytes // CHUNK_ROWS)
        self._run_starts = range(0, row_count, chunks_per_run * CHUNK_ROWS)

    def write_rows(self, row_indices: Ints, block: Array) -> None:
        """Append each row of `block` to the file of the run that holds its output index."""
        order = np.argsort(row_indices)
        records = np.empty(len(order), self._record_dtype)
        records["index"] = row_indices[order]
        records["values"] = block[order]
        boundaries = np.searchsorted(records["index"], self._run_starts[1:])
        for start, run_records in zip(self._run_starts, np.split(records, boundaries), strict=True):
            with self._get_run_path(start).open("ab") as file:
                file.write(run_records.tobytes())

    def iter_chunks(self) -> Iterator[Array]:
        """Yield all output rows in order, in chunks of CHUNK_ROWS, loading one run at a time."""
        for start in self._run_starts:
            records = np.fromfile(self._get_run_path(start), self._record_dtype)
            row_count = min(self._run_starts.step, self._run_starts.stop - start)
            rows = _scatter_rows(
                row_count, self._fill_row, [(records["index"] - start, records["values"])]
            )
            del records
            yield from _iter_row_chunks(rows)

    def _get_run_path(self, start: int) -> Path:
        """Return the path of the file for the run that begins at output row `start`."""
        return Path(self._directory.name, str(start))


def _iter_indexed_blocks(
    blocks: Iterator[Array], row_indices: Ints
) -> Iterator[tuple[Ints, Array]]:
    """Yield each of `blocks` with its consecutive slice of `row_indices`, as (indices, block)."""
    start = 0
    for block in blocks:
        stop = start + len(block)
        yield row_indices[start:stop], block
        start = stop


def _scatter_rows(
    row_count: int, fill_row: Array, indexed_blocks: Iterable[tuple[Ints, Array]]
) -> Array:
    """Return `row_count` rows, with each block at its row indices and `fill_row` elsewhere."""
    rows = np.empty((row_count, len(fill_row)), fill_row.dtype)
    # Viewed as single opaque items, rows are copied several times as fast.
    row_dtype = np.dtype((np.void, fill_row.nbytes))
    items = rows.view(row_dtype)[:, 0]
    items[:] = fill_row.view(row_dtype)
    for row_indices, block in indexed_blocks:
        items[row_indices] = np.ascontiguousarray(block, fill_row.dtype).view(row_dtype)[:, 0]
    return rows


def _iter_row_chunks(rows: Array) -> Iterator[Array]:
    """Return an iterator over views of `rows`, each of at most CHUNK_ROWS rows."""
    return (rows[start : start + CHUNK_ROWS] for start in range(0, len(rows), CHUNK_ROWS))
