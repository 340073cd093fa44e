"""Average what the networks return for overlapping patches, and hand on each cell once it is complete."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from runtime.backends import shortlist
from runtime.errors import BackendError
from runtime.model.patches import Part
from runtime.pipeline.kernels.blend import blend, from_levels, peak, to_levels, unlist
from runtime.pipeline.patches.layout import Span, cut_spans, patch_starts, patch_weights
from runtime.pipeline.patches.prepare import Prepared

Cell = tuple[Span, ...]
Patch = tuple[int, ...]
# Takes a cell, its mean output, and the sum of its weights.
Paint = Callable[[Cell, np.ndarray, np.ndarray], None]
# The floats in a cell, so that it stays in the processor's cache from blending to painting.
CELL_VALUES = 2**20
LEVELS = 2**15 - 1


@dataclass
class _Waiting:
    """A cell's mean so far, in 16 bits to halve its memory. That is finer than nnU-Net's own FP16 sums."""

    levels: np.ndarray
    step: np.float32
    total: np.ndarray
    missing: int


class Blender:
    """A patch is named by its number along each axis. `paint` is called from the `workers`, for separate cells."""

    def __init__(self, part: Part, prepared: Prepared, paint: Paint, workers: Executor) -> None:
        self._part, self._paint, self.workers = part, paint, workers
        size = part.window.size
        self.starts = [patch_starts(part.window, axis, length) for axis, length in enumerate(prepared.shape)]
        rows = max(16, CELL_VALUES // (size[2] * max(part.outputs, len(part.values))))
        depth = min(size[0], math.isqrt(rows))
        self._under: list[list[list[Span]]] = []  # For each axis and patch number, the spans under it.
        for axis, longest in enumerate((depth, rows // depth, size[2])):
            starts, route = self.starts[axis], prepared.routes[axis]
            spans = cut_spans(route, size=prepared.shape[axis], starts=starts, length=size[axis], longest=longest)
            self._under.append([[span for span in spans if number in span.patches] for number in range(len(starts))])
        self._weights = patch_weights(part.window)
        self._waiting: dict[Cell, _Waiting] = {}

    def needed(self, axis: int) -> list[int]:
        """The patch numbers along an axis under which anything is painted."""
        return [number for number, spans in enumerate(self._under[axis]) if spans]

    def add(self, patch: Patch, mirrored: Sequence[int], output: np.ndarray) -> None:
        """`output` is [z, y, x, channel], for the patch flipped along the `mirrored` axes. It may be a shortlist."""
        expected = (*self._part.window.size, self._part.outputs)
        is_shortlist = shortlist.can_shortlist(self._part) and output.shape == (*expected[:3], shortlist.CHANNELS)
        if output.shape != expected and not is_shortlist:
            raise BackendError(f"the network returned an output of shape {output.shape}, not {expected}")
        source = output.view()
        source.flags.writeable = False  # One compiled version serves every backend's buffers.
        cells = product(*(under[number] for under, number in zip(self._under, patch, strict=True)))
        # Every worker must be done with the lane's buffer before a failure is passed on.
        tasks = [self.workers.submit(partial(self._add_to, cell, patch, mirrored, source)) for cell in cells]
        for error in [task.exception() for task in tasks]:
            if error:
                raise error

    def _add_to(self, cell: Cell, patch: Patch, mirrored: Sequence[int], output: np.ndarray) -> None:
        shape, channels = [len(span.voxels) for span in cell], self._part.outputs
        if waiting := self._waiting.pop(cell, None):
            mean, total, missing = np.empty((*shape, channels), np.float32), waiting.total, waiting.missing
            from_levels(waiting.levels, waiting.step, mean.ravel())
        else:
            mean, total = np.zeros((*shape, channels), np.float32), np.zeros(shape, np.float32)
            passes = self._part.folds * 2 ** len(self._part.window.mirror)
            missing = passes * math.prod(len(span.patches) for span in cell)
        places = np.array([self._place(axis, cell[axis], patch[axis], axis in mirrored) for axis in range(3)], np.int64)
        if output.shape[3] < channels:
            output, places = _unlisted(output, places, channels)
        blend(output, self._weights, places, mean, total)
        largest = float(peak(mean.ravel()))
        if not math.isfinite(largest):
            raise BackendError("the network returned NaN or infinity, so no mask was made")
        if missing == 1:
            self._paint(cell, mean, total)
            return
        levels = waiting.levels if waiting else np.empty(mean.size, np.int16)
        step = np.float32(max(largest, 1e-20) / LEVELS)
        to_levels(mean.ravel(), np.float32(1) / step, levels)
        self._waiting[cell] = _Waiting(levels, step, total, missing - 1)

    def _place(self, axis: int, span: Span, number: int, is_mirrored: bool) -> tuple[int, ...]:
        start, length = self.starts[axis][number], self._part.window.size[axis]
        first, stop = max(span.voxels.start, start), min(span.voxels.stop, start + length)
        in_output = (length - 1 - (first - start), -1) if is_mirrored else (first - start, 1)
        return first - span.voxels.start, stop - first, first - start, *in_output


def _unlisted(shortlists: np.ndarray, places: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The logits of the part that lies in a cell, no longer mirrored, and its places."""
    part = shortlists[tuple(slice(first, None, step) for *_, first, step in places)][*map(slice, places[:, 1])]
    logits = np.empty((*part.shape[:3], classes), np.float32)
    unlist(np.array(part, order="C"), logits)
    logits.flags.writeable = False
    return logits, np.hstack([places[:, :3], [(0, 1)] * 3])
