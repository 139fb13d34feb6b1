import pytest

from suel_proto.transport.link import Link
from suel_server.service import CoordinatorServicer


@pytest.fixture
def views(monkeypatch):
    """Each request as the coordinator gets it, and each message as its receiver opens it."""
    requests, opened = [], []
    handle, receive = CoordinatorServicer.handle_request, Link.receive_message

    async def recording_handle(self, study, seat, request):
        requests.append(type(request).FromString(request.SerializeToString()))
        await handle(self, study, seat, request)

    async def recording_receive(self, peer, step, *limit):
        message = await receive(self, peer, step, *limit)
        opened.append((self._local_party, peer, step, message))
        return message

    monkeypatch.setattr(CoordinatorServicer, "handle_request", recording_handle)
    monkeypatch.setattr(Link, "receive_message", recording_receive)
    return requests, opened
