"""suel as a scikit-learn transformer."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from suel import api
from suel.arrays import Floats
from suel.constants import Clustering, Method, TransformKind
from suel.inputs import to_class_table
from suel.io import read
from suel.tables.class_columns import parse_classes
from suel.tables.indexes import is_pandas
from suel.tables.table import Table

# `suel.fit` rejects a table with fewer predictors.
_MIN_COLUMN_COUNT = 3


def _is_multiclass(estimator: SUEL) -> bool:
    """Return whether `estimator` was given classes, or detected them when it was fitted."""
    return estimator.classes is not None or hasattr(estimator, "classes_")


class SUEL(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Combine predictors' scores into one, without labels.

    Every column of X is a predictor, and NaN is a missing score. The parameters are those of
    `suel.fit`, except that its `transform` is called `scaling`. Predictors take a frame's column
    names, or else x0, x1 and so on. With `classes`, X holds votes, or probabilities in columns
    named predictor:class. `missing` is as for `suel.read`.

    Attributes
    ----------
    model_ : the fitted `suel.Model`, or with classes a `suel.ClassModel`
    classes_ : only with classes. `reliability_` then holds each predictor's accuracy.
    weights_, reliability_, groups_ : arrays of shape (n_features,)
    """

    n_features_in_: int
    classes_: NDArray[Any]
    weights_: Floats
    reliability_: Floats

    def __init__(
        self,
        method: Method = "auto",
        *,
        classes: Sequence[str | int] | None = None,
        missing: str | float | Sequence[str | float] | None = None,
        directions: Mapping[str, int] | None = None,
        sources: Mapping[str, str] | None = None,
        groups: Mapping[str, str | int] | int | None = None,
        prevalence: float | None = None,
        scaling: TransformKind = "standard",
        clustering: Clustering = "hierarchical",
    ) -> None:
        """Store the parameters unchanged. As scikit-learn requires, `fit` validates them."""
        self.method = method
        self.classes = classes
        self.missing = missing
        self.directions = directions
        self.sources = sources
        self.groups = groups
        self.prevalence = prevalence
        self.scaling = scaling
        self.clustering = clustering

    def fit(self, X: Any, y: Any = None, *, labels: Any = None) -> Self:
        """Fit the weights to X, and return the estimator. `labels` has 1, 0 or NaN for each row.

        `y` is ignored, so that the labels of a Pipeline or of cross-validation cannot leak in.
        """
        table = self._build_table(X, reset=True)
        options = self.get_params()
        del options["classes"], options["missing"]
        transform = options.pop("scaling")
        self.model_ = api.fit(table, labels=labels, transform=transform, **options)
        for warning in self.model_.warnings:
            warnings.warn(warning, stacklevel=2)
        self._n_features_out = self.model_.feature_count
        self.groups_ = np.array(list(self.model_.groups.values()))[: self.n_features_in_]
        column_indices = _pad_column_indices(self.n_features_in_)
        for name, value in self.model_.build_estimator_attributes(column_indices).items():
            setattr(self, name, value)
        return self

    def decision_function(self, X: Any) -> Floats:
        """Return (n_samples,) scores, higher for the positive class, with NaN for an empty row.

        With more than two classes, the shape is (n_samples, n_classes).
        """
        check_is_fitted(self)
        table = self._build_table(X, reset=False)
        return self.model_.score(table)

    def transform(self, X: Any) -> Floats:
        """Return the scores as one column, or the class probabilities. Empty rows get the mean."""
        scores = self.decision_function(X)
        return self.model_.to_features(scores)

    @available_if(_is_multiclass)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Floats:
        """Return (n_samples, n_classes) probabilities, with the class priors for an empty row."""
        return self.transform(X)

    @available_if(_is_multiclass)  # type: ignore[untyped-decorator]
    def predict(self, X: Any) -> Any:
        """Return each row's most likely class, or None for a row that no predictor answers."""
        scores = self.decision_function(X)
        return self.model_.likeliest(scores)

    def _build_table(self, X: Any, *, reset: bool) -> Table:
        """Validate X and return it as a Table. `reset` records its columns, as in a fit."""
        if self.classes is not None:
            return self._build_class_table(X, self.classes, reset=reset)
        return self._build_score_table(X, reset=reset)

    def _build_class_table(self, X: Any, classes: Sequence[str | int], *, reset: bool) -> Table:
        """Return the votes or probabilities in X as a Table of `classes`."""
        validate_data(self, X, reset=reset, skip_check_array=True)
        fitted_names = None if reset else tuple(self.model_.weights)
        if self.missing is None:
            return to_class_table(X, parse_classes(classes), fitted_names)
        source = X
        if isinstance(X, np.ndarray):
            source = dict(zip(_generate_column_names(X), X.T, strict=True))
        return read(source, classes=classes, missing=self.missing, names=fitted_names)

    def _build_score_table(self, X: Any, *, reset: bool) -> Table:
        """Return the scores in X as a Table, padded with copies to at least three columns."""
        values = validate_data(
            self,
            X,
            reset=reset,
            dtype=np.float64,
            ensure_all_finite="allow-nan",
            ensure_min_samples=2 if reset else 1,
        )
        column_count = values.shape[1]
        names = list(getattr(self, "feature_names_in_", _generate_column_names(values)))
        if column_count < _MIN_COLUMN_COUNT:
            column_indices = _pad_column_indices(column_count)
            for copy_number, index in enumerate(column_indices[column_count:], 1):
                names.append(f"{names[index]} (copy {copy_number})")
            values = values[:, column_indices]
        table = Table.from_array(names, values)
        if self.missing is not None:
            table = read(table, missing=self.missing)
        pandas_index = X.index if is_pandas(X) else None
        return replace(table, provenance=replace(table.provenance, pandas_index=pandas_index))

    def __sklearn_tags__(self) -> Any:
        """Return scikit-learn's estimator tags, with NaN allowed in the input."""
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _generate_column_names(values: Floats) -> list[str]:
    """Return the default names x0, x1, ... for the columns of the matrix `values`."""
    return [f"x{index}" for index in range(values.shape[1])]


def _pad_column_indices(column_count: int) -> list[int]:
    """Return the indices 0 to `column_count` - 1, repeated cyclically to a length of at least 3.

    scikit-learn expects any number of columns to work. With duplicated columns, the fit falls
    back to equal weights with a warning.
    """
    return [index % column_count for index in range(max(column_count, _MIN_COLUMN_COUNT))]
