"""Keeps one worker process alive and supplied with jobs."""

import logging
import threading
import time

from runtime.service.intake import Intake
from runtime.service.jobs import Job, Outcome, State
from runtime.service.ledger import Ledger
from runtime.service.metrics import Metrics
from runtime.service.settings.config import Config
from runtime.service.work.process import WorkerProcess

_FULL_DISK_SECONDS = 5
log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self, config: Config, intake: Intake, ledger: Ledger, metrics: Metrics, stopping: threading.Event
    ) -> None:
        self._config, self._ledger, self._metrics = config, ledger, metrics
        self._intake, self._stopping = intake, stopping
        self._unrecorded: tuple[Job, Outcome] | None = None
        self.worker = WorkerProcess(config, stopping)
        self.has_worker = True

    def run_next(self) -> None:
        self._record()
        if not self.worker.is_alive:
            self._replace_worker()
        if job := self._ledger.store.wait_for(self._claim, seconds=0.1):
            outcome = self._run(job)
            self._unrecorded = job, outcome
            self._record()
            if outcome.state == State.QUEUED and not self._stopping.is_set():
                log.error("job %s has no room for its results, and will be tried again", job.id)
                self._stopping.wait(_FULL_DISK_SECONDS)
        elif (study := self._intake.next_paused()) and (survey := self._ledger.claim_early(study)):
            self._unrecorded = survey, self.worker.run(survey, is_cancelled=lambda: self._must_give_way(study))
            self._record()

    def _claim(self) -> Job | None:
        return self._ledger.claim() if self.worker.is_alive and not self._stopping.is_set() else None

    def _run(self, job: Job) -> Outcome:
        start = time.monotonic()
        outcome = self.worker.run(job, is_cancelled=lambda: not self._is_running(job))
        if outcome.state == State.FAILED and self._stopping.is_set():
            return Outcome(state=State.QUEUED)
        if not job.is_survey:
            self._metrics.runs.labels(job.model, outcome.state).inc()
            self._metrics.run_seconds.labels(job.model).observe(time.monotonic() - start)
        return outcome

    def _record(self) -> None:
        """If the database cannot be written just now, the outcome is kept for the next round."""
        if self._unrecorded:
            self._ledger.finish(*self._unrecorded)
            self._unrecorded = None

    def _must_give_way(self, study: str) -> bool:
        """Working ahead stops for more of the same study, and for any other job."""
        others_wait = any(job.study != study for job in self._ledger.store.in_state(State.QUEUED))
        return others_wait or self._intake.has_resumed(study)

    def _is_running(self, job: Job) -> bool:
        current = self._ledger.store.get(job.id)
        return bool(current and current.state == State.RUNNING)

    def _replace_worker(self) -> None:
        self._metrics.worker_deaths.inc()
        self.has_worker = False
        self.worker = WorkerProcess(self._config, self._stopping)
        self.worker.wait_until_ready()
        self.has_worker = True
