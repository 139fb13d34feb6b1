"""Aggregate the scores of a differentially private binary study."""

from asyncio import to_thread
from dataclasses import replace
from itertools import compress
from typing import override

import numpy as np

from suel.arrays import Floats, Ints
from suel.dp.noisy_moments import estimate_noisy_moments
from suel.dp.overlap_queries import SiteOverlaps
from suel.formatting import format_names
from suel.statistics.queries import Query
from suel.tables.table import Table
from suel.transforms.column_statistics import compute_power_sums
from suel.transforms.curves import Z_LIMIT
from suel.transforms.transform import Transform
from suel_client.study.aggregation.noisy_executors import NoisyColumnExecutor, NoisyRowExecutor
from suel_client.study.aggregation.products import release_noisy_gram
from suel_client.study.aggregation.statistics import BinaryStatistics
from suel_client.study.aggregation.strategy import AggregationStrategy, LocalColumns, LocalRows
from suel_client.study.alignment import EMPTY_TABLE, RowAlignment
from suel_client.study.schema import ColumnSchema, RowSchema

# A site is warned if a noisy scale is wrong by more than this factor.
MAX_SCALE_RATIO = 3
# The scores that a column needs for that check, and about the most that it reads of each block.
MIN_SCORES_FOR_SCALE_CHECK = 50
SCALE_CHECK_ROWS_PER_BLOCK = 512


class NoisyStrategy(AggregationStrategy):
    """Derive the transform and the moments from noisy sums alone."""

    @override
    async def screen_predictors(self, schema: RowSchema) -> RowSchema:
        """Return `schema` unchanged, since a noisy sum may be released for any predictor."""
        return schema

    @override
    async def aggregate_rows(self, schema: RowSchema, rows: LocalRows) -> BinaryStatistics:
        """Return the transform and the moments of all sites' `rows`, both estimated with noise."""
        guard = self._guard
        executor = NoisyRowExecutor(guard, rows.table, rows.available_mask)
        transform, moments = await estimate_noisy_moments(
            executor, schema.predictor_names, guard.terms.transform, rows.absent_directions
        )
        warnings = await executor.run_blocking(list_scale_warnings, rows.table, transform)
        return BinaryStatistics(moments=moments, transform=transform, warnings=warnings)

    @override
    async def aggregate_columns(
        self, schema: ColumnSchema, columns: LocalColumns, overlaps: SiteOverlaps | None
    ) -> tuple[BinaryStatistics, Table]:
        """Return the noisy moments of all `columns`, and any aligned scores that labels need.

        The site keeps its exact transform for scoring. All that it releases uses a noisy one.
        """
        guard = self._guard
        executor = await to_thread(
            NoisyColumnExecutor, guard, columns.table, schema, columns.alignment, overlaps
        )
        noisy_transform, moments = await estimate_noisy_moments(
            executor, schema.predictor_names, guard.terms.transform, columns.absent_directions
        )
        statistics = BinaryStatistics(
            moments=moments,
            transform=columns.transform,
            warnings=await to_thread(list_scale_warnings, executor.table, noisy_transform),
            row_sample=(executor.table, executor.sample_row_keys),
        )
        if not schema.has_labels:
            return statistics, EMPTY_TABLE
        return statistics, await self._align_scores(columns, noisy_transform.standardise_block)

    @override
    async def _release_presence_gram(
        self, query: Query, chunks: list[Ints], sites: list[str], alignment: RowAlignment
    ) -> Ints:
        """Return the noisy (sites, sites) counts of the rows that each pair of `sites` holds."""
        column_counts = dict.fromkeys(sites, 1)
        return await release_noisy_gram(
            self._guard, query, chunks.__iter__, column_counts, alignment
        )


def list_scale_warnings(table: Table, noisy_transform: Transform) -> tuple[str, ...]:
    """Return a warning if `noisy_transform` leaves columns of `table` far from unit variance.

    The check reads exact scores, so its result is for this site only.
    """
    if not table.names:
        return ()
    columns = tuple(replace(column, limit=Z_LIMIT) for column in noisy_transform.columns)
    unclipped_transform = replace(noisy_transform, columns=columns)

    def sum_powers(block: Floats) -> Floats:
        """Return each column's count, sum and sum of squares over a sample of `block`."""
        sample = block[:: 1 + len(block) // SCALE_CHECK_ROWS_PER_BLOCK]
        return compute_power_sums(unclipped_transform.standardise_block(sample))[:3]

    counts, *sums = table.sum_blocks(sum_powers)
    means, mean_squares = np.array(sums) / np.maximum(counts, 1)
    stds = np.sqrt(np.maximum(mean_squares - means**2, 0))
    is_off_scale = (stds < 1 / MAX_SCALE_RATIO) | (stds > MAX_SCALE_RATIO)
    is_off_scale &= counts >= MIN_SCORES_FOR_SCALE_CHECK
    if not is_off_scale.any():
        return ()
    names = format_names(compress(noisy_transform.names, is_off_scale))
    return (
        f"The study's noise hid the scale of {names}, or it differs here, so each has too much or "
        "too little say, and its rank means little. Leave out a column that hardly varies, "
        "subtract any large offset, or use --transform rank.",
    )
