"""Accuracy and log loss on real multiclass tables, locally and in private studies.

python benchmarks/classes.py FOLDER [--repeats 5]

FOLDER has one subdirectory per table, with labels.csv.gz (id, label), a source.json that lists the
`classes`, and votes.csv.gz (id, predictor, answer) or scores.csv.gz (id, predictor:class, …).
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import suel
from suel.evaluation import evaluate
from suel.io.labels.alignment import attach_labels
from suel.multiclass.supervision import compute_correctness
from suel_tools import LocalFederation
from support.consortium import split_by_rows

SITES = ["east", "north", "south"]
LABEL_COUNT = 200


def load_table(directory):
    """Return the multiclass table of votes or probabilities in `directory`, with its labels."""
    classes = json.loads((directory / "source.json").read_text())["classes"]
    votes_path = directory / "votes.csv.gz"
    if votes_path.exists():
        table = suel.read(votes_path, classes=classes, long="id,predictor,answer")
    else:
        table = suel.read(directory / "scores.csv.gz", classes=classes)
    return attach_labels(table, directory / "labels.csv.gz")


def compute_accuracy(scores, labels):
    """Return the accuracy of the class `scores` (N, K) on the rows whose label is not NaN."""
    is_labelled = ~np.isnan(labels)
    labelled_scores = np.nan_to_num(scores)[is_labelled]
    return compute_correctness(labelled_scores, labels[is_labelled].astype(int)).mean()


def compute_supervised_accuracy(table):
    """Fit `table` with the labels of LABEL_COUNT random rows, and return the others' accuracy."""
    train_mask = np.random.default_rng(0).permutation(len(table.labels)) < LABEL_COUNT
    model = suel.fit(replace(table, labels=np.where(train_mask, table.labels, np.nan)))
    return compute_accuracy(model.score(table), np.where(train_mask, np.nan, table.labels))


def compute_study_accuracies(table):
    """Return the accuracy of a row study's model, and of a column study's joint scores."""
    frame = pl.DataFrame(np.vstack([*table.batches()]), list(table.names)).with_row_index("id")
    row_tables = split_by_rows(frame, SITES)
    with LocalFederation(row_tables, classes=table.classes, split="rows") as federation:
        row_accuracy = compute_accuracy(federation.fit().score(table), table.labels)

    # A predictor has one column per class, and all of them must be at the same site.
    columns_by_predictor = np.reshape(table.names, (-1, len(table.classes)))
    columns_by_site = np.array_split(columns_by_predictor, len(SITES))
    column_tables = {
        site: frame.select("id", *columns.ravel())
        for site, columns in zip(SITES, columns_by_site, strict=True)
    }
    with LocalFederation(column_tables, classes=table.classes, joint_scores=True) as federation:
        federation.fit()
        column_accuracy = compute_accuracy(federation.outcomes[SITES[0]].scores, table.labels)
    return row_accuracy, column_accuracy


def main():
    """Print one line of accuracies and log losses for each table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, metavar="folder")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print("table | size | vote | suel | log loss | the vote's | with labels | rows | columns")
    for directory in sorted(path.parent for path in arguments.directory.glob("*/labels.csv.gz")):
        table = load_table(directory)
        suel_metrics, vote_metrics = evaluate(table, table.labels).methods.values()
        study_accuracies = [compute_study_accuracies(table) for _ in range(arguments.repeats)]
        shape = f"{len(table.labels):,} × {len(table.predictor_names)} × {len(table.classes)}"
        figures = (
            vote_metrics.accuracy,
            suel_metrics.accuracy,
            suel_metrics.log_loss,
            vote_metrics.log_loss,
            compute_supervised_accuracy(table),
            *np.mean(study_accuracies, axis=0),
        )
        cells = (f"{figure:.3f}" for figure in figures)
        print(directory.name, shape, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
