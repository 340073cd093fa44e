"""A nibabel image that the application already holds."""

from pathlib import Path
from typing import Any

import numpy as np
from nibabel import AnalyzeHeader, Nifti1Header
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.orientations import aff2axcodes

from runtime.errors import ScanError
from runtime.readers.guards import volume_shape
from runtime.readers.holding import OneVolume
from runtime.readers.values import rescaled
from runtime.readers.volumes.nifti import kept_header
from runtime.readers.volumes.nifti_space import settle_space
from runtime.scan.spaces import FLIP_RAS_LPS, unknown_orientation

_NAME = "the nibabel image"


def open_image(image: Any) -> OneVolume:
    shape = volume_shape(image.shape, _NAME)
    header, kept = image.header.copy(), None
    if isinstance(header, Nifti1Header):
        # An affine that was changed in place reaches the header only when nibabel saves the image.
        if image.affine is not None and not np.allclose(image.affine, header.get_best_affine(), equal_nan=True):
            header.set_sform(image.affine, code="aligned")
            header["qform_code"], header["pixdim"][1:4] = 0, voxel_sizes(image.affine)
        affine, warnings = settle_space(header, _NAME)
        kept = kept_header(header)
    elif image.affine is None:
        raise ScanError(f"{_NAME} has no affine")
    else:
        affine = FLIP_RAS_LPS @ image.affine
        is_analyze = isinstance(header, AnalyzeHeader)
        warnings = (unknown_orientation("".join(aff2axcodes(image.affine))),) if is_analyze else ()
    return OneVolume(
        format="nibabel",
        shape=shape,
        affine=affine,
        load=lambda: _voxels(image.dataobj, shape),
        header=kept,
        files=tuple(Path(file.filename).absolute() for file in image.file_map.values() if file.filename),
        warnings=warnings,
    )


def _voxels(data: Any, shape: tuple[int, int, int]) -> np.ndarray:
    """A copy, since the application's array or mapped file may change. nibabel's own scaling gives float64."""
    is_stored = type(data) is ArrayProxy
    voxels = np.array(np.asanyarray(data.get_unscaled() if is_stored else data).T, order="C").reshape(shape)
    if not is_stored:
        return voxels
    return rescaled(voxels.astype(voxels.dtype.newbyteorder("="), copy=False), data.slope, data.inter)
