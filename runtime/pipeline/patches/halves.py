"""Which way MONAI rounds a position that lies halfway between two voxels.

With spacings such as 1 and 2 mm, every other slice does. The rounding errors of its sampling grid, which runs from -1
to 1 in double precision, then decide. So this repeats that arithmetic in its order, which must not be simplified.
"""

from fractions import Fraction

import numpy as np


def monai_positions(count: int, other_count: int, ratio: float) -> np.ndarray:
    """`ratio` times each of `count` indices, on a grid of `other_count` voxels."""
    positions = np.arange(count) * ratio
    is_whole = np.abs(positions - np.rint(positions)) < 1e-9
    positions[is_whole] = np.rint(positions[is_whole])
    halves = np.flatnonzero(np.abs(positions % 1 - 0.5) < 1e-9)
    # PyTorch counts from the nearer end, and rounds once.
    step = Fraction(2 / max(count - 1, 1))
    line = [float(step * i - 1 if i < count // 2 else 1 - step * (count - 1 - i)) for i in halves.tolist()]
    inverse, scale = 1 / (2 / count), 2 / other_count * ratio
    shift = scale * (-(1 / count - 1) * inverse) + (1 / other_count - 1)
    grid = np.array(line) * (count - 1) / count * (scale * inverse) + shift
    positions[halves] = ((grid + 1) * other_count - 1) / 2
    return positions.clip(0, other_count - 1)
