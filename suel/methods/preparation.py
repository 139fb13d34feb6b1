"""Builds the `MethodInput` of a fit from its `Moments` and the user's options."""

from collections.abc import Mapping

import numpy as np

from suel.arrays import Ints
from suel.methods.correlation import (
    CORRELATION_DECIMALS,
    attenuate_outlier_correlations,
    clip_negative_eigenvalues,
    compute_skewness_and_kurtosis,
    shrink_by_overlap,
)
from suel.methods.interface import MethodInput
from suel.methods.options import FitOptions
from suel.methods.predictor_mapping import PredictorMapping, select_distinct_predictors
from suel.statistics.moments import Moments
from suel.tables.table import Table


def prepare_method_input(
    moments: Moments, options: FitOptions, z_table: Table | None = None
) -> tuple[MethodInput, PredictorMapping]:
    """Drop constant and duplicate predictors, and correct the correlation matrix of the rest.

    Args:
        moments: Sums over the rows of the table's standardised scores.
        options: The user's options, by predictor name.
        z_table: The standardised scores themselves, if they are available.

    Returns:
        The input for a method, with the predictors in an order that depends only on their scores,
        and the mapping from it back to the table's predictors.

    Raises:
        InputError: Fewer than three predictors vary.
    """
    measured = moments.compute_correlation()
    declared_directions = np.array([options.directions.get(name, 0) for name in moments.names])
    mapping = select_distinct_predictors(moments, measured, declared_directions)
    kept = mapping.kept_indices
    signs = mapping.signs[kept]
    counts = moments.counts[kept].take(kept, axis=1)
    skewness, kurtosis = compute_skewness_and_kurtosis(moments)

    correlation = measured[kept].take(kept, axis=1) * np.outer(signs, signs)
    if not moments.noise:  # A private study has already clipped its outlier rows.
        correlation = attenuate_outlier_correlations(
            correlation, counts, skewness[kept], kurtosis[kept]
        )
    correlation = shrink_by_overlap(correlation, counts).round(CORRELATION_DECIMALS)
    correlation = clip_negative_eigenvalues(correlation)

    groups: Ints | int | None
    if isinstance(options.groups, Mapping):
        groups = _encode_group_labels(options.groups, mapping)
    else:
        groups = options.groups and min(options.groups, len(kept))
    if z_table:
        kept_table = z_table.select_columns([moments.names[i] for i in kept])
        z_table = kept_table.map_blocks(lambda block: block * signs)
    method_input = MethodInput(
        correlation=correlation,
        counts=counts,
        directions=_merge_directions(declared_directions, mapping),
        skewness=signs * skewness[kept],
        kurtosis=kurtosis[kept],
        sources=_encode_group_labels(options.sources, mapping) if options.sources else None,
        groups=groups,
        clustering=options.clustering,
        prevalence=options.prevalence,
        delta=options.delta,
        z_table=z_table,
        noise=moments.noise,
    )
    return method_input, mapping


def _merge_directions(directions: Ints, mapping: PredictorMapping) -> Ints:
    """Return each kept predictor's direction: the majority of its copies' declared `directions`."""
    is_usable = mapping.representative_index >= 0
    signed_directions = (directions * mapping.signs)[is_usable]
    direction_sums = np.bincount(mapping.representative_index[is_usable], signed_directions)
    merged: Ints = np.sign(direction_sums).astype(np.int64)
    return merged


def _encode_group_labels(labels: Mapping[str, object], mapping: PredictorMapping) -> Ints:
    """Return an integer code from 0 for each kept predictor, equal where `labels` are equal.

    `labels` holds a group or source by predictor name. A predictor without one gets its own code.
    Copies with different labels take the alphabetically first, whichever copy is kept.
    """
    labels_by_kept: list[list[object]] = [[] for _ in mapping.kept_indices]
    for name, k in zip(mapping.names, mapping.representative_index.tolist(), strict=True):
        if k >= 0 and name in labels:
            labels_by_kept[k].append(labels[name])
    keys = [
        ("label", min(copy_labels, key=str)) if copy_labels else ("unlabelled", k)
        for k, copy_labels in enumerate(labels_by_kept)
    ]
    codes: dict[object, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in keys])
