"""The object that applications embed."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runtime.backends import open_backend
from runtime.backends.base import Backend
from runtime.errors import ScanError, SegmentationError
from runtime.files import PathLike
from runtime.job import segment_scan
from runtime.model import Model
from runtime.pipeline import Flag, Progress, Timings
from runtime.readers import read_scan
from runtime.result import Result
from runtime.stream import Stream
from runtime.suitability import check_suitable

SliceRange = slice | range | tuple[int | None, int | None]


class Segmenter:
    """A model on a backend, ready when the constructor returns.

    `model` is a shipped model's name or a `.slabseg` file. A `backend` or `device` that you name runs or
    raises. Threads may share one Segmenter: they read their scans at once, and take turns on the network.
    """

    def __init__(
        self, model: PathLike | Model, *, backend: str = "auto", device: str = "auto", threads: int | None = None
    ) -> None:
        self.model = model if isinstance(model, Model) else Model.load(model)
        self._backend = open_backend(self.model, backend, device, threads)
        self._turn = threading.RLock()
        self._busy = False
        self.backend, self.device = self._backend.name, self._backend.device

    def segment(
        self,
        source: Any,
        *,
        slices: SliceRange | None = None,
        probabilities: bool = False,
        progress: Progress | None = None,
        cancel: Flag | None = None,
    ) -> Result:
        """Segment anything that `read_scan` takes.

        `slices` limits the work to `scan.voxels[start:stop]`. `progress` is called with the share done
        after each slab. Once `cancel.is_set()`, the job raises `CancelledError` before its next slab.
        """
        timings = Timings()
        with timings.stage("total"):
            with timings.stage("read"):
                scan = read_scan(source)
                check_suitable(scan, self.model.spec)
            wanted = _checked_range(slices, len(scan.voxels))
            with self._take_turn() as backend:
                return segment_scan(
                    scan,
                    self.model.spec,
                    backend,
                    model_sha256=self.model.sha256,
                    slices=wanted,
                    probabilities=probabilities,
                    timings=timings,
                    progress=progress,
                    cancel=cancel,
                )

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
            if self._backend.lanes:
                with self._take_turn() as backend:
                    backend.close()

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _take_turn(self) -> Iterator[Backend]:
        with self._turn:
            if not self._backend.lanes:
                raise SegmentationError("this Segmenter is closed")
            if self._busy:
                raise SegmentationError("a progress callback cannot use the Segmenter that is calling it")
            self._busy = True
            try:
                yield self._backend
            finally:
                self._busy = False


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
