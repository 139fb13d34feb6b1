"""One result for a whole local study, merged from the outcomes of its sites."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from suel.model.base import EnsembleModel
from suel_client.data.id_normalization import normalize_ids
from suel_client.data.outcome import Outcome


def merge_site_models(outcomes: Mapping[str, Outcome]) -> EnsembleModel:
    """Return the model that all sites in `outcomes` share, with their warnings and totals.

    After a column split it has no transform, since each site keeps its own.
    """
    first = next(iter(outcomes.values()))
    records = {site: outcome.study for site, outcome in outcomes.items()}
    # Only a column's own site knows why it was held back.
    held_back = dict(first.study.held_back)
    for record in records.values():
        held_back |= record.held_back_reasons
    study = replace(
        first.study,
        site=None,
        columns={},
        discrete=[],
        drift=[],
        leaves=[],
        budget={},
        bytes_sent=sum(record.bytes_sent for record in records.values()),
        held_back=held_back,
        withheld=[f"At {site}, {note}" for site in records for note in records[site].withheld],
        noise=max(record.noise for record in records.values()),
    )
    warnings = (line for outcome in outcomes.values() for line in outcome.model.warnings)
    shared = replace(first.model, study=study, warnings=tuple(dict.fromkeys(warnings)))
    return shared.without_site_data(is_column_split=study.terms["split"] == "columns")


def merge_site_outcomes(outcomes: Mapping[str, Outcome]) -> Outcome:
    """Return the shared model with the scored rows of all `outcomes`, site by site.

    In a column split, an ID that several sites scored keeps its first score.
    """
    model = merge_site_models(outcomes)
    scored = [outcome for outcome in outcomes.values() if outcome.scores is not None]
    if not scored:
        return Outcome(model, None, None)
    terms = scored[0].study.terms
    if terms["split"] == "columns" and terms["match"] in ("same", "intersect"):
        return replace(scored[0], model=model)
    site_ids = [outcome.ids for outcome in scored if outcome.ids is not None]
    scores = np.concatenate([outcome.scores for outcome in scored if outcome.scores is not None])
    ids = pl.concat(site_ids) if len(site_ids) == len(scored) else None
    if ids is None or terms["split"] == "rows":
        return Outcome(model, ids, scores)
    is_first = (normalize_ids(ids) if terms["fold_ids"] else ids).is_first_distinct()
    return Outcome(model, ids.filter(is_first), scores[is_first.to_numpy()])
