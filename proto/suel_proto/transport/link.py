"""Framing of messages of any size, with credit-based flow control for each pair of parties."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from suel_proto.crypto.keys import AeadCipher, PairwiseKeys
from suel_proto.transport.messages import COORDINATOR, MAX_PAYLOAD_BYTES, build_malformed_error
from suel_proto.v1.coordinator_pb2 import Credit, Frame

MAX_FRAME_BYTES = 1 << 20
MIN_WINDOW_BYTES = 1 << 16
MAX_WINDOW_BYTES = 1 << 23
# The credit that a frame uses beyond its data, so that empty frames are not free. It exceeds the
# size of an AES-GCM tag.
FRAME_OVERHEAD_BYTES = 256

# The gRPC options of both ends. Pings keep idle connections alive through proxies, and detect dead
# connections.
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 2 * MAX_FRAME_BYTES),
    ("grpc.http2.max_frame_size", MAX_FRAME_BYTES),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


def compute_window_size(party_count: int) -> int:
    """Return the flow-control window, in bytes, of each sender in a study of `party_count` parties.

    It saturates a high-latency link, but keeps at most 32 MiB in flight to any one receiver.
    """
    return max(MIN_WINDOW_BYTES, min(MAX_WINDOW_BYTES, 4 * MAX_WINDOW_BYTES // party_count))


def compute_frame_cost(data: bytes) -> int:
    """Return the flow-control credit, in bytes, that a frame containing `data` uses."""
    return len(data) + FRAME_OVERHEAD_BYTES


class Outbox[T]:
    """The send queue of one connection, in which control messages have priority over data.

    Attributes:
        data_bytes: The total size of the queued data messages.
    """

    def __init__(self) -> None:
        """Create an empty queue."""
        self._control_queue: deque[T] = deque()
        self._data_queue: deque[tuple[T, int]] = deque()
        self._not_empty = asyncio.Event()
        self.data_bytes = 0

    @property
    def control_message_count(self) -> int:
        """Return the number of queued control messages."""
        return len(self._control_queue)

    def put_message(self, message: T, *, size: int = 0) -> None:
        """Queue `message` as data of `size` bytes, or as a control message if `size` is 0."""
        if size:
            self._data_queue.append((message, size))
            self.data_bytes += size
        else:
            self._control_queue.append(message)
        self._not_empty.set()

    async def get_message(self) -> T:
        """Wait for a message, then remove and return the oldest control or else data message."""
        while not (self._control_queue or self._data_queue):
            self._not_empty.clear()
            await self._not_empty.wait()
        if self._control_queue:
            return self._control_queue.popleft()
        message, size = self._data_queue.popleft()
        self.data_bytes -= size
        return message

    def clear_messages(self) -> None:
        """Discard all queued messages."""
        self._control_queue.clear()
        self._data_queue.clear()
        self.data_bytes = 0


class Link:
    """One party's ordered message streams to and from each peer, for one attempt.

    At any time, at most one task may send to a given peer, and at most one may receive from it.
    """

    def __init__(
        self,
        local_party: str,
        attempt: int,
        window: int,
        post_message: Callable[[Frame | Credit], None],
    ) -> None:
        """Create an unencrypted link. Call `enable_encryption` before messaging another site.

        Args:
            local_party: This party's name, or COORDINATOR.
            attempt: The attempt number, which every outgoing frame and credit carries.
            window: The maximum unacknowledged bytes to or from each peer.
            post_message: Queues an outgoing frame or credit on the connection.
        """
        self.attempt = attempt
        self.window = window
        self._local_party = local_party
        self._post_message = post_message
        # The rest is keyed by peer. For sending: bytes that the peer has not yet credited.
        self._in_flight_bytes = Counter[str]()
        self._credit_events: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._send_ciphers: dict[str, AeadCipher] = {}
        # For receiving: queued (data, is_last) frames, the bytes that have arrived and are not yet
        # credited, and how many of those have been read.
        self._inboxes = defaultdict[str, asyncio.Queue[tuple[bytes, bool]]](asyncio.Queue)
        self._unacknowledged_bytes = Counter[str]()
        self._consumed_bytes = Counter[str]()
        self._receive_ciphers: dict[str, AeadCipher] = {}
        self._waiter_counts = Counter[str]()

    def enable_encryption(self, keys: PairwiseKeys) -> None:
        """Derive from `keys` the ciphers for sending to and receiving from each of its peers."""
        self._send_ciphers = {peer: keys.derive_cipher(keys.me, peer) for peer in keys.peers}
        self._receive_ciphers = {peer: keys.derive_cipher(peer, keys.me) for peer in keys.peers}

    @property
    def awaited_peers(self) -> list[str]:
        """Return the sorted peers from which some task is waiting for a frame or for credit."""
        return sorted(peer for peer, count in self._waiter_counts.items() if count > 0)

    async def send_message(self, peer: str, step: str, payload: bytes | memoryview) -> None:
        """Send `payload` to `peer` in frames, waiting for credit whenever the window is full.

        Between sites, the frames are encrypted and bound to the protocol step named `step`.
        """
        view = memoryview(payload)
        chunk_size = min(MAX_FRAME_BYTES, self.window // 2) - FRAME_OVERHEAD_BYTES
        # An empty payload is sent as one empty frame.
        for start in range(0, max(1, len(view)), chunk_size):
            chunk = view[start : start + chunk_size]
            is_last = start + chunk_size >= len(view)
            # The second overhead allows for the authentication tag.
            required_credit = len(chunk) + 2 * FRAME_OVERHEAD_BYTES
            with self._track_wait(peer):
                while self._in_flight_bytes[peer] + required_credit > self.window:
                    self._credit_events[peer].clear()
                    await self._credit_events[peer].wait()
            if self._is_coordinator_link(peer):
                data = bytes(chunk)
            else:
                associated_data = _build_associated_data(step, is_last)
                data = self._send_ciphers[peer].encrypt_frame(chunk, associated_data)
            self._in_flight_bytes[peer] += compute_frame_cost(data)
            self._post_message(Frame(attempt=self.attempt, peer=peer, data=data, last=is_last))
            # Yield to the event loop, so that the connection sends the frame and other tasks run.
            await asyncio.sleep(0)

    async def receive_message(
        self, peer: str, step: str, max_bytes: int = MAX_PAYLOAD_BYTES
    ) -> bytes:
        """Wait for the next message from `peer`, reassemble it from its frames, and return it.

        Raises:
            PeerError: If it exceeds `max_bytes`, or a frame other than the last is too small.
            RefusedError: If an encrypted frame was altered, or sent for a different `step`.
        """
        chunks = []
        remaining_bytes = max_bytes
        is_last = False
        while not is_last:
            with self._track_wait(peer):
                data, is_last = await self._inboxes[peer].get()
            self._acknowledge_bytes(peer, compute_frame_cost(data))
            if not self._is_coordinator_link(peer):
                associated_data = _build_associated_data(step, is_last)
                data = self._receive_ciphers[peer].decrypt_frame(data, associated_data)
            remaining_bytes -= len(data)
            is_undersized = len(data) < MIN_WINDOW_BYTES // 4 and not is_last
            if remaining_bytes < 0 or is_undersized:
                raise build_malformed_error(f"a message of the wrong size for the step {step!r}")
            chunks.append(data)
        return b"".join(chunks)

    def handle_incoming(self, peer: str, message: Frame | Credit) -> None:
        """Apply a credit from `peer`, or queue a frame from it for `receive_message`.

        Raises PeerError if the frame exceeds the peer's window.
        """
        if isinstance(message, Credit):
            self._in_flight_bytes[peer] = max(0, self._in_flight_bytes[peer] - message.size)
            self._credit_events[peer].set()
            return
        data = message.data
        self._unacknowledged_bytes[peer] += compute_frame_cost(data)
        if self._unacknowledged_bytes[peer] > self.window:
            raise build_malformed_error("more frames than it had credit for")
        self._inboxes[peer].put_nowait((data, message.last))

    def _is_coordinator_link(self, peer: str) -> bool:
        """Return whether this party or `peer` is the coordinator, so only TLS protects the data."""
        return COORDINATOR in (self._local_party, peer)

    def _acknowledge_bytes(self, peer: str, byte_count: int) -> None:
        """Record `byte_count` bytes read from `peer`, and send credit at an eighth of the window.

        Batching the credit means that the many small messages need no reply.
        """
        self._consumed_bytes[peer] += byte_count
        if self._consumed_bytes[peer] >= self.window // 8:
            credit_bytes = self._consumed_bytes.pop(peer)
            self._unacknowledged_bytes[peer] -= credit_bytes
            self._post_message(Credit(attempt=self.attempt, peer=peer, size=credit_bytes))

    @contextmanager
    def _track_wait(self, peer: str) -> Iterator[None]:
        """List `peer` in `awaited_peers` for the duration of the `with` block."""
        self._waiter_counts[peer] += 1
        try:
            yield
        finally:
            self._waiter_counts[peer] -= 1


def _build_associated_data(step: str, is_last: bool) -> bytes:
    """Return the AEAD associated data that binds a frame to its `step` and its `is_last` flag."""
    return f"{int(is_last)} {step}".encode()
