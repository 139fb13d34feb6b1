"""Messages and secure sums among all parties, for one declared protocol step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import count
from operator import add
from typing import override

import numpy as np

from suel.arrays import Floats, Ints
from suel.errors import RefusedError
from suel_proto.crypto.keys import PairwiseKeys
from suel_proto.mpc import field
from suel_proto.mpc.field import Words
from suel_proto.mpc.prf import AesCtrPrg
from suel_proto.mpc.ring import RingArray, RingScheme
from suel_proto.tasks import gather_or_cancel
from suel_proto.transport import messages
from suel_proto.transport.link import Link
from suel_proto.transport.messages import MAX_PAYLOAD_BYTES

# Combines the result so far with the next party's payload.
type Reducer = Callable[[bytes, bytes], bytes]
# The number of integers in one round of a secure sum. Longer arrays take several rounds.
SUM_CHUNK_SIZE = 1 << 18


class Channel(ABC):
    """Define the communication of one protocol step. Only `EgressGuard` creates a channel.

    Every party must call the collective operations, `all_*` and `secure_sum*`, in the same order.

    Attributes:
        me: This party's name.
        parties: All parties' names, in protocol order.
        window: The number of bytes that may be in flight to one peer.
    """

    def __init__(self, me: str, parties: tuple[str, ...], window: int) -> None:
        """Store the attributes of the same names."""
        self.me = me
        self.parties = parties
        self.window = window

    @abstractmethod
    async def send_message(self, peer: str, payload: bytes | memoryview) -> None:
        """Send `payload` to `peer`, which is a party or the coordinator."""

    @abstractmethod
    async def receive_message(self, peer: str, limit: int = MAX_PAYLOAD_BYTES) -> bytes:
        """Return the next payload from `peer`, which may have at most `limit` bytes."""

    @abstractmethod
    def derive_prg(self, purpose: int, sender: str, receiver: str) -> AesCtrPrg:
        """Return the random generator numbered `purpose` that `sender` and `receiver` share."""

    @abstractmethod
    async def all_reduce(
        self,
        payload: bytes,
        reducer: Reducer,
        recipients: Sequence[str] = (),
        limit: int = MAX_PAYLOAD_BYTES,
    ) -> bytes:
        """Combine every party's `payload` with `reducer`, in party order, and return the result.

        If `recipients` is given, other parties get empty bytes. `limit` is the maximum size of a
        received payload in bytes.
        """

    @abstractmethod
    async def secure_sum_residues(self, residues: Words, recipients: Sequence[str] = ()) -> Words:
        """Return the modular sum of all parties' (primes, n) `residues`, revealing no summand.

        If `recipients` is given, other parties get zeros.
        """

    @abstractmethod
    async def secure_sum_ring(self, values: RingArray) -> RingArray:
        """Return the sum of all parties' `values` modulo 2³², revealing no summand."""

    async def all_gather(self, payload: bytes) -> dict[str, bytes]:
        """Send `payload` to all parties, and return every party's payload by its name."""
        # Concatenated bundles form a bundle.
        bundle = await self.all_reduce(messages.encode_bundle(payload), add)
        payloads = messages.decode_bundle(bundle, len(self.parties))
        return dict(zip(self.parties, payloads, strict=True))

    async def secure_sum(
        self, values: Ints, recipients: Sequence[str] = (), prime_count: int = 3
    ) -> Ints:
        """Return the elementwise sum of all parties' integer `values`, revealing no summand.

        The sum is computed modulo `prime_count` primes. If `recipients` is given, other parties
        get zeros.
        """
        chunks = np.split(values.ravel(), range(SUM_CHUNK_SIZE, values.size, SUM_CHUNK_SIZE))
        totals = [
            await self.secure_sum_residues(field.encode_integers(chunk, prime_count), recipients)
            for chunk in chunks
        ]
        decoded_totals = [field.decode_integers(total) for total in totals]
        return np.concatenate(decoded_totals).reshape(values.shape)

    async def secure_sum_floats(self, values: Floats) -> Floats:
        """Return the elementwise sum of all parties' float `values`, revealing no summand.

        The values may have any magnitude. The sum is exact until it is rounded once, at the end.
        """
        total = await self.secure_sum_residues(field.encode_floats(values.ravel()))
        return field.decode_floats(total).reshape(values.shape)


