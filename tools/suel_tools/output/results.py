"""The files that a fit, a study or an evaluation writes to its output directory."""

import io
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

lazy import polars as pl

import suel
from suel_tools.output.destinations import FileSet, FileWriter, OutputDirectory, starts_with_pattern
lazy from suel import Table
lazy from suel.arrays import Bools, Floats
lazy from suel.evaluation import BinaryEvaluation
lazy from suel.model.base import EnsembleModel
lazy from suel.model.origin import Origin
lazy from suel.multiclass.evaluation import MulticlassEvaluation
lazy from suel.report import render
lazy from suel_client import Outcome
lazy from suel_tools.output.rows import Columns, write_rows, write_scores

MODEL_FILE = "model.json"
RANKING_FILE = "predictors.csv"
SCORES_FILE = "scores.csv"
REPORT_FILE = "report.html"
EVALUATION_FILE = "evaluation.csv"
EVALUATION_REPORT_FILE = "evaluation.html"
# How each file of a set begins, for an output directory that was copied without its record.
SCORES_HEADER = rb"id,score,rank(,predictors)?(,probability)?(,matched)?\n|id,class,probability,"
EVALUATION_HEADER = b"name,kind,(roc_auc,prc_auc|accuracy,log_loss),"
REPORT_HEADER = b"(?s).*<title>suel report"


def make_result_file_set(
    *, report: bool, site: str | None = None, sites: Iterable[str] = ()
) -> FileSet:
    """Return the file set of a model that `site` owns, with a subdirectory for each of `sites`.

    It includes report.html if `report` is true.
    """
    prefixes = ["", *(f"sites/{name}/" for name in sites)]
    base_names = [MODEL_FILE, RANKING_FILE, SCORES_FILE] + ([REPORT_FILE] if report else [])
    names = [prefix + name for prefix in prefixes for name in base_names]

    def find_result_files(path: Path) -> tuple[str | None, list[str]]:
        """Return the owning site and the result files in the directory `path`, by their content."""
        files_by_prefix = {prefix: _find_model_files(path / prefix) for prefix in prefixes}
        return files_by_prefix[""][0], [
            prefix + name for prefix in files_by_prefix for name in files_by_prefix[prefix][1]
        ]

    return FileSet("results", names, site, find_result_files)


def make_evaluation_file_set(*, report: bool) -> FileSet:
    """Return the file set of `suel evaluate`, with its HTML page if `report` is true."""

    def find_evaluation_files(directory: Path) -> tuple[None, list[str]]:
        """Return no site, and the evaluation's files in `directory`, judged by content."""
        names = _list_files_with_headers(
            directory, {EVALUATION_FILE: EVALUATION_HEADER, EVALUATION_REPORT_FILE: REPORT_HEADER}
        )
        return None, names if EVALUATION_FILE in names else []

    return FileSet(
        "evaluation",
        [EVALUATION_FILE, EVALUATION_REPORT_FILE] if report else [EVALUATION_FILE],
        find_unrecorded_files=find_evaluation_files,
    )


def make_result_writers(
    model: EnsembleModel,
    ids: pl.Series | Iterable[pl.Series] | None = None,
    scores: Floats | None = None,
    matched: Bools | None = None,
    *,
    report: bool = True,
    table: Table | None = None,
    within: str = "",
) -> dict[str, FileWriter]:
    """Return a function that writes each file of `model`, by its name prefixed with `within`.

    `ids`, `scores` and `matched` are by row, and `table` holds the scored rows. scores.csv is
    written only if there are `scores`, and report.html only if `report` is true.
    """

    local_table = None if model.study else table
    writers: dict[str, FileWriter] = {
        MODEL_FILE: lambda file: file.write(model.to_json().encode()),
        RANKING_FILE: lambda file: file.write(_format_ranking_csv(model)),
    }
    if scores is not None:
        writers[SCORES_FILE] = lambda file: write_scores(
            file, ids, [_make_output_columns(model, scores, matched, local_table)]
        )
    if report:
        is_shared = bool(model.study and not model.study.site)
        report_ids = ids if isinstance(ids, pl.Series) and not is_shared else None
        page = render(
            model,
            scores=None if is_shared else scores,
            ids=report_ids,
            labels=local_table.labels if local_table else None,
            table=table,
        )
        writers[REPORT_FILE] = lambda file: file.write(page.encode())
    return {within + name: write for name, write in writers.items()}


