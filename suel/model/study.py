"""The record that a model keeps of the federated study that fitted it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from suel.formatting import format_epsilon
from suel.model.schema import StoredAs


@dataclass(frozen=True)
class PrivacyGuarantee:
    """The (ε, δ) differential privacy guarantee of a study's fit."""

    epsilon: float
    delta: float


class HeldBackByPeer(str):
    """The `held_back` value of a column that another site held back, for a reason only it knows.

    It equals the string "by <site>", which is what model.json stores and users see.

    Attributes:
        site: Name of the site that owns the column.
    """

    PREFIX = "by "
    site: str

    def __new__(cls, site: str) -> Self:
        """Create the value for a column of `site`."""
        value = super().__new__(cls, cls.PREFIX + site)
        value.site = site
        return value

    def __getnewargs__(self) -> tuple[str]:
        """Return the arguments with which `copy` and `pickle` call `__new__`."""
        return (self.site,)


def _parse_held_back_value(text: str) -> str:
    """Return a stored `held_back` value as a HeldBackByPeer, or unchanged if it is a reason."""
    site = text.removeprefix(HeldBackByPeer.PREFIX)
    return text if site == text else HeldBackByPeer(site)


@dataclass(frozen=True, kw_only=True)
class StudyRecord(Mapping[str, Any]):
    """A study as one site saw it. Fields are keys of model.json, and can also be read by key.

    Attributes:
        name: Name of the study.
        participants: Names of all parties.
        terms: The study's configuration, as JSON values.
        disclosed: Sentences that state who learned what.
        leaves: Sentences that state what this site sent.
        budget: The ε that this run was `charged`, the ε that the site has `spent` of its `total`,
            and the number of default `studies_left`.
        held_back: For each column that a privacy limit suppressed, the reason, or a
            HeldBackByPeer if the column is another site's.
        overlaps: Number of rows that each pair of sites shares, with the study's noise. Empty if
            all sites have the same rows.
        noise: Standard deviation of the noise in the joint score of a row with no missing values.
        withheld: Notes on the rows that got no joint score, which the site scored alone.
        all_withheld: Whether no row got a joint score. Only earlier releases set it.
        bytes_sent: Number of bytes that this site sent.
        site: Name of this site, or None in the model that all sites share.
        drift: The model's warnings that concern only the last batch of new rows.
        columns: Maps each of this site's predictor names to its column name in the site's table.
        discrete: This site's predictors whose values could be decoded from a sum, such as votes.
    """

    name: str
    participants: list[str]
    terms: Mapping[str, Any]
    disclosed: list[str]
    leaves: list[str] = field(default_factory=list)
    budget: Mapping[str, float] = field(default_factory=dict)
    held_back: Mapping[str, Annotated[str, StoredAs(str, _parse_held_back_value)]]
    overlaps: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    noise: float = 0.0
    withheld: list[str] = field(default_factory=list)
    all_withheld: bool = False
    bytes_sent: int = 0
    site: str | None = None
    drift: list[str] = field(default_factory=list)
    columns: Mapping[str, str] = field(default_factory=dict)
    discrete: list[str] = field(default_factory=list)

    @property
    def is_scoring_run(self) -> bool:
        """Whether the run scored new rows with an earlier model, instead of fitting one."""
        return bool(self.terms.get("model"))

    @property
    def held_back_reasons(self) -> dict[str, str]:
        """The entries of `held_back` whose reason this site knows: all but its peers' columns."""
        return {
            name: reason
            for name, reason in self.held_back.items()
            if not isinstance(reason, HeldBackByPeer)
        }

    def format_warnings(self) -> list[str]:
        """Return a sentence for each held-back column, then the notes in `withheld`."""
        warnings = []
        for name, reason in self.held_back.items():
            if isinstance(reason, HeldBackByPeer):
                warnings.append(f"The predictor {name} was held back by {reason.site}.")
            else:
                warnings.append(f"The predictor {name} was held back because {reason}.")
        return [*warnings, *self.withheld]

    def format_notes(self) -> list[str]:
        """Return sentences on the privacy budget, the sites' overlaps and the scores' noise."""
        notes = []
        if self.is_scoring_run:
            notes.append(
                "This run scored a batch of new rows. The weights, the performance and any "
                "overlaps are those of the study that fitted the model."
            )
        if budget := self.budget:
            notes.append(
                f"This run cost ε = {budget['charged']:g}. The site has spent "
                f"{format_epsilon(budget['spent'])} of its budget of {budget['total']:g}, which "
                f"leaves room for {budget['studies_left']:,.0f} more default studies."
            )
        overlap_counts = [
            count
            for site, counts_by_peer in self.overlaps.items()
            for peer, count in counts_by_peer.items()
            if site < peer
        ]
        if overlap_counts:
            extremes = sorted({min(overlap_counts), max(overlap_counts)})
            count_range = " to ".join(f"{count:,}" for count in extremes)
            qualifier = "" if self.terms.get("exact") else "about "
            notes.append(f"Each pair of sites shares {qualifier}{count_range} rows.")
        if self.noise:
            notes.append(
                f"To hide each site's part, joint scores have noise of about ±{self.noise:.2g}, "
                "and more in rows with gaps. The scores themselves vary by about ±1."
            )
        return notes

    def __getitem__(self, key: str) -> Any:
        """Return the field named `key`."""
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        """Iterate over the field names."""
        return iter(vars(self))

    def __len__(self) -> int:
        """Return the number of fields."""
        return len(vars(self))
