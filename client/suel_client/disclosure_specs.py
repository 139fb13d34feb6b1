"""Every kind of value that may leave a site, other than the results of queries.

The egress guard opens a channel only for a spec that `privacy/disclosures.py` lists for the study.
The dry run, the audit log and the report print the same specs.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DisclosureSpec:
    """Declare one kind of value that a site sends, and what other parties learn from it.

    Attributes:
        name: The protocol step's label. It feeds key derivation, so it must not change.
        sent_description: What leaves the site, as a template for `format_description`.
        revealed_description: Who learns what, as such a template. Empty if nobody learns anything.
        is_preliminary: Whether it may be sent before the ledger has recorded the study. The audit
            log records every spec before it is sent.
        senders: Which parties send it: all, those with a table, or the first participant.
    """

    name: str
    sent_description: str
    revealed_description: str = ""
    is_preliminary: bool = False
    senders: Literal["all", "with data", "first"] = "all"


SESSION_CONTROL = DisclosureSpec(
    "attendance",
    "The study's name and terms, a fresh signed key, this site's progress, and why it ends the "
    "study if it does.",
    is_preliminary=True,
)
COLUMN_COUNT = DisclosureSpec(
    "width", "The number of columns, to all participants.", is_preliminary=True
)
SAME_IDS = DisclosureSpec(
    "same IDs",
    "One encrypted checksum of the whole set of IDs, which can only be compared with others.",
    "All learn whether the sites have the same IDs, and if not, which differ.",
    is_preliminary=True,
    senders="with data",
)
COMMON_IDS = DisclosureSpec(
    "common IDs",
    "The number of IDs, to within an eighth, and random-looking tables and shares made from them.",
    "All learn each site's rough number of IDs, and whether {enough} at all sites. Only then do "
    "the sites learn which of their own those are.",
    is_preliminary=True,
)
ANY_IDS = DisclosureSpec(
    "any IDs",
    "The number of IDs{padded}, and random-looking tables and shares made from them.",
    "All participants learn the number of IDs at each site and in all{padded}. The matching "
    "shows nobody who is at another site.",
)
MANIFEST = DisclosureSpec(
    "names",
    "The names and declared directions of the columns, whether this site has labels, and {form}, "
    "to all participants.",
    "The coordinator and all participants learn the predictors' names, and {form}.",
    is_preliminary=True,
)
SEED_TOKENS = DisclosureSpec(
    "seeds",
    "A token which shows whether a retry has the same noise as before.",
    is_preliminary=True,
)
CONFIRMATION = DisclosureSpec(
    "confirmation",
    "That this site's ledger accepts the study, to all participants.",
    is_preliminary=True,
)
SHUFFLE_KEY = DisclosureSpec(
    "shuffle", "A random part of the key to the order of rows, to all participants."
)
COLUMN_PROFILES = DisclosureSpec(
    "profiles",
    "Each column's number of scores and its shape, both from noisy histograms.",
    "The coordinator and all participants learn each column's noisy number of scores, and shape.",
)
SCREENING = DisclosureSpec(
    "screening",
    "Counts that decide what is held back. Only their totals over all sites can be read.",
    "All participants learn the number of rows, and how many sites hold each column and pair.",
)
SITE_MEANS = DisclosureSpec(
    "site means",
    "How far each column's mean is from the pooled one. Only the total over all sites can be read.",
    "All participants learn how far the sites' means are spread.",
)
FIT_REQUEST = DisclosureSpec(
    "layout",
    "The predictors' names and any totals that the sites opened, to the coordinator.",
    "The coordinator and all participants learn the model.",
    senders="first",
)
SCORES = DisclosureSpec(
    "scores",
    "Every standardised score, without IDs and in shuffled rows, readable by the coordinator.",
    "The coordinator sees every standardised score, so it is outside any guarantee, and the sites "
    "cannot check its work on them.",
    senders="with data",
)
CONTRIBUTIONS = DisclosureSpec(
    "contributions",
    "Which of this site's columns are votes, or nearly so.",
    "All participants learn which predictors are votes.",
)
JOINT_SCORES = DisclosureSpec(
    "joint scores",
    "Random-looking shares of this site's part of each row's score, one each for "
    "{matching_parties}.",
    "{recipients} learn the joint score of each row that they hold, or else that under {sites} "
    "sites have scores for it.",
)
AGREEMENT = DisclosureSpec(
    "agreement",
    "Whether this site's part agrees with the rest of the joint score.",
    "All learn whether each recipient's part agrees with the rest, opposes it, is unrelated, "
    "or has too few rows to tell.",
)
