"""Giving files their final names. Only a file that holds what a batch wrote is ever replaced, and none is deleted."""

import hashlib
from collections.abc import Callable, Collection
from itertools import chain, count
from pathlib import Path

from runtime.batch.journal import Journal
from runtime.batch.record import Record
from runtime.batch.worker import Job, Outcome, Settings
from runtime.errors import OutputError
from runtime.support.files import explaining, put_in_place

UNREADABLE = "unreadable"


def content(path: Path) -> str | None:
    """The file's SHA-256, or None if there is nothing to lose. An empty file is what a power cut may leave."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return digest if file.tell() else None
    except FileNotFoundError:
        return UNREADABLE if path.is_symlink() else None
    except OSError:
        return UNREADABLE


def may_replace(path: Path, written: Collection[str]) -> bool:
    return content(path) in (None, *written)


def publish(journal: Journal, record: Record, job: Job, outcome: Outcome, settings: Settings) -> None:
    """Take a finished job's drafts and result into the folder and the record."""
    record.status, record.error, record.notes = outcome.status, outcome.error, [*record.notes, *outcome.notes]
    record.unsuited = job.fingerprint if outcome.status == "skipped" else ""
    if outcome.measures:
        drafts = {kind: content(job.draft(kind)) or "" for kind in outcome.kinds}
        # Noted first, so that a file that gets its name just before a kill is not taken for the user's.
        record.status = "pending"
        record.written |= {kind: [*record.written.get(kind, ()), digest] for kind, digest in drafts.items()}
        journal.save(record)
        try:
            _take_result(journal.folder, record, job, outcome, drafts, settings)
        except OutputError as error:
            record.status, record.error = "failed", str(error)
    record.begun = record.begun if record.status == "failed" else 0
    journal.save(record)


def _take_result(
    folder: Path, record: Record, job: Job, outcome: Outcome, drafts: dict[str, str], settings: Settings
) -> None:
    def place(kind: str) -> None:
        path = folder / record.file_name(kind)
        if not may_replace(path, record.written[kind]):
            raise OutputError(f"{path.name} is not as the batch left it, so it was kept")
        with explaining(path):
            put_in_place(job.draft(kind), path)
        record.written[kind] = [drafts[kind]]

    # If the mask cannot be replaced, nothing is: the other files would no longer agree with it.
    if "mask" in drafts:
        place("mask")
    if not job.stored or job.stored.needs_measuring:
        record.measures, record.fingerprint, record.revision = outcome.measures, job.fingerprint, record.revision + 1
        record.mask_sha256 = job.stored.sha256 if job.stored else drafts.get("mask")
    if record.mask_sha256:
        record.revisions["mask"] = record.revision
    for kind in drafts.keys() - {"mask"}:
        try:
            place(kind)
            record.revisions[kind], record.options[kind] = record.revision, settings.options.fingerprint
        except OutputError as error:
            record.error = record.error or str(error)
    record.show_result(accept_implausible=settings.accept_implausible)


def publish_summary(journal: Journal, name: str, write: Callable[[Path], None]) -> Path:
    """Write the table or the page. Where its name is the user's, or a viewer holds it, it gets a numbered one."""
    draft = journal.drafts / name
    write(draft)
    digest = content(draft)
    names = chain([name], (f"{draft.stem}-{number}{draft.suffix}" for number in count(2)))
    while True:
        path = journal.folder / next(names)
        written = journal.recall(path.name, [])
        if (now := content(path)) not in (None, digest, *written):
            continue
        journal.remember(path.name, [*written, digest])
        try:
            if now != digest:
                with explaining(path):
                    put_in_place(draft, path)
        except OutputError:
            if path.exists():
                continue
            raise
        journal.remember(path.name, [digest])
        return path
