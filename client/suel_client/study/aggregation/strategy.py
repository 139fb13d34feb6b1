"""The interface through which a binary study aggregates its scores, exactly or with noise."""

from abc import ABC, abstractmethod
from asyncio import to_thread
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.dp.overlap_queries import SiteOverlaps, build_site_overlap_query
from suel.statistics.queries import Query
from suel.tables.table import Table
from suel.transforms.transform import Transform
from suel_client.privacy.egress import EgressGuard
from suel_client.study.aggregation.statistics import BinaryStatistics
from suel_client.study.alignment import RowAlignment
from suel_client.study.schema import ColumnSchema, RowSchema
from suel_proto.mpc.scheme import CHUNK_ROWS


@dataclass(frozen=True)
class LocalRows:
    """Hold this site's part of a row split.

    Attributes:
        table: The raw scores of the study's M predictors, NaN in those that the site lacks.
        available_mask: (M,) whether the site has each predictor.
        absent_directions: The direction of each predictor whose missing scores mean the lowest.
    """

    table: Table
    available_mask: Bools
    absent_directions: Mapping[str, int]


@dataclass(frozen=True)
class LocalColumns:
    """Hold this site's part of a column split, with columns named as in the study.

    Attributes:
        table: The raw scores, in the table's own row order.
        transform: The exact transform, fitted to the matched rows. It never leaves the site.
        absent_directions: The direction of each predictor whose missing scores mean the lowest.
        alignment: Maps the rows of `table` to the study's rows.
    """

    table: Table
    transform: Transform
    absent_directions: Mapping[str, int]
    alignment: RowAlignment


class AggregationStrategy(ABC):
    """Select and run the query executors that suit one mechanism, in either split."""

    def __init__(self, guard: EgressGuard) -> None:
        """Create the strategy for the attempt that `guard` serves."""
        self._guard = guard

    @abstractmethod
    async def screen_predictors(self, schema: RowSchema) -> RowSchema:
        """Return a row split's `schema` without predictors whose sums may not be released."""

    @abstractmethod
    async def aggregate_rows(self, schema: RowSchema, rows: LocalRows) -> BinaryStatistics:
        """Fit the shared transform, and return the moments of all sites' `rows` in a row split."""

    @abstractmethod
    async def aggregate_columns(
        self, schema: ColumnSchema, columns: LocalColumns, overlaps: SiteOverlaps | None
    ) -> tuple[BinaryStatistics, Table]:
        """Return the moments of all sites' `columns`, and this site's aligned standardised scores.

        `overlaps` holds the sites' numbers of common rows, if they hold different rows. The
        returned scores are for the sums over labels, and may be empty if there are no labels.
        """

    async def count_site_overlaps(
        self, schema: ColumnSchema, alignment: RowAlignment
    ) -> SiteOverlaps:
        """Release how many of the study's rows each site of `schema`, and each pair, holds."""
        column_counts = schema.column_counts
        chunks = []
        if self._guard.me in column_counts:
            presence = alignment.compute_presence_column()
            chunks = [
                presence[start : start + CHUNK_ROWS, np.newaxis].astype(np.int64)
                for start in range(0, len(presence), CHUNK_ROWS)
            ]
        query = build_site_overlap_query(len(column_counts))
        counts = await self._release_presence_gram(query, chunks, list(column_counts), alignment)
        column_sites = np.repeat(np.arange(len(column_counts)), list(column_counts.values()))
        return SiteOverlaps.from_measured_counts(counts, column_sites, alignment.unpadded_row_count)

    @abstractmethod
    async def _release_presence_gram(
        self, query: Query, chunks: list[Ints], sites: list[str], alignment: RowAlignment
    ) -> Ints:
        """Return the (sites, sites) inner products of the `sites`' 0/1 row presence columns.

        `chunks` holds this site's column as (rows, 1) arrays, in the order of `alignment`.
        """

    async def _align_scores(
        self, columns: LocalColumns, transform: Callable[[Floats], Floats]
    ) -> Table:
        """Return the scores of `columns` after `transform`, in the study's row order."""
        directory = self._guard.site.member.home.path
        return await to_thread(columns.alignment.align_table, columns.table, transform, directory)
