"""The variables of binary.html, including its plots."""

from base64 import b64encode
from math import ceil
from typing import Any

import numpy as np

from suel.arrays import Floats
from suel.binary.model import Model
from suel.binary.summary import DIRECTION_LABELS
from suel.evaluation import BinaryEvaluation
from suel.formatting import escape_control_characters
from suel.methods.latent.groups import compute_quartet_similarity
from suel.report import figures
from suel.statistics.moments import MIN_OVERLAP
from suel.statistics.ranking_metrics import compute_ranking_metrics

MAX_SCREE_COMPONENTS = 30
# The narrowest color scale of the quartet heat map, so that noise does not look like structure.
MIN_QUARTET_COLOR_LIMIT = 0.05
# The fewest labelled rows for which each class gets its own histogram.
MIN_ROWS_FOR_CLASS_HISTOGRAMS = 200
# More rows do not change a histogram visibly, so a longer table is sampled at a fixed stride.
MAX_HISTOGRAM_ROWS = 1_000_000


def build_binary_context(
    model: Model, scores: Floats | None, labels: Floats | None, evaluation: BinaryEvaluation | None
) -> dict[str, Any]:
    """Return the template variables for the verdict, ranking and plots of a binary `model`.

    `scores` and `labels` have shape (N,). With an `evaluation`, its verdict and performance
    replace the model's.
    """
    summary = model.build_summary()
    intervals = {row.predictor: summary.get_reliability_interval(row) for row in summary.ranking}
    return {
        "diagnostics": model.diagnostics,
        "headline": summary.headline,
        "verdict": (evaluation or summary).verdict,
        "performance": (evaluation or model).performance,
        "ranking": summary.ranking,
        "reliability_intervals": intervals,
        "direction_labels": DIRECTION_LABELS,
        "max_weight": max(map(abs, model.weights.values())) or 1.0,
        **_build_structure_context(model),
        "score_histogram": _plot_score_distribution(scores, labels),
        "label_results": _build_label_context(scores, labels, evaluation),
    }


def _build_structure_context(model: Model) -> dict[str, Any]:
    """Return the correlation heat map, quartet heat map and scree plot of `model`.

    Predictors are sorted by group, and those with a negative reliability are negated.
    """
    ranking = model.ranking()
    best_rank_by_group = {row.group: row.rank for row in reversed(ranking)}
    ranking.sort(key=lambda row: (best_rank_by_group[row.group], row.rank))
    names = [row.predictor for row in ranking]
    groups = np.array([row.group for row in ranking])
    predictor_count = len(names)

    index_by_name = {name: index for index, name in enumerate(model.weights)}
    indices = [index_by_name[name] for name in names]
    signs = np.array([-1 if model.reliability[name] < 0 else 1 for name in names])
    correlation = model.correlation[np.ix_(indices, indices)] * np.outer(signs, signs)
    is_unmeasured = model.counts[np.ix_(indices, indices)] < MIN_OVERLAP

    # Use the mean over quartets, so that the scale does not grow with the number of predictors.
    quartet_count = max(1, (predictor_count - 2) * (predictor_count - 3))
    similarity = compute_quartet_similarity(correlation) / quartet_count
    color_limit = max(float(np.quantile(np.abs(similarity), 0.99)), MIN_QUARTET_COLOR_LIMIT)
    similarity[is_unmeasured | np.eye(predictor_count, dtype=bool)] = np.nan

    eigenvalues = np.linalg.eigvalsh(correlation)[::-1][:MAX_SCREE_COMPONENTS]
    # The upper edge of the Marchenko–Pastur distribution.
    noise_eigenvalue = (1 + np.sqrt(predictor_count / max(1, model.rows))) ** 2
    correlation[is_unmeasured] = np.nan
    return {
        "heat_map_names": list(map(escape_control_characters, names)),
        "correlation_plot": figures.plot_heat_map(correlation, names, groups, 1),
        "correlation_attributes": _encode_lower_triangle(correlation),
        "quartet_plot": figures.plot_heat_map(similarity, names, groups, color_limit),
        "quartet_attributes": _encode_lower_triangle(similarity),
        "scree_plot": figures.plot_scree(eigenvalues, noise_eigenvalue),
    }


def _encode_lower_triangle(matrix: Floats) -> dict[str, Any]:
    """Return the HTML attributes from which page.js reads any cell of a symmetric `matrix`.

    "data-cells" is the lower triangle as base64 int8, one byte per cell so that a million cells
    fit in the page. 127 represents the value "data-limit", and -128 represents NaN.
    """
    values = matrix[np.tril_indices(len(matrix))]
    max_magnitude = float(np.nanmax(np.abs(values), initial=1e-9))
    quantized = np.nan_to_num(np.rint(127 * values / max_magnitude), nan=-128).astype(np.int8)
    return {"data-cells": b64encode(quantized.tobytes()).decode(), "data-limit": max_magnitude}


def _plot_score_distribution(scores: Floats | None, labels: Floats | None) -> str | None:
    """Return an SVG histogram of `scores`, per class given enough `labels`, or None if empty."""
    if scores is None or np.isnan(scores).all():
        return None
    if labels is not None:
        is_complete = ~np.isnan(scores) & ~np.isnan(labels)
        has_enough_labels = is_complete.sum() >= MIN_ROWS_FOR_CLASS_HISTOGRAMS
        if has_enough_labels and 0 < labels[is_complete].mean() < 1:
            return figures.plot_score_histogram(scores[is_complete], labels[is_complete])
    sample = scores[:: ceil(len(scores) / MAX_HISTOGRAM_ROWS)]
    return figures.plot_score_histogram(sample[~np.isnan(sample)], None)


def _build_label_context(
    scores: Floats | None, labels: Floats | None, evaluation: BinaryEvaluation | None
) -> dict[str, Any] | None:
    """Return the metrics and the ROC, precision-recall and decile plots of `scores` on `labels`.

    An `evaluation` adds the curves of the average and the best predictor. Return None unless
    there are scores, and labels of both classes.
    """
    if scores is None or labels is None or len(np.unique(labels[~np.isnan(labels)])) < 2:
        return None
    metrics = compute_ranking_metrics(scores, labels)
    prevalence = float(np.nanmean(labels))
    metrics_by_name = {"combined score": metrics}
    if evaluation:
        metrics_by_name["average"] = evaluation.methods["average"]
        metrics_by_name["best predictor"] = evaluation.best
    roc = {name: entry.roc for name, entry in metrics_by_name.items()}
    prc = {name: entry.precision_recall for name, entry in metrics_by_name.items()}
    return {
        "row_count": int((~np.isnan(labels)).sum()),
        "prevalence": prevalence,
        "metrics": metrics,
        "roc_plot": figures.plot_curves(roc, "false positive rate", "true positive rate", (0, 1)),
        "prc_plot": figures.plot_curves(prc, "recall", "precision", (prevalence, prevalence)),
        "decile_plot": figures.plot_deciles(np.array(metrics.enrichment) * prevalence, prevalence),
    }
