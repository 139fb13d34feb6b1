"""The range of each column, and the detection of numeric codes for a missing score, such as -999.

Ranges add across blocks, so the result does not depend on how a table is split. M is the number of
columns, and C is the number of MISSING_CODES.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from suel.arrays import Bools, Floats, Ints

# The sentinel values that are commonly written for a missing score.
MISSING_CODES = np.array([-1.0, -9, -99, -999, -9999, -99999, 999, 9999, 99999])
# In a column with fewer rounded scores than this, a small code may be a real score by chance.
VALUE_COUNT_CAP = 20
INTEGER_PRECISION, TWO_DECIMAL_PRECISION, FULL_PRECISION = range(3)

# A column's minimum, maximum, capped count and precision, as a model file holds them.
StoredRange = tuple[float, float, int, int]


@dataclass(frozen=True)
class ColumnRanges:
    """A summary of each column's regular values: those that are finite and not in MISSING_CODES.

    Attributes:
        minimum: (M,) The smallest regular value, or +inf if there is none.
        maximum: (M,) The largest regular value, or -inf if there is none.
        capped_count: (M,) The number of regular values, up to VALUE_COUNT_CAP.
        precision: (M,) INTEGER_PRECISION, TWO_DECIMAL_PRECISION or FULL_PRECISION. The last two are
            distinguished only in a column with fewer than VALUE_COUNT_CAP values.
        missing_code_mask: (C, M) Whether each code occurs in each column. A code that lies between
            `minimum` and `maximum` may be overlooked, and counted as a regular value.
    """

    minimum: Floats
    maximum: Floats
    capped_count: Ints
    precision: Ints
    missing_code_mask: Bools

    @classmethod
    def from_block(cls, block: Floats) -> ColumnRanges:
        """Return the ranges of the columns of `block` (rows, M)."""
        column_count = block.shape[1]
        minimum, maximum = _compute_min_max(block)
        capped_count = np.full(column_count, VALUE_COUNT_CAP)
        precision = np.full(column_count, FULL_PRECISION)
        code_mask = np.zeros((len(MISSING_CODES), column_count), bool)

        # Those defaults hold for a column whose first rows have enough fractions, unless one of its
        # extremes is a code or infinite. Only the other columns need a full scan.
        head = block[: 3 * VALUE_COUNT_CAP]
        has_few_fractions = (head > np.floor(head)).sum(0) < VALUE_COUNT_CAP
        irregular_values = [*MISSING_CODES, np.inf, -np.inf]
        needs_scan = np.isin([minimum, maximum], irregular_values).any(0) | has_few_fractions
        if not needs_scan.any():
            return cls(minimum, maximum, capped_count, precision, code_mask)

        values = block[:, needs_scan]
        is_regular = np.isfinite(values)
        for code_index, code in enumerate(MISSING_CODES):
            is_code = values == code
            code_mask[code_index, needs_scan] = is_code.any(0)
            is_regular &= ~is_code
        values = np.where(is_regular, values, np.nan)
        minimum[needs_scan], maximum[needs_scan] = _compute_min_max(values)
        capped_count[needs_scan] = np.minimum(is_regular.sum(0), VALUE_COUNT_CAP)
        has_fractions = (values > np.floor(values)).any(0)
        precision[needs_scan] = np.where(has_fractions, FULL_PRECISION, INTEGER_PRECISION)

        short_columns = np.flatnonzero(capped_count[needs_scan] < VALUE_COUNT_CAP)
        short_values = values[:, short_columns]
        rounding_errors = np.abs(short_values.clip(-1e15, 1e15).round(2) - short_values)
        is_rounded = ~(rounding_errors > 0).any(0)
        rounded_columns = np.flatnonzero(needs_scan)[short_columns[is_rounded]]
        precision[rounded_columns] = np.minimum(precision[rounded_columns], TWO_DECIMAL_PRECISION)
        return cls(minimum, maximum, capped_count, precision, code_mask)

    @classmethod
    def from_stored(cls, stored: Mapping[str, StoredRange], names: Sequence[str]) -> ColumnRanges:
        """Return the ranges of the columns `names` from a result of `to_stored`.

        A column that `stored` omits gets an empty range.
        """
        empty_range = (np.inf, -np.inf, 0, INTEGER_PRECISION)
        fields = np.array([stored.get(name, empty_range) for name in names]).T
        minimum, maximum, capped_count, precision = fields
        code_mask = np.zeros((len(MISSING_CODES), len(names)), bool)
        return cls(
            minimum, maximum, capped_count.astype(np.int64), precision.astype(np.int64), code_mask
        )

    def __add__(self, other: ColumnRanges) -> ColumnRanges:
        """Return the ranges of the rows of both operands together."""
        return ColumnRanges(
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
            np.minimum(self.capped_count + other.capped_count, VALUE_COUNT_CAP),
            np.maximum(self.precision, other.precision),
            self.missing_code_mask | other.missing_code_mask,
        )

    def select_columns(self, column_indices: Sequence[int]) -> ColumnRanges:
        """Return the ranges of the columns at `column_indices`, in that order."""
        return ColumnRanges(*(values[..., list(column_indices)] for values in vars(self).values()))

    def clear_codes(self, code_mask: Bools) -> ColumnRanges:
        """Return a copy with `missing_code_mask` cleared wherever `code_mask` (C, M) is True."""
        return replace(self, missing_code_mask=self.missing_code_mask & ~code_mask)

    @property
    def is_continuous(self) -> Bools:
        """(M,) False for votes and short rating scales, in which -1 is an ordinary value."""
        return (self.precision > INTEGER_PRECISION) | (self.maximum > 10)

    def find_outlying_codes(self) -> Bools:
        """Return a mask (C, M) of the codes that lie far outside their column's regular values."""
        codes = MISSING_CODES[:, np.newaxis]
        with np.errstate(over="ignore"):
            span = self.maximum - self.minimum
            distance = np.where(codes < 0, self.minimum - codes, codes - self.maximum)
        has_few_rounded_values = (self.capped_count < VALUE_COUNT_CAP) & (
            self.precision < FULL_PRECISION
        )
        is_plausible_score = (np.abs(codes) < 10) & ((self.minimum < 0) | has_few_rounded_values)
        is_far = np.where(codes == -1, self.is_continuous, (span > 0) & (span < distance))
        is_outlying: Bools = self.missing_code_mask & is_far & ~is_plausible_score
        return is_outlying

    def find_code_only_columns(self) -> Bools:
        """Return a mask (C, M) of the codes that occur in a column without any regular value.

        In a table of votes -1 is not reported, since a predictor may always vote -1.
        """
        is_vote_table = self.capped_count.any() and not self.is_continuous.any()
        is_reported = (MISSING_CODES != -1) | (not is_vote_table)
        is_code_only: Bools = (
            self.missing_code_mask & (self.capped_count == 0) & is_reported[:, np.newaxis]
        )
        return is_code_only

    def to_stored(self, names: Sequence[str]) -> dict[str, StoredRange]:
        """Return the range of each column by its name in `names`, for a model file.

        The bounds are rounded outward, since each is one person's score. A column that is empty or
        constant is omitted.
        """
        # A code that the model was fitted on is a real score.
        codes = np.where(self.missing_code_mask, MISSING_CODES[:, np.newaxis], np.nan)
        code_minimum, code_maximum = _compute_min_max(codes)
        minimum = np.minimum(self.minimum, code_minimum)
        maximum = np.maximum(self.maximum, code_maximum)
        with np.errstate(all="ignore"):
            grid_step = 2.0 ** np.floor(np.log2(maximum - minimum) - 5)
            lower_bound = np.floor(minimum / grid_step) * grid_step
            upper_bound = np.ceil(maximum / grid_step) * grid_step
        fields = (lower_bound, upper_bound, self.capped_count, self.precision)
        ranges = zip(*(values.tolist() for values in fields), strict=True)
        return {
            name: column_range
            for name, column_range in zip(names, ranges, strict=True)
            if np.isfinite(column_range).all()
        }


def _compute_min_max(block: Floats) -> tuple[Floats, Floats]:
    """Return each column's minimum and maximum, ignoring NaN. An empty column gives +inf, -inf."""
    return np.fmin.reduce(block, initial=np.inf), np.fmax.reduce(block, initial=-np.inf)
