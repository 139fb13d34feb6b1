"""Select a study's mechanism from its terms."""

from suel_client.mechanisms.base import Mechanism
from suel_client.mechanisms.exact import ExactMechanism
from suel_client.mechanisms.gaussian import GaussianMechanism
from suel_client.mechanisms.padding import BatchPaddingMechanism
from suel_proto.config.study_config import StudyConfig


def create_mechanism(terms: StudyConfig) -> Mechanism:
    """Return a new, unseeded mechanism for a study under `terms`.

    A batch of new rows releases no statistics, so it needs noise only to pad a union of IDs.
    """
    if terms.adds_noise:
        return GaussianMechanism(terms)
    if terms.scores_new_rows and terms.match == "any":
        return BatchPaddingMechanism(terms)
    return ExactMechanism(terms)
