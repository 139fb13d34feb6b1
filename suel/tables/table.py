"""Table: predictors' scores that can be iterated many times without being held in memory.

A pass yields *batches*, whose size the source chooses. A batch is split into *thread chunks*, the
unit of work of one thread, and those into *blocks*, which fit in the CPU cache. M is the number of
columns.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate
from operator import add
from typing import Protocol, runtime_checkable

import numpy as np
lazy import polars as pl
lazy from scipy.sparse import csr_array

from suel.arrays import Bools, Floats, Ints
from suel.tables.provenance import Provenance
from suel.tables.ranges import ColumnRanges
from suel.tables.threads import map_in_threads

# Cells in a block. Larger blocks overflow the CPU cache, and smaller ones contend for the GIL.
BLOCK_CELLS = 3 << 16
# A block of a wide table has four rows for each column, within these bounds. With fewer, summing
# the blocks' M × M products would cost as much as computing them.
MIN_BLOCK_ROWS = 1024
MAX_WIDE_BLOCK_ROWS = 4096
# Cells in a thread chunk: enough to amortize the cost of submitting a task.
THREAD_CHUNK_CELLS = 1 << 21
# The size of an array's sample. Checking more cells would take as long as fitting the array.
SAMPLE_CELLS = 1 << 17
MIN_SAMPLE_ROWS = 256

# `dataclass` evaluates field annotations, which would trigger the lazy imports. An alias does not.
type _IdSeries = pl.Series
type _SparseMatrix = csr_array


@runtime_checkable
class RemoteBatches(Protocol):
    """A table's `batches` when the rows are on other machines, which then run its passes."""

    def __call__(self) -> Iterator[Floats]:
        """Fetch the batches (rows, M) into this process, in row order."""
        ...

    def sum_blocks[T](self, statistic: Callable[[Floats], T]) -> T:
        """Return the sum of `statistic(block)` over all blocks, computed remotely."""
        ...

    def iter_mapped_blocks(self, function: Callable[[Floats], Floats]) -> Iterator[Floats]:
        """Apply the row-wise `function` remotely, and yield its results in row order."""
        ...

    def map_blocks(self, function: Callable[[Floats], Floats]) -> RemoteBatches:
        """Return remote batches to which every pass applies the row-wise `function`."""
        ...


