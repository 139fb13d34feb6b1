"""Builds the queries on a binary study's labels, with their sensitivities and budgets.

The row in which two neighbouring tables differ may change its scores, and its label at each of the
`site_count` sites that have one for it. docs/sensitivities.md derives the sensitivities.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import erf, sqrt

import numpy as np

from suel.arrays import Floats, Ints
from suel.dp.quantization import (
    FIXED_POINT_SCALE,
    MAX_CLIP_BOUND,
    quantize_and_clip,
    select_clip_bound,
)
from suel.statistics.moments import ClassMeanDifference
from suel.statistics.queries import Query, ScoreBlock
from suel.supervision.score_bins import SCORE_BIN_EDGES

SCORE_BIN_COUNT = len(SCORE_BIN_EDGES) + 1
# Fractions of the labels' own ρ. The class mean difference gets the rest, including the score
# bins' fraction if they are not queried.
LABEL_COUNT_BUDGET_FRACTION = 0.1
SCORE_BIN_BUDGET_FRACTION = 0.15
# The integer weight of a row of the minority class. The majority class's is proportionally less.
MINORITY_CLASS_WEIGHT = 256
# Labels are used only if the minority count is this multiple of the noise in it.
MIN_CLASS_SIGNAL_TO_NOISE = 2.0
# Score bins are queried only if it exceeds this multiple of the noise in their sum.
MIN_BINNED_SIGNAL_TO_NOISE = 7.0

# Returns the standard deviation of the noise in each cell of a query's result, or 0 if it is exact.
type NoiseStdFunction = Callable[[Query], float]

# Templates. They get a computation, a sensitivity and a budget where they are used.
LABELLED_ROWS = Query(
    "labelled rows",
    "the number of labelled rows that hold each predictor",
    ScoreBlock.raise_not_implemented,
    is_integer=True,
    audience="All participants",
    uses_labels=True,
)
LABEL_COUNTS = Query(
    "label counts",
    "the numbers of positive and of negative labels",
    ScoreBlock.raise_not_implemented,
    is_integer=True,
    uses_labels=True,
)
CLASS_MEAN_DIFFERENCE = Query(
    "contrast",
    "each standardised column's mean among the positives less that among the negatives",
    ScoreBlock.raise_not_implemented,
    is_integer=True,
    uses_labels=True,
)
SCORE_BIN_COUNTS = Query(
    "bands",
    "the numbers of positives and of negatives in each band of the score",
    ScoreBlock.raise_not_implemented,
    is_integer=True,
    audience="All participants",
    uses_labels=True,
)


def build_label_count_query(site_count: int) -> Query:
    """Return the query for the numbers (2,) of negative and positive labels, in the last column.

    `site_count` is the number of sites that may each have a label for the same row.
    """
    return replace(
        LABEL_COUNTS,
        compute_contribution=lambda block: (block.values[:, -1:] == [0, 1]).sum(0),
        sensitivity=sqrt(2) * site_count,
        budget_fraction=LABEL_COUNT_BUDGET_FRACTION,
    )


def build_score_bin_query() -> Query:
    """Return the query for the numbers (2, bins) of negatives and positives in each score bin.

    Its blocks have two columns: the ensemble score and the label.
    """

    def count_labels_by_bin(block: ScoreBlock) -> Ints:
        """Return the counts (2, bins) by label and score bin, skipping rows with any NaN."""
        scores, labels = block.values[~np.isnan(block.values).any(1)].T
        bin_indices = SCORE_BIN_EDGES.searchsorted(scores)
        cell_indices = labels.astype(np.int64) * SCORE_BIN_COUNT + bin_indices
        return np.bincount(cell_indices, minlength=2 * SCORE_BIN_COUNT).reshape(2, -1)

    return replace(
        SCORE_BIN_COUNTS,
        compute_contribution=count_labels_by_bin,
        sensitivity=sqrt(2),
        budget_fraction=SCORE_BIN_BUDGET_FRACTION,
    )


@dataclass(frozen=True)
class LabelWeights:
    """Encodes the difference of the class means of z as one integer sum Σ t q, and decodes it.

    t is a row's weight by its label, and q is its quantized, clipped z.

    Attributes:
        negative_count: The released, possibly noisy, number of negative labels.
        positive_count: The same for positive labels.
        column_count: M, the number of predictors in the study.
        site_count: The number of sites that may each have a label for the same row.
        uses_score_bins: Whether part of the labels' ρ is reserved for the score bin query.
        clip_bound: The bound on a row's mean square of z.
    """

    negative_count: int
    positive_count: int
    column_count: int
    site_count: int
    uses_score_bins: bool = False
    clip_bound: int = 1

    @classmethod
    def from_label_counts(
        cls,
        label_counts: Ints,
        column_count: int,
        site_count: int,
        get_noise_std: NoiseStdFunction,
        *,
        allow_score_bins: bool,
    ) -> LabelWeights:
        """Return the weights for the released `label_counts` (2,) of negatives and positives.

        The clip bound is selected for the noise that `get_noise_std` reports. Score bins are used
        if `allow_score_bins` is set and the minority class is large enough for that noise.
        """
        negative_count, positive_count = np.maximum(label_counts, 0).tolist()
        weights = cls(negative_count, positive_count, column_count, site_count)
        if allow_score_bins:
            bin_noise_std = get_noise_std(build_score_bin_query())
            min_count = MIN_BINNED_SIGNAL_TO_NOISE * bin_noise_std * sqrt(SCORE_BIN_COUNT)
            weights = replace(weights, uses_score_bins=weights.minority_count > min_count)
        noise_std = get_noise_std(weights.mean_difference_query) / weights._sum_scale
        clip_bound = select_clip_bound(noise_std) if noise_std else MAX_CLIP_BOUND
        return replace(weights, clip_bound=clip_bound)

    @property
    def minority_count(self) -> int:
        """Return the number of labels in the smaller class."""
        return min(self.negative_count, self.positive_count)

    @property
    def mean_difference_query(self) -> Query:
        """Return the query for Σ t q (M,), over blocks of z with the label as the last column."""

        def compute_weighted_sum(block: ScoreBlock) -> Ints:
            """Return the sum (M,) of the quantized rows of `block`, weighted by their labels."""
            row_weights = self.compute_row_weights(block.values[:, -1])
            weighted_sum = row_weights @ self.quantize_scores(block.values[:, :-1])
            integer_sum: Ints = np.rint(weighted_sum).astype(np.int64)
            return integer_sum

        max_weight = MINORITY_CLASS_WEIGHT * self.site_count
        max_row_norm = max_weight * FIXED_POINT_SCALE * sqrt(self.clip_bound * self.column_count)
        budget_fraction = 1 - LABEL_COUNT_BUDGET_FRACTION
        if self.uses_score_bins:
            budget_fraction -= SCORE_BIN_BUDGET_FRACTION
        return replace(
            CLASS_MEAN_DIFFERENCE,
            compute_contribution=compute_weighted_sum,
            sensitivity=2 * max_row_norm,
            budget_fraction=budget_fraction,
            max_row_contribution=max_row_norm,
        )

    def compute_row_weights(self, labels: Floats) -> Floats:
        """Return an integer-valued weight t for each of `labels`: > 0 for 1, < 0 for 0, 0 for NaN.

        Up to rounding, the two classes' weights have equal and opposite totals.
        """
        class_counts = np.maximum([self.negative_count, self.positive_count], 1)
        class_weights = np.rint(MINORITY_CLASS_WEIGHT * self.minority_count / class_counts)
        negative_weights = np.where(labels == 0, -class_weights[0], 0.0)
        row_weights: Floats = np.where(labels == 1, class_weights[1], negative_weights)
        return row_weights

    def quantize_scores(self, z: Floats) -> Floats:
        """Return `z` (rows, columns) in fixed point and clipped to `clip_bound`, with 0 for NaN."""
        _, zero_filled_z = ScoreBlock(z).split_missing()
        return quantize_and_clip(zero_filled_z, self.clip_bound)

    def decode_mean_difference(self, weighted_sum: Ints, noise_std: float) -> ClassMeanDifference:
        """Convert the query's result `weighted_sum` (M,), and its `noise_std`, to units of z.

        The result is corrected for the expected attenuation by clipping.
        """
        # Clipping keeps all of a difference if the scores are uncorrelated, and the fraction
        # erf(√(clip_bound / 2)) if they are identical. Weight those cases 2 to 1.
        scale = self._sum_scale * (2 + erf(sqrt(self.clip_bound / 2))) / 3
        return ClassMeanDifference(
            self.positive_count, self.negative_count, weighted_sum / scale, noise_std / scale
        )

    @property
    def _sum_scale(self) -> int:
        """Return the ratio of Σ t q to the difference of the class means of z, without clipping."""
        return FIXED_POINT_SCALE * MINORITY_CLASS_WEIGHT * max(self.minority_count, 1)
