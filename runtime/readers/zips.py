"""What Python's zipfile leaves to its caller: limits, safe names, and checksums after a seek."""

import io
import zipfile
from typing import Any

from runtime.errors import ScanError
from runtime.readers.guards import check_file_count, expansion_limit, is_clutter

_SKIP_BYTES = 2**20


class CheckedMember(io.RawIOBase):
    """A member that seeks by reading. From Python 3.12, zipfile's own seek gives up the checksum of a stored one."""

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        self._archive, self._member = archive, member
        self._stream: Any = io.BytesIO()  # For `close`, should the next line raise.
        self._stream = archive.open(member)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(buffer)

    def readall(self) -> bytes:
        return self._stream.read()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._stream.tell(), self._member.file_size)[whence]
        if target < self._stream.tell():
            self._stream.close()
            self._stream = self._archive.open(self._member)
        while (left := target - self._stream.tell()) > 0 and self._stream.read(min(left, _SKIP_BYTES)):
            pass
        return self._stream.tell()

    def close(self) -> None:
        self._stream.close()
        super().close()


def checked_members(archive: zipfile.ZipFile, name: object, size: int) -> dict[tuple[str, ...], zipfile.ZipInfo]:
    """The files, by the parts of their paths."""
    members = archive.infolist()
    check_file_count(len(members), name)
    expanded, limit = sum(member.file_size for member in members), expansion_limit(size)
    if expanded > limit:
        raise ScanError(f"{name} expands to {expanded:,} bytes; the limit for a zip of its size is {limit:,}")
    index: dict[tuple[str, ...], zipfile.ZipInfo] = {}
    for member in members:
        parts = tuple(part for part in member.filename.replace("\\", "/").split("/") if part not in ("", ".", ".."))
        if member.is_dir() or any(map(is_clutter, parts)):
            continue
        # zipfile puts no bound on what one read of the other methods expands to.
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ScanError(f"{name} is encrypted, or not compressed with deflate: unpack it first")
        if index.setdefault(parts, member) is not member:
            raise ScanError(f"{name} holds several files named {member.filename!r}")
    return index
