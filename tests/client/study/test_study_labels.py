"""Check studies with labels at any of their sites, in both splits."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import suel
from suel.dp.accounting import convert_epsilon_to_rho
from suel_client import budget, preview
from suel_client.mechanisms import noise
from suel_client.storage.ledger import Ledger
from suel_client.study.aggregation.labels import LabelAggregator
from suel_tools.cli import app
from support.consortium import make_score_table, split_by_columns, split_by_rows
from support.federation import (
    FOUR_SITES,
    THREE_SITES,
    create_federation,
    join_all_sites,
    run_scenario,
    run_study,
)


def make_misleading_table(row_count):
    """Return `row_count` rows of scores, mostly from a confounder, and the labels."""
    table, y = make_score_table(row_count, 8)
    confounder = pl.Series(2 * np.random.default_rng(1).standard_normal(row_count))
    return table.with_columns(pl.col("p1", "p2", "p3", "p5", "p6") / 3 + confounder), y * 1.0


TABLE, LABELS = make_misleading_table(6000)


def add_labels(tables, label_slices):
    """Return `tables`, where each site in `label_slices` has labels for that slice of TABLE."""
    labelled_tables = dict(tables)
    for site, rows in label_slices.items():
        label_table = TABLE.select("id", y=LABELS)[rows]
        labelled_tables[site] = suel.read(
            tables[site].join(label_table, on="id", how="left"), label="y"
        )
    return labelled_tables


def compute_auc(scores):
    """Return the ROC AUC of `scores` against LABELS."""
    return roc_auc_score(LABELS, scores)


@pytest.fixture
def mean_differences(monkeypatch):
    """Collect the class mean difference that each party estimates."""
    differences = []
    original = LabelAggregator.estimate_mean_difference

    async def record_difference(self):
        differences.append(await original(self))
        return differences[-1]

    monkeypatch.setattr(LabelAggregator, "estimate_mean_difference", record_difference)
    return differences


LABELLED_TABLES = {
    "rows": add_labels(
        split_by_rows(TABLE, THREE_SITES), {"east": slice(1200), "south": slice(1200)}
    ),
    "columns": add_labels(
        split_by_columns(TABLE, FOUR_SITES), {"north": slice(400), "west": slice(400, 800)}
    ),
    "helper": add_labels(
        {"aide": None, **split_by_columns(TABLE, THREE_SITES[:2])}, {"north": slice(800)}
    ),
}


@pytest.mark.parametrize("kind", LABELLED_TABLES)
def test_an_exact_study_releases_the_difference_of_the_class_means(kind, mean_differences):
    rows = np.arange(800) if kind != "rows" else np.flatnonzero(np.arange(1200) % 3 != 1)
    x = TABLE.drop("id").to_numpy()
    z, y = ((x - x.mean(0)) / x.std(0))[rows], LABELS[rows]
    outcomes = run_study(
        LABELLED_TABLES[kind], exact=True, split="rows" if kind == "rows" else "columns"
    )
    assert len(mean_differences) == len(outcomes)
    for mean_difference in mean_differences:
        assert (mean_difference.positive_count, mean_difference.negative_count) == (
            y.sum(),
            800 - y.sum(),
        )
        assert mean_difference.difference == pytest.approx(
            z[y == 1].mean(0) - z[y == 0].mean(0), abs=0.01
        )
    assert len({outcome.model.performance.roc_auc for outcome in outcomes.values()}) == 1
    weights = np.array(list(outcomes["north"].model.weights.values()))
    local_model = suel.fit(TABLE, labels=dict(zip(TABLE["id"][rows], y, strict=True)))
    assert compute_auc(x / x.std(0) @ weights) > compute_auc(local_model.score(TABLE)) - 0.005


@pytest.mark.parametrize("terms", [{"exact": True}, {"epsilon": 4}, {}])
def test_a_row_study_gives_every_site_the_pooled_performance(terms):
    tables = add_labels(split_by_rows(TABLE, THREE_SITES), dict.fromkeys(THREE_SITES, slice(None)))
    with create_federation(tables, split="rows", **terms) as federation:
        model = federation.fit()
    performance = model.performance
    scores = model.score(TABLE)
    assert all(outcome.model.performance == performance for outcome in federation.outcomes.values())
    assert compute_auc(scores) > compute_auc(suel.fit(TABLE).score(TABLE)) + 0.05
    low, high = performance.roc_auc_interval
    assert abs(performance.roc_auc - compute_auc(scores)) < 1.5 * (high - low) < 0.3
    assert np.mean(model.probability(TABLE)) == pytest.approx(LABELS.mean(), abs=0.04)
    if terms:
        threshold = performance.thresholds[len(performance.thresholds) // 2]
        assert threshold.sensitivity == pytest.approx(
            (scores >= threshold.score)[LABELS == 1].mean(), abs=0.05
        )
        assert performance.calibration


def test_labels_reverse_the_sign_of_joint_scores_on_default_terms():
    table, y = make_score_table(6000, 8)
    tables = split_by_columns(table.with_columns(-pl.exclude("id")), FOUR_SITES)
    tables["east"] = suel.read(
        tables["east"].join(table.select("id", y=y)[:3000], on="id", how="left"), label="y"
    )
    outcome = run_study(tables, joint_scores=True)["west"]
    truth = outcome.ids.replace_strict(table["id"], pl.Series(y))
    assert roc_auc_score(truth, outcome.scores) > 0.9
    assert outcome.model.privacy.epsilon == pytest.approx(1.45, abs=0.02)


def test_too_few_labels_release_nothing_but_their_counts(mean_differences):
    outcomes = run_study(
        add_labels(split_by_columns(TABLE, THREE_SITES), {"east": slice(15)}), exact=True
    )
    assert len(mean_differences) == len(THREE_SITES)
    assert not any(mean_difference.difference.any() for mean_difference in mean_differences)
    assert all("not used" in outcome.model.performance.withheld for outcome in outcomes.values())


def test_an_exact_study_releases_no_sum_over_a_few_labelled_rows(mean_differences):
    outcomes = run_study(
        add_labels(split_by_rows(TABLE, THREE_SITES), {"east": slice(600), "south": slice(9)}),
        exact=True,
        split="rows",
    )
    assert mean_differences[0].positive_count + mean_differences[0].negative_count == 200
    assert "labels were not used" in outcomes["south"].model.warnings[-1]
    tables = add_labels(
        split_by_columns(TABLE, THREE_SITES), {"east": slice(100), "north": slice(100)}
    )
    tables["south"] = TABLE.select(tables["south"].columns)[94:]
    run_study(tables, exact=True, cohort=TABLE["id"])
    assert (mean_differences[-1].difference != 0).tolist() == [True] * 6 + [False] * 2


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_every_site_is_charged_for_the_labels_and_its_noise_spends_no_more(split, monkeypatch):
    tables = LABELLED_TABLES[split]
    samplers = []
    original = noise.NoiseSampler.__init__

    def record_sampler(self, *arguments):
        samplers.append(self)
        original(self, *arguments)

    monkeypatch.setattr(noise.NoiseSampler, "__init__", record_sampler)

    async def run_sites(cluster):
        await join_all_sites(cluster, tables, split=split, label_epsilon=2)
        return [budget(home=home).charges for home in cluster.homes.values()]

    rho = convert_epsilon_to_rho(1) + convert_epsilon_to_rho(2)
    for (charge,) in run_scenario(tables, run_sites):
        assert charge.rho == pytest.approx(rho) and 2.2 < charge.epsilon < 2.4
    assert len(samplers) == len(tables)
    assert all(0.9 * rho < sampler.spent_rho <= rho for sampler in samplers)


def test_another_sites_labels_cannot_take_a_site_past_its_budget():
    tables = LABELLED_TABLES["columns"]

    async def run_sites(cluster):
        Ledger(cluster.homes["east"]).set_budget(1.2)
        outcomes = await join_all_sites(cluster, tables)
        return outcomes, sum(budget(home=home).spent for home in cluster.homes.values())

    outcomes, spent = run_scenario(tables, run_sites)
    assert "past its budget" in str(outcomes["east"]) and spent == 0
    assert all(isinstance(outcome, suel.SuelError) for outcome in outcomes.values())


@pytest.mark.parametrize("terms", [{"label_epsilon": 0}, {"privacy": "scores"}])
def test_terms_that_cannot_hide_labels_refuse_them(terms):
    refused = pytest.raises(suel.InputError, match="take no labels")
    with create_federation(LABELLED_TABLES["columns"], **terms) as federation, refused:
        federation.fit()


def test_the_dry_run_forecasts_the_benefit_and_cost_of_labels():
    tables = LABELLED_TABLES["columns"]

    async def run_sites(cluster):
        return {
            site: preview(tables[site], study="s", **cluster.get_join_options(site)).outlook
            for site in tables
        }

    outlook = {site: " ".join(lines) for site, lines in run_scenario(tables, run_sites).items()}
    assert f"{LABELS[:400].sum():.0f} positive" in outlook["north"]
    assert "If another site has labels" in outlook["east"] and "ε = 1.4" in outlook["east"]


def test_simulate_takes_labels_from_whichever_files_have_the_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for site, site_table in split_by_columns(TABLE, THREE_SITES).items():
        label_table = TABLE.select("id", sick=LABELS)[:500]
        (
            site_table.join(label_table, on="id", how="left") if site == "north" else site_table
        ).write_csv(f"{site}.csv")
    command = "simulate east.csv north.csv south.csv --label sick --exact --joint-scores --json"
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert json.loads(result.stdout)["performance"]["labels"] == 500
    assert pl.read_csv("suel-out/scores.csv").columns == ["id", "score", "rank", "probability"]


@pytest.mark.parametrize("options", [["--joint-scores"], ["--split", "rows"]], ids=str)
def test_a_sites_own_report_says_which_of_its_predictors_drove_its_top_rows(tmp_path, options):
    table = make_score_table(3000, 9)[0]
    split_table = split_by_rows if "rows" in options else split_by_columns
    for site, site_table in split_table(table, THREE_SITES).items():
        site_table.rename(dict(zip(site_table.columns[1:], "abcdefghi", strict=False))).write_csv(
            tmp_path / f"{site}.csv"
        )
    files = [str(tmp_path / f"{site}.csv") for site in THREE_SITES]
    result = CliRunner().invoke(app, ["simulate", *files, *options, "-o", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    page = (tmp_path / "out/sites/north/report.html").read_text()
    rows = page.partition('<section id="rows">')[2].partition("</section>")[0]
    assert "this site&#39;s predictors" in rows and "east/" not in rows
    assert "rows" in options or "north/a" in rows
    assert "sample-" not in (tmp_path / "out/report.html").read_text()
