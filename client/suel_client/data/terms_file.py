"""Reads and writes a study's terms as the TOML file that sites exchange."""

import os
import textwrap
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
lazy import tomlkit

from suel.errors import InputError
from suel_client.storage.state_directory import read_config_text
from suel_proto.config.fields import Limits
from suel_proto.config.study_config import StudyConfig

# A terms file shows these values, commented out, for the terms that are unset.
EXAMPLE_VALUES = {
    "participants": ["east", "north", "south"],
    "holders": ["east", "north", "south"],
    "recipients": ["north"],
    "epsilon": 1.0,
    "label_epsilon": 1.0,
    "collusion": 1,
    "cohort": "cohort.csv",
    "classes": ["low", "medium", "high"],
    "groups": 3,
    "prevalence": 0.1,
    "quorum": 3,
    "min_sites": 3,
    "material_share": 0.4,
}


def merge_term_fields(
    terms: str | Path | Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the fields of `terms`, a file or a mapping, updated with `overrides`.

    An override of None is ignored, and `limits` is merged key by key. A `cohort` makes `match`
    default to "cohort".
    """
    fields = _read_terms_file(Path(terms)) if isinstance(terms, str | Path) else dict(terms or {})
    for name, value in overrides.items():
        if name == "limits" and isinstance(fields.get(name), Mapping):
            fields[name] = {**fields[name], **(value or {})}
        elif value is not None:
            fields[name] = value
    if fields.get("cohort") is not None:
        fields.setdefault("match", "cohort")
    return fields


def get_relative_cohort_path(cohort: str | Path, terms_path: Path) -> str:
    """Return the path `cohort` relative to the directory of the terms file at `terms_path`."""
    return Path(os.path.relpath(cohort, terms_path.parent)).as_posix()


def to_toml(terms: StudyConfig) -> str:
    """Return the text of a terms file for `terms`, with a comment that explains each term."""
    return (
        "# The terms of a suel study. Every participant passes the same file to --terms.\n"
        f"{_format_section(terms)}\n# {Limits.__doc__}\n[limits]\n{_format_section(terms.limits)}"
    )


def _format_section(section: BaseModel) -> str:
    """Return the fields of `section` as TOML settings, each below its description as a comment."""
    text = ""
    for name, field in type(section).model_fields.items():
        if name in ("limits", "model"):
            continue
        value = getattr(section, name)
        if value in (None, ()):
            setting = "# " + _format_setting(name, EXAMPLE_VALUES[name])
        else:
            setting = _format_setting(name, value)
        comment = textwrap.indent(field.description or "", "# ")
        text += f"\n{comment}\n{setting}"
    return text


def _format_setting(name: str, value: Any) -> str:
    """Return the TOML line `name = value`, with a dictionary written as an inline table."""
    if isinstance(value, dict):
        inline_table = tomlkit.inline_table()
        inline_table.update(value)
        value = inline_table
    return tomlkit.dumps({name: value})


def _read_terms_file(path: Path) -> dict[str, Any]:
    """Return the fields of the TOML file at `path`, with `cohort` resolved from its directory."""
    try:
        fields = tomllib.loads(read_config_text(path, "`suel terms` writes a terms file."))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {error}. `suel terms` writes an example.") from None
    if isinstance(fields.get("cohort"), str):
        fields["cohort"] = path.parent / fields["cohort"]
    return fields
