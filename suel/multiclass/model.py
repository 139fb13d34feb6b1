"""The fitted multiclass model: each answer adds a coefficient to each class's log-odds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self, override

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from suel.arrays import Floats, Ints
from suel.formatting import format_count, format_names
from suel.inputs import to_class_table
from suel.model.base import EnsembleModel
from suel.model.schema import FORMAT_VERSION, NOT_STORED, FloatMatrix
from suel.model.study import PrivacyGuarantee, StudyRecord
from suel.multiclass.confusion import compute_softmax
from suel.multiclass.summary import MulticlassRankingRow, MulticlassSummary
from suel.multiclass.supervision import MulticlassPerformance, sample_uncertain_rows
from suel.tables.class_columns import Classes, build_class_column_names, to_sparse_answers
from suel.tables.table import Table
from suel.transforms.transform import Transform

# The largest difference between two fits of the same totals, as a fraction of the largest
# coefficient. Processors round differently, which can also stop EM one step earlier.
COEFFICIENT_TOLERANCE = 1e-2

# The keys of model.json in file order.
_JSON_KEYS = (
    *("method", "rows", "classes", "shares", "coefficients", "intercepts", "accuracy"),
    *("confusion", "answered", "groups", "sources", "correlation", "performance", "warnings"),
    *("reading", "study", "privacy", "version", "origin"),
)
# Headers of scores.csv. The column of a class with one of these names gets a prefix.
_RESERVED_HEADERS = ("id", "class", "probability", "matched")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassModel(EnsembleModel):
    """A multiclass model: a linear classifier over the answers of M predictors, for K classes.

    `EnsembleModel` describes the other fields.

    Attributes:
        classes: The K class names.
        shares: (K,) class priors: the estimated fraction of the rows in each class.
        coefficients: For each predictor, the (answer, class) matrix of what each answer adds to
            each class's log-odds.
        intercepts: (K,) log-odds of each class before any answer.
        accuracy: Probability that each predictor is correct when it answers. For a predictor that
            gives probabilities, the mean probability of the true class.
        confusion: For each predictor, the (class, answer) matrix of P(answer | class).
        answered: Number of rows that each predictor answers.
        correlation: (M, M) correlation of the answers, which a study's joint scores need. Empty
            after a row-wise fit of a crowd.
        performance: Cross-validated metrics, if there were enough labels.
        labelled: Indices of the rows that had labels, which `suggest` skips. Never saved.
    """

    classes: Classes
    shares: Sequence[float]
    coefficients: Mapping[str, FloatMatrix]
    intercepts: Sequence[float]
    accuracy: Mapping[str, float]
    confusion: Mapping[str, FloatMatrix]
    answered: Mapping[str, int]
    performance: MulticlassPerformance | None = None
    labelled: Annotated[Ints | None, NOT_STORED] = None
    warnings: tuple[str, ...] = ()
    reading: Mapping[str, Sequence[str]] = field(default_factory=dict)
    study: StudyRecord | None = None
    privacy: PrivacyGuarantee | None = None

    transform: ClassVar[None] = None
    report_template: ClassVar[str] = "multiclass.html"

    def __post_init__(self) -> None:
        """Raise ValueError unless all fields describe the same predictors and classes."""
        class_count = len(self.classes)
        per_predictor_fields = (self.accuracy, self.confusion, self.answered, self.groups)
        matrices = (*self.coefficients.values(), *self.confusion.values())
        if not (
            all(self.coefficients.keys() == by_name.keys() for by_name in per_predictor_fields)
            and {matrix.shape for matrix in matrices} == {(class_count, class_count)}
            and len(self.shares) == len(self.intercepts) == class_count > 1
        ):
            raise ValueError("its parts do not cover the same predictors and classes")

    @property
    @override
    def weights(self) -> dict[str, float]:
        """For each predictor, the mean log-odds that an answer adds to its class over another."""
        coefficients = np.array(list(self.coefficients.values()))
        class_count = len(self.classes)
        margins = class_count * coefficients.trace(0, 1, 2) - coefficients.sum((1, 2))
        weights = margins / (class_count * (class_count - 1))
        return dict(zip(self.coefficients, weights.tolist(), strict=True))

    # Scoring

    @override
    def score(self, table: object, *, allow_drift: bool = False) -> Floats:
        """Return the (N, K) log-odds, up to a constant, of the rows of `table`.

        With two classes, return the (N,) log-odds of the second. A row with no answer gets NaN.
        `allow_drift` has no effect.
        """
        return np.concatenate(list(self.score_batches(table)))

    @override
    def score_batches(self, table: object, *, allow_drift: bool = False) -> Iterator[Floats]:
        """Return the result of `score` in consecutive blocks, for tables larger than memory."""
        answers = self.read_table(table)
        coefficients = self.stack_coefficients(answers.predictor_names)
        score_block = partial(_compute_log_odds, coefficients, np.array(self.intercepts))
        if answers.sparse_matrix is None:
            return map(self.reduce_two_class_scores, answers.iter_mapped_blocks(score_block))
        return map(self.reduce_two_class_scores, [score_block(answers.sparse_matrix)])

    @override
    def check(self, table: object, *, allow_drift: bool = False) -> tuple[str, ...]:
        """Return a warning if `table` has predictors that the model does not know.

        They are not an error, because the workers of a crowd change. `allow_drift` has no effect.
        """
        names = self.read_table(table).predictor_names
        if unknown_names := [name for name in names if name not in self.coefficients]:
            listed = format_names(unknown_names)
            return (f"The model does not know {listed}, so their answers add nothing.",)
        return ()

    @override
    def probability(self, table: object) -> Floats:
        """Return the (N, K) class probabilities of `table`, with NaN for a row with no answer."""
        return self.chances(self.score(table))

    @override
    def predict(self, table: object) -> NDArray[Any]:
        """Return the most probable class of each row of `table`, or None if it has no answer."""
        return self.likeliest(self.score(table))

    @override
    def chances(self, scores: Floats) -> Floats:
        """Convert the output of `score` to (N, K) class probabilities."""
        if scores.ndim != 2:
            scores = np.column_stack([0 * scores, scores])
        return compute_softmax(scores)

    @override
    def likeliest(self, scores: Floats) -> NDArray[Any]:
        """Convert the output of `score` to (N,) class names, with None where it is NaN."""
        class_indices = scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(np.intp)
        is_missing = np.isnan(scores if scores.ndim == 1 else scores[:, 0])
        names = np.array([*self.classes, None]) if is_missing.any() else np.array(self.classes)
        predictions: NDArray[Any] = names[np.where(is_missing, -1, class_indices)]
        return predictions

    @override
    def suggest(self, table: object, n: int = 25) -> Ints:
        """Return the indices of `n` unlabelled rows of `table`, sampled in favour of uncertain."""
        labelled_indices = np.empty(0, np.int64) if self.labelled is None else self.labelled
        iter_confidences = partial(self.iter_confidences, self.read_table(table))
        return sample_uncertain_rows(iter_confidences, labelled_indices, n)

    @property
    @override
    def score_shape(self) -> tuple[int, ...]:
        """(K,) for more than two classes. With two, each row's score is a scalar."""
        return (len(self.classes),) if len(self.classes) > 2 else ()

    @override
    def check_standalone(self) -> None:
        """Do nothing: answers need no transform, so every site's model can score a table."""

    def read_table(self, source: object) -> Table:
        """Read a path, array, frame or Table with the model's classes and read options."""
        return to_class_table(source, self.classes, tuple(self.coefficients), self.reading)

    def iter_confidences(self, table: object) -> Iterator[Floats]:
        """Return the probability of each row's most probable class, in consecutive blocks."""
        return (self.chances(scores).max(1) for scores in self.score_batches(table))

    def stack_coefficients(self, predictors: Sequence[str]) -> Floats:
        """Return the coefficients of P `predictors` as a (P × K, K) matrix, with 0 if unknown."""
        zeros = np.zeros((len(self.classes), len(self.classes)))
        matrices = [self.coefficients.get(name, zeros) for name in predictors]
        # The empty first block keeps the shape valid when there are no predictors.
        return np.vstack([zeros[:0], *matrices])

    def reduce_two_class_scores(self, scores: Floats) -> Floats:
        """Return (N, K) `scores` unchanged, or if K is 2, the second column minus the first."""
        return scores[:, 1] - scores[:, 0] if len(self.classes) == 2 else scores

    @override
    def build_score_columns(
        self, scores: Floats, *, include_rank: bool = False, table: Table | None = None
    ) -> dict[str, Any]:
        """Return the columns of scores.csv for `scores`, by header.

        They are the predicted "class", its "probability", and the probability of each class.
        `include_rank` and `table` have no effect.
        """
        probabilities = self.chances(scores)
        is_missing = pl.Series(probabilities[:, 0]).is_nan()
        class_indices = pl.Series(probabilities.argmax(1)).set(is_missing, None)
        headers = [
            f"class {name}" if name in _RESERVED_HEADERS else name for name in self.label_names
        ]
        return {
            "class": pl.Series(self.label_names).gather(class_indices),
            "probability": probabilities.max(1),
            **dict(zip(headers, probabilities.T, strict=True)),
        }

    # Federated studies

    @property
    @override
    def bias_terms(self) -> list[float]:
        """The `intercepts`, in class order."""
        return list(self.intercepts)

    @override
    def _adopt_coefficients(self, other: Self) -> Self | None:
        """Return a copy with the coefficients and intercepts of `other`, or None if they differ."""
        if self.classes != other.classes:
            return None
        names = list(self.coefficients)
        parameters = np.vstack([self.stack_coefficients(names), self.intercepts])
        other_parameters = np.vstack([other.stack_coefficients(names), other.intercepts])
        max_difference = np.abs(parameters - other_parameters).max()
        if max_difference <= COEFFICIENT_TOLERANCE * np.abs(parameters).max():
            return replace(self, coefficients=other.coefficients, intercepts=other.intercepts)
        return None

    @override
    def accept_unverified(self) -> None:
        """Return None: a site can always repeat a multiclass fit from the opened totals."""
        return

    @override
    def with_site_transform(
        self, transform: Transform | None, table: Table | None, columns: Mapping[str, str]
    ) -> Self:
        """Return the model unchanged, because answers have no transform or ranges."""
        return self

    @override
    def transform_site_table(self, table: Table) -> Table:
        """Return a site's `table` with its columns renamed to the study's predictor names."""
        assert self.study
        return replace(table, names=build_class_column_names(self.study.columns, self.classes))

    @override
    def check_site_table(
        self, table: Table, columns: Mapping[str, str], *, allow_drift: bool
    ) -> tuple[str, ...]:
        """Return no warnings, because answers have no drift check."""
        return ()

    @override
    def score_site_rows(
        self, table: Table, row_count: int, *, allow_drift: bool
    ) -> tuple[Self, Floats]:
        """Return the unchanged model and `score(table)`. A missing predictor adds nothing."""
        return self, self.score(table)

    # scikit-learn

    @property
    @override
    def feature_count(self) -> int:
        """The number of classes."""
        return len(self.classes)

    @override
    def to_features(self, scores: Floats) -> Floats:
        """Convert `scores` to (N, K) probabilities, with the class priors in place of NaN."""
        probabilities = self.chances(scores)
        return np.where(np.isnan(probabilities), self.shares, probabilities)

    @override
    def build_estimator_attributes(self, column_indices: Sequence[int]) -> dict[str, NDArray[Any]]:
        """Return `classes_`, and `weights_` and `reliability_` (the accuracy) per predictor."""
        return {
            "classes_": np.array(self.classes),
            "weights_": np.array(list(self.weights.values())),
            "reliability_": np.array(list(self.accuracy.values())),
        }

    # Summaries and the report

    @override
    def ranking(self) -> list[MulticlassRankingRow]:
        """Return the rows of predictors.csv, by decreasing accuracy."""
        names = sorted(self.accuracy, key=lambda name: (-round(self.accuracy[name], 9), name))
        weights = self.weights
        return [
            MulticlassRankingRow(
                predictor=name,
                source=self.sources.get(name, ""),
                group=self.groups[name],
                answers=self.answered[name],
                accuracy=self.accuracy[name],
                rank=rank,
                weight=weights[name],
            )
            for rank, name in enumerate(names, 1)
        ]

    @override
    def build_summary(self) -> MulticlassSummary:
        """Return the ranking, class priors and performance of the fit, for display."""
        return MulticlassSummary(
            method=self.method,
            row_count=self.rows,
            class_priors=dict(zip(self.label_names, self.shares, strict=True)),
            ranking=self.ranking(),
            warnings=self.warnings,
            performance=self.performance,
        )

    @property
    @override
    def label_count(self) -> int:
        """The number of labels behind `performance`, or 0 if there is none."""
        return self.performance.labels if self.performance else 0

    @property
    @override
    def label_names(self) -> list[str]:
        """The class names as strings."""
        return list(map(str, self.classes))

    @property
    @override
    def diagnostic_warnings(self) -> tuple[str, ...]:
        """Empty, because a multiclass model has no diagnostics."""
        return ()

    @override
    def describe_fit(self) -> str:
        """Return a sentence that gives the table's size, the class count and suel's version."""
        return (
            f"The answers of {format_count(len(self.coefficients), 'predictor')} on "
            f"{format_count(self.rows, 'row')} were combined into {len(self.classes)} classes "
            f"with suel {self.version}, from a confusion matrix estimated for each predictor."
        )

    @override
    def describe_performance(self) -> str | None:
        """Return a sentence that gives the accuracy and its interval, or None without labels."""
        if not self.performance:
            return None
        low, high = self.performance.accuracy_interval
        return (
            f"The cross-validated accuracy was {self.performance.accuracy:.3f} "
            f"(90% interval {low:.3f} to {high:.3f})."
        )

    @override
    def compute_review_order(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return each row's highest class probability, as both its sort key and its probability.

        The least certain rows therefore come first.
        """
        confidences = self.chances(scores).max(1)
        return confidences, confidences

    @override
    def format_predictions(self, scores: Floats) -> list[str]:
        """Return the name of the most probable class for each row of `scores`."""
        return list(map(str, self.likeliest(scores)))

    @override
    def compute_contributions(
        self, table: Table, row_indices: Ints, scores: Floats
    ) -> tuple[list[str], Floats]:
        """Return the P predictors in `table`, and the log-odds each adds to the predicted class.

        The array has shape (len(row_indices), P). `scores` covers all rows of `table`.
        """
        row_mask = np.zeros(len(scores), bool)
        row_mask[row_indices] = True
        # The mask selects rows in table order, so restore the order of `row_indices`.
        answers = to_sparse_answers(table, row_mask).toarray()[row_indices.argsort().argsort()]
        predictor_by_column = self._map_columns_to_predictors()
        names = [predictor_by_column.get(name, name) for name in table.predictor_names]
        predicted_classes = self.chances(scores[row_indices]).argmax(1)
        coefficients = self.stack_coefficients(names).T[predicted_classes]
        return names, (answers * coefficients).reshape(len(row_indices), len(names), -1).sum(2)

    # Serialization

    @override
    def to_json(self) -> str:
        """Return the contents of model.json."""
        fields = {"format": FORMAT_VERSION, **self._collect_json_fields(_JSON_KEYS)}
        return json.dumps(fields, allow_nan=False, default=np.ndarray.tolist)


def _compute_log_odds(coefficients: Floats, intercepts: Floats, answers: Any) -> Floats:
    """Return the (N, K) scores `answers @ coefficients + intercepts`, or NaN for an empty row.

    `answers` is a dense or sparse (N, M × K) matrix.
    """
    # An extra column of ones counts each row's answers in the same product.
    products = answers @ np.column_stack([coefficients, np.ones(len(coefficients))])
    scores: Floats = products[:, :-1] + intercepts
    scores[products[:, -1] == 0] = np.nan
    return scores
