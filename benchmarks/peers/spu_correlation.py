"""Three parties' cross-correlations in SecretFlow SPU (ABY3), with no network, files or matching.

Takes the row and column counts, and prints the total seconds, excluding data generation.
"""

import itertools
import os
import sys
import time

# Left to choose its own threads, SPU runs many times slower on a small machine.
os.environ |= {"JAX_PLATFORMS": "cpu", "OMP_THREAD_LIMIT": "1", "OMP_WAIT_POLICY": "passive"}
CHUNK_ROWS = 20_000


def compute_cross_products(*party_scores):
    """Return Aᵀ B for each pair of the parties' arrays (rows, columns)."""
    return [left.T @ right for left, right in itertools.combinations(party_scores, 2)]


def main(row_count, column_count):
    """Compute the cross-correlations of a random table securely, and print the seconds."""
    # Imports are timed, as they are for suel's commands.
    start = time.perf_counter()
    import numpy as np
    from spu import libspu
    from spu.utils.simulation import Simulator, sim_jax

    generation_start = time.perf_counter()
    noise = np.random.default_rng(0).standard_normal((row_count, column_count + 1))
    scores = noise[:, :1] + noise[:, 1:]
    generation_seconds = time.perf_counter() - generation_start

    # SPU's fixed point needs small products, so the result is 256 times the correlation.
    scale = 16 / np.sqrt(row_count) / scores.std(0)
    z_scores = ((scores - scores.mean(0)) * scale).astype(np.float32)
    config = libspu.RuntimeConfig(protocol=libspu.ProtocolKind.ABY3, field=libspu.FieldType.FM64)
    config.fxp_fraction_bits = 18

    compute_securely = sim_jax(Simulator(3, config), compute_cross_products)
    party_scores = np.array_split(z_scores, 3, axis=1)
    chunk_products = [
        compute_securely(*(array[offset : offset + CHUNK_ROWS] for array in party_scores))
        for offset in range(0, row_count, CHUNK_ROWS)
    ]
    seconds = time.perf_counter() - start - generation_seconds
    expected = compute_cross_products(*party_scores)[0]
    assert np.allclose(sum(products[0] for products in chunk_products), expected, atol=256e-3)
    print(f"seconds {seconds}")


main(*map(int, sys.argv[1:]))
