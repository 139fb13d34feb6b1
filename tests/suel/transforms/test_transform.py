"""Tests of the per-column transforms, on ordinary and on numerically extreme columns."""

import json

import numpy as np
import pytest
from pydantic import TypeAdapter
from scipy import stats

from suel.errors import InputError
from suel.statistics.queries import QueryExecutor, run_sync
from suel.tables.table import Table
from suel.transforms.curves import ColumnTransform
from suel.transforms.transform import Transform, fit_and_standardise
from support.fitting import fit_transform

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

KINDS = ["standard", "rank", "box-cox", "yeo-johnson"]


def standardise_column(x, kind="standard"):
    """Fit a transform of `kind` to the single column `x`, and return its z."""
    block = np.asarray(x, dtype=float)[:, None]
    return fit_transform(Table.from_array(["x"], block), kind).standardise_block(block)[:, 0]


def draw_normal(row_count=2000, seed=0):
    """Return `row_count` seeded standard normal values."""
    return np.random.default_rng(seed).standard_normal(row_count)


def make_edge_case_columns(seed, row_count=600):
    """Return columns by name with extreme scales, outliers, missing values or no variance."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(row_count)

    def replace_first(column, *values):
        """Return `column` with its first entries replaced by `values`."""
        return np.r_[values, column[len(values) :]]

    return {
        "plain": x,
        "missing": np.where(rng.random(row_count) < 0.4, np.nan, x),
        "tiny": x * 1e-200,
        "huge": x * 1e200,
        "offset": 1e9 + x,
        "outlier": replace_first(x, 1e30),
        "infinite": replace_first(x, np.inf, -np.inf),
        "offset and outlier": replace_first(1e9 + x, 1e30),
        "offset and sentinel": replace_first(1e9 + x, 0),
        "bayes": 10 ** np.minimum(60 * np.abs(x) ** 2 * (x > 0) + x, 300),
        "mostly zero": np.where(x > 2, np.exp(5 * x), 0),
        "rare vote": replace_first(-np.ones(row_count), 1, 1),
        "rare grades": replace_first(np.full(row_count, 0.3), 0.7, 9, 1e8),
        "one-sided vote": np.where(x > 1, 1.0, np.nan),
        "constant": np.full(row_count, 0.1),
        "tiny constant": np.full(row_count, 1e-250),
        "all infinite": np.full(row_count, np.inf),
        "zero": np.zeros(row_count),
        "empty": np.full(row_count, np.nan),
    }


def make_edge_case_table(seed, kind):
    """Return the names and (N, M) values of the edge-case columns that `kind` accepts."""
    columns = make_edge_case_columns(seed)
    if kind == "box-cox":
        columns = {name: x for name, x in columns.items() if not (x <= 0).any()}
    return tuple(columns), np.column_stack(list(columns.values()))


def record_query_totals(names, values, kind):
    """Fit a transform of `kind`, and return the total of each query that it ran."""
    totals = []

    class RecordingExecutor(QueryExecutor):
        async def execute_queries(self, queries):
            """Record the total of the one query, and check that 0 rows give the same shape."""
            (query,) = queries
            result = await super().execute_queries(queries)
            empty = await QueryExecutor(Table.from_array(names, values[:0])).execute_queries(
                queries
            )
            assert empty[query].shape == result[query].shape
            totals.append(result[query])
            return result

    run_sync(fit_and_standardise(RecordingExecutor(Table.from_array(names, values)), kind))
    return totals


@pytest.mark.parametrize(
    ("centre", "scale"),
    [(0, 1), (0, 1e-9), (0, 1e-200), (0, 1e300), (1e9, 1e6), (1e9, 1), (-1e-200, 1e-205)],
)
def test_any_location_and_scale_matches_scipy_zscore(centre, scale):
    x = draw_normal()
    np.testing.assert_allclose(standardise_column(centre + scale * x), stats.zscore(x), atol=1e-6)


def test_long_tails_that_no_row_dominates_match_scipy_zscore():
    x = np.exp(draw_normal(20_000))
    np.testing.assert_allclose(standardise_column(x), stats.zscore(x), atol=1e-9)


@pytest.mark.parametrize("row_count", [30, 400, 20_000])
@pytest.mark.parametrize("outlier", [1e4, -1e30, 1e300, np.inf, -np.inf])
@pytest.mark.parametrize(("centre", "scale"), [(0, 1), (100, 1), (1e9, 1), (0, 1e-200)])
def test_one_outlier_does_not_dominate_the_variance(row_count, outlier, centre, scale):
    x = draw_normal(row_count)
    z = standardise_column(np.r_[centre + outlier, centre + scale * x[1:]])
    assert z[0] ** 2 < (0.4 if row_count < 100 else 0.2) * (z**2).sum()
    assert np.corrcoef(z[1:], x[1:])[0, 1] > 0.97
    assert z[0] == (z.max() if outlier > 0 else z.min())


@pytest.mark.parametrize("max_log_factor", [30, 300])
def test_bayes_factors_keep_their_order_and_most_of_their_signal(max_log_factor):
    x = draw_normal()
    log_factor = np.where(x > 1, (x - 1) / (x.max() - 1) * max_log_factor + 1, x)
    z = standardise_column(10**log_factor)
    assert np.corrcoef(z, x)[0, 1] > 0.6
    assert (np.diff(z[np.argsort(x)]) >= 0).all()
    assert len(np.unique(z[x > 1])) == (x > 1).sum()


@pytest.mark.parametrize(("vote", "sign"), [(1, 1), (0.3, 1), (1e-200, 1), (0, -1), (-1, -1)])
def test_a_one_sided_vote_is_the_zscore_of_its_presence(vote, sign):
    is_present = draw_normal() > 0.5
    np.testing.assert_allclose(
        standardise_column(np.where(is_present, vote, np.nan)), sign * stats.zscore(is_present)
    )


@pytest.mark.parametrize("value", [0, 0.1, 1e9 + 0.1, 1e-250, 1e250, np.inf])
def test_a_constant_is_zero_and_nan_stays_missing(value):
    np.testing.assert_array_equal(standardise_column([np.nan] + [value] * 99), [np.nan] + [0] * 99)


def test_log_odds_of_hard_votes_are_the_votes():
    np.testing.assert_allclose(standardise_column([np.inf, -np.inf] * 8), [1, -1] * 8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_chunking_and_row_order_do_not_matter(kind, seed):
    names, values = make_edge_case_table(seed, kind)
    rng = np.random.default_rng(seed)
    chunks = np.split(rng.permutation(values), np.sort(rng.integers(0, len(values), 9)))
    unchunked = fit_transform(Table.from_array(names, values), kind).standardise_block(values)
    chunked = fit_transform(Table(names, lambda: iter(chunks)), kind).standardise_block(values)
    for name, a, b in zip(names, unchunked.T, chunked.T, strict=True):
        tolerance = 1e-9 if kind in ("standard", "rank") else 1e-5
        np.testing.assert_allclose(a, b, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_z_is_standardised_finite_and_in_the_order_of_the_scores(kind):
    names, values = make_edge_case_table(0, kind)
    z = fit_transform(Table.from_array(names, values), kind).standardise_block(values)
    for name, x, column in zip(names, values.T, z.T, strict=True):
        is_present = ~np.isnan(x)
        assert np.isfinite(column[is_present]).all(), name
        assert (np.diff(column[is_present][np.argsort(x[is_present])]) >= 0).all(), name
        if len(np.unique(x[is_present])) > 1:
            assert np.nanmean(column) == pytest.approx(0, abs=1e-6), name
            assert np.nanstd(column) == pytest.approx(1, abs=1e-6), name


@pytest.mark.parametrize("kind", KINDS)
def test_json_round_trip_gives_equal_and_finite_scores(kind):
    names, values = make_edge_case_table(0, kind)
    transform = fit_transform(Table.from_array(names, values), kind)
    loaded = Transform.from_columns(
        TypeAdapter(dict[str, ColumnTransform]).validate_json(
            json.dumps(transform.to_dict(), allow_nan=False)
        )
    )
    extreme_rows = np.outer([-np.inf, -1e308, -1, 0, 1e-320, 1e308, np.inf], np.ones(len(names)))
    assert loaded == transform
    assert np.isfinite(loaded.standardise_block(extreme_rows)).all()
    selected = loaded.select_columns(names[::-2]).standardise_block(values[:, ::-2])
    np.testing.assert_array_equal(selected, transform.standardise_block(values)[:, ::-2])


@pytest.mark.parametrize("kind", ["standard", "box-cox", "yeo-johnson"])
def test_sums_are_finite_and_take_few_rounds(kind):
    totals = record_query_totals(*make_edge_case_table(0, kind), kind)
    assert all(total.dtype == np.float64 and np.isfinite(total).all() for total in totals)
    assert len(totals) <= (8 if kind == "standard" else 11)


def test_well_conditioned_columns_take_one_round():
    assert len(record_query_totals(("a", "b"), draw_normal().reshape(-1, 2), "standard")) == 1


@pytest.mark.parametrize("power", [-0.5, 0, 0.5, 2])
def test_box_cox_matches_scipy(power):
    x = np.exp(draw_normal() / 2) if power == 0 else (8 + draw_normal()) ** (1 / power)
    np.testing.assert_allclose(
        standardise_column(x, "box-cox"), stats.zscore(stats.boxcox(x)[0]), atol=0.01
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_yeo_johnson_matches_scipy_on_zscores(sign):
    x = sign * np.exp(draw_normal() / 2)
    expected = stats.zscore(stats.yeojohnson(stats.zscore(x))[0])
    np.testing.assert_allclose(standardise_column(x, "yeo-johnson"), expected, atol=0.03)


@pytest.mark.parametrize(("decimals", "tolerance"), [(1, 1e-9), (9, 0.004)])
def test_ranks_match_scipy_rankdata(decimals, tolerance):
    x = np.exp(draw_normal(5000)).round(decimals)
    np.testing.assert_allclose(
        standardise_column(x, "rank"), stats.zscore(stats.rankdata(x)), atol=tolerance
    )


def test_unusable_transforms_name_the_remedy():
    with pytest.raises(InputError, match=r"'x'.*yeo-johnson"):
        standardise_column(draw_normal(), "box-cox")
    with pytest.raises(InputError, match="Choose from"):
        standardise_column(draw_normal(), "log")


def test_ranks_of_the_smallest_p_values_are_finite():
    assert np.isfinite(standardise_column(10.0 ** -np.linspace(0, 323, 5000), "rank")).all()


def test_subnormal_p_values_keep_distinct_ranks():
    x = np.r_[np.arange(50) * 5e-324, np.geomspace(1e-310, 1, 50)][:, np.newaxis]
    transform, _ = run_sync(fit_and_standardise(QueryExecutor(Table.from_array(["p"], x)), "rank"))
    ranks = np.arange(100.0)
    np.testing.assert_allclose(
        transform.standardise_block(x)[:, 0], (ranks - ranks.mean()) / ranks.std()
    )
