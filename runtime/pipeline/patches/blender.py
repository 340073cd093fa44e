"""Average what the networks return for overlapping patches, and hand on each cell once it is complete."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np

from runtime.backends import shortlist
from runtime.backends.base import NOT_FINITE
from runtime.errors import BackendError
from runtime.model.patches import Part
from runtime.pipeline.kernels.blend import blend, from_levels, peak, to_levels, unlist
from runtime.pipeline.patches.layout import Cell, Layout, Patch, patch_weights
from runtime.pipeline.patches.prepare import Prepared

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
    """`paint` is called from the `workers`, for separate cells."""

    def __init__(self, part: Part, prepared: Prepared, paint: Paint, workers: Executor) -> None:
        self._part, self._paint, self._workers = part, paint, workers
        size = part.window.size
        rows = max(16, CELL_VALUES // (size[2] * max(part.outputs, len(part.values))))
        depth = min(size[0], math.isqrt(rows))
        self.layout = Layout(part, prepared, (depth, rows // depth, size[2]))
        self._weights = patch_weights(part.window)
        self._waiting: dict[Cell, _Waiting] = {}

    def add(self, patch: Patch, mirrored: Sequence[int], output: np.ndarray) -> None:
        """`output` is [z, y, x, channel], for the patch flipped along the `mirrored` axes. It may be a shortlist."""
        if not shortlist.can_shortlist(self._part) or output.shape != (*self._part.window.size, shortlist.CHANNELS):
            check_shape(self._part, output.shape)
        source = output.view()
        source.flags.writeable = False  # One compiled version serves every backend's buffers.
        cells = self.layout.cells_under(patch)
        # Every worker must be done with the lane's buffer before a failure is passed on.
        tasks = [self._workers.submit(partial(self._add_to, cell, patch, mirrored, source)) for cell in cells]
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
            missing = self.layout.runs_over(cell)
        places = self._places(cell, patch, mirrored)
        if output.shape[3] < channels:
            output, places = _unlisted(output, places, channels)
        blend(output, self._weights, places, mean, total)
        largest = float(peak(mean.ravel()))
        if not math.isfinite(largest):
            raise BackendError(NOT_FINITE)
        if missing == 1:
            self._paint(cell, mean, total)
            return
        levels = waiting.levels if waiting else np.empty(mean.size, np.int16)
        step = np.float32(max(largest, 1e-20) / LEVELS)
        to_levels(mean.ravel(), np.float32(1) / step, levels)
        self._waiting[cell] = _Waiting(levels, step, total, missing - 1)

    def _places(self, cell: Cell, patch: Patch, mirrored: Sequence[int]) -> np.ndarray:
        """As `blend` takes them."""
        rows = []
        for axis, (held, read) in enumerate(zip(*self.layout.overlap(cell, patch), strict=True)):
            in_output = (self._part.window.size[axis] - 1 - read.start, -1) if axis in mirrored else (read.start, 1)
            rows.append((held.start, held.stop - held.start, read.start, *in_output))
        return np.array(rows, np.int64)


def check_shape(part: Part, shape: Sequence[int]) -> None:
    if tuple(shape) != (expected := (*part.window.size, part.outputs)):
        raise BackendError(f"the network returned an output of shape {tuple(shape)}, not {expected}")


def _unlisted(shortlists: np.ndarray, places: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The logits of the part that lies in a cell, no longer mirrored, and its places."""
    part = shortlists[tuple(slice(first, None, step) for *_, first, step in places)][*map(slice, places[:, 1])]
    logits = np.empty((*part.shape[:3], classes), np.float32)
    unlist(np.array(part, order="C"), logits)
    logits.flags.writeable = False
    return logits, np.hstack([places[:, :3], [(0, 1)] * 3])
