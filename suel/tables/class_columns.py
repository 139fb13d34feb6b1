"""The layout of a multiclass table: a column named predictor:class for each predictor and class.

A predictor's K columns hold its class probabilities. A vote is one-hot, and an abstention is all 0.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

import numpy as np
lazy from scipy.sparse import csr_array, vstack

from suel.arrays import Bools, Floats, Ints
from suel.errors import InputError
from suel.formatting import format_names
from suel.tables.table import Table

Classes = tuple[str | int, ...]

MAX_CLASSES = 50
# Agreement drops from equal codes to codes 1 apart. For ordinal ratings it drops at least as much
# again from 1 apart to 2 apart. For nominal codes the ratio of the two drops is below this.
MAX_NOMINAL_DROP_RATIO = 0.4


def parse_classes(value: Any) -> Classes:
    """Return the classes in `value`, an iterable or one line of CSV, as integers or strings.

    Raises:
        InputError: Unless there are 2 to MAX_CLASSES classes with distinct, non-empty names.
    """
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(value) if is_collection else [value]
    if len(items) == 1 and isinstance(items[0], str):
        items = [item.strip() for item in next(csv.reader(items, skipinitialspace=True))]
    classes = tuple(
        int(item)
        if isinstance(item, int | np.integer) and not isinstance(item, bool)
        else str(item)
        for item in items
    )
    distinct_names = set(map(normalize_class_name, classes)) - {""}
    if len(distinct_names) != len(classes) or not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"The classes {format_names(map(str, classes))} cannot be used. Name from 2 to "
            f"{MAX_CLASSES} different ones, as in --classes low,medium,high."
        )
    return classes


def normalize_class_name(name: object) -> str:
    """Return the canonical form of a class `name`, which is equal for 2 and 2.0, or Low and low."""
    text = normalize("NFKC", str(name)).strip().casefold()
    try:
        return f"{float(text):z.15g}"
    except ValueError:
        return text.rstrip(".")


def split_class_column_name(column: str, classes: Classes) -> tuple[str, int]:
    """Split a `column` name of the form predictor:class into the predictor and the class index.

    Any other name is that of a column of votes, and gives (`column`, -1).
    """
    class_names = list(map(normalize_class_name, classes))
    for index, character in enumerate(column):
        if character == ":" and index > 0:
            suffix = normalize_class_name(column[index + 1 :])
            if suffix in class_names:
                return column[:index].rstrip(), class_names.index(suffix)
    return column, -1


def is_probability_column(column: str, classes: Classes) -> bool:
    """Return whether the name `column` has the form predictor:class, for one of the `classes`."""
    return split_class_column_name(column, classes)[1] >= 0


def build_class_column_names(predictors: Iterable[str], classes: Classes) -> tuple[str, ...]:
    """Return the name predictor:class for each of the `predictors` and, within it, each class."""
    return tuple(f"{predictor}:{name}" for predictor in predictors for name in classes)


@dataclass(frozen=True)
class ClassColumnEncoder:
    """A row-wise function from input columns of votes or probabilities to the multiclass layout.

    Attributes:
        predictor_offsets: For each input column, the index of its predictor's first output column.
        class_indices: For each input column, the class whose probability it holds, or -1 if it
            holds votes.
        shape: The number of predictors, and the number of classes.
    """

    predictor_offsets: Ints
    class_indices: Ints
    shape: tuple[int, int]

    def __call__(self, block: Floats) -> Floats:
        """Encode `block` (rows, input columns) as probabilities (rows, predictors × classes).

        Votes are class indices or NaN, and become one-hot. Probabilities may have any scale, and
        are normalized to sum to 1 for each predictor.
        """
        row_count = len(block)
        column_count = self.shape[0] * self.shape[1]
        encoded = np.zeros((row_count, column_count))
        is_probability = self.class_indices >= 0
        votes = block
        if is_probability.any():
            output_columns = (self.predictor_offsets + self.class_indices)[is_probability]
            encoded[:, output_columns] = np.nan_to_num(block[:, is_probability])
            by_predictor = encoded.reshape(row_count, *self.shape)
            by_predictor /= np.maximum(by_predictor.sum(2, keepdims=True), 1e-300)
            votes = block[:, ~is_probability]
        row_offsets = column_count * np.arange(row_count)[:, np.newaxis]
        flat_indices = votes + self.predictor_offsets[~is_probability] + row_offsets
        # An abstention is NaN, which is the only value that differs from itself.
        encoded.reshape(-1)[flat_indices[flat_indices == flat_indices].astype(np.intp)] = 1
        return encoded


def expand_class_columns(table: Table, classes: Classes) -> Table:
    """Return `table` in the multiclass layout, with a column for each predictor and class.

    Args:
        table: Columns of votes as class indices, or of probabilities named predictor:class.
        classes: The classes.

    Raises:
        InputError: If a predictor has duplicate columns, or fewer probability columns than another.
    """
    columns = [split_class_column_name(name, classes) for name in table.names]
    column_predictors, class_indices = zip(*columns, strict=True)
    column_counts = Counter(column_predictors)
    has_votes_and_more = any(column_counts[name] > 1 for name, index in columns if index < 0)
    if len(set(columns)) < len(columns) or has_votes_and_more:
        raise InputError(
            "A predictor has two columns for one answer. Leave one out with --exclude."
        )
    probability_counts = Counter(name for name, index in columns if index >= 0)
    expected_count = max(probability_counts.values(), default=0)
    if incomplete := [name for name, count in probability_counts.items() if count < expected_count]:
        raise InputError(
            f"There is no column for some of the classes of {format_names(incomplete)}. Add it, or "
            "leave the predictor out."
        )
    predictor_indices = {name: index for index, name in enumerate(column_counts)}
    encoder = ClassColumnEncoder(
        np.array([predictor_indices[name] * len(classes) for name in column_predictors]),
        np.array(class_indices),
        (len(predictor_indices), len(classes)),
    )
    names = build_class_column_names(predictor_indices, classes)
    return replace(table.map_blocks(encoder), names=names, classes=classes, ranges=None)


def map_codes_to_class_indices(codes: Floats, classes: Classes) -> Floats:
    """Return the index in `classes` of each integer in `codes`, with NaN left as NaN.

    Raises:
        InputError: If a code is not one of the `classes`.
    """
    class_indices = np.full(codes.shape, np.nan)
    for index, name in enumerate(map(normalize_class_name, classes)):
        if name.lstrip("-").isdecimal():
            class_indices[codes == float(name)] = index
    unknown_codes = codes[np.isnan(class_indices) & ~np.isnan(codes)]
    if len(unknown_codes):
        raise InputError(
            f"The table holds {unknown_codes[0]:g}, which is none of the classes. If it is an "
            f"abstention, give --missing={unknown_codes[0]:g}, or use NaN in its place."
        )
    return class_indices


def to_sparse_answers(table: Table, row_mask: Bools | None = None) -> csr_array:
    """Return the multiclass `table` as one CSR matrix, of only the rows in `row_mask` if given."""
    matrix = table.sparse_matrix
    if matrix is not None:
        return matrix if row_mask is None else matrix[np.flatnonzero(row_mask)]
    selected = table if row_mask is None else table.filter_rows(row_mask)
    return vstack([csr_array(block) for block in selected.iter_blocks()], format="csr")


def detect_nominal_codes(sample: Floats) -> Sequence[int]:
    """Return the sorted distinct integers in `sample` if they are nominal class codes, else ().

    `sample` is (rows, predictors). The values must be 3 to MAX_CLASSES non-negative integers, apart
    from -1, which counts as an abstention. They are nominal if each predictor either gives its one
    code or abstains, or if the predictors' disagreements show no order among the codes.
    """
    sample = np.where(sample == -1, np.nan, sample)
    values = sample[~np.isnan(sample)]
    # The first 200 values reject most tables of scores without a pass over the rest.
    if not len(values) or (values[:200] % 1).any() or (values % 1).any() or values.min() < 0:
        return ()
    codes = np.unique(values)
    if not 3 <= len(codes) <= MAX_CLASSES:
        return ()
    integer_codes: list[int] = codes.astype(int).tolist()
    has_varying_column = (np.fmax.reduce(sample) > np.fmin.reduce(sample)).any()
    if not has_varying_column and np.isnan(sample).any():
        return integer_codes
    return integer_codes if _has_nominal_agreement(sample, codes) else ()


def _has_nominal_agreement(sample: Floats, codes: Floats) -> bool:
    """Return whether the disagreements in `sample` (rows, predictors) ignore the order of `codes`.

    Ordinal ratings that differ are more often one step apart than two. Nominal codes are not.
    """
    code_counts = np.stack([(sample == code).sum(1) for code in codes], axis=1).astype(np.float64)
    # For each two codes, the smoothed number of pairs of predictors that give them in one row.
    pair_counts = (code_counts.T @ code_counts - np.diag(code_counts.sum(0))) / 2 + 0.5
    marginals = pair_counts.sum(0)
    log_lift = np.log(pair_counts * pair_counts.sum() / np.outer(marginals, marginals))
    # The pairs of one row are not independent, so they count as one for each answer.
    design_effect = max(code_counts.sum(1).mean() / 2, 1)
    standard_error = np.sqrt(2 * design_effect / np.diag(pair_counts, 2))
    # Compare the distances 0, 1 and 2 in each window of three consecutive codes.
    adjacent_lift = np.diag(log_lift, 1)
    adjacent_lift = np.minimum(adjacent_lift[:-1], adjacent_lift[1:])
    first_drop = np.diag(log_lift)[1:-1] - adjacent_lift
    second_drop = adjacent_lift - np.diag(log_lift, 2)
    is_small_drop = second_drop < MAX_NOMINAL_DROP_RATIO * first_drop
    is_significant = second_drop + 2 * standard_error < first_drop
    return bool((is_small_drop & is_significant).mean() >= 0.5)
