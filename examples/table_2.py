"""The SUEL paper's Table 2, as means over many draws of each scenario."""

import argparse
from pathlib import Path

import polars as pl

from suel.datasets import SCENARIOS, make_scores
from suel.evaluation import evaluate
from suel.statistics.ranking_metrics import compute_ranking_metrics

METHODS = ("auto", "mf", "cqo", "eigen", "average")


def evaluate_draw(scenario: int, row_count: int, draw: int) -> list[dict]:
    """Return a record of ROC-AUC and PRC-AUC for each model, on one sample of `scenario`."""
    sample = make_scores(scenario, row_count, seed=[scenario, row_count, draw])
    # The paper's PRC-AUC is that of the minority class, 0, so scores and labels are reversed.
    scores, labels = -sample.scores, 1 - sample.labels
    z_scores = (scores - scores.mean(0)) / scores.std(0)
    result = evaluate(scores, labels, methods=METHODS)
    metrics_by_model = {
        **result.methods,
        "best predictor": result.best,
        "ground truth": compute_ranking_metrics(z_scores @ sample.weights, labels),
        "optimal": compute_ranking_metrics(z_scores @ sample.optimal_weights, labels),
    }
    return [
        {"scenario": scenario, "model": name, "ROC": metrics.roc_auc, "PRC": metrics.prc_auc}
        for name, metrics in metrics_by_model.items()
    ]


def main() -> None:
    """Print the mean of each metric by model and scenario, and write table_2.csv."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the output directory for table_2.csv")
    parser.add_argument("--draws", type=int, default=30)
    parser.add_argument("--rows", type=int, default=400)
    args = parser.parse_args()

    records = pl.DataFrame(
        record
        for scenario in SCENARIOS
        for draw in range(args.draws)
        for record in evaluate_draw(scenario, args.rows, draw)
    )
    table = records.pivot("scenario", index="model", aggregate_function="mean")
    args.out.mkdir(parents=True, exist_ok=True)
    table.write_csv(args.out / "table_2.csv", float_precision=3)
    with pl.Config(float_precision=3, tbl_formatting="MARKDOWN", tbl_hide_column_data_types=True):
        print(table)


if __name__ == "__main__":
    main()
