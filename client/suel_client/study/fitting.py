"""Obtain the model from the coordinator, and verify it against this site's own fit."""

from asyncio import to_thread

from suel.constants import METHODS
from suel.errors import InputError, RefusedError
from suel.loading import parse_model
from suel.model.base import EnsembleModel
from suel_client.context import StudyInputError
from suel_client.disclosure_specs import FIT_REQUEST, SESSION_CONTROL
from suel_client.privacy.egress import EgressGuard
from suel_client.study.aggregation.statistics import AggregatedStatistics
from suel_client.study.gram import send_scores
from suel_proto.config.study_config import StudyConfig
from suel_proto.transport import messages
from suel_proto.transport.fit import fit_study_model
from suel_proto.transport.messages import COORDINATOR
from suel_proto.v1.payloads_pb2 import FitRequest, Request


async def request_model(
    guard: EgressGuard, request: FitRequest, statistics: AggregatedStatistics
) -> EnsembleModel:
    """Have the coordinator fit `statistics`, and return its model, verified where possible.

    `request` describes the predictors. The statistics are written into it, and the first party
    sends it. A method that needs the rows themselves cannot be verified, since no site has them.
    """
    statistics.write_to_request(request)
    if guard.me == guard.parties[0]:
        payload = Request(fit_request=request).SerializeToString()
        await guard.open_channel(FIT_REQUEST).send_message(COORDINATOR, payload)
    requires_rows = METHODS[guard.terms.method].requires_rows
    if requires_rows and statistics.iter_shuffled_scores:
        await send_scores(guard, await to_thread(statistics.iter_shuffled_scores))

    guard.progress("fitting", None)
    local_model = None if requires_rows else await to_thread(_fit_locally, guard.terms, request)
    broadcast = await guard.open_channel(SESSION_CONTROL).receive_message(COORDINATOR)
    return verify_model(broadcast, list(request.names), statistics.row_count, local_model)


def verify_model(
    broadcast: bytes, names: list[str], row_count: int, local_model: EnsembleModel | None
) -> EnsembleModel:
    """Return `local_model` with the coordinator's weights, so that all sites' are identical.

    Args:
        broadcast: The coordinator's model as JSON.
        names: The expected predictor names, in order.
        row_count: The expected number of rows.
        local_model: This site's fit of the same statistics. If None, the coordinator's model is
            returned with only its names and row count checked.

    Raises:
        RefusedError: The coordinator's model differs by more than rounding.
    """
    try:
        model = parse_model(broadcast)
    except InputError:
        raise messages.build_malformed_error("an unreadable model") from None
    if list(model.weights) == names and model.rows == row_count:
        accepted = local_model.reconcile_with(model) if local_model else model.accept_unverified()
        if accepted:
            return accepted
    raise RefusedError(
        "The coordinator's model does not follow from the totals that the sites opened. Check "
        "that it runs the same version of suel, and have it examined if it does."
    )


def _fit_locally(terms: StudyConfig, request: FitRequest) -> EnsembleModel:
    """Return the model that the coordinator should fit to `request` under `terms`."""
    try:
        return fit_study_model(terms, request)
    except InputError as error:
        # The message concerns only released statistics, so every party may read it.
        raise StudyInputError(str(error)) from None
