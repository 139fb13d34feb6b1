"""Updates a fit with a study's labels, of which only the pooled class means are known.

The difference d of the class means of z equals Σγ, where Σ is the covariance of z and γ is
proportional to the optimal weights. That is linear in γ, so the prior in `prior.py` gives a normal
posterior.

Shapes use M predictors, P coefficients and D = OUTCOME_DRAW_COUNT draws. Along an axis of length
1 + D, index 0 is the posterior mean. A score's separation is the difference of its class means, in
units of its overall standard deviation. `label_variance` is p (1 − p), where p is the fraction of
the labels that are positive.
"""

from dataclasses import dataclass, replace
from math import sqrt
from statistics import NormalDist

import numpy as np

from suel.arrays import Floats
from suel.statistics.moments import ClassMeanDifference
from suel.supervision.fit_state import FitState, SupervisedEstimate
from suel.supervision.logistic import build_coefficient_prior, logit
from suel.supervision.prior import SLOPE_PRIOR_MEAN, select_prior
from suel.uncertainty.intervals import create_seeded_rng
from suel.uncertainty.outcomes import OUTCOME_DRAW_COUNT, OutcomeDraws
from suel.uncertainty.performance import (
    AucDifference,
    PerformanceEstimate,
    compute_metric_interval,
    estimate_performance,
)

# Multiplies the sampling variance of d, since real classes have long tails and unequal variances.
VARIANCE_INFLATION = 1.3
# The relative error of a separation that assumes normal scores. Under privacy noise, rows are
# clipped, which makes it larger.
NON_NORMALITY_ERROR = 0.12
CLIPPED_NON_NORMALITY_ERROR = 0.2
# The scores at which the two classes' normal densities are evaluated.
SCORE_GRID = np.linspace(-5, 12, 341)
PERFORMANCE_BASIS = "the means of the two classes, taking the score to be normal within each"

_normal_cdf = np.vectorize(NormalDist().cdf, [float])


@dataclass(frozen=True)
class _ClassMeanPosterior:
    """Holds the posterior given the observed difference of the class means.

    Attributes:
        weights: (M,) posterior mean of γ.
        score_std: Standard deviation of the score with those weights.
        difference_draws: (M, 1 + D) the true difference d of the class means.
        sign_confidence: Posterior probability that the overall sign is right.
        separation_bias: Expected excess of the score's separation on the labelled rows.
    """

    weights: Floats
    score_std: float
    difference_draws: Floats
    sign_confidence: float
    separation_bias: float


def update_with_class_means(fit: FitState, class_means: ClassMeanDifference) -> FitState:
    """Return `fit` with weights, calibration and performance updated by a study's `class_means`.

    A difference of all zeros means that the study had too few labels to query it. The weights are
    then unchanged, and a warning is added.
    """
    positive_count = class_means.positive_count
    label_count = positive_count + class_means.negative_count
    template = PerformanceEstimate(labels=label_count, positives=positive_count)
    if not class_means.difference.any():
        warning = (
            f"The labels were not used: about {positive_count:,} positives and "
            f"{class_means.negative_count:,} negatives are too few for a study. Bring more of the "
            "rarer class, and check that the sites' labels agree."
        )
        return replace(fit, performance=replace(template, withheld=warning)).add_warnings(warning)

    positive_fraction = positive_count / label_count
    label_variance = positive_fraction * (1 - positive_fraction)
    prevalence = fit.diagnostics.prevalence or positive_fraction
    posterior = _fit_class_mean_posterior(fit, class_means, label_variance)
    draws = posterior.difference_draws

    covariance = fit.covariance
    coverage = np.maximum(np.diag(covariance), 1e-6)
    label_std = sqrt(prevalence * (1 - prevalence))
    reliability = np.clip(draws * label_std / coverage[:, np.newaxis], -1, 1)
    predictor_separations = np.abs(draws[:, 0]) / np.sqrt(coverage)
    best_index = int(predictor_separations.argmax())

    separation = _compute_separation(posterior.weights, draws, covariance)
    relative_error = CLIPPED_NON_NORMALITY_ERROR if class_means.noise_std else NON_NORMALITY_ERROR
    outcomes = _build_binormal_outcomes(separation, label_variance, prevalence, relative_error)
    template = replace(
        template,
        basis=PERFORMANCE_BASIS,
        best_predictor=fit.get_predictor_name(best_index),
        optimism=_compute_optimism(separation[0], posterior.separation_bias, label_variance),
    )
    performance = estimate_performance(outcomes, SCORE_GRID, {}, template)
    if not performance.withheld:
        differences = _compare_with_baselines(fit, draws, separation, best_index, label_variance)
        performance = replace(performance, versus=differences)

    # Linear discriminant analysis of the score.
    slope = float(separation[0] / _compute_within_class_std(separation[0], label_variance) ** 2)
    intercept = logit(prevalence) - slope * float(separation[0]) * (0.5 - positive_fraction)
    supervised = SupervisedEstimate(
        weights=posterior.weights / posterior.score_std / fit.typical_missing_value_scale,
        offsets=None,
        reliability=reliability,
        auc=_compute_binormal_auc(predictor_separations, label_variance),
        sign_confidence=posterior.sign_confidence,
        prevalence=prevalence,
        calibration=(intercept, slope),
    )
    return fit.apply_supervised_estimate(supervised, performance)


