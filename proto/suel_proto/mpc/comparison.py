"""Zero tests, threshold tests and table lookups on secret-shared values."""

from collections.abc import Sequence
from math import comb, factorial, prod

import numpy as np

from suel_proto.mpc.field import PRIMES
from suel_proto.mpc.secret_array import SecretArray

# The modulus of the zero tests. It is 3 modulo 4, so a² + b² ≡ 0 only if a ≡ b ≡ 0.
PRIME = PRIMES[0]


async def combine_zero_tests(digits: SecretArray) -> SecretArray:
    """Reduce secret (k, …) `digits` along axis 0 to residues that are 0 only where all k are 0.

    The result is meaningful modulo PRIME. It takes k - 1 rounds of communication.
    """
    combined = digits[0]
    for index in range(1, digits.shape[0]):
        combined = await (combined * combined + digits[index] * digits[index]).reduce_degree()
    return combined


async def compute_nonzero_mask(values: SecretArray) -> SecretArray:
    """Return a secret array that is 0 where `values` is 0 and 1 elsewhere, modulo PRIME.

    By Fermat's little theorem, that is `values` to the power PRIME - 1.
    """
    return await _raise_to_power(values, PRIME - 1)


async def is_at_least(count: SecretArray, minimum: int) -> bool:
    """Reveal to all parties only whether the secret, non-negative (1,) `count` is ≥ `minimum`."""
    # That holds exactly when the count differs from each of 0 … minimum - 1.
    smaller_values = count.compute_parties.share_constant(np.arange(minimum))
    differs = await compute_nonzero_mask(count - smaller_values)
    difference_count = await differs.sum_last_axis().reveal_values()
    return int(difference_count[0]) % PRIME == minimum


async def evaluate_lookup_tables(
    indices: SecretArray, tables: Sequence[Sequence[int]]
) -> list[SecretArray]:
    """Return the secret `table[indices]` for each of the public, equally long `tables`.

    Each table is evaluated as its Newton interpolating polynomial, at one round of communication
    per entry, so the tables should be short.
    """
    modulus = prod(PRIMES[: indices.compute_parties.prime_count])
    results = [indices * 0 + table[0] for table in tables]
    falling_factorial = indices
    for k in range(1, len(tables[0])):
        if k > 1:
            falling_factorial = await (falling_factorial * (indices - (k - 1))).reduce_degree()
        for table_index, table in enumerate(tables):
            forward_difference = sum((-1) ** (k - j) * comb(k, j) * table[j] for j in range(k + 1))
            coefficient = forward_difference * pow(factorial(k), -1, modulus) % modulus
            if coefficient:
                results[table_index] += falling_factorial * coefficient
    return results


async def _raise_to_power(base: SecretArray, exponent: int) -> SecretArray:
    """Return the secret `base` to the public, positive `exponent`, elementwise.

    It uses a window of three bits, which suits an exponent whose bits are nearly all 1.
    """
    # small_powers[i] is base to the power i + 1.
    small_powers = [base]
    while len(small_powers) < 7:
        small_powers.append(await (small_powers[-1] * base).reduce_degree())
    leading_digit, *octal_digits = map(int, f"{exponent:o}")
    result = small_powers[leading_digit - 1]
    for digit in octal_digits:
        for _ in range(3):
            result = await (result * result).reduce_degree()
        if digit:
            result = await (result * small_powers[digit - 1]).reduce_degree()
    return result
