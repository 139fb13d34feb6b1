"""Computes 90% intervals for values and for their ranks from random draws."""

import numpy as np

from suel.arrays import Floats, Ints

INTERVAL_LEVEL = 0.9


def create_seeded_rng() -> np.random.RandomState:
    """Return a new random generator with seed 0, so that every site makes the same draws.

    Unlike a Generator's, the stream of a RandomState is the same in every NumPy version.
    """
    return np.random.RandomState(0)


def compute_central_intervals(draws: Floats, estimates: Floats | Ints) -> Floats:
    """Return the central 90% interval (M, 2) of each row of `draws` (M, draw count).

    Each interval is extended, if necessary, to contain its entry of `estimates` (M,).
    """
    tail_count = round(draws.shape[1] * (1 - INTERVAL_LEVEL) / 2)
    lower, upper = np.sort(draws, axis=1)[:, [tail_count, -1 - tail_count]].T
    return np.stack([np.minimum(lower, estimates), np.maximum(upper, estimates)], axis=1)


def compute_rank_intervals(draws: Floats, estimates: Floats) -> Ints:
    """Return each predictor's best and worst plausible rank (M, 2) by |v|, with 1 for the largest.

    Ranks are integers, so keeping every rank that a 5% tail reaches would cover far more than 90%.
    An end rank is kept if the tail reaches its middle, as in a mid-p interval. Tied predictors span
    all the ranks of their tie.

    Args:
        draws: (M, draw count) draws of the reliability v.
        estimates: (M,) point estimates of v, whose ranks the intervals always contain.
    """
    sort_keys = -np.abs(np.column_stack([estimates, draws])).T
    better_counts, worst_ranks = (counts.T for counts in _compute_rank_bounds(sort_keys))
    draw_count = draws.shape[1]
    jitter = np.linspace(-0.499, 0.499, draw_count)[create_seeded_rng().permutation(draw_count)]
    lower = compute_central_intervals(better_counts[:, 1:] + jitter, better_counts[:, 0])[:, 0]
    upper = compute_central_intervals(worst_ranks[:, 1:] + jitter, worst_ranks[:, 0])[:, 1]
    return np.stack([np.ceil(lower) + 1, np.floor(upper)], axis=1).astype(np.int64)


def _compute_rank_bounds(values: Floats) -> tuple[Ints, Ints]:
    """Count, for each entry of the matrix `values`, the entries of its row that are < and ≤ it.

    Returns:
        The two counts, each with the shape of `values`.
    """
    order = values.argsort(1)
    column_count = values.shape[1]
    is_increase = np.diff(np.take_along_axis(values, order, 1)) > 0

    # In sorted order, the counts are the start and the end of each run of equal values.
    less_counts = np.zeros_like(order)
    np.maximum.accumulate(np.arange(1, column_count) * is_increase, 1, out=less_counts[:, 1:])
    less_equal_counts = np.full_like(order, column_count)
    run_ends = np.where(is_increase, np.arange(1, column_count), column_count)
    np.minimum.accumulate(run_ends[:, ::-1], 1, out=less_equal_counts[:, -2::-1])

    for counts in (less_counts, less_equal_counts):
        np.put_along_axis(counts, order, counts.copy(), 1)
    return less_counts, less_equal_counts
