"""The multiclass task: each predictor gives a probability for each of K classes.

Every released statistic is a sum of products of those probabilities. A site's labels take part as
the votes of one more predictor.
"""

import json
from asyncio import to_thread
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import override

import numpy as np

from suel.arrays import Floats, Ints
from suel.dp import class_queries
from suel.dp.executor import NOISE_TAIL_BOUND
from suel.dp.noisy_cooccurrence import estimate_cooccurrence_counts
from suel.tables.class_columns import build_class_column_names
from suel.tables.table import Table
from suel_client.mechanisms.triangles import pack_upper_triangle
from suel_client.privacy import limits
from suel_client.privacy.aggregator import Aggregator, sum_with_shares
from suel_client.study.aggregation.products import compute_local_gram
from suel_client.study.aggregation.statistics import MulticlassStatistics
from suel_client.study.alignment import RowAlignment
from suel_client.study.gram import compute_cross_product_share
from suel_client.study.schema import ColumnSchema, RowSchema, StudySchema
from suel_client.study.tasks.base import Task
from suel_proto.mpc import shamir
from suel_proto.mpc.field import Words
from suel_proto.overlaps import build_cross_site_mask
from suel_proto.v1.payloads_pb2 import FitRequest, Manifest

# The number of primes modulo which a row split sums.
ROW_SPLIT_PRIMES = 3


@dataclass(frozen=True)
class ReleasedSums:
    """Hold each multiclass query's `sums` and `noise_stds` by its name, in units of rows."""

    sums: Mapping[str, Floats]
    noise_stds: Mapping[str, float]


