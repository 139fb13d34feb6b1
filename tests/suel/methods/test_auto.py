"""Tests of the default method, `auto`."""

import itertools
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import suel
from suel.datasets import make_scores
from suel.methods.auto import blend
from suel.methods.auto.consensus import MISFIT_STD, compute_consensus_weights, fit_consensus
from suel.methods.latent.linkage import compute_average_linkage, cut_dendrogram
from suel.methods.latent.structure import LatentStructure
from support.fitting import make_method_input

GROUPS = np.repeat(np.arange(5), [5, 4, 3, 1, 1])
LOADINGS = np.array([0.9, 0.8, 0.7, 0.85, 0.6, 0.9, 0.7, 0.8, 0.75, 0.95, 0.6, 0.8, 1, 1])
STRENGTHS = np.array([0.3, 0.7, 0.5, 0.6, 0.2])
RELIABILITY = LOADINGS * STRENGTHS[GROUPS]


def make_population_correlation(groups=GROUPS, loadings=LOADINGS, strengths=STRENGTHS):
    """Return the exact (M, M) correlation matrix of a latent-group model."""
    v = loadings * strengths[groups]
    correlation = np.where(groups[:, None] == groups, np.outer(loadings, loadings), np.outer(v, v))
    np.fill_diagonal(correlation, 1)
    return correlation


def make_input(correlation, row_count=5000, **options):
    """Return a `MethodInput` for normal columns with this `correlation`."""
    return make_method_input(correlation, row_count, **options)


def make_independent_scores(v, row_count=3000, seed=0):
    """Return conditionally independent scores with reliabilities `v`, and their labels."""
    rng = np.random.default_rng(seed)
    v = np.array(v)
    y = rng.choice([-1, 1], row_count)
    return y[:, None] * v + rng.standard_normal((row_count, len(v))) * np.sqrt(1 - v**2), y > 0


def make_dependent_scores(seed=0, row_count=3000):
    """Return scores whose errors all correlate, so that no grouping fits, and their labels."""
    rng = np.random.default_rng(seed)
    x, y = make_independent_scores(np.linspace(0.3, 0.7, 10), row_count, seed)
    return x + 0.3 * rng.standard_normal((row_count, 4)) @ rng.uniform(-0.5, 1.5, (4, 10)), y


def to_array(by_name):
    """Return the values of the mapping `by_name` as an array."""
    return np.array(list(by_name.values()))


def normalise_weights(weights):
    """Return `weights` divided by their largest magnitude."""
    return weights / np.abs(weights).max()


def test_inverse_matches_numpy():
    loadings = np.minimum(LOADINGS, 0.99)
    structure, identity = LatentStructure(GROUPS, loadings, STRENGTHS), np.eye(len(GROUPS))
    inverse = structure.apply_inverse_correlation(identity)
    log_determinant = structure.compute_discrepancy(np.linalg.inv(inverse)) - len(GROUPS)
    correlation = make_population_correlation(loadings=loadings)
    assert inverse == pytest.approx(np.linalg.inv(correlation), abs=1e-9)
    assert log_determinant == pytest.approx(np.linalg.slogdet(correlation)[1])


@pytest.mark.parametrize("count", [1, 2, 5, 11, 25])
def test_linkage_matches_scipy(count):
    similarity = np.abs(np.corrcoef(np.random.default_rng(count).standard_normal((25, 12))))
    tree = linkage(1 - similarity[np.triu_indices(25, 1)], "average")
    labels = cut_dendrogram(compute_average_linkage(similarity)[0], count)
    assert adjusted_rand_score(fcluster(tree, count, "maxclust"), labels) == 1


def test_population_correlations_give_the_true_groups_v_and_optimal_weights():
    result = blend.estimate_weights(make_input(make_population_correlation(), row_count=10**6))
    assert adjusted_rand_score(GROUPS, result.groups) == 1
    assert result.reliability == pytest.approx(RELIABILITY, abs=2e-3)
    optimal = np.linalg.solve(make_population_correlation(), RELIABILITY)
    assert normalise_weights(result.weights) == pytest.approx(normalise_weights(optimal), abs=5e-3)


@pytest.mark.parametrize("missing_rate", [0, 0.3])
def test_independent_predictors_give_their_true_reliability(missing_rate):
    v = [0.8, 0.65, 0.5, 0.4, 0.3, -0.5, 0.1]
    x, _ = make_independent_scores(v, row_count=8000)
    x[np.random.default_rng(1).random(x.shape) < missing_rate] = np.nan
    model = suel.fit(x)
    assert to_array(model.reliability) == pytest.approx(v, abs=0.04)
    assert len(set(model.groups.values())) == len(v)


def test_two_groups_are_reported_as_two_and_neither_is_dropped():
    groups = np.repeat([0, 1], [12, 2])
    correlation = make_population_correlation(groups, np.full(14, 0.85), np.array([0.5, 0.4]))
    result = blend.estimate_weights(make_input(correlation))
    assert adjusted_rand_score(groups, result.groups) == 1
    assert 0.1 < result.weights[12:].sum() / result.weights.sum() < 0.5


