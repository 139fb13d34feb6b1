"""Defines the interface through which a private fit obtains noisy query results."""

from collections.abc import Callable, Sequence
from math import sqrt

from suel.arrays import Floats
from suel.dp.overlap_queries import SiteOverlaps
from suel.statistics.queries import Query, QueryExecutor

# Noise is assumed never to exceed this many standard deviations.
NOISE_TAIL_BOUND = 10
# The same for a cell of a pairwise sum that is bounded by a noisy diagonal cell. It covers the
# noise in both, and the diagonal's has twice the variance.
PAIRWISE_NOISE_TAIL_BOUND = (1 + sqrt(2)) * NOISE_TAIL_BOUND


class NoisyQueryExecutor(QueryExecutor):
    """Executes queries and adds differential-privacy noise to every result.

    Pairwise queries cover all the study's columns, and other queries only the local `names`.

    Attributes:
        column_count: M, the number of predictors in the study.
        row_count: The number of rows in the study, if that is public.
        local_row_count: The number of rows that the local columns cover, if that is public.
        site_overlaps: The numbers of rows that sites share, if they hold different rows.
        ring_capacities: In ascending order, the largest sum that each secret-sharing ring can
            hold. A pairwise query is cheaper in a smaller ring.
    """

    column_count: int
    row_count: int | None = None
    local_row_count: int | None = None
    site_overlaps: SiteOverlaps | None = None
    ring_capacities: Sequence[float] = ()

    def get_noise_std(self, query: Query) -> float:
        """Return the standard deviation of the noise in each cell of the result of `query`."""
        raise NotImplementedError

    async def apply_transform(self, transform: Callable[[Floats], Floats]) -> NoisyQueryExecutor:
        """Return an executor whose queries see each block of scores after `transform`.

        To preserve privacy, `transform` must work row by row and depend only on noisy results.
        """
        raise NotImplementedError

    def configure_sampling(self, min_score_count: int, /) -> None:
        """Let later non-pairwise queries use a sample of the rows. By default, do nothing.

        `min_score_count` is the estimated number of scores in the sparsest local column.
        """

    async def gather_profiles(self, local_profiles: Floats, /) -> Floats:
        """Exchange P statistics per column with the other sites, and return all of them (P, M).

        To preserve privacy, `local_profiles` (P, local columns) must depend only on noisy results.
        By default every column is local, and they are returned as they are.
        """
        return local_profiles
