"""Synthetic scans, and a network whose right answer is known."""

from dataclasses import replace
from itertools import permutations, product

import numpy as np

from runtime.backends.base import Backend, BlockingLane
from runtime.model.spec import ModelSpec, Normalisation, Slabs
from runtime.pipeline.run import segment_scan
from runtime.result import Result
from runtime.scan import Scan

ORIENTATIONS = list(product(permutations(range(3)), product((False, True), repeat=3)))

THRESHOLD_SPEC = ModelSpec(
    "bright", ("bright",), "MR", (None, None, None), Normalisation("window", 0, 100), Slabs(8, 4)
)


def phantom(shape=(23, 37, 30), spacing=(1.1, 0.9, 2.5)):
    """An off-centre ellipsoid with a lobe, of value 100, that no flip or turn maps onto itself."""
    z, y, x = np.meshgrid(*(np.linspace(0, 1, size) for size in shape), indexing="ij", sparse=True)
    body = ((z - 0.45) / 0.3) ** 2 + ((y - 0.4) / 0.25) ** 2 + ((x - 0.55) / 0.2) ** 2 < 1
    lobe = (z - 0.6) ** 2 + (y - 0.62) ** 2 + (x - 0.4) ** 2 < 0.03
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = (-20, 13, 105)
    return Scan((body | lobe).astype(np.int16) * 100, affine)


def restore(volume, order, flips):
    """The same volume, stored with its axes in another order and direction."""
    return np.flip(volume.transpose(order), [axis for axis in range(3) if flips[axis]])


def restored_scan(scan, order, flips):
    to_old = np.diag([0.0, 0, 0, 1])
    for new, (old, flip) in enumerate(zip(order, flips, strict=True)):
        to_old[2 - old, 2 - new] = -1 if flip else 1
        to_old[2 - old, 3] = scan.voxels.shape[old] - 1 if flip else 0
    return Scan(restore(scan.voxels, order, flips), scan.affine @ to_old)


def identity_backend(plan, **options):
    """Returns its input less a half, so a voxel is foreground where it is in the window's upper half."""

    def network(slab):
        return slab[:, :, plan.margin : slab.shape[2] - plan.margin] - 0.5

    return Backend("identity", "cpu", "fp32", [BlockingLane(network), BlockingLane(network)], **options)


def threshold_result(scan, options=None, **changes):
    """The real pipeline's result for a network that marks the voxels over 50."""
    spec = replace(THRESHOLD_SPEC, **changes)
    return Result.of(segment_scan(scan, spec, identity_backend(spec.slabs), **(options or {})))


def slices_of(scan):
    shift = np.zeros((4, 4))
    shift[:, 3] = scan.affine[:, 2]
    return [Scan(plane[None], scan.affine + z * shift) for z, plane in enumerate(scan.voxels)]
