"""Runs the queries of a private binary study, and estimates its transform and `Moments`.

In order, it queries histograms, means, overlap counts and cross-products. This module never reads a
score. It only post-processes noisy results, which adds nothing to their privacy cost.
"""

from collections.abc import Mapping
from functools import partial
from math import sqrt

import numpy as np

from suel.arrays import Floats, Ints
from suel.constants import TransformKind
from suel.dp import overlap_queries
from suel.dp.denoising import denoise_variances, project_to_correlation_matrix, shrink_to_prior
from suel.dp.distributions import estimate_distributions
from suel.dp.executor import NoisyQueryExecutor
from suel.dp.quantization import (
    FIXED_POINT_SCALE,
    ROUNDING_VARIANCE,
    select_clip_bound,
    select_fixed_point_scale,
)
from suel.dp.queries import (
    OVERLAP_BUDGET_FRACTION,
    PRODUCT_BUDGET_FRACTION,
    build_mean_query,
    build_overlap_query,
    build_product_query,
    compute_indicator_value,
)
from suel.dp.synthetic_sample import fit_transform_on_synthetic_sample, rescale_transform
from suel.statistics.moments import Moments
from suel.transforms.transform import Transform

# A column is rescaled by at least this variance. A lower one may be only that within sites.
MIN_RESCALING_VARIANCE = 0.7
# Multiplies the noise in means before shrinkage, so that noise is seldom mistaken for an offset.
MEAN_NOISE_INFLATION = 1.2


async def estimate_noisy_moments(
    executor: NoisyQueryExecutor,
    names: tuple[str, ...],
    kind: TransformKind,
    absent: Mapping[str, int],
) -> tuple[Transform, Moments]:
    """Spend a study's privacy budget on noisy queries, and estimate the statistics for a fit.

    Args:
        executor: Answers queries on the raw scores, with noise.
        names: All M predictors of the study.
        kind: The kind of transform from raw scores to z.
        absent: The direction of each predictor whose missing value means its lowest score.

    Returns:
        The transform of the executor's local columns, and the moments of all `names`.
    """
    transform, local_profiles, row_count = await _fit_local_transform(executor, kind, absent)
    estimated_counts, skewness, kurtosis = await executor.gather_profiles(local_profiles)
    if executor.site_overlaps:
        max_counts = executor.site_overlaps.expand_to_columns()
    else:
        max_counts = np.full((len(names), len(names)), row_count)
    present_counts = np.rint(estimated_counts).clip(1, np.diag(max_counts)).astype(np.int64)

    tightest_query = build_product_query(executor.column_count, 1, PRODUCT_BUDGET_FRACTION)
    tightest_noise_std = executor.get_noise_std(tightest_query) / FIXED_POINT_SCALE**2 / row_count
    clip_bound = select_clip_bound(tightest_noise_std)

    z_executor = await executor.apply_transform(transform.standardise_block)
    z_executor = await _center_columns(z_executor, clip_bound)
    counts, unspent_fraction = await _estimate_overlap_counts(
        z_executor, present_counts, max_counts
    )
    sums, sum_noise_std, rounding_variance = await _measure_product_sums(
        z_executor, counts, row_count, clip_bound, PRODUCT_BUDGET_FRACTION + unspent_fraction
    )

    variances = denoise_variances(
        np.diag(sums) / present_counts - rounding_variance, sqrt(2) * sum_noise_std / present_counts
    )
    square_sums = variances * present_counts
    correlation = await executor.run_blocking(
        project_to_correlation_matrix, sums / np.sqrt(np.outer(square_sums, square_sums))
    )
    correlation_noise_std = sum_noise_std / float(np.mean(square_sums))
    products = _convert_to_product_sums(correlation, correlation_noise_std, present_counts, counts)
    higher_power_sums = np.array([skewness, kurtosis]) * present_counts
    moments = Moments(names, row_count, counts, products, higher_power_sums, correlation_noise_std)

    divisors = np.sqrt(np.maximum(variances, MIN_RESCALING_VARIANCE)).tolist()
    return rescale_transform(transform, dict(zip(names, divisors, strict=True))), moments


async def _fit_local_transform(
    executor: NoisyQueryExecutor, kind: TransformKind, absent: Mapping[str, int]
) -> tuple[Transform, Floats, int]:
    """Fit a transform of the given `kind` to noisy histograms of the executor's local columns.

    Returns:
        The transform; each local column's count of z, skewness and kurtosis (3, local columns); and
        the study's row count, which is estimated unless it is public.
    """
    if not executor.names:
        return Transform((), ()), np.empty((3, 0)), executor.row_count or 1
    distributions, local_row_count = await estimate_distributions(executor)
    transform, profiles = await executor.run_blocking(
        fit_transform_on_synthetic_sample,
        executor.names,
        distributions,
        local_row_count,
        kind,
        absent,
    )
    return transform, profiles, executor.row_count or local_row_count


async def _center_columns(z_executor: NoisyQueryExecutor, clip_bound: int) -> NoisyQueryExecutor:
    """Query the local columns' means, and return an executor that subtracts their estimates.

    `clip_bound` limits a row's mean square of z in that query.
    """
    if not z_executor.names:
        return z_executor
    query = build_mean_query(z_executor.column_count, clip_bound)
    totals = await z_executor.execute_queries([query])
    counts, sums = totals[query]
    noise_std = z_executor.get_noise_std(query)
    counts = np.maximum(counts, 3 * noise_std)
    means = shrink_to_prior(sums / counts, 0.0, MEAN_NOISE_INFLATION * noise_std / counts)
    return await z_executor.apply_transform(lambda block: block - means)


