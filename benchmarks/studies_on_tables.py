"""What a study's privacy costs in ROC-AUC: each real table, split among four sites.

python benchmarks/studies_on_tables.py FOLDER [--epsilon E] [--repeats 5]

FOLDER has one subdirectory per table, with scores.csv.gz (id, …), labels.csv.gz (id, label) and a
source.json that lists the columns in which `lower_is_positive`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import suel
from suel.io.labels.alignment import align_labels
from suel_tools import LocalFederation
from support.consortium import join_site_tables, split_by_columns, split_by_rows

SITES = ["east", "north", "south", "west"]
STUDY_OPTIONS = {
    "rows": {"split": "rows"},
    "columns": {"joint_scores": True},
    "partial": {"joint_scores": True, "match": "any"},
}
MIN_LARGE_TABLE_ROWS = 2000
MAX_COLUMNS = 70


def load_oriented_table(directory):
    """Return the shuffled table in `directory`, with higher meaning positive, and its labels.

    The `id` column is the row's index in the labels.
    """
    table = suel.read(next(directory.glob("scores.*")), missing="none")
    metadata = json.loads((directory / "source.json").read_text())
    reversed_columns = metadata.get("lower_is_positive", [])
    signs = [-1 if name in reversed_columns else 1 for name in table.names]
    scores = np.vstack([*table.batches()]) * signs
    order = np.random.default_rng(0).permutation(len(scores))
    frame = pl.DataFrame(scores[order], list(table.names), orient="row").with_row_index("id")
    return frame, align_labels(next(directory.glob("labels.*")), table)[order]


def declare_directions(frame):
    """Return `frame` as a suel table in which every predictor is declared higher-is-positive."""
    return suel.read(frame, higher=frame.columns[1:], missing="none")


def split_among_sites(frame, kind):
    """Return each site's part of `frame`. If `kind` is "partial", it keeps a random 60% of rows."""
    split_table = split_by_rows if kind == "rows" else split_by_columns
    row_fraction = 0.6 if kind == "partial" else 1
    rng = np.random.default_rng(0)
    return {
        site: table.filter(rng.random(len(table)) < row_fraction)
        for site, table in split_table(frame, SITES).items()
    }


def compute_study_scores(site_tables, test_frame, kind, epsilon):
    """Run one private study of `site_tables`, and return the scores of the rows of `test_frame`.

    In a column split, `test_frame` must hold the first site's rows, sorted by ID.
    """
    tables = {site: declare_directions(table) for site, table in site_tables.items()}
    with LocalFederation(tables) as federation:
        model = federation.fit(epsilon=epsilon, **STUDY_OPTIONS[kind])
    if kind == "rows":
        return model.score(declare_directions(test_frame), allow_drift=True)
    outcome = federation.outcomes[SITES[0]]
    return outcome.scores[np.argsort(outcome.ids.cast(int).to_numpy())]


def compute_auc_changes(frame, labels, kind, epsilon, repeats):
    """Return the ROC-AUC of each of `repeats` studies of `frame`, minus that of a pooled fit.

    For a small table, the pooled fit is the unweighted average.
    """
    site_tables = split_among_sites(frame, kind)
    pooled_frame = test_frame = frame
    sources = None
    if kind != "rows":
        pooled_frame = join_site_tables(site_tables, "full").sort("id")
        sources = {name: site for site, table in site_tables.items() for name in table.columns[1:]}
        first_site_ids = site_tables[SITES[0]]["id"]
        test_frame = pooled_frame.filter(pl.col("id").is_in(first_site_ids.implode()))
    test_labels = labels[test_frame["id"]]
    is_labelled = ~np.isnan(test_labels)

    method = "average" if len(frame) < MIN_LARGE_TABLE_ROWS else "auto"
    pooled_model = suel.fit(declare_directions(pooled_frame), method, sources=sources)
    pooled_scores = pooled_model.score(declare_directions(test_frame), allow_drift=True)
    study_scores = [
        compute_study_scores(site_tables, test_frame, kind, epsilon) for _ in range(repeats)
    ]
    pooled_auc, *study_aucs = (
        roc_auc_score(test_labels[is_labelled], np.nan_to_num(scores)[is_labelled])
        for scores in (pooled_scores, *study_scores)
    )
    return np.array(study_aucs) - pooled_auc


def main():
    """Print the change in ROC-AUC for each table, then a summary by table size and study kind."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, metavar="folder")
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    changes_by_size = {"large": [], "small": []}
    for directory in sorted(path.parent for path in arguments.directory.glob("*/scores.*")):
        frame, labels = load_oriented_table(directory)
        if frame.width > MAX_COLUMNS:
            continue
        changes = {
            kind: compute_auc_changes(frame, labels, kind, arguments.epsilon, arguments.repeats)
            for kind in STUDY_OPTIONS
        }
        changes_by_size["small" if len(frame) < MIN_LARGE_TABLE_ROWS else "large"].append(changes)
        cells = (f"{values.mean():+.3f}" for values in changes.values())
        print(f"{directory.name:28}{len(frame):8,}", *cells, flush=True)
    for size, results in changes_by_size.items():
        if not results:
            continue
        for kind in STUDY_OPTIONS:
            changes = np.array([result[kind] for result in results])  # (tables, repeats)
            std_over_repeats = changes.mean(0).std()
            worst_table_mean = changes.mean(1).min()
            print(
                f"{len(changes)} {size}, {kind}: {changes.mean():+.4f} ± {std_over_repeats:.4f}, "
                f"worst {worst_table_mean:+.3f}"
            )


if __name__ == "__main__":
    main()
