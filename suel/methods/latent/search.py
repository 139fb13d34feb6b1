"""Searches for the grouping with the lowest Bayesian information criterion (BIC), for `auto`."""

from math import log, sqrt

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.methods.interface import MethodInput
from suel.methods.latent.goodness_of_fit import (
    compute_bic,
    compute_deviance,
    compute_goodness_of_fit,
)
from suel.methods.latent.linkage import compute_average_linkage, cut_dendrogram
from suel.methods.latent.structure import LatentStructure, ZeroFilledSample, fit_structure

QUICK_FIT_ITERATIONS = 15
FULL_FIT_ITERATIONS = 80
# A predictor with a loading below this is treated as noise.
NOISE_LOADING = 0.15
# A predictor with a loading below this does not belong to the group.
WEAK_LOADING = 0.4
# Predictors with a typical loading above this may be one group, not accurate and independent.
STRONG_LOADING = 0.7
# Predictors with a typical loading above this are always one group.
DUPLICATE_LOADING = 0.95
# A χ² value that chance does not reach, even for the best of many groupings.
SIGNIFICANT_CHI_SQUARE = 20.0


def find_structure(
    method_input: MethodInput, sample: ZeroFilledSample, initial_reliability: Floats
) -> LatentStructure:
    """Return the latent-group model fitted to the candidate grouping with the lowest BIC.

    The candidates are the declared sources, average-linkage cuts of |R|, and then cuts of the best
    model's residual correlations. `initial_reliability` (M,) is the starting value of each fit.
    """
    correlation = sample.correlation
    predictor_count = len(initial_reliability)
    fits: dict[bytes, tuple[float, LatentStructure]] = {}

    def evaluate_candidates(candidates: list[Ints]) -> LatentStructure:
        """Fit each new grouping in `candidates`, and return the fit with the lowest BIC so far."""
        for groups in map(renumber_groups, candidates):
            key = groups.tobytes()
            if key not in fits:
                structure = fit_structure(
                    correlation, groups, initial_reliability, QUICK_FIT_ITERATIONS
                )
                fits[key] = compute_bic(sample, structure), structure
        return min(fits.values(), key=lambda fit: fit[0])[1]

    candidates = _propose_correlation_cuts(correlation)
    if method_input.sources is not None:
        candidates.append(method_input.sources)
    best = evaluate_candidates(candidates)
    # The largest residual correlation that sampling error alone gives to some pair of predictors.
    noise_level = sqrt(4 * log(predictor_count) / sample.row_count)
    for _ in range(2):
        previous = best
        candidates = _propose_residual_cuts(correlation, best.reliability, noise_level)
        best = evaluate_candidates(candidates)
        if best is previous:
            break
    groups = _resolve_equivalent_groupings(method_input, sample, best, initial_reliability)
    return fit_structure(correlation, groups, initial_reliability, FULL_FIT_ITERATIONS)


def renumber_groups(groups: Ints) -> Ints:
    """Relabel `groups` (M,) as 0, 1, … by first appearance, so equal partitions compare equal."""
    labels: dict[int, int] = {}
    return np.array([labels.setdefault(group, len(labels)) for group in groups.tolist()])


def _propose_correlation_cuts(correlation: Floats) -> list[Ints]:
    """Return candidate groupings (M,) from average linkage on |`correlation`|, finest first.

    The group counts are 3, eight geometrically spaced counts, and those at the two largest drops
    in merge similarity.
    """
    predictor_count = len(correlation)
    merges, similarities = compute_average_linkage(np.abs(correlation))
    counts_at_drops = predictor_count - 1 - np.argsort(np.diff(similarities), kind="stable")[:2]
    spaced_counts = np.geomspace(2, predictor_count, 8).round().astype(int)
    group_counts = {*spaced_counts.tolist(), *counts_at_drops.tolist(), 3}
    return [cut_dendrogram(merges, count) for count in sorted(group_counts, reverse=True)]


def _propose_residual_cuts(
    correlation: Floats, reliability: Floats, noise_level: float
) -> list[Ints]:
    """Return three candidate groupings (M,) from the partial correlations given the label.

    They are average-linkage cuts at 0.6, 1 and 2 times `noise_level`, given `reliability` (M,).
    """
    residual_std = np.sqrt(1 - reliability**2)
    residuals = np.abs(correlation - np.outer(reliability, reliability))
    residuals /= np.outer(residual_std, residual_std)
    merges, similarities = compute_average_linkage(residuals)
    thresholds = (noise_level * 0.6, noise_level, noise_level * 2)
    return [
        cut_dendrogram(merges, 1 + int((similarities < threshold).sum()))
        for threshold in thresholds
    ]


