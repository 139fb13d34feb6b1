"""Disclosure rules for the cross-products of an exact column study.

The overlap of two columns is the number of rows in which both have a score. M is the total number
of columns, which are ordered by site.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from suel.arrays import Bools, Ints
from suel.statistics.moments import MIN_OVERLAP
from suel_proto.config.study_config import StudyConfig


def build_cross_site_mask(column_counts: Collection[int]) -> Bools:
    """Return an (M, M) mask of the cells above the diagonal whose columns are at different sites.

    `column_counts` has each site's number of columns, which sum to M.
    """
    site_indices = np.repeat(np.arange(len(column_counts)), list(column_counts))
    mask: Bools = site_indices[:, np.newaxis] < site_indices
    return mask


def count_colluding_columns(config: StudyConfig, peer_column_counts: Iterable[int]) -> int:
    """Return the most columns that any max(t, 1) other sites hold together.

    `peer_column_counts` has each other site's number of columns, and `config` gives t. Each column
    of a coalition gives it one linear equation about each of the local site's columns.
    """
    coalition_size = max(config.collusion_threshold, 1)
    return sum(sorted(peer_column_counts, reverse=True)[:coalition_size])


def compute_revealable_mask(
    overlap_counts: Ints, column_counts: Sequence[int], config: StudyConfig
) -> Bools:
    """Return a symmetric (M, M) mask of the cross-products that `config.limits` allows revealing.

    A product needs `min_overlap` rows. Across sites, it also needs `rows_per_column` rows for each
    equation that colluding sites could get from an overlap no larger than its own. For example, 20
    columns that overlap one of ours in the same 15 rows would determine those 15 scores, however
    long the table is.

    Args:
        overlap_counts: The (M, M) overlap of each pair of columns.
        column_counts: Each site's number of columns.
        config: The study's configuration.
    """
    limits = config.limits
    site_indices = np.repeat(np.arange(len(column_counts)), column_counts)
    has_min_overlap: Bools = overlap_counts >= limits.min_overlap
    is_safe = has_min_overlap.copy()
    for site_index in range(len(column_counts)):
        peer_column_counts = [*column_counts[:site_index], *column_counts[site_index + 1 :]]
        max_equations = count_colluding_columns(config, peer_column_counts)
        for column in np.flatnonzero(site_indices == site_index):
            peer_columns = np.flatnonzero(has_min_overlap[column] & (site_indices != site_index))
            overlaps = overlap_counts[column, peer_columns]
            # For each peer column, the number of peer columns whose overlap is no larger.
            ranks = np.searchsorted(np.sort(overlaps), overlaps, side="right")
            required_rows = limits.rows_per_column * np.minimum(ranks, max_equations)
            is_safe[column, peer_columns] = overlaps >= required_rows
    return is_safe & is_safe.T


def suppress_counts(overlap_counts: Ints, is_revealed: Bools) -> Ints:
    """Return (M, M) `overlap_counts` with zeros in the cells that `is_revealed` does not select.

    Counts below MIN_OVERLAP are kept, since the fit ignores such a cell anyway.
    """
    return np.where(is_revealed | (overlap_counts < MIN_OVERLAP), overlap_counts, 0)
