"""A site's streaming call to one study: waiting for the others, running attempts, reconnecting."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc

from suel.errors import InputError, PeerError, RefusedError, SuelError
from suel.tables.threads import SERIAL_BLAS
from suel_client.connection.connector import (
    diagnose_connection,
    open_grpc_channel,
    translate_rpc_error,
)
from suel_client.context import StudyContext, StudyInputError
from suel_client.privacy.egress import EgressGuard
from suel_client.storage.budget import BudgetError
from suel_client.storage.ledger import LedgerError
from suel_client.study import pipeline
from suel_proto.tasks import cancel_and_wait
from suel_proto.transport import messages
from suel_proto.transport.link import (
    MAX_WINDOW_BYTES,
    MIN_WINDOW_BYTES,
    Link,
    Outbox,
    compute_frame_cost,
)
from suel_proto.transport.messages import COORDINATOR
from suel_proto.v1 import coordinator_pb2 as wire
from suel_proto.v1.coordinator_pb2_grpc import CoordinatorServiceStub

# How long to retry a coordinator that has never responded, in case it is still starting.
FIRST_CONTACT_TIMEOUT_SECONDS = 10
# A dropped connection can look like a TLS rejection, so only this many in a row count as one.
MAX_TLS_REFUSALS = 3
# How long to wait for the coordinator to end the call after this site has reported a failure.
CLOSE_TIMEOUT_SECONDS = 5
# Added to the site's deadline so that the coordinator's, whose error names the missing parties,
# expires first.
DEADLINE_MARGIN_SECONDS = 30
INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 5
MAX_HEARTBEAT_INTERVAL_SECONDS = 10
MAX_STAGE_LENGTH = 200


@dataclass
class ReconnectState:
    """Holds the state that carries over from one connection to the next.

    Attributes:
        generation: Which opening of the study's name the site has joined, or 0 before it knows.
        bytes_sent: The size of all frames sent, including those of failed attempts.
        received_count: The number of messages received from the coordinator.
    """

    generation: int = 0
    bytes_sent: int = 0
    received_count: int = 0


async def run_with_reconnect(context: StudyContext) -> bool:
    """Run the study of `context` to its end, reconnecting with exponential backoff.

    Returns:
        True if this call took part in the study, or False if it had already finished.

    Raises:
        SuelError: If the study fails, or the coordinator refuses the site or stays unreachable.
    """
    state = ReconnectState()
    last_contact_time = time.monotonic()
    retry_count = refusal_count = 0
    while True:
        previous_received_count = state.received_count
        try:
            async with open_grpc_channel(context.member) as channel:
                await StudySession(context, state, channel).run_until_finished()
                return state.bytes_sent > 0
        except ConnectionResetError:
            pass
        except grpc.aio.AioRpcError as error:
            if coordinator_error := translate_rpc_error(error):
                raise coordinator_error from None

        if state.received_count > previous_received_count:
            last_contact_time = time.monotonic()
            retry_count = refusal_count = 0
        else:
            cause = await diagnose_connection(context.member)
            refusal_count = refusal_count + 1 if isinstance(cause, RefusedError) else 0
            timeout_seconds = context.terms.timeout
            if not state.received_count:
                timeout_seconds = min(timeout_seconds, FIRST_CONTACT_TIMEOUT_SECONDS)
            has_timed_out = time.monotonic() - last_contact_time > timeout_seconds
            if refusal_count >= MAX_TLS_REFUSALS or has_timed_out:
                raise cause
        context.progress("reconnecting" if state.received_count else "connecting", None)
        backoff_seconds = INITIAL_BACKOFF_SECONDS * 2 ** min(retry_count, 10)
        await asyncio.sleep(min(backoff_seconds, MAX_BACKOFF_SECONDS, context.terms.timeout / 8))
        retry_count += 1


class StudySession:
    """Drives one `Join` call, during which the coordinator may start any number of attempts."""

    def __init__(
        self, context: StudyContext, reconnect_state: ReconnectState, channel: grpc.aio.Channel
    ) -> None:
        """Start a `Join` call on `channel` for `context`. The session updates `reconnect_state`."""
        self._context = context
        self._reconnect_state = reconnect_state
        self._call = CoordinatorServiceStub(channel).Join()
        self._outbox = Outbox[wire.JoinRequest]()
        self._local_error: asyncio.Future[Exception] = asyncio.Future()
        self._link: Link | None = None
        self._attempt_tasks: list[asyncio.Task[None]] = []
        self._stage = ""  # Sent in heartbeats, so the other parties can read it.
        self._missing_parties: list[str] = []
        self._last_progress_time = time.monotonic()

    async def run_until_finished(self) -> None:
        """Exchange messages until the coordinator reports that the study has finished.

        A local error is reported to the coordinator, in a form that is safe to share, and raised.
        A lost connection raises ConnectionResetError or AioRpcError.
        """
        self._outbox.put_message(wire.JoinRequest(hello=self._build_hello()))
        reader = asyncio.create_task(self._read_responses())
        writer = asyncio.create_task(self._write_requests())
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            end_conditions: list[asyncio.Future[Any]] = [reader, self._local_error]
            await asyncio.wait(end_conditions, return_when=asyncio.FIRST_COMPLETED)
            if not self._local_error.done():
                return reader.result()
            error = self._local_error.result()
            if shareable_error := to_shareable_error(error):
                failure = messages.encode_failure(shareable_error)
                self._outbox.put_message(wire.JoinRequest(failure=failure))
                await asyncio.wait([reader], timeout=CLOSE_TIMEOUT_SECONDS)
            raise error
        finally:
            await cancel_and_wait(reader, writer, heartbeats, *self._attempt_tasks)
            self._call.cancel()

    def _build_hello(self) -> wire.Hello:
        """Return the call's first message, with the study's name, terms and roster digest."""
        context = self._context
        return wire.Hello(
            protocol=messages.PROTOCOL_VERSION,
            study=context.study_name,
            terms=context.terms.to_json(),
            certificates=context.member.roster.hash_certificates(context.terms.participants),
            generation=self._reconnect_state.generation,
            has_stored_result=context.has_stored_result(),
        )

    async def _read_responses(self) -> None:
        """Dispatch the coordinator's messages, and return once it reports the study finished.

        Raises the study's error if it fails, and ConnectionResetError if the stream ends early.
        """
        async for response in self._call:
            self._reconnect_state.received_count += 1
            self._last_progress_time = time.monotonic()
            match kind := response.WhichOneof("kind"):
                case "frame" | "credit":
                    self._deliver_to_link(getattr(response, kind))
                case "waiting_status":
                    await self._stop_attempt(response.waiting_status.generation)
                    self._report_waiting_status(response.waiting_status)
                case "start":
                    await self._stop_attempt(response.start.generation)
                    self._start_attempt(response.start)
                case "heartbeat":
                    pass
                case "failure":
                    raise messages.decode_failure(response.failure)
                case "finished" if self._context.has_stored_result():
                    return
                case _:
                    raise messages.build_malformed_error("a message that has no place here")
        raise ConnectionResetError

    def _report_waiting_status(self, status: wire.WaitingStatus) -> None:
        """Record which parties `status` lists as missing, and pass that to `context.progress`."""
        self._missing_parties = [messages.sanitize_peer_text(name) for name in status.missing]
        stage = _format_waiting_stage(self._missing_parties, status.also_waiting)
        if self._context.has_stored_result():
            stage += " (--stored gives this table's last result without them)"
        self._stage = ""  # This stage may name the site's other studies, so it is not sent.
        self._context.progress(stage, None)

    async def _write_requests(self) -> None:
        """Write the outbox's messages to the call until the connection breaks."""
        # `_read_responses` also sees a broken connection, and gets its status code.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._call.write(await self._outbox.get_message())

    async def _send_heartbeats(self) -> None:
        """Send periodic heartbeats, and abort once the study's timeout passes without progress."""
        timeout = self._context.terms.timeout
        while time.monotonic() - self._last_progress_time < timeout + DEADLINE_MARGIN_SECONDS:
            await asyncio.sleep(min(timeout / 8, MAX_HEARTBEAT_INTERVAL_SECONDS))
            heartbeat = wire.Heartbeat(
                stage=self._stage[:MAX_STAGE_LENGTH], waiting_for=self._list_awaited_parties()
            )
            self._outbox.put_message(wire.JoinRequest(heartbeat=heartbeat))
        awaited_parties = self._list_awaited_parties() or [COORDINATOR]
        # COORDINATOR is the empty string.
        names = ", ".join(name or "the coordinator" for name in awaited_parties)
        error = PeerError(f"The deadline passed while waiting for {names}. Join again.")
        self._abort_session(error)

    def _list_awaited_parties(self) -> list[str]:
        """Return the names of the parties that this site is currently waiting for."""
        if not self._link:
            return self._missing_parties
        is_attempt_done = all(task.done() for task in self._attempt_tasks)
        return [COORDINATOR] if is_attempt_done else self._link.awaited_peers

    def _start_attempt(self, start: wire.Start) -> None:
        """Open a link for the attempt that `start` announces, and run it in a background task."""
        link = self._link = Link(
            self._context.member.name, start.attempt, start.window, self._enqueue_message
        )

        async def run_guarded_attempt() -> None:
            """Exchange keys and run the study, aborting the session on any exception."""
            try:
                parties = _validate_start(self._context, start)
                guard = EgressGuard(self._context, parties, self._report_progress)
                await guard.exchange_keys(link)
                # BLAS threads wait for each other by spinning, which makes a study ten times
                # slower whenever the machine has other work.
                with SERIAL_BLAS:
                    await pipeline.run_study(guard, lambda: self._reconnect_state.bytes_sent)
            except Exception as error:
                self._abort_session(error)

        self._attempt_tasks = [asyncio.create_task(run_guarded_attempt())]

    async def _stop_attempt(self, generation: int) -> None:
        """Cancel any running attempt, drop its queued messages, and record the `generation`.

        The queue is kept after a local error, because it may hold the failure report.
        """
        self._reconnect_state.generation = generation
        self._link = None
        await cancel_and_wait(*self._attempt_tasks)
        if not self._local_error.done():
            self._outbox.clear_messages()

    def _deliver_to_link(self, message: wire.Frame | wire.Credit) -> None:
        """Pass `message` to the current attempt's link, or drop it if it is for another attempt."""
        if self._link and message.attempt == self._link.attempt:
            try:
                if message.peer not in (COORDINATOR, *self._context.terms.participants):
                    raise messages.build_malformed_error("a frame from a stranger")
                self._link.handle_incoming(message.peer, message)
            except SuelError as error:
                self._link = None
                self._abort_session(error)

    def _enqueue_message(self, message: wire.Frame | wire.Credit) -> None:
        """Queue the link's outgoing `message`, and add a frame's size to `bytes_sent`."""
        if isinstance(message, wire.Credit):
            self._outbox.put_message(wire.JoinRequest(credit=message))
            return
        frame_bytes = compute_frame_cost(message.data)
        self._reconnect_state.bytes_sent += frame_bytes
        self._outbox.put_message(wire.JoinRequest(frame=message), size=frame_bytes)

    def _report_progress(self, stage: str, fraction: float | None) -> None:
        """Record `stage` and its completed `fraction` for heartbeats, and tell the caller."""
        self._stage = stage if fraction is None else f"{stage} ({fraction:.0%})"
        self._last_progress_time = time.monotonic()
        self._context.progress(stage, fraction)

    def _abort_session(self, error: Exception) -> None:
        """Make `run_until_finished` raise `error`, unless an earlier error is pending."""
        if not self._local_error.done():
            self._local_error.set_result(error)


