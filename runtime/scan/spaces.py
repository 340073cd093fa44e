"""Affines in LPS millimetres, from the ways in which formats describe a grid."""

import numpy as np
from numpy.typing import ArrayLike

from runtime.caveats import Caveat
from runtime.errors import ScanError

# Between NIfTI's RAS and a scan's LPS, either way.
FLIP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_DIRECTIONS = {"L": (1, 0, 0), "R": (-1, 0, 0), "P": (0, 1, 0), "A": (0, -1, 0), "S": (0, 0, 1), "I": (0, 0, -1)}
_MILLIMETRES = {
    **dict.fromkeys(("", "?", "???", "unknown", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("um", "\u00b5m", "\u03bcm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}


def affine_from(steps: ArrayLike, origin: ArrayLike = (0, 0, 0)) -> np.ndarray:
    """`steps` holds one row for each of x, y and z: the move from a voxel to the next along that axis."""
    affine = np.eye(4)
    affine[:3, :3] = np.transpose(steps)
    affine[:3, 3] = origin
    return affine


def axes_towards(sides: str) -> np.ndarray:
    """One LPS unit vector a row, for letters such as "RAS"."""
    return np.array([_DIRECTIONS[side] for side in sides], np.float64)


def millimetres(unit: str, name: object) -> float:
    if (scale := _MILLIMETRES.get(unit.strip().lower().removesuffix("s"))) is None:
        raise ScanError(f"{name} measures space in {unit!r}; the known units are m, cm, mm, um and nm")
    return scale


def unknown_orientation(sides: str) -> Caveat:
    message = f"the file does not fix its orientation: its axes were taken as {sides}, so check left and right"
    return Caveat("orientation_assumed", message)
