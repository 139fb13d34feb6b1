"""Empty rows, omitted columns, VCF lists, and sparse or nested JSON."""

import gzip
import io
import json

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

import suel
from suel.io.formats import delimited, json_records, sparse_json
from suel.io.formats.detection import open_source
from suel.io.labels.alignment import align_labels

SCORES = np.random.default_rng(0).normal(size=(40, 3)).round(3)
ROWS = ["{},{},{}\n".format(*row) for row in SCORES]
CSV = "a,b,c\n" + "".join(ROWS)


def read_text(text, **options):
    """Return the table that `suel.read` parses from `text` with `options`."""
    return suel.read(io.BytesIO(text.encode()), **options)


def get_values(table):
    """Return all scores of `table` as one (rows, columns) array."""
    return np.concatenate(list(table.batches()))


def append_null_rows(row_count):
    """Return SCORES followed by `row_count` rows of NaN."""
    return np.vstack([SCORES, np.full((row_count, 3), np.nan)])


@pytest.mark.parametrize(
    ("ending", "null_row_count"),
    [
        (",,\n", 1),
        (",,", 1),
        (',,\n\n"","",""\n\n \n', 2),
        ("\n\n", 0),
        (",,\nSource: our laboratory\n", 0),
        (",,\nTotal,1,2\n,,\n", 0),
    ],
)
@pytest.mark.parametrize("separator", ",\t")
def test_trailing_empty_rows_are_kept_without_ids(ending, null_row_count, separator):
    table = read_text((CSV + ending).replace(",", separator))
    np.testing.assert_array_equal(get_values(table), append_null_rows(null_row_count))


def test_trailing_empty_rows_are_dropped_with_ids():
    text = "gene,a,b,c\n" + "".join(f"g{index},{row}" for index, row in enumerate(ROWS))
    table = read_text(text + ",,,\n" * 200)
    assert table.provenance.id_columns == ("gene",)
    np.testing.assert_array_equal(get_values(table), SCORES)
    with pytest.raises(suel.InputError, match="no rows"):
        read_text("id,a,b,c\n,,,\n")


def test_workbook_keeps_trailing_empty_rows(tmp_path):
    expected = append_null_rows(2)
    frame = pl.DataFrame(expected, ["a", "b", "c"]).fill_nan(None)
    frame.write_excel(tmp_path / "table.xlsx", position="A3")
    with xlsxwriter.Workbook(tmp_path / "cells.xlsx") as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([frame.columns, *SCORES, [" "] * 3, [" "] * 3]):
            sheet.write_row(index, 0, row)
    for name in ("table.xlsx", "cells.xlsx"):
        np.testing.assert_array_equal(get_values(suel.read(tmp_path / name)), expected)


@pytest.mark.parametrize("header", ["label\n", ""])
@pytest.mark.parametrize("empty_line", ["\n", '""\n'])
@pytest.mark.parametrize("ending", ["", "\n\n"])
def test_labels_in_row_order_may_start_and_end_empty(tmp_path, header, empty_line, ending):
    path = tmp_path / "labels.csv"
    path.write_text(header + empty_line + "1\n0\n" * 18 + empty_line * 3 + ending)
    expected = [np.nan, *[1, 0] * 18, *[np.nan] * 3]
    np.testing.assert_array_equal(align_labels(path, read_text(CSV)), expected)


def test_too_few_labels_are_rejected_and_empty_rows_by_id_are_ignored(tmp_path):
    (path := tmp_path / "labels.csv").write_text("label\n" + "1\n0\n" * 18 + "\n")
    with pytest.raises(suel.InputError, match="37 labels for 40 rows"):
        align_labels(path, read_text(CSV))
    path.write_text("id,label\n0,1\n1,0\n,\n")
    np.testing.assert_array_equal(align_labels(path, read_text(CSV)), [1, 0, *[np.nan] * 38])


def test_columns_that_every_row_omits_give_no_warning():
    text = "a,b,c,accept,decline\n" + "".join(ROWS)
    truncated = read_text(text + "0.5,0.2", columns="a,b,c")
    assert "Line 42 has fewer cells than the header (1 " in truncated.warnings[0]
    with open_source(io.BytesIO(text.encode())) as source:
        (chunk,) = source.iter_chunks(())
    assert chunk.frame["a"].dtype == pl.Float64  # The slow fallback parser returns only text.
    table = read_text(text, columns="a,b,c")
    assert not table.warnings
    np.testing.assert_array_equal(get_values(table), SCORES)


