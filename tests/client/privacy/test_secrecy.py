"""What a curious coordinator and t holders see, and what a cheating coordinator can do."""

import asyncio
import logging
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import grpc
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy import stats

from suel import PeerError, RefusedError, SuelError
from suel_client.connection import rpc
from suel_client.connection.connector import open_grpc_channel
from suel_client.storage.state_directory import ConsortiumMember, StateDirectory, read_roster
from suel_proto.config.study_config import StudyConfig
from suel_proto.crypto.identity import Identity
from suel_proto.mpc import field
from suel_proto.transport import messages
from suel_proto.transport.link import Link
from suel_proto.transport.messages import COORDINATOR
from suel_proto.v1 import coordinator_pb2 as wire
from suel_proto.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from suel_proto.v1.payloads_pb2 import Offer
from suel_server import coordinator, fitting
from suel_server.site_connection import SiteConnection
from support.consortium import make_score_table, split_by_columns, split_by_rows
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    assert_all_failed,
    join_all_sites,
    run_scenario,
    run_study,
    start_join,
)

TABLES = split_by_columns(make_score_table(400, 6, groups=3)[0], THREE_SITES)


def residues_of(message):
    """As fractions. Only a message of residues has no word with its top bit set."""
    if len(message) % 8 or np.frombuffer(message, "<i8").min() < 0:
        return np.frombuffer(message, "<u4") / 2**32
    return field.from_bytes(message, (len(message) // 8 * 3,)) / 2**field.RESIDUE_BITS


@pytest.mark.parametrize(
    "terms",
    [{"joint_scores": True}, {"match": "intersect"}, {"split": "rows"}],
    ids=str,
)
@pytest.mark.parametrize("exact", [False, True])
def test_the_coordinator_and_t_holders_see_only_noise_and_outputs(views, caplog, terms, exact):
    caplog.set_level(logging.INFO)
    sites, curious = ["a", "b", "c", "d", "e"], {"a", "b"}
    table, _ = make_score_table(500, 15, groups=5)
    tables = (split_by_rows if "split" in terms else split_by_columns)(table, sites)

    async def scenario(cluster):
        ends = await join_all_sites(cluster, tables, exact=exact, **terms)
        return ends, [path.read_bytes() for path in (cluster.roster.parent / "hub").iterdir()]

    ends, stored = run_scenario(sites, scenario)
    requests, opened = views
    honest = [
        entry for entry in opened if entry[0] in {*curious, COORDINATOR} and entry[1] not in curious
    ]
    everything = (
        b"".join([*(r.SerializeToString() for r in requests), *(m for *_, m in honest), *stored])
        + caplog.text.encode()
    )
    assert b"sample-" not in everything
    for site in sorted({*sites} - curious):
        own, model = tables[site].drop("id"), ends[site].model
        z = model.transform.select_columns(own.columns).standardise_block(own.to_numpy())
        # A clipped score reads "5.0", which is public and short enough to turn up in ciphertext.
        for value in [*own.to_numpy()[:20].ravel(), *z[:20][abs(z[:20]) % 0.5 > 0]]:
            assert value.tobytes() not in everything
            assert str(value).encode()[:14] not in everything
        for column in model.transform.columns:
            assert "split" in terms or str(column.centre).encode() not in everything

    # In an exact study, the masked opening of the products follows each site's own block.
    last = {(me, peer): m for me, peer, step, m in honest if step == "products 1, part"}
    for message in last.values():
        assert stats.kstest(residues_of(message).ravel(), "uniform").pvalue > 1e-6
    assert last
    sealed = b"".join(r.frame.data for r in requests if r.frame.peer)
    assert stats.chisquare(np.bincount(np.frombuffer(sealed, np.uint8))).pvalue > 1e-6
    steps = {"split": ["products 1, part"], "match": ["products 1"]}
    for step in steps.get(next(iter(terms)), [*steps["match"], "joint scores 1, part"]):
        seen = [message for _, _, name, message in honest if name == step]
        assert seen, step
        for message in seen:
            assert stats.kstest(residues_of(message).ravel(), "uniform").pvalue > 1e-6, step


def test_two_attempts_on_the_same_scores_share_no_frame(views):
    run_study(TABLES), run_study(TABLES)
    shares = [message for _, _, step, message in views[1] if step == "products 1"]
    assert len(shares) == 6
    assert len({message[:8] for message in shares}) == 6


def test_a_swapped_key_fails_the_study(monkeypatch):
    send = Link.send_message

    async def swapping(self, peer, step, payload):
        if step == "offers" and peer == "south":
            first, *rest = messages.decode_bundle(payload, 3)
            offer = Offer.FromString(first)
            offer.key = X25519PrivateKey.generate().public_key().public_bytes_raw()
            payload = messages.encode_bundle(offer.SerializeToString(), *rest)
        await send(self, peer, step, payload)

    monkeypatch.setattr(Link, "send_message", swapping)
    assert_all_failed(run_study(TABLES), RefusedError, "signature of east")


def test_sites_with_different_terms_cannot_be_passed_off_as_agreeing(monkeypatch):
    monkeypatch.setattr(coordinator, "check_same_terms", lambda *_: None)

    async def scenario(cluster):
        limits = {"east": {"min_overlap": 0}}
        jobs = [start_join(cluster, s, TABLES[s], limits=limits.get(s)) for s in THREE_SITES]
        return dict(
            zip(THREE_SITES, await asyncio.gather(*jobs, return_exceptions=True), strict=True)
        )

    assert_all_failed(run_scenario(THREE_SITES, scenario), RefusedError, "does not fit these terms")


def test_a_participant_cannot_be_left_out(monkeypatch):
    announce = SiteConnection.replace_queue

    def dropping(self, news):
        if news.HasField("start"):
            del news.start.parties[3:]
        announce(self, news)

    monkeypatch.setattr(SiteConnection, "replace_queue", dropping)
    ends = run_study(split_by_rows(make_score_table(400, 5)[0], FOUR_SITES), split="rows")
    assert_all_failed(ends, RefusedError, "other participants")


def altered(frame):
    frame.data = bytes([frame.data[0] ^ 1]) + frame.data[1:]
    return [frame]


def cut_short(frame):
    frame.last = not frame.last
    return [frame]


@pytest.mark.parametrize("position", [0, 4])
@pytest.mark.parametrize("tamper", [altered, cut_short, lambda f: [f, f], lambda f: []])
def test_an_altered_replayed_or_dropped_frame_fails_the_study(monkeypatch, tamper, position):
    post, count = SiteConnection.enqueue_message, iter(range(10**6))

    def tampering(self, message):
        aimed = isinstance(message, wire.Frame) and (message.peer, self.name) == ("east", "south")
        for frame in tamper(message) if aimed and next(count) == position else [message]:
            post(self, frame)

    monkeypatch.setattr(SiteConnection, "enqueue_message", tampering)
    ends = run_study(TABLES, timeout=1.5)
    assert all(isinstance(end, RefusedError | PeerError) for end in ends.values()), ends
    assert next(count) > position


@pytest.mark.parametrize(
    "lie",
    [
        lambda model: replace(model, weights={**model.weights, "p0": model.weights["p0"] * 1.01}),
        lambda model: replace(model, rows=model.rows + 1),
        lambda model: replace(model, counts=model.counts - 1),
    ],
)
@pytest.mark.parametrize("split", ["columns", "rows"])
def test_a_coordinator_that_lies_about_weights_or_counts_is_caught(monkeypatch, lie, split):
    honest = fitting.fit_study_model
    monkeypatch.setattr(fitting, "fit_study_model", lambda *given: lie(honest(*given)))
    tables = (
        TABLES if split == "columns" else split_by_rows(make_score_table(400, 5)[0], THREE_SITES)
    )
    assert_all_failed(
        run_study(tables, split=split), RefusedError, "does not follow from the totals"
    )


def test_an_aggregator_that_forges_a_total_is_caught(monkeypatch):
    send = Link.send_message

    async def forging(self, peer, step, payload):
        if (self._local_party, step) == ("east", "histograms 1, result"):
            payload = bytes(field.to_bytes(field.encode_integers(np.array([10**6]))))
        await send(self, peer, step, payload)

    monkeypatch.setattr(Link, "send_message", forging)
    ends = run_study(split_by_rows(make_score_table(400, 5)[0], THREE_SITES), split="rows")
    assert_all_failed(ends, RefusedError, "different totals")


def test_a_certificate_that_a_member_issues_in_anothers_name_gets_nowhere():
    async def scenario(cluster):
        roster, home = read_roster(cluster.roster), StateDirectory(cluster.homes["east"])
        east, key, now = (
            home.load_site_member(roster).identity,
            Identity.generate_self_signed("x").private_key,
            datetime.now(UTC),
        )
        subject = roster.sites["north"].certificate.subject
        forged = (
            x509.CertificateBuilder(east.certificate.subject, subject, key.public_key(), 7)
            .not_valid_before(now - timedelta(1))
            .not_valid_after(now + timedelta(1))
            .sign(east.private_key, hashes.SHA256())
        )
        impostor = Identity(forged, key)
        home.save_identity(impostor)
        with pytest.raises(RefusedError, match="not on the roster"):
            await rpc.fetch_status(ConsortiumMember(impostor, roster, home))
        # The second line of defence, should TLS ever let it through.
        with pytest.raises(RefusedError, match="not on the coordinator's roster"):
            cluster.daemon.coordinator.authenticate_certificate(impostor.card)

    run_scenario(THREE_SITES, scenario)


def test_results_go_to_participants_only():
    async def scenario(cluster):
        await join_all_sites(cluster, TABLES, participants=THREE_SITES)
        east, west = (
            StateDirectory(cluster.homes[s]).load_site_member(read_roster(cluster.roster))
            for s in FOUR_SITES[::3]
        )
        assert b"weights" in await rpc.fetch_result(east, "study")
        assert await rpc.fetch_status(west) == []
        for call in (rpc.fetch_result, rpc.fetch_status, rpc.cancel_study):
            with pytest.raises(SuelError, match="no study named"):
                await call(west, "study")

    run_scenario(FOUR_SITES, scenario)


def test_private_keys_do_not_print():
    identity = Identity.generate_self_signed("east")
    assert "key" not in repr(identity).lower()


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        (lambda hello: [replace_field(hello, protocol=99)], "protocol 99"),
        (lambda hello: [replace_field(hello, terms="[" * 10**5)], "cannot be used"),
        (lambda hello: [replace_field(hello, study="../etc")], "cannot name a study"),
        (lambda hello: [replace_field(hello, certificates=b"old")], "Get the current roster"),
        (lambda hello: [wire.JoinRequest(hello=hello)] * 2, "no place here"),
    ],
)
def test_a_malformed_greeting_gets_a_clear_refusal(requests, words):
    async def scenario(cluster):
        roster = read_roster(cluster.roster)
        hello = wire.Hello(
            protocol=messages.PROTOCOL_VERSION,
            study="study",
            terms=StudyConfig().resolve_defaults(THREE_SITES).to_json(),
            certificates=roster.hash_certificates(THREE_SITES),
        )
        async with open_grpc_channel(
            StateDirectory(cluster.homes["east"]).load_site_member(roster)
        ) as channel:
            call = CoordinatorServiceStub(channel).Join()
            for request in requests(hello):
                await call.write(request)
            while (response := await call.read()) is not grpc.aio.EOF:
                if response.HasField("failure"):
                    return response.failure.reason
        return "no answer"

    assert words in run_scenario(THREE_SITES, scenario)


def replace_field(hello, **changes):
    request = wire.JoinRequest(hello=hello)
    request.hello.MergeFrom(wire.Hello(**changes))
    return request
