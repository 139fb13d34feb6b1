"""Waiting, disconnection, reconnection and refusal, with the coordinator in this process."""

import asyncio
import socket
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import suel
from suel import PeerError, RefusedError
from suel_client.connection import rpc, session
from suel_client.connection.connector import open_grpc_channel
from suel_client.privacy.egress import EgressGuard
from suel_client.storage.state_directory import StateDirectory, read_roster
from suel_client.study import pipeline
from suel_proto.crypto.identity import Identity, PartyCertificate
from suel_proto.crypto.trust_store import TrustStore
from suel_proto.transport import link, messages
from suel_server import coordinator, fitting, service
from support import federation
from support.consortium import Proxy, find_free_port, make_score_table, split_by_columns
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    assert_all_failed,
    assert_same_model,
    get_sources,
    run_scenario,
    wait_until,
)

# These tests are about connections, and a local fit is their oracle.
start_join, join_all_sites, run_study = (
    partial(function, exact=True)
    for function in (federation.start_join, federation.join_all_sites, federation.run_study)
)
TABLE, _ = make_score_table(3000, 6, groups=3)
TABLES = split_by_columns(TABLE, THREE_SITES)
PHASES = [
    "agreeing on keys",
    "matching IDs",
    "preparing columns",
    "multiplying shares",
    "fitting",
    "adding joint scores",
    "waiting for the others to save",
]


def assert_matches_local_fit(*outcomes):
    for outcome in outcomes:
        assert_same_model(outcome.model, suel.fit(TABLE, sources=get_sources(TABLES)))


def load_member(cluster, site, **changes):
    return replace(
        StateDirectory(cluster.homes[site]).load_site_member(read_roster(cluster.roster)),
        **changes,
    )


def build_roster_with_address(cluster, address):
    roster = read_roster(cluster.roster)
    return replace(roster, coordinator=PartyCertificate(roster.coordinator.certificate, address))


async def wait_for_connections(cluster, count):
    await wait_until(lambda: len(cluster.daemon.coordinator.site_connections) == count)


async def join_and_crash(phase, cluster, site, **terms):
    """Join as `site`, and cancel the task on reaching the stage `phase`."""

    def cancel_in_phase(stage, fraction):
        if stage == phase:
            task.cancel()
            raise asyncio.CancelledError

    task = start_join(cluster, site, TABLES[site], progress=cancel_in_phase, **terms)
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("phase", PHASES)
def test_a_site_that_crashes_in_any_phase_rejoins_and_the_study_finishes(phase):
    async def run_steps(cluster):
        others = [
            start_join(cluster, site, TABLES[site], joint_scores=True) for site in THREE_SITES[:2]
        ]
        await join_and_crash(phase, cluster, "south", joint_scores=True)
        return await asyncio.gather(
            *others, start_join(cluster, "south", TABLES["south"], joint_scores=True)
        )

    outcomes = run_scenario(THREE_SITES, run_steps)
    assert_matches_local_fit(*outcomes)
    assert not np.isnan(outcomes[2].scores).any()


@pytest.mark.parametrize("phase", PHASES)
def test_a_site_that_never_reconnects_is_named_to_everyone_at_the_deadline(phase):
    terms = {"joint_scores": True, "timeout": 1}

    async def run_steps(cluster):
        others = join_all_sites(cluster, {site: TABLES[site] for site in THREE_SITES[:2]}, **terms)
        return (await asyncio.gather(others, join_and_crash(phase, cluster, "south", **terms)))[0]

    for error in run_scenario(THREE_SITES, run_steps).values():
        assert isinstance(error, PeerError)
        assert "deadline waiting for south." in str(error)


def test_a_site_that_hangs_while_connected_is_named(monkeypatch):
    fit_model = pipeline.fit_model

    async def hang_at_north(split, *arguments):
        return await (
            asyncio.Future() if split.guard.me == "north" else fit_model(split, *arguments)
        )

    monkeypatch.setattr(pipeline, "fit_model", hang_at_north)
    assert_all_failed(run_study(TABLES, timeout=1), PeerError, "deadline waiting for north.")


def test_differing_terms_are_refused_by_name_and_the_study_keeps_waiting():
    async def run_steps(cluster):
        first = start_join(cluster, "east", TABLES["east"])
        await wait_for_connections(cluster, 1)
        with pytest.raises(RefusedError, match='`privacy` is "scores" for you and "secure"'):
            await start_join(cluster, "north", TABLES["north"], privacy="scores")
        (status,) = await rpc.fetch_status(load_member(cluster, "north"))
        assert (status.state, status.missing) == ("waiting", ["north", "south"])
        return await asyncio.gather(
            first, *(start_join(cluster, site, TABLES[site]) for site in THREE_SITES[1:])
        )

    assert_matches_local_fit(*run_scenario(THREE_SITES, run_steps))


