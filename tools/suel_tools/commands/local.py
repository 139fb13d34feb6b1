"""The commands that work on one table. Imports are lazy, so that --help is quick."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import suel
from suel.formatting import format_count
from suel_tools.commands import options as opt
from suel_tools.commands.option_groups import expand_option_groups
from suel_tools.terminal import console
lazy from suel import cluster, evaluation
lazy from suel.inputs import prepare_table
lazy from suel.io.columns.ids import collect_id_warnings
lazy from suel.methods.options import FitOptions
lazy from suel.model.origin import create_origin
lazy from suel_tools.output import results
lazy from suel_tools.output.destinations import OutputFile
lazy from suel_tools.output.label_sheet import LabelSheet
lazy from suel_tools.output.results import drop_derived_columns
lazy from suel_tools.output.rows import write_scores

Scores = Annotated[
    list[Path],
    Argument(help="A table of predictors, several to join by ID, or - for standard input."),
]
Scheduler = Annotated[
    str | None,
    Option("--scheduler", metavar="ADDRESS", help="Work through Parquet on this Dask cluster."),
]


@expand_option_groups(reading=opt.collect_table_options, fitting=opt.collect_model_options)
def fit(
    *,
    context: Context,
    scores: Scores,
    out: opt.OutputDirectoryOption = opt.DEFAULT_OUTPUT_DIRECTORY,
    labels: opt.Labels = None,
    label: opt.Label = None,
    dry_run: opt.DryRun = False,
    no_report: opt.NoReport = False,
    as_json: opt.Json = False,
    scheduler: Scheduler = None,
    reading: dict[str, Any],
    method: opt.MethodOption = None,
    fitting: dict[str, Any],
) -> None:
    """Rank the predictors of one table, and combine them into one score."""

    report = not no_report
    file_set = results.make_result_file_set(report=report)
    directory = None if dry_run else opt.lock_output_for_command(context, out, file_set)
    wait_for_hashes = opt.start_hashing([] if dry_run else opt.list_input_files(context))
    table_to_fit = opt.attach_label_file(
        _read_table(context, scheduler, scores, label=label, **reading), labels
    )
    table = _add_id_warnings(table_to_fit)
    grouping = {name: fitting[name] for name in ("groups", "clustering") if name in fitting}
    FitOptions(method=method or "auto", **grouping).reject_unused_options()
    if dry_run and as_json:
        console.show_json(console.describe_columns(table))
        return
    console.show_columns(table, console.out if dry_run else console.err)
    if not directory:
        return
    model = suel.fit(table_to_fit, method or "auto", **fitting)
    origin = create_origin(method=model.method, label=label, **reading, **fitting)
    model = replace(model, origin=replace(origin, inputs=wait_for_hashes()))
    ids = table.id_batches and table.id_batches()
    row_scores = model.score(table, allow_drift=True)
    writers = results.make_result_writers(model, ids, row_scores, report=report, table=table)
    written = directory.publish_files(file_set, writers)
    warnings = tuple(dict.fromkeys((*table.warnings, *model.warnings)))
    console.show_model(replace(model, warnings=warnings), as_json, warned=table.warnings)
    console.show_written(written)


@expand_option_groups(reading=opt.collect_table_options, fitting=opt.collect_model_options)
def suggest(
    *,
    context: Context,
    scores: Scores,
    labels: opt.Labels = None,
    label: opt.Label = None,
    count: Annotated[int, Option("-n", metavar="N", min=1, help="How many rows to pick.")] = 25,
    out: Annotated[
        Path,
        Option("--out", "-o", metavar="FILE", help="Where to list them. It may be the --labels."),
    ] = Path("to-label.csv"),
    scheduler: Scheduler = None,
    reading: dict[str, Any],
    method: opt.MethodOption = None,
    fitting: dict[str, Any],
) -> None:
    """Pick the rows most worth labelling next. Fill in the file, and give it to --labels."""

    sheet = LabelSheet.from_path(out, labels, opt.list_input_files(context))
    table = _add_id_warnings(_read_table(context, scheduler, scores, label=label, **reading))
    table = opt.attach_label_file(drop_derived_columns(table), labels)
    console.show_columns(table)
    model = suel.fit(table, method or "auto", **fitting)
    console.show_model_warnings(model, table.warnings)
    added_count = sheet.append_rows(
        table, model.suggest(table, count + sheet.unlabelled_count), count
    )
    instruction = "with its class" if table.classes else "1 or 0"
    if str(out) != "-":
        console.err.print(
            f"Listed {format_count(added_count, 'row')} in {out}. Label each {instruction}, or "
            f"leave it empty if you cannot tell. Then give --labels {out} to `suel fit`, or to "
            "`suel suggest` for more."
        )


@expand_option_groups(reading=opt.collect_table_options)
def score(
    *,
    context: Context,
    model_file: Annotated[Path, Argument(help="The model.json of a fit.")],
    scores: Scores,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Write here, and not to standard output."),
    ] = None,
    as_json: opt.Json = False,
    allow_drift: opt.AllowDrift = False,
    scheduler: Scheduler = None,
    reading: dict[str, Any],
) -> None:
    """Score new rows with a saved model, which fixes the predictors and their directions."""

    output_file = None
    if out is not None and str(out) != "-":
        output_file = OutputFile(out, opt.list_input_files(context))
        output_file.check_replaceable()
    model = suel.load(model_file)
    model.check_standalone()
    if reading.pop("classes"):
        raise suel.InputError("The model fixes the classes, so --classes cannot apply. Drop it.")
    model_options = {
        "names": tuple(model.weights),
        "model_options": model.reading,
        "classes": model.classes,
    }
    table = _add_id_warnings(_read_table(context, scheduler, scores, **model_options, **reading))
    drift = model.check(table, allow_drift=allow_drift)
    console.show_columns(replace(table, warnings=(*table.warnings, *drift)), advice=False)
    ids = table.id_batches and table.id_batches()
    batches = model.score_batches(table, allow_drift=True)
    columns = (model.build_score_columns(batch) for batch in batches)
    if output_file is None:
        write_scores(sys.stdout.buffer, ids, columns, as_json=as_json)
        return
    with output_file.open_for_writing(private=bool(model.study and model.study.site)) as file:
        write_scores(file, ids, columns, as_json=as_json)
    console.show_written([output_file.path])


@expand_option_groups(reading=opt.collect_table_options, fitting=opt.collect_model_options)
def evaluate(
    *,
    context: Context,
    scores: Annotated[
        list[Path],
        Argument(help="The tables, and then the known outcomes as id,label, unless --label."),
    ],
    out: opt.OutputDirectoryOption = opt.DEFAULT_OUTPUT_DIRECTORY,
    label: opt.Label = None,
    no_report: opt.NoReport = False,
    as_json: opt.Json = False,
    reading: dict[str, Any],
    fitting: dict[str, Any],
) -> None:
    """Judge a single score against labels, or else every method, each fitted without them."""

    wait_for_hashes = opt.start_hashing(scores)
    labels = scores.pop() if len(scores) > 1 and label is None else None
    if labels is None and label is None:
        raise suel.InputError("There are no labels. Give their file, or their column with --label.")
    file_set = results.make_evaluation_file_set(report=not no_report)
    directory = opt.lock_output_for_command(context, out, file_set)
    table = _add_id_warnings(_read_table(context, None, scores, label=label, **reading))
    table = opt.attach_label_file(results.drop_derived_columns(table), labels)
    console.show_columns(table)
    result = evaluation.evaluate(table, table.labels, **fitting)
    origin = replace(create_origin(label=label, **reading, **fitting), inputs=wait_for_hashes())
    writers = results.make_evaluation_writers(result, table, origin, report=not no_report)
    written = directory.publish_files(file_set, writers)
    console.show_evaluation(result, as_json, warned=table.warnings)
    console.show_written(written)


def _read_table(
    context: Context, scheduler: str | None, files: list[Path], **options: Any
) -> suel.Table:
    """Read `files` with the `suel.read` `options`, locally or on the Dask `scheduler`.

    The connection to a scheduler lasts until the command in `context` ends.
    """

    if scheduler is None:
        table = suel.read(files, **options)
    elif len(files) > 1:
        raise suel.InputError("A cluster reads one Parquet folder. Join the tables first.")
    else:
        context.with_resource(cluster.connected(scheduler))
        table = cluster.read(files[0], **options)
    return table if options.get("names") else prepare_table(table)


def _add_id_warnings(table: suel.Table) -> suel.Table:
    """Return `table` with warnings about blank, repeated or damaged IDs.

    They quote IDs, so a model that will be saved must be fitted on the table without them.
    """

    if table.id_batches is None:
        return table
    return replace(table, warnings=(*table.warnings, *collect_id_warnings(table.id_batches)))
