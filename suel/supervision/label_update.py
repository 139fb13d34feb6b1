"""Updates a fit with a local table's labels: its sign, weights, calibration and performance.

Rows may have been chosen for labelling by their scores. A model of the label given the scores holds
however they were chosen, so every metric is estimated for the whole table, with that model's
probabilities for the unlabelled rows.

Shapes use n sampled rows, M predictors, P coefficients and D = OUTCOME_DRAW_COUNT draws. The
coefficients are the intercept, the unsupervised score's slope, M residual terms, and one term for
each predictor with informative missingness.
"""

from dataclasses import dataclass, replace

import numpy as np

from suel.arrays import Bools, Floats
from suel.methods.missing_values import compute_missing_value_scale
from suel.supervision.active_learning import LabelledRows
from suel.supervision.fit_state import FitState, SupervisedEstimate
from suel.supervision.logistic import (
    LaplacePosterior,
    build_coefficient_prior,
    build_design_matrix,
    compute_moderation_factor,
    expit,
    fit_laplace_posterior,
    fit_moderated_posterior,
    logit,
)
from suel.supervision.prior import select_prior
from suel.tables.block_operations import fill_nan_with_zero
from suel.tables.table import Table
from suel.uncertainty.intervals import create_seeded_rng
from suel.uncertainty.outcomes import OUTCOME_DRAW_COUNT, OutcomeDraws, sample_evaluation_rows
from suel.uncertainty.performance import (
    PerformanceEstimate,
    compute_calibration_bins,
    estimate_performance,
    withhold_if_too_few_labels,
)

# The prior standard deviation of the missingness terms' sum, relative to the residual terms'.
MISSINGNESS_PRIOR_SCALE = 0.5
# Performance is estimated under a more flexible model than the fit. Its log-odds are piecewise
# linear in the score with these knots, its slope is almost unconstrained, and the prior standard
# deviation of its residual terms is EVALUATION_RESIDUAL_FACTOR times the fit's.
SPLINE_KNOTS = (-0.5, 0.5, 1.5, 3.0)
KNOT_PRIOR_STD = 0.6
EVALUATION_SLOPE_STD = 5.0
EVALUATION_RESIDUAL_FACTOR = 1.4
# That model is still misspecified, so intervals widen by this times the unlabelled fraction.
MISSPECIFICATION_INFLATION = 0.25
PERFORMANCE_BASIS = "cross-validation on the labelled rows, and a model of the labels for the rest"


@dataclass(frozen=True)
class _RowSample:
    """Holds n labelled and unlabelled rows that represent the whole table.

    Attributes:
        z: (n, M) standardised scores, with 0 for a missing score.
        present_mask: (n, M) False where the score is missing.
        missing_value_scale: (n,) factor that compensates a row's score for its missing values.
        labels: (n,) 0, 1 or NaN.
        row_weights: (n,) number of table rows that each represents, or 0 if only for training.
    """

    z: Floats
    present_mask: Bools
    missing_value_scale: Floats
    labels: Floats
    row_weights: Floats

    @property
    def training_mask(self) -> Bools:
        """Return a mask (n,) of the rows that have a label and at least one score."""
        mask: Bools = ~np.isnan(self.labels) & self.present_mask.any(1)
        return mask

    def compute_scores(self, weights: Floats) -> Floats:
        """Return each row's ensemble score (n,) for `weights` (M,), rescaled for missing values."""
        scores: Floats = self.z @ weights * self.missing_value_scale
        return scores

    def filter_rows(self, row_mask: Bools) -> _RowSample:
        """Return the sample of only the rows where `row_mask` (n,) is True."""
        return _RowSample(*(array[row_mask] for array in vars(self).values()))


