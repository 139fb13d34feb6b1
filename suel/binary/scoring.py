"""Checking and scoring new rows, with all of a model's predictors or with one site's."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from suel.arrays import Floats
from suel.errors import InputError
from suel.formatting import format_names
from suel.inputs import check_missing_codes, to_score_table
from suel.io.columns.markers import parse_markers
from suel.methods.missing_values import compute_missing_value_scale
from suel.tables.block_operations import fill_nan_with_zero
from suel.tables.ranges import ColumnRanges
from suel.tables.table import Table
from suel.transforms.drift import DriftFinding, detect_drift
from suel.transforms.drift_checks import DriftReference
from suel.transforms.linear_scoring import build_linear_scorer


@dataclass(frozen=True)
class Scorer:
    """The part of a binary model that scores M selected predictors.

    Attributes:
        reference: The predictors' transform, and the fitted statistics that new rows are
            compared with.
        weights: (M,) weights on the z-scores.
        offsets: (M,) constants, each added to the rows that have the predictor.
        read_options: ID columns and missing-value markers of the fitted table.
        factor_contributions: Per-predictor terms that rescale the score of a row with missing
            values, or None for no rescaling.
    """

    reference: DriftReference
    weights: Floats
    offsets: Floats
    read_options: Mapping[str, Sequence[str]]
    factor_contributions: Floats | None = None

    def read_table(self, source: object) -> Table:
        """Read exactly the fitted columns of `source`, with the fitted table's read options.

        Raise InputError if a column is absent, or has an undeclared missing-value code.
        """
        names = self.reference.transform.names
        table = to_score_table(source, names, self.read_options)
        if missing_names := sorted({*names} - {*table.names}, key=names.index):
            raise InputError(
                f"The table lacks the model's {format_names(missing_names)}. Add the columns, "
                "empty if they have no scores, or fit again without them."
            )
        table = table.select_columns(names)
        check_missing_codes(table, "the new rows", self.reference.ranges)
        return table

    def detect_drift(self, source: object) -> list[DriftFinding]:
        """Return the ways in which the columns of `source` differ from the fitted columns."""
        return self._detect_table_drift(self.read_table(source))

    def _detect_table_drift(self, table: Table) -> list[DriftFinding]:
        """Return how `table`, a result of `read_table`, differs from the fitted rows."""
        markers = parse_markers(table.provenance.read_options.get("missing", ()), table.names, None)
        markers = [marker for marker in markers if marker.token.lower() != "none"]
        has_marker = [any(marker.applies_to(name) for marker in markers) for name in table.names]
        return detect_drift(self.reference, table, np.array(has_marker))

    def score_batches(self, source: object, *, allow_drift: bool) -> Iterator[Floats]:
        """Return the scores of the rows of `source`, in consecutive blocks.

        Unless `allow_drift`, warn of each column that is broken in a sample of the rows.
        """
        table = self.read_table(source)
        if not allow_drift:
            for finding in self._detect_table_drift(table.to_sample_table()):
                if finding.is_broken:
                    message = f"{finding} Correct them, or pass allow_drift=True."
                    warnings.warn(message, stacklevel=4)
        return self.score_table(table)

    def score_table(self, table: Table) -> Iterator[Floats]:
        """Return the scores of `table`, a result of `read_table`, in consecutive blocks."""
        transform = self.reference.transform
        # `read_table` has checked only a sample of an array's rows.
        check_block = partial(self._check_missing_codes, table) if table.load_sample else None

        def score_block(block: Floats) -> Floats:
            """Return the (rows,) scores of a (rows, M) `block` of raw values."""
            if check_block:
                check_block(block)
            z = transform.standardise_block(block)
            return compute_weighted_sum(z, self.weights, self.offsets, self.factor_contributions)

        linear_scorer = None
        if not self.offsets.any():
            scale = partial(compute_missing_value_scale, contributions=self.factor_contributions)
            linear_scorer = build_linear_scorer(transform, self.weights, scale, check_block)
        return table.iter_mapped_blocks(linear_scorer or score_block)

    def _check_missing_codes(self, table: Table, block: Floats) -> None:
        """Raise InputError if this (rows, M) `block` of `table` has a missing-value code."""
        ranges = ColumnRanges.from_block(block)
        if table.ranges:
            ranges += table.ranges
        check_missing_codes(replace(table, ranges=ranges), "the new rows", self.reference.ranges)


def compute_weighted_sum(
    z: Floats, weights: Floats, offsets: Floats, factor_contributions: Floats | None = None
) -> Floats:
    """Return the (N,) sum of weight × z + offset over each row's non-missing predictors.

    A row in which all values are missing gets NaN.

    Args:
        z: (N, M) z-scores, with NaN for a missing value.
        weights: (M,) weights.
        offsets: (M,) constants.
        factor_contributions: If given, they rescale the weighted sum of an incomplete row.
    """
    z = np.ascontiguousarray(z)
    # Unlike a matrix product, vecdot sums every row in the same order, so equal rows tie exactly.
    scores: Floats = np.vecdot(z, weights) + offsets.sum()
    incomplete_rows = np.flatnonzero(np.isnan(scores))
    if len(incomplete_rows):
        z = z[incomplete_rows]
        is_missing = np.isnan(z)
        scales = compute_missing_value_scale(~is_missing, factor_contributions)
        sums = np.vecdot(fill_nan_with_zero(z), weights) * scales
        if offsets.any():
            sums += np.vecdot(~is_missing, offsets)
        scores[incomplete_rows] = np.where(is_missing.all(1), np.nan, sums)
    return scores
