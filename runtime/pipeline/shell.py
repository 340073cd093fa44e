"""The layer around a mask in which the network is unsure. One that is out of its depth is unsure over a thick one."""

import math

import numpy as np

from runtime.pipeline.grid import Axis, Grid
from runtime.pipeline.kernels.survey import CROSSINGS_IN_X, CROSSINGS_IN_Y, UNSURE, count_shell

# Model voxels around the mask's box that still count. A pad or an arm further off says nothing about the organ.
MARGIN = 4


class Shell:
    """Measured within the model's slices, so that it means the same for a whole scan, a range and a stream."""

    def __init__(self) -> None:
        self._counts: np.ndarray | None = None

    def add(self, grid: Grid, logits: np.ndarray, threshold: np.float32) -> None:
        """Take logits [classes, z, y, x] on the same planes as before."""
        if self._counts is None:
            self._grid, self._counts = grid, np.zeros((3, *grid.shape[1:]), np.int32)
        count_shell(logits[0] if len(logits) == 1 else logits.max(axis=0), threshold, self._counts)

    def thickness_around(self, box: tuple[slice, ...] | None) -> float | None:
        """The area with a probability of 0.1 to 0.9 over the outline's length in mm, near this box of the scan."""
        if self._counts is None or box is None:
            return None
        _, y, x = self._grid
        totals = self._counts[:, _span(y, box), _span(x, box)].sum(axis=(1, 2)).tolist()
        outline_mm = totals[CROSSINGS_IN_X] * y.mm + totals[CROSSINGS_IN_Y] * x.mm
        return totals[UNSURE] * y.mm * x.mm / outline_mm if outline_mm else None


def _span(axis: Axis, box: tuple[slice, ...]) -> slice:
    start, stop = box[axis.stored].start, box[axis.stored].stop
    if axis.flipped:
        start, stop = axis.scan_size - stop, axis.scan_size - start
    low, high = ((index - axis.offset) / axis.step for index in (start, stop))
    return slice(max(0, math.floor(low) - MARGIN), math.ceil(high) + MARGIN)
