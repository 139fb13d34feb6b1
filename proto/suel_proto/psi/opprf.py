"""An oblivious programmable PRF, or OPPRF (Pinkas, Schneider, Tkachenko and Yanai, 2019).

The receiver has one ID in each cuckoo bin. If the sender has the same ID, the receiver gets the
value that the sender programmed for that ID and bin, and otherwise a random one. Neither party can
tell which happened. An ID is represented by its 128-bit hash, as two words.
"""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from suel.arrays import Ints
from suel_proto.mpc.field import Words
from suel_proto.mpc.network import Network, receive_exactly
from suel_proto.mpc.prf import AesPrf
from suel_proto.psi import cuckoo, okvs, oprf
from suel_proto.psi.hashing import hash_to_indices
from suel_proto.tasks import gather_or_cancel

# This many bins fit in the CPU cache, together with the sender's keys for them.
BINS_PER_BATCH = 1 << 14


@dataclass(frozen=True)
class Opprf:
    """The public parameters of an OPPRF between two parties, and each party's side of it.

    Attributes:
        network: The local party's connection.
        salt: The seed of all public hash functions.
        max_receiver_ids: A public upper bound on the receiver's number of IDs.
        max_sender_ids: A public upper bound on the sender's number of IDs.
        value_word_count: The number of 64-bit words in a value, 1 or 2.
    """

    network: Network
    salt: bytes
    max_receiver_ids: int
    max_sender_ids: int
    value_word_count: int

    async def run_receiver(self, peer: str, binned_ids: Words) -> Words:
        """Query the sender `peer` at (bins, 2) `binned_ids`, and return the value for each bin.

        The result has shape (bins, value_word_count), and is random where `peer` lacks the ID.
        """
        receiver = await oprf.set_up_receiver(self.network, peer)
        batched_oprf = oprf.BatchedOprf(self.salt)
        pending_keys = asyncio.Queue[Words]()
        values = np.empty((len(binned_ids), self.value_word_count), np.uint64)

        async def send_queries() -> None:
            """Send the OPRF message for each batch of bins, and queue its outputs as OKVS keys."""
            for start, stop in self._iter_bin_ranges():
                keys, message = batched_oprf.evaluate_as_receiver(
                    receiver, binned_ids[start:stop], start
                )
                pending_keys.put_nowait(keys)
                await self.network.send_message(peer, message)

        async def receive_values() -> None:
            """Receive the OKVS for each batch of bins, and decode it into `values`."""
            for start, stop in self._iter_bin_ranges():
                table_bytes = 8 * self.value_word_count * self._compute_okvs_size(stop - start)
                store = await receive_exactly(self.network, peer, okvs.SEED_BYTES + table_bytes)
                keys = await pending_keys.get()
                padded_values = okvs.decode_okvs(store, keys, self.value_word_count)
                values[start:stop] = padded_values ^ self._derive_pads(keys)

        await gather_or_cancel(send_queries(), receive_values())
        return values

    async def run_sender(
        self, peer: str, ids: Words, get_values: Callable[[Ints, Ints], Words]
    ) -> None:
        """Answer the receiver `peer`, programming a value for each ID in each candidate bin.

        Args:
            peer: The receiver.
            ids: The sender's (n, 2) ID hashes.
            get_values: Given k indices into `ids` and a bin for each, returns the
                (k, value_word_count) values to program.
        """
        sender = await oprf.set_up_sender(self.network, peer)
        batched_oprf = oprf.BatchedOprf(self.salt)
        bin_ranges = list(self._iter_bin_ranges())
        bins_per_batch = bin_ranges[0][1]

        # Group the (ID, candidate bin) pairs by batch. A narrow dtype makes the sort a radix sort.
        candidate_bins = _compute_candidate_bins(self.salt, ids, self.max_receiver_ids).ravel()
        batch_dtype = np.min_scalar_type(len(bin_ranges))
        batch_indices = (candidate_bins // bins_per_batch).astype(batch_dtype)
        order = await asyncio.to_thread(np.argsort, batch_indices, kind="stable")
        batch_ends = np.bincount(batch_indices, minlength=len(bin_ranges)).cumsum()
        pairs_by_batch = np.split(order, batch_ends[:-1])

        for (start, stop), pair_indices in zip(bin_ranges, pairs_by_batch, strict=True):
            message = await receive_exactly(self.network, peer, oprf.CODE_BYTES * (stop - start))
            id_indices = pair_indices % max(len(ids), 1)
            bins = candidate_bins[pair_indices]
            keys = batched_oprf.evaluate_as_sender(
                sender, message, ids.take(id_indices, axis=0), bins, start
            )
            padded_values = get_values(id_indices, bins) ^ self._derive_pads(keys)
            store = okvs.encode_okvs(keys, padded_values, self._compute_okvs_size(stop - start))
            await self.network.send_message(peer, store)

    def _iter_bin_ranges(self) -> Iterator[tuple[int, int]]:
        """Return the (start, stop) range of the receiver's bins in each batch.

        Batches are smaller when the sender has more IDs than the receiver, to bound an OKVS's size.
        """
        bin_count = cuckoo.compute_bin_count(self.max_receiver_ids)
        sender_bin_count = cuckoo.compute_bin_count(self.max_sender_ids)
        step = BINS_PER_BATCH * min(bin_count, sender_bin_count) // sender_bin_count
        step = max(step // oprf.WORD_BITS, 1) * oprf.WORD_BITS
        return ((start, min(start + step, bin_count)) for start in range(0, bin_count, step))

    def _compute_okvs_size(self, batch_bin_count: int) -> int:
        """Return the number of OKVS cells for the sender's keys in `batch_bin_count` bins."""
        total_key_count = cuckoo.BINS_PER_ITEM * self.max_sender_ids
        bin_count = cuckoo.compute_bin_count(self.max_receiver_ids)
        return okvs.compute_cell_count(total_key_count * batch_bin_count / bin_count)

    def _derive_pads(self, keys: Words) -> Words:
        """Return the (n, value_word_count) one-time pads for the values of (n, 2) OPRF `keys`."""
        return AesPrf(self.salt, "pads")(keys)[:, : self.value_word_count]


async def assign_ids_to_bins(salt: bytes, ids: Words, max_id_count: int) -> tuple[Ints, Words]:
    """Insert the receiver's (n, 2) `ids` into a cuckoo table sized for `max_id_count` IDs.

    Returns each bin's index into `ids` (-1 if empty), and its ID hash (zeros if empty).
    """
    candidate_bins = _compute_candidate_bins(salt, ids, max_id_count)
    bin_count = cuckoo.compute_bin_count(max_id_count)
    id_indices = await asyncio.to_thread(cuckoo.build_cuckoo_table, candidate_bins, bin_count)
    # The index -1 selects the appended row of zeros.
    padded_ids = np.vstack([ids, np.zeros((1, 2), np.uint64)])
    return id_indices, padded_ids.take(id_indices, axis=0)


def _compute_candidate_bins(salt: bytes, ids: Words, max_id_count: int) -> Ints:
    """Return the (BINS_PER_ITEM, n) candidate bins of `ids`, in a table for `max_id_count` IDs."""
    bin_count = cuckoo.compute_bin_count(max_id_count)
    return hash_to_indices(AesPrf(salt, "bins")(ids), cuckoo.BINS_PER_ITEM, bin_count)
