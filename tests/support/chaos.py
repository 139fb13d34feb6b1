"""Studies of real processes, with kill -9 and cut connections at random moments."""

import json
import random
import time
from collections import Counter

import numpy as np
import polars as pl

import suel
from suel_client import budget
from suel_client.connection import background_loop, rpc
from suel_client.storage.state_directory import read_roster
from support.consortium import (
    Consortium,
    Proxy,
    join_site_tables,
    make_score_table,
    poll_until,
    split_by_columns,
    split_by_rows,
    wait_for_process,
)

SITES = ["east", "north", "south"]
KINDS = {
    "columns": [],
    "any": ["--joint-scores", "--match", "any"],
    "rows": ["--split", "rows"],
    "intersect": ["--joint-scores", "--match", "intersect"],
    "joint": ["--joint-scores"],
}
# Large enough for a fit to be near a local one under any draw of the unseeded noise.
# A retry that differed would be refused.
EPSILON = 1000


def run_chaos_studies(directory, study_count, seed, rows=40_000):
    """Run `study_count` studies under faults, and count the faults that hit a running study.

    Raises if a study hangs or gives a wrong result.
    """
    rng, faults, stored = random.Random(seed), Counter(), {}
    with Consortium(directory, SITES) as consortium, Proxy(consortium.port) as proxy:
        for site in SITES:
            budget(home=consortium.get_home(site).path, set=1e6)
        consortium.start_coordinator()
        proxied = consortium.write_roster("proxied.toml", proxy.port)
        operator = consortium.get_home("hub").load_coordinator_member(
            read_roster(consortium.roster)
        )
        for index in range(study_count):
            name, kind = f"study{index}", list(KINDS)[index % len(KINDS)]
            table, _ = make_score_table(rows, 9, seed=[seed, index], groups=3)
            table = table.with_columns(id=pl.col("id") + name)
            tables = (split_by_rows if kind == "rows" else split_by_columns)(table, SITES)
            if kind in ("any", "intersect"):  # Each site lacks a different hundredth of the rows.
                tables = {site: site_table[rows // 100 :] for site, site_table in tables.items()}
                table = join_site_tables(tables, "full" if kind == "any" else "inner")
            consortium.save_tables(tables)
            options = [*KINDS[kind], "--roster", proxied, "--timeout", 90]
            options += ["--exact"] if (exact := index % 3 == 2) else ["--epsilon", EPSILON]
            faults += _run_study_with_faults(consortium, proxy, name, options, rng)
            _check_study_result(consortium, name, kind, table, exact)
            stored[name] = background_loop.run_blocking(rpc.fetch_result(operator, name))
            assert (
                json.loads(stored[name])["weights"]
                == consortium.load_model_json(name, "east")["weights"]
            )
        consortium.coordinator.kill()
        consortium.coordinator.wait()
        consortium.start_coordinator()
        for name, model in stored.items():
            assert background_loop.run_blocking(rpc.fetch_result(operator, name)) == model, (
                f"{name} changed"
            )
    return faults


def _run_study_with_faults(consortium, proxy, name, options, rng):
    """Run the study `name` with one or two random faults, and count those that hit it."""

    def count_events(event):
        return sum(entry["study"] == name for entry in consortium.read_log_events(event))

    sites, faults = {site: consortium.start_join(site, name, *options) for site in SITES}, Counter()
    for _ in range(rng.randint(1, 2)):
        # Most faults aim at a running attempt. The others fall wherever the study happens to be.
        if rng.random() < 0.8:
            poll_until(
                lambda: count_events("started") > faults.total() or count_events("finished"), 30
            )
        time.sleep(rng.uniform(0, 0.15))
        if count_events("finished"):
            break
        fault, started = rng.choice(["coordinator", "site", "connections"]), count_events("started")
        if fault == "coordinator":
            consortium.coordinator.kill()
            consortium.coordinator.wait()
            consortium.start_coordinator()
        elif fault == "site":
            site = rng.choice(SITES)
            sites[site].kill()
            wait_for_process(sites[site])
            sites[site] = consortium.start_join(site, name, *options)
        else:
            proxy.cut_connections()
        faults[fault] += started > faults.total()
    for site, process in sites.items():
        result = wait_for_process(process)
        assert result.returncode == 0, f"{name} at {site}: {result.stderr}"
    return faults


def _check_study_result(consortium, name, kind, table, exact):
    """Assert each site's weights, charges and scores against a local fit of `table`."""
    sources = {f"p{j}": SITES[j // 3] for j in range(9)}
    local = suel.fit(table, sources=None if kind == "rows" else sources)
    for site in SITES:
        weights = consortium.load_model_json(name, site)["weights"]
        error = max(abs(weights[column] - weight) for column, weight in local.weights.items())
        assert error <= (0.02 if exact and kind == "any" else 1e-3 if exact else 0.5) * max(
            map(abs, local.weights.values())
        ), f"{name}: wrong weights"
        charges = budget(home=consortium.get_home(site).path).charges
        charged = [charge.epsilon for charge in charges if charge.study == f"{name} at hub"]
        assert charged == [None if exact else EPSILON], f"{name}: wrong charges"
        if kind != "columns":
            scores = pl.read_csv(consortium.directory / "out" / name / site / "scores.csv")
            assert scores["score"].is_not_null().all(), f"{name}: lost scores"
            scores = scores.join(table.drop_nulls(), on="id")
            expected = local.score(scores.select(table.columns))
            assert np.allclose(
                scores["score"], expected, atol=(0.01 + 0.04 * (kind == "any")) if exact else 0.6
            ), f"{name}: wrong scores"
