"""Private set union: one row for each ID that any site has.

A site learns the row indices of its own IDs, and nothing else. First `compute_pseudonyms` gives
each ID an unguessable pseudonym, which is the same at every site that has the ID. Then
`assign_row_indices` builds a minimal perfect hash of all sites' pseudonyms.

A digit is a residue modulo `PRIME`.
"""

from collections.abc import Callable, Mapping

import numpy as np

from suel.arrays import Bools, Ints
from suel.errors import PeerError
from suel_proto.mpc import comparison, field
from suel_proto.mpc.comparison import PRIME
from suel_proto.mpc.field import Words
from suel_proto.mpc.prf import AesCtrPrg, AesPrf
from suel_proto.mpc.secret_array import CHUNK_LENGTH, ComputeParties, SecretArray
from suel_proto.psi import cuckoo
from suel_proto.psi.hashing import OVERFLOW_MESSAGE, hash_to_indices
from suel_proto.psi.opprf import Opprf, assign_ids_to_bins
from suel_proto.tasks import gather_or_cancel

# Digits in the tag that detects a match.
TAG_DIGITS = 3
# Digits in the secret from which an ID's pseudonym is derived.
SECRET_DIGITS = 2
# Each round of the perfect hash has this many slots for each collision in the previous round.
SLOTS_PER_COLLISION = 5
# Extra slots in each round, which reduce the number of rounds.
SPARE_SLOTS = 2_000
MAX_ROUNDS = 100

# Called with the fraction of the work completed.
type ProgressCallback = Callable[[float], None]


async def compute_pseudonyms(
    compute_parties: ComputeParties,
    salt: bytes,
    ids: Words,
    max_id_counts: Mapping[str, int],
    on_progress: ProgressCallback,
) -> Words:
    """Return (n, 2) unguessable pseudonyms for `ids`, which agree between sites with the same ID.

    Each site in turn inherits an ID's secret from the earlier sites, or gets a new one if none of
    them has the ID. It cannot tell which happened. The pseudonym hashes the ID with its secret.

    Args:
        compute_parties: The holders that select the secrets on shares.
        salt: The seed of all public hash functions.
        ids: This party's (n, 2) ID hashes.
        max_id_counts: A public upper bound on each site's number of IDs.
        on_progress: Called with the fraction of the work completed.
    """
    # The cost is proportional to the later sites' bins, so the largest sites go first.
    sites = sorted(max_id_counts, key=lambda site: -max_id_counts[site])
    random_words = AesCtrPrg.from_random_key().generate_words(len(ids))
    secrets = field.split_digits(random_words)[:SECRET_DIGITS]
    for site_index, receiver in enumerate(sites[1:], 1):
        on_progress(site_index * (site_index - 1) / len(sites) / (len(sites) - 1))
        senders = {site: max_id_counts[site] for site in sites[:site_index]}
        await _inherit_secrets(
            compute_parties, salt, ids, secrets, senders, receiver, max_id_counts[receiver]
        )
    hash_inputs = np.array([ids, secrets.T], np.uint64)
    return AesPrf(salt, "pseudonyms").hash_blocks(np.zeros_like(ids), hash_inputs)


