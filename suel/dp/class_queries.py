"""Builds the queries of a multiclass study, with their sensitivities and budgets.

x_ia is predictor i's probability for class a in one row, its "answer". Every query is a sum of some
of the products x_ia x_jb. Shapes use M predictors, K classes and L sites with labels.
docs/sensitivities.md derives the sensitivities.
"""

from collections.abc import Callable
from dataclasses import replace
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Floats
from suel.statistics.queries import Query, ScoreBlock

# The fixed-point scales of answers in a private and in an exact study. Votes are exact in both.
NOISY_ANSWER_SCALE = 1 << 8
EXACT_ANSWER_SCALE = 1 << 14

# Maps the summed products (M + L, K, M + L, K), with the labels last, to one query's result.
type Reduction = Callable[[NDArray[Any]], NDArray[Any]]


def _make_query_template(
    name: str,
    description: str,
    budget_fraction: float,
    *,
    pairwise: bool = False,
    uses_labels: bool = False,
) -> Query:
    """Return an integer `Query` with these fields, but no sensitivity or computation of its own."""
    return Query(
        name,
        description,
        ScoreBlock.raise_not_implemented,
        pairwise=pairwise,
        is_integer=True,
        budget_fraction=budget_fraction,
        uses_labels=uses_labels,
    )


# The budget fractions leave 1% of ρ for the size queries of a study with `any`.
ANSWER_PRODUCTS = _make_query_template(
    "answers", "how often each two answers occur together", 0.24, pairwise=True
)
AGREEMENT_COUNTS = _make_query_template(
    "agreements", "how often each two predictors agree", 0.6, pairwise=True
)
ANSWER_OVERLAPS = _make_query_template(
    "meetings", "how often each two predictors both answer", 0.1, pairwise=True
)
ANSWER_MARGINALS = _make_query_template(
    "habits", "how often each predictor gives each answer", 0.05
)
ANSWERS_BY_LABEL = _make_query_template(
    "answers by label", "each predictor's answers by label", 1.0, uses_labels=True
)


def quantize_answers(answers: Floats, class_count: int, scale: int) -> Floats:
    """Return the class probabilities `answers` (rows, M · K) times `scale`, rounded to integers.

    For any input, each predictor's K = `class_count` values are non-negative and sum to at most
    `scale`, as the sensitivities require. NaN counts as 0.
    """
    shape = (len(answers), answers.shape[1] // class_count, class_count)
    probabilities = np.nan_to_num(answers).clip(0, 1).reshape(shape)
    # Rounding the cumulative sums, not the terms, keeps each total within the bound.
    cumulative = np.rint(scale * probabilities.cumsum(2).clip(0, 1))
    quantized: Floats = np.diff(cumulative, prepend=0)
    return quantized.reshape(answers.shape)


def list_class_queries(*, noisy: bool, labelled: bool) -> list[Query]:
    """Return the query templates of a multiclass study, in the order in which they are sent.

    A `noisy` (private) study also queries three partial sums of the products, since those withstand
    much more noise than single products do. A `labelled` study also queries answers by label.
    """
    queries = [ANSWER_PRODUCTS]
    if noisy:
        queries += [AGREEMENT_COUNTS, ANSWER_OVERLAPS, ANSWER_MARGINALS]
    if labelled:
        queries.append(ANSWERS_BY_LABEL)
    return queries


def build_class_queries(
    predictor_count: int, label_site_count: int, *, noisy: bool
) -> list[tuple[Query, Reduction]]:
    """Return each query of a multiclass study, with the function that computes it from products.

    The queries are those of `list_class_queries`, with their sensitivities for `predictor_count`
    predictors and `label_site_count` sites that have labels.
    """

    def select_predictor_block(products: NDArray[Any]) -> NDArray[Any]:
        """Return the `products` between predictors (M, K, M, K), without the labels."""
        return products[:predictor_count, :, :predictor_count]

    def flatten_products(products: NDArray[Any]) -> NDArray[Any]:
        """Return the `products` between predictors as a matrix (M · K, M · K)."""
        return select_predictor_block(products).reshape(predictor_count * products.shape[1], -1)

    def sum_agreements(products: NDArray[Any]) -> NDArray[Any]:
        """Return Σ_a x_ia x_ja (M, M): how often two predictors give the same class."""
        agreements: NDArray[Any] = select_predictor_block(products).trace(0, 1, 3)
        return agreements

    def sum_overlaps(products: NDArray[Any]) -> NDArray[Any]:
        """Return Σ_ab x_ia x_jb (M, M): how often two predictors both answer."""
        overlaps: NDArray[Any] = select_predictor_block(products).sum((1, 3))
        return overlaps

    def sum_marginals(products: NDArray[Any]) -> NDArray[Any]:
        """Return Σ_b x_ia x_ib (M, K): how often each predictor gives each class."""
        marginals: NDArray[Any] = select_predictor_block(products).sum(3).diagonal(0, 0, 2).T
        return marginals

    def sum_answers_by_label(products: NDArray[Any]) -> NDArray[Any]:
        """Return the counts (M, K, K) by predictor, label and answer, summed over label sites."""
        label_products = products[predictor_count:, :, :predictor_count]
        counts: NDArray[Any] = label_products.sum(0).swapaxes(0, 1)
        return counts

    # Each template, its sensitivity for unscaled answers, and its reduction.
    specifications: list[tuple[Query, float, Reduction]] = [
        (ANSWER_PRODUCTS, predictor_count, flatten_products),
        (AGREEMENT_COUNTS, predictor_count / sqrt(2), sum_agreements),
        (ANSWER_OVERLAPS, predictor_count / sqrt(2), sum_overlaps),
        (ANSWER_MARGINALS, sqrt(2 * predictor_count), sum_marginals),
        (ANSWERS_BY_LABEL, label_site_count * sqrt(2 * predictor_count), sum_answers_by_label),
    ]
    templates = list_class_queries(noisy=noisy, labelled=bool(label_site_count))
    return [
        (replace(template, sensitivity=sensitivity * NOISY_ANSWER_SCALE**2), reduction)
        for template, sensitivity, reduction in specifications
        if template in templates
    ]
