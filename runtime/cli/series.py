"""`slabseg series`."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from runtime.support.command import Commands, positive_number
from runtime.support.terminal import say

if TYPE_CHECKING:
    from runtime.readers import VolumeInfo

_DECIMALS_OF_MM = 4


def add_command(commands: Commands) -> None:
    series = commands.add_parser("series", help="the volumes that an input holds, from their headers")
    series.set_defaults(action=_series)
    series.add_argument("input", help="a scan's file, folder or zip")
    series.add_argument("--json", action="store_true", help="print JSON instead of a table")
    series.add_argument("--identifiers", action="store_true", help="also print the patient's and study's identifiers")
    series.add_argument("--spacing", type=positive_number, nargs=3, metavar=("X", "Y", "Z"), help="mm, for PNG slices")


def _series(arguments: argparse.Namespace) -> None:
    from runtime.readers import list_volumes

    volumes = list_volumes(arguments.input, spacing=arguments.spacing)
    patients = _counted([volume.identifiers.patient_id for volume in volumes])
    studies = _counted([volume.identifiers.study_uid for volume in volumes])
    records = [
        {"patient": patient, "study": study} | _record(volume, arguments.identifiers)
        for volume, patient, study in zip(volumes, patients, studies, strict=True)
    ]
    if arguments.json:
        say(json.dumps({"volumes": records}, indent=2))
        return
    _print_table([_row(record) for record in records])
    for record in records:
        if record["problem"]:
            say(f"{record['key']} cannot be read: {record['problem']}")


def _counted(identifiers: list[str]) -> list[int]:
    """1 for the first value, 2 for the next different one, and so on: they tell apart, and name nobody."""
    numbers = {identifier: number for number, identifier in enumerate(dict.fromkeys(identifiers), 1)}
    return [numbers[identifier] for identifier in identifiers]


def _record(volume: "VolumeInfo", with_identifiers: bool) -> dict[str, Any]:
    record = asdict(volume)
    record["slice_count"] = volume.slice_count
    record["spacing"] = [round(millimetres, _DECIMALS_OF_MM) for millimetres in volume.spacing]
    if not with_identifiers:
        del record["identifiers"]
    return record


def _row(record: dict[str, Any]) -> dict[str, str]:
    flags = [name for name in ("scout", "derived") if record[f"is_{name}"]]
    cells = {
        "key": record["key"],
        "patient": record["patient"],
        "study": record["study"],
        "series": record["series_number"],
        "modality": record["modality"],
        "size": "x".join(map(str, record["size"])),
        "spacing (mm)": "x".join(f"{millimetres:.3g}" for millimetres in record["spacing"]),
        "thickness": record["slice_thickness"] and f"{record['slice_thickness']:.3g}",
        "plane": record["orientation"],
        "description": record["description"],
        "notes": ", ".join([*flags, *record["phase"]]),
        **record.get("identifiers", {}),
    }
    return {heading: "" if cell is None else " ".join(str(cell).split()) for heading, cell in cells.items()}


def _print_table(rows: list[dict[str, str]]) -> None:
    """Without the columns that are empty, or that count a single patient or study."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    headings = [name for name in headings if name not in ("patient", "study") or any(row[name] != "1" for row in rows)]
    lines = [headings, *([row[heading] for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