def _resolve_equivalent_groupings(
    method_input: MethodInput,
    sample: ZeroFilledSample,
    structure: LatentStructure,
    initial_reliability: Floats,
) -> Ints:
    """Return the most plausible of the groupings (M,) that imply the same R as `structure`.

    For two blocks of predictors, R does not identify whether the label is the common factor of the
    first, of the second, or of neither. A block is split into independent predictors only if its
    factor could be the label.
    """
    predictor_count = len(structure.groups)
    multi_member_groups = np.flatnonzero(structure.group_sizes > 1)
    if len(multi_member_groups) > 1 and len(structure.group_sizes) > 2:
        return _merge_unsupported_singletons(sample, structure)
    singletons = np.arange(predictor_count)
    if len(multi_member_groups):
        in_first_block = structure.groups == multi_member_groups[0]
    else:
        in_first_block = np.zeros(predictor_count, dtype=np.bool_)

    if min(in_first_block.sum(), predictor_count - in_first_block.sum()) < 2:
        # There is only one block: its factor is either the label or a shared error.
        reliability = fit_structure(
            sample.correlation, singletons, initial_reliability, QUICK_FIT_ITERATIONS
        ).reliability
        is_member = np.abs(reliability) > WEAK_LOADING
        is_majority = 2 * is_member.sum() > predictor_count
        if is_majority and _is_factor_too_strong(method_input, reliability, is_member):
            return renumber_groups(is_member.astype(np.int64))
        return singletons

    two_groups = renumber_groups(in_first_block.astype(np.int64))
    loadings = fit_structure(
        sample.correlation, two_groups, initial_reliability, QUICK_FIT_ITERATIONS
    ).loadings
    label_blocks = [
        block
        for block in (in_first_block, ~in_first_block)
        if _can_be_label(method_input, sample, loadings, block)
    ]
    if not label_blocks:
        return two_groups
    # Prefer the larger block, and then the one with weaker loadings.
    is_independent = max(
        label_blocks, key=lambda block: (block.sum(), -np.abs(loadings[block]).sum())
    )
    return renumber_groups(np.where(is_independent, singletons, -1))


def _merge_unsupported_singletons(sample: ZeroFilledSample, structure: LatentStructure) -> Ints:
    """Return the groups (M,) of `structure`, with singletons merged unless shown to be independent.

    Treating a group as singletons saves a parameter, but assumes that its factor is the label. They
    stay separate if that loses no fit, and either they are the majority or two groups confirm it.
    """
    reliability = structure.reliability
    is_singleton = structure.group_sizes[structure.groups] == 1
    is_candidate = is_singleton & (np.abs(reliability) > NOISE_LOADING)
    if is_candidate.sum() < 2:
        return structure.groups
    merged_groups = renumber_groups(np.where(is_candidate, -1, structure.groups))
    merged = fit_structure(sample.correlation, merged_groups, reliability, FULL_FIT_ITERATIONS)
    if not compute_goodness_of_fit(sample, merged).fit_confidence:
        return structure.groups
    separate = fit_structure(sample.correlation, structure.groups, reliability, FULL_FIT_ITERATIONS)
    loses_fit = compute_deviance(sample, separate) - compute_deviance(sample, merged) > 4

    # (K,) squared correlation of each group's composite with the label.
    signal = structure.strengths**2 * structure.signal_to_noise / (1 + structure.signal_to_noise)
    second_signal = np.sort(signal[structure.group_sizes > 1])[-2]
    chi_square = sample.row_count * second_signal * (reliability[is_candidate] ** 2).sum()
    is_majority = 2 * is_candidate.sum() > len(reliability)
    if not loses_fit and (chi_square > SIGNIFICANT_CHI_SQUARE or is_majority):
        return structure.groups
    return merged_groups


def _can_be_label(
    method_input: MethodInput, sample: ZeroFilledSample, loadings: Floats, member_mask: Bools
) -> bool:
    """Return whether the common factor of the predictors in `member_mask` (M,) could be the label.

    At least three of their `loadings` (M,) must be above noise, and the factor must be significant
    but not too strong.
    """
    squares = loadings[member_mask & (np.abs(loadings) > NOISE_LOADING)] ** 2
    chi_square = sample.row_count * (squares.sum() ** 2 - (squares**2).sum()) / 2
    return (
        len(squares) >= 3
        and bool(chi_square > SIGNIFICANT_CHI_SQUARE + len(squares))
        and not _is_factor_too_strong(method_input, loadings, member_mask)
    )


def _is_factor_too_strong(method_input: MethodInput, loadings: Floats, member_mask: Bools) -> bool:
    """Return whether the `loadings` (M,) in `member_mask` are too high for a binary label factor.

    A column with normal noise and correlation v with a binary label satisfies
    skewness²/v² − kurtosis + 3 = 2v⁴, so a bell-shaped column cannot have a high v.
    """
    squares = loadings[member_mask] ** 2
    typical_loading = sqrt(np.median(squares))
    if not STRONG_LOADING < typical_loading < DUPLICATE_LOADING:
        return typical_loading > STRONG_LOADING
    excess_kurtosis = method_input.kurtosis[member_mask] - 3
    # This is 2v⁶ if the factor is the label, and 0 for normal columns. The test splits them evenly.
    shape_statistic = method_input.skewness[member_mask] ** 2 - squares * excess_kurtosis
    return bool(shape_statistic.sum() < (squares**3).sum())
