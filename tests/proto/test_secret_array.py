"""Arithmetic on Shamir shares over in-memory links, checked against Python's integers."""

import numpy as np
import pytest

from suel_client.study.gram import multiply_shared_columns
from suel_proto.mpc import field
from suel_proto.mpc.scheme import CHUNK_ROWS
from suel_proto.mpc.secret_array import SecretArray
from suel_proto.mpc.shamir import FieldProductAccumulator
from support.compute_parties import run_compute_parties


async def share_matrix(compute_parties, dealer_index, values):
    """Secret-share the matrix `values` from the party at `dealer_index`."""
    dealer = compute_parties.network.parties[dealer_index]
    # A non-holder receives no batch, and keeps these zeros.
    batches = [compute_parties.share_constant(0 * values)]
    await compute_parties.share_columns(
        [values], {dealer: len(values)}, [values.shape[1]], batches.append
    )
    return SecretArray(compute_parties, batches[-1].shares, compute_parties.threshold)


@pytest.mark.parametrize("t", [1, 2, 3])
def test_sums_products_and_degree_reduction_match_numpy(t):
    a, b, c = np.random.default_rng(t).integers(-999, 999, (3, 4, CHUNK_ROWS + 9))

    async def run_party(compute_parties):
        x = await share_matrix(compute_parties, 0, a)
        y = await share_matrix(compute_parties, 1, b)
        z = await share_matrix(compute_parties, -1, c)
        cubic = await (x * y + 5).reduce_degree() @ (z * -3 + x).T
        with pytest.raises(ValueError, match="reduce_degree"):
            x * y * z
        last_party = compute_parties.network.parties[-1:]
        return await cubic.reveal_values(), await (x + y)[1:, 7].reveal_values(to=last_party)

    *holder_results, (cubic, private_sum) = run_compute_parties(t, run_party)
    np.testing.assert_array_equal(cubic, (a * b + 5) @ (-3 * c + a).T)
    np.testing.assert_array_equal(private_sum, (a + b)[1:, 7])
    assert all((public == cubic).all() and not private.any() for public, private in holder_results)


@pytest.mark.parametrize("t", [1, 2, 5, 12])
def test_secure_gram_matches_python_integers(t):
    row_count = CHUNK_ROWS + 7
    columns_by_party = {0: [0, 1], 2: [2], 2 * t + 1: [3, 4, 5]}
    values = np.random.default_rng(t).integers(-(2**24), 2**24, (6, row_count))
    values[:, 0] = [2**30, -(2**30)] * 3

    async def run_party(compute_parties):
        network = compute_parties.network
        scheme = compute_parties.scheme
        local_values = values[columns_by_party.get(network.parties.index(network.me), [])]
        column_counts = {
            network.parties[index]: len(columns) for index, columns in columns_by_party.items()
        }
        chunks = iter(np.hsplit(local_values, [CHUNK_ROWS]))
        share = await multiply_shared_columns(
            network, compute_parties.names, scheme, chunks, column_counts, row_count
        )
        return await scheme.reveal_sum(network, share)

    site_indices = np.array([0, 0, 1, 2, 2, 2])
    gram = values.astype(object) @ values.astype(object).T
    expected = gram[site_indices[:, None] < site_indices]
    assert all(result.tolist() == expected.tolist() for result in run_compute_parties(t, run_party))


def test_the_largest_residues_accumulate_exactly_over_many_chunks():
    async def run_party(compute_parties):
        shares = np.repeat(field.get_primes(3) - 1, CHUNK_ROWS, axis=1)[:, None]
        minus_one = SecretArray(compute_parties, shares, 1)
        total = compute_parties.share_constant(np.zeros((1, 1), int))
        for _ in range(4200):
            total += minus_one @ minus_one.T
        return await total.reveal_values()

    assert run_compute_parties(1, run_party)[0].item() == 4200 * CHUNK_ROWS


def test_the_product_accumulator_does_not_overflow_on_the_largest_residues():
    minus_one = np.repeat(field.get_primes(3) - 1, CHUNK_ROWS, axis=1)
    accumulator = FieldProductAccumulator(3, [1, 1])
    for _ in range(4200):
        accumulator.add_batch([minus_one, minus_one])
    assert field.decode_integers(accumulator.get_sums()).item() == 4200 * CHUNK_ROWS
