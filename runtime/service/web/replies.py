"""What HTTP clients are told."""

from datetime import datetime

from pydantic import BaseModel, Field
from starlette.responses import JSONResponse

from runtime.service.jobs import Findings, Job, Remark, Source, State
from runtime.service.ledger import Ledger
from runtime.service.refusals import RefusalError

_STATUSES = {
    "bad_request": 400,
    "unauthorised": 401,
    "cross_site": 403,
    "not_found": 404,
    "unknown_model": 404,
    "stalled": 408,
    "conflict": 409,
    "cancelled": 409,
    "too_large": 413,
    "multipart": 415,
    "scan": 422,
    "modality": 422,
    "output": 422,
    "implausible": 422,
    "busy": 503,
    "queue_full": 503,
    "disk_full": 507,
}
_RETRY = {"Retry-After": "10"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: _RETRY, 507: _RETRY}


class Problem(Remark):
    reasons: list[Remark] = Field(default=[], description="For an implausible mask, each thing that is wrong with it.")


class JobView(Findings):
    id: str
    state: State
    source: Source
    model: str = Field(description="Empty for a DICOM study whose series have not been chosen.")
    about: str = Field(description="The series, in words.")
    created: datetime
    updated: datetime
    replaces: str | None = Field(description="The job whose result, already sent, this one replaces.")
    delivered: dict[str, list[str]] = Field(description="The outputs that each destination has stored.")
    delivery_errors: dict[str, str]
    can_cancel: bool
    can_retry: bool

    @classmethod
    def of(cls, job: Job, ledger: Ledger) -> "JobView":
        return cls(
            **dict(job), **dict(job.findings), can_cancel=ledger.can_cancel(job), can_retry=ledger.can_retry(job)
        )


class JobList(BaseModel):
    jobs: list[JobView]
    counts: dict[State, int] = Field(description="Of all jobs, listed or not.")


class Health(BaseModel):
    status: str = Field(description="ok, disk_full, queue_full or no_worker")


def problem_reply(problem: Problem, status: int | None = None) -> JSONResponse:
    status = status or _STATUSES.get(problem.code, 500)
    return JSONResponse(problem.model_dump(), status, _HEADERS.get(status))


def refusal_reply(refusal: RefusalError) -> JSONResponse:
    return problem_reply(Problem(code=refusal.code, message=str(refusal)))


def problem_of(job: Job) -> Problem:
    """Why a finished job has no mask."""
    reasons = job.findings.reasons
    if job.state == State.WITHHELD:
        message = f"the mask is implausible: {'; '.join(reason.message for reason in reasons)}"
        return Problem(code="implausible", message=message, reasons=reasons)
    return Problem(**dict(reasons[0])) if reasons else Problem(code="cancelled", message="the job was cancelled")