def update_with_labels(fit: FitState, z_table: Table, labels: Floats) -> FitState:
    """Return `fit` with weights, calibration and performance updated by logistic regression.

    A prevalence in `fit.diagnostics` is taken to mean that the two classes were sampled separately.
    If the labels lack a class, the weights are unchanged and a warning is added.

    Args:
        fit: The unsupervised fit.
        z_table: The standardised scores of the fitted table.
        labels: 1, 0 or NaN for each row of `z_table`.
    """
    row_indices, row_weights = sample_evaluation_rows(labels)
    table_z = z_table.take_rows(row_indices)
    sample_labels = labels[row_indices]
    has_label = ~np.isnan(sample_labels)
    labelled = LabelledRows(row_indices[has_label], table_z[has_label], sample_labels[has_label])
    fit = replace(fit, labelled_rows=labelled)

    mapping = fit.predictor_mapping
    z = table_z[:, mapping.kept_indices] * mapping.signs[mapping.kept_indices]
    present_mask = z == z
    sample = _RowSample(
        z=fill_nan_with_zero(z),
        present_mask=present_mask,
        missing_value_scale=compute_missing_value_scale(present_mask, fit.factor_contributions),
        labels=sample_labels,
        row_weights=row_weights,
    )

    training_labels = sample_labels[sample.training_mask]
    label_count = len(training_labels)
    positive_count = int(training_labels.sum())
    template = PerformanceEstimate(
        labels=label_count, positives=positive_count, basis=PERFORMANCE_BASIS
    )
    if not 0 < positive_count < label_count:
        performance = withhold_if_too_few_labels(template) if label_count else None
        return fit.ignore_labels(positive_count, label_count, performance)
    return _fit_supervised(fit, sample, template)


def _fit_supervised(fit: FitState, sample: _RowSample, template: PerformanceEstimate) -> FitState:
    """Fit the logistic label model on `sample`, evaluate it, and return `fit` updated with both.

    `sample` must have labels of both classes, and `template` holds their counts.
    """
    training_mask = sample.training_mask
    labels = sample.labels[training_mask]
    basis = fit.coefficient_basis
    missingness_basis = _build_missingness_basis(fit)
    scaled_z = sample.z * sample.missing_value_scale[:, np.newaxis]
    score_design = build_design_matrix(scaled_z, basis, len(labels))
    design = np.column_stack([score_design, ~sample.present_mask @ missingness_basis])
    posterior, prior_std, sign_confidence = _fit_logistic_posterior(
        design[training_mask], labels, fit.diagnostics.sign_confidence
    )

    # Convert the coefficients to the model's form, in units of log-odds. The model adds an offset
    # for each score that is present, so the missingness effects are negated and their sum moves
    # to the intercept.
    coefficients = posterior.mode
    missingness_start = score_design.shape[1]
    weights = basis @ coefficients[1:missingness_start]
    missingness_effects = missingness_basis @ coefficients[missingness_start:]
    intercept = coefficients[0] + missingness_effects.sum()
    scores = sample.compute_scores(weights) - sample.present_mask @ missingness_effects
    unscaled_std = np.sqrt(weights @ fit.covariance @ weights)
    score_std = max(float(unscaled_std * fit.typical_missing_value_scale), 1e-6)

    # Each labelled row is evaluated by the score that it would have had without its own label.
    held_out_scores = scores.copy()
    held_out_scores[training_mask] -= _compute_self_influence(
        design[training_mask], labels, posterior
    )
    held_out_probabilities = expit(intercept + held_out_scores[training_mask])
    calibration_bins = compute_calibration_bins(held_out_probabilities, labels, 1 - labels)

    prevalence = fit.diagnostics.prevalence
    shift = 0.0
    if prevalence is not None:
        shift = _solve_prevalence_shift(prevalence, intercept + scores, sample.row_weights)
    log_odds = _draw_log_odds(design, training_mask, labels, coefficients, prior_std, score_std)

    evaluation_mask = sample.row_weights > 0
    evaluation_sample = sample.filter_rows(evaluation_mask)
    probabilities = expit(log_odds[:, evaluation_mask] + shift)
    outcomes = _draw_outcomes(evaluation_sample, probabilities, prevalence)
    reliability = _compute_reliability_draws(evaluation_sample, outcomes)
    predictor_aucs, performance = _evaluate_against_baselines(
        fit,
        evaluation_sample,
        outcomes,
        held_out_scores[evaluation_mask] / score_std,
        reliability[:, 0],
        replace(template, calibration=calibration_bins),
    )

    positive_fraction = float(outcomes.positives[0].sum() / evaluation_sample.row_weights.sum())
    supervised = SupervisedEstimate(
        weights=weights / score_std,
        offsets=-missingness_effects / score_std if missingness_effects.any() else None,
        reliability=reliability,
        auc=predictor_aucs,
        sign_confidence=sign_confidence,
        prevalence=prevalence or positive_fraction,
        calibration=(float(intercept + shift), score_std),
    )
    return fit.apply_supervised_estimate(supervised, performance)


