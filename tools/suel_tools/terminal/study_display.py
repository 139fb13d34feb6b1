"""Terminal output for studies: progress, the dry run's report, the budget and status."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from math import floor

lazy from rich import progress as bars

from suel.constants import DEFAULT_EPSILON, PRIVACY_DELTA
from suel.formatting import format_epsilon
from suel_tools.terminal.console import err, out, show_json, show_warning
lazy from suel.model.study import StudyRecord
lazy from suel_client import Outcome
lazy from suel_client.context import ProgressCallback
lazy from suel_client.privacy.disclosure_report import DisclosureReport
lazy from suel_client.storage.budget import Budget
lazy from suel_proto.v1.coordinator_pb2 import StudyStatus


@contextmanager
def display_progress() -> Iterator[ProgressCallback]:
    """Yield a progress callback: a live bar on a terminal, or else one line for each stage."""
    if not err.is_terminal:
        last_stage = [""]

        def log_stage(stage: str, fraction: float | None) -> None:
            """Print `stage` unless it was the last one printed. `fraction` is ignored."""
            if stage != last_stage[0]:
                err.print(f"{stage[0].upper()}{stage[1:]}")
            last_stage[0] = stage

        yield log_stage
        return

    columns = [bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False)]
    columns += [bars.BarColumn(), bars.TimeElapsedColumn()]
    with bars.Progress(*columns, console=err, transient=True) as display:
        task = display.add_task("starting", total=1)
        yield lambda stage, fraction: display.update(
            task, description=stage, completed=fraction or 0
        )


def show_limits_applied(study: StudyRecord) -> None:
    """Print the warnings and notes about the disclosure limits that affected `study`."""
    for notice in study.format_warnings():
        show_warning(notice)
    for line in study.format_notes():
        err.print(line)


def format_bytes_sent(outcomes: Iterable[Outcome]) -> str:
    """Return one line with the number of bytes that the site of each of `outcomes` sent."""
    sent = (f"{outcome.study.site} {outcome.study.bytes_sent:,}" for outcome in outcomes)
    return f"Bytes sent: {', '.join(sent)}"


def show_disclosure_report(report: DisclosureReport, as_json: bool) -> None:
    """Print a dry run's `report` of what would leave the site, as text or as JSON."""
    if as_json:
        show_json(vars(report))
        return
    terms = report.terms
    out.print(
        f"{report.site} would join {report.study} at {report.coordinator}, with "
        f"{', '.join(p for p in terms['participants'] if p != report.site)}: split by "
        f"{terms['split']}, privacy {terms['privacy']}."
    )
    condition = ", if the other sites' rows are like these" if terms["split"] == "rows" else ""
    reasons = [f"{name}: {reason}" for name, reason in report.held_back.items()]
    sections = {
        f"Columns that would be used, over {report.rows:,} rows": [", ".join(report.columns)],
        f"Columns that would be held back{condition}": reasons,
        f"What would leave this site, in about {report.estimated_bytes:,} bytes": report.leaves,
        "Who could learn what": report.disclosed,
        "Limits that apply": report.limits,
    }
    if report.outlook:
        sections["Noise and budget"] = report.outlook
    for title, lines in sections.items():
        out.print(f"\n{title}", style="bold")
        for line in filter(None, lines) if any(lines) else ["None."]:
            out.print(f"  - {line}")
    assumption = "as many rows" if terms["split"] == "rows" else "the same IDs and as many columns"
    out.print(
        f"\nThese forecasts assume that the other sites have {assumption}. The audit log will "
        "have the bytes that really leave. Nothing was sent."
    )


def show_budget(budget: Budget, as_json: bool) -> None:
    """Print what a site has spent of its privacy `budget`, on which studies, and what is left."""
    if as_json:
        figures = {name: getattr(budget, name) for name in ("total", "spent", "left")}
        show_json(figures | {"delta": PRIVACY_DELTA, "studies": list(map(vars, budget.charges))})
        return
    out.print(
        f"Spent ε = {format_epsilon(budget.spent)} of a budget of {budget.total:g}, at "
        f"δ = {PRIVACY_DELTA:g}.",
        style="bold",
    )
    for charge in budget.charges:
        cost = f"ε = {charge.epsilon:g}" if charge.epsilon else "exact, which no budget covers"
        out.print(f"  {(charge.time or 'undated')[:10]:10}  {charge.study}: {cost}")
    study_count = budget.count_affordable_studies()
    out.print(
        f"Left: {study_count:,} more at the default ε = {DEFAULT_EPSILON:g}, or one at "
        f"ε = {floor(budget.left * 100) / 100:g}. Together, studies cost less than their sum."
    )


def show_status(studies: Sequence[StudyStatus], as_json: bool) -> None:
    """Print the state, participants and deadline of each of `studies`, as text or as JSON."""
    if as_json:
        show_json([_describe_status(study) for study in studies])
        return
    for study in studies:
        out.print(f"{study.name}: {study.state}", style="bold")
        out.print(f"  participants: {', '.join(study.participants)}")
        if study.missing:
            out.print(f"  missing: {', '.join(study.missing)}")
        if study.deadline:
            deadline = datetime.fromtimestamp(study.deadline).astimezone()
            out.print(f"  deadline: {deadline:%Y-%m-%d %H:%M:%S %Z}")
        if study.detail:
            out.print(f"  {study.detail}")
    if not studies:
        out.print("No studies yet.")


def _describe_status(study: StudyStatus) -> dict[str, object]:
    """Return the fields of the status message `study` for --json."""
    scalars = {name: getattr(study, name) for name in ("name", "state", "attempt", "detail")}
    parties = {"participants": list(study.participants), "missing": list(study.missing)}
    return scalars | parties | {"deadline": study.deadline or None}
