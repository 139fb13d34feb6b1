"""SUEL.CQO (Algorithm 2): constrained least squares on the logarithms of the correlations.

With d = log |b| and l = log |λ|, log |R_ij| is d_i + d_j within a group, and d_i + d_j + l_k + l_m
between groups k and m.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from suel.arrays import Floats, Ints
from suel.methods.interface import MethodInput, MethodResult
from suel.methods.latent.factors import (
    build_membership_matrix,
    build_result_from_reliability,
    zero_diagonal,
)
from suel.methods.latent.groups import find_groups, fit_group_structure

# Resolves underdetermined systems: two groups get equal λ, since only the product is identified.
RIDGE_PENALTY = 1e-9
# A lower bound on 1 − r². The precision of log |r| would otherwise grow without bound as |r| nears
# 1, where the model is least accurate.
MIN_UNEXPLAINED_VARIANCE = 0.25


def estimate_weights(method_input: MethodInput) -> MethodResult:
    """Return the weights v / (1 − v²), with |v| from CQO and its signs from a latent-group fit."""
    correlation = method_input.correlation
    groups = find_groups(method_input)
    magnitudes = estimate_reliability_magnitudes(correlation, method_input.counts, groups)
    signs = np.sign(fit_group_structure(correlation, groups).reliability)
    return build_result_from_reliability(signs * magnitudes, groups, method_input.directions)


def estimate_reliability_magnitudes(correlation: Floats, counts: Ints, groups: Ints) -> Floats:
    """Return |v| (M,) by precision-weighted least squares on log |R|, subject to |b|, |λ| ≤ 1.

    These are Equations 6 and 7 of the SUEL paper, with s = p = 0.

    Args:
        correlation: (M, M) correlation matrix R.
        counts: (M, M) number of rows behind each correlation.
        groups: (M,) group indices from 0.
    """
    abs_correlation = np.abs(zero_diagonal(correlation))
    unexplained = np.maximum(1 - abs_correlation**2, MIN_UNEXPLAINED_VARIANCE)
    precision = counts * abs_correlation**2 / unexplained**2
    if not precision.any():
        return np.zeros(len(groups))
    membership = build_membership_matrix(groups)
    log_correlation = np.log(np.where(abs_correlation > 0, abs_correlation, 1.0))
    normal_matrix, right_side = _build_normal_equations(
        log_correlation, precision / precision.max(), membership
    )
    # With the normal matrix as L Lᵀ, the problem is non-negative least squares in −(d, l).
    lower = np.linalg.cholesky(normal_matrix + RIDGE_PENALTY * np.eye(len(normal_matrix)))
    target = -solve_triangular(lower, right_side, lower=True)
    solution = -nnls(lower.T, target, maxiter=30 * len(normal_matrix))[0]
    log_loadings, log_strengths = solution[: len(groups)], solution[len(groups) :]
    magnitudes: Floats = np.exp(log_loadings + membership @ log_strengths) * precision.any(1)
    return magnitudes


def _build_normal_equations(
    log_correlation: Floats, pair_weights: Floats, membership: Floats
) -> tuple[Floats, Floats]:
    """Return AᵀWA (M + K, M + K) and AᵀWy (M + K,) for the log loadings and log strengths.

    The design matrix A has one row for each of the M(M − 1)/2 pairs, and is never formed.

    Args:
        log_correlation: (M, M) responses y = log |R|.
        pair_weights: (M, M) least-squares weights W, with a zero diagonal.
        membership: (M, K) one-hot group indicators.
    """
    between_weights = pair_weights * (1 - membership @ membership.T)
    loading_block = np.diag(pair_weights.sum(1)) + pair_weights
    cross_block = (np.diag(between_weights.sum(1)) + between_weights) @ membership
    strength_block = membership.T @ cross_block
    normal_matrix = np.block([[loading_block, cross_block], [cross_block.T, strength_block]])
    loading_side = (pair_weights * log_correlation).sum(1)
    strength_side = (between_weights * log_correlation).sum(1) @ membership
    return normal_matrix, np.concatenate([loading_side, strength_side])
