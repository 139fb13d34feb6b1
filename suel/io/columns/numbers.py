"""Parse numbers in text cells: decimal commas, thousands separators, percentages and lists."""

import re
from collections.abc import Collection, Iterable

import polars as pl

from suel.io.columns.markers import PLAIN_NUMBER
from suel.io.source import DecimalMark

MISSING_TOKENS = frozenset(
    {"", ".", "-", "--", "—", "–", "?", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "null", "none"}
    | {"nil", "missing", "nd", "n.d.", "\\n", "#n/a", "#na", "#div/0!", "#value!", "#num!"}
    | {"#ref!", "#name?", "#null!", "unknown(0)"}  # The last is VEP's word for no PolyPhen score.
)
DIGIT_BY_BOOLEAN = {"true": "1", "false": "0", "yes": "1", "no": "0"}

_FORMATTED_NUMBER = r"[-+−(]?[.,]?\d[\d.,'\xa0\u202f]*(?:e[-+−]?\d+)?[-)]? ?%?"
_NUMBER_LIKE = re.compile(
    rf"{_FORMATTED_NUMBER}|[a-z_]+\({_FORMATTED_NUMBER}\)|[-+]?inf|{'|'.join(DIGIT_BY_BOOLEAN)}",
    re.I,
)
_POINT_DECIMAL = r"[-+−]?(?:\d*|\d{1,3}(?:,\d{3})+)\.\d+(?:[eE][-+]?\d+)?"
_COMMA_DECIMAL = r"[-+−]?(?:\d*|\d{1,3}(?:[.\s]\d{3})+),\d+(?:[eE][-+]?\d+)?"
# A number such as 1,234 or 1.234, in which the mark may separate decimals or thousands.
AMBIGUOUS_NUMBER = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"
# A number with a symbol or a unit, as in "<0.01" or "2.5 mg".
DECORATED_NUMBER = r"^(?:[^\p{L}\d]*\d+(?:[.,]\d+)*[^\p{L}\d]*|-?\d+[.,]\d+\s*\p{L}{1,4}[-+]?\d*)$"


def is_number_like(cell: str) -> bool:
    """Return whether `cell` resembles a number or a boolean, in any locale's format.

    The test is loose, and meant only to distinguish a header from data rows.
    """
    return bool(PLAIN_NUMBER.fullmatch(cell) or _NUMBER_LIKE.fullmatch(cell))


def infer_decimal_mark(cells: Iterable[str]) -> DecimalMark:
    """Return the decimal mark, "." or ",", of most unambiguous `cells`, or None in a tie."""
    margin = count_points_minus_commas(cells)
    if margin == 0:
        return None
    return "." if margin > 0 else ","


def count_points_minus_commas(cells: Iterable[str]) -> int:
    """Return how many more `cells` have an unambiguous decimal point than have a decimal comma."""
    ambiguous, point, comma = map(re.compile, (AMBIGUOUS_NUMBER, _POINT_DECIMAL, _COMMA_DECIMAL))
    return sum(
        bool(point.fullmatch(cell)) - bool(comma.fullmatch(cell))
        for cell in cells
        if not ambiguous.fullmatch(cell)
    )


def has_conflicting_decimal_points(cells: pl.Series, mark: DecimalMark) -> bool:
    """Return whether text `cells` use decimal points although the table's `mark` is a comma."""
    if mark != "," or cells.dtype != pl.String:
        return False
    return infer_decimal_mark(cells.drop_nulls().head(200)) == "."


