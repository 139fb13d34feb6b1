"""Atomic, durable file writes and file locks. A reader sees the old file or the new, never part."""

import glob
import os
import secrets
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from suel.errors import InputError

TEMPORARY_FILE_SUFFIX = ".suel-draft-"
DISK_FULL_REMEDY = "Free some space or choose another place."


@contextmanager
def open_atomic(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the block ends without an error.

    For a symbolic link, the target is replaced. A pipe or a device is written to directly.

    Args:
        path: The destination. Missing parent directories are created.
        private: Make the file accessible only to its owner.

    Raises:
        InputError: If the file cannot be written.
    """
    with translate_write_errors(path):
        if is_stream(path):
            with path.open("ab") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        prefix = get_sidecar_path(target, TEMPORARY_FILE_SUFFIX).name
        # Remove the temporary files of earlier writes that were killed.
        for stale_path in target.parent.glob(glob.escape(prefix) + "?" * 8):
            stale_path.unlink(missing_ok=True)
        temporary_path = target.with_name(prefix + secrets.token_hex(4))
        try:
            with open_temporary_file(temporary_path, target, private=private) as file:
                yield file
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
        sync_directory(target.parent)


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return a hidden path in the directory of `path`, derived from its name and `suffix`."""
    # The checksum distinguishes names that are equal once truncated.
    checksum = zlib.crc32(os.fsencode(path.name))
    return path.parent / f".{path.name[:50]}.{checksum:08x}{suffix}"


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    """Atomically write `text` to `path` as UTF-8, accessible only to its owner if `private`."""
    with open_atomic(path, private=private) as file:
        file.write(text.encode())


def write_database(path: Path, script: str) -> None:
    """Atomically create an owner-only SQLite database at `path` from the SQL `script`.

    It is built in memory first, so an empty file or a partial schema always means corruption.
    """
    with closing(sqlite3.connect(":memory:")) as database, open_atomic(path, private=True) as file:
        database.executescript(script)
        file.write(database.serialize())


@contextmanager
def open_temporary_file(temporary_path: Path, target: Path, *, private: bool) -> Iterator[BinaryIO]:
    """Create the file `temporary_path` for writing, and fsync it when the block ends.

    It grants others no permission that the existing file `target`, which it is to replace, does
    not. If `private`, it grants them none.
    """
    mode = 0o600 if private else 0o666
    if target.exists():
        mode &= target.stat().st_mode | 0o600
    with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or an inherited descriptor, and not replaceable."""
    # /dev/stdout may resolve to a regular file, which the shell has opened and must stay in place.
    is_inherited = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return is_inherited or (path.exists() and not path.is_file() and not path.is_dir())


def sync_directory(directory: Path) -> None:
    """Fsync `directory` so that its new entries survive a power loss, if the platform allows it."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def translate_write_errors(target: object, remedy: str = DISK_FULL_REMEDY) -> Iterator[None]:
    """Re-raise an OS or SQLite error in the block as an InputError naming `target` and `remedy`.

    BrokenPipeError passes through, since the reader of a pipe may close it early.
    """
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot write {target}: {cause}. {remedy}") from error


@contextmanager
def hold_file_lock(path: Path, busy_message: str, *, timeout_seconds: float = 0) -> Iterator[None]:
    """Hold an exclusive inter-process lock on the file `path` for the duration of the block.

    The lock is an SQLite transaction, which is portable and is released if its process dies.

    Raises:
        InputError: With `busy_message`, if the lock is still taken after `timeout_seconds`.
    """
    with translate_write_errors(path):
        connection = sqlite3.connect(path, timeout=timeout_seconds, check_same_thread=False)
    with closing(connection):
        with translate_write_errors(path):
            try:
                connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE;")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname == "SQLITE_BUSY":
                    raise InputError(busy_message) from None
                raise
        yield
