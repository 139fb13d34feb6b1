"""The schema of a study: the predictors that the sites agree on before any statistic is sent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from suel.model.study import HeldBackByPeer
from suel_client.context import StudyInputError
from suel_proto.transport import messages
from suel_proto.v1.payloads_pb2 import Manifest


@dataclass(frozen=True, kw_only=True)
class StudySchema:
    """Describe the pooled table of a study.

    Attributes:
        predictor_names: The predictors to fit, by their names in the study.
        directions: The declared direction, 1 or -1, of any predictors that have one.
        suppressed_columns: The reason for each offered predictor that a limit excludes.
        has_labels: Whether any site has labels.
    """

    predictor_names: tuple[str, ...]
    directions: Mapping[str, int]
    suppressed_columns: Mapping[str, str]
    has_labels: bool


@dataclass(frozen=True, kw_only=True)
class RowSchema(StudySchema):
    """Describe a row split, whose predictors are the union of the sites' columns.

    Attributes:
        absent_names: The predictors in which a missing score means the lowest score.
        row_count: The number of rows at all sites if screening has released it, else 0.
    """

    absent_names: tuple[str, ...]
    row_count: int = 0


@dataclass(frozen=True, kw_only=True)
class ColumnSchema(StudySchema):
    """Describe a column split, whose predictors are the sites' columns side by side.

    Attributes:
        column_counts: The number of predictors at each site that has any, in party order.
        local_columns: The name in this site's table of each of its predictors.
        label_sites: The sites that have both predictors and labels.
        row_count: The number of matched rows, or 0 if it is known only after the charge.
    """

    column_counts: Mapping[str, int]
    local_columns: Mapping[str, str]
    label_sites: Sequence[str]
    row_count: int


def build_column_schema(
    manifests: Mapping[str, Manifest], me: str, local_reasons: Mapping[str, str], row_count: int
) -> ColumnSchema:
    """Return the schema of a column split with `row_count` rows, from each party's manifest.

    `me` is this site's name, and `local_reasons` has the reason for each column it suppresses.
    """
    study_names = assign_study_names(manifests)
    predictor_names = []
    directions = {}
    suppressed_columns = {}
    for party, manifest in manifests.items():
        for name in manifest.names:
            study_name = study_names[party][name]
            predictor_names.append(study_name)
            if name in manifest.directions:
                directions[study_name] = manifest.directions[name]
        for name in manifest.suppressed_columns:
            reason = local_reasons[name] if party == me else HeldBackByPeer(party)
            suppressed_columns[study_names[party][name]] = reason
    sites = {party: manifest for party, manifest in manifests.items() if manifest.names}
    label_sites = [site for site, manifest in sites.items() if manifest.labelled]
    return ColumnSchema(
        predictor_names=messages.validate_predictor_names(predictor_names),
        directions=directions,
        suppressed_columns=suppressed_columns,
        has_labels=bool(label_sites),
        column_counts={site: len(manifest.names) for site, manifest in sites.items()},
        local_columns={study_names[me][name]: name for name in manifests[me].names},
        label_sites=label_sites,
        row_count=row_count,
    )


def assign_study_names(manifests: Mapping[str, Manifest]) -> dict[str, dict[str, str]]:
    """Return, for each party in `manifests`, a map from its column names to names in the study.

    A name that several sites use becomes "site/name".

    Raises:
        StudyInputError: Two predictors would still have the same name.
    """
    offered_names = {
        party: [*manifest.names, *manifest.suppressed_columns]
        for party, manifest in manifests.items()
    }
    name_counts = Counter(name for names in offered_names.values() for name in names)
    study_names = {
        party: {name: f"{party}/{name}" if name_counts[name] > 1 else name for name in names}
        for party, names in offered_names.items()
    }
    name_counts = Counter(name for names in study_names.values() for name in names.values())
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise StudyInputError(f"Two predictors would both be called {duplicates[0]}. Rename one.")
    return study_names


def serialize_manifest(manifest: Manifest) -> bytes:
    """Return `manifest` as deterministic bytes, since parties compare merged manifests bytewise."""
    return manifest.SerializeToString(deterministic=True)


def merge_manifests(first_payload: bytes, second_payload: bytes) -> bytes:
    """Return the serialized union of two serialized manifests of a row split.

    Raises:
        StudyInputError: The manifests declare opposite directions for a predictor.
    """
    first = messages.parse_message(Manifest, first_payload)
    second = messages.parse_message(Manifest, second_payload)
    for name, direction in second.directions.items():
        if first.directions.get(name, direction) != direction:
            raise StudyInputError(f"Sites declare {name} both --lower and --higher. Agree on one.")
    names = list(dict.fromkeys([*first.names, *second.names]))
    merged = Manifest(
        names=messages.validate_predictor_names(names),
        directions={**first.directions, **second.directions},
        absent=sorted({*first.absent, *second.absent}),
        labelled=first.labelled or second.labelled,
    )
    return serialize_manifest(merged)
