"""Running a model on less than its whole grid: only around the organ, or on thin slices averaged to thicker ones."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from runtime.model.spec import ModelSpec
from runtime.pipeline.crop import cut_to
from runtime.pipeline.grid import Axis, Grid
from runtime.pipeline.kernels.components import ComponentFinder, Components
from runtime.pipeline.kernels.survey import SURE
from runtime.pipeline.stitch import check_finite

COARSER = 2
# Model voxels around what the coarse pass found, and how near to that border the mask may then come.
CONTEXT, CLEARANCE = 12, 3
# On a smaller plane a second pass costs more than it saves.
MIN_PLANE_TO_LOCATE = 160**2
# Pieces this much smaller than clean-up keeps still count, since a coarse or cut view may show only a part of one.
PIECE_SHARE = 0.25
LOCATING_SHARE_OF_WORK = 0.4
NOT_THE_ORGAN = -30


class Logits:
    """A whole grid's `values[class, z, y, x]`, from slabs in any order. Slices that are skipped hold no organ."""

    def __init__(self, grid: Grid, spec: ModelSpec) -> None:
        self.grid, self.wanted = grid, range(grid.z.size)
        self.values = np.full((len(spec.labels), *grid.shape), NOT_THE_ORGAN, np.float32)
        self.occupied: set[int] = set()
        self._spec = spec

    def add(self, kept: range, logits: np.ndarray) -> None:
        found = check_finite(logits, np.float32(self._spec.logit_threshold))
        self.occupied.update(z for z, rows in zip(kept, found, strict=False) if rows.any())
        self.values[:, kept.start : kept.stop : kept.step] = logits[:, : len(kept)]

    def pieces(self, threshold: float) -> Components:
        """Those over the threshold that are large enough to matter."""
        found = ComponentFinder(np.asarray((self.values > threshold).any(axis=0)).view(np.uint8)).finish()
        voxel_ml = math.prod(axis.mm for axis in self.grid) / 1000
        matters = found.size * voxel_ml >= PIECE_SHARE * self._spec.clean_up.min_ml
        return Components(*(field[matters] for field in found))


# Runs the network on a grid, reporting its progress from one share of the job to another.
Run = Callable[[Grid, float, float], Logits]


def take_shortcuts(grid: Grid, spec: ModelSpec, run: Run) -> Logits | None:
    """Logits to stitch, or None if no shortcut serves and the whole grid must be run."""
    if spec.shortcuts.locate and grid.y.size * grid.x.size >= MIN_PLANE_TO_LOCATE:
        return _around_the_organ(grid, spec, run)
    if not spec.spacing[2] and (count := math.floor((spec.shortcuts.thinnest_mm or 0) / grid.z.mm)) > 1:
        return run(grid._replace(z=_coarsened(grid.z, count)), 0, 1)
    return None


def _around_the_organ(grid: Grid, spec: ModelSpec, run: Run) -> Logits | None:
    """Whatever the coarse pass misses, or the cut would split, is left to the whole grid."""
    multiple = spec.slabs.plane_multiple
    coarse = Grid(_coarsened(grid.z, COARSER), *(_coarsened(axis, COARSER, multiple) for axis in grid[1:]))
    possible = run(coarse, 0, LOCATING_SHARE_OF_WORK).pieces(min(spec.logit_threshold, -float(SURE)))
    if not possible.size.size:
        return None
    y, x = (
        cut_to(grid[n], coarse[n].offset + coarse[n].step * ends, margin=CONTEXT, multiple=multiple)
        for n, ends in ((n, np.array([possible.low[:, n].min(), possible.high[:, n].max()])) for n in (1, 2))
    )
    if y.size * x.size > 0.7 * grid.y.size * grid.x.size:
        return None
    logits = run(Grid(grid.z, y, x), LOCATING_SHARE_OF_WORK, 1)
    found = logits.pieces(spec.logit_threshold)
    for n in (1, 2):
        part, whole = logits.grid[n], grid[n]
        start = round((part.offset - whole.offset) / whole.step)
        sides = ((start > 0, 0, found.low[:, n]), (start + part.size < whole.size, part.size - 1, found.high[:, n]))
        for is_cut, edge, ends in sides:
            if is_cut and (np.abs(ends - edge) < CLEARANCE).any():
                return None
            if is_cut:  # Beyond a grid its edge repeats.
                logits.values.swapaxes(0, n + 1)[edge] = NOT_THE_ORGAN
    return logits


def _coarsened(axis: Axis, factor: int, multiple: int = 1) -> Axis:
    size = math.ceil(axis.size / factor / multiple) * multiple
    offset = axis.offset + axis.step * (factor - 1) / 2
    return replace(axis, size=size, step=axis.step * factor, offset=offset, mm=axis.mm * factor)
