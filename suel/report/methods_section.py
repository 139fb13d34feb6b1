"""The report's paragraph for the methods section of a paper."""

from collections.abc import Iterator

from suel.formatting import format_count
from suel.model.base import EnsembleModel


def format_methods_paragraph(model: EnsembleModel) -> str:
    """Return a paragraph on the fit of `model`, its labels, its study and its performance."""
    sentences = [model.describe_fit()]
    if model.label_count:
        sentences.append(f"The fit used {format_count(model.label_count, 'label')}.")
    sentences += _describe_study(model)
    if performance := model.describe_performance():
        sentences.append(performance)
    return " ".join(sentences)


def _describe_study(model: EnsembleModel) -> Iterator[str]:
    """Yield sentences on the split, protocol and privacy of the study that fitted `model`."""
    study = model.study
    if not study:
        return
    split_unit = "predictors" if study.terms.get("split") == "columns" else "rows"
    is_secure = study.terms.get("privacy") == "secure"
    protocol = "by secure multi-party computation" if is_secure else "through a trusted coordinator"
    party_count = len(study.participants)
    yield f"The {split_unit} stayed at their sites, and {party_count} parties fitted {protocol}."
    if privacy := model.privacy:
        yield f"The fit is differentially private (ε = {privacy.epsilon:g}, δ = {privacy.delta:g})."
