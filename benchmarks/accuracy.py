"""Computes the figures in docs/accuracy.md.

    python benchmarks/accuracy.py simulations coverage
    python benchmarks/accuracy.py tables labels peers --data FOLDER
    python benchmarks/accuracy.py tables labels --data FOLDER --one-against-rest

FOLDER has one subdirectory per table, with scores.csv (`id` and the predictors), labels.csv (`id`
and `label`) and source.json, whose optional keys are `lower_is_positive`, `sources` and
`supervised_auc`. The CSV files may be gzipped. `peers` also reads FOLDER/peers.csv, which has
other tools' ROC-AUC by `dataset`.

With --one-against-rest, each table has several `classes` in its source.json. Its scores.csv has
columns named predictor:class, or it has a votes.csv of `id`, `predictor` and `answer`.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression

import suel
from suel.arrays import Floats
from suel.datasets import SCENARIOS, make_scores

# Each table is fitted without directions, with its documented directions, and after `corrupt_case`.
CONDITIONS = ("published", "declared", "spoiled")
SIMULATED_ROW_COUNTS = (400, 4000)
# With --one-against-rest, only this many of each table's classes are used.
MAX_CLASSES = 3
DRAWS_PER_LABEL_TRIAL = 25


@dataclass(frozen=True)
class BenchmarkCase:
    """A table of scores, the metadata that a fit may use, and the labels that evaluate the fit.

    Attributes:
        name: The table's name in the output.
        columns: The M predictor names.
        scores: The scores (N, M), with NaN where missing.
        labels: 0 or 1 for each row, with NaN if unknown.
        directions: +1 or -1 for each predictor whose direction is declared.
        sources: The source of each predictor, where documented.
        supervised_auc: The ROC-AUC of a supervised baseline, or NaN.
    """

    name: str
    columns: tuple[str, ...]
    scores: Floats
    labels: Floats
    directions: dict[str, int]
    sources: dict[str, str]
    supervised_auc: float

    @property
    def score_table(self) -> suel.Table:
        """The scores as a suel table."""
        return suel.Table.from_array(self.columns, self.scores)

    @property
    def direction_signs(self) -> Floats:
        """The direction (M,) of each predictor, with +1 where undeclared."""
        return np.array([self.directions.get(column, 1) for column in self.columns], dtype=float)

    def fit_model(self, **options: Any) -> suel.Model:
        """Return a model fitted with this case's metadata and the `suel.fit` `options`."""
        model = suel.fit(
            self.score_table, directions=self.directions, sources=self.sources, **options
        )
        assert isinstance(model, suel.Model)
        return model

    def compute_model_auc(self, **options: Any) -> float:
        """Return the ROC-AUC of a model fitted with the `suel.fit` `options`."""
        return compute_roc_auc(self.fit_model(**options).score(self.score_table), self.labels)

    def compute_average_auc(self) -> float:
        """Return the ROC-AUC of the baseline: the unweighted average of signed z-scores."""
        combined_scores = compute_baseline_z_scores(self.scores) @ self.direction_signs
        return compute_roc_auc(combined_scores, self.labels)


def compute_roc_auc(scores: Floats, labels: Floats) -> float:
    """Return the ROC-AUC of `scores` (N,) on the labelled rows. A NaN score counts as 0."""
    negatives, positives = (np.sort(np.nan_to_num(scores[labels == label])) for label in (0, 1))
    lower_counts = negatives.searchsorted(positives, "left")
    lower_or_tied_counts = negatives.searchsorted(positives, "right")
    return float(np.mean(lower_counts + lower_or_tied_counts) / 2 / len(negatives))


