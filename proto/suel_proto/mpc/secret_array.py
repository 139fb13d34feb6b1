"""Arithmetic on integer arrays that are Shamir-shared among 2t + 1 holders.

Every party must make the same calls in the same order. A party that is not a holder has all-zero
shares.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import log2, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Ints
from suel_proto.mpc import field, shamir
from suel_proto.mpc.distribution import ShareDistributor
from suel_proto.mpc.field import Shape, Words
from suel_proto.mpc.network import Network
from suel_proto.mpc.prf import AesCtrPrg
from suel_proto.mpc.scheme import CHUNK_ROWS
from suel_proto.tasks import gather_or_cancel

# Long secret vectors are processed in chunks of this length. Each chunk has its own round trips.
CHUNK_LENGTH = 1 << 16
# Shares with at least this many bits are reduced before an addition, to avoid uint64 overflow.
MAX_ADDEND_BITS = 62


@dataclass(frozen=True)
class SecretArray:
    """One party's Shamir shares of an integer array, with NumPy-style local arithmetic.

    Attributes:
        compute_parties: The holders and their network.
        shares: The (primes, *shape) residues. They are uint64, or float64 if they come straight
            from `ComputeParties.share_columns`, ready for BLAS.
        degree: The degree of the sharing polynomials.
        bit_bound: Every share is below 2^bit_bound. Modular reduction is deferred until needed.
    """

    compute_parties: ComputeParties
    shares: NDArray[Any]
    degree: int
    bit_bound: float = field.RESIDUE_BITS

    def __getitem__(self, index: Any) -> SecretArray:
        """Return the elements that the NumPy `index` selects from the secret array."""
        shares = self.shares[:, *np.index_exp[index]]
        return SecretArray(self.compute_parties, shares, self.degree, self.bit_bound)

    @property
    def T(self) -> SecretArray:  # noqa: N802
        """Return the array with its last two axes swapped."""
        shares = self.shares.swapaxes(-1, -2)
        return SecretArray(self.compute_parties, shares, self.degree, self.bit_bound)

    @property
    def shape(self) -> Shape:
        """Return the shape of the secret array, without the axis of primes."""
        return self.shares.shape[1:]

    def __add__(self, other: SecretArray | Ints | int) -> SecretArray:
        """Return the elementwise sum with a secret or public `other`."""
        left, right = (
            operand if operand.bit_bound < MAX_ADDEND_BITS else operand._reduce_residues()
            for operand in (self, self._coerce_operand(other))
        )
        shares = left._to_words() + right._to_words()
        bit_bound = log2(2**left.bit_bound + 2**right.bit_bound)
        return SecretArray(self.compute_parties, shares, max(left.degree, right.degree), bit_bound)

    def __sub__(self, other: SecretArray | Ints | int) -> SecretArray:
        """Return the elementwise difference from subtracting a secret or public `other`."""
        other = self._coerce_operand(other)._reduce_residues()
        primes = field.get_primes(self.compute_parties.prime_count)
        primes = primes.reshape(-1, *[1] * len(other.shape))
        return self + replace(other, shares=primes - other._to_words())

    def __mul__(self, other: SecretArray | Ints | int) -> SecretArray:
        """Return the elementwise product with a secret or public `other`. The degrees add."""
        other = self._coerce_operand(other)
        shares = self._reduce_residues()._to_words() * other._reduce_residues()._to_words()
        return self._wrap_product(other, shares, term_count=1)

    def __matmul__(self, other: SecretArray) -> SecretArray:
        """Return the matrix product of two secret matrices. The degrees add."""
        term_count = self.shares.shape[-1]
        # float64 BLAS is exact for at most CHUNK_ROWS terms.
        if term_count > CHUNK_ROWS:
            half = term_count // 2
            return self[:, :half] @ other[:half] + self[:, half:] @ other[half:]
        left = self._reduce_residues().shares.astype(np.float64, copy=False)
        right = other._reduce_residues().shares.astype(np.float64, copy=False)
        shares = (left @ right).astype(np.int64).view(np.uint64)
        return self._wrap_product(other, shares, term_count)

    def sum_last_axis(self) -> SecretArray:
        """Return the secret sum along the last axis, which is kept with length 1."""
        shares = self._reduce_residues()._to_words().sum(-1, keepdims=True)
        bit_bound = field.RESIDUE_BITS + log2(self.shape[-1])
        return SecretArray(self.compute_parties, shares, self.degree, bit_bound)

    async def reduce_degree(self) -> SecretArray:
        """Return the same secret on polynomials of degree t, so that it can be multiplied again.

        Each holder reshares its additive share (Gennaro, Rabin and Rabin), in one round.
        """
        holders = self.compute_parties.names
        total = await self.compute_parties.share_sum(self.to_additive_share(), holders, self.shape)
        return total._reduce_residues()

    async def reveal_values(self, to: Sequence[str] = ()) -> Ints:
        """Reconstruct the secret at the parties in `to`, or at all parties if `to` is empty.

        Any other party gets zeros. The additive shares go through a secure sum, because an unmasked
        share of a product would leak information about its factors.
        """
        total = await self.compute_parties.network.secure_sum_residues(self.to_additive_share(), to)
        return field.decode_integers(total).reshape(self.shape)

    def to_additive_share(self) -> Words:
        """Return (primes, n) residues that sum, over all parties, to the flattened secret."""
        shares = self._reduce_residues()._to_words().reshape(len(self.shares), -1)
        return field.reduce_in_place(shares * self.compute_parties.lagrange_coefficient)

    def _wrap_product(self, other: SecretArray, shares: Words, term_count: int) -> SecretArray:
        """Return `shares` as the product of this array and `other`, with its degree and bit bound.

        Each of `shares` is a sum of `term_count` products of reduced residues. Raises ValueError if
        the product's degree exceeds 2t, since the holders could not reconstruct it.
        """
        degree = self.degree + other.degree
        max_degree = 2 * self.compute_parties.threshold
        if degree > max_degree:
            raise ValueError(
                f"The product has {degree=}, above {max_degree=}. Call reduce_degree() on a factor."
            )
        bit_bound = 2 * field.RESIDUE_BITS + log2(max(term_count, 1))
        return SecretArray(self.compute_parties, shares, degree, bit_bound)

    def _coerce_operand(self, other: SecretArray | Ints | int) -> SecretArray:
        """Return `other` as a SecretArray, with leading axes added to match this array's."""
        if not isinstance(other, SecretArray):
            other = self.compute_parties.share_constant(np.asarray(other))
        return other[(np.newaxis,) * (len(self.shape) - len(other.shape))]

    def _to_words(self) -> Words:
        """Return `shares` as uint64, copying only if they are floats."""
        return self.shares.astype(np.uint64, copy=False)

    def _reduce_residues(self) -> SecretArray:
        """Return the same secret with `shares` reduced modulo their primes, if not already."""
        if self.bit_bound <= field.RESIDUE_BITS:
            return self
        shares = field.reduce_in_place(self.shares.copy())
        return SecretArray(self.compute_parties, shares, self.degree)


