"""Finds the result in a site's ledger that answers a request without a connection."""

from suel.errors import InputError
from suel_client.context import StudyContext
from suel_client.storage.ledger import StoredResult
from suel_client.storage.migrations import has_only_withheld_scores, is_format_1_batch
from suel_proto.config.study_config import StudyConfig


def find_stored_result(context: StudyContext) -> StoredResult | None:
    """Return the stored result for the request's table and terms, or None if the study must run.

    With `context.stored`, that is the newest result. Otherwise it is only that of a fit which the
    current coordinator has finished. A batch of new rows is always scored again, since another
    site's table may have changed.

    Raises:
        InputError: If `context.stored` is set and there is no such result.
    """
    results = context.ledger.iter_results(context.ledger_key, context.input_digest)
    candidates = (result for result in results if _has_terms(result, context.terms))
    if context.stored:
        # `min` returns the first, and so the newest, of the results that have scores.
        best = min(candidates, key=lambda item: has_only_withheld_scores(item.study), default=None)
        if best:
            return best
        raise InputError(
            f"This site has no stored result of {context.study_name} for this table and these "
            "terms. Give those of that run, or drop --stored."
        )
    if context.model:
        return None
    newest = next(candidates, None)
    if newest and newest.finished_by == context.member.roster.coordinator.digest:
        return newest
    return None


def _has_terms(result: StoredResult, terms: StudyConfig) -> bool:
    """Return whether `result` was computed under `terms`, ignoring `allow_similar`."""
    stored_terms = StudyConfig.from_stored(result.study.terms)
    changed_fields = set(terms.list_changed_fields(stored_terms)) - {"allow_similar"}
    return not changed_fields or is_format_1_batch(stored_terms, terms)
