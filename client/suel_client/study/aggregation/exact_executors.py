"""The query executors of an exact study, which release only cells that sum enough rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Bools, Floats, Ints
from suel.statistics.moments import OVERLAPS
from suel.statistics.queries import Query, QueryTotals, ScoreBlock
from suel.tables.table import Table
from suel_client.disclosure_specs import SCREENING, SITE_MEANS
from suel_client.mechanisms.triangles import pack_upper_triangle, unpack_upper_triangle
from suel_client.privacy.aggregator import sum_integers
from suel_client.privacy.channel import Channel
from suel_client.privacy.egress import EgressGuard
from suel_client.study.aggregation.executors import SiteExecutor, mask_unavailable_columns
from suel_client.study.alignment import RowAlignment
from suel_client.study.gram import compute_cross_product_share, quantize_chunks
from suel_client.study.schema import ColumnSchema
from suel_proto import overlaps
from suel_proto.mpc import field, shamir
from suel_proto.transport import messages

# The probability of centering within sites although all rows come from one population.
CENTERING_FALSE_POSITIVE_RATE = 1e-3
# A row split scales its products to integers of at most this many bits.
PRODUCT_BITS = 60


class RawRowExecutor(SiteExecutor):
    """Sum queries on raw scores over the sites of an exact row split, to fit the transform."""

    def __init__(
        self, guard: EgressGuard, table: Table, available_mask: Bools, row_count: int
    ) -> None:
        """Create an executor over this site's `table`, in a study of `row_count` rows.

        Where the (M,) `available_mask` is False, the site lacks the column, and adds nothing to
        its sums, not even a count of missing scores.
        """
        super().__init__(guard, table)
        self._available_mask = available_mask
        self._row_count = row_count

    @override
    async def execute_queries(self, queries: Sequence[Query]) -> QueryTotals:
        """Return the exact float sum over all sites of each of the per-column `queries`."""
        local_totals = await super().execute_queries(queries)
        sums = {}
        for query in queries:
            column_indices = list(query.columns or range(len(self.names)))
            contribution = local_totals[query] * self._available_mask[column_indices]
            sums[query.name] = await self.aggregator.release(query, contribution, _sum_floats)
        return QueryTotals(self._row_count, sums)

    @override
    async def apply_transform(self, transform: Callable[[Floats], Floats]) -> ExactRowExecutor:
        """Return an executor over the scores after `transform`, centered per site if needed."""
        z = self.table.map_blocks(mask_unavailable_columns(transform, self._available_mask))
        if self.guard.terms.site_centring:
            z = await self._center_if_means_differ(z)
        return ExactRowExecutor(self.guard, z, self._row_count)

    async def _center_if_means_differ(self, z: Table) -> Table:
        """Return the standardised `z` minus this site's means, if the sites' means differ.

        An offset that weak predictors share looks like agreement. If a χ² test finds none, `z` is
        returned unchanged: plain pooling then loses nothing and equals a fit on one table.
        """
        counts, sums = await self.run_blocking(
            z.sum_blocks, lambda block: np.stack([(~np.isnan(block)).sum(0), np.nansum(block, 0)])
        )
        means = sums / np.maximum(counts, 1)
        # Each column's total is χ², with one degree of freedom per site.
        local_chi_square = np.rint(counts * means**2).astype(np.int64)
        chi_square = await self.guard.open_channel(SITE_MEANS).secure_sum(local_chi_square)
        degrees_of_freedom = len(self.guard.parties)
        log_tail = np.log(len(z.names) / CENTERING_FALSE_POSITIVE_RATE)
        # Laurent and Massart's bound on the χ² tail.
        threshold = degrees_of_freedom + 2 * np.sqrt(degrees_of_freedom * log_tail) + 2 * log_tail
        if chi_square.max() <= threshold:
            return z
        return z.map_blocks(lambda block: block - means)


class ExactRowExecutor(SiteExecutor):
    """Sum queries on standardised scores over the sites of an exact row split."""

    def __init__(self, guard: EgressGuard, z: Table, row_count: int) -> None:
        """Create an executor over this site's standardised `z`, in a study of `row_count` rows."""
        super().__init__(guard, z)
        self._row_count = row_count

    @override
    async def execute_queries(self, queries: Sequence[Query]) -> QueryTotals:
        """Return the sums of `queries` over all sites, with 0 for pairs that fail screening."""
        self.guard.progress("pooling cross-products", None)
        local_totals = await super().execute_queries(_prepend_overlap_query(queries))
        local_counts = pack_upper_triangle(local_totals[OVERLAPS])
        releasable_cells = await find_releasable_cells(self.guard, local_counts)
        releasable_mask = unpack_upper_triangle(releasable_cells, len(self.names))
        sums = {
            query.name: await self._release_query(query, local_totals[query], releasable_mask)
            for query in queries
        }
        return QueryTotals(self._row_count, sums)

    async def _release_query(
        self, query: Query, contribution: NDArray[Any], releasable_mask: Bools
    ) -> NDArray[Any]:
        """Return the sum of all sites' `contribution` to `query`.

        A pairwise sum is 0 where the (M, M) `releasable_mask` is False.
        """
        if query.pairwise:
            contribution = contribution * releasable_mask
        if query.is_integer:
            return await self.aggregator.release(query, contribution, sum_integers)
        if not query.pairwise:
            return await self.aggregator.release(query, contribution, _sum_floats)

        async def sum_fixed_point(channel: Channel, triangle: Floats) -> Floats:
            """Return the secure sum of the packed `triangle`, at a scale set by its diagonal."""
            # No product, local or pooled, exceeds the largest pooled sum of squares, so none wraps.
            sums_of_squares = await channel.secure_sum_floats(np.diag(contribution))
            exponent = np.frexp(sums_of_squares.max(initial=1.0))[1]
            scale = 2.0 ** (PRODUCT_BITS - exponent)
            quantized = np.rint(triangle * scale).astype(np.int64)
            total: Floats = await channel.secure_sum(quantized) / scale
            return total

        return await self.aggregator.release(query, contribution, sum_fixed_point)


