"""The binary model: fitting, scoring, saving and memory use."""

import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from typing import get_args

import numpy as np
import polars as pl
import pytest

import suel
from suel.api import compute_transform_and_moments
from suel.binary.fitting import fit_moments
from suel.constants import Method
from suel.datasets import make_scores
from suel.methods.options import FitOptions
from suel.methods.preparation import prepare_method_input
from suel.statistics.moments import Moments
from suel.tables.table import Table
from suel.transforms.one_pass import fit_in_one_pass
from support.fitting import fit_transform

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = make_scores(2, 1500).scores[:, ::3]
NAMES = tuple(f"x{j}" for j in range(X.shape[1]))
MOMENT_METHODS = [method for method in get_args(Method) if method != "spectral"]


def add_missing_values(x, missing_fraction, seed=0):
    """Return a copy of `x` with a random `missing_fraction` of its values set to NaN."""
    return np.where(np.random.default_rng(seed).random(x.shape) < missing_fraction, np.nan, x)


def compute_moments(x):
    """Return the Moments of the standardised columns of `x`."""
    table = Table.from_array([f"x{j}" for j in range(x.shape[1])], x)
    return compute_transform_and_moments(table, "standard")[1]


@pytest.fixture(scope="module")
def model():
    """Return a model of X, fitted by matrix factorisation."""
    return suel.fit(X, "mf")


def test_correlation_matches_numpy(model):
    np.testing.assert_allclose(model.correlation, np.corrcoef(X.T), atol=1e-12)


def test_correlation_with_missing_values_uses_pairwise_complete_rows():
    x = add_missing_values(X, 0.5)
    z = (x - np.nanmean(x, 0)) / np.nanstd(x, 0)
    expected = np.nanmean(z[:, :, None] * z[:, None], 0)
    np.testing.assert_allclose(compute_moments(x).compute_correlation(), expected, atol=1e-12)


def test_one_pass_matches_standardising_first():
    table = Table.from_array(NAMES, np.tile(np.exp(X / 4) * np.geomspace(1e-9, 1e9, 9), (200, 1)))
    transform, actual = fit_in_one_pass(table)
    z = fit_transform(table).standardise_block(next(table.batches()))
    np.testing.assert_allclose(transform.standardise_block(next(table.batches())), z, atol=1e-9)
    expected = Moments.from_array(NAMES, z)
    for field in ("row_count", "counts", "products", "higher_power_sums"):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), rtol=1e-8)


@pytest.mark.parametrize("last_value", [np.nan, np.inf, 1e300, 400])
def test_one_pass_fit_declines_a_missing_or_extreme_value_in_the_last_row(last_value):
    x = np.tile(X, (100, 1))
    x[-1, 0] = last_value
    assert fit_in_one_pass(Table.from_array(NAMES, x)) is None


def test_partial_scores_sum_to_the_score(model):
    x = add_missing_values(X, 0.3)
    x[0, 0], x[1, 1], x[2] = np.inf, -1e300, np.nan
    z = model.transform.standardise_block(x)
    total = model.compute_partial_scores(NAMES[:4], z[:, :4])
    total += model.compute_partial_scores(NAMES[4:], z[:, 4:])
    np.testing.assert_allclose(model.score(x), np.where(np.isnan(x).all(1), np.nan, total))


@pytest.mark.parametrize("method", get_args(Method))
@pytest.mark.parametrize("missing_fraction", [0, 0.4])
def test_scores_have_about_unit_variance(method, missing_fraction):
    x = add_missing_values(X, missing_fraction)
    assert np.nanstd(suel.fit(x, method).score(x)) == pytest.approx(1, abs=0.03)


def test_columns_are_selected_by_name(model):
    frame = pl.DataFrame(X, NAMES)
    reordered = frame.select(*NAMES[::-1], extra=pl.col("x0") * 2)
    np.testing.assert_array_equal(model.score(reordered), model.score(X))
    np.testing.assert_array_equal(
        model.score(Table.from_array(NAMES[::-1], X[:, ::-1])), model.score(X)
    )
    for incomplete_table in (frame.drop("x3"), Table.from_array(NAMES[:3], X[:, :3])):
        with pytest.raises(suel.InputError, match=r"lacks.*'x3'"):
            model.score(incomplete_table)


def test_scoring_requires_a_transform_for_every_predictor(model):
    with pytest.raises(suel.InputError, match="suel join --model"):
        replace(model, transform=model.transform.select_columns(NAMES[:3])).score(X)


