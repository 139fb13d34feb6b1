"""Computes the `Diagnostics` of any method's result, without labels."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, log, sqrt
from statistics import NormalDist
from typing import Any

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.methods.auto.direction import (
    DECLARED_DIRECTION_LOG_ODDS,
    MAJORITY_DIRECTION_LOG_ODDS,
    TABLE_DIRECTION_LOG_ODDS,
    compute_soft_signs,
)
from suel.methods.auto.redundancy import compute_influence
from suel.methods.interface import MethodInput, MethodResult
from suel.methods.latent.goodness_of_fit import (
    GoodnessOfFit,
    compute_goodness_of_fit,
    compute_unweighted_goodness_of_fit,
)
from suel.methods.latent.search import FULL_FIT_ITERATIONS, STRONG_LOADING, renumber_groups
from suel.methods.latent.structure import LatentStructure, ZeroFilledSample, fit_structure
from suel.methods.predictor_mapping import PredictorMapping
from suel.statistics.moments import MIN_OVERLAP
from suel.uncertainty.diagnostics import MIN_AGREEMENT_ROWS, NEGLIGIBLE_NOISE_STD, Diagnostics
from suel.uncertainty.intervals import compute_central_intervals, compute_rank_intervals
from suel.uncertainty.partitions import find_disagreeing_clusters, find_disconnected_blocks
from suel.uncertainty.reliability_draws import (
    draw_misspecified_reliability,
    draw_posterior_reliability,
)

# The model is rejected if its goodness-of-fit test has a p-value below this.
SIGNIFICANCE_LEVEL = 0.01
# Below this probability, the overall sign is reported as doubtful.
MIN_SIGN_CONFIDENCE = 0.85
# Agreement requires this z-score for the correlations, and this |v| for at least one predictor.
AGREEMENT_Z_SCORE = 3.0
MIN_AGREEMENT_RELIABILITY = 0.2
# A predictor needs two others that share MIN_AGREEMENT_ROWS of its rows, and this fraction of them.
MIN_OVERLAP_FRACTION = 0.15
# The goodness-of-fit test ignores privacy noise up to this fraction of the error variance of R.
MAX_IGNORED_NOISE_RATIO = 0.01


def compute_diagnostics(
    method_input: MethodInput, estimate: MethodResult, mapping: PredictorMapping
) -> Diagnostics:
    """Return the intervals, the model test and the warning flags of a fit, without using labels.

    Args:
        method_input: The statistics that the method was given.
        estimate: The method's result, with weights at the scale of the model's scores.
        mapping: Maps the predictors of `method_input` to the table's, by which results are keyed.
    """
    names = mapping.names
    prevalence = method_input.prevalence
    reliability = estimate.reliability
    has_signal = bool(reliability.any())

    sample = ZeroFilledSample.from_method_input(method_input)
    structure = fit_structure(
        sample.correlation, renumber_groups(estimate.groups), reliability, FULL_FIT_ITERATIONS
    )
    fit_test = _run_fit_test(sample, structure, method_input.noise)
    model_fits = _is_model_accepted(fit_test)
    is_identifiable = structure.is_identifiable and has_signal

    # The posterior accounts for fewer than three groups, but not for an undetected group among
    # four predictors.
    if model_fits and has_signal and (is_identifiable or len(structure.group_sizes) < 3):
        direction_log_odds = _compute_direction_log_odds(method_input.directions, reliability)
        draws = draw_posterior_reliability(sample, structure, direction_log_odds)
    elif has_signal:
        draws = draw_misspecified_reliability(method_input, reliability)
    else:
        draws = np.outer(np.sign(estimate.weights), np.linspace(0, 1, 21))

    sign_confidence = compute_sign_confidence(
        method_input, reliability if has_signal else estimate.weights, mapping.has_majority_sign
    )
    unavailable_reason = _explain_missing_probabilities(
        method_input, model_fits, is_identifiable, sign_confidence
    )
    auc = None
    calibration = None
    if unavailable_reason is None and prevalence is not None:
        implied_auc = compute_implied_auc(method_input, reliability, prevalence, sample.coverage)
        auc = key_auc_by_name(mapping, implied_auc)
        calibration = compute_implied_calibration(sample, estimate, prevalence)

    table_draws = mapping.expand_signed(draws)
    table_reliability = mapping.expand_result(estimate).reliability
    reliability_intervals = compute_central_intervals(table_draws, table_reliability)
    rank_intervals = compute_rank_intervals(table_draws, table_reliability)
    thin_overlap_indices = mapping.kept_indices[_find_thin_overlap(method_input)]
    return Diagnostics(
        reliability_interval=key_pairs_by_name(names, reliability_intervals),
        rank_interval=key_pairs_by_name(names, rank_intervals),
        agreement=has_significant_agreement(method_input, estimate),
        few_rows=bool(np.diag(method_input.counts).max() < MIN_AGREEMENT_ROWS),
        model_fits=model_fits,
        fit_statistic=fit_test.statistic,
        fit_freedom=fit_test.degrees_of_freedom,
        fit_p_value=fit_test.p_value,
        sign_confidence=sign_confidence,
        doubtful_sign=sign_confidence < MIN_SIGN_CONFIDENCE,
        identifiable=is_identifiable,
        thin_overlap=tuple(sorted(names[index] for index in thin_overlap_indices)),
        prevalence=None if prevalence is None else float(prevalence),
        auc=auc,
        calibration=calibration,
        withheld=unavailable_reason,
        noise=method_input.noise,
        camps=tuple(map(mapping.select_names, find_disagreeing_clusters(method_input))),
        blocks=tuple(map(mapping.select_names, find_disconnected_blocks(method_input))),
    )


def has_significant_agreement(method_input: MethodInput, estimate: MethodResult) -> bool:
    """Return whether the predictors correlate beyond chance, and at least one has a useful |v|.

    Only pairs from different `estimate.groups` are tested, if there are any. Σ n r² detects
    correlations of either sign, and Σ √n r detects many weak ones that are all positive.
    """
    is_measured = np.triu(method_input.counts >= MIN_OVERLAP, 1)
    is_between_groups = is_measured & (estimate.groups != estimate.groups[:, np.newaxis])
    signs = np.where(method_input.directions < 0, -1, 1)
    pair_z_scores = np.sqrt(method_input.counts) * method_input.correlation * np.outer(signs, signs)
    z_scores = pair_z_scores[is_between_groups if is_between_groups.any() else is_measured]

    chi_square = GoodnessOfFit(float(z_scores @ z_scores), len(z_scores), is_testable=True)
    sum_threshold = 2 * AGREEMENT_Z_SCORE * sqrt(len(z_scores))
    is_significant = chi_square.z_score > AGREEMENT_Z_SCORE or z_scores.sum() > sum_threshold
    return bool(is_significant and np.abs(estimate.reliability).max() >= MIN_AGREEMENT_RELIABILITY)


def compute_sign_confidence(
    method_input: MethodInput, reliability: Floats, voting_mask: Bools
) -> float:
    """Return the probability that `reliability` (M,) has the right overall sign, not its negation.

    The log-odds are those of a weighted sign test on the undeclared predictors in `voting_mask`
    (M,), plus a fixed amount for or against from each declared direction.
    """
    directions = method_input.directions
    soft_signs = compute_soft_signs(reliability)
    votes = (compute_influence(method_input) * soft_signs)[voting_mask & (directions == 0)]
    # logit(Φ(z)) ≈ 1.7 z
    vote_log_odds = 1.7 * votes.sum() / sqrt(max(np.abs(votes).sum(), 1))
    vote_log_odds = np.clip(vote_log_odds, -TABLE_DIRECTION_LOG_ODDS, TABLE_DIRECTION_LOG_ODDS)
    log_odds = vote_log_odds + DECLARED_DIRECTION_LOG_ODDS * directions @ soft_signs
    return 1 / (1 + exp(-float(np.clip(log_odds, -30, 30))))


def compute_implied_auc(
    method_input: MethodInput, reliability: Floats, prevalence: float, coverage: Floats
) -> Floats:
    """Return each predictor's ROC-AUC (M,), as implied by its `reliability` and the `prevalence`.

    It is exact for a two-valued predictor, and for one that is normal with equal variance in both
    classes. `coverage` (M,) is the fraction of rows that have a score. A missing score counts as
    the mean, and is assumed to be independent of the label.
    """
    normal_cdf = np.vectorize(NormalDist().cdf)
    mean_difference = np.abs(reliability) / sqrt(prevalence * (1 - prevalence))
    effect_size = mean_difference / np.sqrt(np.maximum(1 - reliability**2, 1e-6))
    vote_range = np.sqrt(4 + method_input.skewness**2)
    vote_auc = np.minimum(1 + mean_difference / vote_range, 2) / 2

    # Of a positive and a negative row, both may have a score, or one, or neither (a tie).
    both_present_auc = normal_cdf(effect_size / sqrt(2))
    one_present_auc = (
        normal_cdf(prevalence * effect_size) + normal_cdf((1 - prevalence) * effect_size)
    ) / 2
    both_present_gain, one_present_gain = (
        np.where(method_input.is_two_valued, vote_auc, [both_present_auc, one_present_auc]) - 0.5
    )
    auc: Floats = (
        0.5 + coverage**2 * both_present_gain + 2 * coverage * (1 - coverage) * one_present_gain
    )
    return auc


def compute_implied_calibration(
    sample: ZeroFilledSample, estimate: MethodResult, prevalence: float
) -> tuple[float, float]:
    """Return (intercept, slope) of the log-odds of a positive, as a line in the ensemble score.

    This is linear discriminant analysis without labels: the score's covariance with the label
    follows from `estimate.reliability`, and with `prevalence` it gives the two class means.
    """
    scaled_weights = estimate.weights * np.sqrt(sample.coverage)
    score_variance = float(scaled_weights @ sample.correlation @ scaled_weights)
    label_covariance = float(estimate.weights @ (sample.coverage * estimate.reliability))
    score_mean = 0.0 if estimate.offsets is None else float(estimate.offsets @ sample.coverage)

    mean_difference = label_covariance / sqrt(prevalence * (1 - prevalence))
    within_class_variance = max(score_variance - label_covariance**2, 0.02 * score_variance)
    slope = mean_difference / within_class_variance
    midpoint = score_mean + mean_difference * (0.5 - prevalence)
    return log(prevalence / (1 - prevalence)) - slope * midpoint, slope


def key_pairs_by_name(names: Sequence[str], pairs: Floats | Ints) -> dict[str, Any]:
    """Return a dict from each of the M `names` to its row of `pairs` (M, 2), as a tuple."""
    # Adding 0 turns −0.0 into 0.0.
    return dict(zip(names, map(tuple, (pairs + 0).tolist()), strict=True))


def key_auc_by_name(mapping: PredictorMapping, auc: Floats) -> dict[str, float]:
    """Return a dict from each table predictor's name to its representative's entry in `auc`.

    An unusable predictor has no representative, and gets a ROC-AUC of 0.5.
    """
    indices = mapping.representative_index
    table_auc = np.where(indices >= 0, auc[indices], 0.5)
    return dict(zip(mapping.names, table_auc.tolist(), strict=True))


def _run_fit_test(
    sample: ZeroFilledSample, structure: LatentStructure, noise_std: float
) -> GoodnessOfFit:
    """Return the goodness-of-fit test of `structure` against the correlations in `sample`.

    `noise_std` is that of the privacy noise in one correlation. Such noise alone fails the standard
    test on highly correlated predictors, so a failure is retested with the weaker unweighted test.
    """
    fit_test = compute_goodness_of_fit(sample, structure)
    is_noise_relevant = noise_std**2 * sample.row_count > MAX_IGNORED_NOISE_RATIO
    if _is_model_accepted(fit_test) is False and is_noise_relevant:
        # Noise can also split one large group into several that look like excellent predictors.
        second_strength = np.sort(np.abs(np.r_[0, structure.strengths]))[-2]
        is_testable = noise_std <= NEGLIGIBLE_NOISE_STD and second_strength < STRONG_LOADING
        unweighted_test = compute_unweighted_goodness_of_fit(sample, structure)
        return replace(unweighted_test, is_testable=is_testable)
    return fit_test


def _is_model_accepted(fit_test: GoodnessOfFit) -> bool | None:
    """Return whether the p-value of `fit_test` reaches SIGNIFICANCE_LEVEL, or None without one."""
    return None if fit_test.p_value is None else fit_test.p_value >= SIGNIFICANCE_LEVEL


def _compute_direction_log_odds(directions: Ints, reliability: Floats) -> Floats:
    """Return the prior log-odds (M,) that each predictor's v is positive.

    The magnitude is larger where `directions` (M,) declares one. The sign is flipped wherever it
    opposes the fitted `reliability` (M,), since intervals are conditional on the fitted signs.
    """
    log_odds = np.where(
        directions == 0, MAJORITY_DIRECTION_LOG_ODDS, DECLARED_DIRECTION_LOG_ODDS * directions
    )
    oriented_log_odds: Floats = log_odds * np.where(log_odds * reliability < 0, -1, 1)
    return oriented_log_odds


def _find_thin_overlap(method_input: MethodInput) -> Bools:
    """Return a mask (M,) of the predictors that share enough rows with fewer than two others."""
    present_counts = np.diag(method_input.counts)
    # Under privacy noise the counts are discounted, so only the relative minimum applies.
    absolute_minimum = 0 if method_input.noise else MIN_AGREEMENT_ROWS
    required_counts = np.maximum(absolute_minimum, MIN_OVERLAP_FRACTION * present_counts)
    overlap_counts = method_input.counts - np.diag(present_counts)
    partner_counts = (overlap_counts >= required_counts[:, np.newaxis]).sum(1)
    thin_mask: Bools = partner_counts < min(2, len(present_counts) - 1)
    return thin_mask


def _explain_missing_probabilities(
    method_input: MethodInput,
    model_fits: bool | None,
    is_identifiable: bool,
    sign_confidence: float,
) -> str | None:
    """Return a user message on why probabilities and AUCs are unavailable, or None if available."""
    if method_input.noise > NEGLIGIBLE_NOISE_STD:
        reason = "the study's noise hides how accurate the score is. Judge it against some labels"
    elif not is_identifiable:
        reason = "there are too few independent groups to measure accuracy. Give some labels"
    elif model_fits is None:
        reason = "too few rows hold each pair of predictors to test the model. Give some labels"
    elif not model_fits:
        reason = "the predictors share errors that the model does not explain. Give some labels"
    elif sign_confidence < MIN_SIGN_CONFIDENCE:
        reason = "the overall sign is a close call. Declare a direction, or give some labels"
    elif method_input.prevalence is None:
        reason = "correlations do not reveal the prevalence. Give it (--prevalence), or some labels"
    else:
        return None
    return f"There are no probabilities or per-predictor AUC, because {reason}."
