"""How much noise a site adds to its part of a joint score, so that the part cannot be picked out.

A recipient can subtract its own part, and its t - 1 partners'. What is left of the score has to
cover each other site's part, and noise makes up for whatever the scores themselves do not.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.dp.forecast import TYPICAL_CORRELATION
from suel_proto.config.study_config import StudyConfig

# The deviation of all else beside a vote, in units of how far the sum moves with the vote.
VOTE_COVER = 1.15
# It also moves as continuous scores agree with the vote, which counts up to this many weights.
AGREEING = 2.0
# Other votes may supply most of the cover. This many weights must be continuous, or all would show.
SMOOTH_COVER = 0.4
# The deviation, from all sites, where two scores of one row could be subtracted.
AGAIN = 0.1


@dataclass(frozen=True)
class Cover:
    """All of it is known to every site. `site` (M,) numbers each column's, and some are `votes`.

    A vote's `step` is in units of that of an even yes/no vote, which is two deviations.
    """

    terms: StudyConfig
    weights: Floats
    correlation: Floats
    site: Ints
    votes: Bools
    step: float = 1.0

    @classmethod
    def usual(cls, terms: StudyConfig, votes: Bools) -> Cover:
        """Before a fit: if each site had such columns, with equal weights and usual agreement."""
        site = np.repeat(np.arange(len(terms.participants)), len(votes))
        correlation = np.where(np.eye(len(site), dtype=bool), 1, TYPICAL_CORRELATION)
        weights = np.full(len(site), correlation.sum() ** -0.5)
        return cls(terms, weights, correlation, site, np.resize(votes, len(site))).cheapest()

    def cheapest(self) -> Self:
        """With the votes' weights capped, if they would need more noise than they are worth."""
        weights, top = self.weights, np.abs(self.weights[self.votes]).max(initial=0)

        def error(cover: Cover) -> float:
            lost = weights - cover.weights
            return float(lost @ self.correlation @ lost) + cover.deviation(again=False) ** 2

        caps = top * np.linspace(1, 0.1, 19 if top else 1)
        capped = (np.where(self.votes, weights.clip(-cap, cap), weights) for cap in caps)
        return min((replace(self, weights=each) for each in capped), key=error)

    def variances(self, site: int, present: Bools) -> Floats:
        """(rows,) for a site's rows that have these of its columns."""
        terms, own = self.terms, self.site == site
        squares, norms = self.weights[own] ** 2, np.bincount(self.site, self.weights**2)
        held, needs = np.vecdot(present, squares), [np.zeros(len(present))]
        if self._honest > 1:
            needs.append(terms.material_share**2 * norms.max() / (self._honest - 1) - held)
        if self._hides_votes:
            votes = (self.step * self.weights[self.votes]) ** 2
            smooth = np.vecdot(present, squares * ~self.votes[own])
            needs.append(SMOOTH_COVER**2 * votes.max() / self._honest - smooth)
            # A row with gaps has less to cover a vote with.
            shares, at = np.unique((held / (norms[site] or 1)).round(2), return_inverse=True)
            slopes, beside = self._beside_votes()
            lacking = (VOTE_COVER * self.step * slopes) ** 2 - np.outer(shares, beside)
            needs.append(lacking.max(1, initial=0)[at] / self._honest)
        variances: Floats = np.max(needs, axis=0)
        return variances

    def fresh(self, again: Bools | bool) -> Floats:
        """The deviation of a site's further noise in rows that it scores `again`."""
        terms = self.terms
        # It cannot know whether another site has brought or dropped a row since its last score.
        needed = np.logical_or(again, terms.allows_missing_rows and terms.scores_new_rows)
        # Exact equations in a vote and its cover could be solved, which takes the other waiver.
        needed &= not terms.allow_similar or self._hides_votes
        deviation: Floats = np.asarray(needed * AGAIN / np.sqrt(terms.min_sites))
        return deviation

    def deviation(self, *, again: bool) -> float:
        """Of all the noise in the score of a row that has no gaps."""
        sites = enumerate(np.bincount(self.site))
        variances = np.array([self.variances(site, np.ones((1, n), bool)) for site, n in sites])
        return float(np.sqrt((variances + self.fresh(again) ** 2).sum()))

    @property
    def _hides_votes(self) -> bool:
        return bool(self.votes.any()) and not self.terms.limits.decodable_scores

    @property
    def _honest(self) -> int:
        """The fewest sites whose parts are left in a score, once t have subtracted theirs."""
        sites = self.terms.min_sites if self.terms.allows_missing_rows else int(self.site.max()) + 1
        return max(sites - max(self.terms.collusion_threshold, 1), 1)

    def _beside_votes(self) -> Floats:
        """(2, votes) of the sum of a vote's site and the weakest others: its slope on the vote, and
        the variance that is left."""
        parts = self.weights * (self.site == np.arange(self.site.max() + 1)[:, np.newaxis])
        order = np.argsort(np.vecdot(parts @ self.correlation, parts))
        found, size = np.zeros((2, len(self.weights))), np.abs(self.weights)
        for site, part in enumerate(parts):
            left = part + parts[order[order != site][: self._honest - 1]].sum(0)
            shared, own = self.correlation @ left, self.site == site
            slopes = np.abs(left + self.correlation @ (left * ~self.votes))
            both = slopes.clip(size, AGREEING * size), left @ shared - shared**2
            found[:, own] = np.array(both)[:, own]
        return np.maximum(found[:, self.votes], 0)
