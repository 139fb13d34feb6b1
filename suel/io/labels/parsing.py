"""Parse labels into 1 and 0, or into class indices, with NaN for an unknown label."""

from typing import Any

import numpy as np
import polars as pl

from suel.arrays import Floats
from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns.ids import format_id_values
from suel.io.columns.numbers import parse_numbers
from suel.io.columns.votes import DIGIT_BY_BINARY_WORD, encode_votes
from suel.io.source import Chunk, Source
from suel.tables.class_columns import Classes

# Provisional codes for + and -. A - is negative among + labels, but may mean unknown among others.
_PLUS_CODE = 2.0
_MINUS_CODE = -2.0
_REMEDY = "Write 1 for positive and 0 for negative, and leave unknown labels empty or NaN."


def parse_label_codes(chunk: Chunk, source: Source, column: str, classes: Classes) -> Floats:
    """Parse the labels in `column` of one `chunk` of `source` into provisional codes (rows,).

    With `classes`, a code is a class index. Otherwise it is 1, 0, -1, or a code for + or -, whose
    meaning `resolve_label_codes` decides from all chunks together. NaN is an unknown label.

    Raises:
        InputError: If a cell is not a valid label.
    """
    cells = chunk.frame[column]
    sign_codes = np.zeros(chunk.frame.height)
    if classes:
        values = encode_votes(cells, classes, ["unknown"])
        invalid_rows = values.is_nan().arg_true()
    else:
        if not cells.dtype.is_numeric():
            cells = cells.cast(pl.String, strict=False).str.strip_chars().str.to_lowercase()
            code_by_sign = {"+": _PLUS_CODE, "-": _MINUS_CODE}
            sign_codes = cells.replace_strict(code_by_sign, default=0.0).to_numpy()
            # Map - to any valid label, so that it passes validation. `sign_codes` overrides it.
            cells = cells.replace(DIGIT_BY_BINARY_WORD | {"-": "1"})
        values = parse_numbers(cells, source.decimal_mark, ["unknown"])
        valid_values = [0.0, 1.0] if (values == 0).any() else [-1.0, 1.0]
        invalid_rows = (~values.is_in(valid_values)).arg_true()
    if len(invalid_rows):
        row = invalid_rows[0]
        cell = str(chunk.frame[column][row]).removesuffix(".0")
        remedy = f"The classes are {format_names(map(str, classes), 50)}." if classes else _REMEDY
        raise InputError(
            f"Column '{column}' of {source.display_name} holds {format_names([cell])} on "
            f"{source.line_unit} {chunk.line_numbers[row]:,}, which is not a label. {remedy}"
        )
    return np.where(sign_codes, sign_codes, values.to_numpy())


def resolve_label_codes(codes: Floats, display_name: str, classes: Classes) -> Floats:
    """Convert all provisional `codes` from `parse_label_codes` to 1, 0 or NaN.

    With `classes`, the codes are class indices, and are returned unchanged.

    Raises:
        InputError: If -1 occurs with 0, or - with numeric labels, because it may then mean either
            negative or unknown. `display_name` names the labels in the message.
    """
    if classes:
        return codes
    if (codes == 0).any() and (codes == -1).any():
        raise InputError(f"The labels of {display_name} hold both 0 and -1. {_REMEDY}")
    if (codes == _MINUS_CODE).any() and (np.abs(codes) <= 1).any():
        raise InputError(
            f"In the labels of {display_name}, - may mean negative or unknown. {_REMEDY}"
        )
    return codes.clip(0, 1)


def parse_label_list(labels: Any, classes: Classes) -> Floats:
    """Parse a list, array or Series of `labels` into 1, 0 or indices in `classes`, or NaN."""
    dtype = object if isinstance(labels, list) and classes else None
    array = np.asarray(labels, dtype).ravel()
    cells = pl.Series("label", array) if array.dtype.kind in "biuf" else format_id_values(array)
    source = Source(display_name="the labels", header=("label",), iter_chunks=lambda _: iter(()))
    chunk = Chunk(cells.to_frame("label"), range(len(cells)))
    codes = parse_label_codes(chunk, source, "label", classes)
    return resolve_label_codes(codes, "the list", classes)
