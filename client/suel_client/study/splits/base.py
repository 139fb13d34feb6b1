"""The interface behind which column splits and row splits differ."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from suel.model.base import EnsembleModel
from suel.tables.table import Table
from suel_client.privacy.egress import EgressGuard
from suel_client.storage.ledger import StoredResult
from suel_client.study.aggregation.statistics import AggregatedStatistics
from suel_client.study.schema import StudySchema
from suel_client.study.tasks.base import Task
from suel_proto.v1.payloads_pb2 import FitRequest


class Split[Schema: StudySchema](ABC):
    """Run the steps of a study that depend on how the pooled table is divided among the sites.

    The pipeline calls the methods in the order in which they appear.
    """

    def __init__(self, guard: EgressGuard) -> None:
        """Create the split for the attempt that `guard` serves."""
        self.guard = guard

    @abstractmethod
    async def match_rows(self) -> None:
        """Do any matching of the sites' rows that precedes the charge."""

    @abstractmethod
    async def negotiate_schema(self, task: Task) -> Schema:
        """Exchange the manifests that `task` builds, and return the schema that they imply."""

    @abstractmethod
    def serialize_schema(self, task: Task, schema: Schema) -> bytes:
        """Return the bytes of `schema` that the ledger pins, so their format must not change."""

    @abstractmethod
    async def screen_predictors(self, task: Task, schema: Schema) -> Schema:
        """Return `schema` without predictors that a limit excludes after the study's commit."""

    @abstractmethod
    async def aggregate_statistics(self, task: Task, schema: Schema) -> AggregatedStatistics:
        """Release the statistics that `task` needs of the predictors in `schema`."""

    @abstractmethod
    def build_fit_request(self, task: Task, schema: Schema) -> FitRequest:
        """Return a fit request that describes the predictors in `schema`, without statistics."""

    @abstractmethod
    def get_local_columns(self, schema: Schema) -> Mapping[str, str]:
        """Return the name in this site's table of each of its predictors in `schema`."""

    @abstractmethod
    def get_range_table(self) -> Table | None:
        """Return the table whose column ranges this site's model may store, or None."""

    @abstractmethod
    async def commit_batch(self) -> None:
        """Commit a study that only scores new rows. It replaces all steps after `match_rows`."""

    @abstractmethod
    async def score_rows(self, model: EnsembleModel) -> StoredResult:
        """Return `model` with any scores that the sites must compute together."""
