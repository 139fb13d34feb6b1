"""Read JSON records that have few keys in common.

polars takes time and memory in proportion to records × distinct keys, even to infer a schema. This
reader stores only the values that are present, and stops as soon as it exceeds the column limit.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from suel.arrays import Ints
from suel.errors import InputError
from suel.io.source import MAX_COLUMNS, Chunk, Source, check_column_count, deduplicate_header

CHUNK_CELLS = 1 << 23
_RECORD_START = re.compile(r"[^\s,\[\]]")


@dataclass
class _FieldNode:
    """A node in the tree of JSON key paths, with the non-null values at that path.

    Attributes:
        row_indices: The index of the record from which each of `values` came.
        values: The scalars and lists at this path.
        children: The nodes of nested keys.
    """

    row_indices: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    children: dict[str, _FieldNode] = field(default_factory=dict)

    def add_object(self, record: dict[str, Any], row_index: int) -> int:
        """Store the values of `record` at `row_index`, and return the number of new columns."""
        new_column_count = 0
        for key, value in record.items():
            if (child := self.children.get(key)) is None:
                new_column_count += bool(self.children)  # A first child replaces its parent.
                child = self.children[key] = _FieldNode()
            if type(value) is dict:
                new_column_count += child.add_object(value, row_index)
            elif value is not None:
                child.row_indices.append(row_index)
                child.values.append(_prune_objects(value) if type(value) is list else value)
        return new_column_count

    def iter_columns(self, prefix: str = "") -> Iterator[tuple[str, _FieldNode]]:
        """Yield the name, as `prefix` + outer:inner, and the node of each column under this one."""
        for key, child in self.children.items():
            if child.values or not child.children:
                yield prefix + key, child
            yield from child.iter_columns(f"{prefix}{key}:")


def open_sparse_json(data: bytes, display_name: str) -> Source:
    """Return the JSON records in `data` as a Source, storing only their non-null values.

    Raises:
        InputError: If `data` is invalid, or has more than MAX_COLUMNS distinct key paths.
    """
    root = _FieldNode()
    row_count = 0
    column_count = 1  # `add_object` does not count the root's first child.
    for record in _iter_records(data, display_name):
        column_count += root.add_object(record, row_count)
        row_count += 1
        if column_count > MAX_COLUMNS:
            raise InputError(
                f"{display_name} has more distinct keys than the limit of {MAX_COLUMNS:,} "
                f"columns, by record {row_count:,}. Each key becomes a column, so remove any "
                "object whose keys are data, or save one record per score and give --long "
                "ID,PREDICTOR,VALUE."
            )
    fields = list(root.iter_columns())
    check_column_count(len(fields), display_name)
    header, warnings = deduplicate_header(name for name, _ in fields)
    columns = [
        (np.array(node.row_indices, np.int64), _infer_series(node.values).alias(name))
        for name, (_, node) in zip(header, fields, strict=True)
    ]
    rows_per_chunk = CHUNK_CELLS // max(1, len(columns))

    def iter_chunks(_: object) -> Iterator[Chunk]:
        """Yield the records as dense chunks of about CHUNK_CELLS cells."""
        for start in range(0, row_count, rows_per_chunk):
            stop = min(start + rows_per_chunk, row_count)
            frame = pl.DataFrame([_densify_column(*column, start, stop) for column in columns])
            yield Chunk(frame, range(start + 1, stop + 1))

    return Source(
        display_name=display_name,
        header=header,
        iter_chunks=iter_chunks,
        line_unit="record",
        is_typed=True,
        warnings=warnings,
    )


def _iter_records(data: bytes, display_name: str) -> Iterator[dict[str, Any]]:
    """Yield the objects in `data`, which is JSON Lines or a JSON array, decoding one at a time."""
    decoder = json.JSONDecoder()
    offset = 0
    try:
        text = data.decode()
        while start := _RECORD_START.search(text, offset):
            record, offset = decoder.raw_decode(text, start.start())
            if not isinstance(record, dict):
                raise json.JSONDecodeError("Expecting an object", text, start.start())
            yield record
        if text.startswith("[") and not text.endswith("]"):
            raise json.JSONDecodeError("Expecting ']'", text, len(text))
    except ValueError as error:
        raise InputError(
            f"Cannot read {display_name}: {error}. Check that it is complete, valid JSON."
        ) from error


def _prune_objects(value: Any) -> Any:
    """Return `value` with each object in it, at any list depth, replaced by a placeholder.

    The keys of objects inside lists never become columns.
    """
    if isinstance(value, list):
        return [_prune_objects(item) for item in value]
    return {"object": True} if isinstance(value, dict) else value


def _infer_series(values: list[Any]) -> pl.Series:
    """Return a Series of `values` plus a trailing null, typed as polars would from JSON."""
    if {*map(type, values)} == {float}:
        return pl.Series([*values, None], dtype=pl.Float64)
    document = json.dumps([{"value": value} for value in (*values, None)])
    return pl.read_json(document.encode(), infer_schema_length=None).to_series()


def _densify_column(row_indices: Ints, values: pl.Series, start: int, stop: int) -> pl.Series:
    """Return rows `start:stop` of a sparse column as a dense Series, with null for absent rows.

    `values` has one value for each of the sorted `row_indices`, followed by a null.
    """
    first, last = np.searchsorted(row_indices, (start, stop)).tolist()
    if values.dtype == pl.Float64:  # Several times faster than a gather per column.
        dense = np.full(stop - start, np.nan)
        dense[row_indices[first:last] - start] = values[first:last].to_numpy()
        return pl.Series(values.name, dense, nan_to_null=True)
    value_indices = np.full(stop - start, len(row_indices), np.uint32)
    value_indices[row_indices[first:last] - start] = np.arange(first, last)
    return values.gather(value_indices)
