"""Evaluating every method and predictor against labels that no fit uses."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from suel.api import (
    add_labels_to_table,
    build_fit_options,
    compute_transform_and_moments,
    fit_binary_model,
)
from suel.arrays import Floats
from suel.binary.model import Model
from suel.constants import METHODS, Clustering, Method, TransformKind
from suel.display import DisplayTable
from suel.formatting import format_count, format_names, truncate_name
from suel.inputs import prepare_table
from suel.methods.options import FitOptions
from suel.multiclass.evaluation import MulticlassEvaluation, evaluate_multiclass
from suel.statistics.ranking_metrics import (
    RankingMetrics,
    compute_ranking_metrics,
    require_both_classes,
)
from suel.tables.table import Table
from suel.uncertainty.outcomes import OutcomeDraws, sample_evaluation_rows
from suel.uncertainty.performance import PerformanceEstimate, summarize_performance
from suel.uncertainty.verdict import Verdict, build_verdict_from_labels

BEST_PREDICTOR_NOTE = (
    "No method saw the labels. The best predictor and its direction were chosen with them."
)
MORE_LABELS_ADVICE = "Label more rows, drawn at random."
SELECTION_BIAS_NOTE = (
    "That is of the labelled rows alone. If they were picked by their scores, as `suel suggest` "
    "picks them, it misleads: use `suel fit --labels`, which allows for that."
)
PERFORMANCE_BASIS = "the labelled rows, whose labels the fit never saw"
# Keys of BinaryEvaluation.intervals that are not method names.
BEST_PREDICTOR_KEY = "best predictor"
SINGLE_PREDICTOR_KEY = "as given"


@dataclass(frozen=True)
class BinaryEvaluation:
    """The metrics of every method and predictor on the same labelled rows.

    Attributes:
        row_count: Number of labelled rows.
        positive_count: Number of them that are labelled 1.
        methods: Metrics by method name. A table of one column has the single key "as given".
        models: The fitted model of each method. No fit used a label.
        predictors: Metrics of each predictor alone, in the direction that the labels favor.
        best_predictor: The predictor with the highest ROC-AUC, which takes labels to select.
        intervals: For each method and the "best predictor": 90% intervals, thresholds, and the
            paired differences from the average and the best predictor.
        unlabelled_count: Number of rows that were left out because they have no label.
    """

    row_count: int
    positive_count: int
    methods: Mapping[str, RankingMetrics]
    models: Mapping[str, Model]
    predictors: Mapping[str, RankingMetrics]
    best_predictor: str
    intervals: Mapping[str, PerformanceEstimate]
    unlabelled_count: int

    @property
    def best(self) -> RankingMetrics:
        """The metrics of `best_predictor`."""
        return self.predictors[self.best_predictor]

    @property
    def performance(self) -> PerformanceEstimate:
        """The metrics and intervals of the method "auto", or else of the first method."""
        return self.intervals["auto" if "auto" in self.methods else next(iter(self.methods))]

    @property
    def verdict(self) -> Verdict:
        """The graded assessment of `performance`, with a caveat if some rows have no label."""
        verdict = build_verdict_from_labels(self.performance, [], MORE_LABELS_ADVICE)
        if self.unlabelled_count:
            return replace(verdict, next_step=f"{SELECTION_BIAS_NOTE} {verdict.next_step}")
        return verdict

    @property
    def direction_note(self) -> str:
        """A sentence that names the predictors that the method "average" negates."""
        negated = [name for name, weight in self.models["average"].weights.items() if weight < 0]
        exception = ""
        if negated:
            exception = f", except {format_names(negated)}, which it turns round as declared"
        return f"The average takes a higher score to mean yes in every predictor{exception}."

    def to_csv_rows(self) -> list[dict[str, Any]]:
        """Return the rows of evaluation.csv: the methods, then the predictors, each by ROC-AUC."""
        rows = []
        for kind, metrics_by_name in (("method", self.methods), ("predictor", self.predictors)):
            for name, metrics in sorted(metrics_by_name.items(), key=lambda item: -item[1].roc_auc):
                row: dict[str, Any] = {"name": name, "kind": kind}
                row |= {"roc_auc": metrics.roc_auc, "prc_auc": metrics.prc_auc}
                for decile, enrichment in enumerate(metrics.enrichment, 1):
                    row[f"decile_{decile}"] = enrichment
                estimate = self.intervals.get(name) if kind == "method" else None
                rows.append(row | _get_interval_columns(estimate))
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable object that --json prints."""
        return {
            "rows": self.row_count,
            "positives": self.positive_count,
            "methods": _select_json_metrics(self.methods),
            "predictors": _select_json_metrics(self.predictors),
            "best_predictor": self.best_predictor,
            "intervals": {name: asdict(estimate) for name, estimate in self.intervals.items()},
            "verdict": self.verdict.grade,
        }

    def to_display_table(self) -> DisplayTable:
        """Return a table of the metrics of each method and the best predictor, with the verdict."""
        best_name = truncate_name(self.best_predictor, 32)
        rows = {name: (self.methods[name], self.intervals[name]) for name in self.methods}
        rows[f"{BEST_PREDICTOR_KEY}: {best_name}"] = self.best, self.intervals[BEST_PREDICTOR_KEY]
        notes = []
        if len(self.predictors) == 1:
            rows = {best_name: next(iter(rows.values()))}
        else:
            notes.append(BEST_PREDICTOR_NOTE)
            if "average" in self.models:
                notes.append(self.direction_note)
        all_metrics, estimates = zip(*rows.values(), strict=True)
        format_interval = "{:.3f} to {:.3f}".format
        columns = {
            "method": list(rows),
            "ROC-AUC": [f"{metrics.roc_auc:.3f}" for metrics in all_metrics],
            "90% interval": [format_interval(*estimate.roc_auc_interval) for estimate in estimates],
            "PRC-AUC": [f"{metrics.prc_auc:.3f}" for metrics in all_metrics],
            "its interval": [format_interval(*estimate.prc_auc_interval) for estimate in estimates],
            "top tenth": [f"{metrics.enrichment[0]:.1f}x" for metrics in all_metrics],
        }
        verdict = self.verdict
        notes.append(f"{verdict.headline} {verdict.next_step}")
        baselines = self.performance.versus
        notes += [entry.text for entry in verdict.findings if entry.topic.lower() in baselines]
        labelled_rows = format_count(self.row_count, "labelled row")
        title = f"{labelled_rows}, {self.positive_count:,} of them positive"
        return DisplayTable(title, columns, notes)


