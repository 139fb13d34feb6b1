"""Estimates each column's distribution, at any order of magnitude, from a few noisy histograms.

The first histogram has fixed cells that span nearly all floats. Each refinement round then places
its bins over the range in which the previous rounds located the scores.
"""

from dataclasses import dataclass, replace
from math import erfc, isqrt, pi, sqrt

import numpy as np

from suel.arrays import Floats, Ints
from suel.dp.executor import NoisyQueryExecutor
from suel.dp.queries import (
    MAGNITUDE_BUDGET_FRACTION,
    REFINEMENT_BUDGET_FRACTION,
    REFINEMENT_ROUNDS,
    build_histogram_query,
)

EXPONENTS = np.array([2, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256, 512, 1000])
MAGNITUDES = 2.0 ** np.r_[-EXPONENTS[::-1], 0, EXPONENTS]
# Votes and flags take these values, so each has its own cell. So does 0, between ±MAGNITUDES[0].
VOTE_VALUES = np.array([-1.0, 1, 2])
MAGNITUDE_EDGES = np.unique(
    np.r_[-MAGNITUDES, MAGNITUDES, VOTE_VALUES, np.nextafter(VOTE_VALUES, 3)]
)
# The prior probability that a cell of magnitude near 1 holds scores, and that prior's weight as a
# number of observed columns.
OCCUPANCY_PRIOR = 0.05
PRIOR_COLUMN_COUNT = 2

# The next four are counts of rows, in standard deviations of the noise.
# The prior mean of an occupied cell's count.
OCCUPIED_MEAN_COUNT = 3.0
# A noisy count above this is taken to be real.
SIGNIFICANT_COUNT = 3.5
# Each tail is trimmed by this count, but by no more than MAX_TRIMMED_FRACTION of the scores.
TRIMMED_TAIL_COUNT = 1.0
# The count that each bin of a refinement histogram needs.
MIN_BIN_SIGNAL_TO_NOISE = 8.0

MAX_TRIMMED_FRACTION = 0.2
MIN_BINS = 6
MAX_BINS = 40

_erfc = np.vectorize(erfc, [float])


@dataclass(frozen=True)
class ColumnDistribution:
    """Holds the estimated distribution of one column's raw scores, as a histogram of C cells.

    A cell position is a real index into `edges`. Its fractional part interpolates geometrically
    between the cell's two edges.

    Attributes:
        edges: (C + 1,) ascending cell edges.
        mass: (C,) the expected number of scores in each cell.
        missing_count: The expected number of rows without a score.
        noise_std: Standard deviation of the noise in the latest histogram's counts.
    """

    edges: Floats
    mass: Floats
    missing_count: float
    noise_std: float

    @property
    def row_count(self) -> float:
        """Return the estimated number of rows, with or without a score."""
        return float(self.mass.sum() + self.missing_count)

    def sample_quantiles(self, sample_size: int) -> Floats:
        """Return `sample_size` values: evenly spaced quantiles, then NaN for the missing fraction.

        Tails that noise could account for are moved inward.
        """
        positions, cumulative_mass = self._trim_tails()
        total_mass = cumulative_mass[-1]
        score_count = round(sample_size * total_mass / (total_mass + self.missing_count))
        levels = (np.arange(score_count) + 0.5) / max(score_count, 1) * total_mass
        scores = self._interpolate_scores(np.interp(levels, cumulative_mass, positions))
        return np.concatenate([scores, np.full(sample_size - score_count, np.nan)])

    def refine_cells(self, bin_count: int) -> tuple[ColumnDistribution, Ints]:
        """Choose `bin_count` bins for the next histogram, and split the cells at their edges.

        The bins' density is proportional to the cube root of the scores' density, which minimizes
        the mean squared quantization error.

        Returns:
            The same distribution in finer cells, and the indices (`bin_count` + 1,) of the bins'
            edges among its `edges`.
        """
        positions, cumulative_mass = self._trim_tails()
        cell_widths = np.diff(self.edges[positions])
        relative_widths = cell_widths / (cell_widths.max() or 1)
        cell_weights = np.cbrt(np.diff(cumulative_mass) * relative_widths**2)
        cumulative_weights = np.r_[0, np.cumsum(cell_weights + 1e-9)]
        levels = np.linspace(0, cumulative_weights[-1], bin_count + 1)
        bin_positions = np.interp(levels, cumulative_weights, positions)

        old_positions = np.arange(len(self.edges))
        new_positions = np.union1d(old_positions, bin_positions)
        parent_cells = new_positions.astype(np.intp)
        edges = np.where(
            np.isin(new_positions, old_positions),
            self.edges[parent_cells],
            self._interpolate_scores(new_positions),
        )
        mass = self.mass[parent_cells[:-1]] * np.diff(new_positions)
        return replace(self, edges=edges, mass=mass), new_positions.searchsorted(bin_positions)

    def compute_posterior_mass(
        self, edge_indices: Ints, counts: Floats, noise_std: float
    ) -> Floats:
        """Return each cell's expected number of scores (C,), given a new noisy histogram.

        Args:
            edge_indices: (E,) indices into `edges` of that histogram's edges.
            counts: (E + 1,) its noisy counts below, between and above them.
            noise_std: Standard deviation of the noise in each count.
        """
        bin_indices = edge_indices.searchsorted(np.arange(len(self.mass)), side="right")
        prior_mass = np.bincount(bin_indices, self.mass, len(counts)) + 1e-9
        occupied_count = OCCUPIED_MEAN_COUNT * noise_std
        prior_odds = np.minimum(prior_mass / occupied_count, 1)
        _, posterior_mass = _compute_cell_posterior(
            counts, noise_std, prior_odds, prior_mass + occupied_count
        )
        mass: Floats = self.mass * (posterior_mass / prior_mass)[bin_indices]
        return mass

    def _trim_tails(self) -> tuple[Ints, Floats]:
        """Drop the outer cells whose mass noise could account for, and move that mass inward.

        Returns:
            The indices of the remaining cells' edges, and the cumulative mass below each.
        """
        cumulative_mass = np.r_[0, np.cumsum(self.mass)]
        total_mass = cumulative_mass[-1]
        tail_mass = min(TRIMMED_TAIL_COUNT * self.noise_std, MAX_TRIMMED_FRACTION * total_mass)
        first, last = cumulative_mass.searchsorted([tail_mass, total_mass - tail_mass])
        return np.arange(first - 1, last + 1), np.r_[0, cumulative_mass[first:last], total_mass]

    def _interpolate_scores(self, positions: Floats) -> Floats:
        """Return the raw scores at the cell `positions`, interpolating geometrically within cells.

        A cell that contains 0 always gives 0.
        """
        cell_indices = np.minimum(positions.astype(np.intp), len(self.mass) - 1)
        lower = self.edges[cell_indices]
        upper = self.edges[cell_indices + 1]
        contains_zero = (lower <= 0) & (upper >= 0)
        is_single_value = contains_zero | (upper <= np.nextafter(lower, np.inf))
        ratio = np.where(is_single_value, 1, upper) / np.where(is_single_value, 1, lower)
        scores: Floats = np.clip(lower * ratio ** (positions - cell_indices), lower, upper)
        return np.where(contains_zero, 0.0, scores)


