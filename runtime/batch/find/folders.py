"""Finds every scan under a folder, from names and headers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from runtime.batch.find.found import Found
from runtime.errors import ScanError
from runtime.readers.description import VolumeInfo
from runtime.readers.entries import Archive, Entry, Member, walk
from runtime.readers.formats import identify, is_image_of_pair
from runtime.readers.guards import quietly, refusing
from runtime.readers.options import Options
from runtime.readers.paths import VOLUME_READERS, open_entry, volume_reader
from runtime.support.endings import Format
from runtime.support.long_paths import unlimited


def find_scans(folder: Path, ignore: Callable[[Path], bool]) -> list[Found]:
    """In the order of their paths. What may be a scan but is damaged or out of reach is listed too."""
    if not unlimited(folder).is_dir():
        raise ScanError(f"{folder} is not a folder")
    closed: list[OSError] = []
    entries = [entry for files in walk(folder, closed.append) for entry in files]
    found = [_closed(folder / Path(error.filename).relative_to(unlimited(folder)), error) for error in closed]
    with quietly():
        found += _scans_among(entries, ignore)
    return sorted(found, key=lambda scan: (scan.path, scan.series, scan.identity))


def _closed(folder: Path, error: OSError) -> Found:
    return Found(folder, problem=f"cannot list {folder}: {error.strerror}")


def _scans_among(entries: list[Entry], ignore: Callable[[Path], bool]) -> Iterator[Found]:
    kinds: dict[Entry, Format | None] = {}
    unopened = []
    for entry in entries:
        try:
            with refusing(entry):
                if not ignore(entry.path):
                    kinds[entry] = identify(entry)
        except ScanError as error:
            unopened.append(entry)
            yield Found(entry.path, problem=str(error))

    voxel_files = {entry: _voxel_file(entry, kind) for entry, kind in kinds.items() if kind in VOLUME_READERS}
    claimed = {voxels for header, voxels in voxel_files.items() if voxels != header}
    by_kind = defaultdict(list)
    for entry, kind in kinds.items():
        if entry in claimed:
            continue
        by_kind[kind].append(entry)
        if entry in voxel_files:
            yield Found(entry.path, (entry.path, voxel_files[entry].path), info=_info(entry))
        elif kind is Format.ZIP:
            yield from [Found(entry.path)] if isinstance(entry, Member) else _scans_in_zip(entry.path, ignore)

    volumes = []
    if by_kind[Format.DICOM]:
        from runtime.batch.find.dicom import find_volumes

        volumes = list(find_volumes(by_kind[Format.DICOM], by_kind[None] + unopened))
    yield from volumes
    accounted_for = {path for volume in volumes for path in volume.others}
    for entry in by_kind[None]:
        if entry.path.suffix.lower() == ".dcm" and entry.path not in accounted_for:
            yield Found(entry.path, (entry.path,))


def _voxel_file(entry: Entry, kind: Format) -> Entry:
    """A damaged header counts as a scan of its own, whose reading says what is wrong."""
    if not is_image_of_pair(entry):
        with suppress(ScanError), refusing(entry):
            return volume_reader(kind).voxel_file(entry)
    return entry


def _info(entry: Entry) -> VolumeInfo | None:
    with suppress(ScanError), refusing(entry), ExitStack() as opened:
        return open_entry(entry, Options(), opened).describe()[0]
    return None


def _scans_in_zip(path: Path, ignore: Callable[[Path], bool]) -> list[Found]:
    try:
        with refusing(path), Archive(Entry(path)) as archive:
            found = [replace(scan, archive=path) for scan in _scans_among(archive.entries, ignore)]
    except ScanError as error:
        return [Found(path, problem=str(error))]
    return found or [Found(path, skipped=f"{path} holds no scan")]
