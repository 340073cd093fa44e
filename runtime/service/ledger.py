"""How jobs move from state to state, so that each result is sent once and a later one says what it replaces."""

import shutil

from runtime.service.jobs import AWAITING_WORK, UNFINISHED, Findings, Job, Outcome, Remark, State
from runtime.service.refusals import RefusalError
from runtime.service.spool import Spool
from runtime.service.store import Store

MAX_CRASHES = 2
# A scan may also take the whole service down, which cannot be told from a power cut.
MAX_STARTS = 10
_EARLIER_STANDS = Remark(
    code="earlier_result_sent", message="an earlier result of this model was sent, and nothing has replaced it"
)


class Ledger:
    def __init__(self, store: Store, spool: Spool, *, has_destinations: bool) -> None:
        self.store, self._spool, self._has_destinations = store, spool, has_destinations
        # By their IDs. A worker may still be on a job that has been cancelled since.
        self.in_hand: dict[str, Job] = {}

    def find(self, job_id: str) -> Job:
        if not (job := self.store.get(job_id)):
            raise RefusalError("not_found", "there is no such job, or it has been deleted")
        return job

    def open_study(self, study: str) -> None:
        with self.store.transaction():
            survey = self._survey(study) or Job(study=study, source="dicom", state=State.RECEIVING)
            _reset(survey)
            self.store.put(survey, State.RECEIVING)

    def settle_study(self, study: str) -> None:
        with self.store.transaction():
            if survey := self._survey(study):
                self.store.put(survey, State.QUEUED)

    def requeue_interrupted(self) -> None:
        with self.store.transaction():
            for job in self.store.in_state(State.RUNNING):
                if job.starts < MAX_STARTS:
                    self.store.put(job, State.QUEUED)
                else:
                    self.finish(
                        job, Outcome.failure("interrupted", f"the service stopped {MAX_STARTS} times on this scan")
                    )

    def claim(self) -> Job | None:
        """The next job to run. Waiting clients go first, and a job that was begun before holds up no other."""
        with self.store.transaction():
            queue = sorted(self.store.in_state(State.QUEUED), key=lambda job: (job.starts, job.source != "call"))
            busy = {(job.study, job.slot) for job in self.in_hand.values()}
            job = next((job for job in queue if (job.study, job.slot) not in busy and not self.is_held(job)), None)
            if job is None:
                return None
            if sent := [earlier for earlier in self._same_slot(job) if earlier.exposed]:
                job.replaces, job.note = sent[-1].id, _replacement_note(sent[-1])
            job.starts += 1
            self.store.put(job, State.RUNNING)
        self.in_hand[job.id] = job
        return job

    def claim_early(self, study: str) -> Job | None:
        """The survey of a new study that has not settled, to work ahead on. Its state does not change."""
        with self.store.transaction():
            jobs = self.store.of_study(study)
            if [job.state for job in jobs] != [State.RECEIVING] or jobs[0].id in self.in_hand:
                return None
            self.in_hand[jobs[0].id] = jobs[0]
            return jobs[0]

    def is_held(self, job: Job) -> bool:
        """Whether more of its study has arrived, which may yet make the job outdated."""
        others = (other for other in self.store.of_study(job.study) if other.id != job.id)
        awaited = [other for other in others if other.state in AWAITING_WORK]
        return any(other.is_survey or (other.slot == job.slot and other.created > job.created) for other in awaited)

    def finish(self, claimed: Job, outcome: Outcome) -> None:
        """An outcome is dropped if its job was cancelled, or its survey reopened, while it ran."""
        with self.store.transaction():
            job = self.store.get(claimed.id)
            if job and job.state == State.RUNNING:
                self._record(job, outcome)
            self.in_hand.pop(claimed.id, None)

    def cancel(self, job_id: str) -> Job:
        with self.store.transaction():
            job = self.find(job_id)
            if not self.can_cancel(job):
                raise RefusalError("conflict", f"a job that is {job.state} cannot be cancelled")
            self.store.put(job, State.CANCELLED)
            return job

    def retry(self, job_id: str) -> Job:
        """A job with a result sends it again, under the same UIDs. Any other runs again."""
        with self.store.transaction():
            job = self.find(job_id)
            if not self.can_retry(job):
                raise RefusalError("conflict", f"this job is {job.state}, and there is nothing to try again")
            if job.identity:
                job.delivered = {} if job.state == State.DONE else job.delivered
                job.delivery_errors = {}
                self.store.put(job, State.SENDING)
            else:
                _reset(job)
                self.store.put(job, State.QUEUED)
            return job

    def can_cancel(self, job: Job) -> bool:
        return job.state in UNFINISHED and job.state != State.RECEIVING

    def can_retry(self, job: Job) -> bool:
        if job.identity:
            return self._has_destinations and job.state in (State.SENDING, State.DONE, State.CANCELLED)
        return job.state in (State.WITHHELD, State.FAILED, State.SKIPPED, State.CANCELLED)

    def _record(self, job: Job, outcome: Outcome) -> None:
        if outcome.state == State.QUEUED:
            job.starts -= 1
            self.store.put(job, State.QUEUED)
        elif outcome.failed_with("crashed") and job.crashes + 1 < MAX_CRASHES:
            job.crashes += 1
            self.store.put(job, State.QUEUED)
        elif outcome.chosen:
            self.store.delete(job)
            for chosen in outcome.chosen:
                self._add(chosen)
        else:
            job.findings, job.identity, job.series_uid = outcome.findings, outcome.identity, outcome.series_uid
            self._conclude(job, outcome.state)

    def _add(self, job: Job) -> None:
        """A study that is sent again adds no job."""
        earlier = [other for other in self._same_slot(job) if other.state != State.REPLACED]
        if any(other.fingerprint == job.fingerprint for other in earlier):
            return
        for other in earlier:
            if not other.identity:
                self.store.put(other, State.REPLACED)
        self.store.put(job)

    def _conclude(self, job: Job, state: State) -> None:
        earlier = [other for other in self._same_slot(job) if other.state != State.REPLACED]
        if same := next((other for other in earlier if job.identity and other.identity == job.identity), None):
            # The same slices came again, in another transfer syntax perhaps.
            same.fingerprint = job.fingerprint
            self.store.put(same)
            self.store.delete(job)
            shutil.rmtree(self._spool.results(job), ignore_errors=True)
            return
        for other in earlier:
            if job.identity or other.state != State.DONE:
                self.store.put(other, State.REPLACED)
        if job.replaces and not job.identity:
            job.replaces, job.note = None, None
            job.findings.warnings = [*job.findings.warnings, _EARLIER_STANDS]
        self.store.put(job, State.SENDING if job.identity and self._has_destinations else state)

    def _survey(self, study: str) -> Job | None:
        return next((job for job in self.store.of_study(study) if job.is_survey), None)

    def _same_slot(self, job: Job) -> list[Job]:
        return [other for other in self.store.of_study(job.study) if other.slot == job.slot and other.id != job.id]


def _reset(job: Job) -> None:
    job.starts, job.crashes, job.findings = 0, 0, Findings()


def _replacement_note(earlier: Job) -> str:
    return f"Replaces the result of {earlier.created:%Y-%m-%d %H:%M:%S} UTC, SEG series {earlier.series_uid}"
