"""Every supported file format parses to the same table, or raises an error naming the cause."""

import bz2
import csv
import gzip
import io
import lzma
import subprocess
import sys
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import suel
from suel import InputError
from suel.inputs import to_score_table
from suel.io import head_sample, table_reader
from suel.io.formats import parquet, text_blocks

CLEAN_CSV = "id,a,b,c\n007,0.5,-1.25,3\ng2,,2.5,4\nNA,1e-12,1234.5,5\n"
IDS = ["007", "g2", "NA"]
SCORES = [[0.5, -1.25, 3], [np.nan, 2.5, 4], [1e-12, 1234.5, 5]]


def get_values(table):
    """Return all scores of `table` as one (rows, columns) array."""
    return np.concatenate(list(table.batches()))


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file, and reads it with `suel.read`."""

    def write_and_read(content, **options):
        path = tmp_path / "scores [1].csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return suel.read(path, **options)

    return write_and_read


def assert_matches_clean_table(table):
    """Assert that `table` has the names, IDs and scores of CLEAN_CSV."""
    assert table.names == ("a", "b", "c")
    assert table.ids().to_list() == IDS
    np.testing.assert_array_equal(get_values(table), SCORES)


def encode_workbook(**sheets):
    """Return the bytes of an .xlsx file with one sheet of rows for each keyword in `sheets`."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "d-mmm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    return buffer.getvalue()


def encode_parquet(frame):
    """Return the polars `frame` as the bytes of a Parquet file."""
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return buffer.getvalue()


FRAME = pl.read_csv(CLEAN_CSV.encode(), schema_overrides={"id": pl.String})
CELLS = [FRAME.columns, *FRAME.rows()]
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "spaces": CLEAN_CSV.replace(",,", ",nan,").replace(",", "   "),
    "decimal commas": SEMICOLON_CSV,
    "thousands points": SEMICOLON_CSV.replace("1234", "1.234"),
    "thousands spaces": SEMICOLON_CSV.replace("1234", "1\xa0234"),
    "thousands commas": CLEAN_CSV.replace("1234.5", '"1,234.5"'),
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "windows": CLEAN_CSV.replace("\n", "\r\n"),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "no last line end": CLEAN_CSV.rstrip(),
    "title": "Table 2. Scores, by gene,,,\n,,,\n" + CLEAN_CSV,
    "details": "Exported,2024\nRows,3\n\n" + CLEAN_CSV,
    "settings": "Thresholds,0.5,0.7,0.9\n\n" + CLEAN_CSV,
    "group names": "Gene,Scores,Scores,Scores\n" + CLEAN_CSV,
    "preamble": "##a=1,b=2,c=3,d=4,e=5\n" * 300 + "#" + CLEAN_CSV,
    "comments": "# one, two, three, four, five\n" + CLEAN_CSV.replace("g2", "# checked\ng2"),
    "separator line": "sep=;\n" + SEMICOLON_CSV,
    "empty rows": CLEAN_CSV.replace("g2", "\n,,,\n  \ng2") + ",,,\n\n",
    "footer": CLEAN_CSV + "Total,0.5,1235.75,12\n\nSource: our own runs\n",
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "padding": CLEAN_CSV.replace(",", " , "),
    "all quoted": '"' + CLEAN_CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "minus sign": CLEAN_CSV.replace("-1.25", "−1.25"),
    "percent": CLEAN_CSV.replace("0.5", "50%"),
    "transcript lists": CLEAN_CSV.replace("0.5", ".;0.25;0.75").replace(",,", ",.;.,"),
    "vep": CLEAN_CSV.replace("0.5", "benign(0.5)").replace(",,", ",unknown(0),"),
    "stray quote": 'id,a,b,c,note\n007,0.5,-1.25,3,5" tall\ng2,,2.5,4,x\nNA,1e-12,1234.5,5,y\n',
    "latin-1 note": b"id,a,b,c,note\n007,0.5,-1.25,3,caf\xe9\ng2,,2.5,4,\nNA,1e-12,1234.5,5,\n",
    "r row names": CLEAN_CSV.removeprefix("id,"),
    "gzip": gzip.compress(CLEAN_CSV.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN_CSV.encode()),
    "xz": lzma.compress(CLEAN_CSV.encode()),
    "parquet": encode_parquet(FRAME),
    "workbook": encode_workbook(data=CELLS),
    "workbook with notes": encode_workbook(
        notes=[["Made in 2024"]], data=[["Title"], [], *CELLS, [], ["Total", 0.5, 1235.75, 12]]
    ),
    "workbook of text": encode_workbook(
        data=list(csv.reader(SEMICOLON_CSV.splitlines(), delimiter=";"))
    ),
} | {
    f"missing as {word}": CLEAN_CSV.replace(",,", f",{word},")
    for word in ("NA", "n/a", "NaN", ".", "-", "null", "None", "#N/A", "#DIV/0!", "?")
}


