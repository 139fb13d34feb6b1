"""The dry run's forecast of a study's noise, accuracy and cost to the privacy budget."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from suel.dp.forecast import NoiseForecast
from suel.formatting import format_epsilon, format_names
from suel.tables.table import Table
from suel_client.context import StudyContext
from suel_client.privacy.cover import AGAIN, Cover
from suel_client.privacy.disclosure_report import DisclosureReport
from suel_client.privacy.limits import MAX_DISCRETE_VALUES


def add_outlook(report: DisclosureReport, context: StudyContext) -> DisclosureReport:
    """Return `report` with its `outlook` sentences and, for a private fit, its expected `noise`.

    The forecast assumes that every site brings as much data as the one in `context`.
    """
    terms = context.terms
    notes = [
        *context.warnings,
        *_describe_peer_label_cost(context),
        *_describe_joint_score_noise(context),
    ]
    if not (terms.adds_noise and terms.epsilon and context.dataset):
        return replace(report, outlook=notes)

    table = context.dataset.table
    party_count = len(terms.participants)
    row_count = report.rows if context.cohort is None else len(context.cohort)
    predictor_count = len(table.predictor_names)
    if terms.split == "rows":
        row_count *= party_count
    else:
        predictor_count *= party_count
    honest_count = terms.count_honest_parties(party_count)
    forecast = NoiseForecast(row_count, predictor_count, terms.epsilon, party_count, honest_count)

    outlook = [*forecast.describe_study(), *_describe_accuracy_risks(context, table), *notes]
    if table.labels is not None and not terms.classes:
        outlook.append(forecast.describe_labels(table.labels, terms.label_rho))
    outlook.append(_describe_remaining_budget(context))
    return replace(report, noise=forecast.correlation_noise_std, outlook=outlook)


def _describe_remaining_budget(context: StudyContext) -> str:
    """Return a sentence on the site's spending, and how many such studies it can still afford."""
    budget = context.ledger.read_budget()
    epsilon = context.terms.compute_total_epsilon(labelled=context.has_labels)
    study_count = budget.count_affordable_studies(epsilon)
    return (
        f"This site has spent ε = {format_epsilon(budget.spent)} of its budget of "
        f"{budget.total:g}, which leaves room for {study_count:,} more at this study's ε."
    )


def _describe_joint_score_noise(context: StudyContext) -> Iterator[str]:
    """Yield a note on the expected noise in joint scores, if the site contributes to any."""
    terms, model = context.terms, context.model
    if not (terms.joint_scores and context.dataset):
        return
    if model and model.study and model.study.terms["joint_scores"]:
        noise_std = model.study.noise
        note = "The last joint scores had"
    else:
        columns = np.concatenate(list(context.dataset.table.to_sample_table().batches())).T
        is_discrete = np.array(
            [len(np.unique(column)) <= MAX_DISCRETE_VALUES for column in columns]
        )
        columns_per_predictor = len(terms.classes) or 1
        noise_std = Cover.usual(terms, is_discrete[::columns_per_predictor]).deviation(again=False)
        note = "If all sites have columns like these, joint scores have"
    note += f" noise of about ±{noise_std:.2g}." if noise_std else " no noise."
    note += " The scores themselves vary by about ±1."
    if not terms.allow_similar:
        rows = "Each row of a batch" if terms.allows_missing_rows else "A row that is scored again"
        note += f" {rows} gets further noise of up to ±{AGAIN:g}."
    yield note


def _describe_peer_label_cost(context: StudyContext) -> Iterator[str]:
    """Yield a note on what a site without labels would send and spend if another site had some."""
    terms = context.terms
    if not terms.accepts_labels or not context.dataset or context.has_labels:
        return
    effect = "shares of its scores once more" if terms.split == "columns" else "masks for them"
    if terms.adds_noise:
        effect += f", and the study costs ε = {terms.compute_total_epsilon(labelled=True):g}"
    yield (
        f"If another site has labels, this one also sends {effect}. The term "
        "`label_epsilon` at 0 rules that out."
    )


def _describe_accuracy_risks(context: StudyContext, table: Table) -> Iterator[str]:
    """Yield warnings about properties of the terms or of `table` that could waste the budget."""
    if context.terms.split == "rows" and not table.classes:
        yield (
            "A row split also learns its scales through the noise, so with few rows its scores "
            "can be worse than the plain average."
        )
    if context.terms.allows_missing_rows:
        yield (
            "That is if all sites hold all these rows. Two sites that share a third of them have "
            "three times the noise between their predictors."
        )
    if not table.ranges:
        return
    is_constant = table.ranges.minimum == table.ranges.maximum
    if is_constant.any():
        names = format_names(compress(table.names, is_constant))
        yield f"There is only one value in {names}. Unless that is a rule's vote, use --exclude."
