"""Fitting a study's model from the aggregated statistics in a FitRequest."""

from dataclasses import replace

from suel.binary.fitting import fit_moments
from suel.constants import PRIVACY_DELTA
from suel.methods.options import FitOptions
from suel.model.base import EnsembleModel
from suel.model.study import PrivacyGuarantee
from suel.multiclass.fitting import fit_cooccurrence_counts
from suel.tables.table import Table
from suel_proto.config.study_config import StudyConfig
from suel_proto.transport.messages import decode_cooccurrence_counts, decode_moments
from suel_proto.v1 import payloads_pb2 as payloads


def fit_study_model(
    config: StudyConfig, request: payloads.FitRequest, z_table: Table | None = None
) -> EnsembleModel:
    """Fit a study's model, identically at the coordinator and at each site that verifies it.

    Args:
        config: The study's configuration, which supplies the fit options.
        request: The predictors' names and their aggregated statistics.
        z_table: The pooled standardized scores, for a method that reads individual rows.

    Returns:
        The binary or multiclass model, with its privacy guarantee unless the study is exact.
    """

    def select_study_predictors(values_by_name: dict[str, str]) -> dict[str, str]:
        """Return the entries of `values_by_name` for the predictors in `request`."""
        return {name: values_by_name[name] for name in request.names if name in values_by_name}

    groups = config.groups
    options = FitOptions(
        method=config.method,
        directions=dict(request.directions),
        sources=select_study_predictors({**request.sources, **config.sources}),
        groups=select_study_predictors(groups) if isinstance(groups, dict) else groups,
        clustering=config.clustering,
        prevalence=config.prevalence,
    )
    model: EnsembleModel
    if config.classes:
        counts = decode_cooccurrence_counts(
            request.cooccurrence_counts, list(request.names), len(config.classes)
        )
        model = fit_cooccurrence_counts(counts, config.classes, options)
    else:
        model = fit_moments(decode_moments(request.moments), options, z_table)
    has_binary_labels = request.moments.HasField("class_mean_difference")
    has_class_labels = bool(request.cooccurrence_counts.labelled)
    epsilon = config.compute_total_epsilon(labelled=has_binary_labels or has_class_labels)
    guarantee = PrivacyGuarantee(epsilon, PRIVACY_DELTA) if config.epsilon else None
    return replace(model, privacy=guarantee)
