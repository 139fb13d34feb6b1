"""Measures of how well a latent-group model fits the correlations: χ² tests, deviance and BIC."""

from dataclasses import dataclass, replace
from math import erfc, log, sqrt

import numpy as np

from suel.methods.latent.structure import LatentStructure, ZeroFilledSample

# The test's row count is capped here: R is rounded, so a smaller misfit must not reject a model.
MAX_TEST_ROWS = 50_000
# `GoodnessOfFit.fit_confidence` falls from 1 to 0 between these z-scores of the test statistic.
TRUSTED_Z_SCORE = 2.5
REJECTED_Z_SCORE = 4.5


@dataclass(frozen=True)
class GoodnessOfFit:
    """Holds the result of a χ² goodness-of-fit test.

    Attributes:
        statistic: The test statistic, which is χ² distributed if the model holds.
        degrees_of_freedom: The number of correlations minus the number of free parameters.
        is_testable: Whether there are enough rows for the χ² approximation.
    """

    statistic: float
    degrees_of_freedom: int
    is_testable: bool

    @property
    def z_score(self) -> float:
        """Return the χ² statistic as a standard normal deviate, by the Wilson–Hilferty formula."""
        degrees = max(self.degrees_of_freedom, 1)
        variance = 2 / (9 * degrees)
        return float(np.cbrt(self.statistic / degrees) - 1 + variance) / sqrt(variance)

    @property
    def p_value(self) -> float | None:
        """Return the upper-tail probability, or None if untestable or at 0 degrees of freedom."""
        if not (self.is_testable and self.degrees_of_freedom):
            return None
        return erfc(self.z_score / sqrt(2)) / 2

    @property
    def fit_confidence(self) -> float:
        """Return a value from 1 for a model that fits to 0 for a rejected or untestable one."""
        if not self.is_testable:
            return 0.0
        trust = (REJECTED_Z_SCORE - self.z_score) / (REJECTED_Z_SCORE - TRUSTED_Z_SCORE)
        return min(1.0, max(0.0, trust))


def compute_goodness_of_fit(sample: ZeroFilledSample, structure: LatentStructure) -> GoodnessOfFit:
    """Test the correlations Σ that `structure` implies against the observed R of `sample`.

    The statistic is Browne's reweighted least-squares n/2 · tr (Σ⁻¹R − I)².
    """
    predictor_count = len(structure.groups)
    residual = structure.apply_inverse_correlation(sample.correlation)
    residual[np.diag_indices(predictor_count)] -= 1
    row_count = min(sample.row_count, MAX_TEST_ROWS)
    statistic = row_count / 2 * float(np.einsum("ij,ji", residual, residual))
    pair_count = predictor_count * (predictor_count - 1) // 2
    degrees_of_freedom = max(pair_count - structure.parameter_count, 0)
    return GoodnessOfFit(max(statistic, 0.0), degrees_of_freedom, sample.is_testable)


def compute_unweighted_goodness_of_fit(
    sample: ZeroFilledSample, structure: LatentStructure
) -> GoodnessOfFit:
    """Test `structure` against `sample` by n times the sum of squared correlation residuals.

    This suits errors of equal variance in every entry of R, such as a private study's noise.
    """
    loadings, reliability, groups = structure.loadings, structure.reliability, structure.groups
    implied = np.where(
        groups[:, np.newaxis] == groups,
        np.outer(loadings, loadings),
        np.outer(reliability, reliability),
    )
    statistic = sample.row_count * float((np.triu(sample.correlation - implied, 1) ** 2).sum())
    return replace(compute_goodness_of_fit(sample, structure), statistic=statistic)


def compute_deviance(sample: ZeroFilledSample, structure: LatentStructure) -> float:
    """Return −2 times the Gaussian log-likelihood of `structure` on `sample`, up to a constant."""
    return sample.row_count * structure.compute_discrepancy(sample.correlation)


def compute_bic(sample: ZeroFilledSample, structure: LatentStructure) -> float:
    """Return the extended Bayesian information criterion of `structure`; lower is better.

    Each parameter costs log n + 2 log M. The second term accounts for the number of groupings.
    """
    predictor_count = len(structure.groups)
    penalty = log(sample.row_count) + 2 * log(predictor_count)
    extra_parameters = structure.parameter_count - predictor_count
    return compute_deviance(sample, structure) + penalty * extra_parameters
