"""Inference of predictor, ID and label columns, and parsing of mapping, cohort and label files."""

import shlex

import numpy as np
import polars as pl
import pytest

import suel
from suel import InputError
from suel.inputs import to_score_table
from suel.io.auxiliary_files import read_ids, read_predictor_mapping
from suel.io.columns.ids import collect_id_warnings
from suel.io.columns.patterns import format_shell_option
from suel.io.labels.alignment import align_labels

ROW_COUNT = 60
rng = np.random.default_rng(0)
TRUTH = np.arange(ROW_COUNT) % 2
SCORES = pl.DataFrame({name: TRUTH + rng.normal(size=ROW_COUNT) for name in ("a", "b", "c")})
INTEGERS = rng.permutation(ROW_COUNT) * 1000 + 17


@pytest.fixture
def write_csv_file(tmp_path):
    """Return a function that writes text to a temporary CSV file, and returns its path."""

    def write_text(text):
        path = tmp_path / "file.csv"
        path.write_text(text, encoding="utf-8")
        return path

    return write_text


@pytest.mark.parametrize(
    ("name", "column", "reason"),
    [
        ("label", TRUTH, "label"),
        ("y", TRUTH, "label"),
        ("y_true", TRUTH, "label"),
        ("is_pathogenic", TRUTH, "label"),
        ("Regulated", TRUTH > 0, "label"),
        ("clinvar_label", TRUTH * 2 - 1, "label"),
        ("hg19_chr", INTEGERS % 22 + 1, "position"),
        ("chrom", ["1", "X"] * 30, "position"),
        ("chromStart", INTEGERS, "position"),
        ("pos(1-based)", INTEGERS, "position"),
        ("Entrez_gene_id", INTEGERS, "identifier"),
        ("fold", INTEGERS % 5, "index"),
        ("n", np.arange(ROW_COUNT), "counts"),
        ("rank", np.arange(ROW_COUNT) + 1, "counts"),
        ("Mean", SCORES.mean_horizontal(), "sums"),
        ("note", [f"visit {n}" for n in range(59)] + ["12"], "text"),
        ("seen", np.arange(ROW_COUNT).astype("datetime64[D]"), "not numbers|text"),
    ],
)
def test_column_is_set_aside_in_frames_and_files(write_csv_file, name, column, reason):
    frame = SCORES.with_columns(pl.Series(name, column))
    for table in (suel.read(frame), suel.read(write_csv_file(frame.write_csv()))):
        assert table.names == ("a", "b", "c")
        assert any(word in table.set_aside[name] for word in reason.split("|"))


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("y", rng.normal(size=ROW_COUNT)),
        ("rule", TRUTH),
        ("predicted_label", TRUTH),
        ("keyword_pos", TRUTH),
        ("pos_prob", rng.random(ROW_COUNT)),
        ("aGVGD.class", INTEGERS % 7),
        ("Reliability_index", INTEGERS % 11),
        ("tool_rank", np.arange(ROW_COUNT) + 1),
        ("mean", rng.random(ROW_COUNT)),
        ("empty", np.full(ROW_COUNT, np.nan)),
    ],
)
def test_real_predictor_is_kept(name, column):
    assert name in suel.read(SCORES.with_columns(pl.Series(name, column))).names


def test_rater_label_columns_are_votes_but_ground_truth_is_excluded():
    names = ["label_1", "label_2", "label_3", "true_label", "gold_label", "label"]
    table = suel.read({name: rng.integers(2, size=ROW_COUNT) for name in names})
    assert table.names == ("label_1", "label_2", "label_3")


def test_sorted_ranking_is_not_excluded_as_a_row_counter():
    ranks = {
        "a": np.arange(ROW_COUNT),
        "b": rng.permutation(ROW_COUNT),
        "c": rng.permutation(ROW_COUNT),
    }
    assert suel.read(ranks).names == ("a", "b", "c")


def test_unnamed_index_that_repeats_is_set_aside(write_csv_file):
    table = suel.read(write_csv_file(",a,b\n5,0.1,0.2\n5,0.3,0.4\n"))
    assert (table.names, table.ids) == (("a", "b"), None)


def test_likely_outcomes_are_flagged():
    frame = SCORES.with_columns(
        label=TRUTH, readmitted=INTEGERS % 3 > 0, effect=TRUTH * 9 + rng.random(ROW_COUNT)
    )
    binary_warning, leak_warning = suel.read(frame).warnings
    assert "--exclude readmitted" in binary_warning
    assert "--exclude effect" in leak_warning


