"""The state machine of one open study: its connections, its running attempt and its deadline."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from suel.errors import PeerError, RefusedError, SuelError
from suel_proto.config.study_config import StudyConfig
from suel_proto.transport.link import MAX_FRAME_BYTES, Link, compute_window_size
from suel_proto.transport.messages import COORDINATOR
from suel_proto.v1 import coordinator_pb2 as wire
from suel_server.attempt import run_attempt
from suel_server.fitting import FitExecutor
from suel_server.site_connection import SiteConnection
from suel_server.store import CoordinatorStore, PersistedStudy, StorageError, StudyState, log

# Each attempt extends the deadline, so the number of attempts needs a limit of its own.
MAX_ATTEMPTS = 200
# Arrivals and departures within this interval are announced in one message.
WAITING_STATUS_DELAY_SECONDS = 0.05
# The most control messages that may be queued for one receiver, per connected site.
MAX_CONTROL_MESSAGES_PER_SITE = 99
# A site counts as silent after this long without a message, or after half the study's timeout.
MAX_SILENCE_SECONDS = 60


class ActiveStudy:
    """Runs one open study. An attempt starts when all parties connect, and stops if one leaves.

    Attributes:
        record: The state as last written to the database.
        terms: The agreed terms.
        connections: The connected sites, by name.
        reconnect_deadline: The Unix time until which sites may be returning after a restart.
    """

    def __init__(
        self,
        record: PersistedStudy,
        store: CoordinatorStore,
        fit_executor: FitExecutor,
        on_end: Callable[[PersistedStudy], None],
    ) -> None:
        """Start the deadline timer of `record`. `on_end` is called with the final record."""
        self.record = record
        self.terms = StudyConfig.from_stored(record.terms)
        self.connections: dict[str, SiteConnection] = {}
        self.reconnect_deadline = 0.0
        self._store = store
        self._fit_executor = fit_executor
        self._on_end = on_end
        self._link: Link | None = None
        self._attempt_task: asyncio.Task[None] | None = None
        self._deadline = record.deadline
        self._loop = asyncio.get_running_loop()
        self._deadline_timer = self._loop.call_later(
            record.deadline - time.time(), self._check_deadline
        )
        self._waiting_status_timer: asyncio.TimerHandle | None = None

    @property
    def missing_parties(self) -> list[str]:
        """Return the names of the study's parties that are not connected."""
        return [party for party in self.record.parties if party not in self.connections]

    def has_no_other_party(self, party: str) -> bool:
        """Return whether no site but `party` is connected, or may be returning from a restart."""
        return not self.connections.keys() - {party} and time.time() >= self.reconnect_deadline

    def get_status(self) -> wire.StudyStatus:
        """Return the study's live status, with its deadline, missing parties and current stages."""
        status = build_study_status(self.record)
        status.state = "running" if self._link else "waiting"
        status.deadline = self._deadline
        status.missing.extend(self.missing_parties)
        if self._link:
            stages = {connection.heartbeat.stage for connection in self.connections.values()} - {""}
            status.detail = ", ".join(sorted(stages))
        return status

    def add_connection(self, connection: SiteConnection) -> None:
        """Add `connection`, replacing its site's earlier one, and start if all are connected."""
        if previous := self.connections.get(connection.name):
            previous.close_with(
                RefusedError(f"Another process joined as {connection.name}, in your place.")
            )
            self.remove_connection(previous)
        self.connections[connection.name] = connection
        with self._disconnect_on_storage_error():
            self._store.append_audit_event("joined", self.record.name, connection.name)
            if self.missing_parties:
                connection.replace_queue(self._build_waiting_status(connection))
                self._schedule_waiting_status()
            else:
                self._start_attempt()

    def remove_connection(self, connection: SiteConnection) -> None:
        """Remove `connection` unless it was replaced, stop any attempt, and notify the others."""
        if self.connections.get(connection.name) is not connection:
            return
        del self.connections[connection.name]
        with self._disconnect_on_storage_error():
            if self._stop_attempt():
                self._extend_deadline()
            self._update_record("left", connection.name, deadline=self._deadline)
            self._schedule_waiting_status()

    def relay_message(
        self, sender: SiteConnection, message: wire.Frame | wire.Credit, frame_bytes: int = 0
    ) -> SiteConnection | None:
        """Forward `message`, with `frame_bytes` of data, from `sender` to the peer that it names.

        Returns:
            The receiver, or None if the message is for the coordinator or from an old attempt.

        Raises:
            RefusedError: If the frame is too large, or its receiver is unknown or overloaded.
        """
        link = self._link
        if (
            not link
            or message.attempt != link.attempt
            or self.connections.get(sender.name) is not sender
        ):
            return None
        if isinstance(message, wire.Frame):
            self._extend_deadline()
            if frame_bytes > MAX_FRAME_BYTES:
                raise RefusedError(f"{sender.name} sent a frame above the limit of 1 MiB.")
        if message.peer == COORDINATOR:
            link.handle_incoming(sender.name, message)
            return None
        receiver = self.connections.get(message.peer)
        if not receiver:
            raise RefusedError(f"{sender.name} wrote to a party that is not in the study.")
        site_count = len(self.connections)
        if (
            receiver.outbox.data_bytes > site_count * link.window
            or receiver.outbox.control_message_count > site_count * MAX_CONTROL_MESSAGES_PER_SITE
        ):
            raise RefusedError(
                f"The relay's memory limit for {receiver.name} was passed: it or {sender.name} "
                "ignores flow control. Check that all run the same version of suel."
            )
        message.peer = sender.name
        receiver.enqueue_message(message)
        return receiver

    def record_heartbeat(self, connection: SiteConnection, heartbeat: wire.Heartbeat) -> None:
        """Store a site's `heartbeat`. A changed stage is progress, and extends the deadline."""
        if self._link and heartbeat.stage != connection.heartbeat.stage:
            self._extend_deadline()
        connection.heartbeat = heartbeat

    def end_with_error(
        self, error: SuelError, party: str = "", state: StudyState = "failed"
    ) -> None:
        """End the study in `state`, unless it has ended, and send `error` to all connected sites.

        The audit log attributes it to `party`.
        """
        if self.record.state != "open":
            return
        with self._disconnect_on_storage_error():
            self._update_record(
                state, party, state=state, exit_code=error.exit_code, reason=str(error)
            )
            self._close_study(error)

    def suspend_work(self) -> None:
        """Cancel the attempt and timers and drop all connections, leaving the record unchanged."""
        self._stop_attempt()
        self._deadline_timer.cancel()
        if self._waiting_status_timer:
            self._waiting_status_timer.cancel()
        self.connections.clear()

    def _start_attempt(self) -> None:
        """Announce and start the next attempt, or fail the study after `MAX_ATTEMPTS`."""
        if self.record.attempt >= MAX_ATTEMPTS:
            self.end_with_error(
                PeerError(f"Connections broke {MAX_ATTEMPTS} times. Check the network.")
            )
            return
        self._extend_deadline()
        self._update_record("started", attempt=self.record.attempt + 1, deadline=self._deadline)
        start = wire.Start(
            attempt=self.record.attempt,
            parties=self.record.parties,
            window=compute_window_size(len(self.record.parties)),
            generation=self.record.generation,
        )
        for connection in self.connections.values():
            connection.replace_queue(wire.JoinResponse(start=start))
        self._link = Link(COORDINATOR, start.attempt, start.window, self._send_from_coordinator)
        self._attempt_task = asyncio.create_task(self._supervise_attempt(self._link))

    async def _supervise_attempt(self, link: Link) -> None:
        """Run one attempt over `link`, and end the study as finished or failed accordingly."""
        try:
            model_json = await run_attempt(
                link, self.record.name, self.record.parties, self.terms, self._fit_executor
            )
        except SuelError as error:
            self.end_with_error(error)
        except Exception:
            log.exception("attempt crashed", extra={"fields": {"study": self.record.name}})
            self.end_with_error(
                PeerError("The coordinator hit a fault of its own. Its log has the details.")
            )
        else:
            with self._disconnect_on_storage_error():
                self._update_record("finished", model_json=model_json, state="finished")
                self._close_study(wire.JoinResponse(finished=wire.Finished()))

    def _send_from_coordinator(self, message: wire.Frame | wire.Credit) -> None:
        """Queue the coordinator's own `message` for the site that it names, if connected."""
        if connection := self.connections.get(message.peer):
            message.peer = COORDINATOR
            connection.enqueue_message(message)

    def _stop_attempt(self) -> bool:
        """Cancel the running attempt, and return whether there was one."""
        task = self._attempt_task
        self._attempt_task = None
        self._link = None
        if task:
            task.cancel()
        return task is not None

    def _close_study(self, final_message: wire.JoinResponse | SuelError) -> None:
        """Close all connections with `final_message`, stop all work, and call `on_end`."""
        for connection in self.connections.values():
            connection.close_with(final_message)
        self.suspend_work()
        self._on_end(self.record)

    def _extend_deadline(self) -> None:
        """Move the deadline to one full timeout from now."""
        self._deadline = time.time() + self.terms.timeout

    def _check_deadline(self) -> None:
        """Handle the deadline timer: reschedule it, start with a quorum, or fail the study."""
        remaining_seconds = self._deadline - time.time()
        self._deadline_timer = self._loop.call_later(
            remaining_seconds if remaining_seconds > 0 else 1, self._check_deadline
        )
        if remaining_seconds > 0:
            # The deadline has been extended. A heartbeat extends those of idle sites too.
            for connection in self.connections.values():
                connection.outbox.put_message(wire.JoinResponse(heartbeat=wire.Heartbeat()))
            return
        quorum = self.terms.quorum
        if quorum is not None and not self.record.attempt and len(self.connections) >= quorum:
            with self._disconnect_on_storage_error():
                self._update_record("quorum", parties=tuple(sorted(self.connections)))
                self._start_attempt()
            return
        awaited = ", ".join(self._list_blocking_parties())
        remedy = "Join again once they are ready, with a longer --timeout if need be."
        cause = f"The study {self.record.name} reached its deadline waiting for {awaited}."
        self.end_with_error(PeerError(f"{cause} {remedy}"))

    def _list_blocking_parties(self) -> list[str]:
        """Return the sorted names of the parties most likely to have stalled the study.

        In order of preference, those are the parties that are disconnected, that are silent, that
        wait for nobody, or that others wait for. Failing all those, it is the coordinator.
        """
        sites = self.connections.values()
        silence_cutoff = time.time() - min(self.terms.timeout / 2, MAX_SILENCE_SECONDS)
        silent = {site.name for site in sites if site.last_message_time < silence_cutoff}
        busy = {site.name for site in sites if not site.heartbeat.waiting_for}
        awaited = {peer for site in sites for peer in site.heartbeat.waiting_for}
        awaited &= self.connections.keys()
        return sorted(self.missing_parties or silent or busy or awaited or ["the coordinator"])

    def _schedule_waiting_status(self) -> None:
        """Tell all connected sites who is missing, after a short delay that merges updates."""

        def broadcast_waiting_status() -> None:
            """Send the waiting status to each connected site, unless an attempt has started."""
            self._waiting_status_timer = None
            if not self._link:
                for connection in self.connections.values():
                    connection.replace_queue(self._build_waiting_status(connection))

        if not self._waiting_status_timer:
            self._waiting_status_timer = self._loop.call_later(
                WAITING_STATUS_DELAY_SECONDS, broadcast_waiting_status
            )

    def _build_waiting_status(self, connection: SiteConnection) -> wire.JoinResponse:
        """Return the response that tells the site of `connection` which parties are missing."""
        status = wire.WaitingStatus(
            generation=self.record.generation,
            missing=self.missing_parties,
            also_waiting=connection.other_waiting_studies,
        )
        return wire.JoinResponse(waiting_status=status)

    def _update_record(
        self, event: str, party: str = "", model_json: bytes = b"", **changes: object
    ) -> None:
        """Store `changes` to the record's fields, with an audit `event` and any `model_json`.

        If the write fails, the record in memory stays unchanged.
        """
        record = replace(self.record, **changes)  # type: ignore[arg-type]
        self._store.save_study(record, event, party, model_json)
        self.record = record

    @contextmanager
    def _disconnect_on_storage_error(self) -> Iterator[None]:
        """Catch a StorageError in the block, and close all connections with it.

        The study stays open, so that its sites can join again once the disk is repaired.
        """
        try:
            yield
        except StorageError as error:
            self._stop_attempt()
            for connection in self.connections.values():
                connection.close_with(error)
            self.connections.clear()


def build_study_status(record: PersistedStudy) -> wire.StudyStatus:
    """Return the status message for a study from its stored `record` alone."""
    return wire.StudyStatus(
        name=record.name,
        state=record.state,
        participants=record.parties,
        attempt=record.attempt,
        detail=record.reason,
    )
