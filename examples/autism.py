"""The SUEL paper's autism analysis, on a table of gene scores that you supply.

Every gene takes part in the fit, without labels. The labelled genes only evaluate the result.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure

import suel
from suel.evaluation import BinaryEvaluation, evaluate
from suel.methods.latent.groups import compute_aligned_similarity

METHODS = ("auto", "mf", "cqo", "eigen", "average")
# The methods that are plotted against the number of groups K.
GROUP_METHODS = ("mf", "eigen")
BAR_WIDTH = 0.16


def plot_results(
    result: BinaryEvaluation, results_by_group_count: dict[int, BinaryEvaluation]
) -> Figure:
    """Return the paper's Figures 9 to 13, from the main evaluation and one for each K."""
    figure = Figure(figsize=(15, 10), layout="constrained")
    axes = figure.subplot_mosaic([["scree", "quartets", "weights"], ["deciles", "deciles", "K"]])
    model = result.models["mf"]
    names = [name.replace("$", r"\$") for name in model.weights]

    variance_percentages = 100 * np.linalg.eigvalsh(model.correlation)[::-1] / len(names)
    axes["scree"].plot(range(1, len(names) + 1), variance_percentages, "o-")
    axes["scree"].set(xlabel="principal component", ylabel="variance explained (%)")

    order = np.argsort(list(model.groups.values()), kind="stable")
    ordered_names = [names[index] for index in order]
    similarity = compute_aligned_similarity(model.correlation)
    axes["quartets"].imshow(similarity[np.ix_(order, order)])
    axes["quartets"].set(title="Quartet similarity, by group", xticks=[])
    axes["quartets"].set_yticks(range(len(names)), ordered_names)
    axes["weights"].barh(ordered_names, np.array(list(model.weights.values()))[order])
    axes["weights"].set(title="Weights of mf")
    axes["weights"].invert_yaxis()

    for index, (name, metrics) in enumerate(result.methods.items()):
        positions = np.arange(1, 11) + BAR_WIDTH * (index - 2)
        axes["deciles"].bar(positions, metrics.enrichment, BAR_WIDTH, label=name)
    axes["deciles"].set(xlabel="decile", ylabel="enrichment in risk genes", xticks=range(1, 11))
    axes["deciles"].legend()

    aucs = [
        [evaluation.methods[name].roc_auc for name in GROUP_METHODS]
        for evaluation in results_by_group_count.values()
    ]
    axes["K"].plot(list(results_by_group_count), aucs, "o-", label=GROUP_METHODS)
    axes["K"].set(xlabel="number of groups K", ylabel="ROC-AUC")
    axes["K"].legend()
    return figure


def main() -> None:
    """Evaluate each method on the gene table, and write autism.png and genes.csv."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", type=Path, help="a table of genes, with one column per score")
    parser.add_argument("labels", type=Path, help="id,label: 1 for risk genes, 0 for controls")
    parser.add_argument("out", type=Path, help="the output directory for autism.png and genes.csv")
    parser.add_argument("--id", help="the column of gene names")
    parser.add_argument("--exclude", help="columns that are not scores, with commas")
    parser.add_argument("--lower", help="scores that are low for risk genes, with commas")
    parser.add_argument("--groups", type=int, help="K; the paper chose 3 for its table")
    args = parser.parse_args()

    table = suel.read(args.scores, id=args.id, exclude=args.exclude, lower=args.lower)
    result = evaluate(table, args.labels, methods=METHODS, groups=args.groups)
    print(f"{result.row_count:,} labelled genes, {result.positive_count:,} of them risk genes")
    for name, metrics in {**result.methods, f"best: {result.best_predictor}": result.best}.items():
        print(f"{name:32} ROC-AUC {metrics.roc_auc:.3f}  PRC-AUC {metrics.prc_auc:.3f}")

    group_counts = range(1, min(8, len(table.names)) + 1)
    results_by_group_count = {
        count: evaluate(table, args.labels, methods=GROUP_METHODS, groups=count)
        for count in group_counts
    }
    args.out.mkdir(parents=True, exist_ok=True)
    plot_results(result, results_by_group_count).savefig(args.out / "autism.png")
    genes = pl.DataFrame({name: model.score(table) for name, model in result.models.items()})
    genes = genes.insert_column(0, table.ids()) if table.ids else genes.with_row_index("id", 1)
    genes = genes.fill_nan(None).sort("auto", descending=True, nulls_last=True)
    genes.write_csv(args.out / "genes.csv")


if __name__ == "__main__":
    try:
        main()
    except suel.SuelError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
