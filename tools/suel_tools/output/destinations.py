"""Output files and directories. No input or foreign file is ever changed or deleted."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from suel.errors import InputError
from suel.files import (
    get_sidecar_path,
    hold_file_lock,
    is_stream,
    open_atomic,
    open_temporary_file,
    translate_write_errors,
    write_text,
)
from suel_tools.output import swap

FileWriter = Callable[[BinaryIO], object]
InputPaths = Iterable[Path | None]
HEADER_BYTES = 1024


def check_editable_file(
    path: Path, header_pattern: bytes, inputs: InputPaths = (), byte_count: int = HEADER_BYTES
) -> None:
    """Raise InputError unless a file that users edit, such as a roster, may be replaced.

    `path` must be none of the `inputs`, and be absent, empty, or match `header_pattern` in its
    first `byte_count` bytes (-1 for all).
    """
    _check_replaceable(path, inputs, lambda: starts_with_pattern(path, header_pattern, byte_count))


def _check_replaceable(path: Path, inputs: InputPaths, is_own_output: Callable[[], bool]) -> None:
    """Raise InputError if `path`, or the target of that link, holds data that must not be replaced.

    `is_own_output` says whether the existing file was written by this command.
    """
    _refuse_input(path, _resolve_input_files(inputs))
    candidates = (path, Path(os.path.realpath(path))) if path.exists() else ()
    for candidate in candidates:
        file_sets = OutputDirectory(candidate.parent, ()).load_record().values()
        if any(candidate.name in file_set["files"] for file_set in file_sets):
            raise InputError(f"{path} is one of the results of another run. Choose another -o.")
    with translate_write_errors(path):
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a directory. Give -o a file name.")
        if path.is_file() and path.stat().st_size and not is_stream(path) and not is_own_output():
            raise _make_foreign_file_error(path)


class OutputFile:
    """A single output file, which is replaced only if its hash is in its record.

    The record is a sidecar file and not an entry in the directory's .suel, so runs that write
    different files share no state, even if different users own them.
    """

    def __init__(self, path: Path, inputs: InputPaths) -> None:
        """Describe the output at `path` of a command that reads the files `inputs`."""
        self.path, self._inputs = path, list(inputs)
        self._record_path = get_sidecar_path(Path(os.path.realpath(path)), ".suel")

    def check_replaceable(self) -> None:
        """Raise InputError if the output exists and is not suel's own, unedited file."""
        _check_replaceable(self.path, self._inputs, self._is_recorded)

    @contextmanager
    def open_for_writing(self, *, private: bool) -> Iterator[BinaryIO]:
        """Yield a file that replaces the output when the block ends. Streams get no record."""
        with open_atomic(self.path, private=private) as file:
            yield file
            if is_stream(self.path):
                return
            file.flush()
            # Another program may have written the output since the first check.
            self.check_replaceable()
            # Both hashes are recorded before the rename, so a kill leaves a recorded file.
            versions = (self.path, Path(file.name))
            record = {"hashes": [_hash_file(version) for version in versions if version.exists()]}
            write_text(self._record_path, json.dumps(record), private=private)

    def _is_recorded(self) -> bool:
        """Return whether the hash of the existing output is in its record."""
        return _hash_file(self.path) in _load_record(self._record_path).get("hashes", ())


def starts_with_pattern(path: Path, pattern: bytes, byte_count: int = HEADER_BYTES) -> bool:
    """Return whether the first `byte_count` bytes at `path` match the regex `pattern`."""
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(byte_count)))


@dataclass(frozen=True)
class FileSet:
    """Output files that are replaced together. Sets of different kinds can share a directory.

    `names` are all the files that a run may write, and `site` is the party that owns them.
    `find_unrecorded_files` returns the set's site and files in a directory that has no record, such
    as a copy.
    """

    kind: str
    names: Collection[str]
    site: str | None = None
    find_unrecorded_files: Callable[[Path], tuple[str | None, list[str]]] = lambda _: (None, [])


