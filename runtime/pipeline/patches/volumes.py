"""Volumes whose voxels are computed on request, a box at a time, so that no step holds a whole scan as floats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import product

import numpy as np

from runtime.pipeline.grid import Taps
from runtime.pipeline.kernels.resample import resample

Box = tuple[slice, ...]
CHUNK_VOXELS = 2**20
BLOCK = (64, 64, 128)
# With more taps than this on an axis, three passes are quicker than one.
MOST_TAPS_AT_ONCE = 2


class Volume(ABC):
    shape: tuple[int, ...]

    @abstractmethod
    def read(self, box: Box) -> np.ndarray:
        """A new float32 array, in any memory order."""

    def start_reading(self, box: Box, workers: Executor) -> Callable[[], np.ndarray]:
        """Returns a function that waits for the box's voxels.

        A block's temporary arrays are small enough to reuse memory, and not fault in new pages.
        """
        values = np.empty([part.stop - part.start for part in box], np.float32)

        def fill(corner: tuple[int, ...]) -> None:
            block = values[tuple(map(slice, corner, np.add(corner, BLOCK)))]
            first = np.add(corner, [part.start for part in box])
            block[...] = self.read(tuple(map(slice, first, first + block.shape)))

        filling = workers.map(fill, product(*map(range, (0, 0, 0), values.shape, BLOCK)))

        def finish() -> np.ndarray:
            list(filling)
            return values

        return finish

    def sample(self, taps: Sequence[Taps]) -> np.ndarray:
        """Weighted sums of its voxels, with one `Taps` for each axis."""
        box = tuple(slice(int(cell.min()), int(cell.max()) + 1) for cell, _ in taps)
        shifted = [Taps(cell - part.start, weight) for (cell, weight), part in zip(taps, box, strict=True)]
        return _summed(np.ascontiguousarray(self.read(box)), shifted)

    def chunks(self) -> Iterator[Box]:
        """Boxes that cover it, each a run of whole slices."""
        depth, height, width = self.shape
        step = math.ceil(CHUNK_VOXELS / (height * width))
        for start in range(0, depth, step):
            yield slice(start, min(start + step, depth)), slice(0, height), slice(0, width)


class Stored(Volume):
    """A C-contiguous array of any number type."""

    def __init__(self, voxels: np.ndarray) -> None:
        self._voxels, self.shape = voxels, voxels.shape

    @classmethod
    def of(cls, volume: Volume) -> "Stored":
        """In int16 for as long as that is exact, as it is for a CT that was resampled to whole numbers."""
        voxels = np.empty(volume.shape, np.int16)
        for box in volume.chunks():
            values = volume.read(box)
            with np.errstate(invalid="ignore"):
                voxels[box] = values
            if voxels.dtype == np.int16 and not np.array_equal(voxels[box], values):
                voxels = voxels.astype(np.float32)
                voxels[box] = values
        return cls(voxels)

    def read(self, box: Box) -> np.ndarray:
        return self._voxels[box].astype(np.float32)

    def sample(self, taps: Sequence[Taps]) -> np.ndarray:
        return super().sample(taps) if _needs_passes(taps) else _summed(self._voxels, taps)


class Rearranged(Volume):
    """Its axis `i` takes the `indices[i]`, which may run backwards, of the other volume's axis `order[i]`."""

    def __init__(self, source: Volume, order: Sequence[int], indices: Sequence[range]) -> None:
        self._source, self._order, self._indices = source, order, indices
        self._inverse = np.argsort(order).tolist()
        self.shape = tuple(map(len, indices))

    def read(self, box: Box) -> np.ndarray:
        runs = [self._indices[axis][box[axis]] for axis in self._inverse]
        block = self._source.read(tuple(slice(min(run[0], run[-1]), max(run[0], run[-1]) + 1) for run in runs))
        return block[tuple(slice(None, None, run.step) for run in runs)].transpose(self._order)

    def sample(self, taps: Sequence[Taps]) -> np.ndarray:
        moved = [
            Taps(run.start + run.step * tap.cell, tap.weight) for run, tap in zip(self._indices, taps, strict=True)
        ]
        return self._source.sample([moved[axis] for axis in self._inverse]).transpose(self._order)


def _needs_passes(taps: Sequence[Taps]) -> bool:
    return any(cell.shape[1] > MOST_TAPS_AT_ONCE for cell, _ in taps)


def _summed(voxels: np.ndarray, taps: Sequence[Taps]) -> np.ndarray:
    if not _needs_passes(taps):
        return _one_pass(voxels, taps)
    for axis, along in enumerate(taps):
        voxels = _one_pass(voxels, [along if other == axis else _copy(size) for other, size in enumerate(voxels.shape)])
    return voxels


def _one_pass(voxels: np.ndarray, taps: Sequence[Taps]) -> np.ndarray:
    out = np.empty([len(cell) for cell, _ in taps], np.float32)
    resample(voxels, taps, out)
    return out


def _copy(size: int) -> Taps:
    return Taps(np.arange(size, dtype=np.int64)[:, None], np.ones((size, 1), np.float32))
