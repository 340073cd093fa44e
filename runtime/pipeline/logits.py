"""A grid's logits, gathered from passes over parts of it."""

import math

import numpy as np

from runtime.model.spec import ModelSpec
from runtime.pipeline.grid import Axis, Grid
from runtime.pipeline.kernels.components import ComponentFinder
from runtime.pipeline.stitch import check_finite

# Pieces this much smaller than clean-up keeps still count, since a coarse or cut view may show only a part of one.
PIECE_SHARE = 0.25
NOT_THE_ORGAN = -30


class Logits:
    """`values[class, z, y, x]`, from slabs in any order. What no slab covers holds no organ."""

    def __init__(self, grid: Grid, spec: ModelSpec) -> None:
        self.grid = grid
        self.values = np.full((len(spec.labels), *grid.shape), NOT_THE_ORGAN, np.float32)
        self.occupied: set[int] = set()
        self._spec = spec

    def add(self, part: Grid, kept: range, logits: np.ndarray) -> None:
        """Take a slab of a grid whose planes lie within these."""
        found = check_finite(logits, np.float32(self._spec.logit_threshold))
        self.occupied.update(z for z, rows in zip(kept, found, strict=False) if rows.any())
        self.values[:, *self.place_of(part, kept)] = logits[:, : len(kept)]

    def place_of(self, part: Grid, kept: range) -> tuple[slice, ...]:
        return slice(kept.start, kept.stop, kept.step), span_in(self.grid.y, part.y), span_in(self.grid.x, part.x)

    def over(self, threshold: float) -> np.ndarray:
        return np.asarray((self.values > threshold).any(axis=0))

    def pieces_over(self, threshold: float) -> np.ndarray:
        """The voxels of those that are large enough to matter."""
        finder = ComponentFinder((voxels := self.over(threshold)).view(np.uint8))
        voxel_ml = math.prod(axis.mm for axis in self.grid) / 1000
        finder.erase(finder.finish().size * voxel_ml < PIECE_SHARE * self._spec.clean_up.min_ml)
        return voxels


def span_in(whole: Axis, part: Axis) -> slice:
    start = round((part.offset - whole.offset) / whole.step)
    return slice(start, start + part.size)
