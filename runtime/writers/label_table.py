"""Tables of labels, as CSV: the one that ships, and a user's own."""

import csv
import re
import unicodedata
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from runtime.errors import OutputError
from runtime.support.files import PathLike

MAX_TABLE_BYTES = 2**20
COLUMNS = ("name", "code", "meaning", "scheme", "side", "category", "site_code", "site_meaning", "colour")
SIDES = ("left", "right")
CATEGORIES = ("anatomy", "abnormality", "tissue", "device")
Colour = tuple[int, int, int]


class Code(NamedTuple):
    """A coded meaning, such as ("10200004", "SCT", "Liver"), where SCT is SNOMED CT."""

    value: str
    scheme: str
    meaning: str


class Label(NamedTuple):
    """`side` is one of SIDES and `category` one of CATEGORIES. `site` is where an abnormality lies.

    `colour` is red, green and blue, each up to 255. What is None stays as it would be without this row.
    """

    name: str
    code: Code | None = None
    side: str | None = None
    category: str | None = None
    site: Code | None = None
    colour: Colour | None = None


def name_key(name: str) -> tuple[str, ...]:
    """The same for "kidney_left", "Left Kidney" and "left-kidney"."""
    words = re.findall(r"[^\s_-]+", unicodedata.normalize("NFKC", name).casefold())
    return tuple(sorted(words, key=lambda word: word in SIDES))


def read_label_table(path: PathLike) -> tuple[Label, ...]:
    """The rows of a UTF-8 CSV file, whose header has `name` and any of the other COLUMNS."""
    lines = _lines(Path(path))
    start = next((index for index, line in enumerate(lines) if _separator(line)), None)
    if start is None:
        raise OutputError(f"{path} is no label table: it needs a header such as {','.join(COLUMNS)}")
    rows = csv.reader(lines[start:], delimiter=_separator(lines[start]), skipinitialspace=True, strict=True)
    labels: dict[tuple[str, ...], Label] = {}
    try:
        header = _header(next(rows))
        for row in rows:
            if not any(cells := [cell.strip() for cell in row]):
                continue
            label = _label(header, cells)
            if labels.setdefault(name_key(label.name), label) != label:
                raise ValueError(f"{label.name!r} has a row already")
    except (ValueError, csv.Error) as error:
        raise OutputError(f"{path}, line {start + rows.line_num}: {error}") from error
    return tuple(label for label in labels.values() if label != Label(label.name))


def _lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TABLE_BYTES + 1)
    except UnicodeDecodeError as error:
        raise OutputError(f"the label table {path} is not UTF-8 text: save it as CSV UTF-8") from error
    except OSError as error:
        raise OutputError(f"cannot read the label table {path}: {error.strerror}") from error
    if len(text) > MAX_TABLE_BYTES:
        raise OutputError(f"the label table {path} is over the limit of {MAX_TABLE_BYTES:,} characters")
    return text.splitlines(keepends=True)


def _separator(line: str) -> str:
    """What parts the cells if this line is the header, else "". Spreadsheets choose it by the user's language."""
    return next(
        (mark for mark in ",;\t|" if "name" in (cell.strip().strip('"') for cell in line.lower().split(mark))), ""
    )


def _header(cells: list[str]) -> list[str]:
    header = [cell.strip().lower().replace("color", "colour") for cell in cells]
    for column in header:
        if column in COLUMNS and header.count(column) > 1:
            raise ValueError(f"there are two columns {column!r}")
        # Other columns are the user's own, unless they look like a slip of the pen.
        if column not in COLUMNS and (meant := set(get_close_matches(column, COLUMNS, cutoff=0.8)) - set(header)):
            raise ValueError(f"the column {column!r} is unknown; is it {min(meant)!r}?")
    if not set(header) & set(COLUMNS[1:]):
        raise ValueError(f"beside the names, the table needs any of the columns {', '.join(COLUMNS[1:])}")
    return header


def _label(header: list[str], cells: list[str]) -> Label:
    if any(cells[len(header) :]):
        raise ValueError("this row has more cells than the header; put text with a comma in quotes")
    row = dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
    if not row["name"]:
        raise ValueError("this row has no name")
    if not (name := " ".join(row["name"].split())).isprintable():
        raise ValueError(f"the name {name!r} holds a control character")
    return Label(
        name=name,
        code=_code(row["code"], row["scheme"], row["meaning"] or row["name"]),
        side=_choice(row["side"], SIDES),
        category=_choice(row["category"], CATEGORIES),
        site=_code(row["site_code"], row["scheme"], row["site_meaning"] or row["site_code"]),
        colour=_colour(row["colour"]),
    )


def _code(value: str, scheme: str, meaning: str) -> Code | None:
    scheme = scheme or "SCT"
    if not value:
        return None
    if not re.fullmatch(r"[\w.-]{1,16}", scheme, re.ASCII):
        raise ValueError(f"{scheme!r} is no coding scheme's short name, such as SCT or RADLEX")
    if scheme.upper() == "SCT":
        scheme = "SCT"
        if not re.fullmatch(r"[1-9][0-9]{5,17}", value):
            raise ValueError(f"{value!r} is no SNOMED CT code, which is 6 to 18 digits; format the column as text")
    elif not re.fullmatch(r"[\w.:/-]{1,64}", value, re.ASCII):
        raise ValueError(f"{value!r} is no code, which is up to 64 letters and digits")
    return Code(value, scheme, meaning)


def _choice(text: str, choices: tuple[str, ...]) -> str | None:
    if text and text.lower() not in choices:
        raise ValueError(f"{text!r} is none of {', '.join(choices)}")
    return text.lower() or None


def _colour(text: str) -> Colour | None:
    if not text:
        return None
    if not re.fullmatch(r"#?[0-9a-fA-F]{6}", text):
        raise ValueError(f"{text!r} is no colour; write one as #ff8000")
    red, green, blue = bytes.fromhex(text.removeprefix("#"))
    return red, green, blue
