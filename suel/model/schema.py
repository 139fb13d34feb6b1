"""Parsing and validating model.json, which may be damaged, edited or from another version.

pydantic validates the file against the annotations of the model's dataclasses. It is imported
lazily, so that a fit that reads no model does not load it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any

import numpy as np
lazy import pydantic
lazy import pydantic_core

from suel.arrays import Floats, Ints
from suel.errors import InputError
from suel.model.migrations import is_legacy_format, upgrade_fields

FORMAT_VERSION = 2


@dataclass(frozen=True)
class StoredAs:
    """`Annotated` metadata for a field whose type in the file differs from its type in memory.

    Attributes:
        stored_type: The type that the JSON value is validated against.
        convert: Builds the field's value from the validated JSON value.
    """

    stored_type: Any
    convert: Callable[[Any], object]

    def __get_pydantic_core_schema__(self, _: object, handler: Any) -> Any:
        """Return a pydantic schema that validates `stored_type` and then applies `convert`."""
        stored_schema = handler.generate_schema(self.stored_type)
        return pydantic_core.core_schema.no_info_after_validator_function(
            self.convert, stored_schema
        )


FloatMatrix = Annotated[Floats, StoredAs(list[list[float]], partial(np.array, dtype=np.float64))]
IntMatrix = Annotated[Ints, StoredAs(list[list[int]], partial(np.array, dtype=np.int64))]
# Marks a field that is never saved, and is None in a loaded model.
NOT_STORED = StoredAs(None, lambda _: None)


def parse_model_json(
    select_class: Callable[[dict[str, Any]], type], text: str | bytes, origin: str
) -> Any:
    """Parse and validate the contents of a model.json, and return the model.

    Args:
        select_class: Returns the model's dataclass, given the parsed top-level fields.
        text: The JSON document.
        origin: How error messages refer to the document, such as its path.

    Raises:
        InputError: If `text` is not a valid model, or has a format newer than FORMAT_VERSION.
    """
    format_version = None
    reason = "it has no format that suel knows"
    try:
        fields = pydantic_core.from_json(text, allow_inf_nan=False)
        format_version = fields.pop("format", None) if isinstance(fields, dict) else None
        if isinstance(format_version, int) and (
            format_version == FORMAT_VERSION or is_legacy_format(format_version)
        ):
            fields = upgrade_fields(fields, format_version)
            if fields.get("study") == {}:  # A local fit stores an empty record.
                fields["study"] = None
            return _get_type_adapter(select_class(fields)).validate_python(fields)
    except pydantic_core.ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        reason = ": ".join([*map(str, first_error["loc"][:3]), first_error["msg"]])[:200]
    except (ValueError, OverflowError) as error:
        reason = str(error)
    if isinstance(format_version, int) and format_version > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format {format_version}, and suel reads {FORMAT_VERSION}. Upgrade suel."
        )
    raise InputError(
        f"{origin} is damaged or is not a suel model ({reason}). Restore it, or fit again."
    )


@cache
def _get_type_adapter(model_class: type) -> Any:
    """Return the cached pydantic validator for the dataclass `model_class`."""
    return pydantic.TypeAdapter(model_class)
