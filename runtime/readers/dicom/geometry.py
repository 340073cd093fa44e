"""Where a stack of frames lies, and the regular grid that holds it."""

import math

import numpy as np

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers.dicom.frames import Frame
from runtime.scan.spaces import affine_from
from runtime.scan.stacking import is_even, lie_on_grid, sideways_limit_mm
from runtime.support.memory import zeros

_MOST_REFINEMENT = 4
_GAP_RATIO = 1.5
_WIDEST_GAP_RATIO, _WIDEST_GAP_MM = 4.5, 10.1  # A rounded 10 mm still passes.


def plane_axes(frame: Frame) -> np.ndarray:
    """Unit vectors along a row, down a column, and normal to the slice."""
    (a, b, c), (d, e, f) = frame.orientation[:3], frame.orientation[3:]
    axes = np.array([(a, b, c), (d, e, f), (b * f - c * e, c * d - a * f, a * e - b * d)])
    return axes / np.linalg.norm(axes, axis=1, keepdims=True)


def heights(frames: list[Frame]) -> np.ndarray:
    """Millimetres along the first frame's normal."""
    return np.array([frame.position for frame in frames]) @ plane_axes(frames[0])[2]


def frame_affine(frame: Frame, step: np.ndarray) -> np.ndarray:
    across, down, _ = plane_axes(frame)
    between_rows, between_columns = frame.pixel_spacing
    return affine_from([across * between_columns, down * between_rows, step], frame.position)


def regular_grid(frames: list[Frame]) -> tuple[np.ndarray, np.ndarray]:
    """The affine, and each frame's z index in it. A tilted gantry's slices shift as they rise, which is shear."""
    levels = heights(frames)
    positions = np.array([frame.position for frame in frames])
    fractions, span = (levels - levels[0]) / (levels[-1] - levels[0]), positions[-1] - positions[0]
    drift = np.linalg.norm(positions - positions[0] - fractions[:, None] * span, axis=1)
    if drift.max() > sideways_limit_mm(frames[0].pixel_spacing):
        stray = frames[drift.argmax()].instance.name
        raise ScanError(f"the slices do not line up: {stray} lies {drift.max():.2g} mm to the side of the stack")
    indices = _grid_indices(levels, fractions)
    return frame_affine(frames[0], span / indices[-1]), indices


def _grid_indices(levels: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    if is_even(levels):
        return np.arange(len(levels), dtype=np.float64)
    steps, most = np.diff(levels), _MOST_REFINEMENT * (len(levels) - 1)
    # Where slices are merely missing, a grid exists on which the rest stay as they were stored.
    whole = np.concatenate([[0], np.cumsum(np.round(steps / steps.min()))])
    if whole[-1] <= most and lie_on_grid(levels, whole):
        return whole
    return fractions * min(math.ceil(steps.sum() / steps.min()), most)


def describe_unevenness(frames: list[Frame]) -> Caveat:
    """The warning for an uneven stack. Refuses one with a gap too wide to fill in."""
    steps = np.diff(heights(frames))
    index = int(steps.argmax())
    if steps[index] > max(_WIDEST_GAP_RATIO * np.quantile(steps, 0.5, method="lower"), _WIDEST_GAP_MM):
        before, after = (frame.instance.name for frame in frames[index : index + 2])
        raise ScanError(f"slices are missing: there is a gap of {steps[index]:.4g} mm between {before} and {after}")
    beside = np.maximum(np.r_[0, steps[:-1]], np.r_[steps[1:], 0])
    gaps = int((steps > _GAP_RATIO * beside).sum())
    missing = f", and slices seem to be missing in {gaps} place{'s' * (gaps > 1)}" if gaps else ""
    apart = f"the slices are {steps.min():.3g} to {steps.max():.3g} mm apart"
    code = "slices_missing" if gaps else "uneven_slices"
    return Caveat(code, f"{apart}{missing}: they were interpolated to even steps")


def interpolated(stored: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Linear interpolation along z, from slices at `indices` to every whole index up to the last."""
    volume = zeros((round(indices[-1]) + 1, *stored.shape[1:]), stored.dtype)
    for z, source in enumerate(np.interp(np.arange(len(volume)), indices, np.arange(len(stored))).tolist()):
        below, weight = int(source), np.float32(source % 1)
        if weight:
            blend = stored[below] * (1 - weight) + stored[below + 1] * weight
            volume[z] = blend if stored.dtype.kind == "f" else np.rint(blend)
        else:
            volume[z] = stored[below]
    return volume
