"""Builds the queries of a column split whose sites hold different rows, and applies their results.

Shapes use S sites and M columns. docs/sensitivities.md derives the sensitivities.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from suel.arrays import Floats, Ints
from suel.statistics.moments import ClassMeanDifference
from suel.statistics.queries import Query, ScoreBlock

# Fractions of a study's ρ. The first is spent twice: on the sites' sizes and on their union's.
SIZE_BUDGET_FRACTION = 0.005
SITE_OVERLAP_BUDGET_FRACTION = 0.03
TOTAL_BUDGET_FRACTION = 2 * SIZE_BUDGET_FRACTION + SITE_OVERLAP_BUDGET_FRACTION
# The largest factor on the class mean difference at a site that holds few of the labelled rows.
MAX_COVERAGE_CORRECTION = 3.0

UNION_SIZE = Query(
    "size",
    "a number of rows",
    ScoreBlock.raise_not_implemented,
    sensitivity=1,
    budget_fraction=SIZE_BUDGET_FRACTION,
)
SITE_OVERLAPS = Query(
    "site overlaps",
    "the number of rows that each site holds, and each pair of sites",
    ScoreBlock.raise_not_implemented,
    pairwise=True,
    is_integer=True,
    audience="All participants",
    budget_fraction=SITE_OVERLAP_BUDGET_FRACTION,
)
OVERLAP_SUMS = Query(
    "overlap sums",
    "each standardised column's count, sum and sum of squares on the rows that each site holds",
    ScoreBlock.raise_not_implemented,
    audience="All participants",
)


def build_site_size_query(site_count: int) -> Query:
    """Return the query for each site's row count, with the sensitivity √`site_count`.

    One person may be added or removed at every site at once.
    """
    return replace(UNION_SIZE, sensitivity=sqrt(site_count))


def build_site_overlap_query(site_count: int) -> Query:
    """Return the query for the number of rows that each pair of `site_count` sites both hold.

    One person changes each count by at most 1, as for the overlaps of columns.
    """
    return replace(SITE_OVERLAPS, sensitivity=site_count / sqrt(2))


@dataclass(frozen=True)
class SiteOverlaps:
    """Holds the numbers of rows that sites share, and corrects statistics for partial overlap.

    Attributes:
        counts: (S, S) the number of rows that both sites hold, with their sizes on the diagonal.
        column_sites: (M,) ascending index of the site that holds each column.
    """

    counts: Ints
    column_sites: Ints

    @classmethod
    def from_measured_counts(
        cls, measured: Ints, column_sites: Ints, row_count: int
    ) -> SiteOverlaps:
        """Return the noisy counts `measured` (S, S), clipped to be feasible for `row_count` rows.

        Sites of sizes a and b share between max(a + b − `row_count`, 0) and min(a, b) rows.
        """
        site_sizes = np.diag(measured).clip(1, row_count)
        min_counts = np.maximum(
            np.add.outer(site_sizes, site_sizes) - row_count, np.diag(site_sizes)
        )
        max_counts = np.minimum.outer(site_sizes, site_sizes)
        return cls(measured.clip(min_counts, max_counts), column_sites)

    def expand_to_columns(self) -> Ints:
        """Return, for each pair of columns (M, M), the number of rows that their sites share."""
        return self.counts[np.ix_(self.column_sites, self.column_sites)]

    def compute_column_site_counts(self, column_overlaps: Ints) -> Ints:
        """Return each column's largest overlap with any column of each site (M, S).

        `column_overlaps` (M, M) are the numbers of rows in which two columns both have a score.
        """
        first_columns = self.column_sites.searchsorted(range(len(self.counts)))
        return np.maximum.reduceat(column_overlaps, first_columns, axis=1)

    def compute_mean_products(self, means: Floats) -> Floats:
        """Return the product of two columns' means on the rows that their sites share (M, M).

        `means` (M, S) are each column's mean over each site's rows. Subtracting the result from a
        mean cross-product leaves a covariance. That matters because people who attend two sites
        are often sicker, which would otherwise look like agreement between the predictors.
        """
        pair_means: Floats = means[:, self.column_sites]
        return pair_means * pair_means.T

    def correct_label_coverage(
        self, class_means: ClassMeanDifference, label_sites: list[int], row_count: int
    ) -> ClassMeanDifference:
        """Rescale `class_means` as if the labelled rows were a sample of all `row_count` rows.

        They are really a sample of the rows at the sites with the indices `label_sites`. So each
        column is multiplied by its site's coverage of all rows over its coverage of those rows,
        but by at most MAX_COVERAGE_CORRECTION.
        """
        site_sizes = np.diag(self.counts)
        label_coverage = self.counts[label_sites].sum(0) / site_sizes[label_sites].sum()
        coverage = site_sizes / row_count
        site_factors = coverage / np.maximum(label_coverage, coverage / MAX_COVERAGE_CORRECTION)
        factors = site_factors[self.column_sites]
        return replace(
            class_means,
            difference=class_means.difference * factors,
            noise_std=class_means.noise_std * sqrt(np.mean(factors**2)),
        )
