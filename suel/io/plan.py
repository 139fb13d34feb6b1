"""The read plan: everything that is decided from the head sample and applied to each chunk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from suel.formatting import format_names
from suel.io.columns import data_dependence, id_inference, votes
from suel.io.columns.markers import MissingMarker
from suel.io.columns.numbers import parse_numbers
from suel.io.columns.roles import TEXT
from suel.io.columns.warnings import iter_column_warnings, iter_leakage_warnings
from suel.io.head_sample import parse_head_column
from suel.io.options import ResolvedOptions, get_missing_spellings
from suel.io.role_assignment import NOT_A_CLASS, ColumnRoles, assign_column_roles
from suel.io.source import Source
from suel.tables.class_columns import Classes, is_probability_column
from suel.tables.naming import CHROMOSOME_WORDS, has_word, is_id_name
from suel.tables.provenance import Provenance


@dataclass(frozen=True)
class ReadPlan:
    """How to parse and check every chunk of a source.

    Attributes:
        predictors: The columns to parse as scores or votes, in order.
        id_columns: The columns that identify a row.
        label_column: The column to parse as labels, if any.
        text_columns: For each column that is set aside as text, whether its words may be
            placeholders for scores.
        undecided_columns: Predictors that are empty in the head, and may turn out to be text.
        has_decimal_points: For each column with a cell in the head, whether it uses decimal points
            although the source uses decimal commas.
        markers: The words and numbers that mean a missing score.
        directions: +1 or -1 for each predictor whose direction was declared.
        absent_columns: Predictors in which a missing value means the lowest score.
        set_aside: For each column that is neither an ID nor a predictor, the reason.
        warnings: Messages for the user about the columns.
        is_for_model: Whether the rows are read for a fitted model, which fixes the predictors.
        vote_columns: Predictors whose cells are parsed as indices into `vote_words`.
        vote_words: The words that votes are written in.
        classes: The classes, or () for a table of scores or of binary votes.
        has_inferred_classes: Whether `classes` were inferred from the cells.
        constant_candidates: The value of each predictor that is constant in the head. It is set
            aside if no later row differs.
        provenance: The part of the table's provenance that the head determines.
    """

    predictors: tuple[str, ...]
    id_columns: tuple[str, ...] = ()
    label_column: str | None = None
    text_columns: Mapping[str, bool] = field(default_factory=dict)
    undecided_columns: frozenset[str] = frozenset()
    has_decimal_points: Mapping[str, bool] = field(default_factory=dict)
    markers: Sequence[MissingMarker] = ()
    directions: Mapping[str, int] = field(default_factory=dict)
    absent_columns: tuple[str, ...] = ()
    set_aside: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    is_for_model: bool = False
    vote_columns: frozenset[str] = frozenset()
    vote_words: Classes = ()
    classes: Classes = ()
    has_inferred_classes: bool = False
    constant_candidates: Mapping[str, float] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def required_columns(self) -> list[str]:
        """The distinct columns that parsing a chunk reads: IDs, predictors, text and the label."""
        label = () if self.label_column is None else (self.label_column,)
        return list(dict.fromkeys([*self.id_columns, *self.predictors, *self.text_columns, *label]))


def build_read_plan(options: ResolvedOptions, source: Source, head: pl.DataFrame) -> ReadPlan:
    """Return the plan for reading the wide table `source`, from `options` and its `head` sample."""
    roles = assign_column_roles(options, source, head)
    predictors = roles.predictors
    empty_predictors = frozenset(name for name in predictors if not head[name].count())
    constant_candidates = {
        name: roles.constant_values[name] for name in predictors if name in roles.constant_values
    }
    return ReadPlan(
        predictors=predictors,
        id_columns=roles.id_columns,
        label_column=options.label_column,
        text_columns={
            name: _may_hold_placeholders(head[name])
            for name, reason in roles.set_aside.items()
            if reason == TEXT
        },
        undecided_columns=empty_predictors - options.declared_columns,
        has_decimal_points=roles.has_decimal_points,
        markers=options.markers,
        directions={name: sign for name, sign in options.directions.items() if name in predictors},
        absent_columns=tuple(name for name in predictors if name in options.absent_columns),
        set_aside=roles.set_aside,
        warnings=_collect_warnings(roles, options),
        is_for_model=options.model_columns is not None,
        vote_columns=_select_vote_columns(roles),
        vote_words=roles.vote_words,
        classes=roles.classes,
        has_inferred_classes=_has_inferred_classes(roles, options),
        constant_candidates={} if roles.classes else constant_candidates,
        provenance=_build_provenance(roles, options, source, head),
    )


def describe_vote_polarity(
    vote_words: Classes, classes: Classes, options: ResolvedOptions
) -> tuple[str, ...]:
    """Return a warning that says which of two inferred `vote_words` counts as positive.

    The result is () if there are `classes`, if `options` gives the words, or if both words have a
    known polarity, as "case" and "control" do.
    """
    if classes or options.vote_words or not vote_words:
        return ()
    if all(map(votes.get_binary_digit, vote_words)):
        return ()
    negative_word, positive_word = (format_names([str(word)]) for word in vote_words)
    return (f"The vote {positive_word} counts as yes, and {negative_word} as no.",)


def _select_vote_columns(roles: ColumnRoles) -> frozenset[str]:
    """Return the predictors whose cells are votes, rather than scores or class probabilities."""
    vote_columns = set(roles.vote_word_columns).intersection(roles.predictors)
    if roles.classes:
        vote_columns.update(
            name for name in roles.predictors if not is_probability_column(name, roles.classes)
        )
    return frozenset(vote_columns)


def _has_inferred_classes(roles: ColumnRoles, options: ResolvedOptions) -> bool:
    """Return whether the classes came from the cells, not from `options` or the column names."""
    if not roles.classes or not roles.vote_word_columns or options.classes:
        return False
    return not any(":" in name for name in roles.predictors)


def _collect_warnings(roles: ColumnRoles, options: ResolvedOptions) -> tuple[str, ...]:
    """Return the warnings about suspicious predictors, label leakage and the polarity of votes."""
    scores = {
        name: roles.numeric_values[name]
        for name in roles.predictors
        if name in roles.numeric_values and name not in roles.constant_values
    }
    warnings: list[str] = []
    if scores and not roles.classes:
        warnings += iter_column_warnings(scores, options.declared_columns)
        warnings += iter_leakage_warnings(scores, roles.label_values, options.declared_columns)
    warnings += describe_vote_polarity(roles.vote_words, roles.classes, options)
    return tuple(warnings)


def _build_provenance(
    roles: ColumnRoles, options: ResolvedOptions, source: Source, head: pl.DataFrame
) -> Provenance:
    """Return the fields of the table's provenance that `roles` and the `head` sample determine."""
    declared_columns = options.declared_columns
    if source.is_array:
        declared_columns |= frozenset(roles.predictors)
    return Provenance(
        declared_columns=declared_columns,
        id_parts=source.id_parts or roles.id_columns,
        has_implicit_ids=not options.id_columns and _is_implicit_id(head, roles.id_columns, source),
        pandas_index=source.pandas_index,
        data_dependencies=_describe_data_dependencies(roles, options, source, head),
    )


