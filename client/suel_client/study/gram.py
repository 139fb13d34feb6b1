"""Secure dot products of columns that different sites hold: the cross-site cells of a Gram matrix.

Each party ends with an additive share of the products. A share must be revealed only through a
secure sum. Each site computes its own diagonal block locally, which saves the holders a third of
the work.

Throughout, `chunks` yields the local site's quantized scores as (columns, CHUNK_ROWS) arrays,
`column_counts` has each site's number of columns, and `row_count` is the study's number of rows.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import count
from operator import add
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Floats, Ints
from suel_client.disclosure_specs import FIT_REQUEST, SCORES
from suel_client.privacy.channel import Channel
from suel_client.privacy.egress import EgressGuard
from suel_client.study.alignment import RowAlignment
from suel_proto.config.study_config import StudyConfig
from suel_proto.mpc.distribution import ShareDistributor
from suel_proto.mpc.field import Words
from suel_proto.mpc.network import Network
from suel_proto.mpc.prf import AesPrf
from suel_proto.mpc.ring import RING_BIT_WIDTHS, RingScheme
from suel_proto.mpc.scheme import ShareArray, SharingScheme
from suel_proto.mpc.secret_array import ComputeParties, SecretArray
from suel_proto.mpc.shamir import FieldScheme, count_primes_for_magnitude
from suel_proto.overlaps import build_cross_site_mask
from suel_proto.transport.messages import COORDINATOR
from suel_proto.v1.payloads_pb2 import Multiplication, Request

# With row weights up to this size, a chunk's weighted sum of quantized scores is exact in float64.
ROW_KEY_MODULUS = 1_048_573


def list_ring_schemes(config: StudyConfig) -> list[RingScheme]:
    """Return the ring schemes that `config` allows, smallest first: none unless it is secure."""
    if config.privacy != "secure":
        return []
    return [RingScheme(bits, len(config.holders) // 2) for bits in RING_BIT_WIDTHS]


def select_scheme(config: StudyConfig, magnitude_bound: float) -> SharingScheme:
    """Return the cheapest scheme allowed by `config` for sums smaller than `magnitude_bound`."""
    for ring in list_ring_schemes(config):
        if magnitude_bound < ring.max_magnitude:
            return ring
    return FieldScheme(count_primes_for_magnitude(magnitude_bound), len(config.holders) // 2)


async def reveal_noisy_cross_products(
    guard: EgressGuard,
    channel: Channel,
    chunks: Iterator[Ints],
    column_counts: Mapping[str, int],
    row_count: int,
    noise: Ints,
    magnitude_bound: float,
) -> Ints:
    """Return the dot products of columns at different sites, plus the sum of all parties' noise.

    Args:
        guard: The local party's egress guard.
        channel: The channel for the shares and the secure sum.
        chunks: The local site's quantized scores, as (columns, CHUNK_ROWS) arrays.
        column_counts: Each site's number of columns.
        row_count: The total number of rows in `chunks`.
        noise: The local party's (cells,) integer noise.
        magnitude_bound: An exclusive bound on every result, which determines the size of shares.

    Returns:
        The (cells,) values that `build_cross_site_mask` selects from the Gram matrix.
    """
    scheme = select_scheme(guard.terms, magnitude_bound)
    share = await _compute_share(guard, channel, scheme, chunks, column_counts, row_count)
    return await scheme.reveal_sum(channel, scheme.add_integers(share, noise))


async def compute_cross_product_share(
    guard: EgressGuard,
    channel: Channel,
    chunks: Iterator[Ints],
    column_counts: Mapping[str, int],
    row_count: int,
    prime_count: int,
) -> Words:
    """Return this party's additive share of the dot products of columns at different sites.

    The share is a (`prime_count`, cells) array of residues, and must never be sent unmasked. The
    other arguments are as for `reveal_noisy_cross_products`.
    """
    scheme = FieldScheme(prime_count, len(guard.terms.holders) // 2)
    return await _compute_share(guard, channel, scheme, chunks, column_counts, row_count)


async def _compute_share(
    guard: EgressGuard,
    channel: Channel,
    scheme: SharingScheme,
    chunks: Iterator[Ints],
    column_counts: Mapping[str, int],
    row_count: int,
) -> ShareArray:
    """Return this party's additive share, in `scheme`, of the cross-site dot products.

    The holders multiply secret shares, or with privacy "scores" the coordinator multiplies
    plaintext. The other arguments are as for `reveal_noisy_cross_products`.
    """
    column_counts = {site: columns for site, columns in column_counts.items() if columns}
    if len(column_counts) < 2:
        # There are no cross-site cells, so the share is empty.
        return scheme.from_bytes(b"", 0)
    if guard.terms.privacy == "scores":
        assert isinstance(scheme, FieldScheme)
        return await _request_share_from_coordinator(guard, scheme, chunks, column_counts)
    on_progress = partial(guard.progress, "multiplying shares")
    return await multiply_shared_columns(
        channel, guard.terms.holders, scheme, chunks, column_counts, row_count, on_progress
    )


async def multiply_shared_columns(
    network: Network,
    holders: Sequence[str],
    scheme: SharingScheme,
    chunks: Iterator[Ints],
    column_counts: Mapping[str, int],
    row_count: int,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> ShareArray:
    """Secret-share all sites' columns, and return an additive share of their cross-site products.

    Args:
        network: The local party's connection. Its seed index 0 must be unused.
        holders: The 2t + 1 parties that multiply the shares.
        scheme: The sharing scheme.
        chunks: The local site's quantized scores, as (columns, CHUNK_ROWS) arrays.
        column_counts: The positive number of columns of each of two or more sites.
        row_count: The total number of rows in `chunks`.
        on_progress: Called with the fraction of batches completed.
    """
    is_holder = network.me in holders
    batch_rows = scheme.choose_batch_rows(column_counts.values())
    batch_lengths = _list_batch_lengths(row_count, batch_rows)
    accumulator = scheme.create_accumulator(column_counts.values())
    batch_indices = count()

    def iter_local_batches() -> Iterator[NDArray[Any]]:
        """Yield the local site's batches, and report progress unless it does so as a holder."""
        for batch in scheme.iter_batches(chunks, batch_rows):
            if not is_holder:
                on_progress(next(batch_indices) / len(batch_lengths))
            yield batch

    def accumulate_batch(shares: list[ShareArray]) -> None:
        """Report progress, and add the products of one batch of `shares` to the accumulator."""
        on_progress(next(batch_indices) / len(batch_lengths))
        accumulator.add_batch(shares)

    distributor = ShareDistributor(network, holders, scheme, seed_index=0)
    await distributor.distribute_batches(
        iter_local_batches(), column_counts, batch_lengths, accumulate_batch
    )
    # A non-holder's sums are zero, so its share is zero at any point.
    point = holders.index(network.me) + 1 if is_holder else 1
    return scheme.to_additive_share(accumulator.get_sums(), point)


