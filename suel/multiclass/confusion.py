"""Fitting each predictor's confusion matrix, A[k, a] = P(answer a | class k), by EM.

Unconstrained matrices would absorb the errors that predictors share. So each is shrunk toward the
MACE model (Hovy et al., 2013), in which a predictor knows the class with a probability called its
competence, and otherwise draws an answer from its own guess distribution.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy.sparse import csr_array

from suel.arrays import Floats

# The MACE prior on a matrix row weighs this fraction of the row's count, plus this pseudocount.
MACE_PRIOR_FRACTION = 0.2
MACE_PRIOR_PSEUDOCOUNT = 4.0
# The weight, in answers, of the mean over all predictors in one predictor's MACE parameters.
POPULATION_PSEUDOCOUNT = 6.0
# The weight of the class priors that the answer marginals suggest, relative to EM's estimate.
CLASS_PRIOR_ANCHOR_WEIGHT = 1.0
# Errors flatten the answer marginals, so an imbalance that all predictors share is raised to at
# most this power to estimate the class priors.
MAX_SHARPENING_EXPONENT = 1.5
MAX_EM_STEPS = 40
EM_TOLERANCE = 1e-3

# Returns the (M, K, K) expected count of each predictor's (true class, answer) pairs.
type EStep = Callable[[ConfusionParameters], Floats]


@dataclass(frozen=True)
class ConfusionParameters:
    """The parameters that EM estimates.

    Attributes:
        matrices: (M, K, K) confusion matrices, indexed by predictor, true class and answer.
        class_priors: (K,) fraction of the rows in each class.
        competence: (M,) probability that a predictor knows the class, in the MACE model.
        guess_distributions: (M, K) distribution of a predictor's answer when it does not know.
    """

    matrices: Floats
    class_priors: Floats
    competence: Floats
    guess_distributions: Floats

    @classmethod
    def from_marginals(cls, answer_marginals: Floats, answer_counts: Floats) -> ConfusionParameters:
        """Return EM's starting point for (M, K) mean answers and (M,) counts of answers."""
        predictor_count, class_count = answer_marginals.shape
        competence = np.full(predictor_count, 0.5)
        guess_distributions = (answer_marginals + 1 / class_count) / 2
        return cls(
            build_mace_matrices(competence, guess_distributions),
            estimate_class_priors(answer_marginals, answer_counts),
            competence,
            guess_distributions,
        )

    def run_m_step(
        self,
        expected_counts: Floats,
        predictor_weights: Floats,
        anchor_priors: Floats,
        prior_strength: float,
    ) -> ConfusionParameters:
        """Return the parameters after one M step.

        Args:
            expected_counts: (M, K, K) result of the E step.
            predictor_weights: (M,) weight of each predictor in the class priors.
            anchor_priors: (K,) distribution that the class priors are shrunk toward.
            prior_strength: Scale of the MACE prior. Near 0, the counts determine the matrices.
        """
        competence, guess_distributions = self._update_mace_parameters(expected_counts)
        pseudocounts = MACE_PRIOR_FRACTION * prior_strength * expected_counts.sum(2, keepdims=True)
        pseudocounts += MACE_PRIOR_PSEUDOCOUNT * max(prior_strength, 1)
        mace_matrices = build_mace_matrices(competence, guess_distributions)
        matrices = normalize_last_axis(expected_counts + pseudocounts * mace_matrices)
        class_fractions = normalize_last_axis(predictor_weights @ expected_counts.sum(2))
        priors = normalize_last_axis(class_fractions + CLASS_PRIOR_ANCHOR_WEIGHT * anchor_priors)
        return ConfusionParameters(matrices, priors, competence, guess_distributions)

    def _update_mace_parameters(self, expected_counts: Floats) -> tuple[Floats, Floats]:
        """Return the (M,) competence and (M, K) guess distributions for `expected_counts`."""
        previous = self.competence[:, np.newaxis]
        correct_probabilities = previous + (1 - previous) * self.guess_distributions
        # Split the correct answers into those that were known and those that were guessed.
        known_counts = expected_counts.diagonal(0, 1, 2) * previous / correct_probabilities
        guess_counts = expected_counts.sum(1) - known_counts
        answer_counts = expected_counts.sum((1, 2))

        mean_competence = (known_counts.sum() + 1) / (answer_counts.sum() + 2)
        smoothed_known_counts = known_counts.sum(1) + mean_competence * POPULATION_PSEUDOCOUNT
        competence = smoothed_known_counts / (answer_counts + POPULATION_PSEUDOCOUNT)
        mean_guesses = normalize_last_axis(guess_counts.sum(0) + 1)
        guess_pseudocounts = POPULATION_PSEUDOCOUNT * guess_counts.shape[1] * mean_guesses
        return competence, normalize_last_axis(guess_counts + guess_pseudocounts)

    @property
    def accuracy(self) -> Floats:
        """(M,) probability that each predictor's answer is the true class."""
        accuracy: Floats = self.matrices.diagonal(0, 1, 2) @ self.class_priors
        return accuracy

    def compute_joint_probabilities(self) -> Floats:
        """Return the (M × K, M × K) probability of each two answers, given independent errors."""
        likelihoods = self.matrices.swapaxes(0, 1).reshape(len(self.class_priors), -1)
        joint: Floats = (likelihoods.T * self.class_priors) @ likelihoods
        return joint


