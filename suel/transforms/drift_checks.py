"""The checks that compare each column of a new batch with the fit: scale, missing rate, agreement.

A batch may be a selected subset, such as a list of known cases. So a column counts as broken only
if no subset of the fitted rows would look like it, or if the other columns do not move with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.statistics.moments import Moments
from suel.tables.ranges import ColumnRanges
from suel.transforms.drift_statistics import (
    ERROR_SURPRISAL,
    LARGE_MEAN_SHIFT,
    MIN_CORRELATION_ROWS,
    SIGNIFICANT_STANDARD_ERRORS,
    WARNING_SURPRISAL,
    compute_count_surprisal,
    compute_mean_surprisal,
    is_correlation_reversed,
    is_shift_shared,
)
from suel.transforms.transform import Transform

# At least this fraction of valid values may lie more than half a range outside the fitted range.
MIN_OUTLIER_RATE = 0.005
# A standard deviation of z below this means that a column has almost stopped varying.
COLLAPSED_STD = 0.05
# Added to denominators to avoid division by zero.
TINY = 1e-12


@dataclass(frozen=True)
class DriftReference:
    """Holds the statistics of M fitted columns against which new rows are checked.

    Attributes:
        transform: The fitted transform.
        ranges: The approximate range of each column's raw scores.
        correlation: (M, M) fitted correlation matrix.
        counts: (M, M) number of rows behind each correlation.
        row_count: The number of fitted rows.
        signs: (M,) sign of each column's weight. A column with sign 0 is never reported.
        noise_std: The correlation noise of a private row split, otherwise 0. Its scales may be
            inaccurate and miss part of the tails.
    """

    transform: Transform
    ranges: ColumnRanges
    correlation: Floats
    counts: Ints
    row_count: int
    signs: Floats
    noise_std: float = 0.0

    @property
    def present_counts(self) -> Ints:
        """Return the (M,) number of fitted rows in which each column was present."""
        return np.diag(self.counts)


class BatchSums(NamedTuple):
    """Holds (M,) column sums of a new batch. The counts are of raw scores."""

    present_counts: Floats
    outlier_counts: Floats
    clipped_z_sums: Floats
    z_sums: Floats
    z_square_sums: Floats


class CheckResult(NamedTuple):
    """Holds the (M,) mask of the columns that fail a check, its message, and its severity.

    `description` completes the sentence "The scores of <names> …".
    """

    column_mask: Bools
    description: str
    is_broken: bool


def check_scale(
    reference: DriftReference, moments: Moments, sums: BatchSums
) -> Iterator[CheckResult]:
    """Yield the columns of a batch with too many outliers, a collapsed spread or a shifted mean.

    `moments` and `sums` describe the batch, after the transform of `reference`.
    """
    present_counts, outlier_counts = sums.present_counts, sums.outlier_counts
    z_counts = np.maximum(np.diag(moments.counts), 1)
    mean = sums.z_sums / z_counts
    std = np.sqrt(np.maximum(sums.z_square_sums / z_counts - mean**2, 0))
    mean_surprisal = compute_mean_surprisal(mean, present_counts)
    is_mean_improbable = mean_surprisal > ERROR_SURPRISAL

    noise_outlier_rate = np.clip(2 * reference.noise_std, 1e-4, 0.9)
    outlier_rate = np.maximum(2 / (reference.present_counts + 3), noise_outlier_rate)
    lenient_rate = np.maximum(outlier_rate, MIN_OUTLIER_RATE)
    is_out_of_range = (outlier_counts > 4 * MIN_OUTLIER_RATE * present_counts) & (
        compute_count_surprisal(outlier_counts, present_counts, lenient_rate) > ERROR_SURPRISAL
    )
    is_mostly_outliers = outlier_counts > present_counts / 2
    has_excess_outliers = is_mostly_outliers | (
        compute_count_surprisal(outlier_counts, present_counts, outlier_rate) > WARNING_SURPRISAL
    )

    ranges, transform = reference.ranges, reference.transform
    min_z, max_z = transform.standardise_block(np.array([ranges.minimum, ranges.maximum]))
    has_normal_tails = (min_z < -1.5) & (min_z > -6) & (max_z > 1.5) & (max_z < 6)
    is_bell_shaped = has_normal_tails & (present_counts >= 20)
    is_vote = np.array([column.curve == "vote" for column in transform.columns])
    is_continuous = (ranges.is_continuous | (ranges.capped_count == 0)) & ~is_vote
    is_collapsed = (std < COLLAPSED_STD) & (present_counts > 2)
    # A whole batch may share one value, as the variants of a gene share its score. So a constant is
    # suspect only outside the fitted range, or as a raw 0 in many rows of a continuous column.
    z_of_zero = transform.standardise_block(np.zeros((1, len(mean))))[0]
    is_mean_in_range = (mean >= min_z - 1e-6) & (mean <= max_z + 1e-6) & (ranges.capped_count > 0)
    is_all_zero = is_continuous & np.isclose(mean, z_of_zero) & (present_counts >= 100)
    is_suspect = ~is_mean_in_range | np.where(std < 1e-6, is_all_zero, is_continuous)
    is_rescaled = is_collapsed & (is_mean_improbable | is_bell_shaped) & ~is_vote & is_suspect

    # The unaffected columns show how far the selection of the batch has moved every mean.
    is_control = ~is_out_of_range & ~is_collapsed & (present_counts > 0) & (reference.signs != 0)
    control_means = (mean * reference.signs)[is_control]
    common_shift = np.median(control_means) if len(control_means) else 0.0
    is_unexplained = ~is_shift_shared(common_shift * reference.signs, mean) | (
        np.abs(mean) < COLLAPSED_STD
    )
    has_large_shift = is_mean_improbable & (np.abs(mean) > LARGE_MEAN_SHIFT)
    is_shifted = is_continuous & has_large_shift & (len(control_means) > 2)

    is_exact = not reference.noise_std
    wrong_units = "are far off the fitted scale, as if in other units"
    yield CheckResult(
        is_out_of_range & (is_mostly_outliers | is_exact), wrong_units, is_broken=True
    )
    yield CheckResult((is_rescaled | is_shifted) & is_unexplained, wrong_units, is_broken=is_exact)
    yield CheckResult(
        has_excess_outliers,
        "are partly far off the fitted scale, as if in other units",
        is_broken=False,
    )
    yield CheckResult(
        is_collapsed & (mean_surprisal > WARNING_SURPRISAL) & is_unexplained,
        "hardly vary",
        is_broken=False,
    )
    yield CheckResult(
        is_mean_improbable & (np.abs(mean) > 1),
        "have a very different mean from the fitted ones",
        is_broken=False,
    )


def check_missing_rate(
    reference: DriftReference, moments: Moments, has_missing_code: Bools | bool
) -> Iterator[CheckResult]:
    """Yield the columns of a batch that are all missing, or missing far more often than in the fit.

    `moments` describes the batch. A column for which the user declared a missing-value code, as
    marked in `has_missing_code` (M,), is never reported as broken.
    """
    row_count = moments.row_count
    # These are counted in z, where a vote column's abstention is not missing.
    missing_counts = row_count - np.diag(moments.counts)
    fitted_rate = 1 - reference.present_counts / (reference.row_count + 1)
    surprisal = compute_count_surprisal(missing_counts, row_count, fitted_rate.clip(0.05, 0.999))
    is_empty = (missing_counts == row_count) & (row_count >= 20)
    is_unexpected = (fitted_rate < 0.5) & (surprisal > ERROR_SURPRISAL)
    yield CheckResult(
        is_empty & is_unexpected & ~np.array(has_missing_code),
        "are all missing, which they seldom were in the fit",
        is_broken=True,
    )
    yield CheckResult(
        (surprisal > WARNING_SURPRISAL) & (missing_counts > row_count * (fitted_rate + 0.25)),
        "are missing far more often than in the fit",
        is_broken=False,
    )


def check_agreement(
    reference: DriftReference, moments: Moments, clipped_z_sums: Floats
) -> Iterator[CheckResult]:
    """Yield the columns of a batch whose correlation with the others has reversed or dropped.

    Each column is correlated with the sum of the others, weighted by its fitted correlations with
    them. `moments` and `clipped_z_sums` (M,) describe the batch's clipped z.
    """
    if moments.row_count < MIN_CORRELATION_ROWS:
        return
    present_counts = np.maximum(np.diag(moments.counts), 1)
    mean = clipped_z_sums / present_counts
    covariance = moments.products / np.maximum(moments.counts, 1) - np.outer(mean, mean)
    std = np.sqrt(np.maximum(np.diag(covariance), 0))
    is_varying = std > COLLAPSED_STD
    correlation = covariance / np.maximum(np.outer(std, std), COLLAPSED_STD**2)
    # Both the new and the fitted correlation have sampling error.
    pair_counts = 1 / (1 / np.maximum(moments.counts, 1) + 1 / np.maximum(reference.counts, 1))
    is_significant = reference.correlation**2 * reference.counts > 9
    is_testable = is_significant & (pair_counts >= MIN_CORRELATION_ROWS / 2)
    pair_weights = reference.correlation * is_testable * np.outer(is_varying, is_varying)
    np.fill_diagonal(pair_weights, 0)
    # Rare votes and long tails reduce the effective number of rows, by the inverse of the kurtosis.
    fourth_power_sums = np.maximum(moments.higher_power_sums[1], TINY)
    inverse_kurtosis = np.diag(moments.products) ** 2 / fourth_power_sums / present_counts

    def correlate_with_weighted_sum(
        weights: Floats, signs: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Correlate each column, times `signs` (M,), with the others summed by `weights` (M, M).

        Return three (M,) arrays: the observed and expected correlations, and effective row counts.
        """
        squares = weights**2
        square_sums = squares.sum(1)
        # Correlations from different rows may be inconsistent, and make this variance too small.
        variance = ((weights @ reference.correlation) * weights).sum(1)
        sum_std = np.sqrt(np.maximum(variance, square_sums + TINY))
        observed = signs * ((weights * correlation) @ signs) / sum_std
        expected = np.minimum(square_sums / sum_std, 1)
        mean_pair_count = (squares * pair_counts).sum(1) / np.maximum(square_sums, TINY)
        return observed, expected, mean_pair_count * np.minimum(3 * inverse_kurtosis, 1)

    # Noise may hide the fitted correlations, but not the signs of the weights.
    if reference.noise_std:
        yield CheckResult(
            _find_opposed_columns(correlation, reference.signs, is_varying, present_counts),
            "run against the other predictors, as if reversed",
            is_broken=False,
        )

    positive_signs = np.ones(len(mean))
    partition = _partition_by_sign(pair_weights * correlation)
    is_reversed = np.zeros(len(mean), bool)
    if (partition < 0).any():
        cross_weights = pair_weights * (partition != partition[:, np.newaxis])
        observed, expected, row_counts = correlate_with_weighted_sum(cross_weights, positive_signs)
        # The minority is reported, or both parts if they are of equal size.
        is_minority = (partition < 0) | (partition.sum() == 0)
        is_reversed = is_correlation_reversed(observed, expected, row_counts) & is_minority
    signs = partition if is_reversed.any() else positive_signs
    observed, expected, row_counts = correlate_with_weighted_sum(pair_weights, signs)
    is_tested = expected > 0.05
    if not is_tested.any():
        return

    # Selecting rows by their scores weakens, or even reverses, all the correlations alike.
    retained_fraction = np.median(observed[is_tested] / expected[is_tested])
    oriented_mean = mean * reference.signs * np.where(is_reversed, -1, 1)
    is_selected_batch = abs(np.median(oriented_mean[is_tested])) > 0.4
    yield CheckResult(
        is_reversed,
        "run the other way than in the fit",
        is_broken=bool(retained_fraction > 0.5 and not is_selected_batch),
    )
    has_dropped = (expected - observed) * np.sqrt(row_counts) > SIGNIFICANT_STANDARD_ERRORS
    is_shuffled = (observed < expected / 6) & (np.abs(std - 1) < 0.2) & (retained_fraction > 0.6)
    yield CheckResult(
        has_dropped & is_shuffled,
        "no longer agree with the other predictors, as if their rows were out of line",
        is_broken=True,
    )
    yield CheckResult(
        has_dropped & (observed < expected / 2),
        "agree much less with the others than in the fit",
        is_broken=False,
    )


