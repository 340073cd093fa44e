"""The labels' surfaces, for viewing and printing."""

import re
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

from runtime.segmentation import Organ
from runtime.support import software
from runtime.support.files import explaining, open_output
from runtime.support.long_paths import unlimited
from runtime.writers.findings import Findings
from runtime.writers.mesh.glb import write_glb
from runtime.writers.mesh.stl import TITLE_BYTES, stl_parts
from runtime.writers.mesh.surface import Part, Surface, surface_of
from runtime.writers.mesh.threemf import write_3mf

LONGEST_STEM = 60
WINDOWS_DEVICES = re.compile("con|prn|aux|nul|com.|lpt.", re.IGNORECASE)


def write_mesh(result: Findings, file: BinaryIO, ending: str) -> None:
    if ending == ".stl":
        _write_stl(result, surface_of(result.mask, result.box, result.scan.affine, value=None), file)
        return
    parts = (
        Part(result.shown_name(organ), result.labels[organ.value].colour, _surface(result, organ))
        for organ in result.found
    )
    title = result.marked(f"{software.NAME} {result.model_name}", 120)
    (write_glb if ending == ".glb" else write_3mf)(file, parts, title=title, remarks=result.caveat_lines)


def write_stl_zip(result: Findings, file: BinaryIO, _: str) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = result.header_note.encode()
        for name, organ in _file_names(result):
            if organ.voxels:
                with archive.open(zipfile.ZipInfo(name, time.localtime()[:6]), "w") as member:
                    _write_stl(result, _surface(result, organ), member)


def write_stl_folder(result: Findings, folder: Path) -> None:
    with explaining(folder):
        unlimited(folder).mkdir(exist_ok=True)
    for name, organ in _file_names(result):
        # An earlier result's mesh of a label that is now absent would pass for one of this result.
        if organ.voxels or unlimited(folder / name).exists():
            with open_output(folder / name, result.scan.files) as file:
                _write_stl(result, _surface(result, organ), file)


def _surface(result: Findings, organ: Organ) -> Surface:
    return surface_of(result.mask, organ.box, result.scan.affine, organ.value)


def _write_stl(result: Findings, surface: Surface, file: IO[bytes]) -> None:
    for part in stl_parts(surface, result.marked(f"{software.NAME} surface in mm", TITLE_BYTES)):
        file.write(part)


def _file_names(result: Findings) -> Iterator[tuple[str, Organ]]:
    """A label's name, as far as every system allows it in a file's."""
    taken = set()
    for organ in result.organs:
        stem = re.sub(r"[^\w-]+", "_", organ.name)[:LONGEST_STEM].strip("_-") or "label"
        while stem.casefold() in taken or WINDOWS_DEVICES.fullmatch(stem):
            stem += f"_{organ.value}"
        taken.add(stem.casefold())
        yield f"{stem}.stl", organ