class ComputeParties:
    """The 2t + 1 holders of Shamir shares, as seen by one party. It creates `SecretArray`s.

    Attributes:
        network: The local party's connection to all parties, including non-holders.
        names: The holders, in order of their points.
        prime_count: How many primes are used as moduli.
        threshold: The collusion threshold t.
        scheme: The sharing scheme with that `prime_count` and `threshold`.
        lagrange_coefficient: The (prime_count, 1) weight of the local party's share in
            reconstructing a secret, or zeros if it is not a holder.
    """

    def __init__(self, network: Network, names: Sequence[str], prime_count: int) -> None:
        """Set up the holders `names` on `network`, to compute modulo `prime_count` primes."""
        self.network = network
        self.names = tuple(names)
        self.prime_count = prime_count
        self.threshold = len(names) // 2
        self.scheme = shamir.FieldScheme(prime_count, self.threshold)
        self._seed_indices = count()
        self.lagrange_coefficient = np.zeros((prime_count, 1), np.uint64)
        if network.me in names:
            points = tuple(range(1, len(names) + 1))
            coefficients = shamir.compute_lagrange_coefficients(points, 0)
            self.lagrange_coefficient = coefficients[self.names.index(network.me), :prime_count]

    def share_constant(self, values: Ints) -> SecretArray:
        """Return the public integers `values` as a SecretArray of degree 0, sending nothing."""
        residues = field.encode_integers(values.ravel(), self.prime_count)
        return SecretArray(self, residues.reshape(self.prime_count, *values.shape), 0)

    def concatenate_arrays(self, arrays: Sequence[SecretArray]) -> SecretArray:
        """Flatten each of `arrays` and concatenate them into one secret vector."""
        flat_shares = [
            array._reduce_residues()._to_words().reshape(self.prime_count, -1) for array in arrays
        ]
        shares = np.concatenate(flat_shares, axis=1)
        return SecretArray(self, shares, max(array.degree for array in arrays))

    def stack_arrays(self, arrays: Sequence[SecretArray]) -> SecretArray:
        """Stack secret `arrays` of equal shape along a new axis 1."""
        shares = np.stack([array._reduce_residues()._to_words() for array in arrays], axis=2)
        return SecretArray(self, shares, max(array.degree for array in arrays))

    async def share_inputs(
        self, local_values: Ints | Words, dealers: Collection[str], shape: Shape
    ) -> list[SecretArray]:
        """Secret-share one array of `shape` from each of `dealers`, and return them in that order.

        `local_values` is this party's input, and is ignored unless it is a dealer. It holds either
        integers of magnitude below 2³², or uint64 residues with a leading axis of primes.
        """
        distributor = self._create_distributor()
        value_count = prod(shape)
        is_holder = self.network.me in self.names
        has_prime_axis = local_values.dtype == np.uint64
        flat_values = (
            local_values.reshape(-1, value_count) if has_prime_axis else local_values.ravel()
        )
        steps: list[Any] = []
        if is_holder:
            steps += [distributor.receive_share(dealer, value_count) for dealer in dealers]
        if self.network.me in dealers:
            steps.append(distributor.send_shares(flat_values))
        results: list[Words] = await gather_or_cancel(*steps)
        if is_holder:
            shares = results[: len(dealers)]
        else:
            shares = [np.zeros((self.prime_count, value_count), np.uint64)] * len(dealers)
        return [SecretArray(self, share.reshape(-1, *shape), self.threshold) for share in shares]

    async def share_sum(
        self, local_values: Ints | Words, dealers: Collection[str] = (), shape: Shape = ()
    ) -> SecretArray:
        """Secret-share one array from each of `dealers`, and return their secret sum.

        The arguments are as for `share_inputs`. By default every party is a dealer, and `shape` is
        that of `local_values`.
        """
        first, *rest = await self.share_inputs(
            local_values, dealers or self.network.parties, shape or local_values.shape
        )
        return sum(rest, first)

    async def share_random(self, shape: Shape) -> SecretArray:
        """Return a secret array of `shape` with uniformly random values that no t parties know."""
        residues = self.scheme.sample_uniform(AesCtrPrg.from_random_key(), prod(shape))
        return await self.share_sum(residues, self.names[: self.threshold + 1], shape)

    async def share_columns(
        self,
        local_batches: Iterable[Ints],
        column_counts: Mapping[str, int],
        batch_lengths: Sequence[int],
        on_batch: Callable[[SecretArray], None],
    ) -> None:
        """Secret-share all dealers' columns, one batch of rows at a time.

        At each holder, `on_batch` is called with each batch as a secret (total columns, rows)
        matrix. The other arguments are as for `ShareDistributor.distribute_batches`.
        """

        def stack_shares(shares: list[Words]) -> None:
            """Stack all dealers' `shares` of one batch, and pass the result to `on_batch`."""
            stacked = shamir.stack_as_floats(shares, column_counts.values())
            on_batch(SecretArray(self, stacked, self.threshold))

        await self._create_distributor().distribute_batches(
            local_batches, column_counts, batch_lengths, stack_shares
        )

    def _create_distributor(self) -> ShareDistributor:
        """Return a ShareDistributor with a seed index that no earlier one has used."""
        return ShareDistributor(self.network, self.names, self.scheme, next(self._seed_indices))
