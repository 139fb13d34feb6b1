"""Match IDs across the sites of a column split, with one `Matcher` for each matching mode."""

from abc import ABC, abstractmethod
from asyncio import to_thread
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import override

import numpy as np
import polars as pl

from suel.arrays import Bools
from suel.dp import overlap_queries
from suel.errors import InputError, RefusedError
from suel_client.context import StudyInputError
from suel_client.data.dataset import MAX_MATCHED_IDS
from suel_client.disclosure_specs import ANY_IDS, COMMON_IDS, SAME_IDS
from suel_client.privacy.channel import Channel
from suel_client.privacy.egress import EgressGuard
from suel_client.study.alignment import RowAlignment
from suel_proto.mpc.field import Words
from suel_proto.mpc.network import receive_exactly
from suel_proto.mpc.secret_array import ComputeParties
from suel_proto.psi import group, union
from suel_proto.psi.intersection import compute_intersection
from suel_proto.tasks import gather_or_cancel
from suel_proto.transport.messages import build_malformed_error

# Up to this many IDs at all sites together, two people share a row less than once in 10⁹ studies.
MAX_UNION_SIZE = 200_000_000


class Matcher(ABC):
    """Decide which of a site's rows take part in a column study, and at which row indices.

    Matching has a step before the study is charged and one after, which most modes do not need.
    In a dry run, a matcher assumes that all sites have this site's IDs.
    """

    def __init__(self, guard: EgressGuard, sites: Sequence[str]) -> None:
        """Create a matcher for the attempt that `guard` serves. `sites` are those with tables."""
        self._guard = guard
        self._sites = sites
        self._dataset = guard.site.dataset

    @abstractmethod
    async def match_before_charge(self) -> RowAlignment:
        """Return the alignment of this site's rows, which is empty for a helper."""

    async def match_after_charge(self, alignment: RowAlignment) -> RowAlignment:
        """Return the final alignment, given the `alignment` from before the charge."""
        return alignment

    def get_known_row_count(self, alignment: RowAlignment) -> int | None:
        """Return the study's row count from `alignment`, or None if unknown before the charge."""
        return alignment.row_count

    def _align_by_sorted_ids(self, matched_mask: Bools | None = None) -> RowAlignment:
        """Return an alignment that orders by ID the rows in `matched_mask`, or all rows if None."""
        if not self._dataset:
            return RowAlignment(np.empty(0, np.int64), 0)
        order = self._dataset.sort_order
        if matched_mask is not None:
            order = order[matched_mask[order]]
        row_indices = np.full(self._dataset.row_count, -1)
        row_indices[order] = np.arange(len(order))
        return RowAlignment(row_indices, len(order))

    async def _hash_ids(self) -> Words:
        """Return the (rows, 2) hashes of this site's IDs, which are empty for a helper."""
        dataset = self._dataset
        if not dataset:
            return np.empty((0, 2), np.uint64)
        return await to_thread(lambda: dataset.id_hashes)

    async def _exchange_id_counts(self, channel: Channel, local_count: int) -> dict[str, int]:
        """Publish this site's padded number of IDs, `local_count`, and return every site's.

        Raises:
            RefusedError: The sites have more than MAX_UNION_SIZE IDs in all.
        """
        sent_count = local_count if channel.me in self._sites else 0
        payloads = await channel.all_gather(sent_count.to_bytes(8))
        id_counts = {site: int.from_bytes(payloads[site]) for site in self._sites}
        if max(id_counts.values()) > 2 * MAX_MATCHED_IDS:
            raise build_malformed_error("more IDs than a study takes")
        if sum(id_counts.values()) > MAX_UNION_SIZE:
            raise RefusedError(
                f"A study matches at most {MAX_UNION_SIZE:,} IDs in all. Take a sample."
            )
        return id_counts


class SameIdsMatcher(Matcher):
    """Implement `--match same`: all sites must have the same set of IDs."""

    @override
    async def match_before_charge(self) -> RowAlignment:
        """Check that all sites have the same IDs, and return this site's rows ordered by ID."""
        if self._dataset and not self._guard.is_dry_run:
            await self._check_same_ids(self._dataset.ids_digest)
        return self._align_by_sorted_ids()

    async def _check_same_ids(self, ids_digest: bytes) -> None:
        """Compare `ids_digest` between the first site and each other one, by Diffie-Hellman.

        Raises:
            StudyInputError: At the first site, if any digest differs. The others keep waiting for
                its acknowledgement until the coordinator relays the error.
        """
        channel = self._guard.open_channel(SAME_IDS)
        first_site, *other_sites = self._sites
        scalar = group.SecretScalar()
        local_point = scalar.multiply_point(group.hash_to_point(ids_digest))

        if channel.me != first_site:
            first_point = await receive_exactly(channel, first_site, group.POINT_BYTES)
            double_blinded_point = scalar.multiply_point(first_point)
            await channel.send_message(first_site, local_point)
            await channel.send_message(first_site, double_blinded_point)
            await channel.receive_message(first_site, 0)
            return

        async def has_different_ids(site: str) -> bool:
            """Return whether the digest of `site` differs from ours, under both secret scalars."""
            await channel.send_message(site, local_point)
            peer_point = await receive_exactly(channel, site, group.POINT_BYTES)
            double_blinded_point = await receive_exactly(channel, site, group.POINT_BYTES)
            return scalar.multiply_point(peer_point) != double_blinded_point

        differences = await gather_or_cancel(*map(has_different_ids, other_sites))
        if differing_sites := ", ".join(compress(other_sites, differences)):
            raise StudyInputError(
                f"The IDs at {differing_sites} are not the same as those at {first_site}. Correct "
                "the tables, or have all sites use --match any, so that each brings the samples "
                "that it has. There are also --match intersect and --match cohort. If only case "
                "or punctuation differs, give --fold-ids."
            )
        await gather_or_cancel(*(channel.send_message(site, b"") for site in other_sites))


