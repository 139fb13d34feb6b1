"""The batched oblivious PRF (OPRF) of Kolesnikov, Kumaresan, Rosulek and Trieu (2016).

Each bin has its own pseudorandom function. The receiver learns its value at one ID. The sender can
evaluate it at any ID, but learns nothing. It is built on oblivious transfer (OT) extension, and
needs only 128 public-key transfers in total.

A bit matrix is stored as a (blocks, rows, 2) array of words, with 128 columns in each block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from suel.arrays import Ints
from suel_proto.mpc.field import Words
from suel_proto.mpc.network import Network, receive_exactly
from suel_proto.mpc.prf import AesCtrPrg, AesPrf
from suel_proto.psi import group

BLOCK_BITS = 128
BLOCK_BYTES = BLOCK_BITS // 8
# Blocks in an ID's codeword. Two 512-bit codewords are within Hamming distance 128 of each other
# with probability 2⁻¹⁰⁰.
CODE_BLOCKS = 4
CODE_BITS = CODE_BLOCKS * BLOCK_BITS
CODE_BYTES = CODE_BLOCKS * BLOCK_BYTES
# Bins are processed in multiples of this.
WORD_BITS = 64


class PrgBitMatrix:
    """An unbounded pseudorandom bit matrix, each column of which is the output of its own PRG."""

    def __init__(self, seeds: Sequence[bytes]) -> None:
        """Create one column for each of `seeds`, whose number must be a multiple of 128."""
        self._column_prgs = [AesCtrPrg(seed) for seed in seeds]

    def read_rows(self, row_count: int) -> Words:
        """Return the next `row_count` rows, a multiple of 64, as (blocks, row_count, 2) words."""
        words = np.array([prg.generate_words(row_count // WORD_BITS) for prg in self._column_prgs])
        # Transpose all 64 × 64 bit tiles at once, by Eklundh's algorithm.
        for shift in (32, 16, 8, 4, 2, 1):
            upper, lower = words.reshape(-1, 2, shift * words.shape[1]).swapaxes(0, 1)
            swapped = upper >> np.uint64(shift)
            swapped ^= lower
            swapped &= np.uint64((2**64 - 1) // (2**shift + 1))
            lower ^= swapped
            swapped <<= np.uint64(shift)
            upper ^= swapped
        return np.stack(list(words.reshape(-1, 2, row_count).swapaxes(0, 1)), axis=-1)


@dataclass(frozen=True)
class OtExtensionReceiver:
    """The party in OT extension that knows both seeds of each column.

    Attributes:
        zero_matrix: The matrix expanded from the seeds for the choice bit 0.
        one_matrix: The matrix expanded from the seeds for the choice bit 1.
    """

    zero_matrix: PrgBitMatrix
    one_matrix: PrgBitMatrix

    def mask_codewords(self, codewords: Words) -> tuple[Words, bytes]:
        """Mask (blocks, n, 2) `codewords` with the next n rows of both matrices.

        Returns the rows T of `zero_matrix`, and the message from which the sender obtains
        T ⊕ (codewords ∧ secret).
        """
        row_count = codewords.shape[1]
        local_rows = self.zero_matrix.read_rows(row_count)
        masked_rows = self.one_matrix.read_rows(row_count)
        masked_rows ^= local_rows
        masked_rows ^= codewords
        return local_rows, masked_rows.astype("<u8", copy=False).tobytes()


@dataclass(frozen=True)
class OtExtensionSender:
    """The party in OT extension that knows one seed of each column.

    Attributes:
        secret: The (blocks, 1, 2) choice bits, one for each column.
        chosen_matrix: The matrix expanded from the chosen seeds.
    """

    secret: Words
    chosen_matrix: PrgBitMatrix

    def unmask_rows(self, message: bytes) -> Words:
        """Return the (blocks, n, 2) rows T ⊕ (codewords ∧ secret), from a receiver's `message`."""
        masked_rows = np.frombuffer(message, "<u8").reshape(len(self.secret), -1, 2)
        rows = self.chosen_matrix.read_rows(masked_rows.shape[1])
        rows ^= _and_with_secret(masked_rows, self.secret)
        return rows


