"""Other tools' resampling, voxel for voxel: where their grids lie, and how they interpolate."""

import math
from collections.abc import Sequence

import numpy as np

from runtime.errors import ScanError
from runtime.model.steps import Resample
from runtime.pipeline.grid import Taps
from runtime.pipeline.patches.halves import monai_positions
from runtime.pipeline.patches.volumes import Box, Volume
from runtime.scan import MAX_VOXELS

# A cubic spline's reach falls by this factor with each voxel. Beyond the last that counts, it is under 1e-5.
SPLINE_POLE, SPLINE_REACH = math.sqrt(3) - 2, 9
# MONAI leaves an axis alone whose spacing is this close to the one it wants.
SAME_MM = 1e-3
# A small box of a coarse grid can lie over most of a finely sliced scan, which is then read in halves.
MOST_SOURCE_VOXELS = 2**22


class Regridding:
    """A step applied to a grid of one `shape` and `spacing`. Positions are in voxels of the grid that is read."""

    def __init__(self, step: Resample, shape: Sequence[int], spacing: Sequence[float]) -> None:
        self.step, self._old_shape, self._old_spacing = step, tuple(shape), tuple(spacing)
        self.spacing = tuple(map(self._spacing, range(3)))
        sizes = map(self._size, shape, spacing, self.spacing)
        self.shape = tuple(wanted or size for wanted, size in zip(step.size, sizes, strict=True))
        if math.prod(self.shape) > MAX_VOXELS:
            raise ScanError(f"at this model's spacing the scan has over {MAX_VOXELS:,} voxels")
        self.thick_there = self._thick_axis(self._old_spacing, self.spacing)
        self.thick_back = self._thick_axis(self.spacing, self._old_spacing)

    @property
    def changes_nothing(self) -> bool:
        is_settled_by_shape = self.step.align != "origin" and not self.step.truncate
        return self.shape == self._old_shape and (is_settled_by_shape or self.spacing == self._old_spacing)

    def there(self, axis: int) -> np.ndarray:
        """Where the new grid's voxels lie in the old one."""
        return self._positions(self.shape[axis], self._old_shape[axis], self._ratio(axis))

    def back(self, axis: int) -> np.ndarray:
        own = self._old_spacing[axis]
        return self._positions(self._old_shape[axis], self.shape[axis], own * (1 / (own * self._ratio(axis))))

    def nearest(self, positions: np.ndarray) -> np.ndarray:
        """SciPy rounds halves up, and PyTorch to even."""
        return np.rint(positions) if self.step.align == "origin" else np.floor(positions + 0.5)

    def _ratio(self, axis: int) -> float:
        """By a reciprocal, there and back, to get the last digit that MONAI gets."""
        return self.spacing[axis] * (1 / self._old_spacing[axis])

    def _spacing(self, axis: int) -> float:
        own, wanted, size = self._old_spacing[axis], self.step.spacing[axis], self.step.size[axis]
        if size:
            return own * self._old_shape[axis] / size
        return own if not wanted or (self.step.align == "origin" and abs(wanted - own) <= SAME_MM) else wanted

    def _size(self, count: int, mm: float, wanted_mm: float) -> int:
        if self.step.align == "origin":
            return round(mm * (1 / wanted_mm) * (count - 1) + 1)
        return max(1, round(mm / wanted_mm * count))

    def _positions(self, count: int, other_count: int, ratio: float) -> np.ndarray:
        index = np.arange(count)
        if self.step.align == "extent":
            return other_count / count * (index + 0.5) - 0.5
        if self.step.align == "corners":
            return index * ((other_count - 1) / max(count - 1, 1))
        return monai_positions(count, other_count, ratio)

    def _thick_axis(self, source: Sequence[float], target: Sequence[float]) -> int | None:
        """The source's spacing decides if it is uneven enough, and otherwise the target's. Two thick axes are none."""
        for spacing in (source, target):
            if self.step.thick_ratio and max(spacing) / min(spacing) > self.step.thick_ratio:
                return spacing.index(max(spacing)) if spacing.count(max(spacing)) == 1 else None
        return None


