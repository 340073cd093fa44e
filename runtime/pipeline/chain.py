"""An organ of several pieces, such as the spine, told from stray pieces by the gaps between them."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from runtime.pipeline.kernels.components import Components

# A piece of this share of the largest starts a chain too, so that one missed vertebra cannot cost all beyond it.
ANCHOR_SHARE = 0.15
# Gaps are measured between cells, of which this many span the largest.
CELLS_IN_A_GAP = 3
Outline = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def chained(
    found: Components, candidates: np.ndarray, outline: Outline, voxel_mm: Sequence[float], max_gap_mm: float
) -> np.ndarray:
    """The `candidates` that a chain of pieces, each within about the gap of the next, joins to a large one.

    Boxes would not do: that of a curved spine takes in the heart.
    """
    linked = np.zeros_like(candidates)
    for value in np.unique(found.label[candidates]):
        members = candidates & (found.label == value)
        reached = members & (found.size >= ANCHOR_SHARE * found.size[members].max())
        if (members != reached).any():
            pieces, others = _neighbours(*outline(members), np.asarray(voxel_mm), max_gap_mm, ~reached)
            while (joins := reached[others] & ~reached[pieces]).any():
                reached[pieces[joins]] = True
        linked |= reached
    return linked


def _neighbours(
    owners: np.ndarray, points: np.ndarray, voxel_mm: np.ndarray, gap_mm: float, asking: np.ndarray
) -> np.ndarray:
    """Two rows: pieces among those `asking`, and others that are near them."""
    voxels_in_a_cell = np.maximum(gap_mm / CELLS_IN_A_GAP / voxel_mm, 1)
    # The gap is the space between two voxels, and so one voxel less than their distance.
    steps = np.array(list(product(range(-CELLS_IN_A_GAP - 1, CELLS_IN_A_GAP + 2), repeat=3)))
    steps = steps[np.linalg.norm((np.abs(steps) * voxels_in_a_cell - 1).clip(min=0) * voxel_mm, axis=1) <= gap_mm]
    cells = (points / voxels_in_a_cell).astype(np.int64)
    cells -= cells.min(axis=0) - CELLS_IN_A_GAP - 1
    # Of pieces that share a cell it holds one, which each of the others then finds there.
    holders = np.full(cells.max(axis=0) + CELLS_IN_A_GAP + 2, -1, np.int32)
    holders[*cells.T] = owners
    own = np.unique(np.column_stack([owners, cells])[asking[owners]], axis=0)
    pairs = []
    for step in steps:
        near = holders[*(own[:, 1:] + step).T]
        pairs.append(np.unique((own[:, 0] * len(asking) + near)[(near >= 0) & (near != own[:, 0])]))
    return np.array(np.divmod(np.unique(np.concatenate(pairs)), len(asking)))
