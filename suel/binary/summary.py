"""The summary of a binary model that the terminal, a notebook, --json and the report show."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from suel.display import DisplayTable
from suel.formatting import escape_control_characters, format_count, truncate_name
from suel.model.base import MAX_DISPLAYED_PREDICTORS
from suel.uncertainty.diagnostics import Diagnostics
from suel.uncertainty.performance import PerformanceEstimate
from suel.uncertainty.verdict import LOCAL_LABEL_ADVICE, STUDY_LABEL_ADVICE, Verdict, build_verdict

UNLABELLED_FIT_NOTE = (
    "Without labels, reliability is agreement with the consensus. It usually overstates the "
    "correlation with the outcome."
)
DIRECTION_LABELS = {1: "higher", -1: "lower", 0: "none"}

_SUEL_FULL_NAME = "structured unsupervised ensemble learning (SUEL)"
_METHOD_DESCRIPTIONS = {
    "auto": "its default method, which allows for groups of predictors that err together",
    "mf": f"the matrix factorisation of {_SUEL_FULL_NAME}",
    "cqo": f"the constrained quadratic optimisation of {_SUEL_FULL_NAME}",
    "eigen": "the leading eigenvector of their correlations",
    "spectral": "a spectral estimate of each one's sensitivity and specificity",
    "average": "equal weights",
}


def get_method_description(method: str) -> str:
    """Return the noun phrase that describes the fitting `method` in a paper."""
    return _METHOD_DESCRIPTIONS.get(method, f"the method {method}")


class BinaryRankingRow(NamedTuple):
    """One row of predictors.csv for a binary model.

    `reliability` is an absolute value. `direction` is its sign, or 0 for an uninformative
    predictor.
    """

    predictor: str
    source: str
    group: int
    direction: int
    reliability: float
    rank: int
    weight: float


@dataclass(frozen=True)
class BinarySummary:
    """The results of a binary fit. `ranking` lists the predictors from the most reliable down."""

    method: str
    row_count: int
    ranking: list[BinaryRankingRow]
    diagnostics: Diagnostics
    warnings: tuple[str, ...]
    performance: PerformanceEstimate | None
    is_from_study: bool

    @property
    def group_count(self) -> int:
        """The number of latent groups."""
        return len({row.group for row in self.ranking})

    @property
    def headline(self) -> str:
        """One line with the numbers of predictors, groups and rows, and the method."""
        predictors = format_count(len(self.ranking), "predictor")
        groups = format_count(self.group_count, "group")
        rows = format_count(self.row_count, "row")
        return f"{predictors} in {groups}, on {rows} (method {self.method})"

    @property
    def verdict(self) -> Verdict:
        """The graded assessment of the fit, with its findings and the recommended next step."""
        best_predictor = self.ranking[0].predictor
        label_advice = STUDY_LABEL_ADVICE if self.is_from_study else LOCAL_LABEL_ADVICE
        return build_verdict(
            self.diagnostics, best_predictor, self.group_count, self.performance, label_advice
        )

    def get_reliability_interval(self, row: BinaryRankingRow) -> tuple[float, float]:
        """Return the 90% interval of `row.reliability`, negated if its direction is negative."""
        low, high = self.diagnostics.reliability_interval[row.predictor]
        return (-high, -low) if row.direction < 0 and row.reliability else (low, high)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable object that --json prints."""
        return {
            "method": self.method,
            "rows": self.row_count,
            "predictors": [row._asdict() for row in self.ranking],
            "verdict": self.verdict.grade,
            "diagnostics": asdict(self.diagnostics),
            "performance": self.performance and asdict(self.performance),
            "warnings": list(self.warnings),
        }

    def to_display_table(self, *, warnings: bool = True) -> DisplayTable:
        """Return the top of the ranking and the verdict, with the warnings if `warnings`."""
        rows = self.ranking[:MAX_DISPLAYED_PREDICTORS]
        intervals = map(self.get_reliability_interval, rows)
        columns = {
            "rank": [str(row.rank) for row in rows],
            "predictor": [truncate_name(row.predictor, 48) for row in rows],
            "source": [truncate_name(row.source, 24) for row in rows],
            "group": [str(row.group) for row in rows],
            "yes if": [DIRECTION_LABELS[row.direction] for row in rows],
            "reliability": [f"{row.reliability:.2f}" for row in rows],
            "90% interval": [f"{low:z.2f} to {high:z.2f}" for low, high in intervals],
            "weight": [f"{row.weight:+z.3f}" for row in rows],
        }
        notes = []
        if omitted_count := len(self.ranking) - len(rows):
            notes.append(f"and {omitted_count:,} more")
        if not self.diagnostics.labels:
            notes.append(UNLABELLED_FIT_NOTE)
        verdict = self.verdict
        reasons = [finding.text for finding in verdict.findings[:1] if finding.grade == "poor"]
        notes.append(" ".join([verdict.headline, *reasons, verdict.next_step]))
        if warnings:
            notes += [f"Warning: {escape_control_characters(text)}" for text in self.warnings]
        nonempty_columns = {header: cells for header, cells in columns.items() if any(cells)}
        return DisplayTable(self.headline, nonempty_columns, notes)
