"""A received data set as a file, and its place in the spool."""

import io
import struct
import zlib
from collections.abc import Iterator

from pydicom.filereader import read_dataset
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ImplicitVRLittleEndian
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID

from runtime.readers.formats import DICOM_MARK, DICOM_PREAMBLE_BYTES
from runtime.service.dicom.wire import Request, padded
from runtime.service.intake import Place
from runtime.service.refusals import RefusalError
from runtime.service.spool import digest

# The UIDs come early in a data set. What follows this much goes to disk without being held.
HEAD_BYTES = 2**23
_INSTANCE, _PATIENT, _STUDY, _SERIES = 0x00080018, 0x00100020, 0x0020000D, 0x0020000E
_PLACING_TAGS = [_INSTANCE, _PATIENT, _STUDY, _SERIES]


def head_of(pieces: Iterator[bytes]) -> bytes:
    taken, size = [], 0
    for piece in filter(None, pieces):
        taken.append(piece)
        if (size := size + len(piece)) >= HEAD_BYTES:
            break
    return b"".join(taken)


def place_of(head: bytes, syntax: UID) -> Place:
    """Anonymisers sometimes give two patients the same UIDs, so a study is also told by its patient's ID."""
    try:
        instance, patient, study, series = _placing_values(head, syntax)
    except Exception as error:
        raise RefusalError("unreadable", "the data set cannot be parsed") from error
    if not (instance and study and series):
        raise RefusalError("no_uid", "the study, series or instance UID is missing")
    return Place(study=digest(study, patient), series=digest(series), instance=digest(instance))


def file_header(request: Request, syntax: UID) -> bytes:
    """The preamble and file meta. pydicom's writer would take longer than receiving the slice."""
    uids = {
        0x0002: request.sop_class,
        0x0003: request.sop_instance,
        0x0010: syntax.encode(),
        0x0012: PYNETDICOM_IMPLEMENTATION_UID.encode(),
    }
    body = struct.pack("<HH2s2xIBB", 2, 0x0001, b"OB", 2, 0, 1)
    body += b"".join(_meta_element(number, b"UI", padded(value)) for number, value in uids.items())
    return bytes(DICOM_PREAMBLE_BYTES) + DICOM_MARK + _meta_element(0, b"UL", struct.pack("<I", len(body))) + body


def _meta_element(number: int, representation: bytes, value: bytes) -> bytes:
    return struct.pack("<HH2sH", 2, number, representation, len(value)) + value


def _placing_values(head: bytes, syntax: UID) -> list[bytes]:
    if syntax == DeflatedExplicitVRLittleEndian:
        head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(head, HEAD_BYTES)
    tags = read_dataset(
        io.BytesIO(head),
        is_implicit_VR=syntax == ImplicitVRLittleEndian,
        is_little_endian=syntax != ExplicitVRBigEndian,
        stop_when=lambda tag, *_: int(tag) > _SERIES,
        specific_tags=list(_PLACING_TAGS),
    )
    elements = (tags.get_item(tag, keep_deferred=True) for tag in _PLACING_TAGS)
    return [bytes(element.value or b"").strip(b"\0 ") if element else b"" for element in elements]
