"""Ways to solve a study's outputs for one patient: they work with --exact, and not by default."""

import asyncio

import numpy as np
import polars as pl
import pytest

import suel
from suel_server import attempt, fitting
from support.federation import (
    THREE_SITES,
    create_federation,
    join_all_sites,
    run_scenario,
    run_study,
    start_join,
    wait_until,
)

ROWS = 1000
IDS = [f"p{number:05}" for number in range(ROWS + 25)]
MODES = pytest.mark.parametrize("exact", [True, False], ids=["exact", "default"])


def drawn(seed, *widths, rows=ROWS):
    rng = np.random.default_rng(seed)
    risk = rng.standard_normal((rows, 1))
    return [risk + rng.standard_normal((rows, width)) for width in widths]


def frame(x, prefix, ids=IDS):
    columns = {f"{prefix}{j}": column for j, column in enumerate(x.T)}
    return pl.DataFrame({"id": ids[: len(x)], **columns}).fill_nan(None)


def sites(a, b, c, ids=IDS):
    return {
        site: frame(x, p, ids) for site, x, p in zip(THREE_SITES, (a, b, c), "abc", strict=True)
    }


def in_turn(*studies, **terms):
    """East's model from each study of one consortium."""

    async def scenario(cluster):
        ends = [await join_all_sites(cluster, s, f"s{n}", **terms) for n, s in enumerate(studies)]
        return [end["east"].model for end in ends]

    return run_scenario(THREE_SITES, scenario)


def cross(model, matrix="correlation"):
    """East's columns against the others'."""
    own = np.array([model.sources[name] == "east" for name in model.weights])
    return getattr(model, matrix)[np.ix_(own, ~own)]


def z(x):
    return (x - x.mean(0)) / x.std(0)


def judge(found, truth, exact):
    """By default, to guess the mean does better."""
    error = np.sqrt(np.mean((found - truth) ** 2))
    assert error < 0.01 if exact else error > np.sqrt(np.mean(truth**2))


@MODES
def test_a_refit_with_ten_more_patients(exact):
    a, b, c = drawn(0, 12, 4, 4, rows=ROWS + 10)
    before, after = in_turn(sites(a[:ROWS], b[:ROWS], c[:ROWS]), sites(a, b, c), exact=exact)
    old = ROWS * cross(before) * a[:ROWS].std(0)[:, None]
    new = (ROWS + 10) * cross(after) * a.std(0)[:, None]
    added = (a[ROWS:] - a[:ROWS].mean(0)).T
    found = [np.linalg.lstsq(np.c_[added, old[:, j]], new[:, j])[0][:10] for j in range(8)]
    judge(np.transpose(found), z(np.c_[b, c])[ROWS:], exact)


@MODES
def test_two_flags_that_differ_in_one_patient(exact):
    a, b, c = drawn(2, 2, 3, 3)
    ranks = np.argsort(np.argsort(-a[:, 0]))
    fewer, more = (ranks < 200) * 1.0, (ranks <= 200) * 1.0
    (model,) = in_turn(sites(np.c_[fewer, more, a[:, 1]], b, c), exact=exact)
    found = ROWS * (cross(model)[1] * more.std() - cross(model)[0] * fewer.std())
    judge(found, z(np.c_[b, c])[ranks == 200][0], exact)


@MODES
def test_a_column_with_one_gap_asks_who_holds_the_patient(exact):
    a, b, c = drawn(3, 21, 3, 3)
    holds = np.arange(ROWS) % 2 == 0
    a[np.arange(20), np.arange(1, 21)] = np.nan
    tables = sites(a, b, c)
    (model,) = in_turn(
        tables | {"north": tables["north"].filter(holds)}, cohort=IDS[:ROWS], exact=exact
    )
    counts = cross(model, "counts")[:, 0]
    right = ((counts[0] > counts[1:]) == holds[:20]).mean()
    assert right == 1 if exact else right <= 0.8


@MODES
@pytest.mark.parametrize("dress", ["plain", "renamed", "percent", "rounded", "pseudonyms"])
def test_one_changed_score_however_it_is_dressed(dress, exact):
    a, b, c = drawn(1, 3, 3, 3)
    changed = a.copy()
    changed[17, 0] += 1.5
    shown = {"percent": changed * 100, "rounded": changed.astype("f4")}.get(dress, changed)
    second = sites(shown, b, c, [f"q{name}" for name in IDS] if dress == "pseudonyms" else IDS)
    if dress == "renamed":
        second["east"] = second["east"].rename({"a0": "a0_v2"})
    one, two = in_turn(sites(a, b, c), second, exact=exact)
    found = ROWS * (cross(two)[0] * changed[:, 0].std() - cross(one)[0] * a[:, 0].std()) / 1.5
    judge(found, z(np.c_[b, c])[17], exact)


