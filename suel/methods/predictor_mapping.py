"""Selects the distinct, non-constant predictors, and maps results back to all of a table's columns.

M is the number of the table's predictors, and D the number that are kept. A copy is a column that
equals another, or its negation, after standardisation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.errors import InputError
from suel.formatting import format_names
from suel.methods.correlation import (
    CORRELATION_DECIMALS,
    MIN_VARIANCE,
    compute_skewness_and_kurtosis,
)
from suel.methods.interface import MethodResult, VoteRates
from suel.statistics.moments import Moments

# Two columns that are present in the same rows are copies if |R| is within this of 1.
COPY_TOLERANCE = 1e-5


@dataclass(frozen=True)
class PredictorMapping:
    """Maps a table's M predictors to the D distinct, usable ones in a `MethodInput`.

    Attributes:
        names: The M predictor names, in table order.
        kept_indices: (D,) table index of each kept predictor.
        representative_index: (M,) index of the kept predictor that represents each predictor,
            or −1 if the predictor is unusable (constant or empty).
        signs: (M,) +1, or −1 for a negated copy, or 0 for an unusable predictor.
        warnings: Messages that name the unusable predictors and the copies.
    """

    names: tuple[str, ...]
    kept_indices: Ints
    representative_index: Ints
    signs: Floats
    warnings: tuple[str, ...]

    @property
    def has_majority_sign(self) -> Bools:
        """Return a (D,) mask that is False where exactly half of the copies are negated."""
        is_usable = self.representative_index >= 0
        sign_sums = np.bincount(self.representative_index[is_usable], self.signs[is_usable])
        has_majority: Bools = sign_sums != 0
        return has_majority

    def select_names(self, kept_mask: Bools) -> tuple[str, ...]:
        """Return the names of the kept predictors that `kept_mask` (D,) selects, with copies."""
        is_usable = self.representative_index >= 0
        return tuple(compress(self.names, kept_mask[self.representative_index] & is_usable))

    def expand_signed(self, values: Floats) -> Floats:
        """Expand `values` from (D, …) to (M, …): negated for negated copies, and 0 if unusable."""
        # Adding 0.0 turns −0.0 into 0.0.
        expanded: Floats = (values[self.representative_index].T * self.signs).T + 0.0
        return expanded

    def divide_among_copies(self, values: Floats) -> Floats:
        """Expand `values` from (D, …) to (M, …): 1/k for each of k copies, and 0 if unusable."""
        is_usable = self.representative_index >= 0
        copy_counts = np.bincount(self.representative_index[is_usable])
        fractions = is_usable / copy_counts[self.representative_index]
        divided: Floats = (values[self.representative_index].T * fractions).T
        return divided

    def expand_result(self, result: MethodResult) -> MethodResult:
        """Expand `result` from the D kept predictors to all M predictors of the table.

        Copies divide one weight equally. An unusable predictor gets weight 0 and its own group.
        """
        is_usable = self.representative_index >= 0
        singleton_groups = result.groups.max() + 1 + np.arange(len(is_usable))
        return MethodResult(
            weights=self.divide_among_copies(result.weights) * self.signs + 0.0,
            reliability=self.expand_signed(result.reliability),
            groups=np.where(is_usable, result.groups[self.representative_index], singleton_groups),
            offsets=None if result.offsets is None else self.divide_among_copies(result.offsets),
            votes=result.votes and self._expand_vote_rates(result.votes),
            warnings=result.warnings,
        )

    def _expand_vote_rates(self, votes: VoteRates) -> VoteRates:
        """Return `votes` with a sensitivity and specificity for every usable table predictor."""

        def expand_rates(kept_rates: Mapping[str, float]) -> dict[str, float]:
            """Return each usable predictor's rate by name, or 1 − rate for a negated copy."""
            rates = np.array(list(kept_rates.values()))[self.representative_index]
            rates = np.where(self.signs > 0, rates, 1 - rates).tolist()
            return dict(compress(zip(self.names, rates, strict=True), self.signs))

        return replace(
            votes,
            sensitivity=expand_rates(votes.sensitivity),
            specificity=expand_rates(votes.specificity),
        )


