"""Selects the rows whose labels would most reduce the uncertainty about all other rows.

This is a greedy A-optimal design for the logistic label model. It favours rows on which clusters of
predictors disagree, since only those rows can distinguish the clusters' weights.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from suel.arrays import Floats, Ints
from suel.errors import InputError
from suel.supervision.logistic import (
    build_coefficient_prior,
    build_design_matrix,
    expit,
    fit_laplace_posterior,
    logit,
)
from suel.supervision.prior import build_coefficient_basis
from suel.tables.block_operations import fill_nan_with_zero
from suel.tables.table import Table
from suel.tables.top_k import select_smallest_rows
from suel.uncertainty.diagnostics import Diagnostics
from suel.uncertainty.intervals import create_seeded_rng

# Rows are selected from at least this many candidates, which are sampled in proportion to the
# variance p (1 − p) of their predicted label.
MIN_CANDIDATE_COUNT = 2_000
# One selection in this many is simply the next sampled candidate, in case the model is wrong.
RANDOM_PICK_PERIOD = 5
# The prior standard deviation of the label model's residual terms.
RESIDUAL_PRIOR_STD = 0.8


@dataclass(frozen=True)
class LabelledRows:
    """Holds the n labelled rows of the fitted table.

    Attributes:
        row_indices: (n,) their indices in that table.
        z: (n, M) their standardised scores, with NaN for a missing score.
        labels: (n,) their labels, 0 or 1.
    """

    row_indices: Ints = field(repr=False)
    z: Floats = field(repr=False)
    labels: Floats = field(repr=False)


@dataclass(frozen=True)
class SuggestionContext:
    """Holds the parts of a fitted model that `suggest_rows` needs.

    Attributes:
        weights: (M,) weights on z.
        correlation: (M, M) correlation matrix of the predictors.
        covariance: (M, M) covariance of z, with 0 for a missing score.
        diagnostics: Supplies any calibration or prevalence.
        labelled_rows: The rows whose labels the model was fitted on, if known.
    """

    weights: Floats
    correlation: Floats
    covariance: Floats
    diagnostics: Diagnostics
    labelled_rows: LabelledRows | None


def suggest_rows(
    table: Table,
    transform: Callable[[Floats], Floats],
    score_batches: Iterable[Floats],
    context: SuggestionContext,
    suggestion_count: int,
) -> Ints:
    """Return the indices of the scored, unlabelled rows that are most informative to label.

    Args:
        table: The rows to select from.
        transform: Maps a block of the table's raw scores to z.
        score_batches: The model's score for every row of `table`, in order.
        context: The fitted model's state.
        suggestion_count: The most rows to return.

    Raises:
        InputError: If `suggestion_count` is not a positive integer.
    """
    if not isinstance(suggestion_count, Integral) or suggestion_count < 1:
        raise InputError(f"Cannot suggest {suggestion_count!r} rows. Ask for 1 or more.")

    def load_standardized_rows(row_indices: Ints) -> Floats:
        """Return z (n, M) for the rows of `table` at `row_indices` (n,)."""
        return transform(table.take_rows(row_indices))

    labelled = context.labelled_rows or LabelledRows(
        np.empty(0, np.int64), np.empty((0, len(context.weights))), np.empty(0)
    )
    label_count = len(labelled.labels)
    basis = build_coefficient_basis(context.weights, context.correlation, context.covariance)
    labelled_design = build_design_matrix(fill_nan_with_zero(labelled.z), basis, label_count)
    prior_mean, prior_std = build_coefficient_prior(labelled_design.shape[1], 1, RESIDUAL_PRIOR_STD)
    intercept, slope = _estimate_calibration(
        context.diagnostics, labelled_design[:, :2], labelled.labels, prior_mean[:2], prior_std[:2]
    )

    def compute_label_variance(scores: Floats) -> Floats:
        """Return p (1 − p), where p is the probability of a positive at each of the `scores`."""
        probabilities = expit(intercept + slope * scores)
        return probabilities * (1 - probabilities) + 1e-12

    # Gumbel top-k sampling: the smallest keys are a weighted sample without replacement.
    rng = create_seeded_rng()
    keyed_batches = (
        np.c_[-np.log(compute_label_variance(scores)) - rng.gumbel(size=len(scores)), scores]
        for scores in score_batches
    )
    candidate_indices, keyed_candidates = select_smallest_rows(
        keyed_batches,
        max(MIN_CANDIDATE_COUNT, 4 * suggestion_count),
        _find_labelled_rows(table, labelled, load_standardized_rows),
    )
    if not len(candidate_indices):
        return candidate_indices

    candidate_z = fill_nan_with_zero(load_standardized_rows(candidate_indices))
    candidate_design = build_design_matrix(candidate_z, basis, label_count)
    labelled_variances = compute_label_variance(labelled_design[:, 1])
    precision = np.diag(prior_std**-2) + (labelled_design.T * labelled_variances) @ labelled_design

    # Every table row counts by its label variance, so a candidate counts by its label variance
    # divided by its probability of having been sampled.
    label_variances = compute_label_variance(keyed_candidates[:, 1])
    sampling_rate = np.exp(keyed_candidates[-1, 0])
    inclusion_probabilities = -np.expm1(-label_variances * sampling_rate)
    selected = _select_a_optimal_rows(
        candidate_design,
        label_variances,
        label_variances / inclusion_probabilities,
        np.linalg.inv(precision),
        min(suggestion_count, len(candidate_indices)),
    )
    return candidate_indices[selected]


def _estimate_calibration(
    diagnostics: Diagnostics, design: Floats, labels: Floats, prior_mean: Floats, prior_std: Floats
) -> Floats:
    """Return [intercept, slope] of the log-odds of a positive, as a line in the score.

    The calibration in `diagnostics` is preferred, then its prevalence. Failing both, `labels` (n,)
    are regressed on `design` (n, 2) under the given prior: even labels that are all negative show
    that positives are rare.
    """
    if diagnostics.calibration:
        return np.array(diagnostics.calibration)
    if diagnostics.prevalence:
        return np.array([logit(diagnostics.prevalence) * 1.3, prior_mean[1]])
    return fit_laplace_posterior(design, labels, prior_mean, prior_std, start=prior_mean).mode


def _find_labelled_rows(
    table: Table, fitted_rows: LabelledRows, load_standardized_rows: Callable[[Ints], Floats]
) -> Ints:
    """Return the sorted indices of the rows of `table` that already have a label.

    They are the rows in `table.labels`, and also `fitted_rows` if `table` is the fitted table,
    which is assumed if `load_standardized_rows` gives the same z at their indices.
    """
    is_fitted_table = len(fitted_rows.labels) > 0 and np.allclose(
        load_standardized_rows(fitted_rows.row_indices), fitted_rows.z, equal_nan=True
    )
    fitted_indices = fitted_rows.row_indices if is_fitted_table else np.empty(0, np.int64)
    has_label = () if table.labels is None else ~np.isnan(table.labels)
    return np.union1d(np.flatnonzero(has_label), fitted_indices)


def _select_a_optimal_rows(
    design: Floats,
    label_variances: Floats,
    importance: Floats,
    covariance: Floats,
    selection_count: int,
) -> list[int]:
    """Greedily select the candidates whose labels most reduce the total variance of the log-odds.

    Every RANDOM_PICK_PERIOD-th selection is instead the first unselected candidate, which is random
    because the candidates are in sampling order.

    Args:
        design: (n, P) design matrix of the candidates.
        label_variances: (n,) p (1 − p), the Fisher information of each candidate's label.
        importance: (n,) each candidate's weight in the total variance.
        covariance: (P, P) current posterior covariance of the coefficients.
        selection_count: The number of candidates to select.

    Returns:
        Row indices into `design`, in order of selection.
    """
    # With X = design, C = covariance and W = diag(importance), these are XC and XC XᵀWX.
    cross_covariance = design @ covariance
    weighted_covariance = cross_covariance @ ((design.T * importance) @ design)
    selected: list[int] = []
    for selection_number in range(1, selection_count + 1):
        predictive_variance = 1 / label_variances + np.vecdot(cross_covariance, design)
        if selection_number % RANDOM_PICK_PERIOD:
            priority = np.vecdot(weighted_covariance, cross_covariance) / predictive_variance
        else:
            priority = -np.arange(len(design), dtype=np.float64)
        priority[selected] = -np.inf
        index = int(priority.argmax())
        selected.append(index)

        # The rank-one update of C for the selected label, applied to both products.
        gain = (cross_covariance @ design[index] / predictive_variance[index])[:, np.newaxis]
        cross_covariance = cross_covariance - gain * cross_covariance[index]
        weighted_covariance = weighted_covariance - gain * weighted_covariance[index]
    return selected
