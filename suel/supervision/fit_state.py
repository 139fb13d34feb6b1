"""Holds a fit between the unsupervised method and the final model, while labels update it."""

from dataclasses import dataclass, replace

import numpy as np

from suel.arrays import Floats
from suel.methods.interface import MethodInput, MethodResult
from suel.methods.missing_values import compute_missing_value_scale
from suel.methods.predictor_mapping import PredictorMapping
from suel.supervision.active_learning import LabelledRows
from suel.supervision.prior import build_coefficient_basis
from suel.uncertainty.diagnosis import MIN_SIGN_CONFIDENCE, key_auc_by_name, key_pairs_by_name
from suel.uncertainty.diagnostics import Diagnostics
from suel.uncertainty.intervals import compute_central_intervals, compute_rank_intervals
from suel.uncertainty.performance import PerformanceEstimate

# An unsupervised score with a ROC-AUC below this is reported as no better than chance.
MIN_USEFUL_AUC = 0.55


@dataclass(frozen=True)
class SupervisedEstimate:
    """Holds the parameters that labels give for the M predictors of a `MethodInput`.

    Attributes:
        weights: (M,) weights on z, scaled so that the score has a variance of about 1.
        offsets: (M,) added to the score of each row that has the predictor, or None.
        reliability: (M, 1 + draw count) the expected v, then posterior draws of it.
        auc: (M,) each predictor's ROC-AUC.
        sign_confidence: Posterior probability that the overall sign is right.
        prevalence: The fraction of positive rows.
        calibration: (a, b) such that the log-odds of a positive are a + b · score.
    """

    weights: Floats
    offsets: Floats | None
    reliability: Floats
    auc: Floats
    sign_confidence: float
    prevalence: float
    calibration: tuple[float, float]


