"""A result in the formats that other systems take. Each writer imports its libraries when it is used."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.errors import OutputError
from runtime.support.endings import ENDINGS, ending_of
from runtime.support.files import PathLike, check_output
from runtime.writers.kinds import KINDS, Kind

if TYPE_CHECKING:
    from runtime.scan import Scan
    from runtime.segmentation import Segmentation


def check_outputs(scan: "Scan", outputs: Mapping[str, PathLike]) -> None:
    """Raise OutputError for any of `outputs` (kind -> path) that a result for `scan` could not be saved as."""
    taken: dict[Path, str] = {}
    for name, target in outputs.items():
        if name not in KINDS:
            raise OutputError(f"unknown output {name!r}; choose from {', '.join(KINDS)}")
        kind, path = KINDS[name], check_output(target, scan.files)
        _check_ending(path, kind)
        if kind.needs_voxels and scan.blank:
            raise OutputError("a stream does not keep the scan's voxels, so its result cannot show them")
        if kind.needs_dicom:
            from runtime.writers.dicom.source import source_header

            source_header(scan)
        other = taken.setdefault(path.parent.resolve() / path.name, name)
        if other != name:
            raise OutputError(f"the {other} and {name} outputs would both be written to {path}")


def save_output(result: "Segmentation", name: str, path: PathLike) -> None:
    check_outputs(result.scan, {name: path})
    if KINDS[name].needs_probabilities and result.probabilities is None:
        raise OutputError("this result kept no probabilities: ask for them with segment(..., probabilities=True)")
    module, function = KINDS[name].writer.split(":")
    getattr(import_module(f"{__name__}.{module}"), function)(result, path)


def _check_ending(path: Path, kind: Kind) -> None:
    if not kind.endings or ending_of(path.name, kind.endings):
        return
    if (known := ending_of(path.name)) and (one_file := ENDINGS[known].one_file) in kind.endings:
        raise OutputError(f"cannot write {path}: a pair of files cannot be written in one step, so use {one_file}")
    raise OutputError(f"cannot write {path}: its name must end in {' or '.join(kind.endings)}")
