"""Outcomes, folds, counters and constants are detected by their values, in every interface."""

import json

import numpy as np
import polars as pl
import pytest

import suel
from suel import InputError
from suel.evaluation import evaluate
from suel.io.columns.leakage import EXCELLENT_SEPARATION, find_label_leaks

ROW_COUNT = 300
rng = np.random.default_rng(0)
LATENT = rng.normal(size=ROW_COUNT)
LABELS = (LATENT > 0).astype(int)
SCORES = pl.DataFrame({name: LATENT + rng.normal(size=ROW_COUNT) for name in "abcde"})
VOTES = SCORES.select((pl.all() > 0).cast(pl.Int64))


@pytest.mark.parametrize("leak", [LATENT, -LATENT.round(2), LABELS], ids=["cut", "rounded", "copy"])
def test_column_that_determines_the_label_is_excluded(leak):
    frame = SCORES.with_columns(assay=leak)
    expected = suel.fit(SCORES, labels=LABELS)
    by_column = suel.read(frame.with_columns(hit=LABELS), label="hit")
    assert by_column.set_aside["assay"] == "determines the label"
    for model in (suel.fit(by_column), suel.fit(frame, labels=LABELS, directions={"assay": 1})):
        assert model.weights == pytest.approx(expected.weights)
    assert "assay" not in evaluate(frame, LABELS).predictors
    assert "assay" not in suel.read(frame.with_columns(label=LABELS)).names
    assert "assay" in suel.fit(suel.read(frame, higher="assay"), labels=LABELS).weights


def test_leak_in_an_array_gives_a_warning():
    array = SCORES.with_columns(assay=LATENT).to_numpy()
    assert "'x5' reproduces the labels" in " ".join(suel.fit(array, labels=LABELS).warnings)
    with pytest.warns(UserWarning, match="'x5' reproduces the labels"):
        suel.SUEL().fit(array, labels=LABELS)


def test_possible_leak_with_few_labels_requires_an_option():
    frame = SCORES.with_columns(assay=LATENT)
    with pytest.raises(InputError, match="--exclude assay"):
        suel.fit(frame, labels=dict(enumerate(LABELS[:100])))
    assert "assay" in suel.fit(frame, labels=dict(enumerate(LABELS[:20]))).weights


def test_easy_task_keeps_its_perfect_predictors():
    frame = SCORES.select(pl.all() + 20 * LABELS)
    assert list(suel.fit(frame, labels=LABELS).weights) == list("abcde")


def test_copy_of_a_class_label_is_excluded():
    truth = rng.choice(["cat", "dog", "hen"], ROW_COUNT)
    votes = {
        n: np.where(rng.random(ROW_COUNT) < 0.6, truth, rng.permutation(truth)) for n in "abcd"
    }
    assert list(suel.fit({**votes, "key": truth}, labels=list(truth)).weights) == list("abcd")


GROUPED_FOLDS = (LATENT + 5 * rng.normal(size=ROW_COUNT)).argsort().argsort() * 5 // ROW_COUNT


@pytest.mark.parametrize("scores", [SCORES, VOTES], ids=["scores", "votes"])
@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("cv_fold", LABELS),
        ("part", np.arange(ROW_COUNT) % 5),
        ("part", GROUPED_FOLDS + 1),
        ("ticket", 5000 + 10 * np.arange(ROW_COUNT)),
        ("temperature", np.zeros(ROW_COUNT)),
        ("max_tokens", np.full(ROW_COUNT, 256)),
    ],
)
def test_metadata_column_is_excluded(scores, name, column):
    table = suel.read(scores.with_columns(pl.Series(name, column)))
    assert (table.names, list(table.set_aside)) == (tuple("abcde"), [name])


def test_unbalanced_fold_column_requires_an_option():
    frame = SCORES.with_columns(part=np.r_[np.zeros(15), GROUPED_FOLDS[15:]])
    with pytest.raises(InputError, match="--exclude part"):
        suel.read(frame)
    assert "part" in suel.read(frame, higher="part").names


