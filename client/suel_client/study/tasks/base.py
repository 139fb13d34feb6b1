"""The interface behind which binary and multiclass studies differ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from suel.tables.table import Table
from suel_client.privacy.egress import EgressGuard
from suel_client.study.aggregation.statistics import AggregatedStatistics
from suel_client.study.alignment import EMPTY_TABLE, RowAlignment
from suel_client.study.schema import ColumnSchema, RowSchema
from suel_proto.v1.payloads_pb2 import FitRequest, Manifest


class Task(ABC):
    """Describe this site's table, and aggregate the statistics, for one kind of predictor.

    A `Split` calls the methods of its own section below, in the order in which they appear.
    """

    def __init__(self, guard: EgressGuard) -> None:
        """Create the task for the attempt that `guard` serves."""
        self._guard = guard
        dataset = guard.site.dataset
        self._table = dataset.table if dataset else EMPTY_TABLE

    @abstractmethod
    def list_column_names(self, predictor_names: Sequence[str]) -> list[str]:
        """Return the names of the table columns that hold the predictors `predictor_names`."""

    # Column split

    @abstractmethod
    def list_suppressed_columns(self, matched_row_count: int) -> dict[str, str]:
        """Return the reason for each column that a site with `matched_row_count` rows omits."""

    @abstractmethod
    async def build_column_manifest(self, matched_table: Table) -> Manifest:
        """Prepare this site's matched rows, `matched_table`, and return the manifest to publish."""

    @abstractmethod
    async def aggregate_columns(
        self, schema: ColumnSchema, alignment: RowAlignment
    ) -> AggregatedStatistics:
        """Return the statistics of all predictors in `schema`, on rows ordered by `alignment`."""

    @abstractmethod
    async def find_discrete_predictors(
        self, schema: ColumnSchema, alignment: RowAlignment
    ) -> list[str]:
        """Return the names of this site's predictors in `schema` that are votes, or nearly so.

        It reads a sample of the rows that `alignment` matches, and sends nothing.
        """

    # Row split

    @abstractmethod
    async def build_row_manifest(self) -> Manifest:
        """Return the manifest that describes this site's table in a row split."""

    @abstractmethod
    def check_row_schema(self, schema: RowSchema) -> None:
        """Raise InputError if this site's table cannot take part in a row split with `schema`."""

    @abstractmethod
    def serialize_row_schema(self, schema: RowSchema) -> bytes:
        """Return the bytes of `schema` that the ledger pins, so their format must not change."""

    @abstractmethod
    async def screen_predictors(self, schema: RowSchema) -> RowSchema:
        """Return a committed row split's `schema` without predictors that a limit excludes."""

    @abstractmethod
    async def aggregate_rows(self, schema: RowSchema) -> AggregatedStatistics:
        """Return the statistics of the predictors in `schema`, summed over all sites' rows."""

    @abstractmethod
    def build_row_fit_request(self, schema: RowSchema) -> FitRequest:
        """Return a fit request that describes the predictors in `schema`, without statistics."""
