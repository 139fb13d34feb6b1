"""The summary of a multiclass model that the terminal, a notebook, --json and the report show."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from suel.display import DisplayTable
from suel.formatting import escape_control_characters, format_count, truncate_name
from suel.model.base import MAX_DISPLAYED_PREDICTORS
from suel.multiclass.supervision import MulticlassPerformance

UNLABELLED_FIT_NOTE = (
    "No held-out labels have judged this model. Agreement overstates accuracy where all predictors "
    "make the same mistakes. `suel suggest` picks rows to label."
)


class MulticlassRankingRow(NamedTuple):
    """One row of predictors.csv for a multiclass model. `answers` counts the answered rows."""

    predictor: str
    source: str
    group: int
    answers: int
    accuracy: float
    rank: int
    weight: float


@dataclass(frozen=True)
class MulticlassSummary:
    """The results of a multiclass fit. `ranking` lists predictors from the most accurate down."""

    method: str
    row_count: int
    class_priors: dict[str, float]
    ranking: list[MulticlassRankingRow]
    warnings: tuple[str, ...]
    performance: MulticlassPerformance | None

    @property
    def headline(self) -> str:
        """One line with the numbers of predictors, classes and rows, and the method."""
        predictors = format_count(len(self.ranking), "predictor")
        rows = format_count(self.row_count, "row")
        return f"{predictors} of {len(self.class_priors)} classes, on {rows} (method {self.method})"

    @property
    def performance_note(self) -> str:
        """A sentence that compares the accuracy with a majority vote's, or says it is unknown."""
        performance = self.performance
        if not performance:
            return UNLABELLED_FIT_NOTE
        low, high = performance.accuracy_interval
        return (
            f"By {format_count(performance.labels, 'label')}, the class is right for "
            f"{performance.accuracy:.1%} of rows (90% interval {low:.1%} to {high:.1%}), and a "
            f"plain vote for {performance.vote_accuracy:.1%}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable object that --json prints."""
        return {
            "method": self.method,
            "rows": self.row_count,
            "classes": self.class_priors,
            "predictors": [row._asdict() for row in self.ranking],
            "performance": self.performance and asdict(self.performance),
            "warnings": list(self.warnings),
        }

    def to_display_table(self, *, warnings: bool = True) -> DisplayTable:
        """Return the top of the ranking and the class priors, with the warnings if `warnings`."""
        rows = self.ranking[:MAX_DISPLAYED_PREDICTORS]
        columns = {
            "rank": [str(row.rank) for row in rows],
            "predictor": [truncate_name(row.predictor, 48) for row in rows],
            "source": [truncate_name(row.source, 24) for row in rows],
            "group": [str(row.group) for row in rows],
            "answers": [f"{row.answers:,}" for row in rows],
            "accuracy": [f"{row.accuracy:.2f}" for row in rows],
            "weight": [f"{row.weight:+z.3f}" for row in rows],
        }
        notes = []
        if omitted_count := len(self.ranking) - len(rows):
            notes.append(f"and {omitted_count:,} more")
        priors = ", ".join(
            f"{truncate_name(name, 24)} {prior:.0%}" for name, prior in self.class_priors.items()
        )
        notes += [f"Classes: {priors}.", self.performance_note]
        if warnings:
            notes += [f"Warning: {escape_control_characters(text)}" for text in self.warnings]
        nonempty_columns = {header: cells for header, cells in columns.items() if any(cells)}
        return DisplayTable(self.headline, nonempty_columns, notes)