class NetworkChannel(Channel):
    """Communicate with the other parties over an encrypted link."""

    def __init__(
        self,
        link: Link,
        keys: PairwiseKeys,
        parties: tuple[str, ...],
        collusion_threshold: int,
        step: str,
    ) -> None:
        """Create the channel labelled `step`, which must be unique, since keys derive from it."""
        super().__init__(keys.me, parties, link.window)
        self.step = step
        self._link = link
        self._keys = keys
        self._collusion_threshold = collusion_threshold
        self._sum_counter = count(1)

    @override
    async def send_message(self, peer: str, payload: bytes | memoryview) -> None:
        """Send `payload` to `peer` under this channel's step label."""
        await self._link.send_message(peer, self.step, payload)

    @override
    async def receive_message(self, peer: str, limit: int = MAX_PAYLOAD_BYTES) -> bytes:
        """Wait for this step's next payload from `peer`, of at most `limit` bytes."""
        return await self._link.receive_message(peer, self.step, limit)

    @override
    def derive_prg(self, purpose: int, sender: str, receiver: str) -> AesCtrPrg:
        """Return a generator keyed by this step, `purpose`, and the two parties' shared secret."""
        return self._keys.derive_prg(f"{self.step}, seed {purpose}", sender, receiver)

    @override
    async def all_reduce(
        self,
        payload: bytes,
        reducer: Reducer,
        recipients: Sequence[str] = (),
        limit: int = MAX_PAYLOAD_BYTES,
    ) -> bytes:
        """Combine all parties' payloads at t + 1 parties, and return the result to `recipients`.

        The first t + 1 recipients each apply `reducer`, and the other recipients compare their
        results. So the coordinator and t parties cannot forge a result, and the traffic among n
        parties grows as t·n, not as n².

        Raises:
            RefusedError: The reducing parties reported different results.
        """
        recipients = recipients or self.parties
        reducing_parties = recipients[: self._collusion_threshold + 1]
        verifying_parties = recipients[self._collusion_threshold + 1 :]
        payload_step = f"{self.step}, part"
        result_step = f"{self.step}, result"

        async def reduce_payloads() -> bytes:
            """Return all payloads combined, or empty bytes if this party does not reduce."""
            total = None
            for party in self.parties if self.me in reducing_parties else ():
                if party == self.me:
                    operand = payload
                else:
                    operand = await self._link.receive_message(party, payload_step, limit)
                total = operand if total is None else reducer(total, operand)
            return total or b""

        async def multicast_payload(parties: Sequence[str], step: str, data: bytes) -> bytes:
            """Send `data` under `step` to the other `parties`, and return empty bytes."""
            peers = (party for party in parties if party != self.me)
            await gather_or_cancel(*(self._link.send_message(peer, step, data) for peer in peers))
            return b""

        result, _ = await gather_or_cancel(
            reduce_payloads(), multicast_payload(reducing_parties, payload_step, payload)
        )
        if self.me in reducing_parties:
            await multicast_payload(verifying_parties, result_step, result)
        elif self.me in verifying_parties:
            result, *other_results = await gather_or_cancel(
                *(self._link.receive_message(peer, result_step, limit) for peer in reducing_parties)
            )
            if any(other_result != result for other_result in other_results):
                raise RefusedError(
                    f"{' and '.join(reducing_parties)} reported different totals. Have them "
                    "checked."
                )
        return result

    @override
    async def secure_sum_residues(self, residues: Words, recipients: Sequence[str] = ()) -> Words:
        """Return the sum of all parties' `residues`, sent under pairwise masks that cancel."""
        shape = residues.shape

        def add_payloads(first: bytes, second: bytes) -> bytes:
            """Return the serialized modular sum of two serialized arrays of residues."""
            total = field.from_bytes(first, shape) + field.from_bytes(second, shape)
            return bytes(field.to_bytes(field.reduce_in_place(total)))

        masked = self._keys.mask_residues(self._create_mask_label(), residues)
        payload = bytes(field.to_bytes(masked))
        total = await self.all_reduce(payload, add_payloads, recipients, len(payload))
        return field.from_bytes(total, shape) if total else np.zeros_like(residues)

    @override
    async def secure_sum_ring(self, values: RingArray) -> RingArray:
        """Return the sum of all parties' 32-bit `values`, sent under pairwise masks that cancel."""
        ring = RingScheme(32, self._collusion_threshold)
        size = len(values)

        def add_payloads(first: bytes, second: bytes) -> bytes:
            """Return the serialized sum, modulo 2³², of two serialized arrays."""
            total = ring.from_bytes(first, size) + ring.from_bytes(second, size)
            return bytes(ring.to_bytes(total))

        for prg, is_added in self._keys.iter_mask_prgs(self._create_mask_label()):
            values = values + ring.sample_uniform(prg, size) * (1 if is_added else -1)
        payload = bytes(ring.to_bytes(values))
        total = await self.all_reduce(payload, add_payloads, limit=ring.count_bytes(size))
        return ring.from_bytes(total, size)

    def _create_mask_label(self) -> str:
        """Return a new key-derivation label, so that no two sums use the same masks."""
        return f"{self.step}, sum {next(self._sum_counter)}"


class DryRunChannel(Channel):
    """Send nothing, and simulate collective operations as if all parties had the same input."""

    def __init__(self, me: str, parties: tuple[str, ...]) -> None:
        """Create the channel of the party `me`, which simulates all `parties`."""
        super().__init__(me, parties, window=0)

    @override
    async def send_message(self, peer: str, payload: bytes | memoryview) -> None:
        """Raise RuntimeError, since a dry run has no connection to `peer`."""
        raise RuntimeError(f"A dry run cannot send a message to {peer=}.")

    @override
    async def receive_message(self, peer: str, limit: int = MAX_PAYLOAD_BYTES) -> bytes:
        """Raise RuntimeError, since a dry run has no connection to `peer`."""
        raise RuntimeError(f"A dry run cannot receive a message from {peer=}.")

    @override
    def derive_prg(self, purpose: int, sender: str, receiver: str) -> AesCtrPrg:
        """Raise RuntimeError, since a dry run has no pairwise keys."""
        raise RuntimeError(f"A dry run has no key for {sender=} and {receiver=}.")

    @override
    async def all_reduce(
        self,
        payload: bytes,
        reducer: Reducer,
        recipients: Sequence[str] = (),
        limit: int = MAX_PAYLOAD_BYTES,
    ) -> bytes:
        """Return one copy of `payload` for each party, combined with `reducer`."""
        return reduce(reducer, [payload] * len(self.parties))

    @override
    async def secure_sum_residues(self, residues: Words, recipients: Sequence[str] = ()) -> Words:
        """Return `residues` times the number of parties, modulo the primes."""
        return field.reduce_in_place(residues * np.uint64(len(self.parties)))

    @override
    async def secure_sum_ring(self, values: RingArray) -> RingArray:
        """Return `values` times the number of parties, modulo 2³²."""
        return values * len(self.parties)
