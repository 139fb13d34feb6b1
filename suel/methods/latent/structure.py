"""The parameters of the latent-group model, and their fit to a correlation matrix for given groups.

The package docstring defines b, θ, λ and v. Σ is the correlation matrix that the model implies.
"""

from dataclasses import dataclass
from functools import cached_property
from math import sqrt

import numpy as np

from suel.arrays import Floats, Ints
from suel.methods.interface import MAX_STRENGTH, MethodInput
from suel.methods.latent.factors import TINY

# Keeps θ above 0. The predictor of a singleton group has this loading, so that its λ is its v.
MAX_LOADING = 0.9995
# The χ² approximation of the goodness-of-fit test needs nearly all pairs to share this many rows.
MIN_TEST_ROWS = 30
# A fit stops at steps this small, since R itself has only five decimals.
CONVERGENCE_TOLERANCE = 1e-8


@dataclass(frozen=True)
class ZeroFilledSample:
    """Describes the table with each missing z replaced by 0, as the combined score treats it.

    Values missing at random then only add noise, so the model and its test apply unchanged.

    Attributes:
        correlation: (M, M) correlation matrix of the zero-filled z.
        coverage: (M,) estimated fraction of the rows in which each predictor is present.
        row_count: The effective number of rows.
        is_testable: Whether the pairs share enough rows for the goodness-of-fit test.
    """

    correlation: Floats
    coverage: Floats
    row_count: float
    is_testable: bool

    @classmethod
    def from_method_input(cls, method_input: MethodInput) -> ZeroFilledSample:
        """Derive the zero-filled statistics from the pairwise correlations and overlap counts."""
        counts = method_input.counts
        present_counts = np.maximum(np.diag(counts), 1)
        overlap_with_others = np.maximum(counts.sum(0) - present_counts, 1)
        coverage = overlap_with_others / np.maximum(present_counts.sum() - present_counts, 1)
        normaliser = np.sqrt(np.outer(present_counts, present_counts))
        correlation = method_input.correlation * counts / normaliser
        np.fill_diagonal(correlation, 1.0)
        row_count = float(np.mean(present_counts / coverage))
        is_testable = bool(np.mean(counts < MIN_TEST_ROWS) < 0.05)
        return cls(correlation, coverage, row_count, is_testable)


