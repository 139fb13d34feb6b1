"""Ring secret sharing, checked against Python's integers."""

from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest

from suel_client.study.gram import multiply_shared_columns
from suel_proto.mpc.distribution import get_seeded_points
from suel_proto.mpc.ring import MAX_EXACT_ROWS, RING_BIT_WIDTHS, RingProductAccumulator, RingScheme
from suel_proto.mpc.scheme import CHUNK_ROWS
from support.compute_parties import run_compute_parties


@pytest.mark.parametrize("bits", RING_BIT_WIDTHS)
@pytest.mark.parametrize("t", [0, 1, 2, 3, 5])
def test_sums_of_products_match_python_integers_up_to_max_magnitude(t, bits):
    ring = RingScheme(bits, t, cells_per_batch=12 * CHUNK_ROWS)
    row_count = 3 * CHUNK_ROWS + 7
    columns_by_party = {0: [0, 1], 2: [2], 2 * t + 3: [3, 4, 5]}
    values = np.random.default_rng(t).integers(-9, 9, (6, row_count), np.int16)
    site_indices = np.array([0, 0, 1, 2, 2, 2])
    gram = values.astype(object) @ values.astype(object).T
    products = gram[site_indices[:, None] < site_indices].astype(np.int64)
    expected = np.r_[ring.max_magnitude - 1, -ring.max_magnitude, products[2:]].astype(np.int64)

    async def run_party(compute_parties):
        network = compute_parties.network
        party_index = network.parties.index(network.me)
        column_counts = {
            network.parties[index]: len(columns) for index, columns in columns_by_party.items()
        }
        local_values = values[columns_by_party.get(party_index, [])]
        chunks = iter(np.hsplit(local_values, range(CHUNK_ROWS, row_count, CHUNK_ROWS)))
        share = await multiply_shared_columns(
            network, compute_parties.names, ring, chunks, column_counts, row_count
        )
        offsets = (expected - products) * (party_index == 1)
        return await ring.reveal_sum(network, ring.add_integers(share, offsets))

    assert all(
        result.tolist() == expected.tolist()
        for result in run_compute_parties(t, run_party, others=3)
    )


@pytest.mark.parametrize("left", [-1, -(2**31), 2**31 - 1])
@pytest.mark.parametrize("right", [-1, -(2**31), 2**31 - 1])
def test_the_largest_shares_multiply_exactly(left, right):
    row_count = 3 * MAX_EXACT_ROWS
    accumulator = RingProductAccumulator(32, [1, 1])
    accumulator.add_batch([np.full(row_count, left, np.int32), np.full(row_count, right, np.int32)])
    assert (int(accumulator.get_sums()[0]) - row_count * left * right) % 2**32 == 0


@pytest.mark.parametrize("t", [1, 2, 3])
def test_the_distribution_of_any_t_shares_is_independent_of_the_secret(t):
    """Enumerate the lowest three bits, which no higher bit affects."""
    seed_combinations = np.array(list(product(range(8), repeat=t)), np.int32).T
    points = range(1, 2 * t + 2)

    def compute_shares(secret, dealer_point):
        seeded_points = get_seeded_points(dealer_point, len(points))
        seeded = dict(zip(seeded_points, seed_combinations, strict=True))
        values = np.full(seed_combinations.shape[1], secret, np.int32)
        ring = RingScheme(32, t)
        shares = [
            seeded[point] if point in seeded else ring.compute_share(point, values, seeded)
            for point in points
        ]
        return np.array(shares) % 8

    for dealer_point in range(1, 2 * t + 4):
        for coalition in combinations(range(len(points)), t):
            first, *others = (
                Counter(map(tuple, compute_shares(secret, dealer_point)[[*coalition]].T))
                for secret in (0, 1, 2, 4)
            )
            assert all(other == first for other in others)


def test_no_holder_expands_its_own_shares_from_a_seed():
    for holder_count in (1, 3, 5, 7, 9):
        for dealer_point in range(1, 3 * holder_count):
            points = get_seeded_points(dealer_point, holder_count)
            assert len(points) == holder_count // 2
            assert dealer_point not in points
            assert {*points} <= {*range(1, holder_count + 1)}


def test_no_message_or_additive_share_contains_the_unused_bits_of_a_24_bit_ring():
    ring = RingScheme(24, 1)
    share = np.random.default_rng(0).integers(-(2**31), 2**31, 99, np.int32)
    assert ring.to_bytes(share) == ring.to_bytes(share ^ 1 << 27)
    assert (ring.from_bytes(bytes(ring.to_bytes(share)), 99) == share % 2**24).all()
    sums = share.astype(int)
    assert (ring.to_additive_share(sums, 2) == ring.to_additive_share(sums + 2**24, 2)).all()