def test_a_weak_group_is_not_mistaken_for_the_label_on_few_rows():
    for scenario, seed in itertools.product([1, 2], range(40)):
        sample = make_scores(scenario, 400, seed=[scenario, seed, 5])
        weights = to_array(suel.fit(sample.scores).weights)
        optimal = sample.optimal_weights @ sample.reliability
        achieved = (weights @ sample.reliability) ** 2 / (weights @ sample.correlation @ weights)
        assert achieved > 0.5 * optimal


def test_beats_the_average_where_no_grouping_fits():
    gains = []
    for x, y in map(make_dependent_scores, range(5)):
        model = suel.fit(x)
        assert model.diagnostics.model_fits is False
        gains.append(roc_auc_score(y, model.score(x)) - roc_auc_score(y, (x / x.std(0)).sum(1)))
    assert np.mean(gains) > 0


def test_reversed_noise_and_near_copy_columns_cost_little():
    x, y = make_dependent_scores()
    rng = np.random.default_rng(1)
    copies = x[:, [0]] + 0.1 * rng.standard_normal((len(y), 6))
    corrupted = np.c_[x * ([1] * 8 + [-1] * 2), rng.standard_normal((len(y), 4)), copies]
    model = suel.fit(corrupted)
    weights = normalise_weights(to_array(model.weights))
    assert (weights[8:10] < 0).all()
    assert np.abs(weights[10:14]).max() < 0.05
    assert roc_auc_score(y, model.score(corrupted)) > roc_auc_score(y, suel.fit(x).score(x)) - 0.01


def test_a_reversed_column_is_detected_among_highly_correlated_predictors():
    x, _ = make_dependent_scores()
    x = (x.mean(1, keepdims=True) + 0.25 * x) * ([1] * 7 + [-1] * 3)
    assert np.sign(to_array(suel.fit(x).reliability)).tolist() == [1] * 7 + [-1] * 3


def test_a_weak_group_that_barely_agrees_with_the_rest_is_not_reversed():
    groups = np.repeat(np.arange(4), 3)
    correlation = make_population_correlation(
        groups, np.full(12, 0.85), np.array([0.7, 0.6, 0.6, 0])
    )
    correlation[9:, :3] = correlation[:3, 9:] = -0.08
    correlation[9:, 3:6] = correlation[3:6, 9:] = 0.05
    assert (blend.estimate_weights(make_input(correlation)).weights[9:] > 0).all()


@pytest.mark.parametrize(
    "table", [make_dependent_scores()[0], make_independent_scores(np.linspace(0.3, 0.7, 10))[0]]
)
def test_one_declared_direction_overrules_the_majority(table):
    frame = pl.DataFrame(table, schema=list("abcdefghij"))
    assert (to_array(suel.fit(frame, directions={"j": -1}).weights) < 0).all()


def test_no_weight_opposes_a_declared_direction():
    frame = pl.DataFrame(
        make_independent_scores([0.7, 0.6, 0.5, 0.6, 0.7, -0.5])[0], schema=list("abcdef")
    )
    assert suel.fit(frame, directions=dict.fromkeys("abcdef", 1)).weights["f"] >= 0


def test_fixed_groups_are_kept_and_change_the_weights():
    frame = pl.DataFrame(make_dependent_scores()[0], schema=list("abcdefghij"))
    fixed = dict(zip(frame.columns, [1, 2, 3, 4, 5, 5, 5, 5, 5, 5], strict=True))
    unconstrained, model = suel.fit(frame), suel.fit(frame, groups=fixed)
    assert model.groups == fixed
    assert normalise_weights(to_array(model.weights)) != pytest.approx(
        normalise_weights(to_array(unconstrained.weights))
    )
    assert len(set(suel.fit(frame, groups=3).groups.values())) == 3


def test_redundant_predictors_get_less_than_proportional_weight():
    sources = np.repeat([0, 1, 2], [9, 1, 1])
    method_input = make_input(
        make_population_correlation(sources, np.full(11, 0.8), np.full(3, 0.6)), sources=sources
    )
    weights = compute_consensus_weights(method_input, fit_consensus(method_input)(MISFIT_STD))
    assert 4 < weights[:9].sum() / weights[9] < 8


def test_a_binary_vote_gets_no_extra_weight_for_its_shape():
    x, _ = make_independent_scores([0.6] * 8)
    x[:, :2] = x[:, :2] > 0
    weights = to_array(suel.fit(x[:, :4]).weights)
    assert weights[:2].max() < 1.3 * weights[2:].min()


def test_a_chance_pass_of_the_fit_test_loses_little_to_the_average():
    """Two of the five predictors share an error, which the latent model mistakes for the label."""
    losses = []
    for seed in range(20):
        x, y = make_independent_scores([0.2, 0.2, 0.45, 0.4, 0.4], row_count=4000, seed=seed)
        x[:, :2] += 2 * x[:, [0]] + 0.8 * x[:, [2]]
        model = suel.fit(x[:150])
        losses.append(roc_auc_score(y, (x / x.std(0)).sum(1)) - roc_auc_score(y, model.score(x)))
    assert np.mean(losses) < 0.02


