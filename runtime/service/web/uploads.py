"""A request's body, taken into the spool as a job."""

import asyncio
from pathlib import Path
from typing import BinaryIO

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from runtime.service.core import Core
from runtime.service.intake import MB, storing
from runtime.service.jobs import Job
from runtime.service.refusals import RefusalError


class Uploads:
    """Used from the event loop's thread only."""

    def __init__(self, core: Core) -> None:
        self._intake, self._spool, self._settings = core.intake, core.spool, core.config.http
        self._under_way = 0

    async def take(self, request: Request, job: Job) -> None:
        """The job is queued, and its scan on disk, when this returns."""
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise RefusalError("multipart", "send the scan itself as the body, not a form: curl --data-binary @FILE")
        self._check_size(announced := int(request.headers.get("content-length", 0)))
        self._intake.check_disk(announced)
        if self._under_way >= self._settings.max_uploads:
            raise RefusalError("busy", "too many uploads are under way; try again later")
        self._under_way += 1
        draft = self._spool.draft()
        try:
            await run_in_threadpool(self._intake.check_queue)
            size = await self._receive(request, draft)
            job.about = f"An upload of {size:,} bytes"
            await run_in_threadpool(self._intake.add_upload, job, draft)
        finally:
            self._under_way -= 1
            draft.unlink(missing_ok=True)

    async def _receive(self, request: Request, draft: Path) -> int:
        size, pieces = 0, request.stream()
        with storing(), draft.open("xb") as file:
            try:
                while piece := await asyncio.wait_for(anext(pieces), self._settings.idle_seconds):
                    self._check_size(size := size + len(piece))
                    await run_in_threadpool(self._append, file, piece)
            except (TimeoutError, ClientDisconnect):
                raise RefusalError("stalled", "the upload stopped before its end") from None
        if not size:
            raise RefusalError("bad_request", "the body is empty: send one scan file, or a zip of one")
        return size

    def _append(self, file: BinaryIO, piece: bytes) -> None:
        self._intake.check_disk(len(piece))
        file.write(piece)

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_upload_mb * MB:
            raise RefusalError("too_large", f"an upload may have {self._settings.max_upload_mb:g} MB at most")
