"""Fitting a ClassModel, from a table or from the co-occurrence counts that a study pools."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from suel.arrays import Floats
from suel.binary.fitting import assign_group_numbers, fit_moments
from suel.constants import VERSION
from suel.errors import InputError
from suel.formatting import format_count, format_names
from suel.methods.options import FitOptions
from suel.multiclass.cooccurrence import CooccurrenceCounts
from suel.multiclass.estimation import (
    MulticlassEstimate,
    count_votes,
    estimate_from_cooccurrence,
    estimate_from_sparse_answers,
)
from suel.multiclass.model import ClassModel
from suel.multiclass.supervision import (
    MIN_LABELS,
    MulticlassPerformance,
    compute_stratum_weights,
    cross_validate_probabilities,
    update_coefficients,
)
from suel.statistics.moments import MIN_OVERLAP
from suel.tables.class_columns import Classes, to_sparse_answers
from suel.tables.table import Table
from suel.tables.threads import limit_blas_threads_if_small

# Above this many columns (predictors × classes), co-occurrence counts take too much memory.
MAX_PAIRWISE_COLUMNS = 3_000
# Above this many columns, row-wise EM is faster if the mean predictor answers under this fraction
# of the rows.
MIN_CROWD_COLUMNS = 1_000
MAX_CROWD_DENSITY = 0.1
# With more noise than this in the agreement of two predictors, the ranking is unreliable.
NOISE_WARNING_THRESHOLD = 0.15
ROW_COUNT_WARNING_THRESHOLD = 30


def fit_multiclass_table(table: Table, options: FitOptions) -> ClassModel:
    """Fit a model to the multiclass `table`, then update it with the table's labels, if any."""
    names = table.predictor_names
    check_multiclass_options(options, names)
    answers = to_sparse_answers(table) if len(table.names) > MIN_CROWD_COLUMNS else None
    if answers is not None and _is_crowd(answers, len(names), options):
        class_count = len(table.classes)
        answer_counts = answers.sum(0).reshape(-1, class_count).sum(1)
        estimate = estimate_from_sparse_answers(answers, class_count)
        row_count = answers.shape[0]
        model = _build_model(estimate, names, table.classes, row_count, answer_counts, options)
    else:
        counts = CooccurrenceCounts.from_table(table)
        model = fit_cooccurrence_counts(counts, table.classes, options)
    model = replace(
        model, reading=table.provenance.read_options, warnings=table.warnings + model.warnings
    )
    return model if table.labels is None else _update_with_labels(model, table, table.labels)


def _is_crowd(answers: Any, predictor_count: int, options: FitOptions) -> bool:
    """Return whether the sparse (N, M × K) `answers` call for row-wise instead of pairwise EM.

    Raise InputError if only row-wise EM is feasible, but `options` has groups or sources.
    """
    row_count, column_count = answers.shape
    needs_pairs = bool(options.groups or options.sources)
    if column_count > MAX_PAIRWISE_COLUMNS:
        if needs_pairs:
            raise InputError(
                "So many predictors and classes take no --groups or --sources. Drop them."
            )
        return True
    return not needs_pairs and bool(answers.nnz < MAX_CROWD_DENSITY * row_count * predictor_count)


def fit_cooccurrence_counts(
    counts: CooccurrenceCounts, classes: Classes, options: FitOptions
) -> ClassModel:
    """Fit a model of `classes` to co-occurrence `counts`. Local fits and studies both use it."""
    check_multiclass_options(options, counts.names)
    with limit_blas_threads_if_small(len(counts.names) * len(classes)):
        estimate = estimate_from_cooccurrence(counts, options)
        moments = counts.to_moments()
        has_variance = np.diag(counts.covariance) > 1e-3
        if len(classes) == 2 and moments.counts.min() >= MIN_OVERLAP and has_variance.all():
            binary_weights = fit_moments(moments, options).weights
            estimate = _apply_binary_weights(estimate, counts, binary_weights)
    answer_counts = np.diag(counts.overlap_counts)
    model = _build_model(estimate, counts.names, classes, counts.row_count, answer_counts, options)
    warnings = model.warnings
    if moments.noise > NOISE_WARNING_THRESHOLD:
        warnings += (
            f"The study's noise is ±{moments.noise:.2g} in each agreement, so the accuracies are "
            "rough. It needs more rows, fewer predictors or a larger --epsilon.",
        )
    return replace(model, correlation=moments.compute_correlation(), warnings=warnings)


