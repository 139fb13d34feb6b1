"""Leases: file locks that the operating system releases when their process exits.

A reservation in the ledger counts only while its lease is held, so a crash leaks no budget. Call
both functions inside a ledger transaction, which keeps a probe from colliding with another lock.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from suel.errors import InputError
from suel.files import hold_file_lock


@contextmanager
def hold_lease(directory: Path) -> Iterator[str]:
    """Hold a new lease in `directory` until the block exits, and yield its name."""
    path = directory / f"lease-{secrets.token_hex(16)}.lock"
    try:
        with hold_file_lock(path, f"Another process has locked {path}. Try again."):
            yield path.name
    finally:
        with suppress(OSError):  # `sweep_leases` deletes it later.
            path.unlink()


def sweep_leases(directory: Path) -> set[str]:
    """Delete the expired leases in `directory`, and return the names of those still held."""
    active_names = set()
    for path in directory.glob("lease-*.lock"):
        try:
            with hold_file_lock(path, "The lease is held."):
                pass
        except InputError:
            active_names.add(path.name)
        else:
            path.unlink(missing_ok=True)
    return active_names
