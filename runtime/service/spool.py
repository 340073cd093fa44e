"""The private folder that holds every scan and result. No name in it comes from a sender."""

import hashlib
import os
import secrets
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import SegmentationError
from runtime.service.jobs import Job
from runtime.writers.kinds import KINDS

DATABASE, TOKEN, STUDIES, SCRATCH = "jobs.sqlite", "token", "studies", "scratch"


def digest(*parts: object) -> str:
    """A file name for any text, such as a UID."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's names, would survive a power cut."""
    on_windows = sys.platform == "win32"
    if on_windows and path.is_dir():  # NTFS journals names, and cannot be asked to.
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync(folder.parent)


def move_into_place(draft: Path, path: Path) -> None:
    """`path` appears whole or not at all, and then lasts."""
    sync(draft)
    make_folder(path.parent)
    draft.replace(path)
    sync(path.parent)


@dataclass(frozen=True)
class Spool:
    root: Path

    def create(self) -> None:
        """The service deletes files under its own names, so it adopts no folder where those mean something else."""
        make_folder(self.root)
        names = {path.name for path in self.root.iterdir()}
        if DATABASE not in names:
            if taken := sorted(names & {TOKEN, STUDIES, SCRATCH}):
                raise SegmentationError(f"{self.root} holds {taken[0]}, but is no spool: choose an empty folder")
            if not names and sys.platform != "win32" and self.root.stat().st_uid == os.geteuid():
                self.root.chmod(0o700)
            self.database.touch(mode=0o600)
        make_folder(self.studies)
        make_folder(self.scratch)

    @property
    def database(self) -> Path:
        return self.root / DATABASE

    @property
    def studies(self) -> Path:
        return self.root / STUDIES

    @property
    def scratch(self) -> Path:
        """What is half received or half deleted. Emptied at each start."""
        return self.root / SCRATCH

    def draft(self) -> Path:
        return self.scratch / secrets.token_hex(12)

    def series(self, study: str) -> Path:
        """It has a folder for each series, with a file for each instance."""
        return self.studies / study / "series"

    def upload(self, study: str) -> Path:
        return self.studies / study / "upload"

    def results(self, job: Job) -> Path:
        return self.studies / job.study / job.id

    def output(self, job: Job, kind: str) -> Path:
        return self.results(job) / f"{kind}{KINDS[kind].usual_ending}"

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free

    def token(self) -> str:
        """The HTTP token, made on first use."""
        path = self.root / TOKEN
        if not path.is_file() or not path.read_text().strip():
            draft = self.draft()
            draft.write_text(f"{secrets.token_urlsafe(32)}\n")
            move_into_place(draft, path)
        return path.read_text().strip()
