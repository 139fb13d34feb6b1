"""The HTTP admin port, which serves /healthz, /metrics and a read-only status page."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from jinja2 import Environment, PackageLoader
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from suel.errors import InputError, SuelError
from suel_proto.address import is_loopback, split_address
from suel_server.coordinator import Coordinator

# Status, content type and body.
type HttpResponse = tuple[int, str, bytes]
MAX_LISTED_REFUSALS = 20
REQUEST_TIMEOUT_SECONDS = 10
PLAIN_TEXT_TYPE = "text/plain; charset=utf-8"
CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_templates = Environment(loader=PackageLoader("suel_server", "."), autoescape=True)


class _CoordinatorCollector(Collector):
    """Exposes a coordinator's state as Prometheus metrics."""

    def __init__(self, coordinator: Coordinator) -> None:
        """Store the `coordinator` to read at each scrape."""
        self._coordinator = coordinator

    def collect(self) -> Iterator[Metric]:
        """Yield the current metrics for studies, certificates, the relay and storage."""
        coordinator = self._coordinator
        state_counts = Counter(study.get_status().state for study in coordinator.studies.values())
        studies = GaugeMetricFamily("suel_studies", "Open studies.", labels=["state"])
        for state in ("waiting", "running"):
            studies.add_metric([state], state_counts[state])
        ended = CounterMetricFamily("suel_studies_ended", "Studies that ended.", labels=["state"])
        for state in ("finished", "failed", "cancelled"):
            ended.add_metric([state], coordinator.ended_counts[state])
        expiry = GaugeMetricFamily(
            "suel_certificate_expiry_timestamp_seconds", "When a card runs out.", labels=["party"]
        )
        for card in coordinator.roster.cards:
            expiry.add_metric([card.name], card.expiry_time.timestamp())
        yield from (studies, ended, expiry)
        yield GaugeMetricFamily(
            "suel_connected_sites", "Sites in open studies.", len(coordinator.site_connections)
        )
        yield GaugeMetricFamily(
            "suel_relay_queued_bytes", "Frames waiting.", coordinator.queued_bytes
        )
        yield CounterMetricFamily(
            "suel_relayed_bytes", "Frames taken in.", coordinator.relayed_bytes
        )
        yield GaugeMetricFamily(
            "suel_storage_healthy", "0 after a failed write.", coordinator.store.is_healthy
        )


def _render_health(coordinator: Coordinator) -> HttpResponse:
    """Return the 200 response for /healthz. Raise StorageError if the database is unwritable."""
    if not coordinator.store.is_healthy:
        # A trial write, which raises while the disk is still failing.
        coordinator.store.append_audit_event("storage checked")
    return 200, PLAIN_TEXT_TYPE, b"ok\n"


def _render_metrics(coordinator: Coordinator) -> HttpResponse:
    """Return the response for /metrics: process and coordinator metrics in Prometheus format."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_CoordinatorCollector(coordinator))
    return 200, CONTENT_TYPE_LATEST, generate_latest(registry)


def _render_status_page(coordinator: Coordinator) -> HttpResponse:
    """Return the response for /: an HTML page of the studies, recent refusals and the roster."""
    page = _templates.get_template("status.html").render(
        roster=coordinator.roster,
        studies=coordinator.list_statuses(coordinator.roster.coordinator),
        end_times=coordinator.store.read_end_times(),
        refusals=sorted(
            [*coordinator.rejected_clients, *coordinator.store.list_refusals(MAX_LISTED_REFUSALS)],
            reverse=True,
        ),
        now=time.time(),
        format_time=_format_time,
    )
    return 200, "text/html; charset=utf-8", page.encode()


def _format_time(unix_time: float) -> str:
    """Return `unix_time`, in seconds, as a UTC date and time."""
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M:%S} UTC"


PAGE_RENDERERS = {"/": _render_status_page, "/healthz": _render_health, "/metrics": _render_metrics}


def is_allowed_host(requested_host: str, bound_host: str, coordinator_address: str) -> bool:
    """Return whether to serve a request whose Host header is `requested_host`.

    This prevents DNS rebinding, by which a web page could reach the port under its own public name.
    If `bound_host` is loopback, only loopback names are allowed. Otherwise IP addresses, names
    without a dot and the server's own names are.
    """
    if is_loopback(bound_host):
        return is_loopback(requested_host)
    server_names = (bound_host, split_address(coordinator_address)[0], socket.gethostname())
    is_ipv4_address = requested_host.replace(".", "").isdecimal()
    is_server_name = requested_host.lower() in {name.lower() for name in server_names}
    return "." not in requested_host or is_ipv4_address or is_server_name


@contextmanager
def serve_admin_port(coordinator: Coordinator, address: str) -> Iterator[int]:
    """Serve the admin pages at `address` from a background thread, and yield the bound port.

    Pages are rendered on the coordinator's event loop, so a response also shows that it is alive.
    """
    loop = asyncio.get_running_loop()
    host, port = split_address(address)

    async def handle_request(path: str, requested_host: str) -> HttpResponse:
        """Return the page at `path`, or a 403, 404 or 503 response that says what is wrong."""
        if not is_allowed_host(requested_host, host, coordinator.roster.coordinator_address):
            return (
                403,
                PLAIN_TEXT_TYPE,
                b"Ask for this page as localhost, or by the server's own address.\n",
            )
        if path not in PAGE_RENDERERS:
            return 404, PLAIN_TEXT_TYPE, b"The pages are /, /healthz and /metrics.\n"
        try:
            return PAGE_RENDERERS[path](coordinator)
        except SuelError as error:
            return 503, PLAIN_TEXT_TYPE, f"{error}\n".encode()

    class Handler(BaseHTTPRequestHandler):
        """Forwards HTTP requests from the server's threads to the event loop."""

        timeout = REQUEST_TIMEOUT_SECONDS

        def do_GET(self) -> None:
            """Write the response to a GET request, or only its headers for a HEAD request."""
            requested_host = self.headers.get("Host", host).rsplit(":", 1)[0].strip("[]")
            coroutine = handle_request(self.path.partition("?")[0], requested_host)
            future = asyncio.run_coroutine_threadsafe(coroutine, loop)
            status, content_type, body = future.result(REQUEST_TIMEOUT_SECONDS)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", CONTENT_SECURITY_POLICY)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, format: str, *args: object) -> None:
            """Discard the access log, which metric scrapes would flood."""

    class Server(ThreadingHTTPServer):
        """Listens on IPv6 or IPv4, according to the host in `address`."""

        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise InputError(
            f"Cannot open the admin port {address}: {error.strerror}. Choose another with --admin."
        ) from None
    with server:
        Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
