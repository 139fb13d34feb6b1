"""The coordinator's end of one site's connection to one study."""

import asyncio
import time

from suel.errors import SuelError
from suel_proto.crypto.identity import PartyCertificate
from suel_proto.transport.link import Outbox, compute_frame_cost
from suel_proto.transport.messages import encode_failure
from suel_proto.v1.coordinator_pb2 import Credit, Frame, Heartbeat, JoinResponse


class SiteConnection:
    """Holds the outgoing queue and the liveness state of one site's `Join` call.

    Attributes:
        certificate, name: The site's entry on the roster, and its name.
        outbox: The responses that have yet to be written to the site.
        closed: Set once the final response has been queued.
        other_waiting_studies: Open studies that wait for this site, if it has just opened another.
        heartbeat: The site's latest heartbeat.
        last_message_time: The Unix time at which the site was last heard from.
    """

    def __init__(self, certificate: PartyCertificate) -> None:
        """Create an open connection for the site with the authenticated `certificate`."""
        self.certificate = certificate
        self.name = certificate.name
        self.outbox = Outbox[JoinResponse]()
        self.closed = asyncio.Event()
        self.other_waiting_studies: list[str] = []
        self.heartbeat = Heartbeat()
        self.last_message_time = time.time()

    def enqueue_message(self, message: Frame | Credit) -> None:
        """Queue the frame or credit `message` for the site, unless the connection is closed."""
        if self.closed.is_set():
            return
        if isinstance(message, Frame):
            frame_bytes = compute_frame_cost(message.data)
            self.outbox.put_message(JoinResponse(frame=message), size=frame_bytes)
        else:
            self.outbox.put_message(JoinResponse(credit=message))

    def replace_queue(self, response: JoinResponse) -> None:
        """Discard all queued messages and queue `response`, unless the connection is closed."""
        if not self.closed.is_set():
            self.outbox.clear_messages()
            self.outbox.put_message(response)

    def close_with(self, final_message: JoinResponse | SuelError) -> None:
        """Make `final_message`, a response or an error, the last one that the site receives."""
        if isinstance(final_message, SuelError):
            final_message = JoinResponse(failure=encode_failure(final_message))
        self.replace_queue(final_message)
        self.closed.set()
