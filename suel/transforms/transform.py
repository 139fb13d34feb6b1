"""The fitted transform of a whole table from raw scores to z: fitting, applying and storing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from suel.arrays import Floats
from suel.constants import TransformKind
from suel.errors import InputError
from suel.statistics.queries import QueryExecutor
from suel.transforms import curves
from suel.transforms.absent import fit_absent_transforms
from suel.transforms.curves import ColumnTransform, Curve
from suel.transforms.powers import fit_power_transforms
from suel.transforms.ranks import fit_rank_transforms
from suel.transforms.standard import fit_standard_transforms


@dataclass(frozen=True)
class Transform:
    """Maps the raw scores of M columns to standardised scores z.

    Attributes:
        names: The column names.
        columns: The fitted transform of each column, in the same order.
    """

    names: tuple[str, ...]
    columns: tuple[ColumnTransform, ...]

    def standardise_block(self, block: Floats) -> Floats:
        """Return a new (N, M) array with the standardised scores z of the raw scores in `block`.

        NaN stays NaN, except in a vote column or a column with a fill value (`gap`). A constant
        column becomes 0.
        """
        centres, inverse_scales = self._centres_and_inverse_scales
        with np.errstate(over="ignore"):
            z: Floats = block - centres
            z *= inverse_scales
            for group in self._curve_groups:
                z[:, group.column_indices] = group.standardise_block(block[:, group.column_indices])
        return z.clip(-self._clip_bound, self._clip_bound, out=z)

    def select_columns(self, names: Sequence[str]) -> Transform:
        """Return the transform of only the columns in `names`, in that order."""
        columns = dict(zip(self.names, self.columns, strict=True))
        return Transform(tuple(names), tuple(columns[name] for name in names))

    def rename_columns(self, new_names: Mapping[str, str]) -> Transform:
        """Return the transform of the columns that are keys of `new_names`, under its values."""
        return Transform(tuple(new_names.values()), self.select_columns(list(new_names)).columns)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-ready fields by column name: `curve`, and those not at their defaults."""
        defaults = vars(ColumnTransform())
        return {
            name: {"curve": column.curve}
            | {key: value for key, value in vars(column).items() if value != defaults[key]}
            for name, column in zip(self.names, self.columns, strict=True)
        }

    @classmethod
    def from_columns(cls, columns: Mapping[str, ColumnTransform]) -> Transform:
        """Build a transform from the `columns` of a model file, by name, and validate them.

        Raises:
            ValueError: A column has parameters that no fit produces. The text reaches the user.
        """
        for column in columns.values():
            if (
                column.scale < curves.MIN_MAGNITUDE
                or column.deviation == 0
                or not 0 < column.limit <= curves.Z_LIMIT
            ):
                raise ValueError("a transform has no scale")
            has_knots = len(column.knots) > 1
            if len(column.knots) != len(column.ranks) or (column.curve == "rank") != has_knots:
                raise ValueError("a transform's knots do not match its curve")
        return cls(tuple(columns), tuple(columns.values()))

    @cached_property
    def _centres_and_inverse_scales(self) -> tuple[Floats, Floats]:
        """Return each column's `centre` (M,) and 1 / `scale` (M,) as contiguous arrays."""
        parameters = np.array([(column.centre, column.scale) for column in self.columns])
        centres, scales = parameters.reshape(-1, 2).T
        return centres.copy(), 1 / scales

    @cached_property
    def _clip_bound(self) -> Floats | float:
        """Return the (M,) bounds on |z|, or one scalar if all are equal, which clips faster."""
        limits = [column.limit for column in self.columns]
        return limits[0] if len(set(limits)) == 1 else np.array(limits)

    @cached_property
    def _curve_groups(self) -> list[_CurveGroup]:
        """Return the columns that are not plain z-scores, grouped by curve."""
        indices_by_curve: dict[Curve, list[int]] = {}
        for index, column in enumerate(self.columns):
            if not column.is_plain_z_score:
                indices_by_curve.setdefault(column.curve, []).append(index)
        return [
            _CurveGroup(indices, [self.columns[index] for index in indices])
            for indices in indices_by_curve.values()
        ]


class _CurveGroup:
    """Transforms all columns that use the same curve, in one vectorised operation."""

    def __init__(self, column_indices: list[int], columns: list[ColumnTransform]) -> None:
        """Stack the parameters of `columns`, which are at `column_indices` in the table."""
        self.column_indices = np.array(column_indices)
        self.curve = columns[0].curve
        self.centre, self.scale, self.mean, self.standard_deviation, self.power = np.array(
            [(c.centre, c.scale, c.mean, c.deviation, c.power) for c in columns]
        ).T
        self.knots = [(np.array(column.knots), np.array(column.ranks)) for column in columns]
        # NaN for a column without a fill value.
        self.fill_value = np.array([column.gap for column in columns], float)

    def standardise_block(self, block: Floats) -> Floats:
        """Return the unclipped z of `block`, which has the raw scores of this group's columns."""
        y = self._apply_curve(curves.centre_and_scale(block, self.centre, self.scale))
        has_fill_value = ~np.isnan(self.fill_value)
        if has_fill_value.any():
            # The fill value replaces missing scores, and those even further from the mean.
            is_on_mean_side = (y - self.fill_value) * (self.mean - self.fill_value) > 0
            y = np.where(~has_fill_value | is_on_mean_side, y, self.fill_value)
        z: Floats = (y - self.mean) / self.standard_deviation
        return z

    def _apply_curve(self, u: Floats) -> Floats:
        """Return this group's curve applied to `u`, a block of centred and scaled scores."""
        match self.curve:
            case "linear":
                return u
            case "constant":
                return 0.0 * u  # Keeps NaN.
            case "vote":
                return curves.compute_vote_indicator(u)
            case "squash":
                return curves.squash_tails(u)
            case "box-cox" | "yeo-johnson":
                return curves.apply_power_curve(self.curve, u, self.power)
            case "rank":
                pairs = zip(u.T, self.knots, strict=True)
                return np.column_stack([np.interp(values, *knots) for values, knots in pairs])


async def fit_and_standardise(
    executor: QueryExecutor,
    kind: TransformKind = "standard",
    absent_directions: Mapping[str, int] | None = None,
) -> tuple[Transform, QueryExecutor]:
    """Fit a transform of each column, and return it with an executor over the standardised scores.

    Args:
        executor: The source of the raw scores.
        kind: The family of transforms to fit.
        absent_directions: From `get_absent_directions`: the columns in which a missing value means
            the lowest score.

    Raises:
        InputError: `kind` is unknown, or is "box-cox" and a score is not positive.
    """
    if kind not in get_args(TransformKind):
        raise InputError(
            f"There is no transform {kind!r}. Choose from {', '.join(get_args(TransformKind))}."
        )
    columns = await fit_standard_transforms(executor)
    if kind == "rank":
        columns = await executor.run_blocking(fit_rank_transforms, executor.table, columns)
    elif kind != "standard":
        columns = await fit_power_transforms(executor, columns, kind)
    if absent_directions:
        columns = await fit_absent_transforms(executor, columns, absent_directions)
    transform = Transform(executor.names, tuple(columns))
    return transform, await executor.apply_transform(transform.standardise_block)