async def compute_secret_weighted_sums(
    compute_parties: ComputeParties,
    chunks: Iterator[Ints],
    column_counts: Mapping[str, int],
    site_groups: Sequence[Collection[str]],
    row_count: int,
) -> SecretArray:
    """Return secret sums of every site's columns, with rows weighted by secret weights.

    Each site in any of `site_groups` appends a column of row weights to its `chunks`, which
    `column_counts` does not include. A group's weight for a row is the sum of its sites' weights.

    Returns:
        A secret (groups, total columns) matrix of weighted sums over the `row_count` rows.
    """
    shared_counts = {
        site: columns + any(site in group for group in site_groups)
        for site, columns in column_counts.items()
        if columns
    }
    total_columns = sum(shared_counts.values())
    last_indices = dict(zip(shared_counts, np.cumsum([*shared_counts.values()]) - 1, strict=True))
    weight_indices = [[last_indices[site] for site in group] for group in site_groups]
    sums = [
        compute_parties.share_constant(np.zeros((1, total_columns), np.int64)) for _ in site_groups
    ]

    def accumulate_batch(batch: SecretArray) -> None:
        """Add each group's weighted sums of one (columns, rows) `batch` to `sums`."""
        for group_index, indices in enumerate(weight_indices):
            row_weights = reduce(add, (batch[index : index + 1] for index in indices))
            sums[group_index] += row_weights @ batch.T

    scheme = compute_parties.scheme
    batch_rows = scheme.choose_batch_rows(shared_counts.values())
    await compute_parties.share_columns(
        scheme.iter_batches(chunks, batch_rows),
        shared_counts,
        _list_batch_lengths(row_count, batch_rows),
        accumulate_batch,
    )
    score_indices = np.setdiff1d(np.arange(total_columns), np.concatenate(weight_indices))
    return compute_parties.stack_arrays(sums)[0][:, score_indices]


