"""The worker's process, and the service's handle on it."""

import multiprocessing
import os
import queue
import signal
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from runtime.errors import SegmentationError
from runtime.service.jobs import Job, Outcome, ServedModel
from runtime.service.settings.config import Config

_LOOK_SECONDS = 0.1
# A job looks at its flag between slabs, but not while it reads or writes.
_CANCEL_SECONDS = 10
_CANCEL = "cancel"


class WorkerProcess:
    """It starts loading the models at once. `wait_until_ready` comes before any `run`."""

    def __init__(self, config: Config, stopping: threading.Event) -> None:
        self._config, self._stopping = config, stopping
        context = multiprocessing.get_context("spawn")
        orders, self._orders = context.Pipe(duplex=False)
        self._answers, answers = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(config, orders, answers), daemon=True)
        self._process.start()
        orders.close()
        answers.close()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def wait_until_ready(self) -> list[ServedModel]:
        while not self._answers.poll(_LOOK_SECONDS):
            if self._stopping.is_set():
                self.kill()
        try:
            answer = self._answers.recv()
        except (EOFError, OSError):
            answer = SegmentationError("the worker died while it loaded the models")
        if isinstance(answer, SegmentationError):
            self.kill()
            raise answer
        return answer

    def run(self, job: Job, is_cancelled: Callable[[], bool]) -> Outcome:
        deadline, was_told = time.monotonic() + self._config.max_job_seconds, False
        try:
            self._orders.send(job)
            while not self._answers.poll(_LOOK_SECONDS):
                if not was_told and is_cancelled():
                    self._orders.send(_CANCEL)
                    deadline, was_told = time.monotonic() + _CANCEL_SECONDS, True
                if time.monotonic() > deadline or self._stopping.is_set():
                    self.kill()
                    return Outcome.failure("timeout", "the job took longer than max_job_seconds")
            return self._answers.recv()
        except (EOFError, OSError):
            self.kill()
            return Outcome.failure("crashed", "the worker died on this scan, perhaps for want of memory")

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _work(config: Config, orders: Any, answers: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C reaches both processes, and the service ends this one.
    warnings.simplefilter("ignore")  # Those of libraries quote tags.
    with suppress(OSError):  # Out of memory, Linux is to kill this process and spare the service.
        Path("/proc/self/oom_score_adj").write_text("1000")
    jobs: queue.SimpleQueue[tuple[Job, threading.Event]] = queue.SimpleQueue()
    threading.Thread(target=_take_orders, args=(orders, jobs), daemon=True).start()
    from runtime.service.work.worker import Worker

    try:
        worker = Worker(config)
    except SegmentationError as error:
        answers.send(error)
        return
    answers.send(worker.describe_models())
    while True:
        answers.send(worker.process(*jobs.get()))


def _take_orders(orders: Any, jobs: "queue.SimpleQueue[tuple[Job, threading.Event]]") -> None:
    """The pipe closes when the service ends, however it ends, and then so does the worker."""
    cancel = threading.Event()
    with suppress(EOFError, OSError):
        while True:
            if (order := orders.recv()) == _CANCEL:
                cancel.set()
            else:
                cancel = threading.Event()
                jobs.put((order, cancel))
    os._exit(1)