def test_quantile_bins_and_models_of_folds_stay_predictors():
    assert "bin" in suel.read(SCORES.with_columns(bin=(pl.col("a").rank() - 1) // 60)).names
    by_fold = VOTES.rename({name: f"{name}_fold" for name in VOTES.columns})
    assert suel.read(by_fold).names == tuple(by_fold.columns)


@pytest.mark.parametrize("last_value", [2.0, None])
def test_column_that_varies_only_after_the_head_is_kept(last_value):
    frame = pl.concat([SCORES] * 70).with_columns(rule=pl.Series([1.0] * 20_999 + [last_value]))
    assert "rule" in suel.read(frame).names


def test_measurement_beside_its_predictions_is_excluded():
    predictions = SCORES.select((pl.all() * 0.4).name.prefix("oof_"))
    table = suel.read(predictions.with_columns(solubility=LATENT))
    assert table.names == tuple(predictions.columns)
    other_scale = suel.read(predictions.with_columns(baseline=LATENT + 50))
    assert "baseline" in other_scale.names
    assert "--exclude baseline" in other_scale.warnings[0]


def test_columns_that_all_joined_files_share_are_excluded(tmp_path):
    paths = [tmp_path / f"{name}.jsonl" for name in VOTES.columns]
    for path in paths:
        rows = enumerate(VOTES[path.stem])
        records = ({"doc_id": n, "key": n % 7, "args": {"top_k": 40}, "match": v} for n, v in rows)
        path.write_text("\n".join(map(json.dumps, records)))
    assert suel.read(paths).names == tuple(f"{name}:match" for name in VOTES.columns)


@pytest.mark.parametrize("order", ["item", "worker", "random"])
@pytest.mark.parametrize(("item_count", "worker_count"), [(50, 5), (25_000, 4), (30_000, 2000)])
def test_long_table_is_recognized_in_any_row_order(order, item_count, worker_count):
    rng = np.random.default_rng(1)
    items = np.repeat(np.arange(item_count), 3)
    workers = (rng.integers(worker_count, size=item_count)[:, None] + np.arange(3)) % worker_count
    answers = pl.DataFrame(
        {"item": items, "worker": workers.ravel(), "answer": rng.integers(2, size=len(items))}
    )
    table = suel.read(
        answers.sort(pl.Series(rng.random(len(items))) if order == "random" else order)
    )
    assert (len(table.ids()), len(table.predictor_names)) == (item_count, worker_count)


@pytest.mark.parametrize(("row_count", "missing_count"), [(300, 60), (200_000, 1)])
def test_array_is_checked_for_codes_like_a_frame(row_count, missing_count):
    clean = np.resize(SCORES.to_numpy(), (row_count, 5))
    coded = clean.copy()
    coded[1 : 1 + missing_count, 2] = -999
    estimator = suel.SUEL().fit(clean)
    for call in (suel.fit, suel.SUEL().fit, suel.fit(clean).score, estimator.decision_function):
        with pytest.raises(InputError, match="missing=-999"):
            call(coded)
    expected = suel.fit(np.where(coded == -999, np.nan, coded)).weights
    assert suel.SUEL(missing=-999).fit(coded).model_.weights == pytest.approx(expected)


def test_estimator_warns_of_a_non_predictor_column():
    with pytest.warns(UserWarning, match="'fold' would be set aside"):
        suel.SUEL().fit(SCORES.with_columns(fold=np.arange(ROW_COUNT) % 5))


def test_estimator_warns_of_a_drifted_column():
    estimator = suel.SUEL().fit(SCORES)
    with pytest.warns(UserWarning, match="'a'"):
        estimator.decision_function(SCORES.with_columns(pl.col("a") * -100))


def test_estimator_predicts_no_class_without_answers():
    votes = SCORES.select(pl.all().round().clip(-1, 1) + 1).to_numpy()
    estimator = suel.SUEL(classes=[0, 1, 2], missing=9).fit(votes)
    assert estimator.predict(np.array([[np.nan] * 5, [9] * 5, [2] * 5])).tolist() == [None, None, 2]


def test_leak_of_a_rare_label_is_not_missed():
    is_rare = np.sort(LATENT)[-15] < LATENT
    with pytest.raises(InputError, match="--exclude assay"):
        suel.fit(SCORES.with_columns(assay=LATENT), labels=is_rare)


@pytest.mark.parametrize("class_counts", [(25, 25), (200, 10)])
def test_leak_p_value_matches_simulation(class_counts):
    rng = np.random.default_rng(0)
    negative, positive = (rng.normal(size=(20_000, count)) for count in class_counts)
    expected = ((positive + EXCELLENT_SEPARATION).min(1) > negative.max(1)).mean()
    labels = np.repeat([0.0, 1.0], class_counts)
    columns = {"leak": labels, **{name: rng.normal(size=len(labels)) for name in "ab"}}
    assert find_label_leaks(columns, labels) == {"leak": pytest.approx(expected, abs=0.01)}


def test_column_named_as_a_measurement_is_excluded():
    table = suel.read(SCORES.with_columns(y_measured=LATENT, observed_expected=LATENT))
    assert list(table.set_aside) == ["y_measured"]


def test_row_index_does_not_hide_a_long_table():
    answers = SCORES.with_row_index("item").unpivot(index="item").to_pandas()
    shuffled = answers.sample(frac=1, random_state=0)
    assert suel.read(shuffled).names == tuple("abcde")
