"""Read Excel and OpenDocument workbooks."""

import io
import re
from collections.abc import Sequence
from itertools import chain
from zipfile import BadZipFile, ZipFile

import fastexcel
import polars as pl

from suel.errors import InputError
from suel.formatting import format_names
from suel.io.columns.data_dependence import describe_decimal_mark
from suel.io.columns.numbers import infer_decimal_mark, is_number_like
from suel.io.formats.decompression import check_compression_ratio
from suel.io.formats.header import Row, find_header, is_summary_row
from suel.io.source import Chunk, DecimalMark, Source, check_column_count

SAMPLE_ROWS = 100
MAX_DECOMPRESSED_BYTES = 1 << 30
MAX_CELLS = 50_000_000
_ZIP_SIGNATURE = b"PK"
_SHEET_PATH = r"xl/worksheets/[^/]+\.xml"
_TABLE_PATH = r"xl/tables/[^/]+\.xml"


def open_workbook(data: bytes, display_name: str, sheet: str | None) -> Source:
    """Return one sheet of the workbook `data` as a Source of text cells, without summary rows.

    `sheet` is a name or a 1-based number, or None to select the sheet that contains scores.
    """
    try:
        _check_size(data, display_name)
        book = fastexcel.read_excel(data)
        sheet_name, text_cells = _select_sheet(book, display_name, sheet)
        first_rows = _to_text_rows(text_cells.head(SAMPLE_ROWS))
        if not any(map(any, first_rows)):
            raise InputError(
                f"Sheet '{sheet_name}' of {display_name} is empty. Choose another with --sheet."
            )
        cells = _load_lossless_cells(book, sheet_name, text_cells)
        table_end = _find_table_end(data, book, sheet_name)
    except (fastexcel.FastExcelError, BadZipFile) as error:
        raise InputError(
            f"{display_name} is not a workbook that can be read ({str(error).splitlines()[0]}). "
            "Unpack it if it is an archive, or save it again as .xlsx with no password."
        ) from error
    header = find_header(first_rows)
    start = header.first_data_index
    end, summary_warnings = _find_footer_start(cells, start)
    if not summary_warnings:  # Without a summary row, trailing empty rows are data.
        end = max(cells.height, min(table_end, MAX_CELLS // cells.width))
        cells = pl.concat([cells, cells.clear(end - cells.height)])
    frame = cells[start:end]
    frame.columns = list(header.names)
    sample_rows = _to_text_rows(frame.head(SAMPLE_ROWS))
    return Source(
        display_name=display_name,
        header=header.names,
        header_cells=header.cells,
        iter_chunks=lambda _: iter([Chunk(frame, range(start + 1, end + 1))]),
        decimal_mark=_infer_decimal_mark(sample_rows),
        data_dependencies=tuple(describe_decimal_mark(sample_rows, _infer_decimal_mark)),
        sheet=sheet_name,
        warnings=(*header.warnings, *summary_warnings),
    )


def _find_footer_start(cells: pl.DataFrame, first_data_index: int) -> tuple[int, list[str]]:
    """Return the index at which the trailing empty and summary rows of `cells` start.

    The index is not below `first_data_index`. The list has a warning for each summary row.
    """
    end = cells.height
    warnings = []
    while end > first_data_index:
        row = _to_text_rows(cells[end - 1])[0]
        if is_summary_row(row):
            warnings.append(f"Left out row {end:,}, which sums up the rows above it.")
        elif any(row):
            break
        end -= 1
    return end, warnings


def _infer_decimal_mark(rows: Sequence[Row]) -> DecimalMark:
    """Return the decimal mark of the numbers in `rows`, or None if they do not decide it."""
    return infer_decimal_mark(chain.from_iterable(rows))


def _check_size(data: bytes, display_name: str) -> None:
    """Raise InputError if the zipped workbook `data` would be too large to load.

    fastexcel loads a sheet as a dense grid up to its furthest cell, however few cells it has.
    """
    if not data.startswith(_ZIP_SIGNATURE):
        return
    with ZipFile(io.BytesIO(data)) as archive:
        decompressed_bytes = sum(member.file_size for member in archive.infolist())
        check_compression_ratio(decompressed_bytes, len(data), display_name)
        sheet_paths = [path for path in archive.namelist() if re.fullmatch(_SHEET_PATH, path)]
        if decompressed_bytes > MAX_DECOMPRESSED_BYTES or any(
            _count_grid_cells(archive.read(path), display_name) > MAX_CELLS for path in sheet_paths
        ):
            raise InputError(
                f"{display_name} is above the limit for a workbook: 1 GiB unpacked, and "
                f"{MAX_CELLS:,} cells out to a sheet's furthest one. Delete stray cells, or save "
                "the sheet as CSV."
            )


def _find_table_end(data: bytes, book: fastexcel.ExcelReader, sheet: str) -> int:
    """Return the last row number of the Excel tables on `sheet`, or 0 if it has none.

    A sheet is loaded only down to its last value, but a table's range includes its empty rows.
    `data` is the file from which `book` was opened.
    """
    if not data.startswith(_ZIP_SIGNATURE):
        return 0
    with ZipFile(io.BytesIO(data)) as archive:
        paths = [path for path in archive.namelist() if re.fullmatch(_TABLE_PATH, path)]
        definitions = [archive.read(path).decode(errors="replace") for path in paths]
    if not definitions:
        return 0
    last_row_number = 0
    for table_name in book.table_names(sheet):
        for definition in definitions:
            if f' displayName="{table_name}"' not in definition:
                continue
            if cell_range := re.search(r' ref="[A-Z]+\d+:[A-Z]+(\d{1,7})"', definition):
                last_row_number = max(last_row_number, int(cell_range[1]))
    return last_row_number


def _count_grid_cells(sheet_xml: bytes, display_name: str) -> int:
    """Return the last non-empty row number times the last non-empty column number of `sheet_xml`.

    Raises:
        InputError: If the column number exceeds the column limit.
    """
    cell_tags = pl.Series([sheet_xml.decode(errors="replace")]).str.extract_all(
        r'<(?:\w+:)?c [^>]*\br="[A-Z]+\d+"(?:[^>]*[^/>])?>'
    )[0]
    if not len(cell_tags):
        return 0
    column_letters = cell_tags.str.extract(r'\br="([A-Z]+)').unique()
    column_count = max(map(_parse_column_letters, column_letters))
    check_column_count(column_count, display_name)
    row_count = cell_tags.str.extract(r'\br="[A-Z]+(\d+)').cast(pl.Float64).max()
    return int(column_count * row_count)


def _parse_column_letters(letters: str) -> int:
    """Return the 1-based number of the spreadsheet column `letters`: 1 for A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def _load_sheet(book: fastexcel.ExcelReader, sheet: str, dtype: fastexcel.DType) -> pl.DataFrame:
    """Return every row of `sheet`, including any header, with all cells converted to `dtype`."""
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype).to_polars()


def _to_text_rows(frame: pl.DataFrame) -> list[Row]:
    """Return the rows of a `frame` of text as lists, with "" for null."""
    return [[cell or "" for cell in row] for row in frame.iter_rows()]


def _select_sheet(
    book: fastexcel.ExcelReader, display_name: str, sheet: str | None
) -> tuple[str, pl.DataFrame]:
    """Return the name and the text cells of `sheet`, which is a name or a 1-based number.

    If `sheet` is None, select the only sheet with scores, or the longest if none has any.

    Raises:
        InputError: If `sheet` does not exist, or if it is None and several sheets have scores.
    """
    if sheet is not None and sheet not in book.sheet_names:
        if not (sheet.isdecimal() and 1 <= int(sheet) <= len(book.sheet_names)):
            raise InputError(
                f"{display_name} has no sheet '{sheet}'. Give --sheet one of "
                f"{format_names(book.sheet_names)}."
            )
        sheet = book.sheet_names[int(sheet) - 1]
    normalized_text = pl.all().str.strip_chars().str.normalize("NFC").replace("", None)
    cells_by_sheet = {
        name: _load_sheet(book, name, "string").select(normalized_text)
        for name in (book.sheet_names if sheet is None else [sheet])
    }
    score_sheets = [
        name
        for name, cells in cells_by_sheet.items()
        if _has_scores(_to_text_rows(cells.head(SAMPLE_ROWS)))
    ]
    if len(score_sheets) > 1:
        raise InputError(
            f"{display_name} has tables on the sheets {format_names(score_sheets)}. Choose one "
            "with --sheet."
        )
    if score_sheets:
        selected = score_sheets[0]
    else:
        selected = max(cells_by_sheet, key=lambda name: cells_by_sheet[name].height)
    return selected, cells_by_sheet[selected]


def _has_scores(rows: Sequence[Row]) -> bool:
    """Return whether at least three columns of `rows` each contain two or more numbers."""
    number_counts = (sum(map(is_number_like, column)) for column in zip(*rows, strict=True))
    return sum(count > 1 for count in number_counts) >= 3


def _load_lossless_cells(
    book: fastexcel.ExcelReader, sheet: str, text_cells: pl.DataFrame
) -> pl.DataFrame:
    """Return the `text_cells` of `sheet` with each non-integer number rewritten at full precision.

    The text conversion of fastexcel rounds, so that a p-value of 1e-12 becomes 0.
    """
    float_cells = _load_sheet(book, sheet, "float")
    has_comma_by_column = pl.all().str.contains(r"^[-\d.\s]+,\d+$").any()
    has_decimal_commas = text_cells.select(pl.any_horizontal(has_comma_by_column)).item()
    # Only numeric cells convert to booleans, which distinguishes 1.234 from the text "1.234".
    numeric_cells = _load_sheet(book, sheet, "boolean") if has_decimal_commas else float_cells
    columns = []
    for texts, floats, numerics in zip(text_cells, float_cells, numeric_cells, strict=True):
        exact_texts = floats.cast(pl.String)
        if has_decimal_commas:
            # With an exponent, the point cannot be mistaken for a thousands separator.
            exact_texts = exact_texts.str.replace(r"^(-?\d+\.\d{3})$", "${1}e0")
        is_fractional = (numerics.is_not_null() & (floats != floats.floor())).fill_null(False)
        columns.append(exact_texts.zip_with(is_fractional, texts).alias(texts.name))
    return pl.DataFrame(columns)
