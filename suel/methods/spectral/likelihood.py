"""The `spectral` method (Jaffe and Nadler): weights each vote by its log-likelihood ratio."""

from itertools import compress

import numpy as np

from suel.arrays import Floats
from suel.formatting import format_names
from suel.methods.interface import MethodInput, MethodResult, VoteRates
from suel.methods.latent.factors import TINY, orient_reliability
from suel.methods.spectral import votes


def estimate_weights(method_input: MethodInput) -> MethodResult:
    """Return weights and offsets that make a row's score the log-likelihood ratio of its votes.

    A z above 0 counts as a positive vote. `method_input.z_table` is required.
    """
    z_table = method_input.z_table
    assert z_table, "The spectral method requires method_input.z_table, got None."
    vote_table = z_table.map_blocks(_convert_to_votes)
    mean_vote, v = votes.estimate_vote_moments(vote_table)
    v = orient_reliability(v, method_input.directions)
    delta, prevalence = method_input.delta, method_input.prevalence
    tensor_imbalance = votes.estimate_tensor_imbalance(vote_table, mean_vote, v, delta)
    likelihood_imbalance = votes.estimate_likelihood_imbalance(vote_table, mean_vote, v, delta)
    imbalance = likelihood_imbalance if prevalence is None else 2 * prevalence - 1
    sensitivity, specificity = votes.compute_vote_rates(mean_vote, v, imbalance)

    slope, intercept = votes.compute_log_ratio_coefficients(sensitivity, specificity)
    is_used = (method_input.directions * v >= 0) & (np.abs(v) > 1e-6)
    # A vote is μ + E|z| · z: exactly for a two-valued column, and otherwise by least squares.
    abs_z_sums = z_table.sum_blocks(lambda block: np.nansum(np.abs(block), 0))
    mean_abs_z = abs_z_sums / np.diag(method_input.counts)
    vote_std = np.sqrt(np.maximum(1 - mean_vote**2, TINY))
    graded_names = list(compress(z_table.names, ~method_input.is_two_valued))
    return MethodResult(
        weights=is_used * slope * mean_abs_z,
        reliability=np.clip(v / vote_std, -1, 1),
        groups=np.arange(len(v)),
        offsets=is_used * (slope * mean_vote + intercept),
        votes=VoteRates(
            sensitivity=dict(zip(z_table.names, sensitivity.tolist(), strict=True)),
            specificity=dict(zip(z_table.names, specificity.tolist(), strict=True)),
            imbalance=float(imbalance),
            tensor_imbalance=tensor_imbalance,
            likelihood_imbalance=likelihood_imbalance,
        ),
        warnings=_build_graded_score_warnings(graded_names),
    )


def _build_graded_score_warnings(graded_names: list[str]) -> tuple[str, ...]:
    """Return a warning that the non-binary columns `graded_names` were thresholded, if any."""
    if not graded_names:
        return ()
    warning = (
        f"The spectral method is for votes, and split {format_names(graded_names)} at the mean. "
        "If a value means an abstention, declare it missing (--missing)."
    )
    return (warning,)


def _convert_to_votes(z: Floats) -> Floats:
    """Return +1 where `z` is above 0, −1 where it is at most 0, and NaN where it is missing."""
    return np.sign(np.where(z == 0, -1.0, z))
