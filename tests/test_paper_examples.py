"""The scripts in examples/ run, on small inputs."""

import runpy
import sys
from pathlib import Path

import polars as pl
import pytest

from suel.datasets import make_scores

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"


def run_example(monkeypatch, name, *arguments):
    """Run examples/`name`.py in this process, with the command-line `arguments`."""
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("true_weights", "--rows 400"),
        ("deciles", "--draws 1"),
        ("number_of_groups", "--draws 1"),
        ("class_imbalance", "--draws 1 --rows 6400"),
    ],
)
def test_figures_are_drawn(monkeypatch, tmp_path, name, options):
    run_example(monkeypatch, name, tmp_path / "out", *options.split())
    assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_table_2_has_the_optimal_weights_ahead_of_the_average(monkeypatch, tmp_path):
    run_example(monkeypatch, "table_2", tmp_path, "--draws", 1)
    aucs = dict(pl.read_csv(tmp_path / "table_2.csv").select("model", "ROC_2").iter_rows())
    assert aucs["optimal"] > aucs["average"] > 0.7


def test_autism_analysis_ranks_every_gene_of_a_supplied_table(monkeypatch, tmp_path):
    sample = make_scores(1, 500)
    genes = pl.Series("gene", [f"G{i}" for i in range(500)])
    pl.DataFrame(sample.scores).insert_column(0, genes).write_csv(tmp_path / "scores.csv")
    pl.DataFrame({"gene": genes, "label": sample.labels})[:200].write_csv(tmp_path / "labels.csv")
    run_example(monkeypatch, "autism", tmp_path / "scores.csv", tmp_path / "labels.csv", tmp_path)
    ranked = pl.read_csv(tmp_path / "genes.csv")
    assert sorted(ranked["id"]) == sorted(genes)
    assert ranked["auto"].is_sorted(descending=True)
    assert (tmp_path / "autism.png").exists()