def _evaluate_against_baselines(
    fit: FitState,
    sample: _RowSample,
    outcomes: OutcomeDraws,
    scores: Floats,
    reliability: Floats,
    template: PerformanceEstimate,
) -> tuple[Floats, PerformanceEstimate]:
    """Evaluate `scores` (n,) against the plain average, the best predictor and unsupervised `fit`.

    `outcomes` are those of the rows in `sample`, and `template` holds the label counts.

    Returns:
        Each predictor's ROC-AUC (M,) in the direction of its `reliability` (M,), and the
        performance of `scores`.
    """
    oriented_z = sample.z * np.where(reliability < 0, -1, 1)
    predictor_aucs = np.array([outcomes.compute_expected_auc(column) for column in oriented_z.T])
    best_index = int(predictor_aucs.argmax())
    baseline_scores = {
        "average": sample.z @ fit.average_weights,
        "best predictor": oriented_z[:, best_index],
        "without labels": sample.compute_scores(fit.estimate.weights),
    }
    template = replace(template, best_predictor=fit.get_predictor_name(best_index))
    return predictor_aucs, estimate_performance(outcomes, scores, baseline_scores, template)


def _build_missingness_basis(fit: FitState) -> Floats:
    """Return the matrix (M, G) that maps a row's missing-value mask to G regression features.

    Each feature is the scaled indicator of one predictor whose missingness is informative.
    """
    names = [fit.get_predictor_name(index) for index in range(len(fit.estimate.weights))]
    is_informative = np.isin(names, fit.diagnostics.telling_gaps)
    coverage = np.diag(fit.covariance)[is_informative]
    total_variance = float(coverage @ (1 - coverage))
    scale = MISSINGNESS_PRIOR_SCALE / np.sqrt(max(total_variance, 0.05))
    basis: Floats = np.eye(len(names))[:, is_informative] * scale
    return basis


def _fit_logistic_posterior(
    design: Floats, labels: Floats, sign_confidence: float
) -> tuple[LaplacePosterior, Floats, float]:
    """Fit a logistic regression of `labels` (n,) on `design` (n, P), with the prior they favour.

    `sign_confidence` is the prior probability that the unsupervised score has the right sign.

    Returns:
        The posterior, the selected prior's standard deviations (P,), and the posterior
        probability of the selected sign.
    """
    coefficient_count = design.shape[1]
    warm_start = np.zeros(coefficient_count)

    def compute_log_evidence(sign: float, residual_std: float) -> float:
        """Return the log evidence under one prior, and store its mode in `warm_start`."""
        prior_mean, prior_std = build_coefficient_prior(coefficient_count, sign, residual_std)
        posterior = fit_laplace_posterior(design, labels, prior_mean, prior_std, warm_start)
        warm_start[:] = posterior.mode
        return posterior.log_evidence

    sign, sign_probability, residual_std = select_prior(compute_log_evidence, sign_confidence)
    prior_mean, prior_std = build_coefficient_prior(coefficient_count, sign, residual_std)
    posterior = fit_laplace_posterior(design, labels, prior_mean, prior_std, warm_start)
    return posterior, prior_std, sign_probability


