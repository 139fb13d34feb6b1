"""Release query results: apply the study's mechanism, then sum over the parties."""

from collections.abc import Awaitable, Callable
from typing import Any

from numpy.typing import NDArray

from suel.arrays import Ints
from suel.statistics.queries import Query
from suel_client.mechanisms.triangles import unpack_upper_triangle
from suel_client.privacy.channel import Channel
from suel_client.privacy.egress import EgressGuard
from suel_proto.mpc import field
from suel_proto.mpc.field import Words

# Sums this party's perturbed values over all parties on a channel, and keeps their shape.
type Summation = Callable[[Channel, NDArray[Any]], Awaitable[NDArray[Any]]]


async def sum_integers(channel: Channel, values: Ints) -> Ints:
    """Return the secure sum of all parties' integer `values` over `channel`."""
    return await channel.secure_sum(values)


async def sum_with_shares(channel: Channel, values: Ints, *, shares: Words) -> Ints:
    """Return the secure sum of all parties' `values`, plus the secret that their `shares` encode.

    `shares` is this party's additive share, of shape (primes, values.size). Adding the two before
    the sum means that the secret is never revealed without the noise in `values`.
    """
    residues = field.encode_integers(values.ravel(), len(shares)) + shares
    total = await channel.secure_sum_residues(field.reduce_in_place(residues))
    return field.decode_integers(total).reshape(values.shape)


class Aggregator:
    """Turn this party's contributions to queries into released results.

    `release` is the only place where noise is added to a fit's statistics.
    """

    def __init__(self, guard: EgressGuard) -> None:
        """Create an aggregator that uses the channels, pins and mechanism of `guard`."""
        self._guard = guard

    async def release(
        self,
        query: Query,
        contribution: NDArray[Any],
        summation: Summation = sum_integers,
        *,
        is_local: bool = False,
        channel: Channel | None = None,
    ) -> NDArray[Any]:
        """Return the result of `query` over all parties, with the mechanism's noise, if any.

        Args:
            query: The statistic, with its sensitivity and its fraction of the budget.
            contribution: This party's summand, a symmetric (M, M) matrix if `query` is pairwise.
            summation: Sums the perturbed contributions. For a pairwise query it receives and
                returns packed upper triangles.
            is_local: Whether to add all of the noise here and return this site's result unsent.
            channel: The channel for `query`, if the caller has already sent shares on one.

        Returns:
            An array of the shape of `contribution`.
        """
        guard = self._guard
        values = await guard.mechanism.perturb_contribution(
            query, contribution, guard.pin_digest, is_local=is_local
        )
        if not is_local:
            values = await summation(channel or guard.open_channel(query), values)
        return unpack_upper_triangle(values, len(contribution)) if query.pairwise else values

    def pin_input(self, step: str, value: bytes) -> None:
        """Require every retry to have the same `value` at `step`, if the mechanism reuses noise.

        Call it before `release` for an input that affects the result but not the contribution,
        such as secret-shared rows.
        """
        self._guard.mechanism.pin_input(step, value, self._guard.pin_digest)
