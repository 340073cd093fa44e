"""NIfTI-1, NIfTI-2 and Analyze 7.5, as one file or as a header and image pair."""

from typing import Any

import numpy as np
from nibabel import Nifti1Header, Nifti2Header, Spm2AnalyzeHeader

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers.entries import Entry, files_of
from runtime.readers.formats import pair_member
from runtime.readers.guards import volume_shape
from runtime.readers.holding import OneVolume
from runtime.readers.values import rescaled_volume
from runtime.readers.volumes.stored import GZIP_MAGIC, Encoding, decoded, read_voxels
from runtime.scan.headers import NiftiHeader
from runtime.scan.spaces import FLIP_RAS_LPS, affine_from, axes_towards, millimetres, unknown_orientation
from runtime.support.endings import Format

_UNITS = {1: "m", 3: "um"}
_ANALYZE_ORIENTATIONS = dict(enumerate(("LAS", "LSA", "ASL", "LPS", "LIA", "AIL")))


def voxel_file(entry: Entry) -> Entry:
    return pair_member(entry, ".img") or entry


def open_volume(entry: Entry) -> OneVolume:
    header_file = pair_member(entry, ".hdr") or entry
    header = _read_header(header_file)
    shape = volume_shape(header["dim"][1 : 1 + max(header["dim"][0], 0)], entry)
    voxel_size = np.abs(header["pixdim"][1:4])  # Taken now, since nibabel's repairs turn a zero into 1 mm.
    header.check_fix(error_level=100)
    affine, warnings = _affine(header, voxel_size, entry)
    dtype = header.get_data_dtype()
    if dtype.kind not in "uif":
        raise ScanError(f"{entry} holds {header.get_value_label('datatype')} voxels, not one real number each")

    is_nifti = isinstance(header, Nifti1Header)
    data_file = voxel_file(entry)
    offset = header.get_data_offset()
    if is_nifti and data_file == header_file:
        offset = max(offset, header.single_vox_offset)
    elif data_file == header_file:
        raise ScanError(f"{entry} lacks the NIfTI mark: it is damaged, or is an Analyze header under another name")
    slope, intercept = header.get_slope_inter()

    def load() -> np.ndarray:
        voxels = read_voxels(data_file, shape, dtype, _encoding(data_file), skip=offset)
        if slope is None or (slope == 1 and not intercept):
            return voxels
        return rescaled_volume(shape, ((z, plane, slope, intercept or 0) for z, plane in enumerate(voxels)))

    if is_nifti:
        header.set_slope_inter(None, None)
        header.set_data_offset(0)
        header["magic"] = header.single_magic
    return OneVolume(
        format=Format.NIFTI.value if is_nifti else "Analyze",
        shape=shape,
        affine=affine,
        load=load,
        header=NiftiHeader(header) if is_nifti else None,
        files=files_of(header_file, data_file),
        warnings=warnings,
    )


def _encoding(entry: Entry) -> Encoding:
    # An .img has no header, so its first voxel may look like the gzip mark.
    if entry.path.suffix.lower() == ".img":
        return "raw"
    with entry.open() as stream:
        return "gzip" if stream.read(2) == GZIP_MAGIC else "raw"


def _read_header(entry: Entry) -> Any:
    with decoded(entry, _encoding(entry)) as stream:
        block = stream.read(Nifti2Header.sizeof_hdr)
    for kind in (Nifti2Header, Nifti1Header, Spm2AnalyzeHeader):
        if kind.may_contain_header(block):
            header = kind(block[: kind.sizeof_hdr], check=False)
            if header.get_value_label("datatype").startswith("<unknown"):
                raise ScanError(f"{entry} has the unknown voxel type {header['datatype']}")
            return header
    raise ScanError(f"{entry} is cut short, or has no NIfTI or Analyze header")


def _affine(header: Any, voxel_size: np.ndarray, entry: Entry) -> tuple[np.ndarray, tuple[Caveat, ...]]:
    """The sform, else the qform, as nibabel, FSL and SPM choose; else Analyze's convention."""
    is_nifti = isinstance(header, Nifti1Header)
    warnings: tuple[Caveat, ...] = ()
    if is_nifti and header["sform_code"]:
        affine = FLIP_RAS_LPS @ header.get_sform()
    elif not (voxel_size > 0).all():
        raise ScanError(f"{entry} has no usable voxel size: its header gives {voxel_size.tolist()}")
    elif is_nifti and header["qform_code"]:
        affine = FLIP_RAS_LPS @ header.get_qform()
    else:
        orient = 0 if is_nifti else int.from_bytes(header["orient"].item())
        sides = _ANALYZE_ORIENTATIONS.get(orient, _ANALYZE_ORIENTATIONS[0])
        affine, warnings = affine_from(axes_towards(sides) * voxel_size[:, None]), (unknown_orientation(sides),)
    if is_nifti:
        affine[:3] *= millimetres(_UNITS.get(int(header["xyzt_units"]) & 7, "mm"), entry)
    return affine, warnings
