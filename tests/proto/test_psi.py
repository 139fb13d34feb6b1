"""Private set operations checked against Python's sets, and their building blocks."""

from hashlib import blake2b

import numpy as np
import pytest
from scipy import stats

from suel import PeerError
from suel_proto.mpc import comparison
from suel_proto.mpc.prf import AesCtrPrg
from suel_proto.psi import cuckoo, group, okvs, union
from suel_proto.psi.hashing import hash_to_indices
from suel_proto.psi.intersection import compute_intersection
from support.compute_parties import make_party_names, run_compute_parties


def hash_ids(ids):
    """Return the 128-bit hashes of `ids`, as (n, 2) words."""
    digests = b"".join(blake2b(str(value).encode(), digest_size=16).digest() for value in ids)
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


def sample_site_ids(t, id_counts, seed=0):
    """Return overlapping random IDs for each site. The first party is a helper, and has none."""
    rng = np.random.default_rng(seed)
    population_size = int(1.2 * max(id_counts))
    sites = make_party_names(t, len(id_counts) - 2 * t)[1:]
    return {
        site: rng.permutation(population_size)[:id_count]
        for site, id_count in zip(sites, id_counts, strict=True)
    }


def run_matching(t, ids_by_site, match_ids):
    """Return each site's result of `match_ids(compute_parties, id_hashes, max_id_counts)`."""
    max_id_counts = {site: len(ids) + 3 for site, ids in ids_by_site.items()}

    async def run_party(compute_parties):
        id_hashes = hash_ids(ids_by_site.get(compute_parties.network.me, []))
        return await match_ids(compute_parties, id_hashes, max_id_counts)

    return run_compute_parties(t, run_party, others=len(ids_by_site) - 2 * t, primes=1)[1:]


def ignore_progress(fraction):
    """Do nothing."""


@pytest.mark.parametrize(
    ("t", "id_counts"),
    [(1, [900, 1000]), (1, [40, 30_000, 25_000]), (2, [500] * 4), (3, [300] * 7)],
)
def test_the_intersection_matches_sets(t, id_counts):
    ids_by_site = sample_site_ids(t, id_counts)
    expected = set.intersection(*map(set, ids_by_site.values()))

    def run_intersection(min_size):
        def match_ids(compute_parties, id_hashes, max_id_counts):
            return compute_intersection(
                compute_parties, b"salt", id_hashes, max_id_counts, min_size
            )

        return run_matching(t, ids_by_site, match_ids)

    for ids, is_common in zip(ids_by_site.values(), run_intersection(len(expected)), strict=True):
        assert set(ids[is_common]) == expected
    assert run_intersection(len(expected) + 1) == [None] * len(ids_by_site)


@pytest.mark.parametrize(
    ("t", "id_counts"), [(1, [900, 0]), (1, [40, 30_000, 2_000]), (2, [500] * 5), (3, [100] * 6)]
)
def test_the_union_gives_each_id_a_distinct_row(t, id_counts):
    padding_count = 5

    async def match_ids(compute_parties, id_hashes, max_id_counts):
        pseudonyms = await union.compute_pseudonyms(
            compute_parties, b"salt", id_hashes, max_id_counts, ignore_progress
        )
        slot_count = sum(max_id_counts.values())
        return await union.assign_row_indices(
            compute_parties, b"salt", pseudonyms, padding_count, slot_count, ignore_progress
        )

    ids_by_site = sample_site_ids(t, id_counts)
    row_indices, row_counts = zip(*run_matching(t, ids_by_site, match_ids), strict=True)
    all_ids = np.concatenate(list(ids_by_site.values()))
    all_row_indices = np.concatenate(row_indices)
    pairs = set(zip(all_ids, all_row_indices, strict=True))
    assert len(pairs) == len(set(all_ids)) == len(set(all_row_indices))
    assert set(row_counts) == {len(set(all_ids)) + padding_count * (len(ids_by_site) + 1)}


@pytest.mark.parametrize("key_count", [0, 1, 50, 20_000])
def test_an_okvs_returns_its_values_and_looks_random(key_count):
    keys, values = AesCtrPrg(bytes(32)).generate_words(4 * key_count).reshape(2, key_count, 2)
    store = okvs.encode_okvs(keys, values, okvs.compute_cell_count(key_count))
    assert np.array_equal(okvs.decode_okvs(store, keys, 2), values)
    assert stats.chisquare(np.bincount(np.frombuffer(store, np.uint8) // 16)).pvalue > 1e-6


@pytest.mark.parametrize("item_count", [0, 7, 100_000])
def test_cuckoo_hashing_puts_each_item_in_one_of_its_bins(item_count):
    bin_count = cuckoo.compute_bin_count(item_count)
    candidate_bins = hash_to_indices(hash_ids(range(item_count)), cuckoo.BINS_PER_ITEM, bin_count)
    table = cuckoo.build_cuckoo_table(candidate_bins, bin_count)
    occupied_bins = np.flatnonzero(table >= 0)
    assert sorted(table[occupied_bins]) == list(range(item_count))
    assert (candidate_bins[:, table[occupied_bins]] == occupied_bins).any(0).all()


def test_oblivious_transfer_gives_only_the_chosen_seeds():
    sender = group.SecretScalar()
    choice_bits = [0, 1, 1, 0]
    reply, chosen_seeds = group.compute_receiver_seeds(sender.public_point, choice_bits)
    seed_pairs = list(zip(*group.compute_sender_seeds(sender, reply), strict=True))
    chosen_indices = [pair.index(seed) for pair, seed in zip(seed_pairs, chosen_seeds, strict=True)]
    assert chosen_indices == choice_bits
    assert len({seed for pair in seed_pairs for seed in pair}) == 8


def test_scalars_commute_and_reject_points_outside_the_group():
    first = group.SecretScalar()
    second = group.SecretScalar()
    point = group.hash_to_point(b"x")
    first_product = first.multiply_point(point)
    second_product = second.multiply_point(point)
    assert first.multiply_point(second_product) == second.multiply_point(first_product)
    assert first_product not in (point, second_product)
    with pytest.raises(PeerError, match="outside the group"):
        first.multiply_point(bytes(32))


@pytest.mark.parametrize("t", [1, 2])
def test_lookups_at_a_secret_index_match_their_tables(t):
    indices = np.array([0, 3, 1, 5, 2, 4])
    tables = [[0, 0, 0, 1, 1, 1], [7, -2, 90, 0, 3, 11]]

    async def run_party(compute_parties):
        dealers = compute_parties.names[:1]
        (secret_indices,) = await compute_parties.share_inputs(indices, dealers, indices.shape)
        results = [
            *await comparison.evaluate_lookup_tables(secret_indices, tables),
            await comparison.compute_nonzero_mask(secret_indices),
        ]
        return [(await result.reveal_values()).tolist() for result in results]

    expected = [*(np.array(table)[indices].tolist() for table in tables), [0, 1, 1, 1, 1, 1]]
    assert run_compute_parties(t, run_party, primes=1) == [expected] * (2 * t + 2)
