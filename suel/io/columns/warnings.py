"""Warn about columns that remain predictors, but may be outcomes, counts or abstentions."""

from collections.abc import Collection, Iterator

import numpy as np

from suel.formatting import format_names
from suel.io.columns.leakage import separates_classes
from suel.io.columns.patterns import format_shell_option
from suel.io.columns.roles import Columns
from suel.io.columns.values import count_levels, is_integer_valued
from suel.tables import naming


def iter_column_warnings(predictors: Columns, declared_names: Collection[str]) -> Iterator[str]:
    """Yield warnings about the few `predictors` that are binary, integer or named unlike the rest.

    Predictors in `declared_names`, which the user named explicitly, are not reported.
    """
    level_counts = {
        name: count_levels(column)
        for name, column in predictors.items()
        if is_integer_valued(column)
    }
    vote_names = {name for name, count in level_counts.items() if count <= 3}
    reported_names = []

    binary_names = [name for name, count in level_counts.items() if count == 2]
    possible_outcomes = [name for name in binary_names if name not in declared_names]
    if possible_outcomes and 3 * len(binary_names) <= len(predictors):
        thresholded_names = [
            name
            for name, column in predictors.items()
            if name not in vote_names
            and name not in declared_names
            and any(separates_classes(column, predictors[other], 0) for other in possible_outcomes)
        ]
        derivation = f", cut from {format_names(thresholded_names)}" if thresholded_names else ""
        reported_names += [*thresholded_names, *possible_outcomes]
        yield (
            "Unlike most predictors, these hold only two values: "
            f"{format_names(possible_outcomes)}{derivation}. If they are outcomes and not votes, "
            f"add {format_shell_option('--exclude', reported_names)}."
        )

    integer_names = [name for name in level_counts if name not in vote_names]
    possible_counts = [
        name
        for name in integer_names
        if name not in declared_names and not naming.has_word(name, naming.SCORE_WORDS)
    ]
    if possible_counts and 4 * len(integer_names) <= len(predictors):
        reported_names += possible_counts
        yield (
            f"Unlike most predictors, these hold whole numbers: {format_names(possible_counts)}. "
            "If they are counts or positions and not scores, add "
            f"{format_shell_option('--exclude', possible_counts)}."
        )

    if family := naming.find_predictor_family(predictors):
        ignored_names = {*family.members, *declared_names, *reported_names}
        if non_members := [name for name in predictors if name not in ignored_names]:
            yield (
                f"Unlike {len(family.members)} other predictors, these lack '{family.affix}' in "
                f"their names: {format_names(non_members)}. If they are outcomes or annotations "
                f"and not scores, add {format_shell_option('--exclude', non_members)}."
            )
    yield from iter_abstention_warnings(predictors)


def iter_abstention_warnings(predictors: Columns) -> Iterator[str]:
    """Yield a warning if the values of `predictors` are -1, 0 and 1, where -1 may mean abstain.

    Snorkel writes its votes that way.
    """
    if all(map(is_integer_valued, predictors.values())):
        values = np.unique(np.concatenate([np.unique(column) for column in predictors.values()]))
        if values[~np.isnan(values)].tolist() == [-1, 0, 1]:
            yield (
                "The votes are -1, 0 and 1, and -1 was read as a no. If it means that a predictor "
                "abstained, add --missing=-1."
            )


def iter_leakage_warnings(
    predictors: Columns, labels: Columns, declared_names: Collection[str]
) -> Iterator[str]:
    """Yield a warning for each column of `labels` that some `predictors` separate almost perfectly.

    Predictors in `declared_names` are not reported, and no predictor is reported twice.
    """
    remaining = {name: column for name, column in predictors.items() if name not in declared_names}
    for label_name, label in labels.items():
        leaks = [name for name, column in remaining.items() if separates_classes(column, label)]
        remaining = {name: remaining[name] for name in remaining if name not in leaks}
        if leaks:
            yield (
                f"These predictors all but give away '{label_name}': {format_names(leaks)}. If "
                "they were measured with it or derived from it, add "
                f"{format_shell_option('--exclude', leaks)}."
            )
