"""Slices of the scan as a radiologist reads them, with each label's outline."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from runtime.scan.axes import nearest_axes, reorient
from runtime.writers.findings import Findings
from runtime.writers.labels import Description

# Hounsfield units from black to white.
BRAIN_WINDOW, SOFT_TISSUE_WINDOW, BONE_WINDOW = (0.0, 80.0), (-160.0, 240.0), (-500.0, 1300.0)
BONE_HU = 300
# What the mask missed lies outside it, so the strip shows this share of its width again on each side.
SURROUND, LEAST_SURROUND_MM = 0.3, 30
# Where there are several labels, outlines alone are hard to tell apart.
TINT = 0.3
DOWN, BACK, LEFT = range(3)
Window = tuple[float, float]


class View(NamedTuple):
    """The axes through, down and across the picture, and the patient's sides at its top, bottom, left and right."""

    title: str
    through: int
    down: int
    across: int
    sides: str


AXIAL = View("Axial", DOWN, BACK, LEFT, "APRL")
VIEWS = (AXIAL, View("Coronal", BACK, DOWN, LEFT, "SIRL"), View("Sagittal", LEFT, DOWN, BACK, "SIAP"))


class Plane(NamedTuple):
    """One slice as it is shown. `to_mm` takes a step of (columns, rows) to millimetres across and down."""

    voxels: np.ndarray
    mask: np.ndarray
    to_mm: np.ndarray

    @property
    def extent_mm(self) -> np.ndarray:
        return np.abs(self.to_mm) @ self.voxels.shape[::-1]


class Upright:
    """The scan and its mask, with their axes turned to run nearest to DOWN, BACK and LEFT."""

    def __init__(self, result: Findings) -> None:
        (stored, flipped), *others = nearest_axes(result.scan.affine)
        axes = [(stored, not flipped), *others]
        self.voxels, self.mask = reorient(result.scan.voxels, axes), reorient(result.mask, axes)
        self.steps_mm = [result.scan.affine[:3, 2 - axis] * (-1 if flip else 1) for axis, flip in axes]
        self.is_empty = result.box is None
        stored_box = result.box or tuple(slice(0, size) for size in result.mask.shape)
        self.box = tuple(
            slice(size - stored_box[axis].stop, size - stored_box[axis].start) if flip else stored_box[axis]
            for size, (axis, flip) in zip(self.mask.shape, axes, strict=True)
        )

    def fullest(self, view: View) -> Plane:
        """The slice that holds the most of the mask, or else the middle one."""
        if self.is_empty:
            return self._plane(view, self.mask.shape[view.through] // 2)
        counts = np.count_nonzero(self.mask[self.box], axis=(view.down, view.across))
        return self._plane(view, self.box[view.through].start + int(counts.argmax()))

    def strip(self, count: int) -> list[tuple[float, Plane]]:
        """Axial slices from just above the mask to just below it, each with its millimetres below the mask's top."""
        span, last = self.box[DOWN], len(self.mask) - 1
        beyond = max(1, (span.stop - span.start) // (3 * count))
        ends = max(span.start - beyond, 0), min(span.stop - 1 + beyond, last)
        indices = np.unique(np.linspace(*ends, count).round().astype(int)).tolist()
        crop, step_mm = (self._surrounded(BACK), self._surrounded(LEFT)), float(np.linalg.norm(self.steps_mm[DOWN]))
        return [((index - span.start) * step_mm, self._plane(AXIAL, index, crop)) for index in indices]

    def _surrounded(self, axis: int) -> slice:
        span, step_mm = self.box[axis], float(np.linalg.norm(self.steps_mm[axis]))
        margin = round(max(SURROUND * (span.stop - span.start), LEAST_SURROUND_MM / step_mm))
        return slice(max(span.start - margin, 0), span.stop + margin)

    def _plane(self, view: View, index: int, crop: tuple[slice, ...] = ()) -> Plane:
        order = view.through, view.down, view.across
        voxels, mask = (volume.transpose(order)[index][crop] for volume in (self.voxels, self.mask))
        row_mm, column_mm = self.steps_mm[view.down], self.steps_mm[view.across]
        height = np.linalg.norm(row_mm)
        # A tilted gantry makes the plane a parallelogram.
        to_mm = np.array([[np.linalg.norm(np.cross(column_mm, row_mm)), 0], [column_mm @ row_mm, height**2]]) / height
        with np.errstate(over="ignore"):
            return Plane(voxels.astype(np.float32), mask, to_mm)


def choose_window(result: Findings, planes: list[Plane]) -> Window:
    values = np.concatenate([plane.voxels[np.isfinite(plane.voxels)] for plane in planes])
    low, high = np.percentile(values, (0.5, 99.5)).tolist() if values.size else (0, 0)
    if result.is_ct:
        black, high = _ct_window(result, planes)
        # A CT that was clipped to a narrower window would show its air as grey.
        low = max(low, black) if low < (black + high) / 2 else black
    return low, high if high > low else low + max(abs(low), 1)


def _ct_window(result: Findings, planes: list[Plane]) -> Window:
    """Soft tissue, unless the brain, or bone, is all that there is to see."""
    if [organ.name.lower() for organ in result.found or result.organs] == ["brain"]:
        return BRAIN_WINDOW
    labels = np.concatenate([plane.mask.ravel() for plane in planes])
    is_dense = np.concatenate([plane.voxels.ravel() > BONE_HU for plane in planes])
    counts, dense = np.bincount(labels)[1:], np.bincount(labels, is_dense)[1:]
    return BONE_WINDOW if counts.any() and (dense >= counts / 10).all() else SOFT_TISSUE_WINDOW


def render(plane: Plane, window: Window, pixels_per_mm: float, labels: Mapping[int, Description]) -> Image.Image:
    size = np.maximum(np.rint(plane.extent_mm * pixels_per_mm), 1).astype(int)
    to_voxels = np.linalg.inv(plane.to_mm * pixels_per_mm)
    shift = (plane.voxels.shape[::-1] - to_voxels @ size) / 2
    coefficients = np.column_stack([to_voxels, shift]).ravel().tolist()

    def shown(fractions: np.ndarray) -> Image.Image:
        image = Image.fromarray(np.rint(fractions * np.float32(255)).astype(np.uint8))
        return image.transform(tuple(size.tolist()), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)

    low, high = window
    picture = np.array(shown(np.nan_to_num((plane.voxels.clip(low, high) - low) / (high - low))).convert("RGB"))
    for value in np.unique(plane.mask[plane.mask > 0]).tolist():
        inside, colour = np.asarray(shown(plane.mask == value)) > 127, labels[value].colour
        if len(labels) > 1:
            picture[inside] = picture[inside] * (1 - TINT) + np.multiply(colour, TINT)
        picture[_outline(inside)] = colour
    return Image.fromarray(picture)


def _outline(inside: np.ndarray) -> np.ndarray:
    padded = np.pad(inside, 1)
    rows = padded[:-2] & padded[1:-1] & padded[2:]
    return inside & ~(rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:])
