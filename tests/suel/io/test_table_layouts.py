"""Long tables, joined files, JSON, VCF and text votes all parse like the equivalent wide table."""

import gzip
import json
import sys
from compression import zstd
from itertools import product

import numpy as np
import polars as pl
import pytest
import xlsxwriter

import suel
from support.consortium import make_score_table
from support.multiclass_data import (
    LEVELS,
    make_crowd_answers,
    make_probability_table,
    make_triage_table,
)

TABLE = make_score_table(120, 4)[0].with_columns(pl.exclude("id").round(3))
LONG_TABLE = TABLE.unpivot(index="id", variable_name="model", value_name="score")


def convert_to_frame(table):
    """Return the IDs and scores of `table` as a polars frame."""
    values = pl.DataFrame(np.vstack([*table.batches()]), list(table.names), orient="row")
    return values.insert_column(0, table.ids().alias("id"))


def read_content(tmp_path, content, name="table", **options):
    """Write the text or bytes `content` to the file `name`, and read it with `options`."""
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return suel.read(path, **options)


def is_equal_to_frame(table, expected=TABLE):
    """Return whether `table` has the IDs and scores of the frame `expected`, in any row order."""
    return (
        convert_to_frame(table)
        .select(expected.columns)
        .sort("id")
        .equals(expected.sort("id").fill_null(np.nan))
    )


CSV_VARIANTS = {
    "plain": lambda text: text,
    "from a spreadsheet": lambda text: (
        "\ufeff" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    ),
    "with a title and a blank end": lambda text: f"Our answers\n\n{text},,\n\n",
    "spaced": lambda text: text.replace(",", ", "),
    "compressed": lambda text: zstd.compress(text.encode()),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.parametrize("long", [None, "id,model,score"])
def test_long_table_equals_wide_table(tmp_path, variant, long):
    text = LONG_TABLE.sample(fraction=1, shuffle=True, seed=0).write_csv()
    table = read_content(tmp_path, CSV_VARIANTS[variant](text), long=long)
    assert is_equal_to_frame(table)
    assert any("long form" in line for line in table.warnings) == (not long)


def test_long_table_applies_predictor_options_and_averages_duplicates():
    with_duplicate = pl.concat(
        [LONG_TABLE, LONG_TABLE[:1].with_columns(pl.col("score") + 2)]
    ).with_columns(y=pl.col("id").str.ends_with("1"))
    table = suel.read(with_duplicate, long="id,model,score", exclude="p3", lower="p1", label="y")
    assert (table.names, table.directions) == (("p0", "p1", "p2"), {"p1": -1})
    assert convert_to_frame(table)["p0"][0] == pytest.approx(TABLE["p0"][0] + 1)
    assert "averaged" in table.warnings[0]
    assert table.labels.tolist() == TABLE["id"].str.ends_with("1").to_list()


def test_long_table_with_extra_columns_suggests_long_option():
    answers = make_crowd_answers(100, 12, 4, 3)[0].with_columns(seconds=pl.int_range(400) * 7 % 50)
    with pytest.raises(suel.InputError, match="--long item,worker,answer"):
        suel.read(answers)


def test_model_scores_long_table_with_new_workers():
    answers, truth, _ = make_crowd_answers(1000, 30, 6, 3)
    model = suel.fit(suel.read(answers.filter(pl.col("worker") > 0), classes="0,1,2"))
    assert (model.predict(answers) == truth.astype(str)).mean() > 0.8
    assert "'0'" in model.check(answers)[0]


@pytest.mark.parametrize("seed", range(5))
def test_wide_integer_table_is_not_detected_as_long(seed):
    rng = np.random.default_rng(seed)
    scores = np.rint(
        (rng.standard_normal((40 * 4**seed, 1)) + rng.standard_normal((40 * 4**seed, 3))) * 3**seed
    )
    assert suel.read(pl.DataFrame(scores), missing="none").sum_blocks(len) == len(scores)


def test_joined_files_match_by_id_and_name_their_predictors(tmp_path):
    paths = [tmp_path / f"p{j}.csv" for j in range(4)]
    for j, path in enumerate(paths):
        predictor_frame = TABLE.select(sample="id", target=f"p{j}").sample(
            fraction=1, shuffle=True, seed=j
        )
        predictor_frame.write_csv(path, separator=";" if j == 2 else ",", decimal_comma=j == 2)
    assert is_equal_to_frame(suel.read(paths))
    assert suel.fit(paths).weights == pytest.approx(suel.fit(TABLE).weights)
    TABLE[1:].select("id", "p0").write_csv(paths[0])
    assert "lacks 1 ID" in suel.read(paths).warnings[0]
    pl.concat([TABLE, TABLE[:1]]).write_csv(paths[0])
    with pytest.raises(suel.InputError, match="some repeat"):
        suel.read(paths)


def test_label_column_in_every_joined_file_is_excluded(tmp_path):
    paths = [tmp_path / f"model{j}.csv" for j in range(4)]
    for j, path in enumerate(paths):
        TABLE.select("id", score=f"p{j}", label=pl.col("p0") > 0).write_csv(path)
    assert suel.read(paths).names == tuple(f"model{j}:score" for j in range(4))


RECORDS = TABLE.with_columns(pl.when(pl.int_range(120) > 0).then("p1")).to_dicts()
JSON_LINES = "".join(
    json.dumps(row | {"p1": row["p1"] or np.nan, "note": 'a "NaN" {['}) + "\n" for row in RECORDS
)


@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        "\ufeff\n" + JSON_LINES.replace("\n", "\r\n\r\n"),
        gzip.compress(JSON_LINES.encode()),
        json.dumps(RECORDS, indent=2),
        "".join(
            json.dumps({k: v for k, v in reversed(row.items()) if v}) + "\n" for row in RECORDS
        ),
        JSON_LINES.replace('"p1": NaN', '"p1": "N/A"'),
    ],
    ids=["lines", "windows", "compressed", "list", "keys left out", "words among numbers"],
)
def test_json_variants_equal_the_records(tmp_path, content):
    assert is_equal_to_frame(read_content(tmp_path, content), pl.DataFrame(RECORDS))


