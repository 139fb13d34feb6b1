"""The state of one request to join a study: its name, terms, data and callbacks."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

import polars as pl

from suel.errors import InputError
from suel.model.base import EnsembleModel
from suel_client.data.dataset import SiteDataset
from suel_client.site import Site
from suel_client.storage.ledger import Ledger
from suel_client.storage.randomness import SecretGenerator
from suel_client.storage.state_directory import ConsortiumMember
from suel_proto.config.study_config import StudyConfig, build_study_key

# Receives the name of the current stage, and its completed fraction or None if that is unknown.
type ProgressCallback = Callable[[str, float | None], None]


class StudyInputError(InputError):
    """Reports invalid input in a message that holds nothing private, so every party may read it."""


@dataclass(frozen=True)
class StudyContext:
    """Holds everything that one site brings to one study.

    Attributes:
        site: The long-lived state of the site that makes the request.
        study_name: The name that all participants give.
        terms: The agreed terms, with their defaults resolved.
        dataset: The site's table. None for a helper, and until `attach_dataset` has run.
        cohort: The sorted public IDs, if rows are matched to a cohort.
        model: The site's model from an earlier column study, if new rows are to be scored.
        allow_drift: Whether rows that no longer fit the model give a warning instead of an error.
        stored: Whether to return the ledger's result instead of running the study.
        warnings: Warnings about the site's table.
        progress: Called at each stage of the study.
        warn: Called with each of `warnings` before the site waits for any other party.
    """

    site: Site
    study_name: str
    terms: StudyConfig
    dataset: SiteDataset | None = None
    cohort: pl.Series | None = field(default=None, repr=False)
    model: EnsembleModel | None = None
    allow_drift: bool = False
    stored: bool = False
    warnings: tuple[str, ...] = ()
    progress: ProgressCallback = lambda stage, fraction: None
    warn: Callable[[str], None] = lambda warning: None

    @property
    def member(self) -> ConsortiumMember:
        """Return the site's identity, roster and state directory."""
        return self.site.member

    @property
    def ledger(self) -> Ledger:
        """Return the site's ledger."""
        return self.site.ledger

    @property
    def generate_secret(self) -> SecretGenerator:
        """Return the site's generator of 32-byte secrets."""
        return self.site.generate_secret

    @property
    def ledger_key(self) -> str:
        """Return the key under which the ledger stores this study, or its batches of new rows."""
        return self.site.build_ledger_key(build_study_key(self.study_name, self.terms))

    @property
    def input_digest(self) -> bytes:
        """Return the SHA-256 digest of the dataset and, for new rows, of the model's weights."""
        dataset_digest = self.dataset.content_digest if self.dataset else b""
        return sha256(dataset_digest + (self.terms.model or "").encode()).digest()

    @property
    def has_labels(self) -> bool:
        """Return whether this site's own table has labels."""
        return bool(self.dataset and self.dataset.table.labels is not None)

    def has_stored_result(self) -> bool:
        """Return whether the ledger has a result, finished or not, for this study and input."""
        return self.ledger.has_result(self.ledger_key, self.input_digest)

    def compute_rho(self, *, labelled: bool) -> float:
        """Return the study's zCDP cost ρ to this site, given whether any site is `labelled`.

        The cost is 0 for a helper, which has no data.
        """
        if not self.dataset:
            return 0.0
        return self.terms.fit_rho + (self.terms.label_rho if labelled else 0.0)

    def check_budget(self) -> None:
        """Raise BudgetError if the study would exceed the site's privacy budget."""
        budget = self.ledger.read_budget()
        budget.check_affordable(self.ledger_key, self.compute_rho(labelled=self.has_labels))


def compute_weights_digest(model: EnsembleModel) -> str:
    """Return the hex SHA-256 digest of the weights of `model`, and its offsets or intercepts."""
    coefficients = json.dumps([dict(model.weights), model.bias_terms], sort_keys=True)
    return sha256(coefficients.encode()).hexdigest()
