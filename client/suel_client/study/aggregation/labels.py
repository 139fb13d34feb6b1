"""Release the sums over labels that a binary study needs. No label leaves its site."""

from abc import ABC, abstractmethod
from asyncio import to_thread
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, override

import numpy as np
from numpy.typing import NDArray

from suel.arrays import Bools, Floats, Ints
from suel.binary.model import Model
from suel.dp import label_queries
from suel.dp.executor import NOISE_TAIL_BOUND
from suel.dp.label_queries import LabelWeights
from suel.statistics.moments import MIN_OVERLAP, ClassMeanDifference
from suel.statistics.queries import Query, QueryTotals, ScoreBlock
from suel.supervision.score_bins import estimate_binned_performance
from suel.tables.table import Table
from suel_client.context import compute_weights_digest
from suel_client.privacy.aggregator import Aggregator, sum_with_shares
from suel_client.privacy.egress import EgressGuard
from suel_client.study.alignment import RowAlignment
from suel_client.study.gram import SharedValueChecksum, compute_secret_weighted_sums
from suel_client.study.schema import ColumnSchema
from suel_proto.mpc import shamir
from suel_proto.mpc.secret_array import ComputeParties

type ArrayFunction = Callable[[Floats], NDArray[Any]]


class LabelAggregator(ABC):
    """Estimate how each predictor's mean differs between the classes, from all sites' labels."""

    # Whether the split can count labels by score bin, to evaluate the fitted model.
    allows_score_bins: ClassVar[bool]

    def __init__(
        self,
        guard: EgressGuard,
        z: Table,
        labels: Floats,
        predictor_count: int,
        labels_per_row: int,
    ) -> None:
        """Create an aggregator of this site's standardised scores `z` and its `labels`.

        `labels` has 0, 1 or NaN for each row of `z`. The study has `predictor_count` predictors,
        and up to `labels_per_row` sites may label the same row.
        """
        self._guard = guard
        self._aggregator = Aggregator(guard)
        self._z = z
        self._labels = labels
        self._predictor_count = predictor_count
        self._labels_per_row = labels_per_row
        # A row that several sites label counts several times, so the limit grows accordingly.
        self._min_label_count = guard.mechanism.row_count_limits.labelled * labels_per_row
        self._uses_score_bins = False

    async def estimate_mean_difference(self) -> ClassMeanDifference:
        """Release the label counts, then each predictor's positive mean minus its negative mean.

        If a class has too few labels, only the counts are released, and the difference is 0.
        """
        self._guard.progress("pooling labels", None)
        get_noise_std = self._guard.mechanism.get_noise_std
        count_query = label_queries.build_label_count_query(self._labels_per_row)
        local_counts = count_query.evaluate_block(ScoreBlock(self._labels[:, np.newaxis]))
        counts = await self._aggregator.release(count_query, local_counts)
        weights = LabelWeights.from_label_counts(
            counts,
            self._predictor_count,
            self._labels_per_row,
            get_noise_std,
            allow_score_bins=self.allows_score_bins,
        )
        noise_margin = label_queries.MIN_CLASS_SIGNAL_TO_NOISE * get_noise_std(count_query)
        if weights.minority_count < max(noise_margin + self._min_label_count, MIN_OVERLAP):
            return weights.decode_mean_difference(np.zeros(self._predictor_count, np.int64), 0.0)
        self._uses_score_bins = weights.uses_score_bins
        sums = await self._release_weighted_sums(weights)
        return weights.decode_mean_difference(sums, get_noise_std(weights.mean_difference_query))

    @abstractmethod
    async def _release_weighted_sums(self, weights: LabelWeights) -> Ints:
        """Return each predictor's sum of quantized scores times the labels' `weights`, as (M,)."""