class OutputDirectory:
    """A directory of results, whose .suel records the hash of each file that suel wrote."""

    def __init__(self, path: Path, inputs: InputPaths) -> None:
        """Describe the directory at `path` for a command that reads the files `inputs`."""
        self.path, self._inputs = path, _resolve_input_files(inputs)
        state_directory = Path(os.path.realpath(path), ".suel")
        self._record_path, self._work_directory = (
            state_directory / "written.json",
            state_directory / "work",
        )

    def check_writable(self, file_set: FileSet, up_to_date: Collection[str] = ()) -> list[str]:
        """Return the previous run's unedited files. Raise InputError if `file_set` is blocked.

        The files named in `up_to_date` already hold their new content, so it does not matter who
        wrote them.
        """
        previous = self.load_record().get(file_set.kind)
        with translate_write_errors(self.path):
            if previous:
                site, own_files = previous["site"], self._list_unchanged_files(previous["files"])
            else:
                site, own_files = file_set.find_unrecorded_files(self.path)
            if own_files and site not in (None, file_set.site):
                raise InputError(
                    f"{self.path} holds the results of the site {site}. Choose another -o."
                )
            names_by_target: dict[Path, str] = {}
            for name in file_set.names:
                _refuse_input(path := self.path / name, self._inputs)
                first_name = names_by_target.setdefault(_resolve_target(path, written=True), name)
                if first_name != name and not is_stream(path):
                    raise InputError(f"{path} and {first_name} lead to one file. Remove a link.")
                is_occupied = path.is_dir() or (path.is_file() and path.stat().st_size > 0)
                if is_occupied and name not in own_files and name not in up_to_date:
                    raise _make_foreign_file_error(path)
        return own_files

    def publish_files(
        self, file_set: FileSet, writers: Mapping[str, FileWriter], *, private: Collection[str] = ()
    ) -> list[Path]:
        """Atomically replace the previous `file_set`, and return the paths that were written.

        `writers` maps each file name to a function that writes it. Files named in `private` are
        readable only by their owner. A previous result that is now an input is not deleted.
        """
        streams = [name for name in writers if is_stream(self.path / name)]
        staged = [name for name in writers if name not in streams]
        hashes = {}
        for index, name in enumerate(staged):
            with translate_write_errors(path := self.path / name):
                staging_path = swap.get_staging_path(self._work_directory, index)
                with open_temporary_file(staging_path, path, private=name in private) as file:
                    writers[name](file)
                hashes[name] = [_hash_file(staging_path)]
        for name in streams:
            with open_atomic(self.path / name) as file:
                writers[name](file)
        previous = self.check_writable(file_set, self._list_unchanged_files(hashes))
        inputs = [name for name in previous if _is_input(self.path / name, self._inputs)]
        names = [name for name in dict.fromkeys([*staged, *previous]) if name not in inputs]
        with translate_write_errors(self.path):
            # Until the swap is over, a file may have its old hash or its new one.
            previous_hashes = {name: [_hash_file(self.path / name)] for name in previous}
            self._save_record(
                file_set,
                previous_hashes | {n: previous_hashes.get(n, []) + hashes[n] for n in staged},
            )
            swap.swap_files(
                self._work_directory,
                [_resolve_target(self.path / name, name in staged) for name in names],
            )
            self._save_record(file_set, hashes | {name: previous_hashes[name] for name in inputs})
            self.recover_interrupted_swap()
        for name in names[len(staged) :]:
            _remove_empty_directories(self.path / parent for parent in Path(name).parents[:-1])
        return [self.path / name for name in writers]

    def recover_interrupted_swap(self) -> None:
        """Turn any links that a killed run left into files, and delete its staging directory."""
        names = (name for file_set in self.load_record().values() for name in file_set["files"])
        swap.clean_up_swap(self._work_directory, (self.path / name for name in names))

    def _list_unchanged_files(self, hashes: Mapping[str, Collection[str]]) -> list[str]:
        """Return the names in `hashes` whose files exist in this directory with a listed hash."""
        contained = (
            name for name in hashes if not Path(name).is_absolute() and ".." not in Path(name).parts
        )
        return [
            name
            for name in contained
            if (path := self.path / name).is_file() and _hash_file(path) in hashes[name]
        ]

    def load_record(self) -> dict[str, Any]:
        """Return the site and the file hashes of each kind of file set that was written here."""
        return _load_record(self._record_path)

    def _save_record(self, file_set: FileSet, hashes: Mapping[str, Collection[str]]) -> None:
        """Record the SHA-256 `hashes` that each file of `file_set` may have."""
        record = self.load_record() | {file_set.kind: {"site": file_set.site, "files": hashes}}
        write_text(self._record_path, json.dumps(record, indent=1))


@contextmanager
def lock_output_directory(
    path: Path, inputs: InputPaths, *file_sets: FileSet, wait: float = 0
) -> Iterator[OutputDirectory]:
    """Yield the directory at `path` under an exclusive lock, checked for writing `file_sets`.

    It waits up to `wait` seconds for another run's lock. A directory that it created is removed
    again if nothing was written.
    """
    if str(path) == "-":
        raise InputError("The results are several files. Give -o a folder.")
    state_directory = path / ".suel"
    directory = OutputDirectory(path, inputs)
    created = [
        missing for missing in (state_directory, *state_directory.parents) if not missing.exists()
    ]
    with translate_write_errors(path):
        state_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        busy_message = f"Another suel is writing to {path}. Wait for it, or choose another -o."
        stack.enter_context(
            hold_file_lock(state_directory / "lock", busy_message, timeout_seconds=wait)
        )
        try:
            with translate_write_errors(path):
                directory.recover_interrupted_swap()
            for file_set in file_sets:
                directory.check_writable(file_set)
            yield directory
        finally:
            with suppress(OSError):
                directory.recover_interrupted_swap()
                if created and [entry.name for entry in state_directory.iterdir()] == ["lock"]:
                    (state_directory / "lock").unlink()
                    _remove_empty_directories(created)


def _load_record(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing or corrupt."""
    try:
        record = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def _resolve_input_files(inputs: InputPaths) -> list[str]:
    """Return the `inputs` that are regular files. Redirected standard input counts as one."""
    paths = (Path("/dev/stdin") if str(path) == "-" else path for path in inputs if path)
    return [path for path in map(os.path.expanduser, paths) if os.path.isfile(path)]  # noqa: PTH113


def _is_input(path: Path, inputs: Collection[str]) -> bool:
    """Return whether `path` is the same file as one of `inputs`."""
    return path.is_file() and any(map(path.samefile, inputs))


def _refuse_input(path: Path, inputs: Collection[str]) -> None:
    """Raise InputError if the output `path` is one of the command's `inputs`."""
    if _is_input(path, inputs):
        raise InputError(f"The results would replace {path}, an input. Choose another -o.")


def _make_foreign_file_error(path: Path) -> InputError:
    """Return the error for a file at `path` that suel did not write, or that was edited."""
    return InputError(
        f"The results would replace {path}, which suel did not write, or which has been edited "
        "since. Move it, or choose another -o."
    )


def _resolve_target(path: Path, written: bool) -> Path:
    """Return the path to replace or delete for the output `path`.

    A symlink is followed if the file is to be `written`. Otherwise only the link is deleted.
    """
    return Path(os.path.realpath(path)) if written else path.parent.resolve() / path.name


def _hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    """Remove each of `directories` in turn, and stop at the first that is not empty."""
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
