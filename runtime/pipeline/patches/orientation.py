"""A scan as an imported model's own reader would give it."""

from collections.abc import Sequence

import numpy as np

from runtime.errors import ScanError
from runtime.model.patches import Patches
from runtime.model.spec import ModelSpec
from runtime.pipeline.patches.prepare import Prepared
from runtime.pipeline.patches.volumes import Rearranged, Stored
from runtime.scan import MAX_EXTENT_MM, Scan
from runtime.scan.axes import nearest_axes

Axes = list[tuple[int, bool]]
FORWARDS, BACKWARDS = "SPL", "IAR"
AIR_HU = -1024


def orientation_of(scan: Scan) -> str:
    """The sides towards which its x, y and z run, such as LPS."""
    sides = {
        stored: (BACKWARDS if flipped else FORWARDS)[world]
        for world, (stored, flipped) in enumerate(nearest_axes(scan.affine))
    }
    return sides[2] + sides[1] + sides[0]


def model_axes(scan: Scan, patches: Patches) -> Axes:
    """For the model's z, y and x: the scan's axis, and whether that runs the other way."""
    if patches.orientation is None:
        return [(axis, False) for axis in range(3)]
    found, axes = nearest_axes(scan.affine), []
    for side in reversed(patches.orientation):
        stored, flipped = found[(FORWARDS + BACKWARDS).index(side) % 3]
        axes.append((stored, flipped != (side in BACKWARDS)))
    return axes


def oriented(scans: Sequence[Scan], spec: ModelSpec, axes: Axes) -> Prepared:
    shape = scans[0].voxels.shape
    # Headers hold single precision, and the size of the model's grid can turn on its last digit.
    spacing = [float(np.float32(scans[0].spacing[2 - stored])) for stored, _ in axes]
    indices = [range(shape[stored])[:: -1 if flipped else 1] for stored, flipped in axes]
    if (longest := max(len(run) * mm for run, mm in zip(indices, spacing, strict=True))) > MAX_EXTENT_MM:
        raise ScanError(f"the scan is {longest / 1000:.1f} m long, so its spacing or units are wrong")
    channels = [
        Rearranged(Stored(_finite(scan.voxels, modality)), [stored for stored, _ in axes], indices)
        for scan, modality in zip(scans, spec.channel_modalities, strict=True)
    ]
    return Prepared.start(channels, spacing)


def _finite(voxels: np.ndarray, modality: str) -> np.ndarray:
    """NaN marks what lies outside the field of view."""
    if voxels.dtype.kind != "f" or all(np.isfinite(plane).all() for plane in voxels):
        return voxels
    background = AIR_HU if modality == "CT" else 0
    return np.nan_to_num(voxels, nan=background, posinf=background, neginf=background)
