"""What a wrong number of groups K costs in scenario 2, which has four."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from suel.datasets import make_scores
from suel.evaluation import evaluate

METHODS = ("mf", "cqo", "eigen")
GROUP_COUNTS = range(1, 11)


def main() -> None:
    """Print each method's mean ROC-AUC for each K, and write number_of_groups.png."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the output directory for number_of_groups.png")
    parser.add_argument("--draws", type=int, default=10)
    args = parser.parse_args()

    samples = [make_scores(2, seed=seed) for seed in range(args.draws)]
    mean_aucs = []
    print("K", *METHODS, sep="\t")
    for group_count in (*GROUP_COUNTS, None):
        results = [
            evaluate(sample.scores, sample.labels, methods=METHODS, groups=group_count)
            for sample in samples
        ]
        mean_aucs.append(
            [np.mean([result.methods[name].roc_auc for result in results]) for name in METHODS]
        )
        print(group_count or "chosen", *(f"{auc:.3f}" for auc in mean_aucs[-1]), sep="\t")

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(GROUP_COUNTS, mean_aucs[:-1], "o-", label=METHODS)
    axes.axhline(mean_aucs[-1][0], color="grey", linestyle="--", label="mf, K chosen by suel")
    axes.set(xlabel="number of groups K", ylabel="mean ROC-AUC", xticks=GROUP_COUNTS)
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "number_of_groups.png")


if __name__ == "__main__":
    main()
