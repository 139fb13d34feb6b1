"""The column split: each site has its own predictors' scores for common samples."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import override

from suel.errors import RefusedError
from suel.model.base import EnsembleModel
from suel.tables.table import Table
from suel_client.context import StudyInputError
from suel_client.disclosure_specs import COLUMN_COUNT, MANIFEST, SHUFFLE_KEY
from suel_client.privacy import limits
from suel_client.privacy.egress import EgressGuard
from suel_client.storage.ledger import StoredResult
from suel_client.study.aggregation.statistics import AggregatedStatistics
from suel_client.study.alignment import EMPTY_TABLE, RowAlignment
from suel_client.study.matching import Matcher, create_matcher
from suel_client.study.schema import ColumnSchema, build_column_schema
from suel_client.study.scoring import score_jointly
from suel_client.study.splits.base import Split
from suel_client.study.tasks.base import Task
from suel_proto.config.study_config import StudyConfig
from suel_proto.overlaps import count_colluding_columns
from suel_proto.transport import messages
from suel_proto.v1.payloads_pb2 import FitRequest, Manifest


class ColumnSplit(Split[ColumnSchema]):
    """Match the sites' rows by ID, so that columns at different sites can be multiplied."""

    # `match_rows` sets these. The column counts are those of the sites that have a table.
    _column_counts: dict[str, int]
    _matcher: Matcher
    _alignment: RowAlignment

    def __init__(self, guard: EgressGuard) -> None:
        """Create the split for the attempt that `guard` serves, at a site or a helper."""
        super().__init__(guard)
        dataset = guard.site.dataset
        self._table = dataset.table if dataset else EMPTY_TABLE

    @override
    async def match_rows(self) -> None:
        """Learn which parties have tables, and run the matcher's step before the charge."""
        guard = self.guard
        local_payload = len(self._table.names).to_bytes(2)
        payloads = await guard.open_channel(COLUMN_COUNT).all_gather(local_payload)
        counts = {party: int.from_bytes(payload[:2]) for party, payload in payloads.items()}
        self._column_counts = {party: count for party, count in counts.items() if count}
        sites = list(self._column_counts)
        _check_sites(guard.terms, sites)
        guard.progress("matching IDs", None)
        self._matcher = create_matcher(guard, sites)
        self._alignment = await self._matcher.match_before_charge()

    @override
    async def negotiate_schema(self, task: Task) -> ColumnSchema:
        """Apply this site's limits, exchange manifests, and return the schema of all columns."""
        guard, alignment = self.guard, self._alignment
        guard.suppress_columns(task.list_suppressed_columns(int(alignment.matched_mask.sum())))
        known_row_count = self._matcher.get_known_row_count(alignment)
        if known_row_count is not None:
            self._check_row_count()
        manifest = await task.build_column_manifest(alignment.filter_matched_rows(self._table))
        manifest.rows = known_row_count or 0

        payloads = await guard.open_channel(MANIFEST).all_gather(manifest.SerializeToString())
        manifests = {
            party: messages.parse_message(Manifest, payload) for party, payload in payloads.items()
        }
        row_counts = {manifests[site].rows for site in self._column_counts}
        if len(row_counts) > 1 or max(row_counts) > messages.MAX_ROWS:
            raise messages.build_malformed_error("another number of rows")
        return build_column_schema(manifests, guard.me, guard.suppressed_columns, max(row_counts))

    @override
    def serialize_schema(self, task: Task, schema: ColumnSchema) -> bytes:
        """Return a JSON list of the names, column counts, row count and label sites in `schema`."""
        widths = self._list_party_widths(schema)
        fields = [*schema.predictor_names, *widths, schema.row_count, *schema.label_sites]
        return json.dumps(fields).encode()

    @override
    async def screen_predictors(self, task: Task, schema: ColumnSchema) -> ColumnSchema:
        """Return `schema` unchanged, since each site suppressed its columns before the commit."""
        return schema

    @override
    async def aggregate_statistics(self, task: Task, schema: ColumnSchema) -> AggregatedStatistics:
        """Finish matching, then return the statistics of `task` on the matched rows."""
        # A helper has no IDs, so it learns the number of rows from the schema.
        alignment = replace(self._alignment, row_count=schema.row_count)
        self._alignment = await self._matcher.match_after_charge(alignment)
        self._check_row_count()
        statistics = await task.aggregate_columns(schema, await self._shuffle_if_disclosed())
        if not schema.local_columns:
            return statistics
        discrete_predictors = await task.find_discrete_predictors(schema, self._alignment)
        return replace(statistics, discrete_predictors=discrete_predictors)

    @override
    def build_fit_request(self, task: Task, schema: ColumnSchema) -> FitRequest:
        """Return a request with each predictor's name, direction and site, from `schema`."""
        sites = [site for site, count in schema.column_counts.items() for _ in range(count)]
        return FitRequest(
            names=schema.predictor_names,
            directions=schema.directions,
            sources=dict(zip(schema.predictor_names, sites, strict=True)),
            widths=self._list_party_widths(schema),
        )

    @override
    def get_local_columns(self, schema: ColumnSchema) -> Mapping[str, str]:
        """Return this site's column names by the predictors' names in `schema`."""
        return schema.local_columns

    @override
    def get_range_table(self) -> Table:
        """Return this site's table, since its model stays at the site."""
        return self._table

    @override
    async def commit_batch(self) -> None:
        """Record a batch of new rows in the ledger and the audit log, then finish matching."""
        await self.guard.commit_study(json.dumps(list(self._column_counts)).encode())
        self._alignment = await self._matcher.match_after_charge(self._alignment)

    @override
    async def score_rows(self, model: EnsembleModel) -> StoredResult:
        """Return `model` with the joint scores of the matched rows, if the terms ask for them."""
        if not self.guard.terms.joint_scores:
            return StoredResult(model)
        return await score_jointly(self.guard, model, self._alignment, list(self._column_counts))

    async def _shuffle_if_disclosed(self) -> RowAlignment:
        """Return the row alignment, permuted by a joint key if the coordinator sees the scores."""
        guard = self.guard
        if guard.terms.privacy == "secure":
            return self._alignment
        generate_key = partial(guard.site.generate_secret, f"shuffle of {guard.site.ledger_key}")
        local_key = guard.mechanism.get_shuffle_key(generate_key)
        keys = await guard.open_channel(SHUFFLE_KEY).all_gather(local_key)
        return self._alignment.shuffle_rows(sha256(b"".join(keys.values())).digest())

    def _check_row_count(self) -> None:
        """Raise RefusedError if this site has a table, and the study has too few rows for it."""
        if not self._table.names:
            return
        guard, terms = self.guard, self.guard.terms
        peer_counts = (count for site, count in self._column_counts.items() if site != guard.me)
        colluding_count = count_colluding_columns(terms, peer_counts)
        rows_per_column = guard.mechanism.row_count_limits.per_colluding_column
        min_row_count = max(terms.limits.min_rows, rows_per_column * colluding_count)
        limits.check_row_count(self._alignment.unpadded_row_count, min_row_count)

    def _list_party_widths(self, schema: ColumnSchema) -> list[int]:
        """Return each party's number of predictors in `schema`, in order, with 0 for helpers."""
        return [schema.column_counts.get(party, 0) for party in self.guard.parties]


def _check_sites(terms: StudyConfig, sites: list[str]) -> None:
    """Raise if `sites`, the parties with tables, are too few for `terms` or omit a recipient."""
    if len(sites) < 2:
        raise StudyInputError("Fewer than two sites have data. Use `suel fit` for one table.")
    if terms.joint_scores and len(sites) < terms.min_sites:
        raise RefusedError(
            f"With {len(sites)} sites that have data, a joint score would show a site's own part. "
            "Drop --joint-scores, or agree to lower the term `limits.min_sites`."
        )
    if helpers := sorted({*terms.recipients} - {*sites}):
        raise StudyInputError(f"{helpers[0]} has no IDs to give scores. Drop it from `recipients`.")
