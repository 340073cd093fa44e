"""Tells apart the kinds of thing that a program may pass as a scan."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from runtime.errors import ScanError
from runtime.readers.entries import Entry
from runtime.readers.formats import by_format
from runtime.readers.guards import MAX_FILES, check_file_count, quietly, refusing
from runtime.readers.holding import Holding, OneVolume
from runtime.readers.in_memory import InMemory
from runtime.readers.options import Options
from runtime.readers.paths import open_entry, open_path
from runtime.scan import Scan
from runtime.support.endings import Format
from runtime.support.files import PathLike

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage
    from pydicom import Dataset
    from SimpleITK import Image

File: TypeAlias = "PathLike | bytes | bytearray | memoryview | IO[bytes]"
Source: TypeAlias = "File | Scan | SpatialImage | Image | Dataset | Iterable[Dataset] | Iterable[File]"
_BYTES = bytes | bytearray | memoryview


@contextmanager
def open_source(source: Source, options: Options) -> Iterator[Holding]:
    """While the block runs, the libraries are silent and any failure is a ScanError."""
    name = source if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"
    with quietly(), refusing(name), ExitStack() as opened:
        yield _holding(source, options, opened)


def _holding(source: Any, options: Options, opened: ExitStack) -> Holding:
    if isinstance(source, str | os.PathLike):
        return open_path(_absolute(source), options, opened)
    if _is_file(source):
        return open_entry(_entry(source, "the data"), options, opened)
    if is_instance(source, "nibabel.spatialimages", "SpatialImage"):
        from runtime.readers.volumes import nibabel_image

        options.check(None, "a nibabel image")
        return nibabel_image.open_image(source)
    if isinstance(source, Scan):
        return OneVolume(
            format="Scan",
            shape=source.voxels.shape,
            affine=source.affine,
            load=source.voxels.copy,
            modality=source.modality,
        )
    if is_instance(source, "SimpleITK", "Image"):
        from runtime.readers.volumes import itk_image

        options.check(None, "a SimpleITK image")
        return itk_image.open_image(source)
    if isinstance(source, np.ndarray):
        raise ScanError("an array has no voxel size or orientation: pass Scan(voxels, affine)")
    is_list = isinstance(source, Iterable) and not isinstance(source, Mapping)
    items = [source]
    if is_list and not is_instance(source, "pydicom", "Dataset"):
        items = list(islice(source, MAX_FILES + 1))
    check_file_count(len(items), "the list")
    if items and all(map(_is_file, items)):
        return _open_listed(items, options, opened)
    if items and all(is_instance(item, "pydicom", "Dataset") for item in items):
        from runtime.readers.dicom import open_datasets

        options.check(Format.DICOM, "DICOM datasets")
        return open_datasets(items)
    raise ScanError(
        f"this {type(source).__name__} is not a scan: pass a path, bytes, a binary file, a nibabel or SimpleITK image, "
        "a list of DICOM files or pydicom datasets, or Scan(voxels, affine)"
    )


def _open_listed(files: list[Any], options: Options, opened: ExitStack) -> Holding:
    """Only the listed files count, and none that lies beside them."""
    entries = list(dict.fromkeys(_entry(file, f"item {index}") for index, file in enumerate(files)))
    found = by_format(entries)
    if found[Format.DICOM]:
        from runtime.readers.dicom import open_files

        options.check(Format.DICOM, "DICOM files")
        return open_files(found[Format.DICOM], found[None], "the list of files")
    if len(entries) > 1:
        raise ScanError(f"a list of files is the slices of a DICOM series, but none of these {len(entries)} is DICOM")
    return open_entry(entries[0], options, opened)


def _is_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike | _BYTES) or callable(getattr(value, "read", None))


def _entry(file: Any, name: str) -> Entry:
    """A file object is read from where it stands to its end, and left open."""
    if isinstance(file, str | os.PathLike):
        return Entry.existing(_absolute(file))
    if isinstance(file, _BYTES):
        return InMemory(Path(name), bytes(file))
    if isinstance(file.read(0), str):
        raise ScanError(f'{name} comes from a file that is open as text: open it with "rb"')
    if not (content := file.read()):
        raise ScanError(f"{name} is empty, or its file was already read to the end")
    origin = getattr(file, "name", None)
    return InMemory(Path(name), content, _absolute(origin) if origin and isinstance(origin, str | Path) else None)


def _absolute(path: PathLike) -> Path:
    if not os.fspath(path):
        raise ScanError("the path of the scan is empty")
    return Path(path).absolute()


def is_instance(value: object, library: str, kind: str) -> bool:
    """An object of a library that nobody has imported cannot exist, so this never imports one."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))