def _list_batch_lengths(row_count: int, batch_rows: int) -> list[int]:
    """Return the length of each batch when `row_count` rows are split `batch_rows` at a time."""
    return [min(batch_rows, row_count - start) for start in range(0, row_count, batch_rows)]


async def send_scores(guard: EgressGuard, blocks: Iterator[Floats]) -> Channel:
    """Send (rows, columns) `blocks` of scores to the coordinator, and return the channel used.

    The coordinator can read the scores, so their rows must already be shuffled. An empty message
    marks the end.
    """
    guard.progress("sending scores", None)
    channel = guard.open_channel(SCORES)
    for block in blocks:
        await channel.send_message(COORDINATOR, block.astype("<f8").tobytes())
    await channel.send_message(COORDINATOR, b"")
    return channel


async def _request_share_from_coordinator(
    guard: EgressGuard,
    scheme: FieldScheme,
    chunks: Iterator[Ints],
    column_counts: Mapping[str, int],
) -> Words:
    """Send `chunks` to the coordinator, and return its additive share of the cross-site products.

    The first party sends the request. A party that is not in `column_counts` gets zeros.
    """
    if guard.me == guard.parties[0]:
        multiplication = Multiplication(
            widths=[column_counts.get(party, 0) for party in guard.parties],
            primes=scheme.prime_count,
        )
        request = Request(multiplication=multiplication).SerializeToString()
        await guard.open_channel(FIT_REQUEST).send_message(COORDINATOR, request)
    cell_count = int(build_cross_site_mask(column_counts.values()).sum())
    if guard.me not in column_counts:
        return np.zeros((scheme.prime_count, cell_count), np.uint64)
    channel = await send_scores(guard, (chunk.T.astype(np.float64) for chunk in chunks))
    return scheme.from_bytes(await channel.receive_message(COORDINATOR), cell_count)


def quantize_chunks(
    chunks: Iterator[Floats], scale: float, site: str, alignment: RowAlignment
) -> Iterator[Ints]:
    """Convert finite (rows, columns) `chunks` to (columns, rows) integers, floor(x·scale + dither).

    Plain rounding would bias all equal votes in the same direction. The dither is uniform on
    [0, 1) and differs for each `site`, so the rounding errors of two sites' columns cancel in their
    dot product. It is not secret. If `alignment` has ID hashes, the dither is derived from them.
    """
    rng = np.random.default_rng(crc32(site.encode()))
    id_dither = None
    # These row indices differ between attempts, so a repeatable dither must depend on the ID.
    if alignment.id_hashes is not None:
        blocks = np.column_stack([alignment.id_hashes] * 2)
        words = AesPrf(site.encode(), "rounding")(blocks)[:, 0]
        id_dither = np.nan_to_num(alignment.align_column((words >> np.uint64(32)) / 2**32))
    start = 0
    for chunk in chunks:
        stop = start + len(chunk)
        scaled = np.multiply(chunk.T, scale, order="C")
        scaled += rng.random(len(chunk)) if id_dither is None else id_dither[start:stop]
        start = stop
        yield np.floor(scaled, out=scaled).astype(np.int64)


class SharedValueChecksum:
    """A running checksum of the quantized values that a site shares, and of the row of each."""

    def __init__(self, alignment: RowAlignment) -> None:
        """Start from zero, with a weight for each aligned row from its key in `alignment`."""
        # The extra element absorbs the writes for unmatched rows, whose index is -1.
        self._row_weights = np.zeros(alignment.row_count + 1, np.int32)
        self._row_weights[alignment.row_indices] = alignment.row_keys % ROW_KEY_MODULUS + 1
        self._sums = np.zeros(1, np.int64)

    def add_chunk(self, chunk: Floats) -> None:
        """Add the next (rows, columns) `chunk` of quantized values to the checksum."""
        row_weights = self._row_weights[: len(chunk)]
        self._row_weights = self._row_weights[len(chunk) :]
        self._sums = self._sums + (row_weights @ chunk).astype(np.int64)

    def compute_digest(self) -> bytes:
        """Return the checksum so far: each column's weighted sum, as little-endian int64."""
        return self._sums.astype("<i8").tobytes()
