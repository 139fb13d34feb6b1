"""The sentences that state a study's privacy guarantee, disclosures and limits."""

from collections.abc import Iterator

from suel.constants import PRIVACY_DELTA
from suel_client.privacy.disclosures import format_description, list_study_disclosures
from suel_proto.config.study_config import StudyConfig


def describe_disclosures(terms: StudyConfig, *, labelled: bool) -> list[str]:
    """Return sentences on the guarantee of `terms`, who learns what, and the remaining risks.

    `labelled` is whether any site has labels.
    """
    revealed = [
        format_description(disclosure.revealed_description, terms)
        for disclosure in list_study_disclosures(terms, labelled=labelled)
        if disclosure.revealed_description
    ]
    return [
        *_describe_privacy_guarantee(terms, labelled),
        *revealed,
        *_describe_residual_risks(terms),
    ]


def _describe_privacy_guarantee(terms: StudyConfig, labelled: bool) -> Iterator[str]:
    """Yield sentences on the ε and δ of `terms`, or their lack of noise, and on any waivers.

    `labelled` is whether any site has labels.
    """
    if terms.adds_noise:
        if terms.split == "rows" or terms.match == "any":
            protected = "whether one row is there, and its scores"
        else:
            protected = "one row's scores at all sites"
        if labelled:
            protected += " and its labels"
        adversary = f"any {max(terms.collusion_threshold, 1)} of the participants together"
        if terms.privacy == "secure":
            adversary = f"the coordinator and {adversary}"
        epsilon = terms.compute_total_epsilon(labelled=labelled)
        yield (
            f"The fit is differentially private, with ε = {epsilon:g} and δ = {PRIVACY_DELTA:g}, "
            f"for {protected}, against {adversary}. So, but for a chance of δ, a "
            "change to one row makes what they see of the fit at most e^ε times as likely, which "
            "at ε = 1 is 2.7 times."
        )
        if terms.accepts_labels and not labelled:
            labelled_epsilon = terms.compute_total_epsilon(labelled=True)
            yield f"That is without labels. If any site brings some, ε is {labelled_epsilon:g}."
    elif not terms.scores_new_rows:
        yield (
            "The study is exact: it adds no noise, and partners can solve its outputs for single "
            "rows' scores. That is for data that is not about people."
        )
    if waivers := terms.list_privacy_waivers():
        yield f"All sites have signed these waivers: {', '.join(waivers)}."
    if terms.joint_scores:
        yield "Joint scores are a disclosure of their own, which no ε covers."


def _describe_residual_risks(terms: StudyConfig) -> Iterator[str]:
    """Yield sentences on what weakened limits or colluding parties could reveal under `terms`."""
    threshold = terms.collusion_threshold
    if terms.joint_scores and terms.limits.decodable_scores:
        yield "Recipients may be able to decode other sites' votes from the joint scores."
    if terms.allow_similar:
        yield "A recipient may subtract a row's two joint scores, and see one site's part."
    if terms.joint_scores and terms.min_sites < max(threshold, 1) + 2:
        yield (
            "With so few sites, a recipient can subtract its own part and be left with one "
            "other site's part of each score. If that site has one column, those are its scores."
        )
    if terms.match == "intersect" and len(terms.matching_parties) == 1:
        matching_party = terms.matching_parties[0]
        yield f"With no helper, {matching_party} sees the common IDs even if they are too few."
    if relaxed_limits := ", ".join(terms.list_relaxed_limits()):
        yield (
            f"These terms loosen the limits {relaxed_limits}, so the outputs may give away one "
            "site's sums or single scores."
        )
    if terms.privacy == "secure":
        yield (
            f"The coordinator and any {threshold} of the participants together learn no more, if "
            "they follow the protocol."
        )
        if terms.holders:
            yield (
                f"Any {threshold + 1} of the holders together could recover every score. Those are "
                f"the parties that hold shares: {', '.join(terms.holders)}."
            )


def describe_limits(terms: StudyConfig) -> Iterator[str]:
    """Yield sentences on the minimum numbers of rows and sites that `terms` enforce."""
    limits = terms.limits
    is_column_split = terms.split == "columns"
    if terms.joint_scores:
        yield (
            f"A row gets a joint score only if {terms.min_sites} sites have scores for it. A "
            "recipient scores its other rows from its own columns."
        )
    if terms.scores_new_rows:
        return
    if is_column_split or terms.exact:
        yield f"The study needs {limits.min_rows} rows."
    if terms.exact and is_column_split:
        yield (
            f"It needs {limits.rows_per_column} rows for each column at the "
            f"{max(terms.collusion_threshold, 1)} widest other site(s)."
        )
    elif terms.exact and not terms.classes:
        yield f"Each opened total of scores needs data from {terms.min_sites} sites."
    if terms.exact and not terms.classes:
        yield f"A cross-product that rests on under {limits.min_overlap} rows is not opened."
