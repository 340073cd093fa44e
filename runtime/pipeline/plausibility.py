"""Whether a mask looks like those that its model gets right."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from runtime.caveats import Caveat
from runtime.model.limits import LabelLimits, Limits
from runtime.segmentation import Organ, Segmentation

SAMPLE_VOXELS = 30_000
# Losing this share of an organ leaves a Dice of 0.94.
MOST_LOST_TO_BLANKS = 0.12
# A thin range may hold only an end of the organ, where slices cut its unsure layer at a glancing angle.
THIN_RANGE_MM, GLANCING_ALLOWANCE = 40, 2
CHECK_THE_SCAN = "check that the scan shows this organ, is of the kind that the model is for, and is oriented as stated"


class Sign(NamedTuple):
    """A measurement over its limit, so that past 1 it is a reason to refuse."""

    doubt: float
    reason: Caveat


def judge(result: Segmentation, limits: Limits) -> tuple[float, tuple[Caveat, ...]]:
    """The greatest doubt about one model's mask, and the reasons to refuse it. An empty mask claims nothing."""
    signs = list(_signs(result, limits)) if any(organ.voxels for organ in result.organs) else []
    return max((sign.doubt for sign in signs), default=0.0), tuple(sign.reason for sign in signs if sign.doubt > 1)


def removed_share(result: Segmentation) -> float:
    removed = sum(organ.removed_voxels for organ in result.organs)
    return removed / max(1, removed + sum(organ.voxels for organ in result.organs))


def mean_hu(result: Segmentation, organ: Organ) -> float | None:
    """From a lattice through the organ, which costs the same for any size of scan."""
    if organ.box is None or result.scan.blank or not result.is_ct:
        return None
    step = math.ceil((organ.voxels / SAMPLE_VOXELS) ** (1 / 3))
    lattice = tuple(slice(axis.start, axis.stop, step) for axis in organ.box)
    values = result.scan.voxels[lattice][result.mask[lattice] == organ.value]
    values = values[np.isfinite(values)]
    return float(values.mean(dtype=np.float64)) if values.size else None


def _signs(result: Segmentation, limits: Limits) -> Iterator[Sign]:
    origin = result.models[0]
    name = origin.spec.name
    if origin.shell_mm is not None:
        limit_mm = limits.shell_mm * (GLANCING_ALLOWANCE if _is_a_thin_range(result) else 1)
        message = (
            f"the {name} model is unsure of the outline, over {origin.shell_mm:.1f} mm where right masks stay under"
            f" {limit_mm:.1f}: {CHECK_THE_SCAN}"
        )
        yield Sign(origin.shell_mm / limit_mm, Caveat("implausible_outline", message))
    removed = removed_share(result)
    message = (
        f"{removed:.0%} of what the {name} model marked lies apart from the rest: look for blank or missing slices,"
        " a second body or a phantom in view, or the wrong part of the body"
    )
    yield Sign(removed / limits.removed_share, Caveat("implausible_pieces", message))
    if hidden := _share_in_blank_slices(result):
        message = f"blank slices cross the scan where the {name} model looked: export or send the series again"
        yield Sign((hidden + removed) / MOST_LOST_TO_BLANKS, Caveat("implausible_blank_slices", message))
    by_name = dict(zip(origin.spec.labels, limits.labels, strict=True))
    for organ in result.organs:
        yield from _organ_signs(result, organ, by_name[organ.name])


def _is_a_thin_range(result: Segmentation) -> bool:
    box = result.box
    is_range = len(result.slices) < len(result.mask)
    return bool(is_range and box and (box[0].stop - box[0].start) * result.scan.spacing[2] < THIN_RANGE_MM)


def _share_in_blank_slices(result: Segmentation) -> float:
    """Of the mask's length: the slices of one value that cross or end it, with more of the patient beyond them."""
    if result.scan.blank or (box := result.box) is None:
        return 0
    sample = result.scan.voxels[:, :: 1 + result.mask.shape[1] // 16, :: 1 + result.mask.shape[2] // 32]
    filled = np.flatnonzero(np.fmax.reduce(sample, axis=(1, 2)) > np.fmin.reduce(sample, axis=(1, 2)))
    before, after = filled[:-1], filled[1:]
    touches_mask = (after >= box[0].start) & (before < box[0].stop)
    blank = int((after - before - 1)[touches_mask].sum())
    return min(1, blank / (box[0].stop - box[0].start))


def _organ_signs(result: Segmentation, organ: Organ, limits: LabelLimits) -> Iterator[Sign]:
    # No volume is too small: children and organs at the edge of the view have every size.
    millilitres = organ.voxels * result.scan.voxel_ml
    message = f"the {organ.name} would be {millilitres:,.0f} ml, over {limits.max_ml:,.0f}: check the voxel size"
    yield Sign(millilitres / limits.max_ml, Caveat("implausible_volume", message))
    if limits.mean_hu and (mean := mean_hu(result, organ)) is not None:
        low, high = limits.mean_hu
        message = (
            f"the {organ.name} would average {mean:.0f} HU, outside {low:.0f} to {high:.0f}:"
            " check that the scan is in Hounsfield units"
        )
        yield Sign(abs(2 * mean - low - high) / (high - low), Caveat("implausible_intensity", message))