def _format_waiting_stage(missing_parties: Sequence[str], other_studies: Sequence[str]) -> str:
    """Return a progress message naming `missing_parties` and the site's waiting `other_studies`."""
    study_names = messages.sanitize_peer_text(" and ".join(other_studies))
    suffix = (
        f" in this new study, while the study {study_names} waits for you" if study_names else ""
    )
    return f"waiting for {', '.join(missing_parties)}{suffix}"


def to_shareable_error(error: Exception) -> SuelError | None:
    """Return the error that tells the other parties of this site's `error`, without private detail.

    Returns None for a problem with the site's own table or files, so that the others keep waiting.
    """
    if isinstance(error, LedgerError | BudgetError):
        return RefusedError(
            "The site's ledger refuses this study, as past its budget or unlike its first "
            "attempt. Ask the site for the details."
        )
    if isinstance(error, StudyInputError | RefusedError | PeerError):
        return error
    if isinstance(error, InputError):
        return None
    return PeerError("The site's suel hit a fault of its own. Ask the site for the details.")


def _validate_start(context: StudyContext, start: wire.Start) -> tuple[str, ...]:
    """Return the parties in the coordinator's `start` message, after checking it against the terms.

    Raises RefusedError unless they are participants in the agreed order, reach the quorum and
    include this site, and the flow-control window is within its limits.
    """
    terms = context.terms
    parties = tuple(start.parties)
    if not (
        parties == tuple(party for party in terms.participants if party in parties)
        and len(parties) >= (terms.quorum or len(terms.participants))
        and context.member.name in parties
        and MIN_WINDOW_BYTES <= start.window <= MAX_WINDOW_BYTES
    ):
        raise RefusedError(
            "The coordinator tried to start with other participants than the terms allow. "
            "Have it checked before you try again."
        )
    return parties
