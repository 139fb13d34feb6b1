"""Profiling parsed chunks, and the checks on a whole table that turn its profile into a Table.

Profiles add across chunks, so the result is the same however a file or a cluster splits the rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import polars as pl

from suel.arrays import Floats, Ints
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns import data_dependence, markers, roles
from suel.io.columns.ids import format_row_ids
from suel.io.columns.patterns import format_shell_option
from suel.io.labels.checks import exclude_label_leaks
from suel.io.labels.parsing import parse_label_codes, resolve_label_codes
from suel.io.plan import ReadPlan
from suel.io.score_parsing import parse_chunk_scores
from suel.io.source import Chunk, Source
from suel.tables.class_columns import build_class_column_names, expand_class_columns
from suel.tables.provenance import Provenance
from suel.tables.ranges import ColumnRanges
from suel.tables.table import Table

MAX_WARNINGS = 5

type IdBatches = Callable[[], Iterator[pl.Series]]


@dataclass(frozen=True)
class ColumnProfile:
    """An additive summary of the columns over some consecutive rows.

    Attributes:
        ranges: The range of each predictor.
        text_counts: (text columns, 3) The numbers of non-empty, numeric and fractional cells.
        parse_errors: The message about the first non-numeric cell of each undecided column.
        warnings: The chunks' warnings. A sum keeps the first MAX_WARNINGS.
        label_batches: The label codes (rows,) of each chunk.
        varying_columns: The plan's constant candidates that differ or are missing in some row.
    """

    ranges: ColumnRanges
    text_counts: Ints
    parse_errors: Mapping[str, str]
    warnings: tuple[str, ...]
    label_batches: list[Floats]
    varying_columns: frozenset[str]

    def __add__(self, later: ColumnProfile) -> ColumnProfile:
        """Return the profile of these rows followed by the `later` rows."""
        return ColumnProfile(
            self.ranges + later.ranges,
            self.text_counts + later.text_counts,
            {**later.parse_errors, **self.parse_errors},
            (self.warnings + later.warnings)[:MAX_WARNINGS],
            self.label_batches + later.label_batches,
            self.varying_columns | later.varying_columns,
        )


@dataclass(frozen=True)
class ParsedChunk:
    """The results of one read of a chunk, which keeps its scores, IDs and labels aligned.

    Attributes:
        scores: (rows, M) The predictors' scores.
        ids: The text ID of each row, or None if the table has no ID columns.
        profile: The summary of these rows, including their labels.
    """

    scores: Floats
    ids: pl.Series | None
    profile: ColumnProfile


def parse_chunk(chunk: Chunk, source: Source, plan: ReadPlan) -> ParsedChunk:
    """Parse the scores, IDs and labels of one `chunk` of `source` by `plan`, and profile them."""
    scores, parse_errors = parse_chunk_scores(chunk, source, plan)
    if plan.id_columns and not source.is_typed:
        chunk, scores = _drop_blank_rows(chunk, scores, plan.id_columns)
    text_counts = [_count_numeric_cells(chunk.frame[name]) for name in plan.text_columns]
    label_batches = []
    if plan.label_column is not None:
        label_batches.append(parse_label_codes(chunk, source, plan.label_column, plan.classes))
    varying_columns = frozenset(
        name
        for index, name in enumerate(plan.predictors)
        if name in plan.constant_candidates
        and (scores[:, index] != plan.constant_candidates[name]).any()
    )
    profile = ColumnProfile(
        ranges=ColumnRanges.from_block(scores),
        text_counts=np.array(text_counts, np.int64).reshape(-1, 3),
        parse_errors=parse_errors,
        warnings=chunk.warnings,
        label_batches=label_batches,
        varying_columns=varying_columns,
    )
    ids = format_row_ids(chunk.frame, plan.id_columns) if plan.id_columns else None
    return ParsedChunk(scores, ids, profile)


def finalize_table(
    table: Table, id_batches: IdBatches, profile: ColumnProfile, source: Source, plan: ReadPlan
) -> Table:
    """Run the checks that need every row, and return the finished table that `suel.read` gives.

    It blanks the remaining missing codes, drops constant, text and label-leaking columns, expands
    classes, and attaches the IDs, labels, warnings and provenance.

    Args:
        table: The scores of `plan.predictors`, as `parse_chunk_scores` gives them.
        id_batches: Starts a pass over the row IDs. It is unused without ID columns.
        profile: The sum of the profiles of all the chunks.
        source: The opened file or frame.
        plan: The plan that the chunks were parsed by.

    Raises:
        InputError: If later rows contradict the plan, or a value may be an undeclared missing code.
    """
    names = plan.predictors
    _check_text_columns(profile.text_counts, plan, source.display_name)
    _check_parse_errors(profile, plan)
    scoped_markers, marker_warnings = markers.resolve_marker_scopes(
        plan.markers, profile.ranges, names
    )
    ranges = profile.ranges.clear_codes(markers.build_declared_sentinel_mask(scoped_markers, names))
    _check_ranges(ranges, scoped_markers, plan, source.display_name)

    # The parser left in the codes whose columns were still undecided.
    deferred_markers = [
        scoped
        for original, scoped in zip(plan.markers, scoped_markers, strict=True)
        if original.is_unscoped_sentinel
    ]
    if deferred_markers:
        table = table.map_blocks(
            partial(markers.replace_markers_with_nan, names=names, markers=deferred_markers)
        )
    provenance = _complete_provenance(profile, source, plan, scoped_markers, deferred_markers)
    labels = None
    if profile.label_batches:
        label_codes = np.concatenate(profile.label_batches)
        labels = resolve_label_codes(label_codes, source.display_name, plan.classes)
    table = replace(
        table,
        ids=(lambda: pl.concat(id_batches(), rechunk=False)) if plan.id_columns else None,
        id_batches=id_batches if plan.id_columns else None,
        labels=labels,
        directions=plan.directions,
        absent=plan.absent_columns,
        ranges=ranges,
        warnings=(*source.warnings, *profile.warnings, *marker_warnings, *plan.warnings),
        provenance=provenance,
    )
    dropped_columns = {*profile.parse_errors, *provenance.constant_columns}
    table = table.select_columns([name for name in names if name not in dropped_columns])
    if plan.classes:
        table = expand_class_columns(table, plan.classes)
        predictors = _order_canonically(table.predictor_names, source, plan)
        canonical_order = build_class_column_names(predictors, plan.classes)
        table = replace(table, provenance=replace(provenance, canonical_order=canonical_order))
    return exclude_label_leaks(table)


def _complete_provenance(
    profile: ColumnProfile,
    source: Source,
    plan: ReadPlan,
    scoped_markers: Sequence[markers.MissingMarker],
    deferred_markers: Sequence[markers.MissingMarker],
) -> Provenance:
    """Return `plan.provenance` with the fields that depend on the `profile` of all the rows.

    `scoped_markers` are all the missing-value markers with their final columns. `deferred_markers`
    are those among them whose columns were decided from the values.
    """
    names = plan.predictors
    constants = {
        name: value
        for name, value in plan.constant_candidates.items()
        if name not in profile.varying_columns
    }
    read_options = {
        "id": list(plan.id_columns),
        "missing": markers.serialize_markers(scoped_markers, names),
    }
    if plan.vote_columns and not plan.classes:
        read_options["words"] = list(map(str, plan.vote_words))
    rare_columns = []
    if _has_row_dependent_header(source, plan):
        rare_columns = list(compress(names, profile.ranges.capped_count <= 1))
    exempt_columns = [
        name for name in names if not all(marker.applies_to(name) for marker in deferred_markers)
    ]
    numeric_columns = [name for name in names if name not in profile.parse_errors]
    return replace(
        plan.provenance,
        set_aside={
            **plan.set_aside,
            **dict.fromkeys(profile.parse_errors, roles.TEXT),
            **dict.fromkeys(constants, roles.CONSTANT),
        },
        id_columns=plan.id_columns,
        sheet=source.sheet,
        read_options=read_options,
        has_inferred_classes=plan.has_inferred_classes,
        constant_columns=constants,
        canonical_order=_order_canonically(numeric_columns, source, plan),
        data_dependencies=(
            *plan.provenance.data_dependencies,
            *data_dependence.describe_roles(list(profile.parse_errors)),
            *data_dependence.describe_rare_columns(rare_columns),
            *data_dependence.describe_missing_codes(exempt_columns),
        ),
    )


def _has_row_dependent_header(source: Source, plan: ReadPlan) -> bool:
    """Return whether the rows of `source` determine the predictors and their order, as in JSON."""
    return source.header_from_rows and not plan.is_for_model


def _order_canonically(names: Sequence[str], source: Source, plan: ReadPlan) -> tuple[str, ...]:
    """Return `names` in an order that no row affects: sorted if the rows decide it, else as is."""
    return tuple(sorted(names) if _has_row_dependent_header(source, plan) else names)


def _drop_blank_rows(
    chunk: Chunk, scores: Floats, id_columns: Sequence[str]
) -> tuple[Chunk, Floats]:
    """Return `chunk` and its `scores` (rows, M) without the rows that have no ID and no score.

    A table without IDs must keep such rows, since its rows are identified by position.
    """
    if not all(chunk.frame[name].has_nulls() for name in id_columns):
        return chunk, scores
    is_filled = np.asarray(~np.isnan(scores).all(axis=1))
    for name in id_columns:
        is_filled |= chunk.frame[name].is_not_null().to_numpy()
    line_numbers = np.asarray(chunk.line_numbers)[is_filled].tolist()
    return Chunk(chunk.frame.filter(is_filled), line_numbers, chunk.warnings), scores[is_filled]


def _count_numeric_cells(column: pl.Series) -> tuple[int, int, int]:
    """Return how many cells of `column` are non-empty, are numbers, and are non-integer numbers."""
    cells = column.cast(pl.String).drop_nulls()
    numbers = cells.cast(pl.Float64, strict=False).fill_nan(None).drop_nulls()
    return len(cells), len(numbers), int((numbers.floor() < numbers).sum())


def _check_text_columns(text_counts: Ints, plan: ReadPlan, display_name: str) -> None:
    """Raise InputError if a column that `plan` set aside as text holds scores in later rows.

    `text_counts` has a row of `_count_numeric_cells` for each of `plan.text_columns`.
    """
    for name, counts in zip(plan.text_columns, text_counts, strict=True):
        cell_count, number_count, fraction_count = counts
        may_hold_placeholders = plan.text_columns[name]
        if 10 * fraction_count > cell_count or (may_hold_placeholders and number_count):
            raise InputError(
                f"Column '{name}' of {display_name} starts as text, but holds numbers further "
                "down. Give its words for a missing score to --missing, or add "
                f"{format_shell_option('--exclude', [name])}."
            )


def _check_parse_errors(profile: ColumnProfile, plan: ReadPlan) -> None:
    """Raise InputError if a predictor that was empty in the head holds both text and numbers."""
    for name, message in profile.parse_errors.items():
        if profile.ranges.capped_count[plan.predictors.index(name)]:
            raise InputError(message)


def _check_ranges(
    ranges: ColumnRanges,
    scoped_markers: Sequence[markers.MissingMarker],
    plan: ReadPlan,
    display_name: str,
) -> None:
    """Raise InputError if `ranges` shows a negative probability or an undeclared missing code."""
    is_negative = ranges.minimum < 0
    if plan.classes and is_negative.any():
        raise InputError(
            f"{format_names(compress(plan.predictors, is_negative))} of {display_name} holds "
            "numbers below 0, which are no probabilities. Turn logits into probabilities first."
        )
    # A model checks for codes itself, together with the ranges that it was fitted on.
    if not plan.is_for_model:
        markers.reject_undeclared_sentinels(
            ranges.find_outlying_codes(), plan.predictors, scoped_markers, display_name
        )
