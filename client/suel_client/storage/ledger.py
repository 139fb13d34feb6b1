"""A site's SQLite ledger and audit log: its studies, their costs, noise seeds and results."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.constants import DEFAULT_EPSILON_BUDGET
from suel.errors import InputError, RefusedError
from suel.files import hold_file_lock, sync_directory, translate_write_errors, write_database
from suel.loading import parse_model
from suel.model.base import EnsembleModel
from suel.model.study import StudyRecord
from suel_client.mechanisms.factory import create_mechanism
from suel_client.storage.budget import Budget, Charge
from suel_client.storage.chunks import read_chunks, write_chunks
from suel_client.storage.leases import hold_lease, sweep_leases
from suel_client.storage.migrations import LEDGER_FORMAT, iter_migration_statements
from suel_client.storage.randomness import SecretGenerator, generate_os_secret
from suel_proto.config.study_config import StudyConfig

# The most rows of a `ScoreRelease` in one blob, because SQLite copies a blob in full.
MAX_BLOB_ROWS = 1 << 20
# The most attempts at one unfinished batch with padding. Each may draw new padding if a peer
# changes its table.
MAX_BATCH_ATTEMPTS = 20
RESULTS_FOR_INPUT = "results WHERE study = ? AND digest = ?"
AUDIT_LOG = "audit.jsonl"
LOCK_TIMEOUT_SECONDS = 60
# Matches an audit event for shares of this site's own rows. A helper has none, and needs no ledger.
SHARING_EVENT_PATTERN = re.compile(rb'"event": "sharing".*"rows": [1-9]')


class LedgerError(RefusedError):
    """Refuses a study because of the site's records. Its message is private and never sent."""


@dataclass(frozen=True)
class LedgerEntry:
    """Identifies a site's input to one study. A retry must have an equal entry.

    Attributes:
        study: The study's key in the ledger.
        terms: The agreed terms.
        parties: The participants in the attempt.
        digest: The digest of the site's data, from `StudyContext.input_digest`.
    """

    study: str
    terms: StudyConfig
    parties: tuple[str, ...]
    digest: bytes

    def to_row(self) -> tuple[str, str, str, bytes]:
        """Return the values of the SQL columns `study`, `terms`, `parties` and `digest`."""
        return self.study, self.terms.to_json(), json.dumps(self.parties), self.digest


@dataclass(frozen=True)
class Reservation:
    """Holds `rho` of the budget for one attempt at `entry`, with the `seed` of its noise."""

    entry: LedgerEntry
    rho: float
    seed: bytes = field(repr=False)


@dataclass(frozen=True)
class ScoreRelease:
    """Records what a site contributed to a set of joint scores.

    Attributes:
        weights: The digest of the model's weights.
        ids: A hash of each row's ID.
        parts: The site's partial score for each row, in fixed point.
    """

    weights: str
    ids: Ints = field(repr=False)
    parts: Ints = field(repr=False)

    def select_rows(self, rows: Bools | slice) -> ScoreRelease:
        """Return a copy with only the `rows` that a boolean mask or a slice selects."""
        return replace(self, ids=self.ids[rows], parts=self.parts[rows])


@dataclass(frozen=True)
class StoredResult:
    """Holds a study's result as the ledger stores it, with rows in the order of the sorted IDs.

    Attributes:
        model: The site's copy of the fitted model.
        scores: The site's joint scores, or None if it got none.
        matched: Which rows took part, or None if all did.
        finished_by: The certificate digest of the coordinator that reported the study finished,
            or None if none has.
    """

    model: EnsembleModel
    scores: Floats | None = field(default=None, repr=False)
    matched: Bools | None = field(default=None, repr=False)
    finished_by: bytes | None = None

    @property
    def study(self) -> StudyRecord:
        """Return the model's record of the study."""
        assert self.model.study
        return self.model.study


