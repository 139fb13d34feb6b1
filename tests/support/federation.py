"""Studies in this process, over real gRPC and TLS, with each site's outcome or error."""

import asyncio
import itertools
import os

import numpy as np

from suel_client.connection import background_loop
from suel_client.context_builder import build_study_context
from suel_client.runner import join_async
from suel_tools import LocalFederation
from suel_tools.local.cluster import start_local_cluster

THREE_SITES = ["east", "north", "south"]
FOUR_SITES = [*THREE_SITES, "west"]
# The seed of all noise in tests. Vary it to check that a bound does not depend on one draw.
SEED = int(os.environ.get("TEST_SEED", "0"))


def create_federation(sites, **terms):
    """Return a LocalFederation of `sites` with the tests' seed."""
    return LocalFederation(sites, seed=SEED, **terms)


def start_join(cluster, site, table, study="study", **options):
    """Start joining `study` at `site` of `cluster`, and return the task."""
    options = {"timeout": 30, **cluster.get_join_options(site), **options}
    context = cluster.seed_site(build_study_context(study=study, **options))
    return asyncio.ensure_future(join_async(context, table))


async def join_all_sites(cluster, tables, study="study", **options):
    """Join `study` at each site in `tables`, and return its outcome or error by name."""
    tasks = [start_join(cluster, site, table, study, **options) for site, table in tables.items()]
    return dict(zip(tables, await asyncio.gather(*tasks, return_exceptions=True), strict=True))


def run_scenario(sites, scenario, seed=SEED):
    """Run the coroutine function `scenario` on a new cluster of `sites`, and return its result."""

    async def run_in_cluster():
        async with start_local_cluster(sites, seed) as cluster:
            return await scenario(cluster)

    return background_loop.run_blocking(run_in_cluster())


def run_study(tables, seed=SEED, **options):
    """Run one study of `tables` on a new cluster, and return each site's outcome or error."""
    return run_scenario(tables, lambda cluster: join_all_sites(cluster, tables, **options), seed)


def run_exact_study(tables, **options):
    """Run `run_study` with no noise."""
    return run_study(tables, exact=True, **options)


async def wait_until(condition):
    """Poll `condition` until it is true, for at most 30 seconds."""
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def select_correlation(model, names):
    """Return the correlation matrix of `model`, in the order of `names`."""
    order = [list(model.weights).index(name) for name in names]
    return model.correlation[np.ix_(order, order)]


def get_partition(model):
    """Return the latent groups of `model` as a set of sets of names."""
    groups = model.groups
    return {frozenset(n for n in groups if groups[n] == group) for group in groups.values()}


def assert_same_model(federated, local):
    """Assert that a study's model equals a local fit, up to fixed-point rounding."""
    names = list(local.weights)
    assert sorted(federated.weights) == sorted(names)
    assert federated.rows == local.rows
    np.testing.assert_allclose(select_correlation(federated, names), local.correlation, atol=1e-5)
    assert get_partition(federated) == get_partition(local)
    weights = np.array([[model.weights[name] for name in names] for model in (federated, local)])
    np.testing.assert_allclose(*weights, atol=1e-3 * np.abs(weights[1]).max())


def assert_all_failed(outcomes, error_type, expected_text):
    """Assert that all `outcomes` are errors of `error_type`, and one has `expected_text`."""
    for site, outcome in outcomes.items():
        assert isinstance(outcome, error_type), f"{site} ended with {outcome!r}"
    assert any(expected_text in str(outcome) for outcome in outcomes.values()), outcomes


def get_sources(tables):
    """Return the site that holds each predictor in `tables`."""
    return {name: site for site, table in tables.items() for name in table.columns[1:]}


def compute_z_scores(outcome, table):
    """Return a site's standardized scores, in the order of the rows of `table`."""
    transform = outcome.model.transform
    return transform.standardise_block(table.select(transform.names).to_numpy())


def split_columns_by_count(table, **column_counts):
    """Give each site the IDs of `table`, and its number of the next columns."""
    names = iter(table.columns[1:])
    return {
        site: table.select("id", *itertools.islice(names, n)) for site, n in column_counts.items()
    }
