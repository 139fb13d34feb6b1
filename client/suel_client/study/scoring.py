"""Score a column split's matched rows jointly, with a model from this study or an earlier one."""

from collections.abc import Sequence

from suel.model.base import EnsembleModel
from suel_client.privacy.egress import EgressGuard
from suel_client.storage.ledger import StoredResult
from suel_client.study.alignment import EMPTY_TABLE, RowAlignment
from suel_client.study.joint.scores import joint_scores


async def score_jointly(
    guard: EgressGuard, model: EnsembleModel, alignment: RowAlignment, sites: Sequence[str]
) -> StoredResult:
    """Compute joint scores with the other parties, and return this site's result.

    Args:
        guard: The egress guard of a committed fit or batch.
        model: This site's model, with its study record.
        alignment: Maps the rows of this site's table to the study's.
        sites: The parties that have tables.

    Returns:
        The model with a record of the scores' noise. A recipient also gets its scores and, if
        some of its rows were unmatched, a mask of the matched ones. Both are ordered by ID, since
        the table may be in another order when the stored result is read.
    """
    assert model.study
    dataset = guard.site.dataset
    z = model.transform_site_table(dataset.table) if dataset else None
    scores, study = await joint_scores(
        guard, model, model.study, z or EMPTY_TABLE, alignment, sites
    )
    model = model.with_study(study)
    if scores is None or not dataset:
        return StoredResult(model)
    matched_mask = alignment.matched_mask
    sorted_mask = None if matched_mask.all() else matched_mask[dataset.sort_order]
    return StoredResult(model, scores[dataset.sort_order], sorted_mask)
