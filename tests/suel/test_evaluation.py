"""Ranking metrics and `evaluate`, against scikit-learn."""

from typing import get_args

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import suel
from suel.constants import Method
from suel.datasets import make_scores
from suel.evaluation import evaluate
from suel.statistics.ranking_metrics import compute_ranking_metrics


@pytest.mark.parametrize("decimals", [0, 1, 9])
@pytest.mark.parametrize("seed", range(3))
def test_aucs_match_scikit_learn(decimals, seed):
    rng = np.random.default_rng(seed)
    y = rng.random(777) < 0.2
    x = (y + rng.standard_normal(777)).round(decimals)
    metrics = compute_ranking_metrics(x, y)
    assert metrics.roc_auc == pytest.approx(roc_auc_score(y, x))
    assert metrics.prc_auc == pytest.approx(average_precision_score(y, x))
    assert np.trapezoid(*metrics.roc.T[::-1]) == pytest.approx(metrics.roc_auc, abs=0.005)
    assert sum(metrics.decile_positives) == pytest.approx(y.sum())


def test_deciles_match_counting_and_ties_are_no_better_than_chance():
    y = np.arange(100) >= 85
    assert compute_ranking_metrics(np.arange(100.0), y).decile_positives == (10, 5, *[0] * 8)
    assert compute_ranking_metrics(np.zeros(100), y).enrichment == pytest.approx([1] * 10)


def test_every_method_matches_its_own_fit_on_the_labelled_rows():
    sample = make_scores(1, 600)
    scores = sample.scores * [1, 1, -1, 1, 1, 1, 1, 1]
    is_labelled = np.arange(600) % 3 > 0
    result = evaluate(scores, np.where(is_labelled, sample.labels, np.nan))
    y = sample.labels[is_labelled]
    assert (result.row_count, result.positive_count) == (400, y.sum())
    for method in get_args(Method):
        expected = roc_auc_score(y, suel.fit(scores, method).score(scores)[is_labelled])
        assert result.methods[method].roc_auc == pytest.approx(expected)
    predictor_aucs = [roc_auc_score(y, x[is_labelled]) for x in sample.scores.T]
    assert result.best_predictor == f"x{np.argmax(predictor_aucs)}"
    assert result.predictors["x2"].roc_auc == pytest.approx(predictor_aucs[2])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1] * 400, "all 400 labels are 1"),
        ([np.nan] * 400, "no row has a label"),
        ([0, 1], "2 labels for 400 rows"),
        ([0, 2] * 200, "holds '2'"),
        (["yes", "maybe"] * 200, "not a label"),
        ({"nobody": 1}, "nobody"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(suel.InputError, match=message):
        evaluate(make_scores(1).scores, labels)
