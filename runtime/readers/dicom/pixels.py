"""The stored values of an instance's frames, from raw or compressed pixel data."""

import struct
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import IO, Any

import numpy as np
from pydicom import uid
from pydicom.encaps import generate_frames

from runtime.errors import ScanError
from runtime.readers.dicom.instances import FLOAT_PIXEL_TAGS, UNDEFINED_LENGTH, Instance
from runtime.readers.dicom.tags import integer
from runtime.readers.entries import Entry
from runtime.readers.guards import refusing
from runtime.readers.volumes.stored import read_array, verify_checksum

_END_OF_FRAGMENTS = b"\xfe\xff\xdd\xe0\0\0\0\0"
_END_OF_IMAGE = b"\xff\xd9"
_LONGEST_PADDING = 16
_JPEG2000_SIZE_MARKER = b"\xff\x4f\xff\x51"
_JPEG2000_DEPTH_OFFSET = 42
_JPEG_LS_FRAME_MARKER = b"\xff\xf7\x00\x0b"
_CODECS = {
    uid.RLELossless: "dicomrle",
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k"),
}
READABLE_SYNTAXES = (*uid.UncompressedTransferSyntaxes, *_CODECS)


def is_compressed(instance: Instance) -> bool:
    return instance.pixel_bytes == UNDEFINED_LENGTH or instance.syntax in _CODECS


def stored_frames(instance: Instance, wanted: Collection[int]) -> Iterator[tuple[int, Callable[[], np.ndarray]]]:
    """The frames with these indices, from 0, in stored order. Each is decoded by one call, from any thread."""
    tags = instance.tags

    def values_of(frame: np.ndarray | bytes) -> np.ndarray:
        with refusing(instance.name):
            if isinstance(frame, np.ndarray):
                values, bits = frame, bits_stored
            else:
                values = _decode(frame, instance.syntax, shape, dtype)
                bits = _precision(frame, instance.syntax) or bits_stored
            if (unused_bits := 8 * dtype.itemsize - bits) > 0 and dtype.kind != "f":
                # Drops overlays kept in the high bits, and extends the sign of signed values.
                values <<= unused_bits
                values >>= unused_bits
            return values

    with instance.pixel_data() as stream:
        shape, dtype = (integer(tags, "Rows"), integer(tags, "Columns")), _stored_type(instance)
        count = integer(tags, "NumberOfFrames") or 1
        bits_stored = integer(tags, "BitsStored") or 8 * dtype.itemsize
        for index, frame in (
            _compressed_frames(instance, stream, count, wanted)
            if is_compressed(instance)
            else _raw_frames(instance, stream, (count, *shape), dtype, sorted(wanted))
        ):
            yield index, partial(values_of, frame)
        verify_checksum(stream)


def _stored_type(instance: Instance) -> np.dtype:
    bits = integer(instance.tags, "BitsAllocated")
    if bits not in (8, 16, 32, 64):
        raise ScanError(f"{instance.name} stores {bits} bits a pixel; a scan has 8, 16, 32 or 64")
    is_signed = integer(instance.tags, "PixelRepresentation")
    kind = "f" if instance.pixel_tag in FLOAT_PIXEL_TAGS else "i" if is_signed else "u"
    return np.dtype(f"{'>' if instance.syntax == uid.ExplicitVRBigEndian else '<'}{kind}{bits // 8}")


def _raw_frames(
    instance: Instance, stream: IO[bytes], shape: tuple[int, int, int], dtype: np.dtype, wanted: list[int]
) -> Iterator[tuple[int, np.ndarray]]:
    count, rows, columns = shape
    frame_bytes = rows * columns * dtype.itemsize
    spare = (instance.pixel_bytes - count * frame_bytes) // dtype.itemsize
    if spare < 0:
        raise EOFError
    # Padding is harmless, but whole frames or columns to spare mean a wrong header and a scrambled picture.
    if spare >= rows * columns or (spare % rows == 0 and spare % columns != 0):
        raise ScanError(f"{instance.name} holds more pixel data than its {columns}x{rows} frames account for")
    for index in wanted:
        stream.seek(instance.pixel_offset + index * frame_bytes)
        yield index, read_array(stream, (rows, columns), dtype)


def _compressed_frames(
    instance: Instance, stream: IO[bytes], count: int, wanted: Collection[int]
) -> Iterator[tuple[int, bytes]]:
    if not instance.syntax:
        raise ScanError(f"{instance.name} is compressed, but has no file_meta.TransferSyntaxUID to say how")
    if instance.syntax not in _CODECS:
        raise ScanError(f"{instance.name} uses a compression that cannot be read: {uid.UID(instance.syntax).name!r}")
    data = stream.read()
    if isinstance(instance.source, Entry) and data.rfind(_END_OF_FRAGMENTS) < 0:
        raise EOFError
    remaining = set(wanted)
    for index, encoded in enumerate(generate_frames(data, number_of_frames=count)):
        if index in remaining:
            remaining.remove(index)
            yield index, encoded
    if remaining:
        raise EOFError


def _decode(encoded: bytes, syntax: str, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    import imagecodecs

    codec = _CODECS[uid.UID(syntax)]
    # A buffer of the header's size keeps the codec from allocating whatever its own stream claims.
    buffer: Any = bytearray(shape[0] * shape[1] * dtype.itemsize)
    if codec == "dicomrle":
        return np.frombuffer(imagecodecs.dicomrle_decode(encoded, dtype, out=buffer), dtype).reshape(shape)
    if _END_OF_IMAGE not in encoded.rstrip(b"\0")[-_LONGEST_PADDING:]:
        raise EOFError  # libjpeg would fill the rest with grey.
    if codec == "jpeg2k":
        right, bottom, left, top = struct.unpack_from(">4I", encoded, encoded.index(_JPEG2000_SIZE_MARKER) + 8)
        _check_shape((bottom - top, right - left), shape)  # OpenJPEG decodes before it looks at the buffer.
    values = getattr(imagecodecs, f"{codec}_decode")(encoded, out=buffer)
    _check_shape(values.shape, shape)
    return values.astype(dtype, copy=False)


def _precision(encoded: bytes, syntax: str) -> int | None:
    """The bits of each value, where the codestream overrules the header's BitsStored."""
    codec = _CODECS[uid.UID(syntax)]
    if codec == "jpeg2k":
        depth = encoded[encoded.index(_JPEG2000_SIZE_MARKER) + _JPEG2000_DEPTH_OFFSET]
        return depth % 128 + 1  # Its top bit is the sign.
    if codec == "jpegls":
        return encoded[encoded.index(_JPEG_LS_FRAME_MARKER) + len(_JPEG_LS_FRAME_MARKER)]
    return None


def _check_shape(found: tuple[int, ...], expected: tuple[int, int]) -> None:
    if found != expected:
        raise ValueError(f"its compressed frame has the shape {found}, but its header says {expected}")
