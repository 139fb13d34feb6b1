"""A whole federation in one `with` block."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import count
from typing import Any, Self

import numpy as np
import polars as pl

from suel.errors import InputError, SuelError
from suel.inputs import to_class_table, to_score_table
from suel.model.base import EnsembleModel
from suel.tables.class_columns import Classes
from suel.tables.table import Table
from suel_client.connection import background_loop
from suel_client.context import StudyContext
from suel_client.context_builder import build_study_context
from suel_client.data.outcome import Outcome
from suel_client.runner import join_async
from suel_proto.tasks import gather_or_cancel
from suel_tools.local.cluster import LocalCluster, start_local_cluster
from suel_tools.local.merging import merge_site_models
from suel_tools.local.seeding import validate_seed


class LocalFederation:
    """A real coordinator and real sites in this process, with gRPC, TLS and shares on loopback.

    Each site is a table, `suel_client.Predictors`, or None for a helper. The keywords are terms,
    such as `split`, `privacy`, `match`, `cohort` and `joint_scores`. After a study, `outcomes`
    holds what each site got.

    With a `seed`, the same sequence of calls gives the same models and scores. Anyone who knows the
    seed can subtract the noise, so it protects nothing.
    """

    def __init__(self, sites: Mapping[str, Any], *, seed: int | None = None, **terms: Any) -> None:
        """Prepare a federation of `sites` with default `terms`. It starts in a `with` block."""
        if not (
            isinstance(sites, Mapping) and sites and all(isinstance(name, str) for name in sites)
        ):
            raise InputError("Give the sites as a mapping from each one's name to its table.")
        self._sites, self._terms, self._seed = sites, terms, validate_seed(seed)
        self._study_numbers, self._stack = count(1), AsyncExitStack()
        self._site_models: dict[str, EnsembleModel] = {}
        self._cluster: LocalCluster | None = None
        self.outcomes: dict[str, Outcome] = {}

    def __enter__(self) -> Self:
        """Start the coordinator, and create the sites' keys and homes."""
        context = start_local_cluster(self._sites, self._seed)
        self._cluster = background_loop.run_blocking(self._stack.enter_async_context(context))
        return self

    def __exit__(self, *error: object) -> None:
        """Stop the coordinator, and delete the sites' keys and homes."""
        self._cluster = None
        background_loop.run_blocking(self._stack.aclose())

    def fit(self, **terms: Any) -> EnsembleModel:
        """Run a study, with any changes to the terms, and return the model that all sites share."""
        options = {**self._terms, **terms}
        # Each exact fit is to equal a local one, however many came before.
        options.setdefault("allow_similar", bool(self._site_models and options.get("exact")))
        self._run_study(self._sites, dict.fromkeys(self._sites, options))
        self._site_models = {site: outcome.model for site, outcome in self.outcomes.items()}
        return merge_site_models(self.outcomes)

    def score(self, sites: Mapping[str, Any], **terms: Any) -> dict[str, Outcome]:
        """Return each site's joint scores for the new rows in `sites`, by the last model."""
        if not self._site_models:
            raise InputError("There is no model yet. Call fit() first.")
        self._run_study(
            sites, {site: terms | {"model": model} for site, model in self._site_models.items()}
        )
        return self.outcomes

    def _run_study(
        self, tables: Mapping[str, Any], options: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """Run one study, and set `outcomes`. `tables` and the `join` `options` are by site."""
        if not (cluster := self._cluster):
            raise InputError("The federation is not running. Use it inside a `with` block.")
        study = f"study-{next(self._study_numbers)}"
        contexts = [
            build_study_context(study=study, **cluster.get_join_options(name), **options[name])
            for name in options
        ]
        contexts = [
            cluster.seed_site(context)
            for context in contexts
            if context.member.name in context.terms.participants
        ]
        names = [context.member.name for context in contexts]

        async def join_site(context: StudyContext) -> Outcome | SuelError:
            """Join the study in `context`. Return its outcome, or an error that a peer caused."""
            try:
                return await join_async(context, _get_site_source(tables, context.member.name))
            except SuelError as error:
                # The site that caused it has the details, unless this site was the one rejected.
                if error.is_relayed and "terms differ" not in str(error):
                    return error
                raise type(error)(f"At {context.member.name}: {error}") from error

        async def join_all_sites() -> list[Outcome | SuelError]:
            """Join at all sites at once, then cancel the study if it has not finished."""
            try:
                return await gather_or_cancel(*map(join_site, contexts))
            finally:  # The others would wait for a site with a bad table.
                coordinator = cluster.daemon.coordinator
                with suppress(InputError):
                    coordinator.cancel_study(coordinator.roster.coordinator, study)

        outcomes = {}
        for name, result in zip(names, background_loop.run_blocking(join_all_sites()), strict=True):
            if isinstance(result, SuelError):
                raise result
            outcomes[name] = result
        self.outcomes = outcomes


def _get_site_source(tables: Mapping[str, Any], site: str) -> Any:
    """Return the table of `site` in `tables`. If all are arrays, row numbers become the IDs."""
    source = tables.get(site)
    if source is None or not all(t is None or isinstance(t, np.ndarray) for t in tables.values()):
        return source
    ids = pl.int_range(len(source), eager=True).cast(pl.String)

    def read_with_row_numbers(names: tuple[str, ...] | None, classes: Classes = ()) -> Table:
        """Return the array as a table of the predictors `names`, with row numbers as IDs."""
        table = to_class_table(source, classes, names) if classes else to_score_table(source, names)
        return replace(table, ids=lambda: ids)

    return read_with_row_numbers
