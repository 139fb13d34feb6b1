"""The coordinator's short RPCs: fetching a status or a stored model, and cancelling a study."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from suel_client.connection.connector import (
    diagnose_connection,
    open_grpc_channel,
    translate_rpc_error,
)
from suel_client.storage.state_directory import ConsortiumMember
from suel_proto.transport.messages import MAX_PAYLOAD_BYTES, build_malformed_error
from suel_proto.v1 import coordinator_pb2 as wire
from suel_proto.v1.coordinator_pb2_grpc import CoordinatorServiceStub

# This name exists only in the type stubs, so it may be used only in annotations.
lazy from suel_proto.v1.coordinator_pb2_grpc import CoordinatorServiceAsyncStub

RPC_TIMEOUT_SECONDS = 30
RESULT_TIMEOUT_SECONDS = 3600


async def fetch_status(member: ConsortiumMember, study: str = "") -> list[wire.StudyStatus]:
    """Return the coordinator's status of `study`, or if that is empty of `member`'s studies."""
    async with _open_stub(member) as stub:
        response = await stub.Status(wire.StatusRequest(study=study), timeout=RPC_TIMEOUT_SECONDS)
        return list(response.studies)


async def fetch_result(member: ConsortiumMember, study: str) -> bytes:
    """Download the model of the finished `study` from the coordinator, and return its JSON."""
    model_json = bytearray()
    async with _open_stub(member) as stub:
        responses = stub.Result(wire.ResultRequest(study=study), timeout=RESULT_TIMEOUT_SECONDS)
        async for response in responses:
            model_json += response.chunk
            if len(model_json) > MAX_PAYLOAD_BYTES:
                raise build_malformed_error("a model above the size limit")
    return bytes(model_json)


async def cancel_study(member: ConsortiumMember, study: str) -> None:
    """Ask the coordinator, as `member`, to cancel the open `study` for all its participants."""
    async with _open_stub(member) as stub:
        await stub.Cancel(wire.CancelRequest(study=study), timeout=RPC_TIMEOUT_SECONDS)


@asynccontextmanager
async def _open_stub(member: ConsortiumMember) -> AsyncIterator[CoordinatorServiceAsyncStub]:
    """Yield a gRPC stub authenticated as `member`, and convert RPC errors to SuelError."""
    try:
        async with open_grpc_channel(member) as channel:
            yield CoordinatorServiceStub(channel)
    except grpc.aio.AioRpcError as error:
        raise translate_rpc_error(error) or await diagnose_connection(member) from None
