"""Limit the compression ratio of inputs, to reject decompression bombs."""

import io
from typing import Any

from suel.errors import InputError

# Vote tables in which nearly every cell is missing reach a ratio of about 100.
MAX_COMPRESSION_RATIO = 300
# Any ratio is accepted up to this decompressed size.
MAX_UNCHECKED_BYTES = 1 << 24
MAX_DECOMPRESSED_READ_BYTES = 1 << 20
# Compressed bytes count towards the ratio as soon as they are read, so a decompressor's read-ahead
# raises the limit by MAX_COMPRESSION_RATIO times its size. Reads therefore start at this size and
# grow with the byte count.
MIN_COMPRESSED_READ_BYTES = 1 << 10


def check_compression_ratio(
    decompressed_bytes: int, compressed_bytes: int, display_name: str
) -> None:
    """Raise InputError if `decompressed_bytes` / `compressed_bytes` exceeds MAX_COMPRESSION_RATIO.

    Outputs of up to MAX_UNCHECKED_BYTES always pass.
    """
    if decompressed_bytes > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise InputError(
            f"{display_name} unpacks to over {MAX_COMPRESSION_RATIO} times its size, which is the "
            "limit. If it is a real table, unpack it or save it as CSV first."
        )


class CountingReader(io.RawIOBase):
    """A stream wrapper that counts the bytes read, and can enforce the compression ratio limit.

    Attributes:
        byte_count: The number of bytes read so far.
    """

    def __init__(
        self, stream: Any, compressed_reader: CountingReader | None = None, display_name: str = ""
    ) -> None:
        """Wrap the binary `stream`.

        If `stream` is a decompressor, `compressed_reader` counts its input, and each read checks
        the ratio of the two counts. `display_name` names the input in that error.
        """
        self._stream = stream
        self._compressed_reader = compressed_reader
        self._display_name = display_name
        self.byte_count = 0

    def readable(self) -> bool:
        """Return True, as `io.BufferedReader` requires."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Read a bounded number of bytes into `buffer`, check the ratio, and return the number."""
        if self._compressed_reader:
            max_bytes = MAX_DECOMPRESSED_READ_BYTES
        else:
            max_bytes = max(MIN_COMPRESSED_READ_BYTES, self.byte_count // 64)
        read_count: int = self._stream.readinto(memoryview(buffer)[:max_bytes])
        self.byte_count += read_count
        if self._compressed_reader:
            check_compression_ratio(
                self.byte_count, self._compressed_reader.byte_count, self._display_name
            )
        return read_count