def drop_derived_columns(table: Table) -> Table:
    """Return only the column `score` if `table` is suel's own scores.csv, and else `table`."""
    other_columns = {*table.names, *table.set_aside} - {"score"}
    is_suel_output = "score" in table.names and other_columns <= {
        "rank",
        "predictors",
        "probability",
        "matched",
    }
    return table.select_columns(["score"]) if is_suel_output else table


def publish_study(
    directory: OutputDirectory,
    file_set: FileSet,
    outcome: Outcome,
    sites: Mapping[str, Outcome],
    *,
    report: bool,
    read_table: Callable[[str], Table | None] = lambda site: None,
) -> list[Path]:
    """Write `outcome` and those of any simulated `sites` to `directory`, readable only by the user.

    `read_table` returns a site's table, from which its report explains the top rows. Returns the
    paths of the files of `outcome`.
    """

    def make_outcome_writers(site_outcome: Outcome, within: str = "") -> dict[str, FileWriter]:
        """Return the writers of the files of `site_outcome`, by name prefixed with `within`."""
        site = site_outcome.study.site
        table = read_table(site) if report and site and site_outcome.scores is not None else None
        rows = site_outcome.ids, site_outcome.scores, site_outcome.matched
        return make_result_writers(
            site_outcome.model, *rows, report=report, table=table, within=within
        )

    main_writers = make_outcome_writers(outcome)
    main_writers = {name: write for name, write in main_writers.items() if name in file_set.names}
    writers = dict(main_writers)
    for site, site_outcome in sites.items():
        writers |= make_outcome_writers(site_outcome, f"sites/{site}/")
    directory.publish_files(file_set, writers, private=writers)
    return [directory.path / name for name in main_writers]


def make_evaluation_writers(
    evaluation: BinaryEvaluation | MulticlassEvaluation,
    table: Table,
    origin: Origin,
    *,
    report: bool,
) -> dict[str, FileWriter]:
    """Return a function that writes each file of the `evaluation` of `table`, by file name.

    The HTML page, which shows `origin`, is included if `report` is true and `auto` was evaluated.
    """

    rows = evaluation.to_csv_rows()
    writers: dict[str, FileWriter] = {
        EVALUATION_FILE: lambda file: write_rows(file, pl.DataFrame(rows))
    }
    if report and (model := evaluation.models.get("auto")):
        scores = model.score(table, allow_drift=True)
        model = replace(model, origin=origin)
        page = render(model, scores=scores, labels=table.labels, table=table, evaluation=evaluation)
        writers[EVALUATION_REPORT_FILE] = lambda file: file.write(page.encode())
    return writers


def _make_output_columns(
    model: EnsembleModel, scores: Floats, matched: Bools | None, table: Table | None
) -> Columns:
    """Return the columns of scores.csv after the ID, for the `scores` of `model` on `table`."""
    columns = model.build_score_columns(scores, include_rank=True, table=table)
    return columns if matched is None else columns | {"matched": matched}


def _find_model_files(directory: Path) -> tuple[str | None, list[str]]:
    """Return the owning site and the names of a model's files in `directory`, judged by content.

    A model and a ranking that matches it exactly identify the scores and the report beside them.
    """
    with suppress(OSError, suel.InputError):
        if (directory / MODEL_FILE).is_file() and (directory / RANKING_FILE).is_file():
            model = suel.load(directory / MODEL_FILE)
            if (directory / RANKING_FILE).read_bytes() == _format_ranking_csv(model):
                others = _list_files_with_headers(
                    directory, {SCORES_FILE: SCORES_HEADER, REPORT_FILE: REPORT_HEADER}
                )
                site = model.study.site if model.study else None
                return site, [MODEL_FILE, RANKING_FILE, *others]
    return None, []


def _list_files_with_headers(directory: Path, patterns: dict[str, bytes]) -> list[str]:
    """Return the names in `patterns` whose files in `directory` start with their regex."""
    return [
        name
        for name, pattern in patterns.items()
        if (directory / name).is_file() and starts_with_pattern(directory / name, pattern)
    ]


def _format_ranking_csv(model: EnsembleModel) -> bytes:
    """Return the content of predictors.csv for `model`."""

    buffer = io.BytesIO()
    write_rows(buffer, pl.DataFrame(model.ranking(), orient="row"))
    return buffer.getvalue()
