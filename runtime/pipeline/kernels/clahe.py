"""Contrast-limited adaptive histogram equalisation (Zuiderveld 1994), then standardisation."""

import numpy as np

from runtime.support.compiled import kernel

TILES = 8
BINS = 256
# The share of a tile's pixels that one bin may hold.
CLIP_LIMIT = 0.01


@kernel
def equalise_and_standardise(slices: np.ndarray) -> None:
    """In place, for float32 [slices, height, width] in [0, 1]. Each slice ends with mean 0 and deviation 1."""
    for plane in slices:
        _equalise(plane)
        values = plane.astype(np.float64)
        plane[:] = (values - values.mean()) / max(values.std(), 1e-3)


@kernel
def _equalise(plane: np.ndarray) -> None:
    height, width = plane.shape
    rows, columns = min(TILES, height), min(TILES, width)
    curves = np.zeros((rows, columns, BINS))
    for y in range(height):
        for x in range(width):
            curves[y * rows // height, x * columns // width, _bin(plane[y, x])] += 1
    for row in range(rows):
        for column in range(columns):
            counts = curves[row, column]
            counts /= counts.sum()
            _clip_and_spread(counts)
            counts[:] = np.cumsum(counts)
    for y in range(height):
        top, bottom, down = _neighbours(y, height, rows)
        for x in range(width):
            left, right, across = _neighbours(x, width, columns)
            level = _bin(plane[y, x])
            upper = (1 - across) * curves[top, left, level] + across * curves[top, right, level]
            lower = (1 - across) * curves[bottom, left, level] + across * curves[bottom, right, level]
            plane[y, x] = (1 - down) * upper + down * lower


@kernel
def _clip_and_spread(shares: np.ndarray) -> None:
    """Hand what exceeds the limit to the bins below it, evenly, until none is over."""
    while True:
        excess, below = 0.0, 0
        for level in range(BINS):
            excess += max(shares[level] - CLIP_LIMIT, 0)
            below += shares[level] < CLIP_LIMIT
        if excess == 0:
            return
        for level in range(BINS):
            shares[level] = shares[level] + excess / below if shares[level] < CLIP_LIMIT else CLIP_LIMIT


@kernel
def _bin(value: float) -> int:
    return min(max(int(value * (BINS - 1) + 0.5), 0), BINS - 1)


@kernel
def _neighbours(pixel: int, size: int, tiles: int) -> tuple[int, int, float]:
    position = min(max((pixel + 0.5) * tiles / size - 0.5, 0.0), tiles - 1.0)
    return int(position), min(int(position) + 1, tiles - 1), position - int(position)
