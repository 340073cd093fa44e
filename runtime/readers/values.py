"""Stored numbers to physical values, in the smallest type that holds them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.scan import Scan
from runtime.support.memory import zeros

AIR_HU = -1000

_INT16 = np.iinfo(np.int16)


def is_hounsfield(modality: str | None, units: str | None) -> bool:
    """Whether the source itself says so."""
    return units == "HU" or (modality == "CT" and units is None)


def rescaled(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if slope == 1 and not intercept:
        return stored
    return rescaled_volume(stored.shape, ((z, plane, slope, intercept) for z, plane in enumerate(stored)))


def rescaled_volume(shape: tuple[int, ...], planes: Iterable[tuple[int, np.ndarray, float, float]]) -> np.ndarray:
    """Stack (z, stored, slope, intercept) as int16, or as float32 once any plane needs it."""
    volume = zeros(shape, np.int16)
    filled: list[int] = []
    for z, stored, slope, intercept in planes:
        if volume.dtype == np.int16 and not _fits_int16(stored, slope, intercept):
            narrow, volume = volume, zeros(shape, np.float32)
            for earlier in filled:
                volume[earlier] = narrow[earlier]
            del narrow
        if volume.dtype == np.int16 and slope == 1:
            # A sum that fits is exact in 16 bits even where its terms wrap around.
            terms = stored.view(np.int16) if stored.itemsize == 2 else stored.astype(np.int16)
            np.add(terms, np.int64(intercept).astype(np.int16), out=volume[z])
        else:
            volume[z] = stored * np.float64(slope) + intercept
        filled.append(z)
    return volume


def _fits_int16(stored: np.ndarray, slope: float, intercept: float) -> bool:
    if stored.dtype.kind == "f" or slope % 1 or intercept % 1:
        return False
    return all(_INT16.min <= int(end) * slope + intercept <= _INT16.max for end in (stored.min(), stored.max()))


def with_missing_values(scan: Scan) -> Scan:
    """NaN and infinities mark what lay outside the field of view. They become the lowest value, at most 0 or air."""
    if scan.voxels.dtype.kind != "f":
        return scan
    affected = [plane for plane in scan.voxels if not np.isfinite(plane).all()]
    if not affected:
        return scan
    lowest = min(float(plane.min(where=np.isfinite(plane), initial=np.inf)) for plane in scan.voxels)
    if lowest == np.inf and len(scan.voxels) > 1:  # One slice of a stream may well be empty.
        raise ScanError("the scan holds no values: every voxel is NaN or infinite")
    if is_hounsfield(scan.modality, scan.units):
        background = min(lowest, AIR_HU)
    else:
        background = np.nan if lowest == np.inf else min(lowest, 0)
    for plane in affected:
        plane[~np.isfinite(plane)] = background
    caveat = Caveat("missing_values", "some voxels have no value (NaN, infinite or padding), and count as background")
    return replace(scan, warnings=(*scan.warnings, caveat))
