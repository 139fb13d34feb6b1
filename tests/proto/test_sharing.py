"""Field arithmetic, Shamir sharing and key derivation, without a network."""

import hmac
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from suel import RefusedError
from suel_proto.crypto.keys import PairwiseKeys
from suel_proto.mpc import field, shamir
from suel_proto.mpc.distribution import get_seeded_points
from suel_proto.mpc.prf import AesCtrPrg

deterministic = settings(derandomize=True, deadline=None, max_examples=50, database=None)
MAX_MAGNITUDE = math.prod(field.PRIMES) // 2


def create_prg(seed):
    """Return a generator whose key repeats the byte `seed`."""
    return AesCtrPrg(bytes([seed]) * 32)


def create_pairwise_keys(parties):
    """Return the PairwiseKeys of each of `parties`, with matching secrets."""

    def derive_secret(party, peer):
        return "".join(sorted([party, peer])).encode().ljust(32)

    return [
        PairwiseKeys(
            party,
            {peer: derive_secret(party, peer) for peer in parties if peer != party},
            b"transcript",
        )
        for party in parties
    ]


def compute_all_shares(values, dealer_point, holder_count, source):
    """Return each holder's Shamir shares of `values`, in order of their points."""
    scheme = shamir.FieldScheme(3, holder_count // 2)
    seeded = {
        point: scheme.sample_uniform(source, len(values))
        for point in get_seeded_points(dealer_point, holder_count)
    }
    return [
        seeded[point] if point in seeded else scheme.compute_share(point, values, seeded)
        for point in range(1, holder_count + 1)
    ]


def compute_uniformity_p_value(residues):
    """Return the Kolmogorov-Smirnov p-value for (primes, n) `residues` being uniform."""
    return stats.kstest((residues / field.get_primes(len(residues))).ravel(), "uniform").pvalue


def test_the_primes_are_prime_by_trial_division():
    primes = field.get_primes(field.FLOAT_PRIME_COUNT)[:, 0].tolist()
    assert len(set(primes)) == field.FLOAT_PRIME_COUNT
    assert tuple(primes[:3]) == field.PRIMES
    assert all(prime % divisor for prime in primes for divisor in range(2, 1449))


@deterministic
@given(st.lists(st.integers(-MAX_MAGNITUDE, MAX_MAGNITUDE), min_size=1))
def test_residues_round_trip_through_bytes(values):
    residues = field.encode_integers(np.array(values))
    deserialized = field.from_bytes(field.to_bytes(residues), residues.shape)
    assert field.decode_integers(deserialized).tolist() == values


@deterministic
@given(st.lists(st.floats(-1e306, 1e306), min_size=1, max_size=20))
def test_sums_of_encoded_floats_match_exact_fractions(values):
    total = field.reduce_in_place(sum(field.encode_floats(np.array([value])) for value in values))
    assert field.decode_floats(total)[0] == float(sum(map(Fraction, values)))


def test_sums_that_overflow_float64_are_rejected():
    with pytest.raises(RefusedError, match="range"):
        field.encode_floats(np.array([np.inf]))
    with pytest.raises(RefusedError, match="range"):
        field.decode_floats(field.reduce_in_place(2 * field.encode_floats(np.array([1.7e308]))))


def test_sampled_residues_are_uniform_below_their_primes():
    residues = field.sample_uniform(create_prg(1), (field.FLOAT_PRIME_COUNT, 20_000))
    assert (residues < field.get_primes(field.FLOAT_PRIME_COUNT)).all()
    assert compute_uniformity_p_value(residues) > 1e-3


def test_any_t_shares_are_uniform_and_t_plus_one_reconstruct_the_secret():
    values = np.full(20_000, -123_456)
    shares = compute_all_shares(values, dealer_point=1, holder_count=5, source=create_prg(3))
    for first, second in itertools.combinations(shares, 2):
        counts, *_ = np.histogram2d(first[0], second[0], 8, [[0, field.PRIMES[0]]] * 2)
        assert stats.chisquare(counts.ravel()).pvalue > 1e-4
    points = (1, 3, 4)
    weights = shamir.compute_lagrange_coefficients(points, 0)
    total = sum(weight * shares[point - 1] for weight, point in zip(weights, points, strict=True))
    assert (field.decode_integers(field.reduce_in_place(total)) == values).all()


def test_masks_hide_each_summand_and_cancel_in_the_sum():
    summands = np.arange(4)[:, None] * np.ones(5000, np.int64)
    masked = [
        keys.mask_residues("sum", field.encode_integers(summand))
        for keys, summand in zip(create_pairwise_keys("abcd"), summands, strict=True)
    ]
    assert (field.decode_integers(field.reduce_in_place(sum(masked))) == 6).all()
    for partial_sum in (masked[0], field.reduce_in_place(sum(masked[:3]))):
        assert compute_uniformity_p_value(partial_sum) > 1e-3


def test_the_prg_matches_the_aes_256_known_answer():
    block = AesCtrPrg(bytes(32)).generate_words(2).tobytes()
    assert block.hex() == "dc95c078a2408989ad48a21492842087"


def test_prg_keys_match_hkdf_and_depend_on_every_bit_of_the_secret():
    def generate_first_block(secret):
        prg = PairwiseKeys("a", {"b": secret}, b"salt").derive_prg("x", "a", "b")
        return prg.generate_words(2).tobytes()

    extracted_key = hmac.digest(b"salt", bytes(32), "sha256")
    expanded_key = hmac.digest(extracted_key, b'["stream x", "a", "b"]\1', "sha256")
    assert generate_first_block(bytes(32)) == AesCtrPrg(expanded_key).generate_words(2).tobytes()
    secrets = [bytes(32), *((1 << bit).to_bytes(32) for bit in range(256))]
    assert len(set(map(generate_first_block, secrets))) == 257


def test_no_key_is_derived_twice():
    keys, _ = create_pairwise_keys("ab")
    keys.mask_residues("sum", field.encode_integers(np.arange(3)))
    with pytest.raises(RuntimeError, match="twice"):
        keys.mask_residues("sum", field.encode_integers(np.arange(3)))


def test_a_frame_decrypts_only_with_the_same_associated_data():
    sender_keys, receiver_keys = create_pairwise_keys("ab")
    ciphertext = sender_keys.derive_cipher("a", "b").encrypt_frame(b"shares", b"step 1")
    with pytest.raises(RefusedError, match="altered"):
        receiver_keys.derive_cipher("a", "b").decrypt_frame(ciphertext, b"step 2")
