"""Aggregate the scores of an exact binary study."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import override

import numpy as np

from suel.arrays import Floats, Ints
from suel.dp.overlap_queries import SiteOverlaps
from suel.statistics.moments import Moments
from suel.statistics.queries import Query
from suel.tables.table import Table
from suel.transforms.transform import fit_and_standardise
from suel_client.disclosure_specs import SCREENING
from suel_client.mechanisms.triangles import pack_upper_triangle
from suel_client.privacy import limits
from suel_client.privacy.aggregator import Aggregator, sum_with_shares
from suel_client.privacy.channel import Channel
from suel_client.study.aggregation.exact_executors import (
    ExactColumnExecutor,
    RawRowExecutor,
    find_releasable_cells,
)
from suel_client.study.aggregation.executors import SiteExecutor
from suel_client.study.aggregation.site_overlaps import correlate_on_overlaps
from suel_client.study.aggregation.statistics import BinaryStatistics
from suel_client.study.aggregation.strategy import AggregationStrategy, LocalColumns, LocalRows
from suel_client.study.alignment import RowAlignment
from suel_client.study.gram import compute_cross_product_share
from suel_client.study.schema import ColumnSchema, RowSchema
from suel_proto.overlaps import build_cross_site_mask

SPARSE_COLUMN_REASON = "too few sites have enough of it"
# Enough primes to hold any number of rows.
ROW_COUNT_PRIMES = 2


class ExactStrategy(AggregationStrategy):
    """Release exact sums, after screening out those that include too few rows or sites."""

    @override
    async def screen_predictors(self, schema: RowSchema) -> RowSchema:
        """Return `schema` with the pooled row count, and without predictors that few sites have.

        Raises:
            RefusedError: The study has too few rows, or too few predictors remain.
        """
        guard, dataset = self._guard, self._guard.site.dataset
        assert dataset
        guard.progress("pooling counts", None)
        totals = await guard.open_channel(SCREENING).secure_sum(np.array([dataset.row_count]))
        row_count = int(totals[0])
        limits.check_row_count(row_count, guard.mechanism.row_count_limits.pooled)

        names = schema.predictor_names
        executor = SiteExecutor(guard, dataset.table.select_columns(names))
        present_counts = await executor.run_blocking(
            executor.table.sum_blocks, lambda block: (~np.isnan(block)).sum(0)
        )
        releasable_mask = await find_releasable_cells(guard, present_counts)
        suppressed_names = compress(names, ~releasable_mask)
        guard.suppress_columns(dict.fromkeys(suppressed_names, SPARSE_COLUMN_REASON))
        kept_names = tuple(compress(names, releasable_mask))
        limits.check_predictor_count(len(kept_names), guard.suppressed_columns)
        return replace(
            schema,
            predictor_names=kept_names,
            suppressed_columns=guard.suppressed_columns,
            row_count=row_count,
        )

    @override
    async def aggregate_rows(self, schema: RowSchema, rows: LocalRows) -> BinaryStatistics:
        """Fit the transform to exact pooled sums, and return the exact moments of all `rows`."""
        guard = self._guard
        guard.progress("pooling means and scales", None)
        raw_executor = RawRowExecutor(guard, rows.table, rows.available_mask, schema.row_count)
        transform, executor = await fit_and_standardise(
            raw_executor, guard.terms.transform, rows.absent_directions
        )
        return BinaryStatistics(
            moments=await Moments.from_executor(executor),
            transform=transform,
            iter_shuffled_scores=partial(self._iter_shuffled_scores, executor.table),
        )

    @override
    async def aggregate_columns(
        self, schema: ColumnSchema, columns: LocalColumns, overlaps: SiteOverlaps | None
    ) -> tuple[BinaryStatistics, Table]:
        """Return the exact moments of all `columns`, and this site's aligned z-scores."""
        guard, alignment = self._guard, columns.alignment
        standardise_block = columns.transform.standardise_block
        aligned_z = await self._align_scores(columns, standardise_block)
        local_z = aligned_z
        if aligned_z.names and not alignment.has_stable_indices:
            # Float sums depend on the row order, which a retry would change. So sum in the table's
            # own order, rounded to float32 like the aligned scores.
            local_z = columns.table.map_blocks(
                lambda block: standardise_block(block).astype(np.float32).astype(float)
            )
        executor = ExactColumnExecutor(guard, aligned_z, local_z, schema, alignment)
        moments = await Moments.from_executor(executor)
        if overlaps:
            moments = await correlate_on_overlaps(
                guard, moments, overlaps, aligned_z, alignment, schema.column_counts
            )
        statistics = BinaryStatistics(
            moments=moments,
            transform=columns.transform,
            iter_shuffled_scores=aligned_z.batches if aligned_z.names else None,
        )
        return statistics, aligned_z

    @override
    async def _release_presence_gram(
        self, query: Query, chunks: list[Ints], sites: list[str], alignment: RowAlignment
    ) -> Ints:
        """Return the exact (sites, sites) counts of common rows, released in one secure sum."""
        guard = self._guard
        column_counts = dict.fromkeys(sites, 1)
        is_cross_site = pack_upper_triangle(build_cross_site_mask(column_counts.values()))

        async def sum_with_cross_products(channel: Channel, triangle: Ints) -> Ints:
            """Return the secure sum of the packed `triangle` and the products across sites."""
            shares = np.zeros((ROW_COUNT_PRIMES, len(triangle)), np.uint64)
            shares[:, is_cross_site] = await compute_cross_product_share(
                guard,
                channel,
                (chunk.T for chunk in chunks),
                column_counts,
                alignment.row_count,
                ROW_COUNT_PRIMES,
            )
            return await sum_with_shares(channel, triangle, shares=shares)

        local_row_count = sum(int(chunk.sum()) for chunk in chunks)
        contribution = np.diag([local_row_count if site == guard.me else 0 for site in sites])
        return await Aggregator(guard).release(query, contribution, sum_with_cross_products)

    def _iter_shuffled_scores(self, z: Table) -> Iterator[Floats]:
        """Return the batches of `z` with its rows permuted by a key that only this site knows."""
        site = self._guard.site
        row_count = z.sum_blocks(len)
        key = site.generate_secret(f"shuffle of {site.ledger_key}")
        alignment = RowAlignment(np.arange(row_count), row_count).shuffle_rows(key)
        return alignment.align_table(z, np.asarray, site.member.home.path).batches()
