"""nnU-Net's post-processing: a group of labels, taken as one, keeps only its largest 26-connected piece."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.pipeline.kernels.components import ComponentFinder


def keep_largest_of(mask: np.ndarray, groups: Sequence[Sequence[int]]) -> dict[int, dict[str, Any]]:
    """In place, group after group. Returns an `Organ`'s `removed_` fields for each value that lost anything."""
    before = ComponentFinder(mask).finish()
    for group in groups:
        members = np.isin(before.label, group)
        if members.sum() < 2:
            continue
        box = tuple(map(slice, before.low[members].min(axis=0), before.high[members].max(axis=0) + 1))
        is_member = np.isin(np.arange(256), group).astype(np.uint8)
        kept = np.ascontiguousarray(is_member[mask[box]])
        finder = ComponentFinder(kept)
        sizes = finder.finish().size
        finder.erase(sizes < sizes.max(initial=0))
        for labels, stays in zip(mask[box], kept, strict=True):
            labels[is_member[labels] > stays] = 0
    after = ComponentFinder(mask).finish()
    voxels = np.bincount(before.label, before.size, 256) - np.bincount(after.label, after.size, 256)
    pieces = np.bincount(before.label, minlength=256) - np.bincount(after.label, minlength=256)
    return {
        value: {"removed_voxels": int(voxels[value]), "removed_components": int(pieces[value])}
        for value in np.flatnonzero(voxels).tolist()
    }
