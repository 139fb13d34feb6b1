"""Estimating confusion matrices without labels, and converting them to log-odds coefficients.

A rule is a predictor that only ever gives one class, and otherwise abstains.
"""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.sparse import csr_array

from suel.arrays import Bools, Floats, Ints
from suel.methods.options import FitOptions
from suel.multiclass.confusion import (
    MAX_EM_STEPS,
    ConfusionParameters,
    EStep,
    build_mace_matrices,
    build_pairwise_e_step,
    build_rowwise_e_step,
    normalize_last_axis,
    run_em,
)
from suel.multiclass.cooccurrence import CooccurrenceCounts
from suel.multiclass.dependence import ErrorDependence

# Real predictors fail on the same hard rows, which agreement cannot reveal. So the errors of any
# two are assumed to have this correlation, which only flattens the probabilities.
ASSUMED_ERROR_CORRELATION = 0.25
# The prior on a rule's precision, and its weight in overlaps with other predictors.
RULE_PRIOR_PRECISION = 0.75
RULE_PRIOR_PSEUDOCOUNT = 30.0
# The reported matrices have this weaker prior, so they fit the data more closely than those that
# give the coefficients, whose prior strength is 1.
REPORTED_PRIOR_STRENGTH = 0.05
# The weight, in labels, of an unsupervised matrix row when it is combined with a study's labels.
UNSUPERVISED_PSEUDOCOUNT = 20.0
# With this much noise in its mean agreement, a predictor is shrunk halfway to a majority vote.
HALF_SHRINKAGE_NOISE_STD = 0.1
# The fraction of the variance of a predictor's probabilities that the class never explains.
MIN_UNEXPLAINED_FRACTION = 0.5
# Row-wise EM evaluates an answer with a posterior that includes it, so it needs a stronger prior.
CROWD_PRIOR_STRENGTH = 3.0
CROWD_MAX_EM_STEPS = 12


@dataclass(frozen=True)
class MulticlassEstimate:
    """The result of an unsupervised fit of M predictors and K classes.

    Attributes:
        coefficients: (M, K, K) log-odds that each answer (axis 1) adds to each class (axis 2).
        intercepts: (K,) log-odds of each class before any answer.
        confusion_matrices: (M, K, K) probability of each answer (axis 2) given the class (axis 1).
        accuracy: (M,) probability that a predictor's answer is correct.
        class_priors: (K,) fraction of the rows in each class.
        groups: (M,) latent group of each predictor.
    """

    coefficients: Floats
    intercepts: Floats
    confusion_matrices: Floats
    accuracy: Floats
    class_priors: Floats
    groups: Ints


@dataclass(frozen=True)
class AnswerStatistics:
    """Per-predictor sums over the rows, which both the pairwise and the row-wise fit need.

    Attributes:
        row_count: Number of rows.
        answer_sums: (M, K) sum of each predictor's answer vectors.
        squared_sums: (M,) sum of the squared norms of those vectors.
        overlap_counts: (M,) number of other predictors' answers on the rows that it answers.
        agreement_counts: (M,) number of those answers that agree with its own.
    """

    row_count: int
    answer_sums: Floats
    squared_sums: Floats
    overlap_counts: Floats
    agreement_counts: Floats

    @classmethod
    def from_cooccurrence(cls, counts: CooccurrenceCounts) -> AnswerStatistics:
        """Return the statistics that the co-occurrence `counts` imply."""
        answer_counts = np.diag(counts.overlap_counts)
        agreements = np.einsum("ikjk->ij", counts.products)
        squared_sums = np.diag(agreements)
        return cls(
            row_count=counts.row_count,
            answer_sums=counts.answer_marginals * answer_counts[:, np.newaxis],
            squared_sums=squared_sums,
            overlap_counts=counts.overlap_counts.sum(1) - answer_counts,
            agreement_counts=agreements.sum(1) - squared_sums,
        )

    @property
    def answer_counts(self) -> Floats:
        """(M,) number of rows that each predictor answers."""
        counts: Floats = self.answer_sums.sum(1)
        return counts

    @property
    def answer_marginals(self) -> Floats:
        """(M, K) mean answer of each predictor. It is uniform for one that never answers."""
        return normalize_last_axis(self.answer_sums + 1e-9)

    @property
    def single_class_mask(self) -> Bools:
        """(M,) True for a rule: a predictor whose answers are all the same class."""
        mask: Bools = self.answer_sums.max(1) >= 0.999 * self.answer_counts
        return mask


