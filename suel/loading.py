"""Loading a saved model. This is the only module that chooses between the model classes."""

from pathlib import Path
from typing import Any

from suel.binary.model import Model
from suel.errors import InputError
from suel.model.base import EnsembleModel
from suel.model.schema import parse_model_json
from suel.multiclass.model import ClassModel


def load(path: str | Path) -> EnsembleModel:
    """Read the model that `save` wrote to `path`. Raise InputError if that is not possible."""
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Give the model.json of a fit."
        ) from error
    return parse_model(text, str(path))


def parse_model(text: str | bytes, origin: str = "The model") -> EnsembleModel:
    """Return the binary or multiclass model in the JSON `text`.

    Raise InputError, whose message calls the document `origin`, if it is not a valid model.
    """
    model: EnsembleModel = parse_model_json(_select_model_class, text, origin)
    return model


def _select_model_class(fields: dict[str, Any]) -> type[EnsembleModel]:
    """Return the class of the model whose model.json has the top-level `fields`."""
    return ClassModel if fields.get("classes") else Model
