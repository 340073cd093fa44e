"""Reads a scan that a search found."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from runtime.batch.find.found import Found
from runtime.errors import ScanError
from runtime.readers.entries import Entry, zip_entries
from runtime.readers.guards import quietly, refusing
from runtime.readers.options import Options
from runtime.readers.paths import read_entry
from runtime.readers.values import with_finite_values
from runtime.scan import Scan


def read_found(found: Found, threads: int | None = None) -> Scan:
    if reason := found.problem or found.skipped:
        raise ScanError(reason)
    options = Options(threads=threads)
    with quietly(), refusing(found.path), ExitStack() as opened:
        entry_at: Callable[[Path], Entry] = Entry
        if found.archive:
            entry_at = {member.path: member for member in opened.enter_context(zip_entries(found.archive))}.__getitem__
        if not found.series:
            return with_finite_values(read_entry(entry_at(found.path), options))
        from runtime.batch.find.dicom import read_volume

        files, others = list(map(entry_at, found.files)), list(map(entry_at, found.others))
        return with_finite_values(read_volume(files, others, found.path, found.series, options.decoding_threads))