async def estimate_distributions(
    executor: NoisyQueryExecutor,
) -> tuple[list[ColumnDistribution], int]:
    """Query one coarse and REFINEMENT_ROUNDS finer noisy histograms of the executor's raw scores.

    Returns:
        The estimated distribution of each local column, and the estimated number of rows.
    """
    column_count = executor.column_count
    coarse_edges = [MAGNITUDE_EDGES[1:-1]] * len(executor.names)
    query = build_histogram_query(coarse_edges, column_count, MAGNITUDE_BUDGET_FRACTION)
    noise_std = executor.get_noise_std(query)
    counts = (await executor.execute_queries([query]))[query]
    # Every histogram starts with the row and missing counts, so average them by their precision.
    weighted_totals = counts[:2] / noise_std**2
    precision = noise_std**-2
    row_count, column_row_counts, missing_counts = _estimate_row_counts(
        weighted_totals / precision, noise_std, executor.local_row_count
    )
    masses = _estimate_magnitude_mass(counts[2:].T, noise_std)
    distributions = [
        _build_distribution(
            MAGNITUDE_EDGES, mass, column_row_counts[i], missing_counts[i], noise_std
        )
        for i, mass in enumerate(masses)
    ]

    if missing_counts.any():
        min_score_count = max(1, int((column_row_counts - missing_counts).min()))
        await executor.run_blocking(executor.configure_sampling, min_score_count)
    # The noise does not depend on the edges, which are not yet known.
    query = build_histogram_query((), column_count, REFINEMENT_BUDGET_FRACTION)
    noise_std = executor.get_noise_std(query)
    bin_count = int(np.clip(row_count / noise_std / MIN_BIN_SIGNAL_TO_NOISE, MIN_BINS, MAX_BINS))

    for _ in range(REFINEMENT_ROUNDS):
        refinements = [distribution.refine_cells(bin_count) for distribution in distributions]
        column_edges = [refined.edges[edge_indices] for refined, edge_indices in refinements]
        query = build_histogram_query(column_edges, column_count, REFINEMENT_BUDGET_FRACTION)
        counts = (await executor.execute_queries([query]))[query]
        weighted_totals = weighted_totals + counts[:2] / noise_std**2
        precision += noise_std**-2
        row_count, column_row_counts, missing_counts = _estimate_row_counts(
            weighted_totals / precision, precision**-0.5, executor.local_row_count
        )
        for i, (refined, edge_indices) in enumerate(refinements):
            mass = refined.compute_posterior_mass(edge_indices, counts[2:, i], noise_std)
            distributions[i] = _build_distribution(
                refined.edges, mass, column_row_counts[i], missing_counts[i], noise_std
            )
    return distributions, row_count


