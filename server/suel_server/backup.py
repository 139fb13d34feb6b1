"""Backs up and restores the coordinator's database."""

import shutil
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from suel.errors import InputError
from suel.files import is_stream, open_atomic
from suel_server.database import DATABASE_FILENAME, lock_home, open_read_only


def back_up_database(home: Path, target: Path) -> None:
    """Copy the database in `home` to `target`, consistently even while the coordinator runs.

    Raises InputError if `target` is one of the coordinator's own files, or is an existing file
    other than a backup.
    """
    if target.resolve().parent == home.resolve() and target.name.startswith("coordinator."):
        raise InputError(f"{target} is the coordinator's own. Choose another name.")
    if target.is_file() and target.stat().st_size and not is_stream(target):
        open_read_only(target, "Choose another name.").close()
    _copy_database(home / DATABASE_FILENAME, target)


def restore_database(home: Path, source: Path) -> Path | None:
    """Replace the database in `home` with the backup `source`. The coordinator must be stopped.

    Returns the directory to which the old database was moved, or None if there was none.
    """
    with lock_home(home):
        staged_path = home / f"{DATABASE_FILENAME}.restoring"
        _copy_database(source, staged_path)
        paths = [home / (DATABASE_FILENAME + suffix) for suffix in ("", "-wal", "-shm")]
        old_paths = [path for path in paths if path.exists()]
        archive_directory = home / f"replaced-{time.time_ns()}"
        for path in old_paths:
            archive_directory.mkdir(exist_ok=True)
            path.rename(archive_directory / path.name)
        staged_path.rename(home / DATABASE_FILENAME)
        return archive_directory if old_paths else None


def _copy_database(source: Path, target: Path) -> None:
    """Write a consistent snapshot of the database `source` to `target`, a file or a stream."""
    with (
        closing(open_read_only(source, "Use an earlier backup.")) as db,
        open_atomic(target, private=True) as file,
        TemporaryDirectory(dir=source.parent if is_stream(target) else target.parent) as directory,
    ):
        snapshot_path = Path(directory, DATABASE_FILENAME)
        db.execute("VACUUM INTO ?", [str(snapshot_path)])
        with snapshot_path.open("rb") as snapshot_file:
            shutil.copyfileobj(snapshot_file, file)