def compute_baseline_z_scores(scores: Floats) -> Floats:
    """Return the z-scores of `scores` (N, M), with 0 for missing values.

    A rule that either casts one fixed vote or abstains gets ±1 where it votes.
    """
    z_scores = np.zeros(scores.shape)
    for z_column, column in zip(z_scores.T, scores.T, strict=True):
        present_mask = ~np.isnan(column)
        values = column[present_mask]
        if np.ptp(values):
            z_column[present_mask] = (values - values.mean()) / values.std()
        elif not present_mask.all():
            z_column[present_mask] = 1 if values[0] > 0 else -1
    return z_scores


def read_text_csv(directory: Path, *stems: str) -> pl.DataFrame:
    """Read the first of the CSV files `stems` that `directory` has, with every column as text."""
    paths = (path for stem in stems for path in directory.glob(f"{stem}.csv*"))
    return pl.read_csv(next(paths), infer_schema=False)


def read_labels(directory: Path, ids: pl.Series) -> pl.Series:
    """Return the text label of each of `ids` from labels.csv in `directory`, or null."""
    labels = read_text_csv(directory, "labels")
    return ids.replace_strict(labels["id"], labels["label"], default=None)


def load_case(directory: Path) -> BenchmarkCase:
    """Load the binary table in `directory`, with all its documented directions declared."""
    metadata = json.loads((directory / "source.json").read_text())
    table = read_text_csv(directory, "scores")
    columns = tuple(name for name in table.columns if name != "id")
    reversed_columns = metadata.get("lower_is_positive", [])
    return BenchmarkCase(
        name=directory.name,
        columns=columns,
        scores=table.select(columns).cast(pl.Float64).to_numpy(),
        labels=read_labels(directory, table["id"]).cast(pl.Float64).to_numpy(),
        directions={column: -1 if column in reversed_columns else 1 for column in columns},
        sources=metadata.get("sources", {}),
        supervised_auc=float(metadata.get("supervised_auc", "nan")),
    )


def iter_one_vs_rest_cases(directory: Path) -> Iterator[BenchmarkCase]:
    """Yield a binary case for each of the first classes of the multiclass table in `directory`.

    The scores are each predictor's vote or probability for the class. Predictors that never choose
    the class are dropped, and the class is skipped if fewer than three remain.
    """
    classes = json.loads((directory / "source.json").read_text())["classes"]
    table = read_text_csv(directory, "scores", "votes")
    has_votes = "answer" in table.columns
    if has_votes:
        table = table.pivot("predictor", index="id", values="answer", aggregate_function="first")
    true_classes = read_labels(directory, table["id"])
    for class_name in map(str, classes[:MAX_CLASSES]):
        selector = pl.exclude("id") == class_name if has_votes else pl.col(f"^.*:{class_name}$")
        scores = table.select(selector).cast(pl.Float64)
        scores = scores.select(column for column in scores if column.max())
        if scores.width >= 3:
            yield BenchmarkCase(
                name=f"{directory.name}:{class_name}",
                columns=tuple(scores.columns),
                scores=scores.to_numpy(),
                labels=(true_classes == class_name).cast(pl.Float64).to_numpy(),
                directions=dict.fromkeys(scores.columns, 1),
                sources={},
                supervised_auc=np.nan,
            )


