"""The mechanism of a differentially private study: distributed discrete Gaussian noise."""

from asyncio import to_thread
from collections.abc import Awaitable, Callable, Mapping, Sequence
from hashlib import sha256
from typing import override

from suel.arrays import Floats, Ints
from suel.dp import class_queries, label_queries
from suel.dp.overlap_queries import SITE_OVERLAPS
from suel.dp.queries import HISTOGRAM, MEANS
from suel.errors import InputError
from suel.statistics.moments import OVERLAPS, PRODUCTS
from suel.statistics.queries import Query
from suel.tables.table import Table
from suel_client.disclosure_specs import COLUMN_PROFILES, SEED_TOKENS, DisclosureSpec
from suel_client.mechanisms.base import Mechanism, NoiseSetup, PinFunction, RowCountLimits
from suel_client.mechanisms.noise import NoiseSampler
from suel_proto.transport.messages import encode_bundle


class GaussianMechanism(Mechanism):
    """Add noise to every released sum, and pin each value that the noise is added to.

    The same noise on two different sums would reveal their difference, and fresh noise on one sum
    would average out. So a retry must repeat both the noise and the sums, or it is refused.
    """

    answer_scale = class_queries.NOISY_ANSWER_SCALE
    fixed_column_splits = ("columns", "rows")
    noise_phrase = ", with noise"
    padding_phrase = ", with noise"
    seed_disclosures = (SEED_TOKENS,)

    sampler: NoiseSampler

    @override
    async def seed_noise(self, setup: NoiseSetup) -> dict[str, bytes]:
        """Create `sampler`, and return the digest of the schema and all parties' seed tokens."""
        party_count = len(setup.parties)
        honest_count = self.terms.count_honest_parties(party_count)
        label_rho = self.terms.label_rho if setup.has_labels else 0.0
        self.sampler = NoiseSampler(
            setup.seed, self.terms.fit_rho, party_count, honest_count, label_rho
        )
        # Reusing noise is safe only for an identical query result. Pin the schema and every
        # party's seed token, so that a retry fails if any party has a new seed.
        tokens = await setup.exchange_tokens(self.sampler.seed_token)
        digest = sha256(encode_bundle(*tokens, setup.serialized_schema)).digest()
        return {SEED_TOKENS.name: digest}

    @override
    async def perturb_contribution(
        self, query: Query, contribution: Ints, pin: PinFunction, *, is_local: bool
    ) -> Ints:
        """Return `contribution` plus the next draw of noise, pinned unless it `is_local`."""
        noisy_values = await to_thread(
            self.sampler.add_noise, query, contribution, is_local=is_local
        )
        if not is_local:
            pin(f"draw {self.sampler.draw_count}", noisy_values.tobytes())
        return noisy_values

    @override
    def pin_input(self, step: str, value: bytes, pin: PinFunction) -> None:
        """Pin `value` under `step`, since a retry adds the same noise to sums that depend on it."""
        pin(step, value)

    @override
    def get_noise_std(self, query: Query, *, is_local: bool = False) -> float:
        """Return the standard deviation of all parties' noise in each cell of `query`."""
        return self.sampler.get_total_std(query, is_local=is_local)

    @override
    def draw_padding(self, query: Query, *, is_local: bool) -> tuple[int, int]:
        """Return a number of dummy rows for `query`, paid from the fit's budget, and its mean."""
        return self.sampler.draw_padding(query, is_local=is_local)

    @override
    def get_shuffle_key(self, generate_key: Callable[[], bytes]) -> bytes:
        """Return a key derived from the seed, so that a retry permutes the rows identically."""
        return self.sampler.shuffle_key

    @property
    @override
    def row_count_limits(self) -> RowCountLimits:
        """Return limits of 0, since the noise protects a sum over any number of rows."""
        return RowCountLimits()

    @override
    async def screen_label_sums(
        self, count_labelled_rows: Callable[[], Awaitable[Ints]], min_row_count: int
    ) -> bool:
        """Return True without counting, since every noisy sum over labels may be released."""
        return True

    @override
    def check_table(self, table: Table) -> None:
        """Raise InputError if the values in `table` decided how it was read."""
        if dependencies := table.provenance.data_dependencies:
            raise InputError(
                "In a private study, how a table is read must not depend on its values, or one "
                f"person could change how the others are read. {' '.join(dependencies)}"
            )

    @override
    def is_listed_in_budget(self, charged_rho: float) -> bool:
        """Return whether `charged_rho` is positive. It is 0 only for a helper."""
        return charged_rho > 0

    @override
    def get_charged_epsilon(self, charged_rho: float) -> float:
        """Return the study's ε, which includes that of labels if `charged_rho` paid for them."""
        # Only labels raise the cost above that of the fit. The factor allows for rounding.
        has_labels = charged_rho > self.terms.fit_rho * 1.000001
        return self.terms.compute_total_epsilon(labelled=has_labels)

    @override
    def list_binary_releases(self) -> list[DisclosureSpec | Query]:
        """Return the site overlaps, column distributions, means and pairwise sums that are sent."""
        terms = self.terms
        releases: list[DisclosureSpec | Query] = []
        if terms.counts_overlaps:
            releases.append(SITE_OVERLAPS)
        releases.append(HISTOGRAM if terms.split == "rows" else COLUMN_PROFILES)
        if not terms.site_centring:
            releases.append(MEANS)
        return [*releases, OVERLAPS, PRODUCTS]

    @override
    def list_label_queries(self) -> list[Query]:
        """Return the queries for the label counts and the difference of the class means."""
        return [label_queries.LABEL_COUNTS, label_queries.CLASS_MEAN_DIFFERENCE]

    @override
    def list_unmasked_queries(self) -> Sequence[Query]:
        """Return no queries, since a party's noise suffices only inside a masked sum."""
        return ()

    @override
    def list_class_queries(self, *, has_labels: bool) -> list[Query]:
        """Return the queries for the answer products and for their less noisy marginal sums."""
        return class_queries.list_class_queries(noisy=True, labelled=has_labels)

    @override
    def build_class_queries(
        self, predictor_count: int, label_count: int
    ) -> list[tuple[Query, class_queries.Reduction]]:
        """Return the queries of `list_class_queries` with their sensitivities and reductions."""
        return class_queries.build_class_queries(predictor_count, label_count, noisy=True)

    @override
    def count_first_class_answers(self, sums: Mapping[str, Floats], predictor_index: int) -> float:
        """Return the predictor's noisy count of first-class answers, from the answer marginals."""
        return float(sums[class_queries.ANSWER_MARGINALS.name][predictor_index, 0])
