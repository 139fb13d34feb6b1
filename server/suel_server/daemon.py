"""Runs the coordinator as a gRPC server with mutual TLS, a health service and roster reloading."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from suel.errors import InputError, SuelError
from suel_proto.crypto.identity import Identity
from suel_proto.crypto.trust_store import TrustStore
from suel_proto.tasks import cancel_and_wait
from suel_proto.transport.link import CHANNEL_OPTIONS
from suel_proto.v1.coordinator_pb2_grpc import add_CoordinatorServiceServicer_to_server
from suel_server.coordinator import Coordinator
from suel_server.service import CoordinatorServicer
from suel_server.store import CoordinatorStore, log

HEALTH_SERVICE_NAMES = ["", "suel_proto.v1.CoordinatorService"]
MAX_CONCURRENT_RPCS = 4_096
POLL_INTERVAL_SECONDS = 0.5
SHUTDOWN_GRACE_SECONDS = 1
SERVER_OPTIONS = [
    *CHANNEL_OPTIONS,
    # Otherwise a second daemon would silently take half of this one's connections.
    ("grpc.so_reuseport", 0),
    ("grpc.max_concurrent_streams", 16),
]

# Returns the current roster and the coordinator's identity on it.
type CredentialsLoader = Callable[[], tuple[TrustStore, Identity]]


class Daemon:
    """Holds a running `coordinator` and its bound `port`, and keeps its roster and TLS current."""

    def __init__(self, load_credentials: CredentialsLoader, store: CoordinatorStore) -> None:
        """Create the coordinator from `store` and the roster that `load_credentials` returns."""
        self._load_credentials = load_credentials
        roster, identity = load_credentials()
        identity.card.check_validity_period(datetime.now(UTC))
        self._initial_tls_config = _build_tls_config(roster, identity)
        self._pending_tls_config: grpc.ServerCertificateConfiguration | None = None
        self._logged_warnings: set[str] = set()
        self.coordinator = Coordinator(roster, store)
        self.port = 0

    def build_server_credentials(self) -> grpc.ServerCredentials:
        """Return mutual-TLS credentials that pick up each reloaded roster without a restart."""

        def take_pending_config() -> grpc.ServerCertificateConfiguration | None:
            """Return the TLS configuration of a reloaded roster once, and otherwise None."""
            config, self._pending_tls_config = self._pending_tls_config, None
            return config

        return grpc.dynamic_ssl_server_credentials(
            self._initial_tls_config,
            take_pending_config,  # type: ignore[arg-type]
            require_client_authentication=True,
        )

    def reload_roster(self) -> None:
        """Load the roster, apply it if it has changed, and disconnect sites that it excludes.

        An invalid roster leaves the old one in force. That error and each warning of a
        certificate's expiry is logged once.
        """
        coordinator = self.coordinator
        now = datetime.now(UTC)
        warnings = {card.get_expiry_warning(now) or "" for card in coordinator.roster.cards} - {""}
        try:
            roster, identity = self._load_credentials()
            if roster != coordinator.roster:
                self._pending_tls_config = _build_tls_config(roster, identity)
                coordinator.set_roster(roster)
                coordinator.store.append_audit_event(
                    "roster reloaded", detail=roster.compute_fingerprint()
                )
        except SuelError as error:
            warnings.add(str(error))
        coordinator.disconnect_unauthorized_sites()
        for warning in warnings - self._logged_warnings:
            log.warning("roster", extra={"fields": {"detail": warning}})
        self._logged_warnings = warnings


@asynccontextmanager
async def serve_coordinator(
    load_credentials: CredentialsLoader, home: Path, listen_address: str
) -> AsyncIterator[Daemon]:
    """Serve on `listen_address` with the database in `home`, until the block exits.

    Open studies stay open afterwards, and their sites reconnect after a restart.
    """
    with closing(CoordinatorStore(home)) as store:
        daemon = Daemon(load_credentials, store)
        server = grpc.aio.server(
            options=SERVER_OPTIONS, maximum_concurrent_rpcs=MAX_CONCURRENT_RPCS
        )
        health_servicer = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
        servicer = CoordinatorServicer(daemon.coordinator)
        add_CoordinatorServiceServicer_to_server(servicer, server)
        poller = asyncio.create_task(_poll_health_and_roster(daemon, health_servicer))
        try:
            try:
                daemon.port = server.add_secure_port(
                    listen_address, daemon.build_server_credentials()
                )
            except RuntimeError:
                raise InputError(
                    f"Cannot listen on {listen_address}: the port is taken, or the address is not "
                    "this machine's. Stop the other program, or choose another with --listen."
                ) from None
            await server.start()
            yield daemon
        finally:
            await cancel_and_wait(poller)
            daemon.coordinator.suspend_studies()
            servicer.shutdown_event.set()
            await server.stop(SHUTDOWN_GRACE_SECONDS)


async def _poll_health_and_roster(
    daemon: Daemon, health_servicer: health.aio.HealthServicer
) -> None:
    """Publish the store's health to `health_servicer` and reload the roster, until cancelled."""
    statuses = health_pb2.HealthCheckResponse
    while True:
        status = statuses.SERVING if daemon.coordinator.store.is_healthy else statuses.NOT_SERVING
        for service in HEALTH_SERVICE_NAMES:
            await health_servicer.set(service, status)
        daemon.reload_roster()
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


def _build_tls_config(
    roster: TrustStore, identity: Identity
) -> grpc.ServerCertificateConfiguration:
    """Return a TLS configuration that presents `identity` and trusts only the `roster`."""
    key_pair = (identity.export_key_pem(), identity.card.pem)
    trusted_certificates = b"".join(card.pem for card in roster.cards)
    return grpc.ssl_server_certificate_configuration([key_pair], trusted_certificates)
