"""Backends that threads take turns on, and that a forked child opens again."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np

from runtime.backends.base import Backend
from runtime.backends.ensemble import open_model
from runtime.errors import CancelledError, SegmentationError
from runtime.model.file import Model
from runtime.pipeline.kernels.components import ComponentFinder
from runtime.pipeline.schedule import Flag

CANCEL_POLL_SECONDS = 0.02


class Turns:
    """One of `backends` for each model."""

    def __init__(
        self, models: Sequence[Model], *, backend: str, device: str, threads: int | None, precision: str
    ) -> None:
        self._models, self._threads, self._precision = models, threads, precision
        with ThreadPoolExecutor(1) as beside:  # Numba starts, or compiles, while the backend's own code does.
            started = beside.submit(lambda: ComponentFinder(np.zeros((1, 1, 1), np.uint8)).finish())
            self.backends = self._open(backend, device, threads)
        started.result()
        self._lock = threading.RLock()
        self._busy = self._closed = self._inherited = False
        _alive.add(self)

    @contextmanager
    def take(self, cancel: Flag | None = None) -> Iterator[list[Backend]]:
        lock = self._lock
        while not lock.acquire(timeout=CANCEL_POLL_SECONDS):
            if cancel and cancel.is_set():
                raise CancelledError("the segmentation was cancelled")
        try:
            if self._closed:
                raise SegmentationError("this Segmenter is closed")
            self._refuse_reentry()
            if self._inherited:
                self._reopen()
            self._busy = True
            try:
                yield self.backends
            finally:
                self._busy = False
        finally:
            lock.release()

    def close(self) -> None:
        with self._lock:
            self._refuse_reentry()
            if not self._closed and not self._inherited:
                for backend in self.backends:
                    backend.close()
            self._closed = True

    def disown(self) -> None:
        """A fork copies no threads. A backend would wait for its own for ever, even to be freed, so it never is."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.backends))
        self._lock, self._busy, self._inherited = threading.RLock(), False, True

    def _open(self, name: str, device: str, threads: int | None) -> list[Backend]:
        backends = []
        with ExitStack() as on_failure:
            for model in self._models:
                backends.append(open_model(model, name, device, threads, precision=self._precision))
                on_failure.callback(backends[-1].close)
            on_failure.pop_all()
        return backends

    def _reopen(self) -> None:
        name, device = self.backends[0].name, self.backends[0].device
        # PyTorch's thread pool, unlike the others, cannot be started again in a forked child.
        self.backends, self._inherited = self._open(name, device, 1 if name == "torch" else self._threads), False

    def _refuse_reentry(self) -> None:
        if self._busy:
            raise SegmentationError("a progress callback cannot use the Segmenter that is calling it")


_alive: weakref.WeakSet[Turns] = weakref.WeakSet()


def _disown_all() -> None:
    for turns in _alive:
        turns.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
