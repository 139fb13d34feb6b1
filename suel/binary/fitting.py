"""Fitting a binary Model to Moments. Local fits and studies share this one path."""

from dataclasses import replace

import numpy as np

from suel.arrays import Floats, Ints
from suel.binary.model import Model
from suel.constants import METHODS, VERSION, Method
from suel.errors import InputError
from suel.methods.correlation import CORRELATION_DECIMALS
from suel.methods.interface import MethodInput, MethodResult, run_method
from suel.methods.missing_values import compute_factor_contributions, compute_missing_value_scale
from suel.methods.options import FitOptions
from suel.methods.preparation import prepare_method_input
from suel.statistics.moments import MIN_OVERLAP, Moments
from suel.supervision.fit_state import FitState
from suel.supervision.label_update import update_with_labels
from suel.supervision.pooled_update import update_with_class_means
from suel.tables.table import Table
from suel.uncertainty.diagnosis import compute_diagnostics, key_pairs_by_name
from suel.uncertainty.missingness import find_informative_missingness
from suel.uncertainty.shrinkage import shrink_toward_average

# With more predictors than this, the correlation matrix is most of model.json. It is rounded,
# because digits far below its sampling error would double the file's size.
WIDE_MODEL_PREDICTOR_COUNT = 500
WIDE_MODEL_DECIMALS = 7


def fit_moments(
    moments: Moments, options: FitOptions, z: Table | None = None, labels: Floats | None = None
) -> Model:
    """Fit a binary model to `moments`. The caller adds the transform.

    Args:
        moments: Sums over the rows of the z-scores and their products.
        options: The method and its options.
        z: The z-scores themselves, which only `labels` and a method that reads rows require.
        labels: 1, 0 or NaN for each row of `z`.

    Raises:
        InputError: If `options` are invalid, or the method requires `z` and there is none.
    """
    options.validate_values(moments.names)
    if METHODS[options.method].requires_rows and z is None:
        raise InputError(
            f"The {options.method} method reads the votes themselves, which a secure study does "
            "not share. Choose another method."
        )
    state = _fit_without_labels(moments, options, z)
    if z and labels is not None:
        state = update_with_labels(state, z, labels)
    elif moments.class_mean_difference:
        state = update_with_class_means(state, moments.class_mean_difference)
    return _build_model(state, moments, options)


def _fit_without_labels(moments: Moments, options: FitOptions, z: Table | None) -> FitState:
    """Run the method on the distinct predictors, and return its scaled weights and diagnostics."""
    method = METHODS[options.method]
    discounted_moments = moments.discount_for_noise()
    row_count = discounted_moments.row_count
    method_input, mapping = prepare_method_input(discounted_moments, options, z)
    result = _estimate_or_use_equal_weights(method_input, options.method)
    shrinkage = 0.0
    if method.uses_shrinkage or moments.noise:
        result, shrinkage = shrink_toward_average(result, method_input)
    result = _rescale_to_unit_variance(result, method_input, row_count)
    diagnostics = replace(compute_diagnostics(method_input, result, mapping), averaged=shrinkage)

    coverage = np.diag(method_input.counts) / row_count
    factor_contributions = None
    # If the latent model fits, the predictors' evidence is additive and a missing value correctly
    # adds nothing. Otherwise the score of an incomplete row is rescaled.
    if method.uses_shrinkage and not diagnostics.model_fits:
        factor_contributions = compute_factor_contributions(
            result.weights, method_input.correlation
        )
        (typical_scale,) = compute_missing_value_scale(coverage[np.newaxis], factor_contributions)
        result = replace(result, weights=result.weights / typical_scale)
    if method_input.z_table and coverage.min() < 1:
        sample = method_input.z_table.to_sample_table()
        is_informative = find_informative_missingness(sample, result.weights)
        diagnostics = replace(diagnostics, telling_gaps=mapping.select_names(is_informative))
    return FitState(result, diagnostics, method_input, mapping, row_count, factor_contributions)


