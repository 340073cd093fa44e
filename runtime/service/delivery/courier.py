"""Takes results to one destination, and tries again for as long as that takes."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runtime.service.delivery.senders import NotStoredError, UnreachableError, sender_for
from runtime.service.jobs import Job, State
from runtime.service.ledger import Ledger
from runtime.service.metrics import Metrics
from runtime.service.settings.config import Config
from runtime.service.settings.sections import Destination
from runtime.service.spool import Spool

log = logging.getLogger(__name__)


def missing_at(destination: Destination, job: Job) -> list[str]:
    """Worked out from today's configuration, so results that are waiting follow a corrected address."""
    stored = job.delivered.get(destination.name, [])
    return [kind for kind in destination.outputs if kind in job.findings.outputs and kind not in stored]


@dataclass
class _Pause:
    """The wait before the next attempt, which doubles with each failure."""

    seconds: float = 0
    until: float = 0

    def lengthen(self, longest: float) -> None:
        self.seconds = min(2 * self.seconds or 1, longest)
        self.until = time.monotonic() + self.seconds

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.until


class Courier:
    def __init__(
        self, destination: Destination, config: Config, spool: Spool, ledger: Ledger, metrics: Metrics
    ) -> None:
        self._destination, self._config, self._spool, self._ledger = destination, config, spool, ledger
        self._store, self._metrics, self._name = ledger.store, metrics, destination.name
        self._sender = sender_for(destination, config.dicom.ae_title)
        self._outage = _Pause()
        self._refused: dict[str, _Pause] = {}

    def deliver_next(self) -> None:
        if job := self._store.wait_for(self._next_due, seconds=0.5):
            self._deliver(job)

    def _next_due(self) -> Job | None:
        waiting = self._store.in_state(State.SENDING)
        self._refused = {job.id: self._refused[job.id] for job in waiting if job.id in self._refused}
        for job in waiting:
            if self._is_complete(job):
                return job
            # A job with no error is new, or the operator has asked to try it now.
            is_fresh = self._name not in job.delivery_errors
            is_due = is_fresh or (self._outage.is_over and self._refused.get(job.id, _Pause()).is_over)
            if is_due and missing_at(self._destination, job) and not self._ledger.is_held(job):
                return job
        return None

    def _deliver(self, job: Job) -> None:
        problems = []
        try:
            if files := {kind: self._spool.output(job, kind) for kind in missing_at(self._destination, job)}:
                with self._sender.connect(list(files.values())) as store_file:
                    for kind, path in files.items():
                        try:
                            self._send(job, kind, path, store_file)
                        except NotStoredError as error:
                            problems.append(f"{kind}: {error}")
            self._outage = _Pause()
        except UnreachableError as error:
            self._outage.lengthen(self._config.max_retry_seconds)
            problems.append(str(error))
        except NotStoredError as error:
            problems.append(str(error))
        except Exception as error:  # One damaged result must not hold up the others.
            problems.append(f"the result could not be sent ({type(error).__name__})")
        self._record(job.id, "; ".join(problems))

    def _send(self, job: Job, kind: str, path: Path, store_file: Callable[[Path], None]) -> None:
        if not self._expose(job.id):
            return
        store_file(path)
        with self._store.transaction():
            if current := self._store.get(job.id):
                current.delivered.setdefault(self._name, []).append(kind)
                self._store.put(current)

    def _expose(self, job_id: str) -> bool:
        """Whether it is still to be sent. If so, any later result will say that it replaces this one."""
        with self._store.transaction():
            job = self._store.get(job_id)
            if not job or job.state != State.SENDING or self._ledger.is_held(job):
                return False
            if not job.exposed:
                job.exposed = True
                self._store.put(job)
            return True

    def _record(self, job_id: str, problem: str) -> None:
        self._metrics.deliveries.labels(self._name, "failed" if problem else "stored").inc()
        if problem:
            self._refused.setdefault(job_id, _Pause()).lengthen(self._config.max_retry_seconds)
        with self._store.transaction():
            job = self._store.get(job_id)
            if not job or job.state != State.SENDING or (problem and job.delivery_errors.get(self._name) == problem):
                return
            job.delivery_errors.pop(self._name, None)
            if problem:
                log.warning("job %s: not yet sent to %s: %s", job.id, self._name, problem)
                job.delivery_errors[self._name] = problem
            elif self._is_complete(job):
                job.delivery_errors = {}
            self._store.put(job, State.DONE if self._is_complete(job) else None)

    def _is_complete(self, job: Job) -> bool:
        return not any(missing_at(destination, job) for destination in self._config.destinations)
