"""Our own text, within the character set that an output shares with its source, and within each tag's limits."""

from collections.abc import Iterable
from contextlib import suppress

from anyascii import anyascii
from pydicom import Dataset
from pydicom.charset import convert_encodings, decode_bytes, default_encoding, encode_string, python_encoding

from runtime.readers.dicom.tags import text
from runtime.writers.dicom.patient import stored_value

UTF8 = "ISO_IR 192"
# In bytes, as validators count them. Only the last three may hold a backslash or several lines.
TEXT_LIMITS = {"SH": 16, "LO": 64, "ST": 1024, "LT": 10240, "UT": 2**20}
FREE_TEXT = ("ST", "LT", "UT")
ESCAPE = b"\x1b"


def character_set(source: Dataset, copied: Dataset, own_texts: Iterable[str]) -> str:
    """The source's, unless it lacks a letter that we need and UTF-8 would change no byte of what is `copied`."""
    declared = text(source, "SpecificCharacterSet")
    values = [stored_value(copied, element.keyword) for element in copied if element.VR != "SQ"]
    if any(isinstance(value, bytes) and (not value.isascii() or ESCAPE in value) for value in values):
        return declared
    letters = set("".join([*own_texts, *(value for value in values if isinstance(value, str))]))
    known = all(term in python_encoding for term in declared.split("\\"))
    return declared if known and all(_can_encode(letter, declared) for letter in letters) else UTF8


def spelled(words: str, charset: str) -> str:
    """Letters that the character set lacks are spelled in ASCII."""
    return "".join(letter if _can_encode(letter, charset) else anyascii(letter) or "?" for letter in words)


def fit_text(dataset: Dataset, charset: str) -> None:
    """Make every text in the dataset one that its tag can hold."""
    for element in dataset.iterall():
        if element.VR in TEXT_LIMITS and isinstance(element.value, str) and element.value:
            element.value = fitted(spelled(element.value, charset), element.VR)


def fitted(words: str, representation: str) -> str:
    if representation in FREE_TEXT:
        allowed = "".join(letter if letter.isprintable() or letter in "\r\n" else " " for letter in words)
    else:
        allowed = "".join(letter if letter.isprintable() and letter != "\\" else " " for letter in words)
    return allowed.encode()[: TEXT_LIMITS[representation]].decode(errors="ignore").strip() or "unnamed"


def _can_encode(letter: str, charset: str) -> bool:
    if letter.isascii():
        return True
    encodings = convert_encodings(charset.split("\\"))
    # Where the standard allows ASCII alone, pydicom would write Latin-1.
    if encodings[0] == default_encoding and letter <= "\xff":
        return False
    with suppress(UnicodeError):
        return decode_bytes(encode_string(letter, encodings), encodings, set()) == letter
    return False
