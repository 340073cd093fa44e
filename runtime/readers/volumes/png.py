"""A folder of numbered PNG slices."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers.entries import Entry, files_of
from runtime.readers.guards import refusing, volume_shape
from runtime.readers.holding import OneVolume
from runtime.scan.spaces import affine_from, unknown_orientation
from runtime.support.endings import Format
from runtime.support.memory import zeros


def open_stack(pictures: list[Entry], spacing: Sequence[float] | None, name: object) -> OneVolume:
    steps = np.diag(_checked_spacing(spacing, name))
    slices = _numbered_run(pictures, name)
    first = _grey_values(slices[0])
    shape = volume_shape((*first.shape[::-1], len(slices)), name)
    warnings = [unknown_orientation("LPS")]
    if unused := len(pictures) - len(slices):
        warnings.append(Caveat("set_aside", f"PNG files set aside, as not named like the slices: {unused}"))
    return OneVolume(
        format=Format.PNG.value,
        shape=shape,
        affine=affine_from(steps),
        load=partial(_stacked, slices, first),
        files=files_of(*slices),
        warnings=tuple(warnings),
    )


def _stacked(slices: list[Entry], first: np.ndarray) -> np.ndarray:
    voxels = zeros((len(slices), *first.shape), first.dtype)
    for z, entry in enumerate(slices):
        plane = _grey_values(entry) if z else first
        if (plane.shape, plane.dtype) != (first.shape, first.dtype):
            raise ScanError(f"{entry} differs from {slices[0].path.name} in size or bit depth")
        voxels[z] = plane
    return voxels


def _checked_spacing(spacing: Sequence[float] | None, name: object) -> np.ndarray:
    if spacing is None:
        raise ScanError(f"{name} holds PNG slices, which store no voxel size: give the spacing, as X Y Z in mm")
    with refusing(f"the spacing {spacing!r}"):
        millimetres = np.array(spacing, np.float64)
    if millimetres.shape != (3,) or not (np.isfinite(millimetres) & (millimetres > 0)).all():
        raise ScanError(f"the spacing must be three positive numbers, X Y Z in mm, not {spacing!r}")
    return millimetres


def _numbered_run(pictures: list[Entry], name: object) -> list[Entry]:
    runs = [pattern for pattern, count in Counter(entry.name_pattern for entry in pictures).items() if count > 1]
    if len(runs) != 1:
        found = ", ".join(str(folder / pattern) for folder, pattern in runs[:10]) or "none"
        raise ScanError(f"a PNG stack is one run of numbered files, but the runs in {name} are: {found}")
    slices = sorted((entry for entry in pictures if entry.name_pattern == runs[0]), key=_numbers)
    counters = [column for column in zip(*map(_numbers, slices), strict=True) if len(set(column)) > 1]
    if len(counters) != 1 and not (counters and all(len(set(column)) == len(slices) for column in counters)):
        raise ScanError(f"the numbers in the PNG names in {name} do not give one order of slices")
    steps = np.diff(counters[0])
    if (wrong := np.flatnonzero((steps != steps.min()) | (steps == 0))).size:
        before, after = slices[wrong[0]], slices[wrong[0] + 1]
        raise ScanError(f"a slice is missing or repeated between {before} and {after.path.name}")
    return slices


def _numbers(entry: Entry) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", entry.path.name)]


def _grey_values(entry: Entry) -> np.ndarray:
    with refusing(entry), entry.open() as stream, Image.open(stream, formats=["PNG"]) as picture:
        if picture.mode in ("L", "I", "I;16"):
            return np.asarray(picture)
        channels = np.asarray(picture.convert("RGB"))
    if (channels != channels[..., :1]).any():
        raise ScanError(f"{entry} is a colour picture, not a slice of grey values")
    return channels[..., 0]
