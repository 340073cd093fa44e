"""Boxes that reach beyond their volume."""

import math
from collections.abc import Sequence

import numpy as np

from runtime.errors import ScanError
from runtime.pipeline.patches.volumes import Box, Volume
from runtime.scan import MAX_VOXELS


def grown(box: Box, *, least: Sequence[int] = (1, 1, 1), multiple: Sequence[int]) -> Box:
    """On both sides, with an odd voxel going to the far one."""
    parts = []
    for part, smallest, unit in zip(box, least, multiple, strict=True):
        size = part.stop - part.start
        wanted = math.ceil(max(size, smallest) / unit) * unit
        start = part.start - (wanted - size) // 2
        parts.append(slice(start, start + wanted))
    return tuple(parts)


class Padded(Volume):
    """A `box` of the source, which is 0 wherever the source ends."""

    def __init__(self, source: Volume, box: Box) -> None:
        self._source, self._corner = source, [part.start for part in box]
        self.shape = tuple(part.stop - part.start for part in box)
        if math.prod(self.shape) > MAX_VOXELS:
            raise ScanError(f"with this model's padding the scan has over {MAX_VOXELS:,} voxels")

    def read(self, box: Box) -> np.ndarray:
        starts = np.add([part.start for part in box], self._corner)
        stops = np.add([part.stop for part in box], self._corner)
        low, high = starts.clip(min=0), np.minimum(stops, self._source.shape)
        values = np.zeros(stops - starts, np.float32)
        if (low < high).all():
            inside = self._source.read(tuple(map(slice, low.tolist(), high.tolist())))
            values[tuple(map(slice, low - starts, high - starts))] = inside
        return values
