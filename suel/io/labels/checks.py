"""Check aligned labels against the scores, for misalignment and for leakage."""

from dataclasses import replace
from math import ceil

import numpy as np

from suel.arrays import Floats, Ints
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns import data_dependence, leakage
from suel.io.columns.patterns import format_shell_option
from suel.io.columns.roles import DETERMINES_LABEL
from suel.io.columns.values import standardize_ranks
from suel.io.columns.warnings import iter_leakage_warnings
from suel.tables.class_columns import build_class_column_names
from suel.tables.table import Table

SAMPLE_CELLS = 1 << 18
MIN_SAMPLE_ROWS = 500
# An alternative alignment is preferred if its mean chi-squared statistic exceeds both
# MIN_CHI_SQUARED (p <= 0.005) and MIN_CHI_SQUARED_RATIO times that of the current alignment.
MIN_CHI_SQUARED = 8
MIN_CHI_SQUARED_RATIO = 3


def check_alignment(
    table: Table, alternative_rows: Ints, values: Floats, alternative_key: str, remedy: str
) -> None:
    """Raise InputError if the labels correlate far better with the scores in another alignment.

    Args:
        table: The table with its labels in the current alignment.
        alternative_rows: The row index of each label in the alternative alignment. If any is out of
            range, that alignment is impossible, and nothing is checked.
        values: The label codes, with NaN for an unknown label.
        alternative_key: What the alternative alignment matches by, for the error message.
        remedy: The last sentence of the error message.
    """
    assert table.labels is not None
    is_known = ~np.isnan(values)
    alternative_rows, values = alternative_rows[is_known], values[is_known]
    if (
        not len(alternative_rows)
        or alternative_rows.min() < 0
        or alternative_rows.max() >= len(table.labels)
    ):
        return
    if (table.labels[alternative_rows] == values).all():
        return
    current_statistic = _measure_association(table, *_find_known_labels(table.labels))
    alternative_statistic = _measure_association(table, alternative_rows, values)
    if alternative_statistic > max(MIN_CHI_SQUARED, MIN_CHI_SQUARED_RATIO * current_statistic):
        if table.provenance.pandas_index is not None:
            current_key = "its index"
        elif table.ids:
            current_key = f"the column {format_names(table.provenance.id_columns)}"
        else:
            current_key = "row numbers from 0"
        raise InputError(
            f"The labels hardly follow the scores when they are matched to the table by "
            f"{current_key}, but do if they go by {alternative_key}. {remedy}"
        )


def exclude_label_leaks(table: Table) -> Table:
    """Return `table` without the predictors that reproduce its labels exactly, with warnings.

    Predictors that the user named are kept. An array keeps all its columns, and only gets the
    warnings. A table without labels is returned unchanged.

    Raises:
        InputError: If there are too few labels to distinguish a leak from a very good predictor.
    """
    declared_names = table.provenance.declared_columns
    if (
        table.labels is None
        or len(table.predictor_names) < 3
        or declared_names.issuperset(table.names)
    ):
        return table
    if (
        table.sparse_matrix is not None
        and table.sparse_matrix.shape[1] > SAMPLE_CELLS // MIN_SAMPLE_ROWS
    ):
        return table  # In crowdsourced data, each worker has too few sampled rows to test.
    scores, labels = _sample_rows(table, *_find_known_labels(table.labels))
    warnings: list[str] = []
    if table.classes:
        class_scores = scores.reshape(len(scores), len(table.predictor_names), len(table.classes))
        answers = np.where(class_scores.any(2), class_scores.argmax(2), np.nan)
        columns = dict(zip(table.predictor_names, answers.T, strict=True))
        p_values = leakage.find_class_label_leaks(columns, labels)
    else:
        columns = dict(zip(table.names, scores.T, strict=True))
        p_values = leakage.find_label_leaks(columns, labels)
    suspects = [
        name
        for name, p_value in p_values.items()
        if p_value < leakage.SUSPECT_P_VALUE and name not in declared_names
    ]
    is_array = table.load_sample is not None
    if is_array and suspects:
        warnings.append(
            f"{format_names(suspects)} reproduces the labels exactly, unlike the other predictors. "
            "Remove the column if the labels were derived from it, or it from them."
        )
    elif ambiguous := [name for name in suspects if p_values[name] >= leakage.LEAK_P_VALUE]:
        raise InputError(
            f"{format_names(ambiguous)} reproduces the labels exactly, unlike the other "
            f"predictors. Add {format_shell_option('--exclude', ambiguous)} if the labels were "
            "derived from it, or it from them. If it is a predictor, name it in --higher, --lower "
            "or --columns."
        )
    elif suspects:
        table = _exclude_predictors(table, suspects)
    if not table.classes:
        warnings += iter_leakage_warnings(columns, {"label": labels}, {*declared_names, *suspects})
    return replace(table, warnings=tuple(dict.fromkeys([*table.warnings, *warnings])))


