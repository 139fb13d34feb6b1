"""Infer which columns identify a row, when --id is not given."""

from collections.abc import Collection, Sequence
from itertools import takewhile

import polars as pl

from suel.io.columns.numbers import is_text_column, parse_numbers
from suel.io.source import DecimalMark
from suel.tables import naming

# The ID columns of standard formats. Each column is given as the possible first words of its name.
_VARIANT_ID_WORDS = (
    ("chr", "chrom", "chromosome"),
    ("pos", "position", "start", "bp"),
    ("ref",),
    ("alt",),
)
_PLINK_ID_WORDS = (("iid",),)
_STRING_TYPES = (pl.String, pl.Categorical, pl.Enum)
KEY_SAMPLE_ROWS = 1000
MAX_KEY_COLUMNS = 3


def find_id_columns(head: pl.DataFrame, mark: DecimalMark, reserved: Collection[str]) -> list[str]:
    """Return the columns that identify the rows of a table, or [] if there are none.

    In order of preference: a leading column of row names, a variant's position and alleles, any
    column of distinct words, an unnamed index, and leading text columns that are unique together.
    PLINK's IID column takes precedence over leading row names.

    Args:
        head: The first rows of the table.
        mark: The table's decimal mark.
        reserved: Columns that have another role, and so cannot be IDs.
    """
    candidates = [
        name for name in head.columns if name not in reserved and not head[name].dtype.is_nested()
    ]
    unnamed_columns = get_unnamed_columns(head.columns)
    # R and pandas write their index before the column that the user considers the first.
    first_named_column = head.columns[len(unnamed_columns) :][:1]
    row_name_columns = [
        name
        for name in [head.columns[0], *filter(naming.is_id_name, first_named_column)]
        if name in candidates and _has_row_names(head[name], mark, 0.9)
    ]
    if not row_name_columns and (variant_id := _match_id_words(candidates, _VARIANT_ID_WORDS)):
        return variant_id
    if plink_id := _match_id_words(candidates, _PLINK_ID_WORDS):
        return plink_id
    if row_name_columns:
        return row_name_columns[:1]
    text_columns = [name for name in candidates if head[name].dtype in _STRING_TYPES]
    if keys := [name for name in text_columns if _is_word_key(head[name].cast(pl.String), mark)]:
        return [next(filter(naming.is_id_name, keys), keys[0])]
    if index := find_unique_prefix(head, [name for name in unnamed_columns if name in candidates]):
        return index
    return _find_composite_key(head, mark, text_columns)


def _match_id_words(names: Sequence[str], id_words: Sequence[Collection[str]]) -> list[str]:
    """Return, for each group in `id_words`, the first of `names` that starts with one of its words.

    The result is [] unless every group has a match.
    """
    matches = [
        next((name for name in names if _get_first_word(name) in words), "") for words in id_words
    ]
    return matches if all(matches) else []


def _find_composite_key(
    head: pl.DataFrame, mark: DecimalMark, text_columns: Collection[str]
) -> list[str]:
    """Return two or more leading `text_columns` of `head` that are unique together, or []."""

    def is_key_part(name: str) -> bool:
        """Return whether the column `name` has varying words, and no sentences or numbers."""
        if name not in text_columns:
            return False
        cells = head[name].head(KEY_SAMPLE_ROWS).cast(pl.String)
        return (
            cells.n_unique() > 1
            and not _is_prose(cells)
            and is_text_column(cells, parse_numbers(cells, mark))
        )

    # If every column has words, they are votes, whose combinations a short table may never repeat.
    if head.height < 20 or all(map(is_key_part, head.columns)):
        return []
    key = find_unique_prefix(head, list(takewhile(is_key_part, head.columns[:MAX_KEY_COLUMNS])))
    return key if len(key) > 1 else []


def find_unique_prefix(head: pl.DataFrame, columns: list[str]) -> list[str]:
    """Return the shortest prefix of `columns` that is a unique key of `head`, or [] if none is.

    Up to 10% of the rows may have an entirely null key.
    """
    for count in range(1, len(columns) + 1):
        keys = head.select(pl.selectors.by_name(columns[:count]))
        keys = keys.filter(pl.any_horizontal(pl.all().is_not_null()))
        if keys.height >= 0.9 * head.height and keys.n_unique() == keys.height:
            return columns[:count]
    return []


def find_nearly_unique_columns(head: pl.DataFrame) -> list[str]:
    """Return the text columns of `head` that would be unique keys but for one repeated cell."""
    sample = head.head(KEY_SAMPLE_ROWS)
    return [
        cells.name
        for cells in sample
        if cells.dtype in _STRING_TYPES
        and cells.drop_nulls().n_unique() == sample.height - 1
        and cells.cast(pl.String).cast(pl.Float64, strict=False).count() == 0
    ]


def get_unnamed_columns(header: Collection[str]) -> list[str]:
    """Return the leading unnamed columns of `header`, or just the first if all are unnamed."""
    unnamed = list(takewhile(lambda name: name.startswith(naming.UNNAMED), header))
    return unnamed if len(unnamed) < len(header) else unnamed[:1]


def is_row_numbering(ids: pl.Series) -> bool:
    """Return whether the text `ids` are consecutive integers that start at 0 or 1."""
    numbers = ids.cast(pl.Int64, strict=False)
    if numbers.is_empty() or numbers.has_nulls():
        return False
    return numbers[0] in (0, 1) and bool((numbers.diff().drop_nulls() == 1).all())


def _is_prose(cells: pl.Series) -> bool:
    """Return whether `cells` contain sentences or dates, in a column not named like an ID."""
    pattern = r"\S\s+\S|^\d{4}-\d\d-\d\d"
    return bool(cells.str.contains(pattern).any()) and not naming.is_id_name(cells.name)


def _is_word_key(cells: pl.Series, mark: DecimalMark) -> bool:
    """Return whether `cells` are distinct words, and not sentences, dates or numbers."""
    return (
        not _is_prose(cells)
        and _has_row_names(cells, mark, 1.0)
        and cells.cast(pl.Float64, strict=False).has_nulls()
    )


def _get_first_word(name: str) -> str:
    """Return the first word of the column name `name` in lower case, or "" if it has none."""
    return next(iter(naming.split_words(name)), "")


def _has_row_names(cells: pl.Series, mark: DecimalMark, min_distinct_fraction: float) -> bool:
    """Return whether `cells` are text, or integers named like an ID, and are distinct enough.

    `min_distinct_fraction` is the required ratio of distinct values to rows.
    """
    name = cells.name
    cells = cells.head(KEY_SAMPLE_ROWS)
    if cells.dtype in (pl.Categorical, pl.Enum):
        cells = cells.cast(pl.String)
    if not (cells.dtype.is_numeric() or cells.dtype == pl.String):
        return False
    if cells.drop_nulls().n_unique() < min_distinct_fraction * len(cells):
        return False
    values = parse_numbers(cells, mark)
    if naming.is_id_name(name) and (values.fill_nan(None) % 1).sum() == 0:
        return True
    if cells.dtype != pl.String:
        return False
    is_text_index = name.startswith(naming.UNNAMED) and values.is_nan().any()
    has_leading_zeros = cells.str.contains(r"^0\d+$").any()
    return bool(has_leading_zeros or is_text_index or is_text_column(cells, values))
