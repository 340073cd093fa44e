"""The volumes among all the DICOM files of an archive. Only one series' tags are in memory at a time."""

import hashlib
import os
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from runtime.batch.find.found import Found
from runtime.errors import ScanError
from runtime.readers.dicom.assemble import assemble
from runtime.readers.dicom.catalogue import Catalogue
from runtime.readers.dicom.describe import describe
from runtime.readers.dicom.frames import PHASE_TAGS, frames_of
from runtime.readers.dicom.identity import series_identity
from runtime.readers.dicom.instances import from_file
from runtime.readers.dicom.tags import text
from runtime.readers.entries import Entry, files_of
from runtime.readers.grouping import grouped
from runtime.readers.guards import refusing
from runtime.scan import Scan

_DAMAGED = ""
# Two copies of a series have half as many different slices as files. Parts of one have nearly as many.
_LEAST_DISTINCT_SHARE = 0.75


def find_volumes(entries: list[Entry], others: list[Entry]) -> Iterator[Found]:
    """`others` are the files that are not DICOM."""
    by_series = grouped(entries, _identity)
    by_series.pop(None, None)
    damaged, lookalikes = grouped(by_series.pop(_DAMAGED, []), _folder), grouped(others, lambda e: e.name_pattern)
    with_volumes: dict[Path, list[Entry]] = {}
    for identity, series in by_series.items():
        for own in _copies(series):
            folders, patterns = grouped(own, _folder), grouped(own, lambda entry: entry.name_pattern)
            suspects = tuple(entry.path for folder in folders for entry in damaged.get(folder, ()))
            alike = tuple(entry.path for pattern in patterns for entry in lookalikes.get(pattern, ()))
            files = (*(entry.path for entry in own), *suspects)  # One tuple for all of the series' volumes.
            for found in _volumes(own):
                if not found.skipped:
                    with_volumes |= folders
                yield replace(found, identity=identity or "", files=files, others=alike)
    # A damaged file beside a volume shows in that volume's error or warning.
    for folder in damaged.keys() - with_volumes.keys():
        yield from _volumes(damaged[folder])


class ParsedSeries:
    """The headers of one series, from which each of its volumes can be read."""

    def __init__(self, entries: list[Entry], name: Path) -> None:
        self.files, self._on_disk = tuple(entry.path for entry in entries), files_of(*entries)
        self._catalogue = _catalogue(entries, name)

    def read(self, key: str, others: list[Entry], threads: int) -> Scan:
        stack, warnings = self._catalogue.take(key, others)
        return assemble(stack.frames, self._on_disk, warnings, threads)


def _identity(entry: Entry) -> str | None:
    """A digest of the file's series, or None if it is no image. A cut-off header cannot be trusted to say."""
    with suppress(ScanError), refusing(entry):
        if (instance := from_file(entry)) is None:
            return None
        if instance.pixel_tag is not None:
            return hashlib.sha256(series_identity(instance.tags).encode(errors="replace")).hexdigest()
    return _DAMAGED


def _copies(series: list[Entry]) -> Iterator[list[Entry]]:
    """Folders that complete one another are one scan. Those that repeat one another are separate exports."""
    folders = grouped(series, _folder)
    if len(folders) == 1 or not _repeat(list(folders.values())):
        yield series
        return
    depth = len(Path(os.path.commonpath(list(folders))).parts)
    for branch in grouped(series, lambda entry: _folder(entry).parts[: depth + 1]).values():
        yield from _copies(branch)


def _repeat(folders: list[list[Entry]]) -> bool:
    """By UID or by place: a re-export changes the UIDs, and an anonymiser may give two patients the same ones."""
    return any(
        len(set().union(*sets)) < _LEAST_DISTINCT_SHARE * sum(map(len, sets))
        for sets in zip(*map(_uids_and_places, folders), strict=True)
    )


def _uids_and_places(entries: list[Entry]) -> tuple[set[Hashable], set[Hashable]]:
    uids: set[Hashable] = set()
    places: set[Hashable] = set()
    for entry in entries:
        with suppress(ScanError), refusing(entry):
            if instance := from_file(entry):
                uids.add(text(instance.tags, "SOPInstanceUID"))
                places |= {(f.position, f.orientation, *map(f.phase, PHASE_TAGS)) for f in frames_of(instance)}
    return uids, places


def _volumes(entries: list[Entry]) -> list[Found]:
    files = tuple(entry.path for entry in entries)
    found = Found(Path(os.path.commonpath(files)), files)
    try:
        with refusing(found.path):
            catalogue = _catalogue(entries, found.path)
            volumes = [
                replace(
                    found,
                    series=volume.key,
                    skipped="a scout" if volume.is_scout else None,
                    info=describe(volume, catalogue.problem_of(volume, ())),
                )
                for volume in catalogue.volumes()
            ]
    except ScanError as error:
        return [replace(found, problem=str(error))]
    if not volumes and catalogue.fault:
        return [replace(found, problem=catalogue.fault)]
    return volumes or [replace(found, skipped=catalogue.why_no_volume())]


def _catalogue(entries: list[Entry], name: Path) -> Catalogue:
    catalogue = Catalogue(name)
    for entry in entries:
        catalogue.add(partial(from_file, entry), entry)
    return catalogue


def _folder(entry: Entry) -> Path:
    return entry.path.parent
