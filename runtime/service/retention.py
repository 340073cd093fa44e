"""Deleting studies, and clearing up after a kill."""

import logging
import shutil
import time

from runtime.service.jobs import UNFINISHED, Job, State
from runtime.service.ledger import Ledger
from runtime.service.refusals import RefusalError
from runtime.service.settings.config import Config
from runtime.service.spool import Spool

log = logging.getLogger(__name__)


class Janitor:
    def __init__(self, config: Config, spool: Spool, ledger: Ledger) -> None:
        self._config, self._spool, self._ledger, self._store = config, spool, ledger, ledger.store

    def recover(self) -> None:
        """Before any other thread starts."""
        shutil.rmtree(self._spool.scratch)
        self._spool.scratch.mkdir()
        self._ledger.requeue_interrupted()
        for folder in list(self._spool.studies.iterdir()):
            jobs = self._store.of_study(folder.name)
            if not jobs and self._spool.series(folder.name).is_dir():
                self._ledger.open_study(folder.name)
            elif all(job.source == "call" for job in jobs):  # Its client had no answer, and is gone.
                self._remove(folder.name)

    def delete(self, job_id: str) -> None:
        """The job's scan, and all the jobs of that scan."""
        study = self._ledger.find(job_id).study
        if not self._delete_if_due(study, at_once=True):
            raise RefusalError("conflict", "this scan has a job that has not finished: cancel that first")

    def discard(self, job_id: str) -> None:
        """For a call that has had its answer, or has hung up. If a worker is still on it, `sweep` deletes it."""
        with self._store.transaction():
            job = self._store.get(job_id)
            if job and self._ledger.can_cancel(job):
                self._ledger.cancel(job_id)
        if job:
            self._delete_if_due(job.study, at_once=True)

    def sweep(self) -> None:
        shortest = min(self._config.keep_hours, self._config.keep_unsent_hours) * 3600
        abandoned = [job.study for job in self._store.in_state(State.CANCELLED) if job.source == "call"]
        for study in {*self._store.studies_unchanged_since(time.time() - shortest), *abandoned}:
            self._delete_if_due(study, at_once=study in abandoned)

    def _delete_if_due(self, study: str, *, at_once: bool) -> bool:
        bin_ = self._spool.draft()
        with self._store.transaction():
            jobs = self._store.of_study(study)
            if any(job.state in UNFINISHED or job.id in self._ledger.in_hand for job in jobs):
                return False
            if jobs and not at_once and time.time() < self._expiry(jobs):
                return False
            # Renaming is one quick step, so a study that arrives again at this moment gets a folder of its own.
            if (folder := self._spool.studies / study).exists():
                folder.rename(bin_)
            for job in jobs:
                self._store.delete(job)
                log.info("job %s: deleted", job.id)
        shutil.rmtree(bin_, ignore_errors=True)
        return True

    def _expiry(self, jobs: list[Job]) -> float:
        hours = self._config.keep_unsent_hours if any(map(_is_unsent, jobs)) else self._config.keep_hours
        return max(job.updated for job in jobs).timestamp() + hours * 3600

    def _remove(self, study: str) -> None:
        shutil.rmtree(self._spool.studies / study)
        for job in self._store.of_study(study):
            self._store.delete(job)


def _is_unsent(job: Job) -> bool:
    if job.state == State.DONE:
        return job.source == "dicom" and not job.exposed
    return job.state in (State.FAILED, State.WITHHELD)
