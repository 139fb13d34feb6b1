"""Cuckoo hashing, vectorized so that each round inserts all unassigned items at once."""

import numpy as np

from suel.arrays import Ints
from suel.errors import PeerError
from suel_proto.psi.hashing import OVERFLOW_MESSAGE

# The number of candidate bins of each item.
BINS_PER_ITEM = 3
MAX_INSERTION_ROUNDS = 10_000


def compute_bin_count(item_count: int) -> int:
    """Return the number of bins, a multiple of 64, for a cuckoo table of `item_count` items.

    Insertion then fails with probability below 2⁻⁴⁰ (Pinkas, Schneider and Zohner).
    """
    return (item_count * 13 // 10 + 1024) // 64 * 64


def build_cuckoo_table(candidate_bins: Ints, bin_count: int) -> Ints:
    """Assign each item to one of its (BINS_PER_ITEM, items) `candidate_bins`, one item per bin.

    Returns:
        The (`bin_count`,) index of the item in each bin, or -1 for an empty bin.

    Raises:
        PeerError: If no assignment is found.
    """
    table = np.full(bin_count, -1)
    unassigned_items = np.arange(candidate_bins.shape[1])
    rng = np.random.default_rng(0)
    candidate_index = rng.integers(BINS_PER_ITEM, size=len(unassigned_items), dtype=np.int8)
    for round_index in range(MAX_INSERTION_ROUNDS):
        if not len(unassigned_items):
            return table
        # Each unassigned item tries a random candidate other than its previous one.
        offsets = rng.integers(1, BINS_PER_ITEM, len(unassigned_items), np.int8)
        next_index = (candidate_index[unassigned_items] + offsets) % BINS_PER_ITEM
        candidate_index[unassigned_items] = next_index
        bins = candidate_bins[next_index, unassigned_items]
        previous_items = table[bins]
        # In the first rounds items take only empty bins, which avoids most evictions.
        may_insert = (previous_items < 0) | (round_index >= 2 * BINS_PER_ITEM)
        table[bins[may_insert]] = unassigned_items[may_insert]
        is_inserted = table[bins] == unassigned_items
        evicted_items = previous_items[is_inserted & (previous_items >= 0)]
        unassigned_items = np.concatenate([unassigned_items[~is_inserted], evicted_items])
    raise PeerError(OVERFLOW_MESSAGE)