@dataclass(frozen=True)
class Table:
    """Predictors' scores, one row per sample, with NaN where a score is missing.

    Attributes:
        names: The M column names.
        batches: Starts a pass over the rows, which yields read-only float64 arrays (rows, M).
        ids: Loads one text ID per row. None if rows are identified only by position.
        id_batches: Starts a pass over the IDs, for callers that must not hold them all.
        labels: 1, 0 or a class index for each row, with NaN if unknown. None without labels.
        classes: The classes of a multiclass table, in which each predictor has a column for each
            class. Empty for a table of scores.
        directions: +1 or -1 for each predictor whose direction was declared.
        absent: The predictors in which a missing value means the lowest score.
        ranges: The range of each column, once the values have been checked.
        load_sample: Loads evenly spaced rows (rows, M). Only a table over an array has it.
        sparse_matrix: All the rows (rows, M) of a multiclass table, if they are stored sparsely.
        warnings: Messages for the user about how the table was read.
        provenance: The reader's decisions about the source.
    """

    names: tuple[str, ...]
    batches: Callable[[], Iterator[Floats]]
    ids: Callable[[], _IdSeries] | None = None
    id_batches: Callable[[], Iterator[_IdSeries]] | None = None
    labels: Floats | None = None
    classes: tuple[str | int, ...] = ()
    directions: Mapping[str, int] = field(default_factory=dict)
    absent: tuple[str, ...] = ()
    ranges: ColumnRanges | None = None
    load_sample: Callable[[], Floats] | None = None
    sparse_matrix: _SparseMatrix | None = None
    warnings: tuple[str, ...] = ()
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def from_array(cls, names: Sequence[str], values: Floats) -> Table:
        """Return a table over the array `values` (rows, M), without copying it."""
        return cls(
            tuple(names), lambda: iter([values]), load_sample=lambda: sample_rows_evenly(values)
        )

    @property
    def set_aside(self) -> Mapping[str, str]:
        """For each column of the source that is not a predictor, the reason."""
        return self.provenance.set_aside

    @property
    def predictor_names(self) -> tuple[str, ...]:
        """One name per predictor: `names`, or with classes the prefixes of predictor:class."""
        if not self.classes:
            return self.names
        first_class_columns = self.names[:: len(self.classes)]
        return tuple(name.removesuffix(f":{self.classes[0]}") for name in first_class_columns)

    def copy_header(self) -> Table:
        """Return a picklable table without rows that describes the same columns and warnings."""
        provenance = Provenance(
            set_aside=self.set_aside,
            id_columns=self.provenance.id_columns,
            sheet=self.provenance.sheet,
        )
        return Table(
            self.names,
            partial(iter, ()),
            classes=self.classes,
            warnings=self.warnings,
            provenance=provenance,
        )

    def has_min_cell_count(self, cell_count: int) -> bool:
        """Return whether rows × columns is at least `cell_count`, reading no more than needed."""
        running_totals = accumulate(batch.size for batch in self.batches())
        return any(total >= cell_count for total in running_totals)

    def to_sample_table(self) -> Table:
        """Return a table of the rows of `load_sample`, or this table if it has no sample."""
        load_sample = self.load_sample
        return replace(self, batches=lambda: iter([load_sample()])) if load_sample else self

    def select_columns(self, names: Sequence[str]) -> Table:
        """Return a table of exactly the columns `names`, in order. An unknown column is all NaN."""
        if tuple(names) == self.names:
            return self
        index_by_name = {name: index for index, name in enumerate(self.names)}
        indices = np.array([index_by_name.get(name, -1) for name in names], np.intp)
        take_columns = partial(_take_columns, indices)
        table = self.map_blocks(take_columns)
        if not isinstance(self.batches, RemoteBatches):
            # Map batches rather than blocks, since sites rely on unchanged batch boundaries.
            table = replace(table, batches=lambda: map(take_columns, self.batches()))
        ranges = None
        if self.ranges and -1 not in indices:
            ranges = self.ranges.select_columns(indices.tolist())
        return replace(table, names=tuple(names), ranges=ranges)

    def iter_blocks(self) -> Iterator[Floats]:
        """Yield all the rows in order, as non-empty blocks (rows, M) that fit in the CPU cache."""
        for batch in self.batches():
            if len(batch):
                yield from _split_batch(batch, BLOCK_CELLS)

    def sum_blocks[T](self, statistic: Callable[[Floats], T]) -> T:
        """Return the sum of `statistic(block)` over all blocks (rows, M), in one pass.

        `statistic` must be thread-safe. For a table without rows it gets one empty block.
        """
        batches = self.batches
        if isinstance(batches, RemoteBatches):
            return batches.sum_blocks(statistic)
        if isinstance(batches, _MappedBatches):
            # Compose the two functions, so that the worker threads do the mapping too.
            return batches.table.sum_blocks(lambda block: statistic(batches.function(block)))
        chunk_sums = map_in_threads(partial(sum_over_batch, statistic), self._iter_thread_chunks())
        return reduce(add, chunk_sums)

    def iter_mapped_blocks(self, function: Callable[[Floats], Floats]) -> Iterator[Floats]:
        """Apply the row-wise `function` to all blocks on threads, and yield results in order."""
        if isinstance(self.batches, RemoteBatches):
            return self.batches.iter_mapped_blocks(function)
        return map_in_threads(partial(map_over_batch, function), self._iter_thread_chunks())

    def map_blocks(self, function: Callable[[Floats], Floats]) -> Table:
        """Return a table that lazily applies the row-wise `function` to each block of each pass."""
        if isinstance(self.batches, RemoteBatches):
            return replace(self, batches=self.batches.map_blocks(function))
        load_sample = self.load_sample
        return replace(
            self,
            batches=_MappedBatches(self, function),
            load_sample=(lambda: function(load_sample())) if load_sample else None,
            sparse_matrix=None,
        )

    def filter_rows(self, row_mask: Bools) -> Table:
        """Return a table of the rows where `row_mask` (rows,) is True.

        Unless every row is kept, the result has only `names` and `batches`.
        """

        def iter_batches() -> Iterator[Floats]:
            """Yield the selected rows of each batch."""
            start = 0
            for batch in self.batches():
                batch_mask = row_mask[start : start + len(batch)]
                start += len(batch)
                # Preserve column-major order, which is faster here and in every later step.
                yield (
                    batch.T.compress(batch_mask, axis=1).T if batch.flags.fnc else batch[batch_mask]
                )

        return self if row_mask.all() else Table(self.names, iter_batches)

    def take_rows(self, row_indices: Ints) -> Floats:
        """Return the rows (n, M) at `row_indices` (n,), with NaN for an index past the last row."""
        rows = np.full((len(row_indices), len(self.names)), np.nan)
        order = np.argsort(row_indices)
        sorted_indices = row_indices[order]
        start = 0
        for batch in self.batches():
            in_batch = slice(*sorted_indices.searchsorted([start, start + len(batch)]))
            rows[order[in_batch]] = batch[sorted_indices[in_batch] - start]
            start += len(batch)
        return rows

    def append_column(self, column: Floats) -> Table:
        """Return a table of only `names` and `batches`, with `column` (rows,) last and named ""."""

        def iter_batches() -> Iterator[Floats]:
            """Yield each batch with its slice of `column` appended."""
            start = 0
            for batch in self.batches():
                yield np.column_stack([batch, column[start : start + len(batch)]])
                start += len(batch)

        return Table((*self.names, ""), iter_batches)

    def _iter_thread_chunks(self) -> Iterator[Floats]:
        """Yield all the rows as thread chunks (rows, M), or one empty chunk if there are none."""
        has_rows = False
        for batch in self.batches():
            if len(batch):
                has_rows = True
                yield from _split_batch(batch, THREAD_CHUNK_CELLS)
        if not has_rows:
            yield np.empty((0, len(self.names)))


