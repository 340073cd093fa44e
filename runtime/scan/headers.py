"""What a `Scan` remembers of its source, so that outputs can carry its geometry over unchanged."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from nibabel import Nifti1Header
    from pydicom import Dataset


@dataclass(frozen=True, eq=False, repr=False)
class NiftiHeader:
    """The header of a NIfTI-1 or NIfTI-2 file, whose axes (i, j, k) are the scan's (x, y, z)."""

    fields: "Nifti1Header"


@dataclass(frozen=True, eq=False, repr=False)
class DicomFrame:
    """One stored slice: its instance's tags (pixel data may be absent), and its number there, from 1.

    `number` is None in a single-frame instance. `position` is its first pixel's centre in LPS mm.
    """

    instance: "Dataset"
    number: int | None
    position: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class DicomHeader:
    """The frames of one volume, in the order of the scan's z. Their columns and rows are its x and y.

    Unless `resampled`, frame `i` is `scan.voxels[i]`. Otherwise the series was uneven, and a frame
    lies where the inverse of `scan.affine` takes its position, in general between two slices.
    """

    frames: tuple[DicomFrame, ...]
    resampled: bool
