"""A site's privacy budget: the combined cost of its studies, and what remains."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import fsum, inf

from suel.constants import DEFAULT_EPSILON
from suel.dp.accounting import convert_epsilon_to_rho, convert_rho_to_epsilon
from suel.errors import RefusedError
from suel.formatting import format_epsilon


class BudgetError(RefusedError):
    """Refuses a study for its cost. The message gives the site's spending, so it is never sent."""


@dataclass(frozen=True)
class Charge:
    """Records the privacy cost of one study.

    Attributes:
        study: The study's key in the ledger.
        time: When it was charged, in ISO 8601. None if it predates the ledger's budgets.
        epsilon: Its cost as ε. None for an exact study.
        rho: Its cost as the ρ of zero-concentrated differential privacy (zCDP).
    """

    study: str
    time: str | None
    epsilon: float | None
    rho: float


@dataclass(frozen=True)
class Budget:
    """Holds a site's `total` ε and the `charges` against it.

    `total`, `spent` and `left` are each an ε. Costs add as ρ, so those three do not add up.
    """

    total: float
    charges: list[Charge]

    @property
    def spent(self) -> float:
        """Return the ε of all charged studies together."""
        return convert_rho_to_epsilon(self._spent_rho)

    @property
    def left(self) -> float:
        """Return the largest ε that one more study could have."""
        return convert_rho_to_epsilon(self._remaining_rho)

    def count_affordable_studies(self, epsilon: float = DEFAULT_EPSILON) -> int:
        """Return how many more studies at `epsilon` the budget allows, up to 10⁹."""
        return int(min(self._remaining_rho / convert_epsilon_to_rho(epsilon), 1e9))

    def check_affordable(self, study: str, rho: float) -> None:
        """Raise BudgetError if a cost of `rho` for `study` would exceed the budget.

        What `study` has been charged already is deducted, so a retry costs nothing.
        """
        if self._can_afford(study, rho, {}):
            return
        rho_after = self._spent_rho + self._get_uncharged_rho(study, rho)
        epsilon_before = format_epsilon(self.spent)
        epsilon_after = format_epsilon(convert_rho_to_epsilon(rho_after))
        raise BudgetError(
            f"This study would take the site's privacy spending from ε = {epsilon_before} to "
            f"{epsilon_after}, past its budget of {self.total:g}. Agree on "
            "a smaller --epsilon, or --label-epsilon if any site has labels, or have the "
            "budget raised with `suel budget --set`."
        )

    def can_reserve(self, study: str, rho: float, reserved_rho: Mapping[str, float]) -> bool:
        """Return True if `study` can reserve `rho` now, or False if it must wait and try again.

        `reserved_rho` is the ρ that each concurrent study has reserved. A study waits only for
        studies whose names sort after its own, and otherwise gets a BudgetError (wait-die). All
        sites use that order, so two studies neither deadlock nor refuse each other.
        """
        self.check_affordable(study, rho)
        earlier = {name: value for name, value in reserved_rho.items() if name < study}
        if not self._can_afford(study, rho, earlier):
            raise BudgetError(
                f"This study would take the site past its budget of {self.total:g}, together with "
                f"{' and '.join(earlier)}, which started concurrently. Join again if that is "
                "refused too, or have the budget raised with `suel budget --set`."
            )
        return self._can_afford(study, rho, reserved_rho)

    def _can_afford(self, study: str, rho: float, reserved_rho: Mapping[str, float]) -> bool:
        """Return whether `rho` for `study` fits in what other studies' `reserved_rho` leaves."""
        other_costs = (
            self._get_uncharged_rho(name, value)
            for name, value in reserved_rho.items()
            if name != study
        )
        available_rho = max(self._remaining_rho * (1 + 1e-9) - fsum(other_costs), 0.0)
        return self._get_uncharged_rho(study, rho) <= available_rho

    def _get_uncharged_rho(self, study: str, rho: float) -> float:
        """Return the part of the cost `rho` that has not yet been charged to `study`."""
        return max(rho - fsum(charge.rho for charge in self.charges if charge.study == study), 0.0)

    @property
    def _spent_rho(self) -> float:
        """Return the sum of the charges' ρ."""
        return fsum(charge.rho for charge in self.charges)

    @property
    def _remaining_rho(self) -> float:
        """Return the unspent ρ, which is 0 or infinite if `total` is."""
        if not 0 < self.total < inf:
            return self.total
        return max(convert_epsilon_to_rho(self.total) - self._spent_rho, 0.0)
