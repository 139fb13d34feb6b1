"""How often the drift checks reject a valid batch of new rows, and how often a corrupted one.

python benchmarks/new_rows.py FOLDER

FOLDER has one subdirectory per table, with scores.csv.gz (id, …) and labels.csv.gz (id, label).
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

import suel
from suel.io.labels.alignment import align_labels

BATCH_SIZES = (25, 500)


def iter_test_batches(model, scores, labels, rng):
    """Yield (description, rows) for valid selections of `scores` (N, M), then corrupted copies.

    Each corruption is applied in turn to the three predictors with the largest weights in `model`.
    """
    for _ in range(5):
        yield "drawn at random", rng.permutation(scores)
    yield "positive rows only", scores[labels == 1]
    yield "negative rows only", scores[labels == 0]
    combined_scores = np.nan_to_num(model.score(scores, allow_drift=True))
    yield "the top of the ranking", scores[np.argsort(-combined_scores)]
    corruptions = {
        "a column times 100": lambda column: column * 100,
        "a column over 100": lambda column: column / 100,
        "a column reversed": lambda column: np.nanmax(column) + np.nanmin(column) - column,
        "a column shuffled": rng.permutation,
        "a column emptied": lambda column: column * np.nan,
    }
    for column_index in np.argsort(-np.abs([*model.weights.values()]))[:3]:
        for description, corrupt_column in corruptions.items():
            corrupted = scores.copy()
            corrupted[:, column_index] = corrupt_column(scores[:, column_index])
            yield description, corrupted


def is_rejected(model, batch):
    """Return whether `model.check` raises an InputError for the rows in `batch`."""
    try:
        model.check(batch)
    except suel.InputError:
        return True
    return False


def main():
    """Fit half of each table, and print the rejection rates of batches from the other half."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, metavar="folder")
    arguments = parser.parse_args()
    rng = np.random.default_rng(1)
    rejections = defaultdict(list)
    for path in sorted(arguments.directory.glob("*/scores.csv.gz")):
        table = suel.read(path, missing="none")
        scores = np.vstack([*table.batches()])
        labels = align_labels(path.with_name("labels.csv.gz"), table)
        train_rows, test_rows = np.array_split(rng.permutation(len(scores)), 2)
        model = suel.fit(scores[train_rows])
        batches = iter_test_batches(model, scores[test_rows], labels[test_rows], rng)
        for description, batch in batches:
            results = [is_rejected(model, batch[:size]) for size in BATCH_SIZES]
            rejections[description].append(results)
    for description, results in rejections.items():
        rates = " | ".join(f"{rate:.0%}" for rate in np.mean(results, 0))
        print(f"| {description} | {rates} |")


if __name__ == "__main__":
    main()
