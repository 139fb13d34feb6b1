"""Opens the gRPC channel to the coordinator, and diagnoses why a connection fails."""

import asyncio
import os
import re
import socket
import ssl
from datetime import UTC, datetime
from hashlib import sha256
from ipaddress import ip_address, ip_network

import grpc

from suel.errors import InputError, PeerError, RefusedError, SuelError
from suel_client.storage.state_directory import ConsortiumMember
from suel_proto.address import is_loopback, split_address
from suel_proto.crypto.identity import TLS_NAME
from suel_proto.transport.link import CHANNEL_OPTIONS
from suel_proto.transport.messages import sanitize_peer_text

PROBE_TIMEOUT_SECONDS = 5
PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
NO_PROXY_VARIABLES = ("no_grpc_proxy", "no_proxy", "NO_PROXY")


def open_grpc_channel(member: ConsortiumMember) -> grpc.aio.Channel:
    """Return a mutual-TLS channel from `member` to the coordinator whose certificate it pins.

    Raises if either certificate is outside its validity period. The channel connects on first use.
    """
    identity = member.identity
    coordinator = member.roster.coordinator
    now = datetime.now(UTC)
    identity.card.check_validity_period(now)
    coordinator.check_validity_period(now)
    host, _ = split_address(member.roster.coordinator_address)
    return grpc.aio.secure_channel(
        f"dns:///{member.roster.coordinator_address}",
        grpc.ssl_channel_credentials(coordinator.pem, identity.export_key_pem(), identity.card.pem),
        [
            *CHANNEL_OPTIONS,
            ("grpc.ssl_target_name_override", TLS_NAME),
            ("grpc.enable_http_proxy", int(bool(find_proxy_variable(host)))),
            ("grpc.service_config_disable_resolution", 1),
            # With retries, gRPC would buffer each frame, and replaying one is never valid.
            ("grpc.enable_retries", 0),
            # A fresh channel must not inherit another's back-off.
            ("grpc.use_local_subchannel_pool", 1),
        ],
    )


def find_proxy_variable(host: str) -> str | None:
    """Return the name of the environment variable that sets the proxy for `host`, or None."""
    no_proxy = next(filter(None, map(os.environ.get, NO_PROXY_VARIABLES)), "")
    entries = [entry.strip() for entry in no_proxy.split(",")]
    if is_loopback(host) or any(_matches_no_proxy_entry(entry, host) for entry in entries):
        return None
    return next((name for name in PROXY_VARIABLES if os.environ.get(name)), None)


def _matches_no_proxy_entry(entry: str, host: str) -> bool:
    """Return whether the `no_proxy` `entry`, a network, a domain suffix or "*", covers `host`."""
    try:
        return ip_address(host) in ip_network(entry, strict=False)
    except ValueError:
        domain = re.sub(r"^\*?\.|:\d+$", "", entry.lower())
        return entry == "*" or (bool(domain) and f".{host.lower()}".endswith(f".{domain}"))


def translate_rpc_error(error: grpc.aio.AioRpcError) -> SuelError | None:
    """Return the SuelError for the coordinator's status in `error`, or None if the link failed."""
    error_types: dict[grpc.StatusCode, type[SuelError]] = {
        grpc.StatusCode.INVALID_ARGUMENT: InputError,
        grpc.StatusCode.PERMISSION_DENIED: RefusedError,
        grpc.StatusCode.DATA_LOSS: PeerError,
    }
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return RefusedError("The coordinator speaks another protocol. Upgrade whichever is older.")
    error_type = error_types.get(error.code())
    return error_type(sanitize_peer_text(error.details() or "")) if error_type else None


async def diagnose_connection(member: ConsortiumMember) -> SuelError:
    """Return an error that explains why `member` cannot connect to the coordinator.

    gRPC reports most failures as "Socket closed", so this probes each network layer itself.
    """
    address = member.roster.coordinator_address
    host, port = split_address(address)
    error = await asyncio.to_thread(_probe_coordinator, member, host, port)
    proxy_variable = find_proxy_variable(host)
    if proxy_variable and isinstance(error, PeerError):
        return PeerError(
            f"Cannot reach the coordinator at {address} through the proxy named in "
            f"{proxy_variable}. Have the proxy allow it, or add {host} to no_proxy. "
            f"Without it: {error}"
        )
    return error


def _probe_coordinator(member: ConsortiumMember, host: str, port: int) -> SuelError:
    """Try DNS, TCP and TLS to `host` and `port`, and return an error for the first that fails."""
    address = member.roster.coordinator_address
    try:
        tcp_socket = socket.create_connection((host, port), PROBE_TIMEOUT_SECONDS)
    except socket.gaierror:
        return PeerError(f"The name {host} is not known here. Check the roster's address.")
    except ConnectionRefusedError:
        return PeerError(
            f"Nobody is listening at {address}. Ask its operator to run `suel serve`, or check "
            "the roster's address."
        )
    except OSError as error:
        return PeerError(f"Cannot reach {address}: {error}. Check that your firewall lets you out.")
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The pinned certificate is compared below, and this connection carries no message.
    tls_context.check_hostname = False
    tls_context.verify_mode = ssl.CERT_NONE
    tls_context.set_alpn_protocols(["h2"])
    tls_context.load_cert_chain(member.home.get_key_path(member.identity))
    with tcp_socket:
        try:
            tls_socket = tls_context.wrap_socket(tcp_socket)
        except OSError:
            return PeerError(
                f"What answers at {address} does not speak TLS: a proxy or another program is in "
                "the way. Have it pass the connection through as plain TCP."
            )
        with tls_socket:
            return _diagnose_tls_session(member, tls_socket)


def _diagnose_tls_session(member: ConsortiumMember, tls_socket: ssl.SSLSocket) -> SuelError:
    """Return the error that the completed handshake on `tls_socket` indicates.

    That is a RefusedError if the server is not the roster's coordinator or rejects `member`'s
    certificate, and otherwise a PeerError for an unreliable network.
    """
    address = member.roster.coordinator_address
    if sha256(tls_socket.getpeercert(True) or b"").digest() != member.roster.coordinator.digest:
        return RefusedError(
            f"The server at {address} is not the coordinator on your roster. Either it is the "
            "wrong coordinator, your roster is old, or a proxy is opening the TLS connection."
        )
    try:
        # An HTTP/2 server sends the first frame, but only if it accepts the client's certificate.
        is_accepted = bool(tls_socket.recv(1))
    except OSError as error:
        is_accepted = isinstance(error, TimeoutError)
    if is_accepted:
        return PeerError(f"The connection to {address} keeps breaking. Check the network.")
    return RefusedError(
        f"{member.name} is not on the roster of the coordinator at {address}. Get the current "
        "roster, or if you are new, send its operator your card. If you are listed, have the "
        "operator check the coordinator's clock."
    )
