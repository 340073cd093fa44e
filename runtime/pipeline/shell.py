"""The layer around a mask in which the network is unsure. One that is out of its depth is unsure over a thick one."""

import math

import numpy as np

from runtime.pipeline.grid import Axis, Grid

UNSURE, CROSSINGS_IN_X, CROSSINGS_IN_Y = range(3)
# The logit of a probability of 0.9.
SURE = np.float32(math.log(9))
# Model voxels around the mask's box that still count. A pad or an arm further off says nothing about the organ.
MARGIN = 4
# Few enough to stay in the cache, and to count in a byte.
SLICES_AT_ONCE = 16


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


def count_shell(best: np.ndarray, threshold: np.float32, counts: np.ndarray) -> None:
    """Add to `counts[:, y, x]`, for each slice of the best class's logits: is it unsure there, and is the outline?"""
    for start in range(0, len(best), SLICES_AT_ONCE):
        seen = (block := best[start : start + SLICES_AT_ONCE]).max(axis=0) > min(threshold, -SURE)
        if not seen.any():
            continue
        ends = (np.flatnonzero(seen.any(axis=across))[[0, -1]] for across in (1, 0))
        box = [slice(max(first - 1, 0), last + 2) for first, last in ends]
        part, (unsure, across, down) = block[:, *box], counts[:, *box]
        inside = part > threshold
        unsure += _slices_with(np.abs(part) < SURE)
        across[:, :-1] += _slices_with(inside[:, :, 1:] != inside[:, :, :-1])
        down[1:] += _slices_with(inside[:, 1:] != inside[:, :-1])


def _slices_with(marked: np.ndarray) -> np.ndarray:
    return marked.view(np.uint8).sum(axis=0, dtype=np.uint8)


def _span(axis: Axis, box: tuple[slice, ...]) -> slice:
    start, stop = box[axis.stored].start, box[axis.stored].stop
    if axis.flipped:
        start, stop = axis.scan_size - stop, axis.scan_size - start
    low, high = ((index - axis.offset) / axis.step for index in (start, stop))
    return slice(max(0, math.floor(low) - MARGIN), math.ceil(high) + MARGIN)