class CohortMatcher(Matcher):
    """Implement `--match cohort`: the study's rows are those of a public list of IDs."""

    @override
    async def match_before_charge(self) -> RowAlignment:
        """Return each row's index in the sorted cohort. Nothing is sent.

        Raises:
            InputError: In a fit, if none of the site's IDs is in the cohort.
        """
        if not self._dataset:
            return self._align_by_sorted_ids()
        cohort, ids = self._guard.site.cohort, self._dataset.matching_ids
        assert cohort is not None and ids is not None
        indexed_cohort = cohort.to_frame("id").with_row_index("index")
        joined = ids.to_frame("id").join(indexed_cohort, on="id", how="left", maintain_order="left")
        row_indices = joined["index"]
        if row_indices.null_count() == len(row_indices) and not self._guard.terms.scores_new_rows:
            raise InputError(
                "None of the table's IDs is in the cohort. Check --id and --cohort, or have all "
                "sites use --match any."
            )
        return RowAlignment(row_indices.cast(pl.Int64).fill_null(-1).to_numpy(), len(cohort))


class IntersectionMatcher(Matcher):
    """Implement `--match intersect`: a private set intersection finds the IDs at every site."""

    @override
    async def match_before_charge(self) -> RowAlignment:
        """Return this site's rows whose IDs all sites have, ordered by ID."""
        if self._guard.is_dry_run:
            return self._align_by_sorted_ids()
        return self._align_by_sorted_ids(await self._intersect_ids())

    async def _intersect_ids(self) -> Bools:
        """Return a mask of this site's rows whose IDs all sites have, or raise if too few do."""
        guard, terms = self._guard, self._guard.terms
        channel = guard.open_channel(COMMON_IDS)
        id_hashes = await self._hash_ids()
        # Round up to four significant bits, which reveals the count only to within an eighth.
        granularity = 1 << max(len(id_hashes).bit_length() - 4, 0)
        rounded_count = -(-len(id_hashes) // granularity) * granularity
        id_counts = await self._exchange_id_counts(channel, rounded_count)
        min_size = 1 if terms.scores_new_rows else max(terms.limits.min_rows, 1)
        compute_parties = ComputeParties(channel, terms.matching_parties, 1)
        matched_mask = await compute_intersection(
            compute_parties, guard.attempt_id, id_hashes, id_counts, min_size
        )
        if matched_mask is not None:
            return matched_mask
        remedy = "Check that all write IDs alike, or give --fold-ids, or have all use --match any."
        if min_size == 1:
            raise StudyInputError(f"The sites have no ID in common. {remedy}")
        raise RefusedError(
            f"The sites have under {min_size:,} IDs in common, which is too few to show. {remedy}"
        )


class UnionMatcher(Matcher):
    """Implement `--match any`: a private set union gives a row to each ID at any site.

    The union runs after the charge, since its noisy size spends part of the budget.
    """

    @override
    async def match_before_charge(self) -> RowAlignment:
        """Return a provisional alignment of all this site's rows, ordered by ID."""
        return self._align_by_sorted_ids()

    @override
    def get_known_row_count(self, alignment: RowAlignment) -> int | None:
        """Return None until the union has run. A dry run takes the count from `alignment`."""
        return alignment.row_count if self._guard.is_dry_run else None

    @override
    async def match_after_charge(self, alignment: RowAlignment) -> RowAlignment:
        """Return the alignment to the union of all sites' IDs, with any dummy rows as padding."""
        guard, mechanism = self._guard, self._guard.mechanism
        channel = guard.open_channel(ANY_IDS)
        id_hashes = await self._hash_ids()
        size_query = overlap_queries.build_site_size_query(len(self._sites))
        site_padding, _ = mechanism.draw_padding(size_query, is_local=True)
        id_counts = await self._exchange_id_counts(channel, len(id_hashes) + site_padding)
        compute_parties = ComputeParties(channel, guard.terms.matching_parties, 1)
        pseudonyms = await union.compute_pseudonyms(
            compute_parties,
            guard.attempt_id,
            id_hashes,
            id_counts,
            partial(guard.progress, "matching IDs"),
        )

        union_padding, mean_padding = mechanism.draw_padding(
            overlap_queries.UNION_SIZE, is_local=False
        )
        expected_padding = mean_padding * len(guard.parties)
        row_indices, row_count = await union.assign_row_indices(
            compute_parties,
            guard.attempt_id,
            pseudonyms,
            union_padding,
            sum(id_counts.values()) + expected_padding,
            partial(guard.progress, "placing rows"),
        )
        return RowAlignment(
            row_indices,
            row_count,
            padding_row_count=min(expected_padding, row_count - 1),
            # The indices differ between attempts, so rows are keyed by their IDs.
            id_hashes=id_hashes[:, 0] if self._dataset else None,
        )


MATCHERS: Mapping[str, type[Matcher]] = {
    "same": SameIdsMatcher,
    "cohort": CohortMatcher,
    "intersect": IntersectionMatcher,
    "any": UnionMatcher,
}


def create_matcher(guard: EgressGuard, sites: Sequence[str]) -> Matcher:
    """Return the matcher for the study's `match` term, given the `sites` that have tables."""
    return MATCHERS[guard.terms.match](guard, sites)
