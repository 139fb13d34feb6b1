"""Matrix operations for factor models, and the last step that the published methods share."""

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.methods.interface import MethodResult

# A column that is the mean of the others has v near 1, where the weight v / (1 − v²) diverges.
MAX_RELIABILITY = 0.98
MAX_ITERATIONS = 500
TOLERANCE = 1e-7
# Above this size, subspace iteration finds a few eigenvectors faster than a full decomposition.
MAX_DENSE_EIGEN_SIZE = 100
# Added to denominators to avoid division by zero.
TINY = 1e-12


def zero_diagonal(matrix: Floats) -> Floats:
    """Return a copy of the square `matrix` with its diagonal set to 0."""
    off_diagonal: Floats = matrix - np.diag(np.diag(matrix))
    return off_diagonal


def build_membership_matrix(groups: Ints) -> Floats:
    """Return the (M, K) one-hot encoding of `groups` (M,), which holds indices from 0 to K − 1."""
    return np.eye(groups.max() + 1)[groups]


def build_between_group_mask(groups: Ints) -> Bools:
    """Return an (M, M) mask of the pairs in different `groups` (M,), independent given the label.

    A single group implies the same correlations as M singleton groups, and is treated as those.
    """
    labels = groups if groups.any() else np.arange(len(groups))
    is_between: Bools = labels[:, np.newaxis] != labels
    return is_between


def compute_leading_factor(matrix: Floats) -> Floats:
    """Return the u (M,) with a non-negative sum whose u uᵀ is nearest to the symmetric `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    factor: Floats = eigenvectors[:, -1] * np.sqrt(max(eigenvalues[-1], 0))
    return -factor if factor.sum() < 0 else factor


def compute_leading_eigenpairs(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the `count` largest eigenvalues, ascending, and their eigenvectors (M, count).

    `matrix` (M, M) must be positive semidefinite. A large one is solved approximately, by subspace
    iteration from a deterministic start.
    """
    subspace = np.eye(len(matrix))
    if len(matrix) > MAX_DENSE_EIGEN_SIZE:
        subspace = np.cos(np.outer(np.arange(len(matrix)), np.arange(count + 8)))
        for _ in range(12):
            subspace = np.linalg.qr(matrix @ subspace)[0]
    eigenvalues, eigenvectors = np.linalg.eigh(subspace.T @ matrix @ subspace)
    return eigenvalues[-count:], subspace @ eigenvectors[:, -count:]


def fit_rank_one(
    matrix: Floats,
    weights: Floats | Bools,
    bound: Floats | float = 1.0,
    ridge: Floats | float = TINY,
) -> Floats:
    """Return the u (M,) that minimises Σ weights · (matrix − u uᵀ)² / 2 + Σ ridge · u².

    Args:
        matrix: (M, M) symmetric matrix to approximate.
        weights: (M, M) weight of each entry, or a mask of the entries to fit.
        bound: Upper bound on |u|, scalar or (M,).
        ridge: Penalty on u², scalar or (M,).
    """
    weights = weights.astype(np.float64)
    weighted_matrix = weights * matrix
    u = np.clip(compute_leading_factor(np.where(weights > 0, matrix, 0.0)), -bound, bound)
    for _ in range(MAX_ITERATIONS):
        coordinate_optimum = np.clip(weighted_matrix @ u / (weights @ u**2 + ridge), -bound, bound)
        # All entries update at once, so a full step to each one's optimum would overshoot.
        step = (coordinate_optimum - u) / 2
        u = u + step
        if np.abs(step).max() < TOLERANCE:
            break
    return u


def orient_reliability(reliability: Floats, directions: Ints) -> Floats:
    """Return `reliability` (M,) or its negation, which the correlations cannot tell apart.

    The sign agrees with the declared `directions` (M,) of +1, −1 or 0. Failing that, it makes the
    sum positive, or else the first non-zero entry.
    """
    criteria = (directions @ reliability, reliability.sum(), *reliability)
    sign = next((np.sign(value) for value in criteria if abs(value) > 1e-6), 1.0)
    return reliability * sign


def build_result_from_reliability(
    reliability: Floats, groups: Ints, directions: Ints, *, linear: bool = False
) -> MethodResult:
    """Orient and clip the reliabilities v, and return them with the weights that they imply.

    Args:
        reliability: (M,) v, of arbitrary overall sign.
        groups: (M,) group indices, which are passed through.
        directions: (M,) +1, −1 or 0. A predictor that opposes its direction gets weight 0.
        linear: Use v as the weights, instead of v / (1 − v²) from Property 2 of the SUEL paper.
    """
    v = np.clip(orient_reliability(reliability, directions), -MAX_RELIABILITY, MAX_RELIABILITY)
    weights = v if linear else v / (1 - v**2)
    is_excluded = (directions * v < 0) | (np.abs(v) < 1e-6)
    return MethodResult(np.where(is_excluded, 0.0, weights), v, groups)
