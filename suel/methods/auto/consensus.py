"""Robust reliabilities and weights for predictors that follow the SUEL model only approximately.

For a pair that may be independent given the label, R_ij = v_i v_j + misfit_ij + sampling error.
No clustering is used: the more similar two predictors are, the less their correlation is taken to
say about the label.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from suel.arrays import Floats, Ints
from suel.methods.auto.direction import choose_sign, compute_principal_axis
from suel.methods.auto.redundancy import (
    COPY_EXPONENT,
    compute_copy_similarity,
    compute_pair_similarity,
    compute_uniqueness,
    find_related_pairs,
)
from suel.methods.auto.shape import compute_shape_factor
from suel.methods.interface import MethodInput
from suel.methods.latent.factors import TINY
from suel.statistics.moments import MIN_OVERLAP

# The standard deviation of R_ij about v_i v_j that remains however many rows there are.
MISFIT_STD = 0.35
# k similar predictors get the total weight of k^(1 − REDUNDANCY_EXPONENT) distinct ones.
REDUNDANCY_EXPONENT = 0.25
# An undeclared predictor's |v| counts as at least this fraction of its `Consensus.agreement`.
MIN_AGREEMENT_FRACTION = 0.6
# The prior odds that a column is pure noise.
NOISE_PRIOR_ODDS = 0.2
# The prior standard deviation of the correlations of a column that is not pure noise.
SIGNAL_CORRELATION_STD = 0.05
# Each predictor is compared with this many more independent predictors than the table holds, so
# that the reliabilities still differ where all predictors are similar.
PSEUDO_PREDICTOR_COUNT = 3.0
# A predictor whose v opposes its declared direction by this much gets no weight.
MAX_OPPOSING_RELIABILITY = 0.1
# The values of v on which its posterior is evaluated.
RELIABILITY_GRID = np.linspace(-0.95, 0.95, 39)
MEAN_FIELD_ITERATIONS = 25


@dataclass(frozen=True)
class Consensus:
    """Holds the per-predictor estimates of the consensus model.

    Attributes:
        reliability: (M,) posterior mean of v, the correlation with the unknown label.
        direction_log_odds: (M,) prior log-odds that v is positive.
        uniqueness: (M,) 1/k for each of k near copies.
        redundancy: (M,) effective number of distinct predictors similar to each, itself included.
        agreement: (M,) the |v| implied by the typical correlation with distinct other predictors.
    """

    reliability: Floats
    direction_log_odds: Floats
    uniqueness: Floats
    redundancy: Floats
    agreement: Floats


def fit_consensus(method_input: MethodInput) -> Callable[[float], Consensus]:
    """Return a function that computes the `Consensus` for a given misfit standard deviation.

    Only the posterior of the reliabilities depends on the misfit, so the rest is computed once.
    """
    correlation = method_input.correlation
    counts = np.where(method_input.counts >= MIN_OVERLAP, method_input.counts, 0)
    is_related = find_related_pairs(method_input)
    uniqueness = compute_uniqueness(correlation)
    redundancy = compute_pair_similarity(correlation, is_related) @ uniqueness
    signal_probability = compute_signal_probability(correlation, counts, uniqueness / redundancy)
    influence = signal_probability * uniqueness / redundancy
    axis = compute_principal_axis(correlation, influence)
    axis, direction_log_odds = choose_sign(axis, correlation, influence, method_input.directions)

    # Entry (i, j) is the weight of R_ij as evidence on v_i, which falls as j resembles i.
    pair_weights = np.where(is_related, 0.0, 1 - np.abs(correlation)) * influence
    weight_sums = pair_weights.sum(1, keepdims=True)
    pair_weights *= (weight_sums + PSEUDO_PREDICTOR_COUNT) / (weight_sums + 0.02)

    distinctness = 1 - compute_copy_similarity(correlation, COPY_EXPONENT // 4)
    peer_weights = np.where(is_related, 0.0, distinctness) * influence
    mean_square = (peer_weights * correlation**2).sum(1) / (peer_weights.sum(1) + TINY)
    rms_correlation = np.sqrt(mean_square)
    agreement = signal_probability * np.sqrt(np.minimum(rms_correlation, 0.9))

    def compute_consensus(misfit_std: float) -> Consensus:
        """Return the consensus if R_ij deviates from v_i v_j by `misfit_std` beyond sampling."""
        precision = pair_weights * counts / (1 + misfit_std**2 * counts)
        reliability = signal_probability * compute_posterior_reliability(
            correlation, precision, direction_log_odds, initial_reliability=0.6 * axis
        )
        return Consensus(reliability, direction_log_odds, uniqueness, redundancy, agreement)

    return compute_consensus


def compute_consensus_weights(method_input: MethodInput, consensus: Consensus) -> Floats:
    """Return the (M,) weights v / (1 − v²) · shape factor, divided among redundant predictors.

    v / (1 − v²) is Property 2 of the SUEL paper. The consensus may follow the wrong cluster of
    predictors, so |v| has a lower bound for each predictor that agrees with any others.
    """
    v, directions = consensus.reliability, method_input.directions
    min_magnitude = consensus.agreement * np.where(directions, 1, MIN_AGREEMENT_FRACTION)
    magnitude = np.maximum(np.abs(v), min_magnitude)
    is_consistent = directions * v > -MAX_OPPOSING_RELIABILITY
    signs = np.where(directions, directions * is_consistent, np.sign(v))
    importance = magnitude**2 * consensus.uniqueness / consensus.redundancy
    shape_factor = compute_shape_factor(
        method_input.skewness * signs, method_input.kurtosis, importance
    )
    undivided = signs * magnitude / (1 - magnitude**2) * shape_factor
    weights: Floats = undivided * consensus.uniqueness / consensus.redundancy**REDUNDANCY_EXPONENT
    return weights


def compute_posterior_reliability(
    correlation: Floats, precision: Floats, direction_log_odds: Floats, initial_reliability: Floats
) -> Floats:
    """Return the (M,) mean-field posterior mean of v, where R_ij ~ N(v_i v_j, 1 / precision_ij).

    Args:
        correlation: (M, M) observed R.
        precision: (M, M) inverse variance of each entry of R.
        direction_log_odds: (M,) prior log-odds that v_i is positive. The prior on |v_i| is uniform.
        initial_reliability: (M,) starting value of the iteration.
    """
    # Arrays are (grid points, M), so that NumPy's inner loops run over the long axis.
    log_prior = np.outer(np.sign(RELIABILITY_GRID), direction_log_odds / 2)
    weighted_correlation = precision * correlation
    grid_powers = np.array([np.ones(len(RELIABILITY_GRID)), RELIABILITY_GRID, RELIABILITY_GRID**2])
    mean = initial_reliability
    mean_square = initial_reliability**2 + 0.05
    for _ in range(MEAN_FIELD_ITERATIONS):
        coefficients = [weighted_correlation @ mean, precision @ mean_square / -2]
        log_posterior = log_prior + grid_powers[1:].T @ coefficients
        # Terms below e^−600 are negligible, and would produce slow subnormal numbers.
        density = np.exp(np.maximum(log_posterior - log_posterior.max(0), -600))
        normaliser, first_moment, second_moment = grid_powers @ density
        # All predictors update at once, so undamped steps would oscillate.
        mean = (mean + first_moment / normaliser) / 2
        mean_square = (mean_square + second_moment / normaliser) / 2
    return mean


def compute_signal_probability(correlation: Floats, counts: Ints, influence: Floats) -> Floats:
    """Return the (M,) posterior probabilities that each column's correlations are not pure noise.

    Args:
        correlation: (M, M) observed correlations.
        counts: (M, M) number of rows behind each, which sets its sampling variance.
        influence: (M,) weight of the evidence from each other column.
    """
    variance_ratio = SIGNAL_CORRELATION_STD**2 * counts
    log_bayes_factors = (
        counts * correlation**2 * variance_ratio / (1 + variance_ratio) - np.log1p(variance_ratio)
    ) / 2
    np.fill_diagonal(log_bayes_factors, 0.0)
    log_evidence = np.clip(log_bayes_factors @ influence, -10, 50)
    probability: Floats = 1 / (1 + NOISE_PRIOR_ODDS * np.exp(-log_evidence))
    return probability
