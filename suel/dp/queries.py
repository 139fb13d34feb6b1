"""Builds the queries on scores of a private binary study, with their sensitivities and budgets.

A sensitivity is the largest L2 distance between the results for two tables of M predictors that
differ by one changed, added or removed row. It must hold for any scores, bin edges and centers.
docs/sensitivities.md derives each one. q is a row of z after `quantize_and_clip`.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, sqrt

import numpy as np

from suel.arrays import Floats, Ints
from suel.dp.quantization import FIXED_POINT_SCALE, quantize_and_clip
from suel.statistics.moments import OVERLAPS, PRODUCTS
from suel.statistics.queries import Query, ScoreBlock

# Each query's fraction of a study's ρ. They sum to 1, with one refinement histogram per round.
MAGNITUDE_BUDGET_FRACTION = 0.19
REFINEMENT_ROUNDS = 3
REFINEMENT_BUDGET_FRACTION = 0.09
MEAN_BUDGET_FRACTION = 0.04
# The products get this too, if fewer than two columns have missing values.
OVERLAP_BUDGET_FRACTION = 0.06
PRODUCT_BUDGET_FRACTION = 0.44
# The sites' indicator columns raise the products' sensitivity, and so their noise, by this much.
INDICATOR_NOISE_FRACTION = 0.05

# Templates, which the functions below complete with a computation, a sensitivity and a budget.
HISTOGRAM = Query(
    "histograms",
    "each column's counts of rows, of gaps and of scores in ranges, which give its centre, scale "
    "and shape",
    ScoreBlock.raise_not_implemented,
    is_integer=True,
    audience="All participants",
)
MEANS = Query(
    "means",
    "each standardised column's count and sum",
    ScoreBlock.raise_not_implemented,
    is_integer=True,
    audience=None,
)


def build_histogram_query(
    column_edges: Sequence[Floats], column_count: int, budget_fraction: float
) -> Query:
    """Return the query for a histogram of each local column's raw scores.

    Its result is (3 + E, local columns): the row count, the missing count, then the counts below,
    between and from the E edges.

    Args:
        column_edges: (E,) bin edges for each local column.
        column_count: The number of columns in the study, which sets the sensitivity.
        budget_fraction: The query's fraction of the study's ρ.
    """
    # NaN sorts last, so the count below a final NaN edge is the count of present scores.
    search_edges = [np.r_[np.sort(edges), np.nan] for edges in column_edges]

    def count_scores_by_bin(block: ScoreBlock) -> Ints:
        """Return the row, missing and bin counts (3 + E, local columns) of `block`."""
        sorted_columns = np.array(block.values.T, order="C")
        sorted_columns.sort()
        pairs = zip(sorted_columns, search_edges, strict=True)
        cumulative_counts = np.array([column.searchsorted(edges) for column, edges in pairs]).T
        row_counts = np.full(len(sorted_columns), len(block.values))
        missing_counts = row_counts - cumulative_counts[-1]
        bin_counts = np.diff(cumulative_counts, axis=0, prepend=0)
        return np.vstack([row_counts, missing_counts, bin_counts])

    return replace(
        HISTOGRAM,
        compute_contribution=count_scores_by_bin,
        sensitivity=sqrt(2 * column_count),
        budget_fraction=budget_fraction,
    )


def build_mean_query(column_count: int, clip_bound: int) -> Query:
    """Return the query for each local column's count of scores and sum of clipped z.

    Its result is (2, local columns), with both rows multiplied by FIXED_POINT_SCALE. The study's
    `column_count` and `clip_bound`, the limit on a row's mean square, set the sensitivity.
    """

    def sum_clipped_scores(block: ScoreBlock) -> Ints:
        """Return the scaled counts of present scores and the column sums of q in `block`."""
        present_mask, z = block.split_missing()
        scaled_counts = FIXED_POINT_SCALE * present_mask.sum(0)
        return np.array([scaled_counts, quantize_and_clip(z, clip_bound).sum(0)], np.int64)

    return replace(
        MEANS,
        compute_contribution=sum_clipped_scores,
        sensitivity=FIXED_POINT_SCALE * sqrt(column_count * (1 + 4 * clip_bound)),
        budget_fraction=MEAN_BUDGET_FRACTION,
    )


def build_overlap_query(column_indices: Sequence[int]) -> Query:
    """Return the query that counts the rows with both scores, for each pair of `column_indices`.

    One row changes each count by at most 1. As in `build_product_query`, only the upper triangle is
    released, and the diagonal counts half toward the squared sensitivity.
    """
    return replace(
        OVERLAPS,
        columns=tuple(column_indices),
        sensitivity=len(column_indices) / sqrt(2),
        budget_fraction=OVERLAP_BUDGET_FRACTION,
    )


def build_product_query(
    column_count: int,
    clip_bound: int,
    budget_fraction: float,
    site_count: int = 0,
    scale: float = FIXED_POINT_SCALE,
) -> Query:
    """Return the query for Σ qqᵀ, the matrix of cross-products of the quantized, clipped rows.

    Two rows' outer products are at most √2 max ‖q‖² apart. Only the upper triangle is released,
    with twice the noise variance on its diagonal, so the sensitivity is max ‖q‖².

    Args:
        column_count: The number of columns in the study.
        clip_bound: The bound on a row's mean square of z.
        budget_fraction: The query's fraction of the study's ρ.
        site_count: If not 0, each of this many sites appends an indicator column for the rows that
            it holds. Products with it give every column's sum over that site's rows.
        scale: The fixed-point scale.
    """
    indicator_value = compute_indicator_value(column_count, clip_bound, site_count, scale)

    def quantize_block(block: ScoreBlock) -> Floats:
        """Return q for each row of `block`, followed by this site's indicator column, if any."""
        present_mask, z = block.split_missing()
        quantized = quantize_and_clip(z, clip_bound, scale)
        if not site_count:
            return quantized
        return np.column_stack([quantized, indicator_value * present_mask.any(1)])

    return replace(
        PRODUCTS,
        compute_contribution=quantize_block,
        is_integer=True,
        sensitivity=column_count * clip_bound * scale**2 + site_count * indicator_value**2,
        budget_fraction=budget_fraction,
        has_site_column=site_count > 0,
        dither_step=0.0 if scale == FIXED_POINT_SCALE else 1 / scale,
    )


def compute_indicator_value(
    column_count: int, clip_bound: int, site_count: int, scale: float
) -> int:
    """Return the integer that a site's indicator column has in the rows that the site holds.

    Together, the `site_count` indicators add about INDICATOR_NOISE_FRACTION to the product query's
    sensitivity, `column_count` · `clip_bound` · `scale`². The value is 0 if `site_count` is.
    """
    if not site_count:
        return 0
    return ceil(scale * sqrt(INDICATOR_NOISE_FRACTION * column_count * clip_bound / site_count))
