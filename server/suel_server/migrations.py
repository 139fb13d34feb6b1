"""The coordinator's database schema, and what it keeps only for compatibility with old files."""

SCHEMA_VERSION = 1
SCHEMA = f"""
CREATE TABLE studies (
    name TEXT PRIMARY KEY, opening INTEGER NOT NULL, opener TEXT NOT NULL, terms TEXT NOT NULL,
    state TEXT NOT NULL, deadline REAL NOT NULL, attempt INTEGER NOT NULL, fault INTEGER NOT NULL,
    reason TEXT NOT NULL, parties TEXT NOT NULL, untold TEXT NOT NULL
);
CREATE TABLE results (study TEXT PRIMARY KEY, sha256 BLOB NOT NULL, model BLOB NOT NULL);
CREATE TABLE audit (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, event TEXT NOT NULL, study TEXT NOT NULL,
    party TEXT NOT NULL, detail TEXT NOT NULL
);
PRAGMA user_version = {SCHEMA_VERSION};
"""

# The value written to `studies.untold`, a column of format 1 that nothing reads any more.
UNUSED_COLUMN_VALUE = "[]"