class MulticlassTask(Task):
    """Aggregate how often each two answers of the predictors occur in the same row."""

    @override
    def list_column_names(self, predictor_names: Sequence[str]) -> list[str]:
        """Return one column name for each of `predictor_names` and each class of the study."""
        return list(build_class_column_names(predictor_names, self._guard.terms.classes))

    @override
    def list_suppressed_columns(self, matched_row_count: int) -> dict[str, str]:
        """Return {}, since a multiclass study has no limit on a single site's rows."""
        return {}

    @override
    async def build_column_manifest(self, matched_table: Table) -> Manifest:
        """Return the names of this site's predictors, and whether it has labels."""
        return self._build_manifest()

    @override
    async def aggregate_columns(
        self, schema: ColumnSchema, alignment: RowAlignment
    ) -> MulticlassStatistics:
        """Multiply all sites' quantized answers on secret shares, and release the sums."""
        guard, table = self._guard, self._table
        if table.labels is not None:
            table = _append_label_votes(table, table.labels)
        blocks = alignment.filter_matched_rows(table).iter_mapped_blocks(self._quantize_answers)
        fill_row = np.zeros(len(table.names), np.int16)
        directory = guard.site.member.home.path
        iter_chunks = await to_thread(alignment.align_blocks, blocks, fill_row, directory)

        voter_counts = {
            site: predictor_count + (site in schema.label_sites)
            for site, predictor_count in schema.column_counts.items()
        }
        class_count = len(guard.terms.classes)
        column_counts = {site: count * class_count for site, count in voter_counts.items()}
        prime_count = self._count_primes(schema, alignment.row_count)
        query = class_queries.ANSWER_PRODUCTS
        channel = guard.open_channel(query)
        local_gram = await compute_local_gram(guard, query, iter_chunks(), column_counts, alignment)
        shares = np.zeros((prime_count, *local_gram.shape), np.uint64)
        shares[
            :, build_cross_site_mask(column_counts.values())
        ] = await compute_cross_product_share(
            guard,
            channel,
            (chunk.T for chunk in iter_chunks()),
            column_counts,
            alignment.row_count,
            prime_count,
        )

        # A site's labels are its last voter. The queries expect all labels after all predictors.
        last_indices = np.cumsum(list(voter_counts.values())) - 1
        label_indices = [
            index
            for site, index in zip(voter_counts, last_indices, strict=True)
            if site in schema.label_sites
        ]
        predictor_indices = np.setdiff1d(range(last_indices[-1] + 1), label_indices)
        released = await self._release_sums(
            local_gram,
            shares + shares.swapaxes(1, 2),
            [*predictor_indices, *label_indices],
            len(label_indices),
        )
        return await self._estimate_statistics(schema, alignment.unpadded_row_count, released)

    @override
    async def find_discrete_predictors(
        self, schema: ColumnSchema, alignment: RowAlignment
    ) -> list[str]:
        """Return this site's predictors whose top class probability takes only a few values."""
        return await to_thread(
            limits.find_discrete_class_predictors,
            alignment.filter_matched_rows(self._table),
            list(schema.local_columns),
            alignment.matched_row_keys,
        )

    @override
    async def build_row_manifest(self) -> Manifest:
        """Return the names of this site's predictors, and whether it has labels."""
        return self._build_manifest()

    @override
    def check_row_schema(self, schema: RowSchema) -> None:
        """Accept any `schema`, since a predictor that this site lacks simply abstains."""

    @override
    def serialize_row_schema(self, schema: RowSchema) -> bytes:
        """Return the predictor names in `schema` as a JSON list."""
        return json.dumps(schema.predictor_names).encode()

    @override
    async def screen_predictors(self, schema: RowSchema) -> RowSchema:
        """Return `schema` unchanged, since a multiclass study has no limit on single predictors."""
        return schema

    @override
    async def aggregate_rows(self, schema: RowSchema) -> MulticlassStatistics:
        """Multiply this site's quantized answers locally, and release the sums over all sites."""
        guard, dataset, classes = self._guard, self._guard.site.dataset, self._guard.terms.classes
        assert dataset
        guard.progress("pooling answers", None)
        column_names = build_class_column_names(schema.predictor_names, classes)
        table = replace(self._table.select_columns(column_names), classes=classes)
        # One more predictor, which votes for the first class in every row, counts the rows.
        table = _append_label_votes(table, np.zeros(dataset.row_count))
        if schema.has_labels:
            labels = self._table.labels
            if labels is None:
                labels = np.full(dataset.row_count, np.nan)
            table = _append_label_votes(table, labels)

        def multiply_block(block: Floats) -> Ints:
            """Return the Gram matrix of the quantized answers in `block`."""
            answers = self._quantize_answers(block)
            gram: Ints = (answers.T @ answers).astype(np.int64)
            return gram

        local_gram = await to_thread(table.sum_blocks, multiply_block)
        zero_shares = np.zeros((ROW_SPLIT_PRIMES, *local_gram.shape), np.uint64)
        voter_order = range(len(local_gram) // len(classes))
        released = await self._release_sums(
            local_gram, zero_shares, voter_order, int(schema.has_labels)
        )
        counter_index = len(schema.predictor_names)
        vote_count = guard.mechanism.count_first_class_answers(released.sums, counter_index)
        row_count = max(round(vote_count), 1)
        limits.check_row_count(row_count, guard.mechanism.row_count_limits.pooled)
        return await self._estimate_statistics(schema, row_count, released)

    @override
    def build_row_fit_request(self, schema: RowSchema) -> FitRequest:
        """Return a fit request that holds only the predictor names in `schema`."""
        return FitRequest(names=schema.predictor_names)

    def _build_manifest(self) -> Manifest:
        """Return a manifest with this site's predictor names and whether it has labels."""
        return Manifest(names=self._table.predictor_names, labelled=self._table.labels is not None)

    def _quantize_answers(self, block: Floats) -> Floats:
        """Return the (rows, predictors · K) probabilities in `block` as fixed-point integers."""
        guard = self._guard
        class_count = len(guard.terms.classes)
        return class_queries.quantize_answers(block, class_count, guard.mechanism.answer_scale)

    def _count_primes(self, schema: ColumnSchema, row_count: int) -> int:
        """Return how many primes shares need to hold any noisy sum over `row_count` rows."""
        mechanism = self._guard.mechanism
        label_count = len(schema.label_sites)
        queries = mechanism.build_class_queries(len(schema.predictor_names), label_count)
        max_noise_std = max(mechanism.get_noise_std(query) for query, _ in queries)
        max_sum = max(label_count, 1) * row_count * mechanism.answer_scale**2
        return shamir.count_primes_for_magnitude(max_sum + NOISE_TAIL_BOUND * max_noise_std)

    async def _release_sums(
        self, local_gram: Ints, shares: Words, voter_order: Sequence[int], label_count: int
    ) -> ReleasedSums:
        """Reduce the products of V voters' answers to each query's sum, and release those.

        Args:
            local_gram: The (V·K, V·K) products that this party knows in the clear.
            shares: Its (primes, V·K, V·K) additive shares of the products across sites.
            voter_order: The indices of the V voters, with predictors first and labels last.
            label_count: How many of the voters are labels.
        """
        mechanism = self._guard.mechanism
        aggregator = Aggregator(self._guard)
        shape = (len(voter_order), len(self._guard.terms.classes)) * 2
        local_products, *product_shares = (
            matrix.reshape(shape).take(voter_order, 0).take(voter_order, 2)
            for matrix in (local_gram, *shares)
        )
        predictor_count = len(voter_order) - label_count
        squared_scale = mechanism.answer_scale**2
        sums = {}
        noise_stds = {}
        for query, reduce_products in mechanism.build_class_queries(predictor_count, label_count):
            flatten = pack_upper_triangle if query.pairwise else np.ravel
            query_shares = np.array([flatten(reduce_products(share)) for share in product_shares])
            summation = partial(sum_with_shares, shares=query_shares)
            total = await aggregator.release(query, reduce_products(local_products), summation)
            sums[query.name] = total / squared_scale
            noise_stds[query.name] = mechanism.get_noise_std(query) / squared_scale
        return ReleasedSums(sums, noise_stds)

    async def _estimate_statistics(
        self, schema: StudySchema, row_count: int, released: ReleasedSums
    ) -> MulticlassStatistics:
        """Return the co-occurrence counts estimated from `released` sums over `row_count` rows."""
        counts = await to_thread(
            estimate_cooccurrence_counts,
            schema.predictor_names,
            len(self._guard.terms.classes),
            row_count,
            released.sums,
            released.noise_stds,
        )
        return MulticlassStatistics(counts=counts)


def _append_label_votes(table: Table, labels: Floats) -> Table:
    """Return `table` with K more columns: `labels`, class indices or NaN, as one-hot votes."""
    class_indices = np.arange(len(table.classes))
    extended = table.append_column(labels).map_blocks(
        lambda block: np.hstack([block[:, :-1], block[:, -1:] == class_indices])
    )
    names = (*table.names, *[""] * len(class_indices))
    return replace(extended, names=names, classes=table.classes)