class RowLabelAggregator(LabelAggregator):
    """Aggregate labels in a row split, where a site has both the scores and the label of a row."""

    allows_score_bins = True

    def __init__(self, guard: EgressGuard, z: Table, labels: Floats) -> None:
        """Create an aggregator of this site's standardised scores `z` and their `labels`."""
        super().__init__(guard, z, labels, len(z.names), labels_per_row=1)
        self._releasable_mask = np.zeros(len(z.names), bool)

    async def screen_labels(self) -> tuple[str, ...]:
        """Select the predictors with enough labelled rows here, and return any warnings.

        Call it before `estimate_mean_difference`. If none has enough, the site's labels are unused.
        """
        is_labelled = ~np.isnan(self._labels)
        labelled_z = self._z.filter_rows(is_labelled)
        counts = await to_thread(labelled_z.sum_blocks, lambda block: (~np.isnan(block)).sum(0))
        self._releasable_mask = counts >= self._min_label_count
        if self._releasable_mask.any() or not is_labelled.any():
            return ()
        self._labels = np.full(len(self._labels), np.nan)
        return (
            f"This site's labels were not used: an exact study needs {self._min_label_count} from "
            "each site that brings any. Bring more, or agree to lower `limits.min_overlap`.",
        )

    async def evaluate_model(self, model: Model, table: Table) -> Model:
        """Return `model` with its performance and calibration, from label counts by score bin.

        `table` holds this site's raw scores. With too few labels, `model` is returned unchanged.
        """
        diagnostics, performance = model.diagnostics, model.performance
        prevalence = diagnostics.prevalence
        if not (self._uses_score_bins and performance and prevalence and not performance.withheld):
            return model
        # Other weights would move single rows between bins.
        self._aggregator.pin_input("weights", compute_weights_digest(model).encode())
        scores = np.full(len(self._labels), np.nan)
        if names := [name for name in model.weights if name in table.names]:
            scorer = model.build_scorer({name: name for name in names})
            batches = scorer.score_batches(table, allow_drift=True)
            scores = np.concatenate(await to_thread(list, batches))
        query = label_queries.build_score_bin_query()
        local_counts = query.evaluate_block(ScoreBlock(np.column_stack([scores, self._labels])))
        counts = await self._aggregator.release(query, local_counts)
        noise_std = self._guard.mechanism.get_noise_std(query)
        binned_performance, calibration = estimate_binned_performance(
            performance, counts.astype(float), noise_std, prevalence
        )
        diagnostics = replace(diagnostics, calibration=calibration)
        return replace(model, performance=binned_performance, diagnostics=diagnostics)

    @override
    async def _release_weighted_sums(self, weights: LabelWeights) -> Ints:
        """Return the (M,) label-weighted sums, to which a site adds its screened predictors."""
        query = weights.mean_difference_query
        local_totals = await to_thread(
            self._z.append_column(self._labels).sum_blocks, partial(QueryTotals.from_array, [query])
        )
        return await self._aggregator.release(query, local_totals[query] * self._releasable_mask)


class ColumnLabelAggregator(LabelAggregator):
    """Aggregate labels in a column split, by secret-sharing their weights as one more column."""

    allows_score_bins = False

    def __init__(
        self,
        guard: EgressGuard,
        aligned_z: Table,
        aligned_labels: Floats,
        schema: ColumnSchema,
        alignment: RowAlignment,
    ) -> None:
        """Create an aggregator of this site's scores and labels, in the order of `alignment`."""
        super().__init__(
            guard, aligned_z, aligned_labels, len(schema.predictor_names), len(schema.label_sites)
        )
        self._schema = schema
        self._alignment = alignment

    @override
    async def _release_weighted_sums(self, weights: LabelWeights) -> Ints:
        """Return the (M,) label-weighted sums, with 0 for those that the mechanism suppresses."""
        releasable_mask = await self._guard.mechanism.screen_label_sums(
            self._count_labelled_rows, self._min_label_count
        )
        return await self._release_shared_sums(
            weights.mean_difference_query,
            weights.quantize_scores,
            weights.compute_row_weights,
            releasable_mask,
        )

    async def _count_labelled_rows(self) -> Ints:
        """Release the number of labels on the rows that have each predictor, as an (M,) array."""
        query = replace(label_queries.LABELLED_ROWS, max_row_contribution=self._labels_per_row)
        return await self._release_shared_sums(query, np.isfinite, np.isfinite, True)

    async def _release_shared_sums(
        self,
        query: Query,
        quantize_scores: ArrayFunction,
        weight_labels: ArrayFunction,
        releasable_mask: Bools | bool,
    ) -> Ints:
        """Return each predictor's sum over rows of score times label weight, computed on shares.

        Args:
            query: Sets the noise, and bounds one row's contribution.
            quantize_scores: Maps (rows, columns) standardised scores to integers.
            weight_labels: Maps (rows,) labels to integer weights.
            releasable_mask: The (M,) sums to release, or True for all. The others are 0.
        """
        guard, schema = self._guard, self._schema
        channel = guard.open_channel(query)
        checksum = SharedValueChecksum(self._alignment)

        def iter_chunks() -> Iterator[Ints]:
            """Yield this site's (columns, rows) integers, with any label weights last."""
            for batch in self._z.append_column(self._labels).batches():
                columns = [quantize_scores(batch[:, :-1])]
                if guard.me in schema.label_sites:
                    columns.append(weight_labels(batch[:, -1]))
                chunk = np.column_stack(columns).astype(np.float64)
                checksum.add_chunk(chunk)
                yield chunk.T.astype(np.int64, order="C")

        row_count = len(self._labels)
        noise_bound = NOISE_TAIL_BOUND * guard.mechanism.get_noise_std(query)
        prime_count = shamir.count_primes_for_magnitude(
            row_count * query.max_row_contribution + noise_bound
        )
        secret_sums = await compute_secret_weighted_sums(
            ComputeParties(channel, guard.terms.holders, prime_count),
            iter_chunks(),
            schema.column_counts,
            [schema.label_sites],
            row_count,
        )
        self._aggregator.pin_input(f"rows of {query.name}", checksum.compute_digest())
        summation = partial(
            sum_with_shares, shares=secret_sums.to_additive_share() * releasable_mask
        )
        # The shares hold the entire sum, so a party contributes only its noise.
        contribution = np.zeros(self._predictor_count, np.int64)
        return await self._aggregator.release(query, contribution, summation, channel=channel)
