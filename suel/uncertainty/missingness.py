"""Detects predictors whose scores are not missing at random."""

import numpy as np

from suel.arrays import Bools, Floats
from suel.tables.block_operations import fill_nan_with_zero
from suel.tables.table import Table

# The rows with and without a score must differ in their mean on the other predictors by this many
# standard deviations, and by this many standard errors.
MIN_EFFECT_SIZE = 0.3
MIN_Z_SCORE = 5.0


def find_informative_missingness(z_table: Table, weights: Floats) -> Bools:
    """Return a mask (M,) of the columns whose missingness predicts the other columns' scores.

    For each column of `z_table`, a two-sample test compares the rows with and without a score on
    the mean of the other columns, weighted by `weights` (M,). Each sample needs over 5% of the
    rows. `Diagnostics.telling_gaps` reports the columns by name.
    """

    def compute_power_sums(block: Floats) -> Floats:
        """Return Σ s⁰, Σ s¹ and Σ s² (3, 2, M) over the rows with, then without, each column.

        s is the row's weighted mean of the other columns. Rows that have no other are skipped.
        """
        present_mask = block == block
        contributions = fill_nan_with_zero(block) * weights
        present_weights = present_mask * np.abs(weights)
        other_sums = contributions.sum(1, keepdims=True) - contributions
        other_weights = present_weights.sum(1, keepdims=True) - present_weights
        has_others = other_weights > 1e-9
        other_means = other_sums / np.maximum(other_weights, 1e-9)
        powers = [has_others, has_others * other_means, has_others * other_means**2]
        masks = (present_mask, ~present_mask)
        return np.array([[(power * mask).sum(0) for mask in masks] for power in powers], np.float64)

    row_counts, sums, square_sums = z_table.sum_blocks(compute_power_sums)
    total_counts = np.maximum(row_counts.sum(0), 1)
    means = sums / np.maximum(row_counts, 1)
    variance = square_sums.sum(0) / total_counts - (sums.sum(0) / total_counts) ** 2
    standard_deviation = np.sqrt(np.maximum(variance, 1e-12))
    effect_size = np.abs(means[0] - means[1]) / standard_deviation

    has_enough_rows = row_counts.min(0) > total_counts / 20
    is_significant = effect_size**2 * row_counts.prod(0) / total_counts > MIN_Z_SCORE**2
    informative_mask: Bools = has_enough_rows & (effect_size > MIN_EFFECT_SIZE) & is_significant
    return informative_mask
