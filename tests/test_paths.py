"""One table gives the same scores by ID, or the same error, through every input path."""

import datetime as dt
import decimal
import io
import re
import uuid

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

import suel
from suel import cluster
from suel.io import head_sample, table_reader
from suel.io.formats import parquet, text_blocks
from suel.tables.ranges import MISSING_CODES, ColumnRanges
from suel_tools.cli import app
from support.consortium import make_score_table, split_by_columns
from support.federation import THREE_SITES, create_federation

ROW_COUNT, PART_ROWS = 900, 300


def make_injected_table(seed):
    """Return a table of probabilities, a modified copy, and the injected column name and value.

    The value is an undeclared missing-value code or a null, in one of the three parts.
    """
    rng = np.random.default_rng(seed)
    sigmoid = 1 / (1 + (-pl.exclude("id")).exp())
    clean = make_score_table(ROW_COUNT, 6, seed)[0].with_columns(sigmoid.name.keep())
    name = f"p{rng.integers(6)}"
    start = PART_ROWS * int(rng.integers(3))
    row_indices = start + (
        np.arange(PART_ROWS) if seed % 2 else rng.choice(PART_ROWS, 3, replace=False)
    )
    cell = [-1.0, -999.0, "not_run", 9999.0, None][seed // 2 % 5]
    if cell is None:
        row_indices = row_indices[: PART_ROWS // 3]
    column = clean[name].cast(pl.String) if isinstance(cell, str) else clean[name].clone()
    modified = clean.with_columns(column.scatter(np.sort(row_indices), cell))
    return clean, modified, name, cell


def run_input_path(input_path):
    """Call `input_path`, which returns IDs and scores, and return the scores sorted by ID.

    On an InputError, return the columns that it names and whether it suggests `--missing`.
    """
    try:
        ids, scores = input_path()
    except suel.InputError as error:
        return {*re.findall(r"'(p\d)'", str(error))}, "--missing" in str(error)
    return np.asarray(scores, float)[pl.Series(ids).arg_sort()]


@pytest.mark.parametrize("declared", [False, True], ids=["undeclared", "declared"])
@pytest.mark.parametrize("seed", range(10))
def test_every_input_path_gives_the_same_scores_or_error(seed, declared, tmp_path, monkeypatch):
    clean, table, name, cell = make_injected_table(seed)
    options = {"missing": str(cell)} if declared else {}
    parts = [table.slice(start, PART_ROWS) for start in range(0, ROW_COUNT, PART_ROWS)]
    table.write_csv(csv_path := tmp_path / "table.csv")
    (parts_directory := tmp_path / "parts").mkdir()
    for index, part in enumerate(parts):
        part.write_parquet(parts_directory / f"part.{index}.parquet")
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 7000)
    monkeypatch.setattr(parquet, "MIN_CHUNK_ROWS", 100)
    monkeypatch.setattr(parquet, "CHUNK_CELLS", 800)

    def read_and_fit(read, source):
        """Load `source` with the function `read`, and return its IDs and fitted scores."""
        loaded_table = read(source, **options)
        return loaded_table.ids(), suel.fit(loaded_table).score(loaded_table)

    def fit_streamed():
        """Fit the Parquet parts with no memory budget, so that every pass rereads them."""
        with monkeypatch.context() as patch:
            patch.setattr(table_reader, "MEMORY_BUDGET", 0)
            return read_and_fit(suel.read, parts_directory)

    def fit_custom_stream():
        """Fit a `suel.Table` built from a generator of arrays."""
        names = table.columns[1:]
        stream = suel.Table(tuple(names), lambda: (part[names].to_numpy() for part in parts))
        stream = suel.read(stream, **options) if declared else stream
        return table["id"], suel.fit(stream).score(stream)

    def fit_shuffled_dask_frame():
        """Fit a Dask frame whose partitions are reshuffled on each computation."""
        frame = dd.from_pandas(table.to_pandas(), npartitions=3)
        return read_and_fit(cluster.read, frame.map_partitions(lambda part: part.sample(frac=1)))

    def fit_row_study():
        """Fit an exact row study with one part at each site."""
        sites = {
            site: suel.read(part, **options) for site, part in zip(THREE_SITES, parts, strict=True)
        }
        with create_federation(sites, split="rows", site_centring=False, exact=True) as federation:
            federation.fit(limits={"min_sites": 2})
            outcomes = federation.outcomes.values()
        return pl.concat([outcome.ids for outcome in outcomes]), np.concatenate(
            [outcome.scores for outcome in outcomes]
        )

    fit_paths = [
        lambda: read_and_fit(suel.read, table),
        lambda: read_and_fit(suel.read, csv_path),
        lambda: read_and_fit(suel.read, parts_directory),
        lambda: read_and_fit(cluster.read, parts_directory),
        fit_streamed,
        fit_shuffled_dask_frame,
        fit_row_study,
    ]
    if not isinstance(cell, str):
        fit_paths.append(fit_custom_stream)

    with create_federation(
        split_by_columns(clean, THREE_SITES), joint_scores=True, exact=True
    ) as federation:
        federation.fit(limits={"material_share": 0})
        model = suel.fit(clean, sources=federation.outcomes["east"].model.sources)
        model.save(tmp_path / "model.json")

        def score_with_command():
            """Score each part with `suel score`, through stdin."""
            frames = []
            arguments = ["score", str(tmp_path / "model.json"), "-"]
            if declared:
                arguments.append(f"--missing={cell}")
            for part in parts:
                result = CliRunner().invoke(
                    app, arguments, part.write_csv(), catch_exceptions=False
                )
                frames.append(pl.read_csv(io.StringIO(result.stdout)))
            return pl.concat(frames).get_columns()

        def score_in_study():
            """Score each part jointly, with the column study's model."""
            outcomes = []
            for part in parts:
                sites = {
                    site: suel.read(site_table, **options) if declared else site_table
                    for site, site_table in split_by_columns(part, THREE_SITES).items()
                }
                outcomes.append(federation.score(sites, allow_similar=True)["east"])
            return pl.concat([outcome.ids for outcome in outcomes]), np.concatenate(
                [outcome.scores for outcome in outcomes]
            )

        def score_in_python():
            """Score the whole table with `Model.score`."""
            return table["id"], model.score(suel.read(table, **options))

        score_paths = [score_in_python, score_with_command, score_in_study]
        with dask.config.set(scheduler="synchronous"):
            fit_results = list(map(run_input_path, fit_paths))
            score_results = list(map(run_input_path, score_paths))

    for first, *others in (fit_results, score_results):
        for other in others:
            if cell is not None and not declared:
                assert first == other == ({name}, True)
            else:
                # Joint scores are rounded to 2⁻¹⁰ at each site.
                np.testing.assert_allclose(other, first, atol=2e-3)


@pytest.mark.parametrize("seed", range(20))
def test_ranges_do_not_depend_on_block_boundaries(seed):
    rng = np.random.default_rng(seed)
    values = np.c_[
        rng.random(200), rng.normal(size=200), rng.integers(-1, 2, 200), rng.random(200).round(1)
    ]
    values[rng.random(values.shape) < rng.choice([0, 0.95])] = np.nan
    values[rng.integers(200, size=6), rng.integers(4, size=6)] = rng.choice(
        [*MISSING_CODES, np.inf], 6
    )
    blocks = np.split(values, np.sort(rng.integers(200, size=4)))
    first, *rest = map(ColumnRanges.from_block, blocks)
    np.testing.assert_array_equal(
        sum(rest, first).find_outlying_codes(),
        ColumnRanges.from_block(values).find_outlying_codes(),
    )


def test_a_column_with_an_empty_head_is_classified_by_later_rows(monkeypatch):
    monkeypatch.setattr(head_sample, "HEAD_ROWS", 100)
    table = make_score_table(300, 4)[0].with_columns(
        note=pl.when(pl.int_range(300) > 200).then("id")
    )
    assert suel.read(table).set_aside == {"note": "text"}
    assert next(suel.read(table).batches()).shape == (300, 4)


def test_dask_keeps_ids_labels_and_scores_together_or_refuses():
    table, labels = make_score_table(600, 5)
    frame = dd.from_pandas(table.with_columns(y=labels).to_pandas(), npartitions=3)
    with dask.config.set(scheduler="synchronous"):
        shuffled = cluster.read(frame.map_partitions(lambda part: part.sample(frac=1)), label="y")
        local = suel.fit(table, labels=labels)
        assert suel.fit(shuffled).weights == pytest.approx(local.weights, abs=1e-6)
        sampled = cluster.read(frame.map_partitions(lambda part: part.sample(frac=0.9)))
        with pytest.raises(suel.InputError, match="persist"):
            local.score(sampled)


UUID_ID = uuid.UUID(int=2**127 + 5)
ID_REPRESENTATIONS = {
    "7": [7, 7.0, decimal.Decimal("7.00"), " 7", "7.0", b"7"],
    "10000000000000002": [10**16 + 2, 1e16 + 2],
    "2020-01-02": [dt.date(2020, 1, 2), dt.datetime(2020, 1, 2), "2020-01-02T00:00:00"],
    "2020-01-02 08:00:00": [dt.datetime(2020, 1, 2, 8), "2020-01-02T08:00:00.000000"],
    str(UUID_ID): [UUID_ID.bytes],
    "\u00e9": ["e\u0301"],
}


@pytest.mark.parametrize(
    ("text", "cell"),
    [(text, cell) for text in ID_REPRESENTATIONS for cell in ID_REPRESENTATIONS[text]],
)
def test_an_id_has_one_normal_form_in_every_format(text, cell, tmp_path):
    frame = pl.DataFrame({"id": [cell] * 2, "a": [0.1, 0.2], "b": [0.3, 0.5], "c": [0.9, 0.7]})
    frame.write_parquet(tmp_path / "t.parquet")
    sources = [frame, tmp_path / "t.parquet", pd.DataFrame(frame.to_dict(as_series=False))]
    if isinstance(cell, dt.date):
        frame.write_excel(tmp_path / "t.xlsx")
        frame.write_csv(tmp_path / "t.csv")
        sources += [tmp_path / "t.xlsx", tmp_path / "t.csv"]
    assert {suel.read(source).ids()[0] for source in sources} == {text}


def test_ids_that_differ_in_undecodable_bytes_stay_distinct():
    content = "id,a,b,c\nRené,0.1,0.2,0.3\nRenè,0.3,0.1,0.2\n".encode("latin-1")
    assert suel.read(io.BytesIO(content)).ids().n_unique() == 2


def test_temporary_parts_of_a_parquet_directory_are_ignored(tmp_path):
    table = make_score_table(50, 3)[0]
    (tmp_path / "_temporary").mkdir()
    for directory in (tmp_path, tmp_path / "_temporary"):
        table.write_parquet(directory / "part.parquet")
    assert len(suel.read(tmp_path).ids()) == 50


def test_output_row_numbers_are_accepted_as_label_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, labels = make_score_table(200, 5)
    table.drop("id").write_csv("table.csv")
    CliRunner().invoke(app, ["fit", "table.csv", "--no-report"], catch_exceptions=False)
    label_frame = pl.read_csv("suel-out/scores.csv").select("id", label=labels).sample(60, seed=0)
    label_frame.write_csv("labels.csv")
    label_array = np.where(np.isin(np.arange(200), label_frame["id"]), labels, np.nan)
    text_labels = [
        None if np.isnan(label) else "case" if label else "control" for label in label_array
    ]
    expected = suel.fit("table.csv", labels=label_array).weights
    for label_source in ("labels.csv", dict(label_frame.iter_rows()), text_labels):
        assert suel.fit("table.csv", labels=label_source).weights == expected
    with pytest.raises(suel.InputError, match="0 to 199"):
        suel.fit("table.csv", labels=dict(enumerate(labels, 1)))
    with pytest.raises(suel.InputError, match="from 0"):
        suel.fit(table.with_columns(id=pl.int_range(1, 201)), labels=dict(enumerate(labels)))


def test_a_reordered_label_series_is_aligned_by_its_index():
    table, labels = make_score_table(200, 5)
    frame = table.drop("id").to_pandas()
    for series in (pd.Series(labels), pd.Series(labels).rename_axis("id")):
        model = suel.fit(frame, labels=series.sort_values())
        assert model.weights == suel.fit(frame, labels=labels).weights


def test_a_declared_abstention_code_gives_no_warning():
    votes = pl.DataFrame(np.random.default_rng(0).integers(-1, 2, (100, 4)))
    assert "--missing=-1" in suel.read(votes).warnings[0]
    assert not suel.read(votes, missing=-1).warnings
