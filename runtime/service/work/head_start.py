"""Results made while a study is still settling. They count only if its jobs turn out to be the very same."""

import shutil
from collections.abc import Callable

from runtime.service.jobs import Job, Outcome
from runtime.service.spool import Spool, digest, move_into_place, sync

_PREFIX, _OUTCOME = "early-", "outcome.json"


def work_ahead(spool: Spool, study: str, likely: list[Job], segment: Callable[[Job], Outcome]) -> None:
    early = {spool.results(job): job for job in map(_early, likely)}
    for outdated in set((spool.studies / study).glob(f"{_PREFIX}*")) - early.keys():
        shutil.rmtree(outdated)
    for folder, job in early.items():
        if not (folder / _OUTCOME).exists():
            outcome, draft = segment(job), folder / "draft"
            draft.write_text(outcome.model_dump_json(), encoding="utf-8")
            move_into_place(draft, folder / _OUTCOME)


def take_early_result(spool: Spool, job: Job) -> Outcome | None:
    """If there is one, its files become the job's own."""
    folder = spool.results(_early(job))
    if not (folder / _OUTCOME).exists():
        return None
    outcome = Outcome.model_validate_json((folder / _OUTCOME).read_bytes())
    shutil.rmtree(spool.results(job), ignore_errors=True)
    folder.rename(spool.results(job))
    sync(folder.parent)
    return outcome


def _early(job: Job) -> Job:
    """Its ID, and so its folder, stands for all that its outputs depend on."""
    return job.model_copy(update={"id": _PREFIX + digest(job.fingerprint, job.wanted, job.note)})
