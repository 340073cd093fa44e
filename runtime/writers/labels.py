"""A label's colour and its coded meaning, the same in every output."""

import colorsys
from typing import NamedTuple

GOLDEN_TURN = 0.381966


class Code(NamedTuple):
    value: str
    scheme: str
    meaning: str


ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
TISSUE = Code("85756007", "SCT", "Tissue")
ORGANS = {
    "brain": Code("12738006", "SCT", "Brain"),
    "hippocampus": Code("5366008", "SCT", "Hippocampus"),
    "liver": Code("10200004", "SCT", "Liver"),
    "spine": Code("421060004", "SCT", "Spine"),
    "vertebrae": Code("51282000", "SCT", "Vertebra"),
}


def label_codes(name: str) -> tuple[Code, Code]:
    """The SNOMED CT category and type. A name that is not known here is only said to be tissue."""
    organ = ORGANS.get(name.lower())
    return (ANATOMICAL_STRUCTURE, organ) if organ else (TISSUE, TISSUE)


def label_colour(value: int) -> tuple[int, int, int]:
    """Bright on grey, and far in hue from the labels next to it."""
    red, green, blue = colorsys.hsv_to_rgb((0.08 + (value - 1) * GOLDEN_TURN) % 1, 0.85, 1)
    return round(red * 255), round(green * 255), round(blue * 255)
