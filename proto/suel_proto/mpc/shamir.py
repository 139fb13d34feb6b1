"""Shamir secret sharing over prime fields, and the field sizes at which products are exact.

A secret is the constant term of a polynomial of degree t. A product of shares therefore lies on a
polynomial of degree 2t, which the 2t + 1 holders can interpolate together.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod, sqrt

import numpy as np

from suel.arrays import Floats, Ints
from suel_proto.mpc import field
from suel_proto.mpc.field import PRIMES, RandomSource, Words
from suel_proto.mpc.network import Network
from suel_proto.mpc.scheme import CHUNK_ROWS, list_block_ranges

# From this many scores on, saving a third of the work justifies a coarser fixed-point scale.
LARGE_TABLE_CELLS = 1 << 22
# With more columns than this at one dealer, its shares of a full chunk overflow the CPU cache.
MAX_CACHED_COLUMNS = 48
# Each batch adds less than 2⁵³ to a sum, so this many fit in uint64 between modular reductions.
BATCHES_PER_REDUCTION = 1 << 10


def count_primes_for_magnitude(max_magnitude: float) -> int:
    """Return the fewest primes (1 to 3) that represent signed integers up to `max_magnitude`."""
    return next((count for count in (1, 2) if max_magnitude < prod(PRIMES[:count]) // 2), 3)


def count_primes_for_products(row_count: int, column_count: int, min_overlap: int) -> int:
    """Return how many primes (2 or 3) an exact study uses for its fixed-point cross-products.

    With two primes, dithered rounding gives a correlation a standard error of
    4e-7 √(row_count / overlap). So two are used only for a large table in which `min_overlap`, the
    fewest rows that two columns have in common, is at least a quarter of `row_count`.
    """
    is_large = row_count * column_count >= LARGE_TABLE_CELLS
    return 2 if is_large and 4 * min_overlap >= row_count else 3


def compute_fixed_point_scale(row_count: int, max_sum_of_squares: float, prime_count: int) -> float:
    """Return a fixed-point scale at which no dot product of quantized columns overflows the field.

    `max_sum_of_squares` is the largest Σz² of any column z. Rounding moves a column by less than
    √row_count, so the quantized column q has ‖q‖ < scale ‖z‖ + √row_count, and by Cauchy-Schwarz no
    dot product exceeds the largest ‖q‖². With three primes, part of the range is left unused so
    that a corrupted product can be detected.
    """
    bound = min(prod(PRIMES[:prime_count]) // 2, 1 << 58)
    return 0.999 * (sqrt(bound) - sqrt(row_count)) / sqrt(max(max_sum_of_squares, 1))


@cache
def compute_lagrange_coefficients(points: tuple[int, ...], target_point: int) -> Words:
    """Return the weights that interpolate a polynomial at `target_point` from values at `points`.

    The result has shape (len(points), 3, 1), with one residue for each of `PRIMES`.
    """

    def compute_coefficient(point: int, prime: int) -> int:
        """Return the Lagrange basis polynomial of `point` at `target_point`, modulo `prime`."""
        others = (other for other in points if other != point)
        return (
            prod((target_point - other) * pow(point - other, -1, prime) for other in others) % prime
        )

    coefficients = [[[compute_coefficient(point, prime)] for prime in PRIMES] for point in points]
    return np.array(coefficients, np.uint64)


def stack_as_floats(shares: Sequence[Words], column_counts: Collection[int]) -> Floats:
    """Stack each dealer's flat `shares` of one batch into a (primes, columns, rows) float array."""
    # Signed integers convert to float several times faster than unsigned ones.
    blocks = [
        share.view(np.int64).reshape(len(share), column_count, -1)
        for share, column_count in zip(shares, column_counts, strict=True)
    ]
    return np.concatenate(blocks, axis=1, dtype=np.float64)


