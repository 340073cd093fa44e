"""The HTTP application: the jobs' routes, health, metrics and the operator's page."""

import sqlite3
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from runtime.service.core import Core
from runtime.service.refusals import RefusalError, storage_failure
from runtime.service.web.guard import Guard
from runtime.service.web.replies import Health, Problem, problem_reply, refusal_reply
from runtime.service.web.routes import job_routes
from runtime.support import software

PAGE = Path(__file__).parents[1] / "page"
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}


def build_app(core: Core, token: str) -> ASGIApp:
    # FastAPI's own documentation pages load scripts from the internet, and its telemetry would record requests.
    app = FastAPI(
        title=software.NAME,
        version=software.VERSION,
        docs_url=None,
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(job_routes(core))
    for kind in (RefusalError, RequestValidationError, HTTPException, sqlite3.OperationalError):
        app.add_exception_handler(kind, _explain)

    @app.get("/health", responses={503: {"model": Health}})
    def health(response: Response) -> Health:
        """Whether new work is taken. It needs no token."""
        status = core.health()
        response.status_code = 200 if status == "ok" else 503
        return Health(status=status)

    @app.get("/metrics", response_class=Response, dependencies=[Depends(HTTPBearer(auto_error=False))])
    def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(core.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def page(request: Request) -> Response:
        name, media_type = _PAGE_FILES[request.scope["path"]]
        return Response((PAGE / name).read_bytes(), media_type=media_type)

    for path in _PAGE_FILES:
        app.add_route(path, page, include_in_schema=False)
    return Guard(app, token=token, open_paths={"/health", *_PAGE_FILES})


def _explain(_: Request, error: Exception) -> Response:
    """Every refusal has the same form, whoever raised it."""
    if isinstance(error, RequestValidationError):
        faults = "; ".join(f"{fault['loc'][1]}: {fault['msg']}" for fault in error.errors())
        return problem_reply(Problem(code="bad_request", message=faults))
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "bad_request"
        return problem_reply(Problem(code=code, message=error.detail), error.status_code)
    return refusal_reply(error if isinstance(error, RefusalError) else storage_failure())
