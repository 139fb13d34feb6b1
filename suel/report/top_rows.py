"""The rows that the report lists first, and the predictors that contribute most to each."""

from dataclasses import dataclass

import numpy as np
lazy import polars as pl

from suel.arrays import Floats, Ints
from suel.model.base import EnsembleModel
from suel.tables.table import Table

TOP_ROW_COUNT = 15
MAX_CONTRIBUTORS = 3


@dataclass(frozen=True)
class TopRow:
    """One row of the report's table of rows.

    Attributes:
        id: The row's ID, or its index if the table has no IDs.
        value: The formatted score, or the predicted class.
        probability: Probability of the positive or the predicted class, if there is one.
        label: Name of the row's known label, or "".
        contributors: (predictor, contribution) pairs, largest first. A contribution is to the
            score, or to the log-odds of the predicted class.
    """

    id: str
    value: str
    probability: float | None
    label: str
    contributors: list[tuple[str, float]]


def select_top_rows(
    model: EnsembleModel,
    scores: Floats,
    ids: pl.Series | None,
    labels: Floats | None,
    table: Table | None,
) -> list[TopRow]:
    """Return up to TOP_ROW_COUNT rows to review: the highest scores, or the least certain classes.

    Args:
        model: The model that gave `scores`.
        scores: Scores of all N rows. N must be positive.
        ids: (N,) row IDs.
        labels: (N,) label codes, with NaN for an unlabelled row.
        table: The scored table. Without it, the rows have no contributors.
    """
    sort_keys, probabilities = model.compute_review_order(scores)
    candidates = np.argpartition(sort_keys, min(TOP_ROW_COUNT, len(sort_keys)) - 1)[:TOP_ROW_COUNT]
    scored = [index for index in candidates if not np.isnan(sort_keys[index])]
    row_indices = np.array(sorted(scored, key=lambda index: (sort_keys[index], index)), int)
    values = model.format_predictions(scores[row_indices])
    if table and len(row_indices):
        contributors = _find_top_contributors(model, table, row_indices, scores)
    else:
        contributors = [[] for _ in row_indices]

    def format_label(index: int) -> str:
        """Return the name of the label of row `index`, or "" if it has none."""
        if labels is None or np.isnan(labels[index]):
            return ""
        return model.label_names[int(labels[index])]

    return [
        TopRow(
            id=str(index if ids is None else ids[index]),
            value=value,
            probability=None if np.isnan(probabilities[index]) else float(probabilities[index]),
            label=format_label(index),
            contributors=pairs,
        )
        for index, value, pairs in zip(row_indices.tolist(), values, contributors, strict=True)
    ]


def _find_top_contributors(
    model: EnsembleModel, table: Table, row_indices: Ints, scores: Floats
) -> list[list[tuple[str, float]]]:
    """Return the largest positive (predictor, contribution) pairs of each row in `row_indices`.

    Only the predictors in `table` count, which after a study are this site's own.
    """
    names, contributions = model.compute_contributions(table, row_indices, scores)
    top_indices = np.argsort(-contributions, axis=1, kind="stable")[:, :MAX_CONTRIBUTORS]
    return [
        [(names[index], float(row[index])) for index in indices if row[index] > 0]
        for row, indices in zip(contributions, top_indices, strict=True)
    ]
