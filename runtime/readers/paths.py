"""Finds the scan that a path means, and hands it to its format's reader."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from runtime.errors import ScanError
from runtime.readers.entries import Entry, Member, folder_entries, zip_entries
from runtime.readers.formats import by_format, identify, is_image_of_pair
from runtime.readers.guards import refusing
from runtime.readers.options import Options
from runtime.scan import Scan
from runtime.support.endings import Format

VOLUME_READERS = {Format.NIFTI: "nifti", Format.NRRD: "nrrd", Format.METAIMAGE: "metaimage"}
_FORMATS = "DICOM, NIfTI (.nii, .nii.gz), Analyze (.hdr), NRRD (.nrrd, .nhdr), MetaImage (.mha, .mhd) and PNG stacks"


def read_path(path: Path, options: Options) -> Scan:
    if path.is_dir():
        return _read_collection(folder_entries(path), path, options)
    if not path.is_file():
        raise ScanError(f"{path} is not a regular file or a folder" if path.exists() else f"{path} does not exist")
    if path.name.upper() == "DICOMDIR":
        return read_path(path.parent, options)
    return read_entry(Entry(path), options)


def read_entry(entry: Entry, options: Options) -> Scan:
    if entry.size == 0:
        raise ScanError(f"{entry} is empty")
    return _read_file(entry, identify(entry), options)


def volume_reader(kind: Format) -> ModuleType:
    """The module with the format's `read` and `voxel_file`."""
    return import_module(f"runtime.readers.volumes.{VOLUME_READERS[kind]}")


def _read_file(entry: Entry, kind: Format | None, options: Options) -> Scan:
    if kind is None:
        raise ScanError(f"{entry} is not a scan in a known format; those are {_FORMATS}")
    if kind is Format.PNG:
        raise ScanError(f"{entry} is one 2D picture: give the folder of PNG slices, and their spacing")
    if kind is Format.ZIP:
        if isinstance(entry, Member):
            raise ScanError(f"{entry} is a zip within a zip: unpack the outer one first")
        with zip_entries(entry.path) as members:
            return _read_collection(members, entry.path, options)
    options.check(kind, entry)
    if kind is Format.DICOM:
        from runtime.readers.dicom import read_file

        return read_file(entry, options)
    with refusing(entry):
        return volume_reader(kind).read(entry)


def _read_collection(entries: list[Entry], name: Path, options: Options) -> Scan:
    """DICOM comes first, then a lone volume file, then PNG: the later ones are often derived from the earlier."""
    found = by_format(entries)
    whole = [(entry, kind) for kind in VOLUME_READERS for entry in found[kind] if not is_image_of_pair(entry)]
    whole = whole or [(entry, Format.ZIP) for entry in found[Format.ZIP]]

    if found[Format.PNG] and (options.spacing is not None or not (found[Format.DICOM] or whole)):
        from runtime.readers.volumes import png

        options.check(Format.PNG, name)
        return png.read(found[Format.PNG], options.spacing, name)
    if found[Format.DICOM]:
        from runtime.readers.dicom import read_files

        options.check(Format.DICOM, name)
        return read_files(found[Format.DICOM], found[None], name, options)
    if not whole:
        raise ScanError(f"{name} holds no scan; the known formats are {_FORMATS}")
    if len(whole) > 1:
        listed = ", ".join(str(entry.path.relative_to(name)) for entry, _ in whole[:10])
        raise ScanError(f"{name} holds {len(whole)} scans, so name one of them: {listed}{', ...' * (len(whole) > 10)}")
    return _read_file(*whole[0], options)
