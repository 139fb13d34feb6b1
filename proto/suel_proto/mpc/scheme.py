"""The interface of a secret-sharing scheme, which `FieldScheme` and `RingScheme` implement."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

from numpy.typing import NDArray

from suel.arrays import Ints
from suel_proto.mpc.field import RandomSource
from suel_proto.mpc.network import Network

# One party's shares of n values. The scheme defines the dtype and any leading axes.
type ShareArray = NDArray[Any]

# Rows in one chunk of input. Residues are below 2²¹, so a sum of up to 2¹¹ products of them stays
# below 2⁵³ and is exact in float64. A multiple of three packs without padding.
CHUNK_ROWS = 2040


class ProductAccumulator(Protocol):
    """One holder's running dot products of all pairs of columns from different dealers."""

    def add_batch(self, shares: Sequence[ShareArray]) -> None:
        """Add the products of one batch, given each dealer's flat (columns, rows) `shares`."""

    def get_sums(self) -> NDArray[Any]:
        """Return the degree-2t shares of the cross-dealer cells above the diagonal, row by row."""


class SharingScheme(Protocol):
    """Secret sharing of integers on polynomials of degree t, among 2t + 1 holders."""

    def count_bytes(self, value_count: int) -> int:
        """Return the serialized size of one party's shares of `value_count` values."""

    def to_bytes(self, share: ShareArray) -> memoryview:
        """Serialize `share`."""

    def from_bytes(self, data: bytes, value_count: int) -> ShareArray:
        """Deserialize shares of `value_count` values, or raise PeerError if the size is wrong."""

    def sample_uniform(self, source: RandomSource, value_count: int) -> ShareArray:
        """Return uniformly random shares of `value_count` values, drawn from `source`."""

    def compute_share(
        self, point: int, values: NDArray[Any], seeded_shares: Mapping[int, ShareArray]
    ) -> ShareArray:
        """Return the shares of `values` at `point`, given t `seeded_shares` keyed by point."""

    def choose_batch_rows(self, column_counts: Collection[int]) -> int:
        """Return how many rows to share per message, given each dealer's number of columns."""

    def iter_batches(self, chunks: Iterator[Ints], batch_rows: int) -> Iterator[NDArray[Any]]:
        """Regroup (columns, CHUNK_ROWS) `chunks` into (columns, `batch_rows`) batches."""

    def create_accumulator(self, column_counts: Collection[int]) -> ProductAccumulator:
        """Return an all-zero accumulator for dealers with these numbers of columns."""

    def to_additive_share(self, sums: NDArray[Any], point: int) -> ShareArray:
        """Convert the degree-2t `sums` of the holder at `point` to an additive share."""

    def add_integers(self, share: ShareArray, values: Ints) -> ShareArray:
        """Return the additive `share` with the (n,) integer `values` added to its secret."""

    async def reveal_sum(self, network: Network, share: ShareArray) -> Ints:
        """Return the (n,) integers of which every party passes an additive `share`."""


def list_block_ranges(column_counts: Collection[int]) -> list[tuple[int, int]]:
    """Return the (start, stop) column range of each dealer but the last.

    The cross-dealer cells of a Gram matrix are the blocks `gram[start:stop, stop:]`.
    """
    return list(pairwise(accumulate(column_counts, initial=0)))[:-1]
