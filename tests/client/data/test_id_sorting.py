"""The bytewise order and the digest of a set of IDs."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suel import InputError
from suel_client.data import id_sorting

SUFFIXES = st.text("ab\0é0𝄞", min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["", "patient-00", "é"]),
    st.sets(SUFFIXES, min_size=1, max_size=30),
    st.randoms(),
)
def test_ids_sort_as_python_sorts_their_bytes(prefix, suffixes, random):
    ids = [prefix + suffix for suffix in sorted(suffixes)]
    _, digest = id_sorting.sort_ids(pl.Series(ids))
    random.shuffle(ids)
    order, shuffled_digest = id_sorting.sort_ids(pl.Series(ids))
    assert [ids[i] for i in order] == sorted(ids, key=str.encode)
    assert shuffled_digest == digest


def test_the_digest_depends_on_id_boundaries():
    assert (
        id_sorting.sort_ids(pl.Series(["a", "bc"]))[1]
        != id_sorting.sort_ids(pl.Series(["ab", "c"]))[1]
    )


def test_a_duplicate_that_straddles_two_slices_is_detected(monkeypatch):
    monkeypatch.setattr(id_sorting, "SLICE_LENGTH", 2)
    with pytest.raises(InputError, match="rows 1 and 4"):
        id_sorting.sort_ids(pl.Series(["b", "a", "c", "b"]))
