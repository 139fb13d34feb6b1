"""The binary task: each predictor gives one score for each row, and a fit needs their moments."""

import json
from asyncio import to_thread
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import override

import numpy as np

from suel.arrays import Ints
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns import roles
from suel.io.columns.patterns import format_shell_option
from suel.tables.table import Table
from suel.transforms.absent import get_absent_directions
from suel.transforms.transform import Transform, fit_and_standardise
from suel_client.mechanisms.base import Mechanism
from suel_client.mechanisms.exact import ExactMechanism
from suel_client.mechanisms.gaussian import GaussianMechanism
from suel_client.privacy import limits
from suel_client.privacy.egress import EgressGuard
from suel_client.study.aggregation.exact_strategy import ExactStrategy
from suel_client.study.aggregation.executors import SiteExecutor, mask_unavailable_columns
from suel_client.study.aggregation.labels import ColumnLabelAggregator, RowLabelAggregator
from suel_client.study.aggregation.noisy_strategy import NoisyStrategy
from suel_client.study.aggregation.site_overlaps import attach_site_overlaps
from suel_client.study.aggregation.statistics import BinaryStatistics
from suel_client.study.aggregation.strategy import AggregationStrategy, LocalColumns, LocalRows
from suel_client.study.alignment import EMPTY_TABLE, RowAlignment
from suel_client.study.schema import ColumnSchema, RowSchema
from suel_client.study.tasks.base import Task
from suel_proto.v1.payloads_pb2 import FitRequest, Manifest

STRATEGIES: Mapping[type[Mechanism], type[AggregationStrategy]] = {
    GaussianMechanism: NoisyStrategy,
    ExactMechanism: ExactStrategy,
}


