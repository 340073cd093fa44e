"""The model's grid: a scan's own axes, turned to the nearest of (S, P, L) and resampled.

An oblique scan is not rotated, so going there and back is separable and moves nothing.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime.errors import ScanError
from runtime.model.spec import ModelSpec
from runtime.scan import MAX_EXTENT_MM, MAX_VOXELS, Scan
from runtime.scan.axes import nearest_axes, reorient

# Spacings this close count as equal, so that a header's rounding causes no blur.
SPACING_TOLERANCE = 1e-3
# A few coarse voxels must not become hours of work: past this many, a grid has at most so many for each of the scan's.
FREE_VOXELS, MAX_REFINEMENT = 2**25, 500


class Taps(NamedTuple):
    """Output `i` is the sum over `t` of `weight[i, t] * source[cell[i, t]]`."""

    cell: np.ndarray
    weight: np.ndarray


def area_taps(centres: np.ndarray, width: float, size: int) -> Taps:
    """Average `width` source cells around each centre, repeating the edges. Width 1 interpolates linearly."""
    low = centres[:, None] + (1 - width) / 2
    count = math.ceil(np.max(low % 1, initial=0) + width - 1e-6)
    cells = np.floor(low) + np.arange(count)
    overlap = (np.minimum(cells + 1, low + width) - np.maximum(cells, low)).clip(min=0)
    weight = overlap / overlap.sum(axis=1, keepdims=True)
    return Taps(cells.clip(0, size - 1).astype(np.int64), weight.astype(np.float32))


@dataclass(frozen=True)
class Axis:
    """One model axis. Its voxel `i` lies at `offset + i * step` along the oriented scan."""

    stored: int
    flipped: bool
    scan_size: int
    size: int
    step: float
    offset: float
    mm: float

    def from_scan(self, indices: range | np.ndarray) -> Taps:
        """Taps into the scan as it is stored, for these model voxels."""
        index, weight = area_taps(self.offset + np.asarray(indices) * self.step, max(self.step, 1), self.scan_size)
        return Taps(self.scan_size - 1 - index if self.flipped else index, weight)

    def to_scan(self) -> Taps:
        """Taps into the model's grid, for each voxel of the oriented scan."""
        return area_taps((np.arange(self.scan_size) - self.offset) / self.step, 1, self.size)


class Grid(NamedTuple):
    z: Axis
    y: Axis
    x: Axis

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.z.size, self.y.size, self.x.size

    def oriented(self, volume: np.ndarray) -> np.ndarray:
        """A view of a volume stored like the scan, with its axes towards (S, P, L)."""
        return reorient(volume, [(axis.stored, axis.flipped) for axis in self])


def fit_grid(scan: Scan, spec: ModelSpec) -> Grid:
    """Centre the model's grid on the scan, and pad its planes to a size that the network takes."""
    axes = []
    for world, (stored, flipped) in enumerate(nearest_axes(scan.affine)):
        count, mm = scan.voxels.shape[stored], scan.spacing[2 - stored]
        if count * mm > MAX_EXTENT_MM:
            raise ScanError(f"the scan is {count * mm / 1000:.1f} m long, so its spacing or units are wrong")
        step = count / spec.plane_size if world and spec.plane_size else (spec.spacing[2 - world] or mm) / mm
        if abs(step - 1) < SPACING_TOLERANCE:
            step = 1.0
        size = max(1, math.ceil(count / step - 0.01))
        padding = -size % spec.slabs.plane_multiple if world else 0
        offset = (count - 1 - step * (size - 1)) / 2 - step * (padding // 2)
        if step > 2 * count + 64:
            raise ScanError(f"the scan is {count * mm:.2g} mm long, so its spacing or units are wrong")
        axes.append(Axis(stored, flipped, count, size + padding, step, offset, mm * step))
    grid = Grid(*axes)
    if math.prod(grid.shape) > MAX_VOXELS:
        raise ScanError(f"at this model's spacing the scan has over {MAX_VOXELS:,} voxels")
    if math.prod(grid.shape) > max(FREE_VOXELS, MAX_REFINEMENT * scan.voxels.size):
        size = " x ".join(f"{mm:.3g}" for mm in scan.spacing)
        raise ScanError(f"the scan's voxels of {size} mm are far too coarse for this model: check their units")
    return grid
