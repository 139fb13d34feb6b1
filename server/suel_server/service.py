"""The coordinator's gRPC service, which authenticates callers and dispatches their requests."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from cryptography import x509

from suel.errors import InputError, RefusedError, SuelError
from suel_proto.crypto.identity import PartyCertificate
from suel_proto.tasks import cancel_and_wait
from suel_proto.transport.link import MAX_FRAME_BYTES
from suel_proto.transport.messages import build_malformed_error, decode_failure
from suel_proto.v1 import coordinator_pb2 as wire
from suel_proto.v1.coordinator_pb2_grpc import CoordinatorServiceServicer
from suel_server.coordinator import Coordinator
from suel_server.site_connection import SiteConnection
from suel_server.store import StorageError, log
from suel_server.study import ActiveStudy

# While more than this is queued in total, senders wait. One whose receiver's queue is empty does
# not, so every study still makes progress.
MAX_RELAY_QUEUE_BYTES = 64 << 20
HELLO_TIMEOUT_SECONDS = 30
# How long a site has to read the final message and end its call.
CLOSE_TIMEOUT_SECONDS = 10
CONGESTION_POLL_SECONDS = 0.02
MAX_HEARTBEAT_BYTES = 1 << 15

type RpcContext = grpc.aio.ServicerContext[Any, Any]


class CoordinatorServicer(CoordinatorServiceServicer):
    """Implements the RPCs of `CoordinatorService`. Setting `shutdown_event` ends all streams."""

    def __init__(self, coordinator: Coordinator) -> None:
        """Serve the studies of `coordinator`."""
        self._coordinator = coordinator
        self.shutdown_event = asyncio.Event()

    async def Join(  # type: ignore[override]  # noqa: N802
        self, requests: AsyncIterator[wire.JoinRequest], context: RpcContext
    ) -> None:
        """Serve one site's stream until it disconnects, its study ends or the server stops."""
        async with self._authenticate_caller(context) as certificate:
            connection = SiteConnection(certificate)
        reader = asyncio.create_task(self._read_requests(connection, requests))
        tasks: list[asyncio.Task[Any]] = [
            reader,
            asyncio.create_task(_write_responses(connection, context)),
            asyncio.create_task(_wait_for_close_timeout(connection)),
            asyncio.create_task(self.shutdown_event.wait()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if reader.done():
                reader.result()
        finally:
            await cancel_and_wait(*tasks)

    async def Status(  # noqa: N802
        self, request: wire.StatusRequest, context: RpcContext
    ) -> wire.StatusResponse:
        """Return the status of the requested study, or of all that the caller may see."""
        async with self._authenticate_caller(context) as certificate:
            return wire.StatusResponse(
                studies=self._coordinator.list_statuses(certificate, request.study)
            )

    async def Result(  # noqa: N802
        self, request: wire.ResultRequest, context: RpcContext
    ) -> AsyncIterator[wire.ResultResponse]:
        """Yield the JSON of a finished study's model, in chunks."""
        async with self._authenticate_caller(context) as certificate:
            model_json = self._coordinator.read_model(certificate, request.study)
        for start in range(0, len(model_json), MAX_FRAME_BYTES):
            yield wire.ResultResponse(chunk=model_json[start : start + MAX_FRAME_BYTES])

    async def Cancel(  # noqa: N802
        self, request: wire.CancelRequest, context: RpcContext
    ) -> wire.CancelResponse:
        """Cancel the requested study on behalf of the caller."""
        async with self._authenticate_caller(context) as certificate:
            self._coordinator.cancel_study(certificate, request.study)
        return wire.CancelResponse()

    @asynccontextmanager
    async def _authenticate_caller(self, context: RpcContext) -> AsyncIterator[PartyCertificate]:
        """Yield the roster's certificate for the TLS client of `context`.

        A SuelError, here or in the block, aborts the call with the corresponding gRPC status.
        """
        try:
            (pem,) = context.auth_context()["x509_pem_cert"]
            presented = PartyCertificate(x509.load_pem_x509_certificate(pem))
            yield self._coordinator.authenticate_certificate(presented)
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except RefusedError as error:
            log.warning("refused", extra={"fields": {"peer": context.peer(), "detail": str(error)}})
            self._coordinator.rejected_clients.append((time.time(), "", context.peer(), str(error)))
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except SuelError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))

    async def _read_requests(
        self, connection: SiteConnection, requests: AsyncIterator[wire.JoinRequest]
    ) -> None:
        """Join `connection` to its study, handle `requests` until they end, and then remove it.

        Reading until the site ends its stream also ensures that it has seen the final message.
        """
        study = await self._handle_hello(connection, requests)
        try:
            async for request in requests:
                if study and not connection.closed.is_set():
                    await self.handle_request(study, connection, request)
        finally:
            if study:
                study.remove_connection(connection)

    async def _handle_hello(
        self, connection: SiteConnection, requests: AsyncIterator[wire.JoinRequest]
    ) -> ActiveStudy | None:
        """Read the Hello at the start of `requests`, and return the study that the site joins.

        Returns None, with `connection` closed, if the site is refused or its study has ended.
        """
        hello = wire.Hello()
        try:
            async with asyncio.timeout(HELLO_TIMEOUT_SECONDS):
                hello = (await anext(requests)).hello
            self._coordinator.authenticate_certificate(connection.certificate)
            return self._coordinator.join_study(connection, hello)
        except TimeoutError, StopAsyncIteration:
            connection.close_with(build_malformed_error("no greeting"))
        except SuelError as error:
            connection.close_with(error)
            with suppress(StorageError):
                self._coordinator.store.append_audit_event(
                    "refused", hello.study[:80], connection.name, str(error)
                )
        return None

    async def handle_request(
        self, study: ActiveStudy, connection: SiteConnection, request: wire.JoinRequest
    ) -> None:
        """Relay or record one `request` from `connection`. An invalid one fails `study`.

        After a frame it waits while the receiver is congested, which slows the sender down.
        """
        connection.last_message_time = time.time()
        try:
            match request.WhichOneof("kind"):
                case "frame":
                    # Each access to `data` copies it, so measure it only once.
                    frame_bytes = len(request.frame.data)
                    receiver = study.relay_message(connection, request.frame, frame_bytes)
                    self._coordinator.relayed_bytes += frame_bytes
                    while receiver and self._is_congested(receiver):
                        await asyncio.sleep(CONGESTION_POLL_SECONDS)
                        connection.last_message_time = time.time()
                case "credit":
                    study.relay_message(connection, request.credit)
                case "heartbeat" if request.ByteSize() <= MAX_HEARTBEAT_BYTES:
                    study.record_heartbeat(connection, request.heartbeat)
                case "failure":
                    raise decode_failure(request.failure)
                case _:
                    raise build_malformed_error("a message that has no place here")
        except SuelError as error:
            study.end_with_error(type(error)(f"At {connection.name}: {error}"), connection.name)

    def _is_congested(self, receiver: SiteConnection) -> bool:
        """Return whether `receiver` has frames queued while the relay is over its memory limit."""
        return (
            receiver.outbox.data_bytes > 0
            and self._coordinator.queued_bytes > MAX_RELAY_QUEUE_BYTES
        )


async def _write_responses(connection: SiteConnection, context: RpcContext) -> None:
    """Write each message in the outbox of `connection` to the gRPC stream, until cancelled."""
    while True:
        await context.write(await connection.outbox.get_message())


async def _wait_for_close_timeout(connection: SiteConnection) -> None:
    """Return `CLOSE_TIMEOUT_SECONDS` after `connection` is closed, to end a call that lingers."""
    await connection.closed.wait()
    await asyncio.sleep(CLOSE_TIMEOUT_SECONDS)
