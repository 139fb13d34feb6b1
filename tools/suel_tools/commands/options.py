"""Options that several commands share. None means that an option was not given."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
lazy from hashlib import file_digest
lazy from threading import Thread

from typer import Context, Option

from suel.constants import Clustering, Method, TransformKind
from suel.errors import InputError
lazy from suel import Table
lazy from suel.io.auxiliary_files import read_predictor_mapping
lazy from suel.io.labels import alignment
lazy from suel_tools.output.destinations import FileSet, OutputDirectory, lock_output_directory

DEFAULT_OUTPUT_DIRECTORY = Path("suel-out")


def _make_table_option(flag: str, metavar: str, help: str) -> Any:
    """Return the typer option `flag`, listed in the help section "Table"."""
    return Option(flag, metavar=metavar, help=help, rich_help_panel="Table")


def _make_model_option(flag: str, metavar: str | None, help: str) -> Any:
    """Return the typer option `flag`, listed in the help section "Model"."""
    return Option(flag, metavar=metavar, help=help, rich_help_panel="Model")


Names = list[str] | None

Id = Annotated[Names, _make_table_option("--id", "A,B", "Columns that identify a row.")]
Columns = Annotated[
    Names, _make_table_option("--columns", "A,B*", "Use only these columns as predictors.")
]
Exclude = Annotated[
    Names, _make_table_option("--exclude", "A,B*", "Columns that are not predictors.")
]
Lower = Annotated[
    Names, _make_table_option("--lower", "A,B*", "Predictors whose low scores mean positive.")
]
Higher = Annotated[
    Names, _make_table_option("--higher", "A,B*", "Predictors whose high scores mean positive.")
]
Absent = Annotated[
    Names,
    _make_table_option("--absent", "A,B*", "Predictors in which a gap means the lowest score."),
]
Missing = Annotated[
    Names, _make_table_option("--missing", "X", "A word or number that means missing, or COLUMN=X.")
]
Long = Annotated[
    str | None,
    _make_table_option(
        "--long", "ID,PREDICTOR,VALUE", "The columns of a table with a row per answer."
    ),
]
Classes = Annotated[
    str | None,
    _make_table_option(
        "--classes", "A,B,C", "The classes of votes, or of columns predictor:class."
    ),
]
Sheet = Annotated[
    str | None, _make_table_option("--sheet", "S", "A workbook's sheet, by name or number.")
]

MethodOption = Annotated[
    Method | None,
    _make_model_option("--method", None, "How to find the weights. The default is auto."),
]
Groups = Annotated[
    str | None,
    _make_model_option("--groups", "K|FILE", "The number of groups, or a file of predictor,group."),
]
Sources = Annotated[
    Path | None,
    _make_model_option("--sources", "FILE", "A file of predictor,source: who made each one."),
]
TransformOption = Annotated[
    TransformKind | None,
    _make_model_option(
        "--transform", None, "How to put scores on one scale. The default is standard."
    ),
]
ClusteringOption = Annotated[
    Clustering | None,
    _make_model_option(
        "--clustering", None, "How to find the groups. The default is hierarchical."
    ),
]
Prevalence = Annotated[
    float | None,
    _make_model_option("--prevalence", "P", "The share of rows that are positive, if known."),
]

Labels = Annotated[
    Path | None, Option("--labels", metavar="FILE", help="Known outcomes of some rows: id,label.")
]
Label = Annotated[
    str | None, Option("--label", metavar="COL", help="The table's column of known outcomes.")
]

OutputDirectoryOption = Annotated[
    Path, Option("--out", "-o", metavar="DIR", help="The folder for the results.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
NoReport = Annotated[bool, Option("--no-report", help="Do not write report.html.")]
AllowDrift = Annotated[
    bool, Option("--allow-drift", help="Go on though a column looks broken beside the fit.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would be used, and stop.")]


def collect_table_options(
    id: Id = None,
    columns: Columns = None,
    exclude: Exclude = None,
    lower: Lower = None,
    higher: Higher = None,
    absent: Absent = None,
    missing: Missing = None,
    long: Long = None,
    classes: Classes = None,
    sheet: Sheet = None,
) -> dict[str, Any]:
    """Return the table options as keywords for `suel.read`."""
    return locals()


def collect_model_options(
    groups: Groups = None,
    sources: Sources = None,
    transform: TransformOption = None,
    clustering: ClusteringOption = None,
    prevalence: Prevalence = None,
) -> dict[str, Any]:
    """Return the model options that were given, as keywords for a fit or a study's terms.

    `sources`, and `groups` unless it is a number, are read from their files.
    """
    simple_options = {"transform": transform, "clustering": clustering, "prevalence": prevalence}
    file_options: dict[str, Any] = {"sources": _read_mapping(sources, "source")} if sources else {}
    if groups is not None:
        is_count = groups.lstrip("-").isdecimal()
        file_options["groups"] = int(groups) if is_count else _read_mapping(groups, "group")
    return file_options | {
        name: value for name, value in simple_options.items() if value is not None
    }


def _read_mapping(path: str | Path, column: str) -> dict[str, str]:
    """Return each predictor's value in `column` of the file at `path`."""

    return read_predictor_mapping(path, column)


def attach_label_file(table: Table, path: Path | None) -> Table:
    """Return `table` with the labels in the file at `path`, or unchanged if `path` is None."""

    if path is not None and table.labels is not None:
        raise InputError("Labels were given as a file and as a column. Give only one.")
    return table if path is None else alignment.attach_labels(table, path)


def list_input_files(context: Context) -> list[Path]:
    """Return every argument of the command in `context` that may name a file, except --out."""
    arguments = (value for name, value in context.params.items() if name != "out")
    values = (
        item
        for value in arguments
        for item in (value if isinstance(value, tuple | list) else [value])
    )
    return [Path(value) for value in values if isinstance(value, str | Path) and value]


def start_hashing(paths: Iterable[Path]) -> Callable[[], dict[str, str]]:
    """Start hashing the regular files among `paths` in a thread, and return a function to wait.

    That function returns each file's SHA-256 by file name.
    """

    hashes, files = {}, [path for path in paths if path.is_file()]

    def hash_files() -> None:
        """Fill `hashes` at low priority, skipping files that cannot be read."""
        if sys.platform == "linux":  # Only there does nice apply to a single thread.
            os.nice(10)
        for path in files:
            with suppress(OSError), path.open("rb") as file:  # The reader reports a bad file.
                hashes[path.name] = file_digest(file, "sha256").hexdigest()

    (thread := Thread(target=hash_files, daemon=True)).start()

    def wait_for_hashes() -> dict[str, str]:
        """Wait for the hashing thread, and return the SHA-256 of each file by name."""
        thread.join()
        return hashes

    return wait_for_hashes


def lock_output_for_command(
    context: Context, out: Path, file_set: FileSet, *inputs: Path | None
) -> OutputDirectory:
    """Lock the directory `out` until the command in `context` ends, and return it.

    It is checked for writing `file_set` without replacing the command's arguments or `inputs`.
    """

    return context.with_resource(
        lock_output_directory(out, [*list_input_files(context), *inputs], file_set)
    )
