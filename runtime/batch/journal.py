"""The output folder's record of what is done, which outlives a kill."""

import json
import secrets
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from runtime.batch.record import Record
from runtime.errors import OutputError

STATE_FOLDER = ".slabseg-batch"
FORM = 2
# The lock is taken by the first write and held until the process ends, however it ends.
_OPEN = """
    PRAGMA locking_mode = EXCLUSIVE;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS records (scan TEXT, setup TEXT, record TEXT, PRIMARY KEY (scan, setup));
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
    COMMIT;
"""


class Journal:
    """Workers write into `drafts`. Only the journal's holder gives a file its final name."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder, self.drafts, self.database = folder, folder / STATE_FOLDER / "drafts", database

    def records(self) -> list[Record]:
        return [Record.from_json(text) for (text,) in self.database.execute("SELECT record FROM records")]

    def save(self, *records: Record) -> None:
        rows = [(record.scan_id, record.setup, record.to_json()) for record in records]
        self.database.executemany("REPLACE INTO records VALUES (?, ?, ?)", rows)

    def forget(self, records: Iterable[Record]) -> None:
        keys = [(record.scan_id, record.setup) for record in records]
        self.database.executemany("DELETE FROM records WHERE scan = ? AND setup = ?", keys)

    def recall(self, name: str, default: Any = None) -> Any:
        row = self.database.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else default

    def remember(self, name: str, value: object) -> None:
        self.database.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    @property
    def secret(self) -> bytes:
        """The key of this folder's pseudonyms."""
        if self.recall("secret") is None:
            self.remember("secret", secrets.token_hex(32))
        return bytes.fromhex(self.recall("secret"))

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        self.database.execute("BEGIN")
        with self.database:
            yield


@contextmanager
def open_journal(folder: Path) -> Iterator[Journal]:
    """Make the output folder, and keep other batches out of it."""
    path = folder / STATE_FOLDER / "journal.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as database:
            database.executescript(_OPEN)
            journal = Journal(folder, database)
            _check_form(journal, path)
            journal.drafts.mkdir(exist_ok=True)
            try:
                yield journal
            finally:
                shutil.rmtree(journal.drafts, ignore_errors=True)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise OutputError(f"another batch is writing to {folder}") from error
        raise OutputError(f"cannot keep the batch's journal {path}: {error}") from error


def _check_form(journal: Journal, path: Path) -> None:
    if (form := journal.recall("form")) is None:
        # It is about to hold the secret. Its owner may let colleagues in again, so this is done only once.
        for private in path.parent.glob(f"{path.name}*"):
            with suppress(OSError):  # Some file systems have no modes.
                private.chmod(0o600)
        journal.remember("form", FORM)
    elif form > FORM:
        raise OutputError(f"{journal.folder} was written by a newer slabseg than this one")