@dataclass(frozen=True)
class _MappedBatches:
    """The `batches` of a table that results from applying the row-wise `function` to `table`."""

    table: Table
    function: Callable[[Floats], Floats]

    def __call__(self) -> Iterator[Floats]:
        """Start a pass that yields `function(block)` for each block of `table`."""
        return map(self.function, self.table.iter_blocks())


def sample_rows_evenly(array: Floats) -> Floats:
    """Return evenly spaced rows of `array` (rows, M), about SAMPLE_CELLS cells, column-major."""
    sample_row_count = max(MIN_SAMPLE_ROWS, SAMPLE_CELLS // max(1, array.shape[1]))
    stride = max(1, len(array) // sample_row_count)
    return np.asfortranarray(array[::stride])


def sum_over_batch[T](statistic: Callable[[Floats], T], batch: Floats) -> T:
    """Return the sum of `statistic(block)` over the cache-sized blocks of `batch` (rows, M)."""
    return reduce(add, map(statistic, _split_batch(batch, BLOCK_CELLS)))


def map_over_batch(function: Callable[[Floats], Floats], batch: Floats) -> Floats:
    """Apply the row-wise `function` to each block of `batch` (rows, M), and concatenate."""
    return np.concatenate(list(map(function, _split_batch(batch, BLOCK_CELLS))))


def _take_columns(column_indices: Ints, block: Floats) -> Floats:
    """Return a copy of the columns of `block` at `column_indices`, with NaN for an index of -1."""
    columns = block[:, column_indices]
    columns[:, column_indices < 0] = np.nan
    return columns


def _split_batch(batch: Floats, target_cell_count: int) -> Iterator[Floats]:
    """Split the rows of `batch` into near-equal views of about `target_cell_count` cells each."""
    column_count = max(1, batch.shape[1])
    wide_row_count = min(4 * column_count, MAX_WIDE_BLOCK_ROWS)
    target_row_count = max(MIN_BLOCK_ROWS, target_cell_count // column_count, wide_row_count)
    section_count = max(1, round(len(batch) / target_row_count))
    return iter(np.array_split(batch, section_count))