def _fit_class_mean_posterior(
    fit: FitState, class_means: ClassMeanDifference, label_variance: float
) -> _ClassMeanPosterior:
    """Return the posterior of the weights γ in d = Σγ + error, with `fit` as the prior's score.

    d is `class_means.difference`, and its error is sampling error plus privacy noise.
    """
    mapping = fit.predictor_mapping
    covariance = fit.covariance
    difference = class_means.difference[mapping.kept_indices] * mapping.signs[mapping.kept_indices]
    label_count = class_means.positive_count + class_means.negative_count
    sampling_covariance = VARIANCE_INFLATION * covariance / (label_count * label_variance)
    noise_variance = class_means.noise_std**2 + fit.method_input.noise**2 + 1e-6
    error_covariance = sampling_covariance + noise_variance * np.eye(len(difference))
    whitening = np.linalg.inv(np.linalg.cholesky(error_covariance))

    # γ is the log-odds' coefficients times the fraction of the variance that is within classes.
    basis = fit.coefficient_basis / (1 + label_variance * SLOPE_PRIOR_MEAN**2)
    design = covariance @ basis
    whitened_design = whitening @ design
    mean, posterior_covariance, sign_confidence = _fit_linear_posterior(
        whitened_design, whitening @ difference, fit.diagnostics.sign_confidence
    )
    weights = basis @ mean
    score_std = _compute_score_std(weights, covariance)

    normal_draws = create_seeded_rng().standard_normal((len(mean), OUTCOME_DRAW_COUNT))
    errors = np.linalg.cholesky(posterior_covariance) @ normal_draws
    difference_draws = design @ np.column_stack([mean, mean[:, np.newaxis] + errors])

    # The weights follow the sampling error of d, which inflates their separation on the same rows.
    weight_jacobian = basis @ posterior_covariance @ whitened_design.T @ whitening
    bias = np.trace(weight_jacobian @ sampling_covariance) / VARIANCE_INFLATION / score_std
    return _ClassMeanPosterior(weights, score_std, difference_draws, sign_confidence, float(bias))


def _fit_linear_posterior(
    design: Floats, targets: Floats, sign_confidence: float
) -> tuple[Floats, Floats, float]:
    """Fit a Bayesian linear regression of `targets` (M,) on `design` (M, P), with unit noise.

    The prior is the label model's without its intercept, and `sign_confidence` is the prior
    probability that the first coefficient is positive.

    Returns:
        The posterior mean (P,) and covariance (P, P), and the probability of the selected sign.
    """
    gram_matrix = design.T @ design

    def compute_posterior(sign: float, residual_std: float) -> tuple[Floats, Floats, float]:
        """Return the posterior mean, its precision and the log evidence under one prior."""
        prior_mean, prior_std = build_coefficient_prior(design.shape[1] + 1, sign, residual_std)
        prior_mean, prior_std = prior_mean[1:], prior_std[1:]
        precision = gram_matrix + np.diag(prior_std**-2)
        residuals = targets - design @ prior_mean
        step = np.linalg.solve(precision, design.T @ residuals)
        deviance = residuals @ (residuals - design @ step) + np.linalg.slogdet(precision)[1]
        return prior_mean + step, precision, float(-deviance / 2 - np.log(prior_std).sum())

    sign, sign_probability, residual_std = select_prior(
        lambda sign, residual_std: compute_posterior(sign, residual_std)[2], sign_confidence
    )
    mean, precision, _ = compute_posterior(sign, residual_std)
    return mean, np.linalg.inv(precision).astype(float), sign_probability


