"""Runs a private fit in one thread, with the sites' real noise sampler but no network."""

from itertools import product

import numpy as np

from suel.binary.fitting import fit_moments
from suel.dp.accounting import convert_epsilon_to_rho
from suel.dp.executor import NoisyQueryExecutor
from suel.dp.noisy_moments import estimate_noisy_moments
from suel.methods.options import FitOptions
from suel.statistics.queries import QueryTotals, ScoreBlock, run_sync
from suel_client.mechanisms.noise import NoiseSampler
from suel_client.mechanisms.triangles import unpack_upper_triangle


def compute_exact_result(query, z, site_count=1):
    """Return the noise-free result of `query` on `z`, with its columns split among the sites.

    Each of the `site_count` sites clips its own columns.
    """
    if site_count == 1 or query.name in ("histograms", "overlaps"):
        return query.evaluate_block(ScoreBlock(z))
    site_blocks = map(ScoreBlock, np.array_split(z, site_count, axis=1))
    contributions = np.hstack([query.compute_contribution(block) for block in site_blocks])
    result = contributions.T @ contributions if query.pairwise else contributions
    return result.astype(np.int64)


def compute_sensitivity_norm(query, difference):
    """Return the norm that the sensitivity of `query` bounds, of a `difference` of two results."""
    return np.linalg.norm(difference.astype(float)) / (2**0.5 if query.pairwise else 1)


class InMemoryNoisyExecutor(NoisyQueryExecutor):
    """Answers queries on an array of scores, with noise from a `NoiseSampler`.

    `query_log` records each query, the transform of the scores that it saw, and its noisy result.
    """

    def __init__(self, scores, sampler, site_count=1, query_log=None, transform=np.asarray):
        """Simulate a row split if `site_count` is 1, and otherwise a column split."""
        self.scores = scores
        self.sampler = sampler
        self.site_count = site_count
        self.query_log = [] if query_log is None else query_log
        self.transform = transform
        self.column_count = scores.shape[1]
        self.names = tuple(f"p{index}" for index in range(self.column_count))
        self.row_count = len(scores) if site_count > 1 else None
        self.local_row_count = self.row_count

    def get_noise_std(self, query):
        """Return the standard deviation of the noise in each cell of the result of `query`."""
        return self.sampler.get_total_std(query, is_local=True)

    async def apply_transform(self, transform):
        """Return an executor with the same log, which applies `transform` after this one's."""

        def apply_both_transforms(block):
            return transform(self.transform(block))

        return InMemoryNoisyExecutor(
            self.scores, self.sampler, self.site_count, self.query_log, apply_both_transforms
        )

    async def execute_queries(self, queries):
        """Return the noisy result of the single query in `queries`, and log it."""
        (query,) = queries
        exact_result = compute_exact_result(query, self.transform(self.scores), self.site_count)
        noisy_result = self.sampler.add_noise(query, exact_result, is_local=True)
        if query.pairwise:
            noisy_result = unpack_upper_triangle(noisy_result, len(exact_result))
        self.query_log.append((query, self.transform, noisy_result))
        return QueryTotals(0, {query.name: noisy_result})


def compute_noisy_moments(scores, epsilon=1, seed=0, site_count=1, kind="standard"):
    """Return the transform, the `Moments` and the executor of a private study of `scores`."""
    sampler = NoiseSampler(str(seed).encode(), convert_epsilon_to_rho(epsilon), 1, 1)
    executor = InMemoryNoisyExecutor(scores, sampler, site_count)
    transform, moments = run_sync(estimate_noisy_moments(executor, executor.names, kind, {}))
    return transform, moments, executor


def fit_noisy_model(scores, epsilon=1, seed=0, site_count=1, **options):
    """Return the transform and the model that a private study of `scores` gives."""
    transform, moments, _ = compute_noisy_moments(scores, epsilon, seed, site_count)
    return transform, fit_moments(moments, FitOptions(**options))


def make_extreme_rows(rng, column_count, random_row_count):
    """Return rows of NaN, infinities and magnitudes from the smallest to the largest.

    There are constant rows of each such value, `random_row_count` random mixtures of them, rows of
    ±9, and `random_row_count` normal rows at random scales.
    """
    values = [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, 5e-324, 1e-300, 1e308, -1e308, 30, -30]
    shape = (random_row_count, column_count)
    constant_rows = np.outer(values, np.ones(column_count))
    mixed_rows = rng.choice(values, shape)
    half_sizes = [column_count // 2, column_count - column_count // 2]
    signed_rows = [np.repeat(pair, half_sizes) for pair in product([9, -9], repeat=2)]
    scaled_rows = rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 3, (random_row_count, 1))
    return np.vstack([constant_rows, mixed_rows, signed_rows, scaled_rows])
