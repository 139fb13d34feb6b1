"""Estimates a multiclass study's `CooccurrenceCounts` from the results of its queries.

Shapes use M predictors and K classes.
"""

from collections.abc import Mapping
from math import sqrt

import numpy as np

from suel.arrays import Floats
from suel.dp.class_queries import (
    AGREEMENT_COUNTS,
    ANSWER_MARGINALS,
    ANSWER_OVERLAPS,
    ANSWER_PRODUCTS,
    ANSWERS_BY_LABEL,
)
from suel.dp.denoising import shrink_to_prior
from suel.multiclass.confusion import normalize_last_axis
from suel.multiclass.cooccurrence import CooccurrenceCounts


def estimate_cooccurrence_counts(
    names: tuple[str, ...],
    class_count: int,
    row_count: int,
    sums: Mapping[str, Floats],
    noise_stds: Mapping[str, float],
) -> CooccurrenceCounts:
    """Return how often each pair of answers occurs together, denoised if the study is private.

    The noisy products are shrunk toward those that the less noisy overlap, marginal and agreement
    counts imply.

    Args:
        names: The M predictors. `sums` may cover more, which come last and are dropped.
        class_count: K, the number of classes.
        row_count: The number of rows in the study.
        sums: Each query's result by query name, in units of rows.
        noise_stds: Standard deviation of each query's noise by name, or 0 in an exact study.
    """
    predictor_count = len(names)
    product_matrix = sums[ANSWER_PRODUCTS.name]
    axis_shape = (len(product_matrix) // class_count, class_count)
    products = product_matrix.reshape(axis_shape * 2)[:predictor_count, :, :predictor_count]

    label_counts = sums.get(ANSWERS_BY_LABEL.name)
    if label_counts is not None:
        label_counts = label_counts[:predictor_count].clip(0)
        # Discount them to the counts whose sampling error would equal their total error.
        noise_variance = noise_stds[ANSWERS_BY_LABEL.name] ** 2
        label_counts = label_counts / (1 + noise_variance / max(label_counts.mean(), 1))
    product_noise_std = noise_stds[ANSWER_PRODUCTS.name]
    if not product_noise_std:
        return CooccurrenceCounts(names, row_count, products, 0.0, label_counts)

    overlap_counts = _denoise_overlap_counts(
        sums[ANSWER_OVERLAPS.name][:predictor_count, :predictor_count],
        noise_stds[ANSWER_OVERLAPS.name],
    )
    marginals = _denoise_answer_marginals(
        sums[ANSWER_MARGINALS.name][:predictor_count],
        np.diag(overlap_counts),
        noise_stds[ANSWER_MARGINALS.name],
    )
    agreement_counts = sums[AGREEMENT_COUNTS.name][:predictor_count, :predictor_count]
    agreement_noise_std = noise_stds[AGREEMENT_COUNTS.name]
    prior_products = _compute_prior_products(
        agreement_counts, overlap_counts, marginals, agreement_noise_std
    )
    products = np.maximum(shrink_to_prior(products, prior_products, product_noise_std), 0)
    return CooccurrenceCounts(names, row_count, products, agreement_noise_std, label_counts)


def _denoise_overlap_counts(measured: Floats, noise_std: float) -> Floats:
    """Return estimates (M, M), at least 1, of the number of rows that both predictors answer.

    The `measured` counts, with `noise_std`, are shrunk toward those under independent abstention.
    """
    predictor_count = len(measured)
    grand_mean = max(float(measured.mean()), noise_std / predictor_count, 1)
    row_means = shrink_to_prior(measured.mean(1), grand_mean, noise_std / sqrt(predictor_count))
    row_means = row_means.clip(grand_mean / 100)
    independent_counts = np.outer(row_means, row_means) / grand_mean
    counts = shrink_to_prior(measured, independent_counts, noise_std).clip(1)
    # A predictor answers at least as many rows as it shares with any other.
    largest_overlaps = counts.max(1)
    answered_counts = shrink_to_prior(np.diag(measured), largest_overlaps, sqrt(2) * noise_std)
    np.fill_diagonal(counts, np.maximum(answered_counts, largest_overlaps))
    return counts


def _denoise_answer_marginals(
    measured: Floats, answered_counts: Floats, noise_std: float
) -> Floats:
    """Return each predictor's distribution of answers (M, K), from noisy counts `measured` (M, K).

    Each is shrunk toward the pooled distribution, which is itself shrunk toward the uniform one.
    `answered_counts` (M,) are the predictors' numbers of answers.
    """
    predictor_count, class_count = measured.shape
    totals = answered_counts[:, np.newaxis]
    excess_counts = measured - measured.mean(1, keepdims=True)
    pooled_noise_std = noise_std * sqrt(predictor_count) / totals.sum()
    pooled_excess = shrink_to_prior(excess_counts.sum(0) / totals.sum(), 0.0, pooled_noise_std)
    excess = shrink_to_prior(excess_counts / totals, pooled_excess, noise_std / totals)
    return normalize_last_axis(np.maximum(1 / class_count + excess, 1e-3))


def _compute_prior_products(
    agreement_counts: Floats, overlap_counts: Floats, marginals: Floats, noise_std: float
) -> Floats:
    """Return the co-occurrence counts (M, K, M, K) if excess agreement is alike for all classes.

    They are the counts under independence, plus each pair's agreement beyond chance, spread over
    the classes as the covariance of one multinomial draw is.

    Args:
        agreement_counts: (M, M) noisy number of rows on which two predictors agree.
        overlap_counts: (M, M) number of rows that both answer.
        marginals: (M, K) each predictor's distribution of answers.
        noise_std: Standard deviation of the noise in `agreement_counts`, off the diagonal.
    """
    chance_agreement = marginals @ marginals.T
    excess_agreement = agreement_counts / overlap_counts - chance_agreement

    # A predictor's agreement with itself is largest if its answers are one-hot.
    max_self_excess = 1 - np.diag(chance_agreement)
    self_noise_std = sqrt(2) * noise_std / np.diag(overlap_counts)
    self_excess = shrink_to_prior(np.diag(excess_agreement), max_self_excess, self_noise_std)
    self_excess = self_excess.clip(max_self_excess / 20, max_self_excess)
    max_excess = np.sqrt(np.outer(self_excess, self_excess))
    excess_agreement = excess_agreement.clip(-chance_agreement, max_excess)
    np.fill_diagonal(excess_agreement, self_excess)

    class_priors = marginals.mean(0)
    class_covariance = np.diag(class_priors) - np.outer(class_priors, class_priors)
    unit_trace_covariance = class_covariance / (1 - class_priors @ class_priors)
    joint_probabilities: Floats = np.multiply.outer(marginals, marginals) + np.einsum(
        "ij,ab->iajb", excess_agreement, unit_trace_covariance
    )
    return joint_probabilities * overlap_counts[:, np.newaxis, :, np.newaxis]
