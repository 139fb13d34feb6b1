"""The input and result types that all methods share, and dispatch by method name."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module

from suel.arrays import Bools, Floats, Ints
from suel.constants import DEFAULT_IMBALANCE_DELTA, METHODS, Clustering, Method
from suel.tables.table import Table

# The upper bound on the absolute correlation of a predictor or latent group with the label.
MAX_STRENGTH = 0.99


@dataclass(frozen=True)
class MethodInput:
    """Holds the statistics and user options from which a method computes weights.

    It describes M ≥ 3 non-constant predictors in a canonical order, none a copy of another.

    Attributes:
        correlation: (M, M) correlation matrix R, positive semidefinite with a unit diagonal.
        counts: (M, M) number of rows behind each correlation.
        directions: (M,) +1 or −1 where the user declared a direction, otherwise 0.
        skewness: (M,) third moment of the standardised scores z.
        kurtosis: (M,) fourth moment of z, which is 3 for a normal distribution.
        sources: (M,) source index of each predictor, or None if sources are unknown.
        groups: (M,) user-fixed latent group indices, or a user-fixed group count, or None.
        clustering: The algorithm that finds groups.
        prevalence: The fraction of positive rows, if the user gave it.
        delta: The spectral method bounds the class imbalance by 1 − `delta`.
        z_table: The rows of z, for a method that needs more than their moments.
        noise: Standard deviation of the privacy noise in one correlation. `counts` are already
            reduced to account for it.
    """

    correlation: Floats
    counts: Ints
    directions: Ints
    skewness: Floats
    kurtosis: Floats
    sources: Ints | None = None
    groups: Ints | int | None = None
    clustering: Clustering = "hierarchical"
    prevalence: float | None = None
    delta: float = DEFAULT_IMBALANCE_DELTA
    z_table: Table | None = None
    noise: float = 0.0

    @property
    def is_two_valued(self) -> Bools:
        """Return an (M,) mask of the predictors that take exactly two distinct values.

        Pearson's inequality, kurtosis ≥ 1 + skewness², is an equality only for those.
        """
        return self.kurtosis < (1 + self.skewness**2) * 1.001


@dataclass(frozen=True)
class VoteRates:
    """Holds the spectral method's estimates, where a high score counts as a positive vote.

    A class imbalance is b = P(positive) − P(negative).

    Attributes:
        sensitivity: True positive rate by predictor name.
        specificity: True negative rate by predictor name.
        imbalance: The b used for the rates: from the prevalence if the user gave it, otherwise
            `likelihood_imbalance`.
        tensor_imbalance: The b estimated from the votes' third moments.
        likelihood_imbalance: The b that maximises the likelihood of the votes.
    """

    sensitivity: Mapping[str, float]
    specificity: Mapping[str, float]
    imbalance: float
    tensor_imbalance: float
    likelihood_imbalance: float


@dataclass(frozen=True)
class MethodResult:
    """Holds the weights and reliabilities that a method estimated for M predictors.

    Attributes:
        weights: (M,) coefficients of z in the combined score, at any positive scale.
        reliability: (M,) v, the correlation of each z with the unknown label.
        groups: (M,) latent group index of each predictor.
        offsets: (M,) constants added to the score of each row in which the predictor is present,
            at the scale of `weights`.
        votes: The vote rates, from the spectral method only.
        warnings: Messages for the user.
    """

    weights: Floats
    reliability: Floats
    groups: Ints
    offsets: Floats | None = None
    votes: VoteRates | None = None
    warnings: tuple[str, ...] = ()


def run_method(method: Method, method_input: MethodInput) -> MethodResult:
    """Call `estimate_weights` in the module that `METHODS` lists for `method`; return its result.

    The module is imported on first use, so that a fit loads only the libraries that it needs.
    """
    module = import_module(f"suel.methods.{METHODS[method].module_name}")
    result: MethodResult = module.estimate_weights(method_input)
    return result
