"""MetaImage. ITK's own reader prints to stderr and fills a cut-off file with zeros, so it is not used."""

from functools import partial

import numpy as np

from runtime.errors import ScanError
from runtime.readers.entries import Entry, files_of
from runtime.readers.guards import volume_shape
from runtime.readers.holding import OneVolume
from runtime.readers.volumes.stored import Encoding, header_lines, read_voxels
from runtime.scan.spaces import affine_from, millimetres, unknown_orientation
from runtime.support.endings import Format

_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
_SYNONYMS = {
    "Position": "Offset",
    "Origin": "Offset",
    "Rotation": "TransformMatrix",
    "Orientation": "TransformMatrix",
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}
_MODALITIES = {"MET_MOD_CT": "CT", "MET_MOD_MR": "MR", "MET_MOD_NM": "NM", "MET_MOD_US": "US"}


def open_volume(entry: Entry) -> OneVolume:
    header, start = _read_header(entry)
    sizes = [int(size) for size in header.get("DimSize", "").split()]
    shape = volume_shape(sizes, entry)
    if (channels := int(header.get("ElementNumberOfChannels", 1))) != 1:
        raise ScanError(f"{entry} holds {channels} values a voxel, as colour images do, not one")
    if (code := _TYPES.get(header.get("ElementType", ""))) is None:
        raise ScanError(f"{entry} has the unknown voxel type {header.get('ElementType')!r}")
    affine = _affine(header, len(sizes), entry)

    def is_set(flag: str, default: str = "False") -> bool:
        return header.get(flag, default).startswith(("T", "t", "1"))

    dtype = np.dtype((">" if is_set("BinaryDataByteOrderMSB") else "<") + code)
    encoding: Encoding = "zlib" if is_set("CompressedData") else "raw" if is_set("BinaryData", "True") else "text"
    data_file, start = _voxels_at(entry, header, start)
    header_size = int(header.get("HeaderSize", 0))
    start, skip = (header_size, 0) if header_size > 0 else (start, header_size)
    return OneVolume(
        format=Format.METAIMAGE.value,
        shape=shape,
        affine=affine,
        load=partial(read_voxels, data_file, shape, dtype, encoding, start=start, skip=skip),
        modality=_MODALITIES.get(header.get("Modality", "")),
        files=files_of(entry, data_file),
        warnings=() if "TransformMatrix" in header else (unknown_orientation("LPS"),),
    )


def voxel_file(entry: Entry) -> Entry:
    return _voxels_at(entry, *_read_header(entry))[0]


def _voxels_at(entry: Entry, header: dict[str, str], header_end: int) -> tuple[Entry, int]:
    name = header["ElementDataFile"]
    return (entry, header_end) if name.upper() == "LOCAL" else (entry.data_file(name), 0)


def _read_header(entry: Entry) -> tuple[dict[str, str], int]:
    header = {}
    for line, end in header_lines(entry):
        key, _, value = (part.strip() for part in line.partition("="))
        header[_SYNONYMS.get(key, key)] = value
        if key == "ElementDataFile":
            return header, end
    raise ScanError(f"{entry} is cut short, or is not MetaImage: its header has no ElementDataFile")


def _affine(header: dict[str, str], dimensions: int, entry: Entry) -> np.ndarray:
    def numbers(key: str, default: np.ndarray) -> np.ndarray:
        return np.array(header[key].split(), np.float64).reshape(default.shape) if key in header else default

    spacing = numbers("ElementSpacing", numbers("ElementSize", np.zeros(dimensions)))[:3]
    if not spacing.all():
        raise ScanError(f"{entry} has no voxel size: its header gives no usable ElementSpacing")
    steps = numbers("TransformMatrix", np.eye(dimensions))[:3, :3] * spacing[:, None]
    scale = millimetres(header.get("DistanceUnits", "mm"), entry)
    return affine_from(steps * scale, numbers("Offset", np.zeros(dimensions))[:3] * scale)
