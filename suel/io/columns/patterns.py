"""Match the column names and wildcards in options against a header, and format such options."""

import difflib
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence

from suel.errors import InputError
from suel.formatting import format_names


def match_columns(
    items: Iterable[str], header: Sequence[str], error_prefix: str | None
) -> dict[str, bool]:
    """Return the columns of `header` that an option selects.

    Args:
        items: Each is a column name, a wildcard pattern, or a comma-separated list of those.
        header: The available column names.
        error_prefix: The start of the InputError for a pattern that matches nothing. If None, such
            a pattern is ignored.

    Returns:
        For each selected column, whether it was named explicitly and not only through a *.
    """
    header_names = set(header)
    is_explicit_by_name: dict[str, bool] = {}
    for item in items:
        if item in header_names:  # A column name may itself contain a comma.
            patterns = [item]
        else:
            patterns = [part.strip() for part in item.split(",") if part.strip()]
        for pattern in patterns:
            names = [pattern] if pattern in header_names else _match_wildcard(pattern, header)
            if not names and error_prefix is not None:
                hint = _suggest_columns(pattern, header)
                raise InputError(f"{error_prefix} has no column '{pattern}'. {hint}")
            is_explicit = pattern in header_names or "*" not in pattern
            for name in names:
                is_explicit_by_name[name] = is_explicit_by_name.get(name, False) or is_explicit
    return is_explicit_by_name


def _suggest_columns(pattern: str, header: Sequence[str]) -> str:
    """Return a sentence with the names in `header` closest to `pattern`, or else with `header`."""
    if close_names := difflib.get_close_matches(pattern, header, n=3):
        return f"Did you mean {format_names(close_names)}?"
    return f"It has {format_names(header)}."


def _match_wildcard(pattern: str, header: Sequence[str]) -> list[str]:
    """Return the names in `header` that match `pattern`, ignoring case only if none does otherwise.

    The wildcards are * and ?. Square brackets are literal, because names contain units like [mg].
    """
    pattern = unicodedata.normalize("NFC", pattern.removeprefix("#"))
    regex = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    same_case_names = [name for name in header if re.fullmatch(regex, name)]
    return same_case_names or [name for name in header if re.fullmatch(regex, name, re.IGNORECASE)]


def format_shell_option(option: str, names: Iterable[str]) -> str:
    """Return `option` with the comma-separated `names` as its value, quoted for a shell.

    A comma or control character within a name becomes the wildcard ?.
    """
    value = ",".join(re.sub(r"[,\x00-\x1f\x7f-\x9f]", "?", name) for name in names)
    # Without =, a value that starts with - would be parsed as another option.
    separator = "=" if value.startswith("-") else " "
    return f"{option}{separator}{shlex.quote(value)}"
