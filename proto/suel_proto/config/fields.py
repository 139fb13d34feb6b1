"""The fields of a study's configuration, and the values derived from them.

Field names are signed and stored, so renaming one changes the protocol and the file formats. The
fields' docstrings, and that of `Limits`, are user-facing: `suel terms` writes them to its file.
"""

from math import ceil

from pydantic import BaseModel, ConfigDict, Field

from suel.constants import (
    DEFAULT_EPSILON,
    METHODS,
    Clustering,
    Match,
    Method,
    Privacy,
    Split,
    TransformKind,
)
from suel.dp.accounting import convert_epsilon_to_rho, convert_rho_to_epsilon

SECONDS_PER_WEEK = 7 * 24 * 3600
MIN_EPSILON = 0.001
MAX_EPSILON = 1_000_000


class _ConfigSection(BaseModel):
    """An immutable pydantic model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class Limits(_ConfigSection):
    """What outputs without noise may give away. Each site enforces these for itself."""

    min_rows: int = Field(default=100, ge=0)
    """Rows that a column split or an exact study needs."""
    rows_per_column: int = Field(default=10, ge=0)
    """Exact column split: rows needed for each column that any `collusion` other sites hold."""
    min_overlap: int = Field(default=10, ge=0, le=10**6)
    """Exact study: rows that an opened cross-product must rest on."""
    min_sites: int | None = Field(default=None, ge=1)
    """Sites that each joint score, and each cell of an exact row split, must rest on.
    Default: collusion + 2."""
    material_share: float | None = Field(default=None, ge=0, le=1)
    """Where a site's weights are small beside this share of the largest site's, it makes up its
    part of a joint score with noise. Default: 0.4, or 0.05 in an exact study."""
    decodable_scores: bool = False
    """Add no noise to votes in joint scores, so that a recipient could decode them."""


class StudyFields(_ConfigSection):
    """The fields and derived values of a `StudyConfig`, which the validation rules read."""

    participants: tuple[str, ...] = ()
    """Sites and helpers that take part. Default: every site on the roster."""
    split: Split = "columns"
    """With "columns", each site has its own predictors on common samples. With "rows", each has
    all predictors on its own samples."""
    privacy: Privacy = "secure"
    """With "secure", nobody sees another site's scores. With "scores", the coordinator does."""
    epsilon: float | None = Field(default=None, ge=MIN_EPSILON, le=MAX_EPSILON)
    """Unless it is `exact`, the fit is differentially private with this epsilon, and a delta of one
    in a million. A smaller one hides more, and adds more noise. Default: 1."""
    label_epsilon: float | None = Field(default=None, ge=0, le=MAX_EPSILON)
    """If any site has labels, they cost every site this much more. With 0, no site may bring any.
    Default: epsilon."""
    exact: bool = False
    """Add no noise, for data that is not about people. Partners can then solve for scores."""
    collusion: int | None = Field(default=None, ge=0)
    """t: the coordinator and this many parties together learn only the outputs. Default: 1, or 2
    from five participants on."""
    holders: tuple[str, ...] = ()
    """The 2t + 1 parties that multiply shares. Default: the first by name."""
    match: Match = "same"
    """Column split: all sites have the "same" IDs, each brings "any" that it has, all align to a
    public "cohort", or they privately "intersect" their IDs."""
    cohort: str | None = None
    """For match = "cohort": the file of IDs."""
    fold_ids: bool = False
    """Column split: match IDs whatever their case and punctuation."""
    classes: tuple[int | str, ...] = ()
    """The classes of the predictors' answers. Default: those that the tables plainly have."""
    method: Method = Field(default="auto", description=f"One of {', '.join(METHODS)}.")
    transform: TransformKind = "standard"
    """standard, rank, box-cox or yeo-johnson."""
    groups: int | dict[str, str] | None = None
    """The number of latent groups, or each predictor's. Default: found."""
    clustering: Clustering = "hierarchical"
    """hierarchical or spectral."""
    sources: dict[str, str] = {}
    """Who made each predictor. Default: in a column split, its site."""
    prevalence: float | None = Field(default=None, gt=0, lt=1)
    """The share of positive samples, if it is known."""
    site_centring: bool = True
    """Row split: if the sites' means differ, fit within sites."""
    joint_scores: bool = False
    """Column split: compute the combined score of each row."""
    recipients: tuple[str, ...] = ()
    """Who gets the joint scores. Default: every site with data."""
    allow_similar: bool = False
    """Add no noise to a row's second joint score, though subtracting the two may show one site's
    part."""
    quorum: int | None = None
    """Row split: start at the deadline if this many sites have joined."""
    timeout: float = Field(default=SECONDS_PER_WEEK, gt=0, le=52 * SECONDS_PER_WEEK)
    """Seconds to wait for a site, at the start or later."""
    model: str | None = None
    """The hash of the weights that score new rows, set by --model."""
    limits: Limits = Limits()

    @property
    def collusion_threshold(self) -> int:
        """Return t, the number of parties that may collude with the coordinator.

        It is `collusion` if that is set, and otherwise depends on the number of participants.
        """
        if self.collusion is not None:
            return self.collusion
        if len(self.participants) >= 5:
            return 2
        if len(self.participants) >= 3 or self.privacy == "secure":
            return 1
        return 0

    @property
    def min_sites(self) -> int:
        """Return `limits.min_sites`, or its default of t + 2."""
        return self.limits.min_sites or self.collusion_threshold + 2

    @property
    def material_share(self) -> float:
        """Return `limits.material_share`, or its default."""
        fraction = self.limits.material_share
        return self._default_material_share if fraction is None else fraction

    @property
    def _default_material_share(self) -> float:
        """Return the default of `limits.material_share`, which is lower in an exact study."""
        return 0.05 if self.exact else 0.4

    @property
    def allows_missing_rows(self) -> bool:
        """Return whether the matching mode lets a site lack some of the study's rows."""
        return self.match in ("any", "cohort")

    @property
    def counts_overlaps(self) -> bool:
        """Return whether the study counts the rows that each pair of sites has in common.

        An exact cohort study does not, because it must equal a fit on the pooled table.
        """
        return (
            self.allows_missing_rows
            and not (self.scores_new_rows or self.classes)
            and (self.adds_noise or self.match == "any")
        )

    @property
    def matching_parties(self) -> tuple[str, ...]:
        """Return the parties that hold the shares for ID matching and joint scores.

        The coordinator is never one. If there are too few participants for secret sharing, this is
        only the first participant.
        """
        required_count = 2 * max(self.collusion_threshold, 1) + 1
        if len(self.holders) == required_count:
            return self.holders
        if len(self.participants) >= required_count:
            return self.participants[:required_count]
        return self.participants[:1]

    @property
    def scores_new_rows(self) -> bool:
        """Return whether the study scores new rows with an existing model instead of fitting."""
        return bool(self.model)

    @property
    def adds_noise(self) -> bool:
        """Return whether the study fits a model with differential privacy noise."""
        return not (self.exact or self.scores_new_rows)

    @property
    def accepts_labels(self) -> bool:
        """Return whether sites may contribute labels to the fit.

        In a column split, labels may be combined with scores only as secret shares.
        """
        keeps_labels_secret = self.split == "rows" or self.privacy == "secure"
        return keeps_labels_secret and self.label_epsilon != 0 and not self.scores_new_rows

    @property
    def fit_rho(self) -> float:
        """Return the fit's privacy cost ρ in zero-concentrated DP, or 0 if it adds no noise."""
        return convert_epsilon_to_rho(self.epsilon or DEFAULT_EPSILON) if self.adds_noise else 0.0

    @property
    def label_rho(self) -> float:
        """Return the additional cost ρ if any site has labels, or 0 without noise or labels."""
        epsilon = self.label_epsilon or self.epsilon or DEFAULT_EPSILON
        return convert_epsilon_to_rho(epsilon) if self.adds_noise and self.accepts_labels else 0.0

    def compute_total_epsilon(self, *, labelled: bool) -> float:
        """Return the total ε of a private study.

        If `labelled`, it includes the labels' cost and is rounded up to two decimals.
        """
        combined = convert_rho_to_epsilon(self.fit_rho + self.label_rho) if labelled else 0.0
        return ceil(100 * combined) / 100 or self.epsilon or DEFAULT_EPSILON

    def count_honest_parties(self, party_count: int) -> int:
        """Return how many of `party_count` parties must jointly add the full noise.

        At least one party is excluded even if t is 0, because each party knows its own noise.
        """
        return party_count - max(self.collusion_threshold, 1)
