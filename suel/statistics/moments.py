"""The sufficient statistics of a fit: overlap counts, cross-products and higher power sums of z."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from suel.arrays import Floats, Ints
from suel.statistics.queries import Query, QueryExecutor, QueryTotals, ScoreBlock
from suel.tables.block_operations import sum_third_and_fourth_powers

# A correlation computed from fewer rows than this is treated as 0.
MIN_OVERLAP = 10


def _sum_higher_powers(block: ScoreBlock) -> Floats:
    """Return the (2, M) column sums of z³ and z⁴ over the present values in `block`."""
    _, z = block.split_missing()
    return sum_third_and_fourth_powers(z, z * z)


OVERLAPS = Query(
    "overlaps",
    "the number of rows that hold each predictor, and each pair",
    lambda block: block.split_missing()[0],
    pairwise=True,
    is_integer=True,
)
PRODUCTS = Query(
    "products",
    "the sums of squares and cross-products of the standardised scores",
    lambda block: block.split_missing()[1],
    pairwise=True,
)
SHAPES = Query(
    "shapes", "each standardised column's sums of third and fourth powers", _sum_higher_powers
)
# Every query that a fit runs on the standardised scores. A study declares and evaluates all these.
QUERIES = (OVERLAPS, PRODUCTS, SHAPES)


@dataclass(frozen=True)
class ClassMeanDifference:
    """Summarises a study's labels: the class sizes, and each predictor's difference of class means.

    Attributes:
        positive_count: The number of rows labelled positive.
        negative_count: The number of rows labelled negative.
        difference: (M,) mean z of the positives minus that of the negatives, with missing z as 0.
        noise_std: Standard deviation of the privacy noise in each difference.
    """

    positive_count: int
    negative_count: int
    difference: Floats
    noise_std: float


@dataclass(frozen=True)
class Moments:
    """Holds sums over the rows of the standardised scores z, which add across chunks and sites.

    Attributes:
        names: The M predictor names.
        row_count: The number of rows.
        counts: (M, M) number of rows in which both predictors are present.
        products: (M, M) Σ z_i z_j over those rows.
        higher_power_sums: (2, M) Σ z³ and Σ z⁴.
        noise: Standard deviation of the privacy noise in one correlation, or 0 without noise.
        class_mean_difference: The summary of a study's labels, if it has any.
    """

    names: tuple[str, ...]
    row_count: int
    counts: Ints
    products: Floats
    higher_power_sums: Floats
    noise: float = 0.0
    class_mean_difference: ClassMeanDifference | None = None

    @classmethod
    def from_array(cls, names: tuple[str, ...], z: Floats) -> Moments:
        """Compute the moments of `z`, an (N, M) array with NaN for each missing score."""
        return cls.from_totals(names, QueryTotals.from_array(QUERIES, z))

    @classmethod
    async def from_executor(cls, executor: QueryExecutor) -> Moments:
        """Compute the moments by running `QUERIES` on an `executor` of standardised scores."""
        return cls.from_totals(executor.names, await executor.execute_queries(QUERIES))

    @classmethod
    def from_totals(cls, names: tuple[str, ...], totals: QueryTotals) -> Moments:
        """Build the moments from `totals`, which must hold the results of `QUERIES`."""
        return cls(names, totals.row_count, totals[OVERLAPS], totals[PRODUCTS], totals[SHAPES])

    def discount_for_noise(self) -> Moments:
        """Return these moments scaled down to the effective sample size under the privacy noise.

        The means are unchanged, and the label summary is dropped. Without noise, return `self`.
        """
        if not self.noise:
            return self
        # Missing values shrink a pair's sum but not its noise, so the relative noise grows.
        mean_present_count = max(np.diag(self.counts).mean(), 1)
        noise_std = self.noise * float(self.row_count / mean_present_count) ** 0.5
        # The cap leaves about 3 · MIN_OVERLAP effective rows, the fewest that a method can use.
        noise_std = min(noise_std, (3 * MIN_OVERLAP) ** -0.5)
        fraction = compute_effective_row_fraction(noise_std, self.counts)
        counts = np.ceil(self.counts * fraction).astype(np.int64)
        ratio = counts / np.maximum(self.counts, 1)
        return Moments(
            names=self.names,
            row_count=ceil(self.row_count * fraction),
            counts=counts,
            products=self.products * ratio,
            higher_power_sums=self.higher_power_sums * np.diag(ratio),
            noise=self.noise,
        )

    def compute_correlation(self) -> Floats:
        """Return the (M, M) pairwise correlations as measured, which may be indefinite.

        An entry is 0 if a column is constant, or if the pair shares fewer than MIN_OVERLAP rows.
        """
        correlation: Floats = self.products / np.maximum(self.counts, 1)
        standard_deviation = np.sqrt(np.diag(correlation))
        standard_deviation = np.where(standard_deviation > 0, standard_deviation, np.inf)
        correlation /= np.outer(standard_deviation, standard_deviation)
        correlation[self.counts < MIN_OVERLAP] = 0
        np.fill_diagonal(correlation, 1.0)
        return correlation


def compute_effective_row_fraction(noise_std: float, counts: Ints) -> float:
    """Return the effective sample size under noise as a fraction of the rows: 1 / (1 + σ² n).

    σ is `noise_std` in one correlation, and n the mean of the diagonal of `counts` (M, M). That
    fraction of the rows has as much sampling error as all rows have with the noise added.
    """
    return 1 / (1 + noise_std**2 * float(np.diag(counts).mean()))
