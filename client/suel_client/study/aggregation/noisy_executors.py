"""The query executors of a private study, which return every sum with noise."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import reduce
from operator import add
from typing import Self, override
from zlib import crc32

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from suel.arrays import Bools, Floats, Ints
from suel.dp.distributions import compute_sampling_step
from suel.dp.executor import NoisyQueryExecutor
from suel.dp.overlap_queries import SiteOverlaps
from suel.dp.queries import REFINEMENT_BUDGET_FRACTION, build_histogram_query
from suel.statistics.queries import Query, QueryTotals, ScoreBlock
from suel.tables.table import Table
from suel_client.disclosure_specs import COLUMN_PROFILES
from suel_client.privacy.egress import EgressGuard
from suel_client.study.aggregation.executors import SiteExecutor, mask_unavailable_columns
from suel_client.study.aggregation.products import release_noisy_gram
from suel_client.study.alignment import Array, ChunkSource, RowAlignment
from suel_client.study.gram import list_ring_schemes
from suel_client.study.schema import ColumnSchema
from suel_proto.transport import messages

# With this many rows, the dithers of two columns have a correlation of about 0.002.
DITHER_ROW_COUNT = 1 << 18


class NoisyRowExecutor(SiteExecutor, NoisyQueryExecutor):
    """Sum queries over the sites of a private row split."""

    def __init__(self, guard: EgressGuard, table: Table, available_mask: Bools) -> None:
        """Create an executor over this site's `table`.

        Where the (M,) `available_mask` is False, the site lacks the column, and adds nothing to
        its sums, not even a count of missing scores.
        """
        super().__init__(guard, table)
        self.column_count = len(table.names)
        self._available_mask = available_mask

    @override
    def get_noise_std(self, query: Query) -> float:
        """Return the standard deviation of the noise in each cell of the result of `query`."""
        return self.guard.mechanism.get_noise_std(query, is_local=self._is_local(query))

    @override
    async def apply_transform(self, transform: Callable[[Floats], Floats]) -> NoisyRowExecutor:
        """Return an executor over this site's scores after `transform`."""
        if not self._available_mask.all():
            transform = mask_unavailable_columns(transform, self._available_mask)
        return NoisyRowExecutor(self.guard, self.table.map_blocks(transform), self._available_mask)

    @override
    async def execute_queries(self, queries: Sequence[Query]) -> QueryTotals:
        """Return the noisy results of `queries`. The row count is private, and is given as 0."""
        return QueryTotals(0, {query.name: await self._release_query(query) for query in queries})

    async def _release_query(self, query: Query) -> Ints:
        """Evaluate `query` on this site's rows, and return its noisy result."""
        self.guard.progress(f"pooling {query.name}", None)
        contribution = (await super().execute_queries([query]))[query]
        if not query.pairwise:
            contribution = contribution * self._available_mask
        return await self.aggregator.release(query, contribution, is_local=self._is_local(query))

    def _is_local(self, query: Query) -> bool:
        """Return whether `query` stays at this site, as the means do if each site centers alone."""
        return query.audience is None and self.guard.terms.site_centring


