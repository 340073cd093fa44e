"""Running a model on less than its whole grid: only around the organ, or on thin slices averaged to thicker ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from runtime.model.spec import ModelSpec
from runtime.pipeline.crop import cut_to
from runtime.pipeline.grid import Axis, Grid
from runtime.pipeline.logits import NOT_THE_ORGAN, Logits, span_in
from runtime.pipeline.shell import SURE
from runtime.pipeline.slabs import Add, Slab, plan_gaps, plan_probes, plan_slabs

COARSER = 2
# Model voxels around what the first pass found, and how near to that border the mask may then come.
CONTEXT, CLEARANCE = 12, 3
# On a smaller plane a coarse pass costs more than it saves.
MIN_PLANE_TO_LOCATE = 160**2
LOCATING_SHARE_OF_WORK, RETRYING_FROM, RETRYING_TO = 0.45, 0.9, 0.95


class Run(Protocol):
    """Runs these slabs of a grid, while its progress goes from one share of the job to another.

    A `rough` run may cut wide planes into tiles that do not quite match, to save memory.
    """

    def __call__(
        self, grid: Grid, slabs: Sequence[Slab], add: Add, shares: tuple[float, float], *, rough: bool = False
    ) -> None: ...


def take_shortcuts(grid: Grid, spec: ModelSpec, run: Run, *, skip_slices: bool) -> Logits | None:
    """Logits to stitch, or None if no shortcut serves and the whole grid must be run."""
    if spec.spacing[2]:
        is_wide = grid.y.size * grid.x.size >= MIN_PLANE_TO_LOCATE
        return _after_a_coarse_pass(grid, spec, run) if spec.shortcuts.locate and is_wide else None
    if (count := math.floor((spec.shortcuts.thinnest_mm or 0) / grid.z.mm)) > 1:
        grid = grid._replace(z=_coarsened(grid.z, count))
    has_gaps = skip_slices and spec.slabs.any_depth and spec.slabs.stride(grid.z.mm) > 1
    if has_gaps and (count > 1 or spec.shortcuts.locate):
        return _between_probes(grid, spec, run)
    return _run_whole(grid, spec, run, until=1) if count > 1 else None


def _between_probes(grid: Grid, spec: ModelSpec, run: Run) -> Logits:
    """Every stride-th slice runs whole, and shows where those between them need to."""
    logits, wanted, stride = Logits(grid, spec), range(grid.z.size), spec.slabs.stride(grid.z.mm)
    run(grid, list(plan_probes(spec.slabs, wanted, stride)), partial(logits.add, grid), (0, LOCATING_SHARE_OF_WORK))
    gaps = list(plan_gaps(spec.slabs, wanted, stride, logits.occupied))
    found = logits.over(spec.logit_threshold) if spec.shortcuts.locate else None
    part = grid if found is None or not found.any() else _around(found, grid, grid, spec)
    _run_parts(logits, grid, dict.fromkeys(gaps, part), spec, run)
    return logits


def _after_a_coarse_pass(grid: Grid, spec: ModelSpec, run: Run) -> Logits | None:
    """Whatever the coarse pass misses, or the cut would split, is left to the whole grid."""
    multiple = spec.slabs.plane_multiple
    coarse = Grid(_coarsened(grid.z, COARSER), *(_coarsened(axis, COARSER, multiple) for axis in grid[1:]))
    least = min(spec.logit_threshold, -float(SURE))
    possible = _run_whole(coarse, spec, run, until=LOCATING_SHARE_OF_WORK, rough=True).pieces_over(least)
    if not possible.any():
        return None
    around_all, parts = _around(possible, coarse, grid, spec), {}
    if around_all.y.size * around_all.x.size > 0.7 * grid.y.size * grid.x.size:
        return None
    for slab in _slabs_of(grid, spec):
        seen = possible[max(slab.read.start, 0) // COARSER : slab.read.stop // COARSER + 1]
        parts[slab] = _around(seen, coarse, grid, spec) if seen.any() else around_all
    logits = Logits(around_all, spec)
    if not _run_parts(logits, grid, parts, spec, run):
        return None
    for axis, edge in _cut_sides(around_all, grid):  # Beyond a grid its edge repeats.
        logits.values.swapaxes(0, axis + 1)[edge] = NOT_THE_ORGAN
    return logits


def _run_whole(grid: Grid, spec: ModelSpec, run: Run, *, until: float, rough: bool = False) -> Logits:
    logits = Logits(grid, spec)
    run(grid, _slabs_of(grid, spec), partial(logits.add, grid), (0, until), rough=rough)
    return logits


def _slabs_of(grid: Grid, spec: ModelSpec) -> list[Slab]:
    return list(plan_slabs(spec.slabs, range(grid.z.size), spec.slabs.stride(grid.z.mm)))


def _run_parts(logits: Logits, whole: Grid, parts: dict[Slab, Grid], spec: ModelSpec, run: Run) -> bool:
    """Run each slab on its part of the planes, and again on all that `logits` holds if the mask nears a cut.

    Returns whether it then stays clear of all cuts.
    """
    start, waiting = LOCATING_SHARE_OF_WORK, list(parts)
    for end in (RETRYING_FROM, RETRYING_TO):
        step = (end - start) / max(len(waiting), 1)
        for part in dict.fromkeys(parts[slab] for slab in waiting):
            slabs = [slab for slab in waiting if parts[slab] == part]
            stop = min(start + step * len(slabs), end)
            run(part, slabs, partial(logits.add, part), (start, stop))
            start = stop
        mask = logits.pieces_over(spec.logit_threshold)
        waiting = [
            slab for slab, part in parts.items() if _nears_a_cut(mask[logits.place_of(part, slab.kept)], part, whole)
        ]
        if not waiting or any(parts[slab] == logits.grid for slab in waiting):
            break
        parts |= dict.fromkeys(waiting, logits.grid)
    return not waiting


def _nears_a_cut(mask: np.ndarray, part: Grid, whole: Grid) -> bool:
    borders = {0: slice(CLEARANCE), -1: slice(-CLEARANCE, None)}
    return any(mask.swapaxes(0, axis)[borders[edge]].any() for axis, edge in _cut_sides(part, whole))


def _cut_sides(part: Grid, whole: Grid) -> Iterator[tuple[int, int]]:
    """Each axis along which the part ends before the whole does, with 0 for its first voxel or -1 for its last."""
    for axis in (1, 2):
        span = span_in(whole[axis], part[axis])
        yield from [(axis, 0)] * (span.start > 0) + [(axis, -1)] * (span.stop < whole[axis].size)


def _around(found: np.ndarray, found_on: Grid, grid: Grid, spec: ModelSpec) -> Grid:
    plane = np.asarray(found.any(axis=0))
    y, x = (
        cut_to(
            grid[axis],
            found_on[axis].offset + found_on[axis].step * np.flatnonzero(plane.any(axis=2 - axis))[[0, -1]],
            margin=CONTEXT,
            multiple=spec.slabs.plane_multiple,
        )
        for axis in (1, 2)
    )
    return Grid(grid.z, y, x)


def _coarsened(axis: Axis, factor: int, multiple: int = 1) -> Axis:
    size = math.ceil(axis.size / factor / multiple) * multiple
    offset = axis.offset + axis.step * (factor - 1) / 2
    return replace(axis, size=size, step=axis.step * factor, offset=offset, mm=axis.mm * factor)
