"""A label's coded meaning, side and colour, the same in every output."""

import colorsys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from runtime.writers.label_table import SIDES, Code, Colour, Label, name_key, read_label_table

ANATOMY = Path(__file__).with_name("anatomy.csv")
GOLDEN_TURN = 0.381966
# The share of white in the colour of the right one of a pair.
PALER = 0.35
TISSUE = Code("85756007", "SCT", "Tissue")
CATEGORY_CODES = {
    "anatomy": Code("91723000", "SCT", "Anatomical Structure"),
    "abnormality": Code("49755003", "SCT", "Morphologically Abnormal Structure"),
    "tissue": TISSUE,
    "device": Code("260787004", "SCT", "Physical object"),
}
SIDE_CODES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
Table = Mapping[tuple[str, ...], Label]


class Description(NamedTuple):
    """`code` says what the label is, and `site` where, for an abnormality. `side` is "left", "right" or None."""

    name: str
    code: Code
    category: Code
    side: str | None
    site: Code | None
    colour: Colour

    @property
    def hex_colour(self) -> str:
        return f"#{bytes(self.colour).hex()}"

    @property
    def side_code(self) -> Code | None:
        return SIDE_CODES[self.side] if self.side else None


def describe(names: Mapping[int, str], own_table: Sequence[Label] = ()) -> dict[int, Description]:
    """By mask value. A name that no table has is only said to be tissue."""
    own = _indexed(own_table)
    return {value: _description(value, name, own) for value, name in names.items()}


def _description(value: int, name: str, own_table: Table) -> Description:
    key = name_key(name)
    sides = [word for word in key if word in SIDES]
    unsided = key[:-1] if len(sides) == 1 else key
    unknown = Label(name, category="tissue")
    own = own_table.get(key) or own_table.get(unsided) or Label(name)
    usual = _anatomy().get(key) or _anatomy().get(unsided) or unknown
    side = sides[0] if len(sides) == 1 else None
    side = (own.side or side) if key in own_table else side
    colour = usual.colour or _colour_for(value)
    if side == "right" and usual is _anatomy().get(unsided) and unsided != key:
        colour = _paler(colour)
    coded = own if own.code else usual
    return Description(
        name=name,
        code=coded.code or TISSUE,
        category=CATEGORY_CODES[own.category or coded.category or "anatomy"],
        side=side,
        site=own.site or coded.site,
        colour=own.colour or colour,
    )


@cache
def _anatomy() -> Table:
    return _indexed(read_label_table(ANATOMY))


def _indexed(table: Sequence[Label]) -> Table:
    return {name_key(label.name): label for label in table}


def _colour_for(value: int) -> Colour:
    """Bright on grey, and far in hue from the labels next to it."""
    red, green, blue = colorsys.hsv_to_rgb((0.08 + (value - 1) * GOLDEN_TURN) % 1, 0.85, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def _paler(colour: Colour) -> Colour:
    red, green, blue = (round(part + (255 - part) * PALER) for part in colour)
    return red, green, blue
