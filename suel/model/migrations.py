"""Upgrading model.json files that an earlier release wrote."""

from typing import Any

# The fields that each older format lacks. Only release 0.1.0 wrote format 1, and it added no noise.
FIELD_OVERRIDES_BY_FORMAT: dict[int, dict[str, object]] = {
    1: {"version": "0.1.0", "privacy": None, "gaps": {}, "performance": None},
}


def is_legacy_format(format_version: int) -> bool:
    """Return whether `format_version` is an older format that `upgrade_fields` can read."""
    return format_version in FIELD_OVERRIDES_BY_FORMAT


def upgrade_fields(fields: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return the parsed `fields` of a model.json of `format_version`, in the current format."""
    return fields | FIELD_OVERRIDES_BY_FORMAT.get(format_version, {})
