"""The fitted binary model: a weighted sum of standardised scores."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import ceil
from typing import Annotated, Any, ClassVar, Self, override

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl
lazy import pydantic_core

from suel.arrays import Floats, Ints
from suel.binary.scoring import Scorer, compute_weighted_sum
from suel.binary.summary import BinaryRankingRow, BinarySummary, get_method_description
from suel.errors import InputError
from suel.formatting import format_count
from suel.methods.interface import VoteRates
from suel.methods.missing_values import FactorContributions, stack_factor_contributions
from suel.model.base import EnsembleModel
from suel.model.schema import FORMAT_VERSION, NOT_STORED, IntMatrix, StoredAs, parse_model_json
from suel.statistics.moments import compute_effective_row_fraction
from suel.supervision.active_learning import LabelledRows, SuggestionContext, suggest_rows
from suel.supervision.logistic import expit
from suel.tables.ranges import ColumnRanges, StoredRange
from suel.tables.table import Table
from suel.transforms.curves import ColumnTransform
from suel.transforms.drift import estimate_correlation_error, report_drift
from suel.transforms.drift_checks import DriftReference
from suel.transforms.transform import Transform
from suel.uncertainty.diagnostics import Diagnostics
from suel.uncertainty.performance import PerformanceEstimate

# The largest difference between two fits of the same totals, as a fraction of the largest weight.
# Processors round differently, but by no more than this.
WEIGHT_TOLERANCE = 1e-4

# The keys of model.json in file order. "correlation" and "counts" follow them.
_JSON_KEYS = (
    *("method", "rows", "weights", "reliability", "groups", "sources", "diagnostics", "votes"),
    *("offsets", "gaps", "performance", "warnings", "transform", "ranges", "reading", "study"),
    *("privacy", "version", "origin"),
)

StoredTransform = Annotated[Transform, StoredAs(dict[str, ColumnTransform], Transform.from_columns)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(EnsembleModel):
    """A binary model: weights on the z-scores of M predictors, and the statistics behind them.

    Every mapping and matrix follows the order of `weights`. `EnsembleModel` describes the other
    fields.

    Attributes:
        weights: Weight of each z-score, scaled so that the score has a variance of about 1.
        reliability: Correlation v of each z-score with the unknown label. It is negative if lower
            values indicate the positive class.
        correlation: (M, M) as measured, with 0 where fewer than ten rows have both predictors.
        counts: (M, M) number of rows that have both predictors.
        diagnostics: Intervals, the goodness-of-fit test, and other statistics of the fit.
        votes: Sensitivities, specificities and class imbalance, from the spectral method.
        offsets: Constant that is added to the score of each row that has the predictor.
        gaps: Factor contributions that rescale the score of a row with missing values. Empty if
            such scores are not rescaled.
        performance: Metrics of the score, estimated from labels.
        labelled: The rows that had labels, which `suggest` skips. Never saved.
        transform: Maps raw scores to z-scores. After a column split it covers only one site's
            predictors.
        ranges: Approximate range of each column of `transform`, for checking new rows.
    """

    weights: Mapping[str, float]
    reliability: Mapping[str, float]
    counts: IntMatrix
    diagnostics: Diagnostics
    votes: VoteRates | None
    offsets: Mapping[str, float]
    gaps: FactorContributions
    performance: PerformanceEstimate | None
    labelled: Annotated[LabelledRows | None, NOT_STORED] = None
    transform: StoredTransform | None
    ranges: Mapping[str, StoredRange] = field(default_factory=dict)

    classes: ClassVar[None] = None
    report_template: ClassVar[str] = "binary.html"

    def __post_init__(self) -> None:
        """Raise ValueError unless all fields describe the predictors in `weights`."""
        names = self.weights.keys()
        complete_fields = (
            self.reliability,
            self.groups,
            self.diagnostics.reliability_interval,
            self.diagnostics.rank_interval,
        )
        transformed_names = self.transform.names if self.transform else ()
        partial_fields = (self.sources, self.offsets, transformed_names)
        if not (
            all(names <= by_name.keys() for by_name in complete_fields)
            and (not self.gaps or names == self.gaps.keys())
            and all(names >= {*by_name} for by_name in partial_fields)
            and self.correlation.shape == self.counts.shape == (len(names), len(names))
        ):
            raise ValueError("its parts do not cover the same predictors")

    # Scoring

    @override
    def score(self, table: object, *, allow_drift: bool = False) -> Floats:
        """Return (N,) scores for a path, array, frame or Table, with NaN for an empty row.

        Columns are selected by name, or by position from an array. Rows do not affect each other.
        Unless `allow_drift`, a column that `check` would reject gives a warning.
        """
        return np.concatenate(list(self.score_batches(table, allow_drift=allow_drift)))

    @override
    def score_batches(self, table: object, *, allow_drift: bool = False) -> Iterator[Floats]:
        """Return the result of `score` in consecutive blocks, for tables larger than memory."""
        return self.build_scorer().score_batches(table, allow_drift=allow_drift)

    @override
    def check(self, table: object, *, allow_drift: bool = False) -> tuple[str, ...]:
        """Compare all rows of `table` with the fitted rows, and return drift warnings.

        Raise InputError for a broken column, unless `allow_drift`.
        """
        return report_drift(self.build_scorer().detect_drift(table), allow_drift=allow_drift)

    @override
    def probability(self, table: object) -> Floats:
        """Return the (N,) probability that each row of `table` is positive.

        Raise InputError if the fit has no calibration.
        """
        if self.diagnostics.calibration is None:
            raise InputError(self.diagnostics.withheld)
        return self.chances(self.score(table))

    @override
    def predict(self, table: object) -> Floats:
        """Return 1 for each row of `table` with a probability over 0.5, else 0, or NaN if empty."""
        return np.heaviside(self.probability(table) - 0.5, 0)

    @override
    def chances(self, scores: Floats) -> Floats:
        """Convert `scores` to probabilities of the positive class: all NaN without calibration."""
        intercept, slope = self.diagnostics.calibration or (np.nan, np.nan)
        return expit(intercept + slope * scores)

    @override
    def likeliest(self, scores: Floats) -> Floats:
        """Return 1 where `chances(scores)` is over 0.5, else 0, or NaN where it is NaN."""
        return np.heaviside(self.chances(scores) - 0.5, 0)

    @override
    def suggest(self, table: object, n: int = 25) -> Ints:
        """Return the indices of the `n` rows of `table` most useful to label next, best first."""
        scorer = self.build_scorer()
        score_table = scorer.read_table(table)
        scores = scorer.score_table(score_table)
        covariance = self.correlation * self.counts / self.rows
        context = SuggestionContext(
            scorer.weights, self.correlation, covariance, self.diagnostics, self.labelled
        )
        standardise = scorer.reference.transform.standardise_block
        return suggest_rows(score_table, standardise, scores, context, n)

    @property
    @override
    def score_shape(self) -> tuple[int, ...]:
        """The empty shape, because each row's score is a scalar."""
        return ()

    @override
    def check_standalone(self) -> None:
        """Raise InputError unless `transform` covers every predictor."""
        if self.transform is None or set(self.transform.names) != set(self.weights):
            raise InputError(
                "This model comes from a study and lacks the transforms of other sites' "
                "predictors. Score new rows together, with `suel join --model`."
            )

    def build_scorer(self, columns: Mapping[str, str] | None = None) -> Scorer:
        """Return a Scorer for all predictors, or for the subset in `columns`.

        `columns` maps each selected predictor's name to its column name in the table to score.
        """
        if columns is None:
            self.check_standalone()
            columns = {name: name for name in self.weights}
        names = list(columns)
        weights, offsets = self._get_coefficients(names)
        reference = self._build_drift_reference(columns, np.sign(weights))
        factor_contributions = stack_factor_contributions(self.gaps, names)
        return Scorer(reference, weights, offsets, self.reading, factor_contributions)

    def _build_drift_reference(
        self, columns: Mapping[str, str], directions: Floats
    ) -> DriftReference:
        """Return the fitted statistics that new rows are compared with.

        Args:
            columns: Maps each selected predictor's name to its column name in the new table.
            directions: Sign of each selected predictor's weight.
        """
        assert self.transform
        names = list(columns)
        correlation = self.correlation
        counts = self.counts
        if names != list(self.weights):
            index_by_name = {name: index for index, name in enumerate(self.weights)}
            indices = [index_by_name[name] for name in names]
            correlation = correlation[np.ix_(indices, indices)]
            counts = counts[np.ix_(indices, indices)]
        row_count = self.rows
        noise_std = self.diagnostics.noise
        if noise_std:
            # Noisy statistics are as precise as exact statistics of fewer rows.
            correlation_error = estimate_correlation_error(noise_std)
            fraction = compute_effective_row_fraction(correlation_error, self.counts)
            counts = np.ceil(counts * fraction).astype(np.int64)
            row_count = ceil(row_count * fraction)
        # Only a site of a column split has both noise and ranges, and its transform is exact.
        transform_noise_std = 0.0 if self.ranges else noise_std
        return DriftReference(
            self.transform.rename_columns(columns),
            ColumnRanges.from_stored(self.ranges, names),
            correlation,
            counts,
            row_count,
            directions,
            transform_noise_std,
        )

    def compute_partial_scores(self, names: Sequence[str], z: Floats) -> Floats:
        """Return the (N,) contribution of the predictors `names` to each row's score.

        `z` has their (N, len(names)) z-scores. The partial scores of disjoint subsets sum to the
        score if no value is missing. Rescaling for a missing value uses only `names`, and a row
        with no value gets 0.
        """
        factor_contributions = stack_factor_contributions(self.gaps, names)
        weights, offsets = self._get_coefficients(names)
        return np.nan_to_num(compute_weighted_sum(z, weights, offsets, factor_contributions))

    def _get_coefficients(self, names: Sequence[str]) -> tuple[Floats, Floats]:
        """Return the weights and the offsets of the predictors `names`, as two arrays."""
        weights = np.array([self.weights[name] for name in names])
        offsets = np.array([self.offsets.get(name, 0.0) for name in names])
        return weights, offsets

    @override
    def build_score_columns(
        self, scores: Floats, *, include_rank: bool = False, table: Table | None = None
    ) -> dict[str, Any]:
        """Return the columns of scores.csv for `scores`, by header.

        They are "score", then "rank" if `include_rank`, "predictors" (the count of non-missing
        values) if `table` is given, and "probability" if the model is calibrated.
        """
        columns: dict[str, Any] = {"score": scores}
        if include_rank:
            columns["rank"] = pl.Series(scores, nan_to_null=True).rank("min", descending=True)
        if table:
            present_counts = table.iter_mapped_blocks(_count_present_values)
            columns["predictors"] = pl.Series(np.concatenate(list(present_counts)))
        if self.diagnostics.calibration:
            columns["probability"] = self.chances(scores)
        return columns

    # Federated studies

    @property
    @override
    def bias_terms(self) -> dict[str, float]:
        """The `offsets`, by predictor name."""
        return dict(self.offsets)

    @override
    def _adopt_coefficients(self, other: Self) -> Self | None:
        """Return a copy with the weights of `other`, or None if the two fits disagree."""
        weights = np.array(list(self.weights.values()))
        other_weights = np.array(list(other.weights.values()))
        is_same_fit = (
            self.rows == other.rows
            and np.array_equal(self.counts, other.counts)
            and np.allclose(self.correlation, other.correlation, atol=1e-6)
            and np.abs(weights - other_weights).max() <= WEIGHT_TOLERANCE * np.abs(weights).max()
        )
        return replace(self, weights=other.weights) if is_same_fit else None

    @override
    def accept_unverified(self) -> Self:
        """Return a copy without the transform, ranges and read options, which a site sets."""
        return replace(self, transform=None, ranges={}, reading={})

    @override
    def with_site_transform(
        self, transform: Transform | None, table: Table | None, columns: Mapping[str, str]
    ) -> Self:
        """Return a copy with a site's `transform` and the ranges of its `table`, if given.

        `columns` maps each of the site's predictor names to its column name in `table`.
        """
        by_column = table.ranges.to_stored(table.names) if table and table.ranges else {}
        ranges = {
            name: by_column[column] for name, column in columns.items() if column in by_column
        }
        return replace(self, transform=transform, ranges=ranges)

    @override
    def without_site_data(self, *, is_column_split: bool) -> Self:
        """Return a copy without ranges and, if `is_column_split`, transform and read options."""
        model = super().without_site_data(is_column_split=is_column_split)
        return replace(model, ranges={}, transform=None if is_column_split else self.transform)

    @override
    def transform_site_table(self, table: Table) -> Table | None:
        """Return the z-scores of a site's `table`, or None if `transform` has no columns."""
        if not (self.transform and self.transform.names):
            return None
        z_table = table.map_blocks(self.transform.standardise_block)
        return replace(z_table, names=self.transform.names)

    @override
    def check_site_table(
        self, table: Table, columns: Mapping[str, str], *, allow_drift: bool
    ) -> tuple[str, ...]:
        """Run `check` on one site's `table`, whose column for each predictor is in `columns`."""
        return report_drift(self.build_scorer(columns).detect_drift(table), allow_drift=allow_drift)

    @override
    def score_site_rows(
        self, table: Table, row_count: int, *, allow_drift: bool
    ) -> tuple[Self, Floats]:
        """Return the model with drift warnings appended, and (row_count,) scores of `table`.

        Predictors that `table` lacks are left out of the sum. Treating them as missing values
        would count them as rules that did not fire.
        """
        names = [name for name in self.weights if name in table.names]
        if not names:
            return self, np.full(row_count, np.nan)
        scorer = self.build_scorer({name: name for name in names})
        findings = scorer.detect_drift(table)
        if self.privacy:  # A private study has already checked the scale.
            findings = [finding for finding in findings if finding.topic != "scale"]
        # Sites may differ in means and in missing values, but not in the predictors' directions.
        findings = [
            replace(finding, is_broken=finding.is_broken and finding.topic == "agreement")
            for finding in findings
        ]
        warnings = (*self.warnings, *report_drift(findings, allow_drift=allow_drift))
        scores = np.concatenate(list(scorer.score_batches(table, allow_drift=True)))
        return replace(self, warnings=warnings), scores

    # scikit-learn

    @property
    @override
    def feature_count(self) -> int:
        """One: the score is the only output feature."""
        return 1

    @override
    def to_features(self, scores: Floats) -> Floats:
        """Return `scores` as an (N, 1) column, with NaN replaced by the mean score, 0."""
        return np.nan_to_num(scores)[:, np.newaxis]

    @override
    def build_estimator_attributes(self, column_indices: Sequence[int]) -> dict[str, NDArray[Any]]:
        """Return `weights_` and `reliability_`, with one entry for each input column.

        `column_indices` gives the input column of each predictor. The weights of copies are summed.
        """
        weights = np.bincount(column_indices, list(self.weights.values()))
        reliability = np.array(list(self.reliability.values()))[: len(weights)]
        return {"weights_": weights, "reliability_": reliability}

    # Summaries and the report

    @override
    def ranking(self) -> list[BinaryRankingRow]:
        """Return the rows of predictors.csv, by decreasing absolute reliability."""
        reliability = self.reliability
        names = sorted(self.weights, key=lambda name: (-round(abs(reliability[name]), 9), name))
        return [
            BinaryRankingRow(
                predictor=name,
                source=self.sources.get(name, ""),
                group=self.groups[name],
                direction=int(np.sign(reliability[name] or self.weights[name])),
                reliability=abs(reliability[name]),
                rank=rank,
                weight=self.weights[name],
            )
            for rank, name in enumerate(names, 1)
        ]

    @override
    def build_summary(self) -> BinarySummary:
        """Return the ranking, diagnostics and performance of the fit, for display."""
        return BinarySummary(
            method=self.method,
            row_count=self.rows,
            ranking=self.ranking(),
            diagnostics=self.diagnostics,
            warnings=self.warnings,
            performance=self.performance,
            is_from_study=self.study is not None,
        )

    @property
    @override
    def label_count(self) -> int:
        """The number of labels that the fit used."""
        return self.diagnostics.labels

    @property
    @override
    def label_names(self) -> list[str]:
        """The display names of the labels 0 and 1."""
        return ["no", "yes"]

    @property
    @override
    def diagnostic_warnings(self) -> tuple[str, ...]:
        """The warnings that come from `diagnostics`."""
        return self.diagnostics.warnings

    @override
    def describe_fit(self) -> str:
        """Return a sentence that gives the table's size, suel's version and the method."""
        return (
            f"The scores of {format_count(len(self.weights), 'predictor')} on "
            f"{format_count(self.rows, 'row')} were standardised and combined with suel "
            f"{self.version}, by {get_method_description(self.method)}."
        )

    @override
    def describe_performance(self) -> str | None:
        """Return a sentence that gives the ROC-AUC and its interval, or None if unavailable."""
        performance = self.performance
        if not performance or performance.withheld:
            return None
        low, high = performance.roc_auc_interval
        return (
            f"The ROC-AUC was {performance.roc_auc:.3f} (90% interval {low:.3f} to {high:.3f}), "
            f"from {performance.basis}."
        )

    @override
    def compute_review_order(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return sort keys that put the highest `scores` first, and the rows' probabilities."""
        return -scores, self.chances(scores)

    @override
    def format_predictions(self, scores: Floats) -> list[str]:
        """Return each of `scores` as text with two decimals."""
        return [f"{score:z.2f}" for score in scores]

    @override
    def compute_contributions(
        self, table: Table, row_indices: Ints, scores: Floats
    ) -> tuple[list[str], Floats]:
        """Return the P predictors in `table`, and weight × z-score for the rows `row_indices`.

        The array has shape (len(row_indices), P), with 0 for a missing value. `scores` is unused.
        """
        assert self.transform
        predictor_by_column = self._map_columns_to_predictors()
        column_by_predictor = {
            predictor_by_column.get(column, column): column
            for column in table.names
            if column in (predictor_by_column or self.weights)
        }
        names = list(column_by_predictor)
        values = table.select_columns(list(column_by_predictor.values())).take_rows(row_indices)
        z = self.transform.select_columns(names).standardise_block(values)
        return names, np.nan_to_num(z) * [self.weights[name] for name in names]

    # Serialization

    @override
    def to_json(self) -> str:
        """Return the contents of model.json."""
        fields = self._collect_json_fields(_JSON_KEYS) | {
            "diagnostics": asdict(self.diagnostics),
            "votes": self.votes and vars(self.votes),
            "transform": self.transform and self.transform.to_dict(),
        }
        document = json.dumps({"format": FORMAT_VERSION, **fields}, allow_nan=False)
        # The two matrices have a faster serializer, so they are appended to the object as text.
        return (
            f'{document.removesuffix("}")}, "correlation":{_serialize_matrix(self.correlation)}, '
            f'"counts":{_serialize_matrix(self.counts)}}}'
        )

    @classmethod
    def from_json(cls, text: str | bytes, origin: str = "The model") -> Model:
        """Parse the output of `to_json`.

        Raise InputError, whose message calls the document `origin`, for any other `text`.
        """
        model: Model = parse_model_json(lambda _: cls, text, origin)
        return model


def _count_present_values(block: Floats) -> Any:
    """Return the number of non-NaN values in each row of `block`, as a uint16 array."""
    return (block == block).sum(1, dtype=np.uint16)


def _serialize_matrix(matrix: Floats | Ints) -> str:
    """Return a square `matrix` as a JSON array of rows.

    Unlike `json`, pydantic does not reject NaN, but it writes the M² numbers ten times faster.
    """
    # Without missing values all rows of the counts are equal, so one is serialized and repeated.
    if (matrix == matrix[0]).all():
        rows = [pydantic_core.to_json(matrix[0].tolist()).decode()] * len(matrix)
    else:
        rows = [pydantic_core.to_json(row.tolist()).decode() for row in matrix]
    return f"[{','.join(rows)}]"
