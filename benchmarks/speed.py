"""Times suel beside its peers, in one run. Linux only; leave the machine idle.

python benchmarks/speed.py FOLDER [PART ...] [--seed N]

FOLDER caches the generated tables and the peers' virtual environments. SPU's needs python3.11.
The seed selects random table shapes, so that no code can be tuned to them.
"""

import argparse
import itertools
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

import suel
from resource_usage import measure_command
from speed_harness import (
    REPEATS,
    ensure_csv,
    ensure_site_files,
    format_usage,
    make_table,
    measure_study,
    print_header,
    print_row,
    sample_shapes,
    time_function,
    time_peer,
)
from suel.report import render
from suel_tools import LocalFederation
from support.consortium import SUEL, make_score_table, split_by_columns, split_by_rows
from support.multiclass_data import make_crowd_answers

TALL_SHAPE = (1_000_000, 51)
WIDE_SHAPE = (100_000, 501)
USAGE_COLUMNS = ("s", "CPU s", "peak MB")
# The I/O baseline of `suel fit`: read a CSV file, and write two of its columns.
POLARS_BASELINE = "import polars as pl, sys; pl.read_csv(sys.argv[1])[:, :2].write_csv(sys.argv[2])"


def format_shape(row_count, column_count, missing_fraction=0):
    """Return a table's label, such as "1,000 × 50, half missing"."""
    label = f"{row_count:,} × {column_count}"
    if not missing_fraction:
        return label
    amount = "half" if missing_fraction == 0.5 else f"{missing_fraction:.0%}"
    return f"{label}, {amount} missing"


def fit_and_score(scores):
    """Fit a model to the array `scores`, and return its combined score for each row."""
    return suel.fit(scores).score(scores)


def benchmark_peers(directory, rng):
    """Print the cost of a whole study beside that of SPU's secure cross-correlations."""
    columns = "table", "sites", "SPU s", "suel s", "CPU s", "peak MB", "bytes a score", "ratio"
    print_header("A whole study against SPU's bare computation", *columns)
    for shape in [TALL_SHAPE, *sample_shapes(TALL_SHAPE, WIDE_SHAPE, rng, 2), WIDE_SHAPE]:
        peer_seconds = time_peer(directory, "spu", "spu_correlation.py", *shape)
        for site_count in (3, 5):
            usage, bytes_per_score = measure_study(directory, *shape, site_count)
            print_row(
                format_shape(*shape),
                site_count,
                f"{peer_seconds:.1f}",
                *format_usage(usage),
                f"{bytes_per_score:.1f}",
                f"{peer_seconds / usage.wall_seconds:.1f}x",
            )


def benchmark_arrays(directory, rng):
    """Print the time to fit and score an array, beside scikit-learn's PCA and Snorkel."""
    print_header("suel.fit(x).score(x)", "table", "peer", "peer s", "suel s", "ratio")
    random_shapes = sample_shapes((2_000_000, 10), (100_000, 500), rng, 2)
    shapes = [(800_000, 40), *random_shapes, (100_000, 500)]
    for shape, order in itertools.product(shapes, ["c", "fortran"]):
        scores = make_table(*shape).drop("id").to_numpy(order=order)
        peer_seconds = time_function(lambda scores=scores: PCA(1).fit_transform(scale(scores)))
        suel_seconds = time_function(partial(fit_and_score, scores))
        print_row(
            f"{format_shape(*shape)}, {order} order",
            "scaled PCA",
            f"{peer_seconds:.2f}",
            f"{suel_seconds:.3f}",
            f"{peer_seconds / suel_seconds:.1f}x",
        )

    votes = (make_table(200_000, 50).drop("id").to_numpy(order="c") > 0.5).astype(float)
    np.save(directory / "votes.npy", votes)
    peer_seconds = time_peer(directory, "snorkel", "snorkel_labels.py", directory / "votes.npy")
    suel_seconds = time_function(partial(fit_and_score, votes))
    print_row(
        "200,000 × 50 votes",
        "Snorkel",
        f"{peer_seconds:.2f}",
        f"{suel_seconds:.3f}",
        f"{peer_seconds / suel_seconds:.0f}x",
    )