def _get_interval_columns(estimate: PerformanceEstimate | None) -> dict[str, float | None]:
    """Return the four interval columns of evaluation.csv, which are None without an `estimate`."""
    headers = ("roc_low", "roc_high", "prc_low", "prc_high")
    if not estimate:
        return dict.fromkeys(headers)
    bounds = (*estimate.roc_auc_interval, *estimate.prc_auc_interval)
    return dict(zip(headers, bounds, strict=True))


def _select_json_metrics(metrics_by_name: Mapping[str, RankingMetrics]) -> dict[str, Any]:
    """Return the ROC-AUC, PRC-AUC and decile enrichment of each entry, without its curves."""
    keys = ("roc_auc", "prc_auc", "enrichment")
    return {
        name: {key: getattr(metrics, key) for key in keys}
        for name, metrics in metrics_by_name.items()
    }


def evaluate(
    table: Any,
    labels: Any,
    *,
    methods: Sequence[Method] = tuple(METHODS),
    directions: Mapping[str, int] | None = None,
    sources: Mapping[str, str] | None = None,
    groups: Mapping[str, str | int] | int | None = None,
    prevalence: float | None = None,
    transform: TransformKind = "standard",
    clustering: Clustering = "hierarchical",
) -> BinaryEvaluation | MulticlassEvaluation:
    """Fit each of `methods` on all rows without labels, then evaluate it on the labelled rows.

    The other arguments are those of `suel.fit`. A table of one column is evaluated without a fit.
    """
    score_table = prepare_table(table)
    if labels is None or labels is not score_table.labels:
        score_table = add_labels_to_table(score_table, labels)
    options = build_fit_options(
        score_table,
        directions=directions,
        sources=sources,
        groups=groups,
        prevalence=prevalence,
        clustering=clustering,
    )
    if score_table.classes:
        return evaluate_multiclass(score_table, options)
    return _evaluate_binary(score_table, options, methods, transform)


