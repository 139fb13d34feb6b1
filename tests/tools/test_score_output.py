"""`score -o` replaces only the files that it is recorded to have written."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import suel
from suel_tools.cli import app
from suel_tools.output.destinations import OutputFile
from support import kill_injection
from support.consortium import make_score_table


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in a temporary directory."""
    monkeypatch.chdir(tmp_path)


def run_score(output):
    """Run `suel score -o output` and assert success. Create the model and table if absent."""
    if not Path("model.json").exists():
        table = make_score_table(100, 4)[0]
        table.write_csv("table.csv")
        suel.fit(table).save("model.json")
    arguments = ["score", "model.json", "table.csv", "-o", output]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0


def write_output(name, content):
    """Write the bytes `content` to the file `name` through OutputFile, as `score` does."""
    output_file = OutputFile(Path(name), ())
    output_file.check_replaceable()
    with output_file.open_for_writing(private=False) as file:
        file.write(content)


def test_foreign_edited_and_linked_files_are_not_replaced():
    run_score("edited.csv")
    content = Path("edited.csv").read_text() + "extra,0.123456789\n"
    Path("edited.csv").write_text(content)
    shutil.copy("edited.csv", "foreign.csv")
    Path("link.csv").symlink_to("foreign.csv")
    for name in ("edited.csv", "foreign.csv", "link.csv"):
        with pytest.raises(suel.InputError, match="did not write"):
            run_score(name)
        assert Path(name).read_text() == content


def test_recorded_file_is_replaced_directly_or_through_a_link():
    Path("link.csv").symlink_to("scores.csv")
    for name in ("link.csv", "scores.csv", "link.csv"):
        run_score(name)
    assert Path("link.csv").is_symlink()


def test_concurrent_outputs_in_one_directory_are_both_recorded():
    first_name, second_name = ("x" * 240 + suffix for suffix in "12")
    with OutputFile(Path(first_name), ()).open_for_writing(private=False) as file:
        file.write(b"first")
        write_output(second_name, b"second")
    for name in (first_name, second_name):
        write_output(name, b"replaced")


def test_file_that_appears_during_the_run_is_not_replaced():
    output_file = OutputFile(path := Path("scores.csv"), ())
    with (
        pytest.raises(suel.InputError, match="did not write"),
        output_file.open_for_writing(private=False),
    ):
        path.write_text("foreign")
    assert path.read_text() == "foreign"


def test_output_is_replaceable_after_a_kill_at_any_step():
    for step in itertools.count():
        write_output("scores.csv", b"old")
        if not (child_pid := os.fork()):
            try:
                kill_injection.install_kill_hook(step, Path.cwd())
                write_output("scores.csv", f"new {step}".encode())
            finally:
                os._exit(0)
        was_killed = os.waitpid(child_pid, 0)[1]
        assert Path("scores.csv").read_text() in ("old", f"new {step}")
        if not was_killed:
            break
    assert step > 3
