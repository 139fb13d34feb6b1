"""Distribution of secret shares from dealers to holders, for any `SharingScheme`."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from suel_proto.mpc.field import RandomSource
from suel_proto.mpc.network import Network
from suel_proto.mpc.scheme import ShareArray, SharingScheme
from suel_proto.tasks import gather_or_cancel


def get_seeded_points(dealer_point: int, holder_count: int) -> range:
    """Return the points of the t holders that derive a dealer's shares from a seed.

    They are the t points after the dealer's, or the first t if those would run past the last.
    `dealer_point` is the dealer's own point, or any larger number if it is not a holder.
    """
    threshold = holder_count // 2
    offset = dealer_point % holder_count
    first_point = offset + 1 if offset + threshold <= holder_count else 1
    return range(first_point, first_point + threshold)


class ShareDistributor:
    """Sends and receives the shares of one sharing operation.

    For each dealer, t holders derive their shares from pairwise seeds. Those shares and the secret
    determine the polynomial, so only the other holders' shares have to be sent.
    """

    def __init__(
        self, network: Network, holders: Sequence[str], scheme: SharingScheme, seed_index: int
    ) -> None:
        """Prepare to share among `holders`, which are listed in order of their points.

        `seed_index` selects the pairwise seeds, and must be unique among distributors on `network`.
        """
        self._network = network
        self._holders = holders
        self._scheme = scheme
        self._seed_index = seed_index
        self._local_shares: asyncio.Queue[ShareArray] = asyncio.Queue(1)
        self._prgs: dict[tuple[str, str], RandomSource] = {}

    async def distribute_batches(
        self,
        local_batches: Iterable[NDArray[Any]],
        column_counts: Mapping[str, int],
        batch_lengths: Sequence[int],
        on_batch: Callable[[list[ShareArray]], None],
    ) -> None:
        """Secret-share all dealers' columns one batch of rows at a time, to bound memory use.

        Args:
            local_batches: This party's (columns, rows) integers. Ignored unless it is a dealer.
            column_counts: The number of columns of each dealer.
            batch_lengths: The number of rows in each batch.
            on_batch: Called at each holder for each batch, with a flat share from each dealer.
        """
        local_party = self._network.me
        # A holder queues its shares of its own columns while the others' shares are in transit.
        values_per_batch = max(batch_lengths, default=1) * column_counts.get(local_party, 1)
        batches_per_window = self._network.window // self._scheme.count_bytes(values_per_batch)
        self._local_shares = asyncio.Queue(max(2, batches_per_window))

        async def send_batches() -> None:
            """Share each of `local_batches`, if this party is a dealer."""
            if local_party in column_counts:
                for batch in local_batches:
                    await self.send_shares(batch.ravel())

        async def receive_batches() -> None:
            """Pass each batch's shares to `on_batch`, if this party is a holder."""
            if local_party not in self._holders:
                return
            for row_count in batch_lengths:
                on_batch(
                    [
                        await self.receive_share(dealer, column_count * row_count)
                        for dealer, column_count in column_counts.items()
                    ]
                )
                await asyncio.sleep(0)

        await gather_or_cancel(send_batches(), receive_batches())

    async def send_shares(self, values: NDArray[Any]) -> None:
        """Secret-share `values`, sending a share to each holder that cannot derive it from a seed.

        `values` is any flat array that the scheme's `compute_share` accepts.
        """
        local_party = self._network.me
        seeded_shares = {
            point: self._expand_share(local_party, holder, values.shape[-1])
            for point, holder in self._get_seeded_holders(local_party).items()
        }
        for point, holder in enumerate(self._holders, 1):
            if point in seeded_shares:
                continue
            share = self._scheme.compute_share(point, values, seeded_shares)
            if holder == local_party:
                await self._local_shares.put(share)
            else:
                await self._network.send_message(holder, self._scheme.to_bytes(share))

    async def receive_share(self, dealer: str, value_count: int) -> ShareArray:
        """Return this holder's share of the next `value_count` values that `dealer` shares."""
        local_party = self._network.me
        if dealer == local_party:
            return await self._local_shares.get()
        if local_party in self._get_seeded_holders(dealer).values():
            return self._expand_share(dealer, local_party, value_count)
        data = await self._network.receive_message(dealer, self._scheme.count_bytes(value_count))
        return self._scheme.from_bytes(data, value_count)

    def _get_seeded_holders(self, dealer: str) -> dict[int, str]:
        """Return the holders that derive their shares from a seed of `dealer`, keyed by point."""
        non_holders = (party for party in self._network.parties if party not in self._holders)
        dealer_point = [*self._holders, *non_holders].index(dealer) + 1
        points = get_seeded_points(dealer_point, len(self._holders))
        return {point: self._holders[point - 1] for point in points}

    def _expand_share(self, dealer: str, holder: str, value_count: int) -> ShareArray:
        """Return the next `value_count` shares from the seed that `dealer` and `holder` share."""
        pair = dealer, holder
        if pair not in self._prgs:
            self._prgs[pair] = self._network.derive_prg(self._seed_index, dealer, holder)
        return self._scheme.sample_uniform(self._prgs[pair], value_count)
