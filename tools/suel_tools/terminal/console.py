"""Terminal output: results on `out`, and progress and warnings on `err`."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from suel.formatting import escape_control_characters, format_count
lazy from suel import Table
lazy from suel.evaluation import BinaryEvaluation
lazy from suel.io.columns.patterns import format_shell_option
lazy from suel.io.columns.roles import is_numeric_reason
lazy from suel.model.base import EnsembleModel
lazy from suel.multiclass.evaluation import MulticlassEvaluation

# Columns that were set aside are only counted past this many for one reason.
MAX_NAMES_SHOWN = 12
# Wide enough that no name is folded in a log or a pipe.
PIPED_WIDTH = 160


class PlainConsole(Console):
    """A console that shows names as they are: never as markup, emoji or escape sequences."""

    def __init__(self, *, stderr: bool = False) -> None:
        """Create a console on standard output, or on standard error if `stderr`."""
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)
        if not self.is_terminal:
            self.width = PIPED_WIDTH

    def print(self, *objects: Any, **options: Any) -> None:
        """Print `objects` as rich does, but leave the wrapping of plain text to the terminal."""
        # A line that rich breaks cannot be pasted or searched for. The terminal wraps it.
        options.setdefault("soft_wrap", all(isinstance(item, str | Text) for item in objects))
        super().print(*objects, **options)

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterator[Segment]:
        """Yield the segments of `renderable`, with control and unencodable characters escaped."""
        for segment in super().render(renderable, options):
            if segment.control:
                yield segment
            else:
                text = escape_control_characters(segment.text).encode(
                    self.encoding, "backslashreplace"
                )
                yield Segment(text.decode(self.encoding), segment.style)


out = PlainConsole()
err = PlainConsole(stderr=True)


def show_warning(text: str) -> None:
    """Print `text` as a warning on standard error."""
    err.print(Text.assemble(("Warning: ", "bold yellow"), text))


def show_json(value: Any) -> None:
    """Print `value` as indented JSON on standard output."""
    print(json.dumps(value, indent=2))


def show_columns(table: Table, console: Console = err, *, advice: bool = True) -> None:
    """Print the ID, the predictors, the excluded columns and the warnings of `table`.

    With `advice`, also print the --exclude option that would leave out an outcome.
    """

    def show_line(title: str, text: str) -> None:
        """Print `text` after a bold `title`."""
        console.print(Text.assemble((f"{title}: ", "bold"), text))

    id_columns = table.provenance.id_parts or table.provenance.id_columns
    show_line("ID", ", ".join(id_columns) or "none, so rows go by their numbers, from 0")
    show_line(
        format_count(len(table.predictor_names), "predictor"), ", ".join(table.predictor_names)
    )
    if table.classes:
        show_line("Classes", ", ".join(map(str, table.classes)))
    by_reason = defaultdict(list)
    for name, reason in table.set_aside.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        max_shown = len(names) if is_numeric_reason(reason) or console is out else MAX_NAMES_SHOWN
        overflow = f" and {len(names) - max_shown:,} more" if len(names) > max_shown else ""
        show_line(f"Set aside ({reason})", ", ".join(names[:max_shown]) + overflow)
    excluded = [name for name, reason in table.set_aside.items() if is_numeric_reason(reason)]
    option = format_shell_option("--exclude", excluded or ["NAME"])
    remedy = f"add its name to the list in {option}" if excluded else f"use {option}"
    if advice:
        console.print(f"If a predictor is an outcome or comes from one, {remedy}", style="dim")
    for warning in table.warnings:
        show_warning(warning)


def describe_columns(table: Table) -> dict[str, Any]:
    """Return the roles of the columns of `table`, and its warnings, for --json."""
    return {
        "id": table.provenance.id_columns,
        "predictors": table.predictor_names,
        "classes": table.classes or None,
        "set_aside": dict(table.set_aside),
        "warnings": table.warnings,
    }


def show_model(
    model: EnsembleModel, as_json: bool = False, *, warned: Collection[str] = ()
) -> None:
    """Print the ranking of `model`, and those of its warnings that are not already `warned`."""
    if as_json:
        show_json(model.build_summary().to_dict())
    else:
        out.print(model.build_summary().to_display_table(warnings=False))
    show_model_warnings(model, warned)


def show_evaluation(
    evaluation: BinaryEvaluation | MulticlassEvaluation,
    as_json: bool,
    *,
    warned: Collection[str] = (),
) -> None:
    """Print `evaluation` as a table or as JSON, and any warnings not already `warned`."""
    if as_json:
        show_json(evaluation.to_dict())
    else:
        out.print(evaluation.to_display_table())
    if evaluation.models:
        show_model_warnings(evaluation.models["auto"], warned)
    if getattr(next(iter(evaluation.methods.values())), "roc_auc", 1) < 0.5:
        show_warning("The score is worse than chance. Check the directions: --lower and --higher.")


def show_model_warnings(model: EnsembleModel, warned: Collection[str]) -> None:
    """Print the warnings of `model` that are not in `warned`."""
    for warning in model.warnings:
        if warning not in warned:
            show_warning(warning)


def show_written(paths: Iterable[Path]) -> None:
    """Print the `paths` of the files that a command wrote."""
    err.print(f"Wrote {', '.join(map(str, paths))}")
