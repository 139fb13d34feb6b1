"""Tables whose rows stay on a Dask cluster. The workers return only sums and per-row results."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from importlib import import_module
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from suel.arrays import Floats
from suel.errors import InputError, PeerError
from suel.io.chunk_cache import ChunkCache, estimate_id_bytes
from suel.io.column_profile import ParsedChunk, finalize_table, parse_chunk
from suel.io.columns.ids import format_row_ids
from suel.io.formats.in_memory import open_frame
from suel.io.formats.parquet import list_parquet_files
from suel.io.head_sample import read_head_sample
from suel.io.long_form.detection import detect_long_form
from suel.io.options import resolve_read_options
from suel.io.plan import ReadPlan, build_read_plan
from suel.io.score_parsing import parse_chunk_scores
from suel.io.source import Chunk, Source
from suel.tables.table import Table, map_over_batch, sum_over_batch

try:
    dask, dataframe, distributed = map(import_module, ["dask", "dask.dataframe", "distributed"])
except ImportError as error:
    raise InputError(
        "Clusters need Dask, which is not installed. Install suel with its `dask` extra."
    ) from error

# Partial sums are added this many at a time in a fixed tree, so that the result does not depend on
# which worker finishes first.
REDUCTION_FAN_IN = 8
# The number of partitions to fetch at once: many for a few numbers per row, few for full rows.
NARROW_FETCH_COUNT = 32
WIDE_FETCH_COUNT = 2
CONNECT_TIMEOUT_SECONDS = 15.0
# The bytes of IDs, and separately of row keys, that this process keeps in memory.
MEMORY_BUDGET = 50 << 20

# A hash for each row of a partition, by which the row is recognized on a later pass.
RowKeys = NDArray[np.uint64]


@dataclass(frozen=True)
class DaskBatches:
    """The `RemoteBatches` of a table on a Dask cluster.

    Dask recomputes a frame for each pass, and after a shuffle the rows of a partition may come in
    a different order each time. Each row therefore carries a key, which restores the order.

    Attributes:
        partitions: For each partition, a delayed pair of row keys (rows,) and scores (rows, M).
        iter_reference_keys: Yields each partition's row keys in the order of the first pass.
    """

    partitions: Sequence[Any]
    iter_reference_keys: Callable[[], Iterator[RowKeys]]

    def __call__(self) -> Iterator[Floats]:
        """Fetch the scores (rows, M) of each non-empty partition into this process, in order."""
        return filter(len, self._iter_in_reference_order(WIDE_FETCH_COUNT))

    def sum_blocks[T](self, statistic: Callable[[Floats], T]) -> T:
        """Return the sum of `statistic(block)` over all blocks, computed on the workers."""
        sums = _map_delayed(lambda pair: sum_over_batch(statistic, pair[1]), self.partitions)
        while len(sums) > 1:
            starts = range(0, len(sums), REDUCTION_FAN_IN)
            groups = [sums[start : start + REDUCTION_FAN_IN] for start in starts]
            sums = _map_delayed(partial(reduce, add), groups)
        total: T = next(_iter_computed(sums, 1))
        return total

    def iter_mapped_blocks(self, function: Callable[[Floats], Floats]) -> Iterator[Floats]:
        """Apply the row-wise `function` on the workers, and yield its results in row order."""
        return self.map_blocks(function)._iter_in_reference_order(NARROW_FETCH_COUNT)

    def map_blocks(self, function: Callable[[Floats], Floats]) -> DaskBatches:
        """Return batches to which the workers apply the row-wise `function` on every pass."""
        partitions = _map_delayed(
            lambda pair: (pair[0], map_over_batch(function, pair[1])), self.partitions
        )
        return DaskBatches(partitions, self.iter_reference_keys)

    def _iter_in_reference_order(self, fetch_count: int) -> Iterator[Floats]:
        """Yield each partition's values, with its rows in the order of the first pass.

        `fetch_count` partitions are computed at a time.

        Raises:
            InputError: If a partition has other rows than on the first pass.
        """
        computed = _iter_computed(self.partitions, fetch_count)
        for reference_keys, (keys, values) in zip(
            self.iter_reference_keys(), computed, strict=True
        ):
            if np.array_equal(keys, reference_keys):
                yield values
            elif np.array_equal(np.sort(keys), np.sort(reference_keys)):
                reference_ranks = np.argsort(np.argsort(reference_keys))
                yield values[np.argsort(keys)[reference_ranks]]
            else:
                raise InputError(
                    "The Dask frame gives other rows each time that it is computed. Call "
                    "frame.persist() first, or save it as Parquet."
                )


def read(source: Any, **options: Any) -> Table:
    """Read a Dask DataFrame or a Parquet directory as a Table whose rows stay on the workers.

    Args:
        source: The frame, or a path that this machine and every worker can access.
        **options: The options of `suel.read`, whose checks apply too. Not `sheet` or `long`.
    """
    frame = _read_parquet_frame(Path(source)) if isinstance(source, str | os.PathLike) else source
    schema_source = open_frame(frame._meta, is_partition=True)
    plan = _build_cluster_plan(frame, schema_source, options)

    def map_partitions(columns: Sequence[str], function: Callable[..., Any]) -> list[Any]:
        """Return a delayed `function(chunk, source, plan)` over `columns` of each partition."""
        # Selecting columns first lets Dask leave the others on disk. An ID that is in the index
        # matches no column, and is kept regardless.
        required = set(columns)
        selected = frame[[label for label in frame.columns if str(label) in required]]
        return _map_delayed(
            lambda partition: function(*_open_partition(partition), plan), selected.to_delayed()
        )

    key_cache = ChunkCache[RowKeys](MEMORY_BUDGET)
    id_cache = ChunkCache[pl.Series](MEMORY_BUDGET)
    profile = None
    profile_tasks = map_partitions(plan.required_columns, _profile_partition)
    for row_keys, parsed in _iter_computed(profile_tasks, NARROW_FETCH_COUNT):
        key_cache.append(row_keys, row_keys.nbytes)
        profile = profile + parsed.profile if profile else parsed.profile
        if parsed.ids is not None:
            id_cache.append(parsed.ids, estimate_id_bytes(parsed.ids))
    assert profile
    partitions = map_partitions([*plan.id_columns, *plan.predictors], _parse_partition)
    table = Table(plan.predictors, DaskBatches(partitions, key_cache.iter_chunks))
    return finalize_table(table, id_cache.iter_chunks, profile, schema_source, plan)


@contextmanager
def connected(address: str, timeout: float = CONNECT_TIMEOUT_SECONDS) -> Iterator[None]:
    """Run the passes over cluster tables, within the block, on the Dask scheduler at `address`.

    Args:
        address: The scheduler's address, such as tcp://host:8786.
        timeout: Seconds to wait for the scheduler, and then again for its first worker.

    Raises:
        InputError: If `address` is malformed.
        PeerError: If the scheduler does not answer, or has no workers.
    """
    try:
        client = distributed.Client(address, timeout=timeout)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{address!r} is not a scheduler's address. Give one such as tcp://host:8786."
        ) from error
    except OSError as error:
        raise PeerError(
            f"No Dask scheduler answered at {address} within {timeout:g} s. Check the address, and "
            "that it is running."
        ) from error
    # Dask logs tracebacks for a lost scheduler, which `_iter_computed` reports as a PeerError.
    with distributed.utils.silence_logging_cmgr(logging.CRITICAL), client:
        try:
            client.wait_for_workers(1, timeout=timeout)
        except TimeoutError as error:
            raise PeerError(
                f"The scheduler at {address} has no workers. Start one with `dask worker`."
            ) from error
        yield


def _read_parquet_frame(path: Path) -> Any:
    """Return a Dask DataFrame over the Parquet file or directory at `path`, or raise InputError."""
    files = list_parquet_files(path)
    try:
        return dataframe.read_parquet([str(file.resolve()) for file in files])
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} as Parquet. A cluster needs a Parquet file or folder at a path "
            "that this machine and every worker can see."
        ) from error


def _build_cluster_plan(frame: Any, schema_source: Source, options: dict[str, Any]) -> ReadPlan:
    """Fetch the first rows of the Dask `frame`, and return the plan for reading it with `options`.

    `schema_source` describes the frame's columns. `sheet` and `long` are removed from `options`.

    Raises:
        InputError: If `options` names a sheet, or the table is in long form.
    """
    if options.pop("sheet", None) is not None:
        raise InputError("A table on a cluster has no sheets. Drop --sheet.")
    partitions = _iter_computed(frame.to_delayed(), 1)
    chunks = (_open_partition(partition)[0] for partition in partitions)
    head, _ = read_head_sample(chunks, schema_source)
    long_option = options.pop("long", None)
    resolved = resolve_read_options(schema_source, **options)
    if long_option or detect_long_form(resolved, schema_source, head, iter([Chunk(head, ())]))[0]:
        raise InputError("A table in long form is read on one machine. Compute it, or pivot it.")
    return build_read_plan(resolved, schema_source, head)


def _open_partition(partition: Any) -> tuple[Chunk, Source]:
    """Return the pandas frame `partition` as a single chunk, and the source that describes it."""
    source = replace(open_frame(partition, is_partition=True), display_name="a partition")
    return next(source.iter_chunks(())), source


def _profile_partition(chunk: Chunk, source: Source, plan: ReadPlan) -> tuple[RowKeys, ParsedChunk]:
    """Parse a partition on a worker, and return its row keys, IDs and profile, but no scores."""
    parsed = parse_chunk(chunk, source, plan)
    return _compute_row_keys(parsed.ids, parsed.scores), replace(parsed, scores=np.empty(0))


def _parse_partition(chunk: Chunk, source: Source, plan: ReadPlan) -> tuple[RowKeys, Floats]:
    """Parse a partition on a worker, and return its row keys (rows,) and scores (rows, M)."""
    scores, _ = parse_chunk_scores(chunk, source, plan)
    ids = format_row_ids(chunk.frame, plan.id_columns) if plan.id_columns else None
    return _compute_row_keys(ids, scores), scores


def _compute_row_keys(ids: pl.Series | None, scores: Floats) -> RowKeys:
    """Return a hash of each row's ID, plus a hash of its `scores` unless the `ids` are distinct."""
    keys = np.zeros(len(scores), np.uint64) if ids is None else ids.hash().to_numpy()
    if len(np.unique(keys)) < len(keys):
        keys = keys + pl.DataFrame(scores, orient="row").hash_rows().to_numpy()
    return keys


def _map_delayed(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return a delayed Dask task `function(item)` for each of `items`, without computing any."""
    delayed_function = dask.delayed(function, name="suel", pure=False)
    return [delayed_function(item) for item in items]


def _iter_computed(tasks: Sequence[Any], fetch_count: int) -> Iterator[Any]:
    """Compute the delayed Dask `tasks`, `fetch_count` at a time, and yield the results in order.

    Raises:
        InputError: If a worker cannot find the table's files.
        PeerError: If the scheduler is lost, or a task keeps killing its worker.
    """
    for start in range(0, len(tasks), fetch_count):
        try:
            results = dask.compute(*tasks[start : start + fetch_count])
        except FileNotFoundError as error:
            raise InputError(
                f"A worker cannot see the table ({error}). Put it at a path that all of them share."
            ) from error
        except (distributed.KilledWorker, CancelledError, OSError) as error:
            raise PeerError(
                f"The cluster could not finish a pass ({type(error).__name__}). Check that the "
                "scheduler is running, and that a partition fits in a worker's memory."
            ) from error
        yield from results
