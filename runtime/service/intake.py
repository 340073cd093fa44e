"""Takes work in while there is room for it, and decides when a DICOM study is complete."""

import filecmp
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from runtime.service.jobs import UNFINISHED, Job, State
from runtime.service.ledger import Ledger
from runtime.service.refusals import RefusalError, storage_failure
from runtime.service.settings.config import Config
from runtime.service.spool import Spool, make_folder, move_into_place, sync

MB = 2**20
_PAUSE_SECONDS = 2


class Place(NamedTuple):
    """Where an instance belongs in the spool."""

    study: str
    series: str
    instance: str


@dataclass
class _Arriving:
    """A study that has not settled. After a break, or while it lacks a `refused` instance, its sender may return."""

    last: float = field(default_factory=time.monotonic)
    under_way: int = 0
    is_broken: bool = False
    has_head_start: bool = False
    refused: set[str] = field(default_factory=set)

    def is_quiet_for(self, seconds: float) -> bool:
        return not self.under_way and time.monotonic() - self.last >= seconds


@contextmanager
def storing() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise storage_failure() from error


class Intake:
    def __init__(self, config: Config, spool: Spool, ledger: Ledger) -> None:
        self._config, self._spool, self._ledger = config, spool, ledger
        self._lock = threading.Lock()
        self._arriving = {job.study: _Arriving(is_broken=True) for job in ledger.store.in_state(State.RECEIVING)}

    def check_disk(self, coming_bytes: int = 0) -> None:
        """The reserve is for the results of what has been taken in."""
        if self._spool.free_bytes() - coming_bytes < self._config.min_free_mb * MB:
            raise storage_failure()

    def check_queue(self) -> None:
        if self._ledger.store.count_studies(*UNFINISHED) >= self._config.max_queue:
            raise RefusalError("queue_full", "the queue is full; try again later")

    def add_upload(self, job: Job, draft: Path) -> None:
        with storing():
            move_into_place(draft, self._spool.upload(job.study))
            self._ledger.store.put(job)

    def add_instance(self, place: Place, pieces: Iterable[bytes]) -> None:
        """It is on disk when this returns."""
        with self._lock, storing():
            if place.study not in self._arriving:
                self.check_disk()
                self.check_queue()
                self._ledger.open_study(place.study)
                self._arriving[place.study] = _Arriving()
            study = self._arriving[place.study]
            study.under_way += 1
            study.has_head_start = False
        try:
            self._write(self._spool.series(place.study) / place.series / f"{place.instance}.dcm", pieces)
            study.refused.discard(place.instance)
            study.is_broken = False
        except Exception:
            study.refused.add(place.instance)
            raise
        finally:
            self._end(study)

    @contextmanager
    def expecting(self, key: str) -> Iterator[None]:
        """Keeps a study from settling while an instance that may be one of its own is on the way."""
        with self._lock:
            study = self._arriving.get(key, _Arriving())
            study.under_way += 1
        try:
            yield
        finally:
            with self._lock:
                study.under_way -= 1

    def broke_off(self, key: str) -> None:
        with self._lock:
            if study := self._arriving.get(key):
                study.is_broken, study.last = True, time.monotonic()

    def settle(self) -> None:
        """Queue the studies for which nothing has arrived for long enough."""
        with self._lock:
            for key, study in list(self._arriving.items()):
                in_doubt = study.is_broken or study.refused
                patience = self._config.patience if in_doubt else self._config.settle_seconds
                if study.is_quiet_for(patience):
                    self._ledger.settle_study(key)
                    del self._arriving[key]

    def next_paused(self) -> str | None:
        """A study that has probably arrived, though it has not settled. Each pause is reported once."""
        with self._lock:
            for key, study in self._arriving.items():
                if not study.has_head_start and study.is_quiet_for(
                    min(_PAUSE_SECONDS, self._config.settle_seconds / 4)
                ):
                    study.has_head_start = True
                    return key
        return None

    def has_resumed(self, key: str) -> bool:
        """Whether more has arrived since `next_paused` gave this study."""
        with self._lock:
            return key in self._arriving and not self._arriving[key].has_head_start

    def _end(self, study: _Arriving) -> None:
        with self._lock:
            study.under_way -= 1
            study.last = time.monotonic()

    def _write(self, path: Path, pieces: Iterable[bytes]) -> None:
        draft, size = self._spool.draft(), 0
        try:
            with storing():
                with draft.open("xb") as file:
                    for piece in pieces:
                        if (size := size + len(piece)) > self._config.dicom.max_instance_mb * MB:
                            raise RefusalError("too_large", "the instance is larger than max_instance_mb")
                        self.check_disk(len(piece))
                        file.write(piece)
                with self._lock:  # Else one sender could be acknowledged before another's new folder is on disk.
                    make_folder(path.parent)
                _keep(draft, path)
        finally:
            with suppress(OSError):
                draft.unlink()


def _keep(draft: Path, path: Path) -> None:
    """A copy that was acknowledged gives way only to one that is on disk. An equal one stays, and so do its jobs."""
    if not path.exists():
        draft.replace(path)  # Before the syncs, so that one write to the disk serves both.
    elif not filecmp.cmp(draft, path, shallow=False):
        move_into_place(draft, path)
    sync(path)
    sync(path.parent)
