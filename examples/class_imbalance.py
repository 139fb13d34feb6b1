"""Jaffe and Nadler's figure: the mean square error of the spectral estimates against n."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import suel
from suel.datasets import make_votes

ESTIMATE_NAMES = ("b, tensor method", "b, restricted likelihood", "sensitivity", "specificity")


def compute_squared_errors(row_count: int, seed: int) -> list[float]:
    """Return the mean squared error of each of ESTIMATE_NAMES, on one simulated table of votes."""
    sample = make_votes(10, row_count, imbalance=0.3, seed=seed)
    estimates = suel.fit(sample.votes, "spectral").votes
    errors = (
        estimates.tensor_imbalance - sample.imbalance,
        estimates.likelihood_imbalance - sample.imbalance,
        list(estimates.sensitivity.values()) - sample.sensitivity,
        list(estimates.specificity.values()) - sample.specificity,
    )
    return [np.mean(np.square(error)) for error in errors]


def main() -> None:
    """Print the log-log slope of each error against n, and write class_imbalance.png."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the output directory for class_imbalance.png")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--rows", type=int, default=32_000, help="the largest n")
    args = parser.parse_args()

    row_counts = [args.rows >> halvings for halvings in range(5, -1, -1)]
    errors = np.mean(
        [
            [compute_squared_errors(row_count, seed) for row_count in row_counts]
            for seed in range(args.draws)
        ],
        0,
    )
    slopes = np.polyfit(np.log(row_counts), np.log(errors), 1)[0]
    for name, slope, final_error in zip(ESTIMATE_NAMES, slopes, errors[-1], strict=True):
        print(f"{name}: slope {slope:.2f}, and {final_error:.1e} at n = {args.rows:,}")

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.loglog(row_counts, errors, "o-", label=ESTIMATE_NAMES)
    reference_errors = errors[0, 0] * row_counts[0] / np.array(row_counts)
    axes.loglog(row_counts, reference_errors, "--", color="grey", label="1/n")
    axes.set(xlabel="rows n", ylabel="mean square error")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "class_imbalance.png")


if __name__ == "__main__":
    main()