def _exclude_predictors(table: Table, leaks: list[str]) -> Table:
    """Return `table` without the predictors `leaks`, recording the reason and adding a warning."""
    kept_predictors = [name for name in table.predictor_names if name not in leaks]
    obsolete_advice = format_shell_option("--exclude", leaks)
    dependencies = (*table.provenance.data_dependencies, *data_dependence.describe_roles(leaks))
    kept_columns = (
        build_class_column_names(kept_predictors, table.classes)
        if table.classes
        else kept_predictors
    )
    return replace(
        table.select_columns(kept_columns),
        directions={
            name: sign for name, sign in table.directions.items() if name in kept_predictors
        },
        absent=tuple(name for name in table.absent if name in kept_predictors),
        provenance=replace(
            table.provenance,
            set_aside={**table.set_aside, **dict.fromkeys(leaks, DETERMINES_LABEL)},
            data_dependencies=dependencies,
        ),
        warnings=(
            *(warning for warning in table.warnings if not warning.endswith(f"{obsolete_advice}.")),
            f"{format_names(leaks)} was set aside, since it reproduces the labels exactly. If it "
            "is a predictor, name it in --higher, --lower or --columns.",
        ),
    )


def _find_known_labels(labels: Floats) -> tuple[Ints, Floats]:
    """Return the indices and the values of the `labels` that are not NaN."""
    row_indices = np.flatnonzero(labels == labels)
    return row_indices, labels[row_indices]


def _sample_rows(table: Table, row_indices: Ints, labels: Floats) -> tuple[Floats, Floats]:
    """Return the scores (n, columns) and labels (n,) of a stratified sample of labelled rows.

    `labels` belong to the `row_indices` of `table`. Each class is sampled at an even stride.
    """
    classes = np.unique(labels)
    max_rows_per_class = (
        max(MIN_SAMPLE_ROWS, SAMPLE_CELLS // len(table.names)) // max(len(classes), 1) + 1
    )
    indices_by_class = (np.flatnonzero(labels == label) for label in classes)
    strided = [indices[:: ceil(len(indices) / max_rows_per_class)] for indices in indices_by_class]
    sample_indices = np.concatenate([np.empty(0, np.int64), *strided])
    return table.take_rows(row_indices[sample_indices]), labels[sample_indices]


def _measure_association(table: Table, row_indices: Ints, labels: Floats) -> float:
    """Return the mean chi-squared statistic between the predictors and `labels` at `row_indices`.

    The statistic is n r², where r is the rank correlation with the majority class indicator over a
    sample of n rows.
    """
    scores, labels = _sample_rows(table, row_indices, labels)
    if not len(labels):
        return 0.0
    majority_class = np.bincount(labels.astype(int)).argmax()
    label_ranks = standardize_ranks(1.0 * (labels == majority_class))
    ranks = np.array([standardize_ranks(column) for column in scores.T])
    present_counts = np.maximum((ranks != 0).sum(1), 1)
    statistics = (ranks @ label_ranks) ** 2 / present_counts
    # A multiclass predictor has a column per class, and only one need correlate with the majority.
    return float(statistics.reshape(len(table.predictor_names), -1).max(1).mean())
