"""Leaving the air around the patient out of a CT model's planes."""

import math
from dataclasses import replace

import numpy as np

from runtime.model.spec import ModelSpec
from runtime.pipeline.grid import Axis, Grid
from runtime.scan import Scan

# Model voxels of air that stay, so that the network still sees the skin as an edge.
MARGIN = 8


def crop_to_patient(grid: Grid, scan: Scan, spec: ModelSpec) -> Grid:
    """Drop the outer rows and columns in which no voxel of any slice rises above the model's window's floor."""
    if spec.modality != "CT" or spec.normalisation.method != "window":
        return grid
    brightest = grid.oriented(scan.voxels.max(axis=grid.z.stored, keepdims=True))[0]
    seen = ~(brightest <= spec.normalisation.low)  # A NaN hides the rest of its column, so it counts.
    if not seen.any():
        return grid
    multiple = spec.slabs.plane_multiple
    y, x = (
        cut_to(axis, np.flatnonzero(lines)[[0, -1]] + (-1, 1), margin=MARGIN, multiple=multiple)
        for axis, lines in ((grid.y, seen.any(axis=1)), (grid.x, seen.any(axis=0)))
    )
    return Grid(grid.z, y, x)


def cut_to(axis: Axis, ends: np.ndarray, *, margin: int, multiple: int) -> Axis:
    """Around two places along the oriented scan. In whole multiples, so each voxel keeps its place in the pools."""
    first, last = (ends - axis.offset) / axis.step
    start = max(0, math.floor((first - margin) / multiple) * multiple)
    stop = min(axis.size, math.ceil((last + margin) / multiple) * multiple)
    return replace(axis, size=stop - start, offset=axis.offset + start * axis.step)
