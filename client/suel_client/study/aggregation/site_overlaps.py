"""Statistics on the rows that two sites have in common, without revealing which rows they are."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from suel.arrays import Floats, Ints
from suel.dp.overlap_queries import OVERLAP_SUMS, SiteOverlaps, build_site_overlap_query
from suel.formatting import format_names
from suel.statistics.moments import MIN_OVERLAP, Moments
from suel.statistics.queries import ScoreBlock
from suel.tables.table import Table
from suel_client.privacy.egress import EgressGuard
from suel_client.study.aggregation.statistics import BinaryStatistics
from suel_client.study.alignment import RowAlignment
from suel_client.study.gram import compute_secret_weighted_sums, quantize_chunks
from suel_proto.mpc.secret_array import ComputeParties

# The fixed-point scale of exact sums. The square of a z of 50 can still be shared.
FIXED_POINT_SCALE = 1 << 16
# An overlap counts as empty unless it is this many standard deviations of its noise.
MIN_SIGNAL_TO_NOISE = 2
# A correlation is 0 if the product of its two standard deviations is no larger than this.
MIN_STD_PRODUCT = 1e-3


def attach_site_overlaps(
    guard: EgressGuard, statistics: BinaryStatistics, overlaps: SiteOverlaps, sites: list[str]
) -> BinaryStatistics:
    """Return `statistics` with the counts of `overlaps` keyed by the names of `sites`.

    It also warns of sites that share hardly any rows, as when they write IDs differently.
    """
    noise_std = guard.mechanism.get_noise_std(build_site_overlap_query(len(sites)))
    counts = overlaps.counts
    off_diagonal_counts = counts - np.diag(np.diag(counts))
    isolated_sites = [
        site
        for site, max_overlap in zip(sites, off_diagonal_counts.max(1), strict=True)
        if max_overlap < MIN_SIGNAL_TO_NOISE * noise_std + MIN_OVERLAP
    ]
    warnings = statistics.warnings
    if isolated_sites:
        warnings += (
            f"Hardly any rows at {format_names(isolated_sites)} seem to be at another site, so the "
            "weights there rest on little. Check that all sites write IDs alike, or give "
            "--fold-ids.",
        )
    counts_by_site = {
        site: dict(zip(sites, site_counts, strict=True))
        for site, site_counts in zip(sites, counts.tolist(), strict=True)
    }
    return replace(statistics, warnings=warnings, site_overlaps=counts_by_site)


async def correlate_on_overlaps(
    guard: EgressGuard,
    moments: Moments,
    overlaps: SiteOverlaps,
    aligned_z: Table,
    alignment: RowAlignment,
    column_counts: Mapping[str, int],
) -> Moments:
    """Return exact `moments` in which each cross-site correlation is Pearson's on the overlap.

    Args:
        guard: The attempt's egress guard.
        moments: The moments of scores that each site standardised on all of its own rows.
        overlaps: The numbers of rows at each pair of sites.
        aligned_z: This site's standardised scores, in the order of `alignment`.
        alignment: Maps this site's rows to the study's.
        column_counts: The number of columns at each site.
    """
    counts, sums, sums_of_squares = await _release_overlap_sums(
        guard, moments.counts, overlaps, aligned_z, alignment, column_counts
    )
    column_sites = overlaps.column_sites
    counts = np.maximum(counts, 1)
    means = sums / counts
    variances = np.maximum(sums_of_squares / counts - means**2, 0)
    stds = np.sqrt(variances)[:, column_sites]
    std_products = stds * stds.T
    mean_products = moments.products / np.maximum(moments.counts, 1)
    covariance = mean_products - overlaps.compute_mean_products(means)
    ratio = covariance / np.maximum(std_products, MIN_STD_PRODUCT)
    correlation = np.where(std_products > MIN_STD_PRODUCT, ratio, 0).clip(-1, 1)

    column_stds = np.sqrt(np.diag(mean_products))
    cross_site_products = correlation * np.outer(column_stds, column_stds) * moments.counts
    is_same_site = column_sites[:, np.newaxis] == column_sites
    return replace(moments, products=np.where(is_same_site, moments.products, cross_site_products))


async def _release_overlap_sums(
    guard: EgressGuard,
    pair_counts: Ints,
    overlaps: SiteOverlaps,
    aligned_z: Table,
    alignment: RowAlignment,
    column_counts: Mapping[str, int],
) -> Floats:
    """Return each column's count, sum and sum of squares on the rows that each site holds.

    The result has shape (3, M, sites), in fixed point. It is 0 where the (M, M) `pair_counts` show
    that no product of the column with that site was released. See `correlate_on_overlaps` for the
    other parameters.
    """

    def iter_power_blocks() -> Iterator[Floats]:
        """Yield the powers 0, 1 and 2 of the scores side by side, then a row presence column."""
        for batch in aligned_z.append_column(alignment.compute_presence_column()).batches():
            present_mask, z = ScoreBlock(batch[:, :-1]).split_missing()
            yield np.hstack([present_mask, z, z * z, batch[:, -1:] / FIXED_POINT_SCALE])

    terms = guard.terms
    compute_parties = ComputeParties(guard.open_channel(OVERLAP_SUMS), terms.matching_parties, 3)
    secret_sums = await compute_secret_weighted_sums(
        compute_parties,
        quantize_chunks(iter_power_blocks(), FIXED_POINT_SCALE, guard.me, alignment),
        {site: 3 * column_count for site, column_count in column_counts.items()},
        [[site] for site in column_counts],
        alignment.row_count,
    )
    # `secret_sums` is ordered by site and then by power, and the result by power and then by site.
    order = np.argsort(np.tile(overlaps.column_sites, 3), kind="stable")
    min_overlap = max(terms.limits.min_overlap, 1)
    releasable_mask = overlaps.compute_column_site_counts(pair_counts) >= min_overlap
    multipliers = np.tile(releasable_mask.T, 3)[:, order].astype(np.int64)
    sums = np.empty(secret_sums.shape)
    sums[:, order] = await (secret_sums * multipliers).reveal_values()
    return sums.T.reshape(3, -1, len(column_counts))
