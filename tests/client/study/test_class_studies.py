"""Compare multiclass studies with local fits, and check the sensitivities of their queries."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest

import suel
from suel.dp.class_queries import NOISY_ANSWER_SCALE, build_class_queries, quantize_answers
from suel.dp.overlap_queries import SIZE_BUDGET_FRACTION
from support.consortium import split_by_columns, split_by_rows
from support.federation import THREE_SITES, assert_all_failed, create_federation, run_study
from support.multiclass_data import (
    LEVELS,
    make_confusion_matrices,
    make_probability_table,
    make_triage_table,
    sample_votes,
)
from support.noisy import compute_sensitivity_norm, make_extreme_rows


def split_consecutive_columns(table, columns_per_site):
    """Give each of three sites the IDs and the next `columns_per_site` columns of `table`."""
    return {
        site: table.select("id", *table.columns[1 + index * columns_per_site :][:columns_per_site])
        for index, site in enumerate(THREE_SITES)
    }


@pytest.mark.parametrize(
    "terms", [{}, {"match": "any"}, {"privacy": "scores"}, {"split": "rows"}], ids=str
)
def test_an_exact_study_of_three_classes_equals_the_local_fit(terms):
    table, _ = make_probability_table(1500, [2, 1.5, 1, 1, 0.7, 0.4])
    is_row_split = "split" in terms
    tables = (
        split_by_rows(table, THREE_SITES) if is_row_split else split_consecutive_columns(table, 6)
    )
    local_model = suel.fit(
        table, sources=None if is_row_split else {f"m{j}": THREE_SITES[j // 2] for j in range(6)}
    )
    with create_federation(
        tables, exact=True, joint_scores=not is_row_split, **terms
    ) as federation:
        model, east = federation.fit(), federation.outcomes["east"]
    assert model.rows == 1500 and model.accuracy == pytest.approx(local_model.accuracy, abs=1e-3)
    np.testing.assert_allclose(model.probability(table), local_model.probability(table), atol=2e-3)
    expected = local_model.probability(tables["east"] if is_row_split else table)
    np.testing.assert_allclose(east.model.chances(east.scores), expected, atol=3e-3)


@pytest.mark.parametrize("terms", [{"joint_scores": True}, {"split": "rows"}], ids=str)
def test_a_private_study_of_votes_is_near_the_local_fit(terms):
    table, labels = make_triage_table(8000)
    tables = (
        split_by_rows(table, THREE_SITES)
        if "split" in terms
        else split_consecutive_columns(table, 2)
    )
    east = run_study(tables, classes=LEVELS, **terms)["east"]
    labels_by_id = dict(zip(table["id"], labels, strict=True))
    local_accuracy = (suel.fit(table).predict(table) == labels).mean()
    assert (east.model.predict(table) == labels).mean() > local_accuracy - 0.01
    assert (
        east.model.likeliest(east.scores) == [*map(labels_by_id.get, east.ids)]
    ).mean() > local_accuracy - 0.04
    assert east.model.privacy.epsilon == 1


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_labels_at_one_site_correct_the_confusion_matrices(split):
    matrices = make_confusion_matrices([0.6] * 6, 3)
    matrices[:4, 2] = [0.1, 0.6, 0.3]
    codes, labels = sample_votes(matrices, 6000)
    table = pl.DataFrame(codes).with_row_index("id")
    tables = (
        split_by_rows(table, THREE_SITES)
        if split == "rows"
        else split_by_columns(table, THREE_SITES)
    )
    site_table = tables["north"].with_columns(y=labels[tables["north"]["id"]])
    tables["north"] = suel.read(site_table, classes=range(3), label="y")
    model = run_study(tables, classes=range(3), split=split, epsilon=8)["east"].model
    assert np.abs(np.array(list(model.confusion.values())) - matrices).max() < 0.1
    assert model.privacy.epsilon > 8


def test_partly_overlapping_sites_a_helper_and_a_later_batch():
    table, labels = make_triage_table(4000)
    tables = {
        site: site_table.sample(3400, seed=index)
        for index, (site, site_table) in enumerate(split_consecutive_columns(table, 2).items())
    }
    labels_by_id = dict(zip(table["id"], labels, strict=True))
    with create_federation(tables | {"aide": None}, classes=LEVELS, match="any") as federation:
        federation.fit()
        east = federation.score(tables)["east"]
        assert (
            east.model.likeliest(east.scores) == [*map(labels_by_id.get, east.ids)]
        ).mean() > 0.8
        assert np.isfinite(federation.score({"east": tables["east"]})["east"].scores).all()


@pytest.mark.parametrize("class_count", [3, 4])
def test_a_single_vote_cannot_be_decoded_from_joint_scores(class_count):
    table, _ = make_triage_table(3000, (0.8, 0.7, 0.6, 0.6, 0.3), class_count)
    tables = {"east": table[:, :4], "north": table["id", "p3"], "south": table["id", "p4"]}
    for decodable in (False, True):
        terms = {"joint_scores": True, "exact": True, "limits": {"decodable_scores": decodable}}
        east = run_study(tables, classes=LEVELS[:class_count], **terms)["east"]
        site_table = suel.read(tables["east"], classes=LEVELS[:class_count])
        decoded_votes = np.array(LEVELS)[(east.scores - east.model.score(site_table)).argmax(1)]
        assert ((decoded_votes == table["p3"].to_numpy()).mean() > 0.9) == decodable


def test_no_word_in_a_cell_becomes_a_public_class():
    outcomes = run_study(split_by_rows(make_triage_table(300)[0], THREE_SITES), split="rows")
    assert_all_failed(outcomes, suel.InputError, "--classes high,low,medium,urgent")


def test_sites_with_other_classes_do_not_leave_a_federation_waiting():
    tables = split_consecutive_columns(make_probability_table(300, [1] * 3)[0], 3)
    tables["north"] = tables["north"].rename({"m1:low": "m1:mild"})
    with create_federation(tables) as federation, pytest.raises(suel.RefusedError, match="classes"):
        federation.fit()


def test_nominal_codes_are_not_averaged_in_a_study():
    codes, _ = sample_votes(make_confusion_matrices([0.7] * 9, 4), 1000)
    outcomes = run_study(
        split_by_rows(pl.DataFrame(codes).with_row_index("id"), THREE_SITES), split="rows"
    )
    assert_all_failed(outcomes, suel.InputError, "--classes 0,1,2,3")


@pytest.mark.parametrize("class_count", [2, 3, 20])
def test_no_row_moves_the_products_by_more_than_their_sensitivity(class_count):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.3] * class_count, (10, 4)).reshape(10, -1)
    votes = np.eye(class_count)[rng.integers(2, size=(40, 4))].reshape(40, -1)
    rows = quantize_answers(
        np.vstack([make_extreme_rows(rng, 4 * class_count, 5), probabilities, votes]),
        class_count,
        NOISY_ANSWER_SCALE,
    )
    queries = build_class_queries(2, 2, noisy=True)
    for query, reduce_products in queries:
        answers = [
            reduce_products(np.outer(row, row).reshape((4, class_count) * 2)) for row in rows
        ]
        max_distance = max(
            compute_sensitivity_norm(query, a - b) for a, b in combinations(answers, 2)
        )
        assert max_distance == pytest.approx(query.sensitivity), query.name
    score_fraction = sum(query.budget_fraction for query, _ in queries[:-1])
    assert score_fraction + 2 * SIZE_BUDGET_FRACTION == pytest.approx(1)
