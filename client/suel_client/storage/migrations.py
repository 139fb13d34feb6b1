"""The ledger's schema, as a series of migrations, and the special cases of its old formats."""

from collections.abc import Iterator

from suel.model.study import StudyRecord
from suel_proto.config.study_config import StudyConfig

# Each script raises the format by one, and a new ledger runs them all. The column
# `results.finished` holds the certificate digest of the coordinator that reported the study's end.
MIGRATIONS = (
    """
    CREATE TABLE studies (
        study TEXT PRIMARY KEY, terms TEXT NOT NULL, parties TEXT NOT NULL, digest BLOB NOT NULL,
        names TEXT NOT NULL, sketch BLOB NOT NULL
    );
    CREATE TABLE outcomes (
        study TEXT NOT NULL, digest BLOB NOT NULL, model TEXT NOT NULL, scores BLOB,
        PRIMARY KEY (study, digest)
    );
    CREATE TABLE releases (
        study TEXT NOT NULL, attempt BLOB NOT NULL, weights TEXT NOT NULL, names TEXT NOT NULL,
        ids BLOB NOT NULL, parts BLOB NOT NULL, marks BLOB NOT NULL
    )
    """,
    """
    CREATE TABLE results (
        study TEXT NOT NULL, digest BLOB NOT NULL, finished BLOB, model TEXT NOT NULL, scores BLOB
    );
    CREATE INDEX results_by_study ON results (study, digest);
    INSERT INTO results SELECT study, digest, x'', model, scores FROM outcomes;
    DROP TABLE outcomes
    """,
    """
    CREATE TABLE entries (
        study TEXT PRIMARY KEY, terms TEXT NOT NULL, parties TEXT NOT NULL, digest BLOB NOT NULL,
        time TEXT, rho REAL NOT NULL, seed BLOB NOT NULL
    );
    INSERT INTO entries SELECT study, terms, parties, digest, NULL, 0, x'' FROM studies;
    DROP TABLE studies;
    CREATE TABLE pins (
        study TEXT NOT NULL, step TEXT NOT NULL, digest BLOB NOT NULL, PRIMARY KEY (study, step)
    );
    CREATE TABLE budgets (time TEXT NOT NULL, epsilon REAL NOT NULL)
    """,
    """
    ALTER TABLE results ADD COLUMN matched BLOB;
    ALTER TABLE releases RENAME TO marked;
    CREATE TABLE releases (
        study TEXT NOT NULL, attempt BLOB NOT NULL, weights TEXT NOT NULL, ids BLOB NOT NULL,
        parts BLOB NOT NULL
    );
    INSERT INTO releases SELECT study, attempt, weights, ids, parts FROM marked ORDER BY rowid;
    DROP TABLE marked;
    CREATE TABLE keys (purpose TEXT PRIMARY KEY, key BLOB NOT NULL)
    """,
    """
    ALTER TABLE results ADD COLUMN scores_overflow BLOB;
    ALTER TABLE results ADD COLUMN matched_overflow BLOB;
    CREATE TABLE chunks (
        key BLOB NOT NULL, start INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (key, start)
    );
    CREATE TABLE reservations (
        lease TEXT PRIMARY KEY, study TEXT NOT NULL, terms TEXT NOT NULL, parties TEXT NOT NULL,
        digest BLOB NOT NULL, rho REAL NOT NULL
    );
    CREATE TABLE pending_seeds (
        study TEXT NOT NULL, digest BLOB NOT NULL, seed BLOB NOT NULL,
        attempt_count INTEGER NOT NULL, PRIMARY KEY (study, digest)
    )
    """,
)
LEDGER_FORMAT = len(MIGRATIONS)


def iter_migration_statements(from_format: int) -> Iterator[str]:
    """Yield the SQL statements that upgrade a ledger of `from_format`, or create one from 0."""
    for ledger_format, script in enumerate(MIGRATIONS[from_format:], from_format + 1):
        yield from script.split(";")
        yield f"PRAGMA user_version = {ledger_format}"


def is_format_1_batch(stored_terms: StudyConfig, requested_terms: StudyConfig) -> bool:
    """Return whether a result's `stored_terms` cannot be compared with `requested_terms`.

    Format 1 stored a batch of new rows with the terms of the fit in place of its own.
    """
    return stored_terms.scores_new_rows != requested_terms.scores_new_rows


def has_only_withheld_scores(study: StudyRecord) -> bool:
    """Return whether an old release withheld every score of the batch that `study` describes."""
    return study.all_withheld
