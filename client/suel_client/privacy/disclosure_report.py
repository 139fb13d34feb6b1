"""The report of what a study takes from a site, for the dry run, audit log and HTML report."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from suel.model.base import EnsembleModel
from suel_client.context import StudyContext
from suel_client.privacy.disclosure_text import describe_disclosures, describe_limits
from suel_client.privacy.disclosures import format_description, list_party_disclosures
from suel_client.privacy.traffic_estimate import estimate_bytes_sent
from suel_proto.config.study_config import StudyConfig


@dataclass(frozen=True)
class DisclosureReport:
    """Lists what a study uses, sends and reveals, in names and counts but never a score or an ID.

    The field names are keys of the audit log and of the dry run's JSON.

    Attributes:
        study, site, coordinator: Their names.
        terms: The study's terms, as JSON values.
        rows: The number of rows in the site's table.
        columns: The names of the site's columns that take part.
        held_back: By column name, the reason why a limit suppresses it.
        releases: The name of the `DisclosureSpec` behind each sentence of `leaves`.
        leaves: One sentence for each kind of value that leaves the site.
        estimated_bytes: The number of bytes that the site is expected to send.
        disclosed: Sentences on the privacy guarantee, and on who learns what.
        limits: Sentences on the limits that the terms enforce.
        waivers: The protections that the terms waive.
        refusal: In a dry run, the error that would stop the study, if any.
        noise: In a dry run, the expected standard deviation of the noise in a correlation.
        outlook: In a dry run, sentences on the expected accuracy and cost.
    """

    study: str
    site: str
    coordinator: str
    terms: Mapping[str, Any]
    rows: int
    columns: list[str]
    held_back: Mapping[str, str]
    releases: list[str]
    leaves: list[str]
    estimated_bytes: int
    disclosed: list[str]
    limits: list[str]
    waivers: list[str]
    refusal: str | None = None
    noise: float | None = None
    outlook: list[str] = field(default_factory=list)

    def to_audit_fields(self) -> dict[str, Any]:
        """Return the fields that the audit log records: all but `noise` and `outlook`."""
        excluded = ("noise", "outlook")
        return {name: value for name, value in vars(self).items() if name not in excluded}


def build_disclosure_report(
    context: StudyContext, suppressed_columns: Mapping[str, str], *, labelled: bool = False
) -> DisclosureReport:
    """Return the report of what the study of `context` takes from its site, without an outlook.

    Args:
        suppressed_columns: By column name, the reason why a limit suppresses it.
        labelled: Whether another site is known to have labels.
    """
    labelled = labelled or context.has_labels
    terms, dataset = context.terms, context.dataset
    column_names = list(dataset.table.names) if dataset else []
    # In a row split, whether a column is suppressed also depends on the other sites' rows.
    if terms.split == "columns":
        column_names = [name for name in column_names if name not in suppressed_columns]
    row_count = dataset.row_count if dataset else 0
    study_row_count = row_count if context.cohort is None else len(context.cohort)
    disclosures = list_party_disclosures(
        context.member.name, terms, has_data=dataset is not None, labelled=labelled
    )
    return DisclosureReport(
        study=context.study_name,
        site=context.member.name,
        coordinator=context.member.roster.coordinator.name,
        terms=terms.model_dump(mode="json"),
        rows=row_count,
        columns=column_names,
        held_back=suppressed_columns,
        releases=[spec.name for spec in disclosures],
        leaves=[format_description(spec.sent_description, terms) for spec in disclosures],
        estimated_bytes=estimate_bytes_sent(context, study_row_count, len(column_names)),
        disclosed=describe_disclosures(terms, labelled=labelled),
        limits=list(describe_limits(terms)),
        waivers=terms.list_privacy_waivers(),
    )


def attach_disclosures(model: EnsembleModel) -> EnsembleModel:
    """Return the coordinator's copy of a study's `model` with `study.disclosed` filled in."""
    if not model.study:
        return model
    terms = StudyConfig.from_stored(model.study.terms)
    # The copy does not record whether labels were used, but they raise ε or add a performance.
    labelled = model.performance is not None
    if model.privacy and model.privacy.epsilon != terms.compute_total_epsilon(labelled=False):
        labelled = True
    disclosed = describe_disclosures(terms, labelled=labelled)
    return replace(model, study=replace(model.study, disclosed=disclosed))
