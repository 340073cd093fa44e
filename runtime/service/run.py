"""The service from start to stop."""

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing

from runtime.errors import SegmentationError
from runtime.service.core import Core
from runtime.service.dicom.node import Node
from runtime.service.settings.addresses import is_loopback
from runtime.service.settings.config import Config
from runtime.service.spool import TOKEN
from runtime.service.web.app import build_app
from runtime.service.web.server import WebServer
from runtime.support.terminal import say

TOKEN_VARIABLE = "SLABSEG_TOKEN"
_SHORTEST_REMOTE_TOKEN = 16
_STOP_SECONDS = 5
log = logging.getLogger(__name__)


def serve(config: Config) -> None:
    """Runs until SIGINT or SIGTERM, and takes over the process's signals, logging and umask."""
    _take_over_process()
    with ExitStack() as undo:
        given_token = _given_token(config)
        core = undo.enter_context(closing(Core(config)))
        node = undo.enter_context(closing(Node(config.dicom, core.intake, core.metrics)))
        web = undo.enter_context(closing(WebServer(config.http)))
        core.start_workers()
        app = build_app(core, given_token or core.spool.token())
        threads = [
            _repeat(node.accept_next, core.stopping),
            _repeat(core.intake.settle, core.stopping, pause=0.05),
            _repeat(core.janitor.sweep, core.stopping, pause=_sweep_seconds(config)),
            *(_repeat(dispatcher.run_next, core.stopping) for dispatcher in core.dispatchers),
            *(_repeat(courier.deliver_next, core.stopping) for courier in core.couriers),
        ]
        undo.callback(_stop, threads, core.stopping)
        say(f"models: {', '.join(f'{model.name} ({model.backend})' for model in core.models.values())}")
        say(f"spool: {config.spool}")
        say(f"token: in {TOKEN_VARIABLE if given_token else config.spool / TOKEN}")
        say(f"results go to: {', '.join(each.name for each in config.destinations) or 'nowhere (see --send-to)'}")
        say(f"DICOM: {config.dicom.ae_title}@{node.address}")
        say(f"HTTP: {web.url}")
        web.run(app)


def _take_over_process() -> None:
    os.umask(0o077)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Libraries quote tags and URLs, so only our own log is kept.
    warnings.simplefilter("ignore")
    logging.getLogger().addHandler(logging.NullHandler())
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    own = logging.getLogger("runtime.service")
    own.addHandler(handler)
    own.setLevel(logging.INFO)


def _given_token(config: Config) -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and len(token) < _SHORTEST_REMOTE_TOKEN and not is_loopback(config.http.listen.host):
        raise SegmentationError(
            f"away from loopback, {TOKEN_VARIABLE} needs {_SHORTEST_REMOTE_TOKEN} characters or more"
        )
    return token


def _sweep_seconds(config: Config) -> float:
    return min(max(min(config.keep_hours, config.keep_unsent_hours) * 360, 0.5), 2)


def _repeat(step: Callable[[], None], stopping: threading.Event, pause: float = 0) -> threading.Thread:
    """A fault, such as a full disk, does not end the thread: the step is tried again."""

    def loop() -> None:
        while not stopping.is_set():
            try:
                step()
                stopping.wait(pause)
            except Exception as error:
                if not stopping.is_set():
                    cause = error if isinstance(error, SegmentationError) else type(error).__name__
                    log.error("%s failed, and will be tried again: %s", step.__qualname__, cause)
                stopping.wait(2)

    thread = threading.Thread(target=loop, name=step.__qualname__, daemon=True)
    thread.start()
    return thread


def _stop(threads: list[threading.Thread], stopping: threading.Event) -> None:
    """Nothing depends on a clean stop. It only spares the running jobs a mark against them."""
    stopping.set()
    deadline = time.monotonic() + _STOP_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
