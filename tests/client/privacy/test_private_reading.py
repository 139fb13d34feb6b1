"""In a private study, one person's values never change how the other rows are read."""

import json

import numpy as np
import polars as pl
import pytest

import suel
from suel import InputError
from suel_client.data.table_requirements import check_reader_inferences, restore_public_columns
from suel_proto.config.study_config import StudyConfig
from suel_tools import LocalFederation
from support.federation import join_all_sites, run_scenario, start_join

ROW_COUNT = 120
rng = np.random.default_rng(0)
LATENT = rng.normal(size=ROW_COUNT)
IDS = [f"p{row}" for row in range(ROW_COUNT)]
SCORES = {name: (LATENT + rng.normal(size=ROW_COUNT)).round(2).tolist() for name in "abc"}
COLUMNS = {
    "fold": [row % 5 for row in range(ROW_COUNT)],
    "y": (LATENT > 0).astype(int).tolist(),
    "position": [row % 7 for row in range(ROW_COUNT)],
    "serial": list(range(ROW_COUNT)),
    "setting": [256] * ROW_COUNT,
    "rare": [None] * ROW_COUNT,
    "note": ["seen"] * ROW_COUNT,
}
REPLACEMENTS = [None, 0, 1, 0.5, 77, "other"]


def read_privately(source, **options):
    """Return the names and the rows after the first that a study uses, or None if it refuses."""
    try:
        table = suel.read(source, **options)
        check_reader_inferences(table, StudyConfig())
    except InputError:
        return None
    table, _ = restore_public_columns(table, StudyConfig())
    return table.names, np.vstack(list(table.batches()))[1:].tobytes()


def write_table(path, columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".jsonl":
        lines = (json.dumps({k: v for k, v in row.items() if v is not None}) for row in rows)
    else:
        cells = ([v if v is not None else "" for v in row.values()] for row in rows)
        lines = (",".join(map(str, row)) for row in [columns, *cells])
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("name", COLUMNS)
def test_neighboring_tables_read_alike_or_are_refused(name, suffix, tmp_path):
    def read_neighbors(**options):
        for value in [COLUMNS[name][0], *REPLACEMENTS]:
            columns = {"id": IDS, name: [value, *COLUMNS[name][1:]], **SCORES}
            yield read_privately(write_table(tmp_path / f"table{suffix}", columns), **options)

    assert len(set(read_neighbors()) - {None}) <= 1
    (declared,) = set(read_neighbors(columns="a,b,c"))
    assert declared[0] == ("a", "b", "c")


@pytest.mark.parametrize("name", ["fold", "y", "setting", "note"])
def test_clear_roles_need_no_option(name):
    assert read_privately({"id": IDS, name: COLUMNS[name], **SCORES})


def test_vote_words_need_a_fixed_meaning():
    def make_votes(rare, usual):
        return {name: [rare] + [usual] * (ROW_COUNT - 1) for name in "abc"}

    for word in ("high", "medium"):
        assert read_privately(make_votes(word, "low"), columns="a,b,c") is None
    readings = {read_privately(make_votes(word, "fail"), columns="a,b,c") for word in ("pass", "y")}
    assert readings == {(("a", "b", "c"), np.zeros((ROW_COUNT - 1, 3)).tobytes())}


def test_long_table_needs_the_option_and_no_predictor_of_one_person():
    answers = pl.DataFrame({"id": IDS, **SCORES}).unpivot(index="id")
    assert read_privately(answers) is None
    assert read_privately(answers, long="id,variable,value")[0] == ("a", "b", "c")
    extra = pl.concat([answers, answers[:1].with_columns(variable=pl.lit("specialist"))])
    assert read_privately(extra, long="id,variable,value") is None


def test_decimal_mark_that_one_row_decides_is_refused(tmp_path):
    path = tmp_path / "table.csv"
    readings = set()
    for first in ("0,5", "0.5", "1,5", "2"):
        rows = (f"{row_id};{n % 9 + 1}.{n + 100}" for n, row_id in enumerate(IDS[1:]))
        path.write_text("\n".join(["id;a", f"p0;{first}", *rows]))
        readings.add(read_privately(path))
    assert len(readings - {None}) == 1


def test_row_split_uses_a_column_that_is_constant_at_one_site():
    table = pl.DataFrame(SCORES).with_columns(rule=pl.Series(LATENT > 1).cast(pl.Float64))
    sites = {name: pl.concat([table] * 3) for name in ("east", "north")}
    sites["south"] = sites["east"].with_columns(rule=0.0)
    with LocalFederation(sites, split="rows", exact=True) as federation:
        shared = federation.fit()
    assert (shared.counts == 9 * ROW_COUNT).all()
    assert shared.transform.columns[3].centre == pytest.approx(table["rule"].mean() * 2 / 3)


def test_sites_do_not_match_by_row_names_unless_told(tmp_path):
    columns = {"": range(1, ROW_COUNT + 1), **SCORES}
    path = write_table(tmp_path / "table.csv", columns)
    with pytest.raises(InputError, match="never by position"):
        check_reader_inferences(suel.read(path), StudyConfig())
    assert read_privately(path, id="Unnamed: 0")


def test_stored_result_is_returned_for_a_table_that_a_new_study_refuses():
    tables = {name: pl.DataFrame({"id": IDS, name: scores}) for name, scores in SCORES.items()}
    tables["a"] = pl.DataFrame({"id": IDS, **SCORES}).rename({"b": "a2", "c": "a3"})
    with_counter = tables["a"].with_columns(serial=pl.int_range(ROW_COUNT))

    async def scenario(cluster):
        outcomes = await join_all_sites(cluster, tables)
        with pytest.raises(InputError, match="--exclude serial"):
            await start_join(cluster, "a", with_counter)
        return outcomes["a"], await start_join(cluster, "a", with_counter, stored=True)

    original, fetched = run_scenario(tables, scenario)
    assert fetched.stored and fetched.model.weights == original.model.weights
