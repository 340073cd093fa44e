"""A volume of voxels and its place in the patient."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.errors import ScanError
from runtime.scan.headers import DicomHeader, NiftiHeader

MAX_VOXELS = 2**32
MAX_EXTENT_MM = 5000


@dataclass(frozen=True, eq=False)
class Scan:
    """`voxels[z, y, x]`, and the 4x4 `affine` that takes an index (x, y, z) to LPS millimetres.

    The readers fill in the rest: `header` is the source format's own geometry, which outputs carry
    over unchanged, and `files` are the inputs, which no output may replace. A `blank` scan, which is
    what a stream leaves, has only its geometry: its voxels are zeros. `units` is what the source says
    that the values measure, such as "HU" or "MGML", and None where it does not say.
    """

    voxels: np.ndarray
    affine: np.ndarray
    modality: str | None = None
    header: NiftiHeader | DicomHeader | None = None
    files: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()
    blank: bool = False
    units: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "voxels", _checked_voxels(self.voxels))
        object.__setattr__(self, "affine", checked_affine(self.affine))

    def __repr__(self) -> str:
        # Headers and paths can name the patient, and reprs end up in logs.
        return f"Scan(shape={self.voxels.shape}, dtype={self.voxels.dtype}, spacing={self.spacing})"

    @property
    def spacing(self) -> tuple[float, float, float]:
        """Millimetres between voxels along x, y and z."""
        x, y, z = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return x, y, z

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000


def _checked_voxels(values: np.ndarray) -> np.ndarray:
    voxels = np.asarray(values)
    if voxels.ndim != 3 or voxels.size == 0:
        raise ScanError(f"a scan is one 3D volume, but these voxels have the shape {voxels.shape}")
    if voxels.size > MAX_VOXELS:
        raise ScanError(f"the scan has {voxels.size:,} voxels; the limit is {MAX_VOXELS:,}")
    if voxels.dtype.kind not in "buif":
        raise ScanError(f"a scan holds one real number per voxel, not {voxels.dtype}")
    dtype = voxels.dtype.newbyteorder("=")
    if dtype.kind == "b" or (dtype.kind == "f" and dtype.itemsize not in (4, 8)):
        dtype = np.dtype(np.float32)
    return np.require(voxels, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def spans_volume(affine: np.ndarray) -> bool:
    axes = affine[:3, :3]
    return bool(np.isfinite(affine).all() and abs(np.linalg.det(axes)) > 0.01 * np.linalg.norm(axes, axis=0).prod())


def checked_affine(values: np.ndarray) -> np.ndarray:
    try:
        affine = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ScanError(f"the affine is not a matrix of numbers: {error}") from error
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or not np.allclose(affine[3], (0, 0, 0, 1)):
        raise ScanError("the affine must be a finite 4x4 matrix whose last row is 0, 0, 0, 1")
    if not spans_volume(affine):
        raise ScanError("the scan's axes do not span a volume: a spacing is zero, or two axes are parallel")
    return affine
