"""The object that applications embed."""

import ctypes
import operator
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.backends import open_backend
from runtime.backends.base import Backend
from runtime.errors import ScanError, SegmentationError
from runtime.model.file import Model
from runtime.model.spec import CleanUp
from runtime.pipeline.kernels.components import find_components
from runtime.pipeline.run import segment_scan
from runtime.pipeline.schedule import Flag, Progress, Timings
from runtime.pipeline.suitability import check_suitable
from runtime.readers import read_scan
from runtime.result import Result
from runtime.stream import Stream
from runtime.support.files import PathLike

SliceRange = slice | range | tuple[int | None, int | None]


class Segmenter:
    """A model on a backend, ready when the constructor returns.

    `model` is a shipped model's name or a `.slabseg` file. A `backend` or `device` that you name runs or
    raises. Threads may share one Segmenter: they read their scans at once, and take turns on the network.
    """

    def __init__(
        self,
        model: PathLike | Model,
        *,
        backend: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.model = model if isinstance(model, Model) else Model.load(model)
        self._backend = open_backend(self.model, backend, device, threads, precision=precision)
        self.backend, self.device = self._backend.name, self._backend.device
        self._threads, self._precision, self._turn = threads, precision, threading.RLock()
        self._busy = self._closed = self._inherited = False
        _alive.add(self)
        find_components(np.zeros((1, 1, 1), np.uint8))  # Starts Numba now, so that the first scan need not.

    def segment(
        self,
        source: Any,
        *,
        slices: SliceRange | None = None,
        probabilities: bool = False,
        clean_up: bool = True,
        skip_empty: bool = True,
        progress: Progress | None = None,
        cancel: Flag | None = None,
    ) -> Result:
        """Segment anything that `read_scan` takes.

        `slices` limits the work to `scan.voxels[start:stop]`. `progress` is called with the share done
        after each slab. Once `cancel.is_set()`, the job raises `CancelledError` before its next slab.
        Without `clean_up` the mask is the network's own, for every slice.
        """
        timings = Timings()
        with timings.stage("total"):
            with timings.stage("read"):
                scan = read_scan(source, threads=self._threads)
                check_suitable(scan, self.model.spec)
            wanted = _checked_range(slices, len(scan.voxels))
            with self._take_turn() as backend:
                segmentation = segment_scan(
                    scan,
                    self.model.spec if clean_up else replace(self.model.spec, clean_up=CleanUp()),
                    backend,
                    model_sha256=self.model.sha256,
                    slices=wanted,
                    probabilities=probabilities,
                    skip_empty=skip_empty and clean_up,
                    timings=timings,
                    progress=progress,
                    cancel=cancel,
                )
        return Result.of(segmentation)

    def stream(self, *, slice_mm: float | None = None, starts_at_end: bool = False, hold: int = 64) -> Stream:
        """Segment a series while its slices arrive.

        `slice_mm` is the distance between slices, where their headers lack it or are wrong. With
        `starts_at_end`, the first slice pushed is promised to be an end of the series. Up to `hold`
        slices may wait for late ones.
        """
        return Stream(self.model, self._take_turn, slice_mm, starts_at_end, hold)

    def close(self) -> None:
        """Wait for the running job, then release the backend's memory and threads."""
        with self._turn:
            self._refuse_reentry()
            if not self._closed and not self._inherited:
                self._backend.close()
            self._closed = True

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _take_turn(self) -> Iterator[Backend]:
        with self._turn:
            if self._closed:
                raise SegmentationError("this Segmenter is closed")
            self._refuse_reentry()
            if self._inherited:
                # PyTorch's thread pool, unlike the others, cannot be started again in a forked child.
                threads = 1 if self.backend == "torch" else self._threads
                self._backend, self._inherited = (
                    open_backend(self.model, self.backend, self.device, threads, precision=self._precision),
                    False,
                )
            self._busy = True
            try:
                yield self._backend
            finally:
                self._busy = False

    def _refuse_reentry(self) -> None:
        if self._busy:
            raise SegmentationError("a progress callback cannot use the Segmenter that is calling it")


_alive: weakref.WeakSet[Segmenter] = weakref.WeakSet()


def _disown_backends() -> None:
    """A fork copies no threads. A backend would wait for its own for ever, even to be freed, so it never is."""
    for segmenter in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(segmenter._backend))
        segmenter._turn, segmenter._busy, segmenter._inherited = threading.RLock(), False, True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_backends)


def _checked_range(slices: SliceRange | None, count: int) -> range:
    if slices is None:
        return range(count)
    try:
        bounds = slices if isinstance(slices, slice | range) else slice(slices[0], slices[1], *slices[2:])
        start = 0 if bounds.start is None else operator.index(bounds.start)
        stop = count if bounds.stop is None else operator.index(bounds.stop)
    except (TypeError, IndexError) as error:
        raise ScanError(f"slices must be (start, stop), a slice or a range, not {slices!r}") from error
    wanted = range(start + count * (start < 0), stop + count * (stop < 0))
    if bounds.step not in (None, 1) or not 0 <= wanted.start < wanted.stop <= count:
        raise ScanError(f"slices {start}:{stop} are not a run of neighbours within this scan's 0:{count}")
    return wanted