def corrupt_case(case: BenchmarkCase) -> BenchmarkCase:
    """Return a copy of `case` with no metadata, a fifth of its M columns reversed, and bad columns.

    The new columns are M/3 of pure noise, and M/3 near-duplicates of the worst predictor.
    """
    rng = np.random.default_rng(list(case.name.encode()))
    oriented = case.scores * case.direction_signs
    row_count, column_count = oriented.shape
    nonconstant = [z / z.std() for z in compute_baseline_z_scores(oriented).T if z.any()]
    worst_index = int(np.argmin([compute_roc_auc(z, case.labels) for z in nonconstant]))
    noise, jitter = rng.standard_normal((2, row_count, max(2, column_count // 3)))
    duplicates = nonconstant[worst_index][:, np.newaxis] + jitter / 10
    reversed_indices = rng.permutation(column_count)[: max(1, column_count // 5)]
    # Unlike negation, 1 - x also reverses a rule whose only vote is 0.
    oriented[:, reversed_indices] = 1 - oriented[:, reversed_indices]
    scores = np.column_stack([oriented, noise, duplicates])
    columns = tuple(f"x{index}" for index in range(scores.shape[1]))
    return replace(case, columns=columns, scores=scores, directions={}, sources={})


def iter_case_variants(
    args: argparse.Namespace,
) -> Iterator[tuple[BenchmarkCase, BenchmarkCase, BenchmarkCase]]:
    """Yield each table under `args.data` as one case for each of the CONDITIONS."""
    for path in sorted(args.data.glob("*/source.json")):
        directory = path.parent
        cases = (
            iter_one_vs_rest_cases(directory) if args.one_against_rest else [load_case(directory)]
        )
        for case in cases:
            yield replace(case, directions={}), case, corrupt_case(case)


def print_row(*cells: object) -> None:
    """Print `cells` as a row of a Markdown table, with floats to three decimals."""
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|")


def print_header(*column_names: str) -> None:
    """Print a blank line and the header of a Markdown table."""
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_gain_summary(method: str, gains: Any) -> None:
    """Print the mean and minimum of `gains` (tables, conditions) for each condition."""
    print_row(method, *(f"{gain.mean():+.4f} ({gain.min():+.3f})" for gain in np.transpose(gains)))


def compute_coverage(model: suel.Model, reliability: Floats) -> list[float]:
    """Compare the intervals of `model` with the true `reliability` (M,).

    Returns:
        The fraction of reliabilities inside their intervals, the same fraction for their ranks,
        and the mean width of the reliability intervals.
    """
    low, high = np.transpose(list(model.diagnostics.reliability_interval.values()))
    best_rank, worst_rank = np.transpose(list(model.diagnostics.rank_interval.values()))
    ranks = rankdata(-np.abs(reliability))
    is_covered = (low <= reliability) & (reliability <= high)
    is_rank_covered = (best_rank <= ranks) & (ranks <= worst_rank)
    return [float(values.mean()) for values in (is_covered, is_rank_covered, high - low)]


def measure_reliability(model: suel.Model, case: BenchmarkCase) -> Floats:
    """Return the reliability v (M,) of each predictor, computed from all the labels of `case`."""
    assert model.transform is not None
    z_scores = model.transform.standardise_block(case.scores)
    prevalence = np.nanmean(case.labels)
    negative_mean, positive_mean = (
        np.ma.masked_invalid(z_scores[case.labels == label]).mean(0).filled(0) for label in (0, 1)
    )
    reliability: Floats = (positive_mean - negative_mean) * np.sqrt(prevalence * (1 - prevalence))
    return reliability


def benchmark_tables(args: argparse.Namespace) -> None:
    """Print each method's ROC-AUC gain over the average on real tables, and interval coverage."""
    gains: dict[str, list[Any]] = {method: [] for method in ("auto", "mf", "cqo", "eigen")}
    coverages = []
    fit_test_pass_count = 0
    print_header("table", "rows × predictors", *CONDITIONS, "supervised")
    for variants in iter_case_variants(args):
        baseline_aucs = np.array([variant.compute_average_auc() for variant in variants])
        for method, method_gains in gains.items():
            aucs = np.array([variant.compute_model_auc(method=method) for variant in variants])
            method_gains.append(aucs - baseline_aucs)
        cells = (
            f"{baseline + gain:.3f} ({gain:+.3f})"
            for baseline, gain in zip(baseline_aucs, gains["auto"][-1], strict=True)
        )
        _, case, _ = variants
        shape = f"{len(case.scores):,} × {len(case.columns)}"
        print_row(case.name, shape, *cells, case.supervised_auc)
        model = case.fit_model()
        coverages.append(compute_coverage(model, measure_reliability(model, case)))
        fit_test_pass_count += bool(model.diagnostics.model_fits)
    print_header("method", *CONDITIONS)
    for method, method_gains in gains.items():
        print_gain_summary(method, method_gains)
    print_header("tables that pass the fit test", "v covered", "rank covered", "width")
    print_row(fit_test_pass_count, *np.mean(coverages, 0))


def benchmark_labels(args: argparse.Namespace) -> None:
    """Print the ROC-AUC gain from 10, 50 and 200 labels, on random and on suggested rows."""
    results: dict[tuple[int, bool], list[Any]] = {
        setting: [] for setting in itertools.product((10, 50, 200), (False, True))
    }
    seeds = range(args.draws // DRAWS_PER_LABEL_TRIAL)
    for _, case, _ in iter_case_variants(args):
        for (label_count, use_suggest), trials in results.items():
            trials.append([run_label_trial(case, label_count, use_suggest, seed) for seed in seeds])
    print_header(
        "labels", "gain", "worst loss to no labels", "logistic regression's gain", "covered"
    )
    for (label_count, use_suggest), trials in results.items():
        # Each array is (tables, seeds).
        gain, unlabelled_gain, logistic_gain, is_covered = np.moveaxis(np.array(trials), 2, 0)
        print_row(
            f"{label_count} {'suggested' if use_suggest else 'random'}",
            f"{gain.mean():+.3f}",
            (unlabelled_gain - gain).mean(1).max(),
            f"{logistic_gain.mean():+.3f}",
            np.nanmean(is_covered),
        )


def run_label_trial(
    case: BenchmarkCase, label_count: int, use_suggest: bool, seed: int
) -> list[float]:
    """Label `label_count` rows of a random half of `case` in two rounds, and test on the rest.

    The rows are chosen by `Model.suggest` if `use_suggest`, and otherwise at random.

    Returns:
        The test ROC-AUC gain over the average for suel with the labels, suel without them and
        logistic regression; then whether the model's ROC-AUC interval covers its test ROC-AUC,
        or NaN if it gives no interval.
    """
    labelled_rows = np.random.default_rng(seed).permutation(np.flatnonzero(~np.isnan(case.labels)))
    train_rows = labelled_rows[: len(labelled_rows) // 2]
    train_labels = np.full(len(case.labels), np.nan)
    test_labels = case.labels.copy()
    test_labels[train_rows] = np.nan

    batch_size = label_count // 2
    model = unlabelled_model = case.fit_model()
    for _ in range(2):
        candidates = train_rows[np.isnan(train_labels[train_rows])]
        if use_suggest:
            selected = candidates[model.suggest(case.scores[candidates], batch_size)]
        else:
            selected = candidates[:batch_size]
        train_labels[selected] = case.labels[selected]
        model = case.fit_model(labels=train_labels)

    z_scores = compute_baseline_z_scores(case.scores)
    average_scores = z_scores @ case.direction_signs
    train_mask = ~np.isnan(train_labels)
    # Logistic regression needs both classes, and otherwise falls back to the average.
    logistic_scores = average_scores
    if np.ptp(train_labels[train_mask]):
        classifier = LogisticRegression(max_iter=1000)
        classifier.fit(z_scores[train_mask], train_labels[train_mask])
        logistic_scores = classifier.decision_function(z_scores)

    table = case.score_table
    predictions = model.score(table), unlabelled_model.score(table), logistic_scores
    aucs = [compute_roc_auc(scores, test_labels) for scores in predictions]
    baseline_auc = compute_roc_auc(average_scores, test_labels)
    is_covered = np.nan
    if model.performance and not model.performance.withheld:
        low, high = model.performance.roc_auc_interval
        is_covered = low <= aucs[0] <= high
    return [*(auc - baseline_auc for auc in aucs), is_covered]


def benchmark_peers(args: argparse.Namespace) -> None:
    """Print the mean ROC-AUC of `auto` and of each tool in peers.csv, best first."""
    peer_aucs = pl.read_csv(args.data / "peers.csv")
    cases = [load_case(args.data / name) for name in peer_aucs["dataset"]]
    suel_aucs = np.array([replace(case, directions={}).compute_model_auc() for case in cases])
    print_header("tool", "mean ROC-AUC", f"tables of {len(cases)} on which it beats auto")
    print_row("auto", suel_aucs.mean(), "")
    for tool in sorted(peer_aucs.drop("dataset"), key=lambda tool: -tool.to_numpy().mean()):
        aucs = tool.to_numpy()
        print_row(tool.name, aucs.mean(), (aucs > suel_aucs.round(3)).sum())


def benchmark_simulations(args: argparse.Namespace) -> None:
    """Print the mean ROC-AUC of `auto`, the average and the optimal weights in each scenario."""
    print_header("rows", "scenario", "auto", "average", "optimal", "auto's shortfall")
    for row_count in SIMULATED_ROW_COUNTS:
        shortfalls = []
        for scenario in SCENARIOS:
            aucs = []
            for seed in range(args.draws):
                sample = make_scores(scenario, row_count, seed=[scenario, row_count, seed])
                z_scores = compute_baseline_z_scores(sample.scores)
                predictions = (
                    suel.fit(sample.scores).score(sample.scores),
                    z_scores.sum(1),
                    z_scores @ sample.optimal_weights,
                )
                labels = sample.labels.astype(float)
                aucs.append([compute_roc_auc(scores, labels) for scores in predictions])
            auto_auc, average_auc, optimal_auc = np.mean(aucs, 0)
            shortfall = optimal_auc - auto_auc
            shortfalls.append(shortfall)
            print_row(
                f"{row_count:,}", scenario, auto_auc, average_auc, optimal_auc, f"{shortfall:.4f}"
            )
        print_row(f"{row_count:,}", "mean", "", "", "", f"{np.mean(shortfalls):.4f}")


def benchmark_coverage(args: argparse.Namespace) -> None:
    """Print the intervals' coverage and the fit test's pass rate in each simulated scenario."""
    print_header("rows", "scenario", "v covered", "rank covered", "width", "fit test passed")
    for row_count, scenario in itertools.product(SIMULATED_ROW_COUNTS, SCENARIOS):
        results = []
        for seed in range(args.draws):
            sample = make_scores(scenario, row_count, seed=[scenario, row_count, seed])
            model = suel.fit(sample.scores)
            passed_fit_test = bool(model.diagnostics.model_fits)
            results.append([*compute_coverage(model, sample.reliability), passed_fit_test])
        print_row(f"{row_count:,}", scenario, *np.mean(results, 0))


REAL_DATA_BENCHMARKS = {
    "tables": benchmark_tables,
    "labels": benchmark_labels,
    "peers": benchmark_peers,
}
BENCHMARKS = REAL_DATA_BENCHMARKS | {
    "simulations": benchmark_simulations,
    "coverage": benchmark_coverage,
}


def main() -> None:
    """Run the benchmarks named on the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=list(BENCHMARKS))
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--one-against-rest", action="store_true")
    parser.add_argument(
        "--draws",
        type=int,
        default=100,
        help=f"`labels` runs one trial per {DRAWS_PER_LABEL_TRIAL} draws",
    )
    args = parser.parse_args()
    has_tables = args.data and any(args.data.glob("*/source.json"))
    if REAL_DATA_BENCHMARKS.keys() & args.parts and not has_tables:
        parser.error("--data must be a directory that contains */source.json")
    if args.draws < DRAWS_PER_LABEL_TRIAL:
        parser.error(f"--draws must be at least {DRAWS_PER_LABEL_TRIAL}, got {args.draws}")
    for name in args.parts:
        BENCHMARKS[name](args)


if __name__ == "__main__":
    main()