def _evaluate_binary(
    table: Table, options: FitOptions, methods: Sequence[Method], transform_kind: TransformKind
) -> BinaryEvaluation:
    """Fit each of `methods` to a labelled binary `table` without its labels, and evaluate them."""
    names = table.names
    transform, moments = compute_transform_and_moments(table, transform_kind, options)
    assert table.labels is not None
    is_labelled = ~np.isnan(table.labels)
    labels = require_both_classes(table.labels[is_labelled])
    z_blocks = table.filter_rows(is_labelled).iter_mapped_blocks(transform.standardise_block)
    z = np.concatenate(list(z_blocks))

    models: dict[str, Model] = {
        method: fit_binary_model(table, transform, moments, replace(options, method=method))
        for method in methods
        if len(names) > 1
    }
    scores = {name: model.compute_partial_scores(names, z) for name, model in models.items()}
    if not models:
        direction = options.directions.get(names[0]) or 1
        scores[SINGLE_PREDICTOR_KEY] = np.nan_to_num(z[:, 0]) * direction
    method_metrics = {name: compute_ranking_metrics(scores[name], labels) for name in scores}

    signs = {}
    predictor_metrics = {}
    for name, column in zip(names, z.T, strict=True):
        signs[name], predictor_metrics[name] = _evaluate_in_best_direction(column, labels)
    best_predictor = max(sorted(names), key=lambda name: predictor_metrics[name].roc_auc)
    best_z = np.nan_to_num(z[:, names.index(best_predictor)])
    scores[BEST_PREDICTOR_KEY] = signs[best_predictor] * best_z

    baselines = [key for key in ("average", BEST_PREDICTOR_KEY) if key in scores and len(names) > 1]
    metrics = method_metrics | {BEST_PREDICTOR_KEY: predictor_metrics[best_predictor]}
    return BinaryEvaluation(
        row_count=len(labels),
        positive_count=int(labels.sum()),
        methods=method_metrics,
        models=models,
        predictors=predictor_metrics,
        best_predictor=best_predictor,
        intervals=_compute_intervals(scores, metrics, baselines, labels),
        unlabelled_count=len(is_labelled) - len(labels),
    )


def _evaluate_in_best_direction(scores: Floats, labels: Floats) -> tuple[int, RankingMetrics]:
    """Return the sign, 1 or -1, that gives `scores` a ROC-AUC of at least 0.5, and the metrics."""
    metrics = compute_ranking_metrics(scores, labels)
    if metrics.roc_auc >= 0.5:
        return 1, metrics
    return -1, compute_ranking_metrics(-scores, labels)


def _compute_intervals(
    scores: Mapping[str, Floats],
    metrics: Mapping[str, RankingMetrics],
    baselines: list[str],
    labels: Floats,
) -> dict[str, PerformanceEstimate]:
    """Return the Bayesian bootstrap intervals of each entry of `scores`.

    A long table's intervals come from a sample of its rows, and are shifted to the exact values.

    Args:
        scores: (N,) scores of each method.
        metrics: Exact metrics of each method on all N rows.
        baselines: Keys of `scores` with which every other entry gets a paired comparison.
        labels: (N,) labels of 1 or 0.
    """
    row_indices, row_weights = sample_evaluation_rows(labels)
    is_sampled = row_weights > 0
    row_indices = row_indices[is_sampled]
    row_weights = row_weights[is_sampled]
    draws = OutcomeDraws.from_probabilities(labels[row_indices], row_weights)
    draws = replace(draws, interval_scale=float(row_weights.min() ** -0.5))
    label_counts = PerformanceEstimate(
        labels=len(labels), positives=int(labels.sum()), basis=PERFORMANCE_BASIS
    )
    aucs = {}
    for name, values in scores.items():
        # Element 0 is the sample's own value, and the others are bootstrap draws.
        roc, prc = draws.compute_aucs(values[row_indices])
        aucs[name] = roc - roc[0] + metrics[name].roc_auc, prc - prc[0] + metrics[name].prc_auc
    estimates = {}
    for name, values in scores.items():
        baseline_aucs = {baseline: aucs[baseline][0] for baseline in baselines if baseline != name}
        estimates[name] = summarize_performance(
            draws, values[row_indices], aucs[name], baseline_aucs, label_counts
        )
    return estimates
