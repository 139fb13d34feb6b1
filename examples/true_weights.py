"""Estimated against true weights in each scenario, as in the SUEL paper's Figure 5."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import suel
from suel.datasets import SCENARIOS, make_scores


def main() -> None:
    """Print the correlation of estimated and true weights, and write true_weights.png."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the output directory for true_weights.png")
    parser.add_argument("--rows", type=int, default=4000)
    args = parser.parse_args()

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for scenario, axes in zip(SCENARIOS, figure.subplots(1, 3), strict=True):
        sample = make_scores(scenario, args.rows)
        # Weights matter only up to their scale, so both sets are drawn at unit length.
        true_weights = sample.weights / np.linalg.norm(sample.weights)
        for method, marker in (("mf", "o"), ("cqo", "x")):
            weights = np.array(list(suel.fit(sample.scores, method).weights.values()))
            axes.plot(
                true_weights, weights / np.linalg.norm(weights), marker, label=method, mfc="none"
            )
            correlation = np.corrcoef(true_weights, weights)[0, 1]
            print(f"scenario {scenario}, {method}: r = {correlation:.3f}")
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        axes.set(title=f"Scenario {scenario}", xlabel="true weight", ylabel="estimated weight")
        axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "true_weights.png")


if __name__ == "__main__":
    main()