def test_ranking_sorts_by_absolute_reliability():
    x = X * np.where(np.arange(9) == 6, -1, 1)
    rows = suel.fit(x, sources={"x6": "north"}).ranking()
    assert [row.rank for row in rows] == list(range(1, 10))
    assert (np.diff([row.reliability for row in rows]) <= 0).all()
    assert [
        (repaired.predictor, repaired.source) for repaired in rows if repaired.direction < 0
    ] == [("x6", "north")]


@pytest.mark.parametrize("method", get_args(Method))
def test_declared_directions_determine_the_sign(method):
    weights = suel.fit(X, method, directions=dict.fromkeys(NAMES, -1)).weights.values()
    assert min(weights) < 0 >= max(weights)


@pytest.mark.parametrize("method", MOMENT_METHODS)
def test_fixed_groups_are_kept(method):
    groups = dict(zip(NAMES[:-1], "aaabbccc", strict=True))
    assert [*suel.fit(X, method, groups=groups).groups.values()] == [1, 1, 1, 2, 2, 3, 3, 3, 4]


def test_labels_by_id_match_labels_by_position():
    y = np.where(np.arange(len(X)) < 40, make_scores(2, 1500).labels, np.nan)
    frame = pl.DataFrame(X, NAMES).with_columns(id=pl.format("g{}", pl.int_range(len(X))))
    by_id = suel.fit(frame, labels={f"g{i}": y[i] for i in range(40)})
    assert by_id.weights == pytest.approx(suel.fit(X, labels=2 * y - 1).weights)


@pytest.mark.parametrize("method", MOMENT_METHODS)
def test_fit_is_invariant_to_rounding_noise_and_scaling_of_the_moments(method):
    moments = compute_moments(np.c_[X, X[:, 2], -X[:, 2]])
    noise = np.random.default_rng(0).normal(0, 1e-7, moments.products.shape)
    products = moments.products + moments.row_count * (noise + noise.T)
    scaled = replace(
        moments,
        products=0.64 * products,
        higher_power_sums=moments.higher_power_sums * [[0.8**3], [0.8**4]],
    )
    actual, expected = (fit_moments(m, FitOptions(method=method)) for m in (scaled, moments))
    assert actual.groups == expected.groups
    assert actual.weights == pytest.approx(expected.weights, abs=1e-4)
    assert actual.weights["x2"] == actual.weights["x9"] == -actual.weights["x10"]
    assert actual.transform is None


@pytest.mark.parametrize("seed", range(3))
def test_correlation_with_sparse_and_suppressed_cells_is_positive_semidefinite(seed):
    moments = compute_moments(add_missing_values(make_scores(2, seed=seed).scores, 0.8, seed))
    is_released = np.add.outer(np.arange(27), np.arange(27)) % 10 != 3
    moments = replace(
        moments, counts=moments.counts * is_released, products=moments.products * is_released
    )
    repaired = prepare_method_input(moments, FitOptions())[0].correlation
    assert np.linalg.eigvalsh(moments.compute_correlation())[0] < -0.1
    assert np.linalg.eigvalsh(repaired)[0] > -1e-9
    np.testing.assert_allclose(np.diag(repaired), 1)


@pytest.mark.parametrize("seed", range(25))
def test_any_small_table_gives_a_finite_model_or_an_input_error(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.choice([2, 9, 12, 40, 300]), rng.integers(3, 9)
    x = rng.standard_normal((row_count, column_count)) + rng.choice([0, 1, 30]) * rng.normal(
        size=(row_count, 1)
    )
    distortions = (np.sign, np.exp, np.round, np.negative, lambda _: x[:, :2].mean(1))
    x = np.column_stack([distortions[rng.integers(5)](column) for column in x.T])
    x = add_missing_values(x, rng.choice([0, 0.2, 0.7]), seed)
    for method in get_args(Method):
        try:
            model = suel.Model.from_json(suel.fit(x, method).to_json())
        except suel.InputError as error:
            assert "at least three" in str(error)
        else:
            assert np.isfinite(model.score(x)[~np.isnan(x).all(1)]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "no method 'best'"),
        ({"clustering": "kmeans"}, "no clustering"),
        ({"directions": {"y": 1}}, "'y', which is not a predictor"),
        ({"directions": {"x0": 0}}, "direction of x0"),
        ({"sources": ["a"]}, "mapping"),
        ({"groups": 0}, "from 1 to 9"),
        ({"groups": 10}, "from 1 to 9"),
        ({"prevalence": 1}, "between 0 and 1"),
        ({"delta": 0}, "between 0 and 1"),
    ],
)
def test_invalid_options_raise_a_specific_error(options, message):
    with pytest.raises(suel.InputError, match=message):
        suel.fit(X, **options)


