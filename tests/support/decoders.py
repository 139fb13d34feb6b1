"""Every decoder of what another party sends, for the property tests and for the fuzzer.

Each takes bytes, and must return or raise a SuelError. Each has a valid example to mutate.
"""

import asyncio
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

import suel
from suel.statistics.moments import Moments
from suel_client.study import fitting as site_fitting
from suel_client.study import schema
from suel_proto.config.study_config import StudyConfig
from suel_proto.crypto.handshake import Handshake
from suel_proto.crypto.identity import Identity, PartyCertificate
from suel_proto.crypto.keys import AeadCipher
from suel_proto.crypto.trust_store import TrustStore, cards_from_toml
from suel_proto.mpc import field
from suel_proto.psi.group import SecretScalar, hash_to_point
from suel_proto.transport import messages
from suel_proto.transport.link import MIN_WINDOW_BYTES, Link
from suel_proto.transport.messages import COORDINATOR
from suel_proto.v1 import coordinator_pb2 as wire
from suel_proto.v1 import payloads_pb2 as payloads
from suel_server import fitting
from suel_server.coordinator import Coordinator
from suel_server.service import CoordinatorServicer
from suel_server.site_connection import SiteConnection
from suel_server.store import CoordinatorStore

IDENTITIES = {name: Identity.generate_self_signed(name) for name in "abc"}
TRUST_STORE = TrustStore.from_cards(
    [
        PartyCertificate(Identity.generate_self_signed("hub").certificate, "127.0.0.1:1"),
        *(identity.card for identity in IDENTITIES.values()),
    ]
)
CONFIG = StudyConfig().resolve_defaults(list(IDENTITIES))
SCORES = np.random.default_rng(0).standard_normal((50, 1)) + np.random.default_rng(1).random(
    (50, 3)
)
MODEL = suel.fit(SCORES)
FIT_REQUEST = payloads.FitRequest(
    names="xyz",
    directions={"x": 1},
    moments=messages.encode_moments(Moments.from_array(tuple("xyz"), SCORES)),
)
MANIFEST = payloads.Manifest(names="xy", directions={"x": 1}, suppressed_columns="z")
HELLO = wire.Hello(
    protocol=messages.PROTOCOL_VERSION,
    study="s",
    terms=CONFIG.to_json(),
    certificates=TRUST_STORE.hash_certificates(IDENTITIES),
)


def create_handshake(site):
    """Return a new Handshake for `site`, for the first attempt of the test study."""
    return Handshake(IDENTITIES[site], TRUST_STORE, "s", CONFIG, list(IDENTITIES), 1)


def decode_offer(data):
    """Accept `data` as the key offer of the site "b"."""
    handshake = create_handshake("a")
    handshake.accept_offers(
        {"a": handshake.create_offer(), "b": messages.parse_message(payloads.Offer, data)}
    )


def decode_manifest(data):
    """Merge `data`, as the Manifest of the site "b", in both a column and a row split."""
    manifests = {"a": MANIFEST, "b": messages.parse_message(payloads.Manifest, data)}
    schema.build_column_schema(
        manifests, "a", dict.fromkeys(MANIFEST.suppressed_columns, "reason"), 50
    )
    schema.merge_manifests(MANIFEST.SerializeToString(), data)


def decode_frames(data):
    """Receive a message from the coordinator, given `data` as a Bundle of its frames."""

    async def receive_message():
        link = Link("a", 1, MIN_WINDOW_BYTES, lambda message: None)
        for part in messages.parse_message(payloads.Bundle, data).parts:
            link.handle_incoming(COORDINATOR, messages.parse_message(wire.Frame, part))
        link.handle_incoming(COORDINATOR, wire.Frame(last=True))
        await link.receive_message(COORDINATOR, "step", MIN_WINDOW_BYTES)

    asyncio.run(receive_message())


