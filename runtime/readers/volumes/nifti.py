"""NIfTI-1, NIfTI-2 and Analyze 7.5, as one file or as a header and image pair."""

from typing import Any

import numpy as np
from nibabel import Nifti1Header, Nifti2Header, Spm2AnalyzeHeader

from runtime.errors import ScanError
from runtime.readers.entries import Entry, files_of
from runtime.readers.formats import pair_member
from runtime.readers.guards import volume_shape
from runtime.readers.holding import OneVolume
from runtime.readers.values import rescaled
from runtime.readers.volumes.nifti_space import settle_space
from runtime.readers.volumes.stored import Encoding, decoded, gzip_or_raw, read_voxels
from runtime.scan.headers import NiftiHeader
from runtime.support.endings import Format


def voxel_file(entry: Entry) -> Entry:
    return pair_member(entry, ".img") or entry


def open_volume(entry: Entry) -> OneVolume:
    header_file = pair_member(entry, ".hdr") or entry
    header = _read_header(header_file)
    shape = volume_shape(header["dim"][1 : 1 + max(header["dim"][0], 0)], entry)
    affine, warnings = settle_space(header, entry)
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
        stored = read_voxels(data_file, shape, dtype, _encoding(data_file), skip=offset)
        return rescaled(stored, slope or 1, intercept or 0)

    return OneVolume(
        format=Format.NIFTI.value if is_nifti else "Analyze",
        shape=shape,
        affine=affine,
        load=load,
        header=kept_header(header) if is_nifti else None,
        files=files_of(header_file, data_file),
        warnings=warnings,
    )


def kept_header(header: Any) -> NiftiHeader:
    """Takes from the header what held only for the source's own voxels and file."""
    header.set_slope_inter(None, None)
    header.set_data_offset(0)
    header["magic"] = header.single_magic
    return NiftiHeader(header)


def _encoding(entry: Entry) -> Encoding:
    # An .img has no header, so its first voxel may look like the gzip mark.
    return "raw" if entry.path.suffix.lower() == ".img" else gzip_or_raw(entry)


def _read_header(entry: Entry) -> Any:
    with decoded(entry, _encoding(entry)) as stream:
        block = stream.read(Nifti2Header.sizeof_hdr)
    kinds = (Nifti2Header, Nifti1Header, Spm2AnalyzeHeader)
    if (kind := next((kind for kind in kinds if kind.may_contain_header(block)), None)) is None:
        raise ScanError(f"{entry} is cut short, or has no NIfTI or Analyze header")
    header: Any = kind(block[: kind.sizeof_hdr], check=False)
    if header.get_value_label("datatype").startswith("<unknown"):
        raise ScanError(f"{entry} has the unknown voxel type {header['datatype']}")
    # Writers leave 0 in the sizes that they do not use, and NaN for an intercept that they do not need.
    unused_sizes = header["dim"][4:]
    unused_sizes[unused_sizes == 0] = 1
    if isinstance(header, Nifti1Header) and np.isnan(header["scl_inter"]):
        header["scl_inter"] = 0
    return header
