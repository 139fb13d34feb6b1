"""The implementation of `suel.read`: one pass that parses and checks every row of a source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from suel.arrays import Floats
from suel.errors import InputError, NoRowsError
from suel.io.arrays import is_path_list
from suel.io.auxiliary_files import read_all_rows
from suel.io.chunk_cache import ChunkCache, estimate_id_bytes
from suel.io.column_profile import finalize_table, parse_chunk
from suel.io.columns.data_dependence import describe_long_form
from suel.io.columns.id_inference import get_unnamed_columns
from suel.io.columns.ids import format_row_ids
from suel.io.columns.patterns import format_shell_option
from suel.io.file_join import join_files
from suel.io.formats.detection import open_source, translate_read_errors
from suel.io.formats.nested_json import reject_nested_answers
from suel.io.formats.parquet import count_scan_rows, iter_scan_chunks
from suel.io.head_sample import read_head_sample
from suel.io.long_form.detection import detect_long_form
from suel.io.long_form.reader import read_long_table
from suel.io.options import (
    ResolvedOptions,
    resolve_long_columns,
    resolve_read_options,
    to_string_list,
)
from suel.io.plan import ReadPlan, build_read_plan
from suel.io.score_parsing import parse_chunk_scores
from suel.io.source import Chunk, Source
from suel.tables.naming import is_id_name
from suel.tables.table import Table
from suel.tables.threads import map_in_threads

# The bytes of scores that are kept in memory. Beyond this, a Parquet file is read again on each
# pass, and the scores of any other file spill to a temporary file.
MEMORY_BUDGET = 420 << 20

# Takes column names, and starts a new pass over those columns of a source.
type Rescanner = Callable[[Sequence[str]], Iterator[Chunk]]


def read_table(data: Any, *, sheet: str | int | None, long: Any, **options: Any) -> Table:
    """Read `data`, in wide or long form, into a checked Table. The keywords are `suel.read`'s."""
    sheet_name = None if sheet is None else str(sheet)
    if is_path_list(data) and len(data) == 1:
        data = data[0]
    source_context: AbstractContextManager[Source]
    if is_path_list(data):
        source_context = nullcontext(join_files(data, to_string_list(options["id"]), sheet_name))
        options["id"] = None  # The join has replaced the ID columns with one named "id".
    else:
        source_context = open_source(data, sheet_name, is_sheet_optional=options["partial"])
    # A frame or an array is in memory already, so its scores never spill.
    memory_budget = MEMORY_BUDGET if isinstance(data, str | PathLike) else inf

    with source_context as source:
        if long_columns := resolve_long_columns(long, source, options["model_options"] or {}):
            return read_long_table(source, read_all_rows(source), long_columns, options)
        resolved = resolve_read_options(source, **options)
        chunks = source.iter_chunks(_list_possible_id_columns(source, resolved))
        head, chunks = read_head_sample(chunks, source)
        long_columns, chunks = detect_long_form(resolved, source, head, chunks)
        if long_columns:
            return _read_detected_long_table(source, chunks, long_columns, options)
        if resolved.selected_columns is None and resolved.model_columns is None:
            reject_nested_answers(head, source.display_name)
        plan = build_read_plan(resolved, source, head)
        del head  # Free it before the pass.

        scores = ChunkCache[Floats](memory_budget)
        ids = ChunkCache[pl.Series](memory_budget / 8)
        rescan = _create_rescanner_if_large(source, plan, memory_budget)
        if rescan:
            chunks = rescan(plan.required_columns)
        profile = None
        has_rows = False
        for parsed in map_in_threads(partial(parse_chunk, source=source, plan=plan), chunks):
            profile = profile + parsed.profile if profile else parsed.profile
            has_rows |= len(parsed.scores) > 0
            if len(parsed.scores) and not rescan:
                scores.append(parsed.scores, parsed.scores.nbytes)
                if parsed.ids is not None:
                    ids.append(parsed.ids, estimate_id_bytes(parsed.ids))
    if not (profile and has_rows):
        raise NoRowsError(f"{source.display_name} has no rows of scores. Check that it is whole.")

    def iter_score_batches() -> Iterator[Floats]:
        """Start a pass over the scores, from the files or from the cache."""
        if rescan:
            return (parse_chunk_scores(chunk, source, plan)[0] for chunk in rescan(plan.predictors))
        return scores.iter_chunks()

    def iter_id_batches() -> Iterator[pl.Series]:
        """Start a pass over the row IDs, from the files or from the cache."""
        if rescan:
            id_chunks = rescan(plan.id_columns)
            return (format_row_ids(chunk.frame, plan.id_columns) for chunk in id_chunks)
        return ids.iter_chunks()

    table = Table(plan.predictors, iter_score_batches)
    return finalize_table(table, iter_id_batches, profile, source, plan)


def _list_possible_id_columns(source: Source, options: ResolvedOptions) -> set[str]:
    """Return the columns of `source` that may be IDs, and so must not be parsed as numbers."""
    return {
        *options.id_columns,
        *source.header[:1],
        *filter(is_id_name, source.header),
        *get_unnamed_columns(source.header),
    }


def _read_detected_long_table(
    source: Source, chunks: Iterator[Chunk], long_columns: Sequence[str], options: dict[str, Any]
) -> Table:
    """Read `chunks` as a long table, with a warning that its `long_columns` were inferred."""
    long_option = format_shell_option("--long", long_columns)
    source = replace(
        source,
        iter_chunks=lambda _: chunks,
        warnings=(*source.warnings, f"The table was read in long form, as with {long_option}."),
        data_dependencies=(*source.data_dependencies, *describe_long_form(long_columns)),
    )
    return read_long_table(source, read_all_rows(source), long_columns, options)


def _create_rescanner_if_large(
    source: Source, plan: ReadPlan, memory_budget_bytes: float
) -> Rescanner | None:
    """Return a function that reads columns of `source` again from its files on each call.

    Return None if `source` cannot be rescanned, or if its scores fit in `memory_budget_bytes`.
    """
    scan = source.scan
    if scan is None or 8 * count_scan_rows(scan) * len(plan.predictors) <= memory_budget_bytes:
        return None

    def get_file_signatures() -> list[tuple[int, int]]:
        """Return the size and the modification time of each of the source's files."""
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, source.files)]

    initial_signatures = get_file_signatures()

    def iter_chunks(columns: Sequence[str]) -> Iterator[Chunk]:
        """Yield chunks of `columns`, or raise InputError if a file has changed since first read."""
        with translate_read_errors(source.display_name):
            for chunk in iter_scan_chunks(scan.select(pl.selectors.by_name(columns))):
                # A site may wait days between passes, and its IDs and scores must stay aligned.
                if get_file_signatures() != initial_signatures:
                    raise InputError(
                        f"{source.display_name} changed while it was in use. Start again."
                    )
                yield chunk

    return iter_chunks