class Ledger:
    """Reads and writes a site's ledger and audit log. Several processes may share them.

    Each operation opens its own connection. A parameter `study` is a `StudyContext.ledger_key`,
    and `digest` is its `input_digest` unless stated otherwise.
    """

    def __init__(self, home: Path, generate_secret: SecretGenerator = generate_os_secret) -> None:
        """Use the files in the directory `home`, and draw new seeds from `generate_secret`."""
        self._path = home / "ledger.db"
        self._audit_path = home / AUDIT_LOG
        self._generate_secret = generate_secret

    def check_retry(self, entry: LedgerEntry) -> None:
        """Raise LedgerError if `entry` differs from an earlier attempt, or has had too many."""
        if self._database_exists():
            with self._open_transaction() as db:
                _check_retry(db, entry)

    @contextmanager
    def reserve_budget(self, entry: LedgerEntry, rho: float) -> Iterator[Reservation | None]:
        """Hold `rho` of the budget until the block exits, or raise if the study is refused.

        Yields None if the caller must wait for other studies' reservations and try again. Exiting
        the block never undoes a charge, whichever attempt made it.
        """
        with ExitStack() as stack:
            with self._open_transaction() as db:
                _check_retry(db, entry)
                _delete_expired_reservations(db, sweep_leases(self._path.parent))
                _check_concurrent_attempts(db, entry)
                reservation = None
                if _read_budget(db).can_reserve(entry.study, rho, _get_reserved_rho(db)):
                    lease = stack.enter_context(hold_lease(self._path.parent))
                    row = (lease, *entry.to_row(), rho)
                    db.execute("INSERT INTO reservations VALUES (?, ?, ?, ?, ?, ?)", row)
                    reservation = Reservation(entry, rho, self._get_or_create_seed(db, entry))
            yield reservation

    def charge_reservation(self, reservation: Reservation, pins: Mapping[str, bytes]) -> None:
        """Charge `reservation` and store `pins`, a digest for each step, in one transaction.

        A retry is not charged twice. A batch of new rows is free: only its attempts are counted.
        """
        entry, rho = reservation.entry, reservation.rho
        with self._open_transaction() as db:
            _check_retry(db, entry)
            if entry.terms.scores_new_rows:
                db.execute(
                    "UPDATE pending_seeds SET attempt_count = attempt_count + 1 "
                    "WHERE study = ? AND digest = ?",
                    (entry.study, entry.digest),
                )
                return
            # The total may have been lowered since the reservation.
            _read_budget(db).check_affordable(entry.study, rho)
            row = (*entry.to_row(), _format_current_time(), rho, reservation.seed)
            db.execute("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            # Another site may have brought labels since the first attempt.
            db.execute("UPDATE entries SET rho=?1 WHERE study=?2 AND rho<?1", (rho, entry.study))
            db.execute("DELETE FROM pending_seeds WHERE study = ?", [entry.study])
            for step, digest in pins.items():
                _store_pin(db, entry.study, step, digest)

    def check_pins(self, study: str, pins: Mapping[str, bytes]) -> None:
        """Raise if an earlier attempt stored another digest for a step in `pins`."""
        with self._open_transaction() as db:
            for step, digest in pins.items():
                _check_pin(db, study, step, digest)

    def store_pin(self, study: str, step: str, digest: bytes) -> None:
        """Record the `digest` of a `step` of `study`. Raise LedgerError if another is recorded."""
        with self._open_transaction() as db:
            _store_pin(db, study, step, digest)

    def read_budget(self) -> Budget:
        """Return the site's budget and charges, or the default budget if there is no ledger yet."""
        if not self._database_exists():
            return Budget(DEFAULT_EPSILON_BUDGET, [])
        with self._open_transaction() as db:
            return _read_budget(db)

    def set_budget(self, epsilon: float) -> None:
        """Set the site's total budget to `epsilon`, after writing the change to the audit log."""
        self.append_audit_event("budget set", {"from": self.read_budget().total, "to": epsilon})
        with self._open_transaction() as db:
            db.execute("INSERT INTO budgets VALUES (?, ?)", (_format_current_time(), epsilon))

    def find_terms(self, study: str) -> StudyConfig | None:
        """Return the terms under which the site has sent shares for `study`, or None."""
        rows = self._fetch_rows("SELECT terms FROM entries WHERE study = ?", study)
        return StudyConfig.from_stored(rows[0][0]) if rows else None

    def save_result(self, study: str, digest: bytes, result: StoredResult) -> None:
        """Store `result` as the newest, unfinished result of `study` for the input `digest`."""
        with self._open_transaction() as db:
            scores, scores_key = write_chunks(db, result.scores, "<f8")
            matched, matched_key = write_chunks(db, result.matched, "?")
            # Replace only an unfinished result with the same scores. One with other scores may be
            # the only copy of a batch that finished without this site being notified.
            is_duplicate = "finished IS NULL AND scores IS ? AND scores_overflow IS ?"
            db.execute(
                f"DELETE FROM {RESULTS_FOR_INPUT} AND {is_duplicate}",
                (study, digest, scores, scores_key),
            )
            row = (study, digest, result.model.to_json(), scores, matched, scores_key, matched_key)
            db.execute("INSERT INTO results VALUES (?, ?, NULL, ?, ?, ?, ?, ?)", row)

    def mark_finished(self, study: str, digest: bytes, coordinator_digest: bytes) -> None:
        """Mark the newest result of `study` and `digest` as saved by every party.

        `coordinator_digest` identifies the coordinator that reported it. The pending seed is
        deleted, so that the next batch gets a new one.
        """
        newest_rowid = f"SELECT max(rowid) FROM {RESULTS_FOR_INPUT}"
        with self._open_transaction() as db:
            row = (coordinator_digest, study, digest)
            db.execute(f"UPDATE results SET finished=? WHERE rowid=({newest_rowid})", row)
            db.execute("DELETE FROM pending_seeds WHERE study = ? AND digest = ?", (study, digest))

    def has_result(self, study: str, digest: bytes) -> bool:
        """Return whether a result, finished or not, is stored for `study` and `digest`."""
        return bool(self._fetch_rows(f"SELECT 1 FROM {RESULTS_FOR_INPUT}", study, digest))

    def iter_results(self, study: str, digest: bytes) -> Iterator[StoredResult]:
        """Yield the results of `study` and `digest`, newest first. Each batch adds one."""
        rows = self._iter_large_rows(
            "results", "WHERE study=? AND digest=? ORDER BY 1 DESC", study, digest
        )
        for _, _, finished_by, model_json, scores, matched, scores_key, matched_key in rows:
            model = parse_model(model_json)
            shape = (-1, *model.score_shape)
            with self._open_transaction() as db:
                scores = read_chunks(db, scores, scores_key, "<f8")
                matched = read_chunks(db, matched, matched_key, "?")
            if scores is not None:
                scores = scores.reshape(shape)
            yield StoredResult(model, scores, matched, finished_by)

    def iter_releases(self) -> Iterator[ScoreRelease]:
        """Yield the site's contributions to joint scores in all studies, oldest first."""
        for _, _, weights, ids, parts in self._iter_large_rows("releases", "ORDER BY 1"):
            yield ScoreRelease(weights, np.frombuffer(ids, "<i8"), np.frombuffer(parts, "<i8"))

    def record_release(self, study: str, attempt_id: bytes, release: ScoreRelease) -> None:
        """Store `release`, the site's contribution to the joint scores of an attempt at `study`."""
        with self._open_transaction() as db:
            for start in range(0, len(release.ids), MAX_BLOB_ROWS):
                chunk = release.select_rows(slice(start, start + MAX_BLOB_ROWS))
                ids = chunk.ids.astype("<i8").tobytes()
                parts = chunk.parts.astype("<i8").tobytes()
                row = (study, attempt_id, release.weights, ids, parts)
                db.execute("INSERT INTO releases VALUES (?, ?, ?, ?, ?)", row)

    def get_or_create_noise_key(self) -> bytes:
        """Return the site's permanent secret key for the noise in its partial joint scores."""
        with self._open_transaction() as db:
            if row := db.execute("SELECT key FROM keys WHERE purpose = 'parts'").fetchone():
                return bytes(row[0])
            key = self._generate_secret("parts")
            db.execute("INSERT INTO keys VALUES ('parts', ?)", [key])
            return key

    def append_audit_event(self, event: str, details: Mapping[str, Any]) -> None:
        """Append `event` with its `details` and the time to the audit log, and sync it to disk."""
        entry = {"time": _format_current_time(), "event": event, **details}
        with translate_write_errors(f"the audit log {self._audit_path}", "Check the disk."):
            self._audit_path.touch(mode=0o600)
            with self._audit_path.open("a+b") as file:
                # A power failure may have left a partial line, so start a new one if needed.
                file.seek(max(file.tell() - 1, 0))
                separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(separator + json.dumps(entry).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            sync_directory(self._audit_path.parent)

    def _get_or_create_seed(self, db: sqlite3.Connection, entry: LedgerEntry) -> bytes:
        """Return the stored noise seed for `entry`, or generate one and store it as pending.

        A fit's seed is pending until it is charged, and a batch's until it has finished. A pending
        seed outlives its reservation, because a peer may already have pinned its token.
        """
        if entry.terms.scores_new_rows and entry.terms.match != "any":
            return b""  # Such a batch has no padding, and so needs no seed.
        key = (entry.study, entry.digest)
        for table in ("entries", "pending_seeds"):
            query = f"SELECT seed FROM {table} WHERE study = ? AND digest = ?"
            if row := db.execute(query, key).fetchone():
                return bytes(row[0])
        seed = self._generate_secret(f"noise of {entry.study}")
        db.execute("INSERT INTO pending_seeds VALUES (?, ?, ?, 0)", (*key, seed))
        return seed

    def _fetch_rows(self, statement: str, *values: object) -> list[Any]:
        """Return all rows of the SQL `statement` with `values`, or [] if there is no ledger yet."""
        if not self._database_exists():
            return []
        with self._open_transaction() as db:
            return db.execute(statement, values).fetchall()

    def _iter_large_rows(self, table: str, clause: str, *values: object) -> Iterator[Any]:
        """Yield the rows of `table` that the SQL `clause` selects, in one transaction each.

        That keeps one row in memory at a time, and leaves the database unlocked in between.
        """
        for (rowid,) in self._fetch_rows(f"SELECT rowid FROM {table} {clause}", *values):
            yield from self._fetch_rows(f"SELECT * FROM {table} WHERE rowid = ?", rowid)

    def _database_exists(self) -> bool:
        """Return whether the database file exists. Raise InputError if it has been deleted.

        A ledger is created before the first share is sent, so a "sharing" event in the audit log
        distinguishes a lost ledger from one that never existed.
        """
        if self._path.exists():
            return True
        has_shared = self._audit_path.exists() and SHARING_EVENT_PATTERN.search(
            self._audit_path.read_bytes()
        )
        # Check again, since another process may have created it and logged in the meantime.
        if has_shared and not self._path.exists():
            cause = f"it is gone, though {self._audit_path.name} records studies"
            raise self._build_unusable_error(cause)
        return self._path.exists()

    def _create_database(self) -> None:
        """Create an empty ledger in the current format, unless another process does so first."""
        busy_message = f"Another suel is still making {self._path}. Try again."
        with hold_file_lock(
            self._path.with_suffix(".lock"), busy_message, timeout_seconds=LOCK_TIMEOUT_SECONDS
        ):
            if not self._path.exists():
                write_database(self._path, ";".join(iter_migration_statements(0)))

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a write transaction, creating or migrating the ledger as needed.

        The transaction commits only if the block changes a row. Raises InputError if the ledger is
        unreadable, emptied or from a newer release.
        """
        if not self._database_exists():
            self._create_database()
        try:
            with closing(sqlite3.connect(self._path, timeout=LOCK_TIMEOUT_SECONDS)) as db, db:
                # FULL does not sync the journal's deletion, so a power failure could undo a commit.
                db.execute("PRAGMA synchronous = EXTRA")
                if not db.execute("PRAGMA user_version").fetchone()[0]:
                    raise self._build_unusable_error("it has been emptied")
                db.execute("BEGIN IMMEDIATE")
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > LEDGER_FORMAT:
                    raise InputError(f"{self._path} was written by a newer suel. Upgrade suel.")
                for statement in iter_migration_statements(version):
                    db.execute(statement)
                migration_change_count = db.total_changes
                yield db
                if db.total_changes == migration_change_count:
                    # A read-only transaction leaves the file in its old format.
                    db.rollback()
        except (OSError, sqlite3.Error) as error:
            raise self._build_unusable_error(str(error)) from error

    def _build_unusable_error(self, cause: str) -> InputError:
        """Return the error for a ledger that cannot be used because of `cause`."""
        return InputError(
            f"Cannot use the ledger {self._path}: {cause}. Check the disk, or restore the file: "
            "without it, suel cannot tell what this site has already shared. To start afresh "
            f"all the same, move it and {self._audit_path.name} away."
        )


def _format_current_time() -> str:
    """Return the current UTC time in ISO 8601, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _read_budget(db: sqlite3.Connection) -> Budget:
    """Return the latest total ε in `db`, with a charge for each private or exact study."""
    latest = db.execute("SELECT epsilon FROM budgets ORDER BY rowid DESC").fetchone()
    total = latest[0] if latest else DEFAULT_EPSILON_BUDGET
    charges = []
    entries = db.execute("SELECT study, time, terms, rho FROM entries ORDER BY rowid")
    for study, time, terms_json, rho in entries:
        mechanism = create_mechanism(StudyConfig.from_stored(terms_json))
        if mechanism.is_listed_in_budget(rho):
            charges.append(Charge(study, time, mechanism.get_charged_epsilon(rho), rho))
    return Budget(total, charges)


def _delete_expired_reservations(db: sqlite3.Connection, active_leases: set[str]) -> None:
    """Delete the reservations whose lease is not in `active_leases`."""
    for (lease,) in db.execute("SELECT lease FROM reservations").fetchall():
        if lease not in active_leases:
            db.execute("DELETE FROM reservations WHERE lease = ?", [lease])


def _get_reserved_rho(db: sqlite3.Connection) -> dict[str, float]:
    """Return the reserved ρ by study. Concurrent attempts at one study share one charge."""
    return dict(db.execute("SELECT study, max(rho) FROM reservations GROUP BY study"))


def _check_pin(db: sqlite3.Connection, study: str, step: str, digest: bytes) -> None:
    """Raise LedgerError if a digest other than `digest` is recorded for this `step` of `study`."""
    query = "SELECT 1 FROM pins WHERE study = ? AND step = ? AND digest != ?"
    if db.execute(query, (study, step, digest)).fetchone():
        raise LedgerError(
            f"This attempt at {study} would not repeat the first, and the same noise on "
            "other sums would hide nothing. A party has lost its ledger, reordered its "
            "columns or changed its version of suel. Undo that, or choose a new study name."
        )


def _store_pin(db: sqlite3.Connection, study: str, step: str, digest: bytes) -> None:
    """Record `digest` for this `step` of `study`. Raise LedgerError if another is recorded."""
    _check_pin(db, study, step, digest)
    db.execute("INSERT OR IGNORE INTO pins VALUES (?, ?, ?)", (study, step, digest))


def _list_changes(
    entry: LedgerEntry, terms_json: str, parties_json: str, digest: bytes
) -> list[str]:
    """Return which of "terms (fields)", "sites" and "data" differ between `entry` and a row."""
    changes = []
    if changed_fields := entry.terms.list_changed_fields(StudyConfig.from_stored(terms_json)):
        changes.append(f"terms ({', '.join(changed_fields)})")
    if list(entry.parties) != json.loads(parties_json):
        changes.append("sites")
    if entry.digest != digest:
        changes.append("data")
    return changes


def _check_concurrent_attempts(db: sqlite3.Connection, entry: LedgerEntry) -> None:
    """Raise LedgerError if another process has reserved the study with input unlike `entry`."""
    query = "SELECT terms, parties, digest FROM reservations WHERE study = ?"
    for row in db.execute(query, [entry.study]).fetchall():
        if changes := _list_changes(entry, *row):
            raise LedgerError(
                f"Another process at this site is starting the study {entry.study}, with other "
                f"{' and '.join(changes)}. Stop that process, or choose a new study name."
            )


def _check_attempt_count(db: sqlite3.Connection, entry: LedgerEntry) -> None:
    """Raise LedgerError if the unfinished batch `entry` has had `MAX_BATCH_ATTEMPTS` attempts."""
    query = "SELECT 1 FROM pending_seeds WHERE study = ? AND digest = ? AND attempt_count >= ?"
    if db.execute(query, (entry.study, entry.digest, MAX_BATCH_ATTEMPTS)).fetchone():
        raise LedgerError(
            f"This batch of {entry.study} has reached the limit of {MAX_BATCH_ATTEMPTS} attempts "
            "without finishing. Have the network and the coordinator checked, then choose a new "
            "study name."
        )


def _check_retry(db: sqlite3.Connection, entry: LedgerEntry) -> None:
    """Raise LedgerError if `entry` may not run, given the earlier attempts at its study.

    A fit must repeat the terms, parties and data that were charged. A batch with `any` matching
    must be within its limit of attempts.
    """
    if entry.terms.scores_new_rows:  # A batch may bring other data than the previous one.
        if entry.terms.match == "any":
            _check_attempt_count(db, entry)
        return
    query = "SELECT terms, parties, digest FROM entries WHERE study = ?"
    for row in db.execute(query, [entry.study]).fetchall():
        if changes := _list_changes(entry, *row):
            raise LedgerError(
                f"This site has already sent shares for the study {entry.study}, with other "
                f"{' and '.join(changes)}. Bring the same as before, or choose a new study name."
            )
