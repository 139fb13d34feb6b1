"""An oblivious key-value store, or OKVS (Garimella et al., 2021).

A key's value is the XOR of its cells in a table. If the values look random, so does the table, and
it reveals nothing about which keys it contains.
"""

import secrets

import numpy as np

from suel.arrays import Ints
from suel.errors import PeerError
from suel_proto.mpc.field import Words
from suel_proto.mpc.prf import AesCtrPrg, AesPrf
from suel_proto.psi.hashing import OVERFLOW_MESSAGE, hash_to_indices

CELLS_PER_KEY = 4
SEED_BYTES = 16
MAX_SEED_ATTEMPTS = 100


def compute_cell_count(expected_key_count: float) -> int:
    """Return the number of cells for an OKVS that holds `expected_key_count` keys on average.

    Peeling needs 1.3 cells per key. The margin covers random variation in the number of keys.
    """
    return int(1.45 * (expected_key_count + 3 * expected_key_count**0.5)) + 64


def encode_okvs(keys: Words, values: Words, cell_count: int) -> bytes:
    """Build an OKVS that maps (n, 2) pseudorandom `keys` to (n, words) `values`.

    Returns:
        The hash seed, followed by the table of `cell_count` cells.

    Raises:
        PeerError: If no seed makes the keys peelable.
    """
    for _ in range(MAX_SEED_ATTEMPTS):
        seed = secrets.token_bytes(SEED_BYTES)
        layers = _peel_keys(_compute_cell_indices(seed, keys, cell_count), cell_count)
        if layers is not None:
            break
    else:
        raise PeerError(OVERFLOW_MESSAGE)
    random_words = AesCtrPrg.from_random_key().generate_words(cell_count * values.shape[1])
    table = random_words.reshape(cell_count, -1).copy()
    # Indexed assignment is several times faster when each cell is viewed as one opaque item.
    opaque_cells = table.view(f"V{table.strides[0]}")[:, 0]
    for key_indices, cell_indices, pivots in reversed(layers):
        # The pivot is listed twice, so it cancels and leaves the XOR of the key's other cells.
        other_cells = _xor_cells(table, np.vstack([cell_indices, pivots]))
        pivot_values = other_cells ^ values.take(key_indices, axis=0)
        opaque_cells[pivots] = pivot_values.view(opaque_cells.dtype)[:, 0]
    return seed + table.tobytes()


def decode_okvs(okvs: bytes, keys: Words, value_word_count: int) -> Words:
    """Return the (n, `value_word_count`) values of (n, 2) `keys` in a serialized `okvs`.

    A key that was not encoded gets a random-looking value.
    """
    table = np.frombuffer(okvs, "<u8", offset=SEED_BYTES).reshape(-1, value_word_count)
    return _xor_cells(table, _compute_cell_indices(okvs[:SEED_BYTES], keys, len(table)))


def _compute_cell_indices(seed: bytes, keys: Words, cell_count: int) -> Ints:
    """Hash (n, 2) `keys` under `seed` to (CELLS_PER_KEY, n) indices below `cell_count`."""
    return hash_to_indices(AesPrf(seed, "cells")(keys), CELLS_PER_KEY, cell_count)


def _xor_cells(table: Words, cell_indices: Ints) -> Words:
    """Return the (n, words) XOR of the rows of `table` in each column of (k, n) `cell_indices`."""
    total: Words = np.bitwise_xor.reduce(table.take(cell_indices, axis=0))
    return total


def _peel_keys(cell_indices: Ints, cell_count: int) -> list[tuple[Ints, Ints, Ints]] | None:
    """Order keys into layers by repeatedly removing those that have a cell to themselves.

    Args:
        cell_indices: The (CELLS_PER_KEY, n) cells of each key.
        cell_count: The size of the table.

    Returns:
        Each layer's (key indices, their cell indices, their pivots), or None if some keys cannot be
        removed. A key's pivot is a cell that no other key of the same or a later layer uses.
    """
    remaining_keys = np.arange(cell_indices.shape[1])
    use_counts = np.bincount(cell_indices.ravel(), minlength=cell_count)
    layers = []
    while len(remaining_keys):
        # Each key's highest cell that is used only once, or -1 if there is none.
        pivots = ((use_counts == 1).take(cell_indices) * (cell_indices + 1)).max(0) - 1
        peeled = np.flatnonzero(pivots >= 0)
        unpeeled = np.flatnonzero(pivots < 0)
        if not len(peeled):
            return None
        peeled_cells = cell_indices.take(peeled, axis=1)
        layers.append((remaining_keys[peeled], peeled_cells, pivots[peeled]))
        np.subtract.at(use_counts, peeled_cells.ravel(), 1)
        remaining_keys = remaining_keys[unpeeled]
        cell_indices = cell_indices.take(unpeeled, axis=1)
    return layers
