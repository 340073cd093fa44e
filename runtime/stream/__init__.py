"""Segmentation while slices arrive, in any order."""

import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from runtime import readers
from runtime.backends.base import Backend
from runtime.errors import ModalityError, ModelError, ScanError, SegmentationError
from runtime.model.file import Model
from runtime.model.spec import ModelSpec
from runtime.pipeline.finish import finish, refuse_implausible
from runtime.pipeline.mirror import Sample, is_worth_mirroring, judged_against_its_mirror_images
from runtime.pipeline.run import segment_scan
from runtime.pipeline.schedule import Timings, run_network
from runtime.pipeline.shell import Shell
from runtime.pipeline.stitch import Stitcher
from runtime.pipeline.suitability import check_suitable
from runtime.pipeline.view import ModelView
from runtime.result import Result
from runtime.scan import MAX_VOXELS, Scan
from runtime.segmentation import Origin
from runtime.stream.placing import Series
from runtime.stream.sources import Sources
from runtime.support.memory import zeros


class SliceMask(NamedTuple):
    """The read-only `mask[y, x]`, before clean-up, of the slice that was pushed `number`-th, counting from 0.

    `position` is its first pixel's centre in LPS mm.
    """

    number: int
    position: np.ndarray
    mask: np.ndarray


class Stream:
    """Made by `Segmenter.stream`. Threads may share it.

    It keeps only the slices that a pending mask needs and, to judge a one-sided organ, one in each stride of the model.
    """

    def __init__(
        self,
        model: Model,
        take_turn: Callable[[], AbstractContextManager[Backend]],
        slice_mm: float | None,
        starts_at_end: bool,
        hold: int,
    ) -> None:
        if reason := _why_not_streamable(model.spec):
            raise ModelError(f"the {model.spec.name} model cannot stream: {reason}")
        if hold < 0 or not (slice_mm is None or 0 < slice_mm < math.inf):
            raise SegmentationError("slice_mm must be positive, and hold 0 or more")
        self._spec, self._sha256, self._take_turn = model.spec, model.sha256, take_turn
        self._slice_mm, self._starts_at_end, self._hold = slice_mm, starts_at_end, hold
        self._lock = threading.RLock()
        self._series: Series | None = None
        self._stride, self._ended = 1, False
        self._pixels: dict[int, np.ndarray] = {}
        self._sample: dict[int, np.ndarray] = {}
        self._pending: dict[int, int] = {}  # Each waiting slice's place in the order of arrival.
        self._masks: dict[int, np.ndarray] = {}
        self._sources = Sources()
        self._unproven: ScanError | None = None  # Why the slices so far, all of them empty, do not suit the model.
        self._timings, self._shell = Timings(), Shell()
        self._result: Result | None = None

    def push(self, piece: Any) -> list[SliceMask]:
        """Take a pydicom dataset or a one-slice `Scan`, and return the masks that it completes.

        A slice that does not fit raises `ScanError`, and leaves the stream as it was.
        """
        scan = piece if isinstance(piece, Scan) else readers.dicom_slice(piece)
        if len(scan.voxels) != 1:
            raise ScanError(f"push one slice at a time, not {len(scan.voxels)}")
        with self._lock, self._timings.stage("total"):
            if self._ended:
                raise SegmentationError("this stream has ended")
            unproven = self._doubt_about(scan) if self._series is None or self._unproven else None
            series = self._series or Series(scan, self._slice_mm)
            index = series.locate(scan)
            self._check_room(series, index)
            series.add(index, scan)
            self._series, self._unproven = series, unproven
            self._pixels[index] = scan.voxels[0].copy()
            self._pending[index] = number = len(self._pending) + len(self._masks)
            self._sources.add(index, scan)
            if number < 2:
                self._stride = self._spec.slabs.stride(float(np.linalg.norm(series.step)))
            return self._segment_ready(series)

    def flush(self) -> list[SliceMask]:
        """Say that every slice is in, and get the masks at the series' ends. With a gap it raises, and can go on."""
        with self._lock, self._timings.stage("total"):
            if self._series is None:
                raise ScanError("no slice was pushed")
            if self._series.missing:
                raise ScanError(f"{self._series.missing} slice(s) within the series are still missing")
            if self._unproven:
                raise self._unproven
            self._ended = True
            return self._segment_ready(self._series)

    def finish(self, *, accept_implausible: bool = False) -> Result:
        """The whole series' cleaned result. Its scan is `blank`, since the voxels were not kept.

        An implausible mask raises `ImplausibleError`, unless it is accepted.
        """
        with self._lock:
            self.flush()
            if self._result is None:
                assert self._series is not None
                self._result = self._assemble(self._series)
            return self._result if accept_implausible else refuse_implausible(self._result)

    def _doubt_about(self, piece: Scan) -> ScanError | None:
        """Raises if the slice does not suit the model. One of pure padding shows nothing, so the next one decides."""
        try:
            check_suitable(piece, self._spec)
        except ScanError as error:
            states_another_modality = isinstance(error, ModalityError) and piece.modality not in (None, "OT")
            if states_another_modality or len(np.unique(piece.voxels[np.isfinite(piece.voxels)])) > 1:
                raise
            return error
        return None

    def _check_room(self, series: Series, index: int) -> None:
        if self._starts_at_end and min(index, series.indices.start) < 0 < max(index, series.indices.stop - 1):
            raise ScanError("the slice lies beyond the first one, which was promised to be an end of the series")
        if (len(series.indices) + 1) * math.prod(series.plane_shape) > MAX_VOXELS:
            raise ScanError(f"the series has grown past {MAX_VOXELS:,} voxels")
        at_the_ends = 2 * self._spec.slabs.margin * self._stride
        awaited = any(neighbour in self._pending for neighbour in self._context(series, index))
        if len(self._pending) > self._hold + at_the_ends and not awaited:
            raise ScanError(
                f"{len(self._pending)} slices already wait for their neighbours: push those first,"
                " raise hold, or check slice_mm"
            )

    def _context(self, series: Series, index: int) -> list[int]:
        """The slices that one mask needs. Past a known end of the series, its last slice repeats."""
        reach, known = self._spec.slabs.margin * self._stride, series.indices
        first = known.start if self._ended or (self._starts_at_end and known.stop > 1) else index - reach
        last = known.stop - 1 if self._ended or (self._starts_at_end and known.start < 0) else index + reach
        return [min(max(i, first), last) for i in range(index - reach, index + reach + 1, self._stride)]

    def _segment_ready(self, series: Series) -> list[SliceMask]:
        ready = []
        for index in sorted(self._pending):
            if all(i in series for i in self._context(series, index)):
                self._masks[index] = mask = self._segment(series, index)
                if self._spec.limits and self._spec.limits.one_sided_ml and index % self._stride == 0:
                    self._sample[index] = self._pixels[index]
                ready.append(SliceMask(self._pending.pop(index), series.position(index).copy(), mask))
        needed = {i for index in self._pending for i in self._context(series, index)}
        needed |= {0} if self._starts_at_end else set()  # It stands in for every slice beyond it.
        self._pixels = {index: pixels for index, pixels in self._pixels.items() if index in needed}
        return ready

    def _segment(self, series: Series, index: int) -> np.ndarray:
        """Run the usual pipeline on the middle of a small scan that holds just this slice's context."""
        affine, middle = series.affine, self._spec.slabs.margin
        affine[:3, 2] *= (self._spec.slabs.context_mm or 1) / np.linalg.norm(affine[:3, 2])
        context = Scan(np.stack([self._pixels[i] for i in self._context(series, index)]), affine)
        view, mask = ModelView(context, self._spec), np.zeros(context.voxels.shape, np.uint8)
        stitcher = Stitcher(view.grid, self._spec, mask, slices=range(middle, middle + 1), shell=self._shell)
        with self._take_turn() as backend:
            run_network(view, backend, stitcher, timings=self._timings)
        self._backend, plane = backend, mask[middle].copy()
        plane.flags.writeable = False
        return plane

    def _assemble(self, series: Series) -> Result:
        mask = zeros((len(series.indices), *series.plane_shape), np.uint8)
        for plane, index in zip(mask, series.indices, strict=True):
            plane[...] = self._masks.pop(index)
        finished = finish(
            self._sources.blank_scan(series),
            mask,
            origin=Origin(self._spec, self._sha256, self._backend.precision),
            backend=self._backend,
            timings=self._timings,
            slices=range(len(mask)),
            shell=self._shell,
        )
        sample, self._sample = self._sample, {}
        if sample and is_worth_mirroring(finished):
            voxels = np.stack([sample[index] for index in sorted(sample)])
            every = slice(min(sample) - series.indices.start, None, self._stride)
            with self._take_turn() as backend, self._timings.stage("plausibility"):
                again = partial(segment_scan, backend=backend)
                finished = judged_against_its_mirror_images(finished, Sample(voxels, (every, *np.s_[:, :])), again)
        return Result.of(finished)


def _why_not_streamable(spec: ModelSpec) -> str | None:
    if spec.patches:
        return "its patches are laid out over the whole scan"
    if len(spec.inputs) > 1:
        return "it takes several scans at once"
    if spec.normalisation.method == "percentile":
        return "it needs the whole scan to normalise"
    if spec.spacing[2] or not (spec.slabs.any_depth or spec.slabs.keep == 1):
        return "its slabs are laid out over the whole scan"
    return None
