"""Evaluating the unsupervised multiclass model, the majority vote and each predictor on labels."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from suel.arrays import Ints
from suel.display import DisplayTable
from suel.errors import InputError
from suel.formatting import format_count, truncate_name
from suel.methods.options import FitOptions
from suel.multiclass.confusion import normalize_last_axis
from suel.multiclass.estimation import count_votes
from suel.multiclass.fitting import fit_multiclass_table
from suel.multiclass.model import ClassModel
from suel.multiclass.supervision import MulticlassPerformance, compute_correctness
from suel.tables.class_columns import to_sparse_answers
from suel.tables.table import Table

# A majority vote has no probabilities. Its log loss divides this many extra votes
# equally among the classes.
VOTE_PSEUDOCOUNT = 0.5


@dataclass(frozen=True)
class MulticlassEvaluation:
    """Metrics on the rows that have both a label and an answer. No fit used the labels.

    Attributes:
        row_count: Number of such rows.
        methods: Metrics of "auto" and the majority "vote", or of a single predictor "as given".
        models: The fitted model under "auto". Empty for a single predictor.
        predictors: Accuracy of each predictor on the labelled rows that it answers.
    """

    row_count: int
    methods: Mapping[str, MulticlassPerformance]
    models: Mapping[str, ClassModel]
    predictors: Mapping[str, float]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable object that --json prints."""
        methods = {name: asdict(metrics) for name, metrics in self.methods.items()}
        return {"rows": self.row_count, "methods": methods, "predictors": dict(self.predictors)}

    def to_csv_rows(self) -> list[dict[str, Any]]:
        """Return the rows of evaluation.csv: the methods, then the predictors by accuracy."""
        headers = "name", "kind", "accuracy", "log_loss", "accuracy_low", "accuracy_high"
        rows: list[tuple[Any, ...]] = [
            (name, "method", metrics.accuracy, metrics.log_loss, *metrics.accuracy_interval)
            for name, metrics in self.methods.items()
        ]
        ranked = sorted(self.predictors.items(), key=lambda item: -item[1])
        rows += [(name, "predictor", accuracy, None, None, None) for name, accuracy in ranked]
        return [dict(zip(headers, row, strict=True)) for row in rows]

    def to_display_table(self) -> DisplayTable:
        """Return a table of each method's metrics, with a note on the best predictor."""
        results = self.methods.values()
        intervals = [metrics.accuracy_interval for metrics in results]
        columns = {
            "method": list(self.methods),
            "accuracy": [f"{metrics.accuracy:.3f}" for metrics in results],
            "90% interval": [f"{low:.3f} to {high:.3f}" for low, high in intervals],
            "log loss": [f"{metrics.log_loss:.3f}" for metrics in results],
        }
        notes = []
        if self.models:
            best_predictor = max(self.predictors, key=self.predictors.__getitem__)
            notes.append(
                f"In hindsight the best predictor is {truncate_name(best_predictor, 48)}, at "
                f"{self.predictors[best_predictor]:.3f} on the rows that it answers."
            )
        return DisplayTable(format_count(self.row_count, "labelled row"), columns, notes)


def evaluate_multiclass(table: Table, options: FitOptions) -> MulticlassEvaluation:
    """Fit the multiclass `table` without its labels, and evaluate the result on them.

    Raise InputError if no labelled row has an answer.
    """
    assert table.labels is not None
    class_count = len(table.classes)
    is_labelled = ~np.isnan(table.labels)
    answers = to_sparse_answers(table, is_labelled)
    answered_rows = np.flatnonzero(answers.sum(1))
    if not len(answered_rows):
        raise InputError("No labelled row has an answer. Check the labels' IDs.")
    answers = answers[answered_rows]
    labels = table.labels[is_labelled][answered_rows].astype(np.int64)
    votes = count_votes(answers, class_count)
    models = {}
    probabilities_by_method = {"as given": votes}
    if len(table.predictor_names) > 1:
        model = fit_multiclass_table(replace(table, labels=None), options)
        models["auto"] = model
        scores = answers @ model.stack_coefficients(table.predictor_names) + model.intercepts
        probabilities_by_method = {
            "auto": model.chances(scores),
            "vote": normalize_last_axis(votes + VOTE_PSEUDOCOUNT / class_count),
        }
    row_weights = np.ones(len(labels))
    methods = {
        name: MulticlassPerformance.from_predictions(probabilities, votes, labels, row_weights)
        for name, probabilities in probabilities_by_method.items()
    }
    accuracies = _compute_predictor_accuracies(answers, labels, table.predictor_names)
    return MulticlassEvaluation(len(labels), methods, models, accuracies)


def _compute_predictor_accuracies(
    answers: Any, labels: Ints, names: tuple[str, ...]
) -> dict[str, float]:
    """Return the accuracy of each predictor in `names` that answers at least one row.

    `answers` is a sparse (N, M × K) matrix, and `labels` has the (N,) true class indices.
    """
    class_count = answers.shape[1] // len(names)
    columns = answers.tocsc()
    accuracies = {}
    for index, name in enumerate(names):
        block = columns[:, index * class_count : (index + 1) * class_count].toarray()
        has_answer = block.any(1)
        if has_answer.any():
            correctness = compute_correctness(block[has_answer], labels[has_answer])
            accuracies[name] = float(correctness.mean())
    return accuracies
