"""Builds a `StudyContext` from a caller's options, by resolving and validating the terms."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from suel.errors import InputError
from suel.io.auxiliary_files import read_ids
from suel.io.columns.ids import format_id_values
from suel.loading import load
from suel.methods.options import FitOptions
from suel.model.base import EnsembleModel
from suel.tables.class_columns import parse_classes
from suel_client.context import ProgressCallback, StudyContext, compute_weights_digest
from suel_client.data.id_normalization import normalize_ids
from suel_client.data.id_sorting import sort_ids
from suel_client.data.terms_file import merge_term_fields
from suel_client.site import Site
from suel_proto.config.study_config import StudyConfig
from suel_proto.crypto.identity import check_name
from suel_proto.crypto.trust_store import TrustStore

# Terms that determined the fit, and so cannot change when its model scores new rows.
FIT_TERMS = (
    "privacy",
    "epsilon",
    "exact",
    "method",
    "transform",
    "groups",
    "clustering",
    "sources",
    "prevalence",
)
# Terms that a batch of new rows does not inherit from the study that fitted its model.
PER_BATCH_TERMS = frozenset({"cohort", "timeout", "model", "allow_similar"})


def build_study_context(
    *,
    roster: str | Path | TrustStore = "consortium.toml",
    home: str | Path | None = None,
    **options: Any,
) -> StudyContext:
    """Load the site in the directory `home`, and return its context for one study.

    `roster` is the roster or its path. `options` are those of `build_context_for_site`.
    """
    return build_context_for_site(Site.from_home(home, roster), **options)


def build_context_for_site(
    site: Site,
    /,
    *,
    study: str,
    terms: str | Path | Mapping[str, Any] | None = None,
    model: str | Path | EnsembleModel | None = None,
    allow_drift: bool = False,
    stored: bool = False,
    progress: ProgressCallback | None = None,
    **term_overrides: Any,
) -> StudyContext:
    """Return the context, still without a dataset, in which `site` joins the study named `study`.

    Args:
        terms: The path of a terms file, or its fields.
        model: This site's model from a column study, or its path, to score new rows with.
        allow_drift, stored, progress: See `StudyContext`.
        **term_overrides: Single terms, which take precedence over `terms` unless they are None.

    Raises:
        InputError: If the terms are invalid, or conflict with `model` or `allow_drift`.
    """
    roster = site.member.roster
    fitted_model = load(model) if isinstance(model, str | Path) else model
    fields = merge_term_fields(terms, term_overrides)
    if fitted_model:
        fields = _inherit_terms(fitted_model, site.member.name, fields)
        fields["model"] = compute_weights_digest(fitted_model)
    elif previous_terms := site.ledger.find_terms(site.build_ledger_key(study)):
        # A study keeps its participants when the roster grows.
        fields.setdefault("participants", previous_terms.participants)
    if fields.get("classes"):
        fields["classes"] = parse_classes(fields["classes"])
    cohort = None
    if fields.get("cohort") is not None:
        cohort, fields["cohort"] = _read_cohort(fields["cohort"], bool(fields.get("fold_ids")))

    config = StudyConfig.parse_fields(fields).resolve_defaults(list(roster.sites))
    roster.hash_certificates(config.participants)  # Raises if a participant is not on the roster.
    if not fitted_model:
        fit_options = FitOptions(**config.model_dump(include={"method", "groups", "clustering"}))
        fit_options.reject_unused_options()
        if allow_drift and config.split == "columns":
            raise InputError("--allow-drift is for --model and for a row split. Drop it.")
    context = StudyContext(
        site=site,
        study_name=check_name(study, "study"),
        terms=config,
        cohort=cohort,
        model=fitted_model,
        allow_drift=allow_drift,
        stored=stored,
    )
    return replace(context, progress=progress) if progress else context


def _inherit_terms(
    model: EnsembleModel, site_name: str, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the term fields for scoring new rows: those of `model`'s study, with `overrides`.

    `PER_BATCH_TERMS` are not inherited, and `match` only if it is "any" and no cohort is given.

    Raises:
        InputError: If `model` is not the one that `site_name` got from a column study, or if
            `overrides` changes one of `FIT_TERMS`.
    """
    study = model.study
    if not (study and study.site == site_name and study.terms["split"] == "columns"):
        raise InputError(
            f"--model needs the model.json that {site_name} itself got from a column study. "
            "A model from `suel fit` or a row split works with `suel score`."
        )
    study_fields = StudyConfig.from_stored(study.terms).model_dump(mode="json")
    inherited = {name: value for name, value in study_fields.items() if name not in PER_BATCH_TERMS}
    if study_fields["match"] != "any" or overrides.get("cohort") is not None:
        del inherited["match"]
    fields = merge_term_fields(inherited, overrides)
    for name in FIT_TERMS:
        if fields[name] != study_fields[name]:
            raise InputError(
                f"The model is fitted already, so the term `{name}` cannot change. Drop it, or "
                "run a new study without --model."
            )
    return fields


def _read_cohort(source: Any, fold_ids: bool) -> tuple[pl.Series, str]:
    """Return the sorted IDs in `source`, a path or a collection, and their hex digest.

    With `fold_ids`, the IDs are normalized first.
    """
    ids = read_ids(source) if isinstance(source, str | Path) else format_id_values(source)
    if ids.is_empty():
        raise InputError("The cohort is empty. List one ID on each line.")
    if fold_ids:
        ids = normalize_ids(ids)
    sort_order, digest = sort_ids(ids, "The cohort")
    return ids.gather(sort_order), digest.hex()
