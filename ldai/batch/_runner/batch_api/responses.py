"""Holds downloaded batch responses until the results file has their results."""

import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from ldai.batch._runner.store import Store
from ldai.errors import DataError

FORMAT_VERSION = 1

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS responses (
    request_key TEXT, batch_name TEXT, status INTEGER, body BLOB,
    PRIMARY KEY (request_key, batch_name)
);
CREATE TABLE IF NOT EXISTS requests (
    request_key TEXT, score_key BLOB, batch_name TEXT, PRIMARY KEY (request_key, score_key)
);
PRAGMA user_version = {FORMAT_VERSION};
"""


class BatchResponseStore:
    """A SQLite file beside the results file, which is deleted once it is empty.

    The vendor's copy is deleted after the download. A response that this run has no use for, as
    after an edit of the rubric, stays here for a later run. The table `requests` has the scores
    that each deferred request is for, so that an estimate can tell which are paid for.
    """

    def __init__(self, results_path: Path) -> None:
        self._results_path = results_path
        self._path = _get_path(results_path)
        self._connection = sqlite3.connect(self._path)
        try:
            [version] = self._connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise sqlite3.DatabaseError(f"its format is version {version}; upgrade ldai")
            self._connection.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            self._connection.close()
            raise DataError(f"cannot read {self._path}: {error}") from None
        shutil.copymode(results_path, self._path)

    def add_request(self, request_key: str, score_keys: Iterable[bytes], batch_name: str) -> None:
        """Record that these scores depend on a request in the batch `batch_name`."""
        rows = ((request_key, score_key, batch_name) for score_key in score_keys)
        self._connection.executemany("INSERT OR REPLACE INTO requests VALUES (?, ?, ?)", rows)

    def add_response(self, request_key: str, batch_name: str, status: int, body: bytes) -> None:
        """Store a response. A second download of the same batch adds nothing."""
        self._connection.execute(
            "INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?)",
            (request_key, batch_name, status, body),
        )

    def get_responses(self, request_key: str) -> list[tuple[int, bytes]]:
        """Return the status and body of each response to a model call, oldest first."""
        query = "SELECT status, body FROM responses WHERE request_key = ? ORDER BY rowid"
        return self._connection.execute(query, (request_key,)).fetchall()

    def delete_responses(self, request_keys: Sequence[str]) -> None:
        """Delete these model calls and their responses, as of the next `commit`."""
        for table in ("requests", "responses"):
            query = f"DELETE FROM {table} WHERE request_key = ?"
            self._connection.executemany(query, ((key,) for key in request_keys))

    def commit(self) -> None:
        """Make the changes durable, after the results that replace the deleted responses."""
        with self._results_path.open("ab") as results_file:
            os.fsync(results_file.fileno())
        self._connection.commit()

    def close(self, *, has_batches: bool) -> None:
        """Discard uncommitted changes. Delete the file if it has no response and expects none."""
        self._connection.rollback()
        has_responses = self._connection.execute("SELECT 1 FROM responses").fetchone()
        self._connection.close()
        if not (has_responses or has_batches):
            self._path.unlink()


def find_submitted_scores(store: Store) -> set[bytes]:
    """Return the keys of the scores whose every request is in a batch, or has its response."""
    if store.path is None or not (path := _get_path(store.path)).exists():
        return set()
    # A batch without an id may never have reached the vendor.
    pending = [
        n for n, state in store.batches.items() if "id" in state and "downloaded" not in state
    ]
    query = """
        SELECT score_key FROM requests GROUP BY score_key HAVING min(
            batch_name IN (SELECT value FROM json_each(?))
            OR request_key IN (SELECT request_key FROM responses)
        )
    """
    # The run reports an unreadable file. Until then, its requests count as unpaid.
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as connection:
        return {score_key for [score_key] in connection.execute(query, [json.dumps(pending)])}
    return set()


def _get_path(results_path: Path) -> Path:
    return results_path.with_name(f"{results_path.name}.batch-responses")
