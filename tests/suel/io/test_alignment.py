"""Labels and scores that have IDs or a pandas index are aligned by them, or rejected."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import suel
from suel import InputError
from suel.io.labels.alignment import align_labels
from suel_client import Predictors

ROW_COUNT = 200
rng = np.random.default_rng(0)
LABELS = rng.integers(2, size=ROW_COUNT)
FRAME = pd.DataFrame(
    1.5 * LABELS[:, None] + rng.normal(size=(ROW_COUNT, 4)), columns=list("abcd")
).round(3)
SHUFFLED = FRAME.sample(frac=1, random_state=0)
LABELLED_ROWS = np.sort(rng.choice(ROW_COUNT - 1, 80, replace=False))
EXPECTED_LABELS = np.where(np.isin(np.arange(ROW_COUNT), LABELLED_ROWS), LABELS, np.nan)


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    """Run each test in its own temporary directory."""
    monkeypatch.chdir(tmp_path)


def write_with_row_names(frame, path, row_names=None, **options):
    """Write `frame` to `path` with `row_names` as its index (default 1 to n, as in R)."""
    index = np.arange(1, len(frame) + 1) if row_names is None else row_names
    frame.set_axis(index).to_csv(path, **options)
    return path


@pytest.mark.parametrize("options", [{}, {"sep": "\t", "index_label": False}], ids=["csv", "table"])
@pytest.mark.parametrize("row_names", [np.arange(1, 201), rng.permutation(9000)[:200] + 1])
@pytest.mark.parametrize("labels_have_row_names", [False, True])
def test_r_row_names_are_ids(options, row_names, labels_have_row_names):
    table = suel.read(write_with_row_names(FRAME, "scores.txt", row_names, **options))
    assert table.ids().to_list() == list(map(str, row_names))
    labels = pd.DataFrame({"gene": row_names, "label": LABELS}).iloc[LABELLED_ROWS]
    write_with_row_names(labels, "labels.csv", index=labels_have_row_names)
    np.testing.assert_array_equal(align_labels("labels.csv", table), EXPECTED_LABELS)


def test_labels_are_aligned_by_their_row_names():
    table = suel.read(write_with_row_names(FRAME, "scores.csv"))
    labels = pd.DataFrame({"note": "seen", "label": LABELS[LABELLED_ROWS]})
    write_with_row_names(labels, "labels.csv", LABELLED_ROWS + 1)
    np.testing.assert_array_equal(align_labels("labels.csv", table), EXPECTED_LABELS)


def test_named_id_is_preferred_to_row_names():
    frame = FRAME.assign(gene=[f"g{row}" for row in range(ROW_COUNT)])
    table = suel.read(write_with_row_names(frame, "scores.csv"))
    assert (table.provenance.id_columns, table.names) == (("gene",), tuple("abcd"))
    write_with_row_names(pd.DataFrame({"x": LABELS}), "labels.csv")
    np.testing.assert_array_equal(align_labels("labels.csv", table), LABELS)


def test_leading_counter_is_the_id():
    table = suel.read(FRAME.set_axis(pd.RangeIndex(1, 201, name="X")).reset_index())
    labels = dict(zip(LABELLED_ROWS + 1, LABELS[LABELLED_ROWS], strict=True))
    np.testing.assert_array_equal(align_labels(labels, table), EXPECTED_LABELS)


def test_off_by_one_label_keys_are_rejected():
    by_row = dict(zip(LABELLED_ROWS[1:], LABELS[LABELLED_ROWS[1:]], strict=True))
    with pytest.raises(InputError, match="row numbers from 1"):
        suel.fit(FRAME, labels={row + 1: label for row, label in by_row.items()})
    with pytest.raises(InputError, match="row numbers from 0"):
        suel.fit(write_with_row_names(FRAME, "scores.csv"), labels=by_row)


@pytest.mark.parametrize("prefix", ["G", ""])
@pytest.mark.parametrize("header", [False, ["tf", "target", "label"]])
def test_edge_lists_and_their_labels_match_on_both_nodes(prefix, header):
    edges = pd.DataFrame(
        [(f"{prefix}{row // 20 + 1}", f"{prefix}{row % 20 + 1}") for row in range(ROW_COUNT)]
    )
    options = {"sep": "\t", "index": False}
    for name in FRAME:
        ranked = edges.assign(score=FRAME[name]).sort_values("score")
        ranked.to_csv(f"{name}.txt", header=False, **options)
    edges.assign(label=LABELS).to_csv("gold.tsv", header=header, **options)
    table = suel.read([f"{name}.txt" for name in FRAME])
    by_id = dict(zip(table.ids(), align_labels("gold.tsv", table), strict=True))
    assert [by_id[f"{source}:{target}"] for source, target in edges.to_numpy()] == list(LABELS)


def test_joining_by_row_numbers_requires_the_id_option():
    paths = [write_with_row_names(FRAME[[name]], f"{name}.csv") for name in FRAME]
    with pytest.raises(InputError, match="--id 'Unnamed: 0'"):
        suel.read(paths)
    assert suel.read(paths, id="Unnamed: 0").names == tuple("abcd")


@pytest.mark.parametrize("convert", [pd.Series.copy, pd.Series.to_dict, pd.Series.to_frame])
@pytest.mark.parametrize("frame", [FRAME, SHUFFLED, SHUFFLED[:150]], ids=["plain", "mixed", "part"])
def test_labels_are_aligned_by_pandas_index(frame, convert):
    labels = pd.Series(LABELS).iloc[LABELLED_ROWS[::-1]]
    aligned = align_labels(convert(labels), suel.read(frame))
    np.testing.assert_array_equal(aligned, EXPECTED_LABELS[frame.index])


def test_series_is_aligned_by_index_despite_an_id_column():
    frame = SHUFFLED.assign(id=rng.permutation(ROW_COUNT))
    aligned = align_labels(pd.Series(LABELS), suel.read(frame))
    np.testing.assert_array_equal(aligned, LABELS[frame.index])


def test_positions_in_a_shuffled_frame_are_rejected():
    in_order = LABELS[SHUFFLED.index]
    with pytest.raises(InputError, match="row numbers from 0"):
        suel.fit(SHUFFLED, labels=dict(enumerate(in_order[:80])))
    with pytest.raises(InputError, match="to_numpy"):
        suel.fit(SHUFFLED, labels=pd.Series(in_order))


def test_series_for_an_array_is_aligned_by_position_unless_scores_disagree():
    labels = pd.Series(LABELS)[SHUFFLED.index]
    assert suel.fit(SHUFFLED.to_numpy(), labels=labels).performance.roc_auc > 0.9
    with pytest.raises(InputError, match="Sort the Series"):
        suel.fit(FRAME.to_numpy(), labels=labels)


def test_estimator_aligns_a_series_by_index():
    estimator = suel.SUEL().fit(SHUFFLED, labels=pd.Series(LABELS).iloc[LABELLED_ROWS])
    expected = suel.fit(FRAME, labels=EXPECTED_LABELS)
    assert estimator.model_.weights == pytest.approx(expected.weights, abs=1e-6)


def test_polars_label_frame_is_aligned_by_id():
    table = suel.read(pl.from_dict(FRAME.to_dict("list")).with_row_index("id", 1000))
    labels = pl.DataFrame({"id": LABELLED_ROWS + 1000, "label": LABELS[LABELLED_ROWS]}).reverse()
    np.testing.assert_array_equal(align_labels(labels, table), EXPECTED_LABELS)


def test_dict_of_series_is_aligned_by_index():
    table = suel.read({"a": FRAME["a"], "b": SHUFFLED["b"], "c": FRAME["c"][::-1]})
    np.testing.assert_array_equal(next(table.batches()), FRAME[["a", "b", "c"]])


FEATURES = pd.DataFrame({"x": [3.5, 1.5, 2.5], "patient": ["P3", "P1", "P2"]}, index=[7, 5, 6])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda f: f.x.sort_values(), [3.5, 1.5, 2.5]),
        (lambda f: f.groupby("patient").x.max(), [3.5, 1.5, 2.5]),
        (lambda f: f.x[f.x > 2], [3.5, np.nan, 2.5]),
        (lambda f: pd.Series(f.x.to_numpy()), [3.5, 1.5, 2.5]),
        (lambda f: {"P1": 1.5, "P3": 3.5}, [3.5, 1.5, np.nan]),
        (lambda f: pl.DataFrame({"id": ["P1", "P3"], "risk": [1.5, 3.5]}), [3.5, 1.5, np.nan]),
    ],
)
def test_predictors_align_an_output_that_has_keys(model, expected):
    table = Predictors({"m": model}, FEATURES, FEATURES["patient"].sort_values()).table()
    assert table.ids().to_list() == ["P3", "P1", "P2"]
    np.testing.assert_array_equal(next(table.batches())[:, 0], expected)


def test_predictors_reject_an_index_that_is_unknown_or_ambiguous():
    with pytest.raises(InputError, match="neither"):
        Predictors({"m": lambda f: f.x.set_axis(list("uvw"))}, FEATURES, FEATURES.patient).table()
    with pytest.raises(InputError, match="another order"):
        Predictors({"m": lambda f: f.x.sort_index()}, FEATURES.set_axis([2, 0, 1])).table()
