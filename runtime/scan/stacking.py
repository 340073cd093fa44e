"""When slices lie on one grid. Files that are read together and slices that are streamed both go by these rules."""

import numpy as np
from numpy.typing import ArrayLike

SAME_PLACE_MM = 0.005
MOST_STEP_ERROR = 0.1  # Of a step.

_JITTER_MM = 0.1  # Scanners round positions.
_SAME_GRID = 5e-4  # In direction cosines and in mm of pixel spacing: a quarter of a pixel across 512 of them.


def share_plane_grid(grids: ArrayLike, grid: ArrayLike) -> np.ndarray:
    """A grid is the numbers that say a slice's size, orientation and pixel spacing. `grids` may be several."""
    return np.asarray((np.abs(np.subtract(grids, grid)) <= _SAME_GRID).all(axis=-1))


def sideways_limit_mm(pixel_spacing: tuple[float, ...]) -> float:
    """How far a slice may lie to the side of the line through its stack."""
    return max(min(pixel_spacing) / 2, _JITTER_MM)


def is_even(levels: np.ndarray) -> bool:
    """`levels` are the slices' millimetres along their normal, in order."""
    return len(levels) < 3 or lie_on_grid(levels, np.arange(len(levels)))


def lie_on_grid(levels: np.ndarray, indices: np.ndarray) -> bool:
    step = (levels[-1] - levels[0]) / indices[-1]
    return bool(np.abs(levels - levels[0] - indices * step).max() <= min(_JITTER_MM, MOST_STEP_ERROR * abs(step)))
