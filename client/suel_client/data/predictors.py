"""Builds a site's table of scores by running its fitted models on its own features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from suel.arrays import Floats, Ints
from suel.errors import InputError
from suel.io.columns.ids import format_id_values
from suel.io.columns.votes import get_binary_digit
from suel.tables.indexes import is_default_index, is_pandas
from suel.tables.table import Table


@dataclass(frozen=True)
class Predictors:
    """Holds fitted scikit-learn estimators or callables, and the samples that they are to score.

    An output with a pandas index or IDs is aligned by them, and a row that it lacks is missing.

    Attributes:
        models: The estimators or callables, by predictor name.
        features: The input that is passed to each model, with one row per sample.
        ids: One ID per sample.
        directions: By predictor name, 1 if a higher output means the positive class and -1 if a
            lower one does. The other predictors' directions are inferred.
        positive: The classifiers' positive class, if their classes are words that suel does not
            recognize.
    """

    models: Mapping[str, Any]
    features: Any = field(repr=False)
    ids: Sequence[object] | None = field(default=None, repr=False)
    directions: Mapping[str, int] = field(default_factory=dict)
    positive: object = None

    def table(self) -> Table:
        """Run each model on `features`, and return a table with one column of scores per model."""
        feature_index = self.features.index if is_pandas(self.features) else None
        ids = self._align_ids(feature_index)
        columns = [self._compute_scores(name, feature_index, ids) for name in self.models]
        lengths = {len(values) for values in (*columns, ids) if values is not None}
        if not columns or len(lengths) > 1:
            raise InputError("Give at least one model, and one ID and one score for each sample.")
        table = Table.from_array(list(self.models), np.column_stack(columns))
        return replace(table, ids=None if ids is None else lambda: ids, directions=self.directions)

    def _align_ids(self, feature_index: Any) -> pl.Series | None:
        """Return `ids` as strings in the order of the features' rows, or None without `ids`.

        `feature_index` is the pandas index of `features`, or None if they have none.
        """
        if self.ids is None:
            return None
        ids = format_id_values(self.ids)
        if not is_pandas(self.ids) or feature_index is None:
            return ids
        row_indices = _find_rows("`ids`", self.ids.index, feature_index, None)
        if row_indices is None:
            return ids
        if (row_indices < 0).any():
            raise InputError("`ids` lacks some of the features' index. Give one for each.")
        return ids.gather(row_indices)

    def _compute_scores(self, name: str, feature_index: Any, ids: pl.Series | None) -> Floats:
        """Return the scores (rows,) of the model `name`, in the order of the features' rows."""
        model = self.models[name]
        methods = ("predict_proba", "decision_function", "predict")
        predict = next(filter(None, (getattr(model, method, None) for method in methods)), model)
        if not callable(predict):
            raise InputError(
                f"The model {name} cannot score. Give a fitted estimator or a callable."
            )
        output = predict(self.features)
        source_name = f"The output of the model {name}"
        row_indices = None
        if isinstance(output, Mapping):
            row_indices = _find_id_rows(source_name, format_id_values(output), ids)
            output = list(output.values())
        elif "id" in getattr(output, "columns", ()):
            row_indices = _find_id_rows(source_name, format_id_values(output["id"]), ids)
            output = output[[column for column in output.columns if column != "id"]]
        elif is_pandas(output):
            row_indices = _find_rows(source_name, output.index, feature_index, ids)
        scores = np.asarray(output, np.float64)
        if scores.ndim == 2 and scores.shape[1] in (1, 2):
            scores = scores[:, -1]
        if scores.ndim != 1:
            raise InputError(
                f"The model {name} is not for a yes/no outcome. Give one score per sample."
            )
        if row_indices is not None:
            scores = np.append(scores, np.nan)[row_indices]  # Index -1 selects the NaN.
        return 1 - scores if _is_first_class_positive(name, model, self.positive) else scores


def _find_rows(
    source_name: str, index: Any, feature_index: Any, ids: pl.Series | None
) -> Ints | None:
    """Return the position in the pandas `index` of each row of the features, or -1 if it is absent.

    `index` may hold values of `feature_index` or of `ids`. The result is None if the order is
    already right. `source_name` names the owner of `index` in error messages.
    """
    if feature_index is not None and index.equals(feature_index):
        return None
    is_feature_index = (
        feature_index is not None and index.is_unique and index.isin(feature_index).all()
    )
    if is_default_index(index):
        if is_feature_index and len(index) == len(feature_index):
            raise InputError(
                f"{source_name} is numbered from 0, while the features have those numbers in "
                "another order. Give it the features' index, or give an array in the features' "
                "order."
            )
        return None
    if is_feature_index and feature_index.is_unique and index.name in (None, feature_index.name):
        row_indices: Ints = index.get_indexer(feature_index)
        return row_indices
    return _find_id_rows(source_name, format_id_values(index), ids)


def _find_id_rows(source_name: str, keys: pl.Series, ids: pl.Series | None) -> Ints:
    """Return the position in `keys` of each of `ids`, or -1 where it is absent.

    Raises InputError, which names `source_name`, if `keys` repeat or are not all among `ids`.
    """
    if ids is None or keys.is_duplicated().any() or not keys.is_in(ids.implode()).all():
        raise InputError(
            f"{source_name} has an index or IDs that repeat, or that are neither the features' "
            "index nor their `ids`. Key it by one of those, or give an array in the features' "
            "order."
        )
    row_indices = pl.int_range(len(keys), eager=True)
    return ids.replace_strict(keys, row_indices, default=-1, return_dtype=pl.Int64).to_numpy()


def _is_first_class_positive(name: str, model: Any, positive: object) -> bool:
    """Return whether the classifier `model` has its positive class first in `classes_`.

    scikit-learn scores the class that sorts last, which would make "control" the positive class.
    Raises InputError, with the model's `name`, if neither `positive` nor the class names decide.
    """
    classes = np.asarray(getattr(model, "classes_", ())).tolist()
    if not classes or (positive is None and not any(isinstance(label, str) for label in classes)):
        return False
    if positive is not None and positive in classes:
        return bool(positive == classes[0])
    digits = [get_binary_digit(label) or label for label in classes]
    if positive is None and digits in (["0", "1"], ["1", "0"]):
        return bool(digits[0] == "1")
    raise InputError(f"The model {name} has the classes {classes}. Name the yes with `positive`.")
