"""The provenance of a model, so that a result in a paper can be traced to its run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime


@dataclass(frozen=True)
class Origin:
    """The date, options and input files of the run that produced a model.

    Attributes:
        date: UTC date in ISO 8601 format.
        options: The options that were given, as text, by name.
        inputs: SHA-256 of each input file, by name. Empty for a study, because a hash would let
            a reader confirm a guess of a site's table.
    """

    date: str
    options: Mapping[str, str] = field(default_factory=dict)
    inputs: Mapping[str, str] = field(default_factory=dict)


def create_origin(**options: object) -> Origin:
    """Return an Origin with today's UTC date and those `options` that have a truthy value."""
    formatted = {name: _format_option(value) for name, value in options.items() if value}
    return Origin(datetime.now(UTC).date().isoformat(), formatted)


def _format_option(value: object) -> str:
    """Return an option's `value` as text: "a: 1, b: 2" for a mapping, "a,b" for a sequence."""
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {item}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value)