@pytest.mark.parametrize("form", FORMS)
def test_form_reads_as_the_clean_table(read_content, form):
    assert_matches_clean_table(read_content(FORMS[form]))


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        io.StringIO(CLEAN_CSV),
        FRAME.lazy(),
        FRAME.cast(pl.String),
        FRAME.to_dict(as_series=False),
        pd.DataFrame(FRAME.to_dict(as_series=False)),
        pd.DataFrame(FRAME.to_dict(as_series=False)).convert_dtypes(),
        pd.DataFrame(FRAME.to_dict(as_series=False)).set_index("id"),
        pd.DataFrame(SCORES, index=IDS, columns=["a", "b", "c"]),
    ],
)
def test_frame_reads_as_the_clean_table(frame):
    assert_matches_clean_table(to_score_table(frame))


@pytest.mark.parametrize("form", ["clean", "gzip", "parquet", "workbook"])
def test_standard_input_reads_as_the_clean_table(monkeypatch, form):
    data = FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert_matches_clean_table(suel.read("-"))


def test_array_is_not_copied_and_keeps_every_column():
    array = np.c_[np.arange(20.0), np.linspace(0, 1, 20), np.zeros(20)]
    table = to_score_table(array)
    assert table.names == ("x0", "x1", "x2")
    assert np.shares_memory(next(table.batches()), array)
    assert suel.read(array, missing="none").names == table.names


def test_array_needs_no_polars():
    code = (
        "import sys, numpy; from suel.inputs import to_score_table; "
        "to_score_table(numpy.eye(3)); print(*sys.modules)"
    )
    assert "polars" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_npy_and_headerless_text_agree(tmp_path):
    array = np.random.default_rng(0).normal(size=(5, 3))
    np.save(tmp_path / "a.npy", array)
    np.savetxt(tmp_path / "a.txt", array)
    for name in ("a.npy", "a.txt"):
        table = suel.read(tmp_path / name)
        assert table.names == ("x0", "x1", "x2")
        np.testing.assert_array_equal(get_values(table), array)


@pytest.mark.parametrize("header", ["0,1,2", "2019,2023,2021"])
def test_header_of_numbers_is_a_header(read_content, header):
    assert read_content(f"{header}\n0.1,0.2,0.3\n0.4,0.5,0.6\n").names == tuple(header.split(","))


def test_first_row_of_votes_is_not_a_header(read_content):
    assert get_values(read_content("1,0,1\n0,0,1\n")).tolist() == [[1, 0, 1], [0, 0, 1]]


def test_sparse_first_rows_are_not_titles(read_content):
    assert len(get_values(read_content("1,,,\n,,0,\n1,0,1,1\n0,0,1,1\n"))) == 4


def test_decimal_commas_are_parsed_when_first_rows_are_ambiguous(read_content):
    assert get_values(read_content("a;b\n1,500;2,250\n")).tolist() == [[1.5, 2.25]]
    assert get_values(read_content("a;b\n" + "1;0\n" * 150 + "0,5;1\n"))[-1].tolist() == [0.5, 1]


def test_pandas_index_in_parquet_is_not_a_predictor(read_content):
    frame = pd.DataFrame({"a": [0.5, 0.25, 0.75]}, index=[70, 3, 12])
    assert read_content(frame.to_parquet()).names == ("a",)
    assert read_content(frame.set_axis(IDS).to_parquet()).ids().to_list() == IDS


def test_few_rounded_scores_are_not_detected_as_sentinels(read_content):
    assert get_values(read_content("a,b\n-1.0,-9.0\n0.3,-6.1\n1.2,-6.2\n"))[0].tolist() == [-1, -9]


def test_booleans_are_parsed_and_duplicate_names_are_renamed(read_content):
    table = read_content("a,a,a.2\nTRUE,no,1\nfalse,Yes,2\n")
    assert table.names == ("a", "a.3", "a.2")
    assert get_values(table).tolist() == [[1, 0, 1], [0, 1, 2]]
    assert "a.3" in table.warnings[0]


