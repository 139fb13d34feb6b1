"""The Gram matrix of a column split's quantized columns: this site's block, and its release."""

from asyncio import to_thread
from collections.abc import Iterator, Mapping

import numpy as np

from suel.arrays import Ints
from suel.dp.executor import PAIRWISE_NOISE_TAIL_BOUND
from suel.statistics.queries import Query
from suel_client.mechanisms.triangles import pack_upper_triangle
from suel_client.privacy.aggregator import Aggregator
from suel_client.privacy.channel import Channel
from suel_client.privacy.egress import EgressGuard
from suel_client.study.alignment import Array, ChunkSource, RowAlignment
from suel_client.study.gram import SharedValueChecksum, reveal_noisy_cross_products
from suel_proto.overlaps import build_cross_site_mask


async def compute_local_gram(
    guard: EgressGuard,
    query: Query,
    chunks: Iterator[Array],
    column_counts: Mapping[str, int],
    alignment: RowAlignment,
) -> Ints:
    """Return this site's contribution to the Gram matrix of `query`, and pin the rows behind it.

    Args:
        guard: The attempt's egress guard.
        query: Names the pin.
        chunks: This site's aligned (rows, columns) integers, the same that it secret-shares.
        column_counts: The number of columns at each site, M in all.
        alignment: The row order of `chunks`.

    Returns:
        An (M, M) matrix that is 0 outside this site's diagonal block.
    """
    is_local = np.repeat(list(column_counts), list(column_counts.values())) == guard.me
    checksum = SharedValueChecksum(alignment)

    def multiply_chunk(chunk: Array) -> Ints:
        """Return the Gram matrix of the (rows, columns) `chunk`, and add it to the checksum."""
        values = chunk.astype(np.float64, copy=False)
        checksum.add_chunk(values)
        chunk_gram: Ints = (values.T @ values).astype(np.int64)
        return chunk_gram

    gram = np.zeros((len(is_local), len(is_local)), np.int64)
    gram[np.ix_(is_local, is_local)] = await to_thread(sum, map(multiply_chunk, chunks))
    Aggregator(guard).pin_input(f"rows of {query.name}", checksum.compute_digest())
    return gram


async def release_noisy_gram(
    guard: EgressGuard,
    query: Query,
    iter_chunks: ChunkSource,
    column_counts: Mapping[str, int],
    alignment: RowAlignment,
) -> Ints:
    """Return the noisy (M, M) Gram matrix of all sites' integer columns, side by side.

    Args:
        guard: The attempt's egress guard.
        query: The pairwise query, which sets the noise.
        iter_chunks: Yields this site's aligned (rows, columns) integers. It is called twice.
        column_counts: The number of columns at each site, M in all.
        alignment: The row order of the chunks.
    """
    local_gram = await compute_local_gram(guard, query, iter_chunks(), column_counts, alignment)
    is_cross_site = pack_upper_triangle(build_cross_site_mask(column_counts.values()))

    async def sum_in_two_rounds(channel: Channel, triangle: Ints) -> Ints:
        """Sum the packed noisy `triangle` in place: cells within sites, then those across them.

        The diagonal from the first round bounds all other cells, and so sets the size of shares.
        """
        triangle[~is_cross_site] = await channel.secure_sum(triangle[~is_cross_site])
        if is_cross_site.any():
            is_diagonal = pack_upper_triangle(np.eye(len(local_gram), dtype=bool))
            noise_bound = PAIRWISE_NOISE_TAIL_BOUND * guard.mechanism.get_noise_std(query)
            max_magnitude = triangle[is_diagonal].max() + noise_bound
            triangle[is_cross_site] = await reveal_noisy_cross_products(
                guard,
                channel,
                (chunk.T for chunk in iter_chunks()),
                column_counts,
                alignment.row_count,
                triangle[is_cross_site],
                max_magnitude,
            )
        return triangle

    return await Aggregator(guard).release(query, local_gram, sum_in_two_rounds)
