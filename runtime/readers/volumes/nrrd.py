"""NRRD, with its voxels attached or in one data file."""

from functools import partial
from typing import Any

import nrrd
import numpy as np

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers.entries import Entry, files_of
from runtime.readers.guards import MAX_HEADER_BYTES, volume_shape
from runtime.readers.holding import OneVolume
from runtime.readers.volumes.stored import Encoding, header_lines, read_voxels
from runtime.scan.spaces import affine_from, axes_towards, millimetres, unknown_orientation
from runtime.support.endings import Format

_TYPE_NAMES = {
    "i1": "signed char,int8,int8_t",
    "u1": "uchar,unsigned char,uint8,uint8_t",
    "i2": "short,short int,signed short,signed short int,int16,int16_t",
    "u2": "ushort,unsigned short,unsigned short int,uint16,uint16_t",
    "i4": "int,signed int,int32,int32_t",
    "u4": "uint,unsigned int,uint32,uint32_t",
    "i8": "longlong,long long,long long int,signed long long,signed long long int,int64,int64_t",
    "u8": "ulonglong,unsigned long long,unsigned long long int,uint64,uint64_t",
    "f4": "float",
    "f8": "double",
}
_TYPES = {name: code for code, names in _TYPE_NAMES.items() for name in names.split(",")}
_ENCODINGS: dict[str, Encoding] = {
    "raw": "raw",
    "gzip": "gzip",
    "gz": "gzip",
    "bzip2": "bzip2",
    "bz2": "bzip2",
    "ascii": "text",
    "text": "text",
    "txt": "text",
}
_SPACES = {
    "right-anterior-superior": "RAS",
    "left-anterior-superior": "LAS",
    "left-posterior-superior": "LPS",
    "scanner-xyz": "LPS",
    "ras": "RAS",
    "las": "LAS",
    "lps": "LPS",
}
_SPATIAL_KINDS = ("domain", "space", "???", "none")


def open_volume(entry: Entry) -> OneVolume:
    header, start = _read_header(entry)
    if missing := {"sizes", "type", "encoding"} - header.keys():
        raise ScanError(f"the header of {entry} is incomplete: it has no {', '.join(sorted(missing))}")
    sizes = header["sizes"]
    kinds = header.get("kinds", ["domain"] * len(sizes))
    axes = [axis for axis, kind in enumerate(kinds) if kind.lower() in _SPATIAL_KINDS]
    if len(axes) < len(sizes) and np.delete(sizes, axes).max() > 1:
        raise ScanError(f"{entry} holds several values a voxel (its axes are {', '.join(kinds)}), not one volume")
    if "spacedirections" in header:
        axes = [axis for axis in axes if np.isfinite(header["spacedirections"][axis]).all()]
    shape = volume_shape([*sizes[axes], *(size for size in np.delete(sizes, axes) if len(axes) > 2)], entry)
    affine, warnings = _affine(header, axes[:3], entry)

    code, encoding = _TYPES.get(header["type"].lower()), _ENCODINGS.get(header["encoding"].lower())
    if code is None or encoding is None:
        raise ScanError(f"{entry} holds {header['type']!r} voxels as {header['encoding']!r}, which cannot be read")
    dtype = np.dtype((">" if header.get("endian", "").lower() == "big" else "<") + code)
    data_file, start = _voxels_at(entry, header, start)
    start = _after_lines(data_file, start, header.get("lineskip", 0))
    return OneVolume(
        format=Format.NRRD.value,
        shape=shape,
        affine=affine,
        load=partial(read_voxels, data_file, shape, dtype, encoding, start=start, skip=header.get("byteskip", 0)),
        files=files_of(entry, data_file),
        warnings=warnings,
    )


def voxel_file(entry: Entry) -> Entry:
    return _voxels_at(entry, *_read_header(entry))[0]


def _voxels_at(entry: Entry, header: dict[str, Any], header_end: int) -> tuple[Entry, int]:
    return (entry.data_file(header["datafile"]), 0) if "datafile" in header else (entry, header_end)


def _read_header(entry: Entry) -> tuple[dict[str, Any], int]:
    """The fields, named without spaces since the format allows both spellings, and where the header ends."""
    lines, end = [], 0
    for line, end in header_lines(entry):  # noqa: B007
        if not line:
            break
        if ":=" not in line:  # Free key-value pairs may repeat, or shadow a field.
            lines.append(line)
    if not lines:
        raise ScanError(f"{entry} has no NRRD header")
    return {field.replace(" ", ""): value for field, value in nrrd.read_header(lines).items()}, end


def _after_lines(entry: Entry, start: int, count: int) -> int:
    with entry.open() as stream:
        stream.seek(start)
        for _ in range(count):
            if not stream.readline(MAX_HEADER_BYTES):
                raise EOFError
        return stream.tell()


def _affine(header: dict[str, Any], axes: list[int], entry: Entry) -> tuple[np.ndarray, tuple[Caveat, ...]]:
    sides = _SPACES.get(header.get("space", "").lower().removesuffix("-time").removesuffix("t"))
    if "spacedirections" in header:
        steps = np.array([header["spacedirections"][axis][:3] for axis in axes])
        units = header.get("spaceunits", ["mm"] * 3)[:3]
    elif "spacings" in header:
        steps, sides = np.diag(header["spacings"][axes]), None
        units = [header["units"][axis] if "units" in header else "mm" for axis in axes]
    else:
        raise ScanError(f"{entry} has no voxel size: its header gives neither space directions nor spacings")
    to_lps = axes_towards(sides or "LPS") * [millimetres(unit, entry) for unit in units]
    origin = np.nan_to_num(header.get("spaceorigin", np.zeros(3))[:3])
    return affine_from(steps @ to_lps, origin @ to_lps), () if sides else (unknown_orientation("LPS"),)