class BinaryTask(Task):
    """Aggregate the moments of standardised scores, and any sums over labels."""

    def __init__(self, guard: EgressGuard) -> None:
        """Create the task, with the aggregation strategy for the mechanism of `guard`."""
        super().__init__(guard)
        self._strategy = STRATEGIES[type(guard.mechanism)](guard)
        # In a column split: the exact transform by the table's names, and any rows in memory.
        self._table_transform = Transform((), ())
        self._row_sample: tuple[Table, Ints] | None = None

    @override
    def list_column_names(self, predictor_names: Sequence[str]) -> list[str]:
        """Return `predictor_names` as a list, since each predictor is one column."""
        return list(predictor_names)

    @override
    def list_suppressed_columns(self, matched_row_count: int) -> dict[str, str]:
        """Return a reason for every column if `matched_row_count` is below the limit, else {}."""
        min_row_count = self._guard.mechanism.row_count_limits.per_site
        if matched_row_count >= min_row_count:
            return {}
        return dict.fromkeys(self._table.names, f"the site has under {min_row_count} of the rows")

    @override
    async def build_column_manifest(self, matched_table: Table) -> Manifest:
        """Fit this site's exact transform to `matched_table`, and return the site's manifest."""
        guard, table = self._guard, self._table
        if table.names:
            guard.progress("preparing columns", None)
            self._table_transform, _ = await fit_and_standardise(
                SiteExecutor(guard, matched_table),
                guard.terms.transform,
                get_absent_directions(table, table.directions),
            )
        return Manifest(
            names=[name for name in table.names if name not in guard.suppressed_columns],
            directions=table.directions,
            suppressed_columns=list(guard.suppressed_columns),
            labelled=table.labels is not None,
        )

    @override
    async def aggregate_columns(
        self, schema: ColumnSchema, alignment: RowAlignment
    ) -> BinaryStatistics:
        """Release any site overlaps, the moments, and any class mean difference, in that order."""
        guard, sites = self._guard, list(schema.column_counts)
        columns = self._get_local_columns(schema, alignment)
        overlaps = None
        if guard.terms.counts_overlaps:
            overlaps = await self._strategy.count_site_overlaps(schema, alignment)
        statistics, aligned_z = await self._strategy.aggregate_columns(schema, columns, overlaps)
        self._row_sample = statistics.row_sample

        if schema.has_labels:
            aligned_labels = alignment.align_column(columns.table.labels)
            labels = ColumnLabelAggregator(guard, aligned_z, aligned_labels, schema, alignment)
            difference = await labels.estimate_mean_difference()
            if overlaps:
                site_indices = [sites.index(site) for site in schema.label_sites]
                difference = overlaps.correct_label_coverage(
                    difference, site_indices, statistics.row_count
                )
            moments = replace(statistics.moments, class_mean_difference=difference)
            statistics = replace(statistics, moments=moments)
        return attach_site_overlaps(guard, statistics, overlaps, sites) if overlaps else statistics

    @override
    async def find_discrete_predictors(
        self, schema: ColumnSchema, alignment: RowAlignment
    ) -> list[str]:
        """Return this site's predictors whose standardised scores take only a few values."""
        table, row_keys = self._row_sample or (
            alignment.filter_matched_rows(self._table),
            alignment.matched_row_keys,
        )
        transform = self._get_local_columns(schema, alignment).transform
        return await to_thread(limits.find_discrete_columns, table, transform, row_keys)

    @override
    async def build_row_manifest(self) -> Manifest:
        """Return the names and roles of this site's columns, and whether it has labels."""
        guard, table = self._guard, self._table
        if guard.terms.transform == "box-cox":
            # Fit it locally first, so that invalid scores raise an error at this site only.
            await fit_and_standardise(SiteExecutor(guard, table), "box-cox")
        return Manifest(
            names=table.names,
            directions=table.directions,
            absent=table.absent,
            labelled=table.labels is not None,
        )

    @override
    def check_row_schema(self, schema: RowSchema) -> None:
        """Raise InputError if a predictor in `schema` is text here, or there are too few."""
        names = schema.predictor_names
        if text_names := [name for name in names if self._table.set_aside.get(name) == roles.TEXT]:
            raise InputError(
                f"Other sites have scores in {format_names(text_names)}, and this one has only "
                "text. Give its words for a missing score to --missing, or add "
                f"{format_shell_option('--exclude', text_names)}."
            )
        # Unlike the pipeline's own check, this one also applies to a dry run.
        limits.check_predictor_count(len(names), ())

    @override
    def serialize_row_schema(self, schema: RowSchema) -> bytes:
        """Return JSON of the list of predictor names, followed by `schema.absent_names`."""
        return json.dumps([schema.predictor_names, *schema.absent_names]).encode()

    @override
    async def screen_predictors(self, schema: RowSchema) -> RowSchema:
        """Return `schema` without any predictors that the mechanism's strategy screens out."""
        return await self._strategy.screen_predictors(schema)

    @override
    async def aggregate_rows(self, schema: RowSchema) -> BinaryStatistics:
        """Release the shared transform, the moments, and any class mean difference."""
        table = self._table.select_columns(schema.predictor_names)
        available_mask = np.isin(schema.predictor_names, self._table.names)
        absent_directions = get_absent_directions(
            replace(table, absent=schema.absent_names), schema.directions
        )
        rows = LocalRows(table, available_mask, absent_directions)
        statistics = await self._strategy.aggregate_rows(schema, rows)
        if not schema.has_labels:
            return statistics

        dataset = self._guard.site.dataset
        assert dataset
        local_labels = self._table.labels
        if local_labels is None:
            local_labels = np.full(dataset.row_count, np.nan)
        standardise_block = statistics.transform.standardise_block
        z = table.map_blocks(mask_unavailable_columns(standardise_block, available_mask))
        labels = RowLabelAggregator(self._guard, z, local_labels)
        warnings = await labels.screen_labels()
        difference = await labels.estimate_mean_difference()
        return replace(
            statistics,
            moments=replace(statistics.moments, class_mean_difference=difference),
            warnings=statistics.warnings + warnings,
            evaluate_model=partial(labels.evaluate_model, table=self._table),
        )

    @override
    def build_row_fit_request(self, schema: RowSchema) -> FitRequest:
        """Return a request with the names and directions in `schema`, and each party's width."""
        names = schema.predictor_names
        directions = {name: sign for name, sign in schema.directions.items() if name in names}
        widths = [len(names)] * len(self._guard.parties)
        return FitRequest(names=names, directions=directions, widths=widths)

    def _get_local_columns(self, schema: ColumnSchema, alignment: RowAlignment) -> LocalColumns:
        """Return this site's table, transform and column roles under the names in `schema`."""
        study_names = {name: study_name for study_name, name in schema.local_columns.items()}
        transform = self._table_transform.rename_columns(study_names)
        # A site's columns are suppressed all together or not at all.
        table = replace(self._table, names=transform.names) if transform.names else EMPTY_TABLE
        directions = get_absent_directions(self._table, self._table.directions)
        absent_directions = {
            study_names[name]: sign for name, sign in directions.items() if name in study_names
        }
        return LocalColumns(table, transform, absent_directions, alignment)
