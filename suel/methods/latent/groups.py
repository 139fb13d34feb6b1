"""Algorithm 1 of the SUEL paper: clusters the predictors into latent groups by quartet similarity.

The published methods use these groups. `search.py` finds the groups of the `auto` method.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
lazy from scipy.linalg import qr

from suel.arrays import Floats, Ints
from suel.constants import Clustering
from suel.methods.interface import MAX_STRENGTH, MethodInput
from suel.methods.latent.factors import (
    TINY,
    build_membership_matrix,
    compute_leading_factor,
    zero_diagonal,
)
from suel.methods.latent.goodness_of_fit import MAX_TEST_ROWS, compute_bic
from suel.methods.latent.linkage import compute_average_linkage, cut_dendrogram
from suel.methods.latent.search import renumber_groups
from suel.methods.latent.structure import LatentStructure, ZeroFilledSample, fit_structure

# The search over the group count stops after this many consecutive counts that fit no better.
MAX_STEPS_WITHOUT_IMPROVEMENT = 5
SEARCH_ITERATIONS = 30
FINAL_ITERATIONS = 300
MAX_REASSIGNMENT_ROUNDS = 5


def find_groups(method_input: MethodInput) -> Ints:
    """Return each predictor's latent group index (M,), as the user fixed it or by clustering.

    Unless the user fixed the number of groups, the number with the lowest penalised BIC is used.
    """
    if isinstance(method_input.groups, np.ndarray):
        return method_input.groups
    sample = ZeroFilledSample.from_method_input(method_input)
    sample = replace(sample, row_count=min(sample.row_count, MAX_TEST_ROWS))
    initial_reliability = compute_leading_factor(method_input.correlation)
    similarity = compute_aligned_similarity(method_input.correlation)
    partition_predictors = build_partitioner(similarity, method_input.clustering)
    if method_input.groups is not None:
        groups = partition_predictors(method_input.groups)
        return _refine_groups(sample, groups, initial_reliability, keep_count=True)[1]

    # M singleton groups also cover the case of a single group, which implies the same R.
    predictor_count = len(initial_reliability)
    best_cost, best_groups = _refine_groups(
        sample, np.arange(predictor_count), initial_reliability, keep_count=True
    )
    reference_cost = np.inf
    steps_without_improvement = 0
    for group_count in range(2, predictor_count):
        cost, groups = _refine_groups(
            sample, partition_predictors(group_count), initial_reliability, keep_count=False
        )
        # Splitting a strong group into singletons saves a parameter by equating its factor with
        # the label. A penalty for each group removes that advantage.
        cost += groups.max() * np.log(sample.row_count)
        if cost < best_cost:
            best_cost, best_groups = cost, groups
        if cost < reference_cost:
            reference_cost = cost
            steps_without_improvement = 0
        else:
            steps_without_improvement += 1
        if steps_without_improvement == MAX_STEPS_WITHOUT_IMPROVEMENT:
            break
    return _split_label_equivalent_groups(sample, best_groups)


def fit_group_structure(correlation: Floats, groups: Ints) -> LatentStructure:
    """Fit loadings and strengths to `correlation` (M, M) for fixed `groups` (M,).

    MF starts from these loadings, and CQO takes its signs from them.
    """
    return fit_structure(correlation, groups, compute_leading_factor(correlation), FINAL_ITERATIONS)


def compute_aligned_similarity(correlation: Floats) -> Floats:
    """Return the (M, M) quartet similarity after negating the predictors that are reversed.

    Reversed predictors, which load negatively on the leading factor of `correlation`, would
    otherwise cancel the terms of their groups.
    """
    signs = np.where(compute_leading_factor(correlation) < 0, -1.0, 1.0)
    return compute_quartet_similarity(correlation * np.outer(signs, signs))


def compute_quartet_similarity(correlation: Floats) -> Floats:
    """Return the (M, M) matrix s_ij = Σ r_ij r_kl − r_il r_kj over distinct k, l outside {i, j}.

    This is Definition 2 of the SUEL paper. It is large for two predictors of one latent group.
    """
    r = zero_diagonal(correlation)
    row_sums = r.sum(1)
    row_i_without_j = row_sums[:, np.newaxis] - r
    row_j_without_i = row_sums - r
    sum_outside_pair = row_sums.sum() - 2 * (row_i_without_j + row_j_without_i + r)
    return zero_diagonal(r * sum_outside_pair - row_i_without_j * row_j_without_i + r @ r)


def build_partitioner(similarity: Floats, clustering: Clustering) -> Callable[[int], Ints]:
    """Return a function that maps K to (M,) indices of at most K clusters of `similarity` (M, M).

    `clustering` selects average linkage or spectral clustering.
    """
    if clustering == "spectral":
        return _build_spectral_partitioner(similarity)
    merges, _ = compute_average_linkage(similarity)
    return lambda group_count: renumber_groups(cut_dendrogram(merges, group_count))


def _build_spectral_partitioner(similarity: Floats) -> Callable[[int], Ints]:
    """Return a function that maps K to a normalised spectral clustering of `similarity` (M, M).

    Labels come from a pivoted QR decomposition instead of k-means, so no random seed is needed.
    """
    affinity = np.maximum(similarity, 0)
    affinity = affinity + np.diag(affinity.max(1) + TINY)
    root_degree = np.sqrt(affinity.sum(1))
    eigenvectors = np.linalg.eigh(affinity / np.outer(root_degree, root_degree))[1][:, ::-1]

    def partition_predictors(group_count: int) -> Ints:
        """Return the (M,) group indices from the leading `group_count` eigenvectors."""
        embedding = eigenvectors[:, :group_count]
        pivots = qr(embedding.T, mode="r", pivoting=True)[1][:group_count]
        left, _, right = np.linalg.svd(embedding[pivots].T)
        return renumber_groups(np.abs(embedding @ left @ right).argmax(1))

    return partition_predictors


def _refine_groups(
    sample: ZeroFilledSample, groups: Ints, initial_reliability: Floats, *, keep_count: bool
) -> tuple[float, Ints]:
    """Reassign predictors between `groups` (M,) while that lowers the BIC; return (BIC, groups).

    A weak predictor has a low similarity even to its own group, so clustering often misassigns it.
    With `keep_count` no group may become empty, and otherwise at least two groups must remain.
    """
    best_bic, best_groups = np.inf, groups
    for _ in range(MAX_REASSIGNMENT_ROUNDS):
        structure = fit_structure(
            sample.correlation, groups, initial_reliability, SEARCH_ITERATIONS
        )
        bic = compute_bic(sample, structure)
        if bic >= best_bic:
            break
        best_bic, best_groups = bic, groups
        groups = _assign_nearest_groups(sample, structure)
        has_too_few_groups = groups.max() < (best_groups.max() if keep_count else 1)
        if np.array_equal(groups, best_groups) or has_too_few_groups:
            break
    return best_bic, best_groups


def _split_label_equivalent_groups(sample: ZeroFilledSample, groups: Ints) -> Ints:
    """Return `groups` (M,) with each group whose strength λ is clearly 1 split into singletons.

    The factor of such a group is the label itself, so its members are conditionally independent.
    """
    strengths = np.abs(fit_group_structure(sample.correlation, groups).strengths)
    equals_label = strengths > MAX_STRENGTH - 1e-3
    # λ is measured against the next two groups, with a relative error of 1 / (λ₂ λ₃ √N).
    next_strengths = np.sort(np.r_[0, 0, strengths[~equals_label]])[-2:]
    if next_strengths.prod() * np.sqrt(sample.row_count) < 10:
        return groups
    singleton_labels = -1 - np.arange(len(groups))
    return renumber_groups(np.where(equals_label[groups], singleton_labels, groups))


def _assign_nearest_groups(sample: ZeroFilledSample, structure: LatentStructure) -> Ints:
    """Return the (M,) groups whose factors best explain each predictor's correlations."""
    membership = build_membership_matrix(structure.groups)
    # (M, K) correlation of each predictor with each group's factor.
    factor_correlation = np.where(
        membership > 0,
        structure.loadings[:, np.newaxis],
        np.outer(structure.reliability, structure.strengths),
    )
    projections = zero_diagonal(sample.correlation) @ factor_correlation
    squared_norms = (factor_correlation**2).sum(0) - factor_correlation**2 + TINY
    explained = projections**2 / squared_norms
    # On a tie, a predictor stays in its current group.
    return renumber_groups((explained + 1e-9 * membership).argmax(1))
