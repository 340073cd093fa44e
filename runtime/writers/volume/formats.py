"""Each volume format's bytes, in pieces. `channels` is [channel, z, y, x], and `note` a line of ASCII or ""."""

import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from isal import isal_zlib

from runtime.scan import Scan
from runtime.scan.headers import NiftiHeader
from runtime.scan.spaces import FLIP_RAS_LPS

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
MGH_TYPES = {"u1": "u1", "i1": ">i2", "i2": ">i2", "u2": ">i4", "i4": ">i4"}
MGH_HEADER_BYTES, MGH_FOOTER_BYTES, MGH_COMMAND_TAG = 90, 20, 3


def deflated(parts: Iterable[bytes], container: int) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(1, wbits=container)
    yield from map(compressor.compress, parts)
    yield compressor.flush()


def nifti_parts(scan: Scan, channels: np.ndarray, note: str) -> Iterator[bytes]:
    header = _nifti_header(scan, channels)
    header["descrip"] = note.encode()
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


def nrrd_parts(scan: Scan, channels: np.ndarray, fields: Mapping[str, str]) -> Iterator[bytes]:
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
        "encoding: gzip\n"
    )
    own = "".join(f"{key}:={_one_nrrd_line(value)}\n" for key, value in fields.items())
    yield f"{header}{own}\n".encode()
    yield from deflated(_interleaved(channels), GZIP)


def _one_nrrd_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text).replace("\\", "\\\\")


def metaimage_parts(scan: Scan, channels: np.ndarray, note: str) -> Iterator[bytes]:
    data = list(deflated(_interleaved(channels), ZLIB))
    comment = f"Comment = {note}\n" if note else ""
    header = (
        f"{comment}"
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
    yield header.encode()
    yield from data


def mgh_parts(scan: Scan, channels: np.ndarray, note: str) -> Iterator[bytes]:
    from nibabel import MGHImage

    dtype = np.dtype(MGH_TYPES.get(channels.dtype.str[1:], ">f4"))
    shape = channels.shape[::-1] if len(channels) > 1 else scan.voxels.shape[::-1]
    header = MGHImage(np.broadcast_to(np.zeros((), dtype), shape), FLIP_RAS_LPS @ scan.affine).header
    yield header.binaryblock[:MGH_HEADER_BYTES].ljust(header.get_data_offset(), b"\0")
    for volume in channels:
        yield from (plane.astype(dtype).tobytes() for plane in volume)
    yield bytes(MGH_FOOTER_BYTES)
    if note:
        # FreeSurfer lists this tag among the commands that made the file.
        yield struct.pack(">iq", MGH_COMMAND_TAG, len(note) + 1) + note.encode() + b"\0"
