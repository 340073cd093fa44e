"""What the user may choose about a result's outputs."""

import argparse
import hashlib
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import OutputError
from runtime.writers.label_table import Label, read_label_table

MAX_SERIES_NUMBER = 2**31 - 1
MAX_DESCRIPTION, MAX_NOTE = 64, 256


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """`series_number` and `series_description` are for DICOM outputs, which also hold the `note`; the preview shows it.

    `label_table`, from `read_label_table`, changes the codes and colours of the labels that it names.
    """

    series_number: int | None = None
    series_description: str | None = None
    note: str | None = None
    label_table: tuple[Label, ...] = ()

    def __post_init__(self) -> None:
        number = self.series_number
        if number is not None and (type(number) is not int or not 0 <= number <= MAX_SERIES_NUMBER):
            raise OutputError(f"a series number is a whole number from 0 to {MAX_SERIES_NUMBER}, not {number!r}")
        for what, text, limit in (
            ("series description", self.series_description, MAX_DESCRIPTION),
            ("note", self.note, MAX_NOTE),
        ):
            if text is not None and (not isinstance(text, str) or len(text) > limit):
                raise OutputError(f"a {what} is text of at most {limit} characters")
        if not isinstance(self.label_table, tuple) or not all(isinstance(row, Label) for row in self.label_table):
            raise OutputError("label_table must be what read_label_table returns")

    @property
    def fingerprint(self) -> str:
        """The same for equal options, and "" for the defaults."""
        return "" if self == OutputOptions() else hashlib.sha256(ascii(self).encode()).hexdigest()


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--series-number", type=int, metavar="N", help="of DICOM outputs (default: 9001 to 9004)")
    parser.add_argument("--series-description", metavar="TEXT", help="of DICOM outputs (default: the model's name)")
    parser.add_argument("--note", metavar="TEXT", help="a remark for whoever views the DICOM outputs")
    parser.add_argument("--label-table", type=Path, metavar="FILE.csv", help="your own codes and colours for labels")


def output_options(arguments: argparse.Namespace) -> OutputOptions:
    return OutputOptions(
        series_number=arguments.series_number,
        series_description=arguments.series_description,
        note=arguments.note,
        label_table=read_label_table(arguments.label_table) if arguments.label_table else (),
    )
