"""A site's privacy budget."""

import asyncio
import json

import pytest

from suel import InputError, RefusedError
from suel_client import budget, preview
from suel_server.store import iter_audit_entries
from support.consortium import Consortium, make_score_table, split_by_columns, wait_for_process
from support.federation import (
    THREE_SITES,
    create_federation,
    join_all_sites,
    run_scenario,
    start_join,
)

TABLES = split_by_columns(make_score_table(400, 6)[0], THREE_SITES)


def test_studies_are_charged_until_one_would_exceed_the_budget():
    async def run_steps(cluster):
        east_home = cluster.homes["east"]
        budget(home=east_home, set=1.5)
        for name, terms in {"one": {}, "genes": {"exact": True}, "two": {}, "one ": {}}.items():
            results = await join_all_sites(cluster, TABLES, name.strip(), **terms)
            assert results["east"].stored == (name == "one ")
        with pytest.raises(RefusedError, match=r"from ε = 1.46 to 1.81, past its budget of 1.5"):
            await start_join(cluster, "east", TABLES["east"], "three")
        assert (
            "past its budget"
            in preview(TABLES["east"], study="three", **cluster.get_join_options("east")).refusal
        )
        assert not cluster.daemon.coordinator.studies
        remaining_epsilon = budget(home=east_home).left
        await join_all_sites(cluster, TABLES, "small", epsilon=remaining_epsilon)
        return budget(home=east_home), remaining_epsilon

    final_budget, remaining_epsilon = run_scenario(THREE_SITES, run_steps)
    assert [charge.epsilon for charge in final_budget.charges] == [1, None, 1, remaining_epsilon]
    assert (
        final_budget.spent == pytest.approx(1.5, abs=1e-4)
        and final_budget.count_affordable_studies() == 0
    )


def test_two_concurrent_studies_cannot_both_spend_the_remaining_budget():
    async def run_steps(cluster):
        budget(home=cluster.homes["east"], set=1)
        results = await asyncio.gather(*(join_all_sites(cluster, TABLES, name) for name in "ab"))
        return results, budget(home=cluster.homes["east"])

    results, final_budget = run_scenario(THREE_SITES, run_steps)
    (refused,) = (result for result in results if isinstance(result["east"], RefusedError))
    assert len(final_budget.charges) == 1 and "ε =" not in str(refused["north"])


def test_a_helper_is_not_charged_and_a_local_federation_has_no_limit():
    with create_federation(
        {"helper": None, "north": TABLES["north"], "south": TABLES["south"]}
    ) as federation:
        for _ in range(3):
            assert federation.fit(epsilon=7).privacy.epsilon == 7
        assert not budget(home=federation._cluster.homes["helper"]).charges
    with pytest.raises(InputError, match="holds no key"):
        budget()


def test_the_commands_show_set_and_enforce_the_budget_and_log_waivers(tmp_path):
    with Consortium(tmp_path, THREE_SITES) as consortium:
        consortium.save_tables(TABLES)
        assert "ε = 0 of a budget of 8" in consortium.run_command("east", "budget").stdout
        assert consortium.run_command("east", "budget", "--set=nan").returncode == 2
        # No coordinator is running yet, so this refusal cannot have waited for one.
        refused = wait_for_process(consortium.start_join("east", "big", "--epsilon", 9))
        assert refused.returncode == 3 and "suel budget --set" in refused.stderr
        consortium.run_command("east", "budget", "--set", 3)
        consortium.start_coordinator()
        terms = ["--epsilon", 2, "--joint-scores", "--allow-similar"]
        dry_run_output = wait_for_process(
            consortium.start_join("east", "pilot", *terms, "--dry-run")
        ).stdout
        assert "worth running" in dry_run_output and "room for 2 more" in dry_run_output
        for process in [consortium.start_join(site, "pilot", *terms) for site in THREE_SITES]:
            assert wait_for_process(process).returncode == 0
        budget_json = json.loads(consortium.run_command("east", "budget", "--json").stdout)
        assert (budget_json["total"], budget_json["spent"]) == pytest.approx((3, 2), abs=1e-4)
        assert "pilot at hub: ε = 2" in consortium.run_command("east", "budget").stdout
        log = (consortium.get_home("east").path / "audit.jsonl").read_text()
        assert '"budget set", "from": 8.0, "to": 3.0' in log
        assert '"waivers": ["epsilon = 2", "allow_similar"]' in log
        details = [entry["detail"] for entry in iter_audit_entries(consortium.get_home("hub").path)]
        assert "epsilon = 2, allow_similar" in details
        assert consortium.load_model_json("pilot", "east")["privacy"] == {
            "epsilon": 2,
            "delta": 1e-6,
        }