def test_options_choose_columns_and_directions():
    frame = SCORES.with_columns(label=TRUTH, cadd_raw=pl.col("a"), cadd_pred=pl.lit("D"))
    assert suel.read(frame, columns="A,cadd*").names == ("a", "cadd_raw")
    assert suel.read(frame, columns=["a", "label"]).names == ("a", "label")
    assert suel.read(frame, exclude="c*").names == ("a", "b")
    table = suel.read(frame, lower="b", higher="*")
    assert table.directions == {"a": 1, "b": -1, "c": 1, "cadd_raw": 1}
    assert suel.read(frame, exclude="elsewhere", partial=True).names == table.names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "lable"}, "--exclude.*no column 'lable'. Did you mean 'label'"),
        ({"id": "gene"}, "--id.*no column 'gene'"),
        ({"lower": "a", "higher": "a"}, "both"),
        ({"columns": "a,note"}, "'note'.*'fine' on row 1"),
        ({"names": ["a", "z"]}, "lacks the model's columns 'z'"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        suel.read(SCORES.with_columns(label=TRUTH, note=pl.lit("fine")), **options)


def test_formatted_shell_option_selects_the_same_columns():
    names = ["-x", "dose [mg], daily", "it's", "GERP++ (RS)", "^.*$"]
    frame = pl.DataFrame({**SCORES.to_dict(), **dict.fromkeys(names, rng.random(ROW_COUNT))})
    (option,) = shlex.split(format_shell_option("--exclude", names))
    assert suel.read(frame, exclude=option.removeprefix("--exclude=")).names == ("a", "b", "c")


def test_model_columns_are_selected_regardless_of_inferred_role():
    frame = SCORES.with_columns(label=TRUTH, n=np.arange(ROW_COUNT), bad=pl.Series(["1", "x"] * 30))
    table = to_score_table(frame, ["n", "label", "a"])
    assert table.names == ("n", "label", "a")
    np.testing.assert_array_equal(next(table.batches()), frame["n", "label", "a"])


@pytest.mark.parametrize(
    ("text", "options", "ids"),
    [
        ("a,ID\n0.5,007\n0.25,1e3\n", {}, ["007", "1e3"]),
        ("Gene,a\nTP53,0.5\nNA1,0.25\n", {}, ["TP53", "NA1"]),
        ("patient_id,a\n1,0.5\n2,0.25\n", {}, ["1", "2"]),
        ("#chr,pos,a\n1,010,0.5\nX,20,0.25\n", {"id": "#chr,pos"}, ["1:010", "X:20"]),
    ],
)
def test_ids_stay_text(write_csv_file, text, options, ids):
    table = suel.read(write_csv_file(text), **options)
    assert (table.ids().to_list(), table.names) == (ids, ("a",))


@pytest.mark.parametrize("ids", [[7, 1_000_000], [7.0, 1e6]])
def test_numeric_ids_match_their_text(ids):
    assert suel.read({"id": ids, "a": [0.5, 0.25]}).ids().to_list() == ["7", "1000000"]


def test_blank_duplicate_and_corrupted_ids_give_warnings():
    ids = pl.Series(["TP53", "6-Mar", "TP53", "", "", "Sj\ufffdgren", "KRAS"])
    blank, repeated, dates, undecoded = collect_id_warnings(lambda: [ids[:2], ids[2:]])
    assert "2 rows" in blank
    assert "1 row" in repeated
    assert "'TP53'" in repeated
    assert "'6-Mar'" in dates
    assert "UTF-8" in undecoded
    assert collect_id_warnings(lambda: [pl.Series(["1-Mar", "2-Mar"])]) == []


@pytest.mark.parametrize(
    "text",
    [
        "predictor,source\na,north\nb,01\n",
        "a,north\nb,01\n",
        "a\tnorth\n\nb\t01",
        "predictor,group,source,weight\na,1,north,0.5\nb,2,01,0.25\nc,2,,0.1\n",
    ],
)
def test_mapping_with_or_without_a_header(write_csv_file, text):
    assert read_predictor_mapping(write_csv_file(text), "source") == {"a": "north", "b": "01"}


def test_mapping_rejects_two_values_for_one_name(write_csv_file):
    with pytest.raises(InputError, match="'a' twice"):
        read_predictor_mapping(write_csv_file("a,1\nb,1\na,2\n"))


@pytest.mark.parametrize("header", ["", "id\n", "patient_id\n"])
@pytest.mark.parametrize(
    "ids", [["007", "8", "9"], ["g 1", "g 2"], ["1", "x", "y"], ["NA", "TP53"], ["x"]]
)
def test_cohort_with_or_without_a_header(write_csv_file, header, ids):
    assert read_ids(write_csv_file(header + "\n".join(ids) + "\n\n")).to_list() == ids


def test_cohort_from_a_table(write_csv_file):
    assert read_ids(write_csv_file("a,id\n0.5,007\n0.25,8\n")).to_list() == ["007", "8"]


@pytest.mark.parametrize(
    "text",
    [
        "id,label\ng3,0\nabsent,1\ng1,1\n",
        "g3,0\ng1,1\n",
        "gene;note;Outcome\ng1;x;TRUE\ng2;y;NA\ng3;z;FALSE\n",
        "sample,status\ng1,case\ng3,control\ng3,control\n",
        "label\n1\nNA\n-1\n",
        "label\n1\n\n0\n",
    ],
)
def test_label_files_are_aligned_with_the_table(write_csv_file, text):
    table = suel.read({"id": ["g1", "g2", "g3"], "a": [0.1, 0.2, 0.3]})
    np.testing.assert_array_equal(align_labels(write_csv_file(text), table), [1, np.nan, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\ng1,1\ng2,2\n", "'2' on line 3"),
        ("id,label\ng1,1\ng2,0\ng3,-1\n", "'-1' on line 4"),
        ("id,label\ng1,1\ng1,0\n", "both labels to 'g1'"),
        ("id,label\nG1,1\n", "No labelled ID"),
        ("label\n1\n0\n", "2 labels for 3 rows"),
        ("id,p,q\ng1,1,0\n", "which column"),
    ],
)
def test_unusable_labels_are_rejected(write_csv_file, text, message):
    table = suel.read({"id": ["g1", "g2", "g3"], "a": [0.1, 0.2, 0.3]})
    with pytest.raises(InputError, match=message):
        align_labels(write_csv_file(text), table)
