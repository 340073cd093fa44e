"""A second look at an unusual mask: does the organ show better with the scan's left and right swapped?

A model of a one-sided organ marks whatever lies in its place, such as the spleen for the liver, and can be as sure of
that as of a right mask. A patient who was entered as supine while prone, or as head first, gives such a scan.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runtime.caveats import Caveat
from runtime.model.spec import ModelSpec
from runtime.pipeline.grid import fit_grid
from runtime.scan import Scan
from runtime.segmentation import Segmentation

# Usual masks stay under this doubt and over this share of the usual volume, and so do not pay for a second look.
DOUBTFUL, SMALL = 0.8, 0.6
# Under this Dice, two masks are of different things.
SAME_ORGAN = 0.5
# Turned about the body's long axis, and mirrored.
SWAPS = (np.diag([-1, -1, 1, 1]), np.diag([-1, 1, 1, 1]))


class Sample(NamedTuple):
    """The `voxels` at a `place` in a scan."""

    voxels: np.ndarray
    place: tuple[slice, ...]


def is_worth_mirroring(result: Segmentation) -> bool:
    limits, millilitres = result.models[0].spec.limits, sum(result.volumes_ml.values())
    if not (limits and limits.one_sided_ml and millilitres):
        return False
    return (result.doubt or 0) > DOUBTFUL or millilitres < SMALL * limits.one_sided_ml


def thinned(scan: Scan, spec: ModelSpec, slices: range) -> Sample:
    """Only slices that lie as far apart as the model's context does."""
    z, index = fit_grid(scan, spec).z, [slice(slices.start, slices.stop), slice(None), slice(None)]
    step = 1 if spec.spacing[2] else spec.slabs.stride(z.mm)
    index[z.stored] = slice(index[z.stored].start, index[z.stored].stop, step)
    return Sample(np.ascontiguousarray(scan.voxels[*index]), tuple(index))


def judged_against_its_mirror_images(
    result: Segmentation, sample: Sample, segment: Callable[[Scan, ModelSpec], Segmentation]
) -> Segmentation:
    spec, doubt = result.models[0].spec, result.doubt or 0
    assert spec.limits
    affine = result.scan.affine @ np.diag([*(part.step or 1 for part in sample.place[::-1]), 1])
    either_side = replace(spec, limits=replace(spec.limits, one_sided_ml=None))
    others = (segment(Scan(sample.voxels, swap @ affine), either_side) for swap in SWAPS)
    if not any(_is_likelier(other, result.mask[sample.place], doubt) for other in others):
        return result
    reason = Caveat(
        "implausible_mirrored",
        f"the {spec.name} model finds a likelier organ with left and right swapped: check that the patient's position"
        " was entered as they lay, and whether their organs are reversed",
    )
    return replace(result, doubt=max(doubt, 1), reasons=(reason, *result.reasons), warnings=[reason, *result.warnings])


def _is_likelier(other: Segmentation, mask: np.ndarray, doubt: float) -> bool:
    """Larger, no more doubtful, and of something else."""
    size, other_size = np.count_nonzero(mask), np.count_nonzero(other.mask)
    is_same = 2 * np.count_nonzero(mask[other.mask > 0]) >= SAME_ORGAN * (size + other_size)
    return bool(other_size > size and (other.doubt or 0) <= np.clip(doubt, DOUBTFUL, 1) and not is_same)
