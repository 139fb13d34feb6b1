"""The `Diagnostics` record of a fit, and the user warnings that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from suel.formatting import format_names

# The fewest rows on which agreement between predictors can be detected.
MIN_AGREEMENT_ROWS = 30
# The shrinkage toward the plain average above which privacy noise is worth mentioning, and above
# which it dominates the result.
NOTICEABLE_SHRINKAGE = 0.2
DOMINANT_SHRINKAGE = 0.8
# Noise in a correlation up to this hides no useful agreement, and leaves column scales accurate.
NEGLIGIBLE_NOISE_STD = 0.03


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """Holds the uncertainty estimates and warning flags of a binary fit.

    Mappings are keyed by predictor name, and intervals are at 90%. Field names are model.json keys.

    Attributes:
        reliability_interval: Interval of v, signed as `Model.reliability`, given the overall sign.
        rank_interval: The best and the worst plausible rank, from 1.
        agreement: False if the predictors agree no more than noise would, or hardly more.
        few_rows: Whether every predictor has fewer than MIN_AGREEMENT_ROWS rows.
        model_fits: Whether R is within sampling error of the SUEL model, or None if untestable.
        fit_statistic: The goodness-of-fit statistic, which is χ² if the model holds.
        fit_freedom: Its degrees of freedom.
        fit_p_value: Its p-value, or None if untestable.
        sign_confidence: The probability that high scores mean positive, rather than negative.
        doubtful_sign: Whether `sign_confidence` is too low to rely on.
        identifiable: False if there are too few independent groups to measure reliability.
        thin_overlap: Predictors that share too few rows with the others.
        labels: The number of labelled rows used.
        prevalence: The fraction of positive rows, as given or estimated from the labels.
        auc: Each predictor's ROC-AUC in its own direction, with the mean for a missing score.
        calibration: (a, b) such that the log-odds of a positive are a + b · score.
        withheld: A user message on why `auc` and `calibration` are None, with the remedy.
        noise: Standard deviation of a private study's noise in one correlation.
        averaged: The shrinkage: the plain average's fraction of the weights.
        camps: Two clusters of predictors that hardly agree with each other, or empty.
        blocks: Sets of predictors that share no rows with each other, or empty if there is one.
        telling_gaps: Predictors whose missingness is associated with the other predictors' scores.
    """

    reliability_interval: Mapping[str, tuple[float, float]]
    rank_interval: Mapping[str, tuple[int, int]]
    agreement: bool
    few_rows: bool = False
    model_fits: bool | None
    fit_statistic: float
    fit_freedom: int
    fit_p_value: float | None
    sign_confidence: float
    doubtful_sign: bool
    identifiable: bool
    thin_overlap: tuple[str, ...]
    labels: int = 0
    prevalence: float | None = None
    auc: Mapping[str, float] | None = None
    calibration: tuple[float, float] | None = None
    withheld: str | None = None
    noise: float = 0.0
    averaged: float = 0.0
    camps: tuple[tuple[str, ...], ...] = ()
    blocks: tuple[tuple[str, ...], ...] = ()
    telling_gaps: tuple[str, ...] = ()

    @property
    def is_noise_dominated(self) -> bool:
        """Return whether privacy noise dominates the weights, making other flags meaningless."""
        return self.averaged > DOMINANT_SHRINKAGE and self.noise > NEGLIGIBLE_NOISE_STD

    @property
    def warnings(self) -> tuple[str, ...]:
        """Return one user warning, with its remedy, for each problem that the fields flag."""
        if self.is_noise_dominated and not self.labels:
            return (
                f"The study's noise drowns any agreement, so the weights are {self.averaged:.0%} "
                "the plain average, and the ranking means little. In a row split the scales are "
                "rough too, so the score may be worse than an average. Bring more rows or fewer "
                "predictors, or agree on a larger --epsilon.",
            )
        conditional_warnings = [
            (
                not (self.agreement or self.few_rows or self.labels),
                "The predictors hardly agree, and may be noise, so their ranking means little. "
                "Check that the rows line up, or add better predictors.",
            ),
            (
                self.few_rows and not (self.agreement or self.labels),
                "There are too few rows to tell whether the predictors agree. Give "
                f"{MIN_AGREEMENT_ROWS} or more that hold several scores each.",
            ),
            (
                self.doubtful_sign,
                "The overall sign is a close call, so high scores may mean no. Declare the "
                "direction of a predictor that you trust (--higher or --lower), or give a few "
                "labels.",
            ),
            (
                not (self.identifiable or self.labels),
                "Accuracy is not identifiable: that takes five predictors, in three groups that "
                "err independently. Add predictors of other kinds, or give labels.",
            ),
            (
                self.camps and not self.labels,
                "The predictors form two camps that hardly agree: "
                f"{_format_name_sets(self.camps)}. At most one may follow the outcome, and only "
                "labels can say which. Give some labels.",
            ),
            (
                self.blocks and not self.labels,
                f"These blocks of predictors share no rows: {_format_name_sets(self.blocks)}. How "
                "their scores compare, even in direction, is a guess. Score some rows with "
                "several blocks, or give labels in each.",
            ),
            (
                self.telling_gaps and not self.labels,
                f"The gaps of {format_names(self.telling_gaps)} carry signal: rows that lack a "
                "score differ on the other predictors. The score does not use that, and the "
                "intervals do not allow for it. If a gap means the lowest score, say so with "
                "--absent, and with --lower if low scores mean yes. Labels put other gaps to use.",
            ),
            (
                self.thin_overlap,
                f"Thin overlap for {format_names(self.thin_overlap)}: few rows in common with the "
                "other predictors, so the weights are uncertain. Score more of the same rows.",
            ),
        ]
        return tuple(warning for condition, warning in conditional_warnings if condition)


def _format_name_sets(name_sets: Sequence[Sequence[str]]) -> str:
    """Return the first three `name_sets` joined by "; and ", then "; and more" if any are left."""
    parts = [format_names(names) for names in name_sets[:3]]
    if len(name_sets) > 3:
        parts.append("more")
    return "; and ".join(parts)
