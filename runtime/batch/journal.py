"""The output folder's record of what is done, which outlives a kill."""

import hashlib
import json
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from runtime.batch.names import ENDINGS
from runtime.batch.worker import Job, Outcome
from runtime.errors import OutputError

STATE_FOLDER = ".slabseg-batch"
# The lock is taken by the first write and held until the process ends, however it ends.
_OPEN = """
    PRAGMA locking_mode = EXCLUSIVE;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS scans (stem TEXT PRIMARY KEY, fingerprint TEXT, outputs TEXT, outcome TEXT);
    COMMIT;
"""


def fingerprint(model_sha256: str, inputs: Iterable[Path]) -> str:
    """The change time gives away a file that was replaced by one of the same size and date."""
    states = [(str(path), _state(path, "st_size", "st_mtime_ns", "st_ctime_ns")) for path in inputs]
    return hashlib.sha256(json.dumps([model_sha256, states]).encode()).hexdigest()


class Journal:
    """Workers write into `drafts`. Only the journal's holder gives a file its final name."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder, self.drafts, self._database = folder, folder / STATE_FOLDER / "drafts", database

    def finished(self, job: Job) -> Outcome | None:
        """An earlier run's outcome, if model and input are the same and its outputs are as it left them."""
        query = "SELECT outputs, outcome FROM scans WHERE stem = ? AND fingerprint = ?"
        row = self._database.execute(query, (job.stem, job.fingerprint)).fetchone()
        if row and self._outputs(job).items() <= json.loads(row[0]).items():
            return Outcome(**json.loads(row[1]))
        return None

    def in_order(self, jobs: list[Job]) -> list[Job]:
        """Scans that were begun before go last, latest first, so one that kills the process holds up no other."""
        begun = dict(self._database.execute("SELECT stem, rowid FROM scans WHERE outcome IS NULL"))
        return sorted(jobs, key=lambda job: (job.stem in begun, -begun.get(job.stem, 0)))

    def begin(self, job: Job) -> Job:
        """Forget the scan's outdated outputs, which could otherwise pass for this run's."""
        self._database.execute("REPLACE INTO scans (stem) VALUES (?)", (job.stem,))
        for ending in ENDINGS.values():
            (self.folder / f"{job.stem}{ending}").unlink(missing_ok=True)
        return job

    def end(self, job: Job, outcome: Outcome) -> None:
        if outcome.status != "done":
            return
        for draft in job.drafts.values():
            draft.replace(self.folder / draft.name)
        row = job.stem, job.fingerprint, json.dumps(self._outputs(job)), json.dumps(asdict(outcome))
        self._database.execute("REPLACE INTO scans VALUES (?, ?, ?, ?)", row)

    def _outputs(self, job: Job) -> dict[str, list[int] | None]:
        return {kind: _state(self.folder / draft.name, "st_size", "st_mtime_ns") for kind, draft in job.drafts.items()}


@contextmanager
def open_journal(folder: Path) -> Iterator[Journal]:
    """Make the output folder, and keep other batches out of it."""
    path = folder / STATE_FOLDER / "journal.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as database:
            database.executescript(_OPEN)
            journal = Journal(folder, database)
            journal.drafts.mkdir(exist_ok=True)
            try:
                yield journal
            finally:
                shutil.rmtree(journal.drafts, ignore_errors=True)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise OutputError(f"another batch is writing to {folder}") from error
        raise OutputError(f"cannot keep the batch's journal {path}: {error}") from error


def _state(path: Path, *fields: str) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [getattr(status, field) for field in fields]
