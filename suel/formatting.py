"""Formatting names and numbers for messages, safely for a terminal."""

import re
from collections.abc import Iterable
from math import ceil

# Control characters can move a terminal's cursor, bidirectional controls reorder the text around
# them, and lone surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with each control character except newline replaced by its backslash escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_name(name: str, max_length: int) -> str:
    """Return `name` escaped, on one line, and cut to `max_length` characters if it is longer.

    An ellipsis replaces the middle, since long names often differ only at the end.
    """
    name = escape_control_characters(name).replace("\n", " ")
    if len(name) <= max_length:
        return name
    prefix_length = max_length // 2
    suffix_length = (max_length - 1) // 2
    return f"{name[:prefix_length]}…{name[-suffix_length:]}"


def format_names(names: Iterable[str], max_count: int = 5) -> str:
    """Return up to `max_count` quoted `names` and a count of the rest: "'a', 'b' and 3 more"."""
    quoted = [f"'{truncate_name(name, 60)}'" for name in names]
    remainder = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + remainder


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized unless `count` is 1: "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_epsilon(epsilon: float) -> str:
    """Return the privacy loss `epsilon` as text, rounded up to two decimals.

    A study's charge is rounded in the same way, so a total is never shown as less than its part.
    """
    return f"{ceil(100 * epsilon - 1e-4) / 100:g}"
