"""Chooses the overall sign of the reliabilities v, which the correlations do not identify."""

import numpy as np

from suel.arrays import Floats, Ints
from suel.methods.latent.factors import TINY, compute_leading_eigenpairs

# Prior log-odds that a predictor with no declared direction has the majority's direction.
MAJORITY_DIRECTION_LOG_ODDS = 4.0
# Prior log-odds that a declared direction is correct.
DECLARED_DIRECTION_LOG_ODDS = 10.0
# Prior log-odds that the table as a whole is not reversed.
TABLE_DIRECTION_LOG_ODDS = 4.0
# The bound on the log-odds that a predictor's direction receives from correlated predictors.
MAX_POOLED_LOG_ODDS = 6.0


def compute_principal_axis(correlation: Floats, influence: Floats) -> Floats:
    """Return the (M,) loadings on the first principal component of `correlation` (M, M).

    Predictors are weighted by `influence` (M,). The loading of largest magnitude is scaled to +1.
    """
    root_influence = np.sqrt(influence)
    weighted = correlation * np.outer(root_influence, root_influence)
    _, eigenvectors = compute_leading_eigenpairs(weighted, 1)
    axis = eigenvectors[:, 0] / root_influence
    scaled: Floats = axis / axis[np.abs(axis).argmax()]
    return scaled


def compute_soft_signs(values: Floats) -> Floats:
    """Return the signs of `values` (M,), shrunk toward 0 for entries far below the largest."""
    soft_signs: Floats = np.tanh(4 * values / (np.abs(values).max() + TINY))
    return soft_signs


def choose_sign(
    axis: Floats, correlation: Floats, influence: Floats, directions: Ints
) -> tuple[Floats, Floats]:
    """Orient `axis` by a weighted vote of the predictors, which declared directions dominate.

    Args:
        axis: (M,) principal component loadings, of arbitrary overall sign.
        correlation: (M, M) correlation matrix.
        influence: (M,) voting weights, which sum to about 1 over a set of similar predictors.
        directions: (M,) +1 or −1 where declared, otherwise 0.

    Returns:
        `axis` or −`axis`, and the (M,) prior log-odds that each reliability is positive.
    """
    soft_signs = compute_soft_signs(axis)
    is_undeclared = directions == 0
    undeclared_vote = (influence * soft_signs)[is_undeclared].sum()
    majority_log_odds = TABLE_DIRECTION_LOG_ODDS * np.tanh(
        MAJORITY_DIRECTION_LOG_ODDS * undeclared_vote / TABLE_DIRECTION_LOG_ODDS
    )
    declared_log_odds = DECLARED_DIRECTION_LOG_ODDS * directions
    sign = -1.0 if majority_log_odds + declared_log_odds @ soft_signs < 0 else 1.0
    # If the declared directions overrule the majority, the undeclared predictors are reversed too.
    undeclared_log_odds = MAJORITY_DIRECTION_LOG_ODDS * np.clip(1 + sign * majority_log_odds, -1, 1)
    log_odds = np.where(is_undeclared, undeclared_log_odds, declared_log_odds)
    pooled_log_odds = (correlation * np.abs(correlation)) @ (influence * log_odds)
    pooled_log_odds = MAX_POOLED_LOG_ODDS * np.tanh(pooled_log_odds / MAX_POOLED_LOG_ODDS)
    return sign * axis, np.where(is_undeclared, pooled_log_odds, log_odds)
