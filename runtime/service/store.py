"""The jobs in SQLite. A change is on disk when its transaction ends."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from runtime.errors import SegmentationError
from runtime.service.jobs import Job, State, now

FORMAT = 1
# The lock lasts until the process ends, however it ends. Deleted rows are overwritten, and leave no journal.
_OPEN = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = TRUNCATE;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = ON;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, study TEXT, state TEXT, updated REAL, record TEXT);
    CREATE INDEX IF NOT EXISTS by_study ON jobs (study);
    CREATE INDEX IF NOT EXISTS by_state ON jobs (state);
    COMMIT;
"""
_PUT = """
    INSERT INTO jobs VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET state = excluded.state, updated = excluded.updated, record = excluded.record
"""
Found = TypeVar("Found")
log = logging.getLogger(__name__)


class Store:
    """Any thread may use it. Lists come oldest first."""

    def __init__(self, path: Path) -> None:
        self._changed = threading.Condition(threading.RLock())
        try:
            self._database = sqlite3.connect(path, timeout=1, isolation_level=None, check_same_thread=False)
            self._database.executescript(_OPEN)
            if self._database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
                raise SegmentationError(f"{path} was written by a newer slabseg")
            self._database.execute(f"PRAGMA user_version = {FORMAT}")
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise SegmentationError(f"another service is using the spool {path.parent}") from error
            raise SegmentationError(f"cannot keep the jobs in {path}: {error}") from error

    def close(self) -> None:
        with self._changed:
            self._database.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """No other thread reads or writes meanwhile. One inside another is part of it."""
        with self._changed:
            if self._database.in_transaction:
                yield
                return
            changes = self._database.total_changes
            self._database.execute("BEGIN")
            with self._database:
                yield
            if self._database.total_changes != changes:
                self._changed.notify_all()

    def wait_for(self, find: Callable[[], Found], seconds: float) -> Found:
        """Calls `find` after each change, until it finds something or the time is up."""
        with self._changed:
            return self._changed.wait_for(find, seconds)

    def put(self, job: Job, state: State | None = None) -> None:
        before, job.state, job.updated = job.state, state or job.state, now()
        with self.transaction():
            self._database.execute(_PUT, (job.id, job.study, job.state, job.updated.timestamp(), job.model_dump_json()))
        if job.state != before:
            codes = "".join(f" ({code})" for code in dict.fromkeys(reason.code for reason in job.findings.reasons))
            log.info("job %s, %s: %s%s", job.id, job.model or "study", job.state, codes)

    def delete(self, job: Job) -> None:
        with self.transaction():
            self._database.execute("DELETE FROM jobs WHERE id = ?", (job.id,))

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._jobs("WHERE id = ?", [job_id])), None)

    def of_study(self, study: str) -> list[Job]:
        return self._jobs("WHERE study = ? ORDER BY rowid", [study])

    def in_state(self, *states: State) -> list[Job]:
        return self._jobs(f"WHERE {_state_in(states)} ORDER BY rowid", states)

    def newest(self, states: Sequence[State], limit: int, offset: int) -> list[Job]:
        return self._jobs(f"WHERE {_state_in(states)} ORDER BY rowid DESC LIMIT ? OFFSET ?", [*states, limit, offset])

    def counts(self) -> dict[State, int]:
        found = dict(self._rows("SELECT state, count(*) FROM jobs GROUP BY state", []))
        return {state: found.get(state, 0) for state in State}

    def count_studies(self, *states: State) -> int:
        return self._rows(f"SELECT count(DISTINCT study) FROM jobs WHERE {_state_in(states)}", states)[0][0]

    def studies_unchanged_since(self, timestamp: float) -> list[str]:
        query = "SELECT study FROM jobs GROUP BY study HAVING max(updated) <= ?"
        return [study for (study,) in self._rows(query, [timestamp])]

    def _jobs(self, clauses: str, values: Sequence[object]) -> list[Job]:
        return [
            Job.model_validate_json(record) for (record,) in self._rows(f"SELECT record FROM jobs {clauses}", values)
        ]

    def _rows(self, query: str, values: Sequence[object]) -> list[tuple]:
        with self._changed:
            return self._database.execute(query, values).fetchall()


def _state_in(states: Sequence[State]) -> str:
    return f"state IN ({', '.join('?' * len(states))})"
