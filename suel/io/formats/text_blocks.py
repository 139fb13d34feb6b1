"""Split a stream of delimited text into blocks that end at row boundaries."""

import unicodedata
from collections.abc import Iterator
from typing import IO

from suel.errors import InputError

BLOCK_BYTES = 1 << 24
MAX_LINE_BYTES = 1 << 23
# A read continues up to this far past BLOCK_BYTES, to reach the end of its last line.
MAX_TAIL_BYTES = 1 << 16
# The maximum number of lines that a quoted cell at the end of a block is assumed to span.
MAX_QUOTED_LINES = 1000


def iter_text_blocks(stream: IO[bytes], display_name: str) -> Iterator[bytes]:
    """Yield `stream` in blocks of complete rows, as NFC-normalized UTF-8 with Unix line endings.

    Each block has about BLOCK_BYTES bytes. `display_name` names the input in error messages.
    """
    remainder = b""
    while True:
        block, has_more = _read_block(stream)
        block = remainder + block
        if not block:
            return
        _check_line_lengths(block, display_name)
        end = _find_last_row_end(block) if has_more else len(block)
        block, remainder = block[:end], block[end:]
        if not block.isascii():
            # Scores are ASCII in any encoding, so a text column in Latin-1 need not fail the read.
            # Backslash escapes keep IDs distinct that differ only in an undecodable byte.
            block = unicodedata.normalize("NFC", block.decode(errors="backslashreplace")).encode()
        if block:
            yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _read_block(stream: IO[bytes]) -> tuple[bytes, bool]:
    """Read BLOCK_BYTES from `stream`, plus the rest of the last line.

    Returns:
        The bytes, and whether the stream extended past BLOCK_BYTES.
    """
    if not stream.seekable():
        head = stream.read(BLOCK_BYTES)
        tail = stream.readline(MAX_TAIL_BYTES)
        return b"".join([head, tail]), bool(tail)
    # Measuring the tail first allows a single read, which avoids copying the block.
    offset = stream.tell()
    stream.seek(offset + BLOCK_BYTES)
    tail = stream.readline(MAX_TAIL_BYTES)
    stream.seek(offset)
    return stream.read(BLOCK_BYTES + len(tail)), bool(tail)


def _find_line_start(block: bytes, start: int, end: int) -> int:
    """Return the offset just after the last line break in `block[start:end]`, or 0 if none."""
    return block.rfind(b"\n", start, end) + 1 or block.rfind(b"\r", start, end) + 1


def _check_line_lengths(block: bytes, display_name: str) -> None:
    """Raise InputError if `block` contains a line longer than MAX_LINE_BYTES."""
    start = 0
    while len(block) - start > MAX_LINE_BYTES:
        start = _find_line_start(block, start, start + MAX_LINE_BYTES)
        if not start:
            raise InputError(
                f"{display_name} has a line above the limit of {MAX_LINE_BYTES >> 20} MiB. Check "
                "that it is a table, with one line for each sample."
            )


def _find_last_row_end(block: bytes) -> int:
    """Return the offset just after the last line break in `block` that is outside quotes.

    If there is none within MAX_QUOTED_LINES of the end, assume a stray quote and return the offset
    after the last line break.
    """
    # A final carriage return may be the first half of a CRLF that the next block completes.
    last_line_end = _find_line_start(block, 0, len(block) - block.endswith(b"\r"))
    end = last_line_end
    quote_count = block.count(b'"', 0, end) if b'"' in block else 0
    for _ in range(MAX_QUOTED_LINES):
        if quote_count % 2 == 0:
            return end
        start = _find_line_start(block, 0, end - 1)
        quote_count -= block.count(b'"', start, end)
        end = start
    return last_line_end
