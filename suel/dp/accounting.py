"""Accounts for privacy costs with OpenDP.

Costs add up as ρ of zero-concentrated differential privacy (zCDP). They are reported as the ε of
(ε, δ)-differential privacy, with δ = PRIVACY_DELTA.
"""

from functools import cache, lru_cache
from math import ceil, log, sqrt
from typing import Any

lazy from opendp import combinators, domains, measurements, metrics, mod

from suel.constants import PRIVACY_DELTA

# OpenDP's conversion to ε overflows a little above this ρ, so Bun and Steinke's looser one is used.
MAX_OPENDP_RHO = 500.0
# If each has at least this standard deviation, a sum of discrete Gaussians is as private as a
# single one, to 1e-10 in √(2ρ) (Kairouz, Liu and Steinke, 2021).
MIN_NOISE_STD = 2
# Multiplies the standard deviation, to cover that difference and floating-point rounding.
NOISE_STD_MARGIN = 1 + 1e-5


@cache
def convert_rho_to_epsilon(rho: float) -> float:
    """Return the ε for which `rho`-zCDP implies (ε, PRIVACY_DELTA)-differential privacy."""
    if rho > MAX_OPENDP_RHO:
        return rho + 2 * sqrt(rho * log(1 / PRIVACY_DELTA))
    if not rho:
        return 0.0
    # Under unit noise, a sensitivity of √(2ρ) costs ρ.
    privacy_profile = _make_approx_dp_measurement().map(sqrt(2 * rho))
    return float(privacy_profile.epsilon(PRIVACY_DELTA))


@cache
def convert_epsilon_to_rho(epsilon: float) -> float:
    """Return the largest zCDP ρ that satisfies (`epsilon`, PRIVACY_DELTA), to six digits."""
    lower, upper = 1e-12, epsilon
    while upper > lower * 1.000001:
        midpoint = sqrt(lower * upper)
        if convert_rho_to_epsilon(midpoint) <= epsilon:
            lower = midpoint
        else:
            upper = midpoint
    return lower


def calibrate_noise_std(sensitivity: float, rho: float, party_count: int = 1) -> int:
    """Return the integer standard deviation of the noise that each party must add to a query.

    With the noise of `party_count` parties summed, a query of L2 `sensitivity` costs at most `rho`.
    """
    return max(MIN_NOISE_STD, ceil(NOISE_STD_MARGIN * sensitivity / sqrt(2 * rho * party_count)))


@lru_cache
def compute_rho_cost(sensitivity: float, noise_std: float) -> float:
    """Return the zCDP cost ρ of an integer query with L2 `sensitivity`, as computed by OpenDP.

    `noise_std` is the standard deviation of the discrete Gaussian noise in each cell.
    """
    return float(make_gaussian_measurement(noise_std).map(float(sensitivity)))


def make_gaussian_measurement(noise_std: float) -> Any:
    """Return OpenDP's measurement that adds Gaussian noise with `noise_std` to an int64 vector."""
    mod.enable_features("contrib")
    input_domain = domains.vector_domain(domains.atom_domain(T="i64"))
    return measurements.make_gaussian(input_domain, metrics.l2_distance(T=float), float(noise_std))


@cache
def _make_approx_dp_measurement() -> Any:
    """Return OpenDP's unit-noise Gaussian measurement, mapping a sensitivity to an (ε, δ) curve."""
    return combinators.make_zCDP_to_approxDP(make_gaussian_measurement(1))
