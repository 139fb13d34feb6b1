"""Using labels with a multiclass model: updating it, measuring it, and choosing rows to label."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy.optimize import minimize

from suel.arrays import Floats, Ints
from suel.multiclass.confusion import compute_softmax
from suel.tables.top_k import select_smallest_rows

# Prior standard deviations of what labels may change: the scale of all scores, the scale of each
# predictor's coefficients, each class's intercept, and each single coefficient.
GLOBAL_SCALE_PRIOR_STD = 1.0
PREDICTOR_SCALE_PRIOR_STD = 0.4
INTERCEPT_PRIOR_STD = 0.4
COEFFICIENT_PRIOR_STD = 0.1
FOLD_COUNT = 5
STRATUM_COUNT = 4
# The fewest labels from which performance is estimated.
MIN_LABELS = 10
Z_SCORE_90 = 1.645


@dataclass(frozen=True)
class MulticlassPerformance:
    """Metrics for rows like the table's, from labelled rows that were held out of the fit.

    Attributes:
        labels: Number of labelled rows.
        accuracy: Fraction of rows whose most probable class is correct.
        accuracy_interval: 90% Wilson interval of `accuracy`.
        vote_accuracy: Accuracy of the unweighted majority vote.
        log_loss: Mean negative log-probability of the true class.
    """

    labels: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    vote_accuracy: float
    log_loss: float

    @classmethod
    def from_predictions(
        cls, probabilities: Floats, votes: Floats, labels: Ints, row_weights: Floats
    ) -> MulticlassPerformance:
        """Compute the metrics of N labelled rows.

        Args:
            probabilities: (N, K) held-out class probabilities.
            votes: (N, K) number of votes for each class.
            labels: (N,) index of the true class.
            row_weights: (N,) number of table rows that each labelled row represents.
        """
        weights = row_weights / row_weights.sum()
        accuracy = float(weights @ compute_correctness(probabilities, labels))
        effective_count = 1 / float(weights @ weights)
        true_class_probabilities = probabilities[np.arange(len(labels)), labels]
        return cls(
            labels=len(labels),
            accuracy=accuracy,
            accuracy_interval=_compute_wilson_interval(accuracy, effective_count),
            vote_accuracy=float(weights @ compute_correctness(votes, labels)),
            log_loss=-float(weights @ np.log(np.maximum(true_class_probabilities, 1e-6))),
        )


def _compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the 90% Wilson score interval of a `proportion` of `sample_size` trials."""
    denominator = sample_size + Z_SCORE_90**2
    center = (proportion * sample_size + Z_SCORE_90**2 / 2) / denominator
    variance = proportion * (1 - proportion) * sample_size + Z_SCORE_90**2 / 4
    half_width = Z_SCORE_90 * variance**0.5 / denominator
    return center - half_width, center + half_width


def compute_correctness(scores: Floats, labels: Ints) -> Floats:
    """Return (N,) values of 1 where the highest of the (N, K) `scores` is the label, else 0.

    If k classes tie for the highest score and the label is one of them, the value is 1/k.
    """
    is_highest = scores >= scores.max(1, keepdims=True) - 1e-12
    correctness: Floats = is_highest[np.arange(len(labels)), labels] / is_highest.sum(1)
    return correctness


