"""Queries, which define sums over rows, and the executor that evaluates them on a table.

A fit reads its data only through queries, so the same code fits a local table, a cluster and a
multi-site study. N is the number of rows in a block, and M the number of columns.
"""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Bools, Floats
from suel.tables.block_operations import fill_nan_with_zero
from suel.tables.table import Table


class ScoreBlock:
    """Wraps a block of scores, and caches its missing-value mask for all queries of one pass."""

    def __init__(self, values: Floats) -> None:
        """Store `values`, an (N, M) array with NaN for each missing score."""
        self.values = values
        self._mask_and_filled: tuple[Bools, Floats] | None = None

    def split_missing(self) -> tuple[Bools, Floats]:
        """Return the (N, M) mask of present scores, and the scores with 0 in place of NaN."""
        if self._mask_and_filled is None:
            present_mask = self.values == self.values  # False only for NaN.
            filled = self.values if present_mask.all() else fill_nan_with_zero(self.values)
            self._mask_and_filled = present_mask, filled
        return self._mask_and_filled

    def raise_not_implemented(self) -> NDArray[Any]:
        """Raise NotImplementedError, as the `compute_contribution` of a template query."""
        raise NotImplementedError("A template Query has no compute_contribution to evaluate.")


@dataclass(frozen=True)
class Query:
    """Defines a named sum over rows, and what a study needs to know to release it.

    Attributes:
        name: The key of the result. It also feeds key derivation and the privacy ledger.
        description: What the sum is, in words for a privacy officer.
        compute_contribution: Maps a block to its (P, M) sums, or for a `pairwise` query to finite
            features f (N, M). In a column split, a block has only one site's columns.
        pairwise: Whether the sum is the (M, M) Gram matrix fᵀf.
        is_integer: Whether the sum is integer-valued.
        columns: The indices of the columns to sum, or None for all.
        audience: Who receives the sum in a study, or None if it may stay at the site.
        sensitivity: The largest L2 distance by which one row can change the sum. A pairwise sum
            counts as its upper triangle, with the diagonal divided by √2.
        budget_fraction: The fraction of a private study's zCDP budget ρ that the query spends, or
            of the labels' budget if it `uses_labels`.
        max_row_contribution: The most that one row can add to an entry, where the range of the
            secret shares depends on it.
        uses_labels: Whether the sum depends on labels.
        has_site_column: Whether each site appends one extra column to f. Those columns come last
            in the sum.
        dither_step: The quantization step in units of z, if f is rounded so coarsely that the
            executor must dither the scores, and otherwise 0.
    """

    name: str
    description: str
    compute_contribution: Callable[[ScoreBlock], NDArray[Any]]
    pairwise: bool = False
    is_integer: bool = False
    columns: tuple[int, ...] | None = None
    audience: str | None = "The coordinator and all participants"
    sensitivity: float = inf
    budget_fraction: float = 0.0
    max_row_contribution: float = inf
    uses_labels: bool = False
    has_site_column: bool = False
    dither_step: float = 0.0

    def evaluate_block(self, block: ScoreBlock) -> NDArray[Any]:
        """Return the query's sum over the rows of `block`: (M, M) if pairwise, otherwise (P, M)."""
        if self.columns is not None:
            block = ScoreBlock(block.values[:, self.columns])
        contribution = self.compute_contribution(block)
        if not self.pairwise:
            return contribution
        if self.is_integer:
            return _compute_integer_gram(contribution)
        gram: NDArray[Any] = contribution.T @ contribution
        return gram


@dataclass(frozen=True)
class QueryTotals:
    """Holds the results of several queries on the same rows.

    Attributes:
        row_count: The number of rows that were summed.
        sums: Each query's sum, by query name.
    """

    row_count: int
    sums: Mapping[str, NDArray[Any]]

    @classmethod
    def from_array(cls, queries: Sequence[Query], values: Floats) -> QueryTotals:
        """Evaluate `queries` on `values`, an (N, M) array with NaN for each missing score."""
        block = ScoreBlock(values)
        return cls(len(values), {query.name: query.evaluate_block(block) for query in queries})

    def __getitem__(self, query: Query) -> NDArray[Any]:
        """Return the sum stored under the name of `query`."""
        return self.sums[query.name]

    def __add__(self, other: QueryTotals) -> QueryTotals:
        """Return the totals over the rows of both operands, which must hold the same queries."""
        sums = {name: total + other.sums[name] for name, total in self.sums.items()}
        return QueryTotals(self.row_count + other.row_count, sums)


class QueryExecutor:
    """Evaluates queries on one table, whether it is in memory, on disk or on a Dask cluster.

    A study's subclasses hold one site's data as `table`, and return sums over all sites.
    """

    def __init__(self, table: Table) -> None:
        """Store `table`, and expose its column names as `names`."""
        self.table = table
        self.names = table.names

    async def execute_queries(self, queries: Sequence[Query]) -> QueryTotals:
        """Return the sums of all `queries`, computed in one pass over the table."""
        sum_block = partial(QueryTotals.from_array, queries)
        return await self.run_blocking(self.table.sum_blocks, sum_block)

    async def apply_transform(self, transform: Callable[[Floats], Floats]) -> QueryExecutor:
        """Return an executor over the standardised scores that `transform` makes of each block.

        In a study, that executor has the columns of all sites, except the suppressed ones.
        """
        return QueryExecutor(self.table.map_blocks(transform))

    async def run_blocking[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        """Return `function(*arguments)`, a long-running call.

        A study's executors override this to keep the call off the connection's event loop.
        """
        return function(*arguments)


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a `coroutine` that never suspends, without an event loop, and return its result.

    Raises:
        RuntimeError: The coroutine suspended, as one that waits for other parties does.
    """
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError(f"run_sync got {coroutine=}, which suspended and so must be awaited.")


def _compute_integer_gram(features: NDArray[Any]) -> NDArray[Any]:
    """Return fᵀf (M, M) as int64, for boolean or integer-valued `features` f (N, M)."""
    if features.dtype == bool:
        row_count, column_count = features.shape
        if features.all():
            return np.full((column_count, column_count), row_count)
        # float32 counts exactly up to 2²⁴, in half the time of float64.
        features = features.astype(np.float32 if row_count < 1 << 24 else np.float64)
    gram: NDArray[Any] = (features.T @ features).astype(np.int64)
    return gram
