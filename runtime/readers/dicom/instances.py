"""DICOM instances: their tags, parsed once, and where their pixel data lies."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.filereader import read_dataset
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ImplicitVRLittleEndian

from runtime.errors import ScanError
from runtime.readers.dicom.tags import text
from runtime.readers.entries import Entry
from runtime.readers.formats import DICOM_MARK, DICOM_PREAMBLE_BYTES
from runtime.readers.guards import expansion_limit, refusing
from runtime.readers.volumes.stored import Inflater

FLOAT_PIXEL_TAGS = (0x7FE00008, 0x7FE00009)
UNDEFINED_LENGTH = 0xFFFFFFFF

_PIXEL_TAGS = frozenset((*FLOAT_PIXEL_TAGS, 0x7FE00010))
_STANDARD_UID_ROOT = "1.2.840.10008."
_BARE_DEFLATE = -15


@dataclass(frozen=True, eq=False, repr=False)
class Instance:
    """`source` is the file, or the pixel data itself. `pixel_tag` is None where there is no pixel data."""

    tags: Dataset
    name: str
    source: Entry | bytes
    syntax: str
    pixel_tag: int | None
    pixel_bytes: int
    pixel_offset: int = 0

    @contextmanager
    def pixel_data(self) -> Iterator[IO[bytes]]:
        """A stream that stands at the first byte of the pixel data's value."""
        with (
            refusing(self.name),
            self.source.open() if isinstance(self.source, Entry) else io.BytesIO(self.source) as raw,
        ):
            stream = raw
            if isinstance(self.source, Entry) and self.syntax == DeflatedExplicitVRLittleEndian:
                _read_meta(raw)
                stream = _inflated(raw, self.source)
            stream.seek(self.pixel_offset)
            yield stream


def from_file(entry: Entry) -> Instance | None:
    """None for a file that says it is no image, such as a report or a DICOMDIR."""
    with refusing(entry), entry.open() as stream:
        meta = _read_meta(stream)
        if _is_no_image(text(meta, "MediaStorageSOPClassUID")):
            return None
        syntax = text(meta, "TransferSyntaxUID") or _syntax_without_meta(stream)
        body: Any = _inflated(stream, entry) if syntax == DeflatedExplicitVRLittleEndian else stream
        pixels: list[int] = []

        def at_pixels(tag: int, _: str | None, length: int) -> bool:
            if int(tag) in _PIXEL_TAGS:
                pixels[:] = tag, length, body.tell()
                return True
            return False

        tags = read_dataset(body, syntax == ImplicitVRLittleEndian, syntax != ExplicitVRBigEndian, stop_when=at_pixels)
        tags.file_meta = FileMetaDataset(meta)
        if _is_no_image(text(tags, "SOPClassUID")):
            return None
        if not pixels or not pixels[1]:
            return Instance(tags, str(entry), entry, syntax, None, 0)
        return Instance(tags, str(entry), entry, syntax, *pixels)


def from_dataset(dataset: Dataset, name: str) -> Instance | None:
    with refusing(name):
        if _is_no_image(text(dataset, "SOPClassUID")):
            return None
        syntax = text(getattr(dataset, "file_meta", Dataset()), "TransferSyntaxUID")
        if not syntax and dataset.original_encoding[1] is False:
            syntax = ExplicitVRBigEndian
        tag = next((tag for tag in _PIXEL_TAGS if tag in dataset), None)
        element: Any = None if tag is None else dataset.get_item(tag)
        if element is None or not element.value:
            return Instance(dataset, name, b"", syntax, None, 0)
        encapsulated = element.length == UNDEFINED_LENGTH if element.is_raw else element.is_undefined_length
        return Instance(
            dataset, name, element.value, syntax, tag, UNDEFINED_LENGTH if encapsulated else len(element.value)
        )


def sop_class(tags: Dataset) -> str:
    return text(tags, "SOPClassUID") or text(getattr(tags, "file_meta", tags), "MediaStorageSOPClassUID")


def is_image_class(uid: str) -> bool:
    return "Image Storage" in _standard_name(uid)


def _is_no_image(uid: str) -> bool:
    """Blank, private and unknown classes get the benefit of the doubt."""
    return "Storage" in _standard_name(uid) and not is_image_class(uid)


@lru_cache(maxsize=64)
def _standard_name(uid: str) -> str:
    return UID(uid).name if uid.startswith(_STANDARD_UID_ROOT) else ""


def _read_meta(stream: Any) -> Dataset:
    head = stream.read(DICOM_PREAMBLE_BYTES + len(DICOM_MARK))
    if head[DICOM_PREAMBLE_BYTES:] != DICOM_MARK:
        stream.seek(len(DICOM_MARK) if head.startswith(DICOM_MARK) else 0)
    return read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)


def _syntax_without_meta(stream: Any) -> str:
    """Only the byte order matters: pydicom notices explicit VR by itself."""
    return ExplicitVRBigEndian if stream.peek(2).startswith(b"\x00\x08") else ImplicitVRLittleEndian


def _inflated(stream: IO[bytes], entry: Entry) -> IO[bytes]:
    """pydicom would inflate the file without any limit."""
    limit, plain, inflater = expansion_limit(entry.size), io.BytesIO(), Inflater(stream, _BARE_DEFLATE)
    while piece := inflater.read(2**20):
        plain.write(piece)
        if plain.tell() > limit:
            raise ScanError(f"{entry} expands past {limit:,} bytes, which is the limit for a file of its size")
    plain.seek(0)
    return plain