@MODES
def test_one_changed_row_of_a_row_split_under_new_names(exact):
    (x,) = drawn(6, 8, rows=600)
    changed = x.copy()
    changed[500] += 1

    def split(x, prefix):
        return {s: frame(own, prefix) for s, own in zip(THREE_SITES, np.split(x, 3), strict=True)}

    def sums(model):
        line = [
            (c.centre + c.scale * c.mean, c.scale * c.deviation) for c in model.transform.columns
        ]
        mean, deviation = np.transpose(line)
        return 600 * np.array([mean, mean**2 + deviation**2])

    one, two = in_turn(split(x, "v"), split(changed, "w"), split="rows", exact=exact)
    first, second = sums(two) - sums(one)
    judge((second / first - first) / 2, x[500], exact)


@pytest.mark.parametrize("extreme", [37.6543, 987654.321])
def test_a_row_splits_most_extreme_score_is_not_even_roughly_in_the_model(extreme):
    (x,) = drawn(4, 4, rows=9000)
    x[7000, 0] = extreme
    tables = {
        site: pl.DataFrame(own) for site, own in zip(THREE_SITES, np.split(x, 3), strict=True)
    }
    model = run_study(tables, split="rows")["east"].model
    column = model.transform.columns[0]
    assert column.scale * column.deviation == pytest.approx(np.delete(x[:, 0], 7000).std(), rel=0.5)
    assert not model.ranges and model.privacy.epsilon == 1


def test_no_site_can_waive_for_the_others():
    async def scenario(cluster):
        first = start_join(cluster, "north", tables["north"], joint_scores=True)
        await wait_until(lambda: cluster.daemon.coordinator.site_connections)
        waivers = [{"allow_similar": True}, {"exact": True}, {"epsilon": 2}]
        jobs = (
            start_join(cluster, "east", tables["east"], joint_scores=True, **w) for w in waivers
        )
        ends = await asyncio.gather(*jobs, return_exceptions=True)
        first.cancel()
        return ends

    tables = sites(*drawn(1, 3, 3, 3))
    for term, end in zip(
        ["allow_similar", "exact", "epsilon"], run_scenario(THREE_SITES, scenario), strict=True
    ):
        assert end.exit_code == 3 and f"`{term}` is" in str(end)


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_a_coordinator_that_may_see_votes_gets_them_shuffled(monkeypatch, split):
    seen, fit = [], fitting.fit_to_json

    def recording(terms, pooled, z, record):
        seen.append(np.vstack(list(z.iter_blocks())))
        return fit(terms, pooled, z, record)

    monkeypatch.setattr(fitting, "fit_to_json", recording)
    x = np.hstack(parts := drawn(6, 3, 3, 3, rows=600))
    by_rows = {site: frame(own, "v") for site, own in zip(THREE_SITES, np.split(x, 3), strict=True)}
    tables = sites(*parts) if split == "columns" else by_rows
    run_study(tables, split=split, privacy="scores", method="spectral", exact=True)
    assert abs(np.corrcoef(seen[0][:, 0], x[:, 0])[0, 1]) < 0.25
    np.testing.assert_allclose(seen[0][seen[0][:, 0].argsort()], z(x)[x[:, 0].argsort()], atol=1e-5)


def test_a_coordinator_that_multiplies_gets_the_rows_shuffled(monkeypatch):
    seen, multiply = [], attempt.compute_integer_gram
    monkeypatch.setattr(attempt, "compute_integer_gram", lambda f: seen.append(f) or multiply(f))
    a, b, c = drawn(6, 3, 3, 3)
    tables = sites(a, b, c)
    ends = run_study(tables | {"east": tables["east"][:500]}, privacy="scores", cohort=IDS[:ROWS])
    assert abs(np.corrcoef(seen[-1][:, 3], b[:, 0])[0, 1]) < 0.2
    assert 0.35 < seen[-1][:500, :3].any(1).mean() < 0.65
    assert "outside any guarantee" in " ".join(ends["east"].study.disclosed)


def test_one_row_cannot_decide_how_the_others_are_read():
    a, b, c = drawn(5, 2, 3, 3)
    a = np.c_[np.abs(a[:, 0]), np.rint(a[:, 1]).clip(1, 5)]
    a[::2] = -1
    a[1, 1] = -2
    with create_federation(
        sites(a, b, c) | {"east": suel.read(frame(a, "a"), missing=-1)}
    ) as tipped:
        with pytest.raises(suel.InputError, match="COLUMN=X"):
            tipped.fit()
        assert tipped.fit(exact=True).counts[1, 1] == ROWS
    with create_federation(
        sites(a, b, c) | {"east": suel.read(frame(a, "a"), missing="*=-1")}
    ) as named:
        assert named.fit(epsilon=10).counts[1, 1] < 0.6 * ROWS


def test_an_epsilon_is_never_passed_over_for_exact():
    for terms in ({"exact": True, "epsilon": 1}, {"terms": {"exact": True}, "epsilon": 1}):
        with (
            create_federation(sites(*drawn(1, 1, 1, 1))) as federation,
            pytest.raises(suel.InputError, match="no ε"),
        ):
            federation.fit(**terms)
