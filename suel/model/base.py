"""The abstract base class of fitted models."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from numpy.typing import NDArray

from suel.arrays import Floats, Ints
from suel.display import DisplayTable
from suel.files import write_text
from suel.model.origin import Origin
from suel.model.schema import FloatMatrix
from suel.model.study import PrivacyGuarantee, StudyRecord
from suel.tables.class_columns import Classes
from suel.tables.table import Table
from suel.transforms.transform import Transform

# The terminal and notebook summaries list at most this many predictors.
MAX_DISPLAYED_PREDICTORS = 30


class ModelSummary(Protocol):
    """The results of a fit, in the forms that the terminal, a notebook and --json show."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable object that --json prints."""

    def to_display_table(self, *, warnings: bool = True) -> DisplayTable:
        """Return the predictor ranking as a table, with the model's warnings if `warnings`."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EnsembleModel(ABC):
    """A fitted combination of M predictors: a binary `Model` or a multiclass `ClassModel`.

    Code that accepts either kind calls these methods and never tests the model's class. Field
    names are the keys of model.json.

    Attributes:
        method: Name of the fitting method.
        rows: Number of rows in the fit.
        groups: Latent group of each predictor, from 1. Errors correlate within a group.
        sources: Site or team that produced each predictor, where known.
        correlation: (M, M) correlation of the predictors, in the order of `weights`.
        warnings: User-facing warnings about the fit.
        reading: Read options of the fitted table: its ID columns and missing-value markers.
        study: Record of the study that fitted the model, or None after a local fit.
        privacy: Differential privacy guarantee, or None if no noise was added.
        version: Version of suel that fitted the model.
        origin: Date, options and input files of the run.
    """

    method: str
    rows: int
    groups: Mapping[str, int]
    sources: Mapping[str, str]
    correlation: FloatMatrix
    warnings: tuple[str, ...]
    reading: Mapping[str, Sequence[str]]
    study: StudyRecord | None
    privacy: PrivacyGuarantee | None
    version: str
    origin: Origin | None = None

    # File name of the subclass's template in suel.report.
    report_template: ClassVar[str]
    __pydantic_config__: ClassVar = {"allow_inf_nan": False}

    if TYPE_CHECKING:
        # Each is a dataclass field in one subclass. A runtime property would shadow that field.
        @property
        def weights(self) -> Mapping[str, float]:
            """The weight of each predictor, by name."""

        @property
        def classes(self) -> Classes | None:
            """The class names, or None for a binary model."""

        @property
        def transform(self) -> Transform | None:
            """The transform from raw scores to z-scores, or None if the model has none."""

        @property
        def performance(self) -> object | None:
            """The metrics that were estimated from labels, or None without labels."""

    # Scoring

    @abstractmethod
    def score(self, table: object, *, allow_drift: bool = False) -> Floats:
        """Return the scores of the N rows of `table`, with shape (N, *score_shape)."""

    @abstractmethod
    def score_batches(self, table: object, *, allow_drift: bool = False) -> Iterator[Floats]:
        """Return the result of `score` as an iterator over consecutive blocks of rows."""

    @abstractmethod
    def check(self, table: object, *, allow_drift: bool = False) -> tuple[str, ...]:
        """Compare the new rows in `table` with the fitted rows, and return warnings."""

    @abstractmethod
    def probability(self, table: object) -> Floats:
        """Return the class probabilities of each row of `table`."""

    @abstractmethod
    def predict(self, table: object) -> NDArray[Any]:
        """Return the most probable class of each row of `table`."""

    @abstractmethod
    def chances(self, scores: Floats) -> Floats:
        """Convert the output of `score` to probabilities."""

    @abstractmethod
    def likeliest(self, scores: Floats) -> NDArray[Any]:
        """Convert the output of `score` to the most probable class of each row."""

    @abstractmethod
    def suggest(self, table: object, n: int = 25) -> Ints:
        """Return the indices of the `n` rows of `table` that are most useful to label next."""

    @property
    @abstractmethod
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one row's score: () for a scalar, or (class_count,)."""

    @abstractmethod
    def check_standalone(self) -> None:
        """Raise InputError if the model cannot score a table without the study's other sites."""

    @abstractmethod
    def build_score_columns(
        self, scores: Floats, *, include_rank: bool = False, table: Table | None = None
    ) -> dict[str, Any]:
        """Return the columns of scores.csv for `scores`, as arrays or polars Series by header.

        Args:
            scores: Output of `score`.
            include_rank: Whether to add each row's rank, if scores order the rows.
            table: The scored table, to add each row's count of non-missing predictors.
        """

    # Federated studies

    @property
    @abstractmethod
    def bias_terms(self) -> dict[str, float] | list[float]:
        """The additive terms of the score, which are hashed together with `weights`."""

    @abstractmethod
    def _adopt_coefficients(self, other: Self) -> Self | None:
        """Return a copy with the coefficients of `other`, or None if the two fits disagree."""

    def reconcile_with(self, broadcast: EnsembleModel) -> Self | None:
        """Return this site's fit with the coefficients of the coordinator's `broadcast` model.

        All sites then have bit-identical coefficients. Return None if `broadcast` differs from
        this fit by more than floating-point rounding explains.
        """
        return self._adopt_coefficients(broadcast) if isinstance(broadcast, type(self)) else None

    @abstractmethod
    def accept_unverified(self) -> Self | None:
        """Return this broadcast model for use by a site that cannot repeat the fit.

        The copy lacks the fields that only the site may set. Return None if every fit of this
        kind of model can be repeated, and so must be verified.
        """

    @abstractmethod
    def with_site_transform(
        self, transform: Transform | None, table: Table | None, columns: Mapping[str, str]
    ) -> Self:
        """Return the model with what one site needs to standardise and check its new rows.

        Args:
            transform: The site's transform, keyed by the study's predictor names.
            table: The site's table, whose column ranges are stored, or None to store no ranges.
            columns: Maps each of the site's predictor names to its column name in `table`.
        """

    def with_study(self, study: StudyRecord | None) -> Self:
        """Return a copy of the model whose study record is `study`."""
        return replace(self, study=study)

    def without_site_data(self, *, is_column_split: bool) -> Self:
        """Return a copy without the fields that describe one site's table.

        With `is_column_split` the sites have different columns, so the read options and any
        transform are site-specific too.
        """
        return replace(self, reading={}) if is_column_split else self

    @abstractmethod
    def transform_site_table(self, table: Table) -> Table | None:
        """Return a site's `table` as the input of its partial scores, under the study's names.

        Return None if the site has no predictor in the model.
        """

    @abstractmethod
    def check_site_table(
        self, table: Table, columns: Mapping[str, str], *, allow_drift: bool
    ) -> tuple[str, ...]:
        """Compare one site's new rows with its fitted rows, and return drift warnings.

        `columns` maps each of the site's predictor names to its column name in `table`. Raise
        InputError for a broken column, unless `allow_drift`.
        """

    @abstractmethod
    def score_site_rows(
        self, table: Table, row_count: int, *, allow_drift: bool
    ) -> tuple[Self, Floats]:
        """Score the `row_count` rows of one site of a row split, from the columns in `table`.

        Return the model with any drift warnings appended, and the scores.
        """

    # scikit-learn

    @property
    @abstractmethod
    def feature_count(self) -> int:
        """The number of columns that `to_features` returns."""

    @abstractmethod
    def to_features(self, scores: Floats) -> Floats:
        """Convert the output of `score` to an (N, feature_count) matrix with NaN imputed."""

    @abstractmethod
    def build_estimator_attributes(self, column_indices: Sequence[int]) -> dict[str, NDArray[Any]]:
        """Return `weights_`, `reliability_` and any `classes_` of `suel.SUEL`, by name.

        `column_indices` gives the column of the estimator's input for each fitted column. An
        index repeats where the estimator padded a narrow input with copies.
        """

    # Summaries and the report

    @abstractmethod
    def ranking(self) -> Sequence[tuple[Any, ...]]:
        """Return the rows of predictors.csv as named tuples, best predictor first."""

    @abstractmethod
    def build_summary(self) -> ModelSummary:
        """Return the results of the fit, for display."""

    @property
    @abstractmethod
    def label_count(self) -> int:
        """The number of labels that the report credits to the fit."""

    @property
    @abstractmethod
    def label_names(self) -> list[str]:
        """The display name of each class, indexed by label code."""

    @property
    @abstractmethod
    def diagnostic_warnings(self) -> tuple[str, ...]:
        """The subset of `warnings` that the report's verdict already states."""

    @abstractmethod
    def describe_fit(self) -> str:
        """Return a sentence for a paper's methods section on how the model was fitted."""

    @abstractmethod
    def describe_performance(self) -> str | None:
        """Return a sentence for a paper on the model's performance, or None if it is unknown."""

    @abstractmethod
    def compute_review_order(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return (N,) sort keys, lowest for the rows to show first, and (N,) probabilities."""

    @abstractmethod
    def format_predictions(self, scores: Floats) -> list[str]:
        """Return the text that the report shows as the result of each row of `scores`."""

    @abstractmethod
    def compute_contributions(
        self, table: Table, row_indices: Ints, scores: Floats
    ) -> tuple[list[str], Floats]:
        """Return what each predictor in `table` adds to the score of the selected rows.

        Args:
            table: The scored table. After a column split it has one site's predictors only.
            row_indices: (R,) indices of the rows to explain.
            scores: Output of `score` for all rows of `table`.

        Returns:
            The P predictor names, and the (R, P) contributions.
        """

    def _map_columns_to_predictors(self) -> dict[str, str]:
        """Return the study's predictor name for each column of this site. Empty if local."""
        columns = self.study.columns if self.study else {}
        return {column: predictor for predictor, column in columns.items()}

    def __repr__(self) -> str:
        """Return the summary as plain text."""
        return self.build_summary().to_display_table().to_text()

    def _repr_html_(self) -> str:
        """Return the summary as HTML, for notebooks."""
        return self.build_summary().to_display_table().to_html()

    def __rich__(self) -> Any:
        """Return the summary as a rich renderable, for terminals."""
        return self.build_summary().to_display_table().__rich__()

    # Serialization

    @abstractmethod
    def to_json(self) -> str:
        """Return the contents of model.json."""

    def save(self, path: str | Path) -> None:
        """Write the model to `path` for `suel.load`. A site's own model is owner-readable only."""
        write_text(Path(path), self.to_json(), private=bool(self.study and self.study.site))

    def _collect_json_fields(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return the fields named in `keys`, in that order, with the shared records as dicts."""
        performance: Any = self.performance
        return {key: getattr(self, key) for key in keys} | {
            "performance": performance and asdict(performance),
            "origin": self.origin and vars(self.origin),
            "privacy": self.privacy and vars(self.privacy),
            "study": dict(self.study or {}),
        }
