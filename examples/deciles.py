"""Where each method puts the rare class, by decile, as in the SUEL paper's Figures 6 to 8."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from suel.datasets import SCENARIOS, make_scores
from suel.evaluation import evaluate

METHODS = ("auto", "mf", "cqo", "eigen", "average")
BAR_WIDTH = 0.16


def main() -> None:
    """Print each method's count of rare rows in the top decile, and write deciles.png."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the output directory for deciles.png")
    parser.add_argument("--draws", type=int, default=10)
    args = parser.parse_args()

    figure = Figure(figsize=(9, 8), layout="constrained")
    for scenario, axes in zip(SCENARIOS, figure.subplots(3), strict=True):
        samples = [make_scores(scenario, seed=seed) for seed in range(args.draws)]
        # The rare class is 0, so scores and labels are reversed.
        results = [
            evaluate(-sample.scores, 1 - sample.labels, methods=METHODS) for sample in samples
        ]
        for index, method in enumerate(METHODS):
            counts = np.mean([result.methods[method].decile_positives for result in results], 0)
            positions = np.arange(1, 11) + BAR_WIDTH * (index - 2)
            axes.bar(positions, counts, BAR_WIDTH, label=method)
            print(f"scenario {scenario}, {method}: {counts[0]:.1f} of the top 40 rows")
        axes.set(title=f"Scenario {scenario}", xlabel="decile", ylabel="rows of the rare class")
        axes.set_xticks(range(1, 11))
        axes.legend(ncols=len(METHODS))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "deciles.png")


if __name__ == "__main__":
    main()
