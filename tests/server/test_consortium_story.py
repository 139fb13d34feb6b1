"""The steps of docs/consortium.md, from keys to a refit, with each party as a process."""

import html
import json
import re

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import suel
from support.consortium import (
    Consortium,
    assert_processes_succeed,
    find_free_port,
    make_hospital_tables,
)
from support.federation import FOUR_SITES

FIVE_SITES = [*FOUR_SITES, "harbour"]
TERMS = "--match", "any", "--joint-scores", "--fold-ids", "--timeout", 90


def test_hospitals_fit_flag_patients_score_again_and_refit_with_a_new_member(tmp_path):
    tables, table, labels = make_hospital_tables(FIVE_SITES, 14_000, 0.65, each=2, sicker=0.2)
    truth = table.select("id", label=pl.Series(labels).cast(int))
    is_first_month = pl.col("id") < "sample-000012000"

    def read_scores(directory, site):
        scores = pl.read_csv(tmp_path / directory / site / "scores.csv")
        assert scores["score"].is_not_null().all()
        return scores.join(truth, on="id", maintain_order="left")

    def start_join(site, name, directory, *options):
        arguments = ["--study", name, "-o", f"{directory}/{site}"]
        if site != "east":
            arguments.append("--no-report")
        return consortium.start_command(site, "join", *options, *arguments)

    def assert_outputs_agree(directory, result):
        """Assert that east's report, terminal output and audit log describe the same study."""
        page = html.unescape((tmp_path / directory / "east/report.html").read_text())
        log = map(
            json.loads, (consortium.get_home("east").path / "audit.jsonl").read_text().splitlines()
        )
        *_, sharing, finished = log
        warnings = re.findall(r"^Warning: (.*)", result.stderr, re.M)
        cost_line = re.search(r"^This run cost.*", result.stderr, re.M)[0]
        cost, total = map(float, re.findall(r"(?:=|spent) (\d+(?:\.\d+)?)", cost_line))
        assert finished["withheld"][0] in warnings and cost <= total
        assert total == pytest.approx(sharing["budget"]["spent"], abs=0.01)
        assert ("scored a batch of" in page) == ("scored a batch of" in result.stderr) == (not cost)
        assert 0.4 < sharing["estimated_bytes"] / finished["bytes_sent"] < 1.5
        printed = consortium.run_command("east", "audit").stdout.splitlines()
        assert json.loads(printed[-1]) == finished
        for line in (*warnings, cost_line, *sharing["leaves"], *sharing["disclosed"]):
            assert line in page
        assert "sample-" in page and f"±{finished['noise']:.2g}" in page + "±0"

    def run_fit(sites, name):
        label_options = {"north": ["--labels", "outcomes.csv"]}
        options = {
            site: [f"{site}.csv", "--terms", f"{name}.toml", *label_options.get(site, [])]
            for site in sites
        }
        processes = [start_join(site, name, name, *options[site]) for site in sites]
        assert_outputs_agree(name, assert_processes_succeed(*processes)[0])
        return suel.load(tmp_path / name / "east/model.json")

    with Consortium(tmp_path, []) as consortium:
        coordinator_init = consortium.start_command(
            "centre", "init", "centre", "--address", f"127.0.0.1:{find_free_port()}"
        )
        assert_processes_succeed(
            coordinator_init, *(consortium.start_command(site, "init", site) for site in FIVE_SITES)
        )
        assert_processes_succeed(
            consortium.start_command(
                "centre", "roster", *(f"{name}.card" for name in ["centre", *FOUR_SITES])
            )
        )
        consortium.start_command("centre", "serve")
        assert_processes_succeed(
            consortium.start_command("east", "terms", *TERMS, "-o", "january.toml")
        )
        consortium.save_tables(
            {site: tables[site].filter(is_first_month) for site in FOUR_SITES}, "csv"
        )
        truth.join(tables["north"].filter(is_first_month), on="id", how="semi").write_csv(
            tmp_path / "outcomes.csv"
        )
        january, january_scores = run_fit(FOUR_SITES, "january"), read_scores("january", "east")
        assert roc_auc_score(january_scores["label"], january_scores["probability"]) > 0.9
        assert january.study.overlaps["east"]["west"] == pytest.approx(5700, rel=0.15)
        threshold = min(
            january.performance.thresholds, key=lambda threshold: abs(threshold.sensitivity - 0.8)
        )

        # New patients arrive, east has new results for some old ones, and west has seen nobody.
        is_in_batch = ~is_first_month | (pl.col("id") < "sample-000000200")
        batch = {site: tables[site].filter(is_in_batch) for site in FOUR_SITES[:3]}
        consortium.save_tables(
            batch | {"east": batch["east"].with_columns(pl.col("p0") + 0.1)}, "csv"
        )
        processes = []
        for site in FOUR_SITES:
            files = [f"{site}.csv"] if site in batch else []
            model_path = f"january/{site}/model.json"
            processes.append(start_join(site, "january", "week-5", *files, "--model", model_path))
        assert_outputs_agree("week-5", assert_processes_succeed(*processes)[0])
        batch_scores = read_scores("week-5", "east")
        assert batch_scores["id"].equals(batch["east"]["id"])
        flagged = batch_scores.filter(label=1)["score"] >= threshold.score
        assert flagged.mean() == pytest.approx(threshold.sensitivity, abs=0.2)

        assert_processes_succeed(
            consortium.start_command("west", "status", "january", "-o", "shared")
        )
        shared_report = html.unescape((tmp_path / "shared/report.html").read_text())
        assert "sample-" not in shared_report and all(
            line in shared_report for line in january.study.disclosed
        )

        assert_processes_succeed(
            consortium.start_command("centre", "roster", "consortium.toml", "harbour.card")
        )
        assert_processes_succeed(
            consortium.start_command("east", "terms", *TERMS, "-o", "february.toml")
        )
        consortium.save_tables(tables, "csv")
        february = run_fit(FIVE_SITES, "february")
        assert len(february.weights) == 10 and 0.1 <= february.study.noise < 1
        assert not any("waivers" in line for line in february.study.disclosed)
        for site in FIVE_SITES:
            scores = read_scores("february", site)
            assert len(scores) == len(tables[site])
            assert roc_auc_score(scores["label"], scores["probability"]) > 0.87
