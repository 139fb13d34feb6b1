"""Samples rows for evaluation, and represents their uncertain labels as weighted random draws.

Shapes use n sampled rows and D = OUTCOME_DRAW_COUNT draws. Along an axis of length 1 + D, index 0
is the expectation and the rest are the draws.
"""

from dataclasses import dataclass

import numpy as np

from suel.arrays import Floats, Ints
from suel.uncertainty.intervals import create_seeded_rng

OUTCOME_DRAW_COUNT = 200
# Metrics use at most this many rows of each class, and as many unlabelled rows.
MAX_SAMPLE_ROWS = 5_000
# Added to denominators that may be 0.
DIVISION_GUARD = 1e-12


@dataclass(frozen=True)
class OutcomeDraws:
    """Holds the numbers of positive and negative table rows that each sampled row represents.

    Attributes:
        positives: (1 + D, n) the expected number of positives, then D random draws of it.
        negatives: (1 + D, n) the same for negatives.
        interval_scale: Factor on the width of any interval that is computed from the draws.
    """

    positives: Floats
    negatives: Floats
    interval_scale: float = 1.0

    @classmethod
    def from_probabilities(
        cls, probabilities: Floats, row_weights: Floats, concentration: Floats | float = 1.0
    ) -> OutcomeDraws:
        """Draw gamma-distributed outcomes. For known labels, this is the Bayesian bootstrap.

        Args:
            probabilities: (n,) or (1 + D, n) probability that each row is positive.
            row_weights: (n,) number of table rows that each row represents.
            concentration: (n,) or scalar number of observed labels that a probability is worth.
        """
        rng = create_seeded_rng()
        probabilities = np.broadcast_to(probabilities, (1 + OUTCOME_DRAW_COUNT, len(row_weights)))
        positives = probabilities * concentration
        negatives = (1 - probabilities) * concentration
        positives[1:] = rng.standard_gamma(positives[1:])
        negatives[1:] = rng.standard_gamma(negatives[1:])
        scale = row_weights / concentration
        return cls(positives * scale, negatives * scale)

    def drop_draws(self) -> OutcomeDraws:
        """Return outcomes of shape (1, n), with the expectation and none of the random draws."""
        return OutcomeDraws(self.positives[:1], self.negatives[:1])

    def accumulate_by_score(self, scores: Floats) -> tuple[Floats, Floats, Floats]:
        """Count the true and false positives with each distinct value of `scores` (n,) as cutoff.

        Returns:
            The T distinct scores (T,) in descending order, then the positives and the negatives
            (1 + D, T) that score at or above each.
        """
        order = np.argsort(-scores)
        tie_ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        true_positives = np.cumsum(self.positives[:, order], axis=1)[:, tie_ends]
        false_positives = np.cumsum(self.negatives[:, order], axis=1)[:, tie_ends]
        return scores[order][tie_ends], true_positives, false_positives

    def compute_aucs(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return the ROC-AUC and the average precision of `scores` (n,), each (1 + D,)."""
        _, true_positives, false_positives = self.accumulate_by_score(scores)
        positive_steps = np.diff(true_positives, prepend=0)
        negative_steps = np.diff(false_positives, prepend=0)
        positive_total = true_positives[:, -1]
        negative_total = false_positives[:, -1]

        concordant_pairs = (negative_steps * (true_positives - positive_steps / 2)).sum(1)
        roc_auc = concordant_pairs / (positive_total * negative_total + DIVISION_GUARD)
        flagged_counts = true_positives + false_positives + DIVISION_GUARD
        precision_sum = (positive_steps * true_positives / flagged_counts).sum(1)
        return roc_auc, precision_sum / (positive_total + DIVISION_GUARD)

    def compute_expected_auc(self, scores: Floats) -> float:
        """Return the ROC-AUC of `scores` (n,) under the expected outcomes, ignoring the draws."""
        roc_auc, _ = self.drop_draws().compute_aucs(scores)
        return float(roc_auc[0])


def sample_evaluation_rows(labels: Floats) -> tuple[Ints, Floats]:
    """Take a weighted sample of up to MAX_SAMPLE_ROWS each of negative, positive and NaN `labels`.

    Returns:
        The sorted indices of all labelled rows and of the sampled unlabelled rows, and the number
        of table rows that each represents. That is 0 for a labelled row outside the sample.
    """
    labelled_indices = np.flatnonzero(labels == labels)
    labelled_weights = np.zeros(len(labelled_indices))
    for label in (0, 1):
        class_indices = np.flatnonzero(labels[labelled_indices] == label)
        sampled_indices = class_indices
        if len(class_indices) > MAX_SAMPLE_ROWS:
            sampled_indices = create_seeded_rng().permutation(class_indices)[:MAX_SAMPLE_ROWS]
        labelled_weights[sampled_indices] = len(class_indices) / max(len(sampled_indices), 1)

    # Sample one unlabelled row from each of equal strata, which needs no array of all their
    # indices. `ranks` count unlabelled rows only, so add the labelled rows that precede each.
    unlabelled_count = len(labels) - len(labelled_indices)
    sample_size = min(unlabelled_count, MAX_SAMPLE_ROWS)
    stratum_edges = np.arange(sample_size + 1) * unlabelled_count // max(sample_size, 1)
    offsets = create_seeded_rng().random(sample_size) * np.diff(stratum_edges)
    ranks = stratum_edges[:-1] + offsets.astype(np.int64)
    preceding_unlabelled_counts = labelled_indices - np.arange(len(labelled_indices))
    unlabelled_indices = ranks + preceding_unlabelled_counts.searchsorted(ranks, side="right")
    unlabelled_weights = np.full(sample_size, unlabelled_count / max(sample_size, 1))

    indices = np.r_[labelled_indices, unlabelled_indices]
    order = np.argsort(indices)
    return indices[order], np.r_[labelled_weights, unlabelled_weights][order]
