"""Input generation, timing and Markdown output for speed.py."""

import re
import shutil
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np
import polars as pl

from resource_usage import measure_command
from support.consortium import SUEL, make_score_table, split_by_columns, split_by_rows

PEER_REQUIREMENTS = {
    "spu": ["spu==0.9.5", "setuptools"],
    "snorkel": ["snorkel==0.10.0", "torch==2.13.0"],
    "crowd-kit": ["crowd-kit==1.4.2", "pyarrow"],
}
# SPU has no wheel for the Python that suel requires.
PEER_INTERPRETERS = {"spu": "python3.11"}
PEER_SCRIPT_DIRECTORY = Path(__file__).parent / "peers"
REPEATS = 3


def sample_shapes(first, last, rng, count):
    """Return `count` random [rows, columns] on the log-scale line from `first` to `last`."""
    fractions = np.sort(rng.random(count))[:, np.newaxis]
    shapes = np.array(first) ** (1 - fractions) * np.array(last) ** fractions
    return np.rint(shapes).astype(int).tolist()


def print_row(*cells):
    """Print `cells` as a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title, *column_names):
    """Print `title` and the header of a Markdown table."""
    print(f"\n{title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def format_usage(measurement):
    """Return the wall seconds, CPU seconds and peak MB of `measurement` as table cells."""
    return (
        f"{measurement.wall_seconds:.2f}",
        f"{measurement.cpu_seconds:.1f}",
        f"{measurement.peak_megabytes:.0f}",
    )


def time_function(function, repeats=REPEATS + 2):
    """Call `function` `repeats` times, and return the least wall time in seconds."""
    return min(timeit.repeat(function, number=1, repeat=repeats))


def find_interpreter(peer):
    """Return the path of the Python that runs `peer`, or exit if it is not installed."""
    name = PEER_INTERPRETERS.get(peer, sys.executable)
    return shutil.which(name) or sys.exit(
        f"The {peer} benchmark needs {name}, which is not on the PATH. Install it, or select "
        "benchmarks that do not use this peer."
    )


def time_peer(directory, peer, script, *arguments):
    """Run peers/`script` twice, and return the smaller of the times in seconds that it prints.

    The virtual environment of `peer` is created in `directory` on first use.
    """
    venv = directory / f"{peer}-environment"
    if not (venv / "ready").exists():
        subprocess.run([find_interpreter(peer), "-m", "venv", "--clear", venv], check=True)
        install = [venv / "bin/pip", "install", "--quiet", *PEER_REQUIREMENTS[peer]]
        subprocess.run(install, check=True)
        (venv / "ready").touch()
    command = [venv / "bin/python", PEER_SCRIPT_DIRECTORY / script, *arguments]
    outputs = [measure_command(command).output for _ in range(2)]
    return min(float(re.search(r"seconds (\S+)", output)[1]) for output in outputs)


def make_table(row_count, column_count, missing_fraction=0.0):
    """Return a frame of `id` and scores p0, p1, …, a random `missing_fraction` of them null."""
    table, _ = make_score_table(row_count, column_count)
    if not missing_fraction:
        return table
    rng = np.random.default_rng(1)
    return table.with_columns(
        pl.when(pl.Series(rng.random(row_count) >= missing_fraction)).then(f"p{index}")
        for index in range(column_count)
    )


def ensure_csv(directory, row_count, column_count, missing_fraction=0.0):
    """Return the path of a CSV file of `make_table` in `directory`, writing it if absent."""
    path = directory / f"table-{row_count}-{column_count}-{missing_fraction}.csv"
    if not path.exists():
        make_table(row_count, column_count, missing_fraction).write_csv(path)
    return path


def ensure_site_files(
    directory,
    split_table,
    row_count,
    column_count,
    site_count,
    missing_fraction=0.0,
    common_fraction=1.0,
    labelled=False,
):
    """Return the path of each site's Parquet file under `directory`, writing them if absent.

    `split_table` divides the result of `make_table` among the sites. `common_fraction` of the rows
    keep their IDs, and the others get IDs that are unique to a site. If `labelled`, the first site
    has a label column named `outcome`.
    """
    parameters = [row_count, column_count, site_count, missing_fraction, common_fraction]
    if labelled:
        parameters.append("labelled")
    cache_directory = directory / "-".join([split_table.__name__, *map(str, parameters)])
    paths = [cache_directory / f"site{index}.parquet" for index in range(site_count)]
    if not paths[-1].exists():
        cache_directory.mkdir(exist_ok=True)
        is_common = pl.col("id").str.tail(9).cast(int) < common_fraction * row_count
        site_tables = split_table(make_table(row_count, column_count, missing_fraction), paths)
        for path, table in site_tables.items():
            ids = pl.when(is_common).then("id").otherwise(pl.col("id") + path.stem)
            if labelled and path == paths[0]:
                table = table.with_columns(outcome=pl.col("p0") > 1)
            table.with_columns(ids).write_parquet(path)
    return paths


def measure_study(
    directory,
    row_count,
    column_count,
    site_count,
    *options,
    missing_fraction=0.0,
    common_fraction=1.0,
    repeats=REPEATS,
):
    """Run `suel simulate` with the command-line `options`, on the files of `ensure_site_files`.

    Returns:
        The Measurement of the fastest run, and the most bytes per score that a site sent.
    """
    paths = ensure_site_files(
        directory,
        split_by_rows if "rows" in options else split_by_columns,
        row_count,
        column_count,
        site_count,
        missing_fraction,
        common_fraction,
        labelled="--label" in options,
    )
    if "cohort" in options:
        options = (*options, "--cohort", paths[0])
    command = [*SUEL, "simulate", *paths, "--no-report", "-o", directory / "out", *options]
    measurement = measure_command(command, repeats)
    traffic_report = measurement.output.rpartition("Bytes sent:")[2]
    byte_counts = re.findall(r"site\d+ ([\d,]*\d)", traffic_report)
    max_bytes_sent = max(int(count.replace(",", "")) for count in byte_counts)
    scores_per_site = row_count * column_count / site_count
    return measurement, max_bytes_sent / scores_per_site
