"""The user's options for a fit, and their validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import get_args

from suel.constants import DEFAULT_IMBALANCE_DELTA, METHODS, Clustering, Method
from suel.errors import InputError


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """Holds the user's choice of method and prior knowledge of the predictors.

    Attributes:
        method: A key of `METHODS`.
        directions: By predictor name, +1 if high scores mean positive, or −1 if low scores do.
        sources: By predictor name, who produced the predictor.
        groups: The latent group by predictor name, or the number of groups to find.
        clustering: The algorithm that finds groups.
        prevalence: The fraction of positive rows, if known.
        delta: The spectral method bounds the class imbalance by 1 − `delta`.
    """

    method: Method = "auto"
    directions: Mapping[str, int] = field(default_factory=dict)
    sources: Mapping[str, str] = field(default_factory=dict)
    groups: Mapping[str, str | int] | int | None = None
    clustering: Clustering = "hierarchical"
    prevalence: float | None = None
    delta: float = DEFAULT_IMBALANCE_DELTA

    def reject_unused_options(self) -> None:
        """Raise InputError if `clustering`, `groups` or `delta` is set but `method` ignores it."""
        spec = METHODS[self.method]
        has_named_groups = isinstance(self.groups, Mapping)
        uses_clustering = not has_named_groups and (
            spec.grouping == "found" or (spec.grouping == "if counted" and bool(self.groups))
        )
        if self.clustering != "hierarchical" and not uses_clustering:
            raise InputError(
                "--clustering applies where groups are found by clustering: with --method mf, cqo "
                "or eigen, or with a number for --groups. Drop it."
            )
        ignores_groups = spec.grouping == "unused" or (
            spec.grouping == "named" and not has_named_groups
        )
        if self.groups and ignores_groups:
            raise InputError(f"--method {self.method} cannot use these --groups. Drop one.")
        if self.delta != DEFAULT_IMBALANCE_DELTA and not spec.requires_rows:
            raise InputError("delta applies to the spectral method only. Drop it.")

    def validate_values(self, names: Sequence[str]) -> None:
        """Raise InputError if an option is out of range or names a predictor not in `names`."""
        for option, value, choices in (
            ("method", self.method, tuple(METHODS)),
            ("clustering", self.clustering, get_args(Clustering)),
        ):
            if value not in choices:
                raise InputError(
                    f"There is no {option} {value!r}. Choose from {', '.join(choices)}."
                )
        _validate_predictor_keys("directions", self.directions, names)
        _validate_predictor_keys("sources", self.sources, names)
        for name, direction in self.directions.items():
            if direction not in (1, -1):
                raise InputError(
                    f"The direction of {name} is {direction!r}. Use +1 if higher scores mean yes, "
                    "and -1 if lower ones do."
                )
        if isinstance(self.groups, Mapping):
            _validate_predictor_keys("groups", self.groups, names)
        elif self.groups is not None and not (
            isinstance(self.groups, Integral) and 1 <= self.groups <= len(names)
        ):
            raise InputError(
                f"Cannot make {self.groups!r} groups of {len(names)} predictors. Give a number "
                f"from 1 to {len(names)}, or each predictor's group by name."
            )
        if self.prevalence is not None and not (
            isinstance(self.prevalence, Real) and 0 < self.prevalence < 1
        ):
            raise InputError(
                f"The prevalence is {self.prevalence!r}. Give the share of positive rows, "
                "between 0 and 1."
            )
        if not (isinstance(self.delta, Real) and 0 < self.delta < 1):
            raise InputError(f"delta is {self.delta!r}. Give a number between 0 and 1.")


def _validate_predictor_keys(option: str, value: object, names: Sequence[str]) -> None:
    """Raise InputError about `option` unless `value` is a mapping with all its keys in `names`."""
    if not isinstance(value, Mapping):
        raise InputError(f"The {option} must be a mapping from predictor names, such as a dict.")
    if unknown_keys := sorted(map(repr, set(value) - set(names))):
        raise InputError(
            f"The {option} name {unknown_keys[0]}, which is not a predictor. Check the spelling, "
            "or leave it out."
        )