def _draw_log_odds(
    design: Floats,
    training_mask: Bools,
    labels: Floats,
    coefficients: Floats,
    prior_std: Floats,
    score_std: float,
) -> Floats:
    """Refit with spline terms and a wider prior, and return every row's log-odds (1 + D, n).

    Index 0 gives the posterior mean probability, and the rest are antithetic posterior draws.

    Args:
        design: (n, P) design matrix of all sampled rows.
        training_mask: (n,) the rows to fit on.
        labels: The labels of those rows.
        coefficients: (P,) posterior mode of the original fit.
        prior_std: (P,) prior standard deviations of the original fit.
        score_std: Standard deviation of its log-odds, which is the unit of SPLINE_KNOTS.
    """
    scores = design[:, 1:] @ coefficients[1:] / score_std
    spline_design = np.c_[design, np.maximum(scores[:, np.newaxis] - SPLINE_KNOTS, 0)]
    coefficient_count = spline_design.shape[1]
    knot_count = len(SPLINE_KNOTS)
    spline_prior_mean = np.r_[coefficients[:2], np.zeros(coefficient_count - 2)]
    spline_prior_std = np.r_[
        prior_std[0],
        EVALUATION_SLOPE_STD,
        EVALUATION_RESIDUAL_FACTOR * prior_std[2:],
        np.full(knot_count, KNOT_PRIOR_STD),
    ]
    start = np.r_[coefficients, np.zeros(knot_count)]
    posterior = fit_moderated_posterior(
        spline_design[training_mask], labels, spline_prior_mean, spline_prior_std, start
    )

    normal_draws = create_seeded_rng().standard_normal((coefficient_count, OUTCOME_DRAW_COUNT // 2))
    cholesky = np.linalg.cholesky(posterior.precision)
    errors = spline_design @ np.linalg.solve(cholesky.T, normal_draws)
    log_odds = spline_design @ posterior.mode
    moderated_log_odds = log_odds * compute_moderation_factor((errors**2).mean(1))
    return np.vstack([moderated_log_odds, log_odds + errors.T, log_odds - errors.T])


def _draw_outcomes(
    sample: _RowSample, probabilities: Floats, prevalence: float | None
) -> OutcomeDraws:
    """Return outcome draws for `sample`: from its labels, or else from `probabilities` (1 + D, n).

    If `prevalence` is given, the labelled rows of each class are reweighted toward it.
    """
    is_unlabelled = np.isnan(sample.labels)
    row_weights = sample.row_weights
    probabilities = np.where(is_unlabelled, probabilities, sample.labels)
    if prevalence is not None:
        positive_fraction = np.average(probabilities[0], weights=row_weights)
        class_masks = [sample.labels == 1, sample.labels == 0]
        class_factors = [prevalence / positive_fraction, (1 - prevalence) / (1 - positive_fraction)]
        row_weights = row_weights * np.select(class_masks, class_factors, 1)
    concentration = np.where(is_unlabelled, row_weights, 1)
    outcomes = OutcomeDraws.from_probabilities(probabilities, row_weights, concentration)
    unlabelled_fraction = float(np.average(is_unlabelled, weights=row_weights))
    return replace(outcomes, interval_scale=1 + MISSPECIFICATION_INFLATION * unlabelled_fraction)


def _compute_self_influence(design: Floats, labels: Floats, posterior: LaplacePosterior) -> Floats:
    """Return how much each training row's own label has shifted its fitted log-odds (n,).

    This is the one-Newton-step approximation to leave-one-out for `labels` (n,) on `design` (n, P).
    It leaves out the shift through the intercept and the slope, which reorders no rows.
    """
    probabilities = expit(design @ posterior.mode)
    leverage_terms = np.linalg.solve(posterior.precision, design.T).T * design
    leverage = probabilities * (1 - probabilities) * leverage_terms.sum(1)
    influence: Floats = leverage_terms[:, 2:].sum(1) * (labels - probabilities) / (1 - leverage)
    return influence


def _solve_prevalence_shift(prevalence: float, log_odds: Floats, row_weights: Floats) -> float:
    """Return the constant to add to `log_odds` (n,) so that the mean probability is `prevalence`.

    The mean is weighted by `row_weights` (n,).
    """
    shift = 0.0
    for _ in range(50):
        mean_probability = np.average(expit(log_odds + shift), weights=row_weights)
        shift += logit(prevalence) - logit(float(np.clip(mean_probability, 1e-12, 1 - 1e-12)))
    return shift


def _compute_reliability_draws(sample: _RowSample, outcomes: OutcomeDraws) -> Floats:
    """Return each predictor's correlation with the label (M, 1 + D), under each of the `outcomes`.

    Each correlation is weighted, over the rows of `sample` in which the predictor is present.
    """
    z = sample.z
    row_weights = outcomes.positives + outcomes.negatives
    present_counts = np.maximum(row_weights @ sample.present_mask, 1e-12)
    label_mean = outcomes.positives @ sample.present_mask / present_counts
    z_mean = row_weights @ z / present_counts
    z_variance = row_weights @ z**2 / present_counts - z_mean**2
    covariance = outcomes.positives @ z / present_counts - z_mean * label_mean
    variance_product = np.maximum(z_variance * label_mean * (1 - label_mean), 1e-12)
    correlation: Floats = covariance / np.sqrt(variance_product)
    return correlation.clip(-1, 1).T
