"""Open any supported input. A file's format is detected by its signature, not its extension."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from suel.errors import InputError
from suel.io.formats.decompression import CountingReader
from suel.io.formats.delimited import open_delimited
from suel.io.formats.in_memory import open_array, open_frame
from suel.io.formats.json_records import JSON_SIGNATURE, open_json_records
from suel.io.formats.parquet import open_parquet
from suel.io.source import Source
from suel.tables.table import Table
lazy from suel.io.formats.workbook import open_workbook

# Opens a stream of delimited text, given the stream and its display name.
type TextOpener = Callable[[Any, str], Source]

_DECOMPRESSOR_BY_SIGNATURE: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](?:1AY&|\x17rE8)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}
# ZIP (.xlsx and .ods) and OLE2 (.xls).
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET_SIGNATURE = b"PAR1\x15"
_NPY_SIGNATURE = b"\x93NUMPY"


@contextmanager
def open_source(
    data: Any,
    sheet: str | None = None,
    *,
    allow_space_separator: bool = True,
    keep_blank_lines: bool = False,
    is_sheet_optional: bool = False,
) -> Iterator[Source]:
    """Open `data` as a Source for the duration of a `with` block.

    Args:
        data: A path, "-" for standard input, a file object, an array or a data frame.
        sheet: The name or 1-based number of a workbook's sheet.
        allow_space_separator: Passed to `open_delimited`.
        keep_blank_lines: Passed to `open_delimited`.
        is_sheet_optional: Whether to ignore `sheet` if `data` is not a workbook, because the option
            may be meant for another file. Otherwise that is an InputError.
    """
    open_text = partial(
        open_delimited,
        allow_space_separator=allow_space_separator,
        keep_blank_lines=keep_blank_lines,
    )
    with _open_by_type(data, sheet, open_text) as source:
        if sheet is not None and not (source.sheet or is_sheet_optional):
            raise InputError(
                f"{source.display_name} is not a workbook, so it has no sheets. Drop --sheet."
            )
        yield source


@contextmanager
def _open_by_type(data: Any, sheet: str | None, open_text: TextOpener) -> Iterator[Source]:
    """Open `data` with the reader for its Python type: array, file object, data frame or path."""
    if isinstance(data, np.ndarray | list | tuple | Table):
        yield open_array(data, "The array")
    elif isinstance(data, io.IOBase):
        with translate_read_errors("the file"):
            content = data.read()
            stream = io.BytesIO(content.encode() if isinstance(content, str) else content)
            yield _open_stream(stream, None, "the file", sheet, open_text)
    elif not isinstance(data, str | os.PathLike):
        yield open_frame(data)
    else:
        path = Path(data).expanduser()
        is_stdin = str(data) == "-"
        display_name = "standard input" if is_stdin else str(data)
        with translate_read_errors(display_name), ExitStack() as stack:
            if path.is_dir():
                yield open_parquet(path, display_name)
            elif is_stdin:
                yield _open_stream(sys.stdin.buffer, None, display_name, sheet, open_text)
            else:
                file = stack.enter_context(path.open("rb"))
                reopenable_path = path if path.is_file() else None
                yield _open_stream(file, reopenable_path, display_name, sheet, open_text)


@contextmanager
def translate_read_errors(display_name: str) -> Iterator[None]:
    """Re-raise I/O, decompression and polars errors as an InputError that names `display_name`."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"There is no file {display_name}. Check the path.") from error
    except (
        OSError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        zstd.ZstdError,
        pl.exceptions.PolarsError,
    ) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(
            f"Cannot read {display_name}: {cause.rstrip('.')}. Check that it is whole and readable."
        ) from error


def _open_stream(
    stream: Any, path: Path | None, display_name: str, sheet: str | None, open_text: TextOpener
) -> Source:
    """Decompress the binary `stream` if needed, and open it with the reader for its signature.

    `path` is a file from which the same bytes can be read again, or None. `sheet` applies to a
    workbook. A stream with no known signature is passed to `open_text`.
    """
    if not hasattr(stream, "peek"):
        stream = io.BufferedReader(stream)
    # Nested compression layers are all measured against the outermost stream.
    compressed_reader = None
    for pattern, open_decompressor in _DECOMPRESSOR_BY_SIGNATURE.items():
        if re.match(pattern, stream.peek(8)):
            if compressed_reader is None:
                compressed_reader = CountingReader(stream)
                stream = compressed_reader
            decompressed = CountingReader(
                open_decompressor(stream), compressed_reader, display_name
            )
            stream = io.BufferedReader(decompressed)
            path = None
    signature = stream.peek(8)
    if signature.startswith(_WORKBOOK_SIGNATURES):
        return open_workbook(stream.read(), display_name, sheet)
    if signature.startswith(_PARQUET_SIGNATURE):
        return open_parquet(path or stream.read(), display_name)
    if signature.startswith(_NPY_SIGNATURE):
        try:
            array = np.load(path, mmap_mode="r") if path else np.load(io.BytesIO(stream.read()))
        except ValueError as error:
            raise InputError(
                f"Cannot read {display_name}: {error} Save it again as an array of numbers."
            ) from error
        return open_array(array, display_name)
    if re.match(JSON_SIGNATURE, signature):
        return open_json_records(stream.read(), display_name)
    return open_text(stream, display_name)
