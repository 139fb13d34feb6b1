"""Serves one request from a table to its result: a real study, or a dry run."""

import asyncio
from dataclasses import replace
from typing import Any

import numpy as np

from suel.errors import RefusedError, SuelError
from suel.statistics.queries import run_sync
from suel_client.connection.session import run_with_reconnect
from suel_client.context import StudyContext
from suel_client.data.outcome import Outcome
from suel_client.privacy.disclosure_report import (
    DisclosureReport,
    build_disclosure_report,
)
from suel_client.privacy.egress import EgressGuard
from suel_client.privacy.outlook import add_outlook
from suel_client.storage.ledger import StoredResult
from suel_client.stored_results import find_stored_result
from suel_client.study.pipeline import prepare_study
from suel_client.table_preparation import attach_dataset


async def join_async(context: StudyContext, source: Any) -> Outcome:
    """Read the table `source`, run the study unless its result is stored, and return the outcome.

    `source` is as for `attach_dataset`.
    """
    context.progress("reading", None)
    context = await asyncio.to_thread(attach_dataset, context, source)
    for warning in context.warnings:
        context.warn(warning)
    if stored_result := find_stored_result(context):
        return await _build_outcome(context, stored_result, is_stored=True)
    has_run = await _run_and_log_failure(context)
    return await _build_outcome(context, _finish_study(context), is_stored=not has_run)


def run_dry_run(context: StudyContext, source: Any) -> DisclosureReport:
    """Return what the study would take from the table `source`, without sending or recording.

    It runs the study up to its first share, as if every site had the same table as this one. An
    error that the real study would raise by then becomes the report's `refusal`.
    """
    context = attach_dataset(context, source)
    guard = EgressGuard(context, context.terms.participants, context.progress)
    refusal = None
    try:
        context.check_budget()
        if context.dataset and not context.terms.scores_new_rows:
            run_sync(prepare_study(guard))
    except SuelError as error:
        # A refusal after the commit depends on totals, whose other terms a dry run only guesses.
        if not (guard.is_committed and isinstance(error, RefusedError)):
            refusal = str(error)
    report = build_disclosure_report(context, guard.suppressed_columns)
    return replace(add_outlook(report, context), refusal=refusal)


async def _run_and_log_failure(context: StudyContext) -> bool:
    """Check the budget and run the study, writing any SuelError to the audit log before raising.

    Returns False if the study had finished before this call.
    """
    try:
        context.check_budget()
        return await run_with_reconnect(context)
    except SuelError as error:
        details: dict[str, Any] = {"study": context.study_name, "exit_code": error.exit_code}
        # Only the message of a RefusedError is guaranteed to contain no score or ID.
        if isinstance(error, RefusedError):
            details["reason"] = str(error)
        context.ledger.append_audit_event("failed", details)
        raise


def _finish_study(context: StudyContext) -> StoredResult:
    """Mark the study's newest result as finished in the ledger and the audit log, and return it."""
    ledger = context.ledger
    coordinator_digest = context.member.roster.coordinator.digest
    ledger.mark_finished(context.ledger_key, context.input_digest, coordinator_digest)
    result = next(ledger.iter_results(context.ledger_key, context.input_digest))
    details = {name: result.study[name] for name in ("bytes_sent", "withheld", "noise")}
    ledger.append_audit_event("finished", {"study": context.study_name, **details})
    return result


async def _build_outcome(
    context: StudyContext, result: StoredResult, *, is_stored: bool
) -> Outcome:
    """Return `result` as an `Outcome` whose rows are in the order of the site's table.

    A row split stores no scores, so the site's rows are scored here.
    """
    model, scores, matched = result.model, result.scores, result.matched
    dataset = context.dataset
    if not dataset:
        return Outcome(model, None, None, is_stored)
    if context.terms.split == "rows":
        context.progress("scoring", None)
        model, scores = await asyncio.to_thread(
            model.score_site_rows, dataset.table, dataset.row_count, allow_drift=context.allow_drift
        )
    elif scores is not None:
        inverse_order = np.argsort(dataset.sort_order)
        scores = scores[inverse_order]
        if matched is not None:
            matched = matched[inverse_order]
    return Outcome(model, dataset.ids, scores, is_stored, matched)