def test_a_repeated_join_gets_the_stored_result_only_for_the_same_data():
    async def run_steps(cluster):
        first = (await join_all_sites(cluster, TABLES, joint_scores=True))["east"]
        repeated = await start_join(cluster, "east", TABLES["east"].reverse(), joint_scores=True)
        assert repeated.model.weights == first.model.weights
        assert repeated.scores[::-1].tolist() == first.scores.tolist()
        with pytest.raises(RefusedError, match="has finished"):
            await start_join(cluster, "east", TABLES["east"][1:], joint_scores=True)

    run_scenario(THREE_SITES, run_steps)


def test_a_site_whose_table_is_unchanged_can_be_part_of_a_new_batch():
    async def run_steps(cluster):
        fitted = await join_all_sites(cluster, TABLES)
        for rows in (TABLE[:5], TABLE[5:12]):
            batch = split_by_columns(rows, THREE_SITES) | {"east": TABLES["east"]}
            tasks = []
            for site in THREE_SITES:
                tasks.append(
                    start_join(
                        cluster, site, batch[site], model=fitted[site].model, match="intersect"
                    )
                )
                await (wait_for_connections(cluster, 1) if site == "east" else asyncio.sleep(0))
            east, *_ = await asyncio.gather(*tasks)
            assert set(east.ids.filter(east.matched)) == set(rows["id"])

    run_scenario(THREE_SITES, run_steps)


def test_cancelling_notifies_waiting_sites():
    async def run_steps(cluster):
        waiting = start_join(cluster, "east", TABLES["east"])
        await wait_for_connections(cluster, 1)
        await rpc.cancel_study(load_member(cluster, "north"), "study")
        with pytest.raises(RefusedError, match="north cancelled"):
            await waiting

    run_scenario(THREE_SITES, run_steps)


def test_a_second_connection_replaces_the_first():
    async def run_steps(cluster):
        first = start_join(cluster, "east", TABLES["east"])
        await wait_for_connections(cluster, 1)
        second = start_join(cluster, "east", TABLES["east"])
        with pytest.raises(RefusedError, match="in your place"):
            await first
        return await asyncio.gather(
            second, *(start_join(cluster, site, TABLES[site]) for site in THREE_SITES[1:])
        )

    assert_matches_local_fit(*run_scenario(THREE_SITES, run_steps))


def test_concurrent_studies_finish_with_a_relay_queue_limit_of_zero(monkeypatch):
    monkeypatch.setattr(service, "MAX_RELAY_QUEUE_BYTES", 0)

    async def run_steps(cluster):
        return await asyncio.gather(*(join_all_sites(cluster, TABLES, f"s{n}") for n in range(6)))

    assert_matches_local_fit(*(results["east"] for results in run_scenario(THREE_SITES, run_steps)))


def test_messages_larger_than_a_frame_and_a_window_are_chunked(monkeypatch):
    monkeypatch.setattr(
        "suel_server.study.compute_window_size", lambda parties: link.MIN_WINDOW_BYTES
    )
    table, _ = make_score_table(2500, 450)
    tables = split_by_columns(table, THREE_SITES)
    monkeypatch.setattr(fitting, "MAX_THREAD_PREDICTORS", 200)
    model = run_study(tables, method="average", timeout=90)["east"].model
    assert len(model.to_json()) > 4 << 20
    np.testing.assert_allclose(
        model.correlation, np.corrcoef(table.drop("id").to_numpy().T), atol=1e-5
    )


def test_a_sender_that_ignores_its_credit_is_stopped(monkeypatch):
    exchange_keys = EgressGuard.exchange_keys

    async def ignore_flow_control(guard, channel):
        await exchange_keys(guard, channel)
        if guard.me == "east":
            channel.window = 1 << 40
            await channel.send_message("north", "flood", bytes(64 << 20))
        await asyncio.Future()

    monkeypatch.setattr(EgressGuard, "exchange_keys", ignore_flow_control)
    assert all(
        "credit" in str(result) or "flow control" in str(result)
        for result in run_study(TABLES).values()
    )


