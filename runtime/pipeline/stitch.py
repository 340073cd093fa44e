"""Bring slabs of logits back to the scan's grid as they arrive."""

import numpy as np

from runtime.backends.base import NOT_FINITE
from runtime.errors import BackendError
from runtime.model.spec import ModelSpec
from runtime.pipeline.grid import Axis, Grid, Taps
from runtime.pipeline.kernels.components import ComponentFinder
from runtime.pipeline.kernels.paint import Surveyed, paint, paint_unscaled, readers_of
from runtime.pipeline.kernels.resample import resample
from runtime.pipeline.shell import Shell


class Stitcher:
    """Writes `mask`, and `probabilities[label - 1]` if given, for the `slices` along the scan's first axis.

    On the way it adds to the `shell`, and feeds `components` where it can, so that little is left for the end.
    """

    def __init__(
        self,
        grid: Grid,
        spec: ModelSpec,
        mask: np.ndarray,
        *,
        slices: range,
        probabilities: np.ndarray | None = None,
        shell: Shell | None = None,
    ) -> None:
        self._grid, self._threshold = grid, np.float32(spec.logit_threshold)
        part = slice(slices.start, slices.stop)
        self._mask = mask[part]
        self._probabilities = [] if probabilities is None else [grid.oriented(p[part]) for p in probabilities]
        self._taps = [_taps_to(axis, slices) for axis in grid]
        self._readers = readers_of(self._taps[2].cell, grid.x.size)
        is_axial = [axis.stored for axis in grid] == [0, 1, 2]
        copies = all(taps.cell.shape[1] == 1 and (np.diff(taps.cell[:, 0]) == 1).all() for taps in self._taps)
        self._is_unscaled = is_axial and copies and len(spec.labels) == 1
        self._is_judged = spec.limits is not None
        self._previous: np.ndarray | None = None
        self._final_slices = 0
        self.occupied: set[int] = set()  # The model's slices in which a logit passed the threshold.
        self.shell = shell or Shell()
        self.components = ComponentFinder(
            self._mask, backwards=grid.z.stored == 0 and grid.z.flipped, drop_specks=spec.clean_up.min_voxels > 1
        )

    @property
    def wanted(self) -> range:
        """The slices of the model's grid that are needed."""
        index = self._taps[0].cell
        return range(int(index[0, 0]), int(index[-1, -1]) + 1)

    def add(self, kept: range, logits: np.ndarray) -> None:
        """Take logits [classes, z, y, x] whose first slices are `kept`. Slabs come in rising order."""
        if self._is_judged:
            self.shell.add(self._grid, logits[:, : len(kept)], self._threshold)
        held, logits = self._with_previous_slice(kept, logits)
        slab = self._survey(logits, held)
        index, weight = self._taps[0]
        # The scan's slices whose last contribution has now arrived.
        done = np.flatnonzero(np.isin(index[:, -1], kept, kind="table"))
        if not done.size:
            return
        taps = (Taps((index[done] - held.start) // kept.step, weight[done]), *self._taps[1:])
        targets = slice(done[0], done[-1] + 1, kept.step)
        if self._is_unscaled:
            self._paint_unscaled(slab, sources=taps[0].cell[:, 0], targets=done)
        else:
            paint(slab, taps, self._readers, self._grid.oriented(self._mask)[targets])
        if self._probabilities:
            _write_probabilities(logits, taps, [volume[targets] for volume in self._probabilities])
        if self._grid.z.stored == 0 and kept.step == 1 and done[0] == self._final_slices:
            self._final_slices += len(done)
            self.components.advance(self._final_slices)

    def _with_previous_slice(self, kept: range, logits: np.ndarray) -> tuple[range, np.ndarray]:
        """Scan slices that lie between two slabs need the last slice of the one before."""
        if self._taps[0].cell.shape[1] == 1:
            return kept, logits
        previous, self._previous = self._previous, logits[:, len(kept) - 1, None].copy()
        if previous is None:
            return kept, logits
        return range(kept.start - 1, kept.stop), np.concatenate([previous, logits], axis=1)

    def _survey(self, logits: np.ndarray, held: range) -> Surveyed:
        found = check_finite(logits, self._threshold)
        self.occupied.update(z for z, rows in zip(held, found, strict=False) if rows.any())
        return Surveyed(logits, found, self._threshold)

    def _paint_unscaled(self, slab: Surveyed, *, sources: np.ndarray, targets: np.ndarray) -> None:
        z, y, x = self._grid
        planes = np.column_stack([sources, len(self._mask) - 1 - targets if z.flipped else targets])
        rows = self._taps[1].cell[:: -1 if y.flipped else 1, 0].copy()
        paint_unscaled(slab, planes, rows, int(self._taps[2].cell[0, 0]), x.flipped, self._mask)


def check_finite(logits: np.ndarray, threshold: np.float32) -> np.ndarray:
    """Returns, for each z and y, whether a class passes the threshold in that row."""
    best = logits.max(axis=(0, 3))
    if not (np.isfinite(best).all() and np.isfinite(logits.min())):
        raise BackendError(NOT_FINITE)
    return best > threshold


def _taps_to(axis: Axis, slices: range) -> Taps:
    """For each voxel of the oriented scan along this axis, or just for the `slices` if they lie along it."""
    taps = axis.to_scan()
    if axis.stored:
        return taps
    start = axis.scan_size - slices.stop if axis.flipped else slices.start
    return Taps(*(table[start : start + len(slices)] for table in taps))


def _write_probabilities(logits: np.ndarray, taps: tuple[Taps, ...], volumes: list[np.ndarray]) -> None:
    """A softmax in which the background's logit is zero: for one class, the sigmoid."""
    values = np.empty((len(volumes), *volumes[0].shape), np.float32)
    for source, target in zip(logits, values, strict=True):
        resample(source, taps, target)
    largest = values.max(axis=0, initial=0)
    np.exp(values - largest, out=values)
    values /= values.sum(axis=0) + np.exp(-largest)
    for volume, value in zip(volumes, values, strict=True):
        volume[...] = value