def _compare_with_baselines(
    fit: FitState,
    difference_draws: Floats,
    separation: Floats,
    best_index: int,
    label_variance: float,
) -> dict[str, AucDifference]:
    """Return the updated score's gain in binormal ROC-AUC over each baseline, by baseline name.

    Args:
        fit: The unsupervised fit, which gives the baselines "average" and "without labels".
        difference_draws: (M, 1 + D) difference of the class means of z.
        separation: (1 + D,) separation of the updated score.
        best_index: Index of the "best predictor".
        label_variance: Variance of the 0 or 1 labels.
    """
    covariance = fit.covariance
    baseline_weights = {
        "average": fit.average_weights,
        "best predictor": np.eye(len(covariance))[best_index] * np.sign(difference_draws[:, 0]),
        "without labels": fit.estimate.weights,
    }
    auc = _compute_binormal_auc(separation, label_variance)
    differences = {}
    for name, weights in baseline_weights.items():
        baseline_separation = _compute_separation(weights, difference_draws, covariance)
        gain = auc - _compute_binormal_auc(baseline_separation, label_variance)
        differences[name] = AucDifference(float(gain[0]), compute_metric_interval(gain))
    return differences


def _compute_score_std(weights: Floats, covariance: Floats) -> float:
    """Return √(wᵀΣw), at least 1e-6, for `weights` w (M,) and the `covariance` Σ (M, M) of z."""
    return sqrt(max(float(weights @ covariance @ weights), 1e-12))


def _compute_separation(weights: Floats, difference_draws: Floats, covariance: Floats) -> Floats:
    """Return wᵀd / √(wᵀΣw) (1 + D,): the class means' distance in the score's standard deviations.

    w is `weights` (M,), d is each column of `difference_draws` (M, 1 + D), and Σ is `covariance`.
    """
    separation: Floats = weights @ difference_draws / _compute_score_std(weights, covariance)
    return separation


def _compute_optimism(separation: float, separation_bias: float, label_variance: float) -> float:
    """Return the fraction of the labelled rows' ROC-AUC above 0.5 that is due to overfitting.

    The score's true `separation` appears larger by `separation_bias` on those rows.
    """
    separations = max(separation, 0) + np.array([0, separation_bias])
    true_auc, apparent_auc = _compute_binormal_auc(separations, label_variance)
    return float((apparent_auc - true_auc) / (apparent_auc - 0.5 + 1e-12))


def _compute_within_class_std(separation: Floats, label_variance: float) -> Floats:
    """Return the within-class standard deviation of a unit-variance score, for each `separation`.

    Its square is 1 − `label_variance` · `separation`², but at least 0.1.
    """
    within_class_std: Floats = np.sqrt(np.maximum(1 - label_variance * separation**2, 0.1))
    return within_class_std


def _compute_binormal_auc(separation: Floats, label_variance: float) -> Floats:
    """Return the ROC-AUC of a unit-variance score that is normal in each class, elementwise.

    It is Φ(`separation` / (σ√2)), where `separation` is the difference of the class means and σ is
    the standard deviation within a class.
    """
    within_class_std = _compute_within_class_std(separation, label_variance)
    auc: Floats = _normal_cdf(separation / within_class_std / sqrt(2))
    return auc


def _build_binormal_outcomes(
    separation: Floats, label_variance: float, prevalence: float, relative_error: float
) -> OutcomeDraws:
    """Return the two classes' normal densities on SCORE_GRID, for each `separation` (1 + D,).

    The positives sum to `prevalence` and the negatives to 1 − `prevalence`. Each draw's separation
    gets a uniform relative error, with a standard deviation of about `relative_error`.
    """
    unit_errors = create_seeded_rng().permutation(np.linspace(-1.8, 1.8, OUTCOME_DRAW_COUNT))
    relative_errors = np.r_[0, unit_errors] * relative_error
    perturbed_separation = (separation * (1 + relative_errors))[:, np.newaxis]
    within_class_std = _compute_within_class_std(separation, label_variance)[:, np.newaxis]

    def compute_class_mass(class_mean: Floats, total: float) -> Floats:
        """Return normal densities about `class_mean` on SCORE_GRID, each summing to `total`."""
        density = np.exp(-(((SCORE_GRID - class_mean) / within_class_std) ** 2) / 2) + 1e-300
        mass: Floats = total * density / density.sum(1, keepdims=True)
        return mass

    return OutcomeDraws(
        positives=compute_class_mass(perturbed_separation * (1 - prevalence), prevalence),
        negatives=compute_class_mass(perturbed_separation * -prevalence, 1 - prevalence),
    )