class ExactColumnExecutor(SiteExecutor):
    """Answer queries on standardised scores in an exact column split.

    Each site publishes the sums over its own columns, and the products across sites come from
    secret shares. No result is a sum of the sites' contributions, so none needs the aggregator.
    """

    def __init__(
        self,
        guard: EgressGuard,
        aligned_z: Table,
        local_z: Table,
        schema: ColumnSchema,
        alignment: RowAlignment,
    ) -> None:
        """Create an executor over this site's standardised columns of `schema`.

        `aligned_z` has the rows in the order of `alignment`. `local_z` has the same values in an
        order that every attempt repeats.
        """
        super().__init__(guard, local_z)
        self.names = schema.predictor_names
        self._column_counts = schema.column_counts
        self._aligned_z = aligned_z
        self._alignment = alignment
        self._row_count = alignment.row_count

    @override
    async def execute_queries(self, queries: Sequence[Query]) -> QueryTotals:
        """Return the results of `queries` for all sites' columns, with 0 for suppressed pairs.

        Overlaps are counted first, since they decide which other cells may be released.
        """
        terms = self.guard.terms
        local_totals = await super().execute_queries(_prepend_overlap_query(queries))
        local_mask = local_totals[OVERLAPS] >= terms.limits.min_overlap
        local_counts = overlaps.suppress_counts(local_totals[OVERLAPS], local_mask)
        counts = await self._release_query(OVERLAPS, local_counts)
        messages.validate_counts(counts, self._row_count)
        column_counts = list(self._column_counts.values())
        releasable_mask = overlaps.compute_revealable_mask(counts, column_counts, terms)
        min_overlap = counts[releasable_mask].min(initial=self._row_count)

        sums = {OVERLAPS.name: overlaps.suppress_counts(counts, releasable_mask)}
        for query in queries:
            if query is OVERLAPS:
                continue
            local_sums = local_totals[query] * local_mask if query.pairwise else local_totals[query]
            sums[query.name] = await self._release_query(
                query, local_sums, releasable_mask, min_overlap
            )
        return QueryTotals(self._row_count, sums)

    async def _release_query(
        self,
        query: Query,
        local_sums: NDArray[Any],
        releasable_mask: Bools | bool = True,
        min_overlap: int = 0,
    ) -> NDArray[Any]:
        """Return the result of `query` for all M columns, given `local_sums` for this site's.

        A pairwise result is (M, M), with 0 where `releasable_mask` is False. `min_overlap` is the
        fewest rows in any released cell, which sets the precision of the shares.
        """
        channel = self.guard.open_channel(query)
        if not query.pairwise:
            site_blocks = await self._gather_site_blocks(channel, query, local_sums)
            return np.hstack(site_blocks).astype(local_sums.dtype)

        symmetric_sums = (local_sums + local_sums.T) / 2
        site_blocks = await self._gather_site_blocks(channel, query, symmetric_sums)
        factors = (
            query.compute_contribution(ScoreBlock(chunk)) for chunk in self._aligned_z.batches()
        )
        total: NDArray[Any]
        if query.is_integer:
            total = await self._count_overlaps(channel, factors, site_blocks)
        else:
            row_count = self._row_count
            prime_count = shamir.count_primes_for_products(row_count, len(self.names), min_overlap)
            max_sum_of_squares = max(np.diag(block).max() for block in site_blocks)
            scale = shamir.compute_fixed_point_scale(row_count, max_sum_of_squares, prime_count)
            chunks = quantize_chunks(factors, scale, self.guard.me, self._alignment)
            products = await self._release_cross_products(
                channel, chunks, self._column_counts, prime_count, releasable_mask
            )
            total = products / scale**2
        start = 0
        for block in site_blocks:
            stop = start + len(block)
            total[start:stop, start:stop] = block
            start = stop
        return total * releasable_mask

    async def _gather_site_blocks(
        self, channel: Channel, query: Query, local_sums: Floats
    ) -> list[Floats]:
        """Publish `local_sums` of `query`, and return the validated sums of each site, in order."""
        payloads = await channel.all_gather(messages.floats_to_bytes(local_sums))
        blocks = [
            messages.floats_from_bytes(payloads[site], column_count)
            for site, column_count in self._column_counts.items()
        ]
        for block in blocks:
            expected_length = block.shape[1] if query.pairwise else len(local_sums)
            if len(block) != expected_length or not np.isfinite(block).all():
                raise messages.build_malformed_error(
                    "a block that does not match the study's columns"
                )
        return blocks

    async def _count_overlaps(
        self, channel: Channel, present_chunks: Iterator[Bools], site_blocks: list[Floats]
    ) -> Ints:
        """Return the (M, M) numbers of rows that have both columns, for pairs across sites.

        `present_chunks` yields this site's aligned (rows, columns) masks, and `site_blocks` holds
        each site's own counts. Only incomplete columns need shares, since a column's overlap with
        a complete one is its own count.
        """
        row_count = self._row_count
        present_counts = np.concatenate([np.diag(block) for block in site_blocks]).astype(np.int64)
        counts: Ints = np.minimum.outer(present_counts, present_counts)
        incomplete_masks = {
            site: np.diag(block) < row_count
            for site, block in zip(self._column_counts, site_blocks, strict=True)
        }
        is_incomplete = present_counts < row_count
        counts[np.ix_(is_incomplete, is_incomplete)] = await self._release_cross_products(
            channel,
            (chunk.T[incomplete_masks[self.guard.me]].astype(np.int64) for chunk in present_chunks),
            {site: int(mask.sum()) for site, mask in incomplete_masks.items()},
            shamir.count_primes_for_magnitude(row_count),
        )
        return counts

    async def _release_cross_products(
        self,
        channel: Channel,
        chunks: Iterator[Ints],
        column_counts: Mapping[str, int],
        prime_count: int,
        releasable_mask: Bools | bool = True,
    ) -> Ints:
        """Return the symmetric matrix of inner products of columns at different sites.

        `chunks` yields this site's (columns, rows) integers, which are shared modulo `prime_count`
        primes. Cells within a site, or where `releasable_mask` is False, are 0.
        """
        cross_site_mask = overlaps.build_cross_site_mask(column_counts.values())
        released_mask = cross_site_mask & releasable_mask
        products = np.zeros(cross_site_mask.shape, np.int64)
        if released_mask.any():
            share = await compute_cross_product_share(
                self.guard, channel, chunks, column_counts, self._row_count, prime_count
            )
            total = await channel.secure_sum_residues(share[:, released_mask[cross_site_mask]])
            products[released_mask] = field.decode_integers(total)
        return products + products.T


async def find_releasable_cells(guard: EgressGuard, local_counts: Ints) -> Bools:
    """Return a mask of the cells whose exact sums a row split may release.

    `local_counts` is this site's number of rows in each cell. A cell needs rows at `min_sites`
    sites, and `min_overlap` rows must remain after any t sites subtract theirs.
    """
    min_sites = guard.terms.min_sites
    min_overlap = guard.terms.limits.min_overlap
    contribution = np.stack([local_counts > 0, np.minimum(local_counts, min_overlap)])
    site_counts, capped_counts = await guard.open_channel(SCREENING).secure_sum(contribution)
    min_capped_count = min_overlap * max(1, min_sites - 1)
    releasable_mask: Bools = (site_counts >= min_sites) & (capped_counts >= min_capped_count)
    return releasable_mask


async def _sum_floats(channel: Channel, values: Floats) -> Floats:
    """Return the secure sum of all parties' float `values` over `channel`."""
    return await channel.secure_sum_floats(values)


def _prepend_overlap_query(queries: Sequence[Query]) -> list[Query]:
    """Return `OVERLAPS` followed by `queries`, without duplicates."""
    return list(dict.fromkeys([OVERLAPS, *queries]))