def iter_tables_with_ties():
    """Yield (table, sources) with ties that a column name or position could break."""
    x, _ = make_independent_scores([0.7, 0.6, 0.5, 0.6, 0.4, 0.3], row_count=500)
    yield np.c_[x[:, :3], -x[:, 0]], None
    yield np.c_[x[:, :4] * [1, 1, -1, -1], -x[:, 0]], None
    yield np.c_[x[:, :3], -x[:, :3]], None
    yield np.c_[x[:, 0], -x[:, 0], x[:, 1]], None
    yield np.c_[x[:, :2], -x[:, 2:4]] > 0, None
    yield np.c_[make_dependent_scores()[0][:, :6], make_dependent_scores()[0][:, 0]], "aabbccb"
    yield make_scores(3, 200, seed=1).scores[:, -5:], None


@pytest.mark.parametrize(("table", "sources"), list(iter_tables_with_ties()))
def test_neither_the_order_nor_the_names_of_columns_matter(table, sources):
    def fit_in_order(order):
        """Fit the columns in `order`; return their estimates in the original order."""
        named_sources = sources and {f"x{index}": sources[j] for index, j in enumerate(order)}
        model = suel.fit(table[:, order], sources=named_sources)
        estimates = model.weights, model.reliability, model.diagnostics.reliability_interval
        return np.column_stack([to_array(by_name) for by_name in estimates])[np.argsort(order)]

    rng = np.random.default_rng(0)
    count = table.shape[1]
    expected = fit_in_order(np.arange(count))
    for _ in range(8):
        assert fit_in_order(rng.permutation(count)) == pytest.approx(expected, abs=1e-7)


def test_one_source_for_all_is_the_same_as_none():
    frame = pl.DataFrame(make_dependent_scores()[0], schema=list("abcdefghij"))
    model = suel.fit(frame, sources=dict.fromkeys(frame.columns, "lab"))
    assert model.weights == pytest.approx(suel.fit(frame).weights)


@pytest.mark.parametrize(("seed", "model_fits"), list(itertools.product(range(5), [True, False])))
def test_the_result_is_stable_under_rounding_and_column_order(seed, model_fits):
    rng = np.random.default_rng(seed)
    x = (
        rng.multivariate_normal(0 * RELIABILITY, make_population_correlation(), 1000)
        if model_fits
        else make_dependent_scores(seed)[0]
    )
    correlation, order = np.corrcoef(x.T), rng.permutation(x.shape[1])
    noise = np.triu(rng.uniform(-1e-5, 1e-5, correlation.shape), 1)
    first = blend.estimate_weights(make_input(correlation, len(x)))
    second = blend.estimate_weights(
        make_input((correlation + noise + noise.T)[np.ix_(order, order)], len(x))
    )
    assert adjusted_rand_score(first.groups[order], second.groups) == 1
    assert normalise_weights(second.weights) == pytest.approx(
        normalise_weights(first.weights)[order], abs=1e-3
    )


@pytest.mark.parametrize("between_correlation", [-0.03, -0.01, 0.0, 0.02])
def test_two_nearly_uncorrelated_groups_get_stable_positive_weights(between_correlation):
    correlation = make_population_correlation(
        np.repeat([0, 1], [12, 2]), np.full(14, 0.8), np.zeros(2)
    )
    correlation[:12, 12:] = correlation[12:, :12] = between_correlation
    perturbation = np.triu(np.random.default_rng(0).uniform(-3e-6, 3e-6, correlation.shape), 1)
    first, second = (
        blend.estimate_weights(make_input(x, 400)).weights
        for x in (correlation, correlation + perturbation + perturbation.T)
    )
    assert second == pytest.approx(first, abs=1e-4)
    assert (first > 0).all()


def test_sparse_crowd_votes_beat_the_majority():
    rng = np.random.default_rng(0)
    y = rng.random(1500) < 0.5
    accuracy = rng.choice([0.5, 0.7, 0.9], 40)
    votes = np.where(rng.random((1500, 40)) < accuracy, y[:, None], ~y[:, None]) * 2.0 - 1
    votes[rng.random(votes.shape) < 0.85] = np.nan
    scores = np.nan_to_num(suel.fit(votes).score(votes))
    assert roc_auc_score(y, scores) > roc_auc_score(y, np.nansum(votes, 1)) + 0.02


@pytest.mark.parametrize(("row_count", "column_count"), [(12, 3), (12, 40), (40, 4), (200, 6)])
@pytest.mark.parametrize("votes", [True, False])
def test_tiny_tables_of_noise_give_a_finite_model(row_count, column_count, votes):
    for seed in range(5):
        x = np.random.default_rng(seed).standard_normal((row_count, column_count))
        model = suel.fit(np.sign(x) if votes else x, prevalence=0.3)
        assert suel.Model.from_json(model.to_json()).weights == model.weights


def test_a_default_fit_imports_no_scipy():
    script = (
        "import sys, numpy as np, suel; suel.fit(np.random.default_rng(0).normal(size=(99, 5)));"
        "sys.exit('scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