class NoisyColumnExecutor(SiteExecutor, NoisyQueryExecutor):
    """Answer queries in a private column split.

    Per-column sums stay at their site, and may use a sample of the rows. Pairwise sums use all
    rows, and are released to all sites.

    Attributes:
        table: The sampled rows, after the transforms applied so far.
        sample_row_keys: The row key of each sampled row.
    """

    row_count: int
    local_row_count: int
    sample_row_keys: Ints

    def __init__(
        self,
        guard: EgressGuard,
        table: Table,
        schema: ColumnSchema,
        alignment: RowAlignment,
        site_overlaps: SiteOverlaps | None,
    ) -> None:
        """Create an executor over this site's raw `table`, whose rows `alignment` maps.

        `site_overlaps` holds the released numbers of rows, if the sites hold different ones.
        """
        super().__init__(guard, table)
        self.column_count = len(schema.predictor_names)
        self.site_overlaps = site_overlaps
        self.row_count = self.local_row_count = alignment.unpadded_row_count
        if site_overlaps and table.names:
            site_index = list(schema.column_counts).index(guard.me)
            self.local_row_count = int(site_overlaps.counts[site_index, site_index])
        self.ring_capacities = [ring.max_magnitude for ring in list_ring_schemes(guard.terms)]
        self._raw_table = table
        self._alignment = alignment
        self._column_counts = schema.column_counts
        self._transform: Callable[[Floats], Floats] = np.asarray
        self._sampling_step = 0
        self.configure_sampling(self.local_row_count)

    @override
    def configure_sampling(self, min_score_count: int) -> None:
        """Sample `table` as sparsely as suits columns of at least `min_score_count` scores.

        Rows are chosen by their keys, which do not depend on the scores, so it costs no privacy.
        """
        histogram_query = build_histogram_query((), self.column_count, REFINEMENT_BUDGET_FRACTION)
        noise_std = self.guard.mechanism.get_noise_std(histogram_query, is_local=True)
        step = compute_sampling_step(min_score_count, noise_std)
        if step == self._sampling_step:
            return
        self._sampling_step = step
        sample_mask = self._alignment.sample_rows(step)
        self.sample_row_keys = self._alignment.row_keys[sample_mask]
        self.table = self._raw_table.filter_rows(sample_mask)
        if step > 1 and self.names:
            # The sample is read several times, so keep it in memory.
            self.table = Table(self.names, list(self.table.batches()).__iter__)

    @override
    def get_noise_std(self, query: Query) -> float:
        """Return the noise standard deviation in each cell of `query`, scaled up for a sample."""
        noise_std = self.guard.mechanism.get_noise_std(query, is_local=not query.pairwise)
        return noise_std if query.pairwise else noise_std * self._sampling_step

    @override
    async def apply_transform(self, transform: Callable[[Floats], Floats]) -> Self:
        """Return a copy of this executor that also applies `transform` to the scores."""
        executor = copy(self)
        executor.table = self.table.map_blocks(transform)
        executor._transform = lambda block: transform(self._transform(block))
        return executor

    @override
    async def gather_profiles(self, local_profiles: Floats) -> Floats:
        """Publish this site's (P, local columns) profiles, and return all sites' as (P, M).

        Both are pinned, since later noisy queries depend on them.
        """
        payload = messages.floats_to_bytes(local_profiles)
        self.guard.pin_digest("own profiles", payload)
        payloads = await self.guard.open_channel(COLUMN_PROFILES).all_gather(payload)
        self.guard.pin_digest("all profiles", b"".join(payloads.values()))
        blocks = [
            messages.floats_from_bytes(payloads[site], column_count)
            for site, column_count in self._column_counts.items()
        ]
        if any(len(block) != len(local_profiles) or np.isnan(block).any() for block in blocks):
            raise messages.build_malformed_error("a block that does not match the study's columns")
        return np.hstack(blocks)

    @override
    async def execute_queries(self, queries: Sequence[Query]) -> QueryTotals:
        """Return the noisy results of `queries`: for all columns if pairwise, else this site's."""
        sums = {}
        for query in queries:
            if query.pairwise:
                sums[query.name] = await self._release_pairwise_sums(query)
            else:
                sums[query.name] = await self._release_column_sums(query)
        return QueryTotals(self.row_count, sums)

    async def _release_column_sums(self, query: Query) -> Ints:
        """Return the noisy sums of `query` for this site's columns, scaled from sample to table."""
        # Evaluate entire batches, since a histogram has a fixed cost per column of each block.
        batch_sums = (query.evaluate_block(ScoreBlock(batch)) for batch in self.table.batches())
        zero_sums = query.evaluate_block(ScoreBlock(np.empty((0, len(self.names)))))
        sample_sums: Ints = await self.run_blocking(reduce, add, batch_sums, zero_sums)
        noisy_sums: Ints = await self.aggregator.release(query, sample_sums, is_local=True)
        return noisy_sums * self._sampling_step

    async def _release_pairwise_sums(self, query: Query) -> Ints:
        """Return the noisy Gram matrix of `query`, with any per-site extra columns moved last."""
        guard = self.guard
        column_sites = np.repeat(list(self._column_counts), list(self._column_counts.values()))
        all_columns = range(self.column_count)
        is_queried = np.isin(all_columns, query.columns or all_columns)
        local_mask = is_queried[column_sites == guard.me]
        queried_sites = column_sites[is_queried]
        column_counts = {
            site: count + query.has_site_column
            for site in self._column_counts
            if (count := int((queried_sites == site).sum()))
        }
        iter_chunks = await self.run_blocking(self._quantize_aligned_rows, query, local_mask)
        gram = await release_noisy_gram(guard, query, iter_chunks, column_counts, self._alignment)
        if not query.has_site_column:
            return gram
        extra_columns = np.cumsum(list(column_counts.values())) - 1
        order = np.r_[np.setdiff1d(np.arange(len(gram)), extra_columns), extra_columns]
        ordered_gram: Ints = gram[np.ix_(order, order)]
        return ordered_gram

    def _quantize_aligned_rows(self, query: Query, column_mask: Bools) -> ChunkSource:
        """Return the int16 factors of `query` for the local columns in `column_mask`, aligned.

        Rows of the study that this site lacks are 0.
        """
        alignment = self._alignment
        column_count = int(column_mask.sum())

        def iter_quantized_blocks() -> Iterator[Array]:
            """Yield the factors of each block of matched rows, in the table's order."""
            dither = _generate_dither(self.guard.me, column_count) if query.dither_step else None
            remaining_keys = alignment.matched_row_keys
            for block in alignment.filter_matched_rows(self._raw_table).iter_blocks():
                z = self._transform(block)
                if not column_mask.all():
                    z = z[:, column_mask]
                row_keys, remaining_keys = np.split(remaining_keys, [len(z)])
                if dither is not None:
                    z = np.add(z, dither[row_keys % len(dither)] * query.dither_step, order="C")
                yield query.compute_contribution(ScoreBlock(z))

        factor_count = column_count + query.has_site_column if column_count else 0
        fill_row = np.zeros(factor_count, np.int16)
        directory = self.guard.site.member.home.path
        return alignment.align_blocks(iter_quantized_blocks(), fill_row, directory)


def _generate_dither(site: str, column_count: int) -> Array:
    """Return a table of triangular noise in (-1, 1) with `column_count` columns, seeded by `site`.

    Added before rounding, it makes the rounding error the same for votes as for other scores. It
    is public, and only has to differ between sites and between columns.
    """
    generator = np.random.RandomState(crc32(site.encode()))
    values = generator.triangular(-1, 0, 1, DITHER_ROW_COUNT + column_count)
    return sliding_window_view(values, column_count)
