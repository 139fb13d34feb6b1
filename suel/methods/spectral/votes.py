"""Jaffe and Nadler's estimators for binary votes that are independent given the label.

A vote table holds +1, −1, or NaN for an abstention. ψ is the sensitivity, η the specificity, μ the
mean vote, and b = P(y = 1) − P(y = −1) the class imbalance. The covariance of two voters is
v_i v_j, where v_i = √(1 − b²) (ψ_i + η_i − 1).
"""

from functools import partial

import numpy as np

from suel.arrays import Floats
from suel.constants import DEFAULT_IMBALANCE_DELTA
from suel.methods.latent.factors import TINY, fit_rank_one, zero_diagonal
from suel.statistics.moments import MIN_OVERLAP, OVERLAPS, PRODUCTS
from suel.statistics.queries import QueryTotals
from suel.tables.table import Table

# A lower bound on error rates, since the vote of an error-free voter would outweigh all others.
MIN_ERROR_RATE = 0.01
# Each pass of the grid search reads all rows, and narrows the interval of b twentyfold.
GRID_SEARCH_PASSES = 3
GRID_SEARCH_POINTS = 41


def estimate_vote_moments(votes: Table) -> tuple[Floats, Floats]:
    """Return the mean votes μ (M,), and the v (M,) whose products best fit the votes' covariances.

    The overall sign of v is arbitrary. v_i² completes the diagonal of the rank-one matrix.
    """
    vote_counts, vote_sums = votes.sum_blocks(
        lambda block: np.array([(~np.isnan(block)).sum(0), np.nansum(block, 0)])
    )
    mean_vote = vote_sums / np.maximum(vote_counts, 1)
    centred = votes.map_blocks(lambda block: block - mean_vote)
    totals = centred.sum_blocks(partial(QueryTotals.from_array, [OVERLAPS, PRODUCTS]))
    counts = totals[OVERLAPS]
    covariance = totals[PRODUCTS] / np.maximum(counts, 1)
    pair_weights = zero_diagonal(counts * (counts >= MIN_OVERLAP) / totals.row_count)
    return mean_vote, fit_rank_one(covariance, pair_weights, np.sqrt(np.diag(covariance)))


def compute_vote_rates(
    mean_vote: Floats, v: Floats, imbalance: Floats | float
) -> tuple[Floats, Floats]:
    """Return each voter's sensitivity and specificity at a given class `imbalance`.

    `mean_vote` and `v` are (M,), from `estimate_vote_moments`. The rates are (M,) for a scalar
    imbalance, or (B, M) for one of shape (B, 1), and stay MIN_ERROR_RATE away from 0 and 1.
    """
    root_odds = np.sqrt((1 + imbalance) / (1 - imbalance))
    sensitivity = np.clip((1 + mean_vote + v / root_odds) / 2, MIN_ERROR_RATE, 1 - MIN_ERROR_RATE)
    specificity = np.clip((1 - mean_vote + v * root_odds) / 2, MIN_ERROR_RATE, 1 - MIN_ERROR_RATE)
    return sensitivity, specificity


def estimate_tensor_imbalance(
    votes: Table, mean_vote: Floats, v: Floats, delta: float = DEFAULT_IMBALANCE_DELTA
) -> float:
    """Return the class imbalance b, within ±(1 − `delta`), from the third moments of `votes`.

    It is the least-squares fit of T_ijk = α v_i v_j v_k, where α = −2b / √(1 − b²). `mean_vote`
    and `v` are (M,), from `estimate_vote_moments`.
    """

    def sum_block(block: Floats) -> Floats:
        """Return the contributions of `block` (N, M) to the numerator and denominator of α."""
        centred = np.nan_to_num(block - mean_vote)
        present = ~np.isnan(block)
        return np.array([_sum_triple_products(centred * v), _sum_triple_products(present * v**2)])

    numerator, denominator = votes.sum_blocks(sum_block)
    alpha = numerator / max(denominator, TINY)
    return float(np.clip(-alpha / np.sqrt(4 + alpha**2), delta - 1, 1 - delta))


def estimate_likelihood_imbalance(
    votes: Table, mean_vote: Floats, v: Floats, delta: float = DEFAULT_IMBALANCE_DELTA
) -> float:
    """Return the class imbalance, within ±(1 − `delta`), that maximises the likelihood of `votes`.

    It is found by grid search. Each candidate implies its own sensitivities and specificities,
    given `mean_vote` (M,) and `v` (M,) from `estimate_vote_moments`.
    """
    best_imbalance = 0.0
    radius = 1 - delta
    for _ in range(GRID_SEARCH_PASSES):
        offsets = np.linspace(-radius, radius, GRID_SEARCH_POINTS)
        grid = np.clip(best_imbalance + offsets, delta - 1, 1 - delta)
        log_likelihood = _compute_log_likelihood(votes, mean_vote, v, grid)
        # Uninformative votes give a flat likelihood, so take the middle of the tied maxima.
        tied_indices = np.flatnonzero(log_likelihood >= log_likelihood.max() - 1e-7)
        best_imbalance = float(grid[tied_indices[len(tied_indices) // 2]])
        radius = 2 * radius / (GRID_SEARCH_POINTS - 1)
    return best_imbalance


def compute_log_ratio_coefficients(
    sensitivity: Floats, specificity: Floats
) -> tuple[Floats, Floats]:
    """Return the slopes (M,) and intercepts (M,) that map a ±1 vote to its log-likelihood ratio."""
    positive_log_ratio = np.log(sensitivity / (1 - specificity))
    negative_log_ratio = np.log((1 - sensitivity) / specificity)
    slope = (positive_log_ratio - negative_log_ratio) / 2
    intercept = (positive_log_ratio + negative_log_ratio) / 2
    return slope, intercept


def _compute_log_likelihood(
    votes: Table, mean_vote: Floats, v: Floats, imbalances: Floats
) -> Floats:
    """Return the (B,) log-likelihoods of all rows of `votes`, one for each of `imbalances` (B,)."""
    sensitivity, specificity = compute_vote_rates(mean_vote, v, imbalances[:, np.newaxis])
    # (2M, B) log-probabilities of each voter's +1 and then −1, given the class.
    log_given_positive = np.log(np.hstack([sensitivity, 1 - sensitivity])).T
    log_given_negative = np.log(np.hstack([1 - specificity, specificity])).T
    prevalence = (1 + imbalances) / 2

    def sum_block(block: Floats) -> Floats:
        """Return the (B,) log-likelihoods of the votes in `block` (N, M), summed over its rows."""
        indicators = np.hstack([block > 0, block < 0]).astype(np.float64)
        row_log_likelihoods = np.logaddexp(
            indicators @ log_given_positive + np.log(prevalence),
            indicators @ log_given_negative + np.log1p(-prevalence),
        )
        total: Floats = row_log_likelihoods.sum(0)
        return total

    return votes.sum_blocks(sum_block)


def _sum_triple_products(values: Floats) -> float:
    """Return Σ a_i a_j a_k over all i < j < k and over all rows a of `values` (N, M).

    Newton's identity gives it from power sums, without forming an M³ tensor.
    """
    sums = values.sum(1)
    square_sums = (values * values).sum(1)
    cube_sums = (values * values * values).sum(1)
    return float((sums**3 - 3 * sums * square_sums + 2 * cube_sums).sum() / 6)