class BatchedOprf:
    """The OPRF's public parameters: its pseudorandom code and its output hash."""

    def __init__(self, salt: bytes) -> None:
        """Derive the code and the hash from `salt`, which both parties know."""
        self._code_prfs = [AesPrf(salt, f"code {index}") for index in range(CODE_BLOCKS)]
        self._hash_blocks = AesPrf(salt, "function").hash_blocks

    def evaluate_as_receiver(
        self, receiver: OtExtensionReceiver, ids: Words, first_bin: int
    ) -> tuple[Words, bytes]:
        """Evaluate the PRFs of n consecutive bins from `first_bin` on, each at one of (n, 2) `ids`.

        Returns the (n, 2) outputs, and the message for the sender.
        """
        rows, message = receiver.mask_codewords(self._compute_codewords(ids))
        return self._hash_rows(first_bin + np.arange(len(ids)), rows), message

    def evaluate_as_sender(
        self, sender: OtExtensionSender, message: bytes, ids: Words, bins: Ints, first_bin: int
    ) -> Words:
        """Return the (n, 2) outputs of the PRF of `bins[i]` at `ids[i]`, for each i.

        `message` is the receiver's, for a range of bins that starts at `first_bin` and includes all
        of `bins`.
        """
        rows = sender.unmask_rows(message).take(bins - first_bin, axis=1)
        rows ^= _and_with_secret(self._compute_codewords(ids), sender.secret)
        return self._hash_rows(bins, rows)

    def _compute_codewords(self, ids: Words) -> Words:
        """Return the (CODE_BLOCKS, n, 2) pseudorandom codewords of (n, 2) `ids`."""
        return np.array([prf(ids) for prf in self._code_prfs])

    def _hash_rows(self, bins: Ints, rows: Words) -> Words:
        """Hash each of (blocks, n, 2) `rows` with its index in `bins`, to (n, 2) PRF outputs."""
        bin_blocks = np.repeat(bins.astype(np.uint64), 2).reshape(-1, 2)
        return self._hash_blocks(bin_blocks, rows)


async def set_up_receiver(network: Network, peer: str) -> OtExtensionReceiver:
    """Run the OPRF receiver's side of the setup with `peer`, and return its OT extension state.

    The 512 seed pairs are extended from 128 base transfers (Ishai, Kilian, Nissim and Petrank,
    2003). In that first extension the two parties' roles are reversed.
    """
    secret = _generate_secret(1)
    sender_point = await receive_exactly(network, peer, group.POINT_BYTES)
    reply, seeds = group.compute_receiver_seeds(sender_point, _unpack_bits(secret).tolist())
    await network.send_message(peer, reply)
    message = await receive_exactly(network, peer, BLOCK_BYTES * CODE_BITS)
    rows = OtExtensionSender(secret, PrgBitMatrix(seeds)).unmask_rows(message)
    return OtExtensionReceiver(_seed_matrix_from_rows(rows), _seed_matrix_from_rows(rows ^ secret))


async def set_up_sender(network: Network, peer: str) -> OtExtensionSender:
    """Run the OPRF sender's side of the setup with `peer`, and return its OT extension state."""
    secret = _generate_secret(CODE_BLOCKS)
    scalar = group.SecretScalar()
    await network.send_message(peer, scalar.public_point)
    reply = await receive_exactly(network, peer, group.POINT_BYTES * BLOCK_BITS)
    zero_seeds, one_seeds = group.compute_sender_seeds(scalar, reply)
    # The repetition code: negation turns each choice bit into a word of all zeros or all ones.
    codewords = np.repeat(-_unpack_bits(secret), 2).reshape(1, -1, 2)
    extension = OtExtensionReceiver(PrgBitMatrix(zero_seeds), PrgBitMatrix(one_seeds))
    rows, message = extension.mask_codewords(codewords)
    await network.send_message(peer, message)
    return OtExtensionSender(secret, _seed_matrix_from_rows(rows))


def _generate_secret(block_count: int) -> Words:
    """Return 128 · `block_count` random choice bits, as (block_count, 1, 2) words."""
    return AesCtrPrg.from_random_key().generate_words(2 * block_count).reshape(block_count, 1, 2)


def _unpack_bits(words: Words) -> Words:
    """Return the bits of `words` as a flat array of 0 and 1, least significant first."""
    return np.unpackbits(words.view(np.uint8), bitorder="little").astype(np.uint64)


def _and_with_secret(rows: Words, secret: Words) -> Words:
    """Return the bitwise AND of each of (blocks, n, 2) `rows` with the (blocks, 1, 2) `secret`."""
    # Tiling is faster, because NumPy broadcasts slowly when the last axis has length 2.
    return rows & np.tile(secret, (1, rows.shape[1], 1))


def _seed_matrix_from_rows(rows: Words) -> PrgBitMatrix:
    """Return a matrix with one column for each of (1, n, 2) `rows`, seeded by that row's hash."""
    blocks = rows[0].astype("<u8")
    seeds = [
        sha256(index.to_bytes(2) + block.tobytes()).digest() for index, block in enumerate(blocks)
    ]
    return PrgBitMatrix(seeds)
