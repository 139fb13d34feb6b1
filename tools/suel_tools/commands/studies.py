"""The commands that run a study."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any
lazy import asyncio

from typer import Argument, Context, Option

import suel
from suel.errors import InputError
from suel_tools.commands import options as opt
from suel_tools.commands.consortium import warn_of_expiry
from suel_tools.commands.option_groups import expand_option_groups
from suel_tools.commands.study_options import DEFAULT_ROSTER, RosterFile, collect_term_options
from suel_tools.terminal import console, study_display
lazy from suel.io.columns.markers import parse_markers
lazy from suel.io.columns.patterns import match_columns
lazy from suel_client import Outcome, api
lazy from suel_client.context_builder import build_study_context
lazy from suel_client.data.terms_file import merge_term_fields
lazy from suel_client.runner import join_async
lazy from suel_tools.local import simulation
lazy from suel_tools.local.demo import run_demo
lazy from suel_tools.local.merging import merge_site_outcomes
lazy from suel_tools.output import results
lazy from suel_tools.output.destinations import FileSet, OutputDirectory, lock_output_directory


@expand_option_groups(reading=opt.collect_table_options, terms=collect_term_options)
def join(
    *,
    context: Context,
    scores: Annotated[Path | None, Argument(help="This site's table.")] = None,
    study: Annotated[str, Option(metavar="NAME", help="The name that all participants give.")],
    roster: RosterFile = DEFAULT_ROSTER,
    out: opt.OutputDirectoryOption = opt.DEFAULT_OUTPUT_DIRECTORY,
    labels: opt.Labels = None,
    label: opt.Label = None,
    model: Annotated[
        Path | None,
        Option(metavar="FILE", help="Score new rows with this site's model.json from a study."),
    ] = None,
    helper: Annotated[
        bool, Option("--helper", help="Bring no data: be the third party for two sites.")
    ] = False,
    allow_drift: opt.AllowDrift = False,
    stored: Annotated[
        bool, Option("--stored", help="Give this table's last result from the ledger, alone.")
    ] = False,
    dry_run: opt.DryRun = False,
    no_report: opt.NoReport = False,
    as_json: opt.Json = False,
    reading: dict[str, Any],
    terms: dict[str, Any],
) -> None:
    """Take part in a study: wait for the others, run it, and write the result."""

    def read_site_table(**study_options: Any) -> suel.Table:
        """Read this site's table with the study's `study_options`, attach labels, and print its
        columns.
        """
        model_reading = suel.load(model).reading if model else None
        table = suel.read(
            scores, model_options=model_reading, label=label, **reading | study_options
        )
        table = opt.attach_label_file(table, labels)
        console.show_columns(table, advice=not model)
        loaded_tables.append(table)
        return table

    def record_warning(warning: str) -> None:
        """Print `warning` now, and note it so that it is not repeated with the result."""
        console.show_warning(warning)
        warned.append(warning)

    warned: list[str] = []
    loaded_tables: list[suel.Table] = []
    if (helper and scores) or not (helper or scores or model):
        raise InputError("Give either this site's table or --helper.")
    if model and (labels or label):
        raise InputError("The model is fitted already, so labels cannot change it. Drop them.")
    terms["classes"] = reading.pop("classes")
    table_arguments = reading | {"labels": labels, "label": label}
    if not scores and (table_options := [name for name, value in table_arguments.items() if value]):
        raise InputError(f"There is no table, so --{table_options[0]} cannot apply. Drop it.")
    if stored and dry_run:
        raise InputError("--stored sends nothing, so it has no dry run. Drop one.")
    table = read_site_table if scores else None
    options = {"roster": roster, "model": model, **terms}
    options |= {"allow_drift": allow_drift, "stored": stored}
    if dry_run:
        report = api.preview(table, study=study, **options)
        study_display.show_disclosure_report(report, as_json)
        if report.refusal:
            console.show_warning(f"A real join would be refused. {report.refusal}")
        return
    with study_display.display_progress() as progress:
        site = replace(
            build_study_context(study=study, progress=progress, **options), warn=record_warning
        )
        file_set = results.make_result_file_set(report=not no_report, site=site.member.name)
        if (
            model
            and (out / results.MODEL_FILE).exists()
            and model.samefile(out / results.MODEL_FILE)
        ):
            file_set = replace(
                file_set, names=[name for name in file_set.names if name != results.MODEL_FILE]
            )
        # The directory is not locked during a wait that may last days.
        inputs = [*opt.list_input_files(context), _find_cohort_file(terms)]
        OutputDirectory(out, inputs).check_writable(file_set)
        warn_of_expiry(site.member.roster)
        if waivers := site.terms.list_privacy_waivers():
            console.show_warning(
                f"These terms give away more than the defaults: {', '.join(waivers)}."
            )
        try:
            outcome = asyncio.run(join_async(site, table))
        except KeyboardInterrupt:
            console.err.print(f"{study} is still open. The same command takes you back into it.")
            raise
    if outcome.stored:
        console.err.print(f"This is the stored result of {study}. Nothing was shared again.")
    try:
        with lock_output_directory(out, inputs, file_set, wait=60) as directory:
            _publish_and_show(
                directory,
                file_set,
                outcome,
                {},
                as_json,
                lambda site: next(iter(loaded_tables), None),
                warned,
            )
    except InputError as error:
        raise InputError(f"{error} The result is stored: add --stored to write it again.") from None


@expand_option_groups(reading=opt.collect_table_options, terms=collect_term_options)
def simulate(
    *,
    context: Context,
    site_files: Annotated[list[Path], Argument(help="One table for each site, named after it.")],
    out: opt.OutputDirectoryOption = opt.DEFAULT_OUTPUT_DIRECTORY,
    label: opt.Label = None,
    helper: Annotated[bool, Option("--helper", help="Add a party that has no data.")] = False,
    allow_drift: opt.AllowDrift = False,
    no_report: opt.NoReport = False,
    as_json: opt.Json = False,
    reading: dict[str, Any],
    terms: dict[str, Any],
) -> None:
    """Run a whole study on this machine, with a real coordinator and a process for each site."""

    terms["classes"] = reading.pop("classes")
    reading = reading | {"label": label and [label]}
    files: dict[str, Path | None] = dict(_derive_site_names(site_files))
    if helper:
        files[min({"helper", "helper 2"} - {*files})] = None
    with study_display.display_progress() as progress:
        file_set = results.make_result_file_set(report=not no_report, sites=files)
        directory = opt.lock_output_for_command(context, out, file_set, _find_cohort_file(terms))
        options, show_tables = (
            terms | {"allow_drift": allow_drift},
            partial(_show_tables, reading=reading),
        )
        outcomes = simulation.run_simulation(files, reading, options, progress, show_tables)

    def reread_site_table(site: str) -> suel.Table | None:
        """Return the table of `site` for its report, or None if its file cannot be read again."""
        file, classes = files[site], outcomes[site].model.classes
        is_rereadable = file and (file.is_file() or file.is_dir())  # A pipe can be read only once.
        return suel.read(file, partial=True, **reading, classes=classes) if is_rereadable else None

    _publish_and_show(
        directory, file_set, merge_site_outcomes(outcomes), outcomes, as_json, reread_site_table
    )


def demo(out: opt.OutputDirectoryOption = opt.DEFAULT_OUTPUT_DIRECTORY) -> None:
    """Watch simulated hospitals combine their models in a private study."""

    run_demo(out)


def _find_cohort_file(terms: Mapping[str, Any]) -> Path | None:
    """Return the cohort file that the terms file in `terms` names, if any."""
    if not terms["terms"]:
        return None

    cohort = merge_term_fields(terms["terms"], {}).get("cohort")
    return cohort if isinstance(cohort, Path) else None


def _publish_and_show(
    directory: OutputDirectory,
    file_set: FileSet,
    outcome: Outcome,
    sites: Mapping[str, Outcome],
    as_json: bool,
    read_table: Callable[[str], suel.Table | None],
    warned: Collection[str] = (),
) -> None:
    """Write `outcome` to `directory` as `file_set`, and print its summary.

    `sites` has the outcomes of any simulated sites, and `read_table` returns a site's table for its
    report. Warnings in `warned` are not printed again.
    """

    model, report = outcome.model, results.REPORT_FILE in file_set.names
    written = results.publish_study(
        directory, file_set, outcome, sites, report=report, read_table=read_table
    )
    console.show_model(model, as_json, warned=warned)
    study_display.show_limits_applied(outcome.study)
    console.err.print(study_display.format_bytes_sent(sites.values() or [outcome]))
    console.show_written(written)


def _derive_site_names(files: list[Path]) -> dict[str, Path]:
    """Return `files` by site name: each file's stem, or its directory's name if stems repeat."""
    stems = [re.sub(r"(\.\w{1,7})?(\.gz|\.zst)?$", "", file.name) or file.name for file in files]
    if len({*stems}) < len(stems):
        stems = [file.resolve().parent.name for file in files]
    valid_names = (
        re.sub(r"[^\w .@+-]+", "_", stem).encode()[:60].decode(errors="ignore") for stem in stems
    )
    files_by_site = dict(zip((name.strip(" .@+-") for name in valid_names), files, strict=True))
    if len(files_by_site) < len(files):
        raise InputError("Two sites' files have the same name. Rename one.")
    return files_by_site


def _show_tables(tables: Mapping[str, suel.Table], reading: Mapping[str, Any]) -> None:
    """Print the columns of each site's table, after checking that `reading` names real columns."""

    # Each site ignores names that it lacks, so a misspelled one would go unnoticed.
    header = [name for table in tables.values() for name in (*table.names, *table.set_aside)]
    for option in ("columns", "exclude", "lower", "higher", "absent", "label"):
        match_columns(reading[option] or (), header, f"--{option}: the consortium")
    if reading["sheet"] and not any(table.provenance.sheet for table in tables.values()):
        raise InputError("No site's file is a workbook, so there are no sheets. Drop --sheet.")
    parse_markers(reading["missing"] or (), header, "the consortium")
    for site, table in tables.items():
        console.err.print(f"Site {site}", style="bold underline")
        console.show_columns(table, advice=site == max(tables))
