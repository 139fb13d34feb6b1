"""ROC, precision-recall and enrichment metrics of a score against binary labels."""

from dataclasses import dataclass

import numpy as np

from suel.arrays import Floats
from suel.errors import InputError

# The largest number of points kept of each curve.
CURVE_POINTS = 400


@dataclass(frozen=True)
class RankingMetrics:
    """Holds the metrics of one score on the labelled rows. Tied rows share their positives evenly.

    Attributes:
        roc_auc: The probability that a positive row scores higher than a negative one.
        prc_auc: Average precision, which equals the prevalence for an uninformative score.
        decile_positives: The number of positives in each decile, highest scores first.
        enrichment: `decile_positives` divided by its expected value under a random ranking.
        roc: (points, 2) false and true positive rates, subsampled for plotting.
        precision_recall: (points, 2) recall and precision, at the same thresholds.
    """

    roc_auc: float
    prc_auc: float
    decile_positives: tuple[float, ...]
    enrichment: tuple[float, ...]
    roc: Floats
    precision_recall: Floats


def compute_ranking_metrics(scores: Floats, labels: Floats) -> RankingMetrics:
    """Compute ROC-AUC, average precision and decile enrichment on the rows that have a label.

    Args:
        scores: (N,) standardised scores. NaN counts as 0, the mean, so that all predictors are
            evaluated on the same rows.
        labels: (N,) 1, 0, or NaN for unknown.

    Raises:
        InputError: The known labels do not include both classes.
    """
    labels = np.asarray(labels, dtype=np.float64)
    is_labelled = ~np.isnan(labels)
    labels = require_both_classes(labels[is_labelled])
    scores = np.nan_to_num(np.asarray(scores)[is_labelled])
    row_count = len(labels)
    order = np.argsort(-scores)
    scores = scores[order]
    # The number of rows, and of positives among them, at or above each distinct score.
    predicted_positives = np.r_[0, np.flatnonzero(scores[1:] != scores[:-1]) + 1, row_count]
    true_positives = np.r_[0, np.cumsum(labels[order])][predicted_positives]
    positive_count = true_positives[-1]
    recall = true_positives / positive_count
    false_positive_rate = (predicted_positives - true_positives) / (row_count - positive_count)
    precision = true_positives[1:] / predicted_positives[1:]
    decile_edges = np.linspace(0, row_count, 11)
    decile_positives = np.diff(np.interp(decile_edges, predicted_positives, true_positives))
    # Points are evenly spaced along the length of the ROC curve, which preserves its steep start.
    path_lengths = np.linspace(0, 2, CURVE_POINTS)
    plotted = np.unique(np.searchsorted(recall + false_positive_rate, path_lengths))
    return RankingMetrics(
        roc_auc=float(np.trapezoid(recall, false_positive_rate)),
        prc_auc=float(np.diff(recall) @ precision),
        decile_positives=tuple(decile_positives.tolist()),
        enrichment=tuple((10 * decile_positives / positive_count).tolist()),
        roc=np.column_stack([false_positive_rate, recall])[plotted],
        precision_recall=np.column_stack([recall, np.r_[precision[0], precision]])[plotted],
    )


def require_both_classes(labels: Floats) -> Floats:
    """Return `labels` (N,) of 0 and 1 unchanged, or raise InputError unless both values occur."""
    if not 0 < labels.sum() < len(labels):
        if len(labels):
            reason = f"all {len(labels):,} labels are {labels[0]:g}"
        else:
            reason = "no row has a label"
        raise InputError(f"Scores cannot be judged, as {reason}. Label positive and negative rows.")
    return labels
