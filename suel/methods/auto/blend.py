"""The `auto` method: blends the latent-group model's optimal weights with a robust consensus.

The latent-group model gets more of the blend the better it fits and the more constraints the
goodness-of-fit test checked. docs/methods.md has the equations.
"""

from dataclasses import replace
from math import sqrt

import numpy as np

from suel.arrays import Floats
from suel.methods.auto.consensus import MISFIT_STD, compute_consensus_weights, fit_consensus
from suel.methods.interface import MAX_STRENGTH, MethodInput, MethodResult
from suel.methods.latent.goodness_of_fit import compute_goodness_of_fit
from suel.methods.latent.groups import find_groups
from suel.methods.latent.search import FULL_FIT_ITERATIONS, find_structure, renumber_groups
from suel.methods.latent.strengths import shrink_strengths
from suel.methods.latent.structure import ZeroFilledSample, fit_structure

# The value of rows × constraints at which a latent-group model that fits gets half of the blend.
HALF_BLEND_CONSTRAINT_ROWS = 1500
# Its fraction of the blend with three groups or fewer, which do not constrain each other.
UNCONSTRAINED_BLEND_FRACTION = 0.4
# The degrees of freedom at which passing the test reduces the consensus's misfit by a quarter.
HALF_CONFIDENCE_DEGREES_OF_FREEDOM = 50
# With fewer degrees of freedom than this, real predictors often pass the test by chance.
MIN_RELIABLE_DEGREES_OF_FREEDOM = 20


def estimate_weights(method_input: MethodInput) -> MethodResult:
    """Return a blend of the latent-group model's weights and the consensus weights.

    If the goodness-of-fit test rejects the latent-group model, the weights and reliabilities are
    those of the consensus alone.
    """
    fixed_groups = None
    if method_input.groups is not None:
        fixed_groups = renumber_groups(find_groups(method_input))
    sample = ZeroFilledSample.from_method_input(method_input)
    method_input = replace(method_input, groups=fixed_groups)
    compute_consensus = fit_consensus(method_input)
    consensus = compute_consensus(MISFIT_STD)
    if fixed_groups is None:
        structure = find_structure(method_input, sample, consensus.reliability)
    else:
        structure = fit_structure(
            sample.correlation, fixed_groups, consensus.reliability, FULL_FIT_ITERATIONS
        )
    goodness = compute_goodness_of_fit(sample, structure)
    fit_confidence = goodness.fit_confidence
    if not fit_confidence:
        weights = compute_consensus_weights(method_input, consensus)
        return MethodResult(weights, consensus.reliability, structure.groups)

    # Passing a test with many degrees of freedom shows that the misfit is below its default.
    degrees = goodness.degrees_of_freedom
    confidence = fit_confidence * degrees / (degrees + HALF_CONFIDENCE_DEGREES_OF_FREEDOM)
    consensus = compute_consensus(MISFIT_STD * (1 - confidence / 2))
    consensus_weights = compute_consensus_weights(method_input, consensus)

    posterior = shrink_strengths(sample, structure, consensus.direction_log_odds)
    # The structure describes zero-filled z, whose standard deviation is √coverage.
    filled_std = np.sqrt(sample.coverage)
    latent_weights = posterior.compute_weights()
    opposes_direction = method_input.directions * latent_weights < 0
    latent_weights = np.where(opposes_direction, 0.0, latent_weights / filled_std)
    latent_reliability = np.clip(posterior.reliability / filled_std, -MAX_STRENGTH, MAX_STRENGTH)

    latent_weights = _scale_to_unit_variance(latent_weights, sample)
    consensus_weights = _scale_to_unit_variance(consensus_weights, sample)
    fraction = fit_confidence * _compute_blend_fraction(
        sample.row_count, degrees, posterior.strengths
    )
    return MethodResult(
        weights=fraction * latent_weights + (1 - fraction) * consensus_weights,
        reliability=fit_confidence * latent_reliability
        + (1 - fit_confidence) * consensus.reliability,
        groups=structure.groups,
    )


def _compute_blend_fraction(row_count: float, degrees_of_freedom: int, strengths: Floats) -> float:
    """Return the fraction of the blend, from 0 to 1, for a latent-group model that passes its test.

    It grows with `row_count` times the K(K − 3)/2 constraints that K groups place on each other's
    `strengths` λ (K,). It is discounted for few `degrees_of_freedom`, and for a λ near 1, which
    puts all weight on one group and also arises when two dependent predictors pass as independent.
    """
    group_count = len(strengths)
    min_residual_variance = 1 - float((strengths**2).max())
    discount = (
        min(1, degrees_of_freedom / MIN_RELIABLE_DEGREES_OF_FREEDOM)
        * min(1, 2 * min_residual_variance) ** 3
    )
    if group_count <= 3:
        return discount * UNCONSTRAINED_BLEND_FRACTION
    constraint_rows = discount * row_count * group_count * (group_count - 3) / 2
    return constraint_rows / (constraint_rows + HALF_BLEND_CONSTRAINT_ROWS)


def _scale_to_unit_variance(weights: Floats, sample: ZeroFilledSample) -> Floats:
    """Return `weights` (M,) rescaled so that the combined score has unit variance in `sample`."""
    scaled = weights * np.sqrt(sample.coverage)
    return weights / sqrt(max(float(scaled @ sample.correlation @ scaled), 1e-24))