def _build_model(state: FitState, moments: Moments, options: FitOptions) -> Model:
    """Expand the fit `state` from the distinct predictors to all of them, and return the Model."""
    names = moments.names
    mapping = state.predictor_mapping
    result = mapping.expand_result(state.estimate)
    correlation = np.clip(moments.compute_correlation(), -1, 1)
    if moments.noise:
        correlation = correlation.round(CORRELATION_DECIMALS)
    elif len(names) > WIDE_MODEL_PREDICTOR_COUNT:
        correlation = correlation.round(WIDE_MODEL_DECIMALS)
    contributions = state.factor_contributions
    if contributions is not None:
        contributions = mapping.divide_among_copies(contributions)

    def key_by_name(values: Floats) -> dict[str, float]:
        """Return the (M,) `values` as a dict keyed by predictor name."""
        return dict(zip(names, values.tolist(), strict=True))

    return Model(
        method=options.method,
        rows=int(moments.row_count),
        weights=key_by_name(result.weights),
        reliability=key_by_name(result.reliability),
        groups=assign_group_numbers(names, result.groups),
        sources={name: str(options.sources[name]) for name in names if name in options.sources},
        correlation=correlation,
        counts=moments.counts,
        offsets={} if result.offsets is None else key_by_name(result.offsets),
        gaps={} if contributions is None else key_pairs_by_name(names, contributions),
        performance=state.performance,
        labelled=state.labelled_rows,
        diagnostics=state.diagnostics,
        votes=result.votes,
        warnings=mapping.warnings + result.warnings + state.diagnostics.warnings,
        transform=None,
        reading={},
        study=None,
        privacy=None,
        version=VERSION,
    )


def _estimate_or_use_equal_weights(method_input: MethodInput, method: Method) -> MethodResult:
    """Return the result of `method`, or equal weights and a warning if the data cannot rank."""
    # The diagonal counts too, so a sum above 1 means an overlap with another predictor.
    has_overlap = (method_input.counts >= MIN_OVERLAP).sum(1) > 1
    if len(method_input.directions) < 3:
        reason = "Fewer than three predictors are distinct"
    elif has_overlap.sum() < 3:
        reason = f"Fewer than three predictors share {MIN_OVERLAP} rows with another"
    else:
        result = run_method(method, method_input)
        if result.weights.any():
            return result
        reason = "The predictors do not agree on anything"
    signs = np.where(method_input.directions < 0, -1.0, 1.0)
    warning = f"{reason}, so the weights are equal."
    return MethodResult(signs, np.zeros(len(signs)), np.arange(len(signs)), warnings=(warning,))


def _rescale_to_unit_variance(
    result: MethodResult, method_input: MethodInput, row_count: int
) -> MethodResult:
    """Return `result` with weights and offsets scaled to give the score a variance of about 1.

    The variance is over all `row_count` rows, with a missing z-score counted as 0.
    """
    max_weight = np.abs(result.weights).max()
    weights = result.weights / max_weight
    covariance = method_input.correlation * method_input.counts / row_count
    # The floor keeps weights that cancel, or suppressed correlations, from inflating the scale.
    min_variance = 0.01 * weights**2 @ np.diag(covariance)
    scale = max_weight * np.sqrt(max(weights @ covariance @ weights, min_variance))
    offsets = None if result.offsets is None else result.offsets / scale
    return replace(result, weights=result.weights / scale, offsets=offsets)


def assign_group_numbers(names: tuple[str, ...], groups: Ints) -> dict[str, int]:
    """Return the group of each predictor in `names`, with the (M,) `groups` renumbered from 1.

    Groups are numbered in the sorted order of their names, so column order does not matter.
    """
    group_by_name = dict(zip(names, groups.tolist(), strict=True))
    number_by_group: dict[int, int] = {}
    for name in sorted(names):
        number_by_group.setdefault(group_by_name[name], len(number_by_group) + 1)
    return {name: number_by_group[group] for name, group in group_by_name.items()}
