"""Where a NIfTI or Analyze header puts its voxels."""

from typing import Any

import numpy as np
from nibabel import Nifti1Header

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.scan import spans_volume
from runtime.scan.spaces import FLIP_RAS_LPS, affine_from, axes_towards, millimetres, unknown_orientation

_UNITS = {1: "m", 3: "um"}
_ANALYZE_ORIENTATIONS = dict(enumerate(("LAS", "LSA", "ASL", "LPS", "LIA", "AIL")))
_SAME_SIZE = 0.01  # Relative. Forms are often rounded to three decimals.


def settle_space(header: Any, name: object) -> tuple[np.ndarray, tuple[Caveat, ...]]:
    """The affine: the sform, else the qform, as nibabel, FSL and SPM choose; else by Analyze's convention.

    Repairs the header, so that a mask which carries it lies where the scan does.
    """
    voxel_size = np.abs(header["pixdim"][1:4])  # Taken now, since nibabel's repairs turn a zero into 1 mm.
    has_size = bool(np.isfinite(voxel_size).all() and voxel_size.all())
    header.check_fix(error_level=100)
    is_nifti = isinstance(header, Nifti1Header)
    if is_nifti and header["sform_code"] and _is_unset(header):
        header["sform_code"] = 0

    warnings: tuple[Caveat, ...] = ()
    if is_nifti and header["sform_code"]:
        affine = FLIP_RAS_LPS @ header.get_sform()
        if has_size and spans_volume(affine):
            _check_sizes_agree(affine[:3, :3], voxel_size, has_qform=bool(header["qform_code"]), name=name)
    elif not has_size:
        raise ScanError(f"{name} has no usable voxel size: its header gives {voxel_size.tolist()}")
    elif is_nifti and header["qform_code"]:
        affine = FLIP_RAS_LPS @ header.get_qform()
    else:
        orient = 0 if is_nifti else int.from_bytes(header["orient"].item())
        sides = _ANALYZE_ORIENTATIONS.get(orient, _ANALYZE_ORIENTATIONS[0])
        affine, warnings = affine_from(axes_towards(sides) * voxel_size[:, None]), (unknown_orientation(sides),)
    if is_nifti:
        affine[:3] *= millimetres(_UNITS.get(int(header["xyzt_units"]) & 7, "mm"), name)
    return affine, warnings


def _is_unset(header: Any) -> bool:
    """Whether the sform was never filled in, or is no grid and has a qform to stand in for it."""
    sform = header.get_sform()
    return not sform[:3, :3].any() or bool(header["qform_code"] and not spans_volume(sform))


def _check_sizes_agree(axes: np.ndarray, voxel_size: np.ndarray, *, has_qform: bool, name: object) -> None:
    along = np.linalg.norm(axes, axis=0)
    # Without a qform, the other size counts only against an sform that looks like a default.
    if not has_qform and not np.allclose(along, 1):
        return
    # Where the grid is sheared, some writers state the distance across the slices.
    across = 1 / np.linalg.norm(np.linalg.inv(axes), axis=1)
    if ((voxel_size > along * (1 + _SAME_SIZE)) | (voxel_size < across * (1 - _SAME_SIZE))).any():
        first, second = (" x ".join(f"{side:.4g}" for side in size) for size in (along, voxel_size))
        raise ScanError(
            f"{name} gives two voxel sizes, {first} in its sform and {second} in its "
            f"{'qform' if has_qform else 'pixdim'}: correct the wrong one, or set its form's code to 0"
        )
