"""One attempt at a study at one site, from agreed keys to a saved result.

The steps are the same for every study. What varies is behind a `Split` (columns or rows), a `Task`
(binary or multiclass), a `Matcher` and the guard's `Mechanism` (Gaussian or exact).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from suel.model.base import EnsembleModel
from suel.model.origin import create_origin
from suel.model.study import StudyRecord
from suel_client.context import StudyInputError
from suel_client.disclosure_specs import SESSION_CONTROL
from suel_client.privacy import limits
from suel_client.privacy.egress import EgressGuard
from suel_client.storage.ledger import StoredResult
from suel_client.study.fitting import request_model
from suel_client.study.schema import StudySchema
from suel_client.study.splits.base import Split
from suel_client.study.splits.columns import ColumnSplit
from suel_client.study.splits.rows import RowSplit
from suel_client.study.tasks.base import Task
from suel_client.study.tasks.binary import BinaryTask
from suel_client.study.tasks.multiclass import MulticlassTask
from suel_proto.config.study_config import StudyConfig
from suel_proto.transport import messages
from suel_proto.transport.messages import COORDINATOR


async def run_study(guard: EgressGuard, get_bytes_sent: Callable[[], int]) -> None:
    """Run one attempt through the connected `guard`, and save its result in the site's ledger.

    The attempt fits a model, or reuses the site's model for a batch of new rows, and then scores.
    `get_bytes_sent` returns the site's traffic so far, for the study's record.
    """
    split = create_split(guard)
    await split.match_rows()
    if guard.site.model:
        model = await start_batch(split, guard.site.model)
    else:
        model = await fit_model(split, create_task(guard))
    result = await split.score_rows(model)
    await _save_result(guard, result, get_bytes_sent())


async def prepare_study(guard: EgressGuard) -> None:
    """Run a fit through `guard` up to its first query. A dry run uses this to find refusals."""
    split = create_split(guard)
    await split.match_rows()
    await commit_schema(split, create_task(guard))


def create_split(guard: EgressGuard) -> Split[Any]:
    """Return the row split or the column split, as the terms of `guard` specify."""
    return RowSplit(guard) if guard.terms.split == "rows" else ColumnSplit(guard)


def create_task(guard: EgressGuard) -> Task:
    """Return the multiclass task if the terms of `guard` name classes, else the binary task."""
    return MulticlassTask(guard) if guard.terms.classes else BinaryTask(guard)


async def commit_schema[Schema: StudySchema](split: Split[Schema], task: Task) -> Schema:
    """Agree on the predictors with the other sites, charge the study, and return its schema."""
    guard = split.guard
    schema = await split.negotiate_schema(task)
    messages.validate_predictor_names(task.list_column_names(schema.predictor_names))
    if not guard.is_dry_run:  # These checks need the other sites' real columns.
        _check_configured_predictors(guard.terms, schema)
        limits.check_predictor_count(len(schema.predictor_names), schema.suppressed_columns)
    await guard.commit_study(split.serialize_schema(task, schema), has_labels=schema.has_labels)
    return await split.screen_predictors(task, schema)


async def fit_model[Schema: StudySchema](split: Split[Schema], task: Task) -> EnsembleModel:
    """Fit a model of `task` with the other sites of `split`, whose rows must be matched already.

    Returns:
        This site's copy of the model, with its own transform, warnings and study record.
    """
    guard, site = split.guard, split.guard.site
    schema = await commit_schema(split, task)
    statistics = await split.aggregate_statistics(task, schema)
    model = await request_model(guard, split.build_fit_request(task, schema), statistics)

    columns = split.get_local_columns(schema)
    if site.dataset:
        model = replace(model, reading=site.dataset.table.provenance.read_options)
        model = await statistics.finalize_model(model, split.get_range_table(), columns)
    study = StudyRecord(
        name=site.study_name,
        participants=list(guard.parties),
        terms=guard.terms.model_dump(mode="json"),
        **guard.disclosure_record,
        held_back=dict(schema.suppressed_columns),
        site=guard.me,
        columns=columns,
        drift=list(site.warnings),
        overlaps=statistics.site_overlaps,
        discrete=list(statistics.discrete_predictors),
    )
    warnings = (*model.warnings, *statistics.warnings, *site.warnings)
    return replace(model, study=study, warnings=warnings)


async def start_batch(split: Split[Any], model: EnsembleModel) -> EnsembleModel:
    """Commit a batch of new rows on the matched `split`, for scoring with an earlier `model`.

    Returns:
        `model` with this batch's name, terms and drift warnings in place of the previous ones.
    """
    guard, site = split.guard, split.guard.site
    assert model.study
    await split.commit_batch()
    fit_warnings = [warning for warning in model.warnings if warning not in model.study.drift]
    study = replace(
        model.study,
        name=site.study_name,
        terms=guard.terms.model_dump(mode="json"),
        **guard.disclosure_record,
        drift=list(site.warnings),
    )
    return replace(model, study=study, warnings=(*fit_warnings, *site.warnings))


async def _save_result(guard: EgressGuard, result: StoredResult, bytes_sent: int) -> None:
    """Save `result` in the ledger, with `bytes_sent` in its record, and tell the coordinator."""
    site = guard.site
    study = replace(result.study, bytes_sent=bytes_sent)
    model = replace(result.model, study=study, origin=create_origin())
    site.ledger.save_result(site.ledger_key, site.input_digest, replace(result, model=model))
    guard.progress("waiting for the others to save", None)
    await guard.open_channel(SESSION_CONTROL).send_message(COORDINATOR, b"")


def _check_configured_predictors(terms: StudyConfig, schema: StudySchema) -> None:
    """Raise StudyInputError if `terms` give a group or source for a predictor that no site has.

    They may name one that `schema` lists as suppressed.
    """
    grouped_names = terms.groups if isinstance(terms.groups, dict) else ()
    offered_names = {*schema.predictor_names, *schema.suppressed_columns}
    if unknown_names := sorted({*terms.sources, *grouped_names} - offered_names):
        raise StudyInputError(
            f"The terms give a group or a source for {unknown_names[0]}, which no site has. Check "
            "the spelling, or leave it out."
        )
