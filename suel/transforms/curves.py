"""The parameters of one column's transform, and the monotonic curves that it can apply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from suel.arrays import Floats

Curve = Literal["linear", "constant", "vote", "squash", "box-cox", "yeo-johnson", "rank"]

# Infinities are clipped to this, so that the difference of any two values is finite.
MAX_MAGNITUDE = 8e307
MIN_MAGNITUDE = 1e-307
# A power curve is capped at e^MAX_EXPONENT, so that sums of its fourth power do not overflow.
MAX_EXPONENT = 150.0
# The bound on |z|, so that a new row gets a finite score whatever its values.
Z_LIMIT = 50.0


@dataclass(frozen=True)
class ColumnTransform:
    """Defines z = (curve((x − centre) / scale) − mean) / deviation, clipped to ±limit.

    The field names are keys in model.json.

    Attributes:
        curve: The name of the curve.
        centre: Subtracted from the raw score x.
        scale: Divides x − `centre`.
        mean: The mean of the curve's output.
        deviation: The standard deviation of the curve's output, negated for a negative vote.
        power: The λ of a Box-Cox or Yeo-Johnson curve.
        knots: The inputs between which a rank curve interpolates.
        ranks: The output of a rank curve at each knot.
        limit: The bound on |z|.
        gap: The curve's output for a missing score, which also bounds its output for present
            scores. With None, a missing score stays missing.
    """

    curve: Curve = "linear"
    centre: float = 0.0
    scale: float = 1.0
    mean: float = 0.0
    deviation: float = 1.0
    power: float = 1.0
    knots: tuple[float, ...] = ()
    ranks: tuple[float, ...] = ()
    limit: float = Z_LIMIT
    gap: float | None = None

    @property
    def is_plain_z_score(self) -> bool:
        """Return whether z is just (x − centre) / scale, with no overflow or cancellation."""
        is_well_scaled = 1e-100 < self.scale < 1e100 and abs(self.centre) < 100 * self.scale
        is_identity = (self.curve, self.mean, self.deviation, self.gap) == ("linear", 0, 1, None)
        return is_well_scaled and is_identity


def find_varying_columns(columns: Sequence[ColumnTransform]) -> list[int]:
    """Return the indices of the default transforms in `columns` that are not constant or vote."""
    return [i for i, column in enumerate(columns) if column.curve in ("linear", "squash")]


def centre_and_scale(x: Floats, centre: Floats | float, scale: Floats | float) -> Floats:
    """Return (`x` − `centre`) / `scale`, clipped so that it is finite wherever `x` is not NaN."""
    with np.errstate(over="ignore"):
        u: Floats = (np.clip(x, -MAX_MAGNITUDE, MAX_MAGNITUDE) - centre) / scale
    return np.clip(u, -MAX_MAGNITUDE, MAX_MAGNITUDE, out=u)


def squash_tails(u: Floats) -> Floats:
    """Return `u` unchanged within ±1, and compressed doubly logarithmically beyond that.

    The function is strictly increasing, and stays within ±2 for all finite inputs.
    """
    clipped = np.clip(u, -1, 1)
    excess = np.abs(u - clipped)
    squashed: Floats = clipped + np.sign(u) * np.log1p(np.log1p(excess)) / 7
    return squashed


def compute_vote_indicator(u: Floats) -> Floats:
    """Return 1 where the centred scores `u` are 0, the column's one vote; else 0, also for NaN."""
    return (np.abs(u) < 1e-9).astype(np.float64)


def compute_power_terms(curve: Curve, u: Floats) -> tuple[Floats, Floats | float]:
    """Return (s, d) such that the power `curve` of `u` is `compute_box_cox_from_log(s, λ + d)`.

    Box-Cox is (u^λ − 1) / λ, with u ≤ 0 replaced by MIN_MAGNITUDE. Yeo-Johnson is Box-Cox of 1 + u
    for u ≥ 0, and its mirror image with power 2 − λ for u < 0.
    """
    if curve == "box-cox":
        return np.log(np.maximum(u, MIN_MAGNITUDE)), 0.0
    return np.copysign(np.log1p(np.abs(u)), u), (u < 0).astype(np.float64) * -2


def compute_box_cox_from_log(logarithm: Floats, power: Floats | float) -> Floats:
    """Return (u^λ − 1) / λ for λ = `power`, given `logarithm` = log u, without overflow."""
    # expm1 is accurate near 0, so a tiny power gives the limit at λ = 0.
    power = power + 1e-30
    transformed: Floats = np.expm1(np.minimum(power * logarithm, MAX_EXPONENT)) / power
    return transformed


def apply_power_curve(curve: Curve, u: Floats, power: Floats) -> Floats:
    """Return the Box-Cox or Yeo-Johnson `curve` of `u` (N, M), with each column's `power` (M,)."""
    logarithm, power_shift = compute_power_terms(curve, u)
    return compute_box_cox_from_log(logarithm, power + power_shift)
