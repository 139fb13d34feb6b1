"""Compatibility with the study configurations that earlier releases wrote."""

from collections.abc import Collection, Mapping
from typing import Any

# Limits that no longer exist, with their former defaults, which imposed no further restriction.
RETIRED_LIMITS = {"max_row_share": 0.5, "min_difference": 10}
# The values of fields that a stored configuration omits. Releases without `exact` added no noise.
IMPLIED_FIELDS = {"exact": True}


def migrate_user_fields(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a user's configuration `fields` without retired limits that have their old defaults.

    A retired limit with any other value is kept, so that validation rejects it.
    """
    limits = fields.get("limits")
    if not isinstance(limits, Mapping):
        return fields
    names = [name for name, default in RETIRED_LIMITS.items() if limits.get(name) == default]
    return _drop_limits(fields, names)


def migrate_stored_fields(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the configuration `fields` that any release stored, in the current format."""
    return {**IMPLIED_FIELDS, **_drop_limits(fields, RETIRED_LIMITS)}


def _drop_limits(fields: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """Return `fields` with the entries in `names` removed from its "limits" mapping, if any."""
    limits = fields.get("limits")
    if not isinstance(limits, Mapping):
        return fields
    return {**fields, "limits": {name: limits[name] for name in limits if name not in names}}
