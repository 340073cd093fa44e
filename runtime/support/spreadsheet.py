"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from runtime.support.files import atomic_output

# Depending on its locale, a spreadsheet also starts a new cell at a semicolon, a tab or a line break.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])")


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Text that would run as a formula gets an apostrophe before it. None is an empty cell."""
    with (
        atomic_output(path) as partial,
        partial.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows(map(_defused, row) for row in chain([header], rows))


def _defused(cell: object) -> object:
    return _FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) else cell