def select_distinct_predictors(
    moments: Moments, correlation: Floats, directions: Ints
) -> PredictorMapping:
    """Return a mapping that drops constant and empty predictors, and all but one of any copies.

    Args:
        moments: Sums over the rows of all M predictors.
        correlation: (M, M) measured correlations.
        directions: (M,) declared directions, +1, −1 or 0, which only break ties in the order.

    Raises:
        InputError: Fewer than three predictors vary.
    """
    names = moments.names
    present_counts = np.diag(moments.counts)
    is_usable = (present_counts > 0) & (np.diag(moments.products) > MIN_VARIANCE * present_counts)
    unusable_warnings = _check_usable_predictors(names, present_counts, is_usable)

    has_same_rows = (moments.counts == present_counts) & (
        moments.counts == present_counts[:, np.newaxis]
    )
    is_copy = has_same_rows & (np.abs(correlation) > 1 - COPY_TOLERANCE) & is_usable
    kept_indices: list[int] = []
    representative_index = np.full(len(names), -1)
    signs = np.zeros(len(names))
    copy_warnings = []
    for index in _sort_by_statistics(moments, correlation, directions):
        if not is_usable[index] or representative_index[index] >= 0:
            continue
        copy_indices = np.flatnonzero(is_copy[index] & (representative_index < 0))
        relative_signs = np.sign(correlation[index, copy_indices])
        # If some copies are negated, the majority's orientation counts as positive.
        signs[copy_indices] = relative_signs * (np.sign(relative_signs.sum()) or 1)
        representative_index[copy_indices] = len(kept_indices)
        kept_indices.append(index)
        if len(copy_indices) > 1:
            copy_names = format_names(sorted(names[i] for i in copy_indices))
            copy_warnings.append(f"{copy_names} are copies of each other, and share one weight.")

    warnings = (*unusable_warnings, *sorted(copy_warnings))
    mapping = PredictorMapping(names, np.array(kept_indices), representative_index, signs, warnings)
    return _orient_tied_copies(mapping, correlation)


def _check_usable_predictors(
    names: Sequence[str], present_counts: Ints, is_usable: Bools
) -> list[str]:
    """Return warnings that name the empty and the constant predictors.

    Raises:
        InputError: `is_usable` (M,) selects fewer than three predictors.
    """
    empty_names = sorted(compress(names, present_counts == 0))
    constant_names = sorted(compress(names, (present_counts > 0) & ~is_usable))
    usable_count = is_usable.sum()
    if usable_count < 3:
        detail = ""
        if not is_usable.all():
            detail = f" ({format_names(empty_names + constant_names)}: constant or empty)"
        raise InputError(
            "Ranking without labels needs at least three predictors that vary, and there "
            f"{'is' if usable_count == 1 else 'are'} {usable_count}{detail}. Add more predictors."
        )
    reasons = {"no scores": empty_names, "the same score in every row": constant_names}
    return [
        f"Weight 0 for {format_names(unusable_names)}: {reason}."
        for reason, unusable_names in reasons.items()
        if unusable_names
    ]


def _sort_by_statistics(moments: Moments, correlation: Floats, directions: Ints) -> list[int]:
    """Return the column indices sorted by the columns' statistics, as a canonical order.

    Later ties are then broken by the data, not by column name or position. Names only order
    columns whose statistics and `directions` are all equal.
    """
    skewness, kurtosis = compute_skewness_and_kurtosis(moments)
    # Sums of integers are exact, so they do not depend on the order of the columns.
    quantized = np.rint(correlation * 10**CORRELATION_DECIMALS)
    statistics = (
        kurtosis,
        np.abs(quantized).sum(1),
        moments.counts.sum(1),
        -skewness,
        -quantized.sum(1),
        directions,
    )
    sort_keys = list(zip(*(values.tolist() for values in statistics), moments.names, strict=True))
    return sorted(range(len(sort_keys)), key=sort_keys.__getitem__)


def _orient_tied_copies(mapping: PredictorMapping, correlation: Floats) -> PredictorMapping:
    """Return `mapping` with a sign chosen for each set of copies of which exactly half are negated.

    The sign makes the set correlate positively with the predictors already oriented. If there are
    none, the set keeps the sign from `_sort_by_statistics`, which gives it positive skewness.
    """
    kept_indices = mapping.kept_indices
    signs = mapping.signs.copy()
    oriented_signs = signs[kept_indices] * mapping.has_majority_sign
    for k in np.flatnonzero(~mapping.has_majority_sign):
        quantized = np.rint(correlation[kept_indices[k], kept_indices] * 10**CORRELATION_DECIMALS)
        oriented_signs[k] = -1 if quantized @ oriented_signs < 0 else 1
        signs[mapping.representative_index == k] *= oriented_signs[k]
    return replace(mapping, signs=signs)
