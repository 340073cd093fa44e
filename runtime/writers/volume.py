"""Voxels on a scan's grid, as NIfTI, NRRD or MetaImage.

All three hold any affine, shear included. The files are written here and not by ITK, which needs a
copy of the volume, compresses several times more slowly, and prints its errors.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from isal import isal_zlib

from runtime.scan import Scan
from runtime.scan.headers import NiftiHeader
from runtime.scan.spaces import FLIP_RAS_LPS
from runtime.segmentation import Segmentation
from runtime.support.endings import ending_of
from runtime.support.files import PathLike, atomic_output

if TYPE_CHECKING:
    from nibabel import Nifti1Header

NIFTI_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
NIFTI1_MAX_SIZE = 32767
# Axes whose cosines are within this of square are rounded, not sheared.
SHEAR_TOLERANCE = 1e-4
NRRD_FLOATS = {"float32": "float", "float64": "double"}
META_TYPES = {
    **{"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONG_LONG", "f4": "FLOAT", "f8": "DOUBLE"},
    **{"u1": "UCHAR", "u2": "USHORT", "u4": "UINT", "u8": "ULONG_LONG"},
}
ZLIB, GZIP = isal_zlib.MAX_WBITS, 16 + isal_zlib.MAX_WBITS
MASKED_OUT_HU = -1024


def write_mask(result: Segmentation, path: PathLike) -> None:
    write_volume(result.scan, result.mask[None], path)


def write_probabilities(result: Segmentation, path: PathLike) -> None:
    assert result.probabilities is not None
    write_volume(result.scan, result.probabilities, path)


def write_masked(result: Segmentation, path: PathLike) -> None:
    voxels, box = result.scan.voxels, result.box
    holds_air = result.is_ct and np.can_cast(np.int16, voxels.dtype)
    masked = np.full_like(voxels, MASKED_OUT_HU if holds_air else 0)
    if box:
        np.copyto(masked[box], voxels[box], where=result.mask[box] > 0)
    write_volume(result.scan, masked[None], path)


def write_volume(scan: Scan, channels: np.ndarray, path: PathLike) -> None:
    """`channels` is [channel, z, y, x]. One channel makes a plain 3D file."""
    ending = ending_of(os.fspath(path))
    with atomic_output(path, scan.files) as partial, partial.open("wb") as file:
        if ending == ".nrrd":
            _write_nrrd(file, scan, channels)
        elif ending == ".mha":
            _write_metaimage(file, scan, channels)
        else:
            parts = _nifti_parts(scan, channels)
            file.writelines(_deflated(parts, GZIP) if ending == ".nii.gz" else parts)


def _deflated(parts: Iterable[bytes], container: int) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(1, wbits=container)
    yield from map(compressor.compress, parts)
    yield compressor.flush()


def _nifti_parts(scan: Scan, channels: np.ndarray) -> Iterator[bytes]:
    header = _nifti_header(scan, channels)
    yield header.binaryblock.ljust(header.get_data_offset(), b"\0")
    for volume in channels:
        yield from (plane.tobytes() for plane in volume)


def _nifti_header(scan: Scan, channels: np.ndarray) -> "Nifti1Header":
    """A new header, so that none of the source's free text, scaling or extensions comes along."""
    from nibabel import Nifti1Header, Nifti2Header

    source = scan.header.fields if isinstance(scan.header, NiftiHeader) else None
    wide = isinstance(source, Nifti2Header) or max(channels.shape) > NIFTI1_MAX_SIZE
    header = Nifti2Header() if wide else Nifti1Header()
    header.set_data_shape(channels.shape[::-1] if len(channels) > 1 else scan.voxels.shape[::-1])
    header.set_data_dtype(channels.dtype)
    header.set_data_offset(header.single_vox_offset)
    if source is not None:
        for field in NIFTI_GEOMETRY:
            header[field] = source[field]
        return header
    cosines = scan.affine[:3, :3] / scan.spacing
    square = np.allclose(cosines.T @ cosines, np.eye(3), rtol=0, atol=SHEAR_TOLERANCE)
    # A qform cannot hold shear, so there it is marked as unset and readers must take the sform.
    header.set_qform(FLIP_RAS_LPS @ scan.affine, "scanner" if square else "unknown")
    header.set_sform(FLIP_RAS_LPS @ scan.affine, "scanner")
    header.set_xyzt_units("mm")
    return header


def _interleaved(channels: np.ndarray) -> Iterator[bytes]:
    return (plane.tobytes() for plane in np.moveaxis(channels, 0, -1))


def _joined(values: Iterable[object], separator: str = " ") -> str:
    return separator.join(map(str, values))


def _write_nrrd(file: BinaryIO, scan: Scan, channels: np.ndarray) -> None:
    *directions, origin = (f"({_joined(column, ',')})" for column in scan.affine[:3].T.tolist())
    axes = [(size, "domain", direction) for size, direction in zip(scan.voxels.shape[::-1], directions, strict=True)]
    if len(channels) > 1:
        axes.insert(0, (len(channels), "vector", "none"))
    sizes, kinds, vectors = map(_joined, zip(*axes, strict=True))
    header = (
        "NRRD0004\n"
        f"type: {NRRD_FLOATS.get(channels.dtype.name, channels.dtype.name)}\n"
        f"dimension: {len(axes)}\n"
        "space: left-posterior-superior\n"
        f"sizes: {sizes}\n"
        f"kinds: {kinds}\n"
        f"space directions: {vectors}\n"
        f"space origin: {origin}\n"
        f"endian: {sys.byteorder}\n"
        "encoding: gzip\n\n"
    )
    file.write(header.encode())
    file.writelines(_deflated(_interleaved(channels), GZIP))


def _write_metaimage(file: BinaryIO, scan: Scan, channels: np.ndarray) -> None:
    data = list(_deflated(_interleaved(channels), ZLIB))
    header = (
        "ObjectType = Image\n"
        "NDims = 3\n"
        "BinaryData = True\n"
        f"BinaryDataByteOrderMSB = {sys.byteorder == 'big'}\n"
        "CompressedData = True\n"
        f"CompressedDataSize = {sum(map(len, data))}\n"
        f"TransformMatrix = {_joined((scan.affine[:3, :3] / scan.spacing).T.flat)}\n"
        f"Offset = {_joined(scan.affine[:3, 3])}\n"
        f"ElementSpacing = {_joined(scan.spacing)}\n"
        f"DimSize = {_joined(scan.voxels.shape[::-1])}\n"
        f"ElementNumberOfChannels = {len(channels)}\n"
        f"ElementType = MET_{META_TYPES[channels.dtype.str[1:]]}\n"
        "ElementDataFile = LOCAL\n"
    )
    file.writelines([header.encode(), *data])
