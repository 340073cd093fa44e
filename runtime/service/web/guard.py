"""Stands before every route. The token is never a cookie, so a browser never adds it to another site's request."""

import hmac
import logging
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.service.refusals import RefusalError
from runtime.service.web.replies import refusal_reply

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
log = logging.getLogger(__name__)


class Guard:
    """`open_paths` need no token, and hold nothing about any scan."""

    def __init__(self, app: ASGIApp, *, token: str, open_paths: Collection[str]) -> None:
        self._app, self._token, self._open_paths = app, token.encode(), open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        try:
            await (refusal_reply(refusal) if refusal else self._app)(scope, receive, send_with_headers)
        except Exception as error:
            log.error("an HTTP request failed (%s)", type(error).__name__)
            raise

    def _refusal(self, path: str, headers: Headers) -> RefusalError | None:
        if path in self._open_paths:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), self._token):
            return RefusalError("unauthorised", "send the service's token, as Authorization: Bearer TOKEN")
        if _is_cross_site(headers):
            return RefusalError("cross_site", "requests from other sites' pages are refused")
        return None


def _is_cross_site(headers: Headers) -> bool:
    """A browser's own word comes first, since a proxy may have changed the Host."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
