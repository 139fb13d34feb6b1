"""The base class of a site's query executors."""

import asyncio
from collections.abc import Callable
from typing import Any, override

import numpy as np

from suel.arrays import Bools, Floats
from suel.statistics.queries import QueryExecutor
from suel.tables.table import Table
from suel_client.privacy.aggregator import Aggregator
from suel_client.privacy.egress import EgressGuard


class SiteExecutor(QueryExecutor):
    """Answer queries from this site's table alone. Subclasses aggregate over all sites."""

    def __init__(self, guard: EgressGuard, table: Table) -> None:
        """Create an executor over `table` for the attempt that `guard` serves."""
        super().__init__(table)
        self.guard = guard
        self.aggregator = Aggregator(guard)

    @override
    async def run_blocking[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, run in a thread so that the connection stays responsive.

        A dry run has no event loop, and calls `function` directly.
        """
        if self.guard.is_dry_run:
            return function(*arguments)
        return await asyncio.to_thread(function, *arguments)


def mask_unavailable_columns(
    transform: Callable[[Floats], Floats], available_mask: Bools
) -> Callable[[Floats], Floats]:
    """Return `transform` with NaN output in the columns where the (M,) `available_mask` is False.

    A transform may map a missing score to a value, as for a rule that did not fire. A column that
    a site of a row split does not have must stay missing.
    """
    offsets = np.where(available_mask, 0.0, np.nan)
    return lambda block: transform(block) + offsets
