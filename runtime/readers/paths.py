"""Finds the scan that a file, a folder or a zip means, and hands it to its format's reader."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from runtime.errors import ScanError
from runtime.readers.description import VolumeInfo
from runtime.readers.entries import Archive, Entry, Member, folder_entries
from runtime.readers.formats import by_format, identify_alone, is_image_of_pair
from runtime.readers.guards import refusing
from runtime.readers.holding import Holding
from runtime.readers.options import Options
from runtime.scan import Scan
from runtime.support.endings import Format
from runtime.support.long_paths import unlimited

VOLUME_READERS = {Format.NIFTI: "nifti", Format.NRRD: "nrrd", Format.METAIMAGE: "metaimage", Format.MGH: "mgh"}
_FORMATS = (
    "DICOM, NIfTI (.nii, .nii.gz), Analyze (.hdr), NRRD (.nrrd, .nhdr), MetaImage (.mha, .mhd), MGH (.mgz, .mgh) "
    "and PNG stacks"
)
_MOST_LISTED = 10


def open_path(path: Path, options: Options, opened: ExitStack) -> Holding:
    """`opened` takes the zips, which must stay open until the voxels are read."""
    if unlimited(path).is_dir():
        return open_collection(folder_entries(path), path, options, opened)
    if path.name.upper() == "DICOMDIR" and unlimited(path).is_file():
        return open_path(path.parent, options, opened)
    return open_entry(Entry.existing(path), options, opened)


def read_entry(entry: Entry, options: Options) -> Scan:
    with ExitStack() as opened:
        return open_entry(entry, options, opened).read(options)


def volume_reader(kind: Format) -> ModuleType:
    """The module with the format's `open_volume` and `voxel_file`."""
    return import_module(f"runtime.readers.volumes.{VOLUME_READERS[kind]}")


def open_entry(entry: Entry, options: Options, opened: ExitStack) -> Holding:
    if entry.size == 0:
        raise ScanError(f"{entry} is empty")
    if (kind := identify_alone(entry)) is None:
        raise ScanError(f"{entry} is not a scan in a known format; those are {_FORMATS}")
    if kind is Format.PNG:
        raise ScanError(f"{entry} is one 2D picture: give the folder of PNG slices, and their spacing")
    if kind is Format.ZIP:
        if isinstance(entry, Member):
            raise ScanError(f"{entry} is a zip within a zip: unpack the outer one first")
        return open_collection(opened.enter_context(Archive(entry)).entries, entry.path, options, opened)
    options.check(kind, entry)
    if kind is Format.DICOM:
        from runtime.readers.dicom import open_file

        return open_file(entry)
    with refusing(entry):
        return volume_reader(kind).open_volume(entry)


def open_collection(entries: list[Entry], name: Path, options: Options, opened: ExitStack) -> Holding:
    """DICOM comes first, then volume files, then PNG: the later ones are often derived from the earlier."""
    found = by_format(entries)
    whole = [entry for kind in VOLUME_READERS for entry in found[kind] if not is_image_of_pair(entry)]

    if found[Format.PNG] and (options.spacing is not None or not (found[Format.DICOM] or whole or found[Format.ZIP])):
        from runtime.readers.volumes import png

        options.check(Format.PNG, name)
        return png.open_stack(found[Format.PNG], options.spacing, name)
    if found[Format.DICOM]:
        from runtime.readers.dicom import open_files

        options.check(Format.DICOM, name)
        return open_files(found[Format.DICOM], found[None], name)
    files = {entry.path.relative_to(name).as_posix(): entry for entry in whole or found[Format.ZIP]}
    if not files:
        raise ScanError(f"{name} holds no scan; the known formats are {_FORMATS}")
    if len(files) == 1:
        return open_entry(files.popitem()[1], options, opened)
    if not whole:
        raise _must_name_one(name, files)
    return _VolumeFiles(name, files)


@dataclass(frozen=True, repr=False)
class _VolumeFiles:
    """Several volume files in one folder or zip. Each one's key is its path there."""

    name: Path
    files: dict[str, Entry]

    def describe(self) -> list[VolumeInfo]:
        with ExitStack() as opened:
            holdings = {key: open_entry(entry, Options(), opened) for key, entry in self.files.items()}
            return [replace(info, key=key) for key, holding in holdings.items() for info in holding.describe()]

    def read(self, options: Options) -> Scan:
        if options.series not in self.files:
            raise _must_name_one(self.name, self.files)
        return read_entry(self.files[options.series], replace(options, series=None))


def _must_name_one(name: Path, files: dict[str, Entry]) -> ScanError:
    listed = ", ".join(list(files)[:_MOST_LISTED]) + ", ..." * (len(files) > _MOST_LISTED)
    return ScanError(f"{name} holds {len(files)} scans, so name one of them: {listed}")
