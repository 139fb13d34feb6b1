"""Fits any kind of transform privately, on a synthetic sample of the noisy distributions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from suel.arrays import Floats
from suel.constants import TransformKind
from suel.dp.distributions import ColumnDistribution
from suel.statistics.queries import QueryExecutor, run_sync
from suel.tables.block_operations import fill_nan_with_zero, sum_third_and_fourth_powers
from suel.tables.table import Table
from suel.transforms.curves import Z_LIMIT, ColumnTransform
from suel.transforms.transform import Transform, fit_and_standardise

MAX_SAMPLE_CELLS = 1 << 18
MIN_SAMPLE_ROWS = 512
# Outliers that the noise hid must not dominate a fit, so |z| is clipped at this multiple of the
# sample's largest |z|, but not below MIN_Z_LIMIT.
Z_LIMIT_FACTOR = 1.5
MIN_Z_LIMIT = 5.0


def fit_transform_on_synthetic_sample(
    names: tuple[str, ...],
    distributions: Sequence[ColumnDistribution],
    row_count: int,
    kind: TransformKind,
    absent: Mapping[str, int],
) -> tuple[Transform, Floats]:
    """Fit a transform to evenly spaced quantiles of each column's estimated distribution.

    Args:
        names: The M columns.
        distributions: The distribution of each column.
        row_count: The real table's number of rows, which limits the sample's size.
        kind: The kind of transform from raw scores to z.
        absent: The direction of each predictor whose missing value means its lowest score.

    Returns:
        The transform, and (3, M) each column's number of real rows with a z, skewness and kurtosis.
    """
    sample_size = max(MIN_SAMPLE_ROWS, min(row_count, MAX_SAMPLE_CELLS // len(names)))
    sample = np.array([_sample_column(column, sample_size) for column in distributions]).T
    if kind == "box-cox":
        # Each site has checked that its scores are positive, so any other value is due to noise.
        is_varying = np.fmax.reduce(sample) > sample[0]
        sample[(sample <= 0) & is_varying] = np.nan
    executor = QueryExecutor(Table.from_array(names, sample))
    transform, _ = run_sync(fit_and_standardise(executor, kind, absent))

    z = transform.standardise_block(sample)
    sample_counts = (z == z).sum(0)
    z = fill_nan_with_zero(z)
    skewness, kurtosis = sum_third_and_fourth_powers(z, z * z) / np.maximum(sample_counts, 1)
    row_counts = [distribution.row_count for distribution in distributions]
    present_counts = np.multiply(row_counts, sample_counts) / sample_size

    limits = np.clip(Z_LIMIT_FACTOR * np.abs(z).max(0), MIN_Z_LIMIT, Z_LIMIT).tolist()
    columns = tuple(
        replace(column, limit=limit)
        for column, limit in zip(transform.columns, limits, strict=True)
    )
    return Transform(names, columns), np.array([present_counts, skewness, kurtosis])


def rescale_transform(transform: Transform, divisors: Mapping[str, float]) -> Transform:
    """Return a copy of `transform` that divides each column's z by its entry in `divisors`."""

    def rescale_column(name: str, column: ColumnTransform) -> ColumnTransform:
        """Return a copy of `column` whose z is divided by `divisors[name]`."""
        if column.is_plain_z_score:
            return replace(column, scale=column.scale * divisors[name])
        return replace(column, deviation=column.deviation * divisors[name])

    columns = map(rescale_column, transform.names, transform.columns, strict=True)
    return Transform(transform.names, tuple(columns))


def _sample_column(distribution: ColumnDistribution, sample_size: int) -> Floats:
    """Return `sample_size` ascending quantiles of `distribution`, altered so as not to be constant.

    A column that appears constant or empty may be a flag that is too rare to show through the
    noise. It gets a second, higher value, about as often as the noise could hide.
    """
    sample = distribution.sample_quantiles(sample_size)
    if np.isnan(sample[1]):
        sample[:] = 0
    if np.allclose(sample[:-1], sample[0], rtol=1e-12, atol=0):
        hidden_count = sample_size * distribution.noise_std / distribution.row_count
        rare_count = int(np.clip(hidden_count, 2, sample_size // 4))
        sample[-rare_count:] = sample[0] + max(abs(sample[0]), 1)
    return sample
