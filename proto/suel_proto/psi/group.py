"""Diffie-Hellman and base oblivious transfer (OT), in libsodium's prime-order Ed25519 group."""

import secrets
from collections.abc import Iterable
from hashlib import sha256, sha512

from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from suel.errors import PeerError

POINT_BYTES = 32


def hash_to_point(data: bytes) -> bytes:
    """Hash `data` to a uniformly distributed, encoded point of the Ed25519 group."""
    digest = sha512(b"suel match 1\0" + data).digest()
    # One Elligator map covers only half of the group, so add the results of two.
    to_point = sodium.crypto_core_ed25519_from_uniform
    return sodium.crypto_core_ed25519_add(to_point(digest[:32]), to_point(digest[32:]))


class SecretScalar:
    """A random, single-use Diffie-Hellman secret.

    For secrets a and b, H(x)ᵃᵇ = H(y)ᵇᵃ exactly when x = y, and H(x)ᵃ reveals nothing about x.

    Attributes:
        public_point: The group's base point multiplied by the secret.
    """

    def __init__(self) -> None:
        """Generate a random scalar and its public point."""
        self._scalar = sodium.crypto_core_ed25519_scalar_reduce(secrets.token_bytes(64))
        self.public_point: bytes = sodium.crypto_scalarmult_ed25519_base_noclamp(self._scalar)

    def multiply_point(self, point: bytes) -> bytes:
        """Return `point` times the secret scalar, or raise PeerError if it is not in the group."""
        try:
            return sodium.crypto_scalarmult_ed25519_noclamp(self._scalar, point)
        except CryptoError:
            raise PeerError(
                "A party sent a point outside the group. Check that all run the same suel."
            ) from None


def compute_receiver_seeds(
    sender_point: bytes, choice_bits: Iterable[int]
) -> tuple[bytes, list[bytes]]:
    """Run the receiver's side of Chou and Orlandi's oblivious transfer, once for each choice bit.

    Args:
        sender_point: The `public_point` of the sender's scalar.
        choice_bits: Which of the sender's two seeds to obtain in each transfer.

    Returns:
        The reply to send, which is one point per transfer, and the chosen seed of each transfer.
    """
    reply_points = []
    seeds = []
    for bit in choice_bits:
        scalar = SecretScalar()
        shared_point = scalar.multiply_point(sender_point)
        # Compute both candidates, so that the running time does not depend on the bit.
        offset_point = sodium.crypto_core_ed25519_add(scalar.public_point, sender_point)
        reply_point = (scalar.public_point, offset_point)[bit]
        reply_points.append(reply_point)
        seeds.append(sha256(reply_point + shared_point).digest())
    return b"".join(reply_points), seeds


def compute_sender_seeds(scalar: SecretScalar, reply: bytes) -> tuple[list[bytes], list[bytes]]:
    """Run the sender's side of Chou and Orlandi's oblivious transfer, given the receiver's `reply`.

    `scalar` is the secret whose public point the receiver was sent. Returns each transfer's seed
    for the choice bit 0, and each transfer's seed for the choice bit 1.
    """
    offset = scalar.multiply_point(scalar.public_point)
    zero_seeds = []
    one_seeds = []
    for start in range(0, len(reply), POINT_BYTES):
        point = reply[start : start + POINT_BYTES]
        shared_if_zero = scalar.multiply_point(point)
        shared_if_one = sodium.crypto_core_ed25519_sub(shared_if_zero, offset)
        zero_seeds.append(sha256(point + shared_if_zero).digest())
        one_seeds.append(sha256(point + shared_if_one).digest())
    return zero_seeds, one_seeds
