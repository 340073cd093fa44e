"""Reads a scan that a search found."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from runtime.batch.find.found import Found
from runtime.errors import ScanError
from runtime.readers.entries import Archive, Entry
from runtime.readers.guards import quietly, refusing
from runtime.readers.options import Options
from runtime.readers.paths import read_entry
from runtime.scan import Scan


class OpenZips:
    """Keeps each thread's last zip open: opening it for each of its scans would take time by their square."""

    def __init__(self) -> None:
        self._by_thread: dict[int, Archive] = {}

    def open(self, path: Path) -> Archive:
        thread = threading.get_ident()
        if (last := self._by_thread.get(thread)) and last.file.path != path:
            self._by_thread.pop(thread).close()
        if thread not in self._by_thread:
            self._by_thread[thread] = Archive(Entry(path))
        return self._by_thread[thread]

    def close(self) -> None:
        while self._by_thread:
            self._by_thread.popitem()[1].close()


def read_found(found: Found, threads: int | None = None, zips: OpenZips | None = None) -> Scan:
    if reason := found.problem or found.skipped:
        raise ScanError(reason)
    options = Options(threads=threads)
    with quietly(), refusing(found.path), ExitStack() as opened:
        entry_at: Callable[[Path], Entry] = Entry
        if found.archive:
            entry_at = (zips or opened.enter_context(closing(OpenZips()))).open(found.archive).entry
        if not found.series:
            return read_entry(entry_at(found.path), options)
        from runtime.batch.find.dicom import read_volume

        files, others = list(map(entry_at, found.files)), list(map(entry_at, found.others))
        return read_volume(files, others, found.path, found.series, options.decoding_threads)
