"""Reads the scans that a search found."""

import threading
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.batch.find.found import Found
from runtime.errors import ScanError
from runtime.readers.entries import Archive, Entry
from runtime.readers.guards import quietly, refusing
from runtime.readers.options import Options
from runtime.readers.paths import read_entry
from runtime.scan import Scan

if TYPE_CHECKING:
    from runtime.batch.find.dicom import ParsedSeries


class Reader:
    """Keeps its last zip open and its last series parsed. Without that, many scans in one take time by their square."""

    def __init__(self) -> None:
        self._zip: Archive | None = None
        self._series: ParsedSeries | None = None

    def read(self, found: Found, options: Options) -> Scan:
        if found.archive != (self._zip and self._zip.file.path):
            self.close()
            self._zip = Archive(Entry(found.archive)) if found.archive else None
        if not found.series:
            return read_entry(self._entry(found.path), options)
        from runtime.batch.find.dicom import ParsedSeries

        if not self._series or self._series.files != found.files:
            self._series = None  # So that two are never in memory.
            self._series = ParsedSeries(list(map(self._entry, found.files)), found.path)
        return self._series.read(found.series, list(map(self._entry, found.others)), options.decoding_threads)

    def close(self) -> None:
        if self._zip:
            self._zip.close()
        self._zip = self._series = None

    def _entry(self, path: Path) -> Entry:
        return self._zip.entry(path) if self._zip else Entry(path)


class Readers:
    """One for each thread."""

    def __init__(self) -> None:
        self._by_thread: defaultdict[int, Reader] = defaultdict(Reader)

    @property
    def own(self) -> Reader:
        return self._by_thread[threading.get_ident()]

    def close(self) -> None:
        for reader in self._by_thread.values():
            reader.close()


def read_found(found: Found, threads: int | None = None, reader: Reader | None = None) -> Scan:
    if reason := found.problem or found.skipped:
        raise ScanError(reason)
    with quietly(), refusing(found.path), closing(Reader()) as for_once:
        return (reader or for_once).read(found, Options(threads=threads))