def test_nested_json_gives_classes_and_invalid_json_is_rejected(tmp_path):
    rows = [
        {"id": f"q{n}", **{m: {"cat": n / 20, "dog": 1 - n / 20} for m in "abc"}} for n in range(20)
    ]
    assert read_content(tmp_path, "\n".join(map(json.dumps, rows))).classes == ("cat", "dog")
    for invalid_json in (JSON_LINES[:-20], '{"a":' * 10 * sys.getrecursionlimit()):
        with pytest.raises(suel.InputError, match="table"):
            read_content(tmp_path, invalid_json)


VCF_HEADER = (
    "##fileformat=VCFv4.2\n"
    '##INFO=<ID=DP,Number=1,Type=Integer,Description="Depth">\n'
    '##INFO=<ID=CSQ,Number=.,Type=String,Description="Effects. Format: Allele|SIFT|REVEL">\n'
    "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tS1\n"
)


def test_vcf_expands_info_and_averages_transcripts(tmp_path):
    info = "DP=3{};CSQ=G|tolerated({})|{},G|benign({})|;CADD={}"
    line = f"1\t{{}}\t.\tA\tG\t5{{}}\tPASS\t{info}\tGT:DP\t0/1:9\n"
    rows = (
        line.format(900 + n, n, n, a, b, a + 2, c)
        for n, (_, a, b, c, _) in enumerate(TABLE.iter_rows())
    )
    frame = convert_to_frame(read_content(tmp_path, VCF_HEADER + "".join(rows)))
    assert frame.columns == ["id", "CADD", "SIFT", "REVEL"]
    assert frame["id"][0] == "1:900:A:G"
    np.testing.assert_allclose(frame[:, 1:], TABLE.select("p2", pl.col("p0") + 1, "p1"))


def test_vep_extra_column_is_expanded(tmp_path):
    rows = (
        f"{i}\t1:5\tIMPACT=LOW;p0={a};p1=benign({b});p2={c};p3={d}\n"
        for i, a, b, c, d in TABLE.iter_rows()
    )
    assert is_equal_to_frame(
        read_content(tmp_path, "## VEP\n#Uploaded_variation\tLocation\tExtra\n" + "".join(rows))
    )


