"""SUEL.MF (Algorithms 3 and 4): factorises R = B Λ Bᵀ + Θ by block coordinate descent."""

import numpy as np

from suel.arrays import Floats, Ints
from suel.methods.interface import MethodInput, MethodResult
from suel.methods.latent.factors import (
    TINY,
    build_membership_matrix,
    build_result_from_reliability,
    fit_rank_one,
    zero_diagonal,
)
from suel.methods.latent.groups import find_groups, fit_group_structure

MAX_ITERATIONS = 500
TOLERANCE = 1e-6
# Two strong groups among weak ones identify little more than λ₁λ₂. A weak prior on each λ keeps
# sampling error from assigning all of that product to one of them.
STRENGTH_PRIOR_STD = 0.5


def estimate_weights(method_input: MethodInput) -> MethodResult:
    """Return the weights v / (1 − v²), with reliabilities v from a factorisation of R."""
    groups = find_groups(method_input)
    # A single group implies the same R as M singleton groups.
    fitted_groups = groups if groups.any() else np.arange(len(groups))
    basis, factor_covariance = factorise_correlation(method_input.correlation, fitted_groups)
    reliability = estimate_reliability(method_input, basis, factor_covariance)
    return build_result_from_reliability(reliability, groups, method_input.directions)


def factorise_correlation(correlation: Floats, groups: Ints) -> tuple[Floats, Floats]:
    """Fit `correlation` (M, M) ≈ B Λ Bᵀ + Θ with Θ diagonal, for `groups` (M,), by Algorithm 3.

    Returns:
        The basis B (M, K), whose columns have unit norm and are zero outside their group, and the
        covariance Λ = U V Uᵀ (K, K) of the group factors.
    """
    membership = build_membership_matrix(groups)
    if membership.shape[1] == len(groups):
        return membership, membership.T @ correlation @ membership
    loadings = fit_group_structure(correlation, groups).loadings
    noise_variance = 1 - loadings**2
    basis = eigenvectors = _normalise_columns(membership * loadings[:, np.newaxis])
    for _ in range(MAX_ITERATIONS):
        eigenvalues, eigenvectors = _refine_leading_eigenpairs(
            correlation - np.diag(noise_variance), eigenvectors
        )
        # Equations 10 and 11 fit B U to the eigenvectors W alone, which drifts away from an exact
        # solution when a group has two members. Fitting B Λ Bᵀ to W V Wᵀ does not.
        rotation = basis.T @ eigenvectors
        basis = _normalise_columns(membership * (eigenvectors * eigenvalues**2 @ rotation.T))
        rotation = basis.T @ eigenvectors
        factor_covariance = rotation * eigenvalues @ rotation.T
        previous_variance = noise_variance
        noise_variance = np.clip(1 - (basis @ factor_covariance * basis).sum(1), 0, 1)
        if np.abs(noise_variance - previous_variance).max() < TOLERANCE:
            break
    return basis, factor_covariance


def estimate_reliability(
    method_input: MethodInput, basis: Floats, factor_covariance: Floats
) -> Floats:
    """Return the reliabilities v = B λ (M,), up to their overall sign, by Algorithm 4.

    The strengths λ are fitted to the off-diagonal of `factor_covariance` Λ (K, K), since only that
    part has rank one. `basis` is B (M, K) from `factorise_correlation`.
    """
    factor_std = np.sqrt(np.maximum(np.diag(factor_covariance), TINY))
    if len(factor_std) == 2:
        # Two groups identify only λ₁λ₂, so both get the same magnitude.
        product = np.clip(factor_covariance[0, 1] / factor_std.prod(), -1, 1)
        signs = np.array([1, np.sign(product)])
        strengths = factor_std * (np.sqrt(abs(product)) * signs)
    else:
        variance = (method_input.correlation @ basis * basis).sum(0) + TINY
        precision = zero_diagonal(method_input.counts.max() / np.outer(variance, variance))
        prior_precision = (STRENGTH_PRIOR_STD * factor_std) ** -2
        strengths = fit_rank_one(factor_covariance, precision, factor_std, prior_precision)
    reliability: Floats = basis @ strengths
    return reliability


def _normalise_columns(matrix: Floats) -> Floats:
    """Return `matrix` with each column scaled to unit Euclidean norm."""
    normalised: Floats = matrix / (np.linalg.norm(matrix, axis=0) + TINY)
    return normalised


def _refine_leading_eigenpairs(matrix: Floats, initial_vectors: Floats) -> tuple[Floats, Floats]:
    """Return the K leading eigenvalues and eigenvectors (M, K) of a symmetric `matrix` (M, M).

    They are approximate: one block Krylov step from `initial_vectors` (M, K), in O(M²K) time.
    """
    subspace = np.linalg.qr(np.hstack([initial_vectors, matrix @ initial_vectors]))[0]
    eigenvalues, eigenvectors = np.linalg.eigh(subspace.T @ matrix @ subspace)
    count = initial_vectors.shape[1]
    return eigenvalues[-count:], subspace @ eigenvectors[:, -count:]
