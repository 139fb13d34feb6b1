"""Detect label leakage: predictors that determine the label, such as its source measurement.

A column that reproduces the labels may be a leak, or an excellent predictor that had luck. Its
p-value is the probability that an excellent predictor would make no error on the same rows.
"""

from statistics import NormalDist

import numpy as np

from suel.arrays import Floats
from suel.io.columns.roles import Columns
from suel.io.columns.values import count_levels

# Below the first p-value a column is treated as a leak. Below the second, the user must decide.
LEAK_P_VALUE = 0.015
SUSPECT_P_VALUE = 0.15
# An excellent binary predictor separates the class means by this many standard deviations, which
# is a ROC-AUC of 0.99, or by the margin more than the median other predictor does.
EXCELLENT_SEPARATION = 3.29
SEPARATION_MARGIN = 1.5
# An excellent multiclass predictor has at most this error rate, and this fraction of the median's.
EXCELLENT_ERROR_RATE = 0.05
ERROR_RATE_FRACTION = 0.25
# The fraction of rows that rounding may leave tied at a threshold.
MAX_TIED_FRACTION = 0.02
MAX_COMPARED_COLUMNS = 50


def find_label_leaks(columns: Columns, labels: Floats) -> dict[str, float]:
    """Return the p-value of each of `columns` in which a threshold reproduces binary `labels`.

    `labels` has shape (rows,). The result is empty if at least half the columns reproduce the
    labels, as in an easy task.
    """
    leaks = [name for name, column in columns.items() if _has_exact_threshold(column, labels)]
    other_columns = [column for name, column in columns.items() if name not in leaks]
    if not leaks or len(other_columns) <= len(leaks):
        return {}
    compared_columns = other_columns[:MAX_COMPARED_COLUMNS]
    separations = [_estimate_separation(column, labels) for column in compared_columns]
    separation = max(EXCELLENT_SEPARATION, float(np.median(separations)) + SEPARATION_MARGIN)
    p_values = {}
    for name in leaks:
        present_labels = labels[~np.isnan(columns[name])]
        class_counts = int((present_labels == 0).sum()), int((present_labels == 1).sum())
        p_values[name] = _compute_no_overlap_probability(separation, *class_counts)
    return p_values


def find_class_label_leaks(answers: Columns, labels: Floats) -> dict[str, float]:
    """Return the p-value of each column of `answers` that equals `labels` wherever both exist.

    Both hold class indices of shape (rows,), with NaN for a missing value. The result is empty
    unless most columns make errors.
    """
    answer_counts = {name: (~np.isnan(column + labels)).sum() for name, column in answers.items()}
    error_rates = {
        name: 1 - (answers[name] == labels).sum() / count
        for name, count in answer_counts.items()
        if count
    }
    leaks = [name for name, rate in error_rates.items() if rate == 0]
    if 2 * len(leaks) >= len(error_rates):
        return {}
    median_rate = float(np.median([rate for rate in error_rates.values() if rate]))
    error_rate = min(EXCELLENT_ERROR_RATE, ERROR_RATE_FRACTION * median_rate)
    return {name: float((1 - error_rate) ** answer_counts[name]) for name in leaks}


def separates_classes(column: Floats, labels: Floats, max_error_fraction: float = 0.02) -> bool:
    """Return whether a threshold on `column` separates the two classes in `labels` (rows,).

    Each class needs at least 20 rows, of which `max_error_fraction` may be on the wrong side.
    """
    is_complete = np.isfinite(column) & ~np.isnan(labels)
    column, labels = column[is_complete], labels[is_complete]
    if count_levels(labels) != 2:
        return False
    is_positive = labels == labels.max()
    if min(is_positive.sum(), (~is_positive).sum()) < 20:
        return False
    positive_range, negative_range = (
        np.quantile(column[mask], [max_error_fraction, 1 - max_error_fraction])
        for mask in (is_positive, ~is_positive)
    )
    return bool(positive_range[0] > negative_range[1] or negative_range[0] > positive_range[1])


def _has_exact_threshold(column: Floats, labels: Floats) -> bool:
    """Return whether a threshold on `column`, in either direction, reproduces the binary `labels`.

    Up to MAX_TIED_FRACTION of the smaller class may be tied at the threshold.
    """
    is_present = ~np.isnan(column)
    positive = column[is_present & (labels == 1)]
    negative = column[is_present & (labels == 0)]
    if not (len(positive) and len(negative)):
        return False
    for upper, lower in ((positive, negative), (negative, positive)):
        if upper.min() >= lower.max():
            tied_count = min((upper == lower.max()).sum(), (lower == upper.min()).sum())
            return bool(tied_count <= MAX_TIED_FRACTION * min(len(upper), len(lower)))
    return False


def _estimate_separation(column: Floats, labels: Floats) -> float:
    """Return the distance between two unit normals with the ROC-AUC of `column` on `labels`.

    Either direction counts, and the result is 0 unless both classes have values.
    """
    is_present = ~np.isnan(column)
    positive = column[is_present & (labels == 1)]
    negative = np.sort(column[is_present & (labels == 0)])
    if not (len(positive) and len(negative)):
        return 0.0
    lower_counts = negative.searchsorted(positive) + negative.searchsorted(positive, "right")
    roc_auc = float(lower_counts.mean()) / (2 * len(negative))
    return abs(2**0.5 * NormalDist().inv_cdf(min(max(roc_auc, 1e-6), 1 - 1e-6)))


def _compute_no_overlap_probability(
    separation: float, negative_count: int, positive_count: int
) -> float:
    """Return the probability that all positives score above all negatives.

    The classes are unit normals whose means are `separation` apart.
    """
    thresholds = np.linspace(-6, 6, 241)
    below = np.array([NormalDist().cdf(threshold) for threshold in thresholds])
    above = np.array([NormalDist().cdf(separation - threshold) for threshold in thresholds])
    # The distribution of the highest negative, against the chance that every positive exceeds it.
    highest_negative_mass = np.diff(below**negative_count)
    exceeds = above**positive_count
    return float(highest_negative_mass @ (exceeds[:-1] + exceeds[1:]) / 2)
