"""A result in the formats that other systems take. Each writer imports its libraries when it is used."""

from collections.abc import Mapping
from pathlib import Path

from runtime.errors import OutputError
from runtime.files import PathLike, check_output
from runtime.result import Result
from runtime.scan import Scan

VOLUME_ENDINGS = (".nii.gz", ".nii", ".nrrd", ".mha")
ENDINGS = {
    "mask": VOLUME_ENDINGS,
    "probabilities": VOLUME_ENDINGS,
    "masked": VOLUME_ENDINGS,
    "mesh": (".stl",),
    "report": (".json",),
    "preview": (".png",),
}
# These go by any name, often a bare UID.
DICOM_KINDS = ("dicom_seg", "rtstruct")
ONE_FILE_FORMS = {".mhd": ".mha", ".nhdr": ".nrrd", ".hdr": ".nii", ".img": ".nii"}


def check_outputs(scan: Scan, outputs: Mapping[str, PathLike]) -> None:
    """Raise OutputError for any of `outputs` (kind -> path) that a result for `scan` could not be saved as."""
    taken: dict[Path, str] = {}
    for kind, name in outputs.items():
        path = check_output(name, scan.files)
        if kind in ENDINGS:
            ending_of(path, ENDINGS[kind])
        elif kind in DICOM_KINDS:
            from runtime.writers.dicom_source import source_header

            source_header(scan)
        else:
            raise OutputError(f"unknown output {kind!r}; choose from {', '.join([*ENDINGS, *DICOM_KINDS])}")
        other = taken.setdefault(path.parent.resolve() / path.name, kind)
        if other != kind:
            raise OutputError(f"the {other} and {kind} outputs would both be written to {path}")


def save_output(result: Result, kind: str, path: PathLike) -> None:
    getattr(result, "save" if kind == "mask" else f"save_{kind}")(path)


def ending_of(path: PathLike, endings: tuple[str, ...]) -> str:
    """Which of `endings` the path has, in any letter case."""
    name = Path(path).name.lower()
    for ending in endings:
        if name.endswith(ending):
            return ending
    one_file = ONE_FILE_FORMS.get(Path(name).suffix)
    if one_file in endings:
        raise OutputError(f"cannot write {path}: a pair of files cannot be written in one step, so use {one_file}")
    raise OutputError(f"cannot write {path}: its name must end in {' or '.join(endings)}")
