"""Remove stray components from a mask, and measure what stays."""

from dataclasses import dataclass

import numpy as np

from runtime.kernels.components import erase_components, find_components
from runtime.spec import ModelSpec


@dataclass(frozen=True)
class Organ:
    """One label of a cleaned mask. `box` is its bounding box in the mask, or None if it is absent."""

    value: int
    name: str
    voxels: int
    components: int
    cut_off: bool
    box: tuple[slice, ...] | None


def clean_up(mask: np.ndarray, spec: ModelSpec, voxel_ml: float, slices: range | None = None) -> tuple[Organ, ...]:
    """Clean `mask` in place. `slices` are those that were segmented, where that was not all of them."""
    rule, slices = spec.clean_up, slices or range(len(mask))
    part = mask[slices.start : slices.stop]
    found = find_components(part)
    faces = np.hstack([found.low == 0, found.high == np.subtract(part.shape, 1)])
    keep = (found.size >= rule.min_voxels) & (found.size * voxel_ml >= rule.min_ml)
    of_label = [found.label == value for value in range(1, len(spec.labels) + 1)]
    if rule.keep_largest:
        for members in of_label:
            largest = members & (found.size == found.size[members].max(initial=0))
            # Pieces that leave the scan through the same face as the largest may join it out of view.
            keep &= ~members | largest | (faces & faces[largest].any(axis=0)).any(axis=1)
    # The size of a piece that runs on into slices that were not segmented is unknown.
    keep |= (faces[:, 0] & (slices.start > 0)) | (faces[:, 3] & (slices.stop < len(mask)))
    erase_components(part, found, ~keep)

    organs = []
    for value, (name, members) in enumerate(zip(spec.labels, of_label, strict=True), start=1):
        kept, box = members & keep, None
        if kept.any():
            shift = (slices.start, 0, 0)
            low, high = found.low[kept].min(axis=0) + shift, found.high[kept].max(axis=0) + shift
            box = tuple(map(slice, low.tolist(), (high + 1).tolist()))
        organs.append(Organ(value, name, int(found.size[kept].sum()), int(kept.sum()), bool(faces[kept].any()), box))
    return tuple(organs)