def estimate_from_cooccurrence(
    counts: CooccurrenceCounts, options: FitOptions
) -> MulticlassEstimate:
    """Fit the model to co-occurrence `counts` by pairwise EM, using any labels that they include.

    `options` gives the groups and sources that determine which predictors share errors.
    """
    statistics = AnswerStatistics.from_cooccurrence(counts)
    dependence = ErrorDependence.from_cooccurrence(counts, options)
    redundancy_weights = dependence.redundancy_weights
    is_informative = ~statistics.single_class_mask
    e_step = build_pairwise_e_step(counts.products, dependence.pair_weights * is_informative)
    parameters = _fit_confusion_parameters(statistics, e_step, redundancy_weights, 1, MAX_EM_STEPS)
    reported_parameters = run_em(
        parameters,
        e_step,
        statistics.answer_marginals,
        statistics.answer_counts,
        redundancy_weights * is_informative,
        REPORTED_PRIOR_STRENGTH,
    )
    if counts.label_counts is not None:
        pooled_counts = counts.label_counts + UNSUPERVISED_PSEUDOCOUNT * parameters.matrices
        parameters = replace(parameters, matrices=normalize_last_axis(pooled_counts))
        reported_parameters = parameters
    estimate = _build_estimate(
        statistics, parameters, reported_parameters, redundancy_weights, dependence.groups
    )
    if not counts.noise_std or counts.label_counts is not None:
        return estimate
    total_noise_std = counts.noise_std * len(counts.names) ** 0.5
    agreement_noise_std = total_noise_std / np.maximum(statistics.overlap_counts, 1)
    retained_fractions = 1 / (1 + (agreement_noise_std / HALF_SHRINKAGE_NOISE_STD) ** 2)
    return _shrink_toward_majority_vote(estimate, retained_fractions)


def _shrink_toward_majority_vote(
    estimate: MulticlassEstimate, retained_fractions: Floats
) -> MulticlassEstimate:
    """Return `estimate` with its coefficients mixed with those of an unweighted majority vote.

    `retained_fractions` (M,) is the weight, from 0 to 1, of each predictor's own coefficients.
    """
    predictor_count, class_count, _ = estimate.coefficients.shape
    total_trace = float(estimate.coefficients.trace(0, 1, 2).sum())
    vote_weight = max(total_trace / predictor_count / (class_count - 1), 0.1)
    vote_coefficients = vote_weight * (np.eye(class_count) - 1 / class_count)
    fractions = retained_fractions[:, np.newaxis, np.newaxis]
    return replace(
        estimate,
        coefficients=fractions * estimate.coefficients + (1 - fractions) * vote_coefficients,
        intercepts=retained_fractions.mean() * estimate.intercepts,
    )


