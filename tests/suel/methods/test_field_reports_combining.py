"""Regression tests for defects reported against similar tools, each named for its report."""

import subprocess
import sys
import tracemalloc
from typing import get_args

import numpy as np
import polars as pl
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

import suel
from suel.constants import Method
from suel.datasets import make_scores, make_votes

parametrize_methods = pytest.mark.parametrize("method", get_args(Method))


def make_independent_scores(effect_sizes, row_count=2000, seed=0):
    """Return independent normal scores whose class means differ by `effect_sizes`, and labels."""
    rng = np.random.default_rng(seed)
    y = rng.random(row_count) < 0.4
    return np.outer(y, effect_sizes) + rng.standard_normal((row_count, len(effect_sizes))), y


def fit_and_score(table, method):
    """Fit `method` to `table`, and return the scores of the same rows."""
    return suel.fit(table, method).score(table)


@parametrize_methods
@pytest.mark.parametrize("imbalance", [-0.8, 0.8])
def test_snorkel_1591_a_unanimous_yes_ranks_highest(method, imbalance):
    votes = make_votes(3, 3000, imbalance=imbalance, sensitivity=0.8, specificity=0.8).votes
    scores, is_unanimous = fit_and_score(votes, method), (votes > 0).all(1)
    assert scores[is_unanimous].min() > scores[~is_unanimous].max()


@pytest.mark.parametrize("method", ["auto", "mf", "cqo", "eigen"])
@pytest.mark.parametrize("seed", range(3))
def test_snorkel_1713_equal_columns_are_no_worse_than_their_average(method, seed):
    x, y = make_independent_scores([1] * 5, seed=seed)
    assert roc_auc_score(y, fit_and_score(x, method)) > roc_auc_score(y, x.mean(1)) - 0.005


@parametrize_methods
def test_snorkel_1596_copies_change_no_score_and_are_reported(method):
    x, _ = make_independent_scores([2, 1.6, 1.3, 1, 0.4])
    copied = x[:, [0, 1, 2, 3, 4, 4, 4, 4]]
    model = suel.fit(copied, method)
    np.testing.assert_allclose(model.score(copied), fit_and_score(x, method), atol=1e-9)
    assert len({model.groups[f"x{j}"] for j in range(4, 8)}) == 1
    assert any("'x4', 'x5', 'x6', 'x7' are copies" in warning for warning in model.warnings)


@pytest.mark.parametrize("column_count", [1, 2])
def test_snorkel_1426_too_few_columns_are_a_clear_error(column_count):
    with pytest.raises(suel.InputError, match="at least three predictors"):
        suel.fit(make_independent_scores([1] * column_count)[0])


@parametrize_methods
@pytest.mark.parametrize("row_count", [300, 3000])
def test_snorkel_1422_sparse_votes_move_the_score_and_are_flagged(method, row_count):
    votes = make_votes(3, row_count, sensitivity=0.85, specificity=0.85, abstention=0.9).votes
    model = suel.fit(votes, method)
    single_votes = np.where(np.eye(3), 1.0, np.nan)
    assert (model.score(single_votes) > model.score(-single_votes)).all()
    assert any("overlap" in warning for warning in model.warnings)


@parametrize_methods
def test_snorkel_1433_one_sided_votes_carry_signal(method):
    sample = make_votes(5, 3000, imbalance=-0.4, sensitivity=0.6, specificity=0.9)
    scores = fit_and_score(np.where(sample.votes > 0, 1, np.nan), method)
    assert roc_auc_score(sample.labels, scores) > 0.93


@parametrize_methods
@pytest.mark.parametrize("seed", range(2))
def test_snorkel_948_the_order_of_rows_and_columns_does_not_matter(method, seed):
    rng = np.random.default_rng(seed)
    x = make_scores(2, seed=seed).scores[:, ::2]
    frame = pl.DataFrame(np.where(rng.random(x.shape) < 0.1, np.nan, x))
    shuffled = frame[rng.permutation(len(x))].select(rng.permutation(frame.columns).tolist())
    model, shuffled_model = suel.fit(frame, method), suel.fit(shuffled, method)
    assert shuffled_model.groups == model.groups
    np.testing.assert_allclose(shuffled_model.score(frame), model.score(frame), atol=1e-8)


def test_snorkel_1460_a_new_process_gives_the_same_scores(tmp_path):
    x, _ = make_independent_scores([2, 1.5, 1, 1])
    x[0, 0], x[::9, 1] = 1e30, np.nan
    model = suel.fit(x)
    model.save(tmp_path / "model.json")
    np.save(tmp_path / "x.npy", x)
    script = (
        "import suel, numpy as np; np.save('s', suel.load('model.json').score(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "s.npy"), model.score(x))


def test_snorkel_1656_memory_grows_as_nm_plus_m_squared():
    x, y = make_independent_scores(np.linspace(0, 0.5, 1200))
    tracemalloc.start()
    scores = fit_and_score(x, "auto")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 * 8 * (2000 * 1200 + 1200**2)
    assert roc_auc_score(y, scores) > 0.99


@pytest.mark.parametrize("method", ["auto", "mf", "cqo", "eigen", "spectral"])
def test_snorkel_1600_a_probability_a_p_value_and_a_vote_are_accepted(method):
    x, y = make_independent_scores([1.5] * 3)
    table = pl.DataFrame(
        {"chance": special.expit(x[:, 0]), "p": stats.norm.sf(x[:, 1]), "vote": x[:, 2] > 0.7}
    )
    model = suel.fit(table, method)
    assert np.sign([*model.weights.values()]).tolist() == [1, -1, 1]
    assert roc_auc_score(y, model.score(table)) > 0.92


@parametrize_methods
@pytest.mark.parametrize("signs", [(1, -1, 1), (-1, 1, 1)])
def test_flyingsquid_8_negated_copies_give_finite_scores_that_follow_the_majority(method, signs):
    column = make_independent_scores([1])[0]
    assert np.corrcoef(fit_and_score(column * signs, method), column[:, 0])[0, 1] == pytest.approx(
        1
    )


@pytest.mark.parametrize("method", ["auto", "mf", "cqo"])
def test_flyingsquid_9_three_of_four_in_one_group_is_not_identifiable(method):
    x, _ = make_independent_scores([1.5, 1.5])
    x = x[:, [0, 0, 0, 1]] + 0.5 * np.random.default_rng(1).standard_normal((len(x), 4))
    assert any("not identifiable" in warning for warning in suel.fit(x, method).warnings)


@parametrize_methods
def test_cleanlab_1156_empty_and_constant_columns_get_no_weight_and_are_named(method):
    x, _ = make_independent_scores([2, 1.5, 1])
    padded = np.c_[x, np.full(len(x), np.nan), np.full(len(x), 0.1)]
    model = suel.fit(padded, method)
    assert model.weights["x3"] == model.weights["x4"] == 0
    assert all(f"Weight 0 for '{name}'" in " ".join(model.warnings) for name in ("x3", "x4"))
    np.testing.assert_allclose(model.score(padded), fit_and_score(x, method), atol=1e-9)


@pytest.mark.parametrize("transform", ["standard", "rank", "yeo-johnson"])
def test_pyod_426_a_row_scores_the_same_alone_and_in_a_batch(transform):
    x, _ = make_independent_scores(np.linspace(0.5, 2, 19))
    model = suel.fit(x, transform=transform)
    x[3, 0], x[5, 1], x[7] = np.inf, np.nan, np.nan
    row_scores = [model.score(x[[row]])[0] for row in range(40)]
    np.testing.assert_array_equal(row_scores, model.score(np.asfortranarray(x))[:40])
