"""Which format a file is in, told without importing any format's library."""

import re
from collections import defaultdict

from runtime.errors import ScanError
from runtime.readers.entries import Entry
from runtime.readers.guards import refusing
from runtime.support.endings import ENDINGS, Format, ending_of

DICOM_MARK, DICOM_PREAMBLE_BYTES = b"DICM", 128

# Without the preamble, a file opens with the mark, the file meta, or an early tag of group 8 in either byte order.
_BARE_DICOM = re.compile(rb"DICM|\x02\x00[\x00-\x02]\x00|\x08\x00[\x00-\x18]\x00|\x00\x08\x00[\x00-\x18]")
_PAIR_NAME = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE)


def identify(entry: Entry) -> Format | None:
    """DICOM files go by any name, so their content decides. The others are known by their ending."""
    with entry.open() as stream:
        head = stream.read(DICOM_PREAMBLE_BYTES + len(DICOM_MARK))
    if head[DICOM_PREAMBLE_BYTES:] == DICOM_MARK:
        return Format.DICOM
    name = entry.path.name.lower()
    if ending := ending_of(name):
        return ENDINGS[ending].format
    return Format.DICOM if _BARE_DICOM.match(head) and not name.endswith(".raw") else None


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
    return (match := _PAIR_NAME.fullmatch(entry.path.name)) is not None and match[2].lower() == "img"


def pair_member(entry: Entry, ending: str) -> Entry | None:
    """The ".hdr" or ".img" half of the pair that `entry` belongs to; None if it is not half of a pair."""
    if (match := _PAIR_NAME.fullmatch(entry.path.name)) is None:
        return None
    if f".{match[2].lower()}" == ending:
        return entry
    for packing in (match[3] or "", "", ".gz", ".GZ"):
        for spelling in (ending, ending.upper()):
            if member := entry.beside(match[1] + spelling + packing):
                return member
    raise ScanError(f"{match[1]}{ending}, the other half of {entry}, is missing")
