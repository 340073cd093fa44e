"""uvicorn, with bounds on its connections."""

import asyncio
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from runtime.service.settings.addresses import Address
from runtime.service.settings.sections import Http

MAX_CONNECTIONS = 256
_HEADER_SECONDS = 10


class WebServer:
    def __init__(self, settings: Http) -> None:
        self._settings, self._tls = settings, settings.tls_context()
        self._listener = settings.listen.listen()
        address = Address(settings.listen.host, self._listener.getsockname()[1])
        self.url = f"{'https' if self._tls else 'http'}://{address}"

    def close(self) -> None:
        self._listener.close()

    def run(self, app: ASGIApp) -> None:
        """Returns on SIGINT or SIGTERM."""
        config = uvicorn.Config(
            app,
            http=_protocol(patience=min(_HEADER_SECONDS, self._settings.idle_seconds)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ssl = self._tls
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([self._listener])


def _protocol(patience: float) -> type[H11Protocol]:
    class Impatient(H11Protocol):
        """uvicorn would keep a connection for ever that never finishes its request's headers."""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._look_again()

        def _look_again(self) -> None:
            self.loop.call_later(patience, self._close_if_idle, self.cycle if self._is_idle() else ...)

        def _is_idle(self) -> bool:
            return self.cycle is None or self.cycle.response_complete

        def _close_if_idle(self, idle_since: object) -> None:
            if self.cycle is idle_since:
                self.transport.close()
            elif not self.transport.is_closing():
                self._look_again()

    return Impatient