def _describe_data_dependencies(
    roles: ColumnRoles, options: ResolvedOptions, source: Source, head: pl.DataFrame
) -> tuple[str, ...]:
    """Return a message for each inference about the columns that a single row could change."""
    is_id_certain = (
        options.id_columns or not roles.id_columns or roles.id_columns == source.header[:1]
    )
    nearly_unique = [] if is_id_certain else id_inference.find_nearly_unique_columns(head)
    id_candidates = [name for name in nearly_unique if roles.set_aside.get(name) == TEXT]
    # If a column has a single cell, another value in that cell would make it a predictor.
    single_cell_columns = [
        name
        for name, reason in roles.set_aside.items()
        if reason in (TEXT, NOT_A_CLASS) and _count_present_cells(head[name], options.markers) == 1
    ]
    inferred_words: Classes = ()
    inferred_vote_columns: list[str] = []
    if not options.vote_words and not roles.classes:
        inferred_words = roles.vote_words
        inferred_vote_columns = [
            name for name in roles.vote_word_columns if name not in options.declared_columns
        ]
    decimal_point_columns = [
        name for name in roles.predictors if roles.has_decimal_points.get(name)
    ]
    return (
        *data_dependence.describe_id_candidates(id_candidates),
        *source.data_dependencies,
        *data_dependence.describe_roles([*roles.unstable_columns, *single_cell_columns]),
        *data_dependence.describe_vote_words(inferred_words),
        *data_dependence.describe_vote_columns(inferred_vote_columns, roles.predictors),
        *data_dependence.describe_decimal_points(decimal_point_columns),
    )


def _is_implicit_id(head: pl.DataFrame, id_columns: Sequence[str], source: Source) -> bool:
    """Return whether `id_columns` is a single numeric column that is not named as an ID."""
    if len(id_columns) != 1 or is_id_name(id_columns[0]):
        return False
    return not isinstance(parse_head_column(head[id_columns[0]], source.decimal_mark, ()), str)


def _may_hold_placeholders(cells: pl.Series) -> bool:
    """Return whether a text column's few distinct words, such as not_run, may precede scores."""
    return cells.drop_nulls().n_unique() < 5 and not has_word(cells.name, CHROMOSOME_WORDS)


def _count_present_cells(cells: pl.Series, markers: Sequence[MissingMarker]) -> int:
    """Return the number of `cells` that are neither empty nor a word for a missing score."""
    missing_tokens = get_missing_spellings(markers, cells.name)
    return parse_numbers(cells.cast(pl.String), None, missing_tokens).count()