def test_limits_on_studies_and_predictors_refuse_immediately(monkeypatch):
    monkeypatch.setattr(coordinator, "MAX_OPEN_STUDIES", 1)
    monkeypatch.setattr(messages, "MAX_STUDY_PREDICTORS", 5)

    async def run_steps(cluster):
        waiting = start_join(cluster, "east", TABLES["east"], "first")
        await wait_for_connections(cluster, 1)
        with pytest.raises(RefusedError, match="the limit"):
            await start_join(cluster, "east", TABLES["east"], "second")
        results = await join_all_sites(
            cluster, {site: TABLES[site] for site in THREE_SITES[1:]}, "first"
        )
        await asyncio.gather(waiting, return_exceptions=True)
        return results

    assert_all_failed(run_scenario(THREE_SITES, run_steps), RefusedError, "at most 5 predictors")


def test_sites_may_connect_to_an_alias_and_a_proxy_may_drop_idle_connections(monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{find_free_port()}")

    async def run_steps(cluster):
        with Proxy(cluster.daemon.port, idle_seconds=0.5) as proxy:
            roster = build_roster_with_address(cluster, f"localhost:{proxy.port}")
            early = [
                start_join(cluster, site, TABLES[site], roster=roster) for site in THREE_SITES[:2]
            ]
            await wait_until(lambda: proxy.cuts >= 4)
            return await asyncio.gather(*early, start_join(cluster, "south", TABLES["south"]))

    assert_matches_local_fit(*run_scenario(THREE_SITES, run_steps))


@contextmanager
def serve_plain_http():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)

        def send_forbidden():
            with server.accept()[0] as client:
                client.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")

        asyncio.get_running_loop().add_reader(server, send_forbidden)
        yield server.getsockname()[1]
        asyncio.get_running_loop().remove_reader(server)


def test_connection_errors_name_their_cause(monkeypatch):
    monkeypatch.setattr(session, "FIRST_CONTACT_TIMEOUT_SECONDS", 0.5)

    async def run_steps(cluster):
        roster, table = read_roster(cluster.roster), TABLES["east"]
        with pytest.raises(PeerError, match="Nobody is listening"):
            await start_join(
                cluster,
                "east",
                table,
                roster=build_roster_with_address(cluster, f"127.0.0.1:{find_free_port()}"),
            )
        with (
            serve_plain_http() as port,
            pytest.raises(PeerError, match="a proxy or another program"),
        ):
            await start_join(
                cluster,
                "east",
                table,
                roster=build_roster_with_address(cluster, f"127.0.0.1:{port}"),
            )
        other = PartyCertificate(
            Identity.generate_self_signed("other").certificate, roster.coordinator_address
        )
        with pytest.raises(RefusedError, match="wrong coordinator"):
            await start_join(cluster, "east", table, roster=replace(roster, coordinator=other))

        home = StateDirectory(cluster.roster.parent / "stranger")
        for age_days, expected_message in [
            (0, "not on the roster of the coordinator"),
            (5000, "expired on"),
        ]:
            unlisted = Identity.generate_self_signed(
                "stranger", now=datetime.now(UTC) - timedelta(age_days)
            )
            home.save_identity(unlisted)
            with pytest.raises(RefusedError, match="not on the roster as a site"):
                await start_join(cluster, "east", table, home=home.path)
            extended_roster = TrustStore.from_cards([*roster.cards, unlisted.card])
            with pytest.raises(RefusedError, match=expected_message):
                await start_join(cluster, "east", table, home=home.path, roster=extended_roster)

    run_scenario(THREE_SITES, run_steps)


def test_a_removed_site_is_disconnected_and_the_study_keeps_its_participants():
    async def run_steps(cluster):
        running_coordinator = cluster.daemon.coordinator
        waiting = start_join(cluster, "west", TABLES["east"])
        await wait_for_connections(cluster, 1)
        running_coordinator.set_roster(
            TrustStore.from_cards(
                [card for card in running_coordinator.roster.cards if card.name != "west"]
            )
        )
        with pytest.raises(RefusedError, match="not on the coordinator's roster"):
            await waiting
        (status,) = await rpc.fetch_status(load_member(cluster, "east"))
        assert status.participants == FOUR_SITES

    run_scenario(FOUR_SITES, run_steps)


def test_the_grpc_health_service_reports_serving():
    async def run_steps(cluster):
        async with open_grpc_channel(load_member(cluster, "east")) as channel:
            return await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())

    assert run_scenario(THREE_SITES, run_steps).status == health_pb2.HealthCheckResponse.SERVING
