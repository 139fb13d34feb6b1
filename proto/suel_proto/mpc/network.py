"""The communication interface that the MPC and PSI protocols require."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from suel_proto.mpc.field import RandomSource, Words, check_size


class Network(Protocol):
    """Encrypted channels and pairwise seeds between all parties.

    Attributes:
        me: The local party's name.
        parties: All parties' names, in the same order at every party.
        window: The flow-control window, in bytes.
    """

    me: str
    parties: tuple[str, ...]
    window: int

    async def send_message(self, peer: str, payload: bytes | memoryview, /) -> None:
        """Send `payload` to `peer`."""

    async def receive_message(self, peer: str, max_bytes: int, /) -> bytes:
        """Return the next message from `peer`, or raise PeerError if it exceeds `max_bytes`."""

    def derive_prg(self, seed_index: int, sender: str, receiver: str, /) -> RandomSource:
        """Return the pseudorandom generator that `sender` and `receiver` share for `seed_index`."""

    async def secure_sum_residues(
        self, residues: Words, recipients: Sequence[str] = (), /
    ) -> Words:
        """Return the sum of all parties' (primes, n) `residues`, without revealing any summand.

        If `recipients` is not empty, all other parties get zeros.
        """

    async def secure_sum_ring(self, values: NDArray[np.int32], /) -> NDArray[np.int32]:
        """Return the sum modulo 2³² of all parties' `values`, without revealing any summand."""


async def receive_exactly(network: Network, peer: str, byte_count: int) -> bytes:
    """Return the next message from `peer`, or raise PeerError unless it has `byte_count` bytes."""
    return check_size(await network.receive_message(peer, byte_count), byte_count)