def decode_join_requests(data):
    """Feed `data`, a Bundle of one site's requests, to a coordinator with two other sites."""

    async def iter_requests():
        for part in messages.parse_message(payloads.Bundle, data).parts:
            yield messages.parse_message(wire.JoinRequest, part)
            await asyncio.sleep(0)

    async def serve_requests(store):
        coordinator = Coordinator(TRUST_STORE, store)
        for site in "bc":
            coordinator.join_study(SiteConnection(TRUST_STORE.sites[site]), HELLO)
        try:
            await CoordinatorServicer(coordinator)._read_requests(
                SiteConnection(TRUST_STORE.sites["a"]), iter_requests()
            )
        finally:
            coordinator.suspend_studies()

    with (
        tempfile.TemporaryDirectory() as directory,
        closing(CoordinatorStore(Path(directory))) as store,
    ):
        asyncio.run(serve_requests(store))


def bundle_messages(*parts):
    """Serialize the protobuf messages `parts` as one Bundle."""
    return messages.encode_bundle(*(part.SerializeToString() for part in parts))


def decode_text(data):
    """Decode `data` as UTF-8, replacing invalid bytes."""
    return data.decode(errors="replace")


# Each decoder and a valid input for it, by name.
DECODERS = {
    "roster": (
        lambda data: TrustStore.from_cards(
            cards_from_toml(decode_text(data))
        ).compute_fingerprint(),
        TRUST_STORE.to_toml().encode(),
    ),
    "terms": (
        lambda data: StudyConfig.parse_fields(decode_text(data)).resolve_defaults(list(IDENTITIES)),
        CONFIG.to_json().encode(),
    ),
    "offer": (decode_offer, create_handshake("b").create_offer().SerializeToString()),
    "bundle": (lambda data: messages.decode_bundle(data, 2), messages.encode_bundle(b"a", b"b")),
    "ciphertext": (
        lambda data: AeadCipher(bytes(32), "a").decrypt_frame(data, b""),
        AeadCipher(bytes(32), "a").encrypt_frame(b"x", b""),
    ),
    "shares": (lambda data: field.decode_integers(field.from_bytes(data, (3, 2))), bytes(16)),
    "sums": (
        lambda data: field.decode_floats(field.from_bytes(data, (field.FLOAT_PRIME_COUNT, 1))),
        bytes(272),
    ),
    "points": (
        lambda data: SecretScalar().multiply_point(data.ljust(32)[:32]),
        hash_to_point(b"x"),
    ),
    "scores": (lambda data: messages.floats_from_bytes(data, 3), SCORES[:2].tobytes()),
    "manifest": (decode_manifest, MANIFEST.SerializeToString()),
    "fit_request": (
        lambda data: fitting.fit_to_json(CONFIG, messages.parse_message(payloads.FitRequest, data)),
        FIT_REQUEST.SerializeToString(),
    ),
    "model": (
        lambda data: site_fitting.verify_model(data, list(MODEL.weights), 50, MODEL),
        MODEL.to_json().encode(),
    ),
    "failure": (
        lambda data: messages.decode_failure(messages.parse_message(wire.Failure, data)),
        wire.Failure(kind=wire.FAILURE_KIND_INPUT, reason="why").SerializeToString(),
    ),
    "frames": (
        decode_frames,
        bundle_messages(
            wire.Frame(data=bytes(MIN_WINDOW_BYTES // 4)), wire.Frame(data=b"two", last=True)
        ),
    ),
    "requests": (
        decode_join_requests,
        bundle_messages(
            wire.JoinRequest(hello=HELLO),
            wire.JoinRequest(frame=wire.Frame(attempt=1, data=b"offer", last=True)),
            wire.JoinRequest(frame=wire.Frame(attempt=1, peer="b", data=b"share")),
            wire.JoinRequest(credit=wire.Credit(attempt=1, peer="c", size=9)),
            wire.JoinRequest(heartbeat=wire.Heartbeat(stage="fitting", waiting_for="b")),
            wire.JoinRequest(failure=wire.Failure(kind=wire.FAILURE_KIND_PEER, reason="why")),
        ),
    ),
}


def run_decoder(name, data):
    """Run the decoder called `name` on `data`, ignoring any SuelError."""
    with suppress(suel.SuelError):
        DECODERS[name][0](data)