@dataclass(frozen=True)
class LatentStructure:
    """Holds the parameters of a latent-group model of M predictors in K groups.

    Attributes:
        groups: (M,) group index of each predictor, from 0 to K − 1.
        loadings: (M,) b, the correlation of each predictor with its group's factor.
        strengths: (K,) λ, the correlation of each group's factor with the label.
    """

    groups: Ints
    loadings: Floats
    strengths: Floats

    @cached_property
    def group_sizes(self) -> Ints:
        """Return the (K,) number of predictors in each group."""
        return np.bincount(self.groups)

    @cached_property
    def noise_variance(self) -> Floats:
        """Return θ = 1 − b² (M,), the variance of each predictor that its factor leaves."""
        return 1 - self.loadings**2

    @cached_property
    def signal_to_noise(self) -> Floats:
        """Return I = Σ b²/θ (K,), the signal-to-noise ratio of each group for its own factor."""
        sums = np.bincount(self.groups, self.loadings**2 / self.noise_variance)
        return sums.astype(np.float64) + TINY

    @property
    def reliability(self) -> Floats:
        """Return v = b λ (M,), the correlation of each predictor with the label."""
        return self.loadings * self.strengths[self.groups]

    @property
    def parameter_count(self) -> int:
        """Return the number of free parameters. Two groups identify only λ₁λ₂, and one no λ."""
        multi_member_count = int((self.group_sizes > 1).sum())
        unidentified_count = 1 if len(self.group_sizes) < 3 else 0
        return len(self.groups) + multi_member_count - unidentified_count

    @property
    def is_identifiable(self) -> bool:
        """Return whether there are at least three groups and five predictors.

        Identifying λ takes three groups, and a group of three among four predictors is hidden.
        """
        return len(self.group_sizes) >= 3 and len(self.groups) >= 5

    def compute_weights(self) -> Floats:
        """Return the optimal (M,) weights Σ⁻¹v up to scale: (b/θ) · λ / (1 + I (1 − λ²))."""
        group_gain = self.strengths / (1 + self.signal_to_noise * (1 - self.strengths**2))
        return self.loadings / self.noise_variance * group_gain[self.groups]

    def sum_rows_by_group(self, row_weights: Floats, matrix: Floats) -> Floats:
        """Return the (K, P) per-group sums of the rows of `matrix` (M, P) times `row_weights`."""
        order = np.argsort(self.groups)
        group_starts = np.cumsum(self.group_sizes) - self.group_sizes
        sorted_rows = matrix[order]
        sorted_rows *= row_weights[order, np.newaxis]
        return np.add.reduceat(sorted_rows, group_starts)

    def apply_inverse_correlation(self, matrix: Floats) -> Floats:
        """Return Σ⁻¹ @ `matrix` (M, P) for the model's correlation matrix Σ, without forming Σ."""
        s, u, w, t = self._compute_woodbury_terms()
        correction = self.sum_rows_by_group(s, matrix)[self.groups]
        correction *= u[:, np.newaxis]
        correction += np.outer(w / t, w @ matrix)
        return matrix / self.noise_variance[:, np.newaxis] - correction

    def compute_discrepancy(self, correlation: Floats) -> float:
        """Return the Gaussian loss log |Σ| + tr(Σ⁻¹R) of the model Σ for R = `correlation`."""
        s, u, w, t = self._compute_woodbury_terms()
        within_correlation = correlation * (self.groups[:, np.newaxis] == self.groups)
        trace = np.diag(correlation) @ (1 / self.noise_variance) - u @ (within_correlation @ s)
        trace -= w @ correlation @ w / t
        group_terms = 1 + self.signal_to_noise * (1 - self.strengths**2)
        log_determinant = np.log(self.noise_variance).sum() + np.log(group_terms).sum() + np.log(t)
        return float(log_determinant + trace)

    def _compute_woodbury_terms(self) -> tuple[Floats, Floats, Floats, float]:
        """Return the (M,) vectors s, u, w and the scalar t of the Woodbury form of Σ⁻¹.

        Σ⁻¹ = diag(1/θ) − u sᵀ − w wᵀ / t, where u sᵀ applies only to pairs within a group.
        """
        factor_variance = 1 - self.strengths**2
        s = self.loadings / self.noise_variance
        u = s * (factor_variance / (1 + self.signal_to_noise * factor_variance))[self.groups]
        w = self.compute_weights()
        return s, u, w, float(1 + w @ self.reliability)


def fit_structure(
    correlation: Floats, groups: Ints, initial_reliability: Floats, max_iterations: int
) -> LatentStructure:
    """Fit the loadings and strengths for fixed groups by iteratively reweighted least squares.

    The result is close to the maximum-likelihood estimate.

    Args:
        correlation: (M, M) observed correlation matrix.
        groups: (M,) group indices from 0 to K − 1.
        initial_reliability: (M,) starting value of v, which also sets the overall sign.
        max_iterations: The iteration limit.
    """
    within = correlation * (groups[:, np.newaxis] == groups)
    between = correlation - within
    loadings = _initialise_loadings(within, groups)
    np.fill_diagonal(within, 0.0)
    # Loadings take half steps, except those of singleton groups, which stay at MAX_LOADING.
    step_sizes = (np.bincount(groups) > 1)[groups] / 2
    loading_norms = np.bincount(groups, loadings * loadings) + TINY
    strengths = np.bincount(groups, loadings * initial_reliability) / loading_norms
    strengths = np.clip(strengths, -0.9, 0.9)
    for _ in range(max_iterations):
        previous_loadings, previous_strengths = loadings, strengths
        target_loadings, target_strengths = _compute_coordinate_optima(
            within, between, groups, loadings, strengths
        )
        loadings = loadings + step_sizes * (target_loadings - loadings)
        if len(strengths) == 2:
            # Steps toward `target_strengths` are unstable if the product has to change sign.
            strengths = _estimate_two_group_strengths(between, groups, loadings)
        else:
            strengths = (strengths + target_strengths) / 2
        if (
            np.abs(loadings - previous_loadings).max() < CONVERGENCE_TOLERANCE
            and np.abs(strengths - previous_strengths).max() < CONVERGENCE_TOLERANCE
        ):
            break
    if len(strengths) == 1:  # A single group does not identify its strength.
        strengths = np.array([0.5])
    has_initial_sign = (loadings * strengths[groups]) @ initial_reliability >= 0
    return LatentStructure(groups, loadings, strengths if has_initial_sign else -strengths)


