"""Secret sharing over the integers modulo 2²⁴ or 2³², for dot products of shared columns.

These rings have no division, so a secret is the leading coefficient of its polynomial rather than
the constant term. Any t shares hide it, because some monic polynomial of degree t vanishes at their
points. The 2t-th finite difference of a product of shares is (2t)! times the product of secrets.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import comb, factorial, prod

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Floats, Ints
from suel_proto.mpc.field import RandomSource, check_size
from suel_proto.mpc.network import Network
from suel_proto.mpc.scheme import CHUNK_ROWS, list_block_ranges

type RingArray = NDArray[np.int32]

RING_BIT_WIDTHS = (24, 32)
# A 32-bit share is split into its LOW_BITS lowest bits and the rest. No product of parts then
# exceeds 2⁴², so float64 sums MAX_EXACT_ROWS of them exactly. Products of 24-bit shares reach 2⁴⁶.
# But the shares are uniform, so each product is sub-Gaussian with a third of that as its standard
# deviation, and by the Chernoff bound a sum of MAX_EXACT_ROWS / 2 exceeds 2⁵³ with probability
# below 10⁻³⁰.
LOW_BITS = 11
MAX_EXACT_ROWS = 2040
# The float factors of this many shares fit in the CPU cache.
CACHE_SHARE_COUNT = 1 << 17
# Scores per batch, over all dealers. The fixed cost of a message equals that of 30,000 scores.
CELLS_PER_BATCH = 1 << 19


@dataclass(frozen=True)
class RingScheme:
    """The `SharingScheme` modulo 2^`bits`. Shares are int32, and any higher bits are ignored.

    Attributes:
        bits: 24 or 32.
        threshold: The polynomials' degree t.
        cells_per_batch: The approximate number of values, over all dealers, in one batch.
    """

    bits: int
    threshold: int
    cells_per_batch: int = CELLS_PER_BATCH

    @property
    def max_magnitude(self) -> float:
        """Return the exclusive bound on the magnitude of a sum that decodes correctly."""
        return 2.0 ** (31 - self._unused_bits - self._factorial_two_exponent)

    def count_bytes(self, value_count: int) -> int:
        """Return the serialized size of one party's shares of `value_count` values."""
        return self.bits // 8 * value_count

    def to_bytes(self, share: RingArray) -> memoryview:
        """Serialize `share`. With 24 bits, all the low 16-bit parts precede all the third bytes."""
        if not self._unused_bits:
            return share.astype("<i4", copy=False).view(np.uint8).data
        value_count = len(share)
        data = np.empty(3 * value_count, np.uint8)
        data[: 2 * value_count].view("<u2")[:] = share
        data[2 * value_count :] = share >> 16
        return data.data

    def from_bytes(self, data: bytes, value_count: int) -> RingArray:
        """Deserialize shares of `value_count` values, or raise PeerError if the size is wrong."""
        buffer = np.frombuffer(check_size(data, self.count_bytes(value_count)), np.uint8)
        if not self._unused_bits:
            return buffer.view("<i4")
        share = buffer[2 * value_count :].astype(np.int32)
        share <<= 16
        share |= buffer[: 2 * value_count].view("<u2")
        return share

    def sample_uniform(self, source: RandomSource, value_count: int) -> RingArray:
        """Return `value_count` uniformly random ring elements, drawn from `source`."""
        word_count = (value_count + 1) // 2
        return source.generate_words(word_count).view("<i4")[:value_count]

    def compute_share(
        self, point: int, values: RingArray, seeded_shares: Mapping[int, RingArray]
    ) -> RingArray:
        """Return the shares of `values` for the holder at `point`.

        Args:
            point: Where to evaluate the polynomials.
            values: The (n,) leading coefficients.
            seeded_shares: The polynomials' values at t other points, keyed by point. The points
                must be consecutive, which makes the Lagrange coefficients integers.
        """
        share = values * _wrap_to_int32(prod(point - other for other in seeded_shares))
        for seeded_point, seeded_share in seeded_shares.items():
            others = [other for other in seeded_shares if other != seeded_point]
            numerator = prod(point - other for other in others)
            coefficient = numerator // prod(seeded_point - other for other in others)
            share += (
                seeded_share if coefficient == 1 else seeded_share * _wrap_to_int32(coefficient)
            )
        return share

    def choose_batch_rows(self, column_counts: Collection[int]) -> int:
        """Return the multiple of CHUNK_ROWS that puts about `cells_per_batch` values in a batch."""
        chunks_per_batch = max(1, self.cells_per_batch // (sum(column_counts) * CHUNK_ROWS))
        return chunks_per_batch * CHUNK_ROWS

    def iter_batches(self, chunks: Iterator[Ints], batch_rows: int) -> Iterator[RingArray]:
        """Concatenate (columns, CHUNK_ROWS) `chunks` into int32 batches of `batch_rows` rows."""
        while True:
            group = list(islice(chunks, batch_rows // CHUNK_ROWS))
            row_count = sum(chunk.shape[1] for chunk in group)
            if not row_count:
                return
            batch = np.empty((len(group[0]), row_count), np.int32)
            yield np.concatenate(group, axis=1, out=batch)

    def create_accumulator(self, column_counts: Collection[int]) -> RingProductAccumulator:
        """Return an all-zero accumulator for dealers with these numbers of columns."""
        return RingProductAccumulator(self.bits, column_counts)

    def to_additive_share(self, sums: Ints, point: int) -> RingArray:
        """Convert the degree-2t `sums` of the holder at `point` to an additive share modulo 2³².

        The result is that holder's term of the 2t-th finite difference, shifted into the top
        `bits` bits.
        """
        coefficient = (-1) ** (point - 1) * comb(2 * self.threshold, point - 1)
        return sums.astype(np.int32) * _wrap_to_int32(coefficient << self._unused_bits)

    def add_integers(self, share: RingArray, values: Ints) -> RingArray:
        """Return the additive `share` with the (n,) integer `values` added to its secret."""
        scale = factorial(2 * self.threshold) << self._unused_bits
        total: RingArray = share + values.astype(np.int32) * _wrap_to_int32(scale)
        return total

    async def reveal_sum(self, network: Network, share: RingArray) -> Ints:
        """Return the (n,) integers of which every party passes an additive `share`."""
        scaled_total = await network.secure_sum_ring(share)
        # Divide by (2t)!: its odd part by the modular inverse, and its power of two by a shift.
        odd_part = factorial(2 * self.threshold) >> self._factorial_two_exponent
        shifted_total = scaled_total * _wrap_to_int32(pow(odd_part, -1, 1 << 32))
        return shifted_total.astype(np.int64) >> (self._unused_bits + self._factorial_two_exponent)

    @property
    def _unused_bits(self) -> int:
        """Return how many bits of an int32 lie outside the ring."""
        return 32 - self.bits

    @property
    def _factorial_two_exponent(self) -> int:
        """Return the exponent of 2 in (2t)!, which is the number of bits of range that it costs."""
        return 2 * self.threshold - self.threshold.bit_count()


class RingProductAccumulator:
    """The `ProductAccumulator` for ring shares, which multiplies with float64 BLAS."""

    def __init__(self, bits: int, column_counts: Collection[int]) -> None:
        """Start from zero, for dealers with `column_counts` columns and shares of `bits` bits."""
        total_columns = sum(column_counts)
        self._is_24_bit = bits < 32
        self._column_counts = list(column_counts)
        self._block_ranges = list_block_ranges(column_counts)
        self._sums = [
            np.zeros((stop - start, total_columns - stop), np.int64)
            for start, stop in self._block_ranges
        ]
        exact_rows = MAX_EXACT_ROWS // 2 if self._is_24_bit else MAX_EXACT_ROWS
        cached_rows = max(MAX_EXACT_ROWS // 4, CACHE_SHARE_COUNT // total_columns)
        self._rows_per_product = min(exact_rows, cached_rows)

    def add_batch(self, shares: Sequence[RingArray]) -> None:
        """Add the products of one batch, given each dealer's flat (columns, rows) `shares`."""
        blocks = [
            share.reshape(column_count, -1)
            for share, column_count in zip(shares, self._column_counts, strict=True)
        ]
        right_offset = self._column_counts[0]
        for first_row in range(0, blocks[0].shape[1], self._rows_per_product):
            rows = slice(first_row, first_row + self._rows_per_product)
            columns = np.concatenate([block[:, rows] for block in blocks])
            for left, right, shift in self._iter_float_factors(columns):
                for sums, (start, stop) in zip(self._sums, self._block_ranges, strict=True):
                    products = (left[start:stop] @ right[stop - right_offset :].T).astype(np.int64)
                    sums += products << shift if shift else products

    def get_sums(self) -> Ints:
        """Return the (cells,) shares of the cross-dealer cells above the diagonal, row by row."""
        return np.concatenate([sums.ravel() for sums in self._sums])

    def _iter_float_factors(self, columns: RingArray) -> Iterator[tuple[Floats, Floats, int]]:
        """Yield float64 factors whose exact products sum to the ring products of `columns`.

        `columns` has shape (total columns, rows), and may be overwritten. In each yielded
        (left, right, shift), `left` starts at the first dealer's columns, `right` starts at the
        second dealer's, and their product must be shifted left by `shift` bits.
        """
        right_offset = self._column_counts[0]
        if self._is_24_bit:
            # Sign-extend from 24 bits.
            columns <<= 8
            columns >>= 8
            factors = columns.astype(np.float64)
            yield factors, factors[right_offset:], 0
            return
        left = columns[: len(columns) - self._column_counts[-1]]
        right = columns[right_offset:]
        low_mask = (1 << LOW_BITS) - 1
        yield (left & low_mask).astype(np.float64), right.astype(np.float64), 0
        # This product is shifted left by LOW_BITS, so the top bits of `right` vanish modulo 2³².
        right = right & ((1 << (32 - LOW_BITS)) - 1)
        yield (left >> LOW_BITS).astype(np.float64), right.astype(np.float64), LOW_BITS


def _wrap_to_int32(value: int) -> np.int32:
    """Return the int32 that is congruent to `value` modulo 2³²."""
    return np.int32((value + (1 << 31)) % (1 << 32) - (1 << 31))