def update_coefficients(
    coefficients: Floats, intercepts: Floats, answers: Any, labels: Ints
) -> tuple[Floats, Floats]:
    """Fit a softmax regression to labelled rows, with a Gaussian prior centered on a given model.

    The result is valid however the rows were selected, provided that it was by their answers.

    Args:
        coefficients: (M, K, K) prior mean of the coefficients.
        intercepts: (K,) prior mean of the intercepts.
        answers: (N, M × K) dense or sparse answers of the labelled rows.
        labels: (N,) index of the true class.

    Returns:
        The posterior mode of the coefficients and the intercepts.
    """
    predictor_count, class_count, _ = coefficients.shape
    split_indices = np.cumsum([1, predictor_count, class_count])
    one_hot_labels = np.eye(class_count)[labels]

    def unpack_parameters(offsets: Floats) -> tuple[Floats, Floats]:
        """Return the coefficients and intercepts at `offsets`, in prior standard deviations."""
        global_offset, predictor_offsets, intercept_offsets, coefficient_offsets = np.split(
            offsets, split_indices
        )
        global_scale = 1 + GLOBAL_SCALE_PRIOR_STD * global_offset
        scales = global_scale + PREDICTOR_SCALE_PRIOR_STD * predictor_offsets
        shifts = COEFFICIENT_PRIOR_STD * coefficient_offsets.reshape(coefficients.shape)
        return (
            scales[:, np.newaxis, np.newaxis] * coefficients + shifts,
            global_scale * intercepts + INTERCEPT_PRIOR_STD * intercept_offsets,
        )

    def compute_loss_and_gradient(offsets: Floats) -> tuple[float, Floats]:
        """Return the negative log-posterior at `offsets`, and its gradient."""
        new_coefficients, new_intercepts = unpack_parameters(offsets)
        probabilities = _predict_probabilities(new_coefficients, new_intercepts, answers)
        residuals = probabilities - one_hot_labels
        coefficient_gradient = answers.T @ residuals
        intercept_gradient = residuals.sum(0)
        scale_gradient = np.vecdot(
            coefficient_gradient.reshape(predictor_count, -1),
            coefficients.reshape(predictor_count, -1),
        )
        likelihood_gradient = np.r_[
            GLOBAL_SCALE_PRIOR_STD * (scale_gradient.sum() + intercept_gradient @ intercepts),
            PREDICTOR_SCALE_PRIOR_STD * scale_gradient,
            INTERCEPT_PRIOR_STD * intercept_gradient,
            COEFFICIENT_PRIOR_STD * coefficient_gradient.ravel(),
        ]
        log_likelihood = np.log(np.vecdot(probabilities, one_hot_labels) + 1e-300).sum()
        return offsets @ offsets / 2 - log_likelihood, likelihood_gradient + offsets

    initial_offsets = np.zeros(split_indices[-1] + coefficients.size)
    solution = minimize(
        compute_loss_and_gradient,
        initial_offsets,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 100},
    )
    return unpack_parameters(solution.x)


def _predict_probabilities(coefficients: Floats, intercepts: Floats, answers: Any) -> Floats:
    """Return (N, K) probabilities for (N, M × K) `answers` under (M, K, K) `coefficients`."""
    return compute_softmax(answers @ coefficients.reshape(-1, len(intercepts)) + intercepts)


def cross_validate_probabilities(
    coefficients: Floats, intercepts: Floats, answers: Any, labels: Ints
) -> Floats:
    """Return (N, K) out-of-fold probabilities of `update_coefficients`, given its arguments."""
    folds = np.arange(len(labels)) % FOLD_COUNT
    probabilities = np.empty((len(labels), len(intercepts)))
    for fold in range(FOLD_COUNT):
        test_rows = np.flatnonzero(folds == fold)
        train_rows = np.flatnonzero(folds != fold)
        fit = update_coefficients(coefficients, intercepts, answers[train_rows], labels[train_rows])
        probabilities[test_rows] = _predict_probabilities(*fit, answers[test_rows])
    return probabilities


def compute_stratum_weights(
    labelled_confidences: Floats, confidence_blocks: Iterable[Floats]
) -> Floats:
    """Return the number of table rows that each labelled row represents.

    Suggested rows are disproportionately uncertain, so the rows are post-stratified by confidence:
    the probability of a row's most probable class.

    Args:
        labelled_confidences: Confidence of each labelled row.
        confidence_blocks: Confidence of every table row, in blocks, with NaN for an empty row.
    """
    edges = np.quantile(labelled_confidences, np.arange(1, STRATUM_COUNT) / STRATUM_COUNT)
    stratum_sizes = np.zeros(STRATUM_COUNT, np.int64)
    for block in confidence_blocks:
        block_strata = edges.searchsorted(block[~np.isnan(block)])
        stratum_sizes += np.bincount(block_strata, minlength=STRATUM_COUNT)
    strata = edges.searchsorted(labelled_confidences)
    weights: Floats = stratum_sizes[strata] / np.bincount(strata)[strata]
    return weights


def sample_uncertain_rows(
    iter_confidences: Callable[[], Iterable[Floats]], excluded_indices: Ints, count: int
) -> Ints:
    """Return the indices of `count` random rows, sampled with more weight on uncertain ones.

    Every answered row can be drawn, so the sample can also estimate the model's performance.

    Args:
        iter_confidences: Returns each row's highest class probability, in blocks. Called twice.
        excluded_indices: Rows that must not be returned.
        count: Size of the sample.
    """
    block_totals = [(np.nansum(1 - block), np.sum(block == block)) for block in iter_confidences()]
    total_uncertainty, row_count = np.sum(block_totals, axis=0)
    base_weight = total_uncertainty / max(row_count, 1) / 2 + 1e-9
    rng = np.random.default_rng(len(excluded_indices))
    # The smallest exponential keys divided by weights are a weighted sample without replacement.
    keys = (
        np.c_[rng.exponential(size=len(block)) / (1 - block + base_weight)]
        for block in iter_confidences()
    )
    return select_smallest_rows(keys, count, excluded_indices)[0]
