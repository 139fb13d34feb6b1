"""List the disclosures of a study, for the egress guard, the dry run, the log and the report."""

from collections.abc import Mapping

from suel.constants import METHODS
from suel.dp import class_queries, label_queries
from suel.dp.overlap_queries import OVERLAP_SUMS
from suel.statistics.queries import Query
from suel_client import disclosure_specs as specs
from suel_client.disclosure_specs import DisclosureSpec
from suel_client.mechanisms.base import Mechanism
from suel_client.mechanisms.factory import create_mechanism
from suel_proto.config.study_config import StudyConfig

# What each matching mode of a column split sends before the charge, and after it.
MATCHING_DISCLOSURES: Mapping[str, tuple[list[DisclosureSpec], list[DisclosureSpec]]] = {
    "same": ([specs.SAME_IDS], []),
    "cohort": ([], []),
    "intersect": ([specs.COMMON_IDS], []),
    "any": ([], [specs.ANY_IDS]),
}
# Pairwise queries that reuse the shares of the answer products.
DERIVED_QUERIES = (class_queries.AGREEMENT_COUNTS, class_queries.ANSWER_OVERLAPS)
# Queries in which a column split weights one site's scores by another site's secret column.
WEIGHTED_SUM_QUERIES = (
    label_queries.LABELLED_ROWS,
    label_queries.CLASS_MEAN_DIFFERENCE,
    OVERLAP_SUMS,
)


def list_study_disclosures(terms: StudyConfig, *, labelled: bool) -> list[DisclosureSpec]:
    """Return everything that any party sends in a study under `terms`, in protocol order.

    `labelled` says whether any site has labels.
    """
    mechanism = create_mechanism(terms)
    is_fit = not terms.scores_new_rows
    before_charge, after_charge = MATCHING_DISCLOSURES[terms.match]

    disclosures = [specs.SESSION_CONTROL]
    if terms.split == "columns":
        disclosures += [specs.COLUMN_COUNT, *before_charge]
    if is_fit:
        disclosures.append(specs.MANIFEST)
    disclosures += [*mechanism.seed_disclosures, specs.CONFIRMATION, *after_charge]
    if is_fit:
        disclosures += [
            build_query_disclosure(release, mechanism) if isinstance(release, Query) else release
            for release in _list_fit_releases(mechanism, has_labels=labelled)
        ]
    if terms.joint_scores:
        disclosures += [specs.CONTRIBUTIONS, specs.JOINT_SCORES]
    if not (is_fit or terms.classes):
        disclosures.append(specs.AGREEMENT)
    return disclosures


def list_party_disclosures(
    party: str, terms: StudyConfig, *, has_data: bool, labelled: bool
) -> list[DisclosureSpec]:
    """Return the disclosures of a study under `terms` that `party` itself may send.

    `has_data` is False for a helper. `labelled` says whether any site has labels.
    """
    # Under a quorum, any site may be the first of those that join.
    may_be_first = party == terms.participants[0] or terms.quorum is not None
    is_sender = {"all": True, "with data": has_data, "first": may_be_first}
    disclosures = list_study_disclosures(terms, labelled=labelled)
    return [spec for spec in disclosures if is_sender[spec.senders]]


def build_query_disclosure(query: Query, mechanism: Mechanism) -> DisclosureSpec:
    """Return the spec that describes what running `query` under `mechanism` sends and reveals."""
    terms = mechanism.terms
    is_column_split = terms.split == "columns"
    result = query.description + mechanism.noise_phrase
    if is_column_split and query in mechanism.list_unmasked_queries():
        sent = f"For this site's own columns, {query.description}, to all participants."
    else:
        sent = (
            f"This site's contribution to {result}. It is encrypted so that only the total over "
            "all sites can be read."
        )
    multiplies_shares = query.pairwise and query not in DERIVED_QUERIES
    if is_column_split and terms.privacy == "secure" and multiplies_shares:
        sent += (
            " To multiply columns across sites, the scores are split into random-looking shares, "
            "one each for {holders}."
        )
    if is_column_split and query in WEIGHTED_SUM_QUERIES:
        shared_values = "scores and labels" if query.uses_labels else "scores"
        sent += f" For that, random-looking shares of {shared_values} go to {{matching_parties}}."
    audience = query.audience or "All participants"
    return DisclosureSpec(query.name, sent, f"{audience} learn {result}.")


def format_description(template: str, terms: StudyConfig) -> str:
    """Return a spec's description `template` with its placeholders filled in from `terms`."""
    if terms.split == "rows":
        table_form = "the columns in which a gap means the lowest score"
    else:
        table_form = "the number of matched rows"
    return template.format(
        holders=", ".join(terms.holders),
        matching_parties=", ".join(terms.matching_parties),
        recipients=", ".join(terms.recipients) or "The sites with data",
        sites=terms.min_sites,
        form=table_form,
        enough="any is" if terms.scores_new_rows else f"{terms.limits.min_rows} are",
        padded=create_mechanism(terms).padding_phrase,
    )


def _list_fit_releases(mechanism: Mechanism, *, has_labels: bool) -> list[DisclosureSpec | Query]:
    """Return the specs and queries that a fit sends between its charge and any joint scores."""
    terms = mechanism.terms
    is_column_split = terms.split == "columns"
    has_binary_labels = has_labels and not terms.classes
    coordinator_reads_scores = terms.privacy == "scores" and (
        is_column_split or METHODS[terms.method].requires_rows
    )

    releases: list[DisclosureSpec | Query] = []
    if coordinator_reads_scores and is_column_split:
        releases.append(specs.SHUFFLE_KEY)
    if terms.classes:
        releases += mechanism.list_class_queries(has_labels=has_labels)
    else:
        releases += mechanism.list_binary_releases()
    if has_binary_labels:
        releases += mechanism.list_label_queries()
    releases.append(specs.FIT_REQUEST)
    if coordinator_reads_scores:
        releases.append(specs.SCORES)
    if has_binary_labels and not is_column_split:
        releases.append(label_queries.SCORE_BIN_COUNTS)
    return releases