def normalize_last_axis(values: Floats) -> Floats:
    """Return non-negative `values` scaled to sum to 1 along the last axis. All zeros stay zero."""
    normalized: Floats = values / np.maximum(values.sum(-1, keepdims=True), 1e-30)
    return normalized


def compute_softmax(scores: Floats) -> Floats:
    """Return the softmax of `scores` along the last axis."""
    # The last axis is short, and NumPy reduces it far faster as the first axis of a transpose.
    odds = np.array(scores.T, order="C")
    odds -= odds.max(0)
    np.exp(odds, out=odds)
    odds /= odds.sum(0)
    return odds.T


def build_mace_matrices(competence: Floats, guess_distributions: Floats) -> Floats:
    """Return the (M, K, K) confusion matrices of predictors that either know the class or guess.

    `competence` (M,) is the probability of knowing, and `guess_distributions` has shape (M, K).
    """
    known = competence[:, np.newaxis, np.newaxis]
    identity = np.eye(guess_distributions.shape[1])
    return known * identity + (1 - known) * guess_distributions[:, np.newaxis]


def estimate_class_priors(answer_marginals: Floats, answer_counts: Floats) -> Floats:
    """Estimate the (K,) class priors from (M, K) mean answers and (M,) counts of answers.

    Pairs of answers barely distinguish a common class from a common answer bias. So an imbalance
    that all predictors share is attributed to the classes, and one that varies to the predictors.
    """
    mean_answer = normalize_last_axis(answer_counts @ answer_marginals + 1)
    sampling_variance = (1 - mean_answer @ mean_answer) / np.maximum(answer_counts, 1)
    excess_variance = ((answer_marginals - mean_answer) ** 2).sum(1) - sampling_variance
    between_variance = max(np.average(excess_variance, weights=answer_counts + 1e-9), 0)
    imbalance = ((mean_answer - 1 / len(mean_answer)) ** 2).sum()
    exponent = MAX_SHARPENING_EXPONENT * imbalance / (imbalance + between_variance + 1e-12)
    return normalize_last_axis(mean_answer**exponent)


def extrapolate_class_priors(
    answer_marginals: Floats, answer_counts: Floats, competence: Floats, default_priors: Floats
) -> Floats:
    """Estimate the (K,) class priors as the answer marginals of a predictor of competence 1.

    The (M, K) `answer_marginals` are regressed on the (M,) `competence`, weighted by the (M,)
    `answer_counts`. The extrapolation gets the regression's adjusted R² as its weight, and
    `default_priors` get the rest.
    """
    weights = normalize_last_axis(answer_counts)
    mean_competence = weights @ competence
    mean_marginals = weights @ answer_marginals
    centered_competence = competence - mean_competence
    centered_marginals = answer_marginals - mean_marginals
    covariance = (weights * centered_competence) @ centered_marginals
    slope = covariance / (weights @ centered_competence**2 + 1e-3)

    residuals = centered_marginals - np.outer(centered_competence, slope)
    residual_variance = weights @ (residuals**2).sum(1)
    total_variance = weights @ (centered_marginals**2).sum(1)
    effective_count = 1 / max(float(weights @ weights), 1e-9)
    r_squared = 0.0
    if effective_count > 3:
        unexplained = residual_variance / (total_variance + 1e-12)
        r_squared = max(1 - unexplained * (effective_count - 1) / (effective_count - 2), 0)

    extrapolated = np.maximum(mean_marginals + slope * (1 - mean_competence), default_priors / 4)
    return r_squared * normalize_last_axis(extrapolated) + (1 - r_squared) * default_priors