def _find_opposed_columns(
    correlation: Floats, signs: Floats, is_varying: Bools, present_counts: Ints
) -> Bools:
    """Return an (M,) mask of the columns whose mean correlation with the rest is clearly negative.

    `correlation` (M, M) is first oriented by the weights' `signs` (M,). Only the columns in
    `is_varying` (M,) take part, and `present_counts` (M,) sets the standard errors.
    """
    oriented = correlation * np.outer(signs * is_varying, signs * is_varying)
    mean_correlation = (oriented.sum(1) - np.diag(oriented)) / max(is_varying.sum() - 1, 1)
    z_scores = mean_correlation * np.sqrt(present_counts)
    is_opposed: Bools = (mean_correlation < -0.1) & (z_scores < -SIGNIFICANT_STANDARD_ERRORS / 2)
    return is_opposed


def _partition_by_sign(consistency: Floats) -> Floats:
    """Return (M,) labels of ±1 that split the columns into two consistent sets, the larger as +1.

    `consistency` (M, M) is positive where a pair's correlation has kept its fitted sign.
    """
    anchor = np.abs(consistency).sum(1).argmax()
    signs = np.where(consistency[anchor] < 0, -1.0, 1.0)
    for _ in range(2):
        for index in range(len(signs)):
            signs[index] = -1 if consistency[index] @ signs < 0 else 1
    oriented: Floats = signs if signs.sum() >= 0 else -signs
    return oriented
