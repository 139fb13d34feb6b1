"""The variables of multiclass.html."""

from dataclasses import replace
from typing import Any

from suel.arrays import Floats
from suel.multiclass.evaluation import MulticlassEvaluation
from suel.multiclass.model import ClassModel

# Limits on the confusion matrices that the page shows. At least one is always shown.
MAX_CONFUSION_MATRICES = 12
MAX_CONFUSION_CELLS = 10_000


def build_multiclass_context(
    model: ClassModel,
    scores: Floats | None,
    labels: Floats | None,
    evaluation: MulticlassEvaluation | None,
) -> dict[str, Any]:
    """Return the template variables for the summary and confusion matrices of `model`.

    With an `evaluation`, its performance replaces the model's. `scores` and `labels` are unused.
    """
    summary = model.build_summary()
    if evaluation:
        summary = replace(summary, performance=evaluation.methods["auto"])
    matrices_within_limit = max(MAX_CONFUSION_CELLS // len(model.classes) ** 2, 1)
    matrix_count = min(MAX_CONFUSION_MATRICES, matrices_within_limit)
    most_active = sorted(summary.ranking, key=lambda row: -row.answers)[:matrix_count]
    return {
        "headline": summary.headline,
        "performance_note": summary.performance_note,
        "performance": summary.performance,
        "class_priors": summary.class_priors,
        "ranking": summary.ranking,
        "confusion_predictors": [row.predictor for row in summary.ranking if row in most_active],
    }
