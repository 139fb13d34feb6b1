"""Opens, verifies and locks the coordinator's SQLite database file."""

import sqlite3
from contextlib import AbstractContextManager
from pathlib import Path

from suel.errors import InputError
from suel.files import hold_file_lock, translate_write_errors, write_database
from suel_server.migrations import SCHEMA, SCHEMA_VERSION

DATABASE_FILENAME = "coordinator.db"


def open_read_only(
    path: Path, remedy: str = "Put a backup in its place with `suel restore FILE`."
) -> sqlite3.Connection:
    """Return a read-only connection to the database at `path`, after checking its integrity.

    Raises InputError if the file is missing, from a newer release, or corrupt. In the last case the
    message ends with the advice `remedy`.
    """
    if not path.is_file():
        raise InputError(f"There is no database at {path}. Check the path and SUEL_HOME.")
    db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
    try:
        (integrity_result,) = db.execute("PRAGMA quick_check(1)").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            db.close()
            raise InputError(f"{path} was written by a newer suel. Upgrade suel.")
        if integrity_result != "ok":
            raise sqlite3.DatabaseError("its pages do not add up")
        db.execute("SELECT name FROM studies LIMIT 1")
    except sqlite3.Error as error:
        db.close()
        raise InputError(
            f"{path} cannot be read as a coordinator's database ({error}), and was left as it "
            f"is. {remedy}"
        ) from error
    return db


def open_or_create_database(path: Path) -> sqlite3.Connection:
    """Return a writable connection to the verified database at `path`, creating it if needed."""
    if not path.exists():
        write_database(path, SCHEMA)
    open_read_only(path).close()
    with translate_write_errors(path, "Check the disk."):
        db = sqlite3.connect(path)
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
    return db


def lock_home(home: Path) -> AbstractContextManager[None]:
    """Create the directory `home` if needed, and return a context manager that locks it.

    Entering it raises InputError if another coordinator holds the lock.
    """
    with translate_write_errors(home):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    busy_message = f"Another coordinator is using {home}. Stop it, or set another SUEL_HOME."
    return hold_file_lock(home / "coordinator.lock", busy_message)
