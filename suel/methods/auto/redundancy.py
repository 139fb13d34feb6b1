"""Measures of how much predictors duplicate each other, so that similar ones share influence."""

import numpy as np

from suel.arrays import Bools, Floats
from suel.methods.interface import MethodInput

# |R|^4 is 1/2 at |R| = 0.84, where predictors start to count as one.
SIMILARITY_EXPONENT = 4
# |R|^64 is 1/2 at |R| = 0.99, where predictors start to count as copies.
COPY_EXPONENT = 64


def find_related_pairs(method_input: MethodInput) -> Bools:
    """Return an (M, M) mask of the pairs in one user-fixed group, or else from one source.

    The diagonal is True. A single group, or fewer than three sources, relates no other pairs.
    """
    groups, sources = method_input.groups, method_input.sources
    is_related = np.eye(len(method_input.directions), dtype=np.bool_)
    if isinstance(groups, np.ndarray):
        if np.ptp(groups):
            is_related |= groups[:, np.newaxis] == groups
    elif sources is not None and len(set(sources.tolist())) >= 3:
        is_related |= sources[:, np.newaxis] == sources
    return is_related


def compute_pair_similarity(correlation: Floats, is_related: Bools) -> Floats:
    """Return the (M, M) similarity of each pair of predictors, from 0 to 1.

    It is R⁴, averaged with the mask `is_related` (M, M) if that marks any off-diagonal pair.
    """
    similarity: Floats = (correlation**2) ** (SIMILARITY_EXPONENT // 2)
    has_related_pairs = is_related.sum() > len(is_related)
    return (similarity + is_related) / 2 if has_related_pairs else similarity


def compute_copy_similarity(correlation: Floats, exponent: int = COPY_EXPONENT) -> Floats:
    """Return |`correlation`| (M, M) raised to `exponent`, which must be a power of two.

    By default this is 1 for a pair of copies, and about 0 unless |R| is above 0.95.
    """
    # The lower bound has a negligible effect on the result, and avoids slow subnormal numbers.
    similarity: Floats = np.maximum(np.abs(correlation), 0.1)
    for _ in range(exponent.bit_length() - 1):  # Squaring is several times as fast as `**`.
        similarity *= similarity
    return similarity


def compute_uniqueness(correlation: Floats) -> Floats:
    """Return (M,) values that are 1/k for each of k near copies, and 1 for a distinct predictor.

    Their sum counts the directions that were chosen independently, since a copy inherits its own.
    """
    uniqueness: Floats = 1 / compute_copy_similarity(correlation).sum(1)
    return uniqueness


def compute_influence(method_input: MethodInput) -> Floats:
    """Return (M,) voting weights that sum to about 1 over each set of similar predictors."""
    correlation = method_input.correlation
    uniqueness = compute_uniqueness(correlation)
    similarity = compute_pair_similarity(correlation, find_related_pairs(method_input))
    influence: Floats = uniqueness / (similarity @ uniqueness)
    return influence
