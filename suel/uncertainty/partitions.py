"""Detects partitions of the predictors whose parts cannot be compared without labels."""

import numpy as np

from suel.arrays import Bools, Floats
from suel.methods.auto.redundancy import compute_uniqueness
from suel.methods.interface import MethodInput
from suel.methods.latent.factors import compute_leading_eigenpairs, zero_diagonal
from suel.statistics.moments import MIN_OVERLAP

# Each cluster needs this many distinct predictors, and both together this fraction of all.
MIN_CLUSTER_SIZE = 2.5
MIN_CLUSTERED_FRACTION = 0.6
# The mean correlation within each cluster must exceed this, and half of MIN_Z_SCORE standard
# errors of one correlation.
MIN_WITHIN_CORRELATION = 0.1
MIN_Z_SCORE = 5.0
# The two clusters' latent factors must correlate by less than this.
MAX_BETWEEN_CORRELATION = 0.15


def find_disagreeing_clusters(method_input: MethodInput) -> list[Bools]:
    """Return masks (M,) of two clusters that correlate internally but hardly with each other.

    The list is empty if there are no such clusters. `Diagnostics.camps` reports them by name.
    """
    correlation = method_input.correlation
    uniqueness = compute_uniqueness(correlation)
    if uniqueness.sum() < 2 * MIN_CLUSTER_SIZE:
        return []

    loadings = _compute_dominant_loadings(correlation, uniqueness)
    member_masks = np.abs(loadings) > np.abs(loadings).max(1, keepdims=True) / 2
    cluster_sizes = member_masks @ uniqueness
    if cluster_sizes.min() < MIN_CLUSTER_SIZE:
        return []
    if cluster_sizes.sum() < MIN_CLUSTERED_FRACTION * uniqueness.sum():
        return []

    # (2, 2) weighted mean correlations within and between the clusters, over the measured pairs.
    weights = loadings * member_masks * uniqueness
    is_measured = zero_diagonal((method_input.counts >= MIN_OVERLAP).astype(float))
    total_weights = np.maximum(np.abs(weights) @ is_measured @ np.abs(weights).T, 1e-12)
    mean_correlations = weights @ (correlation * is_measured) @ weights.T / total_weights
    within = np.diag(mean_correlations)
    between = mean_correlations[0, 1]

    significance_threshold = MIN_Z_SCORE / np.sqrt(np.median(method_input.counts) + 1) / 2
    are_coherent = within.min() > max(MIN_WITHIN_CORRELATION, significance_threshold)
    # `between` is exactly 0 if no pair across the clusters was measured.
    are_unrelated = between != 0 and between**2 < MAX_BETWEEN_CORRELATION**2 * within.prod()
    return list(member_masks) if are_coherent and are_unrelated else []


def find_disconnected_blocks(method_input: MethodInput) -> list[Bools]:
    """Return masks (M,) of the connected components of predictors, linked by shared rows.

    Two predictors are linked if they share MIN_OVERLAP rows. Isolated predictors are ignored, and
    the list is empty unless there are at least two components.
    """
    adjacency = method_input.counts >= MIN_OVERLAP
    unassigned = adjacency.sum(1) > 1
    blocks = []
    while unassigned.any():
        block = adjacency[unassigned.argmax()]
        while (expanded_block := adjacency[block].any(0)).sum() > block.sum():
            block = expanded_block
        blocks.append(block)
        unassigned &= ~block
    return blocks if len(blocks) > 1 else []


def _compute_dominant_loadings(correlation: Floats, uniqueness: Floats) -> Floats:
    """Return quartimax-rotated loadings (2, M) on the two leading factors of `correlation`.

    Each predictor is weighted by its `uniqueness` (M,), and its smaller loading is set to 0.
    """
    scales = np.sqrt(uniqueness)
    eigenvalues, eigenvectors = compute_leading_eigenpairs(
        correlation * np.outer(scales, scales), 2
    )
    # With each pair of loadings as one complex number, a rotation is a multiplication.
    loadings = (eigenvectors * np.sqrt(np.abs(eigenvalues)) / scales[:, np.newaxis]) @ [1, 1j]
    loadings *= np.exp(-1j * np.angle(uniqueness @ loadings**4) / 4)
    is_first_factor = np.abs(loadings.real) > np.abs(loadings.imag)
    return np.array([loadings.real * is_first_factor, loadings.imag * ~is_first_factor])
