"""Multiclass models against true confusion matrices, the majority vote and the binary model."""

import json
import tracemalloc

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss, roc_auc_score

import suel
from suel.evaluation import evaluate
from suel.report import render
from support.consortium import make_score_table
from support.multiclass_data import (
    LEVELS,
    compute_majority_accuracy,
    make_confusion_matrices,
    make_crowd_answers,
    make_probability_table,
    make_triage_table,
    make_vote_frame,
    sample_votes,
)

COMPETENCE = [0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2]


def fit_codes(codes, class_count, **options):
    """Fit a model to (rows, predictors) `codes`, which range from 0 to `class_count` - 1."""
    return suel.fit(suel.read(codes, classes=range(class_count)), **options)


@pytest.mark.parametrize(("class_count", "seed"), [(3, 0), (4, 1), (10, 2), (50, 3)])
def test_confusion_matrices_are_recovered_and_predict_as_well_as_the_true_ones(class_count, seed):
    matrices = make_confusion_matrices(COMPETENCE, class_count, seed)
    codes, true_classes = sample_votes(matrices, 20_000, seed=seed)
    model = fit_codes(codes, class_count)
    empirical_counts = np.einsum(
        "nk,nma->mka", np.eye(class_count)[true_classes], np.eye(class_count)[codes], optimize=True
    )
    sampling_error = np.abs(
        empirical_counts / empirical_counts.sum(2, keepdims=True) - matrices
    ).mean()
    error = np.abs(np.array(list(model.confusion.values())) - matrices).mean()
    assert error < sampling_error + 0.05 / class_count
    accuracy = matrices.diagonal(0, 1, 2).mean(1)
    assert list(model.accuracy.values()) == pytest.approx(accuracy, abs=0.02)
    oracle_predictions = np.log(matrices[np.arange(len(matrices)), :, codes]).sum(1).argmax(1)
    assert (model.predict(codes) == true_classes).mean() > (
        oracle_predictions == true_classes
    ).mean() - 0.01


def test_imbalanced_classes_are_predicted_better_than_by_majority_vote():
    codes, true_classes = sample_votes(
        make_confusion_matrices(COMPETENCE, 4), 8000, [0.75, 0.15, 0.07, 0.03]
    )
    model = fit_codes(codes, 4)
    assert (model.predict(codes) == true_classes).mean() > compute_majority_accuracy(
        codes, true_classes
    )
    assert (codes == 0).mean() + 0.05 < model.shares[0] < 0.8


