"""A result in the formats that other systems take. Each writer imports its libraries when it is used."""

import io
import os
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from runtime.errors import OutputError
from runtime.support.endings import ENDINGS, ending_of
from runtime.support.files import PathLike, check_output, explaining, open_output
from runtime.support.long_paths import real_path, unlimited
from runtime.writers.kinds import KINDS, Kind

if TYPE_CHECKING:
    from runtime.scan import Scan
    from runtime.writers.findings import Findings

Target = PathLike | BinaryIO


def check_outputs(scan: "Scan", outputs: Mapping[str, Target]) -> None:
    """Raise OutputError for any of `outputs` (kind -> target) that a result for `scan` could not be saved as."""
    taken: dict[object, str] = {}
    for name, target in outputs.items():
        kind = _kind(name)
        place: object = id(target)
        if isinstance(target, str | os.PathLike):
            path = check_path(name, target, scan.files)
            # Windows and macOS take names that differ only by case for one file.
            place = real_path(path.parent) / (path.name if sys.platform == "linux" else path.name.casefold())
        elif isinstance(target, io.TextIOBase) or not hasattr(target, "write") or getattr(target, "closed", False):
            raise OutputError(f"the {name} output needs a path, or a file object that is open for writing bytes")
        if kind.needs_voxels and scan.blank:
            raise OutputError("a stream does not keep the scan's voxels, so its result cannot show them")
        if kind.needs_dicom:
            from runtime.writers.dicom.source import source_header

            source_header(scan)
        if (other := taken.setdefault(place, name)) != name:
            raise OutputError(f"the {other} and {name} outputs would both be written to {target}")


def check_path(name: str, target: PathLike, inputs: Iterable[Path] = ()) -> Path:
    """The part of `check_outputs` that needs no scan."""
    kind, path = _kind(name), Path(target)
    if not _is_folder(kind, path):
        _ending(kind, check_output(path, inputs))
    elif not unlimited(path).is_dir():
        check_output(path)
        if unlimited(path).exists() or ending_of(path.name, (".stl", ".glb", ".3mf")):
            raise OutputError(f"cannot write {path}: {name} go into a folder or a .zip")
    elif not os.access(unlimited(path), os.W_OK):
        raise OutputError(f"cannot write {path}: the folder is read-only")
    return path


def save_outputs(result: "Findings", outputs: Mapping[str, Target], ending: str | None = None) -> None:
    """Check all, then write each. `ending` chooses the format for a file object."""
    check_outputs(result.scan, outputs)
    if result.probabilities is None and any(KINDS[name].needs_probabilities for name in outputs):
        raise OutputError("this result kept no probabilities: ask for them with segment(..., probabilities=True)")
    for name, target in outputs.items():
        _save(result, KINDS[name], target, ending)


def _save(result: "Findings", kind: Kind, target: Target, ending: str | None) -> None:
    if not isinstance(target, str | os.PathLike):
        named = ending_of(str(getattr(target, "name", "")), kind.endings)
        ending = _ending(kind, Path(f"*.{(ending or named or kind.usual_ending).lstrip('.')}"))
        with explaining("to the file object"):
            _run(kind.writer, result, target, ending)
    elif ending:
        raise OutputError(f"cannot write {target}: ending= is for file objects, since a path's own ending decides")
    elif kind.folder_writer and _is_folder(kind, Path(target)):
        _run(kind.folder_writer, result, Path(target))
    else:
        with open_output(target, result.scan.files) as file:
            _run(kind.writer, result, file, _ending(kind, Path(target)))


def _run(writer: str, *arguments: object) -> None:
    module, function = writer.split(":")
    getattr(import_module(f"{__name__}.{module}"), function)(*arguments)


def _kind(name: str) -> Kind:
    if name not in KINDS:
        raise OutputError(f"unknown output {name!r}; choose from {', '.join(KINDS)}")
    return KINDS[name]


def _is_folder(kind: Kind, path: Path) -> bool:
    return bool(kind.folder_writer) and not ending_of(path.name, kind.endings)


def _ending(kind: Kind, path: Path) -> str:
    if ending := ending_of(path.name, kind.endings) if kind.endings else kind.usual_ending:
        return ending
    if (known := ending_of(path.name)) and (one_file := ENDINGS[known].one_file) in kind.endings:
        raise OutputError(f"cannot write {path}: a pair of files cannot be written in one step, so use {one_file}")
    raise OutputError(f"cannot write {path}: its name must end in {' or '.join(kind.endings)}")
