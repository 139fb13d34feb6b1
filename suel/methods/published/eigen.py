"""Eigen (Ionita-Laza et al., 2016): a rank-one fit to the correlations between groups."""

from suel.methods.interface import MethodInput, MethodResult
from suel.methods.latent.factors import (
    build_between_group_mask,
    build_result_from_reliability,
    fit_rank_one,
)
from suel.methods.latent.groups import find_groups
from suel.statistics.moments import MIN_OVERLAP


def estimate_weights(method_input: MethodInput) -> MethodResult:
    """Return weights equal to the reliabilities v that fit R_ij ≈ v_i v_j between groups."""
    groups = find_groups(method_input)
    fitted_pairs = build_between_group_mask(groups) & (method_input.counts >= MIN_OVERLAP)
    reliability = fit_rank_one(method_input.correlation, fitted_pairs)
    return build_result_from_reliability(reliability, groups, method_input.directions, linear=True)