@pytest.mark.parametrize("copy_rate", [1, 0.95, 0.8])
def test_ten_copies_of_a_weak_predictor_do_not_reduce_accuracy(copy_rate):
    codes, true_classes = sample_votes(
        make_confusion_matrices([0.7, 0.65, 0.6, 0.55, 0.5, 0.2], 4), 8000
    )
    rng = np.random.default_rng(0)
    copies = np.where(
        rng.random((8000, 10)) < copy_rate, codes[:, -1:], rng.integers(4, size=(8000, 10))
    )
    codes_with_copies = np.hstack([codes, copies])
    baseline_accuracy, accuracy = (
        (fit_codes(x, 4).predict(x) == true_classes).mean() for x in (codes, codes_with_copies)
    )
    assert (
        accuracy > baseline_accuracy - 0.005
        and compute_majority_accuracy(codes_with_copies, true_classes) < baseline_accuracy - 0.2
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_soft", [False, True])
def test_two_classes_match_the_binary_model(seed, is_soft):
    table, labels = make_score_table(4000, 8, seed)
    x = table.drop("id").to_numpy()
    x = 1 / (1 + np.exp(0.5 - x)) if is_soft else (x > 0.5) * 1.0
    class_probabilities = np.stack([1 - x, x], axis=2)
    columns = {
        f"p{j}:{c}": class_probabilities[:, j, k]
        for j in range(8)
        for k, c in enumerate(["no", "yes"])
    }
    model = suel.fit(frame := pl.DataFrame(columns))
    assert model.classes == ("no", "yes") and suel.fit(x).classes is None
    binary_auc = roc_auc_score(labels, suel.fit(x).score(x))
    assert roc_auc_score(labels, model.probability(frame)[:, 1]) == pytest.approx(
        binary_auc, abs=0.005
    )


def test_accuracy_is_robust_to_mixing_votes_and_underconfident_probabilities():
    table, true_classes = make_probability_table(4000, [2, 1.5, 1, 1])
    last_predictor_columns = pl.selectors.starts_with("m3:")
    vote = np.array(LEVELS)[table.select(last_predictor_columns).to_numpy().argmax(1)]
    mixed = table.drop(last_predictor_columns).with_columns(
        pl.selectors.starts_with("m0:") * 0.1 + 0.3, m3=vote
    )
    baseline_accuracy, accuracy = (
        (suel.fit(frame).predict(frame) == true_classes).mean() for frame in (table, mixed)
    )
    assert accuracy > baseline_accuracy - 0.02 and list(suel.fit(mixed).accuracy) == [
        "m0",
        "m1",
        "m2",
        "m3",
    ]


def test_single_class_rules_outperform_majority_vote():
    rng = np.random.default_rng(0)
    true_classes = rng.integers(3, size=5000)
    rule_classes = np.arange(13) % 3
    rates = np.where(true_classes[:, None] == rule_classes, 0.2, 0.01)
    rates[:, -1] = 0.7
    codes = np.where(rng.random(rates.shape) < rates, rule_classes, np.nan)
    predictions = fit_codes(codes, 3).predict(codes)
    has_answer = ~np.isnan(codes).all(1)
    assert {*predictions[~has_answer]} == {None}
    assert (predictions[has_answer] == true_classes[has_answer]).mean() > compute_majority_accuracy(
        codes[has_answer], true_classes[has_answer]
    ) + 0.05


@pytest.mark.parametrize("class_count", [2, 5])
def test_a_sparse_crowd_uses_memory_proportional_to_its_votes(class_count):
    answers, true_classes, competence = make_crowd_answers(20_000, 2000, 5, class_count)
    suel.fit(make_crowd_answers(300, 20, 5, 3)[0])
    tracemalloc.start()
    model = suel.fit(table := suel.read(answers, long="item,worker,answer"))
    predictions = model.predict(table)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300 * len(answers)
    assert (predictions == true_classes).mean() > compute_majority_accuracy(
        answers["answer"].to_numpy().reshape(-1, 5), true_classes
    ) + 0.02
    assert np.corrcoef([model.weights[str(n)] for n in range(2000)], competence)[0, 1] > 0.75


def test_nominal_codes_are_detected_as_classes_and_ordinal_ratings_are_not():
    codes, true_classes = sample_votes(make_confusion_matrices(COMPETENCE, 4), 1500)
    for source in (codes, make_vote_frame(codes)):
        model = suel.fit(source)
        assert model.classes == (0, 1, 2, 3) and "taken for classes" in model.warnings[0]
        assert (model.predict(source) == true_classes).mean() > 0.9
    assert suel.fit(suel.read(codes, higher="*")).classes is None
    for seed, (level_count, row_count, noise_std) in enumerate(
        [(3, 200, 1), (5, 5000, 0.3), (5, 5000, 3), (11, 900, 1)]
    ):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((row_count, 1)) + noise_std * rng.standard_normal((row_count, 6))
        ratings = np.quantile(x, np.arange(1, level_count) / level_count).searchsorted(x)
        assert suel.fit(ratings).classes is None


def test_class_codes_are_detected_in_a_small_table_with_labels_or_abstentions():
    codes, true_classes = sample_votes(make_confusion_matrices([0.7] * 5, 3), 150)
    labelled_table = suel.read(make_vote_frame(codes).with_columns(y=true_classes), label="y")
    assert suel.fit(labelled_table).classes == (0, 1, 2)
    codes[::5, 0] = -1
    with pytest.raises(suel.InputError, match="--missing=-1"):
        suel.fit(codes)


def test_equally_accurate_workers_with_few_votes_nearly_match_majority_vote():
    rng = np.random.default_rng(0)
    answers, true_classes, _ = make_crowd_answers(3000, 2500, 5, 2)
    answer_codes = np.where(
        rng.random(len(answers)) < 0.8, true_classes.repeat(5), 1 - true_classes.repeat(5)
    )
    answers = answers.with_columns(answer=np.array(["no", "yes"])[answer_codes])
    model = suel.fit(suel.read(answers, long="item,worker,answer"))
    assert (model.predict(answers) == true_classes).mean() > compute_majority_accuracy(
        answer_codes.reshape(-1, 5), true_classes
    ) - 0.01


def test_labels_correct_a_shared_error_and_estimate_accuracy():
    matrices = make_confusion_matrices([0.6] * 5, 3)
    matrices[:3, 2] = [0.1, 0.6, 0.3]
    codes, true_classes = sample_votes(matrices, 6000)
    unsupervised_model = fit_codes(codes, 3)
    labels = np.full(6000, np.nan)
    model = unsupervised_model
    for _ in range(4):
        row_indices = model.suggest(codes, 100)
        assert np.isnan(labels[row_indices]).all()
        labels[row_indices] = true_classes[row_indices]
        model = fit_codes(codes, 3, labels=labels)
    accuracy = (model.predict(codes) == true_classes).mean()
    low, high = model.performance.accuracy_interval
    assert accuracy > (unsupervised_model.predict(codes) == true_classes).mean() + 0.005
    assert low - 0.02 < accuracy < high + 0.02 and model.performance.labels == 400
    assert log_loss(true_classes, model.probability(codes)) < log_loss(
        true_classes, unsupervised_model.probability(codes)
    )


def test_fit_is_invariant_to_row_order_column_order_and_batching():
    table, _ = make_triage_table()
    reversed_table = table.select(reversed(table.columns)).reverse()
    class_table = suel.read(table)
    batched_table = suel.Table(
        class_table.names,
        lambda: iter(np.array_split(np.vstack([*class_table.batches()]), 7)),
        classes=class_table.classes,
    )
    for variant in (reversed_table, batched_table):
        np.testing.assert_allclose(
            suel.fit(variant).probability(table), suel.fit(table).probability(table), atol=1e-6
        )


def test_a_saved_model_round_trips_and_a_damaged_one_is_rejected(tmp_path):
    table, true_classes = make_triage_table()
    model = suel.fit(table, labels=dict(zip(table["id"][:50], true_classes, strict=False)))
    model.save(path := tmp_path / "model.json")
    loaded = suel.load(path)
    assert np.array_equal(loaded.probability(table), model.probability(table))
    assert (loaded.performance, repr(loaded)) == (model.performance, repr(model))
    path.write_text(json.dumps(json.loads(model.to_json()) | {"intercepts": [0.0]}))
    with pytest.raises(suel.InputError, match="damaged"):
        suel.load(path)


def test_an_evaluation_matches_scikit_learn_and_its_report_escapes_names():
    table, true_classes = make_triage_table()
    table = table.rename({"p0": "<b>"})
    evaluation = evaluate(table, true_classes)
    model = evaluation.models["auto"]
    assert evaluation.methods["auto"].accuracy == pytest.approx(
        (model.predict(table) == true_classes).mean()
    )
    assert evaluation.methods["auto"].log_loss == pytest.approx(
        log_loss(true_classes, model.probability(table))
    )
    assert evaluation.predictors["p1"] == pytest.approx(
        (table["p1"].to_numpy() == true_classes).mean()
    )
    page = render(model, evaluation=evaluation)
    assert "&lt;b&gt;" in page and "urgent" in page and '<td class="name"><b>' not in page


def test_the_estimator_predicts_classes():
    table, true_classes = make_triage_table()
    for x in (
        table.drop("id"),
        table.drop("id").to_numpy(),
    ):
        estimator = clone(suel.SUEL(classes=LEVELS)).fit(x)
        assert (estimator.predict(x) == true_classes).mean() > 0.88
        assert estimator.predict_proba(x).sum(1) == pytest.approx(1)
    assert not hasattr(suel.SUEL(), "predict")


@pytest.mark.parametrize("option", [{"method": "mf"}, {"prevalence": 0.1}, {"transform": "rank"}])
def test_binary_only_options_are_rejected(option):
    with pytest.raises(suel.InputError, match="classes"):
        suel.fit(make_triage_table(200)[0], **option)


def test_negative_zero_is_class_zero():
    codes = pl.DataFrame({name: [-0.0, 1.0, 2.0, 0.0] for name in "abc"})
    (batch,) = suel.read(codes, classes=range(3)).batches()
    assert batch[:, :3].argmax(1).tolist() == [0, 1, 2, 0]