@dataclass(frozen=True)
class FieldScheme:
    """The `SharingScheme` of Shamir shares, stored as (prime_count, n) arrays of residues.

    Attributes:
        prime_count: How many of `PRIMES` are used as moduli.
        threshold: The polynomials' degree t.
    """

    prime_count: int
    threshold: int

    def count_bytes(self, value_count: int) -> int:
        """Return the serialized size of one party's shares of `value_count` values."""
        return 8 * field.count_packed_words((self.prime_count, value_count))

    def to_bytes(self, share: Words) -> memoryview:
        """Serialize `share`, with three residues in every eight bytes."""
        return field.to_bytes(share)

    def from_bytes(self, data: bytes, value_count: int) -> Words:
        """Deserialize shares of `value_count` values, or raise PeerError if the size is wrong."""
        return field.from_bytes(data, (self.prime_count, value_count))

    def sample_uniform(self, source: RandomSource, value_count: int) -> Words:
        """Return (prime_count, `value_count`) uniformly random residues, drawn from `source`."""
        return field.sample_uniform(source, (self.prime_count, value_count))

    def compute_share(
        self, point: int, values: Ints | Words, seeded_shares: Mapping[int, Words]
    ) -> Words:
        """Return the Shamir shares of `values` for the holder at `point`.

        Args:
            point: Where to evaluate the polynomials.
            values: The constant terms: (n,) integers of magnitude below 2³², or (prime_count, n)
                uint64 residues.
            seeded_shares: The polynomials' values at t other points, keyed by point.
        """
        coefficients = compute_lagrange_coefficients((0, *seeded_shares), point)
        coefficients = coefficients[:, : self.prime_count]
        if values.dtype != np.uint64:
            values = values.astype(np.int64, copy=False).view(np.uint64)
        share = coefficients[0] * values
        # Add a multiple of each prime that makes the products of negative values non-negative.
        share += field.get_primes(self.prime_count) << np.uint64(32)
        for coefficient, seeded_share in zip(coefficients[1:], seeded_shares.values(), strict=True):
            share += coefficient * seeded_share
        return field.reduce_in_place(share)

    def choose_batch_rows(self, column_counts: Collection[int]) -> int:
        """Return CHUNK_ROWS, or a quarter of it if a dealer's shares would overflow the cache."""
        return CHUNK_ROWS if max(column_counts) <= MAX_CACHED_COLUMNS else CHUNK_ROWS // 4

    def iter_batches(self, chunks: Iterator[Ints], batch_rows: int) -> Iterator[Ints]:
        """Split each (columns, CHUNK_ROWS) chunk into views of at most `batch_rows` rows."""
        for chunk in chunks:
            for start in range(0, chunk.shape[1], batch_rows):
                yield chunk[:, start : start + batch_rows]

    def create_accumulator(self, column_counts: Collection[int]) -> FieldProductAccumulator:
        """Return an all-zero accumulator for dealers with these numbers of columns."""
        return FieldProductAccumulator(self.prime_count, column_counts)

    def to_additive_share(self, sums: Words, point: int) -> Words:
        """Convert the Shamir shares `sums` of the holder at `point` to an additive share.

        `sums` are (prime_count, n) reduced residues on polynomials of degree at most 2t.
        """
        holder_points = tuple(range(1, 2 * self.threshold + 2))
        coefficient = compute_lagrange_coefficients(holder_points, 0)[point - 1, : self.prime_count]
        return field.reduce_in_place(sums * coefficient)

    def add_integers(self, share: Words, values: Ints) -> Words:
        """Return the additive `share` with the (n,) integer `values` added to its secret."""
        return field.reduce_in_place(share + field.encode_integers(values, self.prime_count))

    async def reveal_sum(self, network: Network, share: Words) -> Ints:
        """Return the (n,) integers of which every party passes an additive `share`."""
        return field.decode_integers(await network.secure_sum_residues(share))


class FieldProductAccumulator:
    """The `ProductAccumulator` for Shamir shares, which multiplies with float64 BLAS."""

    def __init__(self, prime_count: int, column_counts: Collection[int]) -> None:
        """Start from zero, for dealers with `column_counts` columns and `prime_count` moduli."""
        total_columns = sum(column_counts)
        self._column_counts = list(column_counts)
        self._block_ranges = list_block_ranges(column_counts)
        self._sums = [
            np.zeros((prime_count, stop - start, total_columns - stop), np.uint64)
            for start, stop in self._block_ranges
        ]
        self._batch_count = 0

    def add_batch(self, shares: Sequence[Words]) -> None:
        """Add the products of up to CHUNK_ROWS rows, given each dealer's flat `shares` of them."""
        columns = stack_as_floats(shares, self._column_counts)
        self._batch_count += 1
        for sums, (start, stop) in zip(self._sums, self._block_ranges, strict=True):
            products = columns[:, start:stop] @ columns[:, stop:].swapaxes(1, 2)
            sums += products.astype(np.int64).view(np.uint64)
            if self._batch_count % BATCHES_PER_REDUCTION == 0:
                field.reduce_in_place(sums)

    def get_sums(self) -> Words:
        """Return the (primes, cells) reduced shares of the cross-dealer cells, row by row."""
        blocks = [sums.reshape(len(sums), -1) for sums in self._sums]
        return field.reduce_in_place(np.concatenate(blocks, axis=1))
