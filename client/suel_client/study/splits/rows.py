"""The row split: each site has the predictors' scores for its own samples."""

from typing import override

from suel.model.base import EnsembleModel
from suel_client.disclosure_specs import MANIFEST
from suel_client.storage.ledger import StoredResult
from suel_client.study.aggregation.statistics import AggregatedStatistics
from suel_client.study.schema import RowSchema, merge_manifests, serialize_manifest
from suel_client.study.splits.base import Split
from suel_client.study.tasks.base import Task
from suel_proto.transport import messages
from suel_proto.v1.payloads_pb2 import FitRequest, Manifest


class RowSplit(Split[RowSchema]):
    """Pool the sites' rows by secure sums alone, with no matching and no secret-shared scores."""

    @override
    async def match_rows(self) -> None:
        """Do nothing, since the sites of a row split have different samples."""

    @override
    async def negotiate_schema(self, task: Task) -> RowSchema:
        """Merge all sites' manifests, and return the schema of the union of their columns."""
        local_payload = serialize_manifest(await task.build_row_manifest())
        payload = await self.guard.open_channel(MANIFEST).all_reduce(local_payload, merge_manifests)
        manifest = messages.parse_message(Manifest, payload)
        schema = RowSchema(
            predictor_names=tuple(manifest.names),
            directions=dict(manifest.directions),
            suppressed_columns={},
            has_labels=manifest.labelled,
            absent_names=tuple(manifest.absent),
        )
        task.check_row_schema(schema)
        return schema

    @override
    def serialize_schema(self, task: Task, schema: RowSchema) -> bytes:
        """Return `schema` serialized in the format of `task`, for the ledger to pin."""
        return task.serialize_row_schema(schema)

    @override
    async def screen_predictors(self, task: Task, schema: RowSchema) -> RowSchema:
        """Return `schema` without any predictors that `task` finds at too few sites."""
        return await task.screen_predictors(schema)

    @override
    async def aggregate_statistics(self, task: Task, schema: RowSchema) -> AggregatedStatistics:
        """Return the statistics of `task` for `schema`, summed over all sites' rows."""
        return await task.aggregate_rows(schema)

    @override
    def build_fit_request(self, task: Task, schema: RowSchema) -> FitRequest:
        """Return the fit request in which `task` describes `schema`, without statistics."""
        return task.build_row_fit_request(schema)

    @override
    def get_local_columns(self, schema: RowSchema) -> dict[str, str]:
        """Return each predictor name in `schema` mapped to itself, since sites share the names."""
        return {name: name for name in schema.predictor_names}

    @override
    def get_range_table(self) -> None:
        """Return None: the model may be shared, so it must not hold one site's extreme values."""

    @override
    async def commit_batch(self) -> None:
        """Raise RuntimeError, since the terms allow batches only in a column split."""
        raise RuntimeError("A batch of new rows requires split='columns', got split='rows'.")

    @override
    async def score_rows(self, model: EnsembleModel) -> StoredResult:
        """Return `model` without scores, since each site scores its own rows after the study."""
        return StoredResult(model)
