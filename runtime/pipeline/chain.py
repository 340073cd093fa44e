"""An organ of several pieces, such as the spine, told from stray pieces by the gaps between them."""

from collections.abc import Sequence

import numpy as np

from runtime.pipeline.kernels.components import Components

# A piece of this share of the largest starts a chain too, so that one missed vertebra cannot cost all beyond it.
ANCHOR_SHARE = 0.15


def chained(found: Components, candidates: np.ndarray, voxel_mm: Sequence[float], max_gap_mm: float) -> np.ndarray:
    """The `candidates` that a chain of bounding boxes, each within the gap of the next, joins to a large piece."""
    linked = np.zeros_like(candidates)
    for value in np.unique(found.label[candidates]):
        members = np.flatnonzero(candidates & (found.label == value))
        anchors = found.size[members] >= ANCHOR_SHARE * found.size[members].max()
        reached, rest = members[anchors].tolist(), members[~anchors]
        for piece in reached:  # It grows on the way.
            apart = np.maximum(found.low[rest] - found.high[piece], found.low[piece] - found.high[rest]) - 1
            near = np.linalg.norm(apart.clip(min=0) * voxel_mm, axis=1) <= max_gap_mm
            reached.extend(rest[near].tolist())
            rest = rest[~near]
        linked[reached] = True
    return linked