def compute_sampling_step(row_count: int, noise_std: float) -> int:
    """Return the k ≥ 1 for which one row in k suffices to estimate a column's scale and shape.

    The sample has at least 100 √`row_count` rows, and enough to fill MIN_BINS + 2 bins of a
    refinement histogram whose counts have noise with `noise_std`.
    """
    max_step_for_sampling_error = isqrt(row_count) // 100
    max_step_for_noise = int(row_count / noise_std / MIN_BIN_SIGNAL_TO_NOISE / (MIN_BINS + 2))
    return max(1, min(max_step_for_sampling_error, max_step_for_noise))


def _estimate_magnitude_mass(counts: Floats, noise_std: float) -> Floats:
    """Return the expected true counts (M, C) in the MAGNITUDE_EDGES cells, given noisy `counts`.

    Predictors often share a range, so a cell that one column occupies is more probable for the
    others. A cell of much larger magnitude than a column's mode is less probable, and a false
    positive there would distort its scale the most.
    """
    absolute_edges = np.abs(MAGNITUDE_EDGES)
    log_magnitudes = np.log2(np.minimum(absolute_edges[:-1], absolute_edges[1:]))
    is_zero_cell = MAGNITUDE_EDGES[1:] == MAGNITUDES[0]
    base_prior = OCCUPANCY_PRIOR / (1 + (np.where(is_zero_cell, 0, log_magnitudes) / 8) ** 2)
    modal_cells = np.where(is_zero_cell, -np.inf, counts).argmax(1)
    excess_log_magnitudes = log_magnitudes - log_magnitudes[modal_cells, np.newaxis] - 2
    distance_factors = 2 ** -np.clip(excess_log_magnitudes, 0, 20)

    prior = base_prior
    for _ in range(4):
        prior_odds = distance_factors * prior / (1 - prior)
        occupancy, mass = _compute_cell_posterior(
            counts, noise_std, prior_odds, OCCUPIED_MEAN_COUNT * noise_std
        )
        other_occupancy = occupancy.sum(0) - occupancy
        total_weight = len(counts) - 1 + PRIOR_COLUMN_COUNT
        prior = (other_occupancy + PRIOR_COLUMN_COUNT * base_prior) / total_weight
    return mass


def _estimate_row_counts(
    noisy_counts: Floats, noise_std: float, public_row_count: int | None
) -> tuple[int, Floats, Floats]:
    """Denoise each column's row count and missing count, the two rows of `noisy_counts` (2, M).

    Row counts within noise of the largest are pooled, or all are replaced by `public_row_count` if
    there is one. A missing count that is not significant under `noise_std` becomes 0.

    Returns:
        The study's row count, the number of rows (M,) at the sites that have each column, and the
        number of those (M,) that lack a score.
    """
    column_row_counts, missing_counts = noisy_counts
    if public_row_count:
        column_row_counts = np.full(len(column_row_counts), float(public_row_count))
    has_all_rows = column_row_counts >= column_row_counts.max() - 2 * SIGNIFICANT_COUNT * noise_std
    row_count = max(round(float(column_row_counts[has_all_rows].mean())), 1)
    column_row_counts = np.where(has_all_rows, row_count, column_row_counts).clip(1, row_count)
    is_significant = missing_counts > SIGNIFICANT_COUNT * noise_std
    missing_counts = np.where(is_significant, np.minimum(missing_counts, column_row_counts), 0.0)
    return row_count, column_row_counts, missing_counts


def _build_distribution(
    edges: Floats, mass: Floats, row_count: float, missing_count: float, noise_std: float
) -> ColumnDistribution:
    """Return a distribution over `edges`, with `mass` rescaled to the estimated number of scores.

    That is `row_count` if `missing_count` is 0. Otherwise it is the mean of two estimates: their
    difference, and the sum of `mass`, which misses thin tails.
    """
    score_count = row_count
    if missing_count:
        mean_estimate = (mass.sum() + row_count - missing_count) / 2
        score_count = min(max(mean_estimate, noise_std), row_count)
    rescaled_mass = mass * score_count / mass.sum()
    return ColumnDistribution(edges, rescaled_mass, row_count - score_count, noise_std)


def _compute_cell_posterior(
    counts: Floats, noise_std: float, prior_odds: Floats, occupied_mean: Floats | float
) -> tuple[Floats, Floats]:
    """Return each cell's posterior probability of being occupied, and its expected true count.

    The prior is spike and slab: a cell is occupied at `prior_odds`, and then its true count is
    exponential with the mean `occupied_mean`. `counts` have Gaussian noise with `noise_std`.
    """
    # An occupied cell's posterior is normal with mean t · noise_std, truncated at 0.
    t = counts / noise_std - noise_std / occupied_mean
    clipped_t = np.clip(t, -20, 20)
    # Φ(t) / φ(t)
    mills_ratio = sqrt(pi / 2) * np.exp(clipped_t**2 / 2) * _erfc(-clipped_t / sqrt(2))
    posterior_odds = prior_odds * noise_std / occupied_mean * mills_ratio
    occupancy = posterior_odds / (1 + posterior_odds)
    return occupancy, occupancy * noise_std * (np.maximum(t, clipped_t) + 1 / mills_ratio)
