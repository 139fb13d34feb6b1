"""Rendering report.html, and the template variables that every report has."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
lazy import polars as pl

from suel.arrays import Floats
from suel.evaluation import BinaryEvaluation
from suel.formatting import escape_control_characters, format_count
from suel.model.base import EnsembleModel
from suel.multiclass.evaluation import MulticlassEvaluation
from suel.report.binary_context import build_binary_context
from suel.report.methods_section import format_methods_paragraph
from suel.report.multiclass_context import build_multiclass_context
from suel.report.top_rows import select_top_rows
from suel.tables.table import Table

# For each template, the function of (model, scores, labels, evaluation) that gives its variables.
_CONTEXT_BUILDERS: dict[str, Callable[..., dict[str, Any]]] = {
    "binary.html": build_binary_context,
    "multiclass.html": build_multiclass_context,
}


def render(
    model: EnsembleModel,
    *,
    scores: Floats | None = None,
    ids: pl.Series | None = None,
    labels: Floats | None = None,
    table: Table | None = None,
    evaluation: BinaryEvaluation | MulticlassEvaluation | None = None,
) -> str:
    """Return the HTML report of `model`. Each optional argument adds content.

    Args:
        model: The fitted model.
        scores: Output of `model.score`, for the top rows and the histogram.
        ids: ID of each scored row. Defaults to the IDs of `table`.
        labels: Label code of each scored row, or NaN.
        table: The scored table, for its warnings, excluded columns and per-row contributions.
        evaluation: Result of `evaluate`, to compare the methods.
    """
    study = model.study
    if ids is None and table and table.ids:
        ids = table.ids()
    top_rows = []
    if scores is not None and len(scores):
        top_rows = select_top_rows(model, scores, ids, labels, table)
    batch_row_count = len(scores) if scores is not None and study and study.is_scoring_run else None
    script = (files(__package__) / "page.js").read_text("utf-8")
    template = _create_environment().get_template(model.report_template)
    return template.render(
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        model=model,
        evaluation=evaluation,
        top_rows=top_rows,
        batch_row_count=batch_row_count,
        source_weight_fractions=_compute_source_weight_fractions(model),
        methods_paragraph=format_methods_paragraph(model),
        input_warnings=_collect_input_warnings(model, table),
        excluded_columns=_group_excluded_columns(table),
        terms=list(_format_terms(study.terms if study else {})),
        **_CONTEXT_BUILDERS[model.report_template](model, scores, labels, evaluation),
    )


def _create_environment() -> Environment:
    """Return a Jinja environment that escapes HTML and control characters in every value."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # The exact type test leaves Markup, a subclass of str, marked as safe.
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.filters["format_count"] = format_count
    return environment


def _collect_input_warnings(model: EnsembleModel, table: Table | None) -> list[str]:
    """Return the distinct warnings of `table` and `model`, except those the verdict states."""
    warnings = dict.fromkeys([*(table.warnings if table else ()), *model.warnings])
    return [warning for warning in warnings if warning not in model.diagnostic_warnings]


def _group_excluded_columns(table: Table | None) -> dict[str, list[str]]:
    """Return the names of the columns that the reader excluded from `table`, by reason."""
    names_by_reason = defaultdict(list)
    if table:
        for name, reason in table.set_aside.items():
            names_by_reason[reason].append(name)
    return names_by_reason


def _compute_source_weight_fractions(model: EnsembleModel) -> dict[str, float]:
    """Return each source's fraction of the total absolute weight of `model`."""
    weights = model.weights
    total_weight = sum(map(abs, weights.values())) or 1
    fractions = defaultdict[str, float](float)
    for name, source in model.sources.items():
        fractions[source] += abs(weights[name]) / total_weight
    return fractions


def _format_terms(terms: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield (`prefix` + name, value as text) for each of a study's `terms` that is set.

    The nested limits are flattened to "limits.<name>", as in a terms file.
    """
    for name, value in terms.items():
        if name == "limits":
            yield from _format_terms(value, "limits.")
        elif isinstance(value, Mapping) and value:
            yield prefix + name, ", ".join(f"{key}: {item}" for key, item in value.items())
        elif isinstance(value, list | tuple) and value:
            yield prefix + name, ", ".join(map(str, value))
        elif isinstance(value, bool):
            yield prefix + name, "yes" if value else "no"
        elif isinstance(value, str | int | float):
            yield prefix + name, f"{value:.10g}" if isinstance(value, float) else str(value)
