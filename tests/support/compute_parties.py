"""Parties that compute on secret shares, over encrypted links in memory."""

import asyncio

from suel_client.privacy.channel import NetworkChannel
from suel_proto.crypto.keys import PairwiseKeys
from suel_proto.mpc.secret_array import ComputeParties
from suel_proto.transport.link import MAX_WINDOW_BYTES, Link


def make_party_names(t, others=1):
    """Return names for 2t + 1 compute parties and `others` further ones."""
    return tuple(f"party{n:02}" for n in range(2 * t + 1 + others))


def run_compute_parties(t, job, others=1, primes=3):
    """Return the result of `job` at each of 2t + 1 compute parties, then at `others` more."""
    parties = make_party_names(t, others)

    async def run_all_parties():
        def make_link(me):
            return Link(
                me,
                1,
                MAX_WINDOW_BYTES,
                lambda message: links[message.peer].handle_incoming(me, message),
            )

        links, jobs = {me: make_link(me) for me in parties}, []
        for me, link in links.items():
            secrets = {p: "".join(sorted([me, p])).encode() for p in parties if p != me}
            link.enable_encryption(keys := PairwiseKeys(me, secrets, b"transcript"))
            channel = NetworkChannel(link, keys, parties, t, "test")
            jobs.append(job(ComputeParties(channel, parties[: 2 * t + 1], primes)))
        return await asyncio.gather(*jobs)

    return asyncio.run(run_all_parties())
