"""Multi-party private set intersection, after Chandran et al. (2021).

The leader queries each of its IDs at every other site through an OPPRF, in which that site programs
a random tag for each bin. The leader's outputs minus the sites' tags sum to zero only for an ID
that all sites have. Nobody learns anything about any other ID.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl

from suel.arrays import Bools, Ints
from suel.errors import PeerError
from suel_proto.mpc import comparison, field
from suel_proto.mpc.field import Words
from suel_proto.mpc.network import Network
from suel_proto.mpc.prf import AesCtrPrg, AesPrf
from suel_proto.mpc.secret_array import CHUNK_LENGTH, ComputeParties, SecretArray
from suel_proto.psi import cuckoo
from suel_proto.psi.opprf import Opprf, assign_ids_to_bins
from suel_proto.tasks import gather_or_cancel

# The number of bins in the first batch of the test of the intersection's size.
FIRST_BATCH_BINS = 4096
HASH_BYTES = 16


async def compute_intersection(
    compute_parties: ComputeParties,
    salt: bytes,
    ids: Words,
    max_id_counts: Mapping[str, int],
    min_size: int,
) -> Bools | None:
    """Find which of this party's IDs every site has, without revealing any other ID.

    Args:
        compute_parties: The holders that test the tags on shares.
        salt: The seed of all public hash functions.
        ids: This party's (n, 2) ID hashes.
        max_id_counts: A public upper bound on each site's number of IDs. The first site leads.
        min_size: The smallest intersection that may be revealed.

    Returns:
        An (n,) mask of the common IDs, or None if there are fewer than `min_size`. In that case the
        parties learn nothing else.
    """
    network = compute_parties.network
    leader = next(iter(max_id_counts))
    id_indices, tags = await _exchange_tags(network, salt, ids, max_id_counts)
    bin_count = tags.shape[1]

    async def share_tag_differences(start: int, stop: int) -> SecretArray:
        """Return secret (3, bins) digits that are all zero for bins whose ID is common."""
        sign = 1 if network.me == leader else -1
        local_digits = field.split_digits(tags[:, start:stop]).sum(1) * sign
        return await compute_parties.share_sum(local_digits, max_id_counts)

    # Secret zero tests are expensive, and a few bins usually suffice to show that the intersection
    # is large enough. So count matches in growing batches, and stop as soon as there are enough.
    match_count = compute_parties.share_constant(np.zeros(1, np.int64))
    start = 0
    is_large_enough = not min_size
    while not is_large_enough:
        if start == bin_count or min_size > min(max_id_counts.values()):
            return None
        batch_bins = min(max(4 * start, FIRST_BATCH_BINS), CHUNK_LENGTH)
        stop = min(start + batch_bins, bin_count)
        combined = await comparison.combine_zero_tests(await share_tag_differences(start, stop))
        mismatches = await comparison.compute_nonzero_mask(combined)
        match_count = match_count + (stop - start) - mismatches.sum_last_axis()
        is_large_enough = await comparison.is_at_least(match_count, min_size)
        start = stop

    is_common = np.zeros(len(ids), bool)
    for start in range(0, bin_count, CHUNK_LENGTH):
        differences = await share_tag_differences(start, start + CHUNK_LENGTH)
        # Without a random factor, a leader that knew some sites' tags could test the sum for
        # membership at the remaining sites.
        differences *= await compute_parties.share_random(differences.shape)
        is_match = ~(await differences.reveal_values([leader])).any(0)
        if network.me == leader:
            chunk_indices = id_indices[start : start + CHUNK_LENGTH]
            is_common[chunk_indices[is_match & (chunk_indices >= 0)]] = True
    id_hashes = AesPrf(salt, "common")(ids)
    return await _announce_common_ids(network, id_hashes, is_common, max_id_counts)


async def _exchange_tags(
    network: Network, salt: bytes, ids: Words, max_id_counts: Mapping[str, int]
) -> tuple[Ints, Words]:
    """Run an OPPRF between the leader, which is first in `max_id_counts`, and each other site.

    Returns:
        At the leader, each bin's index into `ids` and its (other sites, bins) OPPRF outputs. At any
        other party, an empty array and its own (1, bins) random tags.
    """
    leader, *other_sites = max_id_counts
    opprfs = {
        site: Opprf(network, salt, max_id_counts[leader], max_id_counts[site], value_word_count=1)
        for site in other_sites
    }
    if network.me == leader:
        id_indices, binned_ids = await assign_ids_to_bins(salt, ids, max_id_counts[leader])
        outputs = await gather_or_cancel(
            *(opprfs[site].run_receiver(site, binned_ids) for site in other_sites)
        )
        return id_indices, np.array(outputs)[:, :, 0]
    bin_count = cuckoo.compute_bin_count(max_id_counts[leader])
    tags = AesCtrPrg.from_random_key().generate_words(bin_count)
    if network.me in other_sites:
        await opprfs[network.me].run_sender(leader, ids, lambda _, bins: tags[bins, np.newaxis])
    return np.empty(0, np.int64), tags[np.newaxis]


async def _announce_common_ids(
    network: Network, id_hashes: Words, is_common: Bools, max_id_counts: Mapping[str, int]
) -> Bools:
    """Send the hashes of the common IDs from the leader to the other sites.

    Args:
        network: The local party's connection.
        id_hashes: This party's (n, 2) salted ID hashes.
        is_common: At the leader, the (n,) mask of common IDs.
        max_id_counts: Its keys are the sites, with the leader first.

    Returns:
        The (n,) mask of this party's common IDs.

    Raises:
        PeerError: If the leader announces an ID that this site does not have.
    """
    leader, *other_sites = max_id_counts
    if network.me == leader:
        common_hashes = id_hashes[is_common]
        # Sort by hash, so that the order reveals nothing about the leader's table.
        message = common_hashes.take(np.argsort(common_hashes[:, 0]), axis=0).tobytes()
        await gather_or_cancel(*(network.send_message(site, message) for site in other_sites))
    elif network.me in other_sites:
        message = await network.receive_message(leader, id_hashes.nbytes)
        word_count = len(message) // HASH_BYTES * 2
        common_hashes = np.frombuffer(message, "<u8", word_count).reshape(-1, 2)
        announced = _to_uint128_series(common_hashes).implode()
        is_common = _to_uint128_series(id_hashes).is_in(announced).to_numpy()
        if is_common.sum() * HASH_BYTES != len(message):
            raise PeerError(f"{leader} named an ID as common that is not. Join again.")
    return is_common


def _to_uint128_series(blocks: Words) -> pl.Series:
    """Convert (n, 2) `blocks` of low and high words to a Series of n 128-bit integers."""
    low, high = (pl.Series(words).cast(pl.UInt128) for words in blocks.T)
    return high * pl.Series([1 << 64], dtype=pl.UInt128) + low