def test_save_and_load_round_trip(model, tmp_path):
    model.save(tmp_path / "model.json")
    assert suel.load(tmp_path / "model.json").to_json() == model.to_json()


def test_every_damaged_field_is_an_input_error(model):
    fields = json.loads(model.to_json())
    documents = ["", "[]", "{}", b"\xff\xfe\x00", model.to_json()[:-9], "[" * 100_000]
    for key in fields:
        documents += [
            json.dumps(fields | {key: invalid_value})
            for invalid_value in (1.5, [[None]], float("nan"))
        ]
        if key not in ("ranges", "origin"):  # Release 0.1.0 wrote neither key.
            documents.append(json.dumps({k: value for k, value in fields.items() if k != key}))
    for column in (7, {"curve": "cubic"}, {"curve": "rank"}, {"curve": "linear", "scale": 0}):
        documents.append(json.dumps(fields | {"transform": {"x0": column}}))
    for document in documents:
        with pytest.raises(suel.InputError, match="damaged"):
            suel.Model.from_json(document)


def test_a_newer_format_or_missing_file_raises_a_specific_error(tmp_path):
    with pytest.raises(suel.InputError, match="Upgrade"):
        suel.Model.from_json('{"format": 99}')
    with pytest.raises(suel.InputError, match="Cannot read"):
        suel.load(tmp_path / "absent.json")


def test_a_stream_matches_the_array_in_bounded_memory():
    block = add_missing_values(X, 0.1)
    stream = Table(NAMES, lambda: (block.copy() for _ in range(400)))
    expected = suel.fit(np.tile(block, (400, 1)), "mf")
    tracemalloc.start()
    actual = suel.fit(stream, "mf")
    row_count = sum(map(len, actual.score_batches(stream)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == actual.rows == 400 * len(block)
    assert actual.weights == pytest.approx(expected.weights, abs=1e-9)
    assert peak < 100 * block.nbytes


@pytest.mark.parametrize("classes", [(), (0, 1, 2)])
def test_peak_memory_per_row_is_bounded_for_suggestions_and_labels(classes):
    rng = np.random.default_rng(0)
    true_classes = rng.integers(0, len(classes) or 2, 20_000)
    block = np.where(
        rng.random((20_000, 5)) < 0.6, true_classes[:, None], rng.integers(0, 2, (20_000, 5))
    )
    block = np.eye(3)[block].reshape(20_000, -1) if classes else block + rng.random(block.shape)
    names = [f"p{j}:{c}" if classes else f"p{j}" for j in range(5) for c in classes or [0]]

    def measure_peak_memory(block_count):
        """Return the peak bytes after a fit and suggestions, and then after a labelled fit."""
        stream = Table(tuple(names), lambda: (block for _ in range(block_count)), classes=classes)
        tracemalloc.start()
        row_indices = suel.fit(stream).suggest(stream, 40)
        unlabelled_peak = tracemalloc.get_traced_memory()[1]
        model = suel.fit(
            stream, labels={int(row): int(true_classes[row % 20_000]) for row in row_indices}
        )
        assert model.performance.labels == 40 and not {*row_indices} & {*model.suggest(stream, 40)}
        labelled_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([unlabelled_peak, labelled_peak])

    measure_peak_memory(1)
    assert ((measure_peak_memory(60) - measure_peak_memory(10)) / (50 * 20_000) < [4, 14]).all()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("levels", [None, (0, 1), (0.07, 0.93)])
def test_a_large_array_is_summed_within_tolerance(monkeypatch, order, levels):
    monkeypatch.setattr("suel.transforms.one_pass.MIN_FLOAT32_CELLS", 1000)
    x = suel.datasets.make_scores(rows=20_000, seed=2).scores
    x = np.array(np.where(x > 0.5, *levels) if levels else 7 * x + 100, float, order=order)
    model = suel.fit(x)
    np.testing.assert_allclose(model.correlation, np.corrcoef(x.T), atol=1e-12 if levels else 1e-6)
    np.testing.assert_allclose(
        model.transform.standardise_block(x), (x - x.mean(0)) / x.std(0), atol=1e-9
    )


def test_fitting_an_array_imports_no_heavy_library():
    script = (
        "import sys, suel; x = suel.datasets.make_scores().scores; suel.fit(x).score(x);"
        "assert not {'scipy', 'polars', 'sklearn', 'pandas', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