def _compute_coordinate_optima(
    within: Floats, between: Floats, groups: Ints, loadings: Floats, strengths: Floats
) -> tuple[Floats, Floats]:
    """Return the least-squares value of each loading (M,) and strength (K,), the others fixed.

    Args:
        within: (M, M) correlations within groups, with 0 elsewhere and on the diagonal.
        between: (M, M) correlations between groups, with 0 elsewhere.
        groups: (M,) group indices.
        loadings: (M,) current b.
        strengths: (K,) current λ.
    """
    scaled_loadings = loadings / (1 - loadings * loadings)
    predictor_snr = scaled_loadings * loadings
    group_snr = np.bincount(groups, predictor_snr) + TINY
    gain = strengths / (1 + group_snr * (1 - strengths * strengths))
    # Each predictor's covariance with the other groups' score, which measures its v, and the
    # information on the label that those other groups hold.
    between_covariance = between @ (scaled_loadings * gain[groups])
    information = group_snr * strengths * gain
    other_information = information.sum() - information + TINY
    target_loadings = (within @ scaled_loadings + gain[groups] * between_covariance) / (
        (group_snr + strengths * gain * other_information)[groups] - predictor_snr + TINY
    )
    target_strengths = np.bincount(groups, scaled_loadings * between_covariance) / (
        group_snr * other_information
    )
    # On short arrays, maximum and minimum have less overhead than np.clip.
    target_loadings = np.maximum(target_loadings, -MAX_LOADING)
    target_loadings = np.minimum(target_loadings, MAX_LOADING)
    target_strengths = np.maximum(target_strengths, -MAX_STRENGTH)
    target_strengths = np.minimum(target_strengths, MAX_STRENGTH)
    return target_loadings, target_strengths


def _estimate_two_group_strengths(between: Floats, groups: Ints, loadings: Floats) -> Floats:
    """Return (2,) strengths of equal magnitude, since two groups identify only their product.

    The product is fitted to `between` (M, M), the correlations between groups, given `loadings`.
    """
    scaled_loadings = loadings / (1 - loadings * loadings)
    group_snr = np.bincount(groups, scaled_loadings * loadings)
    product = scaled_loadings @ between @ scaled_loadings / 2 / (group_snr.prod() + TINY)
    magnitude = min(sqrt(abs(product)), MAX_STRENGTH)
    return np.array([magnitude, np.copysign(magnitude, product)])


def _initialise_loadings(within: Floats, groups: Ints) -> Floats:
    """Return (M,) starting loadings from `within` (M, M), the correlations within `groups` (M,).

    Magnitudes come from each predictor's mean |R| in its group, and signs from its agreement with
    the group's most central member. `within` has a unit diagonal and is 0 between groups.
    """
    group_sizes = np.bincount(groups)
    mean_correlation = (np.abs(within).sum(1) - 1) / np.maximum(group_sizes - 1, 1)[groups]
    group_means = np.bincount(groups, mean_correlation) / group_sizes
    magnitudes = mean_correlation / np.sqrt(group_means + TINY)[groups]
    central_members = np.lexsort((mean_correlation, groups))[group_sizes.cumsum() - 1]
    central_correlation = within[np.arange(len(groups)), central_members[groups]]
    signs = np.where(within @ central_correlation < 0, -1, 1)
    loadings: Floats = np.where(
        group_sizes[groups] > 1, signs * np.minimum(magnitudes, 0.97), MAX_LOADING
    )
    return loadings
