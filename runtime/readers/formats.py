"""Which format a file is in, told without importing any format's library."""

import re
import zlib
from collections import defaultdict

from runtime.errors import ScanError
from runtime.readers.entries import Entry
from runtime.readers.guards import refusing
from runtime.support.endings import ENDINGS, Format, ending_of

DICOM_MARK, DICOM_PREAMBLE_BYTES = b"DICM", 128
GZIP_MARK = b"\x1f\x8b"

# Without the preamble, a file opens with the mark, the file meta, or an early tag of group 8 in either byte order.
_BARE_DICOM = re.compile(rb"DICM|\x02\x00[\x00-\x02]\x00|\x08\x00[\x00-\x18]\x00|\x00\x08\x00[\x00-\x18]")
_PAIR_NAME = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE)
_HEAD_BYTES = 2**16
_MARKS = {
    Format.ZIP: re.compile(rb"PK(\x03\x04|\x05\x06)"),
    Format.PNG: re.compile(rb"\x89PNG"),
    Format.NRRD: re.compile(rb"(\xef\xbb\xbf)?NRRD000"),
    Format.NIFTI: re.compile(rb".{344}n\+1\0|.{4}n\+2\0", re.DOTALL),
    Format.MGH: re.compile(rb"\0\0\0\x01(\0\0..){4}\0\0\0[\0-\x0a]", re.DOTALL),
    Format.METAIMAGE: re.compile(rb"([^\0\n]*+\n)*[ \t]*DimSize[ \t]*="),
}


def identify(entry: Entry) -> Format | None:
    """DICOM files go by any name, so their content decides. The others are known by their ending."""
    with entry.open() as stream:
        head = stream.read(DICOM_PREAMBLE_BYTES + len(DICOM_MARK))
    if head[DICOM_PREAMBLE_BYTES:] == DICOM_MARK:
        return Format.DICOM
    name = entry.name.lower()
    if ending := ending_of(name):
        return ENDINGS[ending].format
    return Format.DICOM if _BARE_DICOM.match(head) and not name.endswith(".raw") else None


def identify_alone(entry: Entry) -> Format | None:
    """For a source that was given by itself, content decides where the name does not. In a folder that would
    make scans of backups and half-finished downloads."""
    if kind := identify(entry):
        return kind
    with entry.open() as stream:
        head = stream.read(_HEAD_BYTES)
    kinds = tuple(_MARKS)
    if head.startswith(GZIP_MARK):
        head, kinds = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _HEAD_BYTES), (Format.NIFTI, Format.MGH)
    return next((kind for kind in kinds if _MARKS[kind].match(head)), None)


def by_format(entries: list[Entry]) -> defaultdict[Format | None, list[Entry]]:
    found: defaultdict[Format | None, list[Entry]] = defaultdict(list)
    for entry in entries:
        with refusing(entry):
            try:
                found[identify(entry)].append(entry)
            except FileNotFoundError:  # A broken link matters only where it is named like a slice.
                found[None].append(entry)
    return found


def is_image_of_pair(entry: Entry) -> bool:
    return (match := _PAIR_NAME.fullmatch(entry.name)) is not None and match[2].lower() == "img"


def pair_member(entry: Entry, ending: str) -> Entry | None:
    """The ".hdr" or ".img" half of the pair that `entry` belongs to; None if it is not half of a pair."""
    if (match := _PAIR_NAME.fullmatch(entry.name)) is None:
        return None
    if f".{match[2].lower()}" == ending:
        return entry
    for packing in (match[3] or "", "", ".gz", ".GZ"):
        for spelling in (ending, ending.upper()):
            if member := entry.beside(match[1] + spelling + packing):
                return member
    raise ScanError(f"{match[1]}{ending}, the other half of {entry}, is missing")
