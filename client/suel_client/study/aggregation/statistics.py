"""The statistics that a site holds once the study has aggregated them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import override

from suel.arrays import Floats, Ints
from suel.binary.model import Model
from suel.model.base import EnsembleModel
from suel.multiclass.cooccurrence import CooccurrenceCounts
from suel.statistics.moments import Moments
from suel.tables.table import Table
from suel.transforms.transform import Transform
from suel_proto.transport import messages
from suel_proto.v1.payloads_pb2 import FitRequest


@dataclass(frozen=True, kw_only=True)
class AggregatedStatistics(ABC):
    """Hold the input of a fit, which all sites share, and what this site learned on the way.

    Attributes:
        warnings: This site's warnings about the statistics.
        site_overlaps: The number of rows at each pair of sites, if sites hold different rows.
        discrete_predictors: This site's predictors that joint scores must protect as votes.
        iter_shuffled_scores: Yields this site's standardised scores in a secret row order, for a
            method that needs the rows themselves.
    """

    warnings: tuple[str, ...] = ()
    site_overlaps: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    discrete_predictors: Sequence[str] = ()
    iter_shuffled_scores: Callable[[], Iterator[Floats]] | None = None

    @property
    @abstractmethod
    def row_count(self) -> int:
        """Return the released number of rows in the study."""

    @abstractmethod
    def write_to_request(self, request: FitRequest) -> None:
        """Encode the shared statistics into `request`."""

    async def finalize_model(
        self, model: EnsembleModel, range_table: Table | None, columns: Mapping[str, str]
    ) -> EnsembleModel:
        """Return the fitted `model` with what this site needs to standardise and check new rows.

        `range_table` is the table whose column ranges the model stores, if any. `columns` maps
        this site's predictors to their names in its table.
        """
        return model.with_site_transform(None, range_table, columns)


@dataclass(frozen=True, kw_only=True)
class BinaryStatistics(AggregatedStatistics):
    """Hold the moments of a binary study.

    Attributes:
        moments: The sums of the standardised scores over all sites.
        transform: Standardises this site's columns, by their names in the study.
        evaluate_model: Adds the performance on the study's labels to a fitted model.
        row_sample: Any rows that are already in memory, with their row keys, to spare a pass.
    """

    moments: Moments
    transform: Transform
    evaluate_model: Callable[[Model], Awaitable[Model]] | None = None
    row_sample: tuple[Table, Ints] | None = None

    @property
    @override
    def row_count(self) -> int:
        """Return the number of rows that the moments sum over."""
        return self.moments.row_count

    @override
    def write_to_request(self, request: FitRequest) -> None:
        """Validate the moments, and encode them into `request`."""
        request.moments.CopyFrom(messages.encode_moments(messages.validate_moments(self.moments)))

    @override
    async def finalize_model(
        self, model: EnsembleModel, range_table: Table | None, columns: Mapping[str, str]
    ) -> EnsembleModel:
        """Return `model` with this site's transform and ranges, and any evaluation on labels."""
        assert isinstance(model, Model)
        model = model.with_site_transform(self.transform, range_table, columns)
        return await self.evaluate_model(model) if self.evaluate_model else model


@dataclass(frozen=True, kw_only=True)
class MulticlassStatistics(AggregatedStatistics):
    """Hold the `counts` of how often each two answers occur together in a multiclass study."""

    counts: CooccurrenceCounts

    @property
    @override
    def row_count(self) -> int:
        """Return the number of rows that the counts sum over."""
        return self.counts.row_count

    @override
    def write_to_request(self, request: FitRequest) -> None:
        """Encode the co-occurrence counts into `request`."""
        request.cooccurrence_counts.CopyFrom(messages.encode_cooccurrence_counts(self.counts))
