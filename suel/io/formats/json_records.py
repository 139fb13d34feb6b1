"""Read JSON Lines, or a JSON array of objects."""

import codecs
import re
from dataclasses import replace

import numpy as np
import polars as pl

from suel.errors import InputError
from suel.io.formats.in_memory import open_frame
from suel.io.formats.sparse_json import open_sparse_json
from suel.io.source import MAX_COLUMNS, Source, check_column_count
from suel.tables.threads import map_in_threads

# An optional byte-order mark and comment or code fence, then the start of the first object.
JSON_SIGNATURE = rb'(?:\xef\xbb\xbf)?(?:(?:#|//|```)[^\n]*\n)?\s*(\[\s*)?\{\s*"'
MAX_DEPTH = 20
# polars reads the records if its frame has at most this many cells in total, or per key occurrence.
MAX_DENSE_CELLS = 1 << 20
MAX_CELLS_PER_KEY = 32
SCAN_BYTES = 1 << 20
# A key, with the bracket that follows it if its value is an object or a list.
_KEY_PATTERN = r'"(?:[^"\\]|\\.)*"\s*:\s*[\[{]?'
# Python writes NaN and Infinity, which are not JSON. Strings are matched only to skip them.
_STRING_OR_NON_FINITE = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|(NaN|-?Infinity)')
_NON_FINITE_REPLACEMENTS = {b"NaN": b"null", b"Infinity": b"1e308", b"-Infinity": b"-1e308"}
_NON_STRUCTURAL_BYTES = bytes({*range(256)} - {*b'"[]{}'})


def open_json_records(data: bytes, display_name: str) -> Source:
    """Return the JSON records in `data` as a Source with one row per record.

    Nested objects become columns named outer:inner, like the predictor:class probability columns.
    """
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n")
    if data[:1] in b"#/`":  # Remove a leading comment, or the code fences around the records.
        data = re.sub(rb"\A(?:#|//|```).*|```\s*\Z", b"", data)
    data = data.strip()
    if b"NaN" in data or b"Infinity" in data:
        data = _STRING_OR_NON_FINITE.sub(
            lambda match: _NON_FINITE_REPLACEMENTS.get(match[1], match[0]), data
        )
    brackets = _extract_brackets(data)
    _check_depth(brackets, display_name)
    if not _is_dense(data, brackets):
        return replace(open_sparse_json(data, display_name), header_from_rows=True)
    read_json = pl.read_json if data.startswith(b"[") else pl.read_ndjson
    frame = read_json(data, infer_schema_length=None)
    while struct_names := [name for name, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(pl.selectors.by_name(struct_names), separator=":")
    check_column_count(frame.width, display_name)
    return replace(
        open_frame(frame), display_name=display_name, line_unit="record", header_from_rows=True
    )


def _extract_brackets(data: bytes) -> bytes:
    """Return the brackets and braces of the JSON `data` that are outside strings."""
    quotes_and_brackets = re.sub(rb"\\.", b"", data).translate(None, _NON_STRUCTURAL_BYTES)
    # Adjacent quotes enclose no bracket, whether they delimit one string or separate two.
    return re.sub(rb'"[^"]*"', b"", quotes_and_brackets.replace(b'""', b""))


def _is_dense(data: bytes, brackets: bytes) -> bool:
    """Return whether the JSON `data` has few enough key paths to be read as a dense polars frame.

    The path count is an upper bound. `brackets` is the result of `_extract_brackets(data)`.
    """
    braces = np.frombuffer(brackets.translate(None, b"[]"), np.uint8)
    depths = np.where(braces == ord("{"), np.int8(1), np.int8(-1)).cumsum(dtype=np.int16)
    record_count = int(np.count_nonzero(depths == 0))
    max_depth = int(depths.max(initial=1))
    distinct_keys, key_count = _scan_keys(data)
    parent_count = sum(key.endswith(("{", "[")) for key in distinct_keys)
    max_paths: int = len(distinct_keys) * (1 + parent_count) ** (max_depth - 1)
    max_cells = max(MAX_DENSE_CELLS, MAX_CELLS_PER_KEY * key_count)
    return max_paths <= MAX_COLUMNS and max_paths * record_count <= max_cells


def _scan_keys(data: bytes) -> tuple[set[str], int]:
    """Return the distinct object keys in the JSON `data`, and the number of key occurrences.

    Keys are matches of `_KEY_PATTERN`. The scan stops early above MAX_COLUMNS distinct keys.
    """

    def scan_block(start: int) -> tuple[list[str], int]:
        """Return the distinct keys and the key count of the SCAN_BYTES at offset `start`."""
        text = data[start : start + SCAN_BYTES].decode(errors="replace")
        keys = pl.Series([text]).str.extract_all(_KEY_PATTERN)[0]
        return keys.unique().to_list(), len(keys)

    distinct_keys: set[str] = set()
    key_count = 0
    for keys, count in map_in_threads(scan_block, iter(range(0, len(data), SCAN_BYTES))):
        distinct_keys.update(keys)
        key_count += count
        if len(distinct_keys) > MAX_COLUMNS:
            break
    return distinct_keys, key_count


def _check_depth(brackets: bytes, display_name: str) -> None:
    """Raise InputError if `brackets` are unbalanced or nested far deeper than MAX_DEPTH."""
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"").replace(b"{}", b"")
    if len(brackets) > 4 * MAX_DEPTH:
        raise InputError(
            f"{display_name} is nested over {MAX_DEPTH} deep, or is not JSON. Flatten it."
        )
