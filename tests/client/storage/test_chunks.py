"""Results that exceed SQLite's blob limit."""

import sqlite3

import numpy as np
import pytest

import suel
from suel_client.storage import chunks
from suel_client.storage.ledger import Ledger, StoredResult
from support.multiclass_data import LEVELS, make_triage_table

BLOB_LIMIT = 100_000


@pytest.fixture
def limited_ledger(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def connect_with_limit(*arguments, **options):
        db = connect(*arguments, **options)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, BLOB_LIMIT)
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_with_limit)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 14)
    return Ledger(tmp_path)


@pytest.fixture(scope="module")
def class_model():
    return suel.fit(suel.read(make_triage_table(300)[0], classes=LEVELS))


@pytest.mark.parametrize("row_count", [0, 1, 1 << 14, BLOB_LIMIT + 1])
def test_multiclass_scores_round_trip(limited_ledger, class_model, row_count):
    rng = np.random.default_rng(0)
    scores = np.asfortranarray(rng.random((row_count, len(LEVELS))))
    matched = rng.random(row_count) < 0.5
    limited_ledger.save_result("study", b"digest", StoredResult(class_model, scores, matched))
    (result,) = limited_ledger.iter_results("study", b"digest")
    np.testing.assert_array_equal(result.scores, scores, strict=True)
    np.testing.assert_array_equal(result.matched, matched, strict=True)


def test_an_unfinished_result_is_replaced_only_if_every_chunk_is_equal(limited_ledger, class_model):
    first = np.zeros((BLOB_LIMIT, len(LEVELS)))
    second = first.copy()
    second[-1, -1] = 1
    for scores in (first, second, second):
        limited_ledger.save_result("study", b"digest", StoredResult(class_model, scores))
    stored = [result.scores for result in limited_ledger.iter_results("study", b"digest")]
    np.testing.assert_array_equal(stored, [second, first])