@pytest.mark.parametrize("upper", [["", "A", "A", "B", "B"], ["Sample", "A", "", "B", ""]])
def test_two_row_header_is_merged(tmp_path, upper):
    rows = [upper, ["" if upper[0] else "Sample", *["raw", "scaled"] * 2], *TABLE.iter_rows()]
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        for row_index, row in enumerate(rows):
            sheet.write_row(row_index, 0, row)
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    for table in (read_content(tmp_path, text), suel.read(tmp_path / "book.xlsx")):
        assert table.names == ("A:raw", "A:scaled", "B:raw", "B:scaled")
        assert table.sum_blocks(len) == 120


def test_second_table_in_a_file_is_rejected_with_its_line(tmp_path):
    with pytest.raises(suel.InputError, match="second table starts after line 122"):
        read_content(tmp_path, TABLE.write_csv() + "# By gene\ngene,note,variants\ng1,,3\n")


def test_id_columns_are_inferred_at_any_position():
    reordered = TABLE.select("p0", "p1", pl.col("id").alias("name"), "p2")
    assert suel.read(reordered).provenance.id_columns == ("name",)
    variants = TABLE.drop("id").with_columns(
        Chr=1, Start=pl.int_range(120) + 50, Ref=pl.lit("A"), Alt=pl.lit("T")
    )
    assert suel.read(variants).ids()[0] == "1:50:A:T"


def test_count_columns_are_excluded_or_reported_regardless_of_name():
    rng = np.random.default_rng(0)
    extra_columns = {
        "q": rng.integers(900, size=120),
        "r": (TABLE["p0"] * 9).round(),
        "cut": TABLE["p3"] > 0,
    }
    table = suel.read(TABLE.with_columns(**extra_columns))
    assert "q" in table.set_aside
    assert "r" in table.names
    assert "--exclude p3,cut" in table.warnings[0]
    assert "--exclude r" in table.warnings[1]
    assert "q" in suel.read(TABLE.with_columns(**extra_columns), higher="q").names


@pytest.mark.parametrize(
    ("negative_word", "positive_word", "expects_warning"),
    [("fail", "Pass", False), ("A", "B", True)],
)
def test_two_vote_words_are_read_as_binary(negative_word, positive_word, expects_warning):
    numbers = TABLE.with_columns(pl.exclude("id") > 0.5)
    words = numbers.with_columns(
        pl.exclude("id").cast(int).replace_strict([0, 1], [negative_word, positive_word])
    )
    model = suel.fit(words)
    assert model.classes is None
    assert any("counts as yes" in line for line in model.warnings) == expects_warning
    assert model.score(words[:1]).tolist() == suel.fit(numbers).score(numbers[:1]).tolist()


def test_class_names_ignore_case_and_label_column_is_excluded():
    table, truth = make_triage_table(300)
    mixed_case_frame = table.with_columns(
        pl.col("p0").str.to_uppercase() + " ", true_label=truth, note=pl.lit("seen")
    )
    parsed = suel.read(mixed_case_frame)
    assert parsed.predictor_names == tuple(table.columns[1:])
    assert {*map(str.lower, parsed.classes)} == {*LEVELS}
    assert np.array_equal(np.vstack([*parsed.batches()]), np.vstack([*suel.read(table).batches()]))
    with pytest.raises(suel.InputError, match="'urgent' on row"):
        suel.read(table, classes=LEVELS[:3])
    assert suel.read(table, classes=LEVELS[:3], missing="urgent").sum_blocks(np.sum) < 6 * 300


def test_text_columns_beside_scores_are_excluded():
    calls = {f"call{j}": np.where(TABLE[f"p{j}"] > 0, "D", "T") for j in range(4)}
    assert is_equal_to_frame(suel.read(TABLE.with_columns(**calls)))


def test_class_columns_must_sum_to_one_and_cover_all_classes():
    pairs = {
        f"{m}:{kind}": np.random.default_rng(n).random(99)
        for n, (m, kind) in enumerate(product("abc", "xy"))
    }
    assert not suel.read(pl.DataFrame(pairs)).classes
    table, _ = make_probability_table(99, [1] * 3)
    with pytest.raises(suel.InputError, match="no column for some of the classes of 'm0'"):
        suel.fit(table).predict(table.drop("m0:high"))


def test_none_is_ambiguous_until_declared_as_a_class():
    table = make_triage_table(300)[0].with_columns(pl.exclude("id").replace("low", "None"))
    with pytest.raises(suel.InputError, match="--classes none,high,medium,urgent"):
        suel.read(table)
    assert suel.read(table, classes="none,high,medium,urgent").sum_blocks(np.sum) == 6 * 300