def benchmark_matching(directory, rng):
    """Print the cost of `--match intersect` beside SPU's PSI, and of `any` beside `same`."""
    columns = *USAGE_COLUMNS, "bytes a score", "ratio"
    title = "Three sites, with four fifths of their IDs in common"
    print_header(title, "study", "peer s", *columns)
    for row_count in (50_000, 1_000_000):
        paths = ensure_site_files(directory, split_by_columns, row_count, 6, 3, common_fraction=0.8)
        id_paths = [path.with_suffix(".csv") for path in paths]
        for path, id_path in zip(paths, id_paths, strict=True):
            pl.read_parquet(path, columns=["id"]).write_csv(id_path)
        peer_seconds = time_peer(directory, "spu", "spu_intersection.py", *id_paths)
        usage, bytes_per_score = measure_study(
            directory, row_count, 6, 3, "--match", "intersect", common_fraction=0.8
        )
        print_row(
            f"{row_count:,} × 6, intersect",
            f"{peer_seconds:.1f}",
            *format_usage(usage),
            f"{bytes_per_score:.1f}",
            f"{peer_seconds / usage.wall_seconds:.1f}x",
        )

    title = "1,000,000 × 51 with joint scores, and its time over that of `same`"
    print_header(title, "study", *columns)
    baseline_seconds = None
    for match, common_fraction in [("same", 1.0), ("any", 1.0), ("any", 0.8)]:
        options = "--joint-scores", "--match", match
        usage, bytes_per_score = measure_study(
            directory, 1_000_000, 51, 3, *options, common_fraction=common_fraction, repeats=1
        )
        baseline_seconds = baseline_seconds or usage.wall_seconds
        print_row(
            f"{match}, {common_fraction:.0%} common",
            *format_usage(usage),
            f"{bytes_per_score:.1f}",
            f"{usage.wall_seconds / baseline_seconds:.1f}",
        )


def predict_classes(answers, class_count):
    """Return the predicted class of each item in the long frame `answers`."""
    table = suel.read(answers, long="item,worker,answer", classes=range(class_count))
    return suel.fit(table).predict(table)


def benchmark_classes(directory, rng):
    """Print the time to aggregate crowd votes, beside crowd-kit's Dawid-Skene."""
    title = "1,000,000 votes, from a long frame to classes"
    print_header(title, "crowd", "Dawid-Skene s", "suel s", "ratio")
    path = directory / "crowd.parquet"
    for item_count, worker_count, votes_per_item, class_count in [
        (200_000, 2000, 5, 5),
        (100_000, 200, 10, 10),
        (100_000, 20, 10, 4),
    ]:
        answers, *_ = make_crowd_answers(item_count, worker_count, votes_per_item, class_count)
        answers.write_parquet(path)
        peer_seconds = time_peer(directory, "crowd-kit", "crowd_kit.py", path)
        suel_seconds = time_function(partial(predict_classes, answers, class_count))
        print_row(
            f"{worker_count:,} workers, {votes_per_item} an item, {class_count} classes",
            f"{peer_seconds:.2f}",
            f"{suel_seconds:.3f}",
            f"{peer_seconds / suel_seconds:.0f}x",
        )


def benchmark_commands(directory, rng):
    """Print the cost of `suel fit` beside polars' CSV I/O, and that of the other commands."""
    output = directory / "out"
    print_header("suel fit --no-report on a CSV", "table", "polars s", "suel s", "CPU s", "peak MB")
    (random_shape,) = sample_shapes((300_000, 50), (20_000, 1000), rng, 1)
    for shape in [
        (15_000, 21, 0),
        (1_000_000, 50, 0),
        (300_000, 50, 0.5),
        (*random_shape, 0),
        (20_000, 1000, 0),
    ]:
        path = ensure_csv(directory, *shape)
        baseline_command = [sys.executable, "-c", POLARS_BASELINE, path, directory / "bare.csv"]
        baseline = measure_command(baseline_command, REPEATS)
        usage = measure_command([*SUEL, "fit", path, "--no-report", "-o", output], REPEATS)
        print_row(format_shape(*shape), f"{baseline.wall_seconds:.2f}", *format_usage(usage))

    print_header("Other commands, at 15,000 × 21", "command", *USAGE_COLUMNS)
    table_path = ensure_csv(directory, 15_000, 21)
    tiny_path = ensure_csv(directory, 200, 5)
    labels_path = directory / "labels.csv"
    table, labels = make_score_table(15_000, 21)
    table.select("id", label=pl.Series(labels)).write_csv(labels_path)
    commands = {
        "--help": ["--help"],
        "start-up: fit on 200 × 5": ["fit", tiny_path, "--no-report", "-o", output],
        "fit, with its report": ["fit", table_path, "-o", output],
        "score": ["score", output / "model.json", table_path, "-o", directory / "scored.csv"],
        "evaluate": ["evaluate", table_path, labels_path, "--no-report", "-o", output],
        "fit --labels": ["fit", table_path, "--labels", labels_path, "--no-report", "-o", output],
        "suggest": ["suggest", table_path, "-o", directory / "to-label.csv"],
        "demo": ["demo", "-o", output],
    }
    for name, arguments in commands.items():
        print_row(name, *format_usage(measure_command([*SUEL, *arguments], REPEATS)))
    usage, _ = measure_study(directory, 15_000, 21, 3)
    print_row("simulate", *format_usage(usage))