def build_vcf(first_value):
    """Return the text of a VCF of SCORES, in which the first S1 field is `first_value`."""
    declarations = {f"S{index}": "Number=A,Type=Float" for index in (1, 2, 3)}
    declarations |= {"SEEN": "Number=0,Type=Flag", "DP4": "Number=4,Type=Integer"}
    fields = [f"S1={a};S2={b};S3={c}" for a, b, c in SCORES]
    fields[0] = f"S1={first_value};S2=0.5;S3=0.25;SEEN;CIPOS=-5,5;SVLEN=-9;DP4=1,2,3,4"
    return "".join(
        [
            "##fileformat=VCFv4.3\n",
            *(f'##INFO=<ID={key},{text},Description="x">\n' for key, text in declarations.items()),
            "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n",
            *(f"1\t{100 + i}\t.\tA\tG,T\t50\tPASS\t{info}\n" for i, info in enumerate(fields)),
        ]
    )


@pytest.mark.parametrize(
    ("value", "mean"), [("12,25", 18.5), ("0.2,1", 0.6), ("1,234", 117.5), (".,1e-1", 0.1)]
)
def test_comma_separates_vcf_values(value, mean):
    table = read_text(build_vcf(value))
    assert table.names == ("S1", "S2", "S3")
    assert get_values(table)[0].tolist() == pytest.approx([mean, 0.5, 0.25])


def test_vcf_flag_is_a_predictor_if_named():
    table = read_text(build_vcf("1"), columns="S2,SEEN")
    assert get_values(table)[:2, table.names.index("SEEN")].tolist() == [1, 0]


def encode_records(items, as_array):
    """Return the records `items` as a JSON array if `as_array`, and else as JSON Lines."""
    return json.dumps(items, indent=1) if as_array else "\n".join(map(json.dumps, items))


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(
    "build_object",
    [lambda index: {f"g{index}": 1.5}, lambda index: {f"g{index // 110}": {f"h{index % 110}": 1}}],
)
def test_too_many_json_keys_are_rejected_before_inference(as_array, build_object, monkeypatch):
    monkeypatch.delattr(pl, "read_json")
    monkeypatch.delattr(pl, "read_ndjson")
    items = [{"a": 0.5, "hits": build_object(index)} for index in range(12_000)]
    with pytest.raises(suel.InputError, match="limit of 10,000 columns, by record 10,000"):
        read_text(encode_records(items, as_array))


@pytest.mark.parametrize("as_array", [False, True])
def test_sparse_json_reader_matches_polars(as_array, monkeypatch):
    items = [
        {"id": f"p{i}", "hits": {f"g{i % 7}": i / 3} if i else None, "n": i, "tags": ["x"]}
        | ({"mixed": i or 0.5, "flag": i > 9, "empty": None} if i % 3 == 0 else {})
        for i in range(30)
    ]

    def read_frame():
        with open_source(io.BytesIO(encode_records(items, as_array).encode())) as source:
            return pl.concat(chunk.frame for chunk in source.iter_chunks(()))

    expected = read_frame()
    monkeypatch.setattr(json_records, "MAX_COLUMNS", 0)
    monkeypatch.setattr(sparse_json, "CHUNK_CELLS", 100)
    assert_frame_equal(read_frame(), expected, check_column_order=False)
    with pytest.raises(suel.InputError, match="complete, valid JSON"):
        read_text(encode_records(items, as_array)[:-1])


def build_tasks():
    """Return records with a list of answers, and counters that vary between records."""
    rng = np.random.default_rng(1)
    return [
        {
            "task": 500 + index,
            "reviews": [{"by": rater, "verdict": "ok"} for rater in range(review_count)],
            "review_count": review_count,
            **dict(zip(("skips", "comments", "editor"), rng.poisson(2, 3).tolist(), strict=True)),
        }
        for index, review_count in enumerate(rng.integers(1, 4, 40).tolist())
    ]


def test_nested_answers_are_rejected_with_their_field():
    with pytest.raises(suel.InputError, match=r"nested in 'reviews'.*--long"):
        read_text(json.dumps(build_tasks()))
    assert len(read_text(json.dumps(build_tasks()), columns="skips,comments").names) == 2


@pytest.mark.parametrize("scores", [SCORES, (3 * SCORES[:, :1] + SCORES).round()])
def test_predictors_beside_a_list_of_objects_are_read(scores):
    items = [
        task | dict(zip("abc", row, strict=True))
        for task, row in zip(build_tasks(), scores.tolist(), strict=True)
    ]
    assert {*"abc"} <= {*read_text(json.dumps(items)).names}


def test_compression_bomb_is_rejected_before_parsing(monkeypatch):
    monkeypatch.delattr(delimited, "sample_lines")
    with pytest.raises(suel.InputError, match="300 times"):
        suel.read(io.BytesIO(gzip.compress(b"1,2,3\n" * 2**18) * 300))
