"""`suel serve`: the coordinator with its roster file, admin port, log and signals."""

import asyncio
import signal
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

from suel.errors import InputError
from suel_client.storage.state_directory import StateDirectory, read_roster
from suel_proto.address import is_loopback, split_address
from suel_proto.crypto.identity import Identity
from suel_proto.crypto.trust_store import TrustStore
from suel_server.admin import serve_admin_port
from suel_server.daemon import CredentialsLoader, serve_coordinator
from suel_server.logs import configure_json_logging
from suel_server.store import log


async def serve_until_stopped(
    home: StateDirectory, roster_file: Path, listen: str | None, admin: str | None
) -> None:
    """Run the coordinator of `home` and its admin server until SIGTERM or SIGINT.

    `listen` and `admin` are HOST:PORT addresses. They default to the port in `roster_file`, and to
    the next port on loopback. SIGHUP reloads the roster.
    """
    load_trust = _make_trust_loader(home, roster_file)
    stopped, loop = asyncio.Event(), asyncio.get_running_loop()
    roster, _ = load_trust()
    host, port = split_address(listen or roster.coordinator_address)
    listen = listen or (roster.coordinator_address if is_loopback(host) else f"[::]:{port}")
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stopped.set)
    configure_json_logging()
    async with serve_coordinator(load_trust, home.path, listen) as daemon:
        loop.add_signal_handler(signal.SIGHUP, daemon.reload_roster)
        with ExitStack() as stack:
            admin_address = admin or f"127.0.0.1:{daemon.port % 65535 + 1}"
            try:
                admin_port_number = stack.enter_context(
                    serve_admin_port(daemon.coordinator, admin_address)
                )
            except InputError:
                if admin:
                    raise
                # The default port is in use, which must not prevent start-up.
                admin_port_number = stack.enter_context(
                    serve_admin_port(daemon.coordinator, "127.0.0.1:0")
                )
            fields = {
                "listen": f"{listen.rpartition(':')[0]}:{daemon.port}",
                "admin": f"http://{admin_address.rpartition(':')[0]}:{admin_port_number}",
                "fingerprint": roster.compute_fingerprint(),
            }
            log.info("listening", extra={"fields": fields})
            await stopped.wait()
    log.info("stopped")


def _make_trust_loader(home: StateDirectory, roster_file: Path) -> CredentialsLoader:
    """Return a function that loads the roster and the coordinator's identity from `home`.

    It reads `roster_file` again only if the file has changed.
    """

    @lru_cache(maxsize=1)
    def read_roster_version(version: object) -> tuple[TrustStore, Identity]:
        """Read the roster and the identity. `version` only keys the cache."""
        member = home.load_coordinator_member(read_roster(roster_file))
        return member.roster, member.identity

    def load_trust() -> tuple[TrustStore, Identity]:
        """Return the current roster and the coordinator's identity."""
        try:
            stat = roster_file.stat()
        except OSError:
            return read_roster_version(object())
        return read_roster_version((stat.st_ino, stat.st_mtime_ns, stat.st_size))

    return load_trust