def parse_numbers(
    cells: pl.Series, mark: DecimalMark, missing_tokens: Collection[str] = ()
) -> pl.Series:
    """Return `cells` as Float64, with null for a missing value and NaN for unparsable text.

    A cell that lists several numbers, such as one per transcript, becomes their mean.

    Args:
        cells: A column of text or numbers.
        mark: The decimal mark. If None, an ambiguous number with a comma is unparsable.
        missing_tokens: Words for a missing value, in addition to MISSING_TOKENS.
    """
    if cells.dtype != pl.String:
        return cells.cast(pl.Float64).fill_nan(None)
    if mark == ",":
        values = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        # A point may be a thousands separator here, so leave those cells to the full parser.
        values = values.set(cells.str.contains(".", literal=True).fill_null(False), None)
    else:
        values = cells.cast(pl.Float64, strict=False)
    unparsed_cells = cells.filter(values.is_null()).drop_nulls().unique()
    values = values.fill_nan(None)
    if unparsed_cells.is_empty():
        return values
    all_missing_tokens = MISSING_TOKENS | {token.lower() for token in missing_tokens}
    parsed_values = _parse_formatted_numbers(unparsed_cells, mark, all_missing_tokens)
    return values.fill_null(cells.replace_strict(unparsed_cells, parsed_values, default=None))


def is_text_column(cells: pl.Series, values: pl.Series) -> bool:
    """Return whether `cells` are text with a few stray numbers, and not scores with invalid cells.

    `values` is the result of `parse_numbers` for the same cells.
    """
    is_unparsed = values.is_nan().fill_null(False)
    texts, numbers = cells.filter(is_unparsed), values.filter(~is_unparsed).drop_nulls()
    if texts.is_empty() or 2 * int(texts.str.contains(DECORATED_NUMBER).sum()) > len(texts):
        return False
    return 9 * len(numbers) <= len(texts) and 5 * numbers.n_unique() <= texts.n_unique()


def _parse_formatted_numbers(
    cells: pl.Series, mark: DecimalMark, missing_tokens: Collection[str]
) -> pl.Series:
    """Parse text `cells` that are not float literals, such as 50%, benign(0.5) or 0.1;0.3.

    Returns:
        For each cell, the mean of its numbers, which have the decimal `mark`. It is null if all
        items are lower-case `missing_tokens`, and NaN if any item is unparsable.
    """
    cell = pl.col("cell")
    is_missing = cell.is_in(list(missing_tokens))
    is_comma_separated = cell.str.contains(r"^(?:\.|-?\d*\.\d+)(?:,(?:\.|-?\d*\.\d+))+$")
    items = (
        pl.when(is_missing)
        .then(pl.lit(""))
        .when(is_comma_separated)
        .then(cell.str.replace_all(",", ";"))
        .otherwise(cell.str.replace_all("&", ";"))
        .str.split(";")
    )
    value = cell.cast(pl.Float64, strict=False).fill_null(float("nan"))
    return (
        pl.LazyFrame({"cell": cells.str.strip_chars().str.to_lowercase()})
        .select(cell=items)
        .with_row_index()
        .explode("cell")
        .with_columns(cell.str.strip_chars())
        .with_columns(is_missing=is_missing, cell=_normalize_number_text(cell, mark))
        .group_by("index", maintain_order=True)
        .agg(value.filter(~pl.col("is_missing")).mean())
        .collect()["cell"]
    )


def _normalize_number_text(cell: pl.Expr, mark: DecimalMark) -> pl.Expr:
    """Return an expression that rewrites the text `cell`, with decimal `mark`, as a float literal.

    It converts booleans, word(number), Unicode minus signs, percentages and thousands separators.
    """
    cell = (
        cell.replace(DIGIT_BY_BOOLEAN)
        .str.replace(r"^[a-z_]+\((.+)\)$", "$1")
        .str.replace_all("[−–]", "-")
        .str.replace(r"\s*%$", "e-2")
    )
    thousands_separator = {".": r"[,\s'’]", ",": r"[.\s'’]", None: r"[\s'’]"}[mark]
    is_grouped = cell.str.contains(
        rf"^[-+]?[1-9]\d{{0,2}}(?:{thousands_separator}\d{{3}})+(?:[.,]\d*)?$"
    )
    cell = pl.when(is_grouped).then(cell.str.replace_all(thousands_separator, "")).otherwise(cell)
    if mark == ".":
        return cell
    is_ambiguous = cell.str.contains(f"^{AMBIGUOUS_NUMBER}$") & (mark is None)
    return pl.when(is_ambiguous).then(cell).otherwise(cell.str.replace(",", ".", literal=True))
