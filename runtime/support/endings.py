"""The file formats that hold scans, and what their files' names end in."""

from enum import Enum
from typing import NamedTuple


class Format(Enum):
    DICOM = "DICOM"
    NIFTI = "NIfTI"
    NRRD = "NRRD"
    METAIMAGE = "MetaImage"
    MGH = "MGH"
    PNG = "PNG"
    ZIP = "zip"


class Ending(NamedTuple):
    """Where a volume is a pair of files, `one_file` is the ending of the form that has it in one."""

    format: Format
    one_file: str | None = None


ENDINGS = {
    ".nii.gz": Ending(Format.NIFTI),
    ".nii": Ending(Format.NIFTI),
    **dict.fromkeys((".hdr", ".hdr.gz", ".img", ".img.gz"), Ending(Format.NIFTI, one_file=".nii")),
    ".nrrd": Ending(Format.NRRD),
    ".nhdr": Ending(Format.NRRD, one_file=".nrrd"),
    ".mha": Ending(Format.METAIMAGE),
    ".mhd": Ending(Format.METAIMAGE, one_file=".mha"),
    ".mgz": Ending(Format.MGH),
    ".mgh": Ending(Format.MGH),
    ".png": Ending(Format.PNG),
    ".zip": Ending(Format.ZIP),
}
VOLUME_ENDINGS = tuple(name for name, ending in ENDINGS.items() if ending.format not in (Format.PNG, Format.ZIP))
# A pair of files cannot be replaced in one step.
WRITABLE_VOLUME_ENDINGS = tuple(name for name in VOLUME_ENDINGS if not ENDINGS[name].one_file)


def ending_of(name: str, endings: tuple[str, ...] = tuple(ENDINGS)) -> str | None:
    """The first of `endings` that the name has, in any letter case."""
    return next((ending for ending in endings if name.lower().endswith(ending)), None)
