"""Every decoder of peer input either succeeds or raises a SuelError."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suel import SuelError
from suel_proto.transport import messages
from suel_proto.v1 import payloads_pb2 as payloads
from support.decoders import DECODERS, FIT_REQUEST

# Up to three (relative offset, bytes to delete, bytes to insert) edits.
MUTATIONS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), max_size=3
)


@pytest.mark.parametrize("name", DECODERS)
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(MUTATIONS)
def test_a_mutated_message_is_decoded_or_rejected_with_a_short_error(name, mutations):
    decoder, valid_input = DECODERS[name]
    data = bytearray(valid_input)
    for relative_offset, length, replacement in mutations:
        start = int(relative_offset * len(data))
        data[start : start + length] = replacement
    try:
        decoder(bytes(data))
    except SuelError as error:
        assert data != valid_input
        assert 0 < len(str(error)) < 3000


def test_asymmetric_products_are_rejected_on_decoding():
    moments = payloads.Moments.FromString(FIT_REQUEST.moments.SerializeToString())
    moments.products = moments.products[:8] + bytes(8) + moments.products[16:]
    with pytest.raises(SuelError, match="impossible"):
        messages.decode_moments(moments)