def estimate_from_sparse_answers(answers: csr_array, class_count: int) -> MulticlassEstimate:
    """Fit the model to a crowd's sparse (N, M × K) `answers` by row-wise EM.

    Only exact copies of a predictor are grouped as sharing errors.
    """
    row_count = answers.shape[0]
    predictor_count = answers.shape[1] // class_count
    rng = np.random.default_rng(0)
    votes = count_votes(answers, class_count)
    # One product sums three row values over each (predictor, answer): the row's number of answers,
    # a random number that fingerprints the predictor, and 1.
    row_values = np.column_stack([votes.sum(1), rng.random(row_count), np.ones(row_count)])
    column_sums = (answers.T @ row_values).T.reshape(3, predictor_count, class_count)
    coanswer_sums, fingerprints, answer_sums = column_sums
    squared_sums = np.bincount(answers.indices // class_count, answers.data**2, predictor_count)
    vote_products = (answers.T @ votes).reshape(predictor_count, class_count, class_count)
    statistics = AnswerStatistics(
        row_count=row_count,
        answer_sums=answer_sums,
        squared_sums=squared_sums.astype(np.float64),
        overlap_counts=(coanswer_sums - answer_sums).sum(1),
        agreement_counts=np.trace(vote_products, axis1=1, axis2=2) - squared_sums,
    )
    _, groups, group_sizes = np.unique(
        fingerprints @ rng.random(class_count), return_inverse=True, return_counts=True
    )
    redundancy_weights = 1 / group_sizes[groups]
    e_step = build_rowwise_e_step(answers, redundancy_weights * ~statistics.single_class_mask)
    parameters = _fit_confusion_parameters(
        statistics, e_step, redundancy_weights, CROWD_PRIOR_STRENGTH, CROWD_MAX_EM_STEPS
    )
    return _build_estimate(statistics, parameters, parameters, redundancy_weights, groups)


def count_votes(answers: csr_array, class_count: int) -> Floats:
    """Return the (N, K) votes for each class: the (N, M × K) `answers` summed over predictors."""
    predictor_count = answers.shape[1] // class_count
    votes: Floats = answers @ np.tile(np.eye(class_count), (predictor_count, 1))
    return votes


def _fit_confusion_parameters(
    statistics: AnswerStatistics,
    e_step: EStep,
    redundancy_weights: Floats,
    prior_strength: float,
    max_steps: int,
) -> ConfusionParameters:
    """Run EM with `e_step` from the default starting point, and return the fitted parameters.

    The class priors weight each predictor by its (M,) `redundancy_weights`, and ignore rules.
    """
    marginals = statistics.answer_marginals
    answer_counts = statistics.answer_counts
    weights = redundancy_weights * ~statistics.single_class_mask
    initial = ConfusionParameters.from_marginals(marginals, answer_counts * weights)
    return run_em(initial, e_step, marginals, answer_counts, weights, prior_strength, max_steps)


def _build_estimate(
    statistics: AnswerStatistics,
    parameters: ConfusionParameters,
    reported_parameters: ConfusionParameters,
    redundancy_weights: Floats,
    groups: Ints,
) -> MulticlassEstimate:
    """Convert fitted confusion matrices to tempered naive Bayes coefficients.

    Args:
        statistics: Per-predictor sums of the answers.
        parameters: The fit that gives the coefficients and intercepts.
        reported_parameters: The fit that gives the reported matrices, accuracies and priors.
        redundancy_weights: (M,) factor on each predictor's coefficients.
        groups: (M,) latent group of each predictor.
    """
    is_rule = statistics.single_class_mask
    rule_precision = _estimate_rule_precision(statistics, parameters)
    log_likelihoods = _compute_log_likelihoods(statistics, parameters, rule_precision)
    weights = redundancy_weights * (statistics.answer_counts > 0)
    weighted_answer_count = float(redundancy_weights @ statistics.answer_counts)
    answers_per_row = max(weighted_answer_count / max(statistics.row_count, 1), 1)
    # The design effect of that many equally correlated answers.
    temperature = 1 + ASSUMED_ERROR_CORRELATION * (answers_per_row - 1)
    return MulticlassEstimate(
        coefficients=log_likelihoods * weights[:, np.newaxis, np.newaxis] / temperature,
        intercepts=np.log(parameters.class_priors) / temperature,
        confusion_matrices=np.where(
            is_rule[:, np.newaxis, np.newaxis],
            statistics.answer_marginals[:, np.newaxis],
            reported_parameters.matrices,
        ),
        accuracy=np.where(is_rule, rule_precision, reported_parameters.accuracy),
        class_priors=reported_parameters.class_priors,
        groups=groups,
    )


def _compute_log_likelihoods(
    statistics: AnswerStatistics, parameters: ConfusionParameters, rule_precision: Floats
) -> Floats:
    """Return the (M, answer, class) log-likelihoods, centered over the classes.

    A rule gets a symmetric confusion matrix whose diagonal is its (M,) `rule_precision`. The values
    of a predictor that gives probabilities are scaled up about their mean.
    """
    is_rule = statistics.single_class_mask
    class_count = len(parameters.class_priors)
    rule_competence = (class_count * rule_precision - 1) / (class_count - 1)
    uniform_guesses = np.full(statistics.answer_sums.shape, 1 / class_count)
    rule_matrices = build_mace_matrices(rule_competence, uniform_guesses)
    matrices = np.where(is_rule[:, np.newaxis, np.newaxis], rule_matrices, parameters.matrices)
    unscaled = np.log(matrices).swapaxes(1, 2)

    means = np.einsum("ma,mak->mk", statistics.answer_marginals, unscaled)[:, np.newaxis]
    scales = np.where(is_rule, 1, _compute_soft_answer_scale(statistics, parameters))
    scales = scales[:, np.newaxis, np.newaxis]
    log_likelihoods: Floats = means * np.minimum(scales, 1) + scales * (unscaled - means)
    log_likelihoods -= log_likelihoods.mean(2, keepdims=True)
    return log_likelihoods


def _estimate_rule_precision(
    statistics: AnswerStatistics, parameters: ConfusionParameters
) -> Floats:
    """Return the (M,) precision that each predictor has if it only ever answers one class.

    No confusion matrix describes such a rule. Its precision is its smoothed rate of agreement with
    other predictors, capped so that it is correct on no more rows than its class has.
    """
    nonrule_counts = statistics.answer_counts * ~statistics.single_class_mask
    prior_mean = np.average(
        np.r_[parameters.accuracy, RULE_PRIOR_PRECISION], weights=np.r_[nonrule_counts, 1]
    )
    smoothed_agreements = statistics.agreement_counts + prior_mean * RULE_PRIOR_PSEUDOCOUNT
    agreement_rates = smoothed_agreements / (statistics.overlap_counts + RULE_PRIOR_PSEUDOCOUNT)
    class_sizes = parameters.class_priors[statistics.answer_sums.argmax(1)] * statistics.row_count
    max_precision = class_sizes / np.maximum(statistics.answer_counts, 1)
    min_precision = 1.01 / len(parameters.class_priors)
    precision: Floats = np.minimum(agreement_rates, max_precision).clip(min_precision, 0.98)
    return precision


def _compute_soft_answer_scale(
    statistics: AnswerStatistics, parameters: ConfusionParameters
) -> Floats:
    """Return (M,) factors that weight predictors that give probabilities above those that vote.

    Probabilities vary less within a class than votes do, and the factor is the ratio of the two
    variances. The factors have a geometric mean of 1, so they set only relative weights: with
    shared errors, the unnormalized ones would make the model overconfident.
    """
    explained = (parameters.matrices**2).sum(2) @ parameters.class_priors
    mean_squares = statistics.squared_sums / np.maximum(statistics.answer_counts, 1e-9)
    total_variance = mean_squares - (statistics.answer_marginals**2).sum(1)
    min_residual_variance = np.maximum(MIN_UNEXPLAINED_FRACTION * total_variance, 1e-9)
    variance_ratio = (1 - explained) / np.maximum(mean_squares - explained, min_residual_variance)
    # One-hot votes have a squared norm of 1.
    is_soft = mean_squares < np.where(statistics.answer_counts > 0, 0.99, 0)
    scales: Floats = np.where(is_soft, np.maximum(variance_ratio, 1), 1)
    mean_log_scale = np.log(scales) @ normalize_last_axis(statistics.answer_counts)
    scales /= np.exp(mean_log_scale)
    return scales
