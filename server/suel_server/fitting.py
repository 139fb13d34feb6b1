"""Runs model fits off the event loop: small ones in a thread, and large ones in a subprocess."""

import asyncio
import json
import sys

from suel.constants import METHODS
from suel.errors import PeerError, SuelError
from suel.model.study import StudyRecord
from suel.tables.table import Table
from suel.tables.threads import SERIAL_BLAS
from suel_proto.config.study_config import StudyConfig
from suel_proto.transport import messages
from suel_proto.transport.fit import fit_study_model
from suel_proto.v1.coordinator_pb2 import Failure
from suel_proto.v1.payloads_pb2 import FitRequest

# Up to this many columns, a fit takes less time than starting a process. A larger one in a thread
# could hold the GIL or a lot of memory, and could not be cancelled when its study ends.
MAX_THREAD_PREDICTORS = 700


class FitExecutor:
    """Schedules the fits of all studies, with at most one subprocess at a time."""

    def __init__(self) -> None:
        """Create an executor with no fit running."""
        self._subprocess_lock = asyncio.Lock()

    async def fit_model(
        self, terms: StudyConfig, request: FitRequest, votes: Table | None, study: StudyRecord
    ) -> bytes:
        """Return the result of `fit_to_json`, run in a thread or, if large, in a subprocess."""
        # A multiclass fit has one column for each predictor and class.
        column_count = len(request.names) * len(terms.classes) or len(request.moments.names)
        if column_count <= MAX_THREAD_PREDICTORS or METHODS[terms.method].requires_rows:
            return await asyncio.to_thread(fit_to_json, terms, request, votes, study)
        async with self._subprocess_lock:
            serialized_fit = messages.encode_bundle(
                terms.to_json().encode(),
                request.SerializeToString(),
                json.dumps(dict(study)).encode(),
            )
            return await _fit_in_subprocess(serialized_fit)


def fit_to_json(
    terms: StudyConfig,
    request: FitRequest,
    votes: Table | None = None,
    study: StudyRecord | None = None,
) -> bytes:
    """Fit a model to the aggregated statistics in `request`, and return it as UTF-8 JSON.

    Args:
        terms: The study's terms, which select the method.
        votes: The sites' votes, for a method that needs the rows themselves.
        study: The record of the study to include in the model.
    """
    with SERIAL_BLAS:  # Leave the other cores for relaying frames.
        return fit_study_model(terms, request, votes).with_study(study).to_json().encode()


async def _fit_in_subprocess(serialized_fit: bytes) -> bytes:
    """Run `_run_serialized_fit` on `serialized_fit` in a new process, and return the model's JSON.

    Cancellation kills the process. A SuelError from the fit is raised again here.
    """
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe
    )
    try:
        output, _ = await process.communicate(serialized_fit)
    except asyncio.CancelledError:
        process.kill()
        await process.wait()
        raise
    if process.returncode:
        raise PeerError("The coordinator's fit died, most likely for memory. Use fewer predictors.")
    model_json, failure = messages.decode_bundle(output, 2)
    if failure:
        raise messages.decode_failure(messages.parse_message(Failure, failure))
    return model_json


def _run_serialized_fit(serialized_fit: bytes) -> bytes:
    """Fit the bundle (terms, request, study record), and return a bundle (model JSON, failure).

    One of the two results is empty. This is the entry point of the subprocess.
    """
    terms_json, request_bytes, study_json = messages.decode_bundle(serialized_fit, 3)
    try:
        model_json = fit_to_json(
            StudyConfig.parse_fields(terms_json.decode()),
            messages.parse_message(FitRequest, request_bytes),
            study=StudyRecord(**json.loads(study_json)),
        )
    except SuelError as error:
        return messages.encode_bundle(b"", messages.encode_failure(error).SerializeToString())
    return messages.encode_bundle(model_json, b"")


if __name__ == "__main__":
    sys.stdout.buffer.write(_run_serialized_fit(sys.stdin.buffer.read()))
