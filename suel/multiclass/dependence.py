"""Detecting predictors with correlated errors, from the latent groups of their pooled agreement."""

from dataclasses import dataclass, replace

import numpy as np

from suel.arrays import Floats, Ints
from suel.methods.auto.redundancy import compute_copy_similarity
from suel.methods.interface import MethodInput, run_method
from suel.methods.latent.goodness_of_fit import compute_goodness_of_fit
from suel.methods.latent.search import FULL_FIT_ITERATIONS
from suel.methods.latent.structure import ZeroFilledSample, fit_structure
from suel.methods.options import FitOptions
from suel.methods.preparation import prepare_method_input
from suel.multiclass.cooccurrence import CooccurrenceCounts

# Errors count as shared above this correlation: the first if the latent group model fits, and the
# second if it does not. Accurate predictors also correlate, on hard rows that only they get right.
ERROR_CORRELATION_THRESHOLDS = 0.25, 0.5
# How steeply a pair's weight falls with the extent to which its errors are shared.
PAIR_WEIGHT_EXPONENT = 4


@dataclass(frozen=True)
class ErrorDependence:
    """Weights that keep predictors with shared errors from being counted more than once.

    Attributes:
        groups: (M,) latent group of each predictor.
        redundancy_weights: (M,) 1 for an independent predictor, and 1/k for each of k copies.
        pair_weights: (M, M) weight of agreement with predictor j as evidence on predictor i.
    """

    groups: Ints
    redundancy_weights: Floats
    pair_weights: Floats

    @classmethod
    def from_cooccurrence(cls, counts: CooccurrenceCounts, options: FitOptions) -> ErrorDependence:
        """Estimate the dependence from `counts`, using the groups and sources in `options`."""
        moments = counts.to_moments().discount_for_noise()
        predictor_count = len(counts.names)
        if predictor_count < 3:
            independent_pairs = 1 - np.eye(predictor_count)
            return cls(np.arange(predictor_count), np.ones(predictor_count), independent_pairs)
        # Answers are class names, so no predictor can be reversed.
        options = replace(options, directions=dict.fromkeys(counts.names, 1))
        method_input, mapping = prepare_method_input(moments, options)
        distinct_count = len(mapping.kept_indices)
        groups = np.arange(distinct_count)
        shared_errors = np.eye(distinct_count)
        if distinct_count >= 3:
            groups, shared_errors = _estimate_shared_errors(method_input)
        representatives = mapping.representative_index
        shared_errors = shared_errors[np.ix_(representatives, representatives)]
        redundancy_weights = 1 / shared_errors.sum(1)
        pair_weights = (1 - shared_errors) ** PAIR_WEIGHT_EXPONENT * redundancy_weights
        return cls(groups[representatives], redundancy_weights, pair_weights)


def _estimate_shared_errors(method_input: MethodInput) -> tuple[Ints, Floats]:
    """Return the (M,) latent groups, and the (M, M) extent, 0 to 1, to which pairs share errors."""
    result = run_method("auto", method_input)
    sample = ZeroFilledSample.from_method_input(method_input)
    groups = result.groups
    reliability = result.reliability
    correlation = method_input.correlation
    # Two groups do not identify which is the more reliable, so only near-copies count.
    if len(np.unique(groups)) < 3:
        return groups, compute_copy_similarity(correlation)
    structure = fit_structure(sample.correlation, groups, reliability, FULL_FIT_ITERATIONS)
    confidence = compute_goodness_of_fit(sample, structure).fit_confidence
    if method_input.noise:
        # Under a study's noise nearly any table passes the test, and any pair may correlate a bit.
        threshold = min(ERROR_CORRELATION_THRESHOLDS[1] + method_input.noise, 0.9)
    else:
        threshold = float(np.interp(1 - confidence, (0, 1), ERROR_CORRELATION_THRESHOLDS))
    error_variance = 1 - reliability**2
    error_covariance = correlation - np.outer(reliability, reliability)
    error_correlation = error_covariance / np.sqrt(np.outer(error_variance, error_variance))
    excess = ((error_correlation - threshold) / (1 - threshold)).clip(0, 1)
    shared_errors = excess * (groups[:, np.newaxis] == groups)
    return groups, np.maximum(shared_errors, compute_copy_similarity(correlation))