@dataclass(frozen=True)
class FitState:
    """Holds an immutable intermediate fit. Its arrays cover the M predictors of `method_input`.

    Attributes:
        estimate: The current weights, reliabilities and warnings.
        diagnostics: The current diagnostics, keyed by the table's predictor names.
        method_input: The statistics that the method was given.
        predictor_mapping: Maps the predictors of `method_input` to the table's.
        row_count: The number of rows, discounted for any privacy noise.
        factor_contributions: (M, 2) parameters that rescale rows with missing scores, or None.
        performance: The estimate from labels, if there are any.
        labelled_rows: The table's labelled rows, which `suggest_rows` needs.
    """

    estimate: MethodResult
    diagnostics: Diagnostics
    method_input: MethodInput
    predictor_mapping: PredictorMapping
    row_count: int
    factor_contributions: Floats | None
    performance: PerformanceEstimate | None = None
    labelled_rows: LabelledRows | None = None

    @property
    def covariance(self) -> Floats:
        """Return the covariance matrix (M, M) of z, with 0 for a missing score."""
        return self.method_input.correlation * self.method_input.counts / self.row_count

    @property
    def typical_missing_value_scale(self) -> float:
        """Return the factor that rescales the score of a row with the average missingness."""
        coverage = np.diag(self.covariance)[np.newaxis]
        return float(compute_missing_value_scale(coverage, self.factor_contributions)[0])

    @property
    def coefficient_basis(self) -> Floats:
        """Return the matrix (M, 1 + M) that maps z to the current score and its residual terms."""
        return build_coefficient_basis(
            self.estimate.weights, self.method_input.correlation, self.covariance
        )

    @property
    def average_weights(self) -> Floats:
        """Return the weights (M,) of the plain average of all the table's predictors.

        Each weight is the predictor's net number of copies, with the sign of a declared direction.
        """
        directions = self.method_input.directions
        mapping = self.predictor_mapping
        is_usable = mapping.representative_index >= 0
        copy_counts = np.bincount(mapping.representative_index[is_usable], mapping.signs[is_usable])
        weights: Floats = np.where(directions, directions * np.abs(copy_counts), copy_counts)
        return weights

    def get_predictor_name(self, index: int) -> str:
        """Return the table's name for the predictor at `index` in `method_input`."""
        return self.predictor_mapping.names[int(self.predictor_mapping.kept_indices[index])]

    def add_warnings(self, *warnings: str) -> FitState:
        """Return a copy with `warnings` appended to those of the estimate."""
        estimate = replace(self.estimate, warnings=self.estimate.warnings + warnings)
        return replace(self, estimate=estimate)

    def ignore_labels(
        self, positive_count: int, label_count: int, performance: PerformanceEstimate | None
    ) -> FitState:
        """Return a copy with the same weights, `performance`, and a warning that labels are unused.

        This is for labels that lack a class: `positive_count` is 0 or equals `label_count`.
        """
        if label_count:
            missing_class = 1 if positive_count == 0 else 0
            cause = f"none is {missing_class}"
        else:
            cause = "no row with a score has one"
        warning = f"The labels were not used: {cause}. Label both positive and negative rows."
        diagnostics = self.diagnostics
        if diagnostics.withheld:
            diagnostics = replace(diagnostics, withheld=f"There are no probabilities. {warning}")
        return replace(self, diagnostics=diagnostics, performance=performance).add_warnings(warning)

    def apply_supervised_estimate(
        self, supervised: SupervisedEstimate, performance: PerformanceEstimate
    ) -> FitState:
        """Return a copy with the weights and diagnostics from `supervised`, and `performance`.

        A warning is added if the labels reversed the score, or show that the unsupervised score
        is no better than chance.
        """
        estimate = replace(
            self.estimate,
            weights=supervised.weights,
            reliability=supervised.reliability[:, 0],
            offsets=supervised.offsets,
        )
        diagnostics = self._build_supervised_diagnostics(supervised, performance)
        fit = replace(self, estimate=estimate, diagnostics=diagnostics, performance=performance)

        if supervised.weights @ self.covariance @ self.estimate.weights < 0:
            fit = fit.add_warnings("The labels reversed the sign that the predictors voted for.")
        if gain := performance.versus.get("without labels"):
            unsupervised_auc = (performance.roc_auc or 0) - gain.roc_auc
            if unsupervised_auc < MIN_USEFUL_AUC:
                fit = fit.add_warnings(
                    "Without its labels, the score is no better than chance: its ROC-AUC is "
                    f"{unsupervised_auc:.2f}. Check which way the predictors point (--lower)."
                )
        return fit

    def _build_supervised_diagnostics(
        self, supervised: SupervisedEstimate, performance: PerformanceEstimate
    ) -> Diagnostics:
        """Return `diagnostics` with the intervals, sign, AUCs and calibration from `supervised`.

        The calibration is withheld if `performance` is, unless the user gave a prevalence.
        """
        mapping = self.predictor_mapping
        reliability = mapping.expand_signed(supervised.reliability[:, 0])
        draws = mapping.expand_signed(supervised.reliability[:, 1:])
        reliability_intervals = compute_central_intervals(draws, reliability)
        rank_intervals = compute_rank_intervals(draws, reliability)
        diagnostics = replace(
            self.diagnostics,
            reliability_interval=key_pairs_by_name(mapping.names, reliability_intervals),
            rank_interval=key_pairs_by_name(mapping.names, rank_intervals),
            sign_confidence=supervised.sign_confidence,
            doubtful_sign=supervised.sign_confidence < MIN_SIGN_CONFIDENCE,
            labels=performance.labels,
            prevalence=supervised.prevalence,
            auc=key_auc_by_name(mapping, supervised.auc),
            calibration=supervised.calibration,
            withheld=None,
        )
        if performance.withheld and self.diagnostics.prevalence is None:
            reason = f"There are no probabilities yet. {performance.withheld} Give more labels."
            return replace(diagnostics, prevalence=None, calibration=None, withheld=reason)
        return diagnostics
