"""`suel.fit`, and the steps of a fit on one table that is in memory, in a file or on a cluster."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from suel.arrays import Floats
from suel.binary.fitting import fit_moments
from suel.binary.model import Model
from suel.constants import DEFAULT_IMBALANCE_DELTA, Clustering, Method, TransformKind
from suel.errors import InputError
from suel.inputs import check_missing_codes, prepare_table
from suel.io.arrays import check_predictor_count
from suel.io.columns.roles import CONSTANT, DETERMINES_LABEL
from suel.methods.options import FitOptions
from suel.model.base import EnsembleModel
from suel.model.origin import create_origin
from suel.multiclass.fitting import fit_multiclass_table
from suel.statistics.moments import Moments
from suel.statistics.queries import QueryExecutor, run_sync
from suel.tables.ranges import ColumnRanges
from suel.tables.table import Table
from suel.tables.threads import limit_blas_threads_if_small, raise_mmap_threshold
from suel.transforms.absent import get_absent_directions
from suel.transforms.one_pass import fit_in_one_pass
from suel.transforms.transform import Transform, fit_and_standardise
lazy from suel.io.labels.alignment import attach_labels


def fit(
    table: Any,
    method: Method = "auto",
    directions: Mapping[str, int] | None = None,
    sources: Mapping[str, str] | None = None,
    groups: Mapping[str, str | int] | int | None = None,
    labels: Any = None,
    prevalence: float | None = None,
    *,
    transform: TransformKind = "standard",
    clustering: Clustering = "hierarchical",
    delta: float = DEFAULT_IMBALANCE_DELTA,
) -> EnsembleModel:
    """Rank and weight the predictors of a table, which has one in each column.

    Args:
        table: A path or a list of paths, an array, a pandas, polars or Dask frame, or a Table.
        method: "auto", or the name of a published method.
        directions: +1 or -1 by predictor name, where it is known whether high scores mean positive.
        sources: The site or team that made each predictor, by name.
        groups: The latent group of each predictor by name, or the number of groups.
        labels: 1, 0 or NaN for each row, a mapping from some IDs to 1 or 0, or a file.
        prevalence: The fraction of positive rows, if known.
        transform: How each predictor's scores are standardized.
        clustering: How the published methods find the latent groups.
        delta: The spectral method keeps its estimate of the class imbalance within ±(1 − delta).

    Returns:
        A `Model`, or for a table of classes a `ClassModel`. If the classes cannot be inferred from
        the cells, give them to `suel.read`.
    """
    prepared = prepare_table(table)
    if labels is not None:
        prepared = add_labels_to_table(prepared, labels)
    options = build_fit_options(
        prepared,
        directions=directions,
        sources=sources,
        prevalence=prevalence,
        method=method,
        groups=groups,
        clustering=clustering,
        delta=delta,
    )
    options.reject_unused_options()
    origin = create_origin(
        method=method,
        transform=transform,
        directions=options.directions,
        groups=groups,
        prevalence=prevalence,
        clustering=clustering,
    )
    if prepared.classes:
        if transform != "standard":
            raise InputError("--transform is for scores, and these are classes. Drop it.")
        return replace(fit_multiclass_table(prepared, options), origin=origin)
    fitted_transform, moments = compute_transform_and_moments(prepared, transform, options)
    model = fit_binary_model(prepared, fitted_transform, moments, options, prepared.labels)
    return replace(model, origin=origin)


def add_labels_to_table(table: Table, labels: Any) -> Table:
    """Return `table` with `labels`, in any form that `fit` takes, checked and aligned."""
    return attach_labels(table, labels)


def build_fit_options(table: Table, **arguments: Any) -> FitOptions:
    """Return the `arguments` of `fit` as FitOptions, validated against the predictors of `table`.

    An argument of None takes its default. The directions that `table` was read with are included.
    No rows are read.
    """
    # The caller cannot know beforehand which columns their values will exclude, so entries for
    # those columns are dropped rather than reported as unknown names.
    excluded = {
        name for name, reason in table.set_aside.items() if reason in (CONSTANT, DETERMINES_LABEL)
    }
    for option in ("directions", "sources", "groups"):
        by_name = arguments.get(option)
        if excluded and isinstance(by_name, Mapping):
            arguments[option] = {name: by_name[name] for name in by_name if name not in excluded}
    options = FitOptions(**{name: value for name, value in arguments.items() if value is not None})
    options.validate_values(table.predictor_names)
    return replace(options, directions={**table.directions, **options.directions})


def compute_transform_and_moments(
    table: Table, kind: TransformKind, options: FitOptions | None = None
) -> tuple[Transform, Moments]:
    """Fit the transform that standardizes `table`, and sum the moments of the standardized scores.

    These are the passes over the rows that every method for scores shares.

    Args:
        table: The scores.
        kind: The kind of transform.
        options: Supplies the predictors' directions. By default, those of `table` are used.

    Raises:
        InputError: If `table` has no rows, too many predictors, or two with the same name.
    """
    names = table.names
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"Two predictors are called {repeated}. Rename one.")
    check_predictor_count(len(names), "The table")
    raise_mmap_threshold(32 * len(names) ** 2)  # The bytes of four M × M matrices.
    directions = options.directions if options else table.directions
    absent_directions = get_absent_directions(table, directions)
    if kind == "standard" and not absent_directions and (result := fit_in_one_pass(table)):
        return result
    # The one-pass fit succeeds only if no value is extreme. Otherwise a missing code may be hidden
    # outside an array's sample, so check all of its rows.
    if table.load_sample:
        full_ranges = table.sum_blocks(ColumnRanges.from_block)
        check_missing_codes(replace(table, ranges=full_ranges), "the array")
    executor = QueryExecutor(table)
    transform, standardized = run_sync(fit_and_standardise(executor, kind, absent_directions))
    moments = run_sync(Moments.from_executor(standardized))
    if not moments.row_count:
        raise InputError("The table has no rows. Give one row of scores per sample.")
    return transform, moments


def fit_binary_model(
    table: Table,
    transform: Transform,
    moments: Moments,
    options: FitOptions,
    labels: Floats | None = None,
) -> Model:
    """Return the binary model that `options.method` fits to precomputed `moments`.

    Args:
        table: The raw scores.
        transform: The transform from `compute_transform_and_moments`.
        moments: The moments from the same call, which several methods can reuse.
        options: The method and its settings.
        labels: 1, 0 or NaN for each row, or None to fit without labels.
    """
    with limit_blas_threads_if_small(len(table.names)):
        standardized = table.map_blocks(transform.standardise_block)
        model = fit_moments(moments, options, standardized, labels)
    return replace(
        model,
        transform=transform,
        ranges=table.ranges.to_stored(table.names) if table.ranges else {},
        reading=table.provenance.read_options,
        warnings=table.warnings + model.warnings,
    )
