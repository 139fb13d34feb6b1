"""Oversized input is rejected with little memory, and so is an option that cannot apply."""

import bz2
import gzip
import io
import resource
import subprocess

import pytest
import xlsxwriter
from typer.testing import CliRunner

import suel
from suel_tools.cli import app
from support.consortium import SUEL, make_score_table

TABLE = make_score_table(200, 6)[0]


def make_sparse_workbook():
    """Return the bytes of an XLSX file with a header, and one cell a million rows below it."""
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "b", "c"])
        sheet.write(1_000_000, 9_000, 1)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("make_content", "expected_message"),
    [
        (lambda: (b"0.5," * 5999 + b"0.5\n") * 3, "6,000 predictors"),
        (lambda: gzip.compress((b"1," * 2**21 + b"1\n") + b"1,1\n"), "2,097,153 columns"),
        (lambda: gzip.compress(b"id,a,b\n") + gzip.compress(b"x" * 2**20) * 3000, "limit"),
        (lambda: b"id,a,b\n" + b"x" * 2**24, "limit of 8 MiB"),
        (lambda: gzip.compress(b"1,2,3\n" * 2**18) * 3000, "300 times"),
        (lambda: b"title\n" * 5 + b"a," * 900_000 + b"b\n1,2\n", "900,001 columns"),
        (make_sparse_workbook, "furthest"),
    ],
    ids=["predictors", "columns", "compressed line", "line", "expansion", "titles", "sheet"],
)
def test_oversized_input_is_refused_within_a_gigabyte(make_content, expected_message, tmp_path):
    (tmp_path / "table").write_bytes(make_content())
    result = subprocess.run(
        [*SUEL, "fit", "table"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30)),
    )
    assert result.returncode == 2, result.stderr
    assert expected_message in result.stderr


@pytest.mark.parametrize("level", [1, 5, 9])
def test_bzip2_is_read_at_any_level(level):
    compressed = io.BytesIO(bz2.compress(TABLE.write_csv().encode(), level))
    assert suel.read(compressed).ids().equals(TABLE["id"])


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        *(
            (f"score m.json t.csv --{option} p0", f"--{option}")
            for option in ("columns", "exclude", "lower", "higher")
        ),
        ("fit t.csv --sheet 2", "not a workbook"),
        ("fit t.csv --label p*", "one column"),
        ("fit t.csv --clustering spectral", "--clustering"),
        ("fit t.csv --method average --groups 2", "--groups"),
        ("join --helper --study p --lower p0", "--lower"),
        ("status -o there", "Name the study"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(
    command_line, expected_message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("t.csv")
    suel.fit(TABLE).save("m.json")
    with pytest.raises(suel.InputError, match=expected_message):
        CliRunner().invoke(app, command_line.split(), catch_exceptions=False)


def test_a_short_table_warns_of_too_few_rows():
    model = suel.fit(TABLE[:9])
    messages = " ".join([*model.warnings, model.build_summary().verdict.findings[0].text])
    assert "too few rows" in messages
    assert "hardly agree" not in messages
