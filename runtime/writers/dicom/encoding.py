"""Little-endian DICOM as bytes. Thousands of frames repeat a few pieces, so each is encoded once and then joined."""

import struct
from collections.abc import Iterable

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag
from pydicom.uid import UID

from runtime.errors import OutputError

ITEM = struct.pack("<HH", 0xFFFE, 0xE000)
MAX_VALUE_BYTES = 2**32 - 2
LONG_HEADERS = ("SQ", "OB")


class Encoder:
    def __init__(self, syntax: UID, charset: str = "") -> None:
        self._implicit, self._charset = syntax.is_implicit_VR, charset.split("\\")
        self._heads: dict[str, tuple[bytes, str]] = {}

    def dataset(self, dataset: Dataset) -> bytes:
        buffer = DicomBytesIO()
        buffer.is_implicit_VR, buffer.is_little_endian = self._implicit, True
        write_dataset(buffer, dataset, self._charset)
        return buffer.getvalue()

    def head(self, keyword: str, length: int, representation: str | None = None) -> bytes:
        """What stands before a value of `length` bytes."""
        if length > MAX_VALUE_BYTES:
            raise OutputError(f"this mask needs {length:,} bytes of {keyword}; DICOM's limit is {MAX_VALUE_BYTES:,}")
        if keyword not in self._heads:
            self._heads[keyword] = self._head_form(keyword, representation or dictionary_VR(keyword))
        start, length_format = self._heads[keyword]
        return start + struct.pack(length_format, length)

    def element(self, keyword: str, value: bytes) -> bytes:
        """Text of an odd length is padded with a space."""
        value += b" " * (len(value) % 2)
        return self.head(keyword, len(value)) + value

    def sequence(self, keyword: str, items: Iterable[bytes]) -> bytes:
        """Each item is its encoded elements, in the order of their tags."""
        return self.element(keyword, b"".join(map(item, items)))

    def sequence_in_pieces(self, keyword: str, items: Iterable[bytes]) -> list[bytes]:
        """As `sequence`, without the copies that joining would make."""
        pieces = list(map(item, items))
        return [self.head(keyword, sum(map(len, pieces))), *pieces]

    def _head_form(self, keyword: str, representation: str) -> tuple[bytes, str]:
        tag = Tag(keyword)
        start = struct.pack("<HH", tag.group, tag.element)
        if self._implicit:
            return start, "<I"
        return start + representation.encode(), "<2xI" if representation in LONG_HEADERS else "<H"


def item(content: bytes) -> bytes:
    return ITEM + struct.pack("<I", len(content)) + content
