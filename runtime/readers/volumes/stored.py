"""A block of voxels in a file, plain or compressed, read straight into its array."""

import bz2
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal

import numpy as np
from isal import igzip, isal_zlib

from runtime.errors import ScanError
from runtime.readers.entries import Entry
from runtime.readers.formats import GZIP_MARK
from runtime.readers.guards import MAX_HEADER_BYTES, expansion_limit, refusing
from runtime.support.memory import zeros

Encoding = Literal["raw", "gzip", "zlib", "bzip2", "text"]

_CHUNK_BYTES = 2**20
_DEFLATE_BEST_RATIO = 1032
_ZLIB_OR_GZIP_WRAPPER = 32 + isal_zlib.MAX_WBITS


class Inflater(io.RawIOBase):
    """A deflate stream as a file, which neither zlib nor isal offers outside gzip."""

    def __init__(self, compressed: IO[bytes], window_bits: int = _ZLIB_OR_GZIP_WRAPPER) -> None:
        self._compressed = compressed
        self._state = isal_zlib.decompressobj(window_bits)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._state.eof:
            data = self._state.unconsumed_tail or self._compressed.read(_CHUNK_BYTES)
            if plain := self._state.decompress(data, min(len(buffer), 4 * _CHUNK_BYTES)):
                buffer[: len(plain)] = plain
                return len(plain)
            if not data and not self._state.eof:
                raise EOFError
        return 0


def gzip_or_raw(entry: Entry) -> Encoding:
    with entry.open() as stream:
        return "gzip" if stream.read(len(GZIP_MARK)) == GZIP_MARK else "raw"


@contextmanager
def decoded(entry: Entry, encoding: Encoding, start: int = 0) -> Iterator[IO[bytes]]:
    """The plain bytes of a file whose encoded part begins at `start`."""
    with refusing(entry), entry.open() as stream:
        stream.seek(start)
        decoders: dict[str, Any] = {
            "gzip": igzip.open,
            "bzip2": bz2.open,
            "zlib": lambda compressed: io.BufferedReader(Inflater(compressed)),
        }
        with decoders[encoding](stream) if encoding in decoders else stream as plain:
            yield plain


def read_voxels(
    entry: Entry, shape: tuple[int, ...], dtype: np.dtype, encoding: Encoding, start: int = 0, skip: int = 0
) -> np.ndarray:
    """Voxels in native byte order. They begin `skip` decoded bytes after `start`, or end the file if that is -1."""
    needed, available = math.prod(shape) * dtype.itemsize, entry.size - start
    if skip == -1 and encoding == "raw":
        skip = max(available - needed, 0)
    if skip < 0:
        raise ScanError(f"{entry} gives {skip} as the offset of its voxels, which cannot be followed")
    capacity = {"raw": available, "text": available * dtype.itemsize, "bzip2": expansion_limit(available)}
    if skip + needed > capacity.get(encoding, available * _DEFLATE_BEST_RATIO):
        raise ScanError(f"{entry} is cut short: it is too small for the {needed:,} bytes of voxels in its header")
    with decoded(entry, encoding, start) as stream:
        for done in range(0, skip, _CHUNK_BYTES):
            stream.read(min(_CHUNK_BYTES, skip - done))
        if encoding == "text":
            return np.fromstring(stream.read(), dtype.newbyteorder("="), sep=" ").reshape(shape)
        voxels = read_array(stream, shape, dtype)
        verify_checksum(stream)
    return voxels


def read_array(stream: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    values = zeros(shape, dtype.newbyteorder("="))
    buffer = values.reshape(-1).view(np.uint8).data
    # In pieces, because zip and bzip2 streams make a copy of all that is asked for.
    for start in range(0, len(buffer), 8 * _CHUNK_BYTES):
        piece = buffer[start : start + 8 * _CHUNK_BYTES]
        if stream.readinto(piece) < len(piece):
            raise EOFError
    return values if dtype.isnative else values.byteswap(inplace=True)


def verify_checksum(stream: IO[bytes]) -> None:
    """Compressed streams compare their checksum only once they are read to the end."""
    stream.read(_CHUNK_BYTES // 16)


def header_lines(entry: Entry) -> Iterator[tuple[str, int]]:
    """Each line of a text header, and the offset at which it ends."""
    with entry.open() as stream:
        head = io.BytesIO(stream.read(MAX_HEADER_BYTES))
    for line in head:
        if head.tell() == MAX_HEADER_BYTES:
            raise ScanError(f"the header of {entry} is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        yield line.decode("utf-8-sig", "surrogateescape").strip(), head.tell()
