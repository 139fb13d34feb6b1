"""Atomic replacement of several files, even if the process is killed.

No system call renames several files. So each old file first becomes a symlink that resolves,
through one shared symlink called the switch, to its old content. One rename points the switch at
the new files, and the symlinks are then replaced by regular files.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from suel.files import open_atomic, sync_directory

OLD, NEW, SWITCH = "old", "new", "switch"
MAX_LINKS = 8


def get_staging_path(work_directory: Path, index: int) -> Path:
    """Return where the new content of target `index` is staged in `work_directory`."""
    (work_directory / NEW).mkdir(parents=True, exist_ok=True)
    return work_directory / NEW / str(index)


def swap_files(work_directory: Path, targets: Sequence[Path]) -> None:
    """Replace all `targets` at once with the files staged in `work_directory`.

    A target with no staged file is deleted.
    """
    for index, target in enumerate(targets):
        if get_staging_path(work_directory, index).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
    # On a disk that has no links, the renames below follow each other within a millisecond.
    with suppress(OSError):
        _switch_symlinks(work_directory, targets)
    for index, target in enumerate(targets):
        _move_file(get_staging_path(work_directory, index), target)
    for directory in {target.parent for target in targets}:
        sync_directory(directory)


def clean_up_swap(work_directory: Path, paths: Iterable[Path]) -> None:
    """Replace any symlinks that a killed swap left at `paths` by files, and delete
    `work_directory`.
    """
    for path in paths:
        for _ in range(MAX_LINKS):
            if not path.is_symlink():
                break
            target = Path(os.path.normpath(path.parent.resolve() / path.readlink()))
            if target.parent == work_directory / SWITCH:
                _move_file(target, path)
                sync_directory(path.parent)
            path = target
    with suppress(FileNotFoundError):
        shutil.rmtree(work_directory)


def _switch_symlinks(work_directory: Path, targets: Sequence[Path]) -> None:
    """Link each of `targets` through the switch, then point the switch at the new files."""
    (work_directory / OLD).mkdir()
    for index, target in enumerate(targets):
        if target.exists():
            (work_directory / OLD / str(index)).hardlink_to(target.resolve())
    _replace_with_symlink(work_directory, work_directory / SWITCH, work_directory / OLD)
    for directory in (work_directory / OLD, work_directory / NEW, work_directory):
        sync_directory(directory)
    for index, target in enumerate(targets):
        _replace_with_symlink(work_directory, target, work_directory / SWITCH / str(index))
    _replace_with_symlink(work_directory, work_directory / SWITCH, work_directory / NEW)
    sync_directory(work_directory)


def _replace_with_symlink(work_directory: Path, path: Path, target: Path) -> None:
    """Atomically make `path` a relative symlink to `target`, staging it in `work_directory`."""
    (work_directory / "link").symlink_to(os.path.relpath(target, path.parent))
    (work_directory / "link").replace(path)


def _move_file(source: Path, target: Path) -> None:
    """Move `source` to `target`, also across file systems. With no `source`, delete `target`."""
    if not source.exists():
        target.unlink(missing_ok=True)
        return
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        private = not source.stat().st_mode & 0o077
        with source.open("rb") as content, open_atomic(target, private=private) as file:
            shutil.copyfileobj(content, file)