def benchmark_features(directory, rng):
    """Print the time of each feature of the Python API, for four table shapes."""
    dense_shapes = [(500, 10), *sample_shapes((500_000, 20), (10_000, 800), rng, 2)]
    (sparse_shape,) = sample_shapes((200_000, 30), (20_000, 200), rng, 1)
    shapes = [*((*shape, 0) for shape in dense_shapes), (*sparse_shape, 0.9)]
    timings = [time_features(directory, *shape) for shape in shapes]
    print_header("Seconds in Python", "feature", *(format_shape(*shape) for shape in shapes))
    for feature in timings[0]:
        print_row(feature, *(f"{seconds[feature]:.3f}" for seconds in timings))


def time_features(directory, row_count, column_count, missing_fraction):
    """Return the seconds that each API feature takes on one generated table, by feature name."""
    frame = make_table(row_count, column_count, missing_fraction)
    _, labels = make_score_table(row_count, column_count)
    known_labels = dict(enumerate(labels[:200].astype(int).tolist()))
    scores = frame.drop("id").to_numpy()
    model = suel.fit(scores)
    combined_scores = model.score(scores)
    votes = frame.with_columns(pl.exclude("id").round().clip(0, 2))
    vote_table = suel.read(votes, classes=range(3))
    long_frame = frame.unpivot(index="id").drop_nulls()

    csv_path = ensure_csv(directory, row_count, column_count, missing_fraction)
    frame.write_ndjson(jsonl_path := directory / "table.jsonl")
    frame.write_parquet(parquet_path := directory / "table.parquet")
    part_paths = [directory / "first.parquet", directory / "second.parquet"]
    for path, part in split_by_columns(frame, part_paths).items():
        part.write_parquet(path)

    features = {
        "fit and score": lambda: fit_and_score(scores),
        "fit with 200 labels": lambda: suel.fit(scores, labels=known_labels),
        "suggest": lambda: model.suggest(scores),
        "check new rows": lambda: model.check(scores),
        "report": lambda: render(model, scores=combined_scores),
        "three classes": lambda: suel.fit(vote_table).predict(vote_table),
        "read CSV": lambda: suel.read(csv_path),
        "read Parquet": lambda: suel.read(parquet_path),
        "read two files": lambda: suel.read(part_paths),
        "read JSON lines": lambda: suel.read(jsonl_path),
        "read long form": lambda: suel.read(long_frame, long="id,variable,value"),
    }
    return {name: time_function(function, repeats=2) for name, function in features.items()}


def benchmark_methods(directory, rng):
    """Print the time of `suel.fit` with each method, for four array shapes."""
    shapes = [(500, 10, 0), (1_000_000, 50, 0), (200_000, 50, 0.5), (10_000, 1000, 0)]
    shape_labels = [format_shape(*shape) for shape in shapes]
    print_header("Seconds for suel.fit on an array", "method", *shape_labels)
    arrays = [make_table(*shape).drop("id").to_numpy(order="c") for shape in shapes]
    for method in ("auto", "mf", "cqo", "eigen", "average", "spectral"):
        # The spectral method takes binary votes.
        inputs = (np.sign(array - 0.5) if method == "spectral" else array for array in arrays)
        timings = (time_function(partial(suel.fit, array, method), repeats=2) for array in inputs)
        print_row(method, *(f"{seconds:.3f}" for seconds in timings))
    widest_array = make_table(10_000, 5000).drop("id").to_numpy()
    seconds = time_function(partial(suel.fit, widest_array), repeats=1)
    print(f"\n10,000 × 5,000 takes {seconds:.0f} s.")


