"""Check the aggregator and the dry-run channel without a network."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from suel.dp.overlap_queries import build_site_overlap_query
from suel_client.mechanisms.base import NoiseSetup
from suel_client.mechanisms.factory import create_mechanism
from suel_client.privacy.aggregator import Aggregator
from suel_client.privacy.channel import DryRunChannel
from suel_proto.config.study_config import StudyConfig

PARTIES = ("a", "b", "c")
QUERY = build_site_overlap_query(3)
COUNTS = np.array([[9, 2, 1], [2, 8, 3], [1, 3, 7]])


def release_counts(*, exact, query=QUERY, is_local=False):
    """Release COUNTS at three simulated parties, and return the result, pins and channels."""
    mechanism = create_mechanism(StudyConfig(exact=exact).resolve_defaults(PARTIES))
    pins = {}
    channels = []

    def open_channel(disclosure):
        channels.append(disclosure.name)
        return DryRunChannel("a", PARTIES)

    async def exchange_tokens(token):
        return [token] * len(PARTIES)

    async def run_release():
        await mechanism.seed_noise(NoiseSetup(b"seed", b"", PARTIES, False, exchange_tokens))
        guard = SimpleNamespace(
            mechanism=mechanism, pin_digest=pins.__setitem__, open_channel=open_channel
        )
        aggregator = Aggregator(guard)
        aggregator.pin_input("rows", b"checksum")
        return await aggregator.release(query, COUNTS, is_local=is_local)

    return asyncio.run(run_release()), list(pins), channels


def test_an_exact_release_is_the_plain_sum_and_pins_nothing():
    total, pins, channels = release_counts(exact=True)
    np.testing.assert_array_equal(total, 3 * COUNTS)
    assert (pins, channels) == ([], [QUERY.name])


def test_a_noisy_release_is_symmetric_pinned_and_equal_on_a_retry():
    total, pins, _ = release_counts(exact=False)
    assert (total != 3 * COUNTS).any() and (total == total.T).all()
    assert pins == ["rows", "draw 1"]
    np.testing.assert_array_equal(release_counts(exact=False)[0], total)


def test_a_local_release_has_noise_and_opens_no_channel():
    total, pins, channels = release_counts(exact=False, is_local=True)
    assert (total != COUNTS).any()
    assert (pins, channels) == (["rows"], [])


def test_a_release_above_the_budget_is_an_error():
    with pytest.raises(RuntimeError, match="raises spent_rho"):
        release_counts(exact=False, query=replace(QUERY, budget_fraction=2))


def test_a_dry_run_channel_simulates_all_parties_and_cannot_send():
    channel = DryRunChannel("a", PARTIES)
    assert asyncio.run(channel.all_gather(b"x")) == dict.fromkeys(PARTIES, b"x")
    with pytest.raises(RuntimeError, match="cannot send"):
        asyncio.run(channel.send_message("b", b"x"))
