"""The routes under /v1. Their docstrings are the OpenAPI description."""

import asyncio
import math
import time
from enum import StrEnum
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from starlette.concurrency import run_in_threadpool

from runtime.service.core import Core
from runtime.service.jobs import UNFINISHED, Job, ServedModel, State, new_id
from runtime.service.refusals import RefusalError
from runtime.service.web.replies import JobList, JobView, Problem, problem_of, problem_reply
from runtime.service.web.uploads import Uploads
from runtime.writers.kinds import KINDS

Output = StrEnum("Output", [name for name, kind in KINDS.items() if not kind.needs_probabilities])  # type: ignore[misc]
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_TAKES_A_SCAN = {"requestBody": {"required": True, "content": {"application/octet-stream": _BINARY}}}
_MEDIA_TYPES = {".gz": "application/gzip", ".dcm": "application/dicom"}
_PROBLEMS: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem}, "5XX": {"model": Problem}}


def job_routes(core: Core) -> APIRouter:
    # HTTPBearer only describes the token. The guard checks it.
    routes = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))], responses=_PROBLEMS)
    ledger, uploads = core.ledger, Uploads(core)

    def asked_for(
        model: Annotated[str | None, Query(description="Needed where several models are served.")] = None,
        series: Annotated[str | None, Query(max_length=100, description="Which of a zip's DICOM series.")] = None,
        accept_implausible: bool = False,
    ) -> Job:
        name = model or (next(iter(core.models)) if len(core.models) == 1 else "")
        if name not in core.models:
            raise RefusalError(
                "unknown_model" if name else "bad_request", f"model must be one of {', '.join(core.models)}"
            )
        return Job(
            study=new_id(),
            source="upload",
            state=State.QUEUED,
            model=name,
            volume=series,
            wanted=["mask"],
            accept_implausible=accept_implausible,
        )

    async def outcome_of(job_id: str, request: Request, seconds: float) -> Job:
        deadline, pause = time.monotonic() + seconds, 0.01
        while (job := await run_in_threadpool(ledger.find, job_id)).state in UNFINISHED:
            if time.monotonic() >= deadline or await request.is_disconnected():
                break
            await asyncio.sleep(pause := min(pause * 1.1, 0.25))
        return job

    @routes.post(
        "/segment",
        response_class=Response,
        responses={200: {"description": "The mask, as .nii.gz", "content": {"application/gzip": _BINARY}}},
        openapi_extra=_TAKES_A_SCAN,
    )
    async def segment(request: Request, job: Annotated[Job, Depends(asked_for)]) -> Response:
        """Send one scan file or zip, and wait for its mask. Nothing is kept.

        The header Slabseg-Warnings lists the code of each warning.
        """
        job.source = "call"
        await uploads.take(request, job)
        try:
            job = await outcome_of(job.id, request, math.inf)
            if job.state != State.DONE:
                return problem_reply(problem_of(job))
            mask = await run_in_threadpool(core.spool.output(job, "mask").read_bytes)
        finally:
            await run_in_threadpool(core.janitor.discard, job.id)
        headers = {
            "Content-Disposition": 'attachment; filename="mask.nii.gz"',
            "Slabseg-Warnings": ", ".join(dict.fromkeys(warning.code for warning in job.findings.warnings)),
        }
        return Response(mask, media_type="application/gzip", headers=headers)

    @routes.post("/jobs", status_code=202, openapi_extra=_TAKES_A_SCAN)
    async def submit(
        request: Request,
        response: Response,
        job: Annotated[Job, Depends(asked_for)],
        also: Annotated[list[Output], Query(default_factory=list, description="Besides mask, report and preview.")],
    ) -> JobView:
        """Queue one scan file or zip. It is on disk when the answer comes. Its results go to no destination."""
        job.wanted = list(dict.fromkeys([*job.wanted, *map(str, also)]))
        await uploads.take(request, job)
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return JobView.of(job, ledger)

    @routes.get("/jobs")
    def list_jobs(
        state: Annotated[list[State], Query(default_factory=list)],
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
    ) -> JobList:
        """The newest first."""
        jobs = core.store.newest(list(set(state) or State), limit, offset)
        return JobList(jobs=[JobView.of(job, ledger) for job in jobs], counts=core.store.counts())

    @routes.get("/jobs/{job_id}")
    async def watch(request: Request, job_id: str, wait: Annotated[float, Query(ge=0, le=600)] = 0) -> JobView:
        """A job, as soon as it has finished or `wait` seconds have passed."""
        return JobView.of(await outcome_of(job_id, request, wait), ledger)

    @routes.get(
        "/jobs/{job_id}/outputs/{kind}", response_class=FileResponse, responses={200: {"content": {"*/*": _BINARY}}}
    )
    def fetch(job_id: str, kind: str) -> Response:
        """One of the job's `outputs`."""
        job = ledger.find(job_id)
        if kind not in job.findings.outputs:
            code = "conflict" if kind in job.wanted else "not_found"
            raise RefusalError(code, f"this job is {job.state}, and has no such output")
        path = core.spool.output(job, kind)
        return FileResponse(path, filename=path.name, media_type=_MEDIA_TYPES.get(path.suffix))

    @routes.post("/jobs/{job_id}/cancel")
    def cancel(job_id: str) -> JobView:
        """Stop a job that is queued, running or being sent."""
        return JobView.of(ledger.cancel(job_id), ledger)

    @routes.post("/jobs/{job_id}/retry")
    def retry(job_id: str) -> JobView:
        """Run a job again or, if it has a result for the destinations, send that again."""
        return JobView.of(ledger.retry(job_id), ledger)

    @routes.delete("/jobs/{job_id}", status_code=204)
    def delete(job_id: str) -> None:
        """Delete the job's upload or study, with all of its jobs and results."""
        core.janitor.delete(job_id)

    @routes.get("/models")
    def list_models() -> list[ServedModel]:
        return list(core.models.values())

    return routes
