"""Detects drift between new rows and the fitted rows, and reports it as warnings or an error."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from math import sqrt

import numpy as np

from suel.arrays import Bools, Floats
from suel.errors import InputError
from suel.formatting import format_names
from suel.statistics.moments import QUERIES, Moments
from suel.statistics.queries import QueryTotals
from suel.tables.block_operations import fill_nan_with_zero, sum_columns
from suel.tables.table import Table
from suel.tables.threads import limit_blas_threads_if_small
from suel.transforms.drift_checks import (
    BatchSums,
    DriftReference,
    check_agreement,
    check_missing_rate,
    check_scale,
)
from suel.transforms.drift_statistics import (
    ERROR_SURPRISAL,
    LARGE_MEAN_SHIFT,
    MIN_CORRELATION_ROWS,
    SIGNIFICANT_STANDARD_ERRORS,
    Z_CLIP_BOUND,
    compute_mean_surprisal,
    is_correlation_reversed,
    is_shift_shared,
)


@dataclass(frozen=True)
class DriftFinding:
    """Describes one way in which some columns of a new batch differ from the fit.

    Attributes:
        names: The affected columns.
        topic: The check that found it: "scale", "gaps" (missing values) or "agreement".
        description: Completes the sentence "The scores of <names> …".
        is_broken: Whether it is an error instead of a warning.
    """

    names: tuple[str, ...]
    topic: str
    description: str
    is_broken: bool

    def __str__(self) -> str:
        """Return the finding as a sentence for the user."""
        return f"The scores of {format_names(self.names)} {self.description}."


def estimate_correlation_error(noise_std: float) -> float:
    """Return the total error to expect in a private study's correlations, given their `noise_std`.

    It exceeds the noise because clipping and noisy scales add bias.
    """
    return max(2 * noise_std, sqrt(noise_std) / 1.5)


def detect_drift(
    reference: DriftReference, table: Table, has_missing_code: Bools | bool = False
) -> list[DriftFinding]:
    """Check the scale, missing rate and correlations of each column of `table` against the fit.

    Args:
        reference: The statistics of the fitted rows.
        table: The new rows, with the same columns as `reference`.
        has_missing_code: (M,) mask of the columns for which the user declared a missing-value code.

    Returns:
        The findings, errors first. Each column appears once at most, under its most severe one.
    """
    with limit_blas_threads_if_small(len(table.names)):
        moments, sums = _summarise_batch(reference, table)
        checks = {
            "scale": check_scale(reference, moments, sums),
            "gaps": check_missing_rate(reference, moments, has_missing_code),
            "agreement": check_agreement(reference, moments, sums.clipped_z_sums),
        }
        results = [(topic, result) for topic, check in checks.items() for result in check]
    findings = []
    is_unreported = reference.signs != 0
    for topic, result in sorted(results, key=lambda item: not item[1].is_broken):
        names = tuple(compress(reference.transform.names, result.column_mask & is_unreported))
        if names:
            description = result.description
            if reference.noise_std > 0 and topic == "scale":
                description += ", or the study's noise misjudged them"
            findings.append(DriftFinding(names, topic, description, result.is_broken))
        is_unreported &= ~result.column_mask
    return findings


def report_drift(findings: Sequence[DriftFinding], *, allow_drift: bool) -> tuple[str, ...]:
    """Return `findings` as warning messages.

    Raises:
        InputError: A finding `is_broken`, and `allow_drift` is False.
    """
    errors = [str(finding) for finding in findings if finding.is_broken]
    if errors and not allow_drift:
        raise InputError(
            f"{' '.join(errors)} Correct the table, or go on with --allow-drift if it is right."
        )
    return tuple(f"{finding} Check them." for finding in findings)


def classify_partial_score(
    local_scores: Floats, peer_scores: Floats, expected_correlation: float, noise_std: float = 0.0
) -> str:
    """Classify how one site's part of a joint score relates to the other sites' part.

    Args:
        local_scores: (N,) this site's part, standardised by its fitted variance.
        peer_scores: (N,) the sum of the other parts, standardised likewise.
        expected_correlation: The correlation of the two that the model predicts.
        noise_std: Standard deviation of the privacy noise in the model's correlations.

    Returns:
        "agrees", "opposed", "unrelated", or "" if the data are inconclusive.
    """
    row_count = len(local_scores)
    if not row_count:
        return ""
    local_mean = local_scores.mean()
    if (
        abs(local_mean) > LARGE_MEAN_SHIFT
        and compute_mean_surprisal(local_mean, row_count) > ERROR_SURPRISAL
        and not is_shift_shared(peer_scores.mean(), local_mean)
    ):
        return "opposed"
    clipped = np.clip([local_scores, peer_scores], -Z_CLIP_BOUND, Z_CLIP_BOUND)
    if row_count < MIN_CORRELATION_ROWS or not clipped.std(1).all():
        return ""
    # The expected value combines many correlations, whose errors partly cancel.
    expected_error = estimate_correlation_error(noise_std) / 2
    effective_rows = 1 / (1 / row_count + expected_error**2)
    observed = np.corrcoef(clipped)[0, 1]
    if is_correlation_reversed(observed, expected_correlation, effective_rows):
        return "opposed"
    drop_z_score = (expected_correlation - observed) * sqrt(effective_rows)
    if observed < expected_correlation / 4 and drop_z_score > SIGNIFICANT_STANDARD_ERRORS:
        return "unrelated"
    return "agrees" if observed > expected_correlation / 3 else ""


def _summarise_batch(reference: DriftReference, table: Table) -> tuple[Moments, BatchSums]:
    """Return the moments of the clipped z of `table`, and its column sums, from one pass."""
    lower_bounds, upper_bounds = _compute_outlier_bounds(reference)

    def sum_block(block: Floats) -> QueryTotals:
        """Return the totals of `QUERIES` on `block`, with its (5, M) `BatchSums` as "columns"."""
        z = reference.transform.standardise_block(block)
        clipped_z = z.clip(-Z_CLIP_BOUND, Z_CLIP_BOUND)
        is_outlier = (block < lower_bounds) | (block > upper_bounds)
        totals = QueryTotals.from_array(QUERIES, clipped_z)
        present_counts = np.full(block.shape[1], len(block))
        if np.isnan(block).any():
            z = fill_nan_with_zero(z)
            clipped_z = fill_nan_with_zero(clipped_z)
            present_counts = (block == block).sum(0)
        outlier_counts = is_outlier.sum(0) if is_outlier.any() else np.zeros_like(present_counts)
        z_sums = [sum_columns(values) for values in (clipped_z, z, z * z)]
        column_sums = np.array([present_counts, outlier_counts, *z_sums])
        return QueryTotals(len(block), {**totals.sums, "columns": column_sums})

    totals = table.sum_blocks(sum_block)
    return Moments.from_totals(table.names, totals), BatchSums(*totals.sums["columns"])


def _compute_outlier_bounds(reference: DriftReference) -> tuple[Floats, Floats]:
    """Return the lower (M,) and upper (M,) raw scores beyond which a new value is an outlier.

    They are half a fitted range beyond each end, but not below 0 for a non-negative continuous
    column. Without a fitted range, they are at z = ±8 for a plain z-score, and otherwise infinite.
    """
    ranges = reference.ranges
    columns = reference.transform.columns
    centres = np.array([column.centre for column in columns])
    radii = np.array([8 * c.scale if c.is_plain_z_score else np.inf for c in columns])
    has_range = ranges.capped_count > 0
    with np.errstate(over="ignore", invalid="ignore"):
        margins = (ranges.maximum - ranges.minimum) / 2
        lower, upper = ranges.minimum - margins, ranges.maximum + margins
    lower = np.where((ranges.minimum >= 0) & ranges.is_continuous, lower.clip(0), lower)
    return np.where(has_range, lower, centres - radii), np.where(has_range, upper, centres + radii)