async def _inherit_secrets(
    compute_parties: ComputeParties,
    salt: bytes,
    ids: Words,
    secrets: Ints,
    senders: Mapping[str, int],
    receiver: str,
    max_receiver_ids: int,
) -> None:
    """Overwrite each of the receiver's `secrets` with a sender's for that ID, or a random one.

    Each sender programs an OPPRF value of two words: the bin's tag, and the ID's secret under the
    bin's mask. The holders compare the tags and remove the masks on shares.

    Args:
        compute_parties: The holders.
        salt: The seed of all public hash functions.
        ids: This party's (n, 2) ID hashes.
        secrets: This party's (SECRET_DIGITS, n) secrets, modified in place at the receiver.
        senders: The earlier sites, each with the upper bound on its number of IDs.
        receiver: The site that inherits.
        max_receiver_ids: The upper bound on the receiver's number of IDs.
    """
    network = compute_parties.network
    bin_count = cuckoo.compute_bin_count(max_receiver_ids)
    opprfs = {
        sender: Opprf(network, salt, max_receiver_ids, max_sender_ids, value_word_count=2)
        for sender, max_sender_ids in senders.items()
    }
    # (bins, 2) arrays: a sender's own tags and masks, or the receiver's outputs from each sender.
    bin_values = [AesCtrPrg.from_random_key().generate_words(2 * bin_count).reshape(bin_count, 2)]
    if network.me == receiver:
        id_indices, binned_ids = await assign_ids_to_bins(salt, ids, max_receiver_ids)
        bin_values = await gather_or_cancel(
            *(opprfs[sender].run_receiver(sender, binned_ids) for sender in senders)
        )
    elif network.me in senders:
        tags_and_masks = bin_values[0]
        secrets_by_id = np.ascontiguousarray(secrets.T)

        def get_values(indices: Ints, bins: Ints) -> Words:
            """Return the tag of each of `bins`, with the masked secret of the ID at `indices`."""
            return _mask_secrets(tags_and_masks.take(bins, 0), secrets_by_id.take(indices, 0).T)

        await opprfs[network.me].run_sender(receiver, ids, get_values)

    step = max(CHUNK_LENGTH // len(senders), 1024)
    for start in range(0, bin_count, step):
        chunk = slice(start, start + step)
        tags, masks = np.array([values[chunk] for values in bin_values]).transpose(2, 0, 1)
        digits = np.concatenate(
            [field.split_digits(tags), field.split_digits(masks)[:SECRET_DIGITS]]
        )
        output_shape = len(digits), len(senders), tags.shape[1]
        (outputs,) = await compute_parties.share_inputs(digits, [receiver], output_shape)
        sender_digits = await compute_parties.share_inputs(
            digits[:, 0], senders, digits[:, 0].shape
        )
        differences = outputs - compute_parties.stack_arrays(sender_digits)
        selected = await _select_matching_secret(differences)
        new_secrets = await selected.reveal_values([receiver]) % PRIME
        if network.me == receiver:
            is_occupied = id_indices[chunk] >= 0
            secrets[:, id_indices[chunk][is_occupied]] = new_secrets[:, is_occupied]


def _mask_secrets(values: Words, secrets: Ints) -> Words:
    """Add (SECRET_DIGITS, n) `secrets` to the lowest digits of the masks in `values[:, 1]`.

    `values` has shape (n, 2), and is modified in place and returned. Each result stays as uniformly
    distributed as the OPPRF's output for an ID that the sender lacks.
    """
    mask_digits = field.split_digits(values[:, 1])[:SECRET_DIGITS]
    low_digit, high_digit = ((mask_digits + secrets) % PRIME).view(np.uint64)
    # The modulus keeps the reassembled word below 2⁶⁴.
    upper_digits = values[:, 1] // PRIME**2 % (2**64 // PRIME**2)
    values[:, 1] = (upper_digits * PRIME + high_digit) * PRIME + low_digit
    return values


async def _select_matching_secret(differences: SecretArray) -> SecretArray:
    """Select, for each bin, the secret of a sender whose tag matches, or else a random secret.

    `differences` has shape (TAG_DIGITS + SECRET_DIGITS, senders, bins): tag differences, which are
    zero for a match, followed by candidate secrets. The result has shape (SECRET_DIGITS, bins).
    """
    candidates = differences[TAG_DIGITS:]
    tag_differences = await comparison.combine_zero_tests(differences[:TAG_DIGITS])
    # The first sender's candidate is randomized unless its tag matches.
    random_factors = await differences.compute_parties.share_random(candidates[:, 0].shape)
    selected = candidates[:, 0] + random_factors * tag_differences[0]
    sender_count = tag_differences.shape[0]
    if sender_count > 1:
        mismatches = await comparison.compute_nonzero_mask(tag_differences[1:])
        for index in range(1, sender_count):
            # Keep `selected` where this sender's tag does not match, and else take its candidate.
            candidate = candidates[:, index]
            previous = await selected.reduce_degree()
            selected = candidate + (previous - candidate) * mismatches[index - 1]
    return selected


async def assign_row_indices(
    compute_parties: ComputeParties,
    salt: bytes,
    pseudonyms: Words,
    padding_count: int,
    slot_count: int,
    on_progress: ProgressCallback,
) -> tuple[Ints, int]:
    """Give each distinct pseudonym of all parties its own row, by a minimal perfect hash.

    In each round, the parties hash their unassigned pseudonyms to slots, and a slot with exactly
    one distinct pseudonym becomes a row (Limasset et al., 2017). The revealed pattern of slots
    depends only on the total number of pseudonyms.

    Args:
        compute_parties: The holders that test the slots on shares.
        salt: The seed of all public hash functions.
        pseudonyms: This party's (n, 2) pseudonyms.
        padding_count: The number of dummy rows that this party adds.
        slot_count: The number of slots in the first round.
        on_progress: Called with the fraction of the work completed.

    Returns:
        The (n,) row index of each of `pseudonyms`, and the total number of rows including padding.
    """
    pseudonym_count = len(pseudonyms)
    padding = AesCtrPrg.from_random_key().generate_words(2 * padding_count).reshape(-1, 2)
    pseudonyms = np.vstack([pseudonyms, padding])
    row_indices = np.full(len(pseudonyms), -1)
    row_count = 0
    initial_slot_count = slot_count
    for round_index in range(MAX_ROUNDS):
        on_progress(1 - slot_count / max(initial_slot_count, slot_count))
        unassigned = np.flatnonzero(row_indices < 0)
        keys = pseudonyms.take(unassigned, axis=0)
        (slots,) = hash_to_indices(AesPrf(salt, f"slots {round_index}")(keys), 1, slot_count)
        local_counts = np.bincount(slots, minlength=slot_count)
        is_occupied = await _find_occupied_slots(compute_parties, local_counts)
        if not is_occupied.any():
            break
        # Renumber the occupied slots consecutively. If a slot's random factor was 0, it appears
        # empty, and its pseudonyms wait for the next round.
        slots = np.where(is_occupied, is_occupied.cumsum() - 1, -1)[slots]
        active = np.flatnonzero(slots >= 0)
        tags = AesPrf(salt, f"tags {round_index}")(keys.take(active, axis=0))[:, 0]
        is_singleton = await _find_singleton_slots(
            compute_parties, slots[active], tags, int(is_occupied.sum())
        )
        assigned = active[is_singleton[slots[active]]]
        row_indices[unassigned[assigned]] = row_count + is_singleton.cumsum()[slots[assigned]] - 1
        row_count += int(is_singleton.sum())
        slot_count = SLOTS_PER_COLLISION * int((~is_singleton).sum()) + SPARE_SLOTS
    if (row_indices < 0).any():
        raise PeerError(OVERFLOW_MESSAGE)
    return row_indices[:pseudonym_count], row_count


async def _find_occupied_slots(compute_parties: ComputeParties, local_counts: Ints) -> Bools:
    """Return a mask of the slots in which any party's (slots,) `local_counts` is nonzero.

    Each total is multiplied by a secret random factor before it is revealed, to hide its size.
    """
    step = 4 * CHUNK_LENGTH
    masks = []
    for counts in np.split(local_counts, range(step, len(local_counts), step)):
        totals = await compute_parties.share_sum(counts)
        blinded = totals * await compute_parties.share_random(counts.shape)
        masks.append(await blinded.reveal_values() != 0)
    return np.concatenate(masks)


async def _find_singleton_slots(
    compute_parties: ComputeParties, slots: Ints, tags: Words, slot_count: int
) -> Bools:
    """Return a (`slot_count`,) mask of the slots in which all parties' tags are equal.

    `slots` and `tags` hold the slot and the 64-bit tag of each of this party's pseudonyms. The n
    tags in a slot count as equal if n Σx² − (Σx)² is zero for each of their three digits x.
    """
    order = np.argsort(slots)
    slots = slots[order]
    tags = tags[order]
    masks = [np.empty(0, bool)]
    for start in range(0, slot_count, CHUNK_LENGTH):
        chunk_length = min(CHUNK_LENGTH, slot_count - start)
        in_chunk = slice(*slots.searchsorted([start, start + CHUNK_LENGTH]))
        digits = field.split_digits(tags[in_chunk])
        # Seven sums for each slot: n, then Σx of the three digits, then their Σx².
        summands = [np.ones(digits.shape[1]), *digits, *(digits * digits % PRIME)]
        local_sums = np.array(
            [np.bincount(slots[in_chunk] - start, summand, chunk_length) for summand in summands],
            np.int64,
        )
        sums = await compute_parties.share_sum(local_sums % PRIME)
        variance = await (sums[4:] * sums[0] - sums[1:4] * sums[1:4]).reduce_degree()
        blinded = variance * await compute_parties.share_random(variance.shape)
        masks.append(np.count_nonzero(await blinded.reveal_values(), axis=0) == 0)
    return np.concatenate(masks)
