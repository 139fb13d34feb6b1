"""The mechanism of an exact study: no noise, and minimum row counts in its place."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, override

from numpy.typing import NDArray

from suel.arrays import Bools, Floats, Ints
from suel.dp import class_queries, label_queries
from suel.dp.overlap_queries import OVERLAP_SUMS, SITE_OVERLAPS
from suel.statistics import moments
from suel.statistics.queries import Query
from suel.tables.table import Table
from suel.transforms.column_statistics import SCALES
from suel_client.disclosure_specs import SCREENING, SITE_MEANS, DisclosureSpec
from suel_client.mechanisms.base import Mechanism, NoiseSetup, PinFunction, RowCountLimits
from suel_client.mechanisms.triangles import pack_upper_triangle


class ExactMechanism(Mechanism):
    """Release sums unchanged, provided that they include enough rows."""

    answer_scale = class_queries.EXACT_ANSWER_SCALE
    # A column that is constant at one site of a row split may vary at the others.
    fixed_column_splits = ("rows",)
    noise_phrase = ""
    padding_phrase = ""
    seed_disclosures: ClassVar[tuple[DisclosureSpec, ...]] = ()

    @override
    async def seed_noise(self, setup: NoiseSetup) -> dict[str, bytes]:
        """Return no digests and send nothing, since there is no noise to seed."""
        return {}

    @override
    async def perturb_contribution(
        self, query: Query, contribution: NDArray[Any], pin: PinFunction, *, is_local: bool
    ) -> NDArray[Any]:
        """Return `contribution` without noise, as its upper triangle if `query` is pairwise."""
        return pack_upper_triangle(contribution) if query.pairwise else contribution

    @override
    def pin_input(self, step: str, value: bytes, pin: PinFunction) -> None:
        """Do nothing, since a retry has no noise to reuse."""

    @override
    def get_noise_std(self, query: Query, *, is_local: bool = False) -> float:
        """Return a noise standard deviation of 0 for any `query`."""
        return 0.0

    @override
    def draw_padding(self, query: Query, *, is_local: bool) -> tuple[int, int]:
        """Return 0 dummy rows and a mean of 0, since counts of IDs are released exactly."""
        return 0, 0

    @override
    def get_shuffle_key(self, generate_key: Callable[[], bytes]) -> bytes:
        """Return a new random key from `generate_key`, to permute the rows."""
        return generate_key()

    @property
    @override
    def row_count_limits(self) -> RowCountLimits:
        """Return the minimum row counts that the study's `limits` term sets."""
        limits = self.terms.limits
        return RowCountLimits(
            per_site=limits.min_rows,
            per_colluding_column=limits.rows_per_column,
            pooled=limits.min_rows,
            labelled=limits.min_overlap,
        )

    @override
    async def screen_label_sums(
        self, count_labelled_rows: Callable[[], Awaitable[Ints]], min_row_count: int
    ) -> Bools:
        """Return an (M,) mask of the predictors with at least `min_row_count` labelled rows."""
        return await count_labelled_rows() >= min_row_count

    @override
    def check_table(self, table: Table) -> None:
        """Accept any `table`, since there is no guarantee for its reading to break."""

    @override
    def is_listed_in_budget(self, charged_rho: float) -> bool:
        """Return True, so that the budget shows the studies that no ε covers."""
        return True

    @override
    def get_charged_epsilon(self, charged_rho: float) -> None:
        """Return None, since a study without noise has no ε."""

    @override
    def list_binary_releases(self) -> list[DisclosureSpec | Query]:
        """Return the moment queries, with a row split's screening and scales or any overlaps."""
        terms = self.terms
        if terms.split == "rows":
            site_means = [SITE_MEANS] if terms.site_centring else []
            return [SCREENING, *site_means, SCALES, *moments.QUERIES]
        if terms.counts_overlaps:
            return [SITE_OVERLAPS, *moments.QUERIES, OVERLAP_SUMS]
        return [*moments.QUERIES]

    @override
    def list_label_queries(self) -> list[Query]:
        """Return the label queries, with the counts that screen a column split's sums."""
        screening = [label_queries.LABELLED_ROWS] if self.terms.split == "columns" else []
        return [label_queries.LABEL_COUNTS, *screening, label_queries.CLASS_MEAN_DIFFERENCE]

    @override
    def list_unmasked_queries(self) -> Sequence[Query]:
        """Return the moment queries, whose sums within one site need no masking."""
        return moments.QUERIES

    @override
    def list_class_queries(self, *, has_labels: bool) -> list[Query]:
        """Return the query for the answer products, and that for labels if `has_labels`."""
        return class_queries.list_class_queries(noisy=False, labelled=has_labels)

    @override
    def build_class_queries(
        self, predictor_count: int, label_count: int
    ) -> list[tuple[Query, class_queries.Reduction]]:
        """Return the queries of `list_class_queries` with their reductions."""
        return class_queries.build_class_queries(predictor_count, label_count, noisy=False)

    @override
    def count_first_class_answers(self, sums: Mapping[str, Floats], predictor_index: int) -> float:
        """Return the predictor's count of first-class answers, from the products' diagonal."""
        index = predictor_index * len(self.terms.classes)
        return float(sums[class_queries.ANSWER_PRODUCTS.name][index, index])
