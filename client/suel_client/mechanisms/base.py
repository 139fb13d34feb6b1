"""The interface behind which private and exact studies differ."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from numpy.typing import NDArray

from suel.arrays import Bools, Floats, Ints
from suel.dp.class_queries import Reduction
from suel.statistics.queries import Query
from suel.tables.table import Table
from suel_client.disclosure_specs import DisclosureSpec
from suel_proto.config.study_config import StudyConfig

# Stores a digest of a value under a step's name. Raises if an earlier attempt stored another.
type PinFunction = Callable[[str, bytes], None]


@dataclass(frozen=True)
class NoiseSetup:
    """Hold what a mechanism needs to seed its noise for one attempt.

    Attributes:
        seed: The secret that the ledger keeps for this study and table.
        serialized_schema: Identifies which cell of a sum belongs to which predictor.
        parties: The parties of this attempt, in protocol order.
        has_labels: Whether any site has labels.
        exchange_tokens: Sends this party's seed token, and returns all parties' tokens in order.
    """

    seed: bytes = field(repr=False)
    serialized_schema: bytes
    parties: tuple[str, ...]
    has_labels: bool
    exchange_tokens: Callable[[bytes], Awaitable[list[bytes]]]


@dataclass(frozen=True)
class RowCountLimits:
    """Hold the minimum row counts that a mechanism requires. A limit of 0 always passes.

    Attributes:
        per_site: Matched rows that a site of a column split needs, or its columns are suppressed.
        per_colluding_column: Rows that a column split needs for each column of colluding sites.
        pooled: Rows that a row split needs at all sites together.
        labelled: Labelled rows that one site's sum over labels must include.
    """

    per_site: int = 0
    per_colluding_column: int = 0
    pooled: int = 0
    labelled: int = 0


class Mechanism(ABC):
    """Define how a study protects the statistics that it releases: by noise or by limits.

    An instance serves one attempt. The methods that draw or measure noise require `seed_noise`.

    Attributes:
        answer_scale: The fixed-point scale of class probabilities.
        fixed_column_splits: The splits in which a table's columns and their order must not depend
            on its values.
        noise_phrase: The suffix for the description of a released statistic.
        padding_phrase: The suffix for the description of a released number of IDs.
        seed_disclosures: What `seed_noise` sends.
    """

    answer_scale: ClassVar[int]
    fixed_column_splits: ClassVar[tuple[str, ...]]
    noise_phrase: ClassVar[str]
    padding_phrase: ClassVar[str]
    seed_disclosures: ClassVar[tuple[DisclosureSpec, ...]]

    def __init__(self, terms: StudyConfig) -> None:
        """Create the mechanism of a study under `terms`."""
        self.terms = terms

    # Noise and retries

    @abstractmethod
    async def seed_noise(self, setup: NoiseSetup) -> dict[str, bytes]:
        """Seed any noise, and return the digests, by step, that a retry must reproduce."""

    @abstractmethod
    async def perturb_contribution(
        self, query: Query, contribution: NDArray[Any], pin: PinFunction, *, is_local: bool
    ) -> NDArray[Any]:
        """Return this party's `contribution` to `query` with any noise. Only `Aggregator` calls it.

        For a pairwise query, the result is the packed upper triangle of the (M, M) contribution.
        `is_local` says that the result stays at this site. Other noisy values are passed to `pin`.
        """

    @abstractmethod
    def pin_input(self, step: str, value: bytes, pin: PinFunction) -> None:
        """Pass `step` and `value` to `pin` if a retry with another value would weaken the noise."""

    @abstractmethod
    def get_noise_std(self, query: Query, *, is_local: bool = False) -> float:
        """Return the standard deviation of the noise in each cell of the result of `query`."""

    @abstractmethod
    def draw_padding(self, query: Query, *, is_local: bool) -> tuple[int, int]:
        """Return this party's number of dummy rows for the count `query`, and its mean."""

    @abstractmethod
    def get_shuffle_key(self, generate_key: Callable[[], bytes]) -> bytes:
        """Return this party's part of the key that permutes the rows.

        `generate_key` returns a new random key, for a mechanism whose retries may differ in order.
        """

    # Limits and budgets

    @property
    @abstractmethod
    def row_count_limits(self) -> RowCountLimits:
        """Return the minimum row counts that this mechanism adds to those of every study."""

    @abstractmethod
    async def screen_label_sums(
        self, count_labelled_rows: Callable[[], Awaitable[Ints]], min_row_count: int
    ) -> Bools | bool:
        """Return which of a column split's M sums over labels may be released, or True for all.

        `count_labelled_rows` releases each predictor's number of labelled rows, as an (M,) array.
        It is called only if the mechanism requires `min_row_count` of them.
        """

    @abstractmethod
    def check_table(self, table: Table) -> None:
        """Raise InputError if the way in which `table` was read would break the guarantee."""

    @abstractmethod
    def is_listed_in_budget(self, charged_rho: float) -> bool:
        """Return whether a site's budget lists a study for which it was charged `charged_rho`."""

    @abstractmethod
    def get_charged_epsilon(self, charged_rho: float) -> float | None:
        """Return the ε of a study that cost `charged_rho`, or None if it has no guarantee."""

    # Queries and disclosures

    @abstractmethod
    def list_binary_releases(self) -> list[DisclosureSpec | Query]:
        """Return what a binary fit sends about the scores, in protocol order."""

    @abstractmethod
    def list_label_queries(self) -> list[Query]:
        """Return the queries that a binary fit runs on labels before fitting, in protocol order."""

    @abstractmethod
    def list_unmasked_queries(self) -> Sequence[Query]:
        """Return the queries for which each site of a column split publishes its own sums."""

    @abstractmethod
    def list_class_queries(self, *, has_labels: bool) -> list[Query]:
        """Return the queries of a multiclass fit, in protocol order, to declare them."""

    @abstractmethod
    def build_class_queries(
        self, predictor_count: int, label_count: int
    ) -> list[tuple[Query, Reduction]]:
        """Return each multiclass query, with the function that reduces the products to its sum.

        The products are those of `predictor_count` predictors, then `label_count` sites' labels.
        """

    @abstractmethod
    def count_first_class_answers(self, sums: Mapping[str, Floats], predictor_index: int) -> float:
        """Return how often the voting predictor at `predictor_index` answers the first class.

        `sums` holds the released result of each multiclass query by name, in units of rows.
        """