def test_empty_rows_keep_their_position_without_ids(read_content):
    np.testing.assert_array_equal(
        get_values(read_content("a,b\n1,2\n,\n\n3,4\n"))[:, 0], [1, np.nan, 3]
    )


def test_short_row_is_flagged(read_content):
    assert "Line 3 has fewer cells" in read_content(CLEAN_CSV.replace(",2.5,4", ",2.5")).warnings[0]


def test_workbook_keeps_numbers_among_text_with_decimal_commas(read_content):
    rows = [["a", "b", "c"], [1.234, "1.234", "0,5"], [2.5, "2.345,5", "0,25"]]
    assert get_values(read_content(encode_workbook(data=rows))).tolist() == [
        [1.234, 1234, 0.5],
        [2.5, 2345.5, 0.25],
    ]


def test_sheet_is_chosen_by_name_or_number(read_content):
    book = encode_workbook(old=[["x", "y", "z"], [1, 2, 3], [4, 5, 6]], new=CELLS)
    with pytest.raises(InputError, match=r"'old', 'new'.*--sheet"):
        read_content(book)
    with pytest.raises(InputError, match="no sheet 'newer'"):
        read_content(book, sheet="newer")
    assert_matches_clean_table(read_content(book, sheet="new"))
    assert_matches_clean_table(read_content(book, sheet=2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace("2.5", "high"), r"'b'.*'high' on line 3.*--missing=high.*--exclude b"),
        (
            "Title\n\n" + CLEAN_CSV.replace("g2,,2.5", '\n"g\n2",,2.5').replace(",5\n", ",x\n"),
            "line 8",
        ),
        ("a,b,c\n<0.1,1,2\n<0.2,3,4\n", r"'a'.*'<0.1' on line 2"),
        ('a,b,c\n"1,234",1,2\n"2,345",3,4\n', "decimals or thousands"),
        (CLEAN_CSV.replace("2.5", "2,5"), "Line 3 .* has 5 cells"),
        (CLEAN_CSV.replace("g2", '"g2') + "g4,1,2,3\n", "quote on line 3"),
        (
            encode_workbook(data=[*CELLS, ["g4", datetime(2024, 3, 1), 1, 2]]),
            r"'a'.*2024-03-01.*row 5",
        ),
        (CLEAN_CSV.encode("utf-16"), "UTF-16"),
        (FORMS["gzip"][:-12], "Cannot read"),
        (FORMS["parquet"][:-12], "Cannot read"),
        (FORMS["workbook"][:-40], "not a workbook"),
        (b"\x93NUMPY", "Cannot read"),
        ("a,b\n" + "abstain,0.5\n" * 40 + "1,0.5\n", "'abstain' on line 2"),
        (CLEAN_CSV.replace("007", ",mg,mg,kg\n007"), "line 2.*units"),
        (b"\x89PNG\r\n", "not UTF-8 text"),
        ("", "is empty"),
        ("# nothing\n", "is empty"),
        ("id,a,b,c\n", "no rows"),
        ("id,note\ng1,fine\n", "No column .* holds scores"),
        (",".join(f"p{j}" for j in range(5001)) + "\n" + "0.5," * 5000 + "1\n", "5,001 predictors"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_input_error_names_the_cause(read_content, content, message):
    with pytest.raises(InputError, match=message):
        read_content(content)


@pytest.mark.parametrize(
    "source", [np.ones(3), np.ones((0, 3)), np.array([["a", "b"]]), [[1, 2], [3]], object(), None]
)
def test_non_tabular_input_is_rejected(source):
    with pytest.raises(InputError):
        to_score_table(source)


def test_missing_file_and_empty_directory_are_rejected(tmp_path):
    with pytest.raises(InputError, match="There is no file"):
        suel.read(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="no Parquet files"):
        suel.read(tmp_path)


def test_sentinel_is_rejected_until_declared(read_content):
    text = "rankscore,blosum,vote\n0.125,-3,1\n-1,-1,-1\n0.75,4,1\n"
    with pytest.raises(InputError, match=r"'rankscore', so.*--missing=-1.*--missing=none"):
        read_content(text)
    np.testing.assert_array_equal(
        get_values(read_content(text, missing=-1))[1], [np.nan, -1, np.nan]
    )
    np.testing.assert_array_equal(
        get_values(read_content(text, missing="rank*=-1"))[1], [np.nan, -1, -1]
    )
    np.testing.assert_array_equal(get_values(read_content(text, missing="none"))[1], [-1, -1, -1])


@pytest.mark.parametrize("marker", ["-999", "9999", "not scored", "failed, twice"])
def test_declared_marker_is_missing(read_content, marker):
    text = CLEAN_CSV.replace(",,", f',"{marker}",')
    with pytest.raises(InputError, match="--missing"):
        read_content(text)
    assert_matches_clean_table(read_content(text, missing=marker))


def test_large_files_stream_to_the_same_scores(tmp_path, monkeypatch):
    array = np.random.default_rng(0).normal(size=(600, 4))
    frame = pl.DataFrame(array).with_row_index("id").with_columns(label=pl.col("id") % 2)
    frame.write_csv(tmp_path / "all.csv")
    (tmp_path / "parts").mkdir()
    for part_index, part in enumerate(frame.iter_slices(50)):
        part.write_parquet(tmp_path / "parts" / f"part.{part_index}.parquet")
    monkeypatch.setattr(table_reader, "MEMORY_BUDGET", 4000)
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(parquet, "SLICE_CELLS", 1024)
    monkeypatch.setattr(parquet, "MAX_COLUMNWISE_CELLS", 0)
    for name in ("all.csv", "parts"):
        table = suel.read(tmp_path / name, label="label")
        assert max(map(len, table.batches())) < 200
        np.testing.assert_array_equal(get_values(table), array)
        assert table.ids().to_list() == [str(row) for row in range(600)]
        assert table.labels.tolist() == frame["label"].to_list()


def test_streamed_file_that_changes_between_passes_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(parquet, "MAX_COLUMNWISE_CELLS", 0)
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(600, 4))).with_row_index("id")
    frame.write_parquet(path := tmp_path / "scores.parquet", compression="uncompressed")
    table = suel.read(path)
    frame.reverse().write_parquet(path, compression="uncompressed")
    with pytest.raises(InputError, match="changed while it was in use"):
        get_values(table)


