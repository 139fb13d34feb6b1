"""The `average` method: the unweighted mean of z, with declared directions applied."""

import numpy as np

from suel.methods.interface import MethodInput, MethodResult
from suel.methods.latent.factors import build_between_group_mask, fit_rank_one, orient_reliability


def estimate_weights(method_input: MethodInput) -> MethodResult:
    """Return a weight of +1 for each predictor, or −1 where its declared direction is negative.

    The reliability is reported but does not affect the weights. It is a rank-one fit that treats
    the predictors as conditionally independent, except within groups that the user fixed.
    """
    signs = np.where(method_input.directions < 0, -1, 1)
    if isinstance(method_input.groups, np.ndarray):
        groups = method_input.groups
    else:
        groups = np.arange(len(signs))
    reliability = fit_rank_one(method_input.correlation, build_between_group_mask(groups))
    return MethodResult(signs.astype(np.float64), orient_reliability(reliability, signs), groups)
