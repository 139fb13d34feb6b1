"""Estimates a score's performance metrics, with intervals, from `OutcomeDraws`.

The dataclasses' field names are model.json keys. An array of shape (1 + D,) holds a metric's
expectation, then its value in each of D draws.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from suel.arrays import Floats
from suel.uncertainty.intervals import compute_central_intervals
from suel.uncertainty.outcomes import DIVISION_GUARD, OutcomeDraws

# Not a `type` statement: model.json is validated against these annotations at run time.
Interval = tuple[float, float]

# With fewer labels of either class, the metrics would only reflect the prior.
MIN_LABELS_PER_CLASS = 5
# Metrics are reported at the thresholds that flag these fractions of the rows as positive.
FLAGGED_FRACTIONS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# The predicted probabilities that separate the calibration bins.
CALIBRATION_BIN_EDGES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class AucDifference:
    """Holds the score's ROC-AUC minus a baseline's on the same rows, and its 90% interval."""

    roc_auc: float
    interval: Interval


@dataclass(frozen=True)
class ThresholdMetrics:
    """Holds the metrics of predicting positive at or above `score`.

    `flagged` is the fraction of rows that are predicted positive.
    """

    score: float
    flagged: float
    sensitivity: float
    specificity: float
    positive_predictive_value: float
    negative_predictive_value: float


@dataclass(frozen=True)
class CalibrationBin:
    """Summarizes the labelled rows in one range of predicted probability.

    Attributes:
        predicted: Their mean predicted probability.
        observed: The fraction of them that are positive.
        rows: Their number.
    """

    predicted: float
    observed: float
    rows: int


@dataclass(frozen=True, kw_only=True)
class PerformanceEstimate:
    """Holds a score's performance on rows like the table's, as estimated from labels.

    Attributes:
        labels: The number of labelled rows.
        positives: The number of those that are positive.
        basis: User text that says how the metrics were estimated.
        roc_auc: Area under the ROC curve, with the 90% interval `roc_auc_interval`.
        prc_auc: Average precision, with the 90% interval `prc_auc_interval`.
        versus: The difference in ROC-AUC from the "average", the "best predictor" and the score
            "without labels".
        best_predictor: The predictor that does best on these labels, so its AUC is biased upward.
        thresholds: Metrics at a range of thresholds, from the highest.
        calibration: Predicted against observed rates of positives.
        optimism: In a study, the fraction of the labelled rows' ROC-AUC above 0.5 that is due to
            overfitting. The metrics are already corrected for it.
        withheld: A user message on why there are no metrics. The intervals are then (0, 1).
    """

    labels: int
    positives: int
    basis: str = ""
    roc_auc: float | None = None
    roc_auc_interval: Interval = (0.0, 1.0)
    prc_auc: float | None = None
    prc_auc_interval: Interval = (0.0, 1.0)
    versus: Mapping[str, AucDifference] = field(default_factory=dict)
    best_predictor: str | None = None
    thresholds: tuple[ThresholdMetrics, ...] = ()
    calibration: tuple[CalibrationBin, ...] = ()
    optimism: float = 0.0
    withheld: str | None = None


def estimate_performance(
    outcomes: OutcomeDraws,
    scores: Floats,
    baseline_scores: Mapping[str, Floats],
    template: PerformanceEstimate,
) -> PerformanceEstimate:
    """Return a copy of `template` with the AUCs, intervals and threshold metrics of `scores`.

    Args:
        outcomes: The expected and drawn labels of n rows.
        scores: (n,) the scores to evaluate.
        baseline_scores: (n,) scores by name, whose ROC-AUC is compared with that of `scores`.
        template: Supplies the label counts, and the fields that are not computed here.
    """
    baseline_aucs = {
        name: outcomes.compute_aucs(baseline)[0] for name, baseline in baseline_scores.items()
    }
    aucs = outcomes.compute_aucs(scores)
    return summarize_performance(outcomes, scores, aucs, baseline_aucs, template)


def summarize_performance(
    outcomes: OutcomeDraws,
    scores: Floats,
    aucs: tuple[Floats, Floats],
    baseline_aucs: Mapping[str, Floats],
    template: PerformanceEstimate,
) -> PerformanceEstimate:
    """Return a copy of `template` with estimates and intervals from precomputed AUC draws.

    With too few labels of either class, the result has a `withheld` message and no metrics.

    Args:
        outcomes: The expected and drawn labels of n rows.
        scores: (n,) the scores, for the threshold metrics.
        aucs: Their ROC-AUC and average precision, each (1 + D,).
        baseline_aucs: (1 + D,) ROC-AUC by baseline name. If empty, `template.versus` is kept.
        template: Supplies the label counts, and the fields that are not computed here.
    """
    if withheld_estimate := withhold_if_too_few_labels(template):
        return withheld_estimate
    roc_auc, prc_auc = aucs
    differences = {}
    for name, baseline_auc in baseline_aucs.items():
        gain = roc_auc - baseline_auc
        gain_interval = compute_metric_interval(gain, outcomes.interval_scale, lower_bound=-1)
        differences[name] = AucDifference(float(gain[0]), gain_interval)
    return replace(
        template,
        roc_auc=float(roc_auc[0]),
        roc_auc_interval=compute_metric_interval(roc_auc, outcomes.interval_scale),
        prc_auc=float(prc_auc[0]),
        prc_auc_interval=compute_metric_interval(prc_auc, outcomes.interval_scale),
        versus=differences or template.versus,
        thresholds=_compute_threshold_metrics(outcomes, scores),
    )


def withhold_if_too_few_labels(performance: PerformanceEstimate) -> PerformanceEstimate | None:
    """Return None if `performance` counts at least MIN_LABELS_PER_CLASS labels of each class.

    Otherwise return an estimate with only the label counts and a `withheld` message.
    """
    positive_count = performance.positives
    negative_count = performance.labels - positive_count
    if min(positive_count, negative_count) >= MIN_LABELS_PER_CLASS:
        return None
    reason = (
        f"The score cannot be judged on {positive_count:,} positive and {negative_count:,} "
        f"negative labels. It takes {MIN_LABELS_PER_CLASS} of each."
    )
    return PerformanceEstimate(labels=performance.labels, positives=positive_count, withheld=reason)


def compute_metric_interval(
    values: Floats, interval_scale: float = 1.0, lower_bound: float = 0.0
) -> Interval:
    """Return the 90% interval of a metric whose expectation and draws are `values` (1 + D,).

    The interval is widened about the expectation by the factor `interval_scale`, then clipped to
    [`lower_bound`, 1].
    """
    expectation = values[0]
    endpoints = compute_central_intervals(values[np.newaxis, 1:], values[:1])[0]
    scaled_endpoints = expectation + interval_scale * (endpoints - expectation)
    lower, upper = scaled_endpoints.clip(lower_bound, 1).tolist()
    return lower, upper


def compute_calibration_bins(
    probabilities: Floats, positive_counts: Floats, negative_counts: Floats
) -> tuple[CalibrationBin, ...]:
    """Return the predicted and observed rates of positives in each non-empty probability bin.

    Each of the predicted `probabilities` (n,) applies to `positive_counts` (n,) positive and
    `negative_counts` (n,) negative labelled rows.
    """
    bin_indices = np.searchsorted(CALIBRATION_BIN_EDGES, probabilities)
    row_counts = positive_counts + negative_counts
    bin_sizes = np.bincount(bin_indices, row_counts).tolist()
    predicted_counts = np.bincount(bin_indices, probabilities * row_counts).tolist()
    observed_counts = np.bincount(bin_indices, positive_counts).tolist()
    bins = zip(bin_sizes, predicted_counts, observed_counts, strict=True)
    return tuple(
        CalibrationBin(predicted / row_count, observed / row_count, round(row_count))
        for row_count, predicted, observed in bins
        if row_count >= 1
    )


def _compute_threshold_metrics(
    outcomes: OutcomeDraws, scores: Floats
) -> tuple[ThresholdMetrics, ...]:
    """Return the expected metrics at the cutoffs of `scores` (n,) that flag FLAGGED_FRACTIONS.

    Duplicate cutoffs are dropped, and so is one that flags every row.
    """
    expected = outcomes.drop_draws()
    thresholds, (true_positives,), (false_positives,) = expected.accumulate_by_score(scores)
    positive_total = true_positives[-1]
    negative_total = false_positives[-1]
    false_negatives = positive_total - true_positives
    true_negatives = negative_total - false_positives

    flagged = (true_positives + false_positives) / (positive_total + negative_total)
    sensitivity = true_positives / positive_total
    specificity = true_negatives / negative_total
    positive_predictive = true_positives / (true_positives + false_positives + DIVISION_GUARD)
    negative_predictive = true_negatives / (true_negatives + false_negatives + DIVISION_GUARD)
    metrics = np.column_stack(
        [thresholds, flagged, sensitivity, specificity, positive_predictive, negative_predictive]
    )

    indices = np.unique(flagged.searchsorted(FLAGGED_FRACTIONS))
    indices = indices[flagged[indices] < 1 - 1e-9]
    return tuple(ThresholdMetrics(*row) for row in metrics[indices].tolist())