class Resampled(Volume):
    def __init__(self, source: Volume, regridding: Regridding) -> None:
        self._source, self.shape, self._truncate = source, regridding.shape, regridding.step.truncate
        self._taps = []
        for axis, size in enumerate(source.shape):
            positions = regridding.there(axis)
            if regridding.step.method == "nearest" or axis == regridding.thick_there:
                positions = regridding.nearest(positions)
            self._taps.append(taps_at(positions, size, is_cubic=regridding.step.method == "cubic"))
        self._thick = regridding.thick_there
        self._range = _ranges(source, along=self._thick) if regridding.step.method == "cubic" else None

    def read(self, box: Box) -> np.ndarray:
        taps = [Taps(cell[part], weight[part]) for (cell, weight), part in zip(self._taps, box, strict=True)]
        spans = [int(np.ptp(cell)) + 1 for cell, _ in taps]
        longest = int(np.argmax(spans))
        if math.prod(spans) > MOST_SOURCE_VOXELS and (count := len(taps[longest].cell)) > 1:
            start = box[longest].start
            halves = slice(start, start + count // 2), slice(start + count // 2, start + count)
            return np.concatenate([self.read((*box[:longest], half, *box[longest + 1 :])) for half in halves], longest)
        values = self._source.sample(taps)
        if self._range is not None:
            ends = self._range
            if self._thick is not None:
                ends = ends.take(taps[self._thick].cell[:, 0], axis=1 + self._thick)
            np.clip(values, ends[0], ends[1], out=values)
        if self._truncate:
            # Single precision may land just short of a whole number that the exact sum would reach.
            np.trunc(values * np.float32(1 + 2**-21), out=values)
        return values


def taps_at(positions: np.ndarray, size: int, *, is_cubic: bool = False) -> Taps:
    """Interpolate linearly, or by a cubic spline through the voxels. The edge voxels repeat outwards."""
    floor = np.floor(positions)[:, None]
    if (floor[:, 0] == positions).all():
        cells, weights = floor, np.ones_like(floor)
    elif is_cubic:
        cells = floor + np.arange(1 - SPLINE_REACH, SPLINE_REACH + 1)
        weights = _cardinal_spline(positions[:, None] - cells)
        weights /= weights.sum(axis=1, keepdims=True)
    else:
        cells = floor + np.arange(2)
        weights = 1 - np.abs(positions[:, None] - cells)
    return Taps(cells.clip(0, size - 1).astype(np.int64), weights.astype(np.float32))


def _cardinal_spline(distance: np.ndarray) -> np.ndarray:
    """The cubic spline that is 1 at 0, and 0 at every other whole number: B-splines, weighted by their prefilter."""
    knots = np.floor(distance)[..., None] + np.arange(-1, 3)
    offset = np.abs(distance[..., None] - knots)
    basis = ((2 - offset).clip(min=0) ** 3 - 4 * (1 - offset).clip(min=0) ** 3) / 6
    return (math.sqrt(3) * SPLINE_POLE ** np.abs(knots) * basis).sum(axis=-1)


def _ranges(volume: Volume, along: int | None) -> np.ndarray:
    """[2, z, y, x]: the least and greatest value of the volume, or of each of its slices `along` an axis."""
    axes = tuple(axis for axis in range(3) if axis != along)
    lows, highs = [], []
    for box in volume.chunks():
        values = volume.read(box)
        lows.append(values.min(axis=axes, keepdims=True))
        highs.append(values.max(axis=axes, keepdims=True))
    if along == 0:
        return np.stack([np.concatenate(lows), np.concatenate(highs)])
    return np.stack([np.min(lows, axis=0), np.max(highs, axis=0)])