def _apply_binary_weights(
    estimate: MulticlassEstimate, counts: CooccurrenceCounts, weights: Mapping[str, float]
) -> MulticlassEstimate:
    """Return a two-class `estimate` with coefficients proportional to a binary model's `weights`.

    The original coefficients determine only the overall scale and the mean of the log-odds.
    """
    # (M, 2) log-odds of the second class that each answer adds.
    log_odds = np.diff(estimate.coefficients)[:, :, 0]
    marginals = counts.answer_marginals
    slopes = np.array(list(weights.values())) / np.sqrt(np.diag(counts.covariance))
    slopes *= np.abs(np.diff(log_odds)).sum() / np.abs(slopes).sum()
    centered_log_odds = slopes[:, np.newaxis] * ([0, 1] - marginals[:, 1:])
    answer_counts = np.diag(counts.overlap_counts)
    mean_log_odds = np.vecdot(log_odds, marginals) @ answer_counts / counts.row_count
    return replace(
        estimate,
        coefficients=np.multiply.outer(centered_log_odds, [-0.5, 0.5]),
        intercepts=estimate.intercepts + np.r_[0, mean_log_odds],
    )


def check_multiclass_options(options: FitOptions, names: tuple[str, ...]) -> None:
    """Raise InputError if `options` are invalid or binary-only, or there are under 3 `names`."""
    options.validate_values(names)
    binary_only_options = {
        "--method": options.method != "auto",
        "--lower or --higher": options.directions,
        "--prevalence": options.prevalence,
    }
    for flag, is_given in binary_only_options.items():
        if is_given:
            raise InputError(f"{flag} is for yes/no scores, and these are classes. Drop it.")
    if len(names) < 3:
        raise InputError(
            f"Ranking without labels needs at least three predictors, and there are {len(names)}. "
            "Add more."
        )


def _build_model(
    estimate: MulticlassEstimate,
    names: tuple[str, ...],
    classes: Classes,
    row_count: int,
    answer_counts: Floats,
    options: FitOptions,
) -> ClassModel:
    """Return `estimate` as a ClassModel keyed by the predictors' `names`, with any warnings.

    Raise InputError if the (M,) `answer_counts` are all 0.
    """

    def key_by_name(values: Any) -> dict[str, Any]:
        """Return the M `values` as a dict keyed by predictor name."""
        return dict(zip(names, values, strict=True))

    if not answer_counts.any():
        raise InputError("The table holds no answers. Check the file and --classes.")
    warnings = []
    if empty_predictors := [n for n, count in key_by_name(answer_counts).items() if not count]:
        warnings.append(f"Weight 0 for {format_names(empty_predictors)}: no answers.")
    if row_count < ROW_COUNT_WARNING_THRESHOLD:
        rows = format_count(row_count, "row")
        warnings.append(f"There are only {rows}, so the accuracies and weights mean little.")
    return ClassModel(
        method=options.method,
        rows=row_count,
        classes=classes,
        shares=estimate.class_priors.tolist(),
        coefficients=key_by_name(estimate.coefficients),
        intercepts=estimate.intercepts.tolist(),
        accuracy=key_by_name(estimate.accuracy.tolist()),
        confusion=key_by_name(estimate.confusion_matrices),
        answered=key_by_name(np.rint(answer_counts).astype(int).tolist()),
        groups=assign_group_numbers(names, estimate.groups),
        sources={name: str(options.sources[name]) for name in names if name in options.sources},
        correlation=np.empty(0),
        warnings=tuple(warnings),
        version=VERSION,
    )


def _update_with_labels(model: ClassModel, table: Table, labels: Floats) -> ClassModel:
    """Return `model` refitted to the labelled rows of `table`, with cross-validated performance.

    `labels` has the class index of each row, or NaN. Performance needs MIN_LABELS answered rows.
    """
    labelled_indices = np.flatnonzero(~np.isnan(labels))
    answers = to_sparse_answers(table, ~np.isnan(labels))
    answered_rows = np.flatnonzero(answers.sum(1))
    if not len(answered_rows):
        return model
    answers = answers[answered_rows]
    true_classes = labels[labelled_indices[answered_rows]].astype(np.int64)
    coefficients = np.array(list(model.coefficients.values()))
    intercepts = np.array(model.intercepts)
    performance = None
    if len(true_classes) >= MIN_LABELS:
        (labelled_confidences,) = model.iter_confidences(replace(table, sparse_matrix=answers))
        row_weights = compute_stratum_weights(labelled_confidences, model.iter_confidences(table))
        performance = MulticlassPerformance.from_predictions(
            cross_validate_probabilities(coefficients, intercepts, answers, true_classes),
            count_votes(answers, len(model.classes)),
            true_classes,
            row_weights,
        )
    coefficients, intercepts = update_coefficients(coefficients, intercepts, answers, true_classes)
    return replace(
        model,
        coefficients=dict(zip(model.coefficients, coefficients, strict=True)),
        intercepts=intercepts.tolist(),
        performance=performance,
        labelled=labelled_indices,
    )
