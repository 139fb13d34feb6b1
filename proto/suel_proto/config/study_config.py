"""The configuration of a study, which the user docs call its terms.

By joining a study, a site consents to exactly this configuration.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from hashlib import sha256
from typing import Any

from pydantic import ValidationError

from suel.constants import DEFAULT_EPSILON
from suel.errors import InputError
from suel_proto.config.fields import Limits, StudyFields
from suel_proto.config.migrations import migrate_stored_fields, migrate_user_fields
from suel_proto.config.validation import check_field_compatibility, check_party_count

NEW_ROWS_SUFFIX = "/new-rows"


class StudyConfig(StudyFields):
    """A study's configuration, with its parsing, default resolution and comparison."""

    @classmethod
    def parse_fields(cls, fields: Mapping[str, Any] | str) -> StudyConfig:
        """Build a configuration from `fields`, a mapping or a JSON string.

        Raises InputError that names the first unknown or invalid field.
        """
        try:
            if isinstance(fields, str):
                return cls.model_validate_json(fields)
            return cls.model_validate(migrate_user_fields(fields))
        except ValidationError as error:
            raise InputError(_format_validation_error(error)) from None

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any] | str) -> StudyConfig:
        """Build a configuration from the mapping or JSON `fields` that any release has stored."""
        stored_fields = json.loads(fields) if isinstance(fields, str) else fields
        return cls.parse_fields(migrate_stored_fields(stored_fields))

    def resolve_defaults(self, sites: Sequence[str]) -> StudyConfig:
        """Return a validated, canonical copy, so that equivalent configurations compare equal.

        Args:
            sites: The sites on the roster, which are the default `participants`.

        Raises:
            InputError: If fields conflict.
            RefusedError: If the number of participants is not allowed or not safe.
        """
        # The other defaults depend on the participants.
        config = self._copy_with(participants=tuple(sorted(set(self.participants or sites))))
        holders = config.holders
        if config.split == "columns":
            default_holders = config.participants[: 2 * config.collusion_threshold + 1]
            holders = tuple(sorted(set(holders or default_holders)))
        joint_scores = config.joint_scores or bool(config.recipients or config.scores_new_rows)
        epsilon = config.epsilon or (None if config.exact else DEFAULT_EPSILON)
        resolved = config._copy_with(
            collusion=config.collusion_threshold,
            epsilon=epsilon,
            label_epsilon=None if config.label_epsilon == epsilon else config.label_epsilon,
            holders=holders,
            recipients=tuple(sorted(set(config.recipients))),
            joint_scores=joint_scores,
            allow_similar=config.allow_similar and joint_scores,
            limits=config._resolved_limits,
        )
        check_field_compatibility(resolved)
        check_party_count(resolved)
        return resolved

    def with_classes(self, classes: tuple[int | str, ...]) -> StudyConfig:
        """Return a copy with these `classes`, or raise InputError if another field conflicts."""
        config = self._copy_with(classes=classes)
        check_field_compatibility(config)
        return config

    def list_relaxed_limits(self) -> list[str]:
        """Return the names of the limits that apply to this study and are below their defaults."""
        default_limits = Limits(
            min_sites=self.collusion_threshold + 2, material_share=self._default_material_share
        )
        defaults = default_limits.model_dump(exclude={"decodable_scores"})
        values = self._resolved_limits.model_dump()
        joint_score_limits = ("min_sites", "material_share") if self.joint_scores else ()
        return [
            name
            for name, default in defaults.items()
            if values[name] < default and (self.exact or name in joint_score_limits)
        ]

    def list_privacy_waivers(self) -> list[str]:
        """Return a label, such as "epsilon = 2", for each setting less private than its default."""
        epsilon = self.epsilon or 0
        label_epsilon = self.label_epsilon or 0
        is_waived = {
            "exact": self.exact,
            f"epsilon = {epsilon:g}": epsilon > DEFAULT_EPSILON,
            f"label_epsilon = {label_epsilon:g}": label_epsilon > DEFAULT_EPSILON,
            "privacy = scores": self.privacy == "scores",
            "allow_similar": self.allow_similar,
            "limits.decodable_scores": self.limits.decodable_scores,
        }
        waivers = [label for label in is_waived if is_waived[label]]
        return waivers + [f"limits.{name}" for name in self.list_relaxed_limits()]

    def to_json(self) -> str:
        """Return all fields as canonical JSON, with sorted keys."""
        return json.dumps(self.model_dump(), sort_keys=True)

    def compute_digest(self) -> str:
        """Return the hexadecimal SHA-256 of the canonical JSON, which the parties sign."""
        return sha256(self.to_json().encode()).hexdigest()

    def list_differences(self, other: StudyConfig) -> list[tuple[str, str, str]]:
        """Return (name, JSON value here, JSON value in `other`) for each field that differs."""
        pairs = zip(_flatten_fields(self), _flatten_fields(other), strict=True)
        return [
            (name, value, other_value)
            for (name, value), (_, other_value) in pairs
            if value != other_value
        ]

    def list_changed_fields(self, other: StudyConfig) -> list[str]:
        """Return the names of the fields that differ in `other` and could change a result."""
        return [name for name, _, _ in self.list_differences(other) if name != "timeout"]

    @property
    def _resolved_limits(self) -> Limits:
        """Return `limits` with the defaults of `min_sites` and `material_share` filled in."""
        resolved = {"min_sites": self.min_sites, "material_share": self.material_share}
        return self.limits.model_copy(update=resolved)

    def _copy_with(self, **changes: Any) -> StudyConfig:
        """Return a copy with the fields in `changes` replaced, without validating them."""
        return self.model_copy(update=changes)


def build_study_key(name: str, config: StudyConfig) -> str:
    """Return the key under which the study called `name` is stored.

    If `config` scores new rows, the key has a suffix, so that the study can reuse the name of the
    one that fitted the model.
    """
    return name + NEW_ROWS_SUFFIX if config.scores_new_rows else name


def _format_validation_error(error: ValidationError) -> str:
    """Return a user-facing message for the first problem in `error`, with any spelling hint."""
    problem = error.errors()[0]
    field_path = ".".join(map(str, problem["loc"]))[:80]
    cause = problem["msg"]
    if problem["type"] == "extra_forbidden":
        limit_paths = [f"limits.{name}" for name in Limits.model_fields]
        suggestions = get_close_matches(field_path, [*StudyConfig.model_fields, *limit_paths], 1)
        cause = "there is none of that name"
        if suggestions:
            cause += f", but `{suggestions[0]}` is one"
    return (
        f"The term `{field_path}` cannot be used: {cause}. `suel terms` writes a file that "
        "explains each term."
    )


def _flatten_fields(config: StudyConfig) -> Iterator[tuple[str, str]]:
    """Yield the name and JSON value of each field of `config`, with limits as "limits.NAME"."""
    fields = config.model_dump()
    limits = {f"limits.{name}": value for name, value in fields.pop("limits").items()}
    for name, value in (fields | limits).items():
        yield name, json.dumps(value, sort_keys=True, ensure_ascii=False)
