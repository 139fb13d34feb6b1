"""A residue number system: n integers as a (primes, n) array of residues modulo primes below 2²¹.

Three residues pack into eight bytes, and a sum of 2,048 products of them is exact in float64.
"""

from fractions import Fraction
from functools import cache
from math import isqrt, prod
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Floats, Ints
from suel.errors import PeerError, RefusedError

type Words = NDArray[np.uint64]
type Shape = tuple[int, ...]

RESIDUE_BITS = 21
RESIDUE_MASK = np.uint64((1 << RESIDUE_BITS) - 1)
# The three largest primes below 2²¹.
PRIMES = (2_097_143, 2_097_133, 2_097_131)

# Every float64 is an integer multiple of 2⁻¹⁰⁷⁴, so it is an integer when multiplied by this.
FLOAT_SCALE = 1 << 1074
# This many primes represent a sum of billions of the largest float64 at that scale.
FLOAT_PRIME_COUNT = 102


class RandomSource(Protocol):
    """A source of uniformly random bits."""

    def generate_words(self, word_count: int) -> Words:
        """Return the next `word_count` random 64-bit words."""


@cache
def get_primes(prime_count: int) -> Words:
    """Return the `prime_count` largest primes below 2²¹, descending, shaped (prime_count, 1)."""
    limit = 1 << RESIDUE_BITS
    candidates = np.arange(limit - 1, limit - 20 * prime_count, -2, dtype=np.uint64)
    divisors = np.arange(3, isqrt(limit) + 1, 2, dtype=np.uint64)
    primes: Words = candidates[(candidates[:, None] % divisors).all(1)]
    return primes[:prime_count, None]


def reduce_in_place(values: Words) -> Words:
    """Reduce each row of (primes, …) `values` modulo its prime, in place, and return `values`."""
    for row, prime in zip(values, get_primes(len(values))[:, 0], strict=True):
        # NumPy vectorizes division by a scalar, but not the remainder.
        multiple = row // prime
        multiple *= prime
        row -= multiple
    return values


def count_packed_words(shape: Shape) -> int:
    """Return how many 64-bit words hold an array of residues with this `shape`, three per word."""
    return (prod(shape) + 2) // 3


def pack_residues(residues: Words) -> Words:
    """Pack 21-bit `residues` of any shape into a flat array of words, three per word."""
    flat = residues.reshape(-1)
    padded = np.pad(flat, (0, -flat.size % 3)) if flat.size % 3 else flat
    low, middle, high = padded.reshape(3, -1)
    words: Words = high << np.uint64(RESIDUE_BITS)
    words |= middle
    words <<= np.uint64(RESIDUE_BITS)
    words |= low
    return words


def unpack_residues(words: Words, shape: Shape) -> Words:
    """Unpack three 21-bit values from each of `words`, into `shape`. It inverts `pack_residues`."""
    residues = np.empty((3, len(words)), np.uint64)
    np.bitwise_and(words, RESIDUE_MASK, out=residues[0])
    np.right_shift(words, np.uint64(RESIDUE_BITS), out=residues[1])
    np.right_shift(words, np.uint64(2 * RESIDUE_BITS), out=residues[2])
    residues[1:] &= RESIDUE_MASK
    return residues.reshape(-1)[: prod(shape)].reshape(shape)


def check_size[Data: bytes | memoryview](data: Data, byte_count: int) -> Data:
    """Return a peer's `data` unchanged, or raise PeerError unless it has `byte_count` bytes."""
    if len(data) != byte_count:
        raise PeerError("A party sent data of the wrong size. Check that all run the same suel.")
    return data


def to_bytes(residues: Words) -> memoryview:
    """Serialize `residues` as little-endian words, with three residues in each."""
    return pack_residues(residues).astype("<u8", copy=False).view(np.uint8).data


def from_bytes(data: bytes | memoryview, shape: Shape) -> Words:
    """Deserialize residues of `shape` from `data`, or raise PeerError if its size is wrong."""
    words = np.frombuffer(check_size(data, 8 * count_packed_words(shape)), "<u8")
    return unpack_residues(words, shape)


def sample_uniform(source: RandomSource, shape: Shape) -> Words:
    """Return exactly uniform residues with `shape` (primes, n), drawn from `source`.

    Each residue is 21 random bits, and is redrawn if it is not below its prime.
    """
    prime_count, value_count = shape
    primes = get_primes(prime_count)
    residues = unpack_residues(source.generate_words(count_packed_words(shape)), shape)
    flat = residues.reshape(-1)
    rejected = np.flatnonzero(residues >= primes)
    while rejected.size:
        flat[rejected] = source.generate_words(rejected.size) & RESIDUE_MASK
        rejected = rejected[flat[rejected] >= primes[rejected // value_count, 0]]
    return residues


def encode_integers(values: Ints, prime_count: int = 3) -> Words:
    """Return the (`prime_count`, n) residues of the (n,) signed integers `values`."""
    return (values % get_primes(prime_count).astype(np.int64)).astype(np.uint64)


def decode_integers(residues: Words) -> Ints:
    """Return the (n,) integers nearest to 0 that have these (primes, n) `residues`.

    It uses Garner's algorithm, for at most three primes.
    """
    values = np.zeros(residues.shape[1], np.int64)
    modulus = 1
    for row, prime in zip(residues.astype(np.int64), PRIMES, strict=False):
        digit = (row - values) % prime * pow(modulus, -1, prime) % prime
        values += digit * modulus
        modulus *= prime
    return np.where(values > modulus // 2, values - modulus, values)


def split_digits(words: Words) -> Ints:
    """Return the three lowest base-PRIMES[0] digits of `words`, on a new axis 0, lowest first."""
    base = np.uint64(PRIMES[0])
    digits = np.empty((3, *words.shape), np.uint64)
    for digit in digits:
        quotient = words // base
        np.subtract(words, quotient * base, out=digit)
        words = quotient
    return digits.view(np.int64)


def encode_floats(values: Floats) -> Words:
    """Encode (n,) floats of any magnitude, without rounding, as (FLOAT_PRIME_COUNT, n) residues.

    Raises RefusedError if any of `values` is not finite.
    """
    if not np.isfinite(values).all():
        raise RefusedError("A column's sums pass the range of float64. Rescale it or take its log.")
    integers = [int(Fraction(value) * FLOAT_SCALE) for value in values.tolist()]
    primes = get_primes(FLOAT_PRIME_COUNT)[:, 0].tolist()
    return np.array([[integer % prime for integer in integers] for prime in primes], np.uint64)


def decode_floats(residues: Words) -> Floats:
    """Return the (n,) floats nearest to the values of (FLOAT_PRIME_COUNT, n) `residues`.

    It inverts `encode_floats`. Raises RefusedError if a value overflows float64.
    """
    modulus, basis = _compute_crt_basis()
    integers = (basis @ residues.astype(object) + modulus // 2) % modulus - modulus // 2
    try:
        return np.array([integer / FLOAT_SCALE for integer in integers], np.float64)
    except OverflowError:
        raise RefusedError(
            "A column's pooled sums pass the range of float64. Rescale it or take its log."
        ) from None


@cache
def _compute_crt_basis() -> tuple[int, NDArray[np.object_]]:
    """Return the product of the FLOAT_PRIME_COUNT primes, and their Chinese remainder basis."""
    primes = get_primes(FLOAT_PRIME_COUNT)[:, 0].tolist()
    modulus = prod(primes)
    basis = [modulus // prime * pow(modulus // prime, -1, prime) for prime in primes]
    return modulus, np.array(basis, object)