def run_em(
    parameters: ConfusionParameters,
    e_step: EStep,
    answer_marginals: Floats,
    answer_counts: Floats,
    predictor_weights: Floats,
    prior_strength: float = 1.0,
    max_steps: int = MAX_EM_STEPS,
) -> ConfusionParameters:
    """Iterate EM until the confusion matrices converge, and return the fitted parameters.

    Args:
        parameters: The starting point.
        e_step: Returns the (M, K, K) expected counts under given parameters.
        answer_marginals: (M, K) mean answer of each predictor.
        answer_counts: (M,) number of answers of each predictor.
        predictor_weights: (M,) weight of each predictor in the class priors.
        prior_strength: Scale of the MACE prior, and of the convergence tolerance.
        max_steps: Maximum number of iterations.
    """
    weighted_counts = answer_counts * predictor_weights
    default_priors = estimate_class_priors(answer_marginals, weighted_counts)
    tolerance = EM_TOLERANCE * prior_strength / len(default_priors)
    for _ in range(max_steps):
        previous = parameters
        anchor_priors = extrapolate_class_priors(
            answer_marginals, weighted_counts, previous.competence, default_priors
        )
        parameters = previous.run_m_step(
            e_step(previous), predictor_weights, anchor_priors, prior_strength
        )
        if np.abs(parameters.matrices - previous.matrices).mean() < tolerance:
            break
    return parameters


def build_pairwise_e_step(products: Floats, pair_weights: Floats) -> EStep:
    """Return the E step of the pairwise composite likelihood (Ibrahim, Fu, Kargas and Huang, 2019).

    Args:
        products: (M, K, M, K) co-occurrence counts.
        pair_weights: (M, M) weight of predictor j's answers in estimating predictor i's matrix.
    """
    predictor_count, class_count, *_ = products.shape
    overlap_counts = products.sum((1, 3))
    # Rescale the weights so that each predictor's expected counts sum to its number of answers.
    weighted_overlaps = np.maximum(np.vecdot(pair_weights, overlap_counts), 1e-9)
    pair_weights = pair_weights * (np.diag(overlap_counts) / weighted_overlaps)[:, np.newaxis]
    weighted_products = products * pair_weights[:, np.newaxis, :, np.newaxis]
    weighted_products = weighted_products.reshape(predictor_count * class_count, -1)

    def compute_expected_counts(parameters: ConfusionParameters) -> Floats:
        """Return the (M, K, K) expected (true class, answer) counts under `parameters`."""
        likelihoods = parameters.matrices.swapaxes(0, 1).reshape(class_count, -1)
        ratios = weighted_products / parameters.compute_joint_probabilities()
        priors = parameters.class_priors[:, np.newaxis]
        counts: Floats = priors * likelihoods * (likelihoods @ ratios.T)
        return counts.reshape(class_count, predictor_count, class_count).swapaxes(0, 1)

    return compute_expected_counts


def build_rowwise_e_step(answers: csr_array, predictor_weights: Floats) -> EStep:
    """Return Dawid and Skene's E step, for a crowd whose co-occurrence counts exceed memory.

    Args:
        answers: (N, M × K) sparse answers.
        predictor_weights: (M,) weight of each predictor's log-likelihood.
    """
    answers = answers.astype(np.float32)

    def compute_expected_counts(parameters: ConfusionParameters) -> Floats:
        """Return the (M, K, K) expected (true class, answer) counts under `parameters`."""
        class_count = len(parameters.class_priors)
        log_likelihoods = np.log(parameters.matrices).T * predictor_weights
        coefficients = log_likelihoods.transpose(2, 0, 1).reshape(-1, class_count)
        scores = answers @ coefficients.astype(np.float32)
        scores += np.log(parameters.class_priors)
        counts: Floats = (answers.T @ compute_softmax(scores)).astype(np.float64)
        return counts.reshape(-1, class_count, class_count).swapaxes(1, 2)

    return compute_expected_counts
