"""A coordinator that sees shuffled scores cannot compute a row's dither from a guessed ID."""

import numpy as np

from suel_client.study.alignment import RowAlignment
from suel_client.study.gram import quantize_chunks

ROW_COUNT = 2000
ID_HASHES = np.random.default_rng(0).integers(1 << 63, size=ROW_COUNT).astype(np.uint64)
ALIGNMENT = RowAlignment(np.arange(ROW_COUNT), ROW_COUNT, id_hashes=ID_HASHES)


def round_halves(alignment):
    """Return how a value of one half is rounded for each ID."""
    (rounded,) = quantize_chunks(iter([np.full((ROW_COUNT, 1), 0.5)]), 1, "east", alignment)
    return rounded[0, alignment.row_indices]


def test_rounding_depends_on_the_shuffle_key():
    guessed = round_halves(ALIGNMENT)
    observed = round_halves(ALIGNMENT.shuffle_rows(b"k" * 32))
    assert 0.45 < (guessed == observed).mean() < 0.55


def test_row_keys_are_secret_but_repeat_in_a_retry():
    first, retry = (ALIGNMENT.shuffle_rows(b"k" * 32).row_keys for _ in range(2))
    assert np.array_equal(first, retry)
    assert not np.isin(first, ALIGNMENT.row_keys).any()
