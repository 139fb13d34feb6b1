"""Resolving the options of `suel.read` against the header of a source."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns.markers import MissingMarker, parse_markers
from suel.io.columns.patterns import match_columns
from suel.io.source import Source
from suel.tables.class_columns import Classes, parse_classes, split_class_column_name

_LIST_OPTIONS = ("id", "columns", "exclude", "lower", "higher", "absent", "missing", "label")
# A fitted model has already fixed what these options decide.
_FIT_ONLY_OPTIONS = ("columns", "exclude", "lower", "higher", "absent")


@dataclass(frozen=True)
class ResolvedOptions:
    """The options of `suel.read`, with wildcards expanded to column names.

    Attributes:
        id_columns: The ID columns, or none if they are left to be inferred.
        label_column: The column of `label`, if any.
        selected_columns: The columns of `columns` or `names`, and whether each was named in full
            rather than by a wildcard. None if neither option was given.
        excluded_columns: The columns of `exclude`, and whether each was named in full.
        directions: -1 for each column of `lower`, and +1 for each of `higher`.
        absent_columns: The columns of `absent`.
        declared_columns: The columns that were named in full as predictors.
        markers: The words and numbers that mean a missing score.
        model_columns: The columns of a fitted model's predictors, or None without a model.
        classes: The declared classes, or ().
        vote_words: The words of the votes if known: `classes`, or the negative and the positive.
    """

    id_columns: Sequence[str]
    label_column: str | None
    selected_columns: Mapping[str, bool] | None
    excluded_columns: Mapping[str, bool]
    directions: Mapping[str, int]
    absent_columns: tuple[str, ...]
    declared_columns: frozenset[str]
    markers: Sequence[MissingMarker]
    model_columns: Sequence[str] | None
    classes: Classes
    vote_words: Classes


def resolve_read_options(
    source: Source,
    names: Sequence[str] | None = None,
    partial: bool = False,
    model_options: Mapping[str, Sequence[str]] | None = None,
    classes: Any = None,
    **options: Any,
) -> ResolvedOptions:
    """Match the keyword arguments of `suel.read`, except `long` and `sheet`, to `source.header`.

    Raises:
        InputError: If options conflict, or name a column that `source` does not have.
        TypeError: If `options` has an unknown keyword.
    """
    header = source.header
    model_options = model_options or {}
    patterns = {option: to_string_list(options.pop(option, None)) for option in _LIST_OPTIONS}
    if options:
        raise TypeError(f"There is no table option {min(options)!r}.")
    classes = () if classes is None else parse_classes(classes)

    def match_option(option: str, *, must_match: bool = not partial) -> dict[str, bool]:
        """Return the columns that `option` names, and whether each was named in full."""
        error_prefix = f"--{option}: {source.display_name}" if must_match else None
        return match_columns(patterns[option], header, error_prefix)

    declared_ids = list(
        match_option("id", must_match=True)
        or _get_model_columns(model_options, "id", header)
        or source.id_columns
    )
    labels = match_option("label")
    if len(labels) > 1:
        raise InputError(f"--label names {format_names(labels)}. Choose one column.")
    lower = match_option("lower")
    higher = match_option("higher")
    directions = _resolve_directions(lower, higher)
    if classes and (directions or patterns["absent"]):
        raise InputError("--lower, --higher and --absent are for scores, not classes. Drop them.")
    selected = match_option("columns") if patterns["columns"] else None
    model_columns = None
    if names is not None:
        _reject_fit_only_options(patterns)
        model_columns = _match_model_predictors(names, classes, source)
        selected = dict.fromkeys(model_columns, True)
    # By default the ID is a column named "id", unless the model uses that as a predictor.
    default_ids = [
        name for name in match_columns(["id"], header, None) if name not in (model_columns or ())
    ]
    excluded = match_option("exclude")
    absent = match_option("absent")
    markers = parse_markers(patterns["missing"], header, None if partial else source.display_name)
    markers += parse_markers(model_options.get("missing", ()), header, None)
    return ResolvedOptions(
        id_columns=declared_ids or default_ids[:1],
        label_column=next(iter(labels), None),
        selected_columns=selected,
        excluded_columns=excluded,
        directions=directions,
        absent_columns=tuple(absent),
        declared_columns=frozenset(
            name
            for matches in (selected or {}, lower, higher)
            for name, is_named_in_full in matches.items()
            if is_named_in_full
        ),
        markers=markers,
        model_columns=model_columns,
        classes=classes,
        vote_words=classes or tuple(model_options.get("words", ())),
    )


def resolve_long_columns(
    long_option: Any, source: Source, model_options: Mapping[str, Sequence[str]]
) -> Sequence[str]:
    """Return the ID, predictor and value columns that `long_option` names in `source`.

    Without that option, return those in a model's `model_options` if `source` has them, else ().
    """
    patterns = to_string_list(long_option)
    if not patterns:
        return _get_model_columns(model_options, "long", source.header)
    columns = list(match_columns(patterns, source.header, f"--long: {source.display_name}"))
    if len(columns) < 3:
        raise InputError("--long takes three columns, as in --long item,worker,answer. Name them.")
    return columns


def to_string_list(option: Any) -> list[str]:
    """Return the value of an `option`, which is None, a scalar or an iterable, as strings."""
    is_collection = isinstance(option, Iterable) and not isinstance(option, str)
    return [str(item) for item in (option if is_collection else [option]) if item is not None]


def get_missing_spellings(markers: Sequence[MissingMarker], column: str) -> list[str]:
    """Return the text of each of the missing-value `markers` that applies to `column`."""
    return [marker.token for marker in markers if marker.applies_to(column)]


def _get_model_columns(
    model_options: Mapping[str, Sequence[str]], option: str, header: Sequence[str]
) -> Sequence[str]:
    """Return the columns that a model stored for `option`, or () unless `header` has them all."""
    columns = model_options.get(option, ())
    return columns if set(columns) <= set(header) else ()


def _resolve_directions(lower: Mapping[str, bool], higher: Mapping[str, bool]) -> dict[str, int]:
    """Return -1 for each column in `lower` and +1 for each in `higher`.

    Both say whether a column was named in full, which overrides a wildcard in the other option.

    Raises:
        InputError: If both options name a column in full, or both by a wildcard.
    """
    if conflicts := [name for name in lower if name in higher and lower[name] == higher[name]]:
        raise InputError(
            f"{format_names(conflicts)} cannot be both --lower and --higher. Choose one."
        )
    return dict.fromkeys(lower, -1) | {name: 1 for name in higher if not lower.get(name)}


def _reject_fit_only_options(patterns: Mapping[str, Sequence[str]]) -> None:
    """Raise InputError if `patterns` sets an option that a fitted model has already fixed."""
    for option in _FIT_ONLY_OPTIONS:
        if patterns[option]:
            raise InputError(
                f"The model fixes the predictors and how they count, so --{option} cannot "
                "apply. Drop it, or fit again with it."
            )


def _match_model_predictors(
    predictors: Sequence[str], classes: Classes, source: Source
) -> Sequence[str]:
    """Return the columns of `source` that hold a model's `predictors`.

    With `classes`, these include the columns named predictor:class, in the order of the header.

    Raises:
        InputError: If a predictor has no column.
    """
    predictor_by_column = {
        name: split_class_column_name(name, classes)[0] if classes else name
        for name in source.header
    }
    missing = sorted(set(predictors) - set(predictor_by_column.values()), key=predictors.index)
    if missing:
        raise InputError(
            f"{source.display_name} lacks the model's columns {format_names(missing)}. Add them. "
            "If they have no scores, leave them empty and give --allow-drift."
        )
    if not classes:
        return predictors
    return [name for name in source.header if predictor_by_column[name] in predictors]
