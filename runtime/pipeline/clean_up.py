"""Remove stray components from a mask, and measure what stays."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from runtime.errors import SegmentationError
from runtime.model.spec import ModelSpec
from runtime.pipeline.chain import chained
from runtime.pipeline.kernels.components import ComponentFinder, Components
from runtime.pipeline.largest import keep_largest_of
from runtime.segmentation import Organ

FIRST_SLICE, LAST_SLICE = 0, 3


def clean_up(
    mask: np.ndarray,
    spec: ModelSpec,
    voxel_ml: float,
    slices: range | None = None,
    *,
    components: ComponentFinder | None = None,
    labels: Collection[str] | None = None,
    voxel_mm: Sequence[float] | None = None,
) -> tuple[Organ, ...]:
    """Clean `mask` in place, leaving only `labels` if they are given. `slices` are those that were segmented.

    `voxel_mm` is along the mask's axes; without it, voxels count as cubes.
    """
    rule, slices = spec.clean_up, slices or range(len(mask))
    part = mask[slices.start : slices.stop]
    # The largest piece of a part of the scan need not be the largest of all.
    removed = keep_largest_of(part, rule.largest_of) if rule.largest_of and len(part) == len(mask) else {}
    components = components if components and not removed else ComponentFinder(part)
    found = components.finish()
    faces = _faces_touched(found, part.shape)
    keep = (found.size >= rule.min_voxels) & (found.size * voxel_ml >= rule.min_ml)
    if rule.max_gap_mm:
        links = found.size * voxel_ml >= rule.min_ml / 4  # A piece that is too small to stay still bridges a gap.
        keep &= chained(found, links, components.outline, voxel_mm or [10 * voxel_ml ** (1 / 3)] * 3, rule.max_gap_mm)
    if rule.keep_largest:
        for value in np.unique(found.label):
            members = found.label == value
            largest = members & (found.size == found.size[members].max())
            # Pieces that leave the scan through the same face as the largest may join it out of view.
            keep &= ~members | largest | (faces & faces[largest].any(axis=0)).any(axis=1)
    # The size of a piece that runs on into slices that were not segmented is unknown.
    keep |= (faces[:, FIRST_SLICE] & (slices.start > 0)) | (faces[:, LAST_SLICE] & (slices.stop < len(mask)))
    unmeasured = [
        Organ(value=value, name=name, model=spec.name, voxels=0, components=0, cut_off=False, box=None)
        for value, name in zip(spec.values, spec.labels, strict=True)
        if labels is None or name in labels
    ]
    for value in np.flatnonzero(components.specks).tolist():
        removed[value] = dict.fromkeys(("removed_voxels", "removed_components"), int(components.specks[value]))
    unmeasured = [replace(organ, **removed.get(organ.value, {})) for organ in unmeasured]
    components.erase(~keep | ~np.isin(found.label, [organ.value for organ in unmeasured]))
    return tuple(_measured(organ, found, faces, keep=keep, first_slice=slices.start) for organ in unmeasured)


def remeasure(mask: np.ndarray, organs: Sequence[Organ], slices: range) -> tuple[Organ, ...]:
    """The same labels in a mask that has changed since they were measured."""
    part = mask[slices.start : slices.stop]
    found = ComponentFinder(part).finish()
    if unknown := set(found.label.tolist()) - {organ.value for organ in organs}:
        raise SegmentationError(f"the mask holds the value {min(unknown)}, which is none of its labels")
    faces, keep = _faces_touched(found, part.shape), np.ones(len(found.size), bool)
    return tuple(_measured(organ, found, faces, keep=keep, first_slice=slices.start) for organ in organs)


def _faces_touched(found: Components, shape: tuple[int, ...]) -> np.ndarray:
    """For each component, whether it reaches the low faces in z, y and x, and then the high ones."""
    return np.hstack([found.low == 0, found.high == np.subtract(shape, 1)])


def _measured(organ: Organ, found: Components, faces: np.ndarray, *, keep: np.ndarray, first_slice: int) -> Organ:
    members = np.flatnonzero(found.label == organ.value)
    kept, removed, box = members[keep[members]], members[~keep[members]], None
    if kept.size:
        shift = (first_slice, 0, 0)
        low, high = found.low[kept].min(axis=0) + shift, found.high[kept].max(axis=0) + shift
        box = tuple(map(slice, low.tolist(), (high + 1).tolist()))
    return replace(
        organ,
        voxels=int(found.size[kept].sum()),
        components=kept.size,
        cut_off=bool(faces[kept].any()),
        box=box,
        removed_voxels=organ.removed_voxels + int(found.size[removed].sum()),
        removed_components=organ.removed_components + removed.size,
    )
