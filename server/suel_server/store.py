"""Stores studies, models and the audit log in SQLite. No share or score is ever written here."""

import json
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple, dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from suel.errors import PeerError
from suel_server.database import (
    DATABASE_FILENAME,
    lock_home,
    open_or_create_database,
    open_read_only,
)
from suel_server.migrations import UNUSED_COLUMN_VALUE

log = logging.getLogger("suel.coordinator")

# Limits a query to the newest rows of the audit log, so that its cost is bounded.
RECENT_AUDIT_CONDITION = "id > (SELECT max(id) - 100000 FROM audit)"

type StudyState = Literal["open", "finished", "failed", "cancelled"]


class StorageError(PeerError):
    """Reports that the database could not be used. Its earlier contents are intact."""


@dataclass(frozen=True)
class PersistedStudy:
    """Holds the state of a study that survives a restart, in the order of the table's columns.

    Attributes:
        name: The study's key: its name, with a suffix for a batch of new rows.
        generation: How many times the name has been opened, including this one.
        opened_by: The site that joined first.
        terms: The agreed terms, as JSON.
        state: Whether the study is open, or how it ended.
        deadline: The Unix time at which it times out.
        attempt: The number of attempts started.
        exit_code: The exit code of the error that ended it, or 0.
        reason: That error's message.
        parties: The participants, or the quorum of them with which it started.
    """

    name: str
    generation: int
    opened_by: str
    terms: str
    state: StudyState
    deadline: float
    attempt: int = 0
    exit_code: int = 0
    reason: str = ""
    parties: tuple[str, ...] = ()


class CoordinatorStore:
    """Reads and writes the coordinator's database. An SQLite failure raises StorageError.

    Attributes:
        is_healthy: False from a failed operation until the next successful write.
        close: Closes the database and releases the lock on its directory.
    """

    def __init__(self, home: Path) -> None:
        """Lock the directory `home`, and open or create the database in it."""
        with ExitStack() as stack:
            stack.enter_context(lock_home(home))
            self._db = open_or_create_database(home / DATABASE_FILENAME)
            stack.callback(self._db.close)
            self.close = stack.pop_all().close
        self.is_healthy = True

    def save_study(
        self, record: PersistedStudy, event: str, party: str = "", model: bytes = b""
    ) -> None:
        """Write `record`, an audit `event` by `party` and any `model` JSON in one transaction."""
        *scalar_fields, parties = astuple(record)
        row = (*scalar_fields, json.dumps(parties), UNUSED_COLUMN_VALUE)
        placeholders = ",".join("?" * len(row))
        with self._open_transaction():
            self._db.execute(f"REPLACE INTO studies VALUES ({placeholders})", row)
            if model:
                result = (record.name, sha256(model).digest(), model)
                self._db.execute("INSERT INTO results VALUES (?, ?, ?)", result)
            self._insert_audit_row(event, record.name, party, record.reason)

    def append_audit_event(
        self, event: str, study: str = "", party: str = "", detail: str = ""
    ) -> None:
        """Write `event` to the audit log and to standard error, in a transaction of its own."""
        with self._open_transaction():
            self._insert_audit_row(event, study, party, detail)

    def find_study(self, name: str) -> PersistedStudy | None:
        """Return the stored study with the key `name`, or None if there is none."""
        return next(iter(self._select_studies("WHERE name = ?", name)), None)

    def list_open_studies(self) -> list[PersistedStudy]:
        """Return all studies that have not ended."""
        return self._select_studies("WHERE state = 'open'")

    def list_recent_studies(self, count: int, party: str | None = None) -> list[PersistedStudy]:
        """Return the open studies, then about `count` of the last to end, newest first.

        If `party` is given, only its studies are listed.
        """
        has_party = "?1 IS NULL OR ?1 IN (SELECT value FROM json_each(parties))"
        open_count = "(SELECT count(*) FROM studies WHERE state = 'open')"
        order = "state = 'open' DESC, rowid DESC"
        clause = f"WHERE {has_party} ORDER BY {order} LIMIT ?2 + {open_count}"
        return self._select_studies(clause, party, count)

    def read_end_times(self) -> dict[str, float]:
        """Return the Unix time at which each study last ended, from the recent audit log."""
        query = (
            f"SELECT study, time FROM audit WHERE {RECENT_AUDIT_CONDITION} "
            "AND event IN ('finished', 'failed', 'cancelled') ORDER BY id"
        )
        return dict(self._fetch_rows(query))

    def list_refusals(self, count: int) -> list[tuple[float, str, str, str]]:
        """Return up to `count` recent refusals as (time, study, party, reason), newest first.

        Only the latest one for each party and study is included.
        """
        query = (
            f"SELECT max(time), study, party, detail FROM audit WHERE {RECENT_AUDIT_CONDITION} "
            "AND event = 'refused' GROUP BY study, party ORDER BY 1 DESC LIMIT ?"
        )
        return self._fetch_rows(query, count)

    def read_model(self, name: str) -> bytes | None:
        """Return the model JSON of the study `name`, or None. Raise if its checksum is wrong."""
        rows = self._fetch_rows("SELECT sha256, model FROM results WHERE study = ?", name)
        if not rows:
            return None
        expected_digest, model_json = rows[0]
        if sha256(model_json).digest() != expected_digest:
            raise StorageError(f"The stored model of {name} is damaged. Restore a backup.")
        return bytes(model_json)

    def _select_studies(self, clause: str, *values: object) -> list[PersistedStudy]:
        """Return the studies that the SQL `clause` selects, with `values` as its parameters."""
        rows = self._fetch_rows(f"SELECT * FROM studies {clause}", *values)
        return [
            replace(PersistedStudy(*scalar_fields), parties=tuple(json.loads(parties_json)))
            for *scalar_fields, parties_json, _unused in rows
        ]

    def _fetch_rows(self, statement: str, *values: object) -> list[Any]:
        """Return all rows of the SQL `statement`, with `values` as its parameters."""
        with self._translate_sqlite_errors():
            return self._db.execute(statement, values).fetchall()

    def _insert_audit_row(self, event: str, study: str, party: str, detail: str) -> None:
        """Insert `event` into the audit table within the current transaction, and log it."""
        entry = (time.time(), event, study, party, detail)
        self._db.execute("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?)", entry)
        log.info(event, extra={"fields": {"study": study, "party": party, "detail": detail}})

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        """Run the block in a transaction, and mark the store healthy once it commits."""
        with self._translate_sqlite_errors(), self._db:
            yield
        self.is_healthy = True

    @contextmanager
    def _translate_sqlite_errors(self) -> Iterator[None]:
        """Convert an SQLite error in the block to StorageError, and mark the store unhealthy."""
        try:
            yield
        except sqlite3.Error as error:
            self.is_healthy = False
            log.error("storage failed", extra={"fields": {"detail": str(error)}})
            raise StorageError(
                f"The coordinator cannot use its database: {error}. Nothing is lost. Its operator "
                "should check the disk, and then you can join again."
            ) from error


def iter_audit_entries(home: Path) -> Iterator[dict[str, Any]]:
    """Yield each audit entry of the database in `home` as a dictionary, oldest first."""
    with closing(open_read_only(home / DATABASE_FILENAME)) as db:
        db.row_factory = sqlite3.Row
        yield from map(dict, db.execute("SELECT time, event, study, party, detail FROM audit"))