def benchmark_studies(directory, rng):
    """Print the cost of a study with each main option, and at several sizes."""
    print_header("Studies of every kind", "study", *USAGE_COLUMNS, "bytes a score")
    # Each value is ((rows, columns, sites), command-line options, fraction of missing values).
    studies = {
        "200,000 × 51, three sites": ((200_000, 51, 3), [], 0),
        "with --exact": ((200_000, 51, 3), ["--exact"], 0),
        "with joint scores": ((200_000, 51, 3), ["--joint-scores"], 0),
        "with --match cohort": ((200_000, 51, 3), ["--match", "cohort"], 0),
        "with --privacy scores": ((200_000, 51, 3), ["--privacy", "scores"], 0),
        "with a tenth missing": ((200_000, 51, 3), [], 0.1),
        "with labels": ((200_000, 51, 3), ["--label", "outcome"], 0),
        "split by rows": ((200_000, 51, 3), ["--split", "rows"], 0),
        "with --match intersect": ((200_000, 51, 3), ["--match", "intersect"], 0),
        "with --match any": ((200_000, 51, 3), ["--match", "any"], 0),
        "with --match any, five sites": ((200_000, 51, 5), ["--match", "any"], 0),
        "5,000,000 × 51": ((5_000_000, 51, 3), [], 0),
        "20,000 × 100, 50 sites": ((20_000, 100, 50), [], 0),
        "100,000 × 100, 10 sites, split by rows": ((100_000, 100, 10), ["--split", "rows"], 0),
    }
    for name, (shape, options, missing_fraction) in studies.items():
        usage, bytes_per_score = measure_study(
            directory, *shape, *options, missing_fraction=missing_fraction, repeats=1
        )
        print_row(name, *format_usage(usage), f"{bytes_per_score:.1f}")


def benchmark_growth(directory, rng):
    """Print the factor by which CPU time grows with ten times the rows or the sites."""

    def time_fit(row_count):
        """Return the CPU seconds of `suel fit` on a CSV file of `row_count` rows."""
        path = ensure_csv(directory, row_count, 21)
        command = [*SUEL, "fit", path, "--no-report", "-o", directory / "out"]
        return measure_command(command).cpu_seconds

    def time_study(options, row_count):
        """Return the CPU seconds of a three-site study with the command-line `options`."""
        usage, _ = measure_study(directory, row_count, 21, 3, *options, repeats=1)
        return usage.cpu_seconds

    def time_row_study(site_count):
        """Return the CPU seconds of an in-process row study with 1,000 rows per site."""
        sites = [f"site{index}" for index in range(site_count)]
        tables = split_by_rows(make_table(1000 * site_count, 21), sites)

        def run_study():
            with LocalFederation(tables, split="rows") as federation:
                federation.fit()

        return min(timeit.repeat(run_study, timer=time.process_time, number=1, repeat=2))

    title = "Ten times the size, at 21 columns"
    print_header(title, "path", "size", "CPU s", "for ten times", "ratio")
    time_row_study(3)  # Warm up, so that no measurement includes imports.
    workloads = {
        "fit on a CSV": (time_fit, 300_000),
        "column study": (partial(time_study, []), 300_000),
        "joint scores": (partial(time_study, ["--joint-scores"]), 300_000),
        "cohort": (partial(time_study, ["--match", "cohort"]), 300_000),
        "row study": (partial(time_study, ["--split", "rows"]), 300_000),
        "intersect": (partial(time_study, ["--match", "intersect"]), 300_000),
        "any": (partial(time_study, ["--match", "any"]), 100_000),
        "sites of a row study": (time_row_study, 10),
    }
    for name, (time_workload, size) in workloads.items():
        base_seconds = time_workload(size)
        scaled_seconds = time_workload(10 * size)
        figures = base_seconds, scaled_seconds, scaled_seconds / base_seconds
        print_row(name, f"{size:,}", *(f"{figure:.1f}" for figure in figures))


def benchmark_large_table(directory, rng):
    """Print the cost of `suel fit` and `suel score` on 20 million rows in 20 Parquet files."""
    dataset = directory / "large"
    dataset.mkdir(exist_ok=True)
    table = make_table(1_000_000, 50).with_columns(pl.exclude("id").round(3))
    for index in range(20):
        path = dataset / f"{index}.parquet"
        if not path.exists():
            table.with_columns(pl.col("id") + f"-{index}").write_parquet(path)
    print_header("20,000,000 × 50 from Parquet", "command", *USAGE_COLUMNS)
    output = directory / "out"
    for arguments in (
        ["fit", dataset, "--no-report", "-o", output],
        ["score", output / "model.json", dataset, "-o", output / "new.csv"],
    ):
        print_row(arguments[0], *format_usage(measure_command([*SUEL, *arguments])))


# Each takes the cache directory, and a random generator for table shapes.
BENCHMARKS = {
    "peers": benchmark_peers,
    "arrays": benchmark_arrays,
    "matching": benchmark_matching,
    "classes": benchmark_classes,
    "commands": benchmark_commands,
    "features": benchmark_features,
    "methods": benchmark_methods,
    "studies": benchmark_studies,
    "growth": benchmark_growth,
    "large": benchmark_large_table,
}


def main():
    """Run the benchmarks named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, metavar="folder")
    parser.add_argument("parts", nargs="*", help=", ".join(BENCHMARKS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or BENCHMARKS:
        BENCHMARKS[name](arguments.directory.resolve(), np.random.default_rng(arguments.seed))


if __name__ == "__main__":
    main()
