"""Tag values read from a dataset's raw bytes.

pydicom's own access validates, wraps and stores each value, which takes longer than reading the slice's
pixels and changes the caller's dataset.
"""

import struct
from typing import Any

from pydicom import Dataset
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag


class _Tags(dict[str, tuple[BaseTag, str]]):
    def __missing__(self, keyword: str) -> tuple[BaseTag, str]:
        self[keyword] = BaseTag(tag_for_keyword(keyword) or 0), dictionary_VR(keyword)
        return self[keyword]


_TAGS = _Tags()
_BINARY_NUMBERS = {"US": "H", "US or SS": "H", "UL": "I", "FL": "f", "FD": "d"}


def text(dataset: Dataset, keyword: str) -> str:
    """The value with backslashes between its parts, or "". For codes, numbers and UIDs, which are ASCII."""
    tag, representation = _TAGS[keyword]
    element: Any = dataset.get_item(tag)
    value = None if element is None else element.value
    if value is None:
        return ""
    if isinstance(value, bytes):
        if code := _BINARY_NUMBERS.get(representation):
            order = "<" if getattr(element, "is_little_endian", True) else ">"
            if representation == "US":  # Its one number is sometimes stored under a wider type.
                return str(int.from_bytes(value, "little" if order == "<" else "big"))
            return "\\".join(map(str, struct.unpack_from(f"{order}{len(value) // struct.calcsize(code)}{code}", value)))
        return value.decode("latin-1").strip(" \0")
    if element.is_raw:
        return ""
    return "\\".join(map(str, value)) if isinstance(value, MultiValue | list) else str(value).strip()


def prose(dataset: Dataset, keyword: str) -> str:
    """Free text, in the dataset's character set."""
    element = dataset.get_item(_TAGS[keyword][0])
    if isinstance(element, RawDataElement):
        element = convert_raw_data_element(element, encoding=dataset.original_character_set or None)
    value = "" if element is None or element.value is None else element.value
    return ("\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)).strip()


def numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    # Some systems write decimals with their locale's comma.
    value = text(dataset, keyword).replace(",", ".")
    return tuple(map(float, value.split("\\"))) if value else ()


def integer(dataset: Dataset, keyword: str, default: int = 0) -> int:
    value = text(dataset, keyword)
    return int(float(value)) if value else default


def is_cut_short(dataset: Dataset, keyword: str) -> bool:
    """Whether the file ended within this value."""
    element = dataset.get_item(_TAGS[keyword][0])
    return isinstance(element, RawDataElement) and len(element.value or b"") < element.length


def first_item(dataset: Dataset, keyword: str) -> Dataset | None:
    tag, _ = _TAGS[keyword]
    return dataset[tag].value[0] if tag in dataset and dataset[tag].value else None
