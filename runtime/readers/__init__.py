"""Scans from files and from other libraries' objects."""

from pathlib import Path

import numpy as np

from runtime.files import PathLike
from runtime.headers import NiftiHeader
from runtime.scan import Scan


def read_scan(source: PathLike) -> Scan:
    import nibabel

    image = nibabel.load(source)
    voxels = np.asanyarray(image.dataobj).T
    return Scan(voxels, np.diag([-1, -1, 1, 1]) @ image.affine, header=NiftiHeader(image.header), files=(Path(source),))
