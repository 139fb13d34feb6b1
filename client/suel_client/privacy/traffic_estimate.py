"""Estimates how many bytes a site will send in a study, for the dry run and the audit log."""

from suel.constants import DEFAULT_EPSILON, METHODS
from suel.dp.accounting import convert_epsilon_to_rho
from suel.dp.overlap_queries import UNION_SIZE, build_site_size_query
from suel_client.context import StudyContext
from suel_client.mechanisms.noise import NoiseSampler
from suel_proto.config.study_config import StudyConfig
from suel_proto.mpc.shamir import count_primes_for_products

# Per party: the key offer and the small protocol steps.
BYTES_PER_PEER = 600
# Per column in a row split: the transform's sums over a typical number of rounds, or histograms.
TRANSFORM_SUM_BYTES = 4_000
HISTOGRAM_BYTES = 1_000
# Per row in an intersection: the first participant's lookup at one site, and that site's response.
LOOKUP_REQUEST_BYTES = 110
LOOKUP_RESPONSE_BYTES = 60
# Per row: the union of IDs, if the sites overlap by about half, and the joint score.
UNION_BYTES = 170
JOINT_SCORE_BYTES = 10
# Per secret share of a score in a private study, and the extra if the site has labels.
SCORE_SHARE_BYTES = 3
LABEL_SHARE_BYTES = 5.3
# Per cross-product of two columns.
PRODUCT_BYTES = 3


def estimate_bytes_sent(context: StudyContext, row_count: int, column_count: int) -> int:
    """Return the bytes that a site with `row_count` rows and `column_count` columns will send.

    It assumes that the other sites have as many columns, and that no score is missing.
    """
    terms = context.terms
    party_count = len(terms.participants)
    dummy_id_count, padding_row_count = _estimate_padding(terms)
    row_count += padding_row_count

    total = BYTES_PER_PEER * party_count
    if not terms.scores_new_rows:
        total += _estimate_fit_bytes(context, row_count, column_count)
    if terms.match == "intersect" and context.member.name == terms.participants[0]:
        total += row_count * LOOKUP_REQUEST_BYTES * (party_count - 1)
    elif terms.match == "intersect":
        total += row_count * LOOKUP_RESPONSE_BYTES
    share_count = party_count * terms.collusion_threshold
    if terms.match == "any":
        total += UNION_BYTES * (row_count + dummy_id_count) * share_count
    if terms.joint_scores:
        bytes_per_row = 2 * JOINT_SCORE_BYTES if terms.allows_missing_rows else JOINT_SCORE_BYTES
        total += bytes_per_row * row_count * share_count
    return total


def _estimate_fit_bytes(context: StudyContext, row_count: int, column_count: int) -> int:
    """Return the bytes that the site sends for the fit alone: its shares, sums and fit request."""
    terms = context.terms
    site_name = context.member.name
    party_count = len(terms.participants)
    aggregator_count = terms.collusion_threshold + 1
    # An aggregator sends its part to the other aggregators, and the result to everyone else.
    is_aggregator = site_name in terms.participants[:aggregator_count]
    copy_count = party_count - 1 if is_aggregator else aggregator_count
    study_column_count = column_count if terms.split == "rows" else column_count * party_count

    if terms.split == "rows" and terms.exact:
        total = copy_count * (16 * column_count**2 + TRANSFORM_SUM_BYTES * column_count)
    elif terms.split == "rows":
        total = copy_count * (4 * column_count**2 + HISTOGRAM_BYTES * column_count)
    else:
        bytes_per_score = _estimate_bytes_per_score(context, row_count, study_column_count)
        total = int(row_count * column_count * bytes_per_score)
        total += copy_count * PRODUCT_BYTES * study_column_count**2
        if terms.exact:
            total += copy_count * 16 * column_count**2
    if METHODS[terms.method].requires_rows:
        total += 8 * row_count * column_count
    if site_name == terms.participants[0]:  # It sends the fit request.
        total += 16 * study_column_count**2
    return total


def _estimate_bytes_per_score(
    context: StudyContext, row_count: int, study_column_count: int
) -> float:
    """Return the bytes that the site sends for each cell of its table in a column split."""
    terms = context.terms
    if terms.privacy != "secure":
        return 8  # The coordinator gets each score as a float64.
    share_bytes: float = SCORE_SHARE_BYTES
    if terms.exact:
        share_bytes = 8 / 3 * count_primes_for_products(row_count, study_column_count, row_count)
    if context.has_labels:
        share_bytes += LABEL_SHARE_BYTES
    is_holder = context.member.name in terms.holders
    return share_bytes * (terms.collusion_threshold + (0 if is_holder else 1))


def _estimate_padding(terms: StudyConfig) -> tuple[int, int]:
    """Return the expected numbers of dummy IDs at a site and of padding rows in the study.

    Both are 0 unless `terms` match by `any` in a private study or a batch of new rows.
    """
    if terms.match != "any" or not (terms.adds_noise or terms.scores_new_rows):
        return 0, 0
    party_count = len(terms.participants)
    rho = terms.fit_rho or convert_epsilon_to_rho(DEFAULT_EPSILON)
    sampler = NoiseSampler(b"", rho, party_count, terms.count_honest_parties(party_count))
    dummy_id_count = sampler.get_padding_offset(build_site_size_query(party_count), is_local=True)
    padding_row_count = party_count * sampler.get_padding_offset(UNION_SIZE, is_local=False)
    return dummy_id_count, padding_row_count
