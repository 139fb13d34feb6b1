"""Forecasts the effect of privacy noise on a study, from its size and budget alone."""

from bisect import bisect
from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from suel.arrays import Floats
from suel.dp.accounting import calibrate_noise_std, convert_epsilon_to_rho
from suel.dp.label_queries import LabelWeights
from suel.dp.quantization import FIXED_POINT_SCALE, select_clip_bound
from suel.dp.queries import OVERLAP_BUDGET_FRACTION, PRODUCT_BUDGET_FRACTION, build_product_query
from suel.statistics.queries import Query
from suel.uncertainty.diagnostics import DOMINANT_SHRINKAGE, NOTICEABLE_SHRINKAGE
from suel.uncertainty.shrinkage import compute_fitted_fraction

# The assumed correlation between two predictors.
TYPICAL_CORRELATION = 0.3
# The assumed variance of z at a clip bound of 1, and at any larger one. The latter exceeds 1
# because noisy scale estimates miss part of the tails.
CLIPPED_VARIANCE = 0.75
TYPICAL_VARIANCE = 1.1
# With more noise than this in a correlation, the predictors' intervals mostly overlap.
MAX_RANKING_NOISE_STD = 0.05
# Labels can change the weights if the noise in a class mean difference is below this.
MAX_WEIGHT_NOISE_STD = 0.4
# They can determine the sign if it is below this times √M, since all M predictors contribute.
MAX_SIGN_NOISE_STD = 0.3


@dataclass(frozen=True)
class NoiseForecast:
    """Predicts the noise in a private study whose columns have no missing values.

    Attributes:
        row_count: The number of rows at all sites together.
        column_count: M, the number of predictors.
        epsilon: The study's privacy budget.
        party_count: The number of parties that add noise.
        honest_party_count: The number of parties whose noise alone must satisfy `epsilon`.
    """

    row_count: int
    column_count: int
    epsilon: float
    party_count: int
    honest_party_count: int

    @property
    def correlation_noise_std(self) -> float:
        """Return the expected standard deviation of the privacy noise in one correlation."""
        clip_bound = select_clip_bound(self._compute_product_noise_std(1, PRODUCT_BUDGET_FRACTION))
        budget_fraction = PRODUCT_BUDGET_FRACTION + OVERLAP_BUDGET_FRACTION
        variance = TYPICAL_VARIANCE if clip_bound > 1 else CLIPPED_VARIANCE
        return self._compute_product_noise_std(clip_bound, budget_fraction) / variance

    @property
    def expected_shrinkage(self) -> float:
        """Return the plain average's expected fraction of the weights, at TYPICAL_CORRELATION."""
        signal_eigenvalue = TYPICAL_CORRELATION * max(self.column_count - 1, 1)
        return 1 - compute_fitted_fraction(
            self.correlation_noise_std, self.column_count, signal_eigenvalue
        )

    def describe_study(self) -> list[str]:
        """Return two user messages: the expected noise, and whether the study is worth running."""
        noise_std = self.correlation_noise_std
        shrinkage = self.expected_shrinkage
        noise_text = (
            f"With {self.row_count:,} rows and {self.column_count:,} predictors in all, each "
            f"correlation would have noise of about ±{noise_std:.2g}."
        )
        if shrinkage <= NOTICEABLE_SHRINKAGE:
            caveat = ""
            if noise_std > MAX_RANKING_NOISE_STD:
                caveat = ", though its ranking of the predictors would be rough"
            return [noise_text, f"The study is worth running{caveat}."]

        qualifier = "barely" if shrinkage <= DOMINANT_SHRINKAGE else "not"
        advice = (
            f"The study is {qualifier} worth running at ε = {self.epsilon:g}: if predictors agree "
            f"as much as usual, the weights would be {shrinkage:.0%} the plain average. It needs "
            f"about {self._find_required_row_count():,} rows in all, or fewer predictors, or a "
            "larger --epsilon."
        )
        return [noise_text, advice]

    def describe_labels(self, labels: Floats, label_rho: float) -> str:
        """Return a user message on whether one site's `labels` (0, 1 or NaN) would be useful.

        It gives the noise in the class mean difference under the labels' budget `label_rho`, and
        says whether that is low enough to determine the sign and to change the weights.
        """
        negative_count = int((labels == 0).sum())
        positive_count = int((labels == 1).sum())
        weights = LabelWeights(negative_count, positive_count, self.column_count, site_count=1)
        sum_noise_std = self._compute_total_noise_std(weights.mean_difference_query, label_rho)
        noise_std = weights.decode_mean_difference(np.zeros(0, np.int64), sum_noise_std).noise_std

        if noise_std >= MAX_SIGN_NOISE_STD * sqrt(self.column_count):
            assessment = (
                "too much to learn anything. Bring more of the rarer class, or leave the labels out"
            )
        elif noise_std < MAX_WEIGHT_NOISE_STD:
            assessment = "little enough to settle the sign, and to move the weights"
        else:
            assessment = "little enough to settle the sign"
        return (
            f"With this site's {positive_count:,} positive and {negative_count:,} negative labels "
            "alone, the distance between the classes in each predictor would have noise of about "
            f"±{noise_std:.2g} deviations. That is {assessment}."
        )

    def _find_required_row_count(self) -> int:
        """Return the smallest round row count with a shrinkage of at most NOTICEABLE_SHRINKAGE."""
        row_counts: list[int] = [
            step * 10**power for power in range(1, 12) for step in (10, 15, 20, 30, 50, 70)
        ]

        def is_sufficient(row_count: int) -> bool:
            """Return whether the shrinkage at `row_count` rows is at most NOTICEABLE_SHRINKAGE."""
            return replace(self, row_count=row_count).expected_shrinkage <= NOTICEABLE_SHRINKAGE

        index = bisect(row_counts, False, key=is_sufficient)
        return row_counts[min(index, len(row_counts) - 1)]

    def _compute_product_noise_std(self, clip_bound: int, budget_fraction: float) -> float:
        """Return the standard deviation of the noise in the mean product of two columns of z.

        The product query has this `clip_bound`, and `budget_fraction` of the study's ρ.
        """
        query = build_product_query(self.column_count, clip_bound, budget_fraction)
        sum_noise_std = self._compute_total_noise_std(query, convert_epsilon_to_rho(self.epsilon))
        return sum_noise_std / FIXED_POINT_SCALE**2 / self.row_count

    def _compute_total_noise_std(self, query: Query, total_rho: float) -> float:
        """Return the standard deviation of all parties' summed noise in one cell of `query`.

        The query spends its `budget_fraction` of `total_rho`.
        """
        rho = query.budget_fraction * total_rho
        party_noise_std = calibrate_noise_std(query.sensitivity, rho, self.honest_party_count)
        return party_noise_std * sqrt(self.party_count)
