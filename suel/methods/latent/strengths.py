"""Bayesian shrinkage of the group strengths λ, which a fit on few rows can push to ±1."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from suel.arrays import Floats
from suel.methods.interface import MAX_STRENGTH
from suel.methods.latent.factors import TINY
from suel.methods.latent.structure import CONVERGENCE_TOLERANCE, LatentStructure, ZeroFilledSample

# The prior on λ is normal about ±STRENGTH_PRIOR_MEAN, signed by the members' prior directions.
STRENGTH_PRIOR_MEAN = 0.3
STRENGTH_PRIOR_STD = 0.4
MAX_MEAN_FIELD_ITERATIONS = 60


@dataclass(frozen=True)
class GroupComposites:
    """Describes each group's composite: the best linear estimate of its factor, at unit variance.

    A composite has correlation c = `factor_correlation` · λ with the label.

    Attributes:
        factor_correlation: (K,) correlation of each composite with its group's factor.
        correlation: (K, K) observed correlations Q between the composites, with a zero diagonal.
            Q_kl has mean c_k c_l and sampling variance (1 − c_k²)(1 − c_l²) / n for n rows.
        prior_mean: (K,) prior mean of c. Its prior standard deviation is
            `factor_correlation` · STRENGTH_PRIOR_STD.
    """

    factor_correlation: Floats
    correlation: Floats
    prior_mean: Floats

    @classmethod
    def from_structure(
        cls, sample: ZeroFilledSample, structure: LatentStructure, direction_log_odds: Floats
    ) -> GroupComposites:
        """Compute the composites of the groups in `structure`, and their correlations in `sample`.

        `direction_log_odds` (M,) is the prior log-odds that each reliability is positive.
        """
        groups, signal_to_noise = structure.groups, structure.signal_to_noise
        composite_std = np.sqrt(signal_to_noise * (1 + signal_to_noise))
        coefficients = structure.loadings / structure.noise_variance / composite_std[groups]
        factor_correlation = signal_to_noise / composite_std
        prior_signs = np.tanh(np.bincount(groups, direction_log_odds * structure.loadings))
        predictor_correlation = structure.sum_rows_by_group(coefficients, sample.correlation)
        correlation = structure.sum_rows_by_group(coefficients, predictor_correlation.T)
        np.fill_diagonal(correlation, 0.0)
        prior_mean = STRENGTH_PRIOR_MEAN * prior_signs * factor_correlation
        return cls(factor_correlation, correlation, prior_mean)


def shrink_strengths(
    sample: ZeroFilledSample, structure: LatentStructure, direction_log_odds: Floats
) -> LatentStructure:
    """Return `structure` with its strengths λ replaced by their mean-field posterior means.

    `direction_log_odds` (M,) is the prior log-odds that each reliability is positive. A structure
    with a single group is returned unchanged.
    """
    if len(structure.group_sizes) == 1:
        return structure
    if len(structure.group_sizes) == 2:
        strengths = _shrink_two_group_strengths(sample, structure, direction_log_odds)
        return replace(structure, strengths=strengths)
    composites = GroupComposites.from_structure(sample, structure, direction_log_odds)
    factor_correlation = composites.factor_correlation
    prior_precision = (factor_correlation * STRENGTH_PRIOR_STD) ** -2
    bound = factor_correlation * MAX_STRENGTH
    # The posterior moments of c, each composite's correlation with the label.
    mean = factor_correlation * structure.strengths
    mean_square = mean * mean
    for _ in range(MAX_MEAN_FIELD_ITERATIONS):
        # The precision of Q_kl is weight_k · weight_l.
        weight = sqrt(sample.row_count) / (1 - mean * mean)
        variance = 1 / (prior_precision + weight * (weight @ mean_square - weight * mean_square))
        data_term = weight * (composites.correlation @ (weight * mean))
        target = (prior_precision * composites.prior_mean + data_term) * variance
        target = np.minimum(np.maximum(target, -bound), bound)
        mean = (mean + target) / 2
        mean_square = (mean_square + target * target + variance) / 2
        if np.abs(mean - target).max() < CONVERGENCE_TOLERANCE:
            break
    return replace(structure, strengths=mean / factor_correlation)


def _shrink_two_group_strengths(
    sample: ZeroFilledSample, structure: LatentStructure, direction_log_odds: Floats
) -> Floats:
    """Return the (2,) posterior strengths of a `structure` with exactly two groups.

    The group with the higher signal-to-noise ratio keeps its sign. The other follows its members'
    `direction_log_odds` (M,), unless its correlation with the first clearly contradicts them.
    """
    groups, loadings = structure.groups, structure.loadings
    composites = GroupComposites.from_structure(sample, structure, direction_log_odds)
    magnitude = max(abs(structure.strengths[0]), STRENGTH_PRIOR_MEAN)
    dominant = structure.signal_to_noise.argmax()
    other = 1 - dominant
    signs = np.copysign(1, structure.strengths)
    expected_correlation = magnitude**2 * composites.factor_correlation.prod()
    loading_sums = np.bincount(groups, np.abs(loadings)) + TINY
    prior_log_odds = np.bincount(groups, direction_log_odds * loadings) / loading_sums
    half_log_likelihood_ratio = (
        sample.row_count * expected_correlation * composites.correlation[0, 1] * signs[dominant]
    )
    signs[other] = np.tanh(half_log_likelihood_ratio + prior_log_odds[other] / 2)
    strengths: Floats = magnitude * signs
    return strengths