def test_invalid_cell_in_a_later_block_is_reported(read_content, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 500)
    with pytest.raises(InputError, match="'oops' on line 303"):
        read_content("a,b\n" + "0.5,1.5\n" * 150 + "\n" + "0.5,1.5\n" * 150 + "0.5,oops\n")
    monkeypatch.setattr(head_sample, "HEAD_ROWS", 100)
    with pytest.raises(InputError, match=r"'b'.*starts as text"):
        read_content("a,b\n" + "0.5,pending\n" * 150 + "0.5,1.5\n" * 150)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.lists(
        st.tuples(
            st.text("ab0é,;\t\"'# \n", max_size=6).map(lambda text: f"g{text}g"),
            *[st.none() | st.floats(-1e6, 1e6).map(lambda x: x + 0.0625)] * 3,
        ),
        min_size=2,
        max_size=12,
    ),
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    block_bytes=st.sampled_from([1 << 24, 60]),
)
def test_csv_module_output_round_trips(tmp_path_factory, rows, separator, ending, block_bytes):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator=ending)
        writer.writerows([("id", "a", "b", "c"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_blocks, "BLOCK_BYTES", block_bytes)
        table = suel.read(path, missing="none")
    assert table.ids().to_list() == [row[0] for row in rows]
    np.testing.assert_array_equal(get_values(table), np.array([row[1:] for row in rows], float))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*',,,;\t\n\n\n"# \0', "id", "a", "1", "0.5", "Total", "^.*$"])))
def test_any_text_is_read_or_rejected(tmp_path_factory, tokens):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("".join(tokens))
    try:
        table = suel.read(path)
    except InputError as error:
        assert "any.csv" in str(error)
    else:
        assert get_values(table).shape[1] == len(table.names)


def test_late_point_among_decimal_commas_is_rejected_as_ambiguous(tmp_path):
    rows = [f"{i},5;{i},25;{i},75;" + "1.013" * (i > 20_000) for i in range(20_010)]
    (path := tmp_path / "late.csv").write_text("\n".join(["a;b;c;d", *rows]))
    with pytest.raises(suel.InputError, match="decimals or thousands"):
        suel.read(path)


def test_label_key_matching_two_zero_padded_ids_is_rejected():
    frame = pl.DataFrame(np.eye(3)).with_columns(id=pl.Series(["007", "07", "008"]))
    with pytest.raises(suel.InputError, match="leading zeros"):
        suel.fit(frame, labels={7: 1, 8: 0})