async def _estimate_overlap_counts(
    z_executor: NoisyQueryExecutor, present_counts: Ints, max_counts: Ints
) -> tuple[Ints, float]:
    """Estimate the number of rows that have both scores, for each pair of columns.

    Only pairs in which both columns have missing values are queried. Their noisy counts are shrunk
    toward the midpoint of the counts under independent and under nested missingness.

    Args:
        z_executor: Answers the overlap query.
        present_counts: (M,) each column's number of scores.
        max_counts: (M, M) the number of rows that both columns' sites hold.

    Returns:
        The counts (M, M), and the fraction of ρ that is unspent if no query was needed, or else 0.
    """
    coverage = present_counts / np.diag(max_counts)
    counts = np.rint(max_counts * np.minimum.outer(coverage, coverage)).astype(np.int64)
    incomplete_indices = np.flatnonzero(coverage < 1)
    if len(incomplete_indices) < 2:
        return counts, OVERLAP_BUDGET_FRACTION

    query = build_overlap_query(incomplete_indices.tolist())
    totals = await z_executor.execute_queries([query])
    pairs = np.triu_indices(len(incomplete_indices), 1)
    i, j = incomplete_indices[pairs[0]], incomplete_indices[pairs[1]]
    nested_counts = counts[i, j]
    independent_counts = max_counts[i, j] * coverage[i] * coverage[j]
    min_counts = np.rint(max_counts[i, j] * np.maximum(coverage[i] + coverage[j] - 1, 0))
    prior_counts = (nested_counts + independent_counts) / 2
    estimates = shrink_to_prior(totals[query][pairs], prior_counts, z_executor.get_noise_std(query))
    counts[i, j] = counts[j, i] = np.rint(estimates).clip(min_counts, nested_counts)
    return counts, 0.0


async def _measure_product_sums(
    z_executor: NoisyQueryExecutor,
    counts: Ints,
    row_count: int,
    clip_bound: int,
    budget_fraction: float,
) -> tuple[Floats, float, float]:
    """Query Σ z_i z_j. If sites hold different rows, center each sum on the sites' shared rows.

    Args:
        z_executor: Answers the product query.
        counts: (M, M) the number of rows that have both scores.
        row_count: The number of rows in the study.
        clip_bound: The bound on a row's mean square of z.
        budget_fraction: The fraction of ρ for the products and any queries on site overlaps.

    Returns:
        The noisy sums (M, M), the standard deviation of their noise, and the variance that
        rounding added to each z.
    """
    overlaps = z_executor.site_overlaps
    site_count = 0
    if overlaps:
        site_count = len(overlaps.counts)
        budget_fraction -= overlap_queries.TOTAL_BUDGET_FRACTION
    column_count = z_executor.column_count
    build_query = partial(
        build_product_query, column_count, clip_bound, budget_fraction, site_count
    )

    def compute_indicator_in_z_units(scale: float) -> float:
        """Return the value of the site indicators at the fixed-point `scale`, divided by it."""
        return compute_indicator_value(column_count, clip_bound, site_count, scale) / scale

    scale = select_fixed_point_scale(
        z_executor.ring_capacities,
        row_count,
        clip_bound,
        z_executor.get_noise_std(build_query(FIXED_POINT_SCALE)) / FIXED_POINT_SCALE**2,
        compute_indicator_in_z_units(FIXED_POINT_SCALE),
    )
    query = build_query(scale)
    totals = await z_executor.execute_queries([query])
    noise_std = z_executor.get_noise_std(query) / scale**2
    # The indicator columns come after the predictors.
    sums, indicator_sums = np.hsplit(totals[query][: len(counts)] / scale**2, [len(counts)])

    if overlaps:
        shared_counts = np.maximum(overlaps.compute_column_site_counts(counts), 1)
        divisors = compute_indicator_in_z_units(scale) * shared_counts
        mean_noise_std = MEAN_NOISE_INFLATION * noise_std / divisors
        means = shrink_to_prior(indicator_sums / divisors, 0.0, mean_noise_std)
        sums = sums - counts * overlaps.compute_mean_products(means)
    return sums, noise_std, ROUNDING_VARIANCE * query.dither_step**2


def _convert_to_product_sums(
    correlation: Floats, noise_std: float, present_counts: Ints, overlap_counts: Ints
) -> Floats:
    """Return the sums Σ z_i z_j (M, M) that unit-variance columns with `correlation` would have.

    Args:
        correlation: (M, M) correlations with 0 for a missing score. It is scaled in place.
        noise_std: Standard deviation of the noise in one correlation.
        present_counts: (M,) each column's number of scores.
        overlap_counts: (M, M) the number of rows that have both scores.
    """
    margin = min(noise_std, 0.02)
    # A slight shrinkage, so that later rounding creates no negative eigenvalue to repair.
    correlation *= 1 - margin / 20
    # Keep |R| below 1, because under noise no two columns can be identified as copies.
    max_products = overlap_counts * (1 - margin)
    unclipped_products = correlation * np.sqrt(np.outer(present_counts, present_counts))
    products: Floats = unclipped_products.clip(-max_products, max_products)
    np.fill_diagonal(products, present_counts)
    return products
