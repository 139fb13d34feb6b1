"""Tests how labels update a fit, which rows are suggested, and the performance estimates."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score

import suel
from suel.supervision.logistic import fit_laplace_posterior


def simulate_scores(seed=0, row_count=4000):
    """Return scores and labels: six informative predictors, and four driven by a confounder."""
    rng = np.random.default_rng(seed)
    y = (rng.random(row_count) < 0.3).astype(float)
    x = y[:, None] * np.r_[np.linspace(0.5, 1.2, 6), [0.1] * 4] + rng.standard_normal(
        (row_count, 10)
    )
    return x + rng.standard_normal((row_count, 1)) * np.r_[[0.5] * 3, [0.1] * 3, [0.9] * 4], y


def keep_first_labels(y, count):
    """Return the labels `y` with all but the first `count` replaced by NaN."""
    return np.where(np.arange(len(y)) < count, y, np.nan)


def to_array(by_name):
    """Return the values of the mapping `by_name` as an array."""
    return np.array(list(by_name.values()))


def test_laplace_mode_matches_scikit_learn():
    x, y = simulate_scores(row_count=200)
    expected = LogisticRegression(alpha=4, fit_intercept=False, tol=1e-10).fit(x, y).coef_[0]
    mode = fit_laplace_posterior(x, y, np.zeros(10), np.full(10, 0.5), start=np.full(10, 5.0)).mode
    assert mode == pytest.approx(expected, abs=1e-4)


def test_fifty_labels_beat_no_labels_and_logistic_regression():
    results = []
    for x, y in map(simulate_scores, range(10)):
        scores = (
            suel.fit(x, labels=keep_first_labels(y, 50)).score(x),
            suel.fit(x).score(x),
            LogisticRegression().fit(x[:50], y[:50]).decision_function(x),
        )
        results.append([roc_auc_score(y[50:], score[50:]) for score in scores])
    supervised_auc, unsupervised_auc, logistic_auc = np.mean(results, 0)
    assert supervised_auc > max(unsupervised_auc, logistic_auc)


def test_all_labels_match_logistic_regression_and_the_measured_v_and_auc():
    x, y = simulate_scores()
    model = suel.fit(x, labels=y)
    expected = LogisticRegression().fit(x, y).predict_proba(x)[:, 1]
    assert np.abs(model.probability(x) - expected).mean() < 0.01
    assert to_array(model.reliability) == pytest.approx(np.corrcoef(y, x.T)[0, 1:], abs=0.03)
    expected_aucs = [roc_auc_score(y, column) for column in x.T]
    assert to_array(model.diagnostics.auc) == pytest.approx(expected_aucs)
    assert model.score(x).std() == pytest.approx(1, abs=0.01)


def test_labels_reverse_a_table_whose_columns_are_all_negated():
    x, y = simulate_scores()
    model = suel.fit(-x, labels=keep_first_labels(y, 60))
    assert roc_auc_score(y, model.score(-x)) > 0.8
    assert (to_array(model.reliability)[:6] < 0).all()
    assert any("reversed" in warning for warning in model.warnings)


def test_direction_follows_reliability_even_where_the_weight_opposes_it():
    x, y = simulate_scores()
    # This column is a good predictor, but best used to cancel the error that it shares.
    x = np.c_[x, x[:, 6:].mean(1) + 0.1 * x[:, 5] + 0.1 * np.random.default_rng(1).random(len(y))]
    ranking = suel.fit(x, labels=y).ranking()
    assert any(row.weight < 0 and row.reliability > 0.03 for row in ranking)
    assert {row.direction for row in ranking} == {1}


def test_labels_on_the_most_extreme_rows_do_not_make_a_predictor_perfect():
    x, y = simulate_scores()
    x[:, 0] += 3 * y
    is_extreme = np.abs(x[:, 0] - 1.5) > 2.5
    model = suel.fit(x, labels=np.where(is_extreme, y, np.nan))
    assert model.reliability["x0"] == pytest.approx(np.corrcoef(x[:, 0], y)[0, 1], abs=0.06)


def test_column_order_does_not_matter_with_labels():
    x, y = simulate_scores()
    model, reversed_model = (
        suel.fit(table, labels=keep_first_labels(y, 50)) for table in (x, x[:, ::-1])
    )
    assert to_array(reversed_model.weights)[::-1] == pytest.approx(
        to_array(model.weights), abs=1e-6
    )
    first_intervals, second_intervals = (
        to_array(fitted.diagnostics.reliability_interval) for fitted in (model, reversed_model)
    )
    assert second_intervals[::-1] == pytest.approx(first_intervals, abs=1e-6)


def test_labels_resolve_a_doubtful_sign():
    x, y = simulate_scores()
    x = x[:, :6] * [1, -1, 1, -1, 1, -1]
    assert suel.fit(x).diagnostics.doubtful_sign
    model = suel.fit(x, labels=keep_first_labels(y, 30))
    assert not model.diagnostics.doubtful_sign
    assert not any("close call" in warning for warning in model.warnings)
    assert roc_auc_score(y, model.score(x)) > 0.8


def test_a_prevalence_corrects_for_labelling_as_many_cases_as_controls():
    x, y = simulate_scores()
    labelled_indices = np.r_[np.flatnonzero(y == 1)[:150], np.flatnonzero(y == 0)[:150]]
    labels = np.full(len(y), np.nan)
    labels[labelled_indices] = y[labelled_indices]
    probabilities = suel.fit(x, labels=labels, prevalence=0.3).probability(x)
    assert probabilities.mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("labels", [np.zeros(4000), np.full(4000, np.nan)])
def test_labels_of_one_class_or_none_keep_the_weights_and_warn(labels):
    x, _ = simulate_scores()
    model = suel.fit(x, labels=labels)
    assert model.weights == suel.fit(x).weights
    assert "labels were not used" in model.warnings[-1]


def test_row_order_missing_values_copies_and_constants_with_labels():
    x, y = simulate_scores()
    x[np.random.default_rng(0).random(x.shape) < 0.2] = np.nan
    x = np.c_[x, x[:, 0], np.ones(len(y))]
    labels = keep_first_labels(y, 50)
    model = suel.fit(x, labels=labels)
    reversed_model = suel.fit(x[::-1], labels=labels[::-1])
    weights = to_array(model.weights)
    assert to_array(reversed_model.weights) == pytest.approx(weights, abs=1e-5)
    assert weights[0] == pytest.approx(weights[10])
    assert weights[11] == 0
    assert suel.Model.from_json(model.to_json()).probability(x) == pytest.approx(
        model.probability(x)
    )


def test_every_form_of_labels_gives_one_model(tmp_path):
    x, y = simulate_scores(row_count=300)
    ids = [f"row{i}" for i in range(300)]
    frame = pl.DataFrame(x).with_columns(id=pl.Series(ids))
    pl.DataFrame({"id": ids[:40], "label": y[:40]}).write_csv(tmp_path / "labels.csv")
    expected = suel.fit(frame, labels=keep_first_labels(y, 40)).weights
    for labels in (
        [bool(label) for label in y[:40]] + [None] * 260,
        pl.Series(keep_first_labels(2 * y - 1, 40)),
        dict(zip(ids[:40], y[:40], strict=True)),
        tmp_path / "labels.csv",
    ):
        assert suel.fit(frame, labels=labels).weights == expected
    assert suel.fit(x, labels=dict(enumerate(y[:40]))).diagnostics.labels == 40


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "2 labels for 300 rows"),
        ([0, 1, 2] * 100, "2"),
        (["maybe"] * 300, "maybe"),
        ({"nobody": 1}, "nobody"),
        (np.zeros((300, 2)), "one"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(suel.InputError, match=message):
        suel.fit(simulate_scores(row_count=300)[0], labels=labels)


def fit_with_suggested_labels(x, y, count, round_count=2):
    """Return the model after labelling `count` suggested rows from `y`, in `round_count` fits."""
    labels = np.full(len(y), np.nan)
    model = suel.fit(x)
    for _ in range(round_count):
        indices = model.suggest(x, count // round_count)
        assert np.isnan(labels[indices]).all() and len({*indices}) == count // round_count
        labels[indices] = y[indices]
        model = suel.fit(x, labels=labels)
    return model


def simulate_disagreeing_clusters(seed, row_count=3000):
    """Return scores and labels: four predictors follow the label, and six an unrelated factor."""
    rng = np.random.default_rng(seed)
    y = (rng.random(row_count) < 0.4).astype(float)
    factors = np.repeat([3 * y, 1.5 * rng.standard_normal(row_count)], [4, 6], axis=0).T
    return factors + rng.standard_normal((row_count, 10)), y


@pytest.mark.parametrize("seed", range(3))
def test_disagreeing_clusters_are_reported_and_twenty_suggested_labels_choose_between_them(seed):
    x, y = simulate_disagreeing_clusters(seed)
    model = suel.fit(x)
    assert sorted(map(len, model.diagnostics.camps)) == [4, 6]
    assert "two camps" in model.build_summary().verdict.headline
    assert roc_auc_score(y, fit_with_suggested_labels(x, y, 20).score(x)) > 0.95


def test_suggested_labels_outperform_random_ones_and_find_a_rare_class():
    gains, enrichments = [], []
    for seed in range(8):
        x, y = simulate_scores(seed, 12_000)
        row_mask = (y == 0) | (np.arange(len(y)) % 12 == 0)
        x, y = x[row_mask], y[row_mask]
        active_model = fit_with_suggested_labels(x, y, 80)
        random_model = suel.fit(x, labels=keep_first_labels(y, 80))
        gains.append(
            roc_auc_score(y, active_model.score(x)) - roc_auc_score(y, random_model.score(x))
        )
        enrichments.append(active_model.performance.positives / (80 * y.mean()))
    assert np.mean(gains) > 0.005 and np.mean(enrichments) > 1.5


def test_suggest_skips_rows_without_scores_and_returns_at_most_all_rows():
    x, _ = simulate_scores(row_count=30)
    x[3] = np.nan
    model = suel.fit(x)
    assert sorted(model.suggest(x, 100)) == [row for row in range(30) if row != 3]
    with pytest.raises(suel.InputError, match="1 or more"):
        model.suggest(x, 0)


def test_with_every_label_the_performance_matches_scikit_learn():
    x, y = simulate_scores()
    model = suel.fit(x, labels=y)
    performance = model.performance
    scores = model.score(x)
    assert performance.roc_auc == pytest.approx(roc_auc_score(y, scores), abs=0.004)
    assert performance.prc_auc == pytest.approx(average_precision_score(y, scores), abs=0.006)
    gain = performance.roc_auc - roc_auc_score(y, (x / x.std(0)).sum(1))
    assert performance.versus["average"].roc_auc == pytest.approx(gain, abs=0.001)
    for threshold in performance.thresholds:
        is_flagged = scores >= threshold.score
        assert threshold.sensitivity == pytest.approx(is_flagged[y == 1].mean(), abs=0.01)
        assert threshold.specificity == pytest.approx(1 - is_flagged[y == 0].mean(), abs=0.01)
        assert threshold.positive_predictive_value == pytest.approx(y[is_flagged].mean(), abs=0.03)
    for calibration_bin in performance.calibration:
        error = abs(calibration_bin.predicted - calibration_bin.observed)
        assert error < 2 / calibration_bin.rows**0.5
    assert suel.Model.from_json(model.to_json()).performance == performance


@pytest.mark.parametrize("suggested", [False, True])
def test_the_interval_covers_the_roc_auc_on_held_out_rows(suggested):
    is_covered = []
    for seed in range(20):
        x, y = simulate_scores(seed, 8000)
        training_data = x[:2000], y[:2000]
        model = (
            fit_with_suggested_labels(*training_data, 100)
            if suggested
            else suel.fit(training_data[0], labels=keep_first_labels(training_data[1], 100))
        )
        low, high = model.performance.roc_auc_interval
        is_covered.append(low <= roc_auc_score(y[2000:], model.score(x[2000:])) <= high)
        assert high - low < 0.3
    assert np.mean(is_covered) >= 0.8


def test_weights_overfitted_to_random_labels_get_a_poor_verdict():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((150, 60)) + rng.standard_normal((150, 1)), rng.integers(2, size=150)
    model = suel.fit(x, labels=y)
    assert model.performance.roc_auc_interval[0] < 0.5
    assert model.build_summary().verdict.grade == "poor"


def test_too_few_positives_withhold_the_performance_and_do_not_lower_the_auc():
    x, y = simulate_scores()
    labels = np.where((y == 0) & (np.arange(len(y)) < 70), 0, np.nan)
    labels[np.flatnonzero(y)[:2]] = 1
    model = suel.fit(x, labels=labels)
    assert model.performance.roc_auc is None and "2 positive" in model.performance.withheld
    assert roc_auc_score(y, model.score(x)) > roc_auc_score(y, suel.fit(x).score(x)) - 0.02
    assert suel.fit(x).performance is None
