"""What the cuckoo table, the OKVS and the perfect hash have in common."""

import numpy as np

from suel.arrays import Ints
from suel_proto.mpc.field import Words

OVERFLOW_MESSAGE = "A hash table overflowed, which is very rare. Join again."


def hash_to_indices(blocks: Words, index_count: int, table_size: int) -> Ints:
    """Map (n, 2) pseudorandom `blocks` to (`index_count`, n) indices below `table_size`.

    The table is divided into `index_count` (at most 4) equal segments, and each block gets one
    index in each segment, so its indices are distinct.
    """
    segment_size = table_size // index_count
    indices = blocks.view("<u4").T[:index_count].astype(np.int64, order="C")
    # Multiply and shift maps a 32-bit hash to [0, segment_size) without a division.
    indices *= segment_size
    indices >>= 32
    indices += segment_size * np.arange(index_count)[:, np.newaxis]
    return indices
