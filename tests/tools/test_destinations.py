"""No command changes an input or a file that it did not write, and results change atomically."""

import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

import suel
from suel_tools.cli import app
from suel_tools.output.destinations import FileSet, lock_output_directory
from support import kill_injection
from support.consortium import (
    SUEL,
    Consortium,
    make_score_table,
    split_by_columns,
    wait_for_process,
)
from support.federation import THREE_SITES

TABLE, LABELS = make_score_table(300, 6)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in a temporary directory that has table.csv."""
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("table.csv")


def run_command(command_line):
    """Run `suel` in this process with the arguments in `command_line`, and assert success."""
    result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def read_visible_files(root="."):
    """Return the bytes of each non-hidden file under `root`, by path, following symlinks."""
    paths = (path for path in Path(root).rglob("*") if path.is_file())
    return {
        str(path): path.read_bytes()
        for path in paths
        if not any(part.startswith(".") for part in path.parts)
    }


def publish_files(contents):
    """Atomically replace the file set in out/ with `contents`, a dict of text by file name."""
    files = FileSet("test", ["a", "b", "c", "deep/d"])
    writers = {
        name: lambda file, text=text: file.write(text.encode()) for name, text in contents.items()
    }
    with lock_output_directory(Path("out"), (), files) as directory:
        directory.publish_files(files, writers)


@pytest.mark.parametrize("old", [{}, {"a": "1", "b": "1", "deep/d": "1"}], ids=["first", "later"])
def test_a_kill_before_any_step_leaves_all_old_or_all_new_files(old):
    new = {"a": "2", "c": "2"}
    saw_new_files = []
    for step in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        publish_files(old)
        Path("out/foreign").write_text("foreign")
        if not (child_pid := os.fork()):
            try:
                kill_injection.install_kill_hook(step, Path.cwd())
                publish_files(new)
            finally:
                os._exit(0)
        was_killed = os.waitpid(child_pid, 0)[1]
        contents = {
            name.removeprefix("out/"): content.decode()
            for name, content in read_visible_files("out").items()
        }
        assert contents.pop("foreign") == "foreign"
        assert contents in (old, new)
        saw_new_files.append(contents == new)
        publish_files({"b": "3"})
        assert read_visible_files("out") == {"out/b": b"3", "out/foreign": b"foreign"}
        assert not any(path.is_symlink() for path in Path("out").rglob("*"))
        if not was_killed:
            break
    assert saw_new_files == sorted(saw_new_files)
    assert saw_new_files.count(False) > 5 and saw_new_files.count(True) > 5


# For each command: a first run (or None), a second that replaces its output, and an output path.
COMMANDS = {
    "fit": ("fit table.csv -o out", "fit out/in.csv --no-report -o out", "out/scores.csv"),
    "evaluate": (
        "evaluate table.csv labels.csv -o out --no-report",
        "evaluate out/in.csv labels.csv --exclude p0 -o out --no-report",
        "out/evaluation.csv",
    ),
    "score": (
        "score m.json table.csv -o out/s.csv",
        "score m.json out/in.csv -o out/s.csv",
        "out/s.csv",
    ),
    "simulate": (
        "simulate east.csv north.csv south.csv --joint-scores --no-report -o out",
        "simulate east.csv north.csv out/sites/west.csv --no-report -o out",
        "out/sites/east/model.json",
    ),
    "demo": (None, "demo -o out", "out/hospitals/east.csv"),
    "terms": ("terms -o out/t.toml", "terms --joint-scores -o out/t.toml", "out/t.toml"),
    "init": ("init west", "init west --address 127.0.0.1:7", "west.card"),
    "roster": (
        "roster consortium.toml -o out/r.toml",
        "roster consortium.toml --remove east -o out/r.toml",
        "out/r.toml",
    ),
    "status": (None, "status pilot -o out", "out/model.json"),
    "join": (
        "join east.csv --study pilot --joint-scores -o out",
        "join east.csv --study pilot --joint-scores --no-report -o out",
        "out/predictors.csv",
    ),
    "backup": (None, "backup out/copy.db", "out/copy.db"),
}


@pytest.fixture(scope="module")
def pilot_consortium(tmp_path_factory):
    """Yield a running consortium whose three sites have finished the study `pilot`."""
    with Consortium(tmp_path_factory.mktemp("pilot"), THREE_SITES) as consortium:
        consortium.save_tables(split_by_columns(TABLE, THREE_SITES), "csv")
        consortium.start_coordinator()
        processes = [
            consortium.start_join(site, "pilot", "--joint-scores", suffix="csv")
            for site in THREE_SITES
        ]
        assert [wait_for_process(process).returncode for process in processes] == [0, 0, 0]
        yield consortium


@pytest.mark.parametrize("command", COMMANDS)
def test_inputs_and_foreign_files_survive_every_command_and_kill(
    command, pilot_consortium, tmp_path
):
    first_command, second_command, output_path = COMMANDS[command]
    home = pilot_consortium.get_home("hub" if command == "backup" else "east").path
    if command == "init":
        home = tmp_path / ".home"

    def run_with_kill(command_line, step=10**6):
        """Run `command_line` in a subprocess that is killed before file change number `step`."""
        arguments = [sys.executable, kill_injection.__file__, str(step), *command_line.split()]
        environment = os.environ | {"SUEL_HOME": str(home)}
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    Path("out/sites/east").mkdir(parents=True)
    for name in ("consortium.toml", *(f"{site}.csv" for site in THREE_SITES)):
        shutil.copy(pilot_consortium.directory / name, name)
    shutil.copy("south.csv", "out/sites/west.csv")
    TABLE[:200].write_csv("out/in.csv")
    TABLE.select("id", label=LABELS).write_csv("labels.csv")
    suel.fit(TABLE).save("m.json")
    for name in ("scores.csv", "model.json", "out/notes.txt", "out/sites/east/notes.txt"):
        Path(name).write_text("foreign")

    Path(output_path).parent.mkdir(exist_ok=True)
    Path(output_path).write_text("foreign")
    foreign_files = read_visible_files()
    assert run_with_kill(second_command).returncode == 2
    assert read_visible_files() == foreign_files
    Path(output_path).unlink()
    del foreign_files[output_path]

    assert not first_command or run_with_kill(first_command).returncode == 0
    old = read_visible_files()
    states = []
    writes_one_file = Path(output_path).suffix in (".toml", ".card", ".db") or command == "score"
    step_count = 4 if writes_one_file else 25
    kill_count = 1 if command == "demo" else 2
    for step in sorted(random.Random(command).sample(range(step_count), kill_count)):
        assert run_with_kill(second_command, step).returncode in (0, -signal.SIGKILL)
        states.append(read_visible_files())
    assert run_with_kill(second_command).returncode == 0
    new = read_visible_files()
    assert foreign_files.items() <= new.items() and new != old
    for state in states:
        assert foreign_files.items() <= state.items()
        # A study's bytes differ from run to run, so the new files are identified by name.
        demo_tables = {name for name in new if "hospitals" in name}
        is_new = state.keys() == new.keys() and all(
            state[name] != old.get(name) for name in new if new[name] != old.get(name)
        )
        assert state == old or is_new or (demo_tables and state.keys() - demo_tables == old.keys())
    assert not [*Path().rglob("*draft*"), *Path().rglob("work")]


def test_an_edited_result_is_kept_whether_or_not_it_is_an_input():
    run_command("fit table.csv --no-report")
    ranking = Path("suel-out/predictors.csv")
    ranking.write_text(ranking.read_text().replace(",,", ",ours,"))
    before = read_visible_files()
    for options, expected_message in (
        ("", "edited"),
        ("--groups suel-out/predictors.csv", "an input"),
    ):
        with pytest.raises(suel.InputError, match=expected_message):
            run_command(f"fit table.csv --no-report {options}")
    assert read_visible_files() == before


def test_results_are_recognized_without_their_manifest():
    run_command("fit table.csv")
    TABLE.with_columns(y=LABELS).write_csv("labelled.csv")
    run_command("evaluate labelled.csv --label y --no-report")
    shutil.rmtree("suel-out/.suel")
    run_command("fit table.csv --exclude p1 --no-report")
    names = {"model.json", "predictors.csv", "scores.csv", "evaluation.csv"}
    assert read_visible_files("suel-out").keys() == {f"suel-out/{name}" for name in names}


def test_score_replaces_neither_foreign_files_nor_fit_results():
    run_command("fit table.csv")
    Path("foreign.csv").write_text("id,score\nsomebody,4.2\n")
    TABLE.write_json("foreign.json")
    Path("latest.csv").symlink_to("suel-out/scores.csv")
    for _ in range(2):
        run_command("score suel-out/model.json table.csv --json -o own.json")
    for target in ("foreign.csv", "foreign.json", "latest.csv", "suel-out/scores.csv"):
        with pytest.raises(suel.InputError, match="another -o"):
            run_command(f"score suel-out/model.json table.csv -o {target}")
    Path("suel-out/report.html").rename("kept.html")
    Path("suel-out/report.html").symlink_to("../kept.html")
    run_command("fit table.csv --no-report")
    assert Path("kept.html").exists() and not Path("suel-out/report.html").is_symlink()


def test_two_results_cannot_be_linked_to_one_file():
    Path("suel-out").mkdir()
    for name in ("scores.csv", "predictors.csv"):
        Path("suel-out", name).symlink_to("../both.csv")
    with pytest.raises(suel.InputError, match="one file"):
        run_command("fit table.csv --no-report")


def test_an_output_directory_is_exclusive_to_one_run_and_one_site(pilot_consortium, monkeypatch):
    with (
        lock_output_directory(Path("out"), ()),
        pytest.raises(suel.InputError, match="Another suel"),
    ):
        run_command("fit table.csv -o out")
    assert not Path("out").exists()

    def join_study(site):
        """Join `pilot` again as `site`, which writes its stored result to suel-out/."""
        monkeypatch.setenv("SUEL_HOME", str(pilot_consortium.get_home(site).path))
        table = f"{pilot_consortium.directory / site}.csv --roster {pilot_consortium.roster}"
        return run_command(f"join {table} --study pilot --joint-scores --no-report")

    assert "stored result" in join_study("east").stderr
    assert {Path(name).stat().st_mode & 0o077 for name in read_visible_files("suel-out")} == {0}
    shutil.rmtree("suel-out/.suel")
    for run_other_command in (lambda: join_study("north"), lambda: run_command("fit table.csv")):
        with pytest.raises(suel.InputError, match="results of the site east"):
            run_other_command()


def test_links_and_pipes_are_written_through_and_modes_kept():
    run_command("fit table.csv --no-report")
    expected = Path("suel-out/scores.csv").rename("real.csv").read_bytes()
    Path("suel-out/scores.csv").symlink_to("../real.csv")
    Path("suel-out/model.json").chmod(0o600)
    run_command("fit table.csv --exclude p0 --no-report")
    assert Path("suel-out/scores.csv").is_symlink() and Path("real.csv").read_bytes() != expected
    assert Path("suel-out/model.json").stat().st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE) as reader:
        run_command("score suel-out/model.json table.csv -o pipe")
        assert pl.read_csv(reader.stdout.read()).equals(pl.read_csv("real.csv")["id", "score"])
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_short_write_is_an_error_and_the_last_results_stay(unbuffered):
    run_command("fit table.csv --no-report")
    before = read_visible_files("suel-out")
    for command_line in (
        "score suel-out/model.json table.csv",
        "fit table.csv --exclude p0 --no-report",
    ):
        with Path("printed").open("w") as stdout_file:
            result = subprocess.run(
                [*SUEL, *command_line.split()],
                stdout=stdout_file,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
            )
        assert result.returncode == 2
        assert b"Cannot write" in result.stderr
    assert read_visible_files("suel-out") == before


def test_showing_a_roster_writes_nothing_and_another_roster_cannot_replace_it(pilot_consortium):
    edited_roster = pilot_consortium.roster.read_text() + "# edited\n"
    Path("consortium.toml").write_text(edited_roster)
    assert "Fingerprint" in run_command(f"roster {pilot_consortium.roster}").stdout
    run_command("roster consortium.toml")
    with pytest.raises(suel.InputError, match="another roster"):
        run_command(f"roster {pilot_consortium.roster} --remove east")
    assert Path("consortium.toml").read_text() == edited_roster
    run_command("roster consortium.toml --remove east")
    assert "east" not in Path("consortium.toml").read_text()


@pytest.mark.parametrize("address", ["0.0.0.0:7443", "[::]:7443", "example.org:0"])
def test_a_wildcard_address_or_port_zero_is_refused(address):
    with pytest.raises(suel.InputError, match="--listen"):
        run_command(f"init centre --address {address}")
    assert not Path("centre.card").exists()
